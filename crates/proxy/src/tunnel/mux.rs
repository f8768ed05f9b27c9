//! The state of a tunnel's sessions, and what each frame does to it. No I/O.

mod notices;
mod reuse;
mod sessions;
#[cfg(test)]
mod tests;
mod wakers;

use std::{
    collections::VecDeque,
    io,
    sync::Arc,
    task::{Context, Poll},
};

use borough_config::PodUid;
use tokio::io::ReadBuf;
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use self::{notices::Liveness, wakers::Wakers};
use super::{
    outbox::Outbox,
    window::{Credit, Growth, Reserve, Window},
    wire::{Frame, Open, OpenReply, Received, SessionId, Version, protocol_error},
};
use crate::{
    io::buffers,
    memory::{Budget, Charge},
    metrics::ConnectionMetrics,
};

const NOT_OPEN: &str = "a frame for a session that is not open";
const IN_USE: &str = "an open for a session that is in use";

pub(super) struct Mux {
    /// By session. `None` where that number is free.
    slots: Vec<Option<Slot>>,
    pub(super) outbox: Outbox,
    resources: Resources,
    /// For the tunnel's own buffers. A session is on the same account until it is given another.
    pub(super) charge: Charge,
    /// The pod whose proxy this end is. An open that names another is refused.
    own_pod: Option<PodUid>,
    /// How many sessions this end has not closed.
    held: usize,
    state: State,
    /// Whether some session may have credit to give back.
    needs_review: bool,
    pub(super) numbering: Numbering,
    /// How many workers the far end has said that it uses.
    far_workers: u8,
    /// Set for a tunnel to a gateway.
    liveness: Option<Box<Liveness>>,
    /// Set for a tunnel to a gateway or through one. It fires when that path is about to close.
    pub(super) draining: Option<CancellationToken>,
}

/// The numbers that this end gives its sessions. Where both ends open them, each has a half.
#[derive(Clone, Copy)]
pub(super) enum Numbering {
    All,
    Even,
    Odd,
}

/// What all tunnels of a proxy share.
#[derive(Clone)]
pub(crate) struct Resources {
    pub(super) budget: Budget,
    reserve: Reserve,
    /// Has a token for each session until both ends have closed it. A proxy that stops waits for these,
    /// so that the last bytes arrive.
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
    charge: Charge,
    window: Window,
    credit: Credit,
    reply: Option<OpenReply>,
    local: HalfState,
    remote: HalfState,
    /// The far end sent a critical frame that this release does not know, or was too slow to answer.
    /// Nothing after that counts.
    is_aborted: bool,
    /// Whether any frame has come for it since its open.
    is_answered: bool,
    /// A hop further along its path is about to close.
    is_draining: bool,
    /// The far end lets it carry only its first connection.
    forbids_reuse: bool,
    /// Where the receiving end counts the later connections that it carries.
    metrics: Option<Arc<ConnectionMetrics>>,
    turn: WriteTurn,
    task: Wakers,
    _token: TaskTrackerToken,
}

#[derive(Default)]
struct HalfState {
    has_ended: bool,
    has_closed: bool,
}

/// A session's place in the queue for the outbox.
#[derive(Clone, Copy, PartialEq)]
enum WriteTurn {
    None,
    Queued,
    Granted,
}

impl Resources {
    pub(crate) fn new(budget: Budget) -> Self {
        Self { reserve: Reserve::new(budget.window_reserve()), budget, relays: TaskTracker::new() }
    }

    /// For the links to one peer, whose windows then take nothing from another's.
    pub(crate) fn with_own_reserve(self) -> Self {
        Self { reserve: Reserve::new(self.budget.window_reserve()), ..self }
    }

    pub(super) fn growing(mut self, growth: Growth) -> Self {
        self.reserve.growth = growth;
        self
    }
}

#[cfg(any(test, feature = "fuzz"))]
impl Default for Resources {
    fn default() -> Self {
        Self::new(Budget::default())
    }
}

