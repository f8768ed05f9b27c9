//! Whether a workload may call a host outside the mesh, and by which rule.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    num::NonZeroU16,
    slice,
    str::FromStr,
};

use anyhow::{Result, ensure};
use borough_api::{
    Client,
    v1::{GuardedPod, PoliciesResponse, Resource},
};
use borough_config::{
    HostName, ServiceKey,
    egress::{EgressDecision, EgressInForce, EgressReason, OutsideCall, decide, decide_by_name},
};
use serde::Serialize;

use crate::policy::explain::{of_this_plane, pods};

/// A call to ask about.
pub struct Query {
    pub from: Resource,
    pub to: Destination,
    /// The address that the name in `to` has for the pod.
    pub resolves_to: Option<IpAddr>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Destination {
    Name(HostName, u16),
    Address(SocketAddr),
}

pub struct Explanation {
    /// Each distinct answer, with the pods that give it.
    pub answers: BTreeMap<Answer, Vec<String>>,
    pub lapses: Vec<Lapse>,
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord, Default)]
#[serde(rename_all = "camelCase")]
pub struct Answer {
    pub allowed: bool,
    /// Set where the call is refused, and also where an Egress in audit would refuse it.
    reason: Option<&'static str>,
    egress: Option<String>,
    rule: Option<usize>,
    pub detail: String,
    /// An enforcing Egress selects the pod, and some or all of its calls go round it.
    not_in_force: bool,
}

/// An enforcing Egress that does not hold for all calls of a pod.
#[derive(Serialize)]
pub struct Lapse {
    pub egress: String,
    pod: String,
    pub detail: String,
    pub remedy: String,
}

impl Query {
    /// `note` is told of pods that are left out because another plane has them.
    pub async fn explain(&self, client: &Client, note: fn(&str)) -> Result<Explanation> {
        let here = client.namespace().as_str();
        ensure!(
            ["", here].contains(&self.from.namespace.as_str()) && self.from.peer.is_empty(),
            "name the caller's namespace with -n"
        );
        ensure!(
            self.resolves_to.is_none() || matches!(self.to, Destination::Name(..)),
            "--resolves-to is for a host name, and this is an address"
        );
        let known = client.policies().await?;
        let documents = super::in_force(&known)?;
        let mut answers = BTreeMap::<_, Vec<_>>::new();
        let mut lapses = Vec::new();
        for pod in of_this_plane(pods(&known, &self.from, here)?, note)? {
            let selecting = documents.iter().filter(|egress| pod.egress.contains(&egress.name));
            let selecting = Vec::from_iter(selecting.cloned());
            lapses.extend(lapses_of(pod, &selecting));
            let answer = match self.place_in_mesh(&known, here) {
                Some(place) => allowed(&format!("no Egress holds for {place}")),
                None => with_gap(self.answer(&selecting), pod, &selecting),
            };
            answers.entry(answer).or_default().push(pod.name.clone());
        }
        Ok(Explanation { answers, lapses })
    }

