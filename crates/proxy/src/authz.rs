//! Checks each call that the pod receives against its Policies, for as long as that call lasts.

mod kubelet;
mod probe;
mod rate_limits;

use std::{
    future::pending,
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use borough_api::{
    policy::{Decoded, decode},
    routes::Request,
    v1::{PodPolicy, Protocol},
};
use borough_config::policy::{
    self, CallAttributes, Caller, Decision, InForce, Reason, Refusal, Traffic,
};
use borough_pki::{Principal, SpiffeId};
use parking_lot::Mutex;
use tokio::sync::watch;

#[cfg(feature = "fuzz")]
pub(crate) use self::kubelet::fuzz as fuzz_kubelet;
pub(crate) use self::probe::{Answer, Probe};
use self::{kubelet::Kubelet, probe::Kind, rate_limits::RateLimits};

/// The pod's current Policies, which all its connections share.
pub(crate) struct Authorizer {
    /// `None` until the plane has sent them.
    current: watch::Sender<Option<Policies>>,
    kubelet: Mutex<Kubelet>,
    pod_ip: IpAddr,
}

struct Policies {
    message: PodPolicy,
    /// `None` if the message is garbled. Every call is then refused.
    decoded: Option<Vec<InForce>>,
    rate_limits: RateLimits,
}

/// A call that is over a rate limit.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Excess {
    /// Otherwise the limit is in audit, and the call goes through.
    pub(crate) is_enforced: bool,
    pub(crate) wait: Duration,
}

/// Checks the traffic of one connection.
pub(crate) struct ConnectionAuthorizer {
    authorizer: Arc<Authorizer>,
    client: Client,
    port: u16,
    /// Set if, when the client connected, no request of its could have been allowed. The app is then
    /// never dialled, so the refusal stands even if the Policies change.
    denied: Option<Refusal>,
    /// Set for TLS from the node to the port of an HTTPS probe, if a Policy or a limit applies to it.
    node_tls: Option<NodeTls>,
}

enum NodeTls {
    /// It is refused, and the proxy opens it to let the probe alone through.
    ProbeOnly(Refusal),
    /// It is let through unopened.
    Passes {
        /// An HTTPS probe was due, so an audit does not show it as refused.
        is_due: bool,
        /// Set while the charge that was made to find this out has yet to stand for the connection's own.
        is_prepaid: AtomicBool,
    },
}

pub(crate) enum Client {
    Meshed {
        id: SpiffeId,
        /// Whether it belongs to this plane or a sibling, and not to a peer.
        is_own: bool,
    },
    Plaintext(IpAddr),
}

impl Authorizer {
    /// `owns_network` says that the routes which the proxy can see are its pod's.
    pub(crate) fn new(pod_ip: IpAddr, owns_network: bool) -> Arc<Self> {
        Arc::new(Self {
            current: watch::Sender::new(None),
            kubelet: Mutex::new(Kubelet::new(pod_ip, owns_network)),
            pod_ip,
        })
    }

    pub(crate) fn has_policies(&self) -> bool {
        self.current.borrow().is_some()
    }

    /// Also true while the Policies are unknown or garbled, since every call is then refused.
    pub(crate) fn is_enforcing(&self) -> bool {
        let current = self.current.borrow();
        let policies = current.as_ref().and_then(|current| current.decoded.as_ref());
        policies.is_none_or(|policies| policies.iter().any(InForce::is_enforcing))
    }

    pub(crate) fn update(&self, message: &PodPolicy) {
        if self.current.borrow().as_ref().is_some_and(|current| current.message == *message) {
            return;
        }
        let decoded = read_policies(message)
            .inspect_err(
                |error| tracing::error!(%error, "cannot read a Policy; refusing every call"),
            )
            .ok();
        self.kubelet.lock().update(message);
        self.current.send_modify(|current| {
            let before = current.take().map(|before| before.rate_limits).unwrap_or_default();
            let rate_limits = RateLimits::of(decoded.as_deref().unwrap_or_default(), before);
            *current = Some(Policies { message: message.clone(), decoded, rate_limits });
        });
    }

    pub(crate) fn is_kubelet(&self, address: IpAddr) -> bool {
        self.kubelet.lock().is_at(address)
    }

    pub(crate) fn note_prober(&self, address: IpAddr) {
        self.kubelet.lock().note_prober(address);
    }

