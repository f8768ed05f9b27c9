//! Authentication for a dashboard behind a login proxy: each request brings its own token.

use std::{
    array, fs,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use borough_api::{
    Client, Login, LoginError, Token,
    channel::{self, Transport},
};
use borough_config::{Namespace, PlaneRef, PublicHost, Right, TrustRecord, TrustRecordError};
use http::{HeaderMap, StatusCode, header};
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use tokio::time::Instant;

use crate::{problem::Problem, visitor::Visitor};

/// Connections that visitors' pages share. Each carries 8 calls, and a page makes up to 5 at once.
const POOL_SIZE: usize = 8;
/// A new connection reads the roots again, so a new CA is followed with no restart.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(60);

/// What a shared dashboard is told. None of it gives a right to stat or tap.
pub struct SharedConfig {
    pub plane: PlaneRef,
    /// `HOST:PORT` of the plane's API.
    pub address: String,
    /// `HOST:PORT` of the plane's control port, which issues the dashboard's certificate.
    pub control_address: String,
    /// Holds the pod's token for that.
    pub token_file: PathBuf,
    /// Holds the keys of the plane's trust ConfigMap, a file for each.
    pub trust_dir: PathBuf,
    pub host: PublicHost,
}

pub struct Shared {
    login: Arc<SharedConfig>,
    /// None of these clients holds a token.
    pool: [Mutex<Option<(Instant, Client)>>; POOL_SIZE],
    next_slot: AtomicUsize,
}

impl SharedConfig {
    pub(crate) fn read_trust(&self) -> Result<TrustRecord, TrustRecordError> {
        TrustRecord::read(|key| fs::read_to_string(self.trust_dir.join(key)).ok())
    }
}

impl Shared {
    pub fn new(config: Arc<SharedConfig>) -> Self {
        Self {
            login: config,
            pool: array::from_fn(|_| Mutex::default()),
            next_slot: AtomicUsize::new(0),
        }
    }

    /// The plane judges the token, on each call.
    pub fn admit(&self, headers: &HeaderMap) -> Result<Visitor, Problem> {
        let token = forwarded_token(headers).ok_or_else(|| {
            Problem::new(
                StatusCode::UNAUTHORIZED,
                "You are not signed in",
                "Open this dashboard through its login proxy. That must send your Kubernetes token, as a bearer token in Authorization or in X-Forwarded-Access-Token.",
            )
        })?;
        let key = digest(&SHA256, token.expose().as_bytes()).as_ref().to_vec();
        Ok(Visitor { client: self.pooled_client().with_token(token), context: None, key })
    }

    fn pooled_client(&self) -> Client {
        let mut slot = self.pool[self.next_slot.fetch_add(1, Ordering::Relaxed) % POOL_SIZE].lock();
        slot.take_if(|(opened, _)| opened.elapsed() > CONNECTION_LIFETIME);
        let open = || {
            let plane = self.login.plane.clone();
            (Instant::now(), Client::new(self.login.clone(), plane.clone(), plane.namespace))
        };
        slot.get_or_insert_with(open).1.clone()
    }
}

/// A proxy that sends both puts the ID token, which is the one for Kubernetes, in `Authorization`.
fn forwarded_token(headers: &HeaderMap) -> Option<Token> {
    const FORWARDED: &str = "x-forwarded-access-token";
    // With two of a header, one may be the visitor's own and not the proxy's.
    if [header::AUTHORIZATION.as_str(), FORWARDED]
        .iter()
        .any(|name| headers.get_all(*name).iter().count() > 1)
    {
        return None;
    }
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let bearer = text(header::AUTHORIZATION.as_str())
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    Token::new(bearer.map(|(_, token)| token).or_else(|| text(FORWARDED))?)
}

/// This login only finds the plane. It has no identity, so every call needs a visitor's token.
#[async_trait::async_trait]
impl Login for SharedConfig {
    async fn user(&self) -> Option<String> {
        None
    }

    async fn trust_record(&self, _: &PlaneRef, _: &Namespace) -> Result<TrustRecord, LoginError> {
        self.read_trust().map_err(|error| failed("read the plane's roots", error))
    }

    async fn ticket(&self, _: &PlaneRef, _: &Namespace, _: Right) -> Result<Token, LoginError> {
        Err(failed("mint a ticket", "a shared dashboard has no rights of its own"))
    }

    async fn connect(&self, _: &PlaneRef, _: &Namespace) -> Result<Box<dyn Transport>, LoginError> {
        let stream = channel::dial_tcp(self.address.as_str().into()).await;
        Ok(Box::new(stream.map_err(|error| failed("connect", error))?))
    }
}

fn failed(action: &str, cause: impl ToString) -> LoginError {
    LoginError::Failed { action: action.into(), cause: cause.to_string() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token(headers: &[(&'static str, &str)]) -> Option<String> {
        let mut map = HeaderMap::new();
        for (name, value) in headers {
            map.append(*name, value.parse().unwrap());
        }
        forwarded_token(&map).map(|token| token.expose().to_owned())
    }

    #[test]
    fn either_header_carries_the_token_and_a_bearer_token_comes_first() {
        let forwarded = ("x-forwarded-access-token", "access");
        assert_eq!(token(&[forwarded]).unwrap(), "access");
        assert_eq!(token(&[forwarded, ("authorization", "bearer id")]).unwrap(), "id");
        assert_eq!(token(&[forwarded, ("authorization", "Basic dmlj")]).unwrap(), "access");
    }

    #[test]
    fn a_missing_malformed_or_repeated_token_is_none() {
        assert_eq!(token(&[]), None);
        assert_eq!(token(&[("authorization", "Basic dmlj")]), None);
        assert_eq!(token(&[("authorization", "Bearer a b")]), None);
        assert_eq!(token(&[("authorization", "Bearer a"), ("authorization", "Bearer b")]), None);
    }
}
