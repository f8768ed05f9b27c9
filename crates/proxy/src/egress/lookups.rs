//! The names for which the pod has been given each address outside the mesh.
//!
//! Apps keep addresses for far longer than their TTL, so a name goes only to make room.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, Write},
    net::IpAddr,
    path::PathBuf,
};

use borough_config::HostName;
use borough_takeover::lookups::{self, FILE, Resolved};

use crate::files;

/// Of an address and a name.
const MAX_PAIRS: usize = 4096;
/// Room is made for many at once, as the whole file is written again.
const PAIRS_KEPT: usize = MAX_PAIRS / 4 * 3;
const MAX_NAMES_PER_ADDRESS: usize = 64;
const API_SERVER: &str = "kubernetes.default.svc";

pub(super) struct Lookups {
    folder: PathBuf,
    addresses: HashMap<IpAddr, Entry>,
    api_server: Option<IpAddr>,
    /// Grows with each use of an address.
    clock: u64,
    /// How many pairs the file has. Those that are gone from memory count too.
    pairs: usize,
    /// Whether the file has just what this proxy wrote. Only then is it safe to add lines to it.
    is_file_whole: bool,
}

#[derive(Default)]
struct Entry {
    /// The latest first.
    names: Vec<HostName>,
    last_used: u64,
}

impl Lookups {
    pub(super) fn restore(folder: PathBuf) -> Self {
        let stored = lookups::read(&folder);
        let mut table = Self {
            folder,
            addresses: HashMap::new(),
            api_server: None,
            clock: 0,
            pairs: 0,
            is_file_whole: false,
        };
        for (address, name) in stored {
            table.insert(address, &name);
        }
        table
    }

    /// Its clients look up no name, as the kubelet gives them this address. So it never makes room.
    pub(super) fn record_api_server(&mut self, address: IpAddr) {
        self.api_server = Some(address);
        let names = Vec::from_iter(API_SERVER.parse());
        self.record(&Resolved { names, addresses: vec![address] });
    }

    /// The latest first. A dial counts as a use, so that an address which the app has cached stays.
    pub(super) fn names_of(&mut self, address: IpAddr) -> &[HostName] {
        let Some(entry) = self.addresses.get_mut(&address) else { return &[] };
        self.clock += 1;
        entry.last_used = self.clock;
        &entry.names
    }

    pub(super) fn record(&mut self, Resolved { names, addresses }: &Resolved) {
        let mut new_lines = String::new();
        for &address in addresses {
            // The name that was asked goes in last, and so is the one that is shown.
            for name in names.iter().rev() {
                if self.insert(address, name) {
                    new_lines += &lookups::line(address, name);
                }
            }
        }
        if new_lines.is_empty() {
            return;
        }
        if self.pairs > MAX_PAIRS {
            self.make_room();
        }
        let stored = if self.is_file_whole { self.append(&new_lines) } else { self.rewrite() };
        self.is_file_whole = stored.is_ok();
        if let Err(error) = stored {
            tracing::error!(%error, "cannot record the pod's lookups");
        }
    }

    /// Returns whether the pair is new.
    fn insert(&mut self, address: IpAddr, name: &HostName) -> bool {
        self.clock += 1;
        let entry = self.addresses.entry(address).or_default();
        entry.last_used = self.clock;
        if let Some(index) = entry.names.iter().position(|known| known == name) {
            entry.names[..=index].rotate_right(1);
            return false;
        }
        entry.names.truncate(MAX_NAMES_PER_ADDRESS - 1);
        entry.names.insert(0, name.clone());
        self.pairs += 1;
        true
    }

    /// Keeps the addresses that were used last.
    fn make_room(&mut self) {
        if let Some(address) = self.api_server {
            self.names_of(address);
        }
        let mut by_use = Vec::from_iter(self.addresses.drain());
        by_use.sort_by_key(|(_, entry)| entry.last_used);
        self.pairs = 0;
        while let Some((address, entry)) = by_use.pop()
            && self.pairs + entry.names.len() <= PAIRS_KEPT
        {
            self.pairs += entry.names.len();
            self.addresses.insert(address, entry);
        }
        self.is_file_whole = false;
    }

