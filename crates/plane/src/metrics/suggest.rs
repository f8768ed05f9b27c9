//! Suggests the narrowest Policies that allow the calls that were observed.

pub(crate) mod egress;
mod requests;
mod rule_changes;
mod usage;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    num::NonZeroU16,
    ops::RangeInclusive,
    str::FromStr,
};

use borough_api::v1::{Direction, Resource, SuggestResponse};
use borough_cluster::model::Workload;
use borough_config::{
    Namespace, PolicyName,
    document::{Body, Cidr, Document, Labels, Policy, PolicyMode, PolicySpec, Rule, Source},
    policy::InForce,
};

use self::{requests::Requests, usage::Usage};
pub(crate) use self::{rule_changes::RuleChanges, usage::KnownRules};
use super::{
    call_end::PlaintextEnd,
    key::Key,
    losses::Detail,
    selector::Scope,
    store::{Observation, WindowMetrics},
};
use crate::{
    directory::{Directory, PodEntry, Policies},
    error::RequestError,
};

/// Labels that name an app, and so stay the same in its next release.
const NAMING_LABELS: [&str; 5] = [
    "app",
    "k8s-app",
    "app.kubernetes.io/name",
    "app.kubernetes.io/instance",
    "app.kubernetes.io/component",
];
/// Parts of the keys of labels that a rollout, or the next run, changes.
const VOLATILE_LABELS: [&str; 9] = [
    "hash",
    "generation",
    "pod-name",
    "index",
    "job-name",
    "controller-uid",
    "version",
    "chart",
    "borough.mesh/",
];
/// The most sources, and the most ports, that one rule can list.
const MAX_SOURCES: usize = 100;
const MAX_PORTS: usize = 100;
/// Linux's default range of ephemeral ports.
const EPHEMERAL_PORTS: RangeInclusive<u16> = 32_768..=60_999;
const PARTIAL_NOTE: &str =
    "The metrics of this window are partial, so a Policy may lack a caller; audit will show it";

/// A workload that a document is asked for.
struct Candidate<'a> {
    /// There is at least one.
    pods: Vec<&'a PodEntry>,
    /// `None` if no lasting labels select these pods alone.
    selector: Option<Labels>,
}

pub(crate) fn suggest(
    metrics: &WindowMetrics,
    directory: &Directory,
    policies: &Policies,
    target: Option<Resource>,
    known_rules: Option<KnownRules<'_>>,
) -> Result<SuggestResponse, RequestError> {
    let mut given = BTreeSet::new();
    let mut response =
        SuggestResponse { window: metrics.covered.try_into().ok(), ..SuggestResponse::default() };

    for Candidate { pods, selector } in candidates(&metrics.namespace, directory, target)? {
        let Workload { kind, name } = &pods[0].pod.workload;
        let mut note = |text: &str| response.notes.push(format!("{kind} {name} {text}"));
        if !pods.iter().any(|pod| pod.has_live_proxy()) {
            note("has no proxy, and gets no Policy");
        } else if pods.iter().any(|pod| directory.is_guarded(pod)) {
            note("has an enforcing Policy already, and gets no other");
        } else if let Some(selector) = selector {
            // Applying a suggestion must not replace a Policy that selects other pods, or one that
            // somebody has written routes for.
            let is_replaceable = |policy: &InForce| {
                policy.spec.selector == selector
                    && policy.spec.allow.iter().all(|rule| rule.routes.is_empty())
            };
            let kept = policies
                .iter()
                .filter(|policy| !is_replaceable(&policy.in_force))
                .map(|policy| policy.in_force.name.clone());
            let Some(name) = free_name::<PolicyName>(name, &kept.chain(given.clone()).collect())
            else {
                continue;
            };
            if policies.iter().any(|policy| policy.in_force.name == name.as_str()) {
                note(&format!("has the Policy {name} already, which this one would replace"));
            }
            given.insert(name.to_string());
            let draft = |known_rules| {
                let mut notes = Vec::new();
                let allow = rules(metrics, &pods, known_rules, |text| notes.push(text.to_owned()));
                let spec =
                    PolicySpec { selector: selector.clone(), mode: PolicyMode::Audit, allow };
                (Body::new(name.clone(), spec), notes)
            };
            let (mut policy, mut notes) = draft(known_rules);
            if known_rules.is_some() && !is_within_limits(&policy, &metrics.namespace) {
                note("has too many callers and routes for one Policy, so it gets no routes");
                (policy, notes) = draft(None);
            }
            for text in &notes {
                note(text);
            }
            response.documents.push(Document::Policy(policy).to_value().to_string());
        } else {
            note("has no lasting label that tells its pods from others, and gets no Policy");
        }
    }
    if !response.documents.is_empty() && (metrics.has_gaps(Detail::Peers) || metrics.unheard > 0) {
        response.notes.push(PARTIAL_NOTE.to_owned());
    }
    Ok(response)
}

