//! The state of a tunnel's sessions, and what each frame does to it. No I/O.

#[cfg(test)]
mod tests;

use std::{
    collections::VecDeque,
    io,
    task::{Context, Poll, Waker},
};

use tokio::io::ReadBuf;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use super::{
    outbox::Outbox,
    window::{Credit, Reserve, Window},
    wire::{Frame, Open, SessionId, Verdict, breach},
};
use crate::spare;

pub(super) struct Switch {
    /// By session. `None` where that number is free.
    slots: Vec<Option<Slot>>,
    pub(super) outbox: Outbox,
    commons: Commons,
    /// The sessions that this end has not closed.
    held: usize,
    state: State,
    /// Whether some session may have credit to give back.
    needs_review: bool,
}

/// What all tunnels of a proxy share.
#[derive(Clone, Default)]
pub(crate) struct Commons {
    pub(crate) reserve: Reserve,
    /// A proxy that stops waits until the far end has heard each session out.
    pub(crate) relays: TaskTracker,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum State {
    Open,
    /// It takes no new sessions.
    Retired,
    Lost,
}

struct Slot {
    inbox: VecDeque<u8>,
    window: Window,
    credit: Credit,
    verdict: Option<Verdict>,
    near: Side,
    far: Side,
    turn: Turn,
    /// One task both reads and writes a session.
    task: Waker,
    _carrying: TaskTrackerToken,
}

#[derive(Default)]
struct Side {
    has_ended: bool,
    has_closed: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Turn {
    None,
    Awaited,
    Come,
}

/// What the tunnel's task does.
impl Switch {
    pub(super) fn new(commons: Commons) -> Self {
        let (slots, outbox) = Default::default();
        Self { slots, outbox, commons, held: 0, state: State::Open, needs_review: false }
    }

    /// Returns a caller's wish. Its session is then held, and must be closed.
    pub(super) fn receive(&mut self, id: SessionId, frame: Frame<'_>) -> io::Result<Option<Open>> {
        let Self { slots, outbox, commons, .. } = self;
        let slot = slots.get_mut(usize::from(id)).and_then(Option::as_mut);
        let (slot, frame) = match (slot, frame) {
            (None, Frame::Open(open)) => return Ok(self.admit(id).then_some(open)),
            (Some(slot), frame) if !slot.far.has_closed => (slot, frame),
            _ => return Err(breach("a frame for a session that is not open")),
        };
        match frame {
            Frame::Open(_) => return Err(breach("an open for a session that is in use")),
            Frame::Verdict(verdict) => slot.verdict = Some(verdict),
            Frame::Data(_) if slot.far.has_ended => return Err(breach("data after its end")),
            Frame::Data(data) => slot.deliver(data)?,
            Frame::End => slot.far.has_ended = true,
            Frame::Close => slot.far.has_closed = true,
            Frame::Credit(kib) => slot.credit.add(kib)?,
            Frame::Starved => slot.window.note_starved(),
            Frame::Surplus(kib) => slot.window.take_back(kib, slot.inbox.len())?,
        }
        if matches!(frame, Frame::Starved | Frame::Surplus(_)) {
            slot.grant(id, outbox, &commons.reserve);
        }
        self.needs_review |= slot.credit.has_surplus();
        slot.task.wake_by_ref();
        self.free_if_closed(id);
        Ok(None)
    }

    /// All that was staged is on its way, so the next in the queue may write.
    pub(super) fn note_sent(&mut self) {
        for id in self.outbox.clear() {
            let slot = slot(&mut self.slots, id);
            slot.turn = Turn::Come;
            slot.task.wake_by_ref();
        }
    }

    pub(super) fn needs_review(&self) -> bool {
        self.needs_review
    }

    /// Gives back the credit of sessions that have fallen quiet, so that it can serve others.
    pub(super) fn review(&mut self) {
        self.needs_review = false;
        for (id, slot) in (0..=SessionId::MAX).zip(&mut self.slots) {
            let Some(slot) = slot.as_mut().filter(|slot| !slot.near.has_closed) else { continue };
            slot.credit.review().inspect(|kib| self.outbox.put(id, &Frame::Surplus(*kib)));
            self.needs_review |= slot.credit.has_surplus();
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.held == 0
    }

    pub(super) fn is_spent(&self) -> bool {
        !self.is_open() && self.outbox.is_empty() && self.slots.iter().all(Option::is_none)
    }

    /// Each session still gets what has come for it.
    pub(super) fn lose(&mut self) {
        self.state = State::Lost;
        for slot in &mut self.slots {
            slot.take_if(|slot| {
                slot.far.has_closed = true;
                slot.task.wake_by_ref();
                slot.near.has_closed
            });
        }
    }

    fn admit(&mut self, id: SessionId) -> bool {
        self.occupy(id);
        if !self.is_open() {
            self.answer(id, Verdict::Retired);
            self.close(id);
        }
        self.is_open()
    }

    fn occupy(&mut self, id: SessionId) {
        self.slots.resize_with(self.slots.len().max(usize::from(id) + 1), || None);
        self.held += 1;
        self.slots[usize::from(id)] = Some(Slot {
            inbox: VecDeque::new(),
            window: Window::new(),
            credit: Credit::new(),
            verdict: None,
            near: Side::default(),
            far: Side::default(),
            turn: Turn::None,
            task: Waker::noop().clone(),
            _carrying: self.commons.relays.token(),
        });
    }

    fn free_if_closed(&mut self, id: SessionId) {
        self.slots[usize::from(id)].take_if(|slot| slot.near.has_closed && slot.far.has_closed);
    }
}

/// What a session's task does.
impl Switch {
    pub(super) fn is_open(&self) -> bool {
        self.state == State::Open
    }

