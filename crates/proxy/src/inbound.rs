//! Accepts tunnels, and carries their connections to the pod's own app and nowhere else.

mod app;
pub(crate) mod plaintext;

use std::{io, net::IpAddr, sync::Arc};

use borough_api::{
    handshake_limiter::HandshakeLimiter,
    keyed_semaphore::{KeyedPermit, KeyedSemaphore},
    listen,
    v1::{Direction, LocalPod, SeriesKey},
};
use borough_config::{PodUid, ports};
use borough_pki::{PeerIdentity, SpiffeId};
use tokio::net::TcpListener;

use crate::{
    Mesh, View,
    admission::Admitted,
    authz::Client,
    relay::{self, Server},
    tunnel::{Acceptor, Open, OpenReply, SERVER_IDLE_LIMIT, Session},
};

const MAX_HANDSHAKES: usize = 256;
/// A proxy dials once at a time, but those of another cluster may share an address.
const FAIR_SHARE_OF_HANDSHAKES: usize = 16;

/// Room for 32,768 connections.
const MAX_TUNNELS_PER_CALLER: usize = 128;
/// Of connections that are held only to be told no in their own protocol.
const MAX_REFUSALS_PER_CALLER: usize = 256;

/// What each calling pod has of this proxy.
struct Callers {
    mesh: Arc<Mesh>,
    tunnels: KeyedSemaphore<Caller>,
    refusals: KeyedSemaphore<Caller>,
}

type Caller = (SpiffeId, Option<PodUid>);

pub(crate) async fn serve(listener: TcpListener, mesh: &Arc<Mesh>) -> ! {
    let acceptor = Acceptor::new(&mesh.keyring, mesh.pool.resources.clone());
    let mut lobby = HandshakeLimiter::new(MAX_HANDSHAKES, FAIR_SHARE_OF_HANDSHAKES);
    let callers = Arc::new(Callers {
        mesh: mesh.clone(),
        tunnels: KeyedSemaphore::new(MAX_TUNNELS_PER_CALLER),
        refusals: KeyedSemaphore::new(MAX_REFUSALS_PER_CALLER),
    });
    loop {
        let (stream, client) = listen::accept(&listener).await;
        let (mut seat, acceptor, callers) =
            (lobby.acquire(client.ip()).await, acceptor.clone(), callers.clone());
        // Boxed, so that an open tunnel does not keep the memory of its handshake.
        let accepting = Box::pin(async move { seat.run(acceptor.accept(stream)).await? });
        tokio::spawn(async move {
            let serve = async {
                let carrier = accepting.await?;
                let place = callers.tunnels.try_acquire(caller(carrier.tunnel.peer()));
                let _place = place.ok_or_else(|| io::Error::other("its caller has too many"))?;
                let carry = |session, open| spawn(session, open, client.ip(), &callers);
                carrier.run(SERVER_IDLE_LIMIT, carry).await
            };
            if let Err(error) = serve.await {
                tracing::debug!(%client, %error, "a tunnel failed");
            }
        });
    }
}

fn spawn(mut session: Session, open: Open, from: IpAddr, callers: &Arc<Callers>) {
    let Callers { mesh, .. } = &**callers;
    let is_welcome = !mesh.relays.is_closed() && session.tunnel().is_still_trusted(&mesh.keyring);
    let Some(view) = mesh.view.load_full().filter(|_| is_welcome) else {
        return session.answer(OpenReply::Retired);
    };
    let callers = callers.clone();
    tokio::spawn(async move {
        let carry = async {
            // Boxed, so that an open connection does not keep the memory of its dial.
            let receiving = Box::pin(receive(&session, open, from, view, &callers));
            let Some((server, admitted, _place)) = receiving.await? else { return Ok(()) };
            tokio::select! {
                biased;
                error = admitted => Err(error),
                relayed = relay::relay(&mut session, server, None) => relayed,
            }
        };
        if let Err(error) = carry.await {
            let caller = &session.tunnel().peer().id;
            tracing::debug!(%caller, %error, "an inbound connection failed");
        }
    });
}

fn caller(peer: &PeerIdentity) -> Caller {
    (peer.id.clone(), peer.pod_uid.clone())
}

/// Dials the app and gives the caller its verdict. `None` if that is a refusal.
async fn receive(
    session: &Session,
    open: Open,
    from: IpAddr,
    view: Arc<View>,
    Callers { mesh, refusals, .. }: &Callers,
) -> io::Result<Option<(Server, Admitted, Option<KeyedPermit>)>> {
    let tunnel = session.tunnel();
    let key = series_key(tunnel.peer(), &open, &view.pod);
    let call = if mesh.may_call(tunnel.peer(), open.port, &view.pod) {
        app_call(from, &open, &view, mesh).ok_or(OpenReply::PortClosed)
    } else {
        Err(OpenReply::NotExported)
    };
    let handling = app::handling(open.port, &view.pod);
    let id = tunnel.peer().id.clone();
    let visitor = Client::Meshed { is_own: mesh.counts_as_own(&id.trust_domain, &view.pod), id };
    drop(view);
    let guard = mesh
        .authorizer
        .for_connection(visitor, open.port)
        .ok_or(io::ErrorKind::PermissionDenied)?;
    let place = guard.is_denied().then(|| refusals.try_acquire(caller(tunnel.peer())));
    let connected = match call {
        Ok(_) if matches!(place, Some(None)) => Err(OpenReply::AppRefused),
        Ok(call) => app::receive(mesh, call, guard, key.clone(), handling)
            .await
            .map_err(|_| OpenReply::AppRefused),
        Err(refusal) => Err(refusal),
    };
    let server = match connected {
        Ok(server) => server,
        Err(refusal) => {
            mesh.observer.failed(key, &refusal.to_error(open.port));
            session.answer(refusal);
            return Ok(None);
        }
    };
    server.meter.link.confirm();
    let admitted = mesh.admit(tunnel.admission(Some(open.port)))?;
    session.answer(OpenReply::Accepted);
    Ok(Some((server, admitted, place.flatten())))
}

/// The Service's name is the caller's claim, and counts only if that Service selects this pod.
fn series_key(peer: &PeerIdentity, open: &Open, pod: &LocalPod) -> SeriesKey {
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
fn app_call(from: IpAddr, open: &Open, view: &View, mesh: &Mesh) -> Option<app::Call> {
    let (config, port) = (&mesh.config, open.port);
    let wanted = config.other_ip.filter(|_| open.is_for_other_address).unwrap_or(config.pod_ip);
    let mut own = [wanted].into_iter().chain(mesh.pod_ips());
    let local = own.find(|ip| mesh.ports.is_served((*ip, port).into())).unwrap_or(wanted);
    let is_same_family = from.is_ipv4() == local.is_ipv4();
    (!ports::OF_PROXY.contains(&port)).then(|| app::Call {
        caller: if is_same_family { from } else { view.other_address_of(from).unwrap_or(from) },
        caller_port: None,
        local: (local, port).into(),
        is_for_loopback: view.pod.loopback_ports.contains(&port.into()),
    })
}
