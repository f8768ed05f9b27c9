//! Every Service of the plane, in little memory. One is decoded when the proxy first uses it.
//!
//! [`Catalog::get`] is what using a Service means: the plane is then asked to send its changes at once.
//! Code that looks at many Services reads their [`Entry`], which keeps nothing.

mod by_address;
mod draft;
mod encoding;
mod packed;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use borough_api::{
    catalog::{
        Service, Services,
        digest::{MAX_HELD_DIGESTS, MAX_SERVICES_IN_USE, key_hash},
        namespace_of,
    },
    v1::{Endpoint, NamespaceDigest, ServiceChange, ServiceSpec, ServicesInUse},
};
use parking_lot::Mutex;
use tokio::sync::Notify;

pub(crate) use self::by_address::{Holder, MeshAddresses};
use self::{
    draft::Draft,
    packed::{Flags, Packed, Row},
};

/// A clone shares the namespaces, and the record of what is in use.
#[derive(Debug, Clone, Default)]
pub(crate) struct Catalog {
    namespaces: BTreeMap<Arc<str>, Arc<Packed>>,
    usage: Arc<Usage>,
}

#[derive(Debug, Default)]
struct Usage {
    keys: Mutex<BTreeSet<String>>,
    has_grown: Notify,
}

/// One Service, as it is kept.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    packed: &'a Packed,
    row: &'a Row,
    usage: &'a Usage,
}

/// Changes a catalog. It is quick if the changes of each namespace come together.
pub(crate) struct Editor {
    catalog: Catalog,
    draft: Option<Draft>,
}

impl Catalog {
    pub(crate) fn get(&self, key: &str) -> Option<&Arc<Service>> {
        self.entry(key).map(Entry::service)
    }

    pub(crate) fn contains(&self, key: &str) -> bool {
        self.entry(key).is_some()
    }

    pub(crate) fn entry(&self, key: &str) -> Option<Entry<'_>> {
        let packed = self.namespaces.get(namespace_of(key))?;
        Some(self.entry_at(packed, packed.row(key)?))
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = Entry<'_>> + Clone {
        self.namespaces.values().flat_map(|packed| self.entries_of(packed))
    }

    /// Those whose keys begin with the namespace, which includes peers' Services.
    pub(crate) fn entries_in(&self, namespace: &str) -> impl Iterator<Item = Entry<'_>> + use<'_> {
        self.namespaces.get(namespace).into_iter().flat_map(|packed| self.entries_of(packed))
    }

    /// What a plane needs to know to send only what differs.
    pub(crate) fn digests(&self) -> Vec<Vec<u8>> {
        let digests = self.namespaces.values().filter_map(|packed| packed.digest.clone());
        digests.take(MAX_HELD_DIGESTS).collect()
    }

    pub(crate) fn has_digests(&self) -> bool {
        self.namespaces.values().any(|packed| packed.digest.is_some())
    }

    pub(crate) fn keep_only(&mut self, digests: &[Vec<u8>]) {
        self.namespaces
            .retain(|_, packed| packed.digest.as_ref().is_some_and(|own| digests.contains(own)));
    }

    /// `None` if they are too many to name. A Service counts from its first use until it is deleted.
    pub(crate) fn in_use(&self) -> Option<ServicesInUse> {
        let mut keys = self.usage.keys.lock();
        keys.retain(|key| self.contains(key));
        let hashes = keys.iter().map(|key| key_hash(key));
        (keys.len() <= MAX_SERVICES_IN_USE).then(|| ServicesInUse { key_hashes: hashes.collect() })
    }

    /// For one waiter. It returns at once if a Service has come into use since it last returned.
    pub(crate) async fn until_more_are_in_use(&self) {
        self.usage.has_grown.notified().await;
    }

    /// Drops each endpoint that `keeps` refuses. The namespaces that it shares with `checked` have none.
    pub(crate) fn retain_endpoints(&mut self, checked: &Self, keeps: impl Fn(&Endpoint) -> bool) {
        let mut editor = Editor::of(self.clone());
        for (namespace, packed) in &self.namespaces {
            if checked.namespaces.get(namespace).is_some_and(|other| Arc::ptr_eq(other, packed)) {
                continue;
            }
            for entry in self.entries_of(packed) {
                let refused = entry.endpoints().filter(|endpoint| !keeps(endpoint));
                let dropped = Vec::from_iter(refused.map(|endpoint| endpoint.pod_uid));
                if !dropped.is_empty() {
                    let service = entry.key().to_owned();
                    editor.apply(ServiceChange { service, dropped, ..ServiceChange::default() });
                }
            }
        }
        *self = editor.finish();
    }

    #[cfg(test)]
    pub(crate) fn insert(&mut self, key: &str, service: Service) {
        let mut editor = Editor::of(self.clone());
        editor.put(key, service.spec, service.endpoints.into_values().collect());
        *self = editor.finish();
    }

    #[cfg(test)]
    pub(crate) fn edit(&mut self, key: &str, edit: impl FnOnce(&mut Service)) {
        let mut service = self.entry(key).unwrap().decode();
        edit(&mut service);
        self.insert(key, service);
    }

    fn entries_of<'a>(&'a self, packed: &'a Packed) -> impl Iterator<Item = Entry<'a>> + Clone {
        packed.rows.iter().map(move |row| self.entry_at(packed, row))
    }

    fn entry_at<'a>(&'a self, packed: &'a Packed, row: &'a Row) -> Entry<'a> {
        Entry { packed, row, usage: &self.usage }
    }
}

