//! Accepts tunnels, and carries their connections to the pod's own app and nowhere else.

mod app;
pub(crate) mod plaintext;

use std::{
    io,
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use borough_api::{
    listen,
    lobby::Lobby,
    v1::{Direction, LocalPod, SeriesKey},
};
use borough_config::{Mode, ports};
use borough_pki::Peer;
use tokio::net::TcpListener;

use crate::{
    Mesh, View,
    admission::Admitted,
    guard::Visitor,
    relay::{self, Server},
    tunnel::{Acceptor, MAX_DIALS_PER_POD, Open, Tunnel, Verdict},
};

const MAX_HANDSHAKES: usize = 256;

pub(crate) async fn serve(listener: TcpListener, mesh: &Arc<Mesh>) -> ! {
    let (acceptor, mut lobby) =
        (Acceptor::new(&mesh.keyring), Lobby::new(MAX_HANDSHAKES, MAX_DIALS_PER_POD));
    loop {
        let (stream, client) = listen::accept(&listener).await;
        let (mut seat, acceptor, mesh) =
            (lobby.enter(client.ip()).await, acceptor.clone(), mesh.clone());
        // Boxed, so that an open tunnel does not keep the memory of its handshake.
        let accepting = Box::pin(async move { seat.during(acceptor.accept(stream)).await? });
        tokio::spawn(async move {
            if let Err(error) = async { serve_tunnel(accepting.await?, &mesh).await }.await {
                tracing::debug!(%client, %error, "a tunnel failed");
            }
        });
    }
}

async fn serve_tunnel(mut tunnel: Box<Tunnel>, mesh: &Mesh) -> io::Result<()> {
    while let Some(open) = tunnel.next_open(&mesh.keyring).await? {
        let Some(view) = mesh.view.load_full().filter(|_| !mesh.relays.is_closed()) else { break };
        let _carrying = mesh.relays.token();
        // Boxed, so that an open connection does not keep the memory of its dial.
        let Some((server, admitted)) = Box::pin(receive(&mut tunnel, open, view, mesh)).await?
        else {
            continue;
        };
        let relaying = relay::relay(&mut tunnel.session, server, None);
        tokio::select! {
            biased;
            error = admitted => return Err(error),
            relayed = relaying => relayed?,
        }
        if !tunnel.session.is_finished() {
            break;
        }
        tunnel.say_done().await?;
    }
    Ok(())
}

/// Dials the app and gives the caller its verdict. `None` if that is a refusal.
async fn receive(
    tunnel: &mut Tunnel,
    open: Open,
    view: Arc<View>,
    mesh: &Mesh,
) -> io::Result<Option<(Server, Admitted)>> {
    let key = series_key(tunnel.peer(), &open, &view.pod);
    let address = match mesh.may_call(tunnel.peer(), open.port, &view.pod) {
        true => app_address(open.port, &view.pod, mesh).ok_or(Verdict::PortClosed),
        false => Err(Verdict::NotExported),
    };
    let handling = app::handling(open.port, &view.pod);
    let id = tunnel.peer().id.clone();
    let visitor = Visitor::Meshed { is_own: mesh.counts_as_own(&id.trust_domain, &view.pod), id };
    drop(view);
    let guard = mesh.guards.post(visitor, open.port).ok_or(io::ErrorKind::PermissionDenied)?;
    let connected = match address {
        Ok(address) => {
            app::receive(mesh, (address, open.port).into(), guard, key.clone(), handling)
                .await
                .map_err(|_| Verdict::AppRefused)
        }
        Err(refusal) => Err(refusal),
    };
    let server = match connected {
        Ok(server) => server,
        Err(refusal) => {
            mesh.observer.failed(key, &refusal.to_error(open.port));
            tunnel.answer(refusal).await?;
            return Ok(None);
        }
    };
    server.meter.link.confirm();
    let admitted = mesh.admit(tunnel.admission(Some(open.port)))?;
    tunnel.answer(Verdict::Accepted).await?;
    Ok(Some((server, admitted)))
}

/// The Service's name is the caller's claim, and counts only if that Service selects this pod.
fn series_key(peer: &Peer, open: &Open, pod: &LocalPod) -> SeriesKey {
    SeriesKey {
        direction: Direction::Inbound.into(),
        peer_pod_uid: peer.pod_uid.as_ref().map(ToString::to_string).unwrap_or_default(),
        peer_spiffe_id: peer.id.to_string(),
        service: pod.services.iter().find(|own| **own == open.service).cloned().unwrap_or_default(),
        port: open.port.into(),
        ..SeriesKey::default()
    }
}

/// A port that the app bound to loopback refuses a dial of the pod's address, and so stays private
/// unless the pod lists it.
fn app_address(port: u16, pod: &LocalPod, mesh: &Mesh) -> Option<IpAddr> {
    let opens_any = mesh.config.mode == Mode::Nftables && !ports::OF_PROXY.contains(&port);
    let listed = pod.loopback_ports.contains(&port.into()).then_some(Ipv4Addr::LOCALHOST.into());
    let pod_ip = mesh.config.pod_ip;
    (opens_any || pod.open_ports.contains(&port.into()))
        .then(|| mesh.ports.moved_to(port, pod_ip).or(listed).unwrap_or(pod_ip))
}