    /// The caller may read only its own namespace's pods, so of other members only the names tell.
    fn place_in_mesh(&self, known: &PoliciesResponse, here: &str) -> Option<&'static str> {
        let name = match &self.to {
            Destination::Name(name, _) => name.as_str(),
            Destination::Address(address) => {
                let address = address.ip().to_string();
                let pod = known.pods.iter().find(|pod| pod.address == address)?;
                if pod.is_meshed {
                    return Some("a pod of the mesh");
                }
                let place = "a Service's pod, while it is ready and not on its node's network";
                return (!pod.services.is_empty()).then_some(place);
            }
        };
        if ServiceKey::of_peer_host(name).is_some() {
            return Some("a peer's Service, if it is imported");
        }
        let (service, domain) = name.split_once('.').unwrap_or((name, here));
        let namespace = domain.strip_suffix(".svc.cluster.local").or(domain.strip_suffix(".svc"));
        let mut own_services = known.pods.iter().flat_map(|pod| &pod.services);
        if namespace.unwrap_or(domain) == here && own_services.any(|own| own.name == service) {
            return Some("a member's Service");
        }
        let is_of_member = known.members.iter().any(|member| Some(member.as_str()) == namespace);
        is_of_member.then_some("a member's Service, unless it is an ExternalName")
    }

    fn answer(&self, documents: &[EgressInForce]) -> Answer {
        let decision = match (&self.to, self.resolves_to) {
            (Destination::Name(name, port), None) => decide_by_name(documents, name, *port),
            (Destination::Name(name, port), Some(ip)) => {
                let address = SocketAddr::new(ip, *port);
                decide(documents, &OutsideCall { address, names: slice::from_ref(name) })
            }
            (Destination::Address(address), _) => {
                decide(documents, &OutsideCall { address: *address, names: &[] })
            }
        };
        match decision {
            EgressDecision::Open => allowed("no Egress selects the pod"),
            EgressDecision::Allowed { egress, rule, name } => {
                let listed = if name.is_some() { "the host" } else { "the address" };
                let mode = if egress.is_enforcing() { "" } else { ", in audit" };
                let detail =
                    format!("allow[{rule}] of the Egress {} has {listed}{mode}", egress.name);
                Answer { egress: Some(egress.name.clone()), rule: Some(rule), ..allowed(&detail) }
            }
            EgressDecision::Refused(refusal) => {
                let counted =
                    documents.iter().filter(|egress| egress.is_enforcing() == refusal.is_enforced);
                let counted = Vec::from_iter(counted);
                let names = Vec::from_iter(counted.iter().map(|egress| egress.name.as_str()));
                let audit =
                    if refusal.is_enforced { "" } else { "but enforcing would refuse it: " };
                let hint = self.hint(refusal.reason, &counted);
                Answer {
                    allowed: !refusal.is_enforced,
                    reason: Some(refusal.reason.name()),
                    detail: format!(
                        "{audit}{} (Egress {}){hint}",
                        refusal.reason,
                        names.join(", ")
                    ),
                    ..Answer::default()
                }
            }
        }
    }

    /// A proxy knows both the name and the address of a call, and the question may have only one.
    fn hint(&self, reason: EgressReason, documents: &[&EgressInForce]) -> &'static str {
        let mut rules = documents.iter().flat_map(|egress| &egress.spec.allow);
        match self.to {
            _ if reason == EgressReason::BrokenEgress || self.resolves_to.is_some() => "",
            Destination::Name(..) if rules.clone().any(|rule| !rule.networks.is_empty()) => {
                "; to try the listed networks too, give its address with --resolves-to"
            }
            Destination::Address(SocketAddr::V4(address)) if address.ip().is_private() => {
                "; if it is a member's, or the pod looks it up by a name, ask about its name"
            }
            Destination::Address(_) if rules.any(|rule| !rule.hosts.is_empty()) => {
                "; if the pod looks the address up by a name, ask about that name"
            }
            _ => "",
        }
    }
}

impl Explanation {
    pub fn is_allowed(&self) -> bool {
        self.answers.keys().all(|answer| answer.allowed)
    }
}

impl FromStr for Destination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let usage =
            "write HOST:PORT, such as api.example.com:443, 192.0.2.1:443 or [2001:db8::1]:443";
        let (host, port) = text.rsplit_once(':').ok_or(usage)?;
        let port = port.parse::<NonZeroU16>().map_err(|_| usage)?;
        if let Ok(address) = text.parse() {
            return Ok(Self::Address(address));
        }
        Ok(Self::Name(host.parse().map_err(|_| usage)?, port.get()))
    }
}

fn allowed(detail: &str) -> Answer {
    Answer { allowed: true, detail: detail.to_owned(), ..Answer::default() }
}

/// Where nothing enforces an Egress, a call that it would refuse still goes out.
fn with_gap(answer: Answer, pod: &GuardedPod, selecting: &[EgressInForce]) -> Answer {
    let is_confined = selecting.iter().any(EgressInForce::is_enforcing);
    let Some(gap) = pod.egress_gap.as_ref().filter(|_| is_confined) else { return answer };
    if answer.allowed || gap.is_partial {
        return Answer { not_in_force: true, ..answer };
    }
    let detail = format!("nothing enforces the Egress, which would refuse it: {}", answer.detail);
    Answer { reason: Some("not-in-force"), not_in_force: true, ..allowed(&detail) }
}

fn lapses_of(pod: &GuardedPod, selecting: &[EgressInForce]) -> Vec<Lapse> {
    let Some(gap) = &pod.egress_gap else { return Vec::new() };
    let lapses = selecting.iter().filter(|egress| egress.is_enforcing()).map(|egress| Lapse {
        egress: egress.name.clone(),
        pod: pod.name.clone(),
        detail: format!("it is not in force: {}", gap.cause),
        remedy: gap.remedy.clone(),
    });
    lapses.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_is_a_name_or_an_address_with_a_port() {
        let name = "a.test".parse().unwrap();
        assert_eq!("A.test:443".parse(), Ok(Destination::Name(name, 443)));
        for address in ["192.0.2.1:443", "[2001:db8::1]:443"] {
            assert_eq!(address.parse(), Ok(Destination::Address(address.parse().unwrap())));
        }
        for bad in ["a.test", "a.test:0", "https://a.test:443", "*.a.test:443", "2001:db8::1", ":1"]
        {
            assert!(bad.parse::<Destination>().unwrap_err().contains("HOST:PORT"), "{bad}");
        }
    }
}
