//! What a plane says of its replicas, of versions, of a move and of auto-injection.

use std::collections::BTreeSet;

use borough_api::{
    release::{are_too_far_apart, is_outdated},
    v1::{HealthResponse, Move, ProxyHealth},
};
use borough_config::{Namespace, PlaneRef, VERSION};

use super::{
    finding::Finding,
    health::{setup_command, some_of},
};

pub(super) fn examine(
    health: &HealthResponse,
    plane: &PlaneRef,
    namespace: &Namespace,
) -> Vec<Finding> {
    let mut findings = replicas(health, plane);
    findings.extend(holders(health, namespace));
    findings.extend(versions(health, plane, namespace));
    findings.extend(health.moves.iter().flat_map(|status| moving(status, plane, namespace)));
    findings.extend(health.uninjected.iter().map(|workload| {
        let remedy = if health.may_inject { "Put its manifest through `borough inject`.".to_owned() } else { format!("Put its manifest through `borough inject`, or apply the output of `{} --auto-inject`.", setup_command(plane, namespace)) };
        Finding::warning("inject", format!("{} asks for a proxy in vain: {}", workload.workload, workload.reason), remedy)
    }));
    if health.may_inject && health.uninjected.is_empty() {
        findings.push(Finding::ok("inject", "the plane injects the workloads that ask"));
    }
    findings
}

fn replicas(health: &HealthResponse, plane: &PlaneRef) -> Vec<Finding> {
    let Some((answering, others)) = health.replicas.split_first() else { return Vec::new() };
    let unheard = others.iter().filter(|replica| !replica.error.is_empty()).map(|replica| {
        Finding::warning(
            "replicas",
            format!("{} does not hear the proxies of {}, so its figures may be partial: {}", answering.pod, replica.pod, replica.error),
            "If both run, see that a NetworkPolicy lets the plane's pods reach each other at port 7444.",
        )
    });
    let mut findings: Vec<_> = unheard.collect();
    for replica in health.replicas.iter().filter(|replica| replica.is_cut_off) {
        findings.push(Finding::failed(
            "replicas",
            format!("{} is cut off from the API server, and leaves its proxies to another replica", replica.pod),
            format!(
                "See that its node and the NetworkPolicies let it reach the API server, or have it replaced: kubectl delete pod -n {} {}",
                plane.namespace, replica.pod
            ),
        ));
    }
    match health.replicas.iter().find(|replica| replica.writes) {
        _ if answering.is_cut_off => {}
        _ if !health.lease_error.is_empty() => {
            let remedy = format!(
                "It stores nothing until then. Apply the output of `{}` again.",
                setup_command(plane, &plane.namespace)
            );
            findings.push(Finding::failed("replicas", &health.lease_error, remedy));
        }
        None => findings.push(Finding::warning(
            "replicas",
            "no replica writes just now",
            "Another takes over within 20 seconds.",
        )),
        Some(writer) if findings.is_empty() && !others.is_empty() => {
            findings.push(Finding::ok(
                "replicas",
                format!("{} hears every other replica, and {} writes", answering.pod, writer.pod),
            ));
        }
        Some(_) => {}
    }
    findings
}

/// With one or two replicas each holds everything, so there is nothing to say.
fn holders(health: &HealthResponse, namespace: &Namespace) -> Option<Finding> {
    let holders = &health.metrics_holders;
    (health.replicas.len() > 2 && !holders.is_empty()).then(|| {
        let detail = format!("the metrics of {namespace} are held by {}", holders.join(" and "));
        Finding::ok("replicas", detail)
    })
}

