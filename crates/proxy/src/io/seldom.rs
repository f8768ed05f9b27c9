//! Spares a busy task the polls of a future that is seldom ready.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
};

/// Polls its future only after that has asked to be woken. A timer or a token in a `select!` would
/// otherwise be polled, and take its lock, each time that any other branch has work.
pub(crate) struct Seldom<F> {
    future: F,
    /// Set while the future is pending.
    waker: Option<Arc<NotingWaker>>,
}

struct NotingWaker {
    was_woken: AtomicBool,
    task: Waker,
}

impl<F> Seldom<F> {
    pub(crate) fn new(future: F) -> Self {
        Self { future, waker: None }
    }

    /// The future is polled again after this, as it may have been changed.
    pub(crate) fn get_mut(&mut self) -> &mut F {
        self.waker = None;
        &mut self.future
    }
}

impl<F: Future + Unpin> Future for Seldom<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        if let Some(waker) = &self.waker
            && !waker.was_woken.load(Ordering::Acquire)
            && waker.task.will_wake(cx.waker())
        {
            return Poll::Pending;
        }
        let waker = Arc::new(NotingWaker { was_woken: false.into(), task: cx.waker().clone() });
        let polled =
            Pin::new(&mut self.future).poll(&mut Context::from_waker(&waker.clone().into()));
        self.waker = polled.is_pending().then_some(waker);
        polled
    }
}

impl Wake for NotingWaker {
    fn wake(self: Arc<Self>) {
        self.was_woken.store(true, Ordering::Release);
        self.task.wake_by_ref();
    }
}

#[cfg(test)]
mod tests {
    use std::{future::poll_fn, sync::atomic::AtomicUsize};

    use tokio::{sync::oneshot, task::yield_now};

    use super::*;

    #[tokio::test]
    async fn a_future_is_polled_at_first_and_when_it_is_woken_and_not_in_between() {
        static POLLS: AtomicUsize = AtomicUsize::new(0);
        let (sender, mut receiver) = oneshot::channel();
        let seldom = Seldom::new(poll_fn(move |cx| {
            POLLS.fetch_add(1, Ordering::Relaxed);
            Pin::new(&mut receiver).poll(cx)
        }));
        let busy = async {
            for _ in 0..10 {
                yield_now().await;
            }
            sender.send(7).unwrap();
        };
        let (received, ()) = tokio::spawn(async { tokio::join!(seldom, busy) }).await.unwrap();
        assert_eq!((received, POLLS.load(Ordering::Relaxed)), (Ok(7), 2));
    }
}
