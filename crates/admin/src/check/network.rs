//! NetworkPolicies that get in the mesh's way, or that the mesh gets round.

use std::collections::{BTreeMap, BTreeSet};

use borough_api::v1::{HealthResponse, Peer};
use borough_cluster::kubernetes::{describe, has_code, timed};
use borough_config::{PlaneRef, Role, document::DocumentRef, keys, policy::InForce, ports};
use borough_manifest::{
    PLAINTEXT_OPENING_PREFIX, PlaintextPeers, UNMESHED_FENCE_PREFIX, network_policy, open_to_plane,
    plaintext_opening, unmeshed_fence,
};
use k8s_openapi::api::{core::v1::Pod, networking::v1::NetworkPolicy};
use kube::{Api, Client, ResourceExt, api::ListParams};

use super::{
    egress_fence,
    finding::Finding,
    gateway_network::Paths,
    health::some_of,
    network_policy::{EffectiveRules, declared},
};
use crate::live::labels_of;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Problem {
    BlocksIngress(u16),
    BlocksEgress(u16),
    TunnelOpens(BTreeSet<u16>),
    /// Another NetworkPolicy opens this port, which the one made for a Policy closes.
    Defeats(u16),
    /// A Policy lists this namespace, which cannot reach the tunnel.
    KeepsOut(String),
    /// A Policy lists a peer whose calls come from the gateway, which cannot reach the tunnel.
    KeepsOutGateway,
}

impl Problem {
    /// `names` are the NetworkPolicies that cause the problem, and `pods` the pods that have it.
    fn to_finding(&self, names: &str, pods: &str) -> Finding {
        let (detail, remedy) = match self {
            Self::BlocksIngress(port) => (
                format!("{names} keeps the mesh out of {pods}"),
                format!("Allow ingress to TCP port {port}."),
            ),
            Self::BlocksEgress(port) => (
                format!("{names} keeps {pods} from the mesh"),
                format!("Allow egress to TCP port {port}."),
            ),
            Self::KeepsOut(namespace) => (
                format!("{names} keeps {namespace} from the tunnel of {pods}, though a Policy lists it"),
                "Apply the output of `borough policy network`.".to_owned(),
            ),
            Self::KeepsOutGateway => (
                format!("{names} keeps the gateway from the tunnel of {pods}, though a Policy lists a peer behind it"),
                "Apply the output of `borough policy network`.".to_owned(),
            ),
            Self::Defeats(port) => (
                format!("{names} defeats Borough's: it opens port {port} of {pods}"),
                "NetworkPolicies add up. Take that port out of it, or list its callers as plaintext in the Policy.".to_owned(),
            ),
            Self::TunnelOpens(ports) => {
                let ports = ports.iter().map(u16::to_string).collect::<Vec<_>>().join(", ");
                (
                    format!("{names} closes port {ports} of {pods}, but the tunnel opens it to more callers"),
                    "Give the pod a Policy, or allow port 7643 only from those who may reach that port.".to_owned(),
                )
            }
        };
        Finding::warning("network", detail, remedy)
    }
}

pub(super) async fn examine(
    client: &Client,
    api: &borough_api::Client,
    health: &HealthResponse,
    peers: &[Peer],
) -> Vec<Finding> {
    let plane = api.plane();
    let namespace = api.namespace();
    let list = async {
        let policies = Api::<NetworkPolicy>::namespaced(client.clone(), namespace.as_str());
        let policies = timed(policies.list(&ListParams::default())).await?.items;
        let ours = labels_of(plane);
        let pods = Api::<Pod>::namespaced(client.clone(), namespace.as_str());
        let pods = if policies.is_empty() {
            Vec::new()
        } else {
            timed(pods.list(&ListParams::default().labels(&ours))).await?.items
        };
        kube::Result::Ok((policies, pods))
    };
    match list.await {
        Ok((policies, _)) if policies.is_empty() => Vec::new(),
        Ok((policies, pods)) => {
            let read = async {
                let known = api.policies().await?;
                let fences = egress_fence::outdated(&policies, namespace, &known, peers)?;
                anyhow::Ok((crate::policy::in_force(&known)?, fences))
            };
            match read.await {
                Ok((in_force, egress_fences)) => {
                    findings(&policies, &pods, health, &in_force, Paths { plane, peers })
                        .into_iter()
                        .chain(outdated(&policies, &in_force, plane))
                        .chain(stale_fences(&policies, &in_force))
                        .chain(egress_fences)
                        .collect()
                }
                Err(error) => vec![Finding::warning("network", error.to_string(), "Try again.")],
            }
        }
        Err(error) if has_code(&error, 403) => {
            vec![Finding::skipped(
                "network",
                format!("you may not read the NetworkPolicies and pods of {namespace}"),
            )]
        }
        Err(error) => vec![Finding::warning("network", describe(&error), "Try again.")],
    }
}

