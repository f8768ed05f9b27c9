//! Reaches pods through the plane, which splices each tunnel's TLS and so reads none of it.

use std::{
    collections::HashMap,
    io,
    net::Ipv4Addr,
    sync::{Arc, Weak},
    time::Duration,
};

use borough_api::{
    connect, text,
    v1::{SpliceRequest, connect_service_client::ConnectServiceClient},
};
use borough_pki::{Principal, tls::Expected};
use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Semaphore, mpsc, watch},
    time::timeout,
};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;

use crate::{
    outbound::Outbound,
    tunnel::{self, Detour, Detouring, Path, Tunnel},
    view::{Catalog, SharedView},
};

const LEASE_TIME_LIMIT: Duration = Duration::from_secs(15);
/// Each takes one of the session's splices meanwhile.
const LEASES_AT_ONCE: usize = 4;

/// A session's connection to the plane.
#[derive(Clone)]
pub(super) struct Link {
    pub(super) channel: Channel,
    pub(super) closed: CancellationToken,
}

pub(super) struct Relay {
    links: watch::Receiver<Option<Link>>,
    view: SharedView,
    dialled: Mutex<Vec<Dialled>>,
}

/// A tunnel to a pod.
struct Dialled {
    tunnel: Weak<Tunnel>,
    pod: Expected,
    /// Set for a pod behind a gateway. One that stops being ready leaves the view, and yet keeps its
    /// connections, so this is noted while it is known.
    exported_port: Option<u16>,
}

impl Relay {
    pub(super) fn new(links: watch::Receiver<Option<Link>>, view: SharedView) -> Self {
        Self { links, view, dialled: Mutex::default() }
    }

    /// A pod closes a session's connections when the latest certificate that it has seen of that session
    /// expires. So this shows the new one to each pod that has a tunnel open.
    pub(super) fn extend_leases(&self, outbound: &Arc<Outbound>) {
        let turns = Arc::new(Semaphore::new(LEASES_AT_ONCE));
        for (pod, exported_port) in self.pods_with_tunnels() {
            let id = pod.id.clone();
            let shown = show_certificate(pod, exported_port, outbound.clone());
            let turns = turns.clone();
            tokio::spawn(async move {
                let _turn = turns.acquire().await;
                let shown = timeout(LEASE_TIME_LIMIT, shown).await;
                if let Err(error) = shown.unwrap_or_else(|late| Err(late.into())) {
                    tracing::debug!(%id, %error, "cannot show a pod the new certificate");
                }
            });
        }
    }

    /// Each with the port by which it is reached, if it is behind a gateway.
    fn pods_with_tunnels(&self) -> HashMap<Expected, Option<u16>> {
        let view = self.view.load_full().unwrap_or_default();
        let mut pods = HashMap::new();
        for dialled in self.dialled.lock().iter_mut().filter(|dialled| dialled.is_open()) {
            // The peer may have changed which ports it exports.
            if let Some(port) = exported_port(&view.catalog, &dialled.pod) {
                dialled.exported_port = Some(port);
            }
            pods.insert(dialled.pod.clone(), dialled.exported_port);
        }
        pods
    }

    /// While the session is between two connections, this waits for the next.
    async fn splice(self: Arc<Self>, pod: Expected) -> io::Result<TcpStream> {
        let mut links = self.links.clone();
        let link = links.wait_for(Option::is_some).await.ok().and_then(|link| link.clone());
        let Link { channel, closed } =
            link.ok_or_else(|| io::Error::other("the session has ended"))?;
        let target = SpliceRequest {
            pod_uid: pod.pod_uid.as_ref().map(ToString::to_string).unwrap_or_default(),
            spiffe_id: pod.id.to_string(),
            data: Vec::new(),
        };
        let (outgoing, sent) = mpsc::channel(1);
        let sent =
            ReceiverStream::new(sent).map(|data| SpliceRequest { data, ..Default::default() });
        let mut client = ConnectServiceClient::new(channel);
        let answer = client.splice(tokio_stream::once(target).chain(sent)).await;
        let answer = answer
            .map_err(|status| io::Error::other(text::printable(&text::root_cause(&status))))?;
        let incoming = answer.into_inner().map(|response| response.map(|response| response.data));

        let (near, far) = socket_pair().await?;
        tokio::spawn(async move {
            let splicing = connect::splice(far, incoming, outgoing);
            if let Some(Err(error)) = closed.run_until_cancelled(splicing).await {
                tracing::debug!(id = %pod.id, %error, "a splice failed");
            }
        });
        Ok(near)
    }
}

