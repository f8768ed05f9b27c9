//! Whether each port of each pod can be reached only through its proxy.

use std::collections::BTreeMap;

use borough_api::v1::{Coverage, HealthResponse, PortCoverage, port_coverage::State};
use borough_config::{Mode, keys};
use serde_json::{Value, json};

use super::{finding::Finding, health::some_of};

/// One finding for all the pods that fare alike.
pub(super) fn examine(health: &HealthResponse) -> Vec<Finding> {
    let mut groups: Vec<(&Coverage, Vec<&str>)> = Vec::new();
    for (pod, coverage) in
        health.proxies.iter().filter_map(|it| Some((it.pod.as_str(), it.coverage.as_ref()?)))
    {
        match groups.iter_mut().find(|(known, _)| *known == coverage) {
            Some((_, pods)) => pods.push(pod),
            None => groups.push((coverage, vec![pod])),
        }
    }
    groups
        .into_iter()
        .map(|(coverage, pods)| finding(coverage, &pods))
        .chain(unguarded(health))
        .collect()
}

/// The ports at which a Policy does not hold for plaintext.
fn unguarded(health: &HealthResponse) -> Vec<Finding> {
    let mut pods_by_port = BTreeMap::<_, Vec<_>>::new();
    for proxy in health.proxies.iter().filter(|proxy| proxy.is_guarded) {
        let ports = proxy.coverage.iter().flat_map(|coverage| &coverage.ports);
        for port in ports.filter(|port| {
            matches!(port.state(), State::Open | State::OpenAtAddress | State::Unspecified)
        }) {
            pods_by_port.entry(port.port).or_default().push(proxy.pod.as_str());
        }
    }
    let findings = pods_by_port.into_iter().map(|(port, pods)| {
        let detail = format!("port {port} of {} can be reached around the proxy, where no Policy holds", some_of(&pods));
        Finding::warning("policy", detail, "Have it taken over, as `coverage` says. `borough policy network` prints a second fence.")
    });
    findings.collect()
}

fn finding(coverage: &Coverage, pods: &[&str]) -> Finding {
    let ports = Vec::from_iter(
        coverage.ports.iter().map(|port| format!("{} {}", port.port, words(port).1)),
    );
    let ports = if ports.is_empty() { "no port".to_owned() } else { ports.join(", ") };
    let detail = format!("{}: {ports}", some_of(pods));
    let mut finding = match coverage.ports.iter().find_map(|port| remedy(port, coverage)) {
        Some(remedy) => Finding::warning("coverage", detail, remedy),
        None => Finding::ok("coverage", detail),
    };
    let ports = coverage
        .ports
        .iter()
        .map(|it| json!({"port": it.port, "state": words(it).0, "meshed": it.is_meshed}));
    finding.particulars =
        Some(json!({"pods": pods, "mode": coverage.mode, "ports": ports.collect::<Value>()}));
    finding
}

/// For programs, and for people.
fn words(port: &PortCoverage) -> (&'static str, &'static str) {
    match port.state() {
        State::TakenOver if !port.is_meshed => ("takenOver", "taken over but not declared"),
        State::TakenOver => ("takenOver", "taken over"),
        State::Redirected => ("redirected", "redirected"),
        State::MeshOnly => ("meshOnly", "for the mesh only"),
        State::Private => ("private", "private to the pod"),
        State::NotListening => ("notListening", "not listened on"),
        State::Open | State::OpenAtAddress => ("open", "open around the proxy"),
        State::Unspecified => ("unknown", "not known"),
    }
}

fn remedy(port: &PortCoverage, Coverage { mode, trouble, .. }: &Coverage) -> Option<String> {
    let (number, takeover) = (port.port, keys::TAKEOVER);
    Some(match (port.state(), mode.parse()) {
        (State::TakenOver, _) if !port.is_meshed => {
            format!("Meshed callers reach port {number} in plaintext. Declare it in the pod.")
        }
        (State::OpenAtAddress, _) => {
            format!(
                "The app binds port {number} at the pod's own address. Have it bind all addresses, or use nftables capture."
            )
        }
        (State::Open | State::Unspecified, _) if !trouble.is_empty() => {
            format!("Port {number} cannot be taken over: {trouble}.")
        }
        (State::Open, Ok(Mode::Off)) => {
            format!("Takeover is off. Inject the pod again without that, to cover port {number}.")
        }
        (State::Open, Ok(Mode::Launcher)) => {
            format!(
                "Port {number} was bound without the launcher. Give its container a `command`, and inject it again."
            )
        }
        (State::Open, _) => format!(
            "The library did not see port {number} bound. For a static or Go binary, annotate the pod {takeover}: launcher; \
             for musl with envFrom, {takeover}: preload. Then inject it again."
        ),
        _ => return None,
    })
}