fn is_ours(policy: &NetworkPolicy) -> bool {
    let name = policy.name_any();
    name.starts_with(PLAINTEXT_OPENING_PREFIX)
        || DocumentRef::of_config_map(&name).is_some_and(|reference| reference.plane.is_none())
}

/// A NetworkPolicy that was made for an earlier version of a Policy keeps new callers from the tunnel.
fn outdated(policies: &[NetworkPolicy], in_force: &[InForce], plane: &PlaneRef) -> Vec<Finding> {
    let current = in_force.iter().flat_map(|policy| {
        [
            network_policy(policy),
            network_policy(policy).map(|object| open_to_plane(object, plane)),
            plaintext_opening(policy, PlaintextPeers::AnyPod),
            plaintext_opening(policy, PlaintextPeers::Anyone),
        ]
    });
    let current: Vec<NetworkPolicy> =
        current.flatten().filter_map(|object| serde_json::from_value(object).ok()).collect();
    let stale = policies.iter().filter(|policy| is_ours(policy)).filter(|live| {
        !current
            .iter()
            .any(|wanted| wanted.name_any() == live.name_any() && wanted.spec == live.spec)
    });
    let findings = stale.map(|live| {
        let remedy = "Apply the output of `borough policy network` again, or delete it if that no longer has it.";
        Finding::warning("network", format!("NetworkPolicy {} no longer matches an enforcing Policy", live.name_any()), remedy)
    });
    findings.collect()
}

/// `kubectl apply` deletes nothing, so what `render` printed for an enforcing Policy outlasts it.
fn stale_fences(policies: &[NetworkPolicy], in_force: &[InForce]) -> Vec<Finding> {
    let findings = policies.iter().filter_map(|live| {
        let name = live.name_any();
        let policy = name.strip_prefix(UNMESHED_FENCE_PREFIX)?;
        let wanted = in_force
            .iter()
            .filter(|in_force| in_force.name == policy)
            .filter_map(|enforcing| unmeshed_fence(&enforcing.namespace, &enforcing.name, &enforcing.spec))
            .filter_map(|object| serde_json::from_value::<NetworkPolicy>(object).ok());
        let wanted = Vec::from_iter(wanted);
        if wanted.is_empty() {
            let namespace = live.namespace().unwrap_or_default();
            return Some(Finding::warning(
                "network",
                format!("NetworkPolicy {name} still closes pods that have no proxy, though no Policy {policy} is enforcing"),
                format!("Delete it with: kubectl delete networkpolicy -n {namespace} {name}"),
            ));
        }
        wanted.iter().all(|fence| fence.spec != live.spec).then(|| {
            Finding::warning(
                "network",
                format!("NetworkPolicy {name} no longer matches the Policy {policy}"),
                "Apply all that `borough render` prints for that Policy.",
            )
        })
    });
    findings.collect()
}

