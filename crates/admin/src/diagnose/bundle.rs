//! The archive of a support bundle. All that goes in is scrubbed here.

use std::{
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use anyhow::{Context, Result, ensure};
use flate2::{Compression, write::GzEncoder};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::redact;

const FOLDER: &str = "borough-diagnose";

pub struct Bundle {
    path: PathBuf,
    archive: tar::Builder<GzEncoder<NamedTempFile>>,
    missing: Vec<String>,
}

impl Bundle {
    /// Only its owner can read the file, which appears whole or not at all.
    pub fn create(path: &Path) -> Result<Self> {
        ensure!(!path.exists(), "{} exists; name another file with --out", path.display());
        let folder =
            path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let file = NamedTempFile::new_in(folder)
            .with_context(|| format!("cannot write in {}", folder.display()))?;
        Ok(Self {
            path: path.into(),
            archive: tar::Builder::new(GzEncoder::new(file, Compression::default())),
            missing: Vec::new(),
        })
    }

    pub fn add_json(&mut self, file: &str, value: Result<Value>) -> Result<()> {
        self.add(file, value.map(|value| format!("{value:#}\n")))
    }

    pub fn add(&mut self, file: &str, text: Result<String>) -> Result<()> {
        let text = match text {
            Ok(text) => redact::scrub(&text),
            Err(error) => {
                self.note_missing(format!("{file}: {error:#}"));
                return Ok(());
            }
        };
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        let added =
            self.archive.append_data(&mut header, format!("{FOLDER}/{file}"), text.as_bytes());
        added.with_context(|| format!("cannot write {}", self.path.display()))
    }

    pub fn note_missing(&mut self, what: String) {
        self.missing.push(redact::scrub(&what));
    }

    /// Returns what could not be read.
    pub fn finish(mut self) -> Result<Vec<String>> {
        if !self.missing.is_empty() {
            self.add("missing.txt", Ok(self.missing.join("\n") + "\n"))?;
        }
        let finish =
            || anyhow::Ok(self.archive.into_inner()?.finish()?.persist_noclobber(&self.path)?);
        finish().with_context(|| format!("cannot write {}", self.path.display()))?;
        Ok(self.missing)
    }
}
