//! The documents that govern the plane: those of its own name, in its own namespace.

use std::sync::Arc;

use borough_cluster::model::ConfigMap;
use borough_config::{
    PlaneRef,
    document::{Document, DocumentRef, Flaw, Kind},
};

use tokio::sync::watch;

use crate::{Plane, directory};

/// Follows them.
pub(crate) struct Filed {
    plane: PlaneRef,
    directory: directory::Current,
    /// What another replica stored is judged against the documents again.
    merges: watch::Receiver<u64>,
    seen: Option<Vec<Arc<ConfigMap>>>,
}

/// One ConfigMap whose name gives it to this plane, and what it holds.
#[derive(Debug, Clone)]
pub(crate) struct Filing {
    pub(crate) config_map: Arc<ConfigMap>,
    pub(crate) kind: Kind,
    pub(crate) name: String,
    pub(crate) document: Result<Document, Flaw>,
}

/// What a controller made of a filing.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Verdict {
    pub(crate) config_map: Arc<ConfigMap>,
    pub(crate) rejection: Option<Rejection>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Rejection {
    pub(crate) cause: String,
    /// Its last valid version stays in force.
    pub(crate) keeps_earlier: bool,
}

impl Filed {
    pub(crate) fn of(plane: &Plane) -> Self {
        Self {
            plane: plane.config.plane.clone(),
            directory: plane.directory.subscribe(),
            merges: plane.ledger.subscribe_to_merges(),
            seen: None,
        }
    }

    /// The ConfigMaps that the last filings came from, and the Projects' rosters among them.
    pub(crate) fn config_maps(&self) -> &[Arc<ConfigMap>] {
        self.seen.as_deref().unwrap_or_default()
    }

    /// All of them, the oldest first, once they have been listed and then whenever one has changed.
    pub(crate) async fn next(&mut self) -> Vec<Filing> {
        loop {
            let directory = self.directory.borrow_and_update().clone();
            let home = directory.member(&self.plane.namespace).filter(|home| home.is_whole);
            if let Some(home) = home.filter(|home| self.seen.as_ref() != Some(&home.config_maps)) {
                self.seen = Some(home.config_maps.clone());
                return filings(&self.plane, &home.config_maps);
            }
            tokio::select! {
                _ = self.directory.changed() => {}
                _ = self.merges.changed() => self.seen = None,
            }
        }
    }
}

pub(crate) fn filings(plane: &PlaneRef, config_maps: &[Arc<ConfigMap>]) -> Vec<Filing> {
    let filing = |config_map: &Arc<ConfigMap>| {
        let carrier = DocumentRef::of_config_map(&config_map.name)
            .filter(|it| it.is_of(plane) && !it.kind.lives_in_member())?;
        let document = borough_manifest::read_carried(&carrier, config_map.document.as_deref());
        Some(Filing {
            config_map: config_map.clone(),
            kind: carrier.kind,
            name: carrier.name,
            document,
        })
    };
    let mut filings: Vec<_> = config_maps.iter().filter_map(filing).collect();
    filings.sort_by_key(|filing| filing.config_map.created);
    filings
}

impl Filing {
    pub(crate) fn verdict(&self, outcome: Result<(), Flaw>, keeps_earlier: bool) -> Verdict {
        let rejection =
            outcome.err().map(|flaw| Rejection { cause: flaw.to_string(), keeps_earlier });
        Verdict { config_map: self.config_map.clone(), rejection }
    }
}

#[cfg(test)]
pub(crate) mod fixtures {
    use super::*;

    /// `text`, in the ConfigMap `borough.shop.main.<name>`.
    pub(crate) fn filing(name: &str, uid: &str, text: &str) -> Filing {
        let (name, document) = (format!("borough.shop.main.{name}"), Some(text.to_owned()));
        let config_map = ConfigMap { name, uid: uid.to_owned(), document, ..ConfigMap::default() };
        filings(&"shop/main".parse().unwrap(), &[Arc::new(config_map)]).remove(0)
    }
}