fn findings(
    policies: &[NetworkPolicy],
    pods: &[Pod],
    health: &HealthResponse,
    in_force: &[InForce],
    paths: Paths,
) -> Vec<Finding> {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for pod in pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()) {
        let proxy = health.proxies.iter().find(|proxy| proxy.pod == pod.name_any());
        // The tunnel opens each port at which the app listens, whether or not the pod declares it.
        let reported =
            proxy.iter().flat_map(|proxy| &proxy.coverage).flat_map(|coverage| &coverage.ports);
        let served = reported.filter(|port| port.is_meshed || port.is_served());
        let served = Vec::from_iter(served.filter_map(|port| port.port.try_into().ok()));
        let mut problems = problems(policies, pod, &served);
        problems.extend(kept_out(policies, pod, in_force));
        problems.extend(gateway_problems(policies, pod, in_force, paths));
        // If a Policy guards the pod, that decides who comes through the tunnel.
        problems.retain(|(problem, _)| {
            !matches!(problem, Problem::TunnelOpens(_))
                || !proxy.is_some_and(|proxy| proxy.is_guarded)
        });
        for problem in
            problems.into_iter().chain(defeats(policies, pod, served.into_iter().collect()))
        {
            found
                .entry(problem)
                .or_default()
                .push(pod.metadata.name.as_deref().unwrap_or_default());
        }
    }
    let findings = found.into_iter().map(|((problem, names), pods)| {
        problem.to_finding(&format!("NetworkPolicy {}", names.join(", ")), &some_of(&pods))
    });
    findings.collect()
}

fn kept_out(
    policies: &[NetworkPolicy],
    pod: &Pod,
    in_force: &[InForce],
) -> Vec<(Problem, Vec<String>)> {
    let fence = EffectiveRules::of(pod, policies, true);
    let selecting = in_force.iter().filter(|policy| {
        policy.spec.selects(pod.labels()) && !pod.labels().contains_key(keys::ROLE)
    });
    let listed = selecting.flat_map(|policy| {
        let sources = policy
            .spec
            .allow
            .iter()
            .flat_map(|rule| &rule.from)
            .filter(|source| source.plaintext.is_none() && source.peer.is_none());
        sources.map(|source| source.namespace.as_ref().unwrap_or(&policy.namespace).to_string())
    });
    let shut =
        BTreeSet::from_iter(listed).into_iter().filter(|namespace| fence.keeps_out(namespace));
    shut.map(|namespace| (Problem::KeepsOut(namespace), fence.names.clone())).collect()
}

fn gateway_problems(
    policies: &[NetworkPolicy],
    pod: &Pod,
    in_force: &[InForce],
    paths: Paths,
) -> Vec<(Problem, Vec<String>)> {
    let ingress = EffectiveRules::of(pod, policies, true);
    let egress = EffectiveRules::of(pod, policies, false);
    let closed = paths.dialled_by(pod).into_iter().filter(|port| !egress.allows(*port));
    let mut problems =
        Vec::from_iter(closed.map(|port| (Problem::BlocksEgress(port), egress.names.clone())));
    let role = pod.labels().get(keys::ROLE);
    if role.is_some_and(|role| role == Role::Gateway.as_str()) && !ingress.allows(ports::GATEWAY) {
        problems.push((Problem::BlocksIngress(ports::GATEWAY), ingress.names));
    } else if paths.is_kept_from(pod, policies, in_force) {
        problems.push((Problem::KeepsOutGateway, ingress.names));
    }
    problems
}

/// The user's own NetworkPolicies that open a port of the app to more callers than Borough's does.
fn defeats(
    policies: &[NetworkPolicy],
    pod: &Pod,
    mut ports: BTreeSet<u16>,
) -> Vec<(Problem, Vec<String>)> {
    let (ours, others): (Vec<_>, Vec<_>) = policies.iter().cloned().partition(is_ours);
    let fence = EffectiveRules::of(pod, &ours, true);
    ports.extend(declared(pod, false).filter_map(|port| u16::try_from(port.container_port).ok()));
    let others = others
        .chunks(1)
        .map(|other| EffectiveRules::of(pod, other, true))
        .filter(|other| !other.names.is_empty() && !fence.names.is_empty());
    let opened = others.flat_map(|other| {
        let ports = ports.iter().filter(|port| other.opens_more_than(&fence, **port));
        Vec::from_iter(ports.map(|port| (Problem::Defeats(*port), other.names.clone())))
    });
    opened.collect()
}

