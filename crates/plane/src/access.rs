//! Decides whether a caller may stat or tap a namespace, and writes that to the audit log.
//!
//! There is one rule: you may if Kubernetes lets you mint the ticket there. A caller shows the
//! ticket itself, or a token about which Kubernetes can be asked.

mod connect;
mod proofs;
mod reviews;
#[cfg(test)]
mod tests;

use std::{net::IpAddr, sync::Arc};

use borough_api::Token;
use borough_cluster::{Cluster, tokens::TokenVerifier};
use borough_config::{Namespace, PlaneRef, Right};
use borough_pki::Verified;
use tokio::time::Instant;

pub(crate) use self::connect::ConnectPermit;
use self::reviews::Reviews;
use crate::{
    agents::Agents,
    audit::{Audit, Caller, Decision, Origin},
    directory::Directory,
    error::{ErrorKind, RequestError},
    scheduler,
};

pub(crate) struct AccessControl {
    plane: PlaneRef,
    cluster: Arc<dyn Cluster>,
    tokens: Arc<TokenVerifier>,
    agents: Agents,
    audit: Arc<Audit>,
    /// These two have separate queues. Anyone can send a junk token, and that must not hold
    /// up the cluster's own accounts.
    account_reviews: Reviews,
    forwarded_reviews: Reviews,
}

/// The token that a request carries, and where the request came from.
#[derive(Clone, Default)]
pub(crate) struct Credentials {
    pub(crate) token: Option<Token>,
    pub(crate) origin: Option<Origin>,
}

/// Proof that a caller holds the stat right. Only [`AccessControl`] makes one, here or at
/// another replica.
pub(crate) struct StatPermit(Namespace);

/// Proof that a caller holds the tap right, for a short while. Only [`AccessControl`] makes one.
pub(crate) struct TapPermit {
    namespace: Namespace,
    pub(crate) until: Instant,
    /// The caller's name. `None` for a ticket, which does not say who minted it.
    pub(crate) holder: Option<String>,
}

/// The members that one caller may stat.
pub(crate) struct StatPermits {
    pub(crate) permits: Vec<StatPermit>,
    /// The number of namespaces for which no answer could be had.
    pub(crate) undecided: usize,
}

/// One caller's request for one right in one namespace.
#[derive(Clone, Copy)]
struct AccessRequest<'a> {
    token: &'a Token,
    right: Right,
    namespace: &'a Namespace,
    source: Option<IpAddr>,
}

