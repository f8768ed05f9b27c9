//! Each kind of call crosses both ways, over the link that one side has dialled.

use anyhow::ensure;
use borough_api::v1::EdgesRequest;
use borough_demo::{
    ADMIN,
    app::{self, Grpc},
    sandbox::eventually,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Pair, Side};
use crate::{
    client_id::assert_called_by,
    mesh::{SERVICE_PORT, connection, soon},
    tcp::{assert_reset, pass},
};

#[tokio::test]
async fn http_crosses_both_ways_with_one_side_open() {
    let pair = Pair::federated().await;
    for (caller, server) in pair.both_ways() {
        tokio::spawn(app::serve_http(server.listen()));
        let name = server.service();
        for (path, expected) in [("/orders", 200), (app::FAILING_PATH, 500)] {
            let stream = caller.pod.connect(&name, SERVICE_PORT).await.unwrap();
            assert_eq!(soon(app::get(stream, &name, path)).await.unwrap(), expected, "{name}");
        }
    }
    let links = pair.west.await_peer("east", |peer| !peer.links.is_empty()).await.links;
    assert!(links.iter().all(|link| !link.is_dialled), "{links:?}");
}

#[tokio::test]
async fn an_app_learns_the_identity_of_a_peers_pod_and_not_a_gateways() {
    let pair = Pair::federated().await;
    for (caller, callee) in pair.both_ways() {
        let app = callee.listen();
        let mut ends = connection(&caller.pod, &callee.service(), &app).await;
        let id = format!("spiffe://{}.example/ns/shop/sa/api", caller.name);
        assert_called_by(&mut ends, &id).await;
    }
}

#[tokio::test]
async fn grpc_crosses_both_ways() {
    let pair = Pair::federated().await;
    for (caller, server) in pair.both_ways() {
        tokio::spawn(app::serve_grpc(server.listen()));
        let name = server.service();
        let address = caller.pod.resolve(&name).await.unwrap();
        let grpc = Grpc::connect((address, SERVICE_PORT).into(), &name).await.unwrap();
        soon(grpc.check()).await.unwrap();
        soon(grpc.call_missing_method()).await.unwrap();
    }
}

#[tokio::test]
async fn a_long_reply_crosses_after_the_client_has_closed_its_write_side() {
    let pair = Pair::federated().await;
    for (caller, callee) in pair.both_ways() {
        let app = callee.listen();
        let (mut client, mut server) = connection(&caller.pod, &callee.service(), &app).await;
        pass(&mut server, &mut client, "the server speaks first").await;
        client.write_all(b"question").await.unwrap();
        client.shutdown().await.unwrap();
        let mut question = Vec::new();
        soon(server.read_to_end(&mut question)).await.unwrap();
        assert_eq!(question, b"question");

        let reply = Vec::from_iter((0..=250_u8).cycle().take(2_000_000));
        let answer = tokio::spawn({
            let reply = reply.clone();
            async move { server.write_all(&reply).await }
        });
        let mut heard = Vec::new();
        soon(client.read_to_end(&mut heard)).await.unwrap();
        answer.await.unwrap().unwrap();
        assert!(heard == reply, "{} heard {} other bytes", caller.name, heard.len());
    }
}

#[tokio::test]
async fn the_server_sees_the_calling_pods_own_identity() {
    let Pair { west, east, balancer: _balancer } = Pair::federated().await;
    let _open = connection(&east.pod, &west.service(), &west.listen()).await;
    let client = west.sandbox.client(ADMIN);
    let seen = eventually(async || {
        let edges = client.edges(EdgesRequest::default()).await?.edges;
        let callers = Vec::from_iter(edges.iter().map(|edge| edge.client_spiffe_id.as_str()));
        ensure!(callers == ["spiffe://east.example/ns/shop/sa/api"], "{edges:?}");
        Ok(())
    });
    seen.await.unwrap();
}

#[tokio::test]
async fn a_lost_link_resets_its_connections_and_does_not_end_them_cleanly() {
    let pair = Pair::federated().await;
    let app = pair.west.listen();
    let (mut client, mut server) = connection(&pair.east.pod, &pair.west.service(), &app).await;
    pass(&mut client, &mut server, "half of a message").await;
    pair.balancer.cut();
    assert_reset(client).await;
    assert_reset(server).await;
}

#[tokio::test]
async fn calls_cross_when_each_side_dials_the_other() {
    let (west, east) = tokio::join!(Side::start("west"), Side::start("east"));
    let both_ways = [(&west, &east), (&east, &west)];
    for (side, peer) in both_ways {
        side.trust(peer, Some(peer.gateways[0].address())).await;
    }
    for (caller, callee) in both_ways {
        caller.await_path(callee).await;
        let app = callee.listen();
        let (mut client, mut server) = connection(&caller.pod, &callee.service(), &app).await;
        pass(&mut client, &mut server, "hello").await;
    }
}

#[tokio::test]
async fn the_dialling_side_links_to_each_replica_behind_one_address() {
    let mut pair = Pair::federated().await;
    for _ in 0..2 {
        pair.balancer.add(pair.west.add_gateway().await);
    }
    let has_links = |peer: &borough_api::v1::Peer| {
        let is_linked = |name: &String| peer.links.iter().any(|link| link.pod == *name);
        pair.west.gateways.iter().all(|gateway| is_linked(&gateway.pod.name))
    };
    pair.west.await_peer("east", has_links).await;
}
