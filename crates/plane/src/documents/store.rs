//! Keeps the last valid versions of documents in a ConfigMap, through restarts and across replicas.
//!
//! Every replica works out its own records and merges in what it reads. Only the elected writer
//! writes. The stored form is a JSON object: `version`, beside the fields of the [`Contents`].

#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, HashSet},
    sync::atomic::{AtomicBool, Ordering},
};

use borough_cluster::ClusterError;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::sync::watch;

use super::pipeline::Documents;

/// The records that one ConfigMap stores. Its serde form is a stored format.
pub(crate) trait Contents:
    Clone + Default + PartialEq + Serialize + DeserializeOwned
{
    /// Raise it when a record gains a field. An earlier release takes an unknown field for damage, and
    /// would replace the content after a rollback.
    const VERSION: u32;
    /// Whether the writer fills an empty ConfigMap even when there are no records.
    const IS_STORED_WHEN_EMPTY: bool;

    /// The oldest version that can hold these records. They are stored under it, so that an earlier
    /// release can read them for as long as no later feature is used.
    fn least_version(&self) -> u32 {
        Self::VERSION
    }

    /// Takes what the writer has changed from `before` to `stored`.
    fn merge(&mut self, before: &Self, stored: &Self);

    /// Takes the stored records that this replica lacks, of each ConfigMap whose ID `exists`.
    fn adopt(&mut self, stored: &Self, exists: &dyn Fn(&str) -> bool);
}

/// The ConfigMap behind a store.
#[async_trait::async_trait]
pub(crate) trait Storage: Sync {
    /// What is stored, in words for an error.
    fn describe(&self) -> String;

    /// Returns `None` while the ConfigMap is empty.
    async fn read(&self) -> Result<Option<Vec<u8>>, ClusterError>;

    /// Returns false, and writes nothing, if the content is no longer what was `read`.
    async fn write(&self, read: Option<&[u8]>, content: &str) -> Result<bool, ClusterError>;
}

#[derive(Default)]
pub(crate) struct LastValidStore<C> {
    /// This replica's own records, which are in force.
    current: watch::Sender<C>,
    /// The records that were last read or written.
    stored: watch::Sender<C>,
    has_loaded: AtomicBool,
    is_unreadable: AtomicBool,
    /// Counts the merges that have changed `current`.
    merges: watch::Sender<u64>,
    /// By ID, what was stored for each document when it was deleted, while that is still stored.
    deleted: Mutex<HashMap<String, C>>,
}

/// What [`LastValidStore::load`] found, which [`LastValidStore::save`] needs in order to write.
pub(crate) struct Loaded {
    bytes: Option<Vec<u8>>,
    error: Option<DecodeError>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum DecodeError {
    #[error("it is damaged at line {line}, column {column}")]
    Damaged { line: usize, column: usize },
    #[error("it has version {found}, and this release reads version {known}")]
    Version { found: u32, known: u32 },
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    contents: T,
}

impl<C: Contents> LastValidStore<C> {
    /// Starts from contents that the caller has read from the storage.
    pub(crate) fn with_stored(contents: C) -> Self {
        Self {
            current: watch::Sender::new(contents.clone()),
            stored: watch::Sender::new(contents),
            has_loaded: AtomicBool::new(true),
            is_unreadable: AtomicBool::new(false),
            merges: watch::Sender::new(0),
            deleted: Mutex::default(),
        }
    }

