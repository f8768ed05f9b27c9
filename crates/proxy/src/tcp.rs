//! Carries a connection byte for byte, with its half-closes and resets.

use std::{
    cell::Cell,
    future::poll_fn,
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use borough_config::policy::Traffic;
use tokio::time::{Sleep, sleep};

use crate::{
    client_id::Watch,
    enforce::{Enforcer, PolicyCheck},
    io::{IDLE_LIMIT, Pipe, Stream},
    upstream::Upstream,
};

/// A side that refuses writes may have answered first. Its answer has this long to get out.
pub(crate) const LAST_WORDS_LIMIT: Duration = Duration::from_secs(2);

/// A server that speaks first may say this much to the node before that counts as a call.
const MAX_GREETING_BYTES: usize = 1024;

/// A connection, with the bytes that were read from it before it was known not to be HTTP.
pub(crate) struct Opaque {
    pub(crate) upstream: Upstream,
    pub(crate) to_server: Pipe,
    pub(crate) to_client: Pipe,
    /// The target of the request that opened a WebSocket, which stays under that request's route.
    pub(crate) websocket: Option<Box<str>>,
    /// Whether it began with an HTTP request, which has counted against the rate limits.
    pub(crate) is_upgraded: bool,
    /// Set on the way in, while the app could read the client's bytes as HTTP.
    pub(crate) watch: Option<Box<Watch>>,
}

struct Relay<'a> {
    client: &'a mut dyn Stream,
    connection: Box<Opaque>,
    enforcer: Option<&'a Enforcer>,
    /// The Policies are first asked when bytes come, since a connection with none may be a probe.
    is_authorized: bool,
    /// What the server has sent to the node before that.
    greeting_bytes: usize,
    upload_end: Option<Result<(), Fault>>,
    download_end: Option<Result<(), Fault>>,
    uploads_first: bool,
    last_words: Option<Pin<Box<Sleep>>>,
    /// Runs while the server has closed and the client sends nothing.
    idle_timer: Option<Pin<Box<Sleep>>>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Fault {
    Read(io::ErrorKind),
    Write(io::ErrorKind),
    /// Bytes have come that the Policies have to allow first.
    Unauthorized,
    /// Bytes have come that could tell the app of another caller.
    Forged,
}

/// Why the relay's loop has to stop copying.
enum Event {
    Closed,
    FirstBytes { are_clients: bool },
    Forgery,
}

/// Returns when both sides have closed.
pub(crate) fn relay<'a>(
    client: &'a mut dyn Stream,
    connection: Box<Opaque>,
    enforcer: Option<&'a Enforcer>,
) -> impl Future<Output = io::Result<()>> {
    // An async function's future holds two copies of each argument, so the state goes in a box.
    let relay = Box::new(Relay {
        client,
        connection,
        enforcer,
        is_authorized: enforcer.is_none(),
        greeting_bytes: 0,
        upload_end: None,
        download_end: None,
        uploads_first: false,
        last_words: None,
        idle_timer: None,
    });
    relay.run()
}

