//! Dials a peer's endpoint until there is a link to each of its replicas.
//!
//! A load balancer chooses the replica, so a dial may reach one that has a link already. A replica with
//! no link could not call this side, if this side is behind NAT.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use borough_api::{
    gateway::Protocol,
    v1::{GatewayPeer, LinkFailure, link_failure::Kind},
};
use borough_pki::tls::{self, Expected};
use rustls::pki_types::ServerName;
use tokio::{
    net::{TcpStream, lookup_host},
    time::{Instant, sleep, timeout},
};

use super::{
    diagnosis::{self, failure},
    link,
    peer::Peer,
};
use crate::tunnel::{Secured, Socket};

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_factor(1.3)
    .with_jitter()
    .without_max_times();
/// Jitter makes each pause up to twice as long.
const LONGEST_PAUSE_WITH_NO_LINK: Duration = Duration::from_millis(1500);
const LONGEST_PAUSE: Duration = Duration::from_millis(7500);
const LOOKUP_TIME_LIMIT: Duration = Duration::from_secs(10);
/// It allows for two lost SYNs.
const CONNECT_TIME_LIMIT: Duration = Duration::from_millis(3500);
const HANDSHAKE_TIME_LIMIT: Duration = Duration::from_secs(5);
/// How many of a name's addresses one dial tries.
const MAX_ADDRESSES: usize = 4;

/// Why a dial is due. The pauses start anew when it changes.
#[derive(Debug, PartialEq)]
struct Need {
    endpoint: String,
    knocks: Vec<String>,
    missing_replicas: Vec<String>,
    has_no_link: bool,
}

pub(super) async fn keep_linked(peer: Arc<Peer>) {
    let mut last_need = None;
    let mut pauses = BACKOFF.build();
    let mut next_dial = Instant::now();
    while !peer.context.draining.is_cancelled() {
        let need = Need::of(&peer.settings(), &covered_replicas(&peer));
        if need != last_need {
            let has_no_link = need.as_ref().is_some_and(|need| need.has_no_link);
            let longest = if has_no_link { LONGEST_PAUSE_WITH_NO_LINK } else { LONGEST_PAUSE };
            pauses = BACKOFF.with_max_delay(longest).build();
            next_dial = Instant::now();
            last_need = need;
        }
        if let Some(need) = last_need.as_ref().filter(|_| Instant::now() >= next_dial) {
            match dial(&peer, need).await {
                Ok(()) => peer.clear_failure(),
                // A dial of an endpoint that has since been changed says nothing of the new one.
                Err(failure) if peer.settings().endpoint == need.endpoint => {
                    peer.note_failure(failure);
                }
                Err(_) => {}
            }
            next_dial = Instant::now() + pauses.next().unwrap_or(LONGEST_PAUSE);
        }
        sleep(CHECK_INTERVAL).await;
    }
}

fn covered_replicas(peer: &Peer) -> BTreeSet<String> {
    peer.links.covered_replicas(peer.context.dispatcher.in_use())
}

impl Need {
    /// The peer's plane names its replicas, and can be followed only once there is a link.
    fn of(settings: &GatewayPeer, covered: &BTreeSet<String>) -> Option<Self> {
        let missing = settings.replicas.iter().filter(|replica| !covered.contains(*replica));
        let missing_replicas = Vec::from_iter(missing.cloned());
        let has_no_link = covered.is_empty();
        let is_due = !settings.endpoint.is_empty() && (has_no_link || !missing_replicas.is_empty());
        is_due.then(|| Self {
            endpoint: settings.endpoint.clone(),
            knocks: settings.knocks.clone(),
            missing_replicas,
            has_no_link,
        })
    }
}

