//! Caches Kubernetes's answers about callers, and limits how often it is asked.

use std::{collections::HashMap, num::NonZeroU32, time::Duration};

use borough_cluster::{ClusterError, Review};
use borough_config::{Namespace, Right};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use tokio::time::Instant;

use super::AccessRequest;
use crate::error::RequestError;

pub(super) const LIFETIME: Duration = Duration::from_secs(10);
pub(super) const PER_SECOND: NonZeroU32 = NonZeroU32::new(50).expect("not zero");

/// The key has a hash of the caller, so that no token is kept.
type Key = (Vec<u8>, Right, Namespace);

/// What to do when the rate limit on reviews has been reached.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Limit {
    Refuse,
    /// Wait for the limit. This is for the later namespaces of a request whose first was reviewed.
    Wait,
    /// Ignore the limit. This is for checking a right again that was granted before.
    Exempt,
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

    /// Returns the answer, and the time until which it is valid. `asking` runs only if none is
    /// cached.
    pub(super) async fn get(
        &self,
        request: AccessRequest<'_>,
        caller: &str,
        asking: impl Future<Output = Result<Review, ClusterError>>,
    ) -> Result<(Review, Instant), RequestError> {
        let key = (
            digest(&SHA256, caller.as_bytes()).as_ref().to_vec(),
            request.right,
            request.namespace.clone(),
        );
        let now = Instant::now();
        if let Some(answer) = self.answers.lock().get(&key).filter(|(_, until)| now < *until) {
            return Ok(answer.clone());
        }
        if request.limit == Limit::Wait {
            self.limiter.until_ready().await;
        } else if request.limit == Limit::Refuse && self.limiter.check().is_err() {
            return Err(RequestError::resource_exhausted(
                "too many tokens to review; try again, or use a ticket",
            ));
        }
        let review = asking.await.map_err(|error| {
            // The cause is only logged. It may name the plane's own objects, and the caller is not
            // authenticated yet.
            tracing::warn!("{error}");
            RequestError::unavailable("Kubernetes could not be asked about the caller")
        })?;
        let mut answers = self.answers.lock();
        answers.retain(|_, (_, until)| now < *until);
        answers.insert(key, (review.clone(), now + LIFETIME));
        Ok((review, now + LIFETIME))
    }
}
