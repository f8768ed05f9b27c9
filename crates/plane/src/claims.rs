//! Makes an instance of a provider's Template for each Claim on it, and takes it away again.
//!
//! The objects are made as the Template's account, and the outputs are written as the claimant's
//! agent. Nothing but those outputs passes from one to the other.

mod instance;
mod outputs;
mod plan;
mod provider;
mod readiness;
mod record;
mod sweep;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc};

use borough_api::v1::Instance;
use borough_cluster::model::ConfigMap;
use borough_config::{
    Namespace, TemplateName,
    document::{ClaimSpec, Document, DocumentRef, Flaw, Kind, TemplateSpec},
};

pub(crate) use self::provider::keep_providing;

/// What the plane has found in one provider.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Provided {
    pub(crate) templates: BTreeMap<TemplateName, Published>,
    /// By the UID of the Claim's ConfigMap, of the claimants that are listed.
    pub(crate) claims: BTreeMap<String, (Arc<ConfigMap>, Outcome)>,
    pub(crate) instances: Vec<Instance>,
    /// Why the records cannot be listed.
    pub(crate) error: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Published {
    pub(crate) config_map: Arc<ConfigMap>,
    pub(crate) spec: Result<Arc<TemplateSpec>, Flaw>,
    /// What its account lacks.
    pub(crate) trouble: Option<String>,
}

/// How one Claim fares.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Outcome {
    pub(crate) instance: Option<String>,
    /// The keys that have been written.
    pub(crate) outputs: Vec<String>,
    /// `None` when it is ready.
    pub(crate) hitch: Option<Hitch>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Hitch {
    pub(crate) kind: HitchKind,
    /// For the claimant.
    pub(crate) detail: String,
    /// The API server's own words, which may quote the Template, are for the provider alone.
    pub(crate) cause: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum HitchKind {
    /// It passes by itself.
    Making,
    /// The claimant lacks `enroll --claims`.
    NotEnrolled,
    /// The provider or the cluster must mend something.
    Blocked,
    Refused,
}

impl HitchKind {
    fn because(self, detail: impl ToString) -> Hitch {
        Hitch { kind: self, detail: detail.to_string(), cause: None }
    }
}

impl Hitch {
    fn caused_by(self, cause: impl ToString) -> Self {
        Self { cause: Some(cause.to_string()), ..self }
    }
}

/// The Claim in a ConfigMap of `namespace` that is named as one's.
pub(crate) fn read_claim<'a>(
    namespace: &Namespace,
    carrier: &DocumentRef,
    config_map: &'a ConfigMap,
) -> Result<&'a ClaimSpec, Flaw> {
    match read_in(namespace, carrier, config_map)? {
        Document::Claim(claim) => Ok(&claim.spec),
        _ => Err(Flaw::new(&["kind"], format!("expected {}", Kind::Claim))),
    }
}

fn read_in<'a>(
    namespace: &Namespace,
    carrier: &DocumentRef,
    config_map: &'a ConfigMap,
) -> Result<&'a Document, Flaw> {
    let document = config_map
        .parsed
        .get(|| borough_manifest::read_carried(carrier, config_map.document.as_deref()))?;
    match document.namespace() {
        Some(own) if own != namespace => {
            Err(Flaw::new(&["metadata", "namespace"], format!("its ConfigMap is in {namespace}")))
        }
        _ => Ok(document),
    }
}
