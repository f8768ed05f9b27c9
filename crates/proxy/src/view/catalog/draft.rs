//! One namespace's Services while changes are applied to them. No Service is decoded for that.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use borough_api::{catalog::Service, v1::ServiceChange};
use prost::Message;

use super::{
    encoding::{Id, Interner, PodKind, Text},
    packed::{AddressIndex, Flags, Packed, Row},
};

pub(super) struct Draft {
    pub(super) namespace: Arc<str>,
    pub(super) digest: Option<Vec<u8>>,
    interner: Interner,
    services: BTreeMap<String, DraftService>,
}

struct DraftService {
    spec: Id,
    addresses: Id,
    endpoints: Vec<(Id, Id)>,
    flags: Flags,
    /// Kept while the Service does not change, so that its balancers see that it has not.
    decoded: Option<Arc<Service>>,
}

impl Draft {
    /// Copies only what `before` still refers to. What a change replaces thus goes with the next one.
    pub(super) fn of(namespace: &str, before: Option<&Packed>) -> Self {
        let mut interner = Interner::default();
        let mut services = BTreeMap::new();
        if let Some(Packed { table, rows, .. }) = before {
            for row in rows {
                let mut copy = |id| interner.add(table.get(id));
                let endpoints = table.pairs(row.endpoints);
                let service = DraftService {
                    endpoints: endpoints.map(|(pod, shape)| (copy(pod), copy(shape))).collect(),
                    spec: copy(row.spec),
                    addresses: copy(row.addresses),
                    flags: row.flags,
                    decoded: row.decoded.get().cloned(),
                };
                services.insert(table.text(row.key).to_owned(), service);
            }
        }
        Self { namespace: namespace.into(), digest: None, interner, services }
    }

    pub(super) fn apply(&mut self, change: ServiceChange) {
        let Self { namespace, digest, interner, services } = self;
        *digest = None;
        if change.removed {
            services.remove(&change.service);
            return;
        }
        let service = services.entry(change.service).or_insert_with(|| {
            let nothing = interner.add(&[]);
            DraftService {
                spec: nothing,
                addresses: nothing,
                endpoints: Vec::new(),
                flags: Flags::default(),
                decoded: None,
            }
        });
        service.decoded = None;
        if let Some(mut spec) = change.spec {
            service.flags = Flags::of(&spec);
            service.addresses = interner.add_texts(&std::mem::take(&mut spec.addresses));
            service.spec = interner.add(&spec.encode_to_vec());
        }
        for uid in &change.dropped {
            if let Ok(place) = service.place_of(Text::of(uid), interner) {
                service.endpoints.remove(place);
            }
        }
        let own_path = format!("/ns/{namespace}/sa/");
        for endpoint in change.put {
            let (pod, shape) = interner.add_endpoint(endpoint, &own_path);
            match service.place_of(interner.table.pod(pod).uid, interner) {
                Ok(place) => service.endpoints[place] = (pod, shape),
                Err(place) => service.endpoints.insert(place, (pod, shape)),
            }
        }
    }

    /// `None` if it has no Service.
    pub(super) fn finish(self) -> Option<Packed> {
        let Self { digest, mut interner, services, .. } = self;
        let rows = services.into_iter().map(|(key, service)| Row {
            key: interner.add(key.as_bytes()),
            spec: service.spec,
            addresses: service.addresses,
            endpoints: interner.add_pairs(&service.endpoints),
            flags: service.flags,
            decoded: service.decoded.map(OnceLock::from).unwrap_or_default(),
        });
        let rows = Box::<[Row]>::from_iter(rows);
        let table = interner.finish();

        // Imported Services are left out. A peer's addresses may be of another network, and a peer that
        // could list any address could divert any call.
        let own = || rows.iter().zip(0..).filter(|(row, _)| !row.flags.imported);
        let service_index = AddressIndex::of(own().flat_map(|(row, place)| {
            table.texts(row.addresses).filter_map(move |text| Some((text.as_address()?, place)))
        }));
        // A Service with no selector can name another member's pod, and must not get its dials. It can
        // list any address, and must not thereby exempt that from every member's Egress.
        let pods = own().flat_map(|(row, _)| table.pairs(row.endpoints));
        let pods = pods.map(|(id, _)| (id, table.pod(id)));
        let pod_index = AddressIndex::of(
            pods.filter(|(_, pod)| matches!(pod.kind, PodKind::Meshed | PodKind::Plain))
                .flat_map(|(id, pod)| pod.addresses().map(move |address| (address, id))),
        );
        (!rows.is_empty()).then_some(Packed { digest, table, rows, service_index, pod_index })
    }
}

impl DraftService {
    fn place_of(&self, uid: Text<'_>, interner: &Interner) -> Result<usize, usize> {
        self.endpoints.binary_search_by(|&(pod, _)| interner.table.pod(pod).uid.cmp(&uid))
    }
}
