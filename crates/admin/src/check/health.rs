//! What a plane says of itself and of one namespace.

use std::collections::BTreeMap;

use borough_api::v1::{
    Coverage, DocumentStatus, HealthResponse, Instance, ProxyHealth, UncapturedService,
    document_status::State, instance, uncaptured_service::Reason,
};
use borough_config::{Namespace, PlaneRef, keys, pod::PROXY_CONTAINER};

use super::finding::Finding;
use crate::{
    claims::instance_state,
    policy::vacant::{Vacant, Workloads},
};

const NAMES_SHOWN: usize = 3;

pub(super) fn examine(
    health: &HealthResponse,
    plane: &PlaneRef,
    namespace: &Namespace,
    vacant: &[Vacant],
) -> Vec<Finding> {
    let mut findings = vec![Finding::ok(
        "api",
        format!("release {} answers, and you may stat {namespace}", health.version),
    )];
    findings.extend(ca(health));
    let setup = setup_command(plane, namespace);
    findings.extend(health.limits.iter().map(|limit| {
        if limit.is_failure {
            Finding::failed("limit", &limit.detail, &limit.remedy)
        } else {
            Finding::warning("limit", &limit.detail, &limit.remedy)
        }
    }));
    let is_of_limit = |error: &String| health.limits.iter().any(|limit| limit.detail == *error);
    findings.extend(health.watch_errors.iter().filter(|error| !is_of_limit(error)).map(|error| {
        Finding::failed(
            "watch",
            error,
            format!("If a right or an object is missing, apply the output of `{setup}` again."),
        )
    }));
    if !health.state_error.is_empty() {
        let remedy =
            format!("No namespace can join until then. Apply the output of `{setup}` again.");
        findings.push(Finding::failed("state", &health.state_error, remedy));
    }
    if !health.metrics_error.is_empty() {
        let remedy = format!(
            "A restart loses the metrics until then. If a right or the Secret is missing, apply the output of `{setup}` again."
        );
        findings.push(Finding::warning("metrics", &health.metrics_error, remedy));
    }
    findings.extend(health.documents.iter().map(|status| {
        let is_its = |vacant: &&Vacant| {
            status.reason == "NoPods"
                && vacant.kind.as_str() == status.kind
                && vacant.name == status.name
        };
        vacant.iter().find(is_its).map_or_else(|| document(status), vacant_policy)
    }));
    findings.extend(health.instances.iter().filter_map(|provided| instance(provided, namespace)));
    findings.extend(
        health
            .service_flaws
            .iter()
            .map(|flaw| Finding::warning("service", flaw, "It has no effect until it is mended.")),
    );
    findings.extend(health.balancing.iter().map(balancing));
    findings.push(proxies(health, namespace));
    findings.extend(revoked(health, plane));

    let mut capture = clashes(health);
    capture.extend(stale_answers(health));
    capture.extend(withdrawn(health));
    capture.extend(
        health.uncaptured_services.iter().filter_map(|service| uncaptured(service, health)),
    );
    if capture.is_empty() && !health.proxies.is_empty() {
        capture.push(Finding::ok(
            "capture",
            "no port clash keeps a meshed Service from being captured",
        ));
    }
    findings.extend(capture);
    findings
}

pub(super) fn setup_command(plane: &PlaneRef, namespace: &Namespace) -> String {
    if *namespace == plane.namespace {
        format!("borough install --plane {plane}")
    } else {
        format!("borough enroll -n {namespace} --plane {plane}")
    }
}

fn ca(health: &HealthResponse) -> Vec<Finding> {
    if health.ca_concerns.is_empty() {
        let domain = &health.trust_domain;
        let expiry = health.root_expiry.unwrap_or_default();
        let state = if health.ca_is_rotating { "is rotating its root" } else { "needs no care" };
        return vec![Finding::ok(
            "ca",
            format!("the CA of {domain} {state}; the root in use lasts until {expiry}"),
        )];
    }
    let findings = health.ca_concerns.iter().map(|concern| {
        if concern.is_failure {
            Finding::failed("ca", &concern.detail, &concern.remedy)
        } else {
            Finding::warning("ca", &concern.detail, &concern.remedy)
        }
    });
    findings.collect()
}

fn revoked(health: &HealthResponse, plane: &PlaneRef) -> Option<Finding> {
    let pods = Vec::from_iter(
        health.proxies.iter().filter(|proxy| proxy.revoked).map(|proxy| proxy.pod.as_str()),
    );
    let remedy =
        format!("Delete the pods. `{}` lists the revocations.", plane.ca_command("status"));
    (!pods.is_empty())
        .then(|| Finding::warning("proxies", format!("revoked: {}", some_of(&pods)), remedy))
}

