//! Keeps a future that waits for a rare event from being polled for each message of its task.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
};

struct Signal {
    is_woken: AtomicBool,
    task: Waker,
}

/// Polls `future` only after it has itself asked for that. Polling a token or a channel takes its lock, for
/// which all workers would otherwise compete. The result has to stay in the task that first polls it.
pub(crate) async fn when_woken<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    let task = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let signal = Arc::new(Signal { is_woken: true.into(), task });
    let waker = Waker::from(signal.clone());
    poll_fn(|_| {
        if signal.is_woken.swap(false, Ordering::Acquire) {
            future.as_mut().poll(&mut Context::from_waker(&waker))
        } else {
            Poll::Pending
        }
    })
    .await
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        self.task.wake_by_ref();
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, pin::Pin};

    use tokio::{sync::oneshot, task::yield_now};

    use super::*;

    #[tokio::test]
    async fn a_future_is_polled_for_its_own_event_and_not_for_its_neighbours() {
        let (fire, mut event) = oneshot::channel();
        let polls = Cell::new(0);
        let counted = poll_fn(|cx| {
            polls.set(polls.get() + 1);
            Pin::new(&mut event).poll(cx)
        });
        let neighbour = async {
            for _ in 0..10 {
                yield_now().await;
            }
            fire.send(7).unwrap();
        };
        let (heard, ()) = tokio::join!(when_woken(counted), neighbour);
        assert_eq!((heard, polls.get()), (Ok(7), 2));
    }
}