impl Services for Catalog {
    fn get(&self, key: &str) -> Option<&Arc<Service>> {
        Catalog::get(self, key)
    }
}

impl<'a> Entry<'a> {
    pub(crate) fn key(self) -> &'a str {
        self.packed.table.text(self.row.key)
    }

    pub(crate) fn flags(self) -> Flags {
        self.row.flags
    }

    pub(crate) fn has_endpoints(self) -> bool {
        !self.packed.table.get(self.row.endpoints).is_empty()
    }

    pub(crate) fn spec(self) -> ServiceSpec {
        let table = &self.packed.table;
        let addresses = table.texts(self.row.addresses).map(|text| text.to_string()).collect();
        ServiceSpec { addresses, ..table.message(self.row.spec) }
    }

    pub(crate) fn endpoints(self) -> impl Iterator<Item = Endpoint> + use<'a> {
        let table = &self.packed.table;
        table.pairs(self.row.endpoints).map(|pair| table.endpoint(pair))
    }

    /// A copy, which does not count as a use.
    pub(crate) fn decode(self) -> Service {
        let endpoints = self.endpoints().map(|endpoint| (endpoint.pod_uid.clone(), endpoint));
        Service { spec: self.spec(), endpoints: endpoints.collect() }
    }

    /// The Service, which is in use from now on.
    pub(crate) fn service(self) -> &'a Arc<Service> {
        self.row.decoded.get_or_init(|| {
            if self.usage.keys.lock().insert(self.key().to_owned()) {
                self.usage.has_grown.notify_one();
            }
            Arc::new(self.decode())
        })
    }
}

impl Editor {
    pub(crate) fn of(catalog: Catalog) -> Self {
        Self { catalog, draft: None }
    }

    pub(crate) fn apply(&mut self, change: ServiceChange) {
        self.draft_of(namespace_of(&change.service)).apply(change);
    }

    /// Replaces the Service, or adds it.
    pub(crate) fn put(&mut self, key: &str, spec: ServiceSpec, endpoints: Vec<Endpoint>) {
        let blank = ServiceChange { service: key.to_owned(), ..ServiceChange::default() };
        self.apply(ServiceChange { removed: true, ..blank.clone() });
        self.apply(ServiceChange { spec: Some(spec), put: endpoints, ..blank });
    }

    pub(crate) fn set_digest(&mut self, NamespaceDigest { namespace, digest }: NamespaceDigest) {
        self.draft_of(&namespace).digest = Some(digest);
    }

    pub(crate) fn finish(mut self) -> Catalog {
        self.pack();
        self.catalog
    }

    fn draft_of(&mut self, namespace: &str) -> &mut Draft {
        if self.draft.as_ref().is_some_and(|draft| *draft.namespace != *namespace) {
            self.pack();
        }
        let before = self.catalog.namespaces.get(namespace).map(Arc::as_ref);
        self.draft.get_or_insert_with(|| Draft::of(namespace, before))
    }

    fn pack(&mut self) {
        let Some(draft) = self.draft.take() else { return };
        let namespace = draft.namespace.clone();
        match draft.finish() {
            Some(packed) => self.catalog.namespaces.insert(namespace, Arc::new(packed)),
            None => self.catalog.namespaces.remove(&namespace),
        };
    }
}
