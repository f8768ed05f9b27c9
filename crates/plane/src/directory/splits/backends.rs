//! The three Services of a Rollout as they are now, and what keeps its canary from being judged.

use std::collections::{BTreeMap, BTreeSet};

use borough_api::catalog;
use borough_cluster::model::Pod;
use borough_config::{Namespace, ServiceName, document::RolloutSpec};
use data_encoding::HEXLOWER;
use ring::digest;

use crate::directory::{Member, PodEntry, selecting};

/// The most workloads behind one canary. A run stores a revision for each.
pub(crate) const MAX_REVISIONS: usize = 20;
/// Each divided port adds a rule to what every proxy of the plane holds.
pub(crate) const MAX_PORTS: usize = 32;
const REVISION_BYTES: usize = 8;
/// The labels by which the controllers of Deployments, StatefulSets, DaemonSets and Argo Rollouts
/// tell the pods of one template from those of the next.
const TEMPLATE_LABELS: [&str; 3] =
    ["pod-template-hash", "controller-revision-hash", "rollouts-pod-template-hash"];

/// Each is a hash of a workload and its pod template, so scaling and rescheduling change none.
pub(crate) type Revisions = BTreeSet<String>;

pub(crate) struct Backends<'a> {
    pub(crate) service: NamedService<'a>,
    pub(crate) stable: NamedService<'a>,
    pub(crate) canary: NamedService<'a>,
    /// The canary's ready pods.
    pub(crate) pods: Vec<&'a PodEntry>,
    /// The revisions of `pods`.
    pub(crate) revisions: Revisions,
    /// An enforcing Policy selects a stable pod, and none selects one of the canary's.
    pub(crate) escapes_policy: bool,
}

pub(crate) struct NamedService<'a> {
    pub(crate) name: ServiceName,
    pub(crate) key: String,
    /// `None` if there is no such Service, or it has no selector.
    pub(crate) entry: Option<&'a catalog::Service>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Obstacle {
    NoService(ServiceName),
    Headless(ServiceName),
    TooManyPorts(ServiceName),
    NotCaptured,
    NoCommonPort,
    NoReadyCanary,
    /// One workload has ready pods of two templates, so a verdict would be about neither.
    MixedRevisions,
    TooManyWorkloads,
    StableSelectsCanary,
    /// The canary would serve callers that the stable pods refuse.
    Unguarded,
    NoReadyStable,
}

impl<'a> Backends<'a> {
    pub(crate) fn of(member: &'a Member, namespace: &Namespace, spec: &RolloutSpec) -> Self {
        let named = |name: &ServiceName| {
            let key = format!("{namespace}/{name}");
            let entry = member.catalog.0.get(key.as_str()).map(|service| &**service);
            NamedService { name: name.clone(), key, entry }
        };
        let canary = named(&spec.canary);
        // A Service with no ready pod has its terminating ones as endpoints.
        let pods: Vec<_> = canary
            .pod_uids()
            .filter_map(|uid| member.pods.get(&uid.parse().ok()?).map(|entry| &**entry))
            .filter(|entry| entry.pod.is_ready)
            .collect();
        let is_guarded = |entry: &PodEntry| {
            let mut policies =
                member.policies.iter().flat_map(|all| selecting(all, &entry.pod.labels));
            policies.any(|policy| policy.in_force.is_enforcing())
        };
        let stable = named(spec.stable());
        let escapes_policy = !pods.iter().all(|entry| is_guarded(entry))
            && stable
                .pod_uids()
                .filter_map(|uid| member.pods.get(&uid.parse().ok()?).map(|entry| &**entry))
                .any(is_guarded);
        Self {
            service: named(&spec.service),
            stable,
            escapes_policy,
            canary,
            revisions: pods.iter().map(|entry| revision_of(&entry.pod)).collect(),
            pods,
        }
    }

    pub(crate) fn obstacle(&self) -> Option<Obstacle> {
        for service in [&self.service, &self.stable, &self.canary] {
            match service.entry {
                None => return Some(Obstacle::NoService(service.name.clone())),
                Some(entry) if entry.spec.headless => {
                    return Some(Obstacle::Headless(service.name.clone()));
                }
                Some(entry) if entry.spec.ports.len() > MAX_PORTS => {
                    return Some(Obstacle::TooManyPorts(service.name.clone()));
                }
                Some(_) => {}
            }
        }
        if !self.is_routable() {
            Some(Obstacle::NotCaptured)
        } else if self.divided_ports().next().is_none() {
            Some(Obstacle::NoCommonPort)
        } else if self.pods.is_empty() {
            Some(Obstacle::NoReadyCanary)
        } else if self.has_mixed_revisions() {
            Some(Obstacle::MixedRevisions)
        } else if self.revisions.len() > MAX_REVISIONS {
            Some(Obstacle::TooManyWorkloads)
        } else if self.selects_canary(&self.stable) {
            Some(Obstacle::StableSelectsCanary)
        } else if self.escapes_policy {
            Some(Obstacle::Unguarded)
        } else if !self.stable.has_endpoints() {
            Some(Obstacle::NoReadyStable)
        } else {
            None
        }
    }

