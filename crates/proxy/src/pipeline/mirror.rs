//! Sends a copy of a request to another backend, on a task of its own, and drops the response.
//!
//! The real request never waits for its mirror. A mirror that falls too far behind is broken off.

use std::{
    io,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use borough_http2::Fields;
use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit, mpsc};
use tokio_stream::Stream;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Handler;
use crate::{
    memory::{Account, Charge},
    routing::Router,
    upstream::Dialer,
};

/// This bounds how many mirrors a proxy has under way.
static UNDER_WAY: Semaphore = Semaphore::const_new(256);
/// What a part costs beside its bytes.
const PART_OVERHEAD: usize = 128;
/// How long a mirror may go on after its real request has ended.
const OVERTIME: Duration = Duration::from_secs(10);

/// A mirror that has been granted its place, and has not begun.
pub(crate) struct Mirror {
    handler: Handler,
    permit: SemaphorePermit<'static>,
}

/// The real request's end of its mirrors. It is told of each byte of the body once.
#[derive(Default)]
pub(crate) struct Tee {
    /// Each with its mirror's account.
    senders: Vec<(mpsc::UnboundedSender<Part>, Account)>,
    real_request: Vec<DropGuard>,
}

/// The mirror's end. It fails if the real request is dropped, or the mirror cut off, before the body's end.
pub(crate) struct MirroredBody {
    parts: mpsc::UnboundedReceiver<Part>,
    has_ended: bool,
    pub(crate) trailers: Option<Fields>,
}

enum Part {
    Data { bytes: Bytes, _room: OwnedSemaphorePermit, _charge: Charge },
    End { trailers: Option<Fields> },
}

impl Mirror {
    /// `None` if too many are under way, or the real request's caller has no memory to spare. A mirror has
    /// an account of its own, so that it never gets the real request's connection evicted.
    pub(super) fn to(dialer: Arc<Dialer>, real: &Account) -> Option<Self> {
        if real.is_throttled() {
            return None;
        }
        let permit = UNDER_WAY.try_acquire().ok()?;
        let handler =
            Handler { router: Some(Router::direct(dialer)), ..Handler::new(real.open_another()) };
        Some(Self { handler, permit })
    }

    /// Spawns what `send` returns, which is to take the copy through the pipeline with that handler.
    pub(crate) fn start<F>(self, tee: &mut Tee, send: impl FnOnce(Handler, MirroredBody) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (sender, parts) = mpsc::unbounded_channel();
        let real_request = CancellationToken::new();
        let account = self.handler.account.clone();
        tee.senders.push((sender, account.clone()));
        tee.real_request.push(real_request.clone().drop_guard());
        let Self { handler, permit } = self;
        let sending =
            Box::pin(send(handler, MirroredBody { parts, has_ended: false, trailers: None }));
        tokio::spawn(async move {
            let overtime = async {
                real_request.cancelled().await;
                tokio::time::sleep(OVERTIME).await;
            };
            let sending = pin!(async {
                sending.await;
                Ok(())
            });
            tokio::select! {
                _ = account.guard(sending) => {}
                () = overtime => {}
            }
            drop(permit);
        });
    }
}

impl Tee {
    pub(crate) fn copy(&mut self, bytes: &[u8]) {
        self.senders.retain(|(sender, account)| {
            let cost = bytes.len() + PART_OVERHEAD;
            let room = account.budget().mirror_room().clone();
            room.try_acquire_many_owned(cost.try_into().unwrap_or(u32::MAX)).is_ok_and(|_room| {
                let bytes = Bytes::copy_from_slice(bytes);
                sender.send(Part::Data { bytes, _room, _charge: account.charge(cost) }).is_ok()
            })
        });
    }

    pub(crate) fn end(&mut self, trailers: Option<&Fields>) {
        for (sender, _) in self.senders.drain(..) {
            let _ = sender.send(Part::End { trailers: trailers.cloned() });
        }
    }
}

impl Stream for MirroredBody {
    type Item = io::Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        Poll::Ready(match ready!(self.parts.poll_recv(cx)) {
            Some(Part::Data { bytes, .. }) => Some(Ok(bytes)),
            Some(Part::End { trailers }) => {
                self.has_ended = true;
                self.trailers = trailers;
                None
            }
            None => Some(Err(io::ErrorKind::ConnectionAborted.into())),
        })
    }
}