/// The calls of the connection's driver.
impl Mux {
    pub(super) fn new(resources: Resources, version: Version, own_pod: Option<PodUid>) -> Self {
        Self {
            slots: Vec::new(),
            outbox: Outbox::new(version),
            resources,
            charge: Charge::default(),
            own_pod,
            held: 0,
            state: State::Open,
            needs_review: false,
            numbering: Numbering::All,
            far_workers: 1,
            liveness: None,
            draining: None,
        }
    }

    /// Returns the request of a new session that was not refused here. The caller of this function
    /// must answer that session, and close it.
    pub(super) fn receive(
        &mut self,
        id: SessionId,
        received: Received<'_>,
    ) -> io::Result<Option<Open>> {
        self.note(id, &received);
        if let Received::Frame(Frame::Notice(notice)) = received {
            self.note_reuse(id, notice);
            return Ok(None);
        }
        let Self { slots, outbox, resources, .. } = self;
        let slot = match slots.get_mut(usize::from(id)).and_then(Option::as_mut) {
            None => return self.begin(id, received),
            Some(slot) if slot.remote.has_closed => return Err(protocol_error(NOT_OPEN)),
            Some(slot) => slot,
        };
        slot.is_answered = true;
        let frame = match received {
            Received::Frame(frame) => frame,
            Received::UnsupportedOpen => return Err(protocol_error(IN_USE)),
            Received::UnknownCriticalFrame => {
                // The session's task gets a reset, and its close then tells the far end.
                slot.is_aborted = true;
                slot.task.wake_by_ref();
                return Ok(None);
            }
        };
        match frame {
            Frame::Open(..) => return Err(protocol_error(IN_USE)),
            Frame::Reply(_) if slot.is_aborted => {}
            Frame::Reply(reply) => slot.reply = Some(reply),
            Frame::Data(_) if slot.remote.has_ended => {
                return Err(protocol_error("data after its end"));
            }
            Frame::Data(data) => slot.deliver(data)?,
            Frame::End => slot.remote.has_ended = true,
            Frame::Close => slot.remote.has_closed = true,
            Frame::Credit(kib) => slot.credit.add(kib)?,
            Frame::Starved if slot.charge.is_throttled() => {}
            Frame::Starved => slot.window.note_starved(),
            Frame::Surplus(kib) => slot.window.take_back(kib, slot.inbox.len())?,
            Frame::Notice(_) => {}
        }
        if matches!(frame, Frame::Starved | Frame::Surplus(_)) {
            slot.grant(id, outbox, &resources.reserve);
        }
        self.needs_review |= slot.credit.has_surplus();
        slot.task.wake_by_ref();
        self.free_if_closed(id);
        Ok(None)
    }

    /// Empties the outbox once its frames are sealed, and wakes the sessions that may write next.
    pub(super) fn note_sent(&mut self) {
        for id in self.outbox.clear() {
            let slot = slot(&mut self.slots, id);
            slot.turn = WriteTurn::Granted;
            slot.task.wake_by_ref();
        }
    }

    pub(super) fn budget(&self) -> &Budget {
        &self.resources.budget
    }

    pub(super) fn needs_review(&self) -> bool {
        self.needs_review
    }

