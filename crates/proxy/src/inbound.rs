//! Accepts tunnels, and carries their connections to the pod's own app and nowhere else.

use std::{
    io,
    net::{IpAddr, Ipv4Addr},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use borough_api::{
    listen,
    lobby::Lobby,
    v1::{Direction, LocalPod, SeriesKey},
};
use borough_pki::Peer;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::{
    Mesh,
    relay::{self, Handling},
    tunnel::{Acceptor, MAX_DIALS_PER_POD, Open, Tunnel, Verdict},
};

/// Shorter than the caller's own limit, so that it hears why.
const APP_CONNECT_TIME_LIMIT: Duration = Duration::from_secs(3);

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
        let (key, address) = (
            series_key(tunnel.peer(), &open, &view.pod),
            match mesh.may_call(tunnel.peer(), open.port, &view.pod) {
                true => app_address(&open, &view.pod, mesh.pod_ip).ok_or(Verdict::PortClosed),
                false => Err(Verdict::NotExported),
            },
        );
        let handling = if view.pod.opaque_ports.contains(&open.port.into()) {
            Handling::Opaque
        } else {
            Handling::ToApp
        };
        drop(view);

        let connected = match address {
            Ok(address) => {
                connect(mesh.pod_ip, address, open.port).await.map_err(|_| Verdict::AppRefused)
            }
            Err(refusal) => Err(refusal),
        };
        let mut app = match connected {
            Ok(app) => app,
            Err(refusal) => {
                mesh.observer.failed(key, &refusal.to_error(open.port));
                tunnel.answer(refusal).await?;
                continue;
            }
        };
        tunnel.answer(Verdict::Accepted).await?;
        let link = mesh.observer.opened(key);
        let admission = tunnel.admission(Some(open.port));
        let carried = {
            let carry = pin!(
                tunnel.carry(async |session| relay::relay(session, &mut app, link, handling).await)
            );
            mesh.while_admitted(admission, carry).await
        };
        if !carried.inspect_err(|_| relay::reset(app))? {
            break;
        }
        tunnel.say_done().await?;
    }
    Ok(())
}

/// The Service's name is the caller's claim, and counts only if that Service selects this pod.
fn series_key(peer: &Peer, open: &Open, pod: &LocalPod) -> SeriesKey {
    SeriesKey {
        direction: Direction::Inbound.into(),
        peer_pod_uid: peer.pod_uid.as_ref().map(ToString::to_string).unwrap_or_default(),
        peer_spiffe_id: peer.id.to_string(),
        service: pod.services.iter().find(|own| **own == open.service).cloned().unwrap_or_default(),
    }
}

/// A port that the app bound to loopback refuses a dial of the pod's address, and so stays private
/// unless the pod lists it.
fn app_address(open: &Open, pod: &LocalPod, pod_ip: IpAddr) -> Option<IpAddr> {
    let port = u32::from(open.port);
    let address =
        if pod.loopback_ports.contains(&port) { Ipv4Addr::LOCALHOST.into() } else { pod_ip };
    pod.open_ports.contains(&port).then_some(address)
}

/// Always from the pod's address: apps such as Postgres trust 127.0.0.1 with no password.
async fn connect(pod_ip: IpAddr, address: IpAddr, port: u16) -> io::Result<TcpStream> {
    let app = if address == pod_ip && !pod_ip.is_loopback() {
        // The kernel picks that source itself, and a bind would use up ports sooner.
        tokio::time::timeout(APP_CONNECT_TIME_LIMIT, TcpStream::connect((address, port))).await??
    } else {
        let socket = if pod_ip.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind((pod_ip, 0).into())?;
        tokio::time::timeout(APP_CONNECT_TIME_LIMIT, socket.connect((address, port).into()))
            .await??
    };
    app.set_nodelay(true)?;
    Ok(app)
}
