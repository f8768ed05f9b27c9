//! The URL that a plane's JWT-SVIDs name as their issuer. `charts/borough` checks the same form.

use std::{fmt, str::FromStr, sync::Arc};

use crate::{InvalidName, PlaneRef, PublicHost, names::written_as_text, ports};

/// The longest that AWS takes.
const MAX_BYTES: usize = 255;
const SCHEME: &str = "https://";

/// Verifiers compare it byte for byte, so it has one spelling only.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct JwtIssuer(Arc<str>);

impl JwtIssuer {
    /// The plane's own API, as pods of its cluster reach it.
    pub fn of_plane(plane: &PlaneRef) -> Self {
        Self(format!("{SCHEME}{}:{}", plane.host(), ports::API).into())
    }

    /// Empty, or it starts with a slash.
    pub fn path(&self) -> &str {
        let rest = &self.0[SCHEME.len()..];
        rest.find('/').map_or("", |start| &rest[start..])
    }
}

impl FromStr for JwtIssuer {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let is_valid = text.strip_prefix(SCHEME).is_some_and(|rest| {
            let mut parts = rest.split('/');
            parts.next().is_some_and(|host| host.parse::<PublicHost>().is_ok())
                && parts.all(is_segment)
        });
        if is_valid && text.len() <= MAX_BYTES {
            return Ok(Self(text.into()));
        }
        let rule = "https://HOST[:PORT][/PATH] in up to 255 characters, with a lower-case host, a path of letters, digits and -._~, and no slash at the end";
        Err(InvalidName::new(text, "JWT issuer", rule))
    }
}

/// A leading dot is refused because clients tidy `.` and `..` away.
fn is_segment(text: &str) -> bool {
    !text.is_empty()
        && !text.starts_with('.')
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte))
}

impl fmt::Display for JwtIssuer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

written_as_text!(JwtIssuer, "https://.+");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_issuer_is_a_plain_https_url() {
        let own = JwtIssuer::of_plane(&"shop/main".parse().unwrap());
        assert_eq!("https://borough-main.shop.svc:7443".parse(), Ok(own.clone()));
        assert_eq!(own.path(), "");
        assert_eq!("https://a.test/B/c-1.d".parse::<JwtIssuer>().unwrap().path(), "/B/c-1.d");
    }

    #[test]
    fn an_issuer_that_a_verifier_could_read_otherwise_is_refused() {
        let long = format!("https://a.test/{}", "a".repeat(241));
        for bad in [
            "",
            "a.test",
            "http://a.test",
            "https://",
            "https://A.test",
            "https://a.test/",
            "https://a.test//b",
            "https://a.test/../b",
            "https://a.test/{b}",
            "https://a.test/b?c",
            "https://a.test#b",
            "https://me@a.test",
            "https://a.test:0",
            &long,
        ] {
            assert!(bad.parse::<JwtIssuer>().is_err(), "{bad}");
        }
    }
}