/// `meshed` are the ports that its proxy says it opens.
fn problems(policies: &[NetworkPolicy], pod: &Pod, meshed: &[u16]) -> Vec<(Problem, Vec<String>)> {
    let [ingress, egress] =
        [true, false].map(|is_ingress| EffectiveRules::of(pod, policies, is_ingress));
    let mut problems = Vec::new();
    let mut note = |fence: &EffectiveRules, problem| problems.push((problem, fence.names.clone()));
    match pod.labels().get(keys::ROLE) {
        Some(role) if role == Role::Plane.as_str() && !ingress.allows(ports::CONTROL) => {
            note(&ingress, Problem::BlocksIngress(ports::CONTROL))
        }
        Some(_) => {}
        None => {
            let declared =
                declared(pod, false).filter_map(|port| port.container_port.try_into().ok());
            let closed: BTreeSet<u16> = declared
                .chain(meshed.iter().copied())
                .filter(|port| ingress.is_bypassed_by_tunnel(*port))
                .collect();
            // A pod that is to take no calls at all needs no tunnel.
            let is_fenced = policies.chunks(1).any(|policy| {
                is_ours(&policy[0]) && !EffectiveRules::of(pod, policy, true).names.is_empty()
            });
            if !ingress.allows(ports::TUNNEL) && !ingress.rules.is_empty() && !is_fenced {
                note(&ingress, Problem::BlocksIngress(ports::TUNNEL));
            } else if ingress.allows(ports::TUNNEL) && !closed.is_empty() {
                note(&ingress, Problem::TunnelOpens(closed));
            }
            for port in
                [ports::CONTROL, ports::TUNNEL].into_iter().filter(|port| !egress.allows(*port))
            {
                note(&egress, Problem::BlocksEgress(port));
            }
        }
    }
    problems
}

#[cfg(test)]
mod tests {
    use borough_api::v1::{
        Coverage, ExportStatus, Import, PortCoverage, ProxyHealth, port_coverage::State,
    };

    use super::*;

    fn plane() -> PlaneRef {
        "shop/main".parse().unwrap()
    }

    fn parsed<T: serde::de::DeserializeOwned>(yaml: &str) -> T {
        serde_saphyr::from_str(yaml).unwrap()
    }

    #[test]
    fn the_tunnel_gets_round_at_an_undeclared_port_that_the_app_serves() {
        let pod = parsed("{metadata: {name: web}, spec: {containers: []}}");
        let pods = [pod];
        let policies =
            [parsed("spec: {policyTypes: [Ingress], ingress: [{ports: [{port: 7643}]}]}")];
        let found = |state: State| {
            let port = PortCoverage { port: 9090, state: state.into(), is_meshed: false };
            let coverage = Some(Coverage { ports: vec![port], ..Coverage::default() });
            let proxy = ProxyHealth { pod: "web".into(), coverage, ..ProxyHealth::default() };
            let health = HealthResponse { proxies: vec![proxy], ..HealthResponse::default() };
            let paths = Paths { plane: &"shop/main".parse().unwrap(), peers: &[] };
            findings(&policies, &pods, &health, &[], paths)
        };
        assert!(found(State::TakenOver)[0].detail.contains("closes port 9090 of web"));
        assert!(found(State::Private).is_empty());
    }

    /// What `policies` break for a pod of `lab` with these labels, if a Policy lists the peer `east`.
    fn cut_by(policies: &[NetworkPolicy], labels: &str) -> Vec<Problem> {
        let pod = parsed(&format!("{{metadata: {{namespace: lab, labels: {{{labels}}}}}}}"));
        let east = Peer {
            name: "east".into(),
            endpoint: "mesh.east.test:443".into(),
            via_gateway: true,
            exports: vec![ExportStatus::default()],
            imports: vec![Import::default()],
            accepted_namespaces: vec!["lab".into()],
            ..Peer::default()
        };
        let paths = Paths { plane: &"shop/main".parse().unwrap(), peers: &[east] };
        let found = gateway_problems(policies, &pod, &[listing_east()], paths);
        found.into_iter().map(|(problem, _)| problem).collect()
    }

