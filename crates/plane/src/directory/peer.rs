//! One federated plane, as far as it is trusted now.

use std::{collections::BTreeSet, time::SystemTime};

use borough_api::catalog::Catalog;
use borough_config::{
    Namespace, Revocation, ServiceKey, TrustDomain,
    document::{FederationSpec, Location},
};
use borough_pki::{CertificateDer, Roots};

use crate::ledger::PeerRecord;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Peer {
    pub(crate) spec: FederationSpec,
    /// The document's, or those that were followed from there.
    pub(crate) roots: Roots,
    /// Those of them that have not expired, or none if the peer has disowned them.
    pub(crate) anchors: Vec<CertificateDer<'static>>,
    /// The listed namespaces, less those that the peer says are not its members. Of a sibling that
    /// lists none, all its members.
    pub(crate) trusted: BTreeSet<Namespace>,
    /// Its Services in those namespaces, as `NAMESPACE/NAME`.
    pub(crate) imports: Catalog,
    pub(crate) disowned: bool,
    pub(crate) lineage: String,
    pub(crate) revoked: BTreeSet<Revocation>,
    /// The trust domains that it calls its siblings.
    pub(crate) siblings: BTreeSet<TrustDomain>,
}

impl Peer {
    pub(crate) fn new(
        record: PeerRecord,
        roots: Roots,
        mut imports: Catalog,
        now: SystemTime,
    ) -> Self {
        let anchors = record.anchors(now);
        let PeerRecord { spec, absent, disowned, lineage, revoked, siblings, members, .. } = record;
        let trusted = match spec.sibling {
            true if spec.namespaces.is_empty() => members,
            true => &spec.namespaces & &members,
            false => &spec.namespaces - &absent,
        };
        imports.0.retain(|key, _| {
            ServiceKey::split(key)
                .and_then(|key| key.namespace.parse().ok())
                .is_some_and(|it| trusted.contains(&it))
        });
        Self { spec, roots, anchors, trusted, imports, disowned, lineage, revoked, siblings }
    }

    /// Each must say so, or one peer could claim another's callers.
    pub(super) fn is_sibling_of(&self, other: &Self) -> bool {
        self.siblings.contains(&other.spec.trust_domain)
            && other.siblings.contains(&self.spec.trust_domain)
    }

    pub(super) fn is_in_this_cluster(&self) -> bool {
        self.spec.cluster == Location::Same
    }
}
