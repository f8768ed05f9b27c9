//! The status of Templates and Claims.

use std::{collections::BTreeMap, sync::Arc};

use borough_api::v1::Instance;
use borough_cluster::model::ConfigMap;
use borough_config::{
    TemplateName,
    document::{Flaw, TemplateSpec},
};

/// The status of one provider's Templates and instances.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct ProviderStatus {
    pub(crate) templates: BTreeMap<TemplateName, TemplateStatus>,
    /// The outcome of each Claim from a listed namespace, by the UID of its ConfigMap.
    pub(crate) claims: BTreeMap<String, (Arc<ConfigMap>, ClaimOutcome)>,
    pub(crate) instances: Vec<Instance>,
    /// Why the records cannot be listed.
    pub(crate) error: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct TemplateStatus {
    pub(crate) config_map: Arc<ConfigMap>,
    pub(crate) spec: Result<Arc<TemplateSpec>, Flaw>,
    /// The rights that the Template's account lacks.
    pub(crate) problem: Option<String>,
}

/// The result of reconciling one Claim.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct ClaimOutcome {
    pub(crate) instance: Option<String>,
    /// The keys that have been written.
    pub(crate) outputs: Vec<String>,
    /// `None` when the instance is ready.
    pub(crate) not_ready: Option<NotReady>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct NotReady {
    pub(crate) kind: NotReadyKind,
    /// The explanation that the claimant sees.
    pub(crate) detail: String,
    /// The API server's error. It may quote the Template, so only the provider sees it.
    pub(crate) cause: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum NotReadyKind {
    /// The instance is being made, and nobody needs to act.
    Making,
    /// The claimant has not run `enroll --claims`.
    NotEnrolled,
    /// The provider's admin or the cluster's must fix something.
    Blocked,
    Refused,
}

impl NotReadyKind {
    pub(crate) fn because(self, detail: impl ToString) -> NotReady {
        NotReady { kind: self, detail: detail.to_string(), cause: None }
    }
}

impl NotReady {
    pub(crate) fn caused_by(self, cause: impl ToString) -> Self {
        Self { cause: Some(cause.to_string()), ..self }
    }
}
