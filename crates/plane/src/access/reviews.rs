//! Caches Kubernetes's answers about callers, and shares the requests for them fairly.
//!
//! There is no allowance that a caller could use up. Only the reviews under way are limited: for each
//! caller, for each group of callers, and in all. Each limit is a queue, so callers take turns.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use borough_api::keyed_semaphore::KeyedSemaphore;
use borough_cluster::{ClusterError, Review};
use borough_config::{Namespace, Right};
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use tokio::{sync::Semaphore, time::Instant};

use super::AccessRequest;
use crate::{
    error::RequestError,
    scheduler::{self, Limit, Party},
};

pub(super) const LIFETIME: Duration = Duration::from_secs(10);
const AT_ONCE_PER_CALLER: usize = 4;
const AT_ONCE_PER_GROUP: usize = 8;
const AT_ONCE: usize = 32;
const WAIT_TIME_LIMIT: Duration = Duration::from_secs(10);
const MAX_ANSWERS: usize = 4096;

/// The key has a hash of the caller, so that no token is kept.
type Key = (Vec<u8>, Right, Namespace);

/// Whose turn a review takes.
#[derive(Clone)]
pub(super) struct Requester {
    group: Group,
    name: String,
}

/// A tenant can make any number of accounts, tokens and addresses, but not of these.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Group {
    /// A person, or all the accounts of one namespace.
    Known(String),
    Unknown(Party),
}

pub(super) struct Reviews {
    answers: Mutex<Answers>,
    callers: KeyedSemaphore<String>,
    groups: KeyedSemaphore<Group>,
    all: Semaphore,
}

/// An answer that has run out is kept too, as it still says whose the token is.
#[derive(Default)]
struct Answers {
    by_key: HashMap<Key, (Review, Instant)>,
    oldest_first: VecDeque<Key>,
}

impl Requester {
    pub(super) fn user(name: &str) -> Self {
        let account = name.starts_with("system:serviceaccount:").then(|| name.rsplit_once(':'));
        let group = account.flatten().map_or(name, |(namespace, _)| namespace);
        Self { group: Group::Known(group.to_owned()), name: name.to_owned() }
    }

    /// A caller of whom nothing is known yet, but where it calls from.
    pub(super) fn unknown(request: AccessRequest<'_>) -> Self {
        let name = request.source.map(|source| source.to_string()).unwrap_or_default();
        Self { group: Group::Unknown(scheduler::current_party()), name }
    }
}

impl Reviews {
    pub(super) fn new() -> Self {
        Self {
            answers: Mutex::default(),
            callers: KeyedSemaphore::new(AT_ONCE_PER_CALLER),
            groups: KeyedSemaphore::new(AT_ONCE_PER_GROUP),
            all: Semaphore::new(AT_ONCE),
        }
    }

    /// Returns the answer, and the time until which it is valid. `asking` runs only if none is
    /// cached.
    pub(super) async fn get(
        &self,
        request: AccessRequest<'_>,
        caller: &str,
        mut requester: Requester,
        asking: impl Future<Output = Result<Review, ClusterError>>,
    ) -> Result<(Review, Instant), RequestError> {
        let key = (
            digest(&SHA256, caller.as_bytes()).as_ref().to_vec(),
            request.right,
            request.namespace.clone(),
        );
        match self.last_answer(&key) {
            Some(answer) if Instant::now() < answer.1 => return Ok(answer),
            // Junk that is sent through a visitor's dashboard does not delay that visitor.
            Some((Review::Known { user, .. }, _)) => requester = Requester::user(&user),
            _ => {}
        }
        let _turn = self.await_turn(requester).await?;
        let now = Instant::now();
        if let Some(answer) = self.last_answer(&key).filter(|(_, until)| now < *until) {
            return Ok(answer);
        }
        let review = asking.await.map_err(|error| {
            // The cause is only logged. It may name the plane's own objects, and the caller is not
            // authenticated yet.
            tracing::warn!("{error}");
            RequestError::unavailable("Kubernetes could not be asked about the caller")
        })?;
        let answer = (review, now + LIFETIME);
        self.answers.lock().put(key, answer.clone());
        Ok(answer)
    }

    fn last_answer(&self, key: &Key) -> Option<(Review, Instant)> {
        self.answers.lock().by_key.get(key).cloned()
    }

    async fn await_turn(&self, requester: Requester) -> Result<impl Sized + '_, RequestError> {
        let queueing = async {
            let of_caller = self.callers.acquire(requester.name).await;
            let of_group = self.groups.acquire(requester.group).await;
            (of_caller, of_group, self.all.acquire().await)
        };
        tokio::time::timeout(WAIT_TIME_LIMIT, queueing).await.map_err(|_| {
            scheduler::record_hit(Limit::Reviews);
            RequestError::resource_exhausted(
                "too many of this caller's tokens wait for a review; try again, or use a ticket",
            )
        })
    }
}