    /// Whether callers' proxies get the Service's requests, and can send them to its backends.
    pub(super) fn is_routable(&self) -> bool {
        let services = [&self.service, &self.stable, &self.canary];
        self.service.entry.is_some_and(|service| service.spec.capture || service.spec.by_address)
            && !services
                .iter()
                .filter_map(|service| service.entry)
                .any(|entry| entry.spec.headless || entry.spec.ports.len() > MAX_PORTS)
    }

    /// Whether the canary has ready pods, and the Service has no other pod, or none at all.
    pub(super) fn is_canary_the_only_choice(&self) -> bool {
        !self.pods.is_empty() && self.service.pod_uids().all(|uid| self.canary.has_pod(uid))
    }

    pub(crate) fn selects_canary(&self, service: &NamedService<'_>) -> bool {
        self.pods.iter().any(|entry| service.has_pod(entry.pod.uid.as_str()))
    }

    /// The pods that the canary's Service selects, ready or not.
    pub(crate) fn all_pods<'m>(&self, member: &'m Member) -> impl Iterator<Item = &'m PodEntry> {
        let pods = member.pods.values().map(|entry| &**entry).filter(|entry| !entry.pod.finished);
        pods.filter(|entry| entry.local.services.contains(&self.canary.key))
    }

    /// The Service's ports that both backends have too.
    pub(crate) fn divided_ports(&self) -> impl Iterator<Item = u32> {
        self.service
            .ports()
            .filter(|&port| self.stable.has_port(port) && self.canary.has_port(port))
    }

    /// Whether a rule of the Service's routes, with its split applied, leads to either backend.
    pub(crate) fn has_divided_rule(&self) -> bool {
        let routes = self.service.entry.and_then(|service| service.spec.routes.as_ref());
        let Some(routes) = routes else { return true };
        let keys = [&self.service.key, &self.stable.key, &self.canary.key];
        let rules = routes.tables.iter().flat_map(|table| &table.rules);
        rules.flat_map(|rule| &rule.backends).any(|backend| keys.contains(&&backend.service))
    }

    /// The canary pods' own ports behind its Service.
    pub(crate) fn target_ports(&self) -> BTreeSet<u32> {
        let endpoints = self
            .canary
            .entry
            .filter(|_| self.is_routable())
            .into_iter()
            .flat_map(|entry| entry.endpoints.values());
        let targets = endpoints.flat_map(|endpoint| &endpoint.target_ports);
        targets.filter(|(port, _)| self.service.has_port(**port)).map(|(_, own)| *own).collect()
    }

    fn has_mixed_revisions(&self) -> bool {
        let mut templates = BTreeMap::new();
        self.pods.iter().any(|entry| {
            let template = template_of(&entry.pod);
            *templates.entry(&entry.pod.workload).or_insert(template) != template
        })
    }
}

impl NamedService<'_> {
    pub(crate) fn ports(&self) -> impl Iterator<Item = u32> {
        self.entry.into_iter().flat_map(|entry| &entry.spec.ports).copied()
    }

    pub(super) fn has_port(&self, port: u32) -> bool {
        self.ports().any(|own| own == port)
    }

    pub(super) fn has_endpoints(&self) -> bool {
        self.pod_uids().next().is_some()
    }

    fn has_pod(&self, uid: &str) -> bool {
        self.entry.is_some_and(|entry| entry.endpoints.contains_key(uid))
    }

    fn pod_uids(&self) -> impl Iterator<Item = &str> {
        self.entry.into_iter().flat_map(|entry| entry.endpoints.keys()).map(String::as_str)
    }
}

/// A pod with no controller is a template of its own.
fn template_of(pod: &Pod) -> &str {
    if &*pod.workload.kind == "Pod" {
        return pod.uid.as_str();
    }
    TEMPLATE_LABELS.iter().find_map(|label| pod.labels.get(*label)).map_or("", String::as_str)
}

pub(crate) fn revision_of(pod: &Pod) -> String {
    let identity = format!("{}/{}/{}", pod.workload.kind, pod.workload.name, template_of(pod));
    let hash = digest::digest(&digest::SHA256, identity.as_bytes());
    HEXLOWER.encode(&hash.as_ref()[..REVISION_BYTES])
}
