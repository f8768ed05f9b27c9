//! HTTP/2 (RFC 9113) for a proxy, as a client and as a server. It has no push and ignores priorities.
//!
//! A head is a list of [`Fields`], which are plain bytes in the order in which they came. They are
//! checked by section 8 of the RFC and no further, so a target that two apps agree on passes.
//!
//! A [`Connection`] is a state machine that does no I/O. Its [`Driver`] moves bytes between it and a
//! socket, and reports [`Event`]s. Each request is a [`Stream`], which one task reads and writes.
//!
//! # What a peer can make a connection hold
//!
//! | What | Bound | Past it |
//! |---|---|---|
//! | Body bytes that the caller has not [released](Stream::release) | The windows of [`Limits`] | The peer waits |
//! | Heads and trailers, decompressed, wherever they and their copies are | The [`Budget`] | The stream is refused or reset |
//! | One head | [`Limits::max_head_bytes`] | The caller is told |
//! | One head that is still arriving | Four times that | The connection ends |
//! | Streams | [`Limits::max_streams`] that are open, and as many that have closed and are still held | The stream is refused |
//! | Frames for a peer that does not read | Two batches, each of 80 KiB and one head | The streams wait |
//! | Acknowledgements and resets for such a peer | 256 KiB in a batch | The connection ends |
//!
//! A buffer's spare room is at most as large as its contents. A quiet connection has no buffers but
//! its HPACK table. Frames that carry no request and no response draw on one allowance, and a
//! connection that uses that up ends with `ENHANCE_YOUR_CALM`. A [`Meter`] is told of all of the above, for
//! a program that has to bound the sum over its connections.

mod budget;
mod connection;
mod driver;
mod error;
mod fields;
mod frame;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod hpack;
mod machine;
mod message;
mod scanner;
#[cfg(test)]
mod tests;

pub use self::{
    budget::{Budget, Meter},
    connection::{Connection, Event, Request, Stream},
    driver::Driver,
    error::{ConnectionError, Malformed, Reason, StreamError},
    fields::{Field, Fields},
    frame::PREFACE,
    machine::{Limits, NO_MEMORY},
    message::{Body, RequestHead, Response},
    scanner::{FrameHeader, NameScanner},
};
