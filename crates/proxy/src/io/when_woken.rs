//! Keeps a future that waits for a rare event from being polled for each message of its task.

use std::{
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
};

/// Polls its future only after that has itself asked to be woken. In a `select!`, a timer or a token would
/// otherwise be polled each time that another branch has work, and all workers would compete for its lock.
pub(crate) struct WhenWoken<F> {
    future: F,
    /// Set while the future is pending.
    signal: Option<Arc<Signal>>,
}

struct Signal {
    is_woken: AtomicBool,
    task: Waker,
}

/// A [`WhenWoken`] for a future that is not pinned yet.
pub(crate) async fn when_woken<F: Future>(future: F) -> F::Output {
    WhenWoken::new(pin!(future)).await
}

impl<F> WhenWoken<F> {
    pub(crate) fn new(future: F) -> Self {
        Self { future, signal: None }
    }

    /// The future is polled again after this, as it may have been changed.
    pub(crate) fn get_mut(&mut self) -> &mut F {
        self.signal = None;
        &mut self.future
    }
}

impl<F: Future + Unpin> Future for WhenWoken<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        if let Some(signal) = &self.signal
            && !signal.is_woken.load(Ordering::Acquire)
            && signal.task.will_wake(cx.waker())
        {
            return Poll::Pending;
        }
        // A new signal needs no clearing, which could lose a wake-up from another thread.
        let signal = Arc::new(Signal { is_woken: false.into(), task: cx.waker().clone() });
        let waker = Waker::from(signal.clone());
        let polled = Pin::new(&mut self.future).poll(&mut Context::from_waker(&waker));
        self.signal = polled.is_pending().then_some(signal);
        polled
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        self.task.wake_by_ref();
    }
}

#[cfg(test)]
mod tests {
    use std::{future::poll_fn, sync::atomic::AtomicUsize};

    use tokio::{sync::oneshot, task::yield_now};

    use super::*;

    #[tokio::test]
    async fn a_future_is_polled_for_its_own_event_and_not_for_its_neighbours() {
        let (fire, mut event) = oneshot::channel();
        static POLLS: AtomicUsize = AtomicUsize::new(0);
        let counted = poll_fn(move |cx| {
            POLLS.fetch_add(1, Ordering::Relaxed);
            Pin::new(&mut event).poll(cx)
        });
        let neighbour = async {
            for _ in 0..10 {
                yield_now().await;
            }
            fire.send(7).unwrap();
        };
        let both = tokio::spawn(async { tokio::join!(when_woken(counted), neighbour) });
        let (heard, ()) = both.await.unwrap();
        assert_eq!((heard, POLLS.load(Ordering::Relaxed)), (Ok(7), 2));
    }

    #[tokio::test]
    async fn a_future_that_has_moved_to_another_task_wakes_that_one() {
        let (fire, event) = oneshot::channel();
        let mut event = WhenWoken::new(event);
        assert!(Pin::new(&mut event).poll(&mut Context::from_waker(Waker::noop())).is_pending());
        let waiting = tokio::spawn(event);
        yield_now().await;
        fire.send(7).unwrap();
        assert_eq!(waiting.await.unwrap(), Ok(7));
    }
}
