//! What the Egress documents of a pod make of one call that leaves the mesh. Proxies, launchers and
//! `egress explain` all ask here.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::{
    HostName,
    document::{EgressRule, EgressSpec, PolicyMode},
};

/// The version of an Egress that is in force.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EgressInForce {
    pub name: String,
    pub spec: EgressSpec,
    /// It has no valid version, and so allows nothing.
    pub is_broken: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct OutsideCall<'a> {
    pub address: SocketAddr,
    /// The names for which the pod's own lookups returned that address.
    pub names: &'a [HostName],
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum EgressDecision<'a> {
    /// No Egress selects the pod.
    Open,
    Allowed {
        egress: &'a EgressInForce,
        /// The index of the rule.
        rule: usize,
        /// The name that the rule lists. `None` if it lists the address.
        name: Option<&'a HostName>,
    },
    Refused(EgressRefusal),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EgressRefusal {
    pub reason: EgressReason,
    /// Otherwise the call goes through, and enforcing would refuse it.
    pub is_enforced: bool,
}

/// In the order of how far the call got.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum EgressReason {
    BrokenEgress,
    Host,
    Port,
}

impl EgressInForce {
    pub fn is_enforcing(&self) -> bool {
        self.spec.mode == PolicyMode::Enforce
    }
}

impl EgressReason {
    pub const ALL: [Self; 3] = [Self::BrokenEgress, Self::Host, Self::Port];

    /// Its name in `Refusals`.
    pub fn name(self) -> &'static str {
        match self {
            Self::BrokenEgress => "broken-egress",
            Self::Host => "egress-host",
            Self::Port => "egress-port",
        }
    }
}

/// `documents` are those that select the pod. Those in audit count only if none is enforcing: beside
/// one they could only allow more, which they must not.
pub fn decide<'a>(documents: &'a [EgressInForce], call: &OutsideCall<'a>) -> EgressDecision<'a> {
    let is_enforced = documents.iter().any(EgressInForce::is_enforcing);
    let mut furthest = None;
    for egress in documents.iter().filter(|egress| egress.is_enforcing() == is_enforced) {
        let reason = if egress.is_broken { EgressReason::BrokenEgress } else { EgressReason::Host };
        furthest = furthest.max(Some(reason));
        for (index, rule) in egress.spec.allow.iter().enumerate() {
            let name = listed_name(rule, call);
            if name.is_none() && !lists_address(rule, call) {
                continue;
            }
            if lists_port(rule, call) {
                return EgressDecision::Allowed { egress, rule: index, name };
            }
            furthest = Some(EgressReason::Port);
        }
    }
    match furthest {
        Some(reason) => EgressDecision::Refused(EgressRefusal { reason, is_enforced }),
        None => EgressDecision::Open,
    }
}

fn listed_name<'a>(rule: &EgressRule, call: &OutsideCall<'a>) -> Option<&'a HostName> {
    call.names.iter().find(|name| rule.hosts.iter().any(|pattern| pattern.matches(name)))
}

fn lists_address(rule: &EgressRule, call: &OutsideCall<'_>) -> bool {
    let ip = call.address.ip().to_canonical();
    rule.networks.iter().any(|network| network.0.contains(&ip))
}

fn lists_port(rule: &EgressRule, call: &OutsideCall<'_>) -> bool {
    rule.ports.is_empty() || rule.ports.iter().any(|port| port.get() == call.address.port())
}
