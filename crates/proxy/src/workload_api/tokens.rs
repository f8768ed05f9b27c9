//! The app's JWT-SVIDs: a cache by audiences, and the queue of those that the plane has to issue.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroU32,
    time::{Duration, SystemTime},
};

use borough_api::v1::IssueJwtSvidResponse;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tonic::{Code, Status};

const MAX_CACHED: usize = 64;
const MAX_QUEUED: usize = 16;
/// Each token costs the plane a handshake and a signature.
const ISSUING_RATE: Quota =
    Quota::per_second(NonZeroU32::new(5).unwrap()).allow_burst(NonZeroU32::new(20).unwrap());
const TIME_LIMIT: Duration = Duration::from_secs(15);
/// A caller waits only this long for a new token while the old one is still valid.
const RENEWAL_TIME_LIMIT: Duration = Duration::from_secs(1);
/// A token's expiry is in whole seconds, so it may come this much before its lifetime is over.
const ROUNDING: Duration = Duration::from_secs(1);

type Audiences = BTreeSet<String>;

pub(crate) struct Tokens {
    cache: Mutex<Cache>,
    queue: mpsc::Sender<Order>,
    orders: tokio::sync::Mutex<mpsc::Receiver<Order>>,
}

/// A token as the plane gave it. It has no `Debug`, so that it cannot be printed by accident.
pub(crate) struct Issued {
    token: String,
    key_id: String,
    renewal: SystemTime,
    expiry: SystemTime,
}

struct Order {
    audiences: Audiences,
    reply: oneshot::Sender<Result<String, Status>>,
}

#[derive(Default)]
struct Cache {
    /// Those in the pod's own bundle. A token of any other key would verify nowhere.
    key_ids: BTreeSet<String>,
    tokens: BTreeMap<Audiences, Issued>,
}

impl Tokens {
    pub(super) fn new() -> Self {
        let (queue, orders) = mpsc::channel(MAX_QUEUED);
        Self { cache: Mutex::default(), queue, orders: orders.into() }
    }

    /// Has `issue` get the tokens that callers wait for. It gets one at a time, so callers who want the
    /// same audiences share a token.
    pub(crate) async fn keep_issuing(
        &self,
        issue: impl AsyncFn(Vec<String>) -> Result<Issued, Status>,
    ) -> ! {
        let rate: DefaultDirectRateLimiter = RateLimiter::direct(ISSUING_RATE);
        let mut orders = self.orders.lock().await;
        loop {
            let Order { audiences, reply } = orders.recv().await.expect("self holds a sender");
            if reply.is_closed() {
                continue;
            }
            let fresh = self.cache.lock().fresh(&audiences, SystemTime::now());
            let outcome = match fresh {
                Some(token) => Ok(token),
                None if rate.check().is_err() => {
                    Err(Status::unavailable("the pod asks for too many different tokens"))
                }
                None => issue(audiences.iter().cloned().collect()).await.map(|issued| {
                    let token = issued.token.clone();
                    self.cache.lock().put(audiences, issued);
                    token
                }),
            };
            let _ = reply.send(outcome);
        }
    }

    pub(super) async fn get(&self, audiences: Audiences) -> Result<String, Status> {
        if let Some(token) = self.cache.lock().fresh(&audiences, SystemTime::now()) {
            return Ok(token);
        }
        let old = || self.cache.lock().valid(&audiences, SystemTime::now());
        let time_limit = if old().is_some() { RENEWAL_TIME_LIMIT } else { TIME_LIMIT };
        let order = async {
            let (reply, outcome) = oneshot::channel();
            self.queue.send(Order { audiences: audiences.clone(), reply }).await.ok()?;
            outcome.await.ok()
        };
        let outcome = tokio::time::timeout(time_limit, order).await.ok().flatten();
        match outcome.unwrap_or_else(|| Err(Status::unavailable("the plane has not answered"))) {
            Err(failure) if failure.code() == Code::Unavailable => old().ok_or(failure),
            outcome => outcome,
        }
    }

    pub(super) fn set_keys(&self, key_ids: BTreeSet<String>) {
        let mut cache = self.cache.lock();
        cache.tokens.retain(|_, issued| key_ids.contains(&issued.key_id));
        cache.key_ids = key_ids;
    }
}

impl Issued {
    /// Its life counts from `asked_at`, which is before the plane signed it.
    pub(crate) fn new(response: IssueJwtSvidResponse, asked_at: SystemTime) -> Self {
        let lifetime = Duration::from_secs(response.lifetime_seconds.into());
        Self {
            token: response.token,
            key_id: response.key_id,
            renewal: asked_at + lifetime / 2,
            expiry: asked_at + lifetime.saturating_sub(ROUNDING),
        }
    }
}

