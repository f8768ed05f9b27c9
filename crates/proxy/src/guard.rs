//! Holds each call that the pod receives to its Policies, for as long as that call lasts.

mod kubelet;

use std::{future::pending, net::IpAddr, sync::Arc};

use borough_api::v1::PodPolicy;
use borough_config::policy::{
    self, CallAttributes, Caller, Decision, InForce, Reason, Refusal, Traffic,
};
use borough_pki::{Principal, SpiffeId};
use parking_lot::Mutex;
use tokio::sync::watch;

use self::kubelet::Kubelet;
#[cfg(feature = "fuzz")]
pub(crate) use self::kubelet::fuzz as fuzz_kubelet;
use crate::Config;

/// What the guards of all connections share.
pub(crate) struct Guards {
    /// `None` until the plane has said.
    orders: watch::Sender<Option<Orders>>,
    kubelet: Mutex<Kubelet>,
}

struct Orders {
    message: PodPolicy,
    /// `None` if one cannot be read, as one of a later release might not.
    policies: Option<Vec<InForce>>,
}

/// Of one connection.
pub(crate) struct Guard {
    guards: Arc<Guards>,
    visitor: Visitor,
    port: u16,
    /// Set if nothing that this caller could send was allowed when it came. The app never hears of it.
    shut: Option<Refusal>,
}

pub(crate) enum Visitor {
    Meshed {
        id: SpiffeId,
        /// Of this plane or a sibling.
        is_own: bool,
    },
    Plaintext(IpAddr),
}

impl Guards {
    pub(crate) fn new(config: &Config) -> Arc<Self> {
        Arc::new(Self {
            orders: watch::Sender::new(None),
            kubelet: Mutex::new(Kubelet::new(config)),
        })
    }

    pub(crate) fn are_briefed(&self) -> bool {
        self.orders.borrow().is_some()
    }

    /// A Policy that cannot be read refuses every call, and so counts.
    pub(crate) fn is_enforcing(&self) -> bool {
        let orders = self.orders.borrow();
        let policies = orders.as_ref().and_then(|orders| orders.policies.as_ref());
        policies.is_none_or(|policies| policies.iter().any(InForce::is_enforcing))
    }

    pub(crate) fn brief(&self, message: &PodPolicy) {
        if self.orders.borrow().as_ref().is_some_and(|orders| orders.message == *message) {
            return;
        }
        let policies = message
            .policies
            .iter()
            .map(|json| serde_json::from_str(json))
            .collect::<Result<_, _>>();
        let policies = policies
            .inspect_err(
                |error| tracing::error!(%error, "cannot read a Policy; refusing every call"),
            )
            .ok();
        self.kubelet.lock().follow(message);
        self.orders.send_replace(Some(Orders { message: message.clone(), policies }));
    }

    pub(crate) fn is_kubelet(&self, address: IpAddr) -> bool {
        self.kubelet.lock().is_at(address)
    }

    pub(crate) fn note_prober(&self, address: IpAddr) {
        self.kubelet.lock().note_prober(address);
    }

    /// `None` before the plane has said what the Policies are.
    pub(crate) fn post(self: &Arc<Self>, visitor: Visitor, port: u16) -> Option<Arc<Guard>> {
        let mut guard = self.are_briefed().then(|| Guard {
            guards: self.clone(),
            visitor,
            port,
            shut: None,
        })?;
        let may_probe = guard.is_kubelet() && self.kubelet.lock().sends_requests_to(port);
        guard.shut = guard
            .judge(Traffic::Any)
            .filter(|it| it.is_enforced && it.reason != Reason::NotHttp && !may_probe);
        Some(Arc::new(guard))
    }
}

impl Guard {
    pub(crate) fn judge(&self, traffic: Traffic<'_>) -> Option<Refusal> {
        let refusal = self.shut.or_else(|| self.by_policy(traffic))?;
        let is_probe = self.shut.is_none()
            && self.is_kubelet()
            && self.guards.kubelet.lock().sends(self.port, traffic);
        (!is_probe).then_some(refusal)
    }

    pub(crate) fn is_shut(&self) -> bool {
        self.shut.is_some()
    }

    /// Whether only whole requests may reach the app.
    pub(crate) fn is_strict(&self) -> bool {
        self.judge(Traffic::Any).is_some_and(|refusal| refusal.is_enforced)
    }

    pub(crate) fn is_kubelet(&self) -> bool {
        matches!(self.visitor, Visitor::Plaintext(address) if self.guards.is_kubelet(address))
    }

    /// Whether this may be a probe that passes only if its request is seen, at an opaque port too.
    pub(crate) fn must_see_requests(&self) -> bool {
        self.is_kubelet()
            && self.guards.kubelet.lock().sends_requests_to(self.port)
            && self.judge(Traffic::Any).is_some()
    }

    /// The kubelet follows a probe's redirect.
    pub(crate) fn note_redirect(&self, request: Traffic<'_>, location: &str) {
        if self.is_kubelet() {
            self.guards.kubelet.lock().note_redirect(self.port, request, location);
        }
    }

    fn by_policy(&self, traffic: Traffic<'_>) -> Option<Refusal> {
        let (orders, refusal) =
            (self.guards.orders.borrow(), |reason| Some(Refusal { reason, is_enforced: true }));
        let Some(Orders { message, policies: Some(policies) }) = &*orders else {
            return refusal(Reason::BrokenPolicy);
        };
        let caller = match &self.visitor {
            Visitor::Plaintext(address) => Caller::Plaintext(*address),
            Visitor::Meshed {
                id: SpiffeId { trust_domain, principal: Principal::Workload { namespace, account } },
                is_own,
            } => {
                // No Federation has an empty name.
                let peer = (!is_own).then(|| {
                    message.peer_names.get(trust_domain.as_str()).map_or("", String::as_str)
                });
                Caller::Workload { peer, namespace: namespace.as_str(), account: account.as_str() }
            }
            Visitor::Meshed { .. } => return refusal(Reason::Caller),
        };
        match policy::decide(policies, &CallAttributes { caller, port: self.port, traffic }) {
            Decision::Refused(refusal) => Some(refusal),
            Decision::Open | Decision::Allowed(..) => None,
        }
    }
}

/// Tells of each change of the Policies from now on. With no guard there is none.
pub(crate) struct Changes(Option<watch::Receiver<Option<Orders>>>);

impl Changes {
    pub(crate) fn of(guard: Option<&Guard>) -> Self {
        Self(guard.map(|guard| guard.guards.orders.subscribe()))
    }

    pub(crate) async fn next(&mut self) {
        if async { self.0.as_mut()?.changed().await.ok() }.await.is_none() {
            pending().await
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_no_word_of_its_policies_or_with_one_that_it_cannot_read_a_proxy_lets_nobody_in() {
        let guards =
            Guards::new(&Config::in_pod(&"shop/main".parse().unwrap(), [10, 0, 0, 1].into()));
        let is_shut = || {
            guards.post(Visitor::Plaintext([10, 0, 0, 2].into()), 80).map(|guard| guard.is_shut())
        };
        assert_eq!(is_shut(), None);
        let audit = r#"{"name": "a", "namespace": "shop", "isBroken": false, "spec": {"selector": {}, "mode": "audit"}}"#;
        for (policy, expected) in
            [(audit.to_owned(), false), (audit.replace("\"mode\"", "\"deny\": [], \"mode\""), true)]
        {
            guards.brief(&PodPolicy { policies: vec![policy], ..PodPolicy::default() });
            assert_eq!(is_shut(), Some(expected));
        }
    }
}
