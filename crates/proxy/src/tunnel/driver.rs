//! The task of a tunnel, which moves frames between its socket and its sessions.

use std::{
    future::poll_fn,
    io,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::time::{Instant, Sleep, sleep};

use super::{
    Open, Session, Tunnel,
    mux::Mux,
    stream::TlsStream,
    wire::{Decoder, SessionId, Version, protocol_error},
};
use crate::io::alarm::has_come;

/// How long a session may keep credit that it does not use.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

/// Dropping it resets the tunnel's sessions.
pub(crate) struct ConnectionDriver {
    pub(crate) tunnel: Arc<Tunnel>,
    decoder: Decoder,
    idle_since: Option<Instant>,
    reviewed: Instant,
}

impl ConnectionDriver {
    pub(super) fn new(tunnel: Arc<Tunnel>, version: Version) -> Box<Self> {
        let decoder = Decoder::new(version);
        Box::new(Self { tunnel, decoder, idle_since: None, reviewed: Instant::now() })
    }

    /// Runs until the tunnel fails, is retired and empty, or has had no session for `idle_limit`.
    pub(crate) async fn run(
        mut self: Box<Self>,
        idle_limit: Duration,
        mut serve: impl FnMut(Session, Open),
    ) -> io::Result<()> {
        let mut alarm = pin!(sleep(idle_limit));
        let mut opened = Vec::new();
        poll_fn(|cx| {
            let outcome = self.poll(cx, idle_limit, alarm.as_mut(), &mut opened);
            // `serve` runs after the lock is released, as dropping a session takes that lock.
            for (id, open) in std::mem::take(&mut opened) {
                serve(Session { tunnel: self.tunnel.clone(), id }, open);
            }
            outcome
        })
        .await
    }

    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        idle_limit: Duration,
        mut alarm: Pin<&mut Sleep>,
        opened: &mut Vec<(SessionId, Open)>,
    ) -> Poll<io::Result<()>> {
        let Self { tunnel, decoder, idle_since, reviewed } = self;
        let mux = &mut *tunnel.mux.lock();
        let mut stream = tunnel.stream.lock();
        let stream = stream.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        mux.outbox.driver = None;
        let is_open = stream.receive(cx, |mut bytes| {
            while let Some((id, received)) = decoder.next(&mut bytes)? {
                opened.extend(mux.receive(id, received)?.map(|open| (id, open)));
            }
            Ok(())
        })?;
        if mux.outbox.is_overfull() {
            return Poll::Ready(Err(protocol_error("requests and read none of the answers")));
        }

        *idle_since = mux.is_idle().then(|| idle_since.unwrap_or_else(Instant::now));
        if idle_since.is_some_and(|since| has_come(since + idle_limit, alarm.as_mut(), cx)) {
            mux.lose();
            return Poll::Ready(Ok(()));
        }
        if idle_since.is_none()
            && mux.needs_review()
            && has_come(*reviewed + REVIEW_INTERVAL, alarm, cx)
        {
            *reviewed = Instant::now();
            mux.review();
            cx.waker().wake_by_ref();
        }

        let is_sent = send(stream, mux, cx)?.is_ready();
        if !is_open || (is_sent && mux.is_drained()) {
            return Poll::Ready(Ok(()));
        }
        mux.outbox.driver = Some(cx.waker().clone());
        Poll::Pending
    }
}

impl Tunnel {
    /// Sends a part of a burst, so that the far end can begin on it while this one reads the rest.
    /// The driver has already been woken, and handles any error of this write.
    pub(super) fn send_ahead(&self, mux: &mut Mux) {
        if mux.outbox.has_full_batch()
            && let Some(stream) = self.stream.lock().as_mut().filter(|stream| stream.has_sent_all())
            && stream.seal(mux.outbox.staged()).is_ok()
        {
            mux.note_sent();
            stream.try_send();
        }
    }
}

impl Drop for ConnectionDriver {
    fn drop(&mut self) {
        self.tunnel.mux.lock().lose();
        *self.tunnel.stream.lock() = None;
    }
}

fn send(stream: &mut TlsStream, mux: &mut Mux, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
    ready!(stream.poll_send(cx))?;
    if mux.outbox.is_empty() {
        return Poll::Ready(Ok(()));
    }
    stream.seal(mux.outbox.staged())?;
    mux.note_sent();
    ready!(stream.poll_send(cx))?;
    // A session whose turn it is may have nothing to send any more.
    if !mux.outbox.is_empty() {
        cx.waker().wake_by_ref();
    }
    Poll::Ready(Ok(()))
}
