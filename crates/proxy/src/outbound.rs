//! Carries the app's connections to where they were meant to go.

mod balancer;
mod dialer;
mod load;
mod rules;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use borough_api::{listen, v1::Direction};
use tokio::net::{TcpListener, TcpStream};

pub(crate) use self::{
    balancer::{Balancers, Target},
    dialer::Dialer,
    rules::{Allowance, MAX_REPLAY_BYTES},
};
pub(crate) use crate::view::{Destination, address_label, is_named, opens};
use crate::{
    Mesh,
    observe::plaintext_key,
    relay::{self, Handling, Server},
};

/// A slow network outside the cluster is not the proxy's to judge.
const OUTSIDE_CONNECT_TIME_LIMIT: Duration = Duration::from_secs(30);

/// Carries every connection that comes to `listener` along one route.
pub(crate) async fn serve(listener: TcpListener, mesh: Arc<Mesh>, route: Destination) {
    loop {
        spawn(listen::accept(&listener).await.0, &mesh, route.clone());
    }
}

pub(crate) fn spawn(mut app: TcpStream, mesh: &Arc<Mesh>, route: Destination) {
    let carrier = mesh.clone();
    mesh.relays.spawn(async move {
        let carry = async {
            // Boxed, so that an open connection does not keep the memory of a handshake.
            let (server, dialer) = Box::pin(connect(&carrier, &route, None)).await?;
            relay::relay(&mut app, server, dialer.as_ref()).await
        };
        if let Err(error) = carry.await {
            tracing::debug!(?route, %error, "an outbound connection failed");
            relay::reset(app);
        }
    });
}

/// `dialled` is the address that the app asked for, unless that was a stand-in.
pub(crate) async fn connect(
    mesh: &Arc<Mesh>,
    route: &Destination,
    dialled: Option<IpAddr>,
) -> io::Result<(Server, Option<Dialer>)> {
    let Destination::Outside(address) = *route else {
        let dialer = Dialer::new(mesh, route, dialled.map(|ip| ip.is_ipv6()));
        return Ok((dialer.connect(None).await?, Some(dialer)));
    };
    let mut key = plaintext_key(Direction::Outbound, address.ip());
    key.service =
        mesh.view.load().iter().filter_map(|view| view.service_at(address.ip())).collect();
    let stream = dial_plain(mesh, address, OUTSIDE_CONNECT_TIME_LIMIT).await;
    let stream = stream.inspect_err(|error| mesh.observer.failed(key.clone(), error))?;
    Ok((Server::plain(stream, mesh.observer.opened(key), Handling::Opaque), None))
}

async fn dial_plain(mesh: &Mesh, address: SocketAddr, limit: Duration) -> io::Result<TcpStream> {
    let stream = tokio::time::timeout(limit, TcpStream::connect(address)).await??;
    mesh.ports.note_own_dial(address);
    relay::tune_for_network(&stream)?;
    Ok(stream)
}
