//! Decides whether a caller may stat or tap a namespace.
//!
//! There is one rule: you may if Kubernetes lets you mint the ticket there. A caller shows the
//! ticket itself, or a token about which Kubernetes can be asked.

mod reviews;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_api::{Token, text};
use borough_cluster::{
    Agent, Cluster, Review,
    tokens::{self, TokenError, TokenVerifier, VerifiedToken},
};
use borough_config::{AUDIENCE_PREFIX, Namespace, PlaneRef, Right};
use parking_lot::RwLock;
use tokio::time::Instant;
use tonic::{Request, Status};

use self::reviews::Reviews;

const TICKET_LIFETIME: Duration = Duration::from_secs(60);
/// With the ticket's lifetime, this keeps a revoked right under 70 seconds.
const TICKET_CLOCK_LEEWAY: Duration = Duration::from_secs(9);

/// The plane cannot see that an account was deleted, so a long-lived token must not count for long.
/// The kubelet replaces a projected token of one hour in good time.
const OWN_TOKEN_LIFETIME: Duration = Duration::from_secs(3600);

/// The agent of each namespace that is a member now.
pub(crate) type Agents = Arc<RwLock<BTreeMap<Namespace, Arc<dyn Agent>>>>;

pub(crate) struct Gate {
    plane: PlaneRef,
    cluster: Arc<dyn Cluster>,
    tokens: Arc<TokenVerifier>,
    agents: Agents,
    /// Apart, so that junk from anyone cannot crowd out the cluster's own accounts.
    account_reviews: Reviews,
    forwarded_reviews: Reviews,
}

/// Proof that a caller holds the stat right. Only [`Gate`] makes one.
pub(crate) struct StatPermit(Namespace);

/// Proof that a caller holds the tap right, for a short while. Only [`Gate`] makes one.
pub(crate) struct TapPermit {
    namespace: Namespace,
    pub(crate) until: Instant,
}

/// One caller's wish.
#[derive(Clone, Copy)]
struct Question<'a> {
    token: &'a Token,
    right: Right,
    namespace: &'a Namespace,
    /// It repeats one that was allowed, and is spared the limit on reviews.
    repeated: bool,
}

struct Allowed {
    caller: String,
    until: Instant,
}

impl Gate {
    pub(crate) fn new(
        plane: PlaneRef,
        cluster: Arc<dyn Cluster>,
        tokens: Arc<TokenVerifier>,
        agents: Agents,
    ) -> Self {
        Self {
            plane,
            cluster,
            tokens,
            agents,
            account_reviews: Reviews::new(),
            forwarded_reviews: Reviews::new(),
        }
    }

    pub(crate) async fn admit_stat(
        &self,
        token: &Token,
        namespace: &str,
    ) -> Result<StatPermit, Status> {
        Ok(StatPermit(self.admit(token, Right::Stat, namespace).await?.0))
    }

    pub(crate) async fn admit_tap(
        &self,
        token: &Token,
        namespace: &str,
    ) -> Result<TapPermit, Status> {
        let (namespace, until) = self.admit(token, Right::Tap, namespace).await?;
        Ok(TapPermit { namespace, until })
    }

    /// Asks again for a tap that is open.
    pub(crate) async fn extend(&self, permit: &mut TapPermit, token: &Token) -> Result<(), Status> {
        let question =
            Question { token, right: Right::Tap, namespace: &permit.namespace, repeated: true };
        permit.until = self.decide(question).await?.until;
        Ok(())
    }

    async fn admit(
        &self,
        token: &Token,
        right: Right,
        namespace: &str,
    ) -> Result<(Namespace, Instant), Status> {
        let namespace: Namespace =
            namespace.parse().map_err(|error| Status::invalid_argument(format!("{error}")))?;
        match self.decide(Question { token, right, namespace: &namespace, repeated: false }).await {
            Ok(Allowed { caller, until }) => {
                tracing::info!(%right, %namespace, caller = text::printable(&caller), "allowed");
                Ok((namespace, until))
            }
            Err(status) => {
                tracing::info!(%right, %namespace, reason = status.message(), "refused");
                Err(status)
            }
        }
    }

