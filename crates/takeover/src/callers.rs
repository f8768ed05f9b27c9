//! Who is behind each connection that the proxy has open to its app.
//!
//! The proxy writes it to a file, at a place given by the connection's source port, and the launcher
//! reads it when the app accepts. A question and an answer for each connection would cost more, and
//! would make the app wait for a busy proxy.

use std::{
    fs::File,
    hash::{DefaultHasher, Hash, Hasher},
    io,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    os::unix::fs::FileExt,
};

pub const FILE: &str = "callers";

const ADDRESS_BYTES: usize = 18;
/// The caller's address, the one that it called, the one that the proxy dialled, and a checksum.
const SLOT_BYTES: usize = 3 * ADDRESS_BYTES + 4;

pub struct CallerTable(pub File);

/// The ends of a call, as they would be with no proxy between them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ends {
    pub caller: SocketAddr,
    pub local: SocketAddr,
}

/// A connection of the proxy's to its app. The kernel may give one source port to several at once, if
/// they go to different addresses. The table then has only the latest.
#[derive(Debug, Clone, Copy)]
pub struct AppDial {
    pub source_port: u16,
    pub app: SocketAddr,
}

impl CallerTable {
    pub fn put(&self, dial: AppDial, ends: Ends) -> io::Result<()> {
        let mut slot = [0; SLOT_BYTES];
        let (addresses, sum) = slot.split_at_mut(3 * ADDRESS_BYTES);
        addresses.copy_from_slice([ends.caller, ends.local, dial.app].map(encode).as_flattened());
        sum.copy_from_slice(&checksum(addresses));
        self.0.write_all_at(&slot, offset(dial.source_port))
    }

    /// The slot may be another connection's by now.
    pub fn remove(&self, dial: AppDial, ends: Ends) -> io::Result<()> {
        if self.get(dial) != Some(ends) {
            return Ok(());
        }
        self.0.write_all_at(&[0; SLOT_BYTES], offset(dial.source_port))
    }

    /// `None` too while the slot is half written.
    pub fn get(&self, dial: AppDial) -> Option<Ends> {
        let mut slot = [0; SLOT_BYTES];
        self.0.read_exact_at(&mut slot, offset(dial.source_port)).ok()?;
        let (addresses, sum) = slot.split_at(3 * ADDRESS_BYTES);
        let ends = Ends { caller: decode(addresses)?, local: decode(&addresses[ADDRESS_BYTES..])? };
        (addresses.ends_with(&encode(dial.app)) && sum == checksum(addresses)).then_some(ends)
    }
}

/// An IPv4 address has the same bytes whichever family of socket shows it.
fn encode(address: SocketAddr) -> [u8; ADDRESS_BYTES] {
    let ip = match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    let mut bytes = [0; ADDRESS_BYTES];
    bytes[..16].copy_from_slice(&ip.octets());
    bytes[16..].copy_from_slice(&address.port().to_be_bytes());
    bytes
}

fn decode(bytes: &[u8]) -> Option<SocketAddr> {
    let (ip, port) = bytes.split_first_chunk::<16>()?;
    let port = u16::from_be_bytes(*port.first_chunk()?);
    Some(SocketAddr::new(Ipv6Addr::from(*ip).to_canonical(), port))
}

fn offset(source_port: u16) -> u64 {
    u64::from(source_port) * SLOT_BYTES as u64
}

/// The kernel does not make a write atomic for a reader in another process.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    let mut hasher = DefaultHasher::new();
    bytes.hash(&mut hasher);
    (hasher.finish() as u32).to_ne_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ends(caller: &str, local: &str) -> Ends {
        Ends { caller: caller.parse().unwrap(), local: local.parse().unwrap() }
    }

    fn dial(source_port: u16, app: &str) -> AppDial {
        AppDial { source_port, app: app.parse().unwrap() }
    }

    #[test]
    fn a_caller_is_found_by_its_dial_until_it_is_removed() {
        let table = CallerTable(tempfile::tempfile().unwrap());
        let ours = dial(65535, "10.0.0.1:80");
        for ends in [ends("10.0.0.7:4000", "10.0.0.1:80"), ends("[fd00::7]:4000", "[fd00::1]:80")] {
            table.put(ours, ends).unwrap();
            assert_eq!(table.get(ours), Some(ends));
            assert_eq!(table.get(dial(65535, "[::ffff:10.0.0.1]:80")), Some(ends));
            assert_eq!(table.get(dial(65535, "10.0.0.1:81")), None);
            assert_eq!(table.get(dial(65534, "10.0.0.1:80")), None);
            table.remove(ours, ends).unwrap();
            assert_eq!(table.get(ours), None);
        }
    }

    #[test]
    fn two_dials_with_the_same_ports_neither_name_nor_remove_each_others_caller() {
        let table = CallerTable(tempfile::tempfile().unwrap());
        let first = ends("10.0.0.7:1", "10.0.0.1:80");
        let second = ends("[fd00::8]:1", "[fd00::1]:80");
        table.put(dial(9, "10.0.0.1:80"), first).unwrap();
        table.put(dial(9, "[::1]:80"), second).unwrap();
        assert_eq!(table.get(dial(9, "10.0.0.1:80")), None);
        table.remove(dial(9, "10.0.0.1:80"), first).unwrap();
        assert_eq!(table.get(dial(9, "[::1]:80")), Some(second));
    }

    #[test]
    fn a_half_written_slot_names_nobody() {
        let table = CallerTable(tempfile::tempfile().unwrap());
        table.put(dial(0, "10.0.0.1:80"), ends("10.0.0.7:1", "10.0.0.1:80")).unwrap();
        table.0.write_all_at(&[0; 4], 12).unwrap();
        assert_eq!(table.get(dial(0, "10.0.0.1:80")), None);
    }
}
