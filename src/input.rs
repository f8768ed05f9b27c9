//! A file that a command reads, or standard input.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result};
use borough_manifest::MAX_INPUT_BYTES;

/// Returns the input's name for messages, and its bytes.
pub fn read(path: &Path) -> Result<(String, Vec<u8>)> {
    let is_stdin = path.as_os_str() == "-";
    let name = if is_stdin { "standard input".to_owned() } else { path.display().to_string() };
    let read = || -> io::Result<Vec<u8>> {
        let source: Box<dyn Read> =
            if is_stdin { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let mut bytes = Vec::new();
        // One byte past the limit is enough for it to be refused.
        source.take(MAX_INPUT_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        Ok(bytes)
    };
    let bytes = read().with_context(|| format!("cannot read {name}"))?;
    Ok((name, bytes))
}

/// Like [`read`], as text: UTF-8, or UTF-16 with a byte order mark.
pub fn read_text(path: &Path) -> Result<(String, String)> {
    let (name, bytes) = read(path)?;
    Ok((name, encoding_rs::UTF_8.decode(&bytes).0.into_owned()))
}