    /// Gives back the credit of sessions that have fallen quiet, so that it can serve others.
    pub(super) fn review(&mut self) {
        self.needs_review = false;
        for (id, slot) in (0..=SessionId::MAX).zip(&mut self.slots) {
            let Some(slot) = slot.as_mut().filter(|slot| !slot.local.has_closed) else { continue };
            if let Some(kib) = slot.credit.review() {
                self.outbox.put(id, &Frame::Surplus(kib));
            }
            self.needs_review |= slot.credit.has_surplus();
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.held == 0
    }

    /// How many sessions this end has not closed.
    pub(super) fn session_count(&self) -> usize {
        self.held
    }

    /// The memory that it takes beside the data that sessions have received.
    pub(super) fn footprint(&self) -> usize {
        self.slots.capacity() * size_of::<Option<Slot>>() + self.outbox.footprint()
    }

    /// Whether both ends have closed every session.
    pub(super) fn is_empty(&self) -> bool {
        self.slots.iter().all(Option::is_none)
    }

    pub(super) fn is_drained(&self) -> bool {
        !self.is_open() && self.outbox.is_empty() && self.is_empty()
    }

    /// Marks the tunnel as lost. Each session can still read the data that had arrived.
    pub(super) fn lose(&mut self) {
        self.state = State::Lost;
        for slot in &mut self.slots {
            slot.take_if(|slot| {
                slot.remote.has_closed = true;
                slot.task.wake_by_ref();
                slot.local.has_closed
            });
        }
    }

    /// Handles a frame for a session number that is free.
    fn begin(&mut self, id: SessionId, received: Received<'_>) -> io::Result<Option<Open>> {
        let outcome = match received {
            Received::Frame(Frame::Open(..)) if !self.is_open() => Err(OpenReply::Retired),
            Received::Frame(Frame::Open(_, Some(pod))) if self.own_pod.as_ref() != Some(&pod) => {
                Err(OpenReply::WrongDestination)
            }
            Received::Frame(Frame::Open(open, _)) => Ok(open),
            Received::UnsupportedOpen => Err(OpenReply::Unsupported),
            _ => return Err(protocol_error(NOT_OPEN)),
        };
        self.occupy(id);
        if let Err(refusal) = outcome {
            self.answer(id, refusal);
            self.close(id);
        }
        Ok(outcome.ok())
    }

    fn occupy(&mut self, id: SessionId) {
        self.slots.resize_with(self.slots.len().max(usize::from(id) + 1), || None);
        self.held += 1;
        self.slots[usize::from(id)] = Some(Slot {
            inbox: VecDeque::new(),
            charge: self.charge.another(),
            window: Window::new(),
            credit: Credit::new(),
            reply: None,
            local: HalfState::default(),
            remote: HalfState::default(),
            is_aborted: false,
            is_answered: false,
            is_draining: false,
            forbids_reuse: false,
            metrics: None,
            turn: WriteTurn::None,
            task: Wakers::new(),
            _token: self.resources.relays.token(),
        });
    }

    fn free_if_closed(&mut self, id: SessionId) {
        self.slots[usize::from(id)].take_if(|slot| slot.local.has_closed && slot.remote.has_closed);
    }
}

impl Slot {
    /// Whether nothing more may be sent.
    fn is_cut_off(&self) -> bool {
        self.remote.has_closed || self.is_aborted
    }

    fn wait<T>(&mut self, cx: &Context<'_>) -> Poll<T> {
        self.task.wait_to_read(cx)
    }

    fn deliver(&mut self, data: &[u8]) -> io::Result<()> {
        self.window.take(data.len())?;
        if self.local.has_closed || self.is_aborted {
            return Ok(());
        }
        if self.inbox.is_empty() && data.len() > buffers::SMALL_REST {
            let mut large = Vec::new();
            buffers::borrow(&mut large);
            self.inbox = large.into();
        }
        self.inbox.extend(data);
        self.charge.set(self.inbox.capacity());
        Ok(())
    }

    fn read(&mut self, out: &mut ReadBuf<'_>) {
        let (first, _) = self.inbox.as_slices();
        let count = first.len().min(out.remaining());
        out.put_slice(&first[..count]);
        if count < self.inbox.len() {
            self.inbox.drain(..count);
            return;
        }
        self.inbox.clear();
        buffers::put(std::mem::take(&mut self.inbox).into());
        self.charge.set(0);
    }

    fn grant(&mut self, id: SessionId, outbox: &mut Outbox, reserve: &Reserve) {
        if !(self.local.has_closed || self.remote.has_ended || self.remote.has_closed)
            && let Some(kib) = self.window.grant(self.inbox.len(), reserve)
        {
            outbox.put(id, &Frame::Credit(kib));
        }
    }
}

fn slot(slots: &mut [Option<Slot>], id: SessionId) -> &mut Slot {
    slots[usize::from(id)].as_mut().expect("a session keeps its slot until it closes")
}