    async fn decide(&self, question: Question<'_>) -> Result<Allowed, Status> {
        let audiences = tokens::claimed_audiences(question.token);
        if !audiences.iter().any(|audience| audience.starts_with(AUDIENCE_PREFIX)) {
            return self.by_forwarded_token(question).await;
        }
        let now = SystemTime::now();
        let verified = self
            .tokens
            .verify(question.token, &self.plane.api_audience(), now)
            .await
            .map_err(token_status)?;
        let is_for =
            |right: &Right| verified.account.name.as_str() == self.plane.object_name(right.role());
        match Right::ALL.into_iter().find(is_for) {
            Some(proven) => self.by_ticket(question, verified, proven, now),
            None => self.by_own_token(question, verified, now).await,
        }
    }

    fn by_ticket(
        &self,
        question: Question<'_>,
        ticket: VerifiedToken,
        proven: Right,
        now: SystemTime,
    ) -> Result<Allowed, Status> {
        // Whoever can create a pod can get one of these without the right to mint it.
        if ticket.pod_uid.is_some() {
            return Err(Status::unauthenticated(
                "a ticket must be minted, not projected into a pod",
            ));
        }
        if ticket.issued > now + TICKET_CLOCK_LEEWAY {
            return Err(token_status(TokenError::NotYetValid));
        }
        let left = (ticket.issued + TICKET_LIFETIME)
            .duration_since(now)
            .ok()
            .filter(|left| !left.is_zero());
        let left = left.ok_or_else(|| {
            Status::unauthenticated("the ticket is over 60 seconds old; mint a new one")
        })?;
        self.agent(question.namespace)?;
        if proven != question.right || ticket.account.namespace != *question.namespace {
            return Err(self.refusal(question, None));
        }
        Ok(Allowed {
            caller: format!("ticket {}", ticket.id.unwrap_or_default()),
            until: Instant::now() + left,
        })
    }

    async fn by_own_token(
        &self,
        question: Question<'_>,
        token: VerifiedToken,
        now: SystemTime,
    ) -> Result<Allowed, Status> {
        let left = token.expires.min(token.issued + OWN_TOKEN_LIFETIME).duration_since(now);
        let left = left.map_err(|_| {
            Status::unauthenticated(
                "the token is over an hour old; project it with `expirationSeconds: 3600`",
            )
        })?;
        let (agent, user) = (self.agent(question.namespace)?, token.account.to_string());
        let asking = async {
            let allowed = agent.review_account(&token.account, question.right).await?;
            Ok(Review::Known { user: user.clone(), allowed })
        };
        let (review, until) = self.account_reviews.get(question, &user, asking).await?;
        self.by_review(question, review, until.min(Instant::now() + left))
    }

    async fn by_forwarded_token(&self, question: Question<'_>) -> Result<Allowed, Status> {
        let asking = self.cluster.review_token(question.token, question.right, question.namespace);
        let (review, until) =
            self.forwarded_reviews.get(question, question.token.expose(), asking).await?;
        self.by_review(question, review, until)
    }

    fn by_review(
        &self,
        question: Question<'_>,
        review: Review,
        until: Instant,
    ) -> Result<Allowed, Status> {
        let Review::Known { user, allowed } = review else {
            return Err(Status::unauthenticated("Kubernetes does not accept the token"));
        };
        self.agent(question.namespace)?;
        if !allowed {
            return Err(self.refusal(question, Some(&user)));
        }
        Ok(Allowed { caller: user, until })
    }

    fn agent(&self, namespace: &Namespace) -> Result<Arc<dyn Agent>, Status> {
        self.agents.read().get(namespace).cloned().ok_or_else(|| {
            Status::permission_denied(format!(
                "namespace {namespace} is not a member of plane {}. That takes both `borough offer` and `borough enroll`",
                self.plane
            ))
        })
    }

    fn refusal(&self, question: Question<'_>, user: Option<&str>) -> Status {
        Status::permission_denied(self.plane.refusal(question.right, question.namespace, user))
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
        Self { namespace: namespace.parse().unwrap(), until: Instant::now() }
    }
}

pub(crate) fn bearer<T>(request: &Request<T>) -> Result<Token, Status> {
    Token::of_request(request)
        .ok_or_else(|| Status::unauthenticated("send a token as `authorization: Bearer TOKEN`"))
}

pub(crate) fn token_status(error: TokenError) -> Status {
    match error {
        TokenError::Unavailable(_) => Status::unavailable(error.to_string()),
        _ => Status::unauthenticated(error.to_string()),
    }
}
