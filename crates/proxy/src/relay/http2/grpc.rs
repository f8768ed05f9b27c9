//! What the relay knows of gRPC.

use borough_api::v1::Protocol;
use h2::RecvStream;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header};

const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
const DEADLINE_EXCEEDED: u32 = 4;
const PERMISSION_DENIED: u32 = 7;
const UNAVAILABLE: u32 = 14;

/// gRPC-Web has its status in the body, and counts as plain HTTP.
pub(super) fn protocol(headers: &HeaderMap) -> Protocol {
    let content_type = headers.get(header::CONTENT_TYPE).map(|value| value.as_bytes());
    match content_type.and_then(|value| value.strip_prefix(b"application/grpc")) {
        Some([] | [b'+' | b';', ..]) => Protocol::Grpc,
        _ => Protocol::Http2,
    }
}

pub(super) fn grpc_status(headers: &HeaderMap) -> Option<u32> {
    headers.get(GRPC_STATUS)?.to_str().ok()?.parse().ok()
}

pub(super) fn status_to_retry_by(response: &Response<RecvStream>) -> u16 {
    let is_unavailable = grpc_status(response.headers()) == Some(UNAVAILABLE);
    if is_unavailable { StatusCode::SERVICE_UNAVAILABLE } else { response.status() }.as_u16()
}

pub(super) fn grpc_failure(cause: StatusCode) -> HeaderMap {
    let (code, message) = match cause {
        StatusCode::FORBIDDEN => (PERMISSION_DENIED, "borough: a Policy refuses this call"),
        StatusCode::GATEWAY_TIMEOUT => {
            (DEADLINE_EXCEEDED, "borough: the Service's timeout has passed")
        }
        StatusCode::BAD_GATEWAY => {
            (UNAVAILABLE, "borough: the connection to the endpoint was lost")
        }
        _ => (UNAVAILABLE, "borough: no endpoint can be reached"),
    };
    let mut headers = HeaderMap::new();
    headers.insert(GRPC_STATUS, code.into());
    headers.insert("grpc-message", HeaderValue::from_static(message));
    headers
}
