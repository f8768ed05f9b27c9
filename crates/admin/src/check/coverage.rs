//! Whether each pod's calls, in and out, all pass through its proxy.

use borough_api::{
    coverage::{containers_in_words, ports_in_words},
    v1::{Coverage, HealthResponse, PortCoverage, port_coverage::State},
};
use serde_json::{Value, json};

use super::{finding::Finding, health::some_of};

/// Pods with the same coverage.
struct Group<'a> {
    coverage: &'a Coverage,
    /// An enforcing Policy selects them.
    is_guarded: bool,
    pods: Vec<&'a str>,
}

pub(super) fn examine(health: &HealthResponse) -> Vec<Finding> {
    let mut groups = Vec::<Group>::new();
    for proxy in &health.proxies {
        let Some(coverage) = &proxy.coverage else { continue };
        let is_guarded = proxy.is_guarded;
        match groups
            .iter_mut()
            .find(|group| group.coverage == coverage && group.is_guarded == is_guarded)
        {
            Some(group) => group.pods.push(&proxy.pod),
            None => groups.push(Group { coverage, is_guarded, pods: vec![&proxy.pod] }),
        }
    }
    let findings = groups.iter().map(of_coverage).chain(groups.iter().filter_map(of_policy));
    findings.chain(of_socket_balancer(&groups)).collect()
}

fn of_socket_balancer(groups: &[Group]) -> Option<Finding> {
    let affected = groups.iter().filter(|group| group.coverage.has_socket_balancer);
    let pods = Vec::from_iter(affected.flat_map(|group| group.pods.iter().copied()));
    let detail = format!(
        "{}: a socket load balancer, such as Cilium's, replaces a Service's address before nftables sees it. So calls from there get none of the Service's routes, retries and balancing",
        some_of(&pods)
    );
    let remedy = "Inject with rootless capture, or have the cluster's admin set Cilium's socketLB.hostNamespaceOnly=true.";
    (!pods.is_empty()).then(|| Finding {
        extra: Some(json!({"cause": "socketLoadBalancer", "pods": pods})),
        ..Finding::warning("capture", detail, remedy)
    })
}

fn of_coverage(Group { coverage, pods, .. }: &Group) -> Finding {
    let ports = Vec::from_iter(
        coverage.ports.iter().map(|port| format!("{} {}", port.port, words(port).1)),
    );
    let ports = if ports.is_empty() { "no port".to_owned() } else { ports.join(", ") };
    let mut detail = format!("{}: {ports}", some_of(pods));
    if !coverage.unlaunched.is_empty() {
        detail += &format!("; no launcher runs in {}", containers_in_words(&coverage.unlaunched));
    }
    if coverage.has_unlaunched_programs() {
        detail += "; dials by address can go in plaintext";
    }
    let mut finding = match coverage.remedy() {
        Some(remedy) => Finding::warning("coverage", detail, remedy),
        None => Finding::ok("coverage", detail),
    };
    let ports = coverage
        .ports
        .iter()
        .map(|port| json!({"port": port.port, "state": words(port).0, "meshed": port.is_meshed}));
    finding.extra = Some(json!({
        "pods": pods,
        "mode": coverage.mode,
        "ports": ports.collect::<Value>(),
        "unlaunched": coverage.unlaunched,
        "holdsReadiness": coverage.holds_readiness,
    }));
    finding
}

/// `None` if nothing keeps an enforcing Policy from holding.
fn of_policy(Group { coverage, is_guarded, pods }: &Group) -> Option<Finding> {
    let remedy = coverage.remedy().filter(|_| *is_guarded)?;
    let open = coverage.open_ports();
    let pods = some_of(pods);
    if open.is_empty() {
        let detail = format!(
            "the proxy keeps {pods} from becoming Ready, until it has seen which ports the app opens"
        );
        return coverage.holds_readiness.then(|| Finding::warning("policy", detail, remedy));
    }
    let mut detail = format!(
        "a Policy is not in force: {} of {pods} can be reached around the proxy",
        ports_in_words(&open)
    );
    if coverage.holds_readiness {
        detail += ", which therefore keeps the pod from becoming Ready";
    }
    Some(Finding::failed("policy", detail, remedy))
}

/// The state of a port as JSON has it, and as text has it.
fn words(port: &PortCoverage) -> (&'static str, &'static str) {
    match port.state() {
        State::TakenOver => ("takenOver", "taken over"),
        State::Redirected => ("redirected", "redirected"),
        State::MeshOnly => ("meshOnly", "for the mesh only"),
        State::Private => ("private", "private to the pod"),
        State::NotListening => ("notListening", "not listened on"),
        State::Open | State::OpenAtAddress => ("open", "open around the proxy"),
        State::Unspecified => ("unknown", "not known"),
    }
}

#[cfg(test)]
mod tests {
    use borough_api::v1::ProxyHealth;

    use super::{super::finding::Status, *};

    fn unlaunched(state: State) -> Coverage {
        Coverage {
            mode: "launcher".into(),
            ports: vec![PortCoverage { port: 80, state: state.into(), is_meshed: true }],
            unlaunched: vec!["db".into()],
            ..Coverage::default()
        }
    }

    fn findings(coverage: Coverage, is_guarded: bool) -> Vec<Finding> {
        let coverage = Some(coverage);
        let proxy = ProxyHealth { pod: "db-0".into(), coverage, is_guarded, ..Default::default() };
        examine(&HealthResponse { proxies: vec![proxy], ..Default::default() })
    }

    fn statuses(coverage: Coverage, is_guarded: bool) -> Vec<Status> {
        findings(coverage, is_guarded).iter().map(|finding| finding.status).collect()
    }

    #[test]
    fn an_open_port_fails_only_under_an_enforcing_policy() {
        assert_eq!(statuses(unlaunched(State::Open), false), [Status::Warning]);
        assert_eq!(statuses(unlaunched(State::Open), true), [Status::Warning, Status::Failed]);
        let covered = Coverage { unlaunched: vec![], ..unlaunched(State::TakenOver) };
        assert_eq!(statuses(covered, true), [Status::Ok]);
    }

    #[test]
    fn a_socket_load_balancer_is_a_warning_with_ciliums_setting() {
        let redirected = Coverage { mode: "nftables".into(), ..Coverage::default() };
        assert_eq!(statuses(redirected.clone(), false), [Status::Ok]);
        let finding =
            findings(Coverage { has_socket_balancer: true, ..redirected }, false).remove(1);
        assert_eq!(finding.status, Status::Warning);
        assert!(finding.to_string().contains("socketLB.hostNamespaceOnly"), "{finding}");
    }

    #[test]
    fn an_unlaunched_container_is_a_warning_with_no_open_port_too() {
        let [finding] = findings(unlaunched(State::NotListening), true).try_into().unwrap();
        assert_eq!(finding.status, Status::Warning);
        assert!(finding.detail.contains("no launcher runs in container db"), "{finding}");
        assert_eq!(finding.extra.unwrap()["unlaunched"], json!(["db"]));
    }

    #[test]
    fn a_pod_that_is_kept_from_becoming_ready_is_named() {
        for (state, status) in
            [(State::Open, Status::Failed), (State::NotListening, Status::Warning)]
        {
            let held = Coverage { holds_readiness: true, ..unlaunched(state) };
            let finding = findings(held, true).remove(1);
            assert_eq!(finding.status, status);
            assert!(finding.detail.contains("from becoming Ready"), "{finding}");
        }
    }
}
