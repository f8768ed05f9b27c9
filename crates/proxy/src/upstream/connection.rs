//! One connection to a server: the pod's own app, another pod's proxy, or a pod with no proxy.

use std::{
    io,
    mem::MaybeUninit,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use socket2::SockRef;
use tokio::{io::ReadBuf, net::TcpStream, time::Instant};
use tokio_util::sync::CancellationToken;

use crate::{
    admission::Admitted,
    app_port::SHORTEST_IDLE_TIMEOUT,
    balance::{Host, Purpose},
    io::{Stream, linger},
    memory::{Account, SocketCharge},
    metrics::ConnectionMetrics,
    tunnel::Session,
};

/// A connection that is older than so many of its waits is not kept for another client. A server whose
/// workers are all taken by kept connections thus makes nobody wait much longer, however many callers it has.
const MAX_AGE_IN_WAITS: u32 = 10;

/// Dropping it resets the connection.
pub(crate) struct Upstream {
    transport: Box<dyn Transport>,
    /// Set if the server is another proxy or outside the mesh, for as long as it may be called.
    admitted: Option<Admitted>,
    pub(crate) meters: Meters,
    pub(crate) is_to_proxy: bool,
    /// Whether the far end says so when its app closes an idle HTTP/1 connection. A request that
    /// crosses that close can then be sent again.
    pub(crate) reports_idle_close: bool,
    /// Whether its bytes are to be carried as plain TCP, whatever they look like.
    pub(crate) is_opaque: bool,
    /// When its last HTTP/1 exchange ended, if it has had one.
    pub(crate) idle_since: Option<Instant>,
    /// How long it would wait for another client after its own has gone. `None` if it may serve no other.
    pub(crate) keep_time: Option<Duration>,
    /// What it was kept for, while it has served only earlier clients than its present one.
    kept_for: Option<Purpose>,
    dialled_at: Instant,
}

/// Where the requests on a connection are counted.
#[derive(Clone)]
pub(crate) struct Meters {
    pub(crate) metrics: Arc<ConnectionMetrics>,
    /// Set if a balancer chose the server, and so wants to know its load.
    pub(crate) host: Option<Arc<Host>>,
}

pub(crate) trait Transport: Send {
    fn stream(&mut self) -> &mut dyn Stream;

    /// The socket, if the transport has one to itself.
    fn socket(&self) -> Option<&TcpStream> {
        None
    }

    /// Set if it passes through gateways. It fires when one of them is about to close that path.
    fn draining(&self) -> Option<&CancellationToken> {
        None
    }

    /// Moves what the transport holds to this account.
    fn charge_to(&mut self, _: &Account) {}

    /// Tells the far end that it now carries another connection of the app.
    fn announce_reuse(&self) {}

    /// Drops the transport with no reset, after both sides have closed in good order.
    fn finish(self: Box<Self>) {}
}

struct Plain {
    stream: TcpStream,
    charge: SocketCharge,
    is_finished: bool,
}

impl Upstream {
    pub(crate) fn plain(stream: TcpStream, metrics: ConnectionMetrics) -> Self {
        let charge = SocketCharge::new(&stream);
        Self::over(Box::new(Plain { stream, charge, is_finished: false }), metrics)
    }

    pub(crate) fn tunnelled(
        session: Session,
        admitted: Admitted,
        keep_time: Duration,
        metrics: ConnectionMetrics,
    ) -> Self {
        Self {
            admitted: Some(admitted),
            is_to_proxy: true,
            reports_idle_close: session.tunnel().handles_idle_close(),
            keep_time: session.may_be_reused().then_some(keep_time),
            ..Self::over(Box::new(session), metrics)
        }
    }

    pub(crate) fn over(transport: Box<dyn Transport>, metrics: ConnectionMetrics) -> Self {
        Self {
            transport,
            admitted: None,
            meters: Meters { metrics: Arc::new(metrics), host: None },
            is_to_proxy: false,
            reports_idle_close: false,
            is_opaque: false,
            idle_since: None,
            keep_time: None,
            kept_for: None,
            dialled_at: Instant::now(),
        }
    }

    pub(crate) fn with_admission(self, admitted: Option<Admitted>) -> Self {
        Self { admitted, ..self }
    }

    /// Ties the life of `guard` to that of the connection.
    pub(crate) fn holding(self, guard: impl Send + 'static) -> Self {
        Self { transport: Box::new(Holding { transport: self.transport, _guard: guard }), ..self }
    }

    /// From now on, what the server sends counts against the client that the connection serves.
    pub(crate) fn charge_to(&mut self, account: &Account) {
        self.transport.charge_to(account);
    }

    pub(crate) fn stream(&mut self) -> &mut dyn Stream {
        self.transport.stream()
    }

    /// The stream, and the counters of its bytes.
    pub(crate) fn metered_stream(&mut self) -> (&mut dyn Stream, &ConnectionMetrics) {
        (self.transport.stream(), &self.meters.metrics)
    }

    /// Fails once the server is trusted no longer. Until then the task is woken when that happens.
    pub(crate) fn check_trust(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        match self.admitted.as_mut().map(|admitted| Pin::new(admitted).poll(cx)) {
            Some(Poll::Ready(error)) => Err(error),
            Some(Poll::Pending) | None => Ok(()),
        }
    }

    /// Splits off the future that ends when the server is trusted no longer.
    pub(crate) fn take_admission(&mut self) -> Option<Admitted> {
        self.admitted.take()
    }

    pub(crate) fn draining(&self) -> Option<&CancellationToken> {
        self.transport.draining()
    }

    /// Whether the next request should take a new connection, as a gateway on its path is stopping.
    /// A task that waits to read is woken when that begins.
    pub(crate) fn is_draining(&self) -> bool {
        self.draining().is_some_and(CancellationToken::is_cancelled)
    }

    /// Whether an idle connection can take a request: it is trusted, and the server has neither closed
    /// it nor sent anything. After `false` the connection is of no more use.
    pub(crate) fn is_reusable(&mut self) -> bool {
        let mut cx = Context::from_waker(Waker::noop());
        let mut byte = [0];
        self.check_trust(&mut cx).is_ok()
            && Pin::new(self.stream()).poll_read(&mut cx, &mut ReadBuf::new(&mut byte)).is_pending()
            && !self.has_just_closed()
    }

    /// Whether it is reusable, and its host and its path still take requests.
    pub(super) fn can_take_request(&mut self) -> bool {
        self.meters.host.as_ref().is_some_and(|host| !host.is_gone())
            && !self.is_draining()
            && self.is_reusable()
    }

    /// Whether it would be kept for another client if its own went now.
    pub(crate) fn is_worth_keeping(&self) -> bool {
        let now = Instant::now();
        self.host_if_keepable(now).is_some_and(|host| host.reuse().purpose(now).is_some())
    }

    fn host_if_keepable(&self, now: Instant) -> Option<&Host> {
        let is_young = now < self.dialled_at + self.keep_time? * MAX_AGE_IN_WAITS;
        self.meters.host.as_deref().filter(|_| is_young)
    }

    /// Returns for what and until when it is to be kept, if at all.
    pub(super) fn begin_wait(&self, now: Instant) -> Option<(Purpose, Instant)> {
        let keep_time = self.keep_time?;
        let purpose = self.host_if_keepable(now)?.reuse().keep(now, keep_time)?;
        Some((purpose, now + keep_time))
    }

    /// Both proxies count the new client's connection, as they would have counted its dial.
    pub(super) fn inherit(&mut self, kept_for: Purpose) {
        self.kept_for = Some(kept_for);
        self.meters.metrics.count_reuse();
        self.transport.announce_reuse();
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.kept_for.is_some()
    }

    /// Set if its server has yet to show that it reads a second request. It answered the first in less.
    pub(crate) fn trial_patience(&self) -> Option<Duration> {
        let keep_time = self.keep_time.filter(|_| self.kept_for == Some(Purpose::Trial))?;
        Some(keep_time * MAX_AGE_IN_WAITS)
    }

    /// An error may be the far proxy's own, and then shows nothing of what its app would do.
    pub(crate) fn note_status(&mut self, status: u16) {
        if status >= 400 {
            self.keep_time = None;
        } else if self.kept_for == Some(Purpose::Trial)
            && let Some(host) = &self.meters.host
        {
            host.reuse().pass();
        }
    }

    /// Ends an HTTP/1 exchange. `is_repeatable` says whether its request could have gone on a kept connection.
    pub(crate) fn become_idle(&mut self, is_repeatable: bool) {
        let now = Instant::now();
        let was_first = self.idle_since.replace(now).is_none() || self.kept_for.take().is_some();
        if was_first
            && is_repeatable
            && let Some((host, keep_time)) = self.meters.host.as_ref().zip(self.keep_time)
        {
            host.reuse().note_answer(self.dialled_at, now, keep_time);
        }
    }

    /// Asks the kernel whether the server has closed. The runtime only knows what was so when it last
    /// looked, and a request that is written to a closed connection is lost.
    pub(crate) fn has_just_closed(&self) -> bool {
        let Some((socket, idle_since)) = self.transport.socket().zip(self.idle_since) else {
            return false;
        };
        if idle_since.elapsed() < SHORTEST_IDLE_TIMEOUT {
            return false;
        }
        let peeked = SockRef::from(socket).peek(&mut [MaybeUninit::uninit()]);
        !peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// Drops the connection after both sides have closed it.
    pub(crate) fn finish(self) {
        self.transport.finish();
    }

    /// Closes the connection in good order. A server that is slow to close its half may still be reading,
    /// so it gets no reset.
    pub(crate) async fn close(mut self) {
        let _ = linger(self.stream()).await;
        self.finish();
    }

    pub(crate) fn close_in_background(self) {
        // A pool may be dropped as the runtime shuts down.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(self.close());
        }
    }
}

impl Transport for Session {
    fn stream(&mut self) -> &mut dyn Stream {
        self
    }

    fn draining(&self) -> Option<&CancellationToken> {
        self.tunnel().draining()
    }

    fn charge_to(&mut self, account: &Account) {
        Session::charge_to(self, account);
    }

    fn announce_reuse(&self) {
        Session::announce_reuse(self);
    }
}

impl Transport for Plain {
    fn stream(&mut self) -> &mut dyn Stream {
        &mut self.stream
    }

    fn socket(&self) -> Option<&TcpStream> {
        Some(&self.stream)
    }

    fn charge_to(&mut self, account: &Account) {
        self.charge.move_to(account);
    }

    fn finish(mut self: Box<Self>) {
        self.is_finished = true;
    }
}

impl Drop for Plain {
    fn drop(&mut self) {
        if !self.is_finished {
            let _ = self.stream.set_zero_linger();
        }
    }
}

struct Holding<T> {
    /// Dropped first, since another worker may get the socket's port as soon as it is closed.
    _guard: T,
    transport: Box<dyn Transport>,
}

impl<T: Send> Transport for Holding<T> {
    fn stream(&mut self) -> &mut dyn Stream {
        self.transport.stream()
    }

    fn socket(&self) -> Option<&TcpStream> {
        self.transport.socket()
    }

    fn charge_to(&mut self, account: &Account) {
        self.transport.charge_to(account);
    }

    fn finish(self: Box<Self>) {
        drop(self._guard);
        self.transport.finish();
    }
}

#[cfg(any(test, feature = "fuzz"))]
impl Transport for tokio::io::DuplexStream {
    fn stream(&mut self) -> &mut dyn Stream {
        self
    }
}
