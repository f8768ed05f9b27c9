//! The head of an HTTP/2 request.

use std::borrow::Cow;

use borough_api::{
    routes::{self, Request as _},
    v1::{HeaderChanges, Protocol},
};
use borough_config::policy::Traffic;
use borough_http2::Fields;

use super::fields;
use crate::{
    client_id,
    metrics::RequestSummary,
    pipeline::{self, RequestHead},
};

/// A copy of a longer target would not be on the budget for heads.
const MAX_COPIED_TARGET: usize = 256;
const COMMON_METHODS: [&str; 5] = ["POST", "GET", "PUT", "DELETE", "HEAD"];

/// The pipeline asks for the method and the target many times, so it keeps those at hand.
#[derive(Clone)]
pub(super) struct Head {
    fields: Fields,
    protocol: Protocol,
    is_connect: bool,
    common_method: Option<&'static str>,
    /// The target as text, if it is short or not UTF-8.
    copied_target: Option<String>,
}

impl Head {
    fn new(fields: Fields) -> Self {
        // gRPC-Web has its status in the body, and so counts as plain HTTP.
        let content_type = fields.get("content-type");
        let protocol = match content_type.and_then(|value| value.strip_prefix(b"application/grpc"))
        {
            Some([] | [b'+' | b';', ..]) => Protocol::Grpc,
            _ => Protocol::Http2,
        };
        let method = fields.get(":method").unwrap_or_default();
        let is_connect = method == b"CONNECT";
        let common_method = COMMON_METHODS.into_iter().find(|common| common.as_bytes() == method);
        let mut head = Self { fields, protocol, is_connect, common_method, copied_target: None };
        head.note_target();
        head
    }

    /// `client_id` takes the place of what the client says of its own identity.
    pub(super) fn received(mut fields: Fields, client_id: &Fields) -> Self {
        fields::remove_client_id(&mut fields);
        fields.extend(client_id);
        Self::new(fields)
    }

    /// Keeps only what decides the form of an answer, since nothing has checked the rest.
    pub(super) fn too_large(mut first_fields: Fields) -> Self {
        first_fields.retain(|field| {
            matches!((field.name, field.value), (b"content-type", _) | (b":method", b"HEAD"))
        });
        Self::new(first_fields)
    }

    pub(super) fn fields(&self) -> &Fields {
        &self.fields
    }

    /// What an extended CONNECT (RFC 8441) asks for, such as `websocket`.
    pub(super) fn connect_protocol(&self) -> Option<&[u8]> {
        self.is_connect.then(|| self.fields.get(":protocol"))?
    }

    fn text(&self, name: &str) -> &str {
        self.fields.get(name).and_then(|value| str::from_utf8(value).ok()).unwrap_or_default()
    }

    fn target_text(&self) -> &str {
        self.copied_target.as_deref().unwrap_or_else(|| self.text(":path"))
    }

    fn note_target(&mut self) {
        let target = self.target();
        self.copied_target = match str::from_utf8(target) {
            Ok(text) => (text.len() <= MAX_COPIED_TARGET).then(|| text.to_owned()),
            Err(_) => {
                let mut text = String::new();
                pipeline::append_target(&mut text, target);
                Some(text)
            }
        };
    }
}

impl routes::Request for Head {
    fn method(&self) -> &str {
        self.common_method.unwrap_or_else(|| self.text(":method"))
    }

    fn target(&self) -> &[u8] {
        self.fields.get(":path").unwrap_or_default()
    }

    fn header(&self, name: &str) -> Option<Cow<'_, [u8]>> {
        if name == "host"
            && let Some(authority) = self.fields.get(":authority")
        {
            return Some(authority.into());
        }
        let named =
            self.fields.iter().filter(|field| field.name.eq_ignore_ascii_case(name.as_bytes()));
        routes::join_values(name, named.map(|field| field.value))
    }
}

impl RequestHead for Head {
    fn protocol(&self) -> Protocol {
        self.protocol
    }

    /// A route treats an extended CONNECT as it does the same upgrade in HTTP/1.
    fn traffic(&self) -> Traffic<'_> {
        let target = self.target_text();
        match self.connect_protocol() {
            None => Traffic::Request { method: self.method(), target },
            Some(b"websocket") => Traffic::Request { method: "GET", target },
            Some(_) => Traffic::Any,
        }
    }

    fn summary(&self) -> RequestSummary<'_> {
        // nginx sends a gRPC call's public name as `host`, with no `:authority`.
        let authority = match self.text(":authority") {
            "" => self.text("host"),
            authority => authority,
        };
        RequestSummary { method: self.method(), authority, target: self.target_text() }
    }

    /// HTTP/2 has no `Upgrade` header.
    fn asks_for_opaque_upgrade(&self) -> bool {
        false
    }

    fn may_upgrade(&self) -> bool {
        self.is_connect
    }

    fn change_headers(&mut self, changes: &HeaderChanges) {
        fields::change(&mut self.fields, changes);
        if client_id::is_set_by(changes) {
            fields::remove_client_id(&mut self.fields);
        }
    }

    /// A plain CONNECT has no target, and gets none.
    fn set_target(&mut self, target: &[u8]) {
        if self.fields.get(":path").is_some() && self.fields.set(":path", target).is_ok() {
            self.note_target();
        }
    }

    fn set_host(&mut self, host: &str) {
        let name = if self.fields.get(":authority").is_some() { ":authority" } else { "host" };
        self.fields.remove("host");
        // The route table has checked the host.
        let _ = self.fields.set(name, host);
    }

    /// A Policy still looks at the pseudo-headers, so those stay.
    fn remove_all_headers(&mut self) {
        self.fields.retain(|field| field.is_pseudo());
    }

    fn remove_header(&mut self, name: &str) {
        self.fields.remove(name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tap_shows_the_host_of_a_request_that_has_no_authority() {
        let mut fields = Fields::default();
        fields.set("host", "shop.test").unwrap();
        assert_eq!(Head::new(fields).summary().authority, "shop.test");
    }
}
