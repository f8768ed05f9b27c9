//! The bytes in which a proxy keeps Services that it does not use. They never leave the process.

use std::{collections::HashMap, fmt, net::IpAddr};

use borough_api::v1::Endpoint;
use bytes::Buf;
use prost::Message;

const OWN_BYTES: &str = "this module wrote these bytes";

/// The place of a byte string in a [`Table`].
pub(super) type Id = u32;

/// Byte strings in one allocation.
#[derive(Debug, Default)]
pub(super) struct Table {
    bytes: Vec<u8>,
    ends: Vec<u32>,
}

/// Fills a [`Table`], and keeps equal strings once.
#[derive(Default)]
pub(super) struct Interner {
    pub(super) table: Table,
    ids: HashMap<Box<[u8]>, Id>,
}

/// A text, which takes few bytes if it is a UUID or an IP address in its usual spelling.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Text<'a> {
    Uuid(u128),
    Address(IpAddr),
    Other(&'a str),
}

/// What an endpoint has of its own. The rest is its *shape*, which many endpoints have in common.
#[derive(Clone, Copy)]
pub(super) struct PodRecord<'a> {
    pub(super) kind: PodKind,
    pub(super) uid: Text<'a>,
    pub(super) address: Text<'a>,
    pub(super) other_address: Text<'a>,
    /// The last segment of its SPIFFE ID.
    account: Text<'a>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PodKind {
    /// A meshed pod of the Service's namespace.
    Meshed,
    /// A meshed pod of another, which a Service with no selector names.
    MeshedElsewhere,
    /// A pod with no proxy.
    Plain,
    /// An address that a Service with no selector lists, and that can be anyone's. Or that of a pod on its
    /// node's network, which must not exempt the kubelet and every NodePort from an Egress.
    Listed,
}

impl Table {
    pub(super) fn get(&self, id: Id) -> &[u8] {
        let start = id.checked_sub(1).map_or(0, |before| self.ends[before as usize]);
        &self.bytes[start as usize..self.ends[id as usize] as usize]
    }

    pub(super) fn text(&self, id: Id) -> &str {
        str::from_utf8(self.get(id)).expect(OWN_BYTES)
    }

    pub(super) fn message<M: Message + Default>(&self, id: Id) -> M {
        M::decode(self.get(id)).expect(OWN_BYTES)
    }

    pub(super) fn pod(&self, id: Id) -> PodRecord<'_> {
        let mut bytes = self.get(id);
        let kind = PodKind::ALL[usize::from(bytes.get_u8())];
        let [uid, address, other_address, account] = [(); 4].map(|()| Text::read(&mut bytes));
        PodRecord { kind, uid, address, other_address, account }
    }

    pub(super) fn endpoint(&self, (pod, shape): (Id, Id)) -> Endpoint {
        let pod = self.pod(pod);
        let shape: Endpoint = self.message(shape);
        Endpoint {
            pod_uid: pod.uid.to_string(),
            address: pod.address.to_string(),
            other_address: pod.other_address.to_string(),
            spiffe_id: format!("{}{}", shape.spiffe_id, pod.account),
            ..shape
        }
    }

    pub(super) fn texts(&self, id: Id) -> impl Iterator<Item = Text<'_>> {
        let mut bytes = self.get(id);
        std::iter::from_fn(move || (!bytes.is_empty()).then(|| Text::read(&mut bytes)))
    }

    pub(super) fn pairs(&self, id: Id) -> impl Iterator<Item = (Id, Id)> {
        self.get(id).chunks_exact(8).map(|mut pair| (pair.get_u32(), pair.get_u32()))
    }

    #[cfg(test)]
    pub(super) fn size(&self) -> usize {
        self.bytes.capacity() + size_of::<u32>() * self.ends.capacity()
    }
}

impl Interner {
    pub(super) fn add(&mut self, bytes: &[u8]) -> Id {
        if let Some(id) = self.ids.get(bytes) {
            return *id;
        }
        let Table { bytes: all, ends } = &mut self.table;
        all.extend_from_slice(bytes);
        let id = ends.len() as Id;
        ends.push(all.len().try_into().expect("a plane sends a few MiB for one namespace"));
        self.ids.insert(bytes.into(), id);
        id
    }