    fn listing_east() -> InForce {
        let spec = "{selector: {}, allow: [{from: [{peer: east, namespace: bank}]}]}";
        parsed(&format!("{{name: api, namespace: lab, isBroken: false, spec: {spec}}}"))
    }

    #[test]
    fn a_default_deny_is_named_at_each_hop_through_the_gateway() {
        use Problem::{BlocksEgress, BlocksIngress, KeepsOutGateway};

        let deny = [parsed("spec: {policyTypes: [Ingress, Egress]}")];
        assert_eq!(cut_by(&deny, "app: api"), [BlocksEgress(7647), KeepsOutGateway]);
        assert_eq!(cut_by(&deny, "borough.mesh/role: plane"), [BlocksEgress(7647)]);
        assert_eq!(
            cut_by(&deny, "borough.mesh/role: gateway"),
            [BlocksEgress(443), BlocksEgress(7444), BlocksEgress(7643), BlocksIngress(7647)]
        );
    }

    #[test]
    fn a_pod_that_no_peer_lists_needs_no_way_to_the_gateway() {
        let east = Peer {
            via_gateway: true,
            imports: vec![Import::default()],
            accepted_namespaces: vec!["shop".into()],
            ..Peer::default()
        };
        let paths = Paths { plane: &"shop/main".parse().unwrap(), peers: &[east] };
        let dials_gateway = |namespace: &str| {
            let pod: Pod = parsed(&format!("{{metadata: {{namespace: {namespace}}}}}"));
            paths.dialled_by(&pod).contains(&ports::GATEWAY)
        };
        assert_eq!(["shop", "lab"].map(dials_gateway), [true, false]);
    }

    #[test]
    fn the_printed_network_policies_cut_no_hop_through_the_gateway() {
        let policy = listing_east();
        let printed =
            [network_policy(&policy), unmeshed_fence(&policy.namespace, "api", &policy.spec)];
        let printed = printed.map(|object| serde_json::from_value(object.unwrap()).unwrap());
        for role in ["app: api", "borough.mesh/role: plane", "borough.mesh/role: gateway"] {
            assert_eq!(cut_by(&printed, &format!("borough.mesh/plane-name: main, {role}")), []);
        }
    }

    #[test]
    fn a_fence_from_render_is_named_once_its_policy_is_in_audit_changed_or_gone() {
        let policy = |spec: &str| -> InForce {
            parsed(&format!("{{name: api, namespace: shop, isBroken: false, spec: {spec}}}"))
        };
        let enforcing = policy("{selector: {app: api}}");
        let fence = unmeshed_fence(&enforcing.namespace, "api", &enforcing.spec).unwrap();
        let live = [serde_json::from_value(fence).unwrap()];
        let said = |in_force: &[InForce]| -> String {
            let findings = stale_fences(&live, in_force).into_iter().chain(outdated(
                &live,
                in_force,
                &plane(),
            ));
            findings.map(|finding| finding.to_string()).collect()
        };
        assert_eq!(said(&[enforcing]), "");
        let delete = "kubectl delete networkpolicy -n shop borough.unmeshed.api";
        assert!(said(&[]).contains(delete));
        assert!(said(&[policy("{selector: {app: api}, mode: audit}")]).contains(delete));
        assert!(said(&[policy("{selector: {app: web}}")]).contains("no longer matches"));
    }

    #[test]
    fn an_opening_for_plaintext_is_named_once_its_policy_lists_none() {
        let policy = |from: &str| -> InForce {
            let spec = format!("{{selector: {{app: api}}, allow: [{{from: [{from}]}}]}}");
            parsed(&format!("{{name: api, namespace: shop, isBroken: false, spec: {spec}}}"))
        };
        let listing = [policy("{plaintext: 10.0.0.0/8}")];
        for peers in [PlaintextPeers::AnyPod, PlaintextPeers::Anyone] {
            let opening = plaintext_opening(&listing[0], peers).unwrap();
            let live: [NetworkPolicy; 1] = [serde_json::from_value(opening).unwrap()];
            assert!(outdated(&live, &listing, &plane()).is_empty());
            assert_eq!(outdated(&live, &[policy("{namespace: shop}")], &plane()).len(), 1);
        }
    }