impl Cache {
    fn fresh(&self, audiences: &Audiences, now: SystemTime) -> Option<String> {
        self.tokens.get(audiences).filter(|issued| now < issued.renewal)?;
        self.valid(audiences, now)
    }

    fn valid(&self, audiences: &Audiences, now: SystemTime) -> Option<String> {
        let issued = self.tokens.get(audiences).filter(|issued| now < issued.expiry)?;
        Some(issued.token.clone())
    }

    fn put(&mut self, audiences: Audiences, issued: Issued) {
        if !self.key_ids.contains(&issued.key_id) {
            return;
        }
        self.tokens.insert(audiences, issued);
        if self.tokens.len() > MAX_CACHED
            && let Some((oldest, _)) = self.tokens.iter().min_by_key(|(_, issued)| issued.expiry)
        {
            let oldest = oldest.clone();
            self.tokens.remove(&oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// A token of five minutes, that was issued `age` seconds ago.
    fn issued(token: &str, age: u64) -> Issued {
        let response =
            IssueJwtSvidResponse { token: token.into(), key_id: "k".into(), lifetime_seconds: 300 };
        Issued::new(response, SystemTime::now() - Duration::from_secs(age))
    }

    fn audience(name: impl ToString) -> Audiences {
        [name.to_string()].into()
    }

    fn tokens() -> Tokens {
        let tokens = Tokens::new();
        tokens.set_keys(["k".into()].into());
        tokens
    }

    /// What a caller gets while a token of this age is cached, and the plane gives this answer.
    async fn served(age: u64, answer: Result<&str, Code>) -> Result<String, Code> {
        let tokens = tokens();
        tokens.cache.lock().put(audience("a"), issued("old", age));
        let issue =
            async |_| answer.map(|token| issued(token, 0)).map_err(|code| Status::new(code, ""));
        tokio::select! {
            never = tokens.keep_issuing(issue) => never,
            token = tokens.get(audience("a")) => token.map_err(|status| status.code()),
        }
    }

    #[tokio::test]
    async fn a_token_is_reused_for_half_its_life() {
        assert_eq!(served(60, Ok("new")).await.unwrap(), "old");
        assert_eq!(served(151, Ok("new")).await.unwrap(), "new");
    }

    #[tokio::test]
    async fn with_the_plane_away_a_token_is_served_until_it_expires() {
        assert_eq!(served(200, Err(Code::Unavailable)).await.unwrap(), "old");
        assert_eq!(served(299, Err(Code::Unavailable)).await, Err(Code::Unavailable));
    }

    #[tokio::test]
    async fn a_refusal_by_the_plane_is_not_hidden_by_an_old_token() {
        assert_eq!(served(200, Err(Code::PermissionDenied)).await, Err(Code::PermissionDenied));
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_plane_holds_no_caller_for_ever() {
        let tokens = tokens();
        tokens.cache.lock().put(audience("a"), issued("old", 200));
        assert_eq!(tokens.get(audience("a")).await.unwrap(), "old");
        assert_eq!(tokens.get(audience("b")).await.unwrap_err().code(), Code::Unavailable);
    }

    #[tokio::test]
    async fn callers_share_a_token_and_many_different_ones_are_refused() {
        let tokens = tokens();
        let count = Cell::new(0);
        let issue = async |_| {
            count.set(count.get() + 1);
            Ok(issued("new", 0))
        };
        let callers = async {
            let (first, second) =
                tokio::join!(tokens.get(audience("a")), tokens.get(audience("a")));
            assert!(first.is_ok() && second.is_ok());
            assert_eq!(count.get(), 1);
            for index in 0..1000 {
                if let Err(refusal) = tokens.get(audience(index)).await {
                    return refusal;
                }
            }
            panic!("none was refused");
        };
        tokio::select! {
            never = tokens.keep_issuing(issue) => never,
            refusal = callers => assert!(refusal.message().contains("too many")),
        }
    }

    #[test]
    fn the_cache_is_bounded_and_keeps_no_token_of_a_key_that_has_left_the_bundle() {
        let tokens = tokens();
        for age in 0..100 {
            tokens.cache.lock().put(audience(age), issued("t", age));
        }
        assert_eq!(tokens.cache.lock().tokens.len(), MAX_CACHED);
        assert!(tokens.cache.lock().tokens.contains_key(&audience(0)));
        tokens.set_keys(["next".into()].into());
        tokens.cache.lock().put(audience("late"), issued("t", 0));
        assert!(tokens.cache.lock().tokens.is_empty());
    }
}
