//! A member's Policies, as the directory holds them.

use borough_config::{document::Labels, policy::InForce};

use crate::documents::AdmissionResult;

/// One entry for each ConfigMap that is named as a Policy's, the oldest first.
pub(crate) type Policies = Vec<AdmittedPolicy>;

#[derive(Debug, PartialEq)]
pub(crate) struct AdmittedPolicy {
    /// The document, its last valid version, or a stand-in that closes the pods which it selects.
    pub(crate) in_force: InForce,
    pub(crate) json: String,
    pub(crate) admission: AdmissionResult,
}

pub(crate) fn selecting<'a>(
    policies: &'a Policies,
    labels: &'a Labels,
) -> impl Iterator<Item = &'a AdmittedPolicy> + Clone {
    policies.iter().filter(|policy| policy.in_force.spec.selects(labels))
}
