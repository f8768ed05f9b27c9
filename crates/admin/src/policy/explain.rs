//! Whether one workload may call another, and by which rule.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    str::FromStr,
};

use anyhow::{Context, Result, bail, ensure};
use borough_api::{
    Client, resource,
    v1::{GuardedPod, PodService, PoliciesResponse, Resource},
};
use borough_config::{
    Capabilities,
    document::Method,
    policy::{
        AppliedLimit, CallAttributes, Caller, Decision, InForce, Reason, Traffic, decide,
        rate_limits,
    },
};
use serde::Serialize;

use super::lapse::{self, Lapse};
use crate::Connection;

/// A call to ask about.
pub struct Query {
    pub from: Origin,
    pub to: Resource,
    /// The pod's own port. `None` asks about each that it has.
    pub port: Option<u16>,
    /// With this or `path`, the question is about one request, and not about a connection.
    pub method: Option<Method>,
    pub path: Option<String>,
}

pub struct Explanation {
    /// Each distinct answer, with the pods that give it.
    pub answers: BTreeMap<Answer, Vec<String>>,
    pub lapses: Vec<Lapse>,
}

#[derive(Clone)]
pub enum Origin {
    Address(IpAddr),
    /// Once resolved, a ServiceAccount with its namespace.
    Resource(Resource),
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord, Default)]
#[serde(rename_all = "camelCase")]
pub struct Answer {
    pub port: u16,
    pub allowed: bool,
    /// Set where the call is refused, and also where a Policy in audit would refuse it.
    reason: Option<&'static str>,
    policy: Option<String>,
    rule: Option<usize>,
    pub detail: String,
    /// An enforcing Policy selects the pod, and any caller can get round it at this port.
    not_in_force: bool,
}

impl Query {
    /// `note` is told of pods that are left out because another plane has them.
    pub async fn explain(self, connection: &Connection, note: fn(&str)) -> Result<Explanation> {
        let client = &connection.client;
        let known = client.policies().await?;
        let here = client.namespace().as_str();
        ensure!(
            ["", here].contains(&self.to.namespace.as_str()) && self.to.peer.is_empty(),
            "name the namespace that is called with -n"
        );
        let policies = super::in_force(&known)?;
        let (origin, address) = resolve(self.from, client).await?;
        let caller = match &origin {
            Origin::Address(address) => Caller::Plaintext(*address),
            Origin::Resource(account) => Caller::Workload {
                peer: Some(account.peer.as_str()).filter(|peer| !peer.is_empty()),
                namespace: &account.namespace,
                account: &account.name,
            },
        };
        let method = self.method.as_ref().map_or("GET".to_owned(), ToString::to_string);
        let is_request = self.method.is_some() || self.path.is_some();
        let traffic = if is_request {
            Traffic::Request { method: &method, target: self.path.as_deref().unwrap_or("/") }
        } else {
            Traffic::Any
        };

        let mut answers = BTreeMap::<_, Vec<_>>::new();
        let mut lapses = Vec::new();
        for pod in of_this_plane(pods(&known, &self.to, here)?, note)? {
            let service = pod
                .services
                .iter()
                .find(|service| self.to.kind == "Service" && service.name == self.to.name);
            let ports = self.port.map_or_else(|| ports_of(pod, service), |port| [port].into());
            ensure!(
                !ports.is_empty(),
                "{} has no port that is known; name one with --port",
                pod.name
            );
            let understood =
                Capabilities::all().without(Capabilities::named(&pod.missing_capabilities));
            let selecting = policies.iter().filter(|policy| pod.policies.contains(&policy.name));
            let selecting = Vec::from_iter(selecting.map(|policy| policy.limited_to(understood)));
            lapses.extend(lapse::of_pod(pod, &selecting));
            let is_guarded = selecting.iter().any(InForce::is_enforcing);
            for port in ports {
                let call = CallAttributes {
                    caller,
                    port,
                    traffic: if pod.opaque_ports.contains(&port.into()) {
                        Traffic::Any
                    } else {
                        traffic
                    },
                };
                let judge = |call| {
                    before_policy(pod, &call, &known.members)
                        .unwrap_or_else(|| by_policy(&selecting, &call))
                };
                let answer = match (why_in_plaintext(pod, service, &call), address) {
                    (None, _) => judge(call),
                    (Some(why), Some(address)) => {
                        let answer =
                            judge(CallAttributes { caller: Caller::Plaintext(address), ..call });
                        Answer {
                            detail: format!(
                                "it goes in plaintext, as {why}, and {}",
                                answer.detail
                            ),
                            ..answer
                        }
                    }
                    (Some(why), None) => {
                        let detail = format!(
                            "it is not meshed, as {why}; ask again with the caller's address"
                        );
                        Answer { reason: Some("not-meshed"), detail, ..Answer::default() }
                    }
                };
                let answer = if is_guarded { with_bypass(answer, pod, port) } else { answer };
                answers.entry(Answer { port, ..answer }).or_default().push(pod.name.clone());
            }
        }
        lapses.extend(lapse::of_vacant_policies(&known, connection.live()).await?);
        Ok(Explanation { answers, lapses })
    }
}

