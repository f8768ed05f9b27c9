//! What the proxy last knew of the mesh's addresses. It is kept in a file, so that calls to the
//! outside can go on, and calls into the mesh can be refused, while the proxy or its plane is away.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    fs, io,
    net::{IpAddr, SocketAddr},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use borough_config::PEER_ZONE;
use hickory_proto::{op::Message, rr::Name};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize, Serializer, ser::SerializeMap};

pub const FILE: &str = "mesh.json";

#[derive(Debug, Clone, Default, PartialEq, Hash, Serialize, Deserialize)]
pub struct MeshSnapshot {
    /// Of meshed Services.
    pub services: BTreeSet<IpAddr>,
    /// Of meshed pods.
    pub pods: BTreeSet<IpAddr>,
    /// Of the members' Services and endpoints that are not meshed.
    pub unmeshed: BTreeSet<IpAddr>,
    /// Those of them that only a Service with no selector lists, and that can be anyone's.
    #[serde(default)]
    pub foreign: BTreeSet<IpAddr>,
    /// The DNS zones of the members and of imported Services. A new name there may be meshed.
    pub zones: BTreeSet<String>,
    /// The cluster's own.
    pub nameservers: Vec<SocketAddr>,
}

/// Parses the file again only when it has been replaced.
pub struct SnapshotCache {
    folder: PathBuf,
    last: Mutex<Option<(Version, Arc<MeshSnapshot>)>>,
}

/// The file's inode, and when it was written.
type Version = (u64, SystemTime);

/// A JSON array that is written as its items come.
struct Streamed<I>(RefCell<I>);

impl<I: Iterator<Item = IpAddr>> Serialize for Streamed<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(&mut *self.0.borrow_mut())
    }
}

impl SnapshotCache {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, last: Mutex::default() }
    }

    pub fn read(&self) -> Option<Arc<MeshSnapshot>> {
        // The version is taken first, so that a snapshot is never older than the version it is kept under.
        let metadata = fs::metadata(self.folder.join(FILE)).ok()?;
        let version = (metadata.ino(), metadata.modified().ok()?);
        let mut last = self.last.lock();
        if last.as_ref().is_none_or(|(known, _)| *known != version) {
            *last = Some((version, Arc::new(MeshSnapshot::read(&self.folder)?)));
        }
        last.as_ref().map(|(_, snapshot)| snapshot.clone())
    }
}

impl MeshSnapshot {
    pub fn read(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder.join(FILE)).ok()?).ok()
    }

    /// Writes the file's content with further meshed addresses, which need never be in memory together.
    pub fn write_with(
        &self,
        more_services: impl Iterator<Item = IpAddr>,
        more_pods: impl Iterator<Item = IpAddr>,
        out: impl io::Write,
    ) -> io::Result<()> {
        let Self { services, pods, unmeshed, foreign, zones, nameservers } = self;
        let services = Streamed(services.iter().copied().chain(more_services).into());
        let pods = Streamed(pods.iter().copied().chain(more_pods).into());
        let mut serializer = serde_json::Serializer::new(out);
        let mut fields = serializer.serialize_map(None)?;
        fields.serialize_entry("services", &services)?;
        fields.serialize_entry("pods", &pods)?;
        fields.serialize_entry("unmeshed", unmeshed)?;
        fields.serialize_entry("foreign", foreign)?;
        fields.serialize_entry("zones", zones)?;
        fields.serialize_entry("nameservers", nameservers)?;
        Ok(fields.end()?)
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.services.contains(&address) || self.pods.contains(&address)
    }

    pub fn is_of_member(&self, address: IpAddr) -> bool {
        self.contains(address)
            || (self.unmeshed.contains(&address) && !self.foreign.contains(&address))
    }

    /// Whether this may be a meshed pod that has started since: it is new, and in their network.
    pub fn may_be_new_pod(&self, address: IpAddr) -> bool {
        let is_near = |pod: &IpAddr| match (pod, address) {
            (IpAddr::V4(pod), IpAddr::V4(other)) => pod.octets()[..2] == other.octets()[..2],
            (IpAddr::V6(pod), IpAddr::V6(other)) => pod.octets()[..6] == other.octets()[..6],
            _ => false,
        };
        !self.unmeshed.contains(&address) && self.pods.iter().any(is_near)
    }

    /// Whether an answer of the cluster's DNS could lead a program into the mesh in plaintext.
    pub fn withholds(&self, answer: &Message) -> bool {
        answer.answers.iter().any(|record| {
            record.data.ip_addr().is_some_and(|address| {
                self.contains(address)
                    || (self.has_zone_of(&record.name) && !self.unmeshed.contains(&address))
            })
        })
    }

    fn has_zone_of(&self, name: &Name) -> bool {
        let name = name.to_lowercase();
        // A resolver tries a peer's name under each suffix of its search path.
        let is_peers = name.iter().skip(3).any(|label| label == PEER_ZONE.as_bytes());
        let mut suffixes = (1..=name.num_labels()).map(|count| name.trim_to(count.into()));
        is_peers || suffixes.any(|suffix| self.zones.contains(&suffix.to_ascii()))
    }
}

