//! Between the fields of HTTP/2 and the pipeline's own types.

use borough_api::v1::HeaderChanges;
use borough_config::client_id;
use borough_http2::{Fields, Response};
use http::{HeaderMap, StatusCode};

use crate::{
    client_id::Origin,
    pipeline::{LocalReply, ResponseSummary},
};

pub(super) fn summary(response: &Response) -> ResponseSummary {
    ResponseSummary {
        status: response.status,
        grpc_status: grpc_status(&response.fields),
        location: None,
        is_over_limit: response.fields.get("proxy-status").is_some_and(LocalReply::is_over_limit),
    }
}

pub(super) fn grpc_status(fields: &Fields) -> Option<u32> {
    str::from_utf8(fields.get("grpc-status")?).ok()?.parse().ok()
}

/// The field that names the caller, or none if it has no identity.
pub(super) fn of_origin(origin: &Origin) -> Fields {
    let mut fields = Fields::default();
    if let Some(id) = origin.id() {
        // A SPIFFE ID has no character that a field may not.
        let _ = fields.add(client_id::LOWER_CASE_HEADER, id);
    }
    fields
}

pub(super) fn remove_client_id(fields: &mut Fields) {
    if fields.iter().any(|field| client_id::is_header(field.name)) {
        fields.retain(|field| !client_id::is_header(field.name));
    }
}

/// The head of one of the proxy's own answers, or its trailers if there is no `status`.
pub(super) fn of_reply(status: Option<StatusCode>, headers: &HeaderMap) -> Fields {
    let mut fields = Fields::default();
    let status = status.as_ref().map(|status| (":status", status.as_str().as_bytes()));
    let headers = headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
    for (name, value) in status.into_iter().chain(headers) {
        // A route may add a header that HTTP/2 forbids, which is then left out.
        let _ = fields.add(name, value);
    }
    fields
}

/// The route table has checked the names and values. A header that HTTP/2 forbids is left out.
pub(super) fn change(fields: &mut Fields, changes: &HeaderChanges) {
    for name in &changes.remove {
        fields.remove(&name.to_ascii_lowercase());
    }
    for header in &changes.set {
        let _ = fields.set(&header.name.to_ascii_lowercase(), &header.value);
    }
    for header in &changes.add {
        let _ = fields.add(&header.name.to_ascii_lowercase(), &header.value);
    }
}
