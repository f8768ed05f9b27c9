//! One namespace's Services as bytes, with indexes by key and by address.

use std::{
    net::IpAddr,
    sync::{Arc, OnceLock},
};

use borough_api::{catalog::Service, v1::ServiceSpec};

use super::encoding::{Id, PodRecord, Table};

#[derive(Debug)]
pub(super) struct Packed {
    /// What the plane calls this state. `None` if it has not said, or the proxy has changed it.
    pub(super) digest: Option<Vec<u8>>,
    pub(super) table: Table,
    /// In the order of their keys.
    pub(super) rows: Box<[Row]>,
    /// Leads from a cluster address to a place in `rows`.
    pub(super) service_index: AddressIndex,
    /// Leads to the record of one of the namespace's own pods.
    pub(super) pod_index: AddressIndex,
}

#[derive(Debug)]
pub(super) struct Row {
    pub(super) key: Id,
    /// Without the addresses, and so the same for many Services.
    pub(super) spec: Id,
    pub(super) addresses: Id,
    /// The pod and the shape of each, in the order of their UIDs.
    pub(super) endpoints: Id,
    pub(super) flags: Flags,
    /// Set once the proxy uses the Service.
    pub(super) decoded: OnceLock<Arc<Service>>,
}

/// What is asked of every Service's spec, and can be read without decoding it.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Flags {
    pub(crate) capture: bool,
    pub(crate) by_address: bool,
    pub(crate) headless: bool,
    pub(crate) imported: bool,
    pub(crate) has_routes: bool,
}

/// Holds 32 bits of each address. For IPv6 a hit may thus be another address's, and has to be checked.
#[derive(Debug)]
pub(super) struct AddressIndex(Box<[(u32, u32)]>);

impl Packed {
    pub(super) fn row(&self, key: &str) -> Option<&Row> {
        let place = self.rows.binary_search_by(|row| self.table.get(row.key).cmp(key.as_bytes()));
        Some(&self.rows[place.ok()?])
    }

    pub(super) fn cluster_addresses(&self, row: &Row) -> impl Iterator<Item = IpAddr> + use<'_> {
        self.table.texts(row.addresses).filter_map(|text| text.as_address())
    }

    /// The Services that have this cluster address.
    pub(super) fn rows_at(&self, address: IpAddr) -> impl Iterator<Item = &Row> {
        let rows = self.service_index.get(address).map(|place| &self.rows[place as usize]);
        rows.filter(move |row| self.cluster_addresses(row).any(|own| own == address))
    }

    pub(super) fn pods_at(&self, address: IpAddr) -> impl Iterator<Item = (Id, PodRecord<'_>)> {
        let pods = self.pod_index.get(address).map(|id| (id, self.table.pod(id)));
        pods.filter(move |(_, pod)| pod.addresses().any(|own| own == address))
    }

    /// Each address of each of the namespace's own pods.
    pub(super) fn pod_addresses(&self) -> impl Iterator<Item = (IpAddr, PodRecord<'_>)> {
        self.pod_index.0.iter().flat_map(|&(hash, id)| {
            let pod = self.table.pod(id);
            let addresses = pod.addresses().filter(move |address| fold(*address) == hash);
            addresses.map(move |address| (address, pod))
        })
    }

    #[cfg(test)]
    pub(super) fn size(&self) -> usize {
        let indexes = size_of_val(&*self.service_index.0) + size_of_val(&*self.pod_index.0);
        size_of::<Self>() + self.table.size() + size_of_val(&*self.rows) + indexes
    }
}

impl Flags {
    pub(super) fn of(spec: &ServiceSpec) -> Self {
        Self {
            capture: spec.capture,
            by_address: spec.by_address,
            headless: spec.headless,
            imported: spec.imported,
            has_routes: spec.routes.is_some(),
        }
    }
}

impl AddressIndex {
    pub(super) fn of(entries: impl Iterator<Item = (IpAddr, u32)>) -> Self {
        let mut entries = Vec::from_iter(entries.map(|(address, place)| (fold(address), place)));
        entries.sort_unstable();
        entries.dedup();
        Self(entries.as_slice().into())
    }

    fn get(&self, address: IpAddr) -> impl Iterator<Item = u32> {
        let hash = fold(address);
        let from_first = &self.0[self.0.partition_point(|(other, _)| *other < hash)..];
        from_first.iter().take_while(move |(other, _)| *other == hash).map(|(_, place)| *place)
    }
}

fn fold(address: IpAddr) -> u32 {
    match address {
        IpAddr::V4(address) => address.to_bits(),
        IpAddr::V6(address) => {
            let words = [0, 32, 64, 96].map(|shift| (address.to_bits() >> shift) as u32);
            words.into_iter().fold(0, |hash, word| hash ^ word)
        }
    }
}