fn candidates<'a>(
    namespace: &Namespace,
    directory: &'a Directory,
    target: Option<Resource>,
) -> Result<Vec<Candidate<'a>>, RequestError> {
    let Scope { target, .. } = Scope::new(namespace, target, None)?;
    target.must_exist(directory)?;
    let mut workloads = BTreeMap::<_, Vec<&PodEntry>>::new();
    for entry in directory.pods_in(namespace) {
        if !entry.pod.finished && !entry.is_borough_component() {
            let Workload { kind, name } = &entry.pod.workload;
            workloads.entry((name, kind)).or_default().push(entry);
        }
    }
    let wanted = workloads.values().filter(|pods| pods.iter().any(|pod| target.matches_pod(pod)));
    let candidates = wanted.map(|pods| {
        let others = workloads.values().flatten().copied();
        let others = others.filter(|other| other.pod.workload != pods[0].pod.workload);
        Candidate { pods: pods.clone(), selector: selector(pods, &Vec::from_iter(others)) }
    });
    Ok(candidates.collect())
}

fn is_within_limits(policy: &Policy, namespace: &Namespace) -> bool {
    Document::read(&Document::Policy(policy.clone()).to_value()).is_ok()
        && borough_manifest::render_policy(namespace, policy).is_ok()
}

fn selector(pods: &[&PodEntry], others: &[&PodEntry]) -> Option<Labels> {
    let mut shared = pods.first()?.pod.labels.clone();
    shared.retain(|key, value| {
        !VOLATILE_LABELS.iter().any(|part| key.contains(part))
            && pods.iter().all(|entry| entry.pod.labels.get(key) == Some(value))
    });
    let naming = shared
        .clone()
        .into_iter()
        .filter(|(key, _)| NAMING_LABELS.contains(&key.as_str()))
        .collect();
    let has = |other: &PodEntry, labels: &Labels| {
        labels.iter().all(|(key, value)| other.pod.labels.get(key) == Some(value))
    };
    let is_own =
        |labels: &Labels| !labels.is_empty() && !others.iter().any(|other| has(other, labels));
    // `version` is the last resort. Releases of one app, such as `reviews-v1` and `reviews-v2`, may
    // differ in no other label.
    let mut versioned = shared.clone();
    let version =
        pods[0].pod.labels.get_key_value("version").filter(|(key, value)| {
            pods.iter().all(|entry| entry.pod.labels.get(*key) == Some(value))
        });
    versioned.extend(version.map(|(key, value)| (key.clone(), value.clone())));
    [naming, shared, versioned].into_iter().find(is_own)
}

fn free_name<Name: FromStr>(workload: &str, taken: &BTreeSet<String>) -> Option<Name> {
    let stem = workload[..workload.floor_char_boundary(58)].replace('.', "-");
    let stem = stem.trim_end_matches('-');
    [stem.to_owned()]
        .into_iter()
        .chain((2..).map(|number| format!("{stem}-{number}")))
        .find(|name| !taken.contains(name))?
        .parse()
        .ok()
}

/// Makes one rule for all the callers that used the same ports and, with `known_rules`, the same routes.
fn rules(
    metrics: &WindowMetrics,
    pods: &[&PodEntry],
    known_rules: Option<KnownRules<'_>>,
    mut note: impl FnMut(&str),
) -> Vec<Rule> {
    let mut usages = BTreeMap::<(Source, NonZeroU16), Usage>::new();
    let mut is_partial = false;
    for Observation { observer, key, counters } in &metrics.observations {
        let is_received = key.direction == Direction::Inbound
            && observer.end.workload.as_ref() == Some(&pods[0].pod.workload);
        if !is_received || !counters.has_calls() {
            continue;
        }
        let sources = sources(key);
        let Some(port) = key.port.filter(|_| !sources.is_empty()) else {
            is_partial = true;
            continue;
        };
        for source in sources {
            let usage = usages.entry((source, port)).or_default();
            usage.has_open_connection |= counters.tcp.open > 0;
            if let Some(known_rules) = known_rules.filter(|_| counters.requests > 0) {
                usage.add_requests(key.route.as_deref(), known_rules);
            }
        }
    }
    if is_partial {
        note("had calls that cannot be written as a rule; audit will show them");
    } else if usages.is_empty() {
        note("received no call, so its Policy allows none");
    }
    let networks = || usages.keys().filter_map(|(source, _)| source.plaintext);
    if networks().any(|network| network.0.prefix_len() == 0) {
        note(
            "was called from public addresses, which are not kept apart. Its rule lets in ALL plaintext, of other pods too: narrow it",
        );
    } else if networks().next().is_some() {
        note(
            "was called in plaintext. Those addresses change with their pods: widen them, or mesh the callers",
        );
    }
    let mut route_notes = BTreeSet::new();
    let mut called = BTreeMap::<(Source, Option<Requests>), BTreeSet<NonZeroU16>>::new();
    for ((source, port), usage) in usages {
        let caveats = usage.caveats();
        let requests = usage.into_requests();
        match &requests {
            Ok(_) => route_notes.extend(caveats),
            Err(obstacle) => route_notes.extend(known_rules.map(|_| obstacle.note())),
        }
        called.entry((source, requests.ok())).or_default().insert(port);
    }
    for text in route_notes {
        note(text);
    }
    let mut callers = BTreeMap::<_, Vec<_>>::new();
    for ((source, requests), ports) in called {
        callers.entry((ports_to_list(ports, pods), requests)).or_default().push(source);
    }
    if callers.keys().any(|(ports, _)| ports.is_empty()) {
        note(
            "was called at ports that the kernel seems to have chosen, or at too many to list. Those callers get every port: if a port is fixed, declare it in the pod",
        );
    }
    let rules = callers.iter().flat_map(|((ports, requests), from)| {
        from.chunks(MAX_SOURCES).map(move |from| Rule {
            rate_limit: None,
            from: from.to_vec(),
            ports: ports.clone(),
            routes: requests.as_ref().and_then(Requests::to_routes).unwrap_or_default(),
        })
    });
    rules.collect()
}

