//! Carries the connections that the launcher passes to the proxy.

use std::{future::ready, io, net::SocketAddr, pin::pin, sync::Arc};

use borough_takeover::channel::{self, Answer};
use tokio::{
    io::Interest,
    net::{TcpStream, UnixStream},
    time::timeout,
};

use super::{TIME_LIMIT, Takeover, say};
use crate::{
    egress::Forbidden,
    io::{reset, tune_for_pod},
    memory::Caller,
    outbound::Outbound,
    relay,
    view::Destination,
    workers::{Assigned, Work},
};

pub(super) async fn dial(
    mut launcher: UnixStream,
    address: SocketAddr,
    cookie: Option<u64>,
    Takeover { view, capture, outbound, .. }: &Takeover,
) -> io::Result<()> {
    let Some(view) = view.load_full() else {
        return say(&mut launcher, Answer::Unknown).await;
    };
    let destination = match capture.destination_of(address) {
        Some(Destination::Outside(_)) => Err(match capture.egress.admit_direct(address, cookie) {
            Err(Forbidden) => Answer::Forbidden,
            Ok(()) if view.is_whole_and_current() => Answer::Outside,
            Ok(()) => Answer::Unknown,
        }),
        Some(destination) => Ok(destination),
        None => Err(Answer::Refused),
    };
    drop(view);
    match destination {
        Ok(destination) => carry(launcher, address, destination, outbound).await,
        Err(answer) => say(&mut launcher, answer).await,
    }
}

/// The worker is chosen before the server is dialled, so that the app's socket and its tunnel share one.
pub(crate) async fn carry(
    launcher: UnixStream,
    address: SocketAddr,
    destination: Destination,
    outbound: &Arc<Outbound>,
) -> io::Result<()> {
    let elsewhere = match outbound.dispatcher.place(Work::Connection).into_local() {
        Ok(assigned) => {
            return carry_here(launcher, address, destination, outbound, assigned).await;
        }
        Err(elsewhere) => elsewhere,
    };
    let outbound = outbound.clone();
    elsewhere.hand_over(launcher, move |launcher, assigned| {
        tokio::spawn(async move {
            carry_here(launcher, address, destination, &outbound, assigned).await
        });
    });
    Ok(())
}

/// Reaches the server first, so that the app's dial fails if there is none.
async fn carry_here(
    mut launcher: UnixStream,
    address: SocketAddr,
    destination: Destination,
    outbound: &Arc<Outbound>,
    assigned: Assigned,
) -> io::Result<()> {
    let dialled = Some(address.ip()).filter(|ip| !ip.is_loopback());
    let account = outbound.budget.open(Caller::App);
    let mut connecting = account.guard(Box::pin(outbound.connect(&destination, dialled, &account)));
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
    let plan = match connected {
        Ok(plan) => plan,
        Err(error) => {
            tracing::debug!(?destination, %error, "a dial failed");
            return say(&mut launcher, failure(&error)).await;
        }
    };
    say(&mut launcher, Answer::Connected).await?;
    let mut app = receive(launcher).await?;
    tune_for_pod(&app);
    let account = account.clone();
    outbound.relays.spawn(async move {
        let _assigned = assigned;
        let _socket = account.charge_socket(&app);
        let carried = account.guard(pin!(relay::relay(&mut app, plan))).await;
        if let Err(error) = carried {
            tracing::debug!(%address, %error, "an outbound connection failed");
            reset(app);
        }
    });
    Ok(())
}

/// A dial of a stand-in address that the app's own listener got.
pub(super) async fn take(
    mut launcher: UnixStream,
    Takeover { capture, outbound, .. }: &Takeover,
) -> io::Result<()> {
    say(&mut launcher, Answer::Done).await?;
    let caller = receive(launcher).await?;
    let address = caller.local_addr()?;
    match capture.destination_of((address.ip().to_canonical(), address.port()).into()) {
        Some(Destination::Outside(_)) | None => reset(caller),
        Some(destination) => outbound.spawn(caller, destination),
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
