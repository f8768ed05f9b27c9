//! The one verifier, used by planes, proxies and clients alike.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use borough_config::{Epoch, Namespace, PodUid, Revocation, TrustDomain, TrustRecord};
use rustls::pki_types::{CertificateDer, TrustAnchor, UnixTime};
use webpki::{EndEntityCert, KeyUsage};

use crate::{InvalidRoots, NotAnSvid, PeerIdentity, Principal, RootSet, SpiffeId, crypto};

/// Which roots count for which trust domain, and for which of its namespaces.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Trust {
    domains: BTreeMap<TrustDomain, Domain>,
}

#[derive(Debug, Clone, PartialEq)]
struct Domain {
    anchors: Vec<TrustAnchor<'static>>,
    /// `None` stands for all.
    namespaces: Option<BTreeSet<Namespace>>,
    /// While the lineage stays the same, a root that disappears was retired by a rotation, and was
    /// not declared compromised. Empty if it is not known.
    lineage: String,
    revoked: BTreeSet<Revocation>,
    /// In a namespace that is listed here, only certificates of that epoch count.
    epochs: BTreeMap<Namespace, Epoch>,
}

/// The far end of a connection, with what it takes to ask about it again when trust changes.
#[derive(Debug, Clone)]
pub struct Verified {
    pub peer: PeerIdentity,
    pub(crate) chain: Vec<CertificateDer<'static>>,
    pub(crate) side: Side,
    pub(crate) at: SystemTime,
    /// A trust that its chain is known to verify under.
    pub(crate) under: Arc<Trust>,
}

/// The end of a TLS connection that presented a certificate.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Client,
    Server,
}

/// Why a peer was refused.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Distrust {
    #[error(transparent)]
    NotAnSvid(#[from] NotAnSvid),
    #[error("{0} is of a trust domain that is not trusted")]
    UnknownDomain(SpiffeId),
    #[error("the certificate of {0} does not verify against its domain's roots: {1}")]
    Chain(SpiffeId, webpki::Error),
    #[error("{0} is of a namespace that its trust domain may not vouch for")]
    UnlistedNamespace(SpiffeId),
    #[error("the certificate of {0} is of another membership of its namespace")]
    OtherEpoch(SpiffeId),
    #[error("{0} is revoked")]
    Revoked(Revocation),
    #[error("the certificate of {0} has expired")]
    Expired(SpiffeId),
    #[error("expected {expected}, and found {found}")]
    Unexpected { expected: String, found: String },
}

impl Trust {
    /// Trust in one plane, and in its workloads of `namespaces`.
    pub fn of_record(
        record: &TrustRecord,
        namespaces: impl IntoIterator<Item = Namespace>,
    ) -> Result<Self, InvalidRoots> {
        RootSet::of_record(record)?.trust(&record.trust_domain, namespaces)
    }

