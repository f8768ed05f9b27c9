//! The three ways to prove a right.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_cluster::{
    Agent, Review,
    tokens::{self, TokenError, VerifiedToken},
};
use borough_config::{AUDIENCE_PREFIX, Namespace, Right};
use tokio::time::Instant;
use tonic::Status;

use super::{Gate, Question, token_status};
use crate::audit::Caller;

const TICKET_LIFETIME: Duration = Duration::from_secs(60);
/// With the ticket's lifetime, this keeps a revoked right under 70 seconds.
const TICKET_CLOCK_LEEWAY: Duration = Duration::from_secs(9);

/// The plane cannot see that an account was deleted, so a long-lived token must not count for long.
/// The kubelet replaces a projected token of one hour in good time.
const OWN_TOKEN_LIFETIME: Duration = Duration::from_secs(3600);

pub(super) const TICKET: &str = "ticket";

impl Gate {
    /// Until when the right counts. `caller` is filled in as far as the proof holds.
    pub(super) async fn decide(
        &self,
        question: Question<'_>,
        caller: &mut Caller,
    ) -> Result<Instant, Status> {
        let audiences = tokens::claimed_audiences(question.token);
        if !audiences.iter().any(|audience| audience.starts_with(AUDIENCE_PREFIX)) {
            caller.proof = Some("forwarded-token");
            return self.by_forwarded_token(question, caller).await;
        }
        let now = SystemTime::now();
        let verified = self
            .tokens
            .verify(question.token, &self.plane.api_audience(), now)
            .await
            .map_err(token_status)?;
        let is_for =
            |right: &Right| verified.account.name.as_str() == self.plane.object_name(right.role());
        let proven = Right::ALL.into_iter().find(is_for);
        *caller = Caller {
            proof: Some(if proven.is_some() { TICKET } else { "own-token" }),
            name: Some(verified.account.to_string()),
            token_id: verified.id.clone(),
        };
        match proven {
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
    ) -> Result<Instant, Status> {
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
        Ok(Instant::now() + left)
    }

    async fn by_own_token(
        &self,
        question: Question<'_>,
        token: VerifiedToken,
        now: SystemTime,
    ) -> Result<Instant, Status> {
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

    async fn by_forwarded_token(
        &self,
        question: Question<'_>,
        caller: &mut Caller,
    ) -> Result<Instant, Status> {
        let asking = self.cluster.review_token(question.token, question.right, question.namespace);
        let (review, until) =
            self.forwarded_reviews.get(question, question.token.expose(), asking).await?;
        if let Review::Known { user, .. } = &review {
            caller.name = Some(user.clone());
        }
        self.by_review(question, review, until)
    }

    fn by_review(
        &self,
        question: Question<'_>,
        review: Review,
        until: Instant,
    ) -> Result<Instant, Status> {
        let Review::Known { user, allowed } = review else {
            return Err(Status::unauthenticated("Kubernetes does not accept the token"));
        };
        self.agent(question.namespace)?;
        if !allowed {
            return Err(self.refusal(question, Some(&user)));
        }
        Ok(until)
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
