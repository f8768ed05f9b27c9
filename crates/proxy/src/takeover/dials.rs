//! Carries the connections that the launcher passes to the proxy.

use std::{future::ready, io, net::SocketAddr, sync::Arc};

use borough_takeover::channel::{self, Answer};
use tokio::{
    io::Interest,
    net::{TcpStream, UnixStream},
    time::timeout,
};

use super::{TIME_LIMIT, say};
use crate::{
    Mesh,
    capture::Capture,
    outbound::{self, Destination},
    relay,
};

/// Reaches the server first, so that the app's dial fails if there is none.
pub(super) async fn dial(
    mut launcher: UnixStream,
    address: SocketAddr,
    mesh: &Arc<Mesh>,
    capture: &Capture,
) -> io::Result<()> {
    let Some(view) = mesh.view.load_full() else {
        return say(&mut launcher, Answer::Unknown).await;
    };
    let route = match capture.route_to(address) {
        Some(Destination::Outside(_)) if view.is_whole_and_current() => Err(Answer::Outside),
        Some(Destination::Outside(_)) => Err(Answer::Unknown),
        Some(route) => Ok(route),
        None => Err(Answer::Refused),
    };
    drop(view);
    let route = match route {
        Ok(route) => route,
        Err(answer) => return say(&mut launcher, answer).await,
    };

    let dialled = Some(address.ip()).filter(|ip| !ip.is_loopback());
    let mut connecting = Box::pin(outbound::connect(mesh, &route, dialled));
    // A Service with no endpoint refuses at once.
    let at_once = tokio::select! {
        biased;
        connected = &mut connecting => Some(connected),
        () = ready(()) => None,
    };
    if !matches!(at_once, Some(Err(_))) {
        say(&mut launcher, Answer::Pending).await?;
    }
    let connected = match at_once {
        Some(connected) => connected,
        None => connecting.await,
    };
    let (server, dialer) = match connected {
        Ok(connected) => connected,
        Err(error) => {
            tracing::debug!(?route, %error, "a dial failed");
            return say(&mut launcher, failure(&error)).await;
        }
    };
    say(&mut launcher, Answer::Connected).await?;
    let mut app = receive(launcher).await?;
    mesh.relays.spawn(async move {
        if let Err(error) = relay::relay(&mut app, server, dialer.as_ref()).await {
            tracing::debug!(%address, %error, "an outbound connection failed");
            relay::reset(app);
        }
    });
    Ok(())
}

/// A dial of a stand-in address that the app's own listener got.
pub(super) async fn take(
    mut launcher: UnixStream,
    mesh: &Arc<Mesh>,
    capture: &Capture,
) -> io::Result<()> {
    say(&mut launcher, Answer::Done).await?;
    let caller = receive(launcher).await?;
    let address = caller.local_addr()?;
    match capture.route_to((address.ip().to_canonical(), address.port()).into()) {
        Some(Destination::Outside(_)) | None => relay::reset(caller),
        Some(route) => outbound::spawn(caller, mesh, route),
    }
    Ok(())
}

async fn receive(launcher: UnixStream) -> io::Result<TcpStream> {
    let receiving =
        launcher.async_io(Interest::READABLE, || channel::receive_descriptor(&launcher));
    let stream = std::net::TcpStream::from(timeout(TIME_LIMIT, receiving).await??);
    stream.set_nonblocking(true)?;
    stream.set_nodelay(true)?;
    TcpStream::from_std(stream)
}

fn failure(error: &io::Error) -> Answer {
    match error.kind() {
        io::ErrorKind::TimedOut => Answer::TimedOut,
        io::ErrorKind::HostUnreachable | io::ErrorKind::NetworkUnreachable => Answer::Unreachable,
        _ => Answer::Refused,
    }
}
