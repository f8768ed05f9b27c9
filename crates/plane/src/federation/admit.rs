//! Decides which Federations count, and with which roots.

use std::{collections::BTreeMap, time::SystemTime};

use borough_config::{
    PeerName, TrustDomain,
    document::{Document, Federation, FederationSpec, Flaw, Kind},
};
use borough_manifest::roots_of;
use borough_pki::{CertificateDer, Roots};

use crate::{
    documents::{Filing, Verdict},
    ledger::PeerRecord,
};

pub(crate) const MAX_PEERS: usize = 32;
const MAX_SUPERSEDED: usize = 32;

pub(super) type Records = BTreeMap<PeerName, PeerRecord>;

/// The Federations in force, given the documents and those until now. One that is rejected keeps
/// its last valid version, and with it its trust domain.
pub(super) fn admit(
    filings: &[Filing],
    before: &Records,
    own: &TrustDomain,
    now: SystemTime,
) -> (Records, Vec<Verdict>) {
    let filings: Vec<_> = filings.iter().filter(|filing| filing.kind == Kind::Federation).collect();
    let earlier = |filing: &&Filing| {
        let (name, record) = before.get_key_value(&filing.name.parse().ok()?)?;
        let stands =
            record.config_map_uid == filing.config_map.uid && record.spec.trust_domain != *own;
        stands.then(|| (name.clone(), record.clone()))
    };
    let mut records: Records = filings.iter().filter_map(earlier).collect();
    let verdicts = filings.iter().map(|filing| {
        let outcome = filing.document.clone().and_then(|document| {
            let Document::Federation(federation) = document else { return Ok(()) };
            let record = accept(&federation, &filing.config_map.uid, &records, own, now)?;
            records.insert(federation.metadata.name, record);
            Ok(())
        });
        filing.verdict(outcome, earlier(filing).is_some())
    });
    let verdicts = verdicts.collect();
    (records, verdicts)
}

fn accept(
    federation: &Federation,
    uid: &str,
    records: &Records,
    own: &TrustDomain,
    now: SystemTime,
) -> Result<PeerRecord, Flaw> {
    let (name, spec) = (&federation.metadata.name, &federation.spec);
    spec.check_against(own)?;
    let holder = records
        .iter()
        .find(|(other, record)| *other != name && record.spec.trust_domain == spec.trust_domain);
    if let Some((holder, _)) = holder {
        return Err(spec.taken_by(holder));
    }
    let earlier = records.get(name);
    earlier.map_or(Ok(()), |earlier| spec.check_replaces(name, &earlier.spec))?;
    if earlier.is_none() && records.len() >= MAX_PEERS {
        return Err(Flaw::new(&[], format!("a plane can have {MAX_PEERS} Federations")));
    }

    let roots = roots_of(&spec.trust_domain, &spec.roots)?;
    let spec = FederationSpec { roots: roots.to_bundle(), ..spec.clone() };

    if let Some(earlier) = earlier.filter(|earlier| earlier.has_passed(&roots)) {
        return Ok(PeerRecord {
            absent: &earlier.absent & &spec.namespaces,
            spec,
            ..earlier.clone()
        });
    }
    roots.check_expiry(now).map_err(|error| Flaw::new(&["spec", "roots"], error))?;
    let ((followed, superseded, absent, disowned), lineage) =
        (Default::default(), fingerprints(&roots).next().unwrap_or_default());
    let (revoked, siblings, members) =
        earlier.cloned().map(|it| (it.revoked, it.siblings, it.members)).unwrap_or_default();
    Ok(PeerRecord {
        config_map_uid: uid.to_owned(),
        spec,
        followed,
        superseded,
        absent,
        lineage,
        revoked,
        disowned,
        siblings,
        members,
    })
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

    /// Those of them that count.
    pub(crate) fn anchors(&self, now: SystemTime) -> Vec<CertificateDer<'static>> {
        self.roots()
            .filter(|_| !self.disowned)
            .map(|roots| roots.unexpired(now))
            .unwrap_or_default()
    }

    /// Takes roots that the peer sent, if they are later than those in force.
    pub(crate) fn follow(&mut self, sent: &Roots) {
        let Some(current) = self.roots().filter(|current| current.sequence < sent.sequence) else {
            return;
        };
        for fingerprint in fingerprints(&current) {
            self.superseded.retain(|known| *known != fingerprint);
            self.superseded.push(fingerprint);
        }
        let documents = Roots::of_bundle(&self.spec.trust_domain, &self.spec.roots);
        let documents: Vec<_> = documents.iter().flat_map(fingerprints).collect();
        while self.superseded.len() > MAX_SUPERSEDED
            && let Some(oldest) = self.superseded.iter().position(|it| !documents.contains(it))
        {
            self.superseded.remove(oldest);
        }
        self.followed = Some(sent.to_bundle());
    }

    /// Whether a document with these roots says nothing new of them. A root that was never seen
    /// is the admin's word, and starts afresh.
    fn has_passed(&self, documents: &Roots) -> bool {
        let Some(current) = self.roots() else { return false };
        if self.followed.is_none() {
            return current == *documents;
        }
        let known = |fingerprint: String| {
            self.superseded.contains(&fingerprint)
                || fingerprints(&current).any(|it| it == fingerprint)
        };
        documents.sequence <= current.sequence && fingerprints(documents).all(known)
    }
}

fn fingerprints(roots: &Roots) -> impl Iterator<Item = String> {
    roots.iter().map(|root| root.fingerprint().to_string())
}
