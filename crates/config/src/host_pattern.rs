//! The names of hosts outside the mesh, and the patterns that an Egress matches them with.

use std::{fmt, str::FromStr};

use crate::names::written_as_text;

const MAX_NAME_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;

/// A DNS name in lower case, with no dot at its end. It has only letters, digits, `-`, `_` and dots, so
/// one that came from traffic is safe to show anywhere.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostName(Box<str>);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum HostPattern {
    Exact(HostName),
    /// Every name below this domain, at any depth, but not the domain itself.
    Below(HostName),
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a valid host: {remedy}")]
pub struct InvalidHost {
    text: String,
    remedy: &'static str,
}

impl InvalidHost {
    fn new(text: &str, remedy: &'static str) -> Self {
        Self { text: text.chars().take(80).collect(), remedy }
    }
}

impl HostName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl HostPattern {
    pub fn matches(&self, name: &HostName) -> bool {
        match self {
            Self::Exact(host) => host == name,
            Self::Below(domain) => {
                name.0.strip_suffix(domain.as_str()).is_some_and(|start| start.ends_with('.'))
            }
        }
    }
}

impl FromStr for HostName {
    type Err = InvalidHost;

    fn from_str(text: &str) -> Result<Self, InvalidHost> {
        let name = text.strip_suffix('.').unwrap_or(text);
        let is_label = |label: &str| {
            (1..=MAX_LABEL_BYTES).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        if name.len() > MAX_NAME_BYTES || !name.split('.').all(is_label) {
            let remedy = "use a DNS name in ASCII, with no scheme, port or path";
            return Err(InvalidHost::new(text, remedy));
        }
        let last_label = name.rsplit('.').next().unwrap_or(name);
        if last_label.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(InvalidHost::new(text, "list an address under networks"));
        }
        Ok(Self(name.to_ascii_lowercase().into()))
    }
}

impl FromStr for HostPattern {
    type Err = InvalidHost;

    fn from_str(text: &str) -> Result<Self, InvalidHost> {
        if !text.contains('*') {
            return text.parse().map(Self::Exact);
        }
        // Anyone can register a name below a top-level domain, so such a pattern would allow every host.
        let domain = text.strip_prefix("*.").and_then(|domain| domain.parse::<HostName>().ok());
        let remedy = "a wildcard is *. and a domain of two labels or more, such as *.example.com";
        domain
            .filter(|domain| domain.0.contains('.'))
            .map(Self::Below)
            .ok_or_else(|| InvalidHost::new(text, remedy))
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(host) => host.fmt(f),
            Self::Below(domain) => write!(f, "*.{domain}"),
        }
    }
}

written_as_text!(HostName, "[-_.a-zA-Z0-9]{1,254}");
written_as_text!(HostPattern, "(\\*\\.)?[-_.a-zA-Z0-9]{1,254}");