impl Answers {
    /// Junk is not kept, or it would push out the answers about real callers.
    fn put(&mut self, key: Key, answer: (Review, Instant)) {
        if let Some(known) = self.by_key.get_mut(&key) {
            *known = answer;
        } else if answer.0 != Review::Unauthenticated {
            self.oldest_first.push_back(key.clone());
            self.by_key.insert(key, answer);
        }
        if self.oldest_first.len() > MAX_ANSWERS
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.by_key.remove(&oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use borough_api::Token;
    use futures::{StreamExt, stream::FuturesUnordered};

    use super::*;

    const REVIEW_TIME: Duration = Duration::from_millis(100);

    /// Kubernetes takes a while over each review, and knows the tokens that start with `vic`.
    struct Bench {
        reviews: Reviews,
        begun: Cell<usize>,
    }

    impl Bench {
        fn new() -> Self {
            Self { reviews: Reviews::new(), begun: Cell::new(0) }
        }

        async fn review(&self, token: String, requester: Requester) -> Result<(), RequestError> {
            let request = AccessRequest {
                token: &Token::new(&token).unwrap(),
                right: Right::Stat,
                namespace: &"shop".parse().unwrap(),
                source: None,
            };
            let asking = async {
                self.begun.set(self.begun.get() + 1);
                tokio::time::sleep(REVIEW_TIME).await;
                let vic = Review::Known { user: "vic".into(), allowed: true };
                Ok(if token.starts_with("vic") { vic } else { Review::Unauthenticated })
            };
            self.reviews.get(request, &token, requester, asking).await.map(drop)
        }

        /// How many of the flood's reviews begin before that of `vic`, who comes last, has ended.
        async fn reviews_before(
            &self,
            vic: Requester,
            flood: impl Fn(usize) -> Requester,
        ) -> usize {
            self.begun.set(0);
            let all = (0..300).map(|number| self.review(number.to_string(), flood(number)));
            let mut all = FuturesUnordered::from_iter(all);
            all.next().await;
            tokio::select! {
                reviewed = self.review("vic".into(), vic) => reviewed.unwrap(),
                _ = all.count() => {}
            }
            self.begun.get()
        }
    }

    fn from(party: Party, address: usize) -> Requester {
        Requester { group: Group::Unknown(party), name: address.to_string() }
    }

    #[tokio::test(start_paused = true)]
    async fn junk_from_many_addresses_does_not_hold_up_another_party() {
        let vic = from(Party::PortForwards, 9999);
        let ahead = Bench::new().reviews_before(vic, |number| from(Party::Strangers, number)).await;
        assert!(ahead <= 4 * AT_ONCE_PER_GROUP, "{ahead}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_namespaces_many_accounts_do_not_hold_up_another_namespaces() {
        let account = |name: String| Requester::user(&format!("system:serviceaccount:{name}"));
        let vic = account("ops:scraper".into());
        let ahead =
            Bench::new().reviews_before(vic, |number| account(format!("lab:{number}"))).await;
        assert!(ahead <= 4 * AT_ONCE_PER_GROUP, "{ahead}");
    }

    #[tokio::test(start_paused = true)]
    async fn junk_through_a_dashboard_does_not_hold_up_a_visitor_who_is_known() {
        let bench = Bench::new();
        let dashboard = from(Party::Strangers, 1);
        bench.review("vic".into(), dashboard.clone()).await.unwrap();
        tokio::time::advance(LIFETIME).await;
        let ahead = bench.reviews_before(dashboard.clone(), |_| dashboard.clone()).await;
        assert!(ahead <= 4 * AT_ONCE_PER_CALLER, "{ahead}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_caller_whose_own_queue_is_too_long_is_refused() {
        let bench = Bench::new();
        let all =
            (0..500).map(|number| bench.review(number.to_string(), from(Party::Strangers, 1)));
        let mut outcomes = Vec::new();
        let mut all = FuturesUnordered::from_iter(all);
        while let Some(outcome) = all.next().await {
            outcomes.push(outcome);
        }
        assert!(outcomes[0].is_ok() && outcomes.iter().any(Result::is_err));
    }

    #[test]
    fn only_so_many_answers_are_kept() {
        let mut answers = Answers::default();
        for number in 0..2 * MAX_ANSWERS {
            let key = (number.to_be_bytes().to_vec(), Right::Stat, "shop".parse().unwrap());
            answers
                .put(key, (Review::Known { user: "vic".into(), allowed: false }, Instant::now()));
        }
        assert_eq!(answers.by_key.len(), MAX_ANSWERS);
    }
}
