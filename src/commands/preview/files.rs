//! The objects of the files and folders that were named.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use borough_manifest::preview::{self, Destination, MAX_OBJECTS, PairError};
use serde_json::Value;

use crate::input;

/// The extensions of the files that kubectl reads in a folder.
const EXTENSIONS: [&str; 3] = ["json", "yaml", "yml"];

#[derive(Default)]
pub struct Read {
    pub objects: Vec<Value>,
    /// What is wrong with the other objects.
    pub errors: Vec<String>,
}

pub fn read(paths: &[PathBuf], to: &Destination) -> Result<Read> {
    let mut read = Read::default();
    for path in paths {
        for file in files_of(path).with_context(|| format!("cannot read {}", path.display()))? {
            let (name, bytes) = input::read(&file)?;
            for object in preview::read(&bytes, SystemTime::now(), to)
                .unwrap_or_else(|error| vec![Err(error)])
            {
                match object {
                    Ok(object) => read.objects.push(object),
                    Err(error) => read.errors.push(format!("{name}: {error}")),
                }
            }
            ensure!(read.objects.len() <= MAX_OBJECTS, PairError::TooMany);
        }
    }
    borough_admin::errors::shorten(&mut read.errors);
    Ok(read)
}

fn files_of(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
    let mut files = entries.collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| {
        file.is_file()
            && file.extension().is_some_and(|own| EXTENSIONS.iter().any(|known| own == *known))
    });
    files.sort();
    Ok(files)
}