/// Returns the ports for a rule, or none to allow every port. An ephemeral port cannot be listed,
/// because it changes with each restart.
fn ports_to_list(called: BTreeSet<NonZeroU16>, pods: &[&PodEntry]) -> Vec<NonZeroU16> {
    let is_declared =
        |port: u16| pods.iter().any(|entry| entry.local.open_ports.contains(&port.into()));
    let is_ephemeral = |port: u16| EPHEMERAL_PORTS.contains(&port) && !is_declared(port);
    if called.len() > MAX_PORTS || called.iter().any(|port| is_ephemeral(port.get())) {
        return Vec::new();
    }
    Vec::from_iter(called)
}

fn sources(Key { peer, address, .. }: &Key) -> Vec<Source> {
    let plaintext = |network: Cidr| Source { plaintext: Some(network), ..Source::default() };
    let workload = || {
        let namespace = peer.namespace.clone();
        let service_account = Some(peer.account()?.parse().ok()?);
        // A peer that is no longer federated is known only by its trust domain. That does not parse
        // as a peer's name, so it gets no source.
        Some(Source {
            peer: peer.peer_name().map(str::parse).transpose().ok()?,
            namespace,
            service_account,
            plaintext: None,
        })
    };
    match (address, &peer.plaintext) {
        _ if peer.identity.is_some() => workload().into_iter().collect(),
        (Some(address), _) => vec![plaintext(Cidr(IpAddr::into(*address)))],
        (None, Some(PlaintextEnd::Outside(None))) => {
            ["0.0.0.0/0", "::/0"].iter().filter_map(|all| all.parse().ok()).map(plaintext).collect()
        }
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::directory::fixtures::*;

    #[test]
    fn a_selector_has_the_fewest_lasting_labels_that_select_no_other_workload() {
        let chosen = |own: &str, other: &str| {
            let labelled = |name, labels: &str| borough_cluster::model::Pod {
                labels: labels
                    .split(' ')
                    .map(|label| {
                        label
                            .split_once('=')
                            .map(|(key, value)| (key.into(), value.into()))
                            .unwrap()
                    })
                    .collect(),
                ..pod(name)
            };
            let directory =
                directory(vec![labelled("a-1", own), labelled("b-1", other)], vec![], vec![]);
            let pods = Vec::from_iter(directory.pods());
            selector(&pods[..1], &pods[1..])
                .map(|labels| Vec::from_iter(labels.into_keys()).join(" "))
        };
        assert_eq!(chosen("app=a tier=web pod-template-hash=1", "app=b").unwrap(), "app");
        assert_eq!(chosen("app=a tier=web version=1", "app=a tier=db").unwrap(), "app tier");
        assert_eq!(chosen("app=a version=1", "app=a version=2").unwrap(), "app version");
        assert_eq!(chosen("app=a pod-template-hash=1", "app=a"), None);
    }

    #[test]
    fn an_undeclared_port_is_listed_unless_the_kernel_may_have_chosen_it() {
        let grpc = borough_cluster::model::Pod { ports: vec![(None, 50_051)], ..pod("a-1") };
        let directory = directory(vec![grpc], vec![], vec![]);
        let listed = |ports: &[u16]| {
            let called = ports.iter().copied().filter_map(NonZeroU16::new).collect();
            ports_to_list(called, &Vec::from_iter(directory.pods())).len()
        };
        assert_eq!(listed(&[2380, 50_051]), 2);
        assert_eq!(listed(&[2380, 41_873]), 0);
        assert_eq!(listed(&Vec::from_iter(1..=101)), 0);
    }

    #[test]
    fn a_name_that_is_taken_or_no_label_is_changed() {
        assert_eq!(
            free_name::<PolicyName>("api.v1", &["api-v1".to_owned()].into()).unwrap().as_str(),
            "api-v1-2"
        );
    }
}
