//! The far end of a call that leaves the mesh, as metrics name it.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    num::NonZeroU16,
    sync::Arc,
};

use borough_config::HostName;

use crate::v1::{Direction, Resource, SeriesKey};

/// The kind of a [`Resource`] that is a host outside the mesh.
pub const HOST_KIND: &str = "Host";
/// Stands for the hosts that have no name of their own in the metrics.
pub const OTHER_HOSTS: &str = "(other)";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Host {
    Name(HostName),
    Address(IpAddr),
}

/// `HOST:PORT`, or else [`OTHER_HOSTS`]. It can hold no other text, whatever a proxy has reported.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct HostLabel(Arc<str>);

impl Resource {
    /// A pod's owner can have the kind `Host` too, but is in a namespace.
    pub fn is_host(&self) -> bool {
        self.kind == HOST_KIND && self.namespace.is_empty()
    }
}

impl Host {
    fn parse(text: &str) -> Option<Self> {
        match text.parse::<IpAddr>() {
            Ok(address) => Some(Self::Address(address.to_canonical())),
            Err(_) => text.parse().ok().map(Self::Name),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Address(address) => address.fmt(f),
        }
    }
}

impl HostLabel {
    pub fn other() -> Self {
        Self(OTHER_HOSTS.into())
    }

    /// `None` unless the series is of calls that left the mesh.
    pub fn of_series(key: &SeriesKey) -> Option<Self> {
        let target = key.outside.as_ref().filter(|_| key.direction() == Direction::Outbound)?;
        let port = u16::try_from(target.port).ok().and_then(NonZeroU16::new);
        Some(Self::of(Host::parse(&target.host).zip(port)))
    }

    /// Reads what [`Self::as_str`] has written.
    pub fn read(text: &str) -> Self {
        Self::of(host_and_port(text))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_other(&self) -> bool {
        self.as_str() == OTHER_HOSTS
    }

    /// It is in no namespace.
    pub fn to_resource(&self) -> Resource {
        Resource { kind: HOST_KIND.into(), name: self.as_str().into(), ..Resource::default() }
    }

    fn of(target: Option<(Host, NonZeroU16)>) -> Self {
        match target {
            Some((Host::Name(name), port)) => Self(format!("{name}:{port}").into()),
            Some((Host::Address(address), port)) => {
                Self(SocketAddr::new(address, port.get()).to_string().into())
            }
            None => Self::other(),
        }
    }
}

/// The parts of a [`HostLabel`]. `None` for [`OTHER_HOSTS`].
pub fn host_and_port(label: &str) -> Option<(Host, NonZeroU16)> {
    let (host, port) = label.rsplit_once(':')?;
    let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    Host::parse(host).zip(port.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::OutsideTarget;

    fn label(host: &str, port: u32) -> HostLabel {
        let key = SeriesKey {
            direction: Direction::Outbound.into(),
            outside: Some(OutsideTarget { host: host.into(), port }),
            ..SeriesKey::default()
        };
        HostLabel::of_series(&key).unwrap()
    }

    #[test]
    fn a_host_has_one_spelling_which_reads_back_as_itself() {
        for (host, expected) in [
            ("API.example.com.", "api.example.com:443"),
            ("203.0.113.7", "203.0.113.7:443"),
            ("::ffff:203.0.113.7", "203.0.113.7:443"),
            ("2001:DB8:0::1", "[2001:db8::1]:443"),
        ] {
            assert_eq!(label(host, 443).as_str(), expected);
            assert_eq!(HostLabel::read(expected), label(host, 443));
        }
    }

    #[test]
    fn what_is_no_host_or_no_port_is_not_kept() {
        let long = "a.".repeat(200);
        for host in
            ["", "<b>.test", "a\"}.test", "a\n.test", "\x1b[2J", "é.test", "*.a.test", &long]
        {
            assert!(label(host, 443).is_other(), "{host:?}");
            assert!(HostLabel::read(&format!("{host}:443")).is_other(), "{host:?}");
        }
        assert!(label("a.test", 0).is_other() && label("a.test", 65_536 + 443).is_other());
    }
}
