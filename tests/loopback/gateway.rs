//! Planes of two clusters that federate through gateways. Only the side `west` can be dialled.

mod balancer;
mod calls;
mod commands;
mod control;
mod diagnosis;
mod failover;
mod guards;
mod outages;
mod paths;
mod workers;

use std::net::SocketAddr;

use anyhow::{Context, ensure};
use borough_api::v1::{Peer, hop::State};
use borough_demo::{
    ADMIN,
    sandbox::{Gateway, Pod, Process, Sandbox, ServiceSpec, eventually},
};
use tempfile::TempDir;
use tokio::net::TcpListener;

use self::balancer::Balancer;
use crate::mesh::{APP_PORT, SERVICE_PORT, listen_in, start_pod};

/// A port of the Service `api` that no test exports.
const PRIVATE_PORT: u16 = APP_PORT + 1;

/// A cluster with the plane `shop/main`, its gateway, and the pod `api`, which both calls and serves.
struct Side {
    /// What its peers call it.
    name: &'static str,
    pod: Pod,
    proxy: Option<Process>,
    gateways: Vec<Gateway>,
    plane: Option<Process>,
    sandbox: Sandbox,
    _dir: TempDir,
}

struct Pair {
    west: Side,
    east: Side,
    /// Stands for the Service of west's gateway.
    balancer: Balancer,
}

impl Side {
    async fn start(name: &'static str) -> Self {
        let mut side = Self::with_no_gateway(name).await;
        side.add_gateway().await;
        side
    }

    async fn with_no_gateway(name: &'static str) -> Self {
        rlimit::increase_nofile_limit(16_384).unwrap();
        let dir = tempfile::tempdir().unwrap();
        let mut sandbox = Sandbox::create(dir.path(), "shop/main".parse().unwrap(), ADMIN).unwrap();
        sandbox.plane.trust_domain = format!("{name}.example").parse().unwrap();
        let ports = vec![(SERVICE_PORT, APP_PORT), (SERVICE_PORT + 3, PRIVATE_PORT)];
        sandbox.put_service(ServiceSpec { ports, ..ServiceSpec::of("api", 0, 0) }).unwrap();
        let plane = Some(sandbox.start_plane().await.unwrap());
        let (pod, proxy) = start_pod(&mut sandbox, "shop", "api", &[APP_PORT, PRIVATE_PORT]).await;
        Self { name, pod, proxy: Some(proxy), gateways: Vec::new(), plane, sandbox, _dir: dir }
    }

    async fn add_gateway(&mut self) -> SocketAddr {
        let gateway = self.sandbox.start_gateway().await.unwrap();
        let address = gateway.address();
        self.gateways.push(gateway);
        address
    }

    /// The name of its Service in a peer's pods.
    fn service(&self) -> String {
        format!("api.shop.{}.borough", self.name)
    }

    fn listen(&self) -> TcpListener {
        listen_in(&self.pod, APP_PORT)
    }

    /// Lists the peer's own namespace, and exports one port of `api` to it.
    async fn trust(&self, peer: &Self, endpoint: Option<SocketAddr>) {
        self.trust_for(peer, endpoint, &["shop"], &[&export()]).await;
    }

    async fn trust_for(
        &self,
        peer: &Self,
        endpoint: Option<SocketAddr>,
        namespaces: &[&str],
        exports: &[&str],
    ) {
        let sandbox = &self.sandbox;
        let spec =
            sandbox.federation_through_gateways(&peer.sandbox, endpoint, namespaces, exports);
        sandbox.trust(peer.name, spec.await.unwrap()).unwrap();
    }

    /// Waits until what `federation status` says of a peer meets `condition`.
    async fn await_peer(&self, name: &str, condition: impl Fn(&Peer) -> bool) -> Peer {
        let client = self.sandbox.client(ADMIN);
        let found = eventually(async || {
            let mut peers = client.peers().await?.peers.into_iter();
            let peer = peers.find(|peer| peer.name == name).context("there is no such peer")?;
            ensure!(condition(&peer), "{} says of {name}: {peer:?}", self.name);
            Ok(peer)
        });
        found.await.unwrap()
    }

    /// Waits until every hop to the peer works, and this side's pod knows the peer's Service.
    async fn await_path(&self, peer: &Self) {
        self.await_peer(peer.name, |peer| {
            !peer.hops.is_empty() && peer.hops.iter().all(|hop| hop.state() == State::Ok)
        })
        .await;
        eventually(async || self.pod.resolve(&peer.service()).await).await.unwrap();
    }
}

impl Pair {
    async fn federated() -> Self {
        let (west, east) = tokio::join!(Side::start("west"), Side::start("east"));
        let balancer = Balancer::start(west.gateways[0].address()).await;
        west.trust(&east, None).await;
        east.trust(&west, Some(balancer.address)).await;
        tokio::join!(west.await_path(&east), east.await_path(&west));
        Self { west, east, balancer }
    }

    /// Each side as the caller, with the other as the server.
    fn both_ways(&self) -> [(&Side, &Side); 2] {
        [(&self.east, &self.west), (&self.west, &self.east)]
    }
}

fn export() -> String {
    format!("shop/api:{SERVICE_PORT}")
}
