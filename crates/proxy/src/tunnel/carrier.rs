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
    stream::TlsStream,
    switch::Switch,
    wire::{Decoder, SessionId, breach},
};
use crate::alarm::has_come;

/// How long a session may keep credit that it does not use.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

/// Dropping it resets the tunnel's sessions.
pub(crate) struct Carrier {
    pub(crate) tunnel: Arc<Tunnel>,
    decoder: Decoder,
    idle_since: Option<Instant>,
    reviewed: Instant,
}

impl Carrier {
    pub(super) fn new(tunnel: Arc<Tunnel>) -> Box<Self> {
        let (decoder, reviewed) = (Decoder::default(), Instant::now());
        Box::new(Self { tunnel, decoder, idle_since: None, reviewed })
    }

    /// Until it fails, is retired and empty, or has had no session for `idle_limit`.
    pub(crate) async fn run(
        mut self: Box<Self>,
        idle_limit: Duration,
        mut serve: impl FnMut(Session, Open),
    ) -> io::Result<()> {
        let (mut alarm, mut opened) = (pin!(sleep(idle_limit)), Vec::new());
        poll_fn(|cx| {
            let outcome = self.poll(cx, idle_limit, alarm.as_mut(), &mut opened);
            // Only now, as a session that is dropped takes the lock.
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
        let (switch, mut stream) = (&mut *tunnel.switch.lock(), tunnel.stream.lock());
        let stream = stream.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        switch.outbox.carrier = None;
        let is_open = stream.receive(cx, |mut bytes| {
            while let Some((id, frame)) = decoder.next(&mut bytes)? {
                opened.extend(switch.receive(id, frame)?.map(|open| (id, open)));
            }
            Ok(())
        })?;
        if switch.outbox.is_clogged() {
            return Poll::Ready(Err(breach("requests and read none of the answers")));
        }

        *idle_since = switch.is_idle().then(|| idle_since.unwrap_or_else(Instant::now));
        if idle_since.is_some_and(|since| has_come(since + idle_limit, alarm.as_mut(), cx)) {
            switch.lose();
            return Poll::Ready(Ok(()));
        }
        if idle_since.is_none()
            && switch.needs_review()
            && has_come(*reviewed + REVIEW_INTERVAL, alarm, cx)
        {
            *reviewed = Instant::now();
            switch.review();
            cx.waker().wake_by_ref();
        }

        let is_sent = send(stream, switch, cx)?.is_ready();
        if !is_open || (is_sent && switch.is_spent()) {
            return Poll::Ready(Ok(()));
        }
        switch.outbox.carrier = Some(cx.waker().clone());
        Poll::Pending
    }
}

impl Tunnel {
    /// Sends a part of a burst, so that the far end can begin on it while this one reads the rest.
    /// The carrier has been roused, and sees to whatever goes wrong here.
    pub(super) fn send_ahead(&self, switch: &mut Switch) {
        if switch.outbox.is_ripe()
            && let Some(stream) = self.stream.lock().as_mut().filter(|stream| stream.has_sent_all())
            && stream.seal(switch.outbox.staged()).is_ok()
        {
            switch.note_sent();
            stream.try_send();
        }
    }
}

impl Drop for Carrier {
    fn drop(&mut self) {
        self.tunnel.switch.lock().lose();
        *self.tunnel.stream.lock() = None;
    }
}

fn send(stream: &mut TlsStream, switch: &mut Switch, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
    ready!(stream.poll_send(cx))?;
    if switch.outbox.is_empty() {
        return Poll::Ready(Ok(()));
    }
    stream.seal(switch.outbox.staged())?;
    switch.note_sent();
    ready!(stream.poll_send(cx))?;
    // A session whose turn it is may have nothing to send any more.
    if !switch.outbox.is_empty() {
        cx.waker().wake_by_ref();
    }
    Poll::Ready(Ok(()))
}