impl AccessControl {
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
        credentials: &Credentials,
        namespace: &str,
    ) -> Result<StatPermit, RequestError> {
        Ok(StatPermit(self.admit(credentials, Right::Stat, namespace).await?.0))
    }

    pub(crate) async fn admit_tap(
        &self,
        credentials: &Credentials,
        namespace: &str,
    ) -> Result<TapPermit, RequestError> {
        let (namespace, until, caller) = self.admit(credentials, Right::Tap, namespace).await?;
        Ok(TapPermit {
            namespace,
            until,
            holder: caller.name.filter(|_| caller.proof != Some(proofs::TICKET)),
        })
    }

    /// Checks the right again for a tap that is open. Only a refusal is audited.
    pub(crate) async fn extend(
        &self,
        permit: &mut TapPermit,
        credentials: &Credentials,
    ) -> Result<(), RequestError> {
        let namespace = permit.namespace.as_str();
        let mut caller = Caller::default();
        let outcome = self.ask(credentials, Right::Tap, namespace, &mut caller).await;
        permit.until = outcome
            .inspect_err(|error| {
                self.record(credentials, &caller, Right::Tap, namespace, Some(error))
            })?
            .1;
        Ok(())
    }

    /// Accepts any caller with a valid token, and returns a permit if that caller may stat
    /// `namespace`.
    pub(crate) async fn admit_anyone(
        &self,
        credentials: &Credentials,
        namespace: &str,
    ) -> Result<Option<StatPermit>, RequestError> {
        let mut caller = Caller::default();
        let permit = match self.ask(credentials, Right::Stat, namespace, &mut caller).await {
            // `PermissionDenied` means that the token itself is valid.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(None),
            outcome => outcome.map(|(namespace, _)| Some(StatPermit(namespace))),
        };
        let namespace = if matches!(permit, Ok(None)) { "" } else { namespace };
        self.record(credentials, &caller, Right::Stat, namespace, permit.as_ref().err());
        if let Ok(Some(permit)) = &permit {
            scheduler::work_for(permit.namespace()).await;
        }
        permit
    }

    /// Returns a permit for each of `namespaces` that the caller may stat, or an error if there is
    /// none.
    pub(crate) async fn admit_stat_where_allowed(
        &self,
        credentials: &Credentials,
        namespaces: &[Namespace],
    ) -> Result<StatPermits, RequestError> {
        let mut caller = Caller::default();
        let mut granted = StatPermits { permits: Vec::new(), undecided: 0 };
        let mut refusal = None;
        for namespace in namespaces {
            match self.ask(credentials, Right::Stat, namespace.as_str(), &mut caller).await {
                Ok((namespace, _)) => granted.permits.push(StatPermit(namespace)),
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    refusal = refusal.or(Some(error));
                }
                Err(error) if error.kind() == ErrorKind::Unavailable && caller.name.is_some() => {
                    granted.undecided += 1;
                    refusal = Some(error);
                }
                Err(error) => {
                    granted.permits.clear();
                    refusal = Some(error);
                    break;
                }
            }
        }
        let members: Vec<_> = granted.permits.iter().map(|permit| permit.0.clone()).collect();
        let refusal = members.is_empty().then(|| {
            refusal.unwrap_or_else(|| RequestError::permission_denied("no namespace was named"))
        });
        let namespace = &members.iter().map(Namespace::as_str).collect::<Vec<_>>().join(",");
        let origin = credentials.origin.as_ref();
        self.audit.decided(Decision {
            origin,
            caller: &caller,
            right: Right::Stat,
            namespace,
            members: &members,
            refusal: refusal.as_ref(),
        });
        if let Some(first) = members.first() {
            scheduler::work_for(first).await;
        }
        refusal.map_or(Ok(granted), Err)
    }

    async fn admit(
        &self,
        credentials: &Credentials,
        right: Right,
        namespace: &str,
    ) -> Result<(Namespace, Instant, Caller), RequestError> {
        let mut caller = Caller::default();
        let outcome = self.ask(credentials, right, namespace, &mut caller).await;
        self.record(credentials, &caller, right, namespace, outcome.as_ref().err());
        let (namespace, until) = outcome?;
        scheduler::work_for(&namespace).await;
        Ok((namespace, until, caller))
    }

    async fn ask(
        &self,
        credentials: &Credentials,
        right: Right,
        namespace: &str,
        caller: &mut Caller,
    ) -> Result<(Namespace, Instant), RequestError> {
        let token = credentials.token()?;
        let namespace: Namespace = namespace
            .parse()
            .map_err(|error| RequestError::invalid_argument(format!("{error}")))?;
        let source = credentials.origin.as_ref().map(|origin| origin.source.ip());
        let until = self
            .decide(AccessRequest { token, right, namespace: &namespace, source }, caller)
            .await?;
        Ok((namespace, until))
    }

    fn record(
        &self,
        credentials: &Credentials,
        caller: &Caller,
        right: Right,
        namespace: &str,
        refusal: Option<&RequestError>,
    ) {
        let member = namespace.parse().ok().filter(|namespace| {
            caller.name.is_some() && self.agents.read().contains_key(namespace)
        });
        self.audit.decided(Decision {
            origin: credentials.origin.as_ref(),
            caller,
            right,
            namespace,
            members: member.as_slice(),
            refusal,
        });
    }
}

impl Credentials {
    pub(crate) fn token(&self) -> Result<&Token, RequestError> {
        self.token.as_ref().ok_or_else(|| {
            RequestError::unauthenticated("send a token as `authorization: Bearer TOKEN`")
        })
    }
}

impl StatPermit {
    /// A replica asks another only for a caller that it has admitted. `None` if `caller` is no replica.
    pub(crate) fn of_replica(
        caller: &Verified,
        directory: &Directory,
        namespace: Namespace,
    ) -> Option<Self> {
        directory.is_replica(&caller.peer).then_some(Self(namespace))
    }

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
