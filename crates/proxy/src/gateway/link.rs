//! The life of one link, whichever end dialled it.

use std::{future::pending, io, pin::pin, sync::Arc, time::Duration};

use socket2::SockRef;
use tokio::{
    net::TcpStream,
    sync::{OwnedSemaphorePermit, oneshot},
    time::sleep,
};

use super::{inbound, peer::Peer};
use crate::{
    io::when_woken,
    tunnel::{Secured, Tunnel},
    workers::{Assigned, Work},
};

/// A link stays open with no stream, so that no call waits for its handshake.
const IDLE_LIMIT: Duration = Duration::from_secs(30 * 24 * 3600);
/// A link whose certificate is outdated still takes streams for this long, while another is dialled.
const HANDOVER: Duration = Duration::from_secs(10);

/// A second descriptor of a link's socket. Only the handshake shows to which replica a link leads, and so
/// on which worker it belongs. It then moves there by means of this.
pub(super) fn duplicate(socket: &TcpStream) -> io::Result<std::net::TcpStream> {
    Ok(SockRef::from(socket).try_clone()?.into())
}

/// Starts the link's task, on a worker with the fewest links to that replica. Returns once each end has
/// accepted the other.
pub(super) async fn start(
    peer: &Arc<Peer>,
    secured: Secured,
    duplicate: std::net::TcpStream,
    is_dialled: bool,
) -> io::Result<()> {
    let permit = peer.share.links.clone().try_acquire_owned();
    let permit = permit.map_err(|_| io::Error::other("the peer has too many links"))?;
    let (started, outcome) = oneshot::channel();
    let taken = peer.links.workers_linked_to(secured.peer());
    let placement = peer.context.dispatcher.place_apart(Work::Link, &taken);
    let peer = peer.clone();
    placement.run(move |assigned| match secured.move_here(duplicate) {
        Ok(secured) => {
            peer.spawn(run(peer.clone(), secured, is_dialled, started, permit, assigned))
        }
        Err(error) => drop(started.send(Err(error))),
    });
    outcome.await.map_err(|_| io::Error::other("the plane is a peer no longer"))?
}

async fn run(
    peer: Arc<Peer>,
    secured: Secured,
    is_dialled: bool,
    started: oneshot::Sender<io::Result<()>>,
    _permit: OwnedSemaphorePermit,
    _assigned: Assigned,
) {
    let driver = secured.into_link(peer.share.resources.clone());
    let tunnel = driver.tunnel.clone();
    let account = driver.account().clone();
    // In TLS 1.3 a client is done before its certificate is judged, so the server speaks first. A
    // client that has no use for the link hangs up without an answer, before any stream is put on it.
    if !is_dialled {
        tunnel.ping();
    }
    let spawn = |session| peer.spawn(inbound::serve(peer.clone(), session, account.open_another()));
    let mut driving = pin!(async {
        let ended = tokio::select! {
            biased;
            error = when_woken(peer.context.until_distrusted(tunnel.far_end())) => Err(error),
            ended = driver.run_with_pings(IDLE_LIMIT, spawn) => ended,
        };
        ended.err().unwrap_or_else(|| io::ErrorKind::UnexpectedEof.into())
    });
    tokio::select! {
        error = &mut driving => return drop(started.send(Err(error))),
        () = tunnel.greeted() => {}
    }

    let _listed = peer.links.add(tunnel.clone(), is_dialled);
    let replica = tunnel.peer().pod_uid.as_ref().map(|uid| uid.as_str());
    tracing::info!(peer = %peer.domain, replica, is_dialled, "a link is up");
    peer.clear_failure();
    let _ = started.send(Ok(()));
    let cause = tokio::select! {
        biased;
        error = driving => error,
        never = when_woken(drain_when_due(&peer, &tunnel)) => never,
        never = tunnel.keep_announcing(&peer.context.dispatcher) => never,
    };
    if tunnel.is_draining() && cause.kind() != io::ErrorKind::TimedOut {
        tracing::info!(peer = %peer.domain, replica, "a link has closed");
    } else {
        tracing::warn!(peer = %peer.domain, replica, %cause, "a link is lost");
    }
}

/// Open streams outlive the link's certificate, as a proxy's connections do. New ones do not.
async fn drain_when_due(peer: &Peer, tunnel: &Tunnel) -> ! {
    let context = &peer.context;
    let on_stop = async {
        context.draining.cancelled().await;
        tunnel.go_away();
    };
    let when_outdated = async {
        context.until_outdated(tunnel.far_end()).await;
        tunnel.go_away();
        sleep(HANDOVER).await;
        tunnel.retire();
    };
    tokio::join!(on_stop, when_outdated);
    pending().await
}
