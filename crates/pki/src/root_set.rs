//! A plane's own roots, as it publishes them to its proxies and clients.

use borough_config::{TrustDomain, TrustRecord};
use rustls::pki_types::{CertificateDer, pem::PemObject};

/// A plane's roots at one time.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct RootSet {
    pub roots: Vec<CertificateDer<'static>>,
    pub sequence: u64,
    /// Changes when the roots are replaced by ones that they do not vouch for.
    pub lineage: String,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the roots of {0} are missing or are not certificates")]
pub struct InvalidRoots(pub(crate) TrustDomain);

impl RootSet {
    pub fn of_record(record: &TrustRecord) -> Result<Self, InvalidRoots> {
        let roots =
            CertificateDer::pem_slice_iter(record.roots_pem.as_bytes()).collect::<Result<_, _>>();
        let roots = roots.map_err(|_| InvalidRoots(record.trust_domain.clone()))?;
        Ok(Self { roots, sequence: record.sequence, lineage: record.lineage.clone() })
    }
}
