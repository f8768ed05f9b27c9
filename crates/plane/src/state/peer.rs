//! The stored record of one Federation: its last valid version, and what its peer has said since.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::SystemTime,
};

use borough_config::{
    Epoch, Namespace, PeerName, Revocation, TrustDomain,
    document::{FederationSpec, SpiffeBundle},
};
use borough_pki::{CertificateDer, Roots};
use serde::{Deserialize, Serialize};

use crate::documents::{Record, Source};

const MAX_SUPERSEDED: usize = 32;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PeerRecord {
    pub(crate) config_map_uid: String,
    /// The last valid version.
    pub(crate) spec: FederationSpec,
    /// Roots that the peer has sent. They are trusted in place of the document's.
    pub(crate) followed: Option<SpiffeBundle>,
    /// The fingerprints of the roots that followed roots have replaced, the oldest first.
    pub(crate) superseded: Vec<String>,
    /// Listed namespaces that the peer says are not its members.
    pub(crate) absent: BTreeSet<Namespace>,
    /// The first root that the admin gave, from which the others were followed.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(crate) lineage: String,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) revoked: BTreeSet<Revocation>,
    /// The epochs of the peer's members.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) epochs: BTreeMap<Namespace, Epoch>,
    /// The peer has said that these roots are compromised.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) disowned: bool,
    /// The trust domains that the peer calls its siblings.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) siblings: BTreeSet<TrustDomain>,
    /// The peer's members, if it is a sibling and calls this plane one too.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) members: BTreeSet<Namespace>,
}

impl Record for PeerRecord {
    type Key = PeerName;

    fn key_of(source: &Source) -> Option<PeerName> {
        source.reference.name.parse().ok()
    }

    fn source_id(&self, _: &PeerName) -> String {
        self.config_map_uid.clone()
    }

    /// Takes the stored record, unless this replica has heard something from the peer itself since
    /// it last read the store.
    fn merge(&mut self, before: Option<&Self>, stored: &Self) {
        let is_untouched = match before {
            Some(before) => before == self,
            None => {
                self.followed.is_none()
                    && self.revoked.is_empty()
                    && self.epochs.is_empty()
                    && !self.disowned
            }
        };
        if is_untouched {
            self.clone_from(stored);
        }
    }
}

impl PeerRecord {
    /// The roots in force.
    pub(crate) fn roots(&self) -> Option<Roots> {
        Roots::of_bundle(
            &self.spec.trust_domain,
            self.followed.as_ref().unwrap_or(&self.spec.roots),
        )
        .ok()
    }

    /// The roots to trust: those in force that have not expired, or none if the peer has disowned
    /// them.
    pub(crate) fn anchors(&self, now: SystemTime) -> Vec<CertificateDer<'static>> {
        self.roots()
            .filter(|_| !self.disowned)
            .map(|roots| roots.unexpired(now))
            .unwrap_or_default()
    }

    /// Takes roots that the peer sent, if they are later than those in force. With the same roots it
    /// takes the JWT keys, since none are taken from the document.
    pub(crate) fn follow(&mut self, sent: &Roots) {
        let Some(current) = self.roots() else { return };
        let has_other_jwt_keys = current.has_same_roots(sent) && current != *sent;
        if sent.sequence <= current.sequence && !has_other_jwt_keys {
            return;
        }
        for fingerprint in fingerprints(&current) {
            self.superseded.retain(|known| *known != fingerprint);
            self.superseded.push(fingerprint);
        }
        let documents = Roots::of_bundle(&self.spec.trust_domain, &self.spec.roots);
        let documents: Vec<_> = documents.iter().flat_map(fingerprints).collect();
        while self.superseded.len() > MAX_SUPERSEDED
            && let Some(oldest) = self.superseded.iter().position(|root| !documents.contains(root))
        {
            self.superseded.remove(oldest);
        }
        self.followed = Some(sent.to_bundle());
    }

    /// Whether a document's roots are ones that this record has already seen. Any other root is a
    /// new decision by the admin, and following starts again from it.
    pub(crate) fn has_seen(&self, documents: &Roots) -> bool {
        let Some(current) = self.roots() else { return false };
        if self.followed.is_none() {
            return current == *documents;
        }
        let known = |fingerprint: String| {
            self.superseded.contains(&fingerprint)
                || fingerprints(&current).any(|known| known == fingerprint)
        };
        documents.sequence <= current.sequence && fingerprints(documents).all(known)
    }
}

pub(crate) fn fingerprints(roots: &Roots) -> impl Iterator<Item = String> {
    roots.iter().map(|root| root.fingerprint().to_string())
}
