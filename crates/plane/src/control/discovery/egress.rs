//! A pod's Egress documents, in the form that its proxy is sent.

use std::sync::Arc;

use borough_api::v1::{CompiledEgress, CompiledEgressRule, PodEgress};
use borough_cluster::model::Pod;
use borough_config::{document::EgressRule, egress::EgressInForce};

use crate::directory::{Directory, EgressDocuments, PodEntry, egress_selecting};

/// The Egress documents that select one pod. It shares them with the directory, so a stream can
/// remember what it sent without a copy.
pub(super) struct SelectedEgress {
    of_namespace: Arc<EgressDocuments>,
    pod: Arc<Pod>,
}

impl SelectedEgress {
    /// `None` until the plane has read those of the pod's namespace.
    pub(super) fn of(entry: &PodEntry, directory: &Directory) -> Option<Self> {
        let of_namespace = directory.member(&entry.pod.account.namespace)?.egress.clone()?;
        Some(Self { of_namespace, pod: entry.pod.clone() })
    }

    pub(super) fn encode(&self) -> PodEgress {
        PodEgress { documents: self.iter().map(compile).collect() }
    }

    fn iter(&self) -> impl Iterator<Item = &EgressInForce> {
        egress_selecting(&self.of_namespace, &self.pod.labels)
    }
}

impl PartialEq for SelectedEgress {
    fn eq(&self, other: &Self) -> bool {
        let is_same_input = Arc::ptr_eq(&self.of_namespace, &other.of_namespace)
            && Arc::ptr_eq(&self.pod, &other.pod);
        is_same_input || self.iter().eq(other.iter())
    }
}

/// Leaves out the selector, which the plane has already applied.
fn compile(egress: &EgressInForce) -> CompiledEgress {
    CompiledEgress {
        name: egress.name.clone(),
        is_audit: !egress.is_enforcing(),
        is_broken: egress.is_broken,
        allow: egress.spec.allow.iter().map(compile_rule).collect(),
    }
}

fn compile_rule(rule: &EgressRule) -> CompiledEgressRule {
    // With no `..`, whoever adds a field has to decide what it requires.
    let EgressRule { hosts, networks, ports } = rule;
    CompiledEgressRule {
        requires: Vec::new(),
        hosts: hosts.iter().map(ToString::to_string).collect(),
        networks: networks.iter().map(ToString::to_string).collect(),
        ports: ports.iter().map(|port| port.get().into()).collect(),
    }
}
