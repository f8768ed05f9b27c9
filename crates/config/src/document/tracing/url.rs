//! The URL of a collector.

use std::{fmt, net::Ipv6Addr, num::NonZeroU16, str::FromStr};

use crate::names::{is_subdomain, written_as_text};

const MAX_BYTES: usize = 512;
/// Where OTLP over HTTP takes spans, below the collector's own path.
const TRACES_PATH: &str = "/v1/traces";

/// `http://` or `https://`, a host, and perhaps a port and a path.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CollectorUrl {
    is_https: bool,
    /// An IPv6 address has its brackets.
    host: String,
    port: u16,
    /// It has no slash at its end.
    path: String,
}

/// It does not quote the URL, which may have been refused for holding a password.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidUrl(&'static str);

impl CollectorUrl {
    pub fn is_https(&self) -> bool {
        self.is_https
    }

    /// A name or an address, with no brackets.
    pub fn host(&self) -> &str {
        self.host.trim_matches(['[', ']'])
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// `HOST:PORT`.
    pub fn authority(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    /// The URL without its path.
    pub fn origin(&self) -> String {
        let scheme = if self.is_https { "https" } else { "http" };
        format!("{scheme}://{}", self.authority())
    }

    pub(super) fn has_path(&self) -> bool {
        !self.path.is_empty()
    }

    /// The path for spans over HTTP. Collectors' manuals give their URLs both with it and without.
    pub fn traces_path(&self) -> String {
        let base = self.path.strip_suffix(TRACES_PATH).unwrap_or(&self.path);
        format!("{base}{TRACES_PATH}")
    }
}

impl FromStr for CollectorUrl {
    type Err = InvalidUrl;

    fn from_str(text: &str) -> Result<Self, InvalidUrl> {
        if text.contains(['@', '?', '#']) {
            return Err(InvalidUrl("it can have no user name, password, query or fragment"));
        }
        let (is_https, rest) = match text.split_once("://") {
            Some(("http", rest)) => (false, rest),
            Some(("https", rest)) => (true, rest),
            _ => return Err(InvalidUrl("start it with http:// or https://")),
        };
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let (host, port) = match authority.rsplit_once(':').filter(|_| !authority.ends_with(']')) {
            Some((host, port)) => (host, parse_port(port)?),
            None if is_https => (authority, 443),
            None => (authority, 80),
        };
        let host = host.to_ascii_lowercase();
        if !is_host(&host) {
            return Err(InvalidUrl("its host must be a DNS name or an IP address"));
        }
        if !path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte)) {
            return Err(InvalidUrl("its path can have only letters, digits and / - . _ ~"));
        }
        let url = Self { is_https, host, port, path: path.trim_end_matches('/').to_owned() };
        if url.to_string().len() > MAX_BYTES {
            return Err(InvalidUrl("it may have 512 characters at most"));
        }
        Ok(url)
    }
}

impl fmt::Display for CollectorUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.origin(), self.path)
    }
}

written_as_text!(CollectorUrl, "https?://[^@?#]+");

fn parse_port(text: &str) -> Result<u16, InvalidUrl> {
    let port = text.parse().map(NonZeroU16::get);
    port.or(Err(InvalidUrl("its port must be a number from 1 to 65535")))
}

fn is_host(host: &str) -> bool {
    match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => is_subdomain(host.strip_suffix('.').unwrap_or(host)),
    }
}