    #[test]
    fn a_listed_namespace_that_is_kept_out_and_a_port_that_is_opened_wider_are_found() {
        let pod = serde_saphyr::from_str("{metadata: {namespace: shop}, spec: {containers: []}}")
            .unwrap();
        let rule = "{from: [{namespace: shop}, {namespace: bank}, {plaintext: 10.0.0.0/8}]}";
        let in_force: [InForce; 1] = [serde_saphyr::from_str(&format!("{{name: a, namespace: shop, isBroken: false, spec: {{selector: {{}}, allow: [{rule}]}}}}")).unwrap()];
        let other = |ingress| {
            serde_saphyr::from_str(&format!(
                "spec: {{policyTypes: [Ingress], ingress: [{ingress}]}}"
            ))
            .unwrap()
        };
        let ours: NetworkPolicy =
            serde_json::from_value(network_policy(&in_force[0]).unwrap()).unwrap();
        let kept = |policies: &[NetworkPolicy]| kept_out(policies, &pod, &in_force).len();
        assert_eq!(
            [
                kept(&[other("")]),
                kept(&[other("{from: [{podSelector: {}}]}")]),
                kept(&[other(""), ours.clone()])
            ],
            [2, 1, 0]
        );
        let opened = |ingress| defeats(&[ours.clone(), other(ingress)], &pod, [90].into()).len();
        assert_eq!(
            [
                "{ports: [{port: 90}]}",
                "{from: [{ipBlock: {cidr: 10.0.0.0/8}}]}",
                "{ports: [{port: 91}]}"
            ]
            .map(opened),
            [1, 0, 0]
        );
    }

    #[test]
    fn policies_add_up_and_each_way_of_being_wrong_is_told_apart() {
        let pod = "{metadata: {labels: {app: web}}, spec: {containers: [{name: a, ports: [{containerPort: 80, name: http}, {containerPort: 90}]}]}}";
        let found = |specs: &[&str]| {
            let policy = |spec| serde_saphyr::from_str(&format!("spec: {{{spec}}}")).unwrap();
            let policies: Vec<NetworkPolicy> = specs.iter().map(policy).collect();
            Vec::from_iter(
                problems(&policies, &serde_saphyr::from_str(pod).unwrap(), &[])
                    .into_iter()
                    .map(|(problem, _)| problem),
            )
        };
        let http = "policyTypes: [Ingress], ingress: [{ports: [{port: http}]}]";
        assert_eq!(found(&[http]), [Problem::BlocksIngress(7643)]);
        assert_eq!(
            found(&[
                http,
                "policyTypes: [Ingress], ingress: [{ports: [{port: 7000, endPort: 8000}]}]"
            ]),
            [Problem::TunnelOpens([90].into())]
        );
        assert_eq!(
            found(&[
                "policyTypes: [Egress], egress: [{ports: [{port: 7444}, {port: 7643, protocol: UDP}]}]"
            ]),
            [Problem::BlocksEgress(7643)]
        );
        let from_api = |port| {
            format!(
                "policyTypes: [Ingress], ingress: [{{from: [{{podSelector: {{matchLabels: {{app: api}}}}}}], ports: [{port}]}}]"
            )
        };
        let app = from_api("{port: 80}, {port: 90}");
        let anyones_tunnel = "policyTypes: [Ingress], ingress: [{ports: [{port: 7643}]}]";
        assert_eq!(found(&[&app, anyones_tunnel]), [Problem::TunnelOpens([80, 90].into())]);
        assert_eq!(found(&[&app, &from_api("{port: 7643}")]), []);
        assert_eq!(found(&[http, "policyTypes: [Ingress], ingress: [{}]"]), []);
        assert_eq!(
            found(&[
                "policyTypes: [Ingress]",
                "policyTypes: [Egress], podSelector: {matchLabels: {app: db}}"
            ]),
            []
        );
    }
}
