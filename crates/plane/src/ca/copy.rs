//! The copy of the CA, in a Secret that outlasts the deletion of the install.

use std::{
    cmp::Ordering,
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_cluster::{CaStore, ClusterError};
use borough_config::{PlaneRef, Role};
use borough_pki::Authority;

/// How soon a copy that someone has changed or deleted is noticed.
const RECHECK_INTERVAL: Duration = Duration::from_secs(20);

pub(super) struct CaCopy {
    name: String,
    store: Arc<dyn CaStore>,
    /// The document that the copy last had in common with the CA's Secret, and when.
    matched: Option<(Vec<u8>, SystemTime)>,
    error: Option<String>,
}

impl CaCopy {
    pub(super) fn new(plane: &PlaneRef, store: Arc<dyn CaStore>) -> Self {
        Self { name: plane.copy_name(Role::Ca), store, matched: None, error: None }
    }

    /// Why the copy is not up to date.
    pub(super) fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    /// `None` if the copy is missing or empty.
    pub(super) async fn read(&self) -> Result<Option<Vec<u8>>, ClusterError> {
        Ok(self.store.read_ca_copy().await?.and_then(|copy| copy.ca))
    }

    /// Whether `copied` is a later CA than `known`, which was read from `document`.
    pub(super) fn is_later(&self, copied: &[u8], known: &Authority, document: &[u8]) -> bool {
        let Ok(copied) = Authority::from_stored(copied) else { return false };
        match copied.root_set().sequence.cmp(&known.root_set().sequence) {
            Ordering::Greater => true,
            Ordering::Less => false,
            // The sequence counts only changes of the roots. A copy that has held `document` has
            // moved on from it since, as by a revocation.
            Ordering::Equal => self.has_held(document),
        }
    }

    fn has_held(&self, document: &[u8]) -> bool {
        self.matched.as_ref().is_some_and(|(matched, _)| matched == document)
    }

    /// Makes the copy hold `document`, which must be the valid CA that the CA's Secret holds.
    pub(super) async fn update(&mut self, document: &[u8], may_write: bool, now: SystemTime) {
        let is_recent = self.matched.as_ref().is_some_and(|(_, checked)| {
            now.duration_since(*checked).is_ok_and(|age| age < RECHECK_INTERVAL)
        });
        if self.error.is_none() && is_recent && self.has_held(document) {
            return;
        }
        let outcome = self.try_update(document, may_write).await;
        if outcome == Ok(true) {
            self.matched = Some((document.to_vec(), now));
        }
        self.error = outcome.err();
    }

    /// Returns whether the copy now holds `document`.
    async fn try_update(&self, document: &[u8], may_write: bool) -> Result<bool, String> {
        let name = &self.name;
        let copy = self.store.read_ca_copy().await.map_err(|error| error.to_string())?;
        let copy = copy.ok_or_else(|| format!("the Secret {name} does not exist"))?;
        if copy.ca.as_deref() == Some(document) {
            return Ok(true);
        }
        let held = copy.ca.as_deref().map(Authority::from_stored);
        if matches!(held, Some(Err(error)) if error.is_later_version()) {
            return Err(format!(
                "the Secret {name} holds a later release's CA, and is left as it is until you delete it"
            ));
        }
        if !may_write {
            return copy.ca.map(|_| false).ok_or_else(|| format!("the Secret {name} is empty"));
        }
        // Another replica may have stored and copied a later CA since `document` was read. So the
        // Secret is read again after the copy, and the write fails if the copy has changed since.
        let secret = self.store.read_ca().await.map_err(|error| error.to_string())?;
        if secret.is_some_and(|secret| secret.ca.is_some_and(|stored| stored != document)) {
            return Ok(false);
        }
        self.store.write_ca_copy(&copy, document).await.map_err(|error| error.to_string())
    }
}