    /// `None` until the plane has sent the Policies.
    pub(crate) fn for_connection(
        self: &Arc<Self>,
        client: Client,
        port: u16,
    ) -> Option<ConnectionAuthorizer> {
        if !self.has_policies() {
            return None;
        }
        let authorizer = self.clone();
        let mut connection =
            ConnectionAuthorizer { authorizer, client, port, denied: None, node_tls: None };
        let may_probe = connection.may_probe(false);
        connection.denied = connection.check(Traffic::Any).filter(|refusal| {
            refusal.is_enforced && refusal.reason != Reason::NotHttp && !may_probe
        });
        Some(connection)
    }
}

fn read_policies(message: &PodPolicy) -> Result<Vec<InForce>, Box<dyn std::error::Error>> {
    // A plane of the last release before capabilities sends only JSON. So the lack of compiled
    // Policies does not mean that there are none.
    let Some(compiled) = &message.compiled else {
        let policies = message.policies.iter().map(|json| serde_json::from_str(json));
        return Ok(policies.collect::<Result<_, _>>()?);
    };
    let mut policies = Vec::new();
    for compiled in &compiled.policies {
        let Decoded { policy, skipped } = decode(compiled)?;
        for (rule, cause) in skipped {
            tracing::warn!(policy = policy.name, rule, %cause, "a rule allows nothing here");
        }
        policies.push(policy);
    }
    Ok(policies)
}

impl ConnectionAuthorizer {
    /// `None` if the Policies allow the traffic.
    pub(crate) fn check(&self, traffic: Traffic<'_>) -> Option<Refusal> {
        match &self.node_tls {
            Some(NodeTls::ProbeOnly(refusal)) => Some(*refusal),
            Some(NodeTls::Passes { is_due, .. }) => {
                self.check_policies(traffic).filter(|refusal| refusal.is_enforced || !is_due)
            }
            None => self.denied.or_else(|| self.check_policies(traffic)),
        }
    }

    /// Whether the connection could be an HTTPS probe that a Policy or its rate limit would refuse.
    pub(crate) fn may_refuse_https_probe(&self) -> bool {
        self.may_probe(true) && (self.check(Traffic::Any).is_some() || self.is_rate_limited())
    }

    /// Decides anew about such a connection, once it has begun with TLS.
    pub(crate) fn note_tls(&mut self) {
        const OVER_LIMIT: Refusal = Refusal { reason: Reason::RateLimit, is_enforced: true };
        self.denied = None;
        let mut refusal = self.check(Traffic::Any).filter(|refusal| refusal.is_enforced);
        let is_charged = refusal.is_none() && self.is_rate_limited();
        if is_charged && self.charge(Traffic::Any).is_some_and(|excess| excess.is_enforced) {
            refusal = Some(OVER_LIMIT);
        }
        self.node_tls = Some(match refusal {
            Some(refusal) => NodeTls::ProbeOnly(refusal),
            None => NodeTls::Passes {
                is_due: self.authorizer.kubelet.lock().take_https_turn(self.port),
                is_prepaid: is_charged.into(),
            },
        });
    }

    /// Whether the proxy has to end the client's TLS, to see if it carries a probe.
    pub(crate) fn opens_tls(&self) -> bool {
        matches!(self.node_tls, Some(NodeTls::ProbeOnly(_)))
    }

    /// The probe or hook that the request looks like, and whether the kubelet was due to send it.
    pub(crate) fn find_probe(
        &self,
        protocol: Protocol,
        request: &impl Request,
    ) -> Option<(Arc<Probe>, bool)> {
        if self.is_denied() || !self.is_kubelet() {
            return None;
        }
        let kind = match protocol {
            Protocol::Http1 if self.opens_tls() => Kind::Https,
            Protocol::Http1 => Kind::Http,
            Protocol::Grpc if !self.opens_tls() => Kind::Grpc,
            _ => return None,
        };
        let has = |name| request.header(name).is_some();
        if kind != Kind::Grpc
            && ["content-length", "transfer-encoding", "upgrade"].into_iter().any(has)
        {
            return None;
        }
        self.authorizer.kubelet.lock().find(self.port, kind, request)
    }

    /// `None` for a client in plaintext.
    pub(crate) fn client_id(&self) -> Option<&SpiffeId> {
        match &self.client {
            Client::Meshed { id, .. } => Some(id),
            Client::Plaintext(_) => None,
        }
    }

    pub(crate) fn pod_ip(&self) -> IpAddr {
        self.authorizer.pod_ip
    }

    /// Whether some request on this connection could be refused for its rate.
    pub(crate) fn is_rate_limited(&self) -> bool {
        let current = self.authorizer.current.borrow();
        let Some(Policies { message, decoded: Some(policies), .. }) = &*current else {
            return false;
        };
        self.caller(message)
            .is_some_and(|caller| policy::is_rate_limited(policies, caller, self.port))
    }

