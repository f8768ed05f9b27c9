//! What the Egress documents of a pod make of one call that leaves the mesh. Proxies, launchers and
//! `egress explain` all ask here.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    slice,
};

use serde::{Deserialize, Serialize};

use crate::{
    HostName,
    document::{EgressRule, EgressSpec, Labels, PolicyMode},
};

/// The most that all valid Egress documents of a namespace may take as JSON. They share a ConfigMap's
/// 1 MiB with its Policies, routes and Rollouts.
pub const MAX_NAMESPACE_BYTES: usize = 64 << 10;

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
    /// Stands in for an Egress that has never been valid. It enforces, whatever its text says.
    pub fn broken(name: String, selector: Labels) -> Self {
        Self { name, spec: EgressSpec { selector, ..EgressSpec::default() }, is_broken: true }
    }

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
    decide_for(documents, call.names, Some(call.address.ip()), call.address.port())
}

/// As [`decide`], for a name whose address is not known. No network matches it.
pub fn decide_by_name<'a>(
    documents: &'a [EgressInForce],
    name: &'a HostName,
    port: u16,
) -> EgressDecision<'a> {
    decide_for(documents, slice::from_ref(name), None, port)
}

fn decide_for<'a>(
    documents: &'a [EgressInForce],
    names: &'a [HostName],
    ip: Option<IpAddr>,
    port: u16,
) -> EgressDecision<'a> {
    let is_enforced = documents.iter().any(EgressInForce::is_enforcing);
    let mut furthest = None;
    for egress in documents.iter().filter(|egress| egress.is_enforcing() == is_enforced) {
        let reason = if egress.is_broken { EgressReason::BrokenEgress } else { EgressReason::Host };
        furthest = furthest.max(Some(reason));
        for (index, rule) in egress.spec.allow.iter().enumerate() {
            let name = listed_name(rule, names);
            if name.is_none() && !ip.is_some_and(|ip| lists_address(rule, ip)) {
                continue;
            }
            if lists_port(rule, port) {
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

fn listed_name<'a>(rule: &EgressRule, names: &'a [HostName]) -> Option<&'a HostName> {
    names.iter().find(|name| rule.hosts.iter().any(|pattern| pattern.matches(name)))
}

fn lists_address(rule: &EgressRule, ip: IpAddr) -> bool {
    rule.networks.iter().any(|network| network.0.contains(&ip.to_canonical()))
}

fn lists_port(rule: &EgressRule, port: u16) -> bool {
    rule.ports.is_empty() || rule.ports.iter().any(|listed| listed.get() == port)
}

impl fmt::Display for EgressReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::BrokenEgress => "its Egress is invalid, and has no earlier version",
            Self::Host => "no rule lists the host or its address",
            Self::Port => "no rule lists the host for this port",
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn egress(name: &str, mode: &str, allow: Value) -> EgressInForce {
        let spec = json!({"selector": {}, "mode": mode, "allow": allow});
        let spec = serde_json::from_value(spec).unwrap();
        EgressInForce { name: name.into(), spec, is_broken: false }
    }

    fn web(mode: &str) -> EgressInForce {
        let by_name = json!({"hosts": ["*.example.com"], "ports": [443]});
        egress("web", mode, json!([by_name, {"networks": ["192.0.2.0/24"]}]))
    }

    fn in_words(decision: EgressDecision<'_>) -> String {
        match decision {
            EgressDecision::Open => "open".into(),
            EgressDecision::Allowed { egress, rule, name } => {
                format!("{}[{rule}] {}", egress.name, name.map_or("address", HostName::as_str))
            }
            EgressDecision::Refused(EgressRefusal { reason, is_enforced }) => {
                format!("{} {}", if is_enforced { "refused" } else { "audited" }, reason.name())
            }
        }
    }

    fn outcome(documents: &[EgressInForce], address: &str, names: &[&str]) -> String {
        let names = Vec::from_iter(names.iter().map(|name| name.parse().unwrap()));
        let call = OutsideCall { address: address.parse().unwrap(), names: &names };
        in_words(decide(documents, &call))
    }

    #[test]
    fn a_pod_that_no_egress_selects_may_call_anything() {
        assert_eq!(outcome(&[], "203.0.113.1:22", &[]), "open");
    }

    #[test]
    fn a_host_is_allowed_only_at_an_address_that_was_looked_up_by_its_name() {
        let documents = [web("enforce")];
        let names = ["cdn.test", "a.example.com"];
        assert_eq!(outcome(&documents, "203.0.113.1:443", &names), "web[0] a.example.com");
        assert_eq!(outcome(&documents, "203.0.113.1:443", &[]), "refused egress-host");
        assert_eq!(outcome(&documents, "203.0.113.1:80", &names), "refused egress-port");
    }

    #[test]
    fn a_network_allows_its_addresses_in_either_form() {
        for address in ["192.0.2.7:22", "[::ffff:192.0.2.7]:22"] {
            assert_eq!(outcome(&[web("enforce")], address, &["a.example.com"]), "web[1] address");
        }
    }

    #[test]
    fn a_name_with_no_address_is_in_no_network() {
        let documents = [egress("all", "enforce", json!([{"networks": ["0.0.0.0/0", "::/0"]}]))];
        let name = "a.test".parse().unwrap();
        assert_eq!(in_words(decide_by_name(&documents, &name, 443)), "refused egress-host");
    }

    #[test]
    fn an_egress_in_audit_refuses_nothing() {
        assert_eq!(outcome(&[web("audit")], "203.0.113.1:443", &[]), "audited egress-host");
    }

    #[test]
    fn an_egress_in_audit_opens_nothing_beside_an_enforcing_one() {
        let documents = [web("audit"), egress("none", "enforce", json!([]))];
        assert_eq!(outcome(&documents, "192.0.2.7:22", &[]), "refused egress-host");
    }

    #[test]
    fn a_broken_egress_allows_nothing_and_takes_nothing_from_the_others() {
        let documents = [EgressInForce::broken("typo".into(), Labels::new()), web("enforce")];
        assert_eq!(outcome(&documents[..1], "192.0.2.7:22", &[]), "refused broken-egress");
        assert_eq!(outcome(&documents, "192.0.2.7:22", &[]), "web[1] address");
    }
}
