//! What keeps one pod's series apart.

use std::{net::IpAddr, num::NonZeroU16};

use borough_api::{
    text,
    v1::{Direction, SeriesKey},
};
use borough_config::Namespace;

use crate::{
    directory::Directory,
    telemetry::{party::Party, series::Series},
};

/// The most that the names of a far end take.
const NAMES_BYTES: usize = 512;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(in crate::telemetry) struct Key {
    pub(in crate::telemetry) direction: Direction,
    pub(in crate::telemetry) peer: Party,
    pub(in crate::telemetry) service: String,
    /// Of a call that was received: the pod's port, and for plaintext a private address that it came from.
    pub(in crate::telemetry) port: Option<NonZeroU16>,
    pub(in crate::telemetry) address: Option<IpAddr>,
}

impl Key {
    /// As a proxy in `here` reported it. `None` for a socket that was only seen, with a stranger at its end.
    pub(super) fn of(
        reported: &SeriesKey,
        here: &Namespace,
        directory: &Directory,
    ) -> Option<Self> {
        let peer = Party::peer(reported, here, directory);
        let is_inbound = reported.direction() == Direction::Inbound;
        (!reported.went_round || peer != Party::default()).then(|| Self {
            direction: if is_inbound { Direction::Inbound } else { Direction::Outbound },
            peer,
            service: text::printable(&reported.service),
            port: u16::try_from(reported.port).ok().and_then(NonZeroU16::new),
            address: reported.peer_address.parse().ok(),
        })
    }

    /// With no peer and no Service.
    pub(super) fn lumped(self) -> Self {
        let (peer, service, port, address) = Default::default();
        Self { direction: self.direction, peer, service, port, address }
    }

    /// Roughly what a series with this key takes in memory before its first slot.
    pub(super) fn bytes(&self) -> usize {
        size_of::<(Self, Series)>() + NAMES_BYTES + self.service.len()
    }
}
