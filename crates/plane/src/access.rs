//! Decides whether a caller may stat or tap a namespace, and puts that on record.
//!
//! There is one rule: you may if Kubernetes lets you mint the ticket there. A caller shows the
//! ticket itself, or a token about which Kubernetes can be asked.

mod proofs;
mod reviews;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc};

use borough_api::Token;
use borough_cluster::{
    Agent, Cluster,
    tokens::{TokenError, TokenVerifier},
};
use borough_config::{Namespace, PlaneRef, Right};
use parking_lot::RwLock;
use tokio::time::Instant;
use tonic::{Code, Request, Status};

use self::reviews::{Limit, Reviews};
use crate::audit::{Audit, Caller, Decision, Origin};

/// The agent of each namespace that is a member now.
pub(crate) type Agents = Arc<RwLock<BTreeMap<Namespace, Arc<dyn Agent>>>>;

pub(crate) struct Gate {
    plane: PlaneRef,
    cluster: Arc<dyn Cluster>,
    tokens: Arc<TokenVerifier>,
    agents: Agents,
    audit: Arc<Audit>,
    /// Apart, so that junk from anyone cannot crowd out the cluster's own accounts.
    account_reviews: Reviews,
    forwarded_reviews: Reviews,
}

/// What a call brings to the gate.
#[derive(Clone)]
pub(crate) struct Call {
    token: Option<Token>,
    origin: Option<Origin>,
}

/// Proof that a caller holds the stat right. Only [`Gate`] makes one.
pub(crate) struct StatPermit(Namespace);

/// Proof that a caller holds the tap right, for a short while. Only [`Gate`] makes one.
pub(crate) struct TapPermit {
    namespace: Namespace,
    pub(crate) until: Instant,
    /// `None` for a ticket, which does not say who minted it.
    pub(crate) holder: Option<String>,
}

/// The members that one caller may stat.
pub(crate) struct Sight {
    pub(crate) permits: Vec<StatPermit>,
    /// How many Kubernetes could not be asked about.
    pub(crate) in_doubt: usize,
}

/// One caller's wish.
#[derive(Clone, Copy)]
struct Question<'a> {
    token: &'a Token,
    right: Right,
    namespace: &'a Namespace,
    limit: Limit,
}

impl Gate {
    pub(crate) fn new(
        plane: PlaneRef,
        cluster: Arc<dyn Cluster>,
        tokens: Arc<TokenVerifier>,
        agents: Agents,
        audit: Arc<Audit>,
    ) -> Self {
        Self {
            plane,
            cluster,
            tokens,
            agents,
            audit,
            account_reviews: Reviews::new(),
            forwarded_reviews: Reviews::new(),
        }
    }

    pub(crate) async fn admit_stat(
        &self,
        call: &Call,
        namespace: &str,
    ) -> Result<StatPermit, Status> {
        Ok(StatPermit(self.admit(call, Right::Stat, namespace).await?.0))
    }

    pub(crate) async fn admit_tap(
        &self,
        call: &Call,
        namespace: &str,
    ) -> Result<TapPermit, Status> {
        let (namespace, until, caller) = self.admit(call, Right::Tap, namespace).await?;
        Ok(TapPermit {
            namespace,
            until,
            holder: caller.name.filter(|_| caller.proof != Some(proofs::TICKET)),
        })
    }

    /// Asks again for a tap that is open. Only its end goes on record.
    pub(crate) async fn extend(&self, permit: &mut TapPermit, call: &Call) -> Result<(), Status> {
        let (namespace, mut caller) = (permit.namespace.as_str(), Caller::default());
        let outcome = self.ask(call, Right::Tap, namespace, Limit::Spared, &mut caller).await;
        permit.until = outcome
            .inspect_err(|status| self.record(call, &caller, Right::Tap, namespace, Some(status)))?
            .1;
        Ok(())
    }

    /// Lets in any caller with a valid token, and gives a permit to one who may stat `namespace`.
    pub(crate) async fn admit_anyone(
        &self,
        call: &Call,
        namespace: &str,
    ) -> Result<Option<StatPermit>, Status> {
        let mut caller = Caller::default();
        let permit = match self.ask(call, Right::Stat, namespace, Limit::Refuse, &mut caller).await
        {
            // Only a caller who is known is denied.
            Err(status) if status.code() == Code::PermissionDenied => Ok(None),
            outcome => outcome.map(|(namespace, _)| Some(StatPermit(namespace))),
        };
        let namespace = if matches!(permit, Ok(None)) { "" } else { namespace };
        self.record(call, &caller, Right::Stat, namespace, permit.as_ref().err());
        permit
    }

