//! Reads the heads of HTTP/1 messages.

use std::mem::MaybeUninit;

use http::StatusCode;
use httparse::{Header, ParserConfig, Status};

use super::body::Body;
use crate::observe::Summary;

/// The longest head, or line of a chunked body.
pub(super) const MAX_HEAD: usize = 64 * 1024;
const MAX_HEADERS: usize = 256;

pub(super) enum Parsed<T> {
    Whole(T),
    /// `is_http` is whether it has a whole first line of HTTP.
    Partial {
        is_http: bool,
    },
    Refused {
        is_http: bool,
        status: StatusCode,
    },
}

pub(super) struct Request<'a> {
    pub(super) length: usize,
    pub(super) body: Body,
    pub(super) method: &'a str,
    pub(super) target: &'a str,
    headers: &'a [Header<'a>],
}

pub(super) struct Response {
    pub(super) length: usize,
    pub(super) status: u16,
    /// `None` when another protocol follows.
    pub(super) body: Option<Body>,
    /// Of a redirect.
    pub(super) location: Option<String>,
}

/// The methods that change how a response is framed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    Head,
    Connect,
    Other,
}

pub(super) fn request<T>(bytes: &[u8], with: impl FnOnce(Request<'_>) -> T) -> Parsed<T> {
    let (mut headers, mut request) =
        ([const { MaybeUninit::uninit() }; MAX_HEADERS], httparse::Request::new(&mut []));
    let outcome =
        request.parse_with_uninit_headers(&bytes[..bytes.len().min(MAX_HEAD)], &mut headers);
    let is_http = request.version.is_some();
    let refused = |status| Parsed::Refused { is_http, status };
    let length = match outcome {
        Ok(Status::Complete(length)) => length,
        Ok(Status::Partial) if bytes.len() < MAX_HEAD => return Parsed::Partial { is_http },
        Ok(Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
            return refused(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE);
        }
        // Some servers take a first line that this parser does not, so its end has the last word.
        Err(_) if !is_http && request.method.is_some() => {
            let start = bytes[..bytes.len().min(MAX_HEAD)].trim_ascii_start();
            return match start
                .iter()
                .position(|&byte| byte == b'\n')
                .map(|end| start[..end].trim_ascii_end())
            {
                None if bytes.len() < MAX_HEAD => Parsed::Partial { is_http },
                line => {
                    let is_http = line.is_some_and(|line| {
                        line.ends_with(b"HTTP/1.1") || line.ends_with(b"HTTP/1.0")
                    });
                    Parsed::Refused { is_http, status: StatusCode::BAD_REQUEST }
                }
            };
        }
        Err(_) => return refused(StatusCode::BAD_REQUEST),
    };
    let body = match Body::declared(request.headers, request.version == Some(0)) {
        Ok(Some(Body::UntilClose)) | Err(_) => return refused(StatusCode::BAD_REQUEST),
        Ok(body) => body.unwrap_or_default(),
    };
    let (method, target) = (request.method.unwrap_or_default(), request.path.unwrap_or_default());
    Parsed::Whole(with(Request { length, body, method, target, headers: request.headers }))
}

pub(super) fn response(bytes: &[u8], method: Method) -> Parsed<Response> {
    let (mut headers, mut response) =
        ([const { MaybeUninit::uninit() }; MAX_HEADERS], httparse::Response::new(&mut []));
    let mut parser = ParserConfig::default();
    // Servers send these, clients take them, and none hides a header from the rules of framing.
    let parser = parser
        .allow_obsolete_multiline_headers_in_responses(true)
        .allow_spaces_after_header_name_in_responses(true)
        .ignore_invalid_headers_in_responses(true);
    let outcome = parser.parse_response_with_uninit_headers(
        &mut response,
        &bytes[..bytes.len().min(MAX_HEAD)],
        &mut headers,
    );
    let is_http = response.code.is_some();
    let refused = Parsed::Refused { is_http, status: StatusCode::BAD_GATEWAY };
    let length = match outcome {
        Ok(Status::Complete(length)) => length,
        Ok(Status::Partial) if bytes.len() < MAX_HEAD => return Parsed::Partial { is_http },
        _ => return refused,
    };
    let status = response.code.unwrap_or_default();
    let body = match (status, method) {
        (101, _) | (200..300, Method::Connect) => None,
        (100..200 | 204 | 304, _) | (_, Method::Head) => Some(Body::Ended),
        _ => match Body::declared(response.headers, response.version == Some(0)) {
            Ok(body) => Some(body.unwrap_or(Body::UntilClose)),
            Err(_) => return refused,
        },
    };
    let location = values(response.headers, "location").find(|_| (300..400).contains(&status));
    Parsed::Whole(Response {
        length,
        status,
        body,
        location: location.map(|it| String::from_utf8_lossy(it).into_owned()),
    })
}

impl<'a> Request<'a> {
    pub(super) fn summary(&self) -> Summary<'a> {
        let value = |name| values(self.headers, name).next().unwrap_or_default();
        let authority = str::from_utf8(value("host")).unwrap_or_default();
        Summary {
            method: self.method,
            authority,
            target: self.target,
            user_agent: value("user-agent"),
        }
    }

    pub(super) fn asks_for_websocket(&self) -> bool {
        self.method == "GET"
            && values(self.headers, "upgrade").next().is_some()
            && self.other_upgrades().next().is_none()
    }

    /// The names of the `Upgrade` headers that ask for anything else.
    pub(super) fn other_upgrades(&self) -> impl Iterator<Item = &'a str> {
        let upgrades =
            self.headers.iter().filter(|header| header.name.eq_ignore_ascii_case("upgrade"));
        upgrades
            .filter(|header| !header.value.eq_ignore_ascii_case(b"websocket"))
            .map(|header| header.name)
    }

    pub(super) fn kind(&self) -> Method {
        match self.method {
            "HEAD" => Method::Head,
            "CONNECT" => Method::Connect,
            _ => Method::Other,
        }
    }
}

pub(super) fn values<'a>(headers: &[Header<'a>], name: &str) -> impl Iterator<Item = &'a [u8]> {
    headers
        .iter()
        .filter(move |header| header.name.eq_ignore_ascii_case(name))
        .map(|header| header.value)
}