fn instance(instance: &Instance, namespace: &Namespace) -> Option<Finding> {
    let remedy = match instance.state() {
        instance::State::Ready | instance::State::Deleting => return None,
        instance::State::Orphaned => format!(
            "If it is no longer wanted, delete it and its data with: kubectl delete configmap -n {namespace} {} --cascade=foreground",
            instance.record
        ),
        _ => format!("Its objects have the label {}={}.", keys::INSTANCE, instance.name),
    };
    let claim = if instance.claim.is_empty() {
        String::new()
    } else {
        format!(" of Claim {}", instance.claim)
    };
    Some(Finding::warning(
        "instance",
        format!("{}{claim} is {}: {}", instance.name, instance_state(instance), instance.detail),
        remedy,
    ))
}

fn document(status: &DocumentStatus) -> Finding {
    let DocumentStatus { config_map, kind, name, detail, remedy, .. } = status;
    let title =
        if kind.is_empty() { format!("ConfigMap {config_map}") } else { format!("{kind} {name}") };
    match status.state() {
        State::Ready => Finding::ok("document", format!("{title}: {detail}")),
        State::Rejected => Finding::failed(
            "document",
            format!(
                "{title} is {}: {detail}",
                if status.reason == "Refused" { "refused" } else { "rejected" }
            ),
            remedy,
        ),
        State::NotInForce => Finding::failed("document", format!("{title}: {detail}"), remedy),
        State::Pending | State::Unspecified => {
            Finding::warning("document", format!("{title}: {detail}"), remedy)
        }
    }
}

fn balancing(status: &DocumentStatus) -> Finding {
    let DocumentStatus { kind, name, detail, remedy, .. } = status;
    let check = if kind == "Service" { "fallback" } else { "topology" };
    let detail = format!("{kind} {name}: {detail}");
    if status.state() == State::Ready {
        Finding::ok(check, detail)
    } else {
        Finding::warning(check, detail, remedy)
    }
}

fn vacant_policy(vacant: &Vacant) -> Finding {
    let detail = format!("{} {}: {}", vacant.kind, vacant.name, vacant.detail());
    match vacant.workloads {
        Workloads::Injected(_) => Finding::ok("document", detail),
        Workloads::None => Finding::failed("document", detail, vacant.remedy()),
        Workloads::NotInjected(_) | Workloads::Unknown(_) => {
            Finding::warning("document", detail, vacant.remedy())
        }
    }
}

fn proxies(health: &HealthResponse, namespace: &Namespace) -> Finding {
    let proxies = health.proxies.iter().filter(|proxy| !proxy.revoked);
    let away = Vec::from_iter(
        proxies.clone().filter(|proxy| !proxy.connected).map(|proxy| proxy.pod.as_str()),
    );
    match (away.first(), proxies.count()) {
        (Some(first), _) => Finding::failed(
            "proxies",
            format!("not connected to the plane: {}", some_of(&away)),
            format!(
                "Read `kubectl logs -n {namespace} {first} -c {PROXY_CONTAINER}` and `kubectl describe -n {namespace} pod {first}`."
            ),
        ),
        (None, 0) => Finding::ok("proxies", "none yet; add them with `borough inject`"),
        (None, count) => Finding::ok("proxies", format!("{count} of {count} connected")),
    }
}

/// Only such a pod depends on what its proxy answers for a name. A launched program gets real
/// addresses, and is meshed as it dials them.
fn has_unlaunched_programs(proxy: &ProxyHealth) -> bool {
    proxy.connected && proxy.coverage.as_ref().is_none_or(Coverage::has_unlaunched_programs)
}

/// One finding for each Service, however many pods it concerns.
fn clashes(health: &HealthResponse) -> Vec<Finding> {
    let mut pods_by_clash = BTreeMap::<_, Vec<&str>>::new();
    for proxy in &health.proxies {
        for clash in
            proxy.clashes.iter().filter(|clash| clash.looked_up || has_unlaunched_programs(proxy))
        {
            pods_by_clash
                .entry((&clash.service, clash.port, clash.unreachable, !clash.looked_up))
                .or_default()
                .push(&proxy.pod);
        }
    }
    let findings = pods_by_clash.into_iter().map(|((service, port, unreachable, only_possible), pods)| {
        let effect = match (unreachable, only_possible) {
            (true, false) => "its name gets no answer",
            (true, true) => "its name would get no answer",
            (false, false) => "calls to it go in plaintext",
            (false, true) => "calls to it would go in plaintext",
        };
        let detail = format!("Service {service} has port {port}, which is also used in {}; from there {effect}", some_of(&pods));
        let remedy = "Run the caller behind the launcher, as `coverage` says. Or give the Service a `port` that its callers do not listen on.";
        if unreachable && !only_possible { Finding::failed("capture", detail, remedy) } else { Finding::warning("capture", detail, remedy) }
    });
    findings.collect()
}

fn pods_by_service(
    health: &HealthResponse,
    services: impl Fn(&ProxyHealth) -> &[String],
) -> impl Iterator<Item = (&String, String)> {
    let mut pods = BTreeMap::<_, Vec<&str>>::new();
    for proxy in &health.proxies {
        for service in services(proxy) {
            pods.entry(service).or_default().push(&proxy.pod);
        }
    }
    pods.into_iter().map(|(service, pods)| (service, some_of(&pods)))
}

