//! What the members' Services say of an address. None of it counts as a use of a Service.

use std::{collections::BTreeSet, net::IpAddr};

use borough_api::v1::Endpoint;
use borough_config::ServiceKey;

use super::{Catalog, Entry, encoding::PodKind};

/// A Service that has some address: as its cluster address, or as the address of one of its meshed pods.
pub(crate) struct Holder<'a> {
    pub(crate) entry: Entry<'a>,
    /// `None` for a cluster address.
    pub(crate) endpoint: Option<Endpoint>,
}

/// Every address that a member's Service or endpoint has. The meshed ones are many, and are not copied.
pub(crate) struct MeshAddresses<'a> {
    catalog: &'a Catalog,
    /// Those that have a holder whose dials by address are not carried.
    left_out: BTreeSet<IpAddr>,
    /// Those of the endpoints that are dialled in plaintext.
    plain: BTreeSet<IpAddr>,
}

impl Catalog {
    /// Headless Services come first, as the app most likely got a pod's address from one.
    pub(crate) fn holders(&self, address: IpAddr) -> Vec<Holder<'_>> {
        let mut holders = Vec::new();
        for packed in self.namespaces.values() {
            for row in packed.rows_at(address) {
                holders.push(Holder { entry: self.entry_at(packed, row), endpoint: None });
            }
            for (id, _) in packed.pods_at(address).filter(|(_, pod)| pod.kind == PodKind::Meshed) {
                for entry in self.entries_of(packed).filter(|entry| !entry.flags().imported) {
                    let mut pairs = packed.table.pairs(entry.row.endpoints);
                    if let Some(pair) = pairs.find(|(pod, _)| *pod == id) {
                        holders.push(Holder { entry, endpoint: Some(packed.table.endpoint(pair)) });
                    }
                }
            }
        }
        holders.sort_by_key(|Holder { entry, .. }| {
            (entry.key().ends_with(ServiceKey::EVERY_POD), !entry.flags().headless)
        });
        holders
    }

    /// The Service whose cluster address this is.
    pub(crate) fn service_at(&self, address: IpAddr) -> Option<Entry<'_>> {
        let mut namespaces = self.namespaces.values();
        namespaces.find_map(|packed| Some(self.entry_at(packed, packed.rows_at(address).next()?)))
    }

    /// Whether a member's Service has this address, or a pod that the plane has told of.
    pub(crate) fn has_address(&self, address: IpAddr) -> bool {
        self.namespaces.values().any(|packed| {
            packed.rows_at(address).next().is_some() || packed.pods_at(address).next().is_some()
        })
    }

    /// The second address of the meshed pod that has this one.
    pub(crate) fn other_address_of(&self, address: IpAddr) -> Option<IpAddr> {
        let mut pods = self.namespaces.values().flat_map(|packed| packed.pods_at(address));
        let (_, pod) = pods.find(|(_, pod)| pod.kind == PodKind::Meshed)?;
        pod.other_address.as_address()
    }

    pub(crate) fn addresses(&self) -> MeshAddresses<'_> {
        let mut left_out = BTreeSet::new();
        let mut plain = BTreeSet::new();
        for Entry { packed, row, .. } in self.entries().filter(|entry| !entry.flags().imported) {
            if !row.flags.by_address {
                left_out.extend(packed.cluster_addresses(row));
            }
            for pod in packed.table.pairs(row.endpoints).map(|(id, _)| packed.table.pod(id)) {
                match pod.kind {
                    PodKind::Meshed if !row.flags.by_address => left_out.extend(pod.addresses()),
                    PodKind::Plain | PodKind::Listed => plain.extend(pod.addresses()),
                    PodKind::Meshed | PodKind::MeshedElsewhere => {}
                }
            }
        }
        MeshAddresses { catalog: self, left_out, plain }
    }
}

impl MeshAddresses<'_> {
    pub(crate) fn of_meshed_services(&self) -> impl Iterator<Item = IpAddr> {
        let own = self.catalog.entries().filter(|entry| !entry.flags().imported);
        let addresses = own.flat_map(|entry| entry.packed.cluster_addresses(entry.row));
        addresses.filter(|address| !self.left_out.contains(address))
    }

    pub(crate) fn of_meshed_pods(&self) -> impl Iterator<Item = IpAddr> {
        let pods = self.catalog.namespaces.values().flat_map(|packed| packed.pod_addresses());
        let meshed = pods.filter(|(_, pod)| pod.kind == PodKind::Meshed);
        meshed.map(|(address, _)| address).filter(|address| !self.left_out.contains(address))
    }

    pub(crate) fn unmeshed(&self) -> BTreeSet<IpAddr> {
        &self.left_out | &self.plain
    }
}
