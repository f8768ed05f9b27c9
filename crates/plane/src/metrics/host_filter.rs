//! Which hosts outside the mesh a request is about.

use std::{
    net::{IpAddr, SocketAddr},
    num::NonZeroU16,
};

use borough_api::hosts::{Host, HostLabel, OTHER_HOSTS, host_and_port};
use borough_config::{HostPattern, InvalidHost};

use crate::error::RequestError;

/// With no port, it matches every port.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum HostFilter {
    All,
    /// The calls that have lost their host.
    Other,
    Names(HostPattern, Option<NonZeroU16>),
    Address(IpAddr, Option<NonZeroU16>),
}

impl HostFilter {
    pub(super) fn parse(text: &str) -> Result<Self, RequestError> {
        match text {
            "" => return Ok(Self::All),
            OTHER_HOSTS => return Ok(Self::Other),
            _ => {}
        }
        if let Ok(address) = text.parse::<IpAddr>() {
            return Ok(Self::Address(address.to_canonical(), None));
        }
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) => (host, Some(parse_port(port)?)),
            None => (text, None),
        };
        if let Ok(address) = text.parse::<SocketAddr>() {
            return Ok(Self::Address(address.ip().to_canonical(), port));
        }
        let invalid = |error: InvalidHost| RequestError::invalid_argument(error.to_string());
        Ok(Self::Names(host.parse().map_err(invalid)?, port))
    }

    pub(super) fn matches(&self, label: &HostLabel) -> bool {
        let has_port = |wanted: &Option<_>, port| wanted.is_none_or(|wanted| wanted == port);
        match (self, host_and_port(label.as_str())) {
            (Self::All, _) | (Self::Other, None) => true,
            (Self::Names(pattern, wanted), Some((Host::Name(name), port))) => {
                pattern.matches(&name) && has_port(wanted, port)
            }
            (Self::Address(own, wanted), Some((Host::Address(address), port))) => {
                *own == address && has_port(wanted, port)
            }
            _ => false,
        }
    }

    /// Whether it leaves out calls that have lost their host, and that might have matched.
    pub(super) fn hides(&self, label: &HostLabel) -> bool {
        label.is_other() && !self.matches(label)
    }
}

fn parse_port(text: &str) -> Result<NonZeroU16, RequestError> {
    text.parse().map_err(|_| {
        RequestError::invalid_argument("write HOST or HOST:PORT, with a port from 1 to 65535")
    })
}
