//! One stream, whose request one task reads while another writes its response.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
};

use borough_http2::{Body, Stream, StreamError};
use bytes::Bytes;
use futures::{FutureExt, task::AtomicWaker};

/// A stream copies what it cannot send at once, so it is given no more than this at a time. A large
/// message that many proxies share then stays shared while it waits for them.
const PIECE_BYTES: usize = 16 * 1024;

pub(super) struct Exchange {
    pub(super) stream: Stream,
    tasks: Arc<Tasks>,
    /// A stream keeps one waker, and this one wakes both tasks.
    waker: Waker,
}

#[derive(Default)]
struct Tasks {
    reader: AtomicWaker,
    writer: AtomicWaker,
}

impl Exchange {
    pub(super) fn new(stream: Stream) -> Self {
        let tasks = Arc::<Tasks>::default();
        Self { stream, waker: tasks.clone().into(), tasks }
    }

    pub(super) fn poll_body(&self, cx: &Context<'_>) -> Poll<Result<Body, StreamError>> {
        self.stream.poll_body(&self.context_for(&self.tasks.reader, cx))
    }

    /// Runs the writer's `work` until it is done, or until the stream is reset or lost.
    pub(super) async fn unless_failed<F: Future + Unpin>(
        &self,
        mut work: F,
    ) -> Result<F::Output, StreamError> {
        poll_fn(|cx| match self.stream.poll_failure(&self.context_for(&self.tasks.writer, cx)) {
            Poll::Ready(error) => Poll::Ready(Err(error)),
            Poll::Pending => work.poll_unpin(cx).map(Ok),
        })
        .await
    }

    /// Returns once the client's windows and the connection have had room for all of it.
    pub(super) async fn send_data(&self, mut data: Bytes) -> Result<(), StreamError> {
        while !data.is_empty() {
            self.stream.send_data(&data.split_to(data.len().min(PIECE_BYTES)), false)?;
            poll_fn(|cx| self.poll_sent(cx)).await?;
        }
        Ok(())
    }

    fn poll_sent(&self, cx: &Context<'_>) -> Poll<Result<(), StreamError>> {
        let unsent = self.stream.watch_unsent(&self.context_for(&self.tasks.writer, cx))?;
        if unsent == 0 { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn context_for(&self, task: &AtomicWaker, cx: &Context<'_>) -> Context<'_> {
        task.register(cx.waker());
        Context::from_waker(&self.waker)
    }
}

impl Wake for Tasks {
    /// The reader is woken last, as the runtime then runs it next and on this thread.
    fn wake(self: Arc<Self>) {
        self.writer.wake();
        self.reader.wake();
    }
}
