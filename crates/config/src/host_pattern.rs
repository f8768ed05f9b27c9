//! The names of hosts outside the mesh, and the patterns that an Egress matches them with.

use std::{fmt, net::IpAddr, str::FromStr};

use ipnet::IpNet;

use crate::names::written_as_text;

const MAX_NAME_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;
const IS_ADDRESS: &str = "list an address under networks";
const IS_NO_NAME: &str = "use a DNS name in ASCII, with no scheme, port or path";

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

    /// The name of a Service without the usual cluster domain. Any other stays as it is.
    fn short(&self) -> &str {
        let short = self.0.strip_suffix(".cluster.local");
        short.filter(|short| short.rsplit('.').next() == Some("svc")).unwrap_or(&self.0)
    }
}

impl HostPattern {
    /// `db.data.svc` and `db.data.svc.cluster.local` are one name, since a resolver asks for the second
    /// when its app says the first.
    pub fn matches(&self, name: &HostName) -> bool {
        let is_below = |name: &str, domain: &str| {
            name.strip_suffix(domain).is_some_and(|start| start.ends_with('.'))
        };
        match self {
            Self::Exact(host) => host.short() == name.short(),
            Self::Below(domain) => {
                is_below(name.as_str(), domain.as_str()) || is_below(name.short(), domain.short())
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
            return Err(InvalidHost::new(text, IS_NO_NAME));
        }
        let last_label = name.rsplit('.').next().unwrap_or(name);
        if last_label.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(InvalidHost::new(text, IS_ADDRESS));
        }
        Ok(Self(name.to_ascii_lowercase().into()))
    }
}

impl FromStr for HostPattern {
    type Err = InvalidHost;

    fn from_str(text: &str) -> Result<Self, InvalidHost> {
        if text.parse::<IpAddr>().is_ok() || text.parse::<IpNet>().is_ok() {
            return Err(InvalidHost::new(text, IS_ADDRESS));
        }
        if text.contains([':', '/']) {
            return Err(InvalidHost::new(text, IS_NO_NAME));
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(pattern: &str, name: &str) -> bool {
        pattern.parse::<HostPattern>().unwrap().matches(&name.parse().unwrap())
    }

    #[test]
    fn a_name_matches_in_any_case_and_with_a_dot_at_its_end() {
        assert!(matches("api.example.com", "API.Example.COM."));
        assert!(!matches("example.com", "api.example.com"));
    }

    #[test]
    fn a_wildcard_matches_whole_labels_below_its_domain() {
        for name in ["a.example.com", "a.b.example.com"] {
            assert!(matches("*.example.com", name), "{name}");
        }
        for name in ["example.com", "badexample.com", "a.example.com.evil.test"] {
            assert!(!matches("*.example.com", name), "{name}");
        }
    }

    #[test]
    fn a_service_matches_with_the_cluster_domain_and_without() {
        let spellings = ["db.data.svc", "db.data.svc.cluster.local"];
        for pattern in spellings.into_iter().chain(["*.data.svc", "*.svc.cluster.local"]) {
            assert!(spellings.iter().all(|name| matches(pattern, name)), "{pattern}");
        }
        assert!(!matches("db.data.svc", "db.data.svc.evil.test"));
        assert!(!matches("example.com", "example.com.cluster.local"));
    }

    #[test]
    fn a_wildcard_that_is_too_wide_or_misplaced_is_refused() {
        for text in ["*", "*.", "*.com", "*.com.", "*.*.com", "a.*.com", "*example.com", "*.0.2.1"]
        {
            let error = text.parse::<HostPattern>().unwrap_err().to_string();
            assert!(error.contains("such as *.example.com"), "{error}");
        }
    }

    #[test]
    fn an_address_or_a_url_in_place_of_a_host_is_told_what_to_write() {
        for (text, remedy) in [
            ("192.0.2.1", IS_ADDRESS),
            ("2001:db8::1", IS_ADDRESS),
            ("10.0.0.0/8", IS_ADDRESS),
            ("https://example.com", IS_NO_NAME),
            ("*.example.com:443", IS_NO_NAME),
        ] {
            assert_eq!(text.parse::<HostPattern>().unwrap_err().remedy, remedy, "{text}");
        }
    }

    #[test]
    fn a_name_holds_nothing_that_a_terminal_or_a_page_would_act_on() {
        let long_label = "a".repeat(MAX_LABEL_BYTES + 1);
        let long_name = ["a"; 128].join(".");
        for text in
            ["", ".", "a..b", "<b>.test", "a\x1b.test", "a b", "é.test", &long_label, &long_name]
        {
            let error = text.parse::<HostName>().unwrap_err().to_string();
            assert!(!error.contains('\x1b') && error.len() < 200, "{error}");
        }
    }
}
