//! The tasks that wait for one session. Its reader and its writer need not be the same.

use std::task::{Context, Poll, Waker};

pub(super) struct Wakers {
    /// It stays set, since it also waits for the reply, the close and the drain.
    reader: Waker,
    /// Set only while a write waits, so most frames wake just one task.
    writer: Option<Waker>,
}

impl Wakers {
    pub(super) fn new() -> Self {
        Self { reader: Waker::noop().clone(), writer: None }
    }

    pub(super) fn wait_to_read<T>(&mut self, cx: &Context<'_>) -> Poll<T> {
        self.reader.clone_from(cx.waker());
        Poll::Pending
    }

    pub(super) fn wait_to_write<T>(&mut self, cx: &Context<'_>) -> Poll<T> {
        self.writer = Some(cx.waker().clone());
        Poll::Pending
    }

    pub(super) fn wake_by_ref(&mut self) {
        self.reader.wake_by_ref();
        if let Some(writer) = self.writer.take() {
            writer.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        sync::{
            Arc,
            atomic::{AtomicBool, Ordering::Relaxed},
        },
        task::Wake,
    };

    use tokio::io::ReadBuf;

    use super::*;
    use crate::tunnel::{
        mux::{Mux, Resources},
        wire::{Frame, Open, Received, Version},
    };

    #[derive(Default)]
    struct Task(AtomicBool);

    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Relaxed);
        }
    }

    #[test]
    fn a_task_that_reads_a_session_does_not_take_the_wake_up_of_one_that_writes() {
        let mut mux = Mux::new(Resources::default(), Version::V3, None);
        let id = mux.open(&Open::TO_GATEWAY, None).unwrap();
        let tasks = [(); 2].map(|()| Arc::<Task>::default());
        let [writer, reader] = tasks.clone().map(Waker::from);
        while mux.poll_write(id, &Context::from_waker(&writer), &[0; 4096]).is_ready() {}
        let read = mux.poll_read(id, &Context::from_waker(&reader), &mut ReadBuf::new(&mut [0]));
        assert!(read.is_pending());
        mux.receive(id, Received::Frame(Frame::Close)).unwrap();
        assert_eq!(tasks.map(|task| task.0.load(Relaxed)), [true, true]);
    }
}
