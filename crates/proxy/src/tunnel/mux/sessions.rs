//! The calls of a session's task.

use std::{
    collections::VecDeque,
    io,
    task::{Context, Poll, ready},
};

use borough_config::PodUid;
use tokio::io::ReadBuf;

use super::{HalfState, Mux, Numbering, State, WriteTurn, slot, wakers::Wakers};
use crate::{
    io::buffers,
    memory::{Account, Charge},
    tunnel::wire::{Frame, Open, OpenReply, SessionId},
};

impl Mux {
    pub(in crate::tunnel) fn is_open(&self) -> bool {
        self.state == State::Open
    }

    pub(in crate::tunnel) fn retire(&mut self) {
        if self.is_open() {
            self.state = State::Retired;
            self.outbox.wake_driver();
        }
    }

    /// Whether a new session would queue behind a large transfer.
    pub(in crate::tunnel) fn moves_bulk(&self) -> bool {
        let mut held = self.slots.iter().flatten().filter(|slot| !slot.local.has_closed);
        held.any(|slot| slot.window.is_wide() || slot.credit.is_wide())
    }

    /// `None` if there is no room.
    pub(in crate::tunnel) fn open(
        &mut self,
        open: &Open,
        destination: Option<&PodUid>,
    ) -> Option<SessionId> {
        let id = self.free_numbers(self.numbering).next().filter(|_| self.is_open())?;
        self.occupy(id);
        self.outbox.put(id, &Frame::Open(open.clone(), destination.cloned()));
        Some(id)
    }

    pub(in crate::tunnel) fn free_numbers(
        &self,
        numbering: Numbering,
    ) -> impl Iterator<Item = SessionId> {
        let (first, step) = match numbering {
            Numbering::All => (0, 1),
            Numbering::Even => (0, 2),
            Numbering::Odd => (1, 2),
        };
        let is_free = |id: &SessionId| self.slots.get(usize::from(*id)).is_none_or(Option::is_none);
        (first..=SessionId::MAX).step_by(step).filter(is_free)
    }

    pub(in crate::tunnel) fn is_cut_off(&mut self, id: SessionId) -> bool {
        slot(&mut self.slots, id).is_cut_off()
    }

    pub(in crate::tunnel) fn charge_to(&mut self, id: SessionId, account: &Account) {
        slot(&mut self.slots, id).charge.move_to(account);
    }

    pub(in crate::tunnel) fn answer(&mut self, id: SessionId, reply: OpenReply) {
        self.outbox.put(id, &Frame::Reply(reply));
    }

    pub(in crate::tunnel) fn poll_reply(
        &mut self,
        id: SessionId,
        cx: &Context<'_>,
    ) -> Poll<io::Result<OpenReply>> {
        let slot = slot(&mut self.slots, id);
        match slot.reply {
            Some(reply) => Poll::Ready(Ok(reply)),
            None if slot.is_cut_off() => Poll::Ready(Err(io::ErrorKind::ConnectionReset.into())),
            None => slot.wait(cx),
        }
    }

    pub(in crate::tunnel) fn poll_read(
        &mut self,
        id: SessionId,
        cx: &Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let slot = slot(&mut self.slots, id);
        if !slot.inbox.is_empty() {
            slot.read(out);
            slot.grant(id, &mut self.outbox, &self.resources.reserve);
            return Poll::Ready(Ok(()));
        }
        match slot.remote {
            _ if slot.is_aborted => Poll::Ready(Err(io::ErrorKind::ConnectionReset.into())),
            HalfState { has_ended: true, .. } => Poll::Ready(Ok(())),
            HalfState { has_closed: true, .. } => {
                Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()))
            }
            _ => slot.wait(cx),
        }
    }

    /// Reads all that the session has received, if that is much and lies in one large buffer.
    pub(in crate::tunnel) fn take_chunk(&mut self, id: SessionId) -> Option<Vec<u8>> {
        let slot = slot(&mut self.slots, id);
        if slot.inbox.len() <= buffers::SMALL_REST || slot.inbox.capacity() > buffers::CAPACITY {
            return None;
        }
        let chunk = std::mem::take(&mut slot.inbox).into();
        slot.charge.set(0);
        slot.grant(id, &mut self.outbox, &self.resources.reserve);
        Some(chunk)
    }

    pub(in crate::tunnel) fn poll_write(
        &mut self,
        id: SessionId,
        cx: &Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let count = ready!(self.poll_turn(id, cx, data.len()))?;
        self.outbox.put(id, &Frame::Data(&data[..count]));
        Poll::Ready(Ok(count))
    }

    /// Waits for credit and for room. The session then has to give the outbox as many bytes as this returns.
    pub(in crate::tunnel) fn poll_turn(
        &mut self,
        id: SessionId,
        cx: &Context<'_>,
        wanted: usize,
    ) -> Poll<io::Result<usize>> {
        let slot = slot(&mut self.slots, id);
        let outbox = &mut self.outbox;
        if slot.local.has_ended || slot.is_cut_off() {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        let count = wanted.min(slot.credit.left()).min(buffers::CHUNK);
        if count == 0 && wanted > 0 {
            if slot.credit.starve() {
                outbox.put(id, &Frame::Starved);
            }
            return slot.task.wait_to_write(cx);
        }
        match slot.turn {
            WriteTurn::Granted => slot.turn = WriteTurn::None,
            WriteTurn::None if outbox.has_room_for(count) => {}
            WriteTurn::None => {
                outbox.enqueue(id, count);
                slot.turn = WriteTurn::Queued;
                return slot.task.wait_to_write(cx);
            }
            WriteTurn::Queued => return slot.task.wait_to_write(cx),
        }
        slot.credit.spend(count);
        Poll::Ready(Ok(count))
    }

    pub(in crate::tunnel) fn end(&mut self, id: SessionId) -> io::Result<()> {
        let slot = slot(&mut self.slots, id);
        if slot.local.has_ended {
            return Ok(());
        }
        if slot.is_cut_off() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        slot.local.has_ended = true;
        self.outbox.put(id, &Frame::End);
        Ok(())
    }

    pub(in crate::tunnel) fn close(&mut self, id: SessionId) {
        let slot = slot(&mut self.slots, id);
        slot.local.has_closed = true;
        slot.inbox = VecDeque::new();
        slot.charge = Charge::default();
        slot.metrics = None;
        slot.task = Wakers::new();
        self.held -= 1;
        self.outbox.dequeue(id);
        if self.state != State::Lost {
            self.outbox.put(id, &Frame::Close);
        }
        self.free_if_closed(id);
    }
}
