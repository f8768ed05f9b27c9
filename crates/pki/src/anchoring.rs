//! The roots by which a proxy knows its plane.
//!
//! They come by two ways. The plane's stream is quick, but only as good as the roots that verified
//! it. The mounted ConfigMap takes a minute, and has Kubernetes behind it, so it has the last word.

use borough_config::{Namespace, TrustDomain, TrustRecord};
use rustls::pki_types::{CertificateDer, pem::PemObject};

use crate::{InvalidRoots, Trust};

/// A plane's roots at one time.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct RootSet {
    pub roots: Vec<CertificateDer<'static>>,
    pub sequence: u64,
    /// Changes when the roots are replaced by ones that they do not vouch for.
    pub lineage: String,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Anchoring {
    mounted: RootSet,
    in_force: RootSet,
    /// The connection on which the plane last spoke.
    heard_on: Option<Grounds>,
}

/// What one connection to the plane was verified by.
#[derive(Debug, Clone, PartialEq)]
pub struct Grounds {
    roots: Vec<CertificateDer<'static>>,
    mounted_lineage: String,
}

impl RootSet {
    pub fn of_record(record: &TrustRecord) -> Result<Self, InvalidRoots> {
        let roots =
            CertificateDer::pem_slice_iter(record.roots_pem.as_bytes()).collect::<Result<_, _>>();
        let roots = roots.map_err(|_| InvalidRoots(record.trust_domain.clone()))?;
        Ok(Self { roots, sequence: record.sequence, lineage: record.lineage.clone() })
    }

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

impl Anchoring {
    pub fn new(mounted: RootSet) -> Self {
        Self { in_force: mounted.clone(), mounted, heard_on: None }
    }

    pub fn in_force(&self) -> &RootSet {
        &self.in_force
    }

    /// Of a connection that is made now.
    pub fn grounds(&self) -> Grounds {
        Grounds {
            roots: self.in_force.roots.clone(),
            mounted_lineage: self.mounted.lineage.clone(),
        }
    }

    /// False once Kubernetes has disowned a root by which that connection may have been verified.
    pub fn believes(&self, grounds: &Grounds) -> bool {
        grounds.mounted_lineage == self.mounted.lineage
            || grounds.roots.iter().all(|root| self.mounted.roots.contains(root))
    }

    /// Takes the plane's word, if that connection is believed.
    #[must_use]
    pub fn hear(&mut self, said: RootSet, grounds: &Grounds) -> bool {
        let is_believed = self.believes(grounds);
        if is_believed {
            (self.in_force, self.heard_on) = (said, Some(grounds.clone()));
        }
        is_believed
    }

    /// Takes what the ConfigMap says now. True if all that the plane has said must be forgotten,
    /// since it may have come from whoever stole a key.
    #[must_use]
    pub fn mount(&mut self, record: RootSet) -> bool {
        if record == self.mounted {
            return false;
        }
        let is_break = record.lineage != self.mounted.lineage;
        if is_break || record.sequence >= self.in_force.sequence {
            self.in_force = record.clone();
        }
        self.mounted = record;
        is_break && self.heard_on.take().is_some_and(|grounds| !self.believes(&grounds))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(lineage: &str, sequence: u64, roots: &[u8]) -> RootSet {
        let roots = roots.iter().map(|&root| vec![root].into()).collect();
        RootSet { roots, sequence, lineage: lineage.into() }
    }

    #[test]
    fn a_late_config_map_does_not_undo_a_rotation() {
        let mut anchoring = Anchoring::new(set("a", 1, &[1]));
        let grounds = anchoring.grounds();
        assert!(anchoring.hear(set("a", 3, &[2]), &grounds));
        for record in [set("a", 2, &[1, 2]), set("a", 3, &[2])] {
            assert!(!anchoring.mount(record));
            assert!(anchoring.believes(&grounds) && *anchoring.in_force() == set("a", 3, &[2]));
        }
    }

    #[test]
    fn a_new_lineage_voids_what_a_thief_said_whatever_he_claimed() {
        for claim in [set("a", u64::MAX, &[9]), set("b", 5, &[2, 9]), set("b", 5, &[2])] {
            let mut anchoring = Anchoring::new(set("a", 1, &[1]));
            let thiefs = anchoring.grounds();
            assert!(anchoring.hear(claim.clone(), &thiefs));
            assert!(anchoring.mount(set("b", 5, &[2])));
            assert!(!anchoring.hear(claim, &thiefs));
            assert_eq!(*anchoring.in_force(), set("b", 5, &[2]));
        }
    }

    #[test]
    fn a_proxy_that_has_met_the_plane_under_its_new_root_forgets_nothing() {
        let mut anchoring = Anchoring::new(set("a", 1, &[1]));
        for _connection in 0..2 {
            assert!(anchoring.hear(set("b", 5, &[2]), &anchoring.grounds()));
        }
        assert!(!anchoring.mount(set("b", 5, &[2])));
    }
}