fn stale_answers(health: &HealthResponse) -> impl Iterator<Item = Finding> {
    pods_by_service(
        health,
        |proxy| if has_unlaunched_programs(proxy) { &proxy.stale_answers } else { &[] },
    )
    .map(|(service, pods)| {
        Finding::warning(
            "capture",
            format!("Service {service} was not meshed when it was last looked up in {pods}"),
            "An app that keeps that answer or its connection calls in plaintext. Restart it.",
        )
    })
}

fn withdrawn(health: &HealthResponse) -> impl Iterator<Item = Finding> {
    pods_by_service(health, |proxy| &proxy.withdrawn).map(|(service, pods)| {
        Finding::warning(
            "capture",
            format!("Service {service} is no longer imported from a peer, so its name gets no answer in {pods}"),
            "See `borough federation status`. To call it in plaintext instead, replace those pods.",
        )
    })
}

/// `None` if no call of this namespace goes in plaintext for it.
fn uncaptured(service: &UncapturedService, health: &HealthResponse) -> Option<Finding> {
    let mut calls = "calls to it".to_owned();
    let (cause, remedy) = match service.reason() {
        Reason::NotTcp => {
            let callers = health.proxies.iter().filter(|proxy| has_unlaunched_programs(proxy));
            let callers = Vec::from_iter(callers.map(|proxy| proxy.pod.as_str()));
            if callers.is_empty() {
                return None;
            }
            calls += &format!(" from outside the launcher, in {},", some_of(&callers));
            let remedy = "Run those callers behind the launcher, as `coverage` says. Or move that port to a Service of its own.";
            ("has a port that is not TCP", remedy.to_owned())
        }
        Reason::OptedOut => (
            "has opted out",
            format!("Remove its annotation {}, unless that is meant.", keys::CAPTURE),
        ),
        Reason::Headless | Reason::Unspecified => {
            ("is not captured", "Use the CLI of the plane's release to see why.".to_owned())
        }
    };
    let detail = format!("Service {} {cause}, so {calls} go in plaintext", service.name);
    Some(Finding::warning("capture", detail, remedy))
}

pub(super) fn some_of(names: &[&str]) -> String {
    match names.split_at_checked(NAMES_SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => {
            format!("{} and {} more", shown.join(", "), rest.len())
        }
        _ => names.join(", "),
    }
}

#[cfg(test)]
mod tests {
    use borough_api::v1::PortClash;
    use borough_config::document::Kind;

    use super::*;

    #[test]
    fn names_that_are_not_captured_matter_only_to_programs_outside_the_launcher() {
        let warnings = |mode: &str, unlaunched: &[&str]| {
            let unlaunched = unlaunched.iter().map(ToString::to_string).collect();
            let proxy = ProxyHealth {
                connected: true,
                clashes: vec![PortClash { service: "a/db".into(), ..Default::default() }],
                stale_answers: vec!["a/db".into()],
                coverage: Some(Coverage { mode: mode.into(), unlaunched, ..Default::default() }),
                ..Default::default()
            };
            let health = HealthResponse { proxies: vec![proxy], ..Default::default() };
            let dns = UncapturedService { name: "dns".into(), reason: Reason::NotTcp.into() };
            clashes(&health).len()
                + stale_answers(&health).count()
                + uncaptured(&dns, &health).iter().count()
        };
        assert_eq!(warnings("launcher", &[]), 0);
        assert_eq!(warnings("launcher", &["app"]), 3);
        assert_eq!(warnings("off", &[]), 3);
    }

    #[test]
    fn a_policy_with_no_pod_fails_only_if_it_matches_no_workload() {
        let fails = |workloads| {
            vacant_policy(&Vacant { kind: Kind::Policy, name: "a".into(), workloads }).has_failed()
        };
        assert!(fails(Workloads::None));
        assert!(!fails(Workloads::Injected("CronJob/a".into())));
        assert!(!fails(Workloads::Unknown("forbidden".into())));
    }

    #[test]
    fn a_clash_is_one_finding_and_fails_only_when_a_lookup_got_no_answer() {
        let clashing = |unreachable, looked_up| {
            let clash = PortClash { service: "a/db".into(), port: 80, unreachable, looked_up };
            let proxies = (1..=5).map(|n| ProxyHealth {
                pod: format!("p{n}"),
                connected: true,
                clashes: vec![clash.clone()],
                ..Default::default()
            });
            let [finding] =
                clashes(&HealthResponse { proxies: proxies.collect(), ..Default::default() })
                    .try_into()
                    .unwrap();
            assert!(finding.detail.contains("p1, p2, p3 and 2 more"), "{finding}");
            finding.has_failed()
        };
        assert_eq!(
            [clashing(true, true), clashing(true, false), clashing(false, true)],
            [true, false, false]
        );
    }
}
