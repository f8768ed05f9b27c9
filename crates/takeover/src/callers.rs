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
const SLOT_BYTES: usize = 2 * ADDRESS_BYTES + 4;

pub struct CallerTable(pub File);

/// The ends of a call, as they would be with no proxy between them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ends {
    pub caller: SocketAddr,
    pub local: SocketAddr,
}

impl CallerTable {
    pub fn put(&self, source_port: u16, ends: Ends) -> io::Result<()> {
        let mut slot = [0; SLOT_BYTES];
        let (addresses, sum) = slot.split_at_mut(2 * ADDRESS_BYTES);
        for (bytes, address) in addresses.chunks_mut(ADDRESS_BYTES).zip([ends.caller, ends.local]) {
            let ip = match address.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            };
            bytes[..16].copy_from_slice(&ip.octets());
            bytes[16..].copy_from_slice(&address.port().to_be_bytes());
        }
        sum.copy_from_slice(&checksum(addresses));
        self.0.write_all_at(&slot, offset(source_port))
    }

    /// The slot may be another connection's by now.
    pub fn remove(&self, source_port: u16, ends: Ends) -> io::Result<()> {
        if self.get(source_port, ends.local.port()) != Some(ends) {
            return Ok(());
        }
        self.0.write_all_at(&[0; SLOT_BYTES], offset(source_port))
    }

    /// `None` too while the slot is half written.
    pub fn get(&self, source_port: u16, app_port: u16) -> Option<Ends> {
        let mut slot = [0; SLOT_BYTES];
        self.0.read_exact_at(&mut slot, offset(source_port)).ok()?;
        let (addresses, sum) = slot.split_at(2 * ADDRESS_BYTES);
        let read = |bytes: &[u8]| {
            let (ip, port) = bytes.split_first_chunk::<16>()?;
            let port = u16::from_be_bytes(*port.first_chunk()?);
            Some(SocketAddr::new(Ipv6Addr::from(*ip).to_canonical(), port))
        };
        let ends = Ends { caller: read(addresses)?, local: read(&addresses[ADDRESS_BYTES..])? };
        (sum == checksum(addresses) && ends.local.port() == app_port).then_some(ends)
    }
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

    #[test]
    fn a_caller_is_found_by_both_ports_until_it_is_removed() {
        let table = CallerTable(tempfile::tempfile().unwrap());
        for ends in [ends("10.0.0.7:4000", "10.0.0.1:80"), ends("[fd00::7]:4000", "[fd00::1]:80")] {
            table.put(65535, ends).unwrap();
            assert_eq!(table.get(65535, 80), Some(ends));
            assert_eq!([table.get(65535, 81), table.get(65534, 80)], [None; 2]);
            table.remove(65535, ends).unwrap();
            assert_eq!(table.get(65535, 80), None);
        }
    }

    #[test]
    fn the_end_of_one_connection_leaves_another_with_the_same_source_port() {
        let table = CallerTable(tempfile::tempfile().unwrap());
        let first = ends("10.0.0.7:1", "10.0.0.1:80");
        let second = ends("10.0.0.8:1", "10.0.0.1:81");
        table.put(9, first).unwrap();
        table.put(9, second).unwrap();
        table.remove(9, first).unwrap();
        assert_eq!(table.get(9, 81), Some(second));
    }

    #[test]
    fn a_half_written_slot_names_nobody() {
        let table = CallerTable(tempfile::tempfile().unwrap());
        table.put(0, ends("10.0.0.7:1", "10.0.0.1:80")).unwrap();
        table.0.write_all_at(&[0; 4], 12).unwrap();
        assert_eq!(table.get(0, 80), None);
    }
}
