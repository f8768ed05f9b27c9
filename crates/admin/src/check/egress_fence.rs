//! The NetworkPolicies that `egress network-policy` printed, and that no longer fit.

use anyhow::Result;
use borough_api::v1::{Peer, PoliciesResponse};
use borough_config::{Namespace, keys};
use borough_manifest::{EGRESS_FENCE_PREFIX, FenceOptions};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::ResourceExt;

use super::finding::Finding;
use crate::egress::{self, fence::MeshNamespaces};

/// A fence outlasts its Egress, and does not follow the Egress or the plane's members as they change.
pub(super) fn outdated(
    policies: &[NetworkPolicy],
    namespace: &Namespace,
    known: &PoliciesResponse,
    peers: &[Peer],
) -> Result<Vec<Finding>> {
    if known.egress.is_none() {
        return Ok(Vec::new());
    }
    let documents = egress::in_force(known)?;
    let mesh = MeshNamespaces::of(known, peers);
    let findings = policies.iter().filter_map(|live| {
        let name = live.name_any();
        let egress = name.strip_prefix(EGRESS_FENCE_PREFIX)?;
        let options = recorded_options(live);
        let in_force = documents.iter().find(|document| document.name == egress);
        let wanted = in_force.and_then(|egress| mesh.fence(namespace, &options).network_policy(egress));
        let Some(wanted) = wanted else {
            return Some(Finding::warning(
                "network",
                format!("NetworkPolicy {name} still fences pods, though no Egress {egress} is enforcing"),
                format!("Delete it with: kubectl delete networkpolicy -n {namespace} {name}"),
            ));
        };
        let wanted = serde_json::from_value::<NetworkPolicy>(wanted).ok()?;
        (wanted.spec != live.spec).then(|| {
            Finding::warning(
                "network",
                format!("NetworkPolicy {name} no longer matches the Egress {egress}, or the plane's members and peers"),
                format!(
                    "Renew it with: borough egress network-policy {egress} -n {namespace}{} | kubectl apply -f -",
                    as_flags(&options)
                ),
            )
        })
    });
    Ok(findings.collect())
}

fn recorded_options(policy: &NetworkPolicy) -> FenceOptions {
    let recorded = policy.annotations().get(keys::FENCE_OPTIONS);
    recorded.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
}

fn as_flags(FenceOptions { dns, api_servers, cluster_networks }: &FenceOptions) -> String {
    let dns = dns.iter().map(|network| format!(" --dns {network}"));
    let api_servers = api_servers.iter().map(|server| format!(" --api-server '{server}'"));
    let networks = cluster_networks.iter().map(|network| format!(" --cluster-network {network}"));
    dns.chain(api_servers).chain(networks).collect()
}

#[cfg(test)]
mod tests {
    use borough_api::v1::EgressDocuments;
    use serde_json::json;

    use super::*;

    fn known(mode: &str, members: &[&str]) -> PoliciesResponse {
        let spec = json!({"selector": {}, "mode": mode, "allow": [{"hosts": ["a.test"]}]});
        let egress = json!({"name": "web", "isBroken": false, "spec": spec});
        PoliciesResponse {
            egress: Some(EgressDocuments { in_force: vec![egress.to_string()] }),
            members: members.iter().map(ToString::to_string).collect(),
            ..PoliciesResponse::default()
        }
    }

    /// What is found `now` of the fence that was printed for an enforcing Egress and one member.
    fn found(now: &PoliciesResponse) -> String {
        let namespace = "shop".parse().unwrap();
        let then = known("enforce", &["shop"]);
        let options =
            FenceOptions { dns: vec!["10.0.0.10".parse().unwrap()], ..Default::default() };
        let printed = MeshNamespaces::of(&then, &[])
            .fence(&namespace, &options)
            .network_policy(&egress::in_force(&then).unwrap()[0]);
        let live = [serde_json::from_value(printed.unwrap()).unwrap()];
        outdated(&live, &namespace, now, &[]).unwrap().iter().map(Finding::to_string).collect()
    }

    #[test]
    fn a_fence_that_still_fits_is_no_finding() {
        assert_eq!(found(&known("enforce", &["shop"])), "");
    }

    #[test]
    fn a_fence_that_lacks_a_new_member_is_renewed_with_its_own_options() {
        let found = found(&known("enforce", &["bank", "shop"]));
        assert!(found.contains("network-policy web -n shop --dns 10.0.0.10/32 |"), "{found}");
    }

    #[test]
    fn a_fence_that_outlasts_the_enforcing_of_its_egress_is_named() {
        let found = found(&known("audit", &["shop"]));
        assert!(
            found.contains("kubectl delete networkpolicy -n shop borough.fence.web"),
            "{found}"
        );
    }
}