#[cfg(test)]
mod tests {
    use hickory_proto::rr::{RData, Record};

    use super::*;

    fn snapshot() -> MeshSnapshot {
        MeshSnapshot {
            services: [[10, 96, 0, 9].into()].into(),
            pods: [[10, 244, 0, 9].into()].into(),
            unmeshed: [[10, 96, 0, 8].into(), [10, 244, 0, 8].into()].into(),
            zones: ["shop.svc.k8s.".to_owned()].into(),
            ..MeshSnapshot::default()
        }
    }

    #[test]
    fn an_answer_is_withheld_if_it_is_meshed_or_new_in_a_member() {
        for (name, address, is_withheld) in [
            ("alias.example.", "10.96.0.9", true),
            ("New.Shop.svc.k8s.", "10.96.0.77", true),
            ("api.bank.east.borough.corp.", "192.0.2.1", true),
            ("plain.shop.svc.k8s.", "10.96.0.8", false),
            ("db.other.svc.k8s.", "10.96.0.77", false),
            ("api.example.", "192.0.2.1", false),
        ] {
            let data = RData::A(address.parse::<std::net::Ipv4Addr>().unwrap().into());
            let mut answer = Message::query().into_response();
            answer.add_answer(Record::from_rdata(Name::from_ascii(name).unwrap(), 5, data));
            assert_eq!(snapshot().withholds(&answer), is_withheld, "{name}");
        }
    }

    #[test]
    fn the_file_is_parsed_again_only_when_it_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let put = |snapshot: &MeshSnapshot| {
            let draft = folder.path().join("draft");
            fs::write(&draft, serde_json::to_vec(snapshot).unwrap()).unwrap();
            fs::rename(draft, folder.path().join(FILE)).unwrap();
        };
        let cache = SnapshotCache::new(folder.path().into());
        assert_eq!(cache.read(), None);
        put(&MeshSnapshot::default());
        assert!(Arc::ptr_eq(&cache.read().unwrap(), &cache.read().unwrap()));
        put(&snapshot());
        assert_eq!(*cache.read().unwrap(), snapshot());
    }

    #[test]
    fn addresses_that_are_added_while_it_is_written_are_read_back() {
        let service = IpAddr::from([10, 96, 0, 10]);
        let pods = [[10, 244, 0, 9], [10, 244, 0, 10]].map(IpAddr::from);
        let mut expected = snapshot();
        expected.foreign.insert([10, 244, 0, 8].into());
        let mut bytes = Vec::new();
        expected.write_with([service].into_iter(), pods.into_iter(), &mut bytes).unwrap();
        expected.services.insert(service);
        expected.pods.extend(pods);
        assert_eq!(serde_json::from_slice::<MeshSnapshot>(&bytes).unwrap(), expected);
    }

    #[test]
    fn only_an_unknown_address_among_the_pods_may_be_a_new_one() {
        let may_be = |address: [u8; 4]| snapshot().may_be_new_pod(address.into());
        assert!(may_be([10, 244, 3, 1]));
        assert!(!may_be([10, 244, 0, 8]) && !may_be([10, 96, 0, 1]) && !may_be([192, 0, 2, 1]));
    }
}
