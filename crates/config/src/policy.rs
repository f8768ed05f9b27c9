//! What the Policies of a pod make of one call. Proxies and `policy explain` both ask here.

#[cfg(test)]
mod tests;

use std::{fmt, net::IpAddr};

use serde::{Deserialize, Serialize};

pub use crate::request_path::normal_path;
use crate::{
    Capabilities, Capability, Namespace,
    document::{PolicyMode, PolicySpec, RateLimit, Route, Rule, Source},
    egress::{EgressReason, EgressRefusal},
};

/// The version of a Policy that is in force.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct InForce {
    pub name: String,
    pub namespace: Namespace,
    pub spec: PolicySpec,
    /// It has no valid version, and so allows nothing.
    pub is_broken: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct CallAttributes<'a> {
    pub caller: Caller<'a>,
    /// The pod's own.
    pub port: u16,
    pub traffic: Traffic<'a>,
}

#[derive(Debug, Clone, Copy)]
pub enum Caller<'a> {
    /// `peer` is the name of its Federation, and `None` for this plane.
    Workload {
        peer: Option<&'a str>,
        namespace: &'a str,
        account: &'a str,
    },
    Plaintext(IpAddr),
}

#[derive(Debug, Clone, Copy)]
pub enum Traffic<'a> {
    /// Whatever a connection may carry.
    Any,
    /// `target` is as it was sent.
    Request { method: &'a str, target: &'a str },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Decision<'a> {
    /// No Policy selects the pod.
    Open,
    /// By the rule with this index.
    Allowed(&'a InForce, usize),
    Refused(Refusal),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Refusal {
    pub reason: Reason,
    /// Otherwise the call goes through, and enforcing would refuse it.
    pub is_enforced: bool,
}

/// In the order of how far the call got.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reason {
    BrokenPolicy,
    Caller,
    Port,
    NotHttp,
    AmbiguousPath,
    Route,
    RateLimit,
    /// No Policy gives this reason. The proxy is short of memory, and the caller holds the most of it.
    Memory,
    /// No Policy gives these either. They are counted as a Policy's are, for calls that leave the mesh.
    Egress(EgressReason),
}

/// A rate limit that a call counts against.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct AppliedLimit<'a> {
    pub policy: &'a InForce,
    pub policy_index: usize,
    /// The index of its rule.
    pub rule: usize,
    pub limit: RateLimit,
    pub is_enforced: bool,
}

/// `policies` are those that select the pod. Those in audit count only if none is enforcing: beside
/// one they could only allow more, which they must not.
pub fn decide<'a>(policies: &'a [InForce], call: &CallAttributes<'_>) -> Decision<'a> {
    let is_enforced = policies.iter().any(InForce::is_enforcing);
    let mut furthest = None;
    for policy in policies.iter().filter(|policy| policy.is_enforcing() == is_enforced) {
        furthest = furthest.max(Some(if policy.is_broken {
            Reason::BrokenPolicy
        } else {
            Reason::Caller
        }));
        for (index, rule) in policy.spec.allow.iter().enumerate() {
            let reason = rule_refusal(rule, &policy.namespace, call);
            if reason.is_none() {
                return Decision::Allowed(policy, index);
            }
            furthest = furthest.max(reason);
        }
    }
    furthest.map_or(Decision::Open, |reason| Decision::Refused(Refusal { reason, is_enforced }))
}

/// Of each Policy that counts for [`decide`], the limit of the first rule that allows the call. A path
/// that could be read in two ways also counts against the earlier rules whose routes it might be on.
pub fn rate_limits<'a>(
    policies: &'a [InForce],
    call: &CallAttributes<'_>,
) -> Vec<AppliedLimit<'a>> {
    let is_enforced = policies.iter().any(InForce::is_enforcing);
    let mut applied = Vec::new();
    for (policy_index, policy) in policies.iter().enumerate() {
        if policy.is_enforcing() != is_enforced {
            continue;
        }
        for (index, rule) in policy.spec.allow.iter().enumerate() {
            let refusal = rule_refusal(rule, &policy.namespace, call);
            if let (None | Some(Reason::AmbiguousPath), Some(limit)) = (refusal, rule.rate_limit) {
                let is_enforced = is_enforced && !limit.audit;
                applied.push(AppliedLimit {
                    policy,
                    policy_index,
                    rule: index,
                    limit,
                    is_enforced,
                });
            }
            if refusal.is_none() {
                break;
            }
        }
    }
    applied
}

/// Whether some request of this caller at this port could be refused for its rate.
pub fn is_rate_limited(policies: &[InForce], caller: Caller<'_>, port: u16) -> bool {
    let call = CallAttributes { caller, port, traffic: Traffic::Any };
    policies.iter().filter(|policy| policy.is_enforcing()).any(|policy| {
        policy.spec.allow.iter().any(|rule| {
            rule.rate_limit.is_some_and(|limit| !limit.audit)
                && matches!(
                    rule_refusal(rule, &policy.namespace, &call),
                    None | Some(Reason::NotHttp)
                )
        })
    })
}