    /// Counts one call against the caller's rate limits. `None` if it is within all of them.
    pub(crate) fn charge(&self, traffic: Traffic<'_>) -> Option<Excess> {
        if let Some(NodeTls::Passes { is_prepaid, .. }) = &self.node_tls
            && is_prepaid.swap(false, Relaxed)
        {
            return None;
        }
        let current = self.authorizer.current.borrow();
        let Policies { message, decoded, rate_limits } = current.as_ref()?;
        if rate_limits.is_empty() {
            return None;
        }
        let call = CallAttributes { caller: self.caller(message)?, port: self.port, traffic };
        let limits = policy::rate_limits(decoded.as_deref()?, &call);
        let excesses = limits.iter().filter_map(|applied| {
            let limiter = rate_limits.limiter(applied)?;
            let charged = match &self.client {
                Client::Meshed { id, .. } => limiter.charge_identity(id),
                Client::Plaintext(address) => limiter.charge_address(*address),
            };
            Some(Excess { is_enforced: applied.is_enforced, wait: charged.err()? })
        });
        excesses.max()
    }

    pub(crate) fn is_denied(&self) -> bool {
        self.denied.is_some()
    }

    /// Whether only parsed requests may reach the app, because other bytes would be refused.
    pub(crate) fn is_strict(&self) -> bool {
        self.check(Traffic::Any).is_some_and(|refusal| refusal.is_enforced)
    }

    pub(crate) fn is_kubelet(&self) -> bool {
        matches!(self.client, Client::Plaintext(address) if self.authorizer.is_kubelet(address))
    }

    /// Whether the connection must be parsed as HTTP even at an opaque port. A probe that no Policy
    /// allows passes only if the proxy sees that its request is a probe's.
    pub(crate) fn must_see_requests(&self) -> bool {
        self.opens_tls()
            || (self.may_probe(false)
                && (self.check(Traffic::Any).is_some() || self.is_rate_limited()))
    }

    /// The kubelet follows a probe's redirect, so the request for `location` must pass too.
    pub(crate) fn note_redirect(&self, probe: &Probe, target: &str, location: &str) {
        self.authorizer.kubelet.lock().note_redirect(probe, target, location);
    }

    fn may_probe(&self, over_tls: bool) -> bool {
        self.is_kubelet() && self.authorizer.kubelet.lock().sends_to(self.port, over_tls)
    }

    fn check_policies(&self, traffic: Traffic<'_>) -> Option<Refusal> {
        let refusal = |reason| Some(Refusal { reason, is_enforced: true });
        let current = self.authorizer.current.borrow();
        let Some(Policies { message, decoded: Some(policies), .. }) = &*current else {
            return refusal(Reason::BrokenPolicy);
        };
        let Some(caller) = self.caller(message) else { return refusal(Reason::Caller) };
        match policy::decide(policies, &CallAttributes { caller, port: self.port, traffic }) {
            Decision::Refused(refusal) => Some(refusal),
            Decision::Open | Decision::Allowed(..) => None,
        }
    }

    /// `None` for an identity that is no workload's.
    fn caller<'a>(&'a self, message: &'a PodPolicy) -> Option<Caller<'a>> {
        match &self.client {
            Client::Plaintext(address) => Some(Caller::Plaintext(*address)),
            Client::Meshed {
                id: SpiffeId { trust_domain, principal: Principal::Workload { namespace, account } },
                is_own,
            } => {
                // An unknown peer gets the empty name, which no rule can list.
                let peer = (!is_own).then(|| {
                    message.peer_names.get(trust_domain.as_str()).map_or("", String::as_str)
                });
                Some(Caller::Workload {
                    peer,
                    namespace: namespace.as_str(),
                    account: account.as_str(),
                })
            }
            Client::Meshed { .. } => None,
        }
    }
}

/// Wakes an open connection when the Policies change, so that it can be checked again.
pub(crate) struct PolicyChanges(Option<watch::Receiver<Option<Policies>>>);

impl PolicyChanges {
    /// A connection with no authorizer is never woken.
    pub(crate) fn of(connection: Option<&ConnectionAuthorizer>) -> Self {
        Self(connection.map(|connection| connection.authorizer.current.subscribe()))
    }

    pub(crate) async fn next(&mut self) {
        if async { self.0.as_mut()?.changed().await.ok() }.await.is_none() {
            pending().await
        }
    }
}

#[cfg(test)]
mod tests {
    use borough_api::v1::{
        CallerMatch, CompiledPolicies, CompiledPolicy, CompiledRateLimit, CompiledRule,
        caller_match::Kind,
    };

    use super::*;

