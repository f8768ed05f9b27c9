//! gRPC's framing, for the two streams that every proxy holds. tonic would encode each message anew
//! for every proxy, and keep a buffer of the largest, each way, for as long as that proxy stays.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, to_bytes};
use borough_api::v1::WatchRequest;
use bytes::{BufMut, Bytes};
use http_body_util::StreamBody;
use hyper::{HeaderMap, body::Frame, header::CONTENT_TYPE};
use prost::Message;
use tokio_stream::StreamExt;
use tonic::{Response, Status, metadata::GRPC_CONTENT_TYPE};

use super::Stream;
use crate::limits::MAX_REQUEST_BYTES;

/// gRPC puts a flag for compression and a length before each message.
const PREFIX_BYTES: usize = 5;
const REQUEST_TIME_LIMIT: Duration = Duration::from_secs(10);

/// The messages of a request. The length of each is known before any memory is taken for it.
pub(super) struct Incoming {
    chunks: BodyDataStream,
    unread: Bytes,
}

impl Incoming {
    pub(super) fn new(body: Body) -> Self {
        Self { chunks: body.into_data_stream(), unread: Bytes::new() }
    }

    /// The length of the next message, or `None` at the end of the request.
    pub(super) async fn next_length(&mut self, limit: usize) -> Result<Option<usize>, Status> {
        if !self.fill().await? {
            return Ok(None);
        }
        let [0, a, b, c, d] = self.read(PREFIX_BYTES).await?[..] else {
            return Err(Status::invalid_argument("a message must not be compressed"));
        };
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        if length > limit {
            return Err(Status::out_of_range(format!("a message is over {limit} bytes")));
        }
        Ok(Some(length))
    }

    pub(super) async fn message<M: Message + Default>(
        &mut self,
        length: usize,
    ) -> Result<M, Status> {
        M::decode(self.read(length).await?)
            .map_err(|error| Status::invalid_argument(error.to_string()))
    }

    async fn read(&mut self, length: usize) -> Result<Bytes, Status> {
        if self.unread.len() >= length {
            return Ok(self.unread.split_to(length));
        }
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            if !self.fill().await? {
                return Err(Status::invalid_argument("the request ends within a message"));
            }
            bytes.put(self.unread.split_to(self.unread.len().min(length - bytes.len())));
        }
        Ok(bytes.into())
    }

    /// Returns false at the end of the request.
    async fn fill(&mut self) -> Result<bool, Status> {
        while self.unread.is_empty() {
            let Some(chunk) = self.chunks.next().await else { return Ok(false) };
            self.unread = chunk.map_err(|_| Status::cancelled("the caller has gone"))?;
        }
        Ok(true)
    }
}

pub(super) async fn read_request(body: Body) -> Result<WatchRequest, Status> {
    let bytes = tokio::time::timeout(REQUEST_TIME_LIMIT, to_bytes(body, MAX_REQUEST_BYTES))
        .await
        .map_err(|_| Status::deadline_exceeded("the request did not arrive in time"))?
        .map_err(|_| {
            Status::out_of_range(format!("the request is cut, or over {MAX_REQUEST_BYTES} bytes"))
        })?;
    match bytes.split_first_chunk::<PREFIX_BYTES>() {
        Some((&[0, length @ ..], message))
            if u32::from_be_bytes(length) as usize == message.len() =>
        {
            WatchRequest::decode(message)
                .map_err(|error| Status::invalid_argument(error.to_string()))
        }
        _ => Err(Status::invalid_argument("the request is not one uncompressed gRPC message")),
    }
}

/// The message with its gRPC prefix.
pub(super) fn framed(message: &impl Message) -> Bytes {
    let length = message.encoded_len();
    let mut bytes = Vec::with_capacity(PREFIX_BYTES + length);
    bytes.put_u8(0);
    bytes.put_u32(length as u32);
    message.encode(&mut bytes).expect("a Vec has room");
    bytes.into()
}

/// The first status becomes the trailers, and nothing is sent after those.
pub(super) fn response(answer: Result<Response<Stream<Bytes>>, Status>) -> hyper::Response<Body> {
    let messages = match answer {
        Ok(response) => response.into_inner(),
        Err(status) => return status.into_http(),
    };
    let frames = messages.chain(tokio_stream::once(Err(Status::ok("")))).map(|message| {
        message.map(Frame::data).or_else(|status| {
            let mut trailers = HeaderMap::new();
            status.add_header(&mut trailers).map(|()| Frame::trailers(trailers))
        })
    });
    let mut response = hyper::Response::new(Body::new(StreamBody::new(frames)));
    response.headers_mut().insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
    response
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;

    #[tokio::test]
    async fn the_empty_request_of_an_older_proxy_is_read() {
        assert_eq!(read_request(vec![0; 5].into()).await.unwrap(), WatchRequest::default());
    }

    #[tokio::test]
    async fn a_garbled_or_oversized_request_is_refused() {
        for (bytes, code) in [
            (&b""[..], Code::InvalidArgument),
            (b"\x01\0\0\0\0", Code::InvalidArgument),
            (b"\0\0\0\0\x09\x0a", Code::InvalidArgument),
            (b"\0\0\0\0\x01\x0a", Code::InvalidArgument),
            (&[0; MAX_REQUEST_BYTES + 1], Code::OutOfRange),
        ] {
            assert_eq!(read_request(bytes.into()).await.unwrap_err().code(), code);
        }
    }

    async fn messages_in(bytes: &[u8], chunk_bytes: usize) -> Result<Vec<WatchRequest>, Code> {
        let chunks = bytes.chunks(chunk_bytes).map(|chunk| Ok::<_, Status>(chunk.to_vec()));
        let chunks = tokio_stream::iter(Vec::from_iter(chunks));
        let mut incoming = Incoming::new(Body::from_stream(chunks));
        let mut messages = Vec::new();
        while let Some(length) = incoming.next_length(100).await.map_err(|status| status.code())? {
            messages.push(incoming.message(length).await.map_err(|status| status.code())?);
        }
        Ok(messages)
    }

    #[tokio::test]
    async fn a_stream_of_messages_is_read_wherever_its_chunks_end() {
        let sent = [3, 0, 1].map(|count| WatchRequest {
            capabilities: vec!["abc".into(); count],
            ..Default::default()
        });
        let bytes = sent.each_ref().map(framed).concat();
        for chunk_bytes in 1..=bytes.len() {
            assert_eq!(messages_in(&bytes, chunk_bytes).await.unwrap(), sent);
        }
    }

    #[tokio::test]
    async fn a_streams_message_that_is_compressed_cut_short_or_too_large_is_refused() {
        for (bytes, code) in [
            (&b"\x01\0\0\0\0"[..], Code::InvalidArgument),
            (b"\0\0", Code::InvalidArgument),
            (b"\0\0\0\0\x09\x0a", Code::InvalidArgument),
            (b"\0\xff\xff\xff\xff", Code::OutOfRange),
        ] {
            assert_eq!(messages_in(bytes, 2).await, Err(code));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_that_never_ends_is_given_up() {
        let endless = Body::from_stream(tokio_stream::pending::<std::io::Result<Bytes>>());
        assert_eq!(read_request(endless).await.unwrap_err().code(), Code::DeadlineExceeded);
    }
}
