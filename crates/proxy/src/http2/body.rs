//! Copies the body of an HTTP/2 stream, under the flow control of both sides.

use std::task::{Context, Poll, ready};

use borough_http2::{Body, Fields, Reason, Stream, StreamError};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{fields, settings::LIMITS};
use crate::{
    balance::MAX_REPLAY_BYTES,
    memory::{Account, Charge},
    pipeline::Tee,
};

/// Which end of a copy gave out.
pub(super) enum Cut {
    Source(StreamError),
    Destination,
}

/// A copy that can be broken off at any point and taken up again, also from its start.
pub(super) struct Pump<'a> {
    stage: Stage,
    is_request: bool,
    /// Bytes that have been read, and for which the source has not had its window back.
    owed: usize,
    /// Whether the source's whole message has been read.
    has_ended: bool,
    trailers: Option<Fields>,
    recording: Option<Recording<'a>>,
    /// Whether an earlier attempt may have reached a server.
    was_rewound: bool,
    account: &'a Account,
    pub(super) tee: Tee,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// A new destination has yet to get the recording.
    Rewound,
    Copying,
    /// The destination has been given the end, and may not have sent it all.
    Draining,
    Done,
}

/// All that has been read, while it may be needed again.
struct Recording<'a> {
    bytes: Vec<u8>,
    budget: &'a Semaphore,
    permit: Option<SemaphorePermit<'a>>,
    charge: Charge,
}

impl<'a> Pump<'a> {
    /// `is_bodiless` if the source's head ended its message.
    pub(super) fn new(is_bodiless: bool, account: &'a Account) -> Self {
        Self {
            stage: if is_bodiless { Stage::Done } else { Stage::Copying },
            is_request: false,
            owed: 0,
            has_ended: false,
            trailers: None,
            recording: None,
            was_rewound: false,
            account,
            tee: Tee::default(),
        }
    }

    /// A request's trailers go on without any that names a caller.
    pub(super) fn of_request(is_bodiless: bool, account: &'a Account) -> Self {
        Self { is_request: true, ..Self::new(is_bodiless, account) }
    }

    /// Keeps what is read, unless that becomes too much for one request or for `budget`. After a rewind
    /// it goes on with what it has.
    pub(super) fn start_recording(&mut self, budget: &'a Semaphore) {
        self.recording.get_or_insert_with(|| Recording {
            bytes: Vec::new(),
            budget,
            permit: None,
            charge: self.account.charge(0),
        });
    }

    /// A recording that is about to be sent stays until it has been.
    pub(super) fn stop_recording(&mut self) {
        if self.stage != Stage::Rewound {
            self.recording = None;
        }
    }

    pub(super) fn can_rewind(&self) -> bool {
        self.recording.is_some()
    }

    pub(super) fn rewind(&mut self) {
        self.stage = Stage::Rewound;
        self.was_rewound = true;
    }

    pub(super) fn trailers(&self) -> Option<&Fields> {
        self.trailers.as_ref()
    }

    /// The source gets window back only for bytes that the destination has sent.
    pub(super) fn poll_copy(
        &mut self,
        cx: &Context<'_>,
        from: &Stream,
        to: &Stream,
    ) -> Poll<Result<(), Cut>> {
        if self.stage == Stage::Rewound {
            self.replay(to).or(Err(Cut::Destination))?;
        }
        while self.stage != Stage::Done {
            let unsent = to.watch_unsent(cx).or(Err(Cut::Destination))?;
            from.release(self.owed.saturating_sub(unsent));
            self.owed = self.owed.min(unsent);
            // Bytes that no server has been sent do not count against the limit on what is sent again.
            self.recording.take_if(|recording| recording.bytes.len() > MAX_REPLAY_BYTES + unsent);
            if unsent > 0 {
                if to.is_unopened() {
                    self.wait_for_a_place(from);
                }
                return from.poll_cut_short(cx).map(|error| Err(Cut::Source(error)));
            }
            if self.stage == Stage::Draining {
                self.stage = Stage::Done;
                break;
            }
            let part = ready!(from.poll_body(cx)).map_err(Cut::Source)?;
            self.pass_on(part, to).or(Err(Cut::Destination))?;
        }
        Poll::Ready(Ok(()))
    }

    /// Takes the body of a request that waits for a server's limit on streams out of its connection's
    /// window, where it would leave no room for the uploads that it is waiting for. If there is no memory
    /// for that, the request is refused, which frees the window too.
    fn wait_for_a_place(&self, client: &Stream) {
        let has_room = !self.account.is_throttled()
            || self.account.charged() < LIMITS.connection_window as usize;
        let mut is_refused = false;
        client.set_aside(|_| {
            is_refused = !has_room;
            has_room
        });
        if is_refused {
            // Only `REFUSED_STREAM` promises the client that no server has seen the request.
            let reason =
                if self.was_rewound { Reason::ENHANCE_YOUR_CALM } else { Reason::REFUSED_STREAM };
            client.reset(reason);
            self.account.count_refusal();
        }
    }

    /// The part is noted before it is sent, so that it is not lost if the destination has failed.
    fn pass_on(&mut self, part: Body, to: &Stream) -> Result<(), StreamError> {
        let part = if self.is_request { without_client_id(part) } else { part };
        match part {
            Body::Data { bytes, is_last } => {
                self.owed += bytes.len();
                self.recording = self.recording.take().and_then(|recording| recording.with(&bytes));
                self.tee.copy(&bytes);
                if is_last {
                    self.note_end();
                }
                to.send_data(&bytes, is_last)
            }
            Body::Trailers(trailers) => {
                let sent = to.send_trailers(&trailers);
                self.trailers = Some(trailers);
                self.note_end();
                sent
            }
        }
    }

    fn note_end(&mut self) {
        self.has_ended = true;
        self.stage = Stage::Draining;
        self.tee.end(self.trailers.as_ref());
    }

    fn replay(&mut self, to: &Stream) -> Result<(), StreamError> {
        self.stage = if self.has_ended { Stage::Draining } else { Stage::Copying };
        let recorded = self.recording.as_ref().map_or(&[][..], |recording| &recording.bytes);
        to.send_data(recorded, self.has_ended && self.trailers.is_none())?;
        self.trailers.as_ref().map_or(Ok(()), |trailers| to.send_trailers(trailers))
    }
}

/// Trailers that had nothing else become a plain end, since not every server takes empty ones.
fn without_client_id(part: Body) -> Body {
    let Body::Trailers(mut trailers) = part else { return part };
    fields::remove_client_id(&mut trailers);
    if trailers.iter().next().is_none() {
        return Body::Data { bytes: Vec::new(), is_last: true };
    }
    Body::Trailers(trailers)
}

impl Recording<'_> {
    /// `None` if there is no room for `bytes`.
    fn with(mut self, bytes: &[u8]) -> Option<Self> {
        if self.charge.is_throttled() {
            return None;
        }
        let mut permit = self.budget.try_acquire_many(bytes.len().try_into().ok()?).ok()?;
        if let Some(earlier) = self.permit.take() {
            permit.merge(earlier);
        }
        self.permit = Some(permit);
        self.bytes.extend_from_slice(bytes);
        self.charge.set(self.bytes.capacity());
        Some(self)
    }
}
