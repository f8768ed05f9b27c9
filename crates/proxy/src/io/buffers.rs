//! A pool of large buffers, which a connection holds only while bytes pass. A quiet one holds none.

use std::cell::{Cell, RefCell};

/// The most that is read, or encrypted, in one go. Encrypted, it still fits one of the kernel's 64 KiB packets.
pub(crate) const CHUNK: usize = 63 * 1024;
/// The longest HTTP/1 head, or a chunk with the headers of its frames and TLS records.
pub(crate) const CAPACITY: usize = 65 * 1024;
/// A rest of up to this is copied out, so that the buffer can go back.
pub(crate) const SMALL_REST: usize = CHUNK / 8;
/// A transfer uses three buffers at once: a pipe's, and the tunnel's before and after encryption. This
/// many serve four transfers, with the one for reads.
const MAX_SPARES: usize = 11;

thread_local! {
    static SPARES: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
    static READ_BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Lends an empty large buffer for one read. Most reads find nothing or little, and this costs them less
/// than the pool would. `read` may keep the buffer, by swapping it for any other.
#[inline]
pub(crate) fn with_read_buffer<T>(read: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    READ_BUFFER.with(|place| {
        let mut buffer = place.take();
        if buffer.capacity() != CAPACITY {
            buffer = take();
        }
        let outcome = read(&mut buffer);
        buffer.clear();
        place.set(buffer);
        outcome
    })
}

/// An empty large buffer.
pub(crate) fn take() -> Vec<u8> {
    SPARES.with_borrow_mut(Vec::pop).unwrap_or_else(|| Vec::with_capacity(CAPACITY))
}

/// Keeps `buffer` for the next taker, if it is a large one.
pub(crate) fn put(mut buffer: Vec<u8>) {
    if buffer.capacity() != CAPACITY {
        return;
    }
    buffer.clear();
    SPARES.with_borrow_mut(|spares| {
        if spares.len() < MAX_SPARES {
            spares.push(buffer);
        }
    });
}

/// Moves `bytes` into a large buffer, unless they are in one.
#[inline]
pub(crate) fn borrow(bytes: &mut Vec<u8>) {
    if bytes.capacity() < CAPACITY {
        let mut large = take();
        if !bytes.is_empty() {
            large.extend_from_slice(bytes);
        }
        *bytes = large;
    }
}

/// Moves `bytes` out of their large buffer, if they are few.
#[inline]
pub(crate) fn give_back(bytes: &mut Vec<u8>) {
    if bytes.capacity() >= CAPACITY && bytes.len() <= SMALL_REST {
        let rest = bytes.to_vec();
        put(std::mem::replace(bytes, rest));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_stay_with_their_owner_and_the_next_borrower_gets_the_buffer_empty() {
        let mut first = b"mine".to_vec();
        let mut second = Vec::new();
        borrow(&mut first);
        let large = first.as_ptr();
        give_back(&mut first);
        borrow(&mut second);
        assert_eq!((&first[..], first.capacity()), (&b"mine"[..], 4));
        assert_eq!((second.len(), second.as_ptr()), (0, large));
    }
}
