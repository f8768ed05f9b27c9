//! Bearer tokens.

use std::fmt;

use tonic::{Request, metadata::MetadataValue};

const AUTHORIZATION: &str = "authorization";
/// Far above a Kubernetes token, and above an OIDC token with hundreds of groups.
const MAX_BYTES: usize = 12 * 1024;

/// A bearer token. It cannot be printed by accident, and is always a valid header value.
#[derive(Clone)]
pub struct Token(String);

impl Token {
    /// `None` unless `text`, less the white space around it, has the form of a bearer token.
    pub fn new(text: &str) -> Option<Self> {
        let text = text.trim();
        let valid =
            (1..=MAX_BYTES).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_graphic());
        valid.then(|| Self(text.to_owned()))
    }

    /// The token that a call carries.
    pub fn of_request<T>(request: &Request<T>) -> Option<Self> {
        let header = request.metadata().get(AUTHORIZATION)?.to_str().ok()?;
        let (scheme, token) = header.split_once(' ')?;
        Self::new(token).filter(|_| scheme.eq_ignore_ascii_case("bearer"))
    }

    /// A call that carries this token.
    pub fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        let mut value = MetadataValue::try_from(self.bearer()).expect("checked in Token::new");
        value.set_sensitive(true);
        request.metadata_mut().insert(AUTHORIZATION, value);
        request
    }

    /// The value of an `Authorization` header.
    pub fn header(&self) -> http::HeaderValue {
        let mut value = http::HeaderValue::try_from(self.bearer()).expect("checked in Token::new");
        value.set_sensitive(true);
        value
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    fn bearer(&self) -> String {
        format!("Bearer {}", self.0)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_travels_in_a_request_and_shows_in_no_debug_output() {
        let token = Token::new("s3cret\r\n").unwrap();
        let request = token.request(());
        assert_eq!(Token::of_request(&request).unwrap().expose(), "s3cret");
        assert!(!format!("{token:?} {request:?} {:?}", token.header()).contains("s3cret"));
    }

    #[test]
    fn empty_oversized_and_multi_line_text_is_no_token() {
        for text in ["", " ", "a\r\nx: y", "é", &"a".repeat(MAX_BYTES + 1)] {
            assert!(Token::new(text).is_none());
        }
    }
}