    /// Those of `namespaces` that the caller may stat. It is a refusal if there is none.
    pub(crate) async fn admit_stat_where_allowed(
        &self,
        call: &Call,
        namespaces: &[Namespace],
    ) -> Result<Sight, Status> {
        let (mut caller, mut sight) =
            (Caller::default(), Sight { permits: Vec::new(), in_doubt: 0 });
        let (mut refusal, mut limit) = (None, Limit::Refuse);
        for namespace in namespaces {
            match self.ask(call, Right::Stat, namespace.as_str(), limit, &mut caller).await {
                Ok((namespace, _)) => sight.permits.push(StatPermit(namespace)),
                Err(status) if status.code() == Code::PermissionDenied => {
                    refusal = refusal.or(Some(status));
                }
                Err(status) if status.code() == Code::Unavailable && caller.name.is_some() => {
                    sight.in_doubt += 1;
                    refusal = Some(status);
                }
                Err(status) => {
                    sight.permits.clear();
                    refusal = Some(status);
                    break;
                }
            }
            limit = Limit::Wait;
        }
        let members: Vec<_> = sight.permits.iter().map(|permit| permit.0.clone()).collect();
        let refusal = members.is_empty().then(|| {
            refusal.unwrap_or_else(|| Status::permission_denied("no namespace was named"))
        });
        let namespace = &members.iter().map(Namespace::as_str).collect::<Vec<_>>().join(",");
        let origin = call.origin.as_ref();
        self.audit.decided(Decision {
            origin,
            caller: &caller,
            right: Right::Stat,
            namespace,
            members: &members,
            refusal: refusal.as_ref(),
        });
        refusal.map_or(Ok(sight), Err)
    }

    async fn admit(
        &self,
        call: &Call,
        right: Right,
        namespace: &str,
    ) -> Result<(Namespace, Instant, Caller), Status> {
        let mut caller = Caller::default();
        let outcome = self.ask(call, right, namespace, Limit::Refuse, &mut caller).await;
        self.record(call, &caller, right, namespace, outcome.as_ref().err());
        outcome.map(|(namespace, until)| (namespace, until, caller))
    }

    async fn ask(
        &self,
        call: &Call,
        right: Right,
        namespace: &str,
        limit: Limit,
        caller: &mut Caller,
    ) -> Result<(Namespace, Instant), Status> {
        let token = call.token.as_ref().ok_or_else(no_token)?;
        let namespace: Namespace =
            namespace.parse().map_err(|error| Status::invalid_argument(format!("{error}")))?;
        let until =
            self.decide(Question { token, right, namespace: &namespace, limit }, caller).await?;
        Ok((namespace, until))
    }

    fn record(
        &self,
        call: &Call,
        caller: &Caller,
        right: Right,
        namespace: &str,
        refusal: Option<&Status>,
    ) {
        let member = namespace
            .parse()
            .ok()
            .filter(|it| caller.name.is_some() && self.agents.read().contains_key(it));
        self.audit.decided(Decision {
            origin: call.origin.as_ref(),
            caller,
            right,
            namespace,
            members: member.as_slice(),
            refusal,
        });
    }
}

impl Call {
    pub(crate) fn of<T>(request: &Request<T>) -> Self {
        Self { token: Token::of_request(request), origin: request.extensions().get().cloned() }
    }
}

impl StatPermit {
    pub(crate) fn namespace(&self) -> &Namespace {
        &self.0
    }

    #[cfg(test)]
    pub(crate) fn assume(namespace: &str) -> Self {
        Self(namespace.parse().unwrap())
    }
}

impl TapPermit {
    pub(crate) fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    #[cfg(test)]
    pub(crate) fn assume(namespace: &str) -> Self {
        Self { namespace: namespace.parse().unwrap(), until: Instant::now(), holder: None }
    }
}

pub(crate) fn bearer<T>(request: &Request<T>) -> Result<Token, Status> {
    Token::of_request(request).ok_or_else(no_token)
}

fn no_token() -> Status {
    Status::unauthenticated("send a token as `authorization: Bearer TOKEN`")
}

pub(crate) fn token_status(error: TokenError) -> Status {
    match error {
        TokenError::Unavailable(_) => Status::unavailable(error.to_string()),
        _ => Status::unauthenticated(error.to_string()),
    }
}
