//! The labels that distinguish one pod's series.

use std::{net::IpAddr, num::NonZeroU16};

use borough_api::{
    text,
    v1::{Direction, SeriesKey},
};
use borough_config::Namespace;

use super::{call_end::CallEnd, series::Series};
use crate::directory::Directory;

/// An upper bound on the memory that the names of a remote end take.
const NAMES_BYTES: usize = 512;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub(crate) direction: Direction,
    pub(crate) peer: CallEnd,
    pub(crate) service: String,
    /// Set for an inbound call: the pod's port, and for plaintext the private address that the call
    /// came from.
    pub(crate) port: Option<NonZeroU16>,
    pub(crate) address: Option<IpAddr>,
}

impl Key {
    /// The key of a series that a proxy in `here` reported. Returns `None` for a socket that
    /// bypassed the proxy and whose remote end is unknown.
    pub(crate) fn of(
        reported: &SeriesKey,
        here: &Namespace,
        directory: &Directory,
    ) -> Option<Self> {
        let peer = CallEnd::peer(reported, here, directory);
        let is_inbound = reported.direction() == Direction::Inbound;
        (!reported.went_round || peer != CallEnd::default()).then(|| Self {
            direction: if is_inbound { Direction::Inbound } else { Direction::Outbound },
            peer,
            service: text::printable(&reported.service),
            port: u16::try_from(reported.port).ok().and_then(NonZeroU16::new),
            address: reported.peer_address.parse().ok(),
        })
    }

    /// The overflow key, which has no peer and no Service.
    pub(crate) fn into_overflow(self) -> Self {
        Self {
            direction: self.direction,
            peer: CallEnd::default(),
            service: String::new(),
            port: None,
            address: None,
        }
    }

    /// Roughly what a series with this key takes in memory before its first slot.
    pub(crate) fn bytes(&self) -> usize {
        size_of::<(Self, Series)>() + NAMES_BYTES + self.service.len()
    }
}
