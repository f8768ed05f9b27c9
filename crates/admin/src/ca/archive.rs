//! A backup's file: versioned JSON, in ASCII-armored age with a passphrase.

use std::{
    io::{Read, Write},
    iter,
    path::Path,
    time::SystemTime,
};

use age::{DecryptError, Decryptor, armor::ArmoredReader, scrypt, secrecy::SecretString};
use anyhow::{Context, Result, anyhow, ensure};
use borough_config::{PlaneRef, document::Document};
use borough_pki::Authority;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tempfile::NamedTempFile;

const VERSION: u32 = 1;
/// The logarithm of scrypt's cost, as the age program sets it: 256 MiB. The library's own choice
/// depends on this machine's speed, and a slower one might refuse it.
const WORK_FACTOR: u8 = 18;
const MAX_WORK_FACTOR: u8 = 20;

pub struct Archive {
    pub plane: PlaneRef,
    pub created: SystemTime,
    pub ca: Authority,
    pub documents: Vec<Document>,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    plane: String,
    created: String,
    ca: Value,
    documents: Vec<Value>,
}

impl Archive {
    pub fn new(
        plane: &PlaneRef,
        ca: &[u8],
        documents: Vec<Document>,
        created: SystemTime,
    ) -> Result<Self> {
        let ca = Authority::from_stored(ca).context("the CA cannot be used")?;
        Ok(Self { plane: plane.clone(), created, ca, documents })
    }

    pub fn seal(&self, passphrase: SecretString) -> Result<String> {
        let stored = Stored {
            version: VERSION,
            plane: self.plane.to_string(),
            created: humantime::format_rfc3339_seconds(self.created).to_string(),
            ca: serde_json::from_slice(&self.ca.to_stored())?,
            documents: self.documents.iter().map(Document::to_value).collect(),
        };
        let mut recipient = scrypt::Recipient::new(passphrase);
        recipient.set_work_factor(WORK_FACTOR);
        Ok(age::encrypt_and_armor(&recipient, &serde_json::to_vec_pretty(&stored)?)?)
    }

    /// The passphrase is asked for only once the file is known to need one.
    pub fn open(sealed: &[u8], passphrase: impl FnOnce() -> Result<SecretString>) -> Result<Self> {
        let plain = decrypt(sealed, passphrase)?;
        // serde would quote what it could not read.
        let not_a_backup = |_| anyhow!("it opens, but is not a backup of Borough's");
        let Versioned { version } = serde_json::from_slice(&plain).map_err(not_a_backup)?;
        ensure!(
            version == VERSION,
            "it has version {version}, and this release reads version {VERSION}; upgrade Borough"
        );
        let stored: Stored = serde_json::from_slice(&plain).map_err(not_a_backup)?;
        let documents = stored.documents.iter().map(Document::read).collect::<Result<_, _>>()?;
        let created = humantime::parse_rfc3339(&stored.created)?;
        Self::new(&stored.plane.parse()?, stored.ca.to_string().as_bytes(), documents, created)
    }
}

/// Writes a sealed backup to a new file, whole or not at all. Only its owner can read it.
pub fn write_new(path: &Path, text: &str) -> Result<()> {
    let mut file =
        NamedTempFile::new_in(std::path::absolute(path)?.parent().context("it is no file")?)?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist_noclobber(path).map_err(|failure| failure.error)?;
    Ok(())
}

fn decrypt(sealed: &[u8], passphrase: impl FnOnce() -> Result<SecretString>) -> Result<Vec<u8>> {
    // Armor is text, and a shell or an editor may have saved it anew.
    let (text, _, is_binary) = encoding_rs::UTF_8.decode(sealed);
    let sealed = if is_binary { sealed } else { text.trim_start().as_bytes() };
    let damaged = || anyhow!("it is damaged, cut short, or not what `borough ca backup` writes");
    let decryptor = Decryptor::new_buffered(ArmoredReader::new(sealed)).map_err(|_| damaged())?;
    ensure!(decryptor.is_scrypt(), "it is encrypted to a key, and not with a passphrase");
    let mut identity = scrypt::Identity::new(passphrase()?);
    identity.set_max_work_factor(MAX_WORK_FACTOR);
    let mut reader =
        decryptor.decrypt(iter::once(&identity as _)).map_err(|error| match error {
            DecryptError::DecryptionFailed => anyhow!("the passphrase is wrong"),
            DecryptError::ExcessiveWork { .. } => {
                anyhow!("its scrypt work factor is above {MAX_WORK_FACTOR}")
            }
            _ => damaged(),
        })?;
    let mut plain = Vec::new();
    reader.read_to_end(&mut plain).map_err(|_| damaged())?;
    Ok(plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A backup of the demo, as version 1 wrote it. Every later release must open it.
    const VERSION_1: &str = include_str!("backup-v1.age");
    const PASSPHRASE: &str = "a sample for the tests";

    fn open(sealed: &[u8], passphrase: &str) -> Result<Archive> {
        Archive::open(sealed, || Ok(passphrase.into()))
    }

    fn sealed_cheaply(plain: &str) -> Vec<u8> {
        let mut recipient = scrypt::Recipient::new(PASSPHRASE.into());
        recipient.set_work_factor(2);
        age::encrypt(&recipient, plain.as_bytes()).unwrap()
    }

    #[test]
    fn version_1_opens_whole_also_as_windows_saves_it() {
        let utf16 = format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"));
        let utf16: Vec<u8> = utf16.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for sealed in [VERSION_1.as_bytes(), &utf16] {
            let archive = open(sealed, PASSPHRASE).unwrap();
            assert_eq!(archive.plane.to_string(), "shop/main");
            assert_eq!(archive.ca.trust_domain().as_str(), "main.shop.borough");
            assert_eq!(Vec::from_iter(archive.documents.iter().map(Document::name)), ["bank"]);
        }
    }

    #[test]
    fn each_fault_of_a_file_has_its_own_error() {
        let mut costly = sealed_cheaply("{}");
        let factor = costly.windows(3).position(|bytes| bytes == b" 2\n").unwrap();
        costly.insert(factor + 1, b'4');
        for (sealed, passphrase, cause) in [
            (sealed_cheaply("{}"), "another", "passphrase is wrong"),
            (sealed_cheaply(r#"{"version": 2}"#), PASSPHRASE, "has version 2"),
            (sealed_cheaply(r#"{"version": 1, "plane": 1}"#), PASSPHRASE, "not a backup"),
            (VERSION_1.as_bytes()[..VERSION_1.len() / 2].to_vec(), PASSPHRASE, "cut short"),
            (costly, PASSPHRASE, "work factor"),
            (Vec::new(), PASSPHRASE, "damaged"),
        ] {
            let error = open(&sealed, passphrase).err().unwrap().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
