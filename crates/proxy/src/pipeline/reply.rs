//! The answers that the proxy makes itself. Each says so in a `Proxy-Status` header (RFC 9209).

use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header};

const PROXY_STATUS: HeaderName = HeaderName::from_static("proxy-status");
pub(super) const GRPC_UNAVAILABLE: u32 = 14;
const GRPC_DEADLINE_EXCEEDED: u32 = 4;
const GRPC_PERMISSION_DENIED: u32 = 7;
const GRPC_INTERNAL: u32 = 13;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum LocalReply {
    Denied,
    MalformedRequest,
    HeadTooLarge,
    HeadTimeout,
    NoEndpoint,
    /// The answer to a `CONNECT` by way of the proxy variables.
    Unreachable,
    DialTimeout,
    ResponseTimeout,
    ConnectionLost,
    MalformedResponse,
}

impl LocalReply {
    pub(crate) fn status(self) -> StatusCode {
        match self {
            Self::Denied => StatusCode::FORBIDDEN,
            Self::MalformedRequest => StatusCode::BAD_REQUEST,
            Self::HeadTooLarge => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            Self::HeadTimeout => StatusCode::REQUEST_TIMEOUT,
            Self::NoEndpoint => StatusCode::SERVICE_UNAVAILABLE,
            Self::DialTimeout | Self::ResponseTimeout => StatusCode::GATEWAY_TIMEOUT,
            Self::Unreachable | Self::ConnectionLost | Self::MalformedResponse => {
                StatusCode::BAD_GATEWAY
            }
        }
    }

    pub(crate) fn grpc_status(self) -> u32 {
        match self {
            Self::Denied => GRPC_PERMISSION_DENIED,
            Self::DialTimeout | Self::ResponseTimeout => GRPC_DEADLINE_EXCEEDED,
            Self::NoEndpoint | Self::Unreachable | Self::ConnectionLost => GRPC_UNAVAILABLE,
            Self::MalformedRequest
            | Self::HeadTooLarge
            | Self::HeadTimeout
            | Self::MalformedResponse => GRPC_INTERNAL,
        }
    }

    /// The value of `Proxy-Status`, with an error type from the registry of RFC 9209.
    pub(crate) fn proxy_status(self) -> &'static str {
        match self {
            Self::Denied => "borough; error=http_request_denied",
            Self::MalformedRequest | Self::HeadTooLarge | Self::HeadTimeout => {
                "borough; error=http_request_error"
            }
            Self::NoEndpoint | Self::Unreachable => "borough; error=destination_unavailable",
            Self::DialTimeout => "borough; error=connection_timeout",
            Self::ResponseTimeout => "borough; error=http_response_timeout",
            Self::ConnectionLost => "borough; error=connection_terminated",
            Self::MalformedResponse => "borough; error=http_protocol_error",
        }
    }

    /// It names no Policy, pod or address, as the caller may be anyone.
    pub(crate) fn message(self) -> &'static str {
        match self {
            Self::Denied => "borough: a Policy refuses this call",
            Self::MalformedRequest => {
                "borough: the request is malformed, or its length is ambiguous"
            }
            Self::HeadTooLarge => "borough: the request's head is too large",
            Self::HeadTimeout => "borough: the request's head took too long",
            Self::NoEndpoint | Self::Unreachable => "borough: no endpoint can be reached",
            Self::DialTimeout => {
                "borough: the Service's timeout passed before an endpoint was reached"
            }
            Self::ResponseTimeout => "borough: the Service's timeout has passed",
            Self::ConnectionLost => "borough: the connection to the endpoint was lost",
            Self::MalformedResponse => "borough: the endpoint's response is malformed",
        }
    }

    pub(crate) fn response(self) -> Response<String> {
        let body = format!("{}\n", self.message());
        let length = HeaderValue::from(body.len());
        let mut response = Response::new(body);
        *response.status_mut() = self.status();
        let headers = response.headers_mut();
        headers.insert(PROXY_STATUS, HeaderValue::from_static(self.proxy_status()));
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        headers.insert(header::CONTENT_LENGTH, length);
        response
    }

    /// A gRPC call that fails at once has a head and nothing else.
    pub(crate) fn grpc_response(self) -> Response<()> {
        let mut response = Response::new(());
        let headers = response.headers_mut();
        *headers = self.grpc_trailers();
        headers.insert(PROXY_STATUS, HeaderValue::from_static(self.proxy_status()));
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        response
    }

    /// Ends a gRPC response that has begun. RFC 9209 allows no `Proxy-Status` in the trailers alone.
    pub(crate) fn grpc_trailers(self) -> HeaderMap {
        let mut trailers = HeaderMap::new();
        trailers.insert("grpc-status", self.grpc_status().into());
        trailers.insert("grpc-message", HeaderValue::from_static(self.message()));
        trailers
    }
}
