//! Reads the folder's manifests.

use std::{
    collections::HashMap,
    fs, io,
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
};

use borough_config::Namespace;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Folder, file_error};
use crate::error::ClusterError;

/// What each file held when it was last parsed. Every poll reads the files, and few parse them.
pub(super) type Cache = Mutex<HashMap<PathBuf, (Vec<u8>, Vec<Arc<Value>>)>>;

/// The objects in one namespace, and its own Namespace object.
#[derive(PartialEq)]
pub(super) struct Objects(Vec<Arc<Value>>);

impl Folder {
    pub(super) fn objects(&self, namespace: &Namespace) -> Result<Objects, ClusterError> {
        let files = self.files()?;
        let mut objects = Vec::new();
        let mut cache = self.parsed.lock().unwrap_or_else(PoisonError::into_inner);
        for (path, text) in files {
            let (seen, parsed) = cache.entry(path.clone()).or_default();
            if *seen != text {
                let documents: Vec<Value> =
                    serde_saphyr::from_slice_multiple(&text).map_err(|error| {
                        ClusterError::new(format!("parse {}", path.display()), error)
                    })?;
                *seen = text;
                *parsed = documents.into_iter().map(Arc::new).collect();
            }
            let is_here = |object: &&Arc<Value>| {
                let field = if object["kind"] == "Namespace" { "name" } else { "namespace" };
                object["metadata"][field] == namespace.as_str()
            };
            objects.extend(parsed.iter().filter(is_here).cloned());
        }
        Ok(Objects(objects))
    }

    pub(super) fn files(&self) -> Result<Vec<(PathBuf, Vec<u8>)>, ClusterError> {
        let dir = self.manifests_dir();
        let read = || -> io::Result<_> {
            fs::create_dir_all(&dir)?;
            let mut files = Vec::new();
            for entry in fs::read_dir(&dir)? {
                let path = entry?.path();
                if path.extension().is_some_and(|extension| extension == "yaml") {
                    files.push((path.clone(), fs::read(path)?));
                }
            }
            files.sort();
            Ok(files)
        };
        read().map_err(file_error("read", &dir))
    }
}

impl Objects {
    pub(super) fn of_kind<K>(&self) -> Result<Vec<K>, ClusterError>
    where
        K: k8s_openapi::Resource + DeserializeOwned,
    {
        let parse = |object: &Arc<Value>| {
            let action = || format!("read the {} {}", K::KIND, object["metadata"]["name"]);
            K::deserialize(&**object).map_err(|error| ClusterError::new(action(), error))
        };
        self.unparsed(K::KIND).into_iter().map(parse).collect()
    }

    pub(super) fn unparsed(&self, kind: &str) -> Vec<&Arc<Value>> {
        self.0.iter().filter(|object| object["kind"] == kind).collect()
    }
}
