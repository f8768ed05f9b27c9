//! Answers `Watch` with messages that are encoded already. tonic would encode each anew for every
//! proxy, and keep a buffer of the largest for as long as that proxy stays.

use std::time::Duration;

use axum::body::{Body, to_bytes};
use borough_api::v1::{WatchRequest, WatchResponse};
use bytes::{BufMut, Bytes};
use http_body_util::StreamBody;
use hyper::{HeaderMap, body::Frame, header::CONTENT_TYPE};
use prost::Message;
use tokio_stream::StreamExt;
use tonic::{Response, Status, metadata::GRPC_CONTENT_TYPE};

use crate::{control::Stream, limits::MAX_REQUEST_BYTES};

pub(super) const WATCH: &str = "/borough.v1.DiscoveryService/Watch";

/// gRPC puts a flag for compression and a length before each message.
const PREFIX_BYTES: usize = 5;
const REQUEST_TIME_LIMIT: Duration = Duration::from_secs(10);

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
pub(super) fn framed(message: &WatchResponse) -> Bytes {
    let length = message.encoded_len();
    let mut bytes = Vec::with_capacity(PREFIX_BYTES + length);
    bytes.put_u8(0);
    bytes.put_u32(length as u32);
    message.encode(&mut bytes).expect("a Vec has room");
    bytes.into()
}

/// The stream must end with an error status, as every watch does: nothing else writes the trailers.
pub(super) fn response(answer: Result<Response<Stream<Bytes>>, Status>) -> hyper::Response<Body> {
    let messages = match answer {
        Ok(response) => response.into_inner(),
        Err(status) => return status.into_http(),
    };
    let frames = messages.map(|message| {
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

    #[tokio::test(start_paused = true)]
    async fn a_request_that_never_ends_is_given_up() {
        let endless = Body::from_stream(tokio_stream::pending::<std::io::Result<Bytes>>());
        assert_eq!(read_request(endless).await.unwrap_err().code(), Code::DeadlineExceeded);
    }
}
