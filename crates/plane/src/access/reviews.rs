//! Kubernetes's recent answers about callers, and a limit on how often it is asked.

use std::{collections::HashMap, num::NonZeroU32, time::Duration};

use borough_cluster::{ClusterError, Review};
use borough_config::{Namespace, Right};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use tokio::time::Instant;
use tonic::Status;

use super::Question;

pub(super) const LIFETIME: Duration = Duration::from_secs(10);
pub(super) const PER_SECOND: NonZeroU32 = NonZeroU32::new(50).expect("not zero");

/// The caller appears as a hash, so that no token is kept.
type Key = (Vec<u8>, Right, Namespace);

/// What becomes of a question when Kubernetes has been asked too often.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Limit {
    Refuse,
    /// It is one of several, of which the first was let through.
    Wait,
    /// It repeats one that was allowed.
    Spared,
}

pub(super) struct Reviews {
    answers: Mutex<HashMap<Key, (Review, Instant)>>,
    limiter: DefaultDirectRateLimiter,
}

impl Reviews {
    pub(super) fn new() -> Self {
        Self {
            answers: Mutex::default(),
            limiter: RateLimiter::direct(Quota::per_second(PER_SECOND)),
        }
    }

    /// The answer, and the time until which it counts. `asking` runs only if none is kept.
    pub(super) async fn get(
        &self,
        question: Question<'_>,
        caller: &str,
        asking: impl Future<Output = Result<Review, ClusterError>>,
    ) -> Result<(Review, Instant), Status> {
        let key = (
            digest(&SHA256, caller.as_bytes()).as_ref().to_vec(),
            question.right,
            question.namespace.clone(),
        );
        let now = Instant::now();
        if let Some(answer) = self.answers.lock().get(&key).filter(|(_, until)| now < *until) {
            return Ok(answer.clone());
        }
        if question.limit == Limit::Wait {
            self.limiter.until_ready().await;
        } else if question.limit == Limit::Refuse && self.limiter.check().is_err() {
            return Err(Status::resource_exhausted(
                "too many tokens to review; try again, or use a ticket",
            ));
        }
        let review = asking.await.map_err(|error| {
            // The cause may name the plane's own objects, and this caller is not known yet.
            tracing::warn!("{error}");
            Status::unavailable("Kubernetes could not be asked about the caller")
        })?;
        let mut answers = self.answers.lock();
        answers.retain(|_, (_, until)| now < *until);
        answers.insert(key, (review.clone(), now + LIFETIME));
        Ok((review, now + LIFETIME))
    }
}
