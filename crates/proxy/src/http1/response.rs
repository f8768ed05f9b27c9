//! Reads the head of an HTTP/1 response, and writes the proxy's own.

use std::mem::MaybeUninit;

use http::Response;
use httparse::{Header, ParserConfig, Status};

use super::{
    body::{Body, Malformed, content_length, is_chunked},
    edit,
    head::{
        CONTENT_LENGTH, MAX_HEAD, MAX_HEADERS, Parsed, TRANSFER_ENCODING, closes_connection,
        elements, relevant, values,
    },
    request::Method,
};
use crate::pipeline::LocalReply;

/// What a receiving proxy tells the calling one when its app has closed an idle connection. A request
/// that crosses this on the way has not reached the app, so it can be sent again (RFC 9110, 15.5.9).
/// No app ever sees it.
pub(crate) const UNPROCESSED: &[u8] = b"HTTP/1.1 408 Request Timeout\r\n\
    proxy-status: borough; error=connection_terminated; details=\"unprocessed\"\r\n\
    content-length: 0\r\nconnection: close\r\n\r\n";

pub(super) struct Head {
    pub(super) received_length: usize,
    /// What goes to the client, if that is not what came.
    pub(super) edited: Option<Vec<u8>>,
    pub(super) status: u16,
    /// `None` when another protocol follows.
    pub(super) body: Option<Body>,
    pub(super) closes_connection: bool,
    /// Where a redirect leads.
    pub(super) location: Option<String>,
    pub(super) is_over_limit: bool,
}

struct Framing {
    body: Body,
    /// Set if the head has redundant framing headers. This one line is to replace them all.
    header: Option<Vec<u8>>,
}

impl Head {
    pub(super) fn is_interim(&self) -> bool {
        self.status < 200 && self.body.is_some()
    }
}

pub(super) fn parse(bytes: &[u8], method: Method) -> Parsed<Head> {
    const MALFORMED: Parsed<Head> = Parsed::Refused(LocalReply::MalformedResponse);
    let bytes = &bytes[..bytes.len().min(MAX_HEAD)];
    let mut headers = [const { MaybeUninit::uninit() }; MAX_HEADERS];
    let mut response = httparse::Response::new(&mut []);
    // Servers send these, clients take them, and none hides a header from the rules of framing.
    let outcome = ParserConfig::default()
        .allow_obsolete_multiline_headers_in_responses(true)
        .allow_spaces_after_header_name_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .parse_response_with_uninit_headers(&mut response, bytes, &mut headers);
    let is_http = response.code.is_some();
    let length = match outcome {
        Ok(Status::Complete(length)) => length,
        Ok(Status::Partial) if bytes.len() < MAX_HEAD => return Parsed::Partial { is_http },
        _ if is_http => return MALFORMED,
        _ => return Parsed::NotHttp,
    };

    let headers = relevant(response.headers);
    let status = response.code.unwrap_or_default();
    let is_http10 = response.version == Some(0);
    let (body, header) = match (status, method) {
        (101, _) | (200..300, Method::Connect) => (None, None),
        (100..200 | 204 | 304, _) | (_, Method::Head) => (Some(Body::Ended), None),
        _ => match framing(headers, is_http10) {
            Ok(Framing { body, header }) => (Some(body), header),
            Err(Malformed) => return MALFORMED,
        },
    };
    let reframe = |header: Vec<u8>| {
        edit::replace(&bytes[..length], &[CONTENT_LENGTH, TRANSFER_ENCODING], &header)
    };
    let is_redirect = (300..400).contains(&status);
    let location = is_redirect.then(|| values(headers, "location").next()).flatten();
    Parsed::Whole(Head {
        received_length: length,
        edited: header.map(reframe),
        status,
        body,
        closes_connection: body == Some(Body::UntilClose) || closes_connection(headers, is_http10),
        is_over_limit: status >= 400
            && values(headers, "proxy-status").any(LocalReply::is_over_limit),
        location: location.map(|location| String::from_utf8_lossy(location).into_owned()),
    })
}

/// Reads a response's framing as clients do (RFC 9112, 6.3). Unlike a request's, it may be said twice,
/// since the proxy then tells the client in one way only.
fn framing(headers: &[Header<'_>], is_http10: bool) -> Result<Framing, Malformed> {
    let length = || content_length(elements(headers, CONTENT_LENGTH));
    if values(headers, TRANSFER_ENCODING).next().is_none() {
        return Ok(Framing {
            body: length()?.map_or(Body::UntilClose, Body::of_length),
            header: None,
        });
    }

    let has_length = values(headers, CONTENT_LENGTH).next().is_some();
    let listed = elements(headers, TRANSFER_ENCODING).count();
    let is_real = |coding: &&[u8]| !coding.is_empty() && !coding.eq_ignore_ascii_case(b"identity");
    let mut codings = Vec::from_iter(elements(headers, TRANSFER_ENCODING).filter(is_real));
    // A framework and its server may each add the header, though only one of them chunks the body.
    codings.dedup_by(|second, first| is_chunked(first) && is_chunked(second));

    let Some((last, earlier)) = codings.split_last() else {
        let Some(length) = length()? else {
            return Ok(Framing { body: Body::UntilClose, header: None });
        };
        let header = Some(format!("Content-Length: {length}\r\n").into_bytes());
        return Ok(Framing { body: Body::of_length(length), header });
    };
    if earlier.iter().any(|coding| is_chunked(coding)) {
        return Err(Malformed);
    }
    let body = if is_chunked(last) && !is_http10 { Body::ChunkSize } else { Body::UntilClose };
    let header = (has_length || codings.len() < listed)
        .then(|| [b"Transfer-Encoding: ", &codings.join(&b", "[..])[..], b"\r\n"].concat());
    Ok(Framing { body, header })
}

/// The proxy's own reply. If it `is_last`, it says that the connection ends.
pub(super) fn encode(response: &Response<String>, has_body: bool, is_last: bool) -> Vec<u8> {
    let mut bytes = format!("HTTP/1.1 {}\r\n", response.status()).into_bytes();
    for (name, value) in response.headers() {
        bytes.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    // A client of HTTP/1.0 would otherwise wait for the connection to close.
    let connection = if is_last { "close" } else { "keep-alive" };
    bytes.extend(format!("connection: {connection}\r\n\r\n").bytes());
    if has_body {
        bytes.extend(response.body().bytes());
    }
    bytes
}