async fn dial(peer: &Arc<Peer>, Need { endpoint, knocks, .. }: &Need) -> Result<(), LinkFailure> {
    let keyring = &peer.context.keyring;
    let (socket, duplicate) = connect(endpoint).await?;
    let expected = Expected::gateway(peer.domain.clone(), None);
    let mut config = Protocol::Link.client_config(keyring, expected, knocks);
    config.enable_sni = true;
    // A web server or a plane then shows its certificate, which says what was dialled by mistake.
    config.alpn_protocols.extend([tls::H2.to_vec(), b"http/1.1".to_vec()]);
    let handshake = Secured::connect(keyring, socket, config, server_name(endpoint));
    let secured = async { timeout(HANDSHAKE_TIME_LIMIT, handshake).await? };
    let secured = secured.await.map_err(|error| diagnosis::of_handshake(endpoint, &error))?;

    let replica = secured.peer().pod_uid.as_ref();
    if replica.is_some_and(|uid| covered_replicas(peer).contains(uid.as_str())) {
        return Ok(());
    }
    let started = link::start(peer, secured, duplicate, true).await;
    started.map_err(|error| diagnosis::of_greeting(endpoint, &error))
}

async fn connect(endpoint: &str) -> Result<(Socket, std::net::TcpStream), LinkFailure> {
    let lookup = async { timeout(LOOKUP_TIME_LIMIT, lookup_host(endpoint)).await? };
    let mut addresses = match lookup.await {
        Ok(addresses) => Vec::from_iter(addresses),
        Err(error) => return Err(failure(Kind::Unresolved, format!("{endpoint}: {error}"))),
    };
    fastrand::shuffle(&mut addresses);
    let mut last_failure = failure(Kind::Unresolved, format!("{endpoint} has no address"));
    for address in addresses.into_iter().take(MAX_ADDRESSES) {
        let connecting = async {
            let socket = timeout(CONNECT_TIME_LIMIT, TcpStream::connect(address)).await??;
            let duplicate = link::duplicate(&socket)?;
            Socket::of(socket).map(|socket| (socket, duplicate))
        };
        match connecting.await {
            Ok(connected) => return Ok(connected),
            Err(error) => last_failure = failure(Kind::Unreachable, format!("{endpoint}: {error}")),
        }
    }
    Err(last_failure)
}

/// An ingress that passes TLS through chooses its route by this. No name is sent for an address.
fn server_name(endpoint: &str) -> ServerName<'static> {
    let host = endpoint.rsplit_once(':').map_or(endpoint, |(host, _)| host);
    ServerName::try_from(host.to_owned()).unwrap_or_else(|_| tls::unused_server_name())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn need(endpoint: &str, replicas: &[&str], covered: &[&str]) -> Option<Need> {
        let settings = GatewayPeer {
            endpoint: endpoint.into(),
            replicas: replicas.iter().map(|&uid| uid.into()).collect(),
            ..GatewayPeer::default()
        };
        Need::of(&settings, &covered.iter().map(|&uid| uid.into()).collect())
    }

    #[test]
    fn a_peer_is_dialled_until_each_of_its_replicas_has_a_link() {
        assert_eq!(need("a:1", &["x", "y"], &["x"]).unwrap().missing_replicas, ["y"]);
        assert_eq!(need("a:1", &["x", "y"], &["x", "y"]), None);
    }

    #[test]
    fn a_peer_that_has_named_no_replica_gets_one_link() {
        assert!(need("a:1", &[], &[]).is_some());
        assert_eq!(need("a:1", &[], &["x"]), None);
    }

    #[test]
    fn a_peer_behind_nat_is_never_dialled() {
        assert_eq!(need("", &["x"], &[]), None);
    }

    #[test]
    fn only_a_host_name_is_sent_as_the_servers_name() {
        let is_name = |endpoint| matches!(server_name(endpoint), ServerName::DnsName(_));
        let endpoints = ["mesh.example:443", "192.0.2.1:443", "[2001:db8::1]:443"];
        assert_eq!(endpoints.map(is_name), [true, false, false]);
    }
}
