//! Decides which Federations are in force, and with which roots.

use std::{collections::BTreeSet, time::SystemTime};

use borough_config::{
    TrustDomain,
    document::{Document, FederationSpec, Flaw, Kind},
};
use borough_manifest::roots_of;

use crate::{
    documents::{Records, Rules, Source},
    limits::MAX_PEERS,
    state::{PeerRecord, fingerprints},
};

/// A rejected Federation keeps its last valid version, and with that its hold on its trust domain.
pub(super) struct FederationRules<'a> {
    pub(super) own_domain: &'a TrustDomain,
    pub(super) now: SystemTime,
}

impl Rules for FederationRules<'_> {
    const KIND: Kind = Kind::Federation;
    type Record = PeerRecord;

    /// The plane may have been installed again under the trust domain of a former peer.
    fn keeps(&self, record: &PeerRecord) -> bool {
        record.spec.trust_domain != *self.own_domain
    }

    fn accept(
        &mut self,
        source: &Source,
        last_valid: Option<&PeerRecord>,
        records: &Records<PeerRecord>,
    ) -> Result<PeerRecord, Flaw> {
        let Document::Federation(federation) = source.parse()? else {
            return Err(source.wrong_kind());
        };
        let name = &federation.metadata.name;
        let spec = &federation.spec;
        spec.check_against(self.own_domain)?;
        let holder = records.iter().find(|(other, record)| {
            *other != name && record.spec.trust_domain == spec.trust_domain
        });
        if let Some((holder, _)) = holder {
            return Err(spec.taken_by(holder));
        }
        if let Some(earlier) = last_valid {
            spec.check_replaces(name, &earlier.spec)?;
        } else if records.len() >= MAX_PEERS {
            return Err(Flaw::new(&[], format!("a plane can have {MAX_PEERS} Federations")));
        }

        let roots = roots_of(&spec.trust_domain, &spec.roots)?;
        let spec = FederationSpec { roots: roots.to_bundle(), ..spec.clone() };
        if let Some(earlier) = last_valid.filter(|earlier| earlier.has_seen(&roots)) {
            let absent = &earlier.absent & &spec.namespaces;
            return Ok(PeerRecord { absent, spec, ..earlier.clone() });
        }

        // The admin has given roots that were not known, so following starts again from them.
        roots.check_expiry(self.now).map_err(|error| Flaw::new(&["spec", "roots"], error))?;
        let lineage = fingerprints(&roots).next().unwrap_or_default();
        Ok(PeerRecord {
            config_map_uid: source.config_map.uid.clone(),
            spec,
            followed: None,
            superseded: Vec::new(),
            absent: BTreeSet::new(),
            lineage,
            disowned: false,
            revoked: last_valid.map(|earlier| earlier.revoked.clone()).unwrap_or_default(),
            epochs: last_valid.map(|earlier| earlier.epochs.clone()).unwrap_or_default(),
            siblings: last_valid.map(|earlier| earlier.siblings.clone()).unwrap_or_default(),
            members: last_valid.map(|earlier| earlier.members.clone()).unwrap_or_default(),
        })
    }
}
