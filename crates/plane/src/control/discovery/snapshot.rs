//! One state of the catalog, with the messages that lead to it. They are encoded once for all proxies.
//!
//! It has a *part* for each namespace, which it shares with earlier states until that namespace's Services
//! change. So proxies at many different states still share their messages.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::{Arc, OnceLock, Weak},
};

use borough_api::{
    batch,
    catalog::{
        Catalog, Service,
        digest::{self, ServiceDigest, StateDigest},
        namespace_of,
    },
    v1::{NamespaceDigest, WatchResponse},
};
use bytes::Bytes;
use parking_lot::Mutex;

use crate::control::wire;

/// Nearly every proxy starts from nothing or from a recent state, so few deltas are needed.
const MAX_CACHED_DELTAS: usize = 8;
/// A proxy decodes a whole message at a time, into several times its size.
const MESSAGE_BYTES: usize = 8 << 10;

#[derive(Default)]
pub(super) struct CatalogSnapshot {
    parts: BTreeMap<Arc<str>, Arc<Part>>,
}

/// The parts that the latest state or some stream still has, by their digests.
#[derive(Default)]
pub(super) struct KnownParts(Mutex<HashMap<StateDigest, Weak<Part>>>);

struct Part {
    namespace: Arc<str>,
    catalog: Catalog,
    service_digests: BTreeMap<Arc<str>, ServiceDigest>,
    digest: StateDigest,
    /// The encoded changes since each of some earlier digests, or since nothing. The last used is first.
    deltas: Mutex<VecDeque<(Option<StateDigest>, Vec<Bytes>)>>,
    removal: OnceLock<Vec<Bytes>>,
}

impl CatalogSnapshot {
    pub(super) fn of(catalog: Catalog, before: &Self, known: &KnownParts) -> Arc<Self> {
        let services = Vec::from_iter(catalog.0);
        let mut parts = BTreeMap::new();
        for services in
            services.chunk_by(|one, other| namespace_of(&one.0) == namespace_of(&other.0))
        {
            let namespace = namespace_of(&services[0].0);
            let part = match before.parts.get(namespace) {
                Some(part) if part.has(services) => part.clone(),
                earlier => known.add(Part::of(namespace, services, earlier.map(Arc::as_ref))),
            };
            parts.insert(part.namespace.clone(), part);
        }
        known.0.lock().retain(|_, part| part.strong_count() > 0);
        Arc::new(Self { parts })
    }

    pub(super) fn digests(&self) -> Vec<StateDigest> {
        self.parts.values().map(|part| part.digest).collect()
    }

    pub(super) fn since(&self, earlier: &Self) -> Vec<Bytes> {
        let mut messages = Vec::new();
        if std::ptr::eq(self, earlier) {
            return messages;
        }
        for (namespace, part) in &earlier.parts {
            if !self.parts.contains_key(namespace) {
                messages.extend_from_slice(part.removal());
            }
        }
        for (namespace, part) in &self.parts {
            let before = earlier.parts.get(namespace);
            if before.is_none_or(|before| before.digest != part.digest) {
                messages.extend(part.since(before.map(Arc::as_ref)));
            }
        }
        messages
    }
}

impl KnownParts {
    /// What a proxy that names these digests is known to hold.
    pub(super) fn held_by(&self, digests: &[StateDigest]) -> CatalogSnapshot {
        let known = self.0.lock();
        let parts = digests.iter().filter_map(|digest| known.get(digest)?.upgrade());
        CatalogSnapshot { parts: parts.map(|part| (part.namespace.clone(), part)).collect() }
    }

    fn add(&self, part: Part) -> Arc<Part> {
        let mut known = self.0.lock();
        if let Some(same) = known.get(&part.digest).and_then(Weak::upgrade) {
            return same;
        }
        let part = Arc::new(part);
        known.insert(part.digest, Arc::downgrade(&part));
        part
    }
}

