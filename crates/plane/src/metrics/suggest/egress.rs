//! Suggests the narrowest Egress documents that allow the calls that were seen to leave the mesh.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    num::NonZeroU16,
};

use borough_api::{
    hosts::{Host, HostLabel, host_and_port},
    v1::{EgressGap, Resource, SuggestResponse},
};
use borough_cluster::model::Workload;
use borough_config::{
    HostPattern, Namespace,
    document::{Body, Cidr, Document, Egress, EgressRule, EgressSpec, PolicyMode},
    egress::{EgressInForce, MAX_NAMESPACE_BYTES},
};

use super::{Candidate, MAX_PORTS, candidates, free_name};
use crate::{
    directory::{Directory, PodEntry},
    error::RequestError,
    metrics::{losses::Detail, series::Counters, store::WindowMetrics},
};

/// The most that one rule can list.
const MAX_HOSTS_PER_RULE: usize = 100;
/// A note names so many hosts, and counts the rest.
const MAX_NAMED: usize = 5;
const PARTIAL_NOTE: &str =
    "The metrics of this window are partial, so an Egress may lack a host; audit will show it";

/// What one workload called. Each list has its busiest host first.
#[derive(Default)]
struct Calls<'a> {
    reached: Vec<&'a HostLabel>,
    refused: Vec<&'a HostLabel>,
    unanswered: Vec<&'a HostLabel>,
    has_other_hosts: bool,
}

/// `existing` are the namespace's documents. `gap_of` says why some of a pod's calls are not seen.
pub(crate) fn suggest_egress(
    metrics: &WindowMetrics,
    directory: &Directory,
    existing: &[&EgressInForce],
    target: Option<Resource>,
    gap_of: impl Fn(&PodEntry) -> Option<EgressGap>,
) -> Result<SuggestResponse, RequestError> {
    let mut given = BTreeSet::new();
    // A document past the namespace's limit is rejected, and then allows nothing even in audit.
    let valid = || existing.iter().filter(|egress| !egress.is_broken);
    let mut used: usize = valid().map(|egress| size(&egress.spec)).sum();
    let mut response =
        SuggestResponse { window: metrics.covered.try_into().ok(), ..SuggestResponse::default() };
    for Candidate { pods, selector } in candidates(&metrics.namespace, directory, target)? {
        let workload = &pods[0].pod.workload;
        let mut note =
            |text: &str| response.notes.push(format!("{} {} {text}", workload.kind, workload.name));
        let calls = Calls::of(workload, metrics);
        if !calls.refused.is_empty() {
            note(&format!("had calls refused, which are left out: {}", some_of(&calls.refused)));
        }
        if let Some(obstacle) = obstacle(&pods, existing, &gap_of) {
            note(&obstacle);
            continue;
        }
        let Some(selector) = selector else {
            note("has no lasting label that tells its pods from others, and gets no Egress");
            continue;
        };
        // Applying a suggestion must not replace an Egress that selects other pods.
        let kept = existing.iter().filter(|egress| egress.spec.selector != selector);
        let taken = kept.map(|egress| egress.name.clone()).chain(given.clone()).collect();
        let Some(name) = free_name(&workload.name, &taken) else { continue };
        let spec = EgressSpec { selector, mode: PolicyMode::Audit, allow: Vec::new() };
        let mut egress: Egress = Body::new(name, spec);
        let name = egress.metadata.name.to_string();
        let replaced = valid().find(|egress| egress.name == name);
        let of_others = used - replaced.map_or(0, |egress| size(&egress.spec));
        let room = MAX_NAMESPACE_BYTES.saturating_sub(of_others);
        if size(&egress.spec) > room {
            note("gets no Egress, as those of the namespace are at their limit of size");
            continue;
        }
        if existing.iter().any(|egress| egress.name == name) {
            note(&format!("has the Egress {name} already, which this one would replace"));
        }
        given.insert(name);

        if let Some(gap) = pods.iter().copied().find_map(&gap_of) {
            note(&format!("may call hosts that were not seen, as {}", gap.cause));
        }
        let left_out = allow_busiest(&mut egress, &calls.reached, &metrics.namespace, room);
        used = of_others + size(&egress.spec);
        for text in calls.caveats(&egress.spec, left_out, directory) {
            note(&text);
        }
        response.documents.push(Document::Egress(egress).to_value().to_string());
    }
    if !response.documents.is_empty() && (metrics.has_gaps(Detail::Totals) || metrics.unheard > 0) {
        response.notes.push(PARTIAL_NOTE.to_owned());
    }
    Ok(response)
}

/// Why a workload gets no Egress, in words that follow its name.
fn obstacle(
    pods: &[&PodEntry],
    existing: &[&EgressInForce],
    gap_of: impl Fn(&PodEntry) -> Option<EgressGap>,
) -> Option<String> {
    let is_enforced = |entry: &&PodEntry| {
        existing
            .iter()
            .any(|egress| egress.is_enforcing() && egress.spec.selects(&entry.pod.labels))
    };
    let meshed = pods.iter().copied().filter(|entry| entry.has_live_proxy());
    let gaps = Vec::from_iter(meshed.map(|entry| gap_of(entry).filter(|gap| !gap.is_partial)));
    if gaps.is_empty() {
        Some("has no proxy, and gets no Egress".to_owned())
    } else if let [Some(gap), others @ ..] = &gaps[..]
        && others.iter().all(Option::is_some)
    {
        // With none of its pods watched, an empty list would pass for what the workload needs.
        Some(format!("gets no Egress, as {}. {}", gap.cause, gap.remedy))
    } else if pods.iter().any(is_enforced) {
        Some("has an enforcing Egress already, and gets no other".to_owned())
    } else {
        None
    }
}

