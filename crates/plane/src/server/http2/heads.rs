//! Converts between HTTP/2's fields and the types that services take.

use std::time::SystemTime;

use borough_http2::{Fields, RequestHead};
use hyper::{
    HeaderMap, Method, Request, StatusCode, Version,
    header::{CONTENT_TYPE, HeaderName, HeaderValue},
    http::{response, uri::PathAndQuery},
};
use tonic::metadata::GRPC_CONTENT_TYPE;

/// The error is the status that refuses the request.
pub(super) fn request<B>(head: RequestHead, body: B) -> Result<Request<B>, StatusCode> {
    match head {
        RequestHead::Whole(fields) => parse(&fields, body).ok_or(StatusCode::BAD_REQUEST),
        RequestHead::TooLarge(_) => Err(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE),
    }
}

pub(super) fn of_response(head: &response::Parts) -> Fields {
    let mut fields = Fields::default();
    fields.add(":status", head.status.as_str()).expect("three digits are a value");
    add_headers(&mut fields, &head.headers);
    // Caches need the date, and gRPC has no use for it.
    if head.headers.get(CONTENT_TYPE) != Some(&GRPC_CONTENT_TYPE) {
        fields.add("date", httpdate::fmt_http_date(SystemTime::now())).expect("a date is a value");
    }
    fields
}

pub(super) fn of_trailers(trailers: &HeaderMap) -> Fields {
    let mut fields = Fields::default();
    add_headers(&mut fields, trailers);
    fields
}

/// The URI has only the path and the query, since a plane answers alike under every name.
fn parse<B>(fields: &Fields, body: B) -> Option<Request<B>> {
    let mut request = Request::new(body);
    *request.version_mut() = Version::HTTP_2;
    *request.method_mut() = Method::from_bytes(fields.get(":method")?).ok()?;
    *request.uri_mut() = PathAndQuery::try_from(fields.get(":path")?).ok()?.into();
    for field in fields.iter().filter(|field| !field.is_pseudo()) {
        let mut value = HeaderValue::from_bytes(field.value).ok()?;
        value.set_sensitive(field.is_never_indexed);
        request.headers_mut().try_append(HeaderName::from_bytes(field.name).ok()?, value).ok()?;
    }
    Some(request)
}

fn add_headers(fields: &mut Fields, headers: &HeaderMap) {
    for (name, value) in headers {
        // This refuses only the headers that are about an HTTP/1 connection, which HTTP/2 leaves out.
        let _ = fields.add(name.as_str(), value);
    }
}