fn versions(health: &HealthResponse, plane: &PlaneRef, namespace: &Namespace) -> Vec<Finding> {
    let release = &health.version;
    let update = format!("borough update -n {namespace} --plane {plane} | kubectl apply -f -");
    let (too_far, outdated): (Vec<_>, Vec<_>) = health
        .proxies
        .iter()
        .filter(|proxy| is_outdated(proxy, health))
        .partition(|proxy| are_too_far_apart(&proxy.version, release));
    let listed = |proxies: &[&ProxyHealth]| {
        some_of(&Vec::from_iter(BTreeSet::from_iter(
            proxies.iter().map(|proxy| proxy.workload.as_str()),
        )))
    };
    let details = |proxies: &[&ProxyHealth]| {
        let pods = proxies.iter().map(|proxy| serde_json::json!({"pod": proxy.pod, "workload": proxy.workload, "image": proxy.image, "version": proxy.version}));
        Some(serde_json::json!({"outdated": Vec::from_iter(pods)}))
    };
    let mut findings = Vec::new();
    if let Some(first) = too_far.first() {
        let detail = format!(
            "release {} is more than one minor version from the plane's {release}, in {}",
            first.version,
            listed(&too_far)
        );
        findings.push(Finding {
            extra: details(&too_far),
            ..Finding::failed("versions", detail, format!("Update them with: {update}"))
        });
    }
    if !outdated.is_empty() {
        let detail = format!(
            "outdated proxies, which are not the plane's {}: {}",
            health.proxy_image,
            listed(&outdated)
        );
        findings.push(Finding {
            extra: details(&outdated),
            ..Finding::warning(
                "versions",
                detail,
                format!("They go on working. Update them with: {update}"),
            )
        });
    }
    if are_too_far_apart(VERSION, release) {
        findings.push(Finding::warning(
            "versions",
            format!("this CLI is release {VERSION}, and the plane {release}"),
            "Use the CLI of the plane's release.",
        ));
    }
    findings
}

fn moving(status: &Move, plane: &PlaneRef, namespace: &Namespace) -> Vec<Finding> {
    let Move { plane: other, is_sibling, obstacles, own_proxies, its_proxies } = status;
    if !is_sibling {
        let name = other.rsplit('/').next().unwrap_or_default();
        return vec![Finding::warning(
            "move",
            format!(
                "{other} has proxies here too and is no sibling, so calls between the two planes' pods go in plaintext"
            ),
            format!(
                "Before moving a workload, run: borough federation siblings {name} {} -n {} | kubectl apply -f -",
                plane.name, plane.namespace
            ),
        )];
    }
    if !obstacles.is_empty() {
        return obstacles
            .iter()
            .map(|obstacle| {
                Finding::failed(
                    "move",
                    format!("move nothing yet: {}", obstacle.detail),
                    &obstacle.remedy,
                )
            })
            .collect();
    }
    let is_home = *namespace == plane.namespace;
    let place = if is_home { "in all members" } else { "here" };
    let spare = match (own_proxies, its_proxies) {
        (0, 1..) if is_home => format!(
            ". {plane} can be uninstalled, or moved to with `borough inject --plane {plane}`"
        ),
        (1.., 0) if is_home => format!(
            ". {other} can be uninstalled, or moved to with `borough inject --plane {other}`"
        ),
        _ => String::new(),
    };
    vec![Finding::ok(
        "move",
        format!(
            "workloads can move either way; {place}, {plane} has {own_proxies} proxies and {other} has {its_proxies}{spare}"
        ),
    )]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_holders_are_named_only_where_replicas_share_the_members() {
        let is_named = |replicas, holders: &[&str]| {
            let health = HealthResponse {
                replicas: vec![Default::default(); replicas],
                metrics_holders: holders.iter().map(ToString::to_string).collect(),
                ..Default::default()
            };
            super::holders(&health, &"a".parse().unwrap()).is_some()
        };
        assert!(is_named(3, &["plane-0", "plane-2"]));
        assert!(!is_named(2, &["plane-0", "plane-1"]) && !is_named(3, &[]));
    }

    #[test]
    fn a_proxy_of_an_adjacent_release_is_outdated_and_one_further_off_fails() {
        let verdict = |image: &str, version: &str| {
            let proxy =
                ProxyHealth { image: image.into(), version: version.into(), ..Default::default() };
            let health = HealthResponse {
                version: "0.2.1".into(),
                proxy_image: "new".into(),
                proxies: vec![proxy],
                ..Default::default()
            };
            let findings = versions(&health, &"a/main".parse().unwrap(), &"a".parse().unwrap());
            findings.iter().find(|finding| finding.extra.is_some()).map(Finding::has_failed)
        };
        assert_eq!([verdict("new", "0.2.1"), verdict("new", "")], [None; 2]);
        assert_eq!(
            [
                verdict("old", "0.2.1"),
                verdict("new", "0.2.0"),
                verdict("old", "0.1.9"),
                verdict("old", "0.3.0")
            ],
            [Some(false); 4]
        );
        assert_eq!(
            [verdict("old", "0.0.1"), verdict("old", "0.4.0"), verdict("old", "1.1.0")],
            [Some(true); 3]
        );
    }
}
