//! The head of an HTTP/2 request.

use borough_api::v1::Protocol;
use borough_config::policy::Traffic;
use http::{HeaderValue, Method, Request, Version, header, request::Parts};

use crate::{metrics::RequestSummary, pipeline::RequestHead};

pub(super) struct Head {
    parts: Parts,
    protocol: Protocol,
}

impl Head {
    pub(super) fn new(mut parts: Parts) -> Self {
        if parts.uri.authority().is_none() {
            // Only under this version does h2 send a request with no `:authority`, as the client did.
            parts.version = Version::HTTP_11;
        }
        // gRPC-Web has its status in the body, and so counts as plain HTTP.
        let content_type = parts.headers.get(header::CONTENT_TYPE).map(HeaderValue::as_bytes);
        let protocol = match content_type.and_then(|value| value.strip_prefix(b"application/grpc"))
        {
            Some([] | [b'+' | b';', ..]) => Protocol::Grpc,
            _ => Protocol::Http2,
        };
        Self { parts, protocol }
    }

    /// What an extended CONNECT (RFC 8441) asks for, such as `websocket`.
    pub(super) fn connect_protocol(&self) -> Option<&str> {
        let is_connect = self.parts.method == Method::CONNECT;
        let protocol = is_connect.then(|| self.parts.extensions.get::<h2::ext::Protocol>())??;
        Some(protocol.as_str())
    }

    /// The request for the server. Unless `is_needed_again`, the headers are moved and not copied.
    pub(super) fn outgoing(&mut self, is_needed_again: bool) -> Request<()> {
        if is_needed_again {
            return Request::from_parts(self.parts.clone(), ());
        }
        let headers = std::mem::take(&mut self.parts.headers);
        let mut request = Request::from_parts(self.parts.clone(), ());
        *request.headers_mut() = headers;
        request
    }
}

impl RequestHead for Head {
    fn protocol(&self) -> Protocol {
        self.protocol
    }

    fn method(&self) -> &str {
        self.parts.method.as_str()
    }

    /// A route treats an extended CONNECT as it does the same upgrade in HTTP/1.
    fn traffic(&self) -> Traffic<'_> {
        let target = self.parts.uri.path();
        match self.connect_protocol() {
            None => Traffic::Request { method: self.method(), target },
            Some("websocket") => Traffic::Request { method: "GET", target },
            Some(_) => Traffic::Any,
        }
    }

    fn summary(&self) -> RequestSummary<'_> {
        let Parts { uri, headers, .. } = &self.parts;
        RequestSummary {
            method: self.method(),
            authority: uri.authority().map_or("", |authority| authority.as_str()),
            target: uri.path(),
            user_agent: headers.get(header::USER_AGENT).map_or(&[], HeaderValue::as_bytes),
        }
    }

    /// HTTP/2 has no `Upgrade` header.
    fn asks_for_opaque_upgrade(&self) -> bool {
        false
    }

    fn remove_header(&mut self, name: &str) {
        self.parts.headers.remove(name);
    }
}
