//! A pod's Policies, in the form that its proxy understands.

use std::sync::Arc;

use borough_api::{
    policy::compile,
    v1::{CompiledPolicies, PodPolicy},
};
use borough_cluster::model::Pod;
use borough_config::{Capabilities, Capability, policy::InForce};

use crate::directory::{Directory, PodEntry, Policies, selecting};

/// The Policies that select one pod. It shares them with the directory, so a stream can remember
/// what it sent without a copy, and compiles them only when they change.
pub(super) struct Selected {
    of_namespace: Arc<Policies>,
    pod: Arc<Pod>,
}

impl Selected {
    /// `None` until the plane has read the Policies of the pod's namespace.
    pub(super) fn of(entry: &PodEntry, directory: &Directory) -> Option<Self> {
        let of_namespace = directory.member(&entry.pod.account.namespace)?.policies.clone()?;
        Some(Self { of_namespace, pod: entry.pod.clone() })
    }

    /// Adds the rules to the facts that the directory has of the pod.
    pub(super) fn encode(&self, facts: PodPolicy, capabilities: Capabilities) -> PodPolicy {
        if capabilities.contains(Capability::CompiledPolicy) {
            let policies = self.iter().map(compile).collect();
            return PodPolicy { compiled: Some(CompiledPolicies { policies }), ..facts };
        }
        // Such a proxy closes its pod over any field that it does not know, even in audit mode.
        let policies = self.iter().map(|policy| policy.limited_to(capabilities).to_json());
        PodPolicy { policies: policies.collect(), ..facts }
    }

    fn iter(&self) -> impl Iterator<Item = &InForce> {
        selecting(&self.of_namespace, &self.pod.labels).map(|policy| &policy.in_force)
    }
}

impl PartialEq for Selected {
    fn eq(&self, other: &Self) -> bool {
        let is_same_input = Arc::ptr_eq(&self.of_namespace, &other.of_namespace)
            && Arc::ptr_eq(&self.pod, &other.pod);
        is_same_input || self.iter().eq(other.iter())
    }
}
