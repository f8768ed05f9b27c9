//! Gathers and decodes field blocks, and makes requests, responses and trailers of them.

use super::{
    Machine, NO_MEMORY, Notice, Phase, Role, inbox::Inbox, outbox::Outbox, streams::Stream,
};
use crate::{
    error::{ConnectionError, Malformed, Reason, Violation},
    fields::Fields,
    frame::StreamId,
    message::{self, RequestHead},
};

/// A block that is too large must still be decoded, as it changes the HPACK table. That is done for one
/// of up to this many times the limit on a head, so that its sender can get a 431.
const MAX_BLOCK_FACTOR: usize = 4;
/// The same for its size after decoding.
const MAX_DECODED_FACTOR: usize = 8;
/// A block may come in a frame for each this many bytes, and in a few more.
const BYTES_PER_FRAGMENT: usize = 512;
const SPARE_FRAGMENTS: usize = 16;
/// Expanding a block by this many bytes is about the work of one frame.
const BYTES_PER_UNIT: usize = 4096;

const TOO_LARGE: Violation = Violation(Reason::ENHANCE_YOUR_CALM, "a head that is too large");
const OVER_BUDGET: Violation =
    Violation(Reason::ENHANCE_YOUR_CALM, "more heads than there is memory for");

/// A block whose CONTINUATION frames have not all come.
pub(super) struct PartialBlock {
    id: StreamId,
    is_last: bool,
    bytes: Vec<u8>,
    fragments: usize,
}

enum Decoded {
    Whole(Fields),
    /// It has the fields that came before the limit was passed.
    TooLarge(Fields),
    OverBudget,
    Malformed(Malformed),
}

impl PartialBlock {
    pub(super) fn footprint(&self) -> usize {
        self.bytes.capacity()
    }
}

impl Machine {
    pub(super) fn receive_headers(
        &mut self,
        id: StreamId,
        fragment: &[u8],
        is_last: bool,
        ends_block: bool,
    ) -> Result<(), ConnectionError> {
        if ends_block {
            return self.receive_block(id, fragment, is_last);
        }
        self.partial_block =
            Some(PartialBlock { id, is_last, bytes: fragment.to_vec(), fragments: 1 });
        Ok(())
    }

    pub(super) fn receive_continuation(
        &mut self,
        id: StreamId,
        fragment: &[u8],
        ends_block: bool,
    ) -> Result<(), ConnectionError> {
        let block = self.partial_block.take().filter(|block| block.id == id);
        let mut block =
            block.ok_or(ConnectionError::protocol("a CONTINUATION of no field block"))?;
        let size = block.bytes.len() + fragment.len();
        block.fragments += 1;
        if size > MAX_BLOCK_FACTOR * self.limits.max_head_bytes as usize {
            return Err(ConnectionError::flood("a field block that is far too large"));
        }
        if block.fragments > SPARE_FRAGMENTS + size / BYTES_PER_FRAGMENT {
            return Err(ConnectionError::flood("a field block in too many frames"));
        }
        block.bytes.extend_from_slice(fragment);
        if ends_block {
            return self.receive_block(id, &block.bytes, block.is_last);
        }
        self.partial_block = Some(block);
        Ok(())
    }

    fn receive_block(
        &mut self,
        id: StreamId,
        block: &[u8],
        is_last: bool,
    ) -> Result<(), ConnectionError> {
        let (decoded, size) = self.decode(block)?;
        // A few bytes can stand for a large head, so the work of expanding them is charged to the allowance.
        self.allowance.spend(size.saturating_sub(block.len()) / BYTES_PER_UNIT);
        if self.role == Role::Server && !id.is_multiple_of(2) && id > self.last_id {
            self.receive_request(id, decoded, is_last);
            return Ok(());
        }
        self.receive_later_block(id, decoded, is_last)
    }

    /// Returns the decoded size too. Past a limit, fields are only counted and no longer copied.
    fn decode(&mut self, block: &[u8]) -> Result<(Decoded, usize), ConnectionError> {
        let max_size = self.limits.max_head_bytes as usize;
        let room = max_size.min(self.budget.left());
        let mut fields = Fields::with_capacity(room.min(block.len() + 384));
        let mut size = 0;
        let mut checked = Ok(());
        self.decoder.decode(block, |field| {
            size += field.size();
            if size > MAX_DECODED_FACTOR * max_size {
                return Err(ConnectionError::flood("a field block that expands far too much"));
            }
            if size <= room && checked.is_ok() {
                checked = field.check().map(|()| fields.append(field));
            }
            Ok(())
        })?;
        fields.charge_to(&self.budget);
        let decoded = match checked {
            Err(malformed) => Decoded::Malformed(malformed),
            Ok(()) if size > max_size => Decoded::TooLarge(fields),
            Ok(()) if size > room => Decoded::OverBudget,
            Ok(()) => Decoded::Whole(fields),
        };
        Ok((decoded, size))
    }

    fn receive_request(&mut self, id: StreamId, decoded: Decoded, is_last: bool) {
        self.last_id = id;
        let (head, inbox) = match self.admit(decoded, is_last) {
            Ok(admitted) => admitted,
            Err(Violation(reason, cause)) => {
                self.notices.push_back(Notice::Refused(cause));
                return self.refuse(id, reason);
            }
        };
        let mut stream = Stream::new(inbox, Outbox::new(self.peer.stream_window));
        stream.accepted_at = self.now;
        let key = self.streams.insert(stream);
        self.streams.open(key, id);
        self.last_accepted_id = id;
        self.notices.push_back(Notice::Request { key, head, is_last });
    }

    fn admit(&self, decoded: Decoded, is_last: bool) -> Result<(RequestHead, Inbox), Violation> {
        const BUSY: Violation =
            Violation(Reason::REFUSED_STREAM, "a request that there is no room for");
        // A stream that was reset counts for as long as the caller works on it. So no kind of reset
        // lets a client start work without bound.
        let max_streams = self.limits.max_streams as usize;
        let is_full = self.streams.open_count() >= max_streams
            || self.streams.kept_count() >= 2 * max_streams;
        if is_full || self.phase == Phase::Draining {
            return Err(BUSY);
        }
        let (head, length) = match decoded {
            Decoded::Whole(fields) => {
                let length = message::check_request(&fields)?;
                (RequestHead::Whole(fields), length)
            }
            Decoded::TooLarge(fields) => (RequestHead::TooLarge(fields), None),
            Decoded::OverBudget => return Err(Violation(Reason::REFUSED_STREAM, NO_MEMORY)),
            Decoded::Malformed(malformed) => return Err(malformed.into()),
        };
        Ok((head, Inbox::for_request_body(length, is_last, self.limits.stream_window)?))
    }

    /// Takes a response's head or trailers.
    fn receive_later_block(
        &mut self,
        id: StreamId,
        decoded: Decoded,
        is_last: bool,
    ) -> Result<(), ConnectionError> {
        let Some(key) = self.find_begun(id)? else {
            if self.role == Role::Server && id > self.last_reset_id {
                return Err(ConnectionError::protocol("a head for a stream that has closed"));
            }
            self.allowance.spend(1);
            return Ok(());
        };
        let delivered = match decoded {
            Decoded::Whole(fields) => self.streams[key].inbox.put_fields(fields, is_last),
            Decoded::TooLarge(_) => Err(TOO_LARGE),
            Decoded::OverBudget => Err(OVER_BUDGET),
            Decoded::Malformed(malformed) => Err(malformed.into()),
        };
        self.after_delivery(key, delivered);
        Ok(())
    }
}
