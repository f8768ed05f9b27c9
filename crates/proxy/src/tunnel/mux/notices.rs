//! What a tunnel to a gateway adds: pings that find a dead path, and notices that a path will close.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use borough_config::MAX_WORKERS;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{Mux, Numbering, State, slot};
use crate::tunnel::wire::{Frame, Notice, OpenReply, Received, SessionId};

#[derive(Default)]
pub(super) struct Liveness {
    /// Whether anything has come since this was last cleared.
    has_heard: bool,
    /// Fires with the far end's first frame, which shows that it has accepted this end.
    greeted: CancellationToken,
    is_greeted: bool,
    pings_unanswered: u32,
    /// When the ping that is being timed was sent.
    timed_since: Option<Instant>,
    round_trip: Option<Duration>,
}

impl Mux {
    /// Makes this the end of a tunnel to a gateway.
    pub(in crate::tunnel) fn expect_notices(&mut self, numbering: Numbering) {
        self.numbering = numbering;
        self.liveness = Some(Box::default());
        self.draining = Some(CancellationToken::new());
    }

    pub(in crate::tunnel) fn greeted(&self) -> Option<CancellationToken> {
        Some(self.liveness.as_ref()?.greeted.clone())
    }

    pub(in crate::tunnel) fn far_workers(&self) -> usize {
        usize::from(self.far_workers).clamp(1, MAX_WORKERS)
    }

    pub(in crate::tunnel) fn round_trip(&self) -> Option<Duration> {
        self.liveness.as_ref()?.round_trip
    }

    /// Counts a part of a frame as a sign of life. Only a whole frame greets.
    pub(in crate::tunnel) fn note_progress(&mut self) {
        if let Some(liveness) = &mut self.liveness {
            liveness.has_heard |= liveness.is_greeted;
        }
    }

    /// Whether anything has come since the last call.
    pub(in crate::tunnel) fn take_has_heard(&mut self) -> bool {
        self.liveness.as_mut().is_some_and(|liveness| std::mem::take(&mut liveness.has_heard))
    }

    pub(in crate::tunnel) fn ping(&mut self) {
        let Some(liveness) = &mut self.liveness else { return };
        // Pongs come in order, so the next one answers this ping only if no other is unanswered.
        if liveness.pings_unanswered == 0 {
            liveness.timed_since = Some(Instant::now());
        }
        liveness.pings_unanswered = liveness.pings_unanswered.saturating_add(1);
        self.send_notice(0, Notice::Ping);
    }

    /// Tells both ends that new work should take another path. The tunnel still takes sessions, for
    /// callers who have no other.
    pub(in crate::tunnel) fn go_away(&mut self) {
        self.send_notice(0, Notice::GoAway);
        self.begin_draining();
    }

    /// Gives up a silent tunnel for new work, for good. Its open sessions go on if the path comes back.
    pub(in crate::tunnel) fn stall(&mut self) {
        self.go_away();
        self.retire();
        self.abort_unanswered();
    }

    /// Resets the sessions that still wait for their first frame. None of them has carried a byte of an
    /// app's, so their callers can try another path.
    pub(in crate::tunnel) fn abort_unanswered(&mut self) {
        for slot in self.slots.iter_mut().flatten().filter(|slot| !slot.is_answered) {
            slot.is_aborted = true;
            slot.task.wake_by_ref();
        }
    }

    /// Wakes every session, so that those which are idle can close.
    pub(in crate::tunnel) fn begin_draining(&mut self) {
        let Some(draining) = self.draining.as_ref().filter(|token| !token.is_cancelled()) else {
            return;
        };
        draining.cancel();
        for slot in self.slots.iter_mut().flatten() {
            slot.task.wake_by_ref();
        }
    }

    pub(in crate::tunnel) fn send_notice(&mut self, id: SessionId, notice: Notice) {
        if self.state != State::Lost {
            self.outbox.put(id, &Frame::Notice(notice));
        }
    }

    /// Whatever it returns, the task is woken by the session's next frame.
    pub(in crate::tunnel) fn poll_draining(&mut self, id: SessionId, cx: &Context<'_>) -> Poll<()> {
        let slot = slot(&mut self.slots, id);
        let pending = slot.wait(cx);
        if slot.is_draining || self.draining.as_ref().is_some_and(CancellationToken::is_cancelled) {
            return Poll::Ready(());
        }
        pending
    }

    /// Sees each frame before its session does. A tunnel between two proxies ignores most notices.
    pub(super) fn note(&mut self, id: SessionId, received: &Received<'_>) {
        if matches!(received, Received::Frame(Frame::Notice(Notice::Workers))) {
            self.far_workers = id;
        }
        let Some(liveness) = &mut self.liveness else { return };
        liveness.has_heard = true;
        if !std::mem::replace(&mut liveness.is_greeted, true) {
            liveness.greeted.cancel();
        }
        match received {
            Received::Frame(Frame::Notice(Notice::Ping)) => self.send_notice(0, Notice::Pong),
            Received::Frame(Frame::Notice(Notice::Pong)) => {
                liveness.pings_unanswered = liveness.pings_unanswered.saturating_sub(1);
                if let Some(since) = liveness.timed_since.take() {
                    liveness.round_trip = Some(since.elapsed());
                }
            }
            Received::Frame(Frame::Notice(Notice::GoAway)) => self.begin_draining(),
            Received::Frame(Frame::Notice(Notice::Drain)) => {
                if let Some(Some(slot)) = self.slots.get_mut(usize::from(id)) {
                    slot.is_draining = true;
                    slot.task.wake_by_ref();
                }
            }
            // No session of such a tunnel waits for a reply, so none would act on this one.
            Received::Frame(Frame::Reply(OpenReply::Retired)) => self.retire(),
            _ => {}
        }
    }
}
