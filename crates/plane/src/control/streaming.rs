//! Responses that are streams, each made by a task of its own.
//!
//! That task goes on while its caller does not read, so its time limits hold. The channel is that of
//! `futures`, because tokio's takes room for 32 messages at a time, and a plane has two for each proxy.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures::{SinkExt, StreamExt, channel::mpsc};
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Response, Status};

use crate::scheduler;

pub(crate) struct Out<T>(Mutex<mpsc::Sender<Result<T, Status>>>);

pub(crate) struct Stream<T> {
    messages: mpsc::Receiver<Result<T, Status>>,
    _producer: AbortOnDropHandle<()>,
}

/// Streams what `produce` sends, and ends with its error. `produce` is dropped when the caller
/// disconnects.
pub(super) fn respond<T: Send + 'static, F>(
    produce: impl FnOnce(Out<T>) -> F,
) -> Response<Stream<T>>
where
    F: Future<Output = Result<(), Status>> + Send + 'static,
{
    // Each sender has room for one message, so the last never waits.
    let (mut last, messages) = mpsc::channel(0);
    // Without the box, the task's state would hold room for this future twice.
    let producing = Box::pin(produce(Out(Mutex::new(last.clone()))));
    let producer = scheduler::spawn(async move {
        if let Err(status) = producing.await {
            let _ = last.try_send(Err(status));
        }
    });
    Response::new(Stream { messages, _producer: AbortOnDropHandle::new(producer) })
}

/// Waits until the message before this one has been taken.
pub(super) async fn send<T>(out: &Out<T>, message: T) -> Result<(), Status> {
    out.0.lock().await.feed(Ok(message)).await.map_err(|_| Status::cancelled("the caller has gone"))
}

impl<T> futures::Stream for Stream<T> {
    type Item = Result<T, Status>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.messages.poll_next_unpin(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::Arc, time::Duration};

    use tokio::time::{sleep, timeout};
    use tonic::Code;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn one_message_waits_for_a_caller_that_does_not_read_and_the_error_follows_it() {
        let response = respond(async move |out| {
            send(&out, 1).await?;
            let second = timeout(Duration::from_secs(1), send(&out, 2)).await;
            second.map_err(|_| Status::aborted("it has stalled"))?
        });
        sleep(Duration::from_secs(2)).await;
        let messages = response.into_inner().map(|message| message.map_err(|status| status.code()));
        assert_eq!(messages.collect::<Vec<_>>().await, [Ok(1), Err(Code::Aborted)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_producer_that_has_nothing_to_send_ends_when_its_caller_goes() {
        let permit = Arc::new(());
        let held = permit.clone();
        let response = respond::<(), _>(async move |_| {
            let _held = held;
            std::future::pending().await
        });
        sleep(Duration::from_secs(1)).await;
        assert_eq!(Arc::strong_count(&permit), 2);
        drop(response);
        sleep(Duration::from_secs(1)).await;
        assert_eq!(Arc::strong_count(&permit), 1);
    }
}