    pub(super) fn retire(&mut self) {
        if self.is_open() {
            self.state = State::Retired;
            self.outbox.rouse();
        }
    }

    /// Whether a newcomer would queue behind a large transfer.
    pub(super) fn moves_bulk(&self) -> bool {
        let mut held = self.slots.iter().flatten().filter(|slot| !slot.near.has_closed);
        held.any(|slot| slot.window.is_wide() || slot.credit.is_wide())
    }

    /// `None` if there is no room.
    pub(super) fn open(&mut self, open: &Open) -> Option<SessionId> {
        let free = self.slots.iter().position(Option::is_none).unwrap_or(self.slots.len());
        let id = SessionId::try_from(free).ok().filter(|_| self.is_open())?;
        self.occupy(id);
        self.outbox.put(id, &Frame::Open(open.clone()));
        Some(id)
    }

    pub(super) fn answer(&mut self, id: SessionId, verdict: Verdict) {
        self.outbox.put(id, &Frame::Verdict(verdict));
    }

    pub(super) fn poll_verdict(
        &mut self,
        id: SessionId,
        cx: &Context<'_>,
    ) -> Poll<io::Result<Verdict>> {
        let slot = slot(&mut self.slots, id);
        match slot.verdict {
            Some(verdict) => Poll::Ready(Ok(verdict)),
            None if slot.far.has_closed => Poll::Ready(Err(io::ErrorKind::ConnectionReset.into())),
            None => slot.wait(cx),
        }
    }

    pub(super) fn poll_read(
        &mut self,
        id: SessionId,
        cx: &Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let slot = slot(&mut self.slots, id);
        if !slot.inbox.is_empty() {
            slot.read(out);
            slot.grant(id, &mut self.outbox, &self.commons.reserve);
            return Poll::Ready(Ok(()));
        }
        match slot.far {
            Side { has_ended: true, .. } => Poll::Ready(Ok(())),
            Side { has_closed: true, .. } => {
                Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()))
            }
            _ => slot.wait(cx),
        }
    }

    pub(super) fn poll_write(
        &mut self,
        id: SessionId,
        cx: &Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let (slot, outbox) = (slot(&mut self.slots, id), &mut self.outbox);
        if slot.near.has_ended || slot.far.has_closed {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        let count = data.len().min(slot.credit.left()).min(spare::CHUNK);
        if count == 0 && !data.is_empty() {
            if slot.credit.starve() {
                outbox.put(id, &Frame::Starved);
            }
            return slot.wait(cx);
        }
        match slot.turn {
            Turn::Come => slot.turn = Turn::None,
            Turn::None if outbox.has_room_for(count) => {}
            Turn::None => {
                outbox.enqueue(id, count);
                slot.turn = Turn::Awaited;
                return slot.wait(cx);
            }
            Turn::Awaited => return slot.wait(cx),
        }
        slot.credit.spend(count);
        outbox.put(id, &Frame::Data(&data[..count]));
        Poll::Ready(Ok(count))
    }

    pub(super) fn end(&mut self, id: SessionId) -> io::Result<()> {
        let slot = slot(&mut self.slots, id);
        if slot.near.has_ended {
            return Ok(());
        }
        if slot.far.has_closed {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        slot.near.has_ended = true;
        self.outbox.put(id, &Frame::End);
        Ok(())
    }

    pub(super) fn close(&mut self, id: SessionId) {
        let slot = slot(&mut self.slots, id);
        (slot.near.has_closed, slot.inbox, slot.task) =
            (true, VecDeque::new(), Waker::noop().clone());
        self.held -= 1;
        self.outbox.dequeue(id);
        if self.state != State::Lost {
            self.outbox.put(id, &Frame::Close);
        }
        self.free_if_closed(id);
    }
}

impl Slot {
    fn wait<T>(&mut self, cx: &Context<'_>) -> Poll<T> {
        self.task.clone_from(cx.waker());
        Poll::Pending
    }

    fn deliver(&mut self, data: &[u8]) -> io::Result<()> {
        self.window.take(data.len())?;
        if self.near.has_closed {
            return Ok(());
        }
        if self.inbox.is_empty() && data.len() > spare::SMALL_REST {
            let mut large = Vec::new();
            spare::borrow(&mut large);
            self.inbox = large.into();
        }
        self.inbox.extend(data);
        Ok(())
    }

    fn read(&mut self, out: &mut ReadBuf<'_>) {
        let (first, _) = self.inbox.as_slices();
        let count = first.len().min(out.remaining());
        out.put_slice(&first[..count]);
        self.inbox.drain(..count);
        if self.inbox.is_empty() {
            spare::give_back(&mut std::mem::take(&mut self.inbox).into());
        }
    }

    fn grant(&mut self, id: SessionId, outbox: &mut Outbox, reserve: &Reserve) {
        if !(self.near.has_closed || self.far.has_ended || self.far.has_closed)
            && let Some(kib) = self.window.grant(self.inbox.len(), reserve)
        {
            outbox.put(id, &Frame::Credit(kib));
        }
    }
}

fn slot(slots: &mut [Option<Slot>], id: SessionId) -> &mut Slot {
    slots[usize::from(id)].as_mut().expect("a session keeps its slot until it closes")
}
