//! What a namespace's pods may call outside the mesh. [`crate::egress`] says what it means for one call.

use std::num::NonZeroU16;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::policy::{Cidr, Labels, MAX_LISTED, PolicyMode};
use crate::host_pattern::HostPattern;

/// Lists what some pods of its own namespace may call outside the mesh. All else is then refused.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping")]
pub struct EgressSpec {
    /// The labels that a pod must have. An empty mapping selects every pod.
    pub selector: Labels,
    #[serde(default)]
    pub mode: PolicyMode,
    /// A call passes if one rule of one Egress allows it.
    #[serde(default)]
    #[schemars(length(max = MAX_LISTED))]
    pub allow: Vec<EgressRule>,
}

/// A call must go to one of its hosts or networks, at one of its ports.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping")]
pub struct EgressRule {
    /// Host names, such as api.example.com. *.example.com is every name below example.com.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = MAX_LISTED))]
    pub hosts: Vec<HostPattern>,
    /// Addresses or networks, such as 203.0.113.0/24.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = MAX_LISTED))]
    pub networks: Vec<Cidr>,
    /// Leave it out for all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = MAX_LISTED))]
    pub ports: Vec<NonZeroU16>,
}
