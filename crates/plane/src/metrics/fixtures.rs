//! A small mesh, for the tests of metrics and taps.

use borough_api::v1::{Direction, Resource, SeriesKey};

use crate::directory::{Directory, fixtures::*};

/// `web` and `bank`'s `teller` call `api`.
pub(crate) fn shop() -> Directory {
    let pods = vec![pod("web-1"), pod("api-1"), pod("api-2"), bank_pod("teller-1")];
    directory(pods, vec![service("api"), service("idle")], vec![])
}

/// `kind`, `kind/name` or `namespace/kind/name`, and then perhaps `@peer`.
pub(crate) fn resource(text: &str) -> Resource {
    let (text, peer) = text.split_once('@').unwrap_or((text, ""));
    let (namespace, kind, name) = match text.split('/').collect::<Vec<_>>()[..] {
        [kind] => ("", kind, ""),
        [kind, name] => ("", kind, name),
        [namespace, kind, name] => (namespace, kind, name),
        _ => panic!("{text}"),
    };
    Resource {
        kind: kind.into(),
        namespace: namespace.into(),
        name: name.into(),
        peer: peer.into(),
    }
}

pub(crate) fn key(direction: Direction, peer: &str) -> SeriesKey {
    let directory = shop();
    let identity = directory.pod(&peer.parse().unwrap()).and_then(|entry| entry.identity.as_ref());
    SeriesKey {
        direction: direction.into(),
        peer_pod_uid: peer.into(),
        peer_spiffe_id: identity.map(ToString::to_string).unwrap_or_default(),
        service: "shop/api".into(),
        ..SeriesKey::default()
    }
}
