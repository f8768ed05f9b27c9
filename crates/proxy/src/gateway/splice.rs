//! Copies a stream between a link and a local connection, with its half-closes, its resets, and the
//! notice that its path is about to close.

use std::{
    future::poll_fn,
    io,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    task::{Context, Poll},
    time::Duration,
};

use borough_api::{
    gateway,
    v1::{GatewayFault, GatewayOpen},
};
use tokio::{io::AsyncWriteExt, net::TcpStream, time::timeout};
use tokio_rustls::server::TlsStream;

use super::peer::Counters;
use crate::{
    io::{CLOSE_TIME_LIMIT, Pipe, Replay, Stream, linger},
    memory::Account,
    tcp::{Fault, poll_copy},
    tunnel::Session,
};

const OPEN_TIME_LIMIT: Duration = Duration::from_secs(5);

/// One side of a splice. The defaults suit a socket to a server, which has no say in the path.
pub(super) trait Leg: Stream {
    /// Ready once the path on this side is about to close.
    fn poll_draining(&self, _: &Context<'_>) -> Poll<()> {
        Poll::Pending
    }

    /// Passes that on from the other side. An error ends the splice.
    fn announce_draining(&self) -> io::Result<()> {
        Ok(())
    }

    /// Whether its far end is known to read no more.
    fn is_cut_off(&self) -> bool {
        false
    }
}

/// One direction of a splice.
struct Flow<'a> {
    pipe: Pipe,
    bytes: &'a AtomicU64,
    has_ended: bool,
    has_announced_draining: bool,
}

impl Leg for TcpStream {}

impl Leg for Session {
    fn poll_draining(&self, cx: &Context<'_>) -> Poll<()> {
        Session::poll_draining(self, cx)
    }

    fn announce_draining(&self) -> io::Result<()> {
        Session::announce_draining(self);
        Ok(())
    }

    fn is_cut_off(&self) -> bool {
        Session::is_cut_off(self)
    }
}

/// A caller with a connection of its own has no way to hear a notice. It is cut off, and dials again.
impl Leg for TlsStream<Replay<TcpStream>> {
    fn announce_draining(&self) -> io::Result<()> {
        Err(io::Error::new(io::ErrorKind::ConnectionAborted, "its path is about to close"))
    }
}

pub(super) async fn read_open(caller: &mut dyn Leg) -> Result<GatewayOpen, GatewayFault> {
    let open = timeout(OPEN_TIME_LIMIT, gateway::read(caller)).await;
    open.ok().and_then(Result::ok).ok_or(GatewayFault::BadOpen)
}

pub(super) async fn refuse(caller: &mut dyn Leg, fault: GatewayFault) {
    if let Ok(Ok(())) = timeout(CLOSE_TIME_LIMIT, caller.write_u8(fault as u8)).await {
        let _ = linger(caller).await;
    }
}

/// Returns when both directions have ended. After an error, both legs have to be reset.
pub(super) async fn splice(
    local: &mut dyn Leg,
    link: &mut dyn Leg,
    counters: &Counters,
    account: &Account,
) -> io::Result<()> {
    let _counted = counters.count_stream();
    let mut sending = Flow::new(&counters.sent_bytes, account);
    let mut receiving = Flow::new(&counters.received_bytes, account);
    poll_fn(|cx| {
        sending.advance(cx, local, link, &mut receiving.pipe)?;
        receiving.advance(cx, link, local, &mut sending.pipe)?;
        let is_done = (sending.has_ended && (receiving.has_ended || local.is_cut_off()))
            || (receiving.has_ended && link.is_cut_off());
        if is_done { Poll::Ready(Ok(())) } else { Poll::Pending }
    })
    .await
}

impl<'a> Flow<'a> {
    fn new(bytes: &'a AtomicU64, account: &Account) -> Self {
        let pipe = Pipe::default().charged_to(account);
        Self { pipe, bytes, has_ended: false, has_announced_draining: false }
    }

    fn advance(
        &mut self,
        cx: &mut Context<'_>,
        source: &mut dyn Leg,
        destination: &mut dyn Leg,
        opposite: &mut Pipe,
    ) -> io::Result<()> {
        if source.poll_draining(cx).is_ready()
            && !std::mem::replace(&mut self.has_announced_draining, true)
        {
            destination.announce_draining()?;
        }
        if self.has_ended {
            return Ok(());
        }
        let bytes = self.bytes;
        let count = |count: usize| {
            bytes.fetch_add(count as u64, Relaxed);
        };
        match poll_copy(cx, &mut self.pipe, source, destination, |_| Ok(()), count) {
            Poll::Pending => return Ok(()),
            Poll::Ready(Ok(())) => {}
            // What the destination sent before it closed, such as a refusal, still has to get out.
            Poll::Ready(Err(Fault::Write(kind))) => opposite.note_failed_write_to_source(kind),
            Poll::Ready(Err(Fault::Read(kind))) => return Err(kind.into()),
            Poll::Ready(Err(Fault::Unauthorized | Fault::Forged)) => {
                return Err(io::ErrorKind::PermissionDenied.into());
            }
        }
        self.has_ended = true;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tokio::{io::AsyncReadExt, net::TcpListener, task::JoinHandle};

    use super::*;

    async fn pair() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        (near, listener.accept().await.unwrap().0)
    }

    /// The outer ends of a splice, and its outcome with the bytes that it sent and received.
    async fn spliced() -> (TcpStream, TcpStream, JoinHandle<io::Result<[u64; 2]>>) {
        let (client, mut local) = pair().await;
        let (mut link, server) = pair().await;
        let splicing = tokio::spawn(async move {
            let counters = Counters::default();
            splice(&mut local, &mut link, &counters, &Account::default()).await?;
            Ok([counters.sent_bytes.load(Relaxed), counters.received_bytes.load(Relaxed)])
        });
        (client, server, splicing)
    }

    async fn say_last(speaker: &mut TcpStream, listener: &mut TcpStream, words: &str) {
        speaker.write_all(words.as_bytes()).await.unwrap();
        speaker.shutdown().await.unwrap();
        let mut heard = String::new();
        listener.read_to_string(&mut heard).await.unwrap();
        assert_eq!(heard, words);
    }

    #[tokio::test]
    async fn one_direction_goes_on_after_the_other_has_ended() {
        let (mut client, mut server, splicing) = spliced().await;
        say_last(&mut client, &mut server, "question").await;
        say_last(&mut server, &mut client, "answer").await;
        assert_eq!(splicing.await.unwrap().unwrap(), [8, 6]);
    }

    #[tokio::test]
    async fn a_reset_is_not_passed_on_as_an_end() {
        let (_client, server, splicing) = spliced().await;
        crate::io::reset(server);
        assert_eq!(splicing.await.unwrap().unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    }
}
