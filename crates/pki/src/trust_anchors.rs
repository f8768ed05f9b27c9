//! The roots with which a proxy verifies its plane.
//!
//! They have two sources. The plane's stream is quick, but only as trustworthy as the roots that
//! verified it. The mounted ConfigMap lags by a minute, but Kubernetes vouches for it, so it wins.

use rustls::pki_types::CertificateDer;

use crate::RootSet;

#[derive(Debug, Clone, PartialEq)]
pub struct TrustAnchors {
    mounted: RootSet,
    in_force: RootSet,
    /// The roots that verified the connection on which the plane last sent roots.
    last_update: Option<VerifiedRoots>,
}

/// The roots with which one connection to the plane was verified.
#[derive(Debug, Clone, PartialEq)]
pub struct VerifiedRoots {
    roots: Vec<CertificateDer<'static>>,
    mounted_lineage: String,
}

impl TrustAnchors {
    pub fn new(mounted: RootSet) -> Self {
        Self { in_force: mounted.clone(), mounted, last_update: None }
    }

    pub fn in_force(&self) -> &RootSet {
        &self.in_force
    }

    /// The roots that verify a connection which is made now.
    pub fn verified_roots(&self) -> VerifiedRoots {
        VerifiedRoots {
            roots: self.in_force.roots.clone(),
            mounted_lineage: self.mounted.lineage.clone(),
        }
    }

    /// False once Kubernetes has disowned a root by which that connection may have been verified.
    pub fn still_trusts(&self, connection: &VerifiedRoots) -> bool {
        connection.mounted_lineage == self.mounted.lineage
            || connection.roots.iter().all(|root| self.mounted.roots.contains(root))
    }

    /// Takes the roots that the plane sent. Returns false, and takes nothing, if the connection on
    /// which they came is no longer trusted.
    #[must_use]
    pub fn update_from_plane(&mut self, sent: RootSet, connection: &VerifiedRoots) -> bool {
        let is_trusted = self.still_trusts(connection);
        if is_trusted {
            self.in_force = sent;
            self.last_update = Some(connection.clone());
        }
        is_trusted
    }

    /// Takes the roots of the ConfigMap. Returns true if all that the plane has sent must be dropped,
    /// since it may have come from whoever stole a key.
    #[must_use]
    pub fn update_from_config_map(&mut self, record: RootSet) -> bool {
        if record == self.mounted {
            return false;
        }
        let is_new_lineage = record.lineage != self.mounted.lineage;
        if is_new_lineage || record.sequence >= self.in_force.sequence {
            self.in_force = record.clone();
        }
        self.mounted = record;
        is_new_lineage
            && self.last_update.take().is_some_and(|connection| !self.still_trusts(&connection))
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
        let mut anchors = TrustAnchors::new(set("a", 1, &[1]));
        let connection = anchors.verified_roots();
        assert!(anchors.update_from_plane(set("a", 3, &[2]), &connection));
        for record in [set("a", 2, &[1, 2]), set("a", 3, &[2])] {
            assert!(!anchors.update_from_config_map(record));
            assert!(anchors.still_trusts(&connection) && *anchors.in_force() == set("a", 3, &[2]));
        }
    }

    #[test]
    fn a_new_lineage_voids_what_a_thief_said_whatever_he_claimed() {
        for claim in [set("a", u64::MAX, &[9]), set("b", 5, &[2, 9]), set("b", 5, &[2])] {
            let mut anchors = TrustAnchors::new(set("a", 1, &[1]));
            let thiefs = anchors.verified_roots();
            assert!(anchors.update_from_plane(claim.clone(), &thiefs));
            assert!(anchors.update_from_config_map(set("b", 5, &[2])));
            assert!(!anchors.update_from_plane(claim, &thiefs));
            assert_eq!(*anchors.in_force(), set("b", 5, &[2]));
        }
    }

    #[test]
    fn a_proxy_that_has_met_the_plane_under_its_new_root_forgets_nothing() {
        let mut anchors = TrustAnchors::new(set("a", 1, &[1]));
        for _connection in 0..2 {
            assert!(anchors.update_from_plane(set("b", 5, &[2]), &anchors.verified_roots()));
        }
        assert!(!anchors.update_from_config_map(set("b", 5, &[2])));
    }
}