impl Relay<'_> {
    async fn run(mut self: Box<Self>) -> io::Result<()> {
        let mut policy = PolicyCheck::for_connection(self.enforcer);
        loop {
            let event = tokio::select! {
                biased;
                () = policy.changed() => None,
                event = poll_fn(|cx| self.poll(cx)) => Some(event?),
            };
            match event {
                Some(Event::Closed) => {
                    self.connection.upstream.finish();
                    return Ok(());
                }
                Some(Event::Forgery) => {
                    policy.count_forgery();
                    let cause = "it could forge a caller's identity";
                    return Err(io::Error::new(io::ErrorKind::PermissionDenied, cause));
                }
                // The kubelet's TCP probe of a server that speaks first is not a call.
                Some(Event::FirstBytes { are_clients: false }) if self.is_from_kubelet() => {
                    if self.enforcer.is_some_and(|enforcer| enforcer.authorizer.is_strict()) {
                        return Err(refused());
                    }
                    self.greeting_bytes += self.connection.to_client.held().len();
                    if self.greeting_bytes <= MAX_GREETING_BYTES {
                        self.connection.to_client.release_held();
                        continue;
                    }
                    // A client of a NodePort that only listens would otherwise never count.
                    self.connection.upstream.meters.metrics.confirm();
                    self.is_authorized = true;
                }
                Some(Event::FirstBytes { .. }) => self.is_authorized = true,
                None => {}
            }
            // A connection that is not HTTP counts as one request.
            let is_new = event.is_some() && !self.connection.is_upgraded;
            if policy.refuses(self.traffic()) || (is_new && policy.charge(Traffic::Any).is_some()) {
                return Err(refused());
            }
        }
    }

    fn traffic(&self) -> Traffic<'_> {
        match &self.connection.websocket {
            Some(target) => Traffic::Request { method: "GET", target },
            None => Traffic::Any,
        }
    }

    fn is_from_kubelet(&self) -> bool {
        self.enforcer.is_some_and(|enforcer| enforcer.authorizer.is_kubelet())
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Event>> {
        self.connection.upstream.check_trust(cx)?;
        // The directions take turns, or a busy one would use up the task's budget each time.
        self.uploads_first = !self.uploads_first;
        for is_upload in [self.uploads_first, !self.uploads_first] {
            let copied = if is_upload { self.poll_upload(cx) } else { self.poll_download(cx) };
            match copied {
                Poll::Ready(Err(Fault::Unauthorized)) => {
                    return Poll::Ready(Ok(Event::FirstBytes { are_clients: is_upload }));
                }
                Poll::Ready(Err(Fault::Forged)) => return Poll::Ready(Ok(Event::Forgery)),
                Poll::Ready(end) => self.note_end(is_upload, end),
                Poll::Pending => {}
            }
        }

        match (self.upload_end, self.download_end) {
            (Some(Ok(())), Some(Ok(()))) => Poll::Ready(Ok(Event::Closed)),
            (Some(Err(Fault::Write(kind))), None) | (None, Some(Err(Fault::Write(kind)))) => {
                let limit =
                    self.last_words.get_or_insert_with(|| Box::pin(sleep(LAST_WORDS_LIMIT)));
                limit.as_mut().poll(cx).map(|()| Err(kind.into()))
            }
            (Some(Err(Fault::Read(kind) | Fault::Write(kind))), _)
            | (_, Some(Err(Fault::Read(kind) | Fault::Write(kind)))) => {
                Poll::Ready(Err(kind.into()))
            }
            (None, Some(Ok(()))) => {
                let timer = self.idle_timer.get_or_insert_with(|| Box::pin(sleep(IDLE_LIMIT)));
                timer.as_mut().poll(cx).map(|()| Err(io::ErrorKind::TimedOut.into()))
            }
            _ => Poll::Pending,
        }
    }

    fn poll_upload(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        if self.upload_end.is_some() {
            return Poll::Pending;
        }
        let Opaque { upstream, to_server, watch, .. } = &mut *self.connection;
        let (server, metrics) = upstream.metered_stream();
        let has_written = Cell::new(false);
        let count = |bytes| {
            has_written.set(true);
            metrics.confirm();
            metrics.count_request_bytes(bytes);
        };
        let admit = |bytes: &[u8]| {
            if !self.is_authorized {
                return Err(Fault::Unauthorized);
            }
            if watch.as_mut().is_some_and(|watch| watch.check(bytes).is_err()) {
                return Err(Fault::Forged);
            }
            watch.take_if(|watch| watch.is_over());
            Ok(())
        };
        let copied = poll_copy(cx, to_server, self.client, server, admit, count);
        if has_written.get() {
            self.idle_timer = None;
        }
        copied
    }

    fn poll_download(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        if self.download_end.is_some() {
            return Poll::Pending;
        }
        let Opaque { upstream, to_client, watch, .. } = &mut *self.connection;
        let (server, metrics) = upstream.metered_stream();
        let count = |bytes| metrics.count_response_bytes(bytes);
        let admit = |_: &[u8]| {
            if !self.is_authorized {
                return Err(Fault::Unauthorized);
            }
            if let Some(watch) = watch.as_mut() {
                watch.note_answer();
            }
            Ok(())
        };
        poll_copy(cx, to_client, server, self.client, admit, count)
    }

    fn note_end(&mut self, is_upload: bool, end: Result<(), Fault>) {
        let (own_end, opposite) = if is_upload {
            (&mut self.upload_end, &mut self.connection.to_client)
        } else {
            (&mut self.download_end, &mut self.connection.to_server)
        };
        *own_end = Some(end);
        if let Err(Fault::Write(kind)) = end {
            opposite.note_failed_write_to_source(kind);
        }
    }
}

/// Ready when the source's end has been passed on. Bytes go on only once `admit` has allowed them.
pub(crate) fn poll_copy(
    cx: &mut Context<'_>,
    pipe: &mut Pipe,
    source: &mut dyn Stream,
    destination: &mut dyn Stream,
    mut admit: impl FnMut(&[u8]) -> Result<(), Fault>,
    count: impl Fn(usize),
) -> Poll<Result<(), Fault>> {
    loop {
        if !pipe.held().is_empty() {
            admit(pipe.held())?;
        }
        pipe.release_held();
        ready!(pipe.poll_drain(cx, destination, &count)).map_err(Fault::Write)?;
        match pipe.source_end() {
            None => ready!(pipe.poll_refill(cx, source)),
            Some(Err(kind)) => return Poll::Ready(Err(Fault::Read(kind))),
            Some(Ok(())) => {
                let closed = Pin::new(destination).poll_shutdown(cx);
                return closed.map_err(|error| Fault::Write(error.kind()));
            }
        }
    }
}

fn refused() -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, "a Policy refuses it")
}
