//! What a gateway refuses, whatever the server's own proxy would have done.

use std::{io::ErrorKind, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use borough_api::{
    gateway::{self, Protocol, Stream},
    v1::{GatewayFault, GatewayOpen},
};
use borough_config::ports;
use borough_demo::{
    app,
    sandbox::{Pod, eventually},
};
use borough_pki::{
    Subject, knock,
    tls::{self, Expected},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsConnector;

use super::{PRIVATE_PORT, Pair, Side, export};
use crate::{
    ca::stored,
    federation::keyring_from,
    membership::lab,
    mesh::{APP_PORT, SERVICE_PORT, connection, has_caller, listen_in, soon, start_pod},
    svids::AppSvid,
    tcp::assert_reset,
};

impl Side {
    /// Asks this side's gateway for a stream, as the proxy of its pod does.
    async fn open(&self, open: &GatewayOpen) -> Result<Stream, Option<GatewayFault>> {
        let ca = stored(&self.sandbox);
        let pod = Subject::Pod {
            namespace: self.pod.namespace.clone(),
            account: "api".parse().unwrap(),
            uid: self.pod.uid.clone(),
            epoch: None,
        };
        let keyring = keyring_from(&ca, &pod);
        let knock = knock::of_root(&ca.roots()[0]).unwrap();
        let address = self.gateways[0].address();
        let opened = gateway::open(&keyring, ca.trust_domain(), address, &knock, open).await;
        opened.map_err(|error| GatewayFault::of(&error))
    }

    /// Connects to this side's gateway as `subject` of the plane of `issuer`. It succeeds on the first
    /// ping, which only a caller who was let in gets.
    async fn admit(&self, issuer: &Self, subject: &Subject, protocol: Protocol) -> Result<Stream> {
        let ca = stored(&self.sandbox);
        let keyring = keyring_from(&ca, subject);
        let issued = keyring_from(&stored(&issuer.sandbox), subject);
        keyring.credential.store(issued.credential.load_full());
        let knock = knock::of_root(&ca.roots()[0]).unwrap();
        let expected = Expected::gateway(ca.trust_domain().clone(), None);
        let config = protocol.client_config(&keyring, expected, &[knock]);
        let socket = TcpStream::connect(self.gateways[0].address()).await?;
        let connector = TlsConnector::from(Arc::new(config));
        let mut stream = connector.connect(tls::unused_server_name(), socket).await?;
        soon(stream.read_u8()).await?;
        Ok(stream)
    }

    fn gateway_subject(&self) -> Subject {
        Subject::Gateway { plane: self.sandbox.plane.plane.clone(), uid: "g1".parse().unwrap() }
    }

    fn way_to(&self, pod: &Pod, port: u16) -> GatewayOpen {
        gateway::to_pod(&self.sandbox.plane.trust_domain, pod.uid.as_str(), port, "shop")
    }

    async fn refusal_of(&self, open: &GatewayOpen) -> Option<GatewayFault> {
        self.open(open).await.map(drop).expect_err("the stream was opened")
    }

    async fn await_refusal(&self, open: &GatewayOpen, expected: GatewayFault) {
        let refused = eventually(async || {
            let verdict = self.open(open).await.map(drop);
            ensure!(verdict == Err(Some(expected)), "{verdict:?}");
            Ok(())
        });
        refused.await.unwrap();
    }
}

#[tokio::test]
async fn a_gateway_opens_only_towards_an_exported_pod_and_port() {
    let mut pair = Pair::federated().await;
    let (vault, _proxy) = start_pod(&mut pair.west.sandbox, "shop", "vault", &[APP_PORT]).await;
    let Pair { west, east, .. } = &pair;
    east.open(&west.way_to(&west.pod, APP_PORT)).await.unwrap();
    for (pod, port) in [(&west.pod, PRIVATE_PORT), (&vault, APP_PORT), (&east.pod, APP_PORT)] {
        let refusal = east.refusal_of(&west.way_to(pod, port)).await;
        assert_eq!(refusal, Some(GatewayFault::NotExported), "{}:{port}", pod.name);
    }
}

#[tokio::test]
async fn a_caller_cannot_get_past_the_gateway_by_naming_a_listed_namespace() {
    let pair = Pair::federated().await;
    let Pair { west, east, .. } = &pair;
    west.trust_for(east, None, &["lab"], &[&export()]).await;
    let domain = &west.sandbox.plane.trust_domain;
    let posing = gateway::to_pod(domain, west.pod.uid.as_str(), APP_PORT, "lab");
    join_lab(east);
    west.await_peer("east", |peer| peer.namespaces == ["lab"] && peer.absent_namespaces.is_empty())
        .await;
    east.await_refusal(&posing, GatewayFault::NotListed).await;
}

fn join_lab(side: &Side) {
    side.sandbox.offer(&lab()).unwrap();
    side.sandbox.enroll(&lab(), "lena").unwrap();
}

#[tokio::test]
async fn a_namespace_of_the_peer_is_let_through_the_gateway_only_once_it_is_listed() {
    let mut pair = Pair::federated().await;
    join_lab(&pair.east);
    let (job, _proxy) = start_pod(&mut pair.east.sandbox, "lab", "job", &[]).await;
    let Pair { west, east, .. } = &pair;
    let app = west.listen();
    let client = eventually(async || job.connect(&west.service(), SERVICE_PORT).await).await;
    assert_reset(client.unwrap()).await;
    assert!(!has_caller(&app).await);

    west.trust_for(east, None, &["shop", "lab"], &[&export()]).await;
    connection(&job, &west.service(), &app).await;
}

#[tokio::test]
async fn delisting_closes_the_connections_through_the_gateways_both_ways() {
    let pair = Pair::federated().await;
    let mut open = Vec::new();
    for (caller, server) in pair.both_ways() {
        let (client, server) = connection(&caller.pod, &server.service(), &server.listen()).await;
        open.extend([client, server]);
    }
    pair.west.trust_for(&pair.east, None, &[], &[&export()]).await;
    for stream in open {
        assert_reset(stream).await;
    }
}

/// The test holds the tunnel's port and says nothing there, so only the gateway can end the stream.
async fn assert_gateway_closes_when_given(namespaces: &[&str], exports: &[&str]) {
    let mut pair = Pair::federated().await;
    pair.west.proxy = None;
    let Pair { west, east, .. } = &pair;
    let _tunnel_port = listen_in(&west.pod, ports::TUNNEL);
    let mut stream = east.open(&west.way_to(&west.pod, APP_PORT)).await.unwrap();
    stream.write_all(b"hello").await.unwrap();
    let early = timeout(Duration::from_millis(200), stream.read_u8()).await;
    assert!(early.is_err(), "it ended by itself: {early:?}");

    west.trust_for(east, None, namespaces, exports).await;
    soon(stream.read_u8()).await.unwrap_err();
}

#[tokio::test]
async fn the_gateway_itself_closes_the_streams_of_a_delisted_namespace() {
    assert_gateway_closes_when_given(&[], &[&export()]).await;
}

#[tokio::test]
async fn the_gateway_itself_closes_the_streams_to_a_withdrawn_export() {
    assert_gateway_closes_when_given(&["shop"], &[]).await;
}

#[tokio::test]
async fn a_gateway_leads_to_no_third_plane() {
    let (pair, north) = tokio::join!(Pair::federated(), Side::start("north"));
    let Pair { west, east, balancer } = &pair;
    west.trust(&north, None).await;
    north.trust(west, Some(balancer.address)).await;
    west.await_path(&north).await;
    west.open(&north.way_to(&north.pod, APP_PORT)).await.unwrap();

    let through_west = east.refusal_of(&west.way_to(&north.pod, APP_PORT)).await;
    assert_eq!(through_west, Some(GatewayFault::NotExported));
    let by_name = east.refusal_of(&north.way_to(&north.pod, APP_PORT)).await;
    assert_eq!(by_name, Some(GatewayFault::UnknownPeer));
}

#[tokio::test]
async fn a_peer_that_has_used_up_its_share_of_a_gateway_takes_nothing_from_another() {
    const SHARE: usize = 4;
    let (mut west, east, north) =
        tokio::join!(Side::with_no_gateway("west"), Side::start("east"), Side::start("north"));
    let gateway = west.sandbox.start_gateway_with(|config| config.streams_per_peer = SHARE).await;
    let gateway = gateway.unwrap();
    for peer in [&east, &north] {
        west.trust(peer, None).await;
        peer.trust(&west, Some(gateway.address())).await;
        peer.await_path(&west).await;
    }
    let open = west.way_to(&west.pod, APP_PORT);
    let mut held = Vec::new();
    let refusal = loop {
        match east.open(&open).await {
            Ok(stream) => held.push(stream),
            Err(refusal) => break refusal,
        }
        assert!(held.len() <= SHARE, "east holds {} streams", held.len());
    };
    assert_eq!(refusal, Some(GatewayFault::PeerOverShare));
    north.open(&open).await.unwrap();
}

#[tokio::test]
async fn a_peer_that_holds_all_its_links_gets_no_more_and_another_peer_does() {
    let [mut west, east, north] = [
        Side::with_no_gateway("west").await,
        Side::with_no_gateway("east").await,
        Side::with_no_gateway("north").await,
    ];
    let gateway = west.sandbox.start_gateway_with(|config| config.links_per_peer = 1).await;
    west.gateways.push(gateway.unwrap());
    west.trust(&east, None).await;
    west.trust(&north, None).await;
    let link_from =
        async |peer: &Side| west.admit(peer, &peer.gateway_subject(), Protocol::Link).await;
    // The first link answers no ping, so on a slow machine it may be gone before the second comes.
    let capped = eventually(async || {
        let _first = link_from(&east).await?;
        ensure!(link_from(&east).await.is_err(), "east got a second link");
        link_from(&north).await
    });
    capped.await.unwrap();
}

#[tokio::test]
async fn a_pod_that_holds_all_its_connections_to_the_gateway_gets_no_more_and_another_pod_does() {
    let mut west = Side::with_no_gateway("west").await;
    let gateway = west.sandbox.start_gateway_with(|config| config.connections_per_caller = 1).await;
    west.gateways.push(gateway.unwrap());
    let tunnel_from = async |uid: &str| {
        let pod = Subject::Pod {
            namespace: west.pod.namespace.clone(),
            account: "api".parse().unwrap(),
            uid: uid.parse().unwrap(),
            epoch: None,
        };
        west.admit(&west, &pod, Protocol::Tunnel).await
    };
    // The first tunnel answers no ping, so on a slow machine it may be gone before the second comes.
    let capped = eventually(async || {
        let _first = tunnel_from("u1").await?;
        ensure!(tunnel_from("u1").await.is_err(), "the pod got a second connection");
        tunnel_from("u2").await
    });
    capped.await.unwrap();
}

#[tokio::test]
async fn an_apps_svid_is_refused_at_the_gateway() {
    let west = Side::start("west").await;
    let ca = stored(&west.sandbox);
    let proxy = Subject::Pod {
        namespace: west.pod.namespace.clone(),
        account: "api".parse().unwrap(),
        uid: west.pod.uid.clone(),
        epoch: None,
    };
    eventually(async || west.admit(&west, &proxy, Protocol::Tunnel).await).await.unwrap();

    let knock = knock::of_root(&ca.roots()[0]).unwrap();
    let expected = Expected::gateway(ca.trust_domain().clone(), None);
    let config = Protocol::Tunnel.client_config(&keyring_from(&ca, &proxy), expected, &[knock]);
    let config = AppSvid::signed_by(&ca, &west.pod).presented_in(config);
    let socket = TcpStream::connect(west.gateways[0].address()).await.unwrap();
    let connecting =
        TlsConnector::from(Arc::new(config)).connect(tls::unused_server_name(), socket);
    // Under TLS 1.3 a client hears of the verdict on its certificate only when it reads.
    assert!(soon(connecting.await.unwrap().read_u8()).await.is_err());
}

#[tokio::test]
async fn a_workload_gets_no_stream_to_the_peers_plane() {
    let pair = Pair::federated().await;
    let open = gateway::to_plane(&pair.west.sandbox.plane.trust_domain);
    assert_eq!(pair.east.refusal_of(&open).await, Some(GatewayFault::BadOpen));
}

#[tokio::test]
async fn a_stranger_at_the_gateway_gets_no_byte() {
    let pair = Pair::federated().await;
    let address = pair.west.gateways[0].address();
    let stream = TcpStream::connect(address).await.unwrap();
    assert_eq!(soon(app::answer_to_hello(stream, "west.example")).await.unwrap(), b"");

    let broken_hello = b"\x16\x03\x01\x00\x08\x01\x00\x00\x04abcd";
    for sent in [&b"GET / HTTP/1.1\r\nhost: west.example\r\n\r\n"[..], broken_hello, b""] {
        let mut stream = TcpStream::connect(address).await.unwrap();
        stream.write_all(sent).await.unwrap();
        // The gateway may have hung up already.
        let _ = stream.shutdown().await;
        let mut heard = Vec::new();
        if let Err(error) = soon(stream.read_to_end(&mut heard)).await {
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        }
        assert_eq!(heard, b"", "after {}", sent.escape_ascii());
    }
}
