//! Gateways with several workers.

use anyhow::ensure;
use borough_demo::sandbox::eventually;
use borough_proxy::{Work, Workers};
use tokio::net::{TcpListener, TcpStream};

use super::{Balancer, Pair, Side};
use crate::{
    mesh::{connection, soon},
    tcp::{assert_reset, pass},
    workers::workers,
};

async fn side(name: &'static str, of_gateway: &Workers) -> Side {
    let mut side = Side::with_no_gateway(name).await;
    side.proxy = None;
    side.pod.proxy.workers = workers(2);
    side.proxy = Some(side.pod.start_proxy().await.unwrap());
    let gateway = side.sandbox.start_gateway_with(|config| config.workers = of_gateway.clone());
    let gateway = gateway.await.unwrap();
    side.gateways.push(gateway);
    side
}

/// East dials. At least one of the two gateways has to have three workers.
async fn linked(of_west: &Workers, of_east: &Workers) -> Pair {
    let (west, east) = tokio::join!(side("west", of_west), side("east", of_east));
    let balancer = Balancer::start(west.gateways[0].address()).await;
    west.trust(&east, None).await;
    east.trust(&west, Some(balancer.address)).await;
    tokio::join!(west.await_path(&east), east.await_path(&west));
    east.await_peer("west", |peer| peer.links.len() >= 3).await;
    Pair { west, east, balancer }
}

async fn connections(pair: &Pair, app: &TcpListener) -> Vec<(TcpStream, TcpStream)> {
    let mut open = Vec::new();
    for _ in 0..4 {
        let (mut client, mut server) = connection(&pair.east.pod, &pair.west.service(), app).await;
        pass(&mut client, &mut server, "\0there").await;
        pass(&mut server, &mut client, "\0and back").await;
        open.push((client, server));
    }
    open
}

#[tokio::test]
async fn a_gateway_that_cannot_dial_gets_a_link_for_each_of_its_workers() {
    let of_west = workers(3);
    let pair = linked(&of_west, &workers(1)).await;
    let has_one_each = eventually(async || {
        let links = of_west.carrying(Work::Link);
        ensure!(links == [1, 1, 1], "{links:?}");
        Ok(())
    });
    has_one_each.await.unwrap();
    connections(&pair, &pair.west.listen()).await;
}

#[tokio::test]
async fn one_caller_uses_several_workers_of_its_gateway() {
    let of_east = workers(3);
    let pair = linked(&workers(1), &of_east).await;
    let _open = connections(&pair, &pair.west.listen()).await;
    let tunnels = of_east.carrying(Work::Tunnel);
    assert!(tunnels.iter().sum::<usize>() > 1, "{tunnels:?}");
}

#[tokio::test]
async fn the_end_of_an_export_closes_the_streams_of_every_worker() {
    let pair = linked(&workers(3), &workers(3)).await;
    let open = connections(&pair, &pair.west.listen()).await;
    pair.west.trust_for(&pair.east, None, &["shop"], &[]).await;
    for (client, _server) in open {
        assert_reset(client).await;
    }
}

#[tokio::test]
async fn a_gateway_that_stops_drains_the_links_of_every_worker() {
    let mut pair = linked(&workers(3), &workers(3)).await;
    let open = connections(&pair, &pair.west.listen()).await;
    let gateway = pair.west.gateways.remove(0);
    let say_last = async {
        pair.east.await_peer("west", |peer| peer.links.is_empty()).await;
        for (mut client, mut server) in open {
            pass(&mut client, &mut server, "last").await;
        }
    };
    let (stopped, ()) = tokio::join!(soon(pair.west.sandbox.stop_gateway(gateway)), say_last);
    stopped.unwrap();
}