impl<'a> Calls<'a> {
    fn of(workload: &Workload, metrics: &'a WindowMetrics) -> Self {
        let mut sums = HashMap::<_, Counters>::new();
        for seen in &metrics.observations {
            if let Some(host) = seen.key.peer.host()
                && seen.observer.end.workload.as_ref() == Some(workload)
            {
                sums.entry(host).or_default().add(&seen.counters);
            }
        }
        let mut sums = Vec::from_iter(sums);
        sums.sort_by_key(|&(host, ref counters)| (Reverse(counters.tcp.opened), host.as_str()));
        let mut calls = Self::default();
        for (host, counters) in sums {
            if host.is_other() {
                calls.has_other_hosts = true;
            } else if counters.has_calls() {
                calls.reached.push(host);
            } else if counters.refusals.keys().any(|refusal| refusal.is_enforced) {
                calls.refused.push(host);
            } else if counters.has_attempts() {
                calls.unanswered.push(host);
            }
        }
        calls
    }

    /// The notes that go with the workload's Egress, in words that follow its name.
    fn caveats(
        &self,
        spec: &EgressSpec,
        left_out: &[&HostLabel],
        directory: &Directory,
    ) -> Vec<String> {
        let mut notes = Vec::new();
        if !left_out.is_empty() {
            notes.push(format!(
                "called too many hosts for one Egress. Try a wildcard for the quietest, which are left out: {}",
                some_of(left_out)
            ));
        }
        if !self.unanswered.is_empty() {
            notes.push(format!(
                "dialled hosts that never answered, which are left out: {}",
                some_of(&self.unanswered)
            ));
        }
        if self.has_other_hosts {
            notes.push(
                "had calls past the limit on hosts, which are left out; audit will show them"
                    .into(),
            );
        } else if self.reached.is_empty() {
            notes.push("reached no host outside the mesh, so its Egress allows none".into());
        }
        if spec.allow.iter().any(|rule| !rule.networks.is_empty()) {
            notes.push(
                "dialled addresses that it had not looked up. If those can change, widen them"
                    .into(),
            );
        }
        let is_pod = |host: &&HostLabel| match host_and_port(host.as_str()) {
            Some((Host::Address(address), _)) => directory.pod_at(address).is_some(),
            _ => false,
        };
        let pods = Vec::from_iter(self.reached.iter().copied().filter(is_pod));
        if !pods.is_empty() {
            notes.push(format!(
                "dialled members' pods, whose addresses will change. With a proxy or a Service they need no rule: {}",
                some_of(&pods)
            ));
        }
        notes
    }
}

/// Allows as many of `hosts` as fit in one document and in `room` bytes, from the first on. Returns the others.
fn allow_busiest<'a>(
    egress: &mut Egress,
    hosts: &'a [&'a HostLabel],
    namespace: &Namespace,
    room: usize,
) -> &'a [&'a HostLabel] {
    let mut count = hosts.len();
    loop {
        egress.spec.allow = rules(&hosts[..count]);
        if count == 0 || (size(&egress.spec) <= room && is_within_limits(egress, namespace)) {
            return &hosts[count..];
        }
        count -= count.div_ceil(8);
    }
}

fn size(spec: &EgressSpec) -> usize {
    serde_json::json!(spec).to_string().len()
}

fn is_within_limits(egress: &Egress, namespace: &Namespace) -> bool {
    Document::read(&Document::Egress(egress.clone()).to_value()).is_ok()
        && borough_manifest::render_egress(namespace, egress).is_ok()
}

/// Makes one rule for all the hosts that were called at the same ports.
fn rules(labels: &[&HostLabel]) -> Vec<EgressRule> {
    let mut ports_by_host = BTreeMap::<Host, BTreeSet<NonZeroU16>>::new();
    for (host, port) in labels.iter().filter_map(|label| host_and_port(label.as_str())) {
        ports_by_host.entry(host).or_default().insert(port);
    }
    let mut hosts_by_ports = BTreeMap::<Vec<NonZeroU16>, Vec<Host>>::new();
    for (host, ports) in ports_by_host {
        for ports in Vec::from_iter(ports).chunks(MAX_PORTS) {
            hosts_by_ports.entry(ports.to_vec()).or_default().push(host.clone());
        }
    }
    let rules = hosts_by_ports.iter().flat_map(|(ports, hosts)| {
        hosts.chunks(MAX_HOSTS_PER_RULE).map(move |hosts| rule(hosts, ports))
    });
    rules.collect()
}

fn rule(hosts: &[Host], ports: &[NonZeroU16]) -> EgressRule {
    let mut rule = EgressRule { ports: ports.to_vec(), ..EgressRule::default() };
    for host in hosts {
        match host {
            Host::Name(name) => rule.hosts.push(HostPattern::Exact(name.clone())),
            Host::Address(address) => rule.networks.push(Cidr((*address).into())),
        }
    }
    rule
}

fn some_of(hosts: &[&HostLabel]) -> String {
    let named = Vec::from_iter(hosts.iter().take(MAX_NAMED).map(|host| host.as_str())).join(", ");
    match hosts.len().saturating_sub(MAX_NAMED) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}
