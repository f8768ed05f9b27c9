//! A file system as a tar that depends on nothing but its entries.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use ring::digest::{SHA256, digest};
use tar::{Builder, EntryType, Header};

const PLAIN_TYPE: &str = "application/vnd.oci.image.layer.v1.tar";
const GZIP_TYPE: &str = "application/vnd.oci.image.layer.v1.tar+gzip";

/// Something at an absolute path. Root owns it, so the image's user cannot change it.
pub enum Entry<'a> {
    Program(&'a str, &'a [u8]),
    File(&'a str, &'a [u8]),
    /// A folder that anyone may write in.
    Scratch(&'a str),
}

pub struct Layer {
    pub bytes: Vec<u8>,
    pub media_type: &'static str,
    /// The SHA-256 of the tar before compression.
    pub diff_id: String,
}

impl Layer {
    pub fn plain(entries: &[Entry]) -> io::Result<Self> {
        let bytes = tar(entries)?;
        Ok(Self { diff_id: sha256(&bytes), bytes, media_type: PLAIN_TYPE })
    }

    pub fn gzipped(entries: &[Entry]) -> io::Result<Self> {
        let plain = Self::plain(entries)?;
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(&plain.bytes)?;
        Ok(Self { bytes: encoder.finish()?, media_type: GZIP_TYPE, diff_id: plain.diff_id })
    }
}

/// The entries and the folders above them, in order of path and with no times.
pub fn tar(entries: &[Entry]) -> io::Result<Vec<u8>> {
    let mut members = BTreeMap::new();
    for entry in entries {
        let (path, member) = match *entry {
            Entry::Program(path, bytes) => (path, (EntryType::Regular, 0o755, bytes)),
            Entry::File(path, bytes) => (path, (EntryType::Regular, 0o644, bytes)),
            Entry::Scratch(path) => (path, (EntryType::Directory, 0o1777, &[][..])),
        };
        let path = Path::new(path.trim_start_matches('/'));
        for folder in path.ancestors().skip(1).filter(|folder| !folder.as_os_str().is_empty()) {
            members.entry(folder).or_insert((EntryType::Directory, 0o755, &[][..]));
        }
        members.insert(path, member);
    }
    let mut builder = Builder::new(Vec::new());
    for (path, (kind, mode, bytes)) in members {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header.set_size(bytes.len() as u64);
        builder.append_data(&mut header, path, bytes)?;
    }
    builder.into_inner()
}

/// In lower-case hexadecimal.
pub fn sha256(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folders_come_before_their_files_and_root_owns_all() {
        let entries = [
            Entry::Program("/usr/bin/a", b"a"),
            Entry::Scratch("/tmp"),
            Entry::File("/usr/b", b""),
        ];
        let bytes = tar(&entries).unwrap();
        let mut listing = Vec::new();
        for member in tar::Archive::new(&bytes[..]).entries().unwrap() {
            let header = member.unwrap().header().clone();
            let stamp = (header.uid().unwrap(), header.gid().unwrap(), header.mtime().unwrap());
            assert_eq!(stamp, (0, 0, 0));
            let (mode, path) = (header.mode().unwrap(), header.path().unwrap());
            listing.push(format!("{mode:o} {}", path.display()));
        }
        assert_eq!(listing, ["1777 tmp", "755 usr", "644 usr/b", "755 usr/bin", "755 usr/bin/a"]);
    }

    #[test]
    fn hashes_keep_their_leading_zeros() {
        let known = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        assert_eq!(sha256(b"abc"), known);
    }
}
