//! NetworkPolicies that get in the mesh's way, or that the mesh gets round.

use std::collections::{BTreeMap, BTreeSet};

use borough_api::v1::HealthResponse;
use borough_cluster::kubernetes::{describe, has_code, timed};
use borough_config::{Role, document::Carrier, keys, pod::PROXY_CONTAINER, ports};
use k8s_openapi::{
    api::{
        core::v1::{ContainerPort, Pod},
        networking::v1::{NetworkPolicy, NetworkPolicyPeer, NetworkPolicyPort},
    },
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::{
    Api, Client, ResourceExt,
    api::ListParams,
    core::{Selector, SelectorExt},
};

use super::{finding::Finding, health::some_of};

/// What the policies that select one pod allow in one direction.
struct Fence<'a> {
    names: Vec<String>,
    /// An empty list allows every port, or anyone.
    rules: Vec<(&'a [NetworkPolicyPort], &'a [NetworkPolicyPeer])>,
    pod: &'a Pod,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Problem {
    ShutsIn(u16),
    ShutsOut(u16),
    TunnelOpens(BTreeSet<u16>),
    /// It opens this port, which the fence of a Policy closes.
    Defeats(u16),
}

pub(super) async fn examine(
    client: &Client,
    api: &borough_api::Client,
    health: &HealthResponse,
) -> Vec<Finding> {
    let (plane, namespace) = (api.plane(), api.namespace());
    let list = async {
        let policies = Api::<NetworkPolicy>::namespaced(client.clone(), namespace.as_str());
        let policies = timed(policies.list(&ListParams::default())).await?.items;
        let ours = format!(
            "{}={},{}={}",
            keys::PLANE_NAMESPACE,
            plane.namespace,
            keys::PLANE_NAME,
            plane.name
        );
        let pods = Api::<Pod>::namespaced(client.clone(), namespace.as_str());
        let pods = if policies.is_empty() {
            Vec::new()
        } else {
            timed(pods.list(&ListParams::default().labels(&ours))).await?.items
        };
        kube::Result::Ok((policies, pods))
    };
    match list.await {
        Ok((policies, pods)) => {
            let mut findings = findings(&policies, &pods, health);
            findings.extend(outdated(&policies, api).await);
            findings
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
    Carrier::of_config_map(&policy.name_any()).is_some_and(|carrier| carrier.plane.is_none())
}

/// A fence that was made for an earlier Policy keeps its new callers from the tunnel.
async fn outdated(policies: &[NetworkPolicy], api: &borough_api::Client) -> Vec<Finding> {
    let ours = Vec::from_iter(policies.iter().filter(|policy| is_ours(policy)));
    if ours.is_empty() {
        return Vec::new();
    }
    let in_force = match async { crate::commands::policy::in_force(&api.policies().await?) }.await {
        Ok(in_force) => in_force,
        Err(error) => return vec![Finding::warning("network", error.to_string(), "Try again.")],
    };
    let current = in_force.iter().filter_map(borough_manifest::network_policy);
    let current: Vec<NetworkPolicy> =
        current.filter_map(|object| serde_json::from_value(object).ok()).collect();
    let stale = ours.into_iter().filter(|live| {
        !current.iter().any(|it| it.name_any() == live.name_any() && it.spec == live.spec)
    });
    let findings = stale.map(|live| {
        let remedy = "Apply the output of `borough policy network` again, or delete it if its Policy is gone.";
        Finding::warning("network", format!("NetworkPolicy {} no longer matches an enforcing Policy", live.name_any()), remedy)
    });
    findings.collect()
}

fn findings(policies: &[NetworkPolicy], pods: &[Pod], health: &HealthResponse) -> Vec<Finding> {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for pod in pods {
        let proxy = health.proxies.iter().find(|proxy| proxy.pod == pod.name_any());
        let covered = |only_meshed: bool| {
            let ports = proxy
                .iter()
                .flat_map(|it| &it.coverage)
                .flat_map(|it| &it.ports)
                .filter(|it| it.is_meshed || !only_meshed);
            Vec::from_iter(ports.filter_map(|it| it.port.try_into().ok()))
        };
        let mut problems = problems(policies, pod, &covered(true));
        // Its Policy decides who comes through the tunnel.
        problems.retain(|(problem, _)| {
            !matches!(problem, Problem::TunnelOpens(_)) || !proxy.is_some_and(|it| it.is_guarded)
        });
        for problem in
            problems.into_iter().chain(defeats(policies, pod, covered(false).into_iter().collect()))
        {
            found
                .entry(problem)
                .or_default()
                .push(pod.metadata.name.as_deref().unwrap_or_default());
        }
    }
    let findings = found.into_iter().map(|((problem, names), pods)| {
        let (names, pods) = (format!("NetworkPolicy {}", names.join(", ")), some_of(&pods));
        let (detail, remedy) = match problem {
            Problem::ShutsIn(port) => (format!("{names} keeps the mesh out of {pods}"), format!("Allow ingress to TCP port {port}.")),
            Problem::ShutsOut(port) => (format!("{names} keeps {pods} from the mesh"), format!("Allow egress to TCP port {port}.")),
            Problem::Defeats(port) => (
format!("{names} defeats Borough's: it opens port {port} of {pods}"),
"NetworkPolicies add up. Take that port out of it, or list its callers as plaintext in the Policy.".to_owned()),
Problem::TunnelOpens(ports) => {
                let ports = ports.iter().map(u16::to_string).collect::<Vec<_>>().join(", ");
                let detail = format!("{names} closes port {ports} of {pods}, but the tunnel opens it to more callers");
                (detail, "Give the pod a Policy, or allow port 7643 only from those who may reach that port.".to_owned())
            }
        };
        Finding::warning("network", detail, remedy)
    });
    findings.collect()
}

/// Others that open a port of the app which ours keeps closed.
fn defeats(
    policies: &[NetworkPolicy],
    pod: &Pod,
    mut ports: BTreeSet<u16>,
) -> Vec<(Problem, Vec<String>)> {
    let (ours, others): (Vec<_>, Vec<_>) = policies.iter().cloned().partition(is_ours);
    let fence = Fence::around(pod, &ours, true);
    ports.extend(declared(pod, false).filter_map(|port| u16::try_from(port.container_port).ok()));
    let others = others
        .chunks(1)
        .map(|other| Fence::around(pod, other, true))
        .filter(|other| !other.names.is_empty() && !fence.names.is_empty());
    let opened = others.flat_map(|other| {
        let ports = ports.iter().filter(|port| other.allows(**port) && !fence.allows(**port));
        Vec::from_iter(ports.map(|port| (Problem::Defeats(*port), other.names.clone())))
    });
    opened.collect()
}

/// `meshed` are the ports that its proxy says it opens.
fn problems(policies: &[NetworkPolicy], pod: &Pod, meshed: &[u16]) -> Vec<(Problem, Vec<String>)> {
    let [ingress, egress] =
        [true, false].map(|is_ingress| Fence::around(pod, policies, is_ingress));
    let mut problems = Vec::new();
    let mut note = |fence: &Fence, problem| problems.push((problem, fence.names.clone()));
    match pod.labels().get(keys::ROLE) {
        Some(role) if role == Role::Plane.as_str() && !ingress.allows(ports::CONTROL) => {
            note(&ingress, Problem::ShutsIn(ports::CONTROL))
        }
        Some(_) => {}
        None => {
            let declared =
                declared(pod, false).filter_map(|port| port.container_port.try_into().ok());
            let closed: BTreeSet<u16> = declared
                .chain(meshed.iter().copied())
                .filter(|port| ingress.is_got_round(*port))
                .collect();
            // A pod that is to take no calls at all needs no tunnel.
            let is_fenced = policies
                .chunks(1)
                .any(|it| is_ours(&it[0]) && !Fence::around(pod, it, true).names.is_empty());
            if !ingress.allows(ports::TUNNEL) && !ingress.rules.is_empty() && !is_fenced {
                note(&ingress, Problem::ShutsIn(ports::TUNNEL));
            } else if ingress.allows(ports::TUNNEL) && !closed.is_empty() {
                note(&ingress, Problem::TunnelOpens(closed));
            }
            for port in
                [ports::CONTROL, ports::TUNNEL].into_iter().filter(|port| !egress.allows(*port))
            {
                note(&egress, Problem::ShutsOut(port));
            }
        }
    }
    problems
}

impl<'a> Fence<'a> {
    fn around(pod: &'a Pod, policies: &'a [NetworkPolicy], is_ingress: bool) -> Self {
        let mut fence = Self { names: Vec::new(), rules: Vec::new(), pod };
        for (name, spec) in
            policies.iter().filter_map(|it| Some((it.name_any(), it.spec.as_ref()?)))
        {
            let selector = Selector::try_from(spec.pod_selector.clone().unwrap_or_default());
            // The API server fills in the types.
            let governs =
                spec.policy_types.iter().flatten().any(|it| (it == "Ingress") == is_ingress);
            if governs && selector.is_ok_and(|selector| selector.matches(pod.labels())) {
                let ingress = spec
                    .ingress
                    .iter()
                    .flatten()
                    .filter(|_| is_ingress)
                    .map(|rule| (&rule.ports, &rule.from));
                let egress = spec
                    .egress
                    .iter()
                    .flatten()
                    .filter(|_| !is_ingress)
                    .map(|rule| (&rule.ports, &rule.to));
                fence.rules.extend(ingress.chain(egress).map(|(ports, peers)| {
                    (ports.as_deref().unwrap_or_default(), peers.as_deref().unwrap_or_default())
                }));
                fence.names.push(name);
            }
        }
        fence
    }

    /// To anyone at all.
    fn allows(&self, port: u16) -> bool {
        self.names.is_empty() || !self.peers_at(port).is_empty()
    }

    /// Whether someone who may reach the tunnel is not plainly among those who may reach `port`.
    fn is_got_round(&self, port: u16) -> bool {
        let at_port = self.peers_at(port);
        let is_covered = |peers: &[NetworkPolicyPeer]| {
            !peers.is_empty() && peers.iter().all(|peer| at_port.iter().any(|it| it.contains(peer)))
        };
        !at_port.iter().any(|peers| peers.is_empty())
            && !self.peers_at(ports::TUNNEL).into_iter().all(is_covered)
    }

    /// Those of each rule that has this port.
    fn peers_at(&self, port: u16) -> Vec<&'a [NetworkPolicyPeer]> {
        let port = i32::from(port);
        let covers = |listed: &NetworkPolicyPort| {
            listed.protocol.as_deref().is_none_or(|protocol| protocol == "TCP")
                && match &listed.port {
                    None => true,
                    Some(IntOrString::Int(first)) => {
                        (*first..=listed.end_port.unwrap_or(*first)).contains(&port)
                    }
                    Some(IntOrString::String(name)) => declared(self.pod, true)
                        .any(|it| it.name.as_ref() == Some(name) && it.container_port == port),
                }
        };
        self.rules
            .iter()
            .filter(|(ports, _)| ports.is_empty() || ports.iter().any(covers))
            .map(|(_, peers)| *peers)
            .collect()
    }
}

fn declared(pod: &Pod, with_proxys: bool) -> impl Iterator<Item = &ContainerPort> {
    let containers = pod
        .spec
        .iter()
        .flat_map(|spec| spec.init_containers.iter().flatten().chain(&spec.containers));
    let ports = containers
        .filter(move |it| with_proxys || it.name != PROXY_CONTAINER)
        .flat_map(|it| it.ports.iter().flatten());
    ports.filter(|port| port.protocol.as_deref().is_none_or(|protocol| protocol == "TCP"))
}

#[cfg(test)]
mod tests {
    use super::*;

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
        assert_eq!(found(&[http]), [Problem::ShutsIn(7643)]);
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
            [Problem::ShutsOut(7643)]
        );
        let from_api = |port| {
            format!(
                "policyTypes: [Ingress], ingress: [{{from: [{{podSelector: {{matchLabels: {{app: api}}}}}}], ports: [{port}]}}]"
            )
        };
        let (app, anyones_tunnel) = (
            from_api("{port: 80}, {port: 90}"),
            "policyTypes: [Ingress], ingress: [{ports: [{port: 7643}]}]",
        );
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
