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
    Open, Session, Tunnel, keepalive,
    mux::Mux,
    stream::TlsStream,
    wire::{Decoder, SessionId, protocol_error},
};
use crate::{
    io::alarm::has_come,
    memory::{Account, Charge, SocketCharge},
};

/// How long a session may keep credit that it does not use.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// The keys and the state of TLS, and the far end's certificates.
const TLS_STATE_BYTES: usize = 12 * 1024;

/// Dropping it resets the tunnel's sessions.
pub(crate) struct ConnectionDriver {
    pub(crate) tunnel: Arc<Tunnel>,
    account: Account,
    _socket: Option<SocketCharge>,
    decoder: Decoder,
    idle_since: Option<Instant>,
    reviewed: Instant,
}

impl ConnectionDriver {
    pub(super) fn new(
        tunnel: Arc<Tunnel>,
        account: Account,
        mut socket: Option<SocketCharge>,
    ) -> Box<Self> {
        if let Some(socket) = &mut socket {
            socket.move_to(&account);
        }
        tunnel.mux.lock().charge = account.charge(TLS_STATE_BYTES);
        Box::new(Self {
            decoder: Decoder::new(tunnel.version),
            tunnel,
            account,
            _socket: socket,
            idle_since: None,
            reviewed: Instant::now(),
        })
    }

    pub(crate) fn account(&self) -> &Account {
        &self.account
    }

    /// Runs until the tunnel fails, is retired and empty, or has had no session for `idle_limit`.
    pub(crate) async fn run(
        mut self: Box<Self>,
        idle_limit: Duration,
        mut serve: impl FnMut(Session, Open),
    ) -> io::Result<()> {
        let mut alarm = pin!(sleep(idle_limit));
        let mut opened = Vec::new();
        let account = self.account.clone();
        let driving = poll_fn(|cx| {
            let outcome = self.poll(cx, idle_limit, alarm.as_mut(), &mut opened);
            // `serve` runs after the lock is released, as dropping a session takes that lock.
            if !opened.is_empty() {
                for (id, open) in std::mem::take(&mut opened) {
                    serve(Session { tunnel: self.tunnel.clone(), id }, open);
                }
            }
            outcome
        });
        account.guard(driving).await
    }

    /// Runs a tunnel to a gateway, and also watches it for silence.
    pub(crate) async fn run_with_pings(
        self: Box<Self>,
        idle_limit: Duration,
        mut serve: impl FnMut(Session),
    ) -> io::Result<()> {
        let tunnel = self.tunnel.clone();
        let log_stall = || {
            tracing::warn!(far_end = %tunnel.peer().id, "a tunnel is silent, so new calls avoid it");
        };
        tokio::select! {
            biased;
            ended = self.run(idle_limit, |session, _| serve(session)) => ended,
            silence = keepalive::until_lost(&tunnel.mux, log_stall) => Err(silence),
        }
    }

    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        idle_limit: Duration,
        mut alarm: Pin<&mut Sleep>,
        opened: &mut Vec<(SessionId, Open)>,
    ) -> Poll<io::Result<()>> {
        let Self { tunnel, account, decoder, idle_since, reviewed, .. } = self;
        let mux = &mut *tunnel.mux.lock();
        let mut stream = tunnel.stream.lock();
        let stream = stream.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        mux.outbox.driver = None;
        let partial_bytes = stream.partial_bytes();
        let is_open = stream.receive(cx, |mut bytes| {
            while let Some((id, received)) = decoder.next(&mut bytes)? {
                if let Some(open) = mux.receive(id, received)? {
                    opened.push((id, open));
                }
            }
            Ok(())
        })?;
        // On a slow link, one record of a large transfer can take seconds to arrive.
        if stream.partial_bytes() != partial_bytes {
            mux.note_progress();
        }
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
        mux.charge.set(TLS_STATE_BYTES + mux.footprint() + stream.footprint());
        account.set_sharers(mux.session_count());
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
        if mux.outbox.has_full_batch() {
            self.send_now(mux);
        }
    }

    pub(super) fn send_now(&self, mux: &mut Mux) {
        if let Some(stream) = self.stream.lock().as_mut().filter(|stream| stream.has_sent_all())
            && stream.seal(mux.outbox.staged()).is_ok()
        {
            mux.note_sent();
            stream.try_send();
        }
    }
}

impl Drop for ConnectionDriver {
    fn drop(&mut self) {
        let mut mux = self.tunnel.mux.lock();
        mux.lose();
        mux.charge = Charge::default();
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