    fn append(&self, lines: &str) -> io::Result<()> {
        File::options().append(true).open(self.folder.join(FILE))?.write_all(lines.as_bytes())
    }

    fn rewrite(&self) -> io::Result<()> {
        let mut by_use = Vec::from_iter(&self.addresses);
        by_use.sort_by_key(|(_, entry)| entry.last_used);
        let lines = by_use.into_iter().flat_map(|(address, entry)| {
            entry.names.iter().rev().map(|name| lookups::line(*address, name))
        });
        fs::create_dir_all(&self.folder)?;
        files::put(&self.folder.join(FILE), String::from_iter(lines).as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    fn address(number: usize) -> IpAddr {
        Ipv4Addr::from_bits(0xc612_0000 + number as u32).into()
    }

    fn record(table: &mut Lookups, number: usize, names: &[&str]) {
        let names = names.iter().map(|name| name.parse().unwrap()).collect();
        table.record(&Resolved { names, addresses: vec![address(number)] });
    }

    fn names(table: &mut Lookups, number: usize) -> String {
        Vec::from_iter(table.names_of(address(number)).iter().map(HostName::as_str)).join(" ")
    }

    #[test]
    fn the_name_that_was_last_asked_comes_first() {
        let folder = tempfile::tempdir().unwrap();
        let mut table = Lookups::restore(folder.path().into());
        record(&mut table, 1, &["a.test", "cdn.test"]);
        record(&mut table, 1, &["b.test", "cdn.test"]);
        assert_eq!(names(&mut table, 1), "b.test cdn.test a.test");
        record(&mut table, 1, &["a.test", "cdn.test"]);
        assert_eq!(names(&mut table, 1), "a.test cdn.test b.test");
    }

    #[test]
    fn names_outlive_a_restart_and_a_torn_write() {
        let folder = tempfile::tempdir().unwrap();
        let mut table = Lookups::restore(folder.path().into());
        record(&mut table, 1, &["a.test", "cdn.test"]);
        record(&mut table, 2, &["b.test"]);
        table.append(&format!("{} example.co", address(3))).unwrap();

        record(&mut Lookups::restore(folder.path().into()), 4, &["d.test"]);
        let mut table = Lookups::restore(folder.path().into());
        let all = [1, 2, 3, 4].map(|number| names(&mut table, number));
        assert_eq!(all, ["a.test cdn.test", "b.test", "", "d.test"]);
    }

    #[test]
    fn a_flood_of_lookups_pushes_out_only_addresses_that_are_not_dialled() {
        let folder = tempfile::tempdir().unwrap();
        let mut table = Lookups::restore(folder.path().into());
        record(&mut table, 0, &["dialled.test"]);
        record(&mut table, 1, &["idle.test"]);
        for number in 2..MAX_PAIRS + 100 {
            record(&mut table, number, &["flood.test"]);
            table.names_of(address(0));
        }
        let mut table = Lookups::restore(folder.path().into());
        assert_eq!([0, 1].map(|number| names(&mut table, number)), ["dialled.test", ""]);
        assert!(table.pairs <= MAX_PAIRS);
    }

    #[test]
    fn the_api_server_keeps_its_name_through_a_flood_of_lookups() {
        let folder = tempfile::tempdir().unwrap();
        let mut table = Lookups::restore(folder.path().into());
        table.record_api_server(address(0));
        for number in 1..MAX_PAIRS + 100 {
            record(&mut table, number, &["flood.test"]);
        }
        assert_eq!(names(&mut Lookups::restore(folder.path().into()), 0), API_SERVER);
    }

    #[test]
    fn many_names_of_one_address_fill_neither_memory_nor_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let mut table = Lookups::restore(folder.path().into());
        for number in 0..MAX_PAIRS + 100 {
            record(&mut table, 1, &[&format!("n{number}.test")]);
        }
        assert_eq!(table.names_of(address(1)).len(), MAX_NAMES_PER_ADDRESS);
        assert!(lookups::read(folder.path()).len() <= MAX_PAIRS);
    }
}
