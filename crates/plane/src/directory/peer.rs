//! One federated plane, as far as it is trusted now.

use std::{collections::BTreeSet, time::SystemTime};

use borough_api::{catalog::Catalog, v1::TrustedDomain};
use borough_config::{
    Namespace, Revocation, ServiceKey,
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
    /// The listed namespaces, less those that the peer says are not its members.
    pub(crate) trusted: BTreeSet<Namespace>,
    /// Its Services in those namespaces, as `NAMESPACE/NAME`.
    pub(crate) imports: Catalog,
    pub(crate) disowned: bool,
    pub(crate) lineage: String,
    revoked: BTreeSet<Revocation>,
}

impl Peer {
    pub(crate) fn new(
        record: PeerRecord,
        roots: Roots,
        mut imports: Catalog,
        now: SystemTime,
    ) -> Self {
        let anchors = record.anchors(now);
        let PeerRecord { spec, absent, disowned, lineage, revoked, .. } = record;
        let trusted = &spec.namespaces - &absent;
        imports.0.retain(|key, _| {
            ServiceKey::split(key)
                .and_then(|key| key.namespace.parse().ok())
                .is_some_and(|it| trusted.contains(&it))
        });
        Self { spec, roots, anchors, trusted, imports, disowned, lineage, revoked }
    }

    /// What proxies are told, unless they are to trust none of its workloads.
    pub(crate) fn to_message(&self) -> Option<TrustedDomain> {
        (!self.anchors.is_empty() && !self.trusted.is_empty()).then(|| TrustedDomain {
            name: self.spec.trust_domain.to_string(),
            roots: self.anchors.iter().map(|root| root.to_vec()).collect(),
            namespaces: self.trusted.iter().map(ToString::to_string).collect(),
            lineage: self.lineage.clone(),
            revoked: self.revoked.iter().map(ToString::to_string).collect(),
        })
    }

    pub(super) fn is_in_this_cluster(&self) -> bool {
        self.spec.cluster == Location::Same
    }
}