impl Detour for Relay {
    fn dial(self: Arc<Self>, pod: &Expected) -> Detouring {
        Box::pin(self.splice(pod.clone()))
    }

    fn note(&self, tunnel: &Arc<Tunnel>) {
        let peer = tunnel.peer();
        // A gateway keeps no lease.
        if peer.id.principal == Principal::Gateway {
            return;
        }
        let pod = Expected { id: peer.id.clone(), pod_uid: peer.pod_uid.clone() };
        let view = self.view.load_full().unwrap_or_default();
        let exported_port = exported_port(&view.catalog, &pod);
        let mut dialled = self.dialled.lock();
        dialled.retain(Dialled::is_open);
        dialled.push(Dialled { tunnel: Arc::downgrade(tunnel), pod, exported_port });
    }
}

impl Dialled {
    fn is_open(&self) -> bool {
        self.tunnel.strong_count() > 0
    }
}

/// A port of a pod behind a gateway. The identity has to match too, because a peer chooses the UIDs
/// that it exports, and may choose that of another plane's pod.
fn exported_port(catalog: &Catalog, pod: &Expected) -> Option<u16> {
    let uid = pod.pod_uid.as_ref()?.as_str();
    let id = pod.id.to_string();
    let imported = catalog.entries().filter(|entry| entry.flags().imported);
    let endpoints = imported.flat_map(|entry| entry.endpoints());
    let mut own = endpoints.filter(|endpoint| {
        endpoint.via_gateway && endpoint.pod_uid == uid && endpoint.spiffe_id == id
    });
    let port = own.find_map(|endpoint| endpoint.target_ports.into_values().next())?;
    u16::try_from(port).ok()
}

async fn show_certificate(
    pod: Expected,
    exported_port: Option<u16>,
    outbound: Arc<Outbound>,
) -> io::Result<()> {
    let view = outbound.view.load_full().unwrap_or_default();
    let (path, port) = match exported_port {
        Some(port) => (Path::Gateway(&view.gateway), port),
        // The plane looks the address up itself.
        None => (Path::Direct(Ipv4Addr::UNSPECIFIED.into()), 0),
    };
    tunnel::show_certificate(&outbound.keyring, &outbound.tunnels, path, &pod, port).await
}

/// A tunnel runs on a TCP socket, which keeps the sidecar to one copy of that code.
async fn socket_pair() -> io::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let near = TcpStream::connect(listener.local_addr()?).await?;
    loop {
        // Any user of this machine can dial the listener in the moment that it is open.
        let (far, caller) = listener.accept().await?;
        if caller == near.local_addr()? {
            far.set_nodelay(true)?;
            return Ok((near, far));
        }
    }
}

#[cfg(test)]
mod tests {
    use borough_api::{
        catalog::Service,
        v1::{Endpoint, ServiceSpec},
    };

    use super::*;

    #[test]
    fn a_pod_is_not_taken_for_a_peers_that_has_the_same_uid() {
        let peers = "spiffe://west.example/ns/shop/sa/api";
        let endpoint = Endpoint {
            pod_uid: "u1".into(),
            via_gateway: true,
            spiffe_id: peers.into(),
            target_ports: [(80, 8080)].into(),
            ..Default::default()
        };
        let spec = ServiceSpec { imported: true, ..Default::default() };
        let mut catalog = Catalog::default();
        catalog
            .insert("shop/api@west", Service { spec, endpoints: [("u1".into(), endpoint)].into() });
        let port_of = |id: &str| {
            let pod = Expected { id: id.parse().unwrap(), pod_uid: Some("u1".parse().unwrap()) };
            exported_port(&catalog, &pod)
        };
        assert_eq!(port_of(peers), Some(8080));
        assert_eq!(port_of("spiffe://main.shop.borough/ns/shop/sa/api"), None);
    }
}
