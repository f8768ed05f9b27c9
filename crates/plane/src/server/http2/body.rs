//! The body of a request, as its service reads it.

use std::{
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use borough_http2::Body as Part;
use bytes::Bytes;
use hyper::body::{Body, Frame};
use tokio::time::Instant;
use tonic::Status;

use super::{LastHeard, exchange::Exchange};

pub(super) struct RequestBody {
    exchange: Arc<Exchange>,
    last_heard: LastHeard,
    /// The size of the last part. It counts against the windows until the service asks for the next,
    /// so all that a connection's services have yet to read fits in one window.
    unreleased: usize,
    has_ended: bool,
}

impl RequestBody {
    pub(super) fn new(exchange: Arc<Exchange>, last_heard: LastHeard) -> Self {
        Self { exchange, last_heard, unreleased: 0, has_ended: false }
    }

    fn release(&mut self) {
        self.exchange.stream.release(mem::take(&mut self.unreleased));
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        self.release();
        if self.has_ended {
            return Poll::Ready(None);
        }
        let part = ready!(self.exchange.poll_body(cx));
        self.has_ended = !matches!(part, Ok(Part::Data { is_last: false, .. }));
        Poll::Ready(match part {
            Ok(Part::Data { bytes, .. }) if !bytes.is_empty() => {
                *self.last_heard.lock() = Instant::now();
                self.unreleased = bytes.len();
                Some(Ok(Frame::data(bytes.into())))
            }
            // No service reads a request's trailers.
            Ok(_) => None,
            Err(_) => Some(Err(Status::cancelled("the caller has gone"))),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.has_ended
    }
}

impl Drop for RequestBody {
    fn drop(&mut self) {
        self.release();
    }
}
