//! The Services of a plane, and the differences by which a proxy follows them.

pub mod digest;
pub mod rules;
pub mod topology;

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    batch,
    v1::{Endpoint, ServiceChange, ServiceSpec},
};

/// A zone comes from a node's label, and this is the limit of a label's value.
pub const MAX_ZONE_BYTES: usize = 63;
const ENDPOINTS_PER_CHANGE: usize = 32;

/// Services by their [key](borough_config::ServiceKey). A clone shares them, and a comparison skips the shared ones.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Catalog(pub BTreeMap<Arc<str>, Arc<Service>>);

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Service {
    pub spec: ServiceSpec,
    /// By pod UID.
    pub endpoints: BTreeMap<String, Endpoint>,
}

/// With this, two `Arc`s of one Service are equal without a look at its endpoints.
impl Eq for Service {}

/// Services by key, in whatever form they are held.
pub trait Services: Sync {
    fn get(&self, key: &str) -> Option<&Arc<Service>>;
}

impl Services for Catalog {
    fn get(&self, key: &str) -> Option<&Arc<Service>> {
        self.0.get(key)
    }
}

/// The namespace with which a Service's key begins.
pub fn namespace_of(key: &str) -> &str {
    key.split_once('/').map_or("", |(namespace, _)| namespace)
}

impl Catalog {
    /// The least changes that turn `earlier` into this.
    pub fn changes_since(&self, earlier: &Self) -> Vec<ServiceChange> {
        let removed = earlier.0.keys().filter(|name| !self.0.contains_key(*name)).map(|name| {
            ServiceChange { service: name.to_string(), removed: true, ..ServiceChange::default() }
        });
        let changed = self.0.iter().filter_map(|(name, service)| match earlier.0.get(name) {
            Some(before) if before == service => None,
            before => Some(service.change_since(name, before.map(Arc::as_ref))),
        });
        removed.chain(changed).collect()
    }

    /// The same changes, cut so that each has few endpoints.
    pub fn small_changes_since(
        &self,
        earlier: &Self,
    ) -> impl Iterator<Item = ServiceChange> + use<> {
        self.changes_since(earlier).into_iter().flat_map(pieces)
    }

    /// Becomes `now`, and returns the changes in groups that each fit a message.
    pub fn advance_to(&mut self, now: &Self) -> Vec<Vec<ServiceChange>> {
        let changes = now.small_changes_since(self);
        self.clone_from(now);
        batch::by_size(changes)
    }

    pub fn apply(&mut self, change: ServiceChange) {
        if change.removed {
            self.0.remove(change.service.as_str());
            return;
        }
        let service = Arc::make_mut(self.0.entry(change.service.into()).or_default());
        if let Some(spec) = change.spec {
            service.spec = spec;
        }
        for uid in &change.dropped {
            service.endpoints.remove(uid);
        }
        service.endpoints.extend(change.put.into_iter().map(|put| (put.pod_uid.clone(), put)));
    }
}

/// Changes that have the same effect one after another, each with few endpoints.
fn pieces(mut change: ServiceChange) -> Vec<ServiceChange> {
    let put = std::mem::take(&mut change.put);
    let dropped = std::mem::take(&mut change.dropped);
    let blank = ServiceChange { service: change.service.clone(), ..ServiceChange::default() };
    let mut put = put.chunks(ENDPOINTS_PER_CHANGE);
    let mut dropped = dropped.chunks(ENDPOINTS_PER_CHANGE);
    let mut pieces = Vec::new();
    while pieces.is_empty() || put.len() + dropped.len() > 0 {
        let put = put.next().unwrap_or_default().to_vec();
        let dropped = dropped.next().unwrap_or_default().to_vec();
        pieces.push(ServiceChange {
            put,
            dropped,
            ..std::mem::replace(&mut change, blank.clone())
        });
    }
    pieces
}

impl Service {
    fn change_since(&self, name: &str, before: Option<&Self>) -> ServiceChange {
        let none = BTreeMap::new();
        let earlier = before.map_or(&none, |before| &before.endpoints);
        let put = self.endpoints.values().filter(|now| earlier.get(&now.pod_uid) != Some(now));
        let dropped = earlier.keys().filter(|uid| !self.endpoints.contains_key(*uid));
        ServiceChange {
            service: name.to_owned(),
            removed: false,
            spec: before.is_none_or(|before| before.spec != self.spec).then(|| self.spec.clone()),
            put: put.cloned().collect(),
            dropped: dropped.cloned().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::btree_map, prelude::*, test_runner::RngSeed};

    use super::*;

    fn service(capture: bool, endpoints: impl IntoIterator<Item = (u8, u8)>) -> Arc<Service> {
        let endpoints = endpoints.into_iter().map(|(pod, host)| {
            let pod_uid = format!("u{pod}");
            let address = format!("10.0.0.{host}");
            (pod_uid.clone(), Endpoint { pod_uid, address, ..Endpoint::default() })
        });
        let spec = ServiceSpec { capture, ..ServiceSpec::default() };
        Arc::new(Service { spec, endpoints: endpoints.collect() })
    }

    fn catalogs() -> impl Strategy<Value = Catalog> {
        let services = (any::<bool>(), btree_map(0..4u8, 0..2u8, 0..4));
        let services = services.prop_map(|(capture, endpoints)| service(capture, endpoints));
        let names = (0..4u8).prop_map(|name| Arc::from(format!("ns/s{name}")));
        btree_map(names, services, 0..4).prop_map(Catalog)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn the_changes_lead_from_any_catalog_to_any_other(mut from in catalogs(), to in catalogs()) {
            for change in from.clone().advance_to(&to).into_iter().flatten() {
                from.apply(change);
            }
            prop_assert_eq!(to.changes_since(&from), vec![]);
            prop_assert_eq!(from, to);
        }
    }

    #[test]
    fn a_large_service_comes_in_messages_that_each_fit() {
        let catalog = |pods: std::ops::Range<u32>| {
            let endpoints = pods
                .map(|pod| format!("{pod:036}"))
                .map(|uid| (uid.clone(), Endpoint { pod_uid: uid, ..Endpoint::default() }));
            Catalog(
                [(
                    "ns/web".into(),
                    Arc::new(Service { endpoints: endpoints.collect(), ..Service::default() }),
                )]
                .into(),
            )
        };
        let mut followed = catalog(0..20_000);
        let now = catalog(10_000..25_000);
        for services in followed.clone().advance_to(&now) {
            let message = crate::v1::FollowResponse { services, ..Default::default() };
            assert!(prost::Message::encoded_len(&message) < batch::MAX_MESSAGE_BYTES / 2);
            message.services.into_iter().for_each(|change| followed.apply(change));
        }
        assert!(followed == now);
    }

    #[test]
    fn one_new_endpoint_is_all_that_is_sent() {
        let catalog = |count: u8| {
            let web = service(true, (0..count).map(|pod| (pod, pod)));
            Catalog([("ns/web".into(), web), ("ns/db".into(), service(true, [(9, 9)]))].into())
        };
        let changes = catalog(101).changes_since(&catalog(100));
        let put = service(true, [(100, 100)]).endpoints.values().cloned().collect();
        assert_eq!(
            changes,
            [ServiceChange { service: "ns/web".into(), put, ..Default::default() }]
        );
    }
}
