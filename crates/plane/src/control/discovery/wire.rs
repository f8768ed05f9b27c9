//! Answers `Watch` with messages that are encoded already. tonic would encode each anew for every
//! proxy, and keep a buffer of the largest for as long as that proxy stays.

use axum::body::Body;
use borough_api::v1::WatchResponse;
use bytes::{BufMut, Bytes};
use http_body_util::StreamBody;
use hyper::{HeaderMap, body::Frame, header::CONTENT_TYPE};
use prost::Message;
use tokio_stream::StreamExt;
use tonic::{Response, Status, metadata::GRPC_CONTENT_TYPE};

use crate::control::Stream;

pub(super) const WATCH: &str = "/borough.v1.DiscoveryService/Watch";

/// After gRPC's prefix: not compressed, and the length.
pub(super) fn framed(message: &WatchResponse) -> Bytes {
    let length = message.encoded_len();
    let mut bytes = Vec::with_capacity(5 + length);
    bytes.put_u8(0);
    bytes.put_u32(length as u32);
    message.encode(&mut bytes).expect("a Vec has room");
    bytes.into()
}

/// The stream must end in a status, as a watch does.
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
