//! Gives each meshed name a loopback address for the life of the pod.
//!
//! An address is never given to a second name, since apps cache answers for longer than they
//! should. The book is a file with one name to a line, and the line's number is the address. A
//! line that is a name and `@` says that the name has stood for a peer's Service.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    net::Ipv4Addr,
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
};

use ipnet::Ipv4Net;

const FILE: &str = "addresses";

pub(super) struct AddressBook {
    file: File,
    /// The bytes of the file that are whole lines.
    length: u64,
    range: Ipv4Net,
    assigned: BTreeMap<Arc<str>, Ipv4Addr>,
    names: BTreeMap<Ipv4Addr, Arc<str>>,
}

impl AddressBook {
    pub(super) fn open(state_dir: &Path, range: Ipv4Net) -> io::Result<Self> {
        let path = state_dir.join(FILE);
        let named = |error: io::Error| {
            io::Error::new(error.kind(), format!("cannot open {}: {error}", path.display()))
        };
        let file =
            File::options().write(true).create(true).truncate(false).open(&path).map_err(named)?;
        let text = fs::read_to_string(&path).map_err(named)?;
        // A line that a crash cut short was never answered with, and the next name overwrites it.
        let whole = &text[..text.rfind('\n').map_or(0, |end| end + 1)];
        let assigned = whole
            .lines()
            .enumerate()
            .filter_map(|(index, name)| Some((name.into(), nth(range, index)?)));
        let assigned: BTreeMap<Arc<str>, _> = assigned.collect();
        let names = assigned.iter().map(|(name, address)| (*address, name.clone())).collect();
        Ok(Self { file, length: whole.len() as u64, range, assigned, names })
    }

    pub(super) fn name_at(&self, address: Ipv4Addr) -> Option<&str> {
        self.names.get(&address).map(|name| &**name).filter(|name| !name.ends_with('@'))
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &Arc<str>> {
        self.assigned.keys().filter(|name| !name.ends_with('@'))
    }

    pub(super) fn imported(&self) -> impl Iterator<Item = &str> {
        self.assigned.keys().filter_map(|name| name.strip_suffix('@'))
    }

    pub(super) fn was_imported(&self, service: &str) -> bool {
        self.assigned.contains_key(format!("{service}@").as_str())
    }

    pub(super) fn note_imported(&mut self, service: &str) -> io::Result<()> {
        self.assign(&format!("{service}@").into()).map(drop)
    }

    pub(super) fn get(&self, service: &str) -> Option<Ipv4Addr> {
        self.assigned.get(service).copied()
    }

    pub(super) fn assign(&mut self, service: &Arc<str>) -> io::Result<Ipv4Addr> {
        if let Some(address) = self.get(service) {
            return Ok(address);
        }
        let address =
            nth(self.range, self.assigned.len()).ok_or_else(|| io::Error::other("none is left"))?;
        let line = format!("{service}\n");
        self.file.write_all_at(line.as_bytes(), self.length)?;
        self.length += line.len() as u64;
        self.assigned.insert(service.clone(), address);
        self.names.insert(address, service.clone());
        Ok(address)
    }
}

/// Skips addresses that end in 0 or 255, which some programs refuse.
fn nth(range: Ipv4Net, index: usize) -> Option<Ipv4Addr> {
    let offset = u32::try_from(index / 254 * 256 + index % 254 + 1).ok()?;
    Some(Ipv4Addr::from_bits(range.network().to_bits().checked_add(offset)?))
        .filter(|address| range.contains(address))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assign(dir: &Path, names: &[&str]) -> Vec<u8> {
        let mut book = AddressBook::open(dir, "127.128.0.0/9".parse().unwrap()).unwrap();
        names.iter().map(|&name| book.assign(&name.into()).unwrap().octets()[3]).collect()
    }

    #[test]
    fn a_name_keeps_its_address_through_a_restart_and_a_torn_write() {
        let dir = tempfile::tempdir().unwrap();
        assert_eq!(assign(dir.path(), &["a/web", "a/db", "a/web"]), [1, 2, 1]);
        fs::write(dir.path().join(FILE), "a/web\na/db\na/long-name-cut-sh").unwrap();
        assert_eq!(assign(dir.path(), &["a/new", "a/db"]), [3, 2]);
        assert_eq!(assign(dir.path(), &["a/next", "a/new", "a/web"]), [4, 3, 1]);
    }

    #[test]
    fn addresses_stay_in_the_range_and_off_its_edges() {
        let nth = |index| nth("127.1.0.0/23".parse().unwrap(), index).map(|a| a.to_string());
        assert_eq!(
            [253, 254, 508].map(nth),
            [Some("127.1.0.254".into()), Some("127.1.1.1".into()), None]
        );
    }
}