    pub(crate) fn current(&self) -> C {
        self.current.borrow().clone()
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<C> {
        self.current.subscribe()
    }

    pub(crate) fn subscribe_to_stored(&self) -> watch::Receiver<C> {
        self.stored.subscribe()
    }

    pub(crate) fn subscribe_to_merges(&self) -> watch::Receiver<u64> {
        self.merges.subscribe()
    }

    /// Whether the storage has been read at least once.
    pub(crate) fn has_loaded(&self) -> bool {
        self.has_loaded.load(Ordering::Relaxed)
    }

    /// Whether the last read found content that cannot be decoded. Having no stored record then does not
    /// mean that there is none.
    pub(crate) fn is_unreadable(&self) -> bool {
        self.is_unreadable.load(Ordering::Relaxed)
    }

    /// Whether the records in force are those that were last read or written.
    pub(crate) fn is_saved(&self) -> bool {
        *self.current.borrow() == *self.stored.borrow()
    }

    /// Changes the records. The change is in force at once, and the next [`Self::save`] stores it.
    pub(crate) fn change(&self, change: impl FnOnce(&mut C)) -> bool {
        self.current.send_if_modified(|contents| {
            let before = contents.clone();
            change(contents);
            *contents != before
        })
    }

    /// Takes the stored records of those `documents` that this replica sees for the first time.
    /// Call it before admitting them, so that a broken one finds its last valid version.
    pub(crate) fn adopt(&self, documents: &Documents) {
        let ids: HashSet<_> = documents.sources().map(|source| source.config_map.id()).collect();
        let stored = self.stored.borrow().clone();
        let mut deleted = self.deleted.lock();
        deleted.retain(|id, outdated| *outdated == records_of(&stored, id));
        let is_wanted = |id: &str| ids.contains(id) && !deleted.contains_key(id);
        self.change(|contents| contents.adopt(&stored, &is_wanted));
    }

    /// Keeps the stored version of a deleted document from coming back if its ID is used again before
    /// the writer has removed that version. A key of a ConfigMap has the same ID each time it is added.
    pub(crate) fn note_deleted(&self, id: &str) {
        let outdated = records_of(&*self.stored.borrow(), id);
        if outdated != C::default() {
            self.deleted.lock().insert(id.to_owned(), outdated);
        }
    }

    /// Reads the storage, and merges in what another replica has stored since the last read.
    /// Content that is missing or cannot be decoded changes no record.
    pub(crate) async fn load(&self, storage: &dyn Storage) -> Result<Loaded, ClusterError> {
        let bytes = storage.read().await?;
        let had_loaded = self.has_loaded.swap(true, Ordering::Relaxed);
        let decoded = bytes.as_deref().map(decode::<C>);
        self.is_unreadable.store(matches!(decoded, Some(Err(_))), Ordering::Relaxed);
        let stored = match decoded {
            Some(Ok(stored)) => stored,
            Some(Err(error)) => return Ok(Loaded { bytes, error: Some(error) }),
            None => return Ok(Loaded { bytes, error: None }),
        };
        // What the first read finds may be older than anything that this replica has seen itself.
        if had_loaded {
            let before = self.stored.borrow().clone();
            if self.change(|contents| contents.merge(&before, &stored)) {
                self.merges.send_modify(|merges| *merges += 1);
            }
        }
        self.stored.send_if_modified(|known| std::mem::replace(known, stored) != *known);
        Ok(Loaded { bytes, error: None })
    }

    /// Stores the records, if this replica `is_writer` and the storage holds anything else.
    ///
    /// Damaged content is replaced. A format that a later release wrote never is, and that is an
    /// error on every replica.
    pub(crate) async fn save(
        &self,
        storage: &dyn Storage,
        loaded: Loaded,
        is_writer: bool,
    ) -> Result<(), ClusterError> {
        let failure = |cause| ClusterError::new(format!("store {}", storage.describe()), cause);
        let current = self.current();
        let is_stored = match (&loaded.error, &loaded.bytes) {
            (Some(error @ DecodeError::Version { found, known }), _) if found > known => {
                return Err(failure(format!(
                    "{error}, so it is left as it is. Install the release that wrote it"
                )));
            }
            (Some(_), _) => false,
            (None, Some(_)) => self.is_saved(),
            (None, None) => !C::IS_STORED_WHEN_EMPTY && current == C::default(),
        };
        if is_stored || !is_writer {
            return Ok(());
        }
        // A writer that has lost its Lease meanwhile must not undo its successor's work.
        if !storage.write(loaded.bytes.as_deref(), &encode(&current)).await? {
            return Err(failure("it has just changed".into()));
        }
        self.stored.send_replace(current);
        Ok(())
    }
}

fn records_of<C: Contents>(contents: &C, id: &str) -> C {
    let mut records = C::default();
    records.adopt(contents, &|other| other == id);
    records
}

pub(crate) fn decode<C: Contents>(bytes: &[u8]) -> Result<C, DecodeError> {
    #[derive(Deserialize)]
    struct Anything {}

    let damaged = |error: serde_json::Error| DecodeError::Damaged {
        line: error.line(),
        column: error.column(),
    };
    let found = serde_json::from_slice::<Versioned<Anything>>(bytes).map_err(damaged)?.version;
    if !(1..=C::VERSION).contains(&found) {
        return Err(DecodeError::Version { found, known: C::VERSION });
    }
    Ok(serde_json::from_slice::<Versioned<C>>(bytes).map_err(damaged)?.contents)
}

fn encode<C: Contents>(contents: &C) -> String {
    serde_json::to_string(&Versioned { version: contents.least_version(), contents })
        .expect("the keys are text")
}