impl Explanation {
    pub fn is_allowed(&self) -> bool {
        self.answers.keys().all(|answer| answer.allowed)
    }
}

impl FromStr for Origin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self::Address).or_else(|_| resource::parse(text).map(Self::Resource))
    }
}

/// A meshed workload calls as its account, and one with no proxy from its address. The address is
/// returned in either case, if it is known.
async fn resolve(origin: Origin, client: &Client) -> Result<(Origin, Option<IpAddr>)> {
    let Origin::Resource(mut named) = origin else { return Ok((origin, None)) };
    if named.namespace.is_empty() {
        named.namespace = client.namespace().to_string();
    }
    if named.kind == "ServiceAccount" && !named.name.is_empty() {
        return Ok((Origin::Resource(named), None));
    }
    ensure!(
        named.peer.is_empty(),
        "a peer's workloads are known by identity only: write NAMESPACE/sa/NAME@PEER"
    );
    let known = client.in_namespace(named.namespace.parse()?).policies().await;
    let known = known.with_context(|| {
        format!(
            "name the caller as {}/sa/NAME, since its pods cannot be looked up",
            named.namespace
        )
    })?;
    let pods = pods(&known, &named, &named.namespace)?;
    let GuardedPod { is_meshed, service_account, address, name, .. } = pods[0];
    if pods
        .iter()
        .any(|other| (other.is_meshed, &other.service_account) != (*is_meshed, service_account))
    {
        bail!(
            "the caller's pods differ in their account or their proxy; name one, such as pod/{name}"
        );
    }
    let origin = if *is_meshed {
        Origin::Resource(Resource { name: service_account.clone(), ..named })
    } else {
        Origin::Address(
            address.parse().with_context(|| format!("{name} has no proxy, and no address yet"))?,
        )
    };
    Ok((origin, address.parse().ok()))
}

/// The pods that `named` stands for. It fails if there is none.
pub(crate) fn pods<'a>(
    known: &'a PoliciesResponse,
    named: &Resource,
    namespace: &str,
) -> Result<Vec<&'a GuardedPod>> {
    ensure!(!named.name.is_empty(), "write KIND/NAME, such as deploy/api");
    let is_named = |pod: &&GuardedPod| match named.kind.as_str() {
        "Pod" => pod.name == named.name,
        "Service" => pod.services.iter().any(|service| service.name == named.name),
        "ServiceAccount" => pod.service_account == named.name,
        kind => pod.workload.as_ref().is_some_and(|workload| {
            workload.name == named.name && [workload.kind.as_str(), "Workload"].contains(&kind)
        }),
    };
    let pods = Vec::from_iter(known.pods.iter().filter(is_named));
    ensure!(
        !pods.is_empty(),
        "{} has no pod in namespace {namespace}",
        resource::display(&Resource { namespace: namespace.into(), ..named.clone() }, namespace)
    );
    Ok(pods)
}

/// Leaves out the pods of another plane, since only that plane knows its members, peers and proxies.
pub(crate) fn of_this_plane(pods: Vec<&GuardedPod>, note: fn(&str)) -> Result<Vec<&GuardedPod>> {
    let (own, others): (Vec<_>, Vec<_>) =
        pods.into_iter().partition(|pod| pod.other_plane.is_empty());
    if let Some(GuardedPod { name, other_plane, .. }) = others.first() {
        let advice = format!("{name} has another plane's proxy; ask with --plane {other_plane}");
        ensure!(!own.is_empty(), advice);
        note(&advice);
    }
    Ok(own)
}

/// The ports of the Service, or else all that the pod declares or serves.
fn ports_of(pod: &GuardedPod, service: Option<&PodService>) -> BTreeSet<u16> {
    let ports = match service {
        Some(service) => service.ports.clone(),
        None => [&pod.ports[..], &pod.served_ports, &pod.uncovered_ports].concat(),
    };
    ports.into_iter().filter_map(|port| port.try_into().ok()).collect()
}