fn rule_refusal(rule: &Rule, home: &Namespace, call: &CallAttributes<'_>) -> Option<Reason> {
    if !rule.from.iter().any(|source| source.matches(call.caller, home)) {
        Some(Reason::Caller)
    } else if !rule.ports.is_empty() && !rule.ports.iter().any(|port| port.get() == call.port) {
        Some(Reason::Port)
    } else {
        route_refusal(&rule.routes, call.traffic)
    }
}

fn route_refusal(routes: &[Route], traffic: Traffic<'_>) -> Option<Reason> {
    match traffic {
        _ if routes.is_empty() => None,
        Traffic::Any => Some(Reason::NotHttp),
        Traffic::Request { method, target } => match normal_path(target) {
            Some(path) => {
                (!routes.iter().any(|route| route.matches(method, &path))).then_some(Reason::Route)
            }
            None => Some(Reason::AmbiguousPath),
        },
    }
}

impl InForce {
    pub fn broken(name: String, namespace: Namespace, selector: crate::document::Labels) -> Self {
        Self {
            name,
            namespace,
            spec: PolicySpec { selector, ..PolicySpec::default() },
            is_broken: true,
        }
    }

    pub fn is_enforcing(&self) -> bool {
        self.spec.mode == PolicyMode::Enforce
    }

    /// What a proxy must understand to apply all its rules.
    pub fn requires(&self) -> Capabilities {
        self.spec.allow.iter().flat_map(|rule| rule.requires().iter()).collect()
    }

    /// The Policy as a proxy with these capabilities applies it: a rule that needs more allows nothing.
    pub fn limited_to(&self, capabilities: Capabilities) -> Self {
        let mut limited = self.clone();
        for rule in &mut limited.spec.allow {
            if !rule.requires().without(capabilities).is_empty() {
                *rule = Rule::allowing_nothing();
            }
            rule.rate_limit.take_if(|_| !capabilities.contains(Capability::PolicyRateLimit));
        }
        limited
    }

    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

impl Source {
    fn matches(&self, caller: Caller<'_>, home: &Namespace) -> bool {
        match (caller, &self.plaintext) {
            (Caller::Plaintext(address), Some(network)) => {
                network.0.contains(&address.to_canonical())
            }
            (Caller::Workload { peer, namespace, account }, None) => {
                let wanted = self.namespace.as_ref().or(self.peer.is_none().then_some(home));
                self.peer.as_ref().map(|listed| listed.as_str()) == peer
                    && wanted.is_none_or(|listed| listed.as_str() == namespace)
                    && self.service_account.as_ref().is_none_or(|listed| listed.as_str() == account)
            }
            _ => false,
        }
    }
}

impl Route {
    fn matches(&self, method: &str, path: &str) -> bool {
        let is_under = |prefix: &str| {
            path.strip_prefix(prefix).is_some_and(|rest| {
                prefix.ends_with('/') || rest.is_empty() || rest.starts_with('/')
            })
        };
        (self.methods.is_empty() || self.methods.iter().any(|listed| listed.0 == method))
            && self.path.as_ref().is_none_or(|listed| listed.normal == path)
            && self.path_prefix.as_ref().is_none_or(|listed| is_under(&listed.normal))
    }
}

impl Reason {
    pub const ALL: [Self; 11] = [
        Self::BrokenPolicy,
        Self::Caller,
        Self::Port,
        Self::NotHttp,
        Self::AmbiguousPath,
        Self::Route,
        Self::RateLimit,
        Self::Memory,
        Self::Egress(EgressReason::BrokenEgress),
        Self::Egress(EgressReason::Host),
        Self::Egress(EgressReason::Port),
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::BrokenPolicy => "broken-policy",
            Self::Caller => "caller",
            Self::Port => "port",
            Self::NotHttp => "not-http",
            Self::AmbiguousPath => "ambiguous-path",
            Self::Route => "route",
            Self::RateLimit => "rate-limit",
            Self::Memory => "memory",
            Self::Egress(reason) => reason.name(),
        }
    }

    pub fn named(word: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|reason| reason.as_str() == word)
    }
}

impl From<EgressRefusal> for Refusal {
    fn from(refusal: EgressRefusal) -> Self {
        Self { reason: Reason::Egress(refusal.reason), is_enforced: refusal.is_enforced }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::BrokenPolicy => "its Policy is invalid, and has no earlier version",
            Self::Caller => "no rule lists the caller",
            Self::Port => "no rule lists the caller for this port",
            Self::NotHttp => "the caller may send only the HTTP requests of some routes",
            Self::AmbiguousPath => "the path could be read in two ways",
            Self::Route => "no route of the caller's has this method and path",
            Self::RateLimit => "the caller is over its rate limit",
            Self::Memory => "the proxy is short of memory, and the caller holds the most",
            Self::Egress(EgressReason::BrokenEgress) => {
                "its Egress is invalid, and has no earlier version"
            }
            Self::Egress(EgressReason::Host) => "no rule lists the host",
            Self::Egress(EgressReason::Port) => "no rule lists the host with this port",
        })
    }
}
