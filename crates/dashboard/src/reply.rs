//! Responses, and the headers that every one of them carries.

use std::convert::Infallible;

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use maud::Markup;

pub type Body = UnsyncBoxBody<Bytes, Infallible>;
pub type Reply = Response<Body>;

/// Trusted types with no policy leave scripts no way to turn text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(&str, &str); 7] = [
    ("content-security-policy", POLICY),
    ("x-content-type-options", "nosniff"),
    ("cache-control", "no-store"),
    ("x-frame-options", "DENY"),
    ("referrer-policy", "no-referrer"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
];

pub fn with_body(status: StatusCode, content_type: &'static str, body: Body) -> Reply {
    let mut reply = Response::new(body);
    *reply.status_mut() = status;
    let headers = reply.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    for (name, value) in HEADERS {
        headers.insert(name, HeaderValue::from_static(value));
    }
    reply
}

pub fn whole(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Reply {
    with_body(status, content_type, Full::new(body.into()).boxed_unsync())
}

pub fn text(status: StatusCode, text: &str) -> Reply {
    whole(status, "text/plain; charset=utf-8", format!("{text}\n"))
}

pub fn html(status: StatusCode, page: Markup) -> Reply {
    whole(status, "text/html; charset=utf-8", page.into_string())
}

/// The files that are the same for everyone.
pub fn asset(name: &str) -> Option<Reply> {
    const SCRIPT: &str = "text/javascript; charset=utf-8";
    const STYLE: &str = concat!(
        include_str!("../assets/base.css"),
        include_str!("../assets/parts.css"),
        include_str!("../assets/figures.css"),
    );
    let (content_type, content) = match name {
        "style.css" => ("text/css; charset=utf-8", STYLE),
        "theme.js" => (SCRIPT, include_str!("../assets/theme.js")),
        "live.js" => (SCRIPT, include_str!("../assets/live.js")),
        "tap.js" => (SCRIPT, include_str!("../assets/tap.js")),
        "logo.svg" => ("image/svg+xml", include_str!("../assets/logo.svg")),
        _ => return None,
    };
    Some(whole(StatusCode::OK, content_type, content))
}