/// Where a port can be reached around the proxy, a caller that the proxy would refuse still gets in.
fn with_bypass(answer: Answer, pod: &GuardedPod, port: u16) -> Answer {
    let way = if !pod.is_meshed {
        "the pod has no proxy"
    } else if pod.uncovered_ports.contains(&port.into()) {
        "plaintext goes round the proxy at this port"
    } else {
        return answer;
    };
    if answer.rule.is_some() {
        return Answer { not_in_force: true, ..answer };
    }
    Answer {
        allowed: true,
        reason: Some("not-in-force"),
        detail: format!("the Policy is not in force: {way}, so any caller that reaches it gets in"),
        not_in_force: true,
        ..Answer::default()
    }
}

fn why_in_plaintext(
    pod: &GuardedPod,
    service: Option<&PodService>,
    call: &CallAttributes<'_>,
) -> Option<&'static str> {
    match call.caller {
        Caller::Workload { peer: None, .. }
            if pod.is_meshed && service.is_some_and(|service| service.has_opted_out) =>
        {
            Some("the Service has opted out")
        }
        Caller::Workload { peer: None, .. }
            if pod.is_meshed && !pod.opens_any_port && !pod.ports.contains(&call.port.into()) =>
        {
            Some("the pod does not declare that port")
        }
        _ => None,
    }
}

/// What decides a call before any Policy is asked.
fn before_policy(
    pod: &GuardedPod,
    call: &CallAttributes<'_>,
    members: &[String],
) -> Option<Answer> {
    let port = u32::from(call.port);
    let passes =
        |detail: &str| Some(Answer { allowed: true, detail: detail.into(), ..Answer::default() });
    let fails =
        |reason, detail: String| Some(Answer { reason: Some(reason), detail, ..Answer::default() });
    match call.caller {
        _ if !pod.is_meshed => passes("the pod has no proxy, so no Policy holds for it"),
        Caller::Plaintext(_) if pod.uncovered_ports.contains(&port) => {
            passes("plaintext goes round the proxy at this port; see `borough check`")
        }
        Caller::Plaintext(_) => None,
        Caller::Workload { peer: Some(peer), namespace, .. } => {
            match pod
                .exports
                .iter()
                .find(|export| export.peer == peer && export.ports.contains(&port))
            {
                None => fails("not-exported", format!("it is not exported to {peer}")),
                Some(export) if !export.namespaces.iter().any(|trusted| trusted == namespace) => {
                    fails("not-trusted", format!("{peer} is not trusted for {namespace}"))
                }
                Some(_) => None,
            }
        }
        Caller::Workload { namespace, .. } if !members.iter().any(|member| member == namespace) => {
            fails(
                "not-member",
                format!("{namespace} is no member; its pods call in plaintext, or as a peer's"),
            )
        }
        Caller::Workload { .. } => None,
    }
}

fn by_policy(policies: &[InForce], call: &CallAttributes<'_>) -> Answer {
    match decide(policies, call) {
        Decision::Open => Answer {
            allowed: true,
            detail: "no Policy selects the pod".into(),
            ..Answer::default()
        },
        Decision::Allowed(policy, rule) => {
            let mode = if policy.is_enforcing() { "" } else { ", in audit" };
            let mut detail = format!("allow[{rule}] of the Policy {} has it{mode}", policy.name);
            for AppliedLimit { policy, rule, limit, is_enforced, .. } in rate_limits(policies, call)
            {
                let verb = if is_enforced { "limits" } else { "would limit" };
                detail += &format!("; allow[{rule}] of {} {verb} it to {limit}", policy.name);
            }
            Answer {
                allowed: true,
                policy: Some(policy.name.clone()),
                rule: Some(rule),
                detail,
                ..Answer::default()
            }
        }
        Decision::Refused(refusal) => {
            let counted =
                policies.iter().filter(|policy| policy.is_enforcing() == refusal.is_enforced);
            let names = Vec::from_iter(counted.map(|policy| policy.name.as_str())).join(", ");
            let audit = if refusal.is_enforced { "" } else { "but enforcing would refuse it: " };
            let hint = if refusal.reason == Reason::NotHttp {
                "; ask about one with --method and --path"
            } else {
                ""
            };
            let detail = format!("{audit}{} (Policy {names}){hint}", refusal.reason);
            Answer {
                allowed: !refusal.is_enforced,
                reason: Some(refusal.reason.as_str()),
                detail,
                ..Answer::default()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_of_another_plane_is_left_to_that_plane() {
        let own = GuardedPod::default();
        let other = GuardedPod { other_plane: "shop/green".into(), ..GuardedPod::default() };
        assert_eq!(of_this_plane(vec![&own, &other], |_| ()).unwrap(), [&own]);
        let refusal = of_this_plane(vec![&other], |_| ()).unwrap_err().to_string();
        assert!(refusal.contains("--plane shop/green"), "{refusal}");
    }
}
