//! The server's side of one gRPC call that has a single request.

use std::{future::poll_fn, task::Poll, time::Duration};

use borough_http2::{Body, Fields, Stream, StreamError};
use prost::Message;
use tonic::Status;

pub(super) const MAX_REQUEST_BYTES: usize = 16 * 1024;
const REQUEST_TIME_LIMIT: Duration = Duration::from_secs(10);
/// Before each message: a byte that says whether it is compressed, and its length in four.
const PREFIX_BYTES: usize = 5;

pub(super) struct Call {
    stream: Stream,
    has_body: bool,
    has_sent_head: bool,
}

impl Call {
    pub(super) fn new(stream: Stream, has_body: bool) -> Self {
        Self { stream, has_body, has_sent_head: false }
    }

    pub(super) async fn request<M: Message + Default>(&self) -> Result<M, Status> {
        let body = tokio::time::timeout(REQUEST_TIME_LIMIT, self.read_body()).await;
        decode(&body.map_err(|_| Status::deadline_exceeded("the request did not end"))??)
    }

    /// Returns once the client has room for all of it, so one that does not read holds a single message.
    pub(super) async fn send(&mut self, message: &impl Message) -> Result<(), Status> {
        if !self.has_sent_head {
            let mut head = Fields::default();
            add(&mut head, ":status", b"200");
            add(&mut head, "content-type", b"application/grpc");
            self.stream.send_response(&head, false).map_err(lost)?;
            self.has_sent_head = true;
        }
        self.stream.send_data(&encode(message), false).map_err(lost)?;
        poll_fn(|cx| match self.stream.watch_unsent(cx) {
            Ok(0) => Poll::Ready(Ok(())),
            Ok(_) => Poll::Pending,
            Err(error) => Poll::Ready(Err(lost(error))),
        })
        .await
    }

    /// Returns once the client has cancelled the call or gone.
    pub(super) async fn cancelled(&self) -> Status {
        lost(poll_fn(|cx| self.stream.poll_failure(cx)).await)
    }

    pub(super) fn finish(self, status: Status) {
        let response = status.into_http::<()>();
        let mut fields = Fields::default();
        for (name, value) in response.headers() {
            if !self.has_sent_head || name != http::header::CONTENT_TYPE {
                add(&mut fields, name.as_str(), value.as_bytes());
            }
        }
        // These fail only if the client has gone.
        if self.has_sent_head {
            let _ = self.stream.send_trailers(&fields);
        } else {
            add(&mut fields, ":status", b"200");
            let _ = self.stream.send_response(&fields, true);
        }
    }

    async fn read_body(&self) -> Result<Vec<u8>, Status> {
        let mut body = Vec::new();
        let mut has_more = self.has_body;
        while has_more {
            let part = poll_fn(|cx| self.stream.poll_body(cx)).await.map_err(lost)?;
            let Body::Data { bytes, is_last } = part else { break };
            if body.len() + bytes.len() > PREFIX_BYTES + MAX_REQUEST_BYTES {
                return Err(Status::resource_exhausted(format!(
                    "a request may have {MAX_REQUEST_BYTES} bytes"
                )));
            }
            self.stream.release(bytes.len());
            body.extend(bytes);
            has_more = !is_last;
        }
        Ok(body)
    }
}

pub(super) fn encode(message: &impl Message) -> Vec<u8> {
    let bytes = message.encode_to_vec();
    [&[0][..], &(bytes.len() as u32).to_be_bytes(), &bytes].concat()
}

/// `body` must be exactly one message.
pub(super) fn decode<M: Message + Default>(body: &[u8]) -> Result<M, Status> {
    let malformed = || Status::invalid_argument("the request is not one message of its method");
    let (&[is_compressed, ref length @ ..], message) =
        body.split_first_chunk::<PREFIX_BYTES>().ok_or_else(malformed)?;
    if is_compressed != 0 {
        return Err(Status::unimplemented("compressed requests are not supported"));
    }
    if u32::from_be_bytes(*length) as usize != message.len() {
        return Err(malformed());
    }
    M::decode(message).map_err(|_| malformed())
}

/// All fields here are fixed, but for a status's message, which tonic has percent-encoded.
fn add(fields: &mut Fields, name: &str, value: &[u8]) {
    let _ = fields.add(name, value);
}

fn lost(_: StreamError) -> Status {
    Status::cancelled("the client has gone")
}
