//! NetworkPolicies that get in the mesh's way, or that the mesh gets round.

use std::collections::{BTreeMap, BTreeSet};

use borough_cluster::kubernetes::{describe, has_code, timed};
use borough_config::{Namespace, PlaneRef, Role, keys, pod::PROXY_CONTAINER, ports};
use k8s_openapi::{
    api::{
        core::v1::{ContainerPort, Pod},
        networking::v1::{NetworkPolicy, NetworkPolicyPort},
    },
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::{
    Api, Client, ResourceExt,
    api::ListParams,
    core::{Selector, SelectorExt},
};

use super::{finding::Finding, health::some_of};

/// What the policies that select one pod allow in one direction, whoever is at the other end.
struct Fence<'a> {
    names: Vec<String>,
    /// An empty list allows every port.
    rules: Vec<&'a [NetworkPolicyPort]>,
    pod: &'a Pod,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Problem {
    ShutsIn(u16),
    ShutsOut(u16),
    TunnelOpens(BTreeSet<u16>),
}

pub(super) async fn examine(
    client: &Client,
    plane: &PlaneRef,
    namespace: &Namespace,
) -> Vec<Finding> {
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
        Ok((policies, pods)) => findings(&policies, &pods),
        Err(error) if has_code(&error, 403) => {
            vec![Finding::skipped(
                "network",
                format!("you may not read the NetworkPolicies and pods of {namespace}"),
            )]
        }
        Err(error) => vec![Finding::warning("network", describe(&error), "Try again.")],
    }
}

fn findings(policies: &[NetworkPolicy], pods: &[Pod]) -> Vec<Finding> {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for pod in pods {
        for problem in problems(policies, pod) {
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
            Problem::TunnelOpens(ports) => {
                let ports = ports.iter().map(u16::to_string).collect::<Vec<_>>().join(", ");
                let detail = format!("{names} closes port {ports} of {pods}, but the tunnel opens it to meshed callers");
                (detail, "Have the app bind that port to loopback, or do not declare it.".to_owned())
            }
        };
        Finding::warning("network", detail, remedy)
    });
    findings.collect()
}

fn problems(policies: &[NetworkPolicy], pod: &Pod) -> Vec<(Problem, Vec<String>)> {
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
            let closed: BTreeSet<u16> = declared.filter(|port| !ingress.allows(*port)).collect();
            // A pod that is to take no calls at all needs no tunnel.
            if !ingress.allows(ports::TUNNEL) && !ingress.rules.is_empty() {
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
                let ingress =
                    spec.ingress.iter().flatten().filter(|_| is_ingress).map(|rule| &rule.ports);
                let egress =
                    spec.egress.iter().flatten().filter(|_| !is_ingress).map(|rule| &rule.ports);
                fence.rules.extend(
                    ingress.chain(egress).map(|ports| ports.as_deref().unwrap_or_default()),
                );
                fence.names.push(name);
            }
        }
        fence
    }

    fn allows(&self, port: u16) -> bool {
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
        self.names.is_empty()
            || self.rules.iter().any(|ports| ports.is_empty() || ports.iter().any(covers))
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
                problems(&policies, &serde_saphyr::from_str(pod).unwrap())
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
