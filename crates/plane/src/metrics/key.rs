//! The labels that distinguish one pod's series.

use std::{net::IpAddr, num::NonZeroU16, sync::Arc};

use borough_api::{
    hosts::HostLabel,
    text,
    v1::{Direction, RouteLabel, SeriesDelta, SeriesKey},
};
use borough_config::Namespace;

use super::{call_end::CallEnd, route_label, series::Series};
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
    /// `None` for requests with no rule and no known gRPC method, and for all counts of connections.
    pub(crate) route: Option<Arc<RouteLabel>>,
    /// A limit of the proxy or of the plane has taken the peer and the Service. Calls to public
    /// addresses have neither too, and have lost nothing.
    pub(crate) is_overflow: bool,
}

impl Key {
    /// The key of a series that a proxy in `here` reported. Returns `None` for a socket that
    /// bypassed the proxy and whose remote end is unknown.
    pub(crate) fn of(delta: &SeriesDelta, here: &Namespace, directory: &Directory) -> Option<Self> {
        let reported = delta.key.as_ref()?;
        let peer = CallEnd::peer(reported, here, directory);
        let is_inbound = reported.direction() == Direction::Inbound;
        let direction = if is_inbound { Direction::Inbound } else { Direction::Outbound };
        let route =
            delta.route.as_ref().and_then(|route| route_label::checked(route, direction, here));
        (!reported.went_round || peer != CallEnd::default()).then(|| Self {
            direction,
            peer,
            service: text::printable(&reported.service),
            port: u16::try_from(reported.port).ok().and_then(NonZeroU16::new),
            address: reported.peer_address.parse().ok(),
            route: route.map(Arc::new),
            is_overflow: *reported
                == SeriesKey { direction: reported.direction, ..SeriesKey::default() },
        })
    }

    /// A key with no peer and no route.
    pub(crate) fn of_service(direction: Direction, service: &str) -> Self {
        Self {
            direction,
            peer: CallEnd::default(),
            service: service.to_owned(),
            port: None,
            address: None,
            route: None,
            is_overflow: false,
        }
    }

    pub(crate) fn of_host(host: HostLabel) -> Self {
        Self { peer: CallEnd::of_host(host), ..Self::of_service(Direction::Outbound, "") }
    }

    /// Whether the calls left the mesh.
    pub(crate) fn is_outside(&self) -> bool {
        self.peer.host().is_some()
    }

    pub(crate) fn has_named_host(&self) -> bool {
        self.peer.host().is_some_and(|host| !host.is_other())
    }

    /// The Service that the calls went to, and the one that the app dialled if a route led from there.
    pub(crate) fn services(&self) -> impl Iterator<Item = &str> {
        let parent =
            self.route.as_ref().and_then(|route| Some(route.rule.as_ref()?.service.as_str()));
        [self.service.as_str()].into_iter().chain(parent.filter(|parent| *parent != self.service))
    }

    pub(crate) fn has_named_route(&self) -> bool {
        self.route.as_ref().is_some_and(|route| !route.is_overflow)
    }

    /// The same ends and Services, with the route's names given up.
    pub(crate) fn with_overflow_route(self) -> Self {
        Self { route: self.route.map(|route| Arc::new(route_label::overflow(&route))), ..self }
    }

    /// Keeps only the direction and the Services, or that the calls left the mesh.
    pub(crate) fn without_peer(&self) -> Self {
        if self.is_outside() {
            return Self::of_host(HostLabel::other());
        }
        let key = Self::of_service(self.direction, &self.service);
        Self { route: self.route.clone(), is_overflow: self.is_overflow, ..key }
            .with_overflow_route()
    }

    /// The overflow key, which has no peer and no Service.
    pub(crate) fn into_overflow(self) -> Self {
        let route = self.route.map(|_| Arc::new(route_label::overflow(&RouteLabel::default())));
        Self { route, is_overflow: true, ..Self::of_service(self.direction, "") }
    }

    /// Roughly what a series with this key takes in memory before its first slot.
    pub(crate) fn bytes(&self) -> usize {
        let route = self.route.as_deref().map_or(0, route_label::bytes);
        size_of::<(Self, Series)>() + NAMES_BYTES + self.service.len() + route
    }
}