    pub fn with_domain(
        mut self,
        name: TrustDomain,
        roots: &[CertificateDer<'_>],
        namespaces: impl IntoIterator<Item = Namespace>,
    ) -> Result<Self, InvalidRoots> {
        let anchors = roots
            .iter()
            .map(|root| webpki::anchor_from_trusted_cert(root).map(|anchor| anchor.to_owned()))
            .collect::<Result<Vec<_>, _>>()
            .ok()
            .filter(|anchors| !anchors.is_empty())
            .ok_or_else(|| InvalidRoots(name.clone()))?;
        let domain = Domain {
            anchors,
            namespaces: Some(namespaces.into_iter().collect()),
            lineage: String::new(),
            revoked: BTreeSet::new(),
            epochs: BTreeMap::new(),
        };
        self.domains.insert(name, domain);
        Ok(self)
    }

    /// For a plane's own domain on its control port, where each service checks the namespace
    /// itself, so that a proxy can be told that its namespace has left.
    pub fn with_every_namespace_of(self, name: &TrustDomain) -> Self {
        self.changing(name, |domain| domain.namespaces = None)
    }

    pub fn with_lineage(self, name: &TrustDomain, lineage: &str) -> Self {
        self.changing(name, |domain| lineage.clone_into(&mut domain.lineage))
    }

    pub fn with_revoked(self, name: &TrustDomain, revoked: BTreeSet<Revocation>) -> Self {
        self.changing(name, |domain| domain.revoked = revoked)
    }

    pub fn with_epochs(self, name: &TrustDomain, epochs: BTreeMap<Namespace, Epoch>) -> Self {
        self.changing(name, |domain| domain.epochs = epochs)
    }

    fn changing(mut self, name: &TrustDomain, change: impl FnOnce(&mut Domain)) -> Self {
        if let Some(domain) = self.domains.get_mut(name) {
            change(domain);
        }
        self
    }

    /// What revokes the holder of a certificate with these names, if anything does.
    pub fn revocation_of(&self, id: &SpiffeId, pod_uid: Option<&PodUid>) -> Option<Revocation> {
        let revoked = &self.domains.get(&id.trust_domain)?.revoked;
        let Principal::Workload { namespace, account } = &id.principal else { return None };
        Revocation::reaching(namespace, account, pod_uid?)
            .into_iter()
            .find(|revocation| revoked.contains(revocation))
    }

    fn revocation_of_gateway(&self, peer: &PeerIdentity) -> Option<Revocation> {
        let reaching =
            Revocation::reaching_gateway(peer.gateway_of.as_ref()?, peer.pod_uid.as_ref()?);
        let revoked = &self.domains.get(&peer.id.trust_domain)?.revoked;
        reaching.into_iter().find(|revocation| revoked.contains(revocation))
    }

    /// Picks the roots by the leaf's trust domain, verifies the chain against those alone, and
    /// then checks the leaf's namespace.
    pub fn verify(
        &self,
        chain: &[CertificateDer<'_>],
        side: Side,
        now: SystemTime,
    ) -> Result<PeerIdentity, Distrust> {
        let peer = self.verify_chain(chain, side, now)?;
        self.still_accepts(&peer, now)?;
        Ok(peer)
    }

    /// The cheap part of [`verify`](Self::verify), for a connection that is used again.
    pub fn still_accepts(&self, peer: &PeerIdentity, now: SystemTime) -> Result<(), Distrust> {
        let Domain { namespaces: listed, epochs, .. } = self.domain_of(peer)?;
        if peer
            .id
            .namespace()
            .zip(listed.as_ref())
            .is_some_and(|(namespace, listed)| !listed.contains(namespace))
        {
            return Err(Distrust::UnlistedNamespace(peer.id.clone()));
        }
        let epoch = peer.id.namespace().and_then(|namespace| epochs.get(namespace));
        if epoch.is_some() && epoch != peer.epoch.as_ref() {
            return Err(Distrust::OtherEpoch(peer.id.clone()));
        }
        let revocation = self.revocation_of(&peer.id, peer.pod_uid.as_ref());
        if let Some(revocation) = revocation.or_else(|| self.revocation_of_gateway(peer)) {
            return Err(Distrust::Revoked(revocation));
        }
        if now > peer.not_after {
            return Err(Distrust::Expired(peer.id.clone()));
        }
        Ok(())
    }

    /// What can be checked of an ID that comes with no pod, as in a JWT-SVID: that its namespace is listed,
    /// and that its account is not revoked.
    pub fn accepts_id(&self, id: &SpiffeId) -> Result<(), Distrust> {
        let domain = self.domains.get(&id.trust_domain);
        let domain = domain.ok_or_else(|| Distrust::UnknownDomain(id.clone()))?;
        let Principal::Workload { namespace, account } = &id.principal else { return Ok(()) };
        if domain.namespaces.as_ref().is_some_and(|listed| !listed.contains(namespace)) {
            return Err(Distrust::UnlistedNamespace(id.clone()));
        }
        let revocation = Revocation::Account(namespace.clone(), account.clone());
        if domain.revoked.contains(&revocation) {
            return Err(Distrust::Revoked(revocation));
        }
        Ok(())
    }

    pub(crate) fn verify_chain(
        &self,
        chain: &[CertificateDer<'_>],
        side: Side,
        now: SystemTime,
    ) -> Result<PeerIdentity, Distrust> {
        let (leaf, issuers) = chain.split_first().ok_or(NotAnSvid("there is none"))?;
        let peer = PeerIdentity::claimed_by(leaf)?;
        let anchors = &self.domain_of(&peer)?.anchors;
        verify_path(leaf, issuers, anchors, side, now)
            .map_err(|error| Distrust::Chain(peer.id.clone(), error))?;
        Ok(peer)
    }

    fn domain_of(&self, peer: &PeerIdentity) -> Result<&Domain, Distrust> {
        let domain = self.domains.get(&peer.id.trust_domain);
        domain.ok_or_else(|| Distrust::UnknownDomain(peer.id.clone()))
    }
}

/// Whether `leaf` chains to one of `anchors`, whatever it names.
pub(crate) fn verify_path(
    leaf: &CertificateDer<'_>,
    issuers: &[CertificateDer<'_>],
    anchors: &[TrustAnchor<'_>],
    side: Side,
    now: SystemTime,
) -> Result<(), webpki::Error> {
    let usage = match side {
        Side::Client => KeyUsage::client_auth(),
        Side::Server => KeyUsage::server_auth(),
    };
    let now = UnixTime::since_unix_epoch(now.duration_since(UNIX_EPOCH).unwrap_or_default());
    let algorithms = crypto::PROVIDER.signature_verification_algorithms.all;
    let leaf = EndEntityCert::try_from(leaf)?;
    leaf.verify_for_usage(algorithms, anchors, issuers, now, usage, None, None).map(drop)
}

impl RootSet {
    /// Trust in the plane of `domain`, and in its workloads of `namespaces`.
    pub fn trust(
        &self,
        domain: &TrustDomain,
        namespaces: impl IntoIterator<Item = Namespace>,
    ) -> Result<Trust, InvalidRoots> {
        let trust = Trust::default().with_domain(domain.clone(), &self.roots, namespaces)?;
        Ok(trust.with_lineage(domain, &self.lineage))
    }
}

impl Verified {
    /// Whether an open connection may go on under `trust`. It outlives its certificate, and a
    /// root that was retired in good order.
    pub fn holds_under(&self, trust: &Trust) -> Result<(), Distrust> {
        let lineage = &trust.domain_of(&self.peer)?.lineage;
        let before = self.under.domain_of(&self.peer);
        if !lineage.is_empty() && before.is_ok_and(|before| before.lineage == *lineage) {
            return trust.still_accepts(&self.peer, self.at);
        }
        self.would_pass(trust, self.at)
    }

    /// Whether a handshake at `now` would pass under `trust`.
    pub fn would_pass(&self, trust: &Trust, now: SystemTime) -> Result<(), Distrust> {
        let before = self.under.domain_of(&self.peer);
        let after = trust.domain_of(&self.peer)?;
        if !before
            .is_ok_and(|before| before.anchors.iter().all(|root| after.anchors.contains(root)))
        {
            trust.verify_chain(&self.chain, self.side, now)?;
        }
        trust.still_accepts(&self.peer, now)
    }
}