impl Part {
    fn of(namespace: &str, services: &[(Arc<str>, Arc<Service>)], before: Option<&Self>) -> Self {
        let digests = services.iter().map(|(key, service)| {
            let before = before.filter(|before| before.catalog.0.get(key) == Some(service));
            let known = before.map(|before| before.service_digests[key]);
            (key.clone(), known.unwrap_or_else(|| ServiceDigest::of(key, service)))
        });
        let service_digests = BTreeMap::from_iter(digests);
        Self {
            namespace: namespace.into(),
            catalog: Catalog(services.iter().cloned().collect()),
            digest: digest::of_namespace(service_digests.values()),
            service_digests,
            deltas: Mutex::default(),
            removal: OnceLock::new(),
        }
    }

    fn has(&self, services: &[(Arc<str>, Arc<Service>)]) -> bool {
        self.catalog.0.iter().eq(services.iter().map(|(key, service)| (key, service)))
    }

    fn since(&self, earlier: Option<&Self>) -> Vec<Bytes> {
        let origin = earlier.map(|part| part.digest);
        let mut deltas = self.deltas.lock();
        let place = deltas.iter().position(|(known, _)| *known == origin);
        let (_, messages) = place.and_then(|place| deltas.remove(place)).unwrap_or_else(|| {
            let nothing = Catalog::default();
            let before = earlier.map_or(&nothing, |part| &part.catalog);
            let namespace = self.namespace.to_string();
            let digest = NamespaceDigest { namespace, digest: self.digest.into() };
            (origin, encode(before, &self.catalog, Some(digest)))
        });
        deltas.push_front((origin, messages.clone()));
        deltas.truncate(MAX_CACHED_DELTAS);
        messages
    }

    fn removal(&self) -> &[Bytes] {
        self.removal.get_or_init(|| encode(&self.catalog, &Catalog::default(), None))
    }
}

fn encode(before: &Catalog, now: &Catalog, digest: Option<NamespaceDigest>) -> Vec<Bytes> {
    let groups = batch::in_groups_of(MESSAGE_BYTES, now.small_changes_since(before)).into_iter();
    let mut messages =
        Vec::from_iter(groups.map(|services| WatchResponse { services, ..Default::default() }));
    if let Some(last) = messages.last_mut() {
        last.digest = digest;
    }
    messages.iter().map(wire::framed).collect()
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    fn snapshot(keys: &[&str], known: &KnownParts) -> Arc<CatalogSnapshot> {
        let catalog = Catalog(keys.iter().map(|&key| (key.into(), Arc::default())).collect());
        CatalogSnapshot::of(catalog, &CatalogSnapshot::default(), known)
    }

    /// The key of each change, with a minus before those that are removed.
    fn changes(now: &CatalogSnapshot, earlier: &CatalogSnapshot) -> Vec<String> {
        let messages = now.since(earlier).into_iter();
        let changes =
            messages.flat_map(|bytes| WatchResponse::decode(&bytes[5..]).unwrap().services);
        let sign = |is_removed| if is_removed { "-" } else { "" };
        changes.map(|change| format!("{}{}", sign(change.removed), change.service)).collect()
    }

    #[test]
    fn a_replica_that_has_just_started_sends_only_the_namespaces_that_differ() {
        let held = snapshot(&["bank/a", "lab/a", "shop/a"], &KnownParts::default()).digests();
        let known = KnownParts::default();
        let now = snapshot(&["bank/a", "shop/a", "shop/b"], &known);
        let kept = known.held_by(&held);
        assert_eq!(kept.digests(), held[..1]);
        assert_eq!(changes(&now, &kept), ["shop/a", "shop/b"]);
    }

    #[test]
    fn a_digest_that_only_begins_like_a_known_one_keeps_nothing() {
        let known = KnownParts::default();
        let now = snapshot(&["shop/a"], &known);
        let mut similar = now.digests();
        similar[0][19] ^= 1;
        assert_eq!(changes(&now, &known.held_by(&similar)), ["shop/a"]);
    }

    #[test]
    fn a_state_that_some_stream_still_has_is_the_start_of_a_delta() {
        let known = KnownParts::default();
        let before = snapshot(&["lab/a", "shop/a"], &known);
        let held = before.digests();
        let now = snapshot(&["shop/a", "shop/b"], &known);
        assert_eq!(changes(&now, &known.held_by(&held)), ["-lab/a", "shop/b"]);
        drop(before);
        assert!(known.held_by(&held).digests().is_empty());
    }
}
