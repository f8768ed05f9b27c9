//! Carries calls from outside the mesh to the app, at a port that was taken over or redirected.

use std::{io, net::SocketAddr, sync::Arc};

use borough_api::{
    listen,
    v1::{Direction, SeriesKey},
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
};

use super::app;
use crate::{
    Mesh,
    authz::Client,
    observe::{Link, plaintext_key},
    relay::{self, Handling},
};

/// Anyone can open these, and they must not use up the memory that meshed calls need.
const MAX_CONNECTIONS: usize = 8192;
static ROOM: Semaphore = Semaphore::const_new(MAX_CONNECTIONS);

/// Apart, so that no other pod can crowd the probes out.
static NODES_ROOM: Semaphore = Semaphore::const_new(MAX_CONNECTIONS);
/// Callers that a Policy shuts out get so few of them, and past that no answer.
static REFUSING: Semaphore = Semaphore::const_new(256);

/// `destination` says which of the pod's addresses one connection was for.
pub(crate) async fn serve(
    listener: TcpListener,
    mesh: Arc<Mesh>,
    destination: impl Fn(&TcpStream) -> Option<SocketAddr>,
) {
    loop {
        let (mut client, caller) = listen::accept(&listener).await;
        let room = if mesh.authorizer.is_kubelet(caller.ip()) { &NODES_ROOM } else { &ROOM };
        let (Some(local), Ok(room), carrier) =
            (destination(&client), room.try_acquire(), mesh.clone())
        else {
            relay::reset(client);
            continue;
        };
        mesh.relays.spawn(async move {
            if let Err(error) = carry(&mut client, caller, local, &carrier).await {
                tracing::debug!(%caller, %error, "a connection in plaintext failed");
                relay::reset(client);
            }
            drop(room);
        });
    }
}

async fn carry(
    client: &mut TcpStream,
    from: SocketAddr,
    local: SocketAddr,
    mesh: &Arc<Mesh>,
) -> io::Result<()> {
    let _refusing;
    let caller = from.ip();
    let call = app::Call { caller, caller_port: Some(from.port()), local, is_for_loopback: false };
    let server = if caller == local.ip() || mesh.pod_ips().any(|own| own == caller) {
        app::connect(mesh, call, Link::unobserved, Handling::Opaque).await?
    } else {
        relay::tune_for_network(client)?;
        let handling = mesh
            .view
            .load()
            .as_ref()
            .map_or(Handling::Opaque, |view| app::handling(local.port(), &view.pod));
        let guard = mesh
            .authorizer
            .for_connection(Client::Plaintext(caller), local.port())
            .ok_or(io::ErrorKind::PermissionDenied)?;
        if guard.is_denied() && !guard.is_kubelet() {
            _refusing = REFUSING.try_acquire().or(Err(io::ErrorKind::PermissionDenied))?;
        }
        let key =
            SeriesKey { port: local.port().into(), ..plaintext_key(Direction::Inbound, caller) };
        app::receive(mesh, call, guard, key, handling).await?
    };
    relay::relay(client, server, None).await
}
