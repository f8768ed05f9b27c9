//! A member's Egress documents, as the directory holds them.

use borough_config::{document::Labels, egress::EgressInForce};

use crate::documents::AdmissionResult;

/// One entry for each ConfigMap that is named as that of an Egress, the oldest first.
pub(crate) type EgressDocuments = Vec<AdmittedEgress>;

#[derive(Debug, PartialEq)]
pub(crate) struct AdmittedEgress {
    /// The document, its last valid version, or a stand-in that allows its pods nothing.
    pub(crate) in_force: EgressInForce,
    pub(crate) admission: AdmissionResult,
}

pub(crate) fn egress_selecting<'a>(
    documents: &'a EgressDocuments,
    labels: &'a Labels,
) -> impl Iterator<Item = &'a EgressInForce> {
    documents.iter().map(|egress| &egress.in_force).filter(|egress| egress.spec.selects(labels))
}
