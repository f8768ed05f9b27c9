//! Carries calls from outside the mesh to the app, at a port that was taken over or redirected.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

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
    guard::Visitor,
    observe::{Link, plaintext_key},
    relay::{self, Handling, Server},
};

/// Anyone can open these, and they must not use up the memory that meshed calls need.
const MAX_CONNECTIONS: usize = 8192;
static ROOM: Semaphore = Semaphore::const_new(MAX_CONNECTIONS);

/// Apart, so that no other pod can crowd the probes out.
static NODES_ROOM: Semaphore = Semaphore::const_new(MAX_CONNECTIONS);
/// Callers that a Policy shuts out get so few of them, and past that no answer.
static REFUSING: Semaphore = Semaphore::const_new(256);

/// `destination` says where the app is, for one connection.
pub(crate) async fn serve(
    listener: TcpListener,
    mesh: Arc<Mesh>,
    destination: impl Fn(&TcpStream) -> Option<SocketAddr>,
) {
    loop {
        let (mut client, caller) = listen::accept(&listener).await;
        let room = if mesh.guards.is_kubelet(caller.ip()) { &NODES_ROOM } else { &ROOM };
        let (Some(app), Ok(room), carrier) =
            (destination(&client), room.try_acquire(), mesh.clone())
        else {
            relay::reset(client);
            continue;
        };
        mesh.relays.spawn(async move {
            if let Err(error) = carry(&mut client, caller.ip(), app, &carrier).await {
                tracing::debug!(%caller, %error, "a connection in plaintext failed");
                relay::reset(client);
            }
            drop(room);
        });
    }
}

async fn carry(
    client: &mut TcpStream,
    caller: IpAddr,
    app: SocketAddr,
    mesh: &Mesh,
) -> io::Result<()> {
    let _refusing;
    let server = if caller == Ipv6Addr::LOCALHOST {
        // The app's call of `localhost` stays a local one.
        let stream = TcpStream::connect(app).await?;
        stream.set_nodelay(true)?;
        Server::plain(stream, Link::unobserved(), Handling::Opaque)
    } else if caller == Ipv4Addr::LOCALHOST || mesh.pod_ips().any(|own| own == caller) {
        Server::plain(app::connect(mesh, app).await?, Link::unobserved(), Handling::Opaque)
    } else {
        relay::tune_for_network(client)?;
        let handling = mesh
            .view
            .load()
            .as_ref()
            .map_or(Handling::Opaque, |view| app::handling(app.port(), &view.pod));
        let guard = mesh
            .guards
            .post(Visitor::Plaintext(caller), app.port())
            .ok_or(io::ErrorKind::PermissionDenied)?;
        if guard.is_shut() && !guard.is_kubelet() {
            _refusing = REFUSING.try_acquire().or(Err(io::ErrorKind::PermissionDenied))?;
        }
        let key =
            SeriesKey { port: app.port().into(), ..plaintext_key(Direction::Inbound, caller) };
        app::receive(mesh, app, guard, key, handling).await?
    };
    relay::relay(client, server, None).await
}