    /// Returns its pod and its shape. `own_path` is in the SPIFFE IDs of the Service's namespace.
    pub(super) fn add_endpoint(&mut self, mut endpoint: Endpoint, own_path: &str) -> (Id, Id) {
        let mut pod = vec![PodKind::of(&endpoint, own_path) as u8];
        for field in [&mut endpoint.pod_uid, &mut endpoint.address, &mut endpoint.other_address] {
            Text::of(&std::mem::take(field)).write(&mut pod);
        }
        let account_start = endpoint.spiffe_id.rfind('/').map_or(0, |slash| slash + 1);
        Text::of(&endpoint.spiffe_id[account_start..]).write(&mut pod);
        endpoint.spiffe_id.truncate(account_start);
        (self.add(&pod), self.add(&endpoint.encode_to_vec()))
    }

    pub(super) fn add_texts(&mut self, texts: &[String]) -> Id {
        let mut bytes = Vec::new();
        for text in texts {
            Text::of(text).write(&mut bytes);
        }
        self.add(&bytes)
    }

    pub(super) fn add_pairs(&mut self, pairs: &[(Id, Id)]) -> Id {
        let ids = pairs.iter().flat_map(|&(first, second)| [first, second]);
        self.add(&Vec::from_iter(ids.flat_map(Id::to_be_bytes)))
    }

    /// It is copied, since shrinking in place would leave a gap behind each table in the heap.
    pub(super) fn finish(self) -> Table {
        drop(self.ids);
        Table { bytes: self.table.bytes.to_vec(), ends: self.table.ends.to_vec() }
    }
}

impl PodKind {
    const ALL: [Self; 4] = [Self::Meshed, Self::MeshedElsewhere, Self::Plain, Self::Listed];

    fn of(endpoint: &Endpoint, own_path: &str) -> Self {
        // This comes first, as a pod's author can make it look meshed.
        if endpoint.on_host_network {
            Self::Listed
        } else if endpoint.spiffe_id.contains(own_path) {
            Self::Meshed
        } else if !endpoint.spiffe_id.is_empty() {
            Self::MeshedElsewhere
        } else if endpoint.pod_uid == endpoint.address {
            Self::Listed
        } else {
            Self::Plain
        }
    }
}

impl PodRecord<'_> {
    pub(super) fn addresses(&self) -> impl Iterator<Item = IpAddr> + use<> {
        self.address.as_address().into_iter().chain(self.other_address.as_address())
    }
}

/// Each text begins with a number: one of these, or the length of any other text plus `OTHER`.
const UUID: usize = 0;
const IPV4: usize = 1;
const IPV6: usize = 2;
const OTHER: usize = 3;

impl<'a> Text<'a> {
    pub(super) fn of(text: &'a str) -> Self {
        let uuid = || u128::from_str_radix(&text.replace('-', ""), 16).ok().map(Self::Uuid);
        let short = if text.len() == 36 { uuid() } else { None };
        let short = short.or_else(|| text.parse().ok().map(Self::Address));
        short.filter(|short| short.to_string() == text).unwrap_or(Self::Other(text))
    }

    pub(super) fn as_address(self) -> Option<IpAddr> {
        match self {
            Self::Uuid(_) => None,
            Self::Address(address) => Some(address),
            Self::Other(text) => text.parse().ok(),
        }
    }

    fn write(self, out: &mut Vec<u8>) {
        let mut put = |number: usize, bytes: &[u8]| {
            prost::encode_length_delimiter(number, out).expect("a Vec has room");
            out.extend_from_slice(bytes);
        };
        match self {
            Self::Uuid(uuid) => put(UUID, &uuid.to_be_bytes()),
            Self::Address(IpAddr::V4(address)) => put(IPV4, &address.octets()),
            Self::Address(IpAddr::V6(address)) => put(IPV6, &address.octets()),
            Self::Other(text) => put(OTHER + text.len(), text.as_bytes()),
        }
    }

    fn read(bytes: &mut &'a [u8]) -> Self {
        match prost::decode_length_delimiter(&mut *bytes).expect(OWN_BYTES) {
            UUID => Self::Uuid(bytes.get_u128()),
            IPV4 => Self::Address(bytes.get_u32().to_be_bytes().into()),
            IPV6 => Self::Address(bytes.get_u128().to_be_bytes().into()),
            number => {
                let (text, rest) = bytes.split_at(number - OTHER);
                *bytes = rest;
                Self::Other(str::from_utf8(text).expect(OWN_BYTES))
            }
        }
    }
}

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Uuid(uuid) => {
                let hex = format!("{uuid:032x}");
                let groups = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]];
                f.write_str(&groups.join("-"))
            }
            Self::Address(address) => address.fmt(f),
            Self::Other(text) => f.write_str(text),
        }
    }
}
