//! Relays a connection byte for byte, and does what its [`Conversation`] asks for between requests.

use std::{
    future::poll_fn,
    io,
    pin::{Pin, pin},
    task::{Context, Poll},
    time::Duration,
};

use borough_config::policy::Traffic;
use http::StatusCode;
use tokio::{
    io::AsyncWriteExt,
    time::{Instant, Sleep, sleep, sleep_until, timeout},
};

use super::{
    CLOSE_TIME_LIMIT, Carrying, Handling, IDLE_LIMIT, Server, Stream,
    detect::Opening,
    http1::{Conversation, Requests, Responses, Turn},
    linger,
    pipe::{Fault, Pipe},
};
use crate::{alarm::has_come, authz::PolicyChanges, outbound::Dialer};

/// A side that refuses writes may have answered first. Its answer has this long to get out.
const LAST_WORDS_LIMIT: Duration = Duration::from_secs(2);

struct Relay<'a> {
    server: Server,
    up: Pipe,
    down: Pipe,
    conversation: Conversation<'a>,
    up_first: bool,
    last_words: Option<Pin<Box<Sleep>>>,
}

pub(super) fn relay<'a>(
    client: &'a mut dyn Stream,
    server: Server,
    opening: Opening,
    dialer: Option<&'a Dialer>,
) -> io::Result<Carrying<'a>> {
    if server.handling == Handling::Opaque
        && server.meter.is_strict()
        && !server.meter.guard.as_ref().is_some_and(|it| it.is_kubelet())
    {
        server.meter.refuses_connection(Traffic::Any, &mut None);
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let conversation =
        Conversation::new(server.meter.clone(), dialer, server.handling == Handling::Opaque);
    let (up, down) = (Pipe::new(opening.from_client), Pipe::new(opening.from_server));
    let relay =
        Box::new(Relay { server, up, down, conversation, up_first: false, last_words: None });
    Ok(Box::pin(relay.run(client, dialer)))
}

impl Relay<'_> {
    /// Boxed, as an async function has room for each of its arguments twice.
    async fn run(
        mut self: Box<Self>,
        mut client: &mut dyn Stream,
        dialer: Option<&Dialer>,
    ) -> io::Result<()> {
        let (mut alarm, mut changes) =
            (pin!(sleep(IDLE_LIMIT)), PolicyChanges::of(self.server.meter.guard.as_deref()));
        loop {
            let turn = tokio::select! {
                biased;
                () = changes.next() => {
                    self.conversation.review();
                    continue;
                }
                turn = poll_fn(|cx| self.poll(cx, &mut client, alarm.as_mut())) => turn?,
            };
            let Some(turn) = turn else {
                self.server.wire.finish();
                return Ok(());
            };
            match turn {
                // Boxed, so that an open connection does not keep the memory of a handshake.
                Turn::Redial => Box::pin(self.redial(dialer)).await,
                Turn::Close(status) => return Box::pin(self.close(&mut client, status)).await,
                Turn::Abort => {
                    return Err(io::Error::new(
                        io::ErrorKind::InvalidData,
                        "it is malformed, or a Policy refuses it",
                    ));
                }
            }
        }
    }

    /// `None` when both sides have closed.
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        client: &mut impl Stream,
        alarm: Pin<&mut Sleep>,
    ) -> Poll<io::Result<Option<Turn>>> {
        if let Some(Poll::Ready(error)) =
            self.server.admitted.as_mut().map(|admitted| Pin::new(admitted).poll(cx))
        {
            return Poll::Ready(Err(error));
        }
        let Self { up, down, conversation, .. } = self;
        let mut server = self.server.wire.stream();
        // In turns, or a busy direction would use up the task's budget each time.
        self.up_first = !self.up_first;
        for is_up in [self.up_first, !self.up_first] {
            if is_up {
                up.drive(cx, client, &mut server, down, &mut Requests(conversation));
            } else {
                down.drive(cx, &mut server, client, up, &mut Responses(conversation));
            }
        }
        if conversation.take_release() {
            cx.waker().wake_by_ref();
        }
        if conversation.deadline().is_some_and(|deadline| has_come(deadline, alarm, cx)) {
            conversation.time_out();
        }
        if let Some(turn) = conversation.take_turn() {
            return Poll::Ready(Ok(Some(turn)));
        }
        match (up.outcome(), down.outcome()) {
            (Some(Ok(())), Some(Ok(()))) => Poll::Ready(Ok(None)),
            (Some(Err(Fault::Write(kind))), None) | (None, Some(Err(Fault::Write(kind)))) => {
                let limit =
                    self.last_words.get_or_insert_with(|| Box::pin(sleep(LAST_WORDS_LIMIT)));
                limit.as_mut().poll(cx).map(|()| Err(kind.into()))
            }
            (Some(Err(fault)), _) | (_, Some(Err(fault))) => Poll::Ready(Err(fault.into())),
            _ => Poll::Pending,
        }
    }

    /// If no other server can be had, all goes on with this one.
    async fn redial(&mut self, dialer: Option<&Dialer>) {
        let deadline = self.conversation.deadline().unwrap_or_else(|| Instant::now() + IDLE_LIMIT);
        let avoided = self.server.meter.target.clone();
        let dialled = tokio::select! {
            dialled = async { dialer?.connect(avoided.as_ref()).await.ok() } => dialled,
            () = sleep_until(deadline) => None,
        };
        let Some(server) = dialled else { return self.conversation.stay() };
        self.up.change_destination(self.conversation.move_to(server.meter.clone()));
        self.down.change_source();
        self.last_words = None;
        std::mem::replace(&mut self.server, server).retire();
    }

    async fn close(self, client: &mut impl Stream, status: Option<StatusCode>) -> io::Result<()> {
        let mut last = self.down.unwritten().to_vec();
        match status {
            // The server is reset: it may hold part of a request, or be at work on one.
            Some(status) => last.extend(
                format!("HTTP/1.1 {status}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
                    .bytes(),
            ),
            None => self.server.retire(),
        }
        timeout(CLOSE_TIME_LIMIT, client.write_all(&last)).await??;
        let _ = linger(client).await;
        Ok(())
    }
}
