//! Reads the folder's manifests.

use std::{fs, io, path::PathBuf};

use borough_config::Namespace;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Folder, file_error};
use crate::ClusterError;

/// The text of every manifest file, which is cheap to compare with an earlier reading.
#[derive(PartialEq)]
pub(super) struct Files(Vec<(PathBuf, Vec<u8>)>);

/// The objects of one namespace.
pub(super) struct Objects(Vec<Value>);

impl Folder {
    pub(super) fn files(&self) -> Result<Files, ClusterError> {
        let dir = self.manifests_dir();
        let read = || -> io::Result<Files> {
            fs::create_dir_all(&dir)?;
            let mut files = Vec::new();
            for entry in fs::read_dir(&dir)? {
                let path = entry?.path();
                if path.extension().is_some_and(|extension| extension == "yaml") {
                    files.push((path.clone(), fs::read(path)?));
                }
            }
            files.sort();
            Ok(Files(files))
        };
        read().map_err(file_error("read", &dir))
    }
}

impl Files {
    pub(super) fn objects(&self, namespace: &Namespace) -> Result<Objects, ClusterError> {
        let mut objects = Vec::new();
        for (path, text) in &self.0 {
            let documents: Vec<Value> = serde_saphyr::from_slice_multiple(text)
                .map_err(|error| ClusterError::new(format!("parse {}", path.display()), error))?;
            objects.extend(
                documents
                    .into_iter()
                    .filter(|object| object["metadata"]["namespace"] == namespace.as_str()),
            );
        }
        Ok(Objects(objects))
    }
}

impl Objects {
    pub(super) fn of_kind<K>(&self) -> Result<Vec<K>, ClusterError>
    where
        K: k8s_openapi::Resource + DeserializeOwned,
    {
        let parse = |object: &Value| {
            let action = || format!("read the {} {}", K::KIND, object["metadata"]["name"]);
            K::deserialize(object).map_err(|error| ClusterError::new(action(), error))
        };
        self.0.iter().filter(|object| object["kind"] == K::KIND).map(parse).collect()
    }
}