    const LETS_NOBODY_IN: &str = r#"{"name":"a","namespace":"shop","spec":{"selector":{},"mode":"enforce","allow":[]},"isBroken":false}"#;

    /// Whether a caller in plaintext is denied after these messages. `None` if it cannot be checked.
    fn is_denied_after(messages: &[PodPolicy]) -> Option<bool> {
        let authorizer = Authorizer::new([10, 0, 0, 1].into(), false);
        for message in messages {
            authorizer.update(message);
        }
        let connection = authorizer.for_connection(Client::Plaintext([10, 0, 0, 2].into()), 80)?;
        Some(connection.is_denied())
    }

    fn json(policy: &str) -> PodPolicy {
        PodPolicy { policies: vec![policy.to_owned()], ..PodPolicy::default() }
    }

    fn compiled(policy: CompiledPolicy) -> PodPolicy {
        let compiled = Some(CompiledPolicies { policies: vec![policy] });
        PodPolicy { compiled, ..PodPolicy::default() }
    }

    /// Lets the caller in, at a proxy that has `capability`.
    fn requiring(capability: &str) -> CompiledPolicy {
        let rule = CompiledRule {
            requires: vec![capability.to_owned()],
            from: vec![CallerMatch { kind: Some(Kind::Plaintext("10.0.0.0/8".into())) }],
            ..CompiledRule::default()
        };
        CompiledPolicy { namespace: "shop".into(), allow: vec![rule], ..CompiledPolicy::default() }
    }

    #[test]
    fn nobody_is_let_in_before_the_policies_are_known() {
        assert_eq!(is_denied_after(&[]), None);
    }

    #[test]
    fn a_garbled_policy_lets_nobody_in() {
        let no_namespace =
            CompiledPolicy { namespace: String::new(), ..requiring("policy.routes") };
        for garbled in [json("{"), compiled(no_namespace)] {
            assert_eq!(is_denied_after(&[garbled]), Some(true));
        }
    }

    #[test]
    fn a_rule_of_a_later_release_allows_nothing_when_enforced() {
        assert_eq!(is_denied_after(&[compiled(requiring("policy.routes"))]), Some(false));
        assert_eq!(is_denied_after(&[compiled(requiring("policy.later"))]), Some(true));
    }

    #[test]
    fn a_rule_of_a_later_release_closes_nothing_in_audit_mode() {
        let audit = CompiledPolicy { is_audit: true, ..requiring("policy.later") };
        assert_eq!(is_denied_after(&[compiled(audit)]), Some(false));
    }

    #[test]
    fn each_address_is_held_to_the_rate_limit() {
        let mut policy = requiring("policy.rate-limit");
        let hourly = CompiledRateLimit { requests: 1, per: "hour".into(), ..Default::default() };
        policy.allow[0].rate_limit = Some(hourly);
        let authorizer = Authorizer::new([10, 0, 0, 1].into(), false);
        authorizer.update(&compiled(policy));
        let passed = |host: u8| {
            let client = Client::Plaintext([10, 0, 0, host].into());
            let connection = authorizer.for_connection(client, 80).unwrap();
            let request = Traffic::Request { method: "GET", target: "/" };
            (0..3).filter(|_| connection.charge(request).is_none()).count()
        };
        assert_eq!([passed(2), passed(2), passed(3)], [1, 0, 1]);
    }

    #[test]
    fn two_policies_of_one_name_each_have_their_own_limit() {
        let policies = [9, 2].map(|requests| {
            let mut policy = requiring("policy.rate-limit");
            let limit = CompiledRateLimit { requests, per: "hour".into(), ..Default::default() };
            policy.allow[0].rate_limit = Some(limit);
            policy
        });
        let authorizer = Authorizer::new([10, 0, 0, 1].into(), false);
        let compiled = Some(CompiledPolicies { policies: policies.into() });
        authorizer.update(&PodPolicy { compiled, ..PodPolicy::default() });
        let connection =
            authorizer.for_connection(Client::Plaintext([10, 0, 0, 2].into()), 80).unwrap();
        assert_eq!((0..9).filter(|_| connection.charge(Traffic::Any).is_none()).count(), 2);
    }

    #[test]
    fn the_json_of_an_older_plane_is_enforced() {
        let allowing = compiled(requiring("policy.routes"));
        assert_eq!(is_denied_after(&[allowing, json(LETS_NOBODY_IN)]), Some(true));
    }

    #[test]
    fn an_older_plane_with_no_policy_leaves_the_pod_open() {
        assert_eq!(is_denied_after(&[json(LETS_NOBODY_IN), PodPolicy::default()]), Some(false));
    }
}
