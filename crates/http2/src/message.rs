//! The parts of requests and responses, and the rules for their fields as a whole (RFC 9113, 8.3).

use crate::{error::Malformed, fields::Fields};

#[derive(Debug, PartialEq)]
pub enum RequestHead {
    /// It has the pseudo-headers that its method needs, and its method is a token.
    Whole(Fields),
    /// The head is past the limit, and these are its first fields. They may help to word a 431, and
    /// must not be passed on.
    TooLarge(Fields),
}

/// The head of an interim response or of a final one.
#[derive(Debug, PartialEq)]
pub struct Response {
    pub status: u16,
    pub fields: Fields,
    /// No body and no trailers follow.
    pub is_last: bool,
}

/// The next part of a message after its head.
#[derive(Debug, PartialEq)]
pub enum Body {
    /// All that has come since the last part, in however many frames. It is empty only if it is last.
    Data {
        bytes: Vec<u8>,
        is_last: bool,
    },
    Trailers(Fields),
}

/// What a request's method means for the length of its response.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Method {
    Head,
    Connect,
    #[default]
    Other,
}

/// The length of a message's content, if its head gives one.
pub(crate) type ContentLength = Option<u64>;

impl Response {
    pub fn is_interim(&self) -> bool {
        self.status < 200
    }
}

impl Method {
    pub(crate) fn of(request: &Fields) -> Self {
        match request.get(":method") {
            Some(b"HEAD") => Self::Head,
            Some(b"CONNECT") => Self::Connect,
            _ => Self::Other,
        }
    }
}

pub(crate) fn check_request(fields: &Fields) -> Result<ContentLength, Malformed> {
    let names: [&[u8]; 5] = [b":method", b":scheme", b":authority", b":path", b":protocol"];
    let ([method, scheme, authority, path, protocol], length) = scan(fields, names)?;
    let method = method.filter(|method| is_token(method)).ok_or(Malformed("no valid :method"))?;
    let is_connect = method == b"CONNECT";
    if protocol.is_some_and(|protocol| !is_connect || !is_protocol(protocol)) {
        return Err(Malformed("a :protocol that is not valid, or not in a CONNECT"));
    }
    if authority.is_some_and(|authority| !is_authority(authority)) {
        return Err(Malformed("no valid :authority"));
    }
    if is_connect && protocol.is_none() {
        if scheme.is_some() || path.is_some() || authority.is_none() {
            return Err(Malformed("a CONNECT with a :scheme, a :path or no :authority"));
        }
        return Ok(length);
    }

    let scheme = scheme.filter(|scheme| is_scheme(scheme)).ok_or(Malformed("no valid :scheme"))?;
    let path = path.filter(|path| !path.is_empty()).ok_or(Malformed("no valid :path"))?;
    if scheme.eq_ignore_ascii_case(b"http") || scheme.eq_ignore_ascii_case(b"https") {
        let is_asterisk = path == b"*" && method == b"OPTIONS";
        if !path.starts_with(b"/") && !is_asterisk {
            return Err(Malformed("no valid :path"));
        }
        if authority.is_some_and(|authority| authority.contains(&b'@')) {
            return Err(Malformed("an :authority with user information"));
        }
    }
    Ok(length)
}

/// Returns the status too.
pub(crate) fn check_response(
    fields: &Fields,
    method: Method,
) -> Result<(u16, ContentLength), Malformed> {
    let ([status], length) = scan(fields, [b":status"])?;
    // HTTP/2 has no upgrades, and so no 101.
    let status = match status.filter(|digits| digits.len() == 3).and_then(number) {
        Some(status @ (100 | 102..)) => status as u16,
        _ => return Err(Malformed("no valid :status")),
    };
    let length = match (method, status) {
        (Method::Connect, 200..300) => None,
        (Method::Head, _) | (_, 204 | 304) => Some(0),
        _ => length,
    };
    Ok((status, length))
}

pub(crate) fn check_trailers(fields: &Fields) -> Result<(), Malformed> {
    if fields.iter().any(|field| field.is_pseudo()) {
        return Err(Malformed("a pseudo-header in trailers"));
    }
    Ok(())
}

type PseudoHeaders<'a, const N: usize> = [Option<&'a [u8]>; N];

/// Finds the values of the pseudo-headers in `names`, and refuses any other.
fn scan<'a, const N: usize>(
    fields: &'a Fields,
    names: [&[u8]; N],
) -> Result<(PseudoHeaders<'a, N>, ContentLength), Malformed> {
    let mut values = [None; N];
    let mut length = None;
    let mut has_ordinary_field = false;
    for field in fields.iter() {
        if field.is_pseudo() {
            let place = names.iter().position(|name| *name == field.name);
            let place = place.ok_or(Malformed("a pseudo-header that does not belong"))?;
            if has_ordinary_field || values[place].replace(field.value).is_some() {
                return Err(Malformed("a pseudo-header that is late or repeated"));
            }
            continue;
        }
        has_ordinary_field = true;
        if field.name == b"content-length" {
            let stated =
                number(field.value).ok_or(Malformed("a content-length that is no number"))?;
            if length.replace(stated).is_some_and(|earlier| earlier != stated) {
                return Err(Malformed("two content-lengths that differ"));
            }
        }
    }
    Ok((values, length))
}

fn number(digits: &[u8]) -> Option<u64> {
    if digits.is_empty() {
        return None;
    }
    digits.iter().try_fold(0u64, |number, digit| {
        let digit = char::from(*digit).to_digit(10)?;
        number.checked_mul(10)?.checked_add(digit.into())
    })
}

/// RFC 9110, 5.6.2.
fn is_token(text: &[u8]) -> bool {
    let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte);
    !text.is_empty() && text.iter().all(is_allowed)
}

/// A name and perhaps a version, as in `Upgrade` (RFC 9110, 7.8).
fn is_protocol(text: &[u8]) -> bool {
    text.splitn(2, |byte| *byte == b'/').all(is_token)
}

/// An app that puts the request into HTTP/1 must not find a path or the end of a line in it.
fn is_authority(text: &[u8]) -> bool {
    let is_allowed = |byte: &u8| !matches!(byte, 0..=b' ' | 0x7f | b'/' | b'?' | b'#');
    !text.is_empty() && text.iter().all(is_allowed)
}

/// RFC 3986, 3.1.
fn is_scheme(text: &[u8]) -> bool {
    let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
    text.first().is_some_and(u8::is_ascii_alphabetic) && text.iter().all(is_allowed)
}
