//! Verifies ServiceAccount tokens with the cluster's public keys, since a tenant may not create
//! TokenReviews.

mod issuer;
mod provider;

use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use arc_swap::ArcSwapOption;
use borough_api::Token;
use borough_config::{AccountName, Namespace, PodUid};
use jsonwebtoken::{Algorithm, Validation, errors::ErrorKind};
use serde::{Deserialize, Serialize};
use tokio::{sync::Mutex, time::Instant};

use self::issuer::IssuerKeys;
pub(crate) use self::provider::install_provider;
use crate::{
    error::ClusterError,
    interface::Cluster,
    model::Account,
    signing_keys::{MAX_KEY_AGE, SigningKeys},
};

/// Kubernetes can also sign with ES512, which ring does not have.
const ALGORITHMS: [Algorithm; 3] = [Algorithm::RS256, Algorithm::ES256, Algorithm::ES384];
/// Limits how often the keys are fetched, because anyone can cause a fetch by presenting an unknown
/// key ID.
const MIN_REFETCH_INTERVAL: Duration = Duration::from_secs(5);
/// How far the API server's clock may be ahead of the plane's.
const CLOCK_LEEWAY: Duration = Duration::from_secs(60);

pub struct TokenVerifier {
    cluster: Arc<dyn Cluster>,
    keys: ArcSwapOption<SigningKeys>,
    last_attempt: Mutex<Option<Instant>>,
    at_issuer: IssuerKeys,
}

/// What a token with a good signature, audience and lifetime says.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct VerifiedToken {
    pub account: Account,
    /// The pod that the token is bound to.
    pub pod_uid: Option<PodUid>,
    pub issued: SystemTime,
    pub expires: SystemTime,
    /// The `jti`, which the API server's audit log ties to whoever minted it.
    pub id: Option<String>,
}

/// Why a token is refused. No message quotes the token.
#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    #[error("the token is not a ServiceAccount token signed with RS256, ES256 or ES384")]
    Malformed,
    #[error("the token was not signed by this cluster")]
    Signature,
    #[error(
        "the API server does not list the token's key, and the plane cannot read those of the cluster's issuer, {issuer}: {cause}"
    )]
    UnlistedKey { issuer: String, cause: String },
    #[error("the token is not of the cluster's current issuer, {0}")]
    Issuer(String),
    #[error("the token is not for the audience {0}")]
    Audience(String),
    #[error("the token has expired")]
    Expired,
    #[error("the token is not valid yet; check the clocks of the cluster's nodes")]
    NotYetValid,
    #[error(transparent)]
    Unavailable(#[from] ClusterError),
}

impl TokenVerifier {
    pub fn new(cluster: Arc<dyn Cluster>) -> Self {
        install_provider();
        Self {
            cluster,
            keys: ArcSwapOption::empty(),
            last_attempt: Mutex::new(None),
            // The image has no roots of its own.
            at_issuer: IssuerKeys::new(issuer::is_of_eks, webpki_root_certs::TLS_SERVER_ROOT_CERTS),
        }
    }

    pub async fn verify(
        &self,
        token: &Token,
        audience: &str,
        now: SystemTime,
    ) -> Result<VerifiedToken, TokenError> {
        let header = jsonwebtoken::decode_header(token.expose()).or(Err(TokenError::Malformed))?;
        let key_id = header.kid.filter(|_| ALGORITHMS.contains(&header.alg));
        let key_id = key_id.ok_or(TokenError::Malformed)?;
        let keys = self.keys_having(&key_id).await?;
        let key = keys.by_id.get(&key_id).ok_or(TokenError::Signature)?;

        let mut validation = Validation::new(header.alg);
        validation.set_audience(&[audience]);
        validation.set_required_spec_claims(&["aud", "exp"]);
        // The expiry is checked below, against `now` and with no leeway.
        validation.validate_exp = false;
        let claims = jsonwebtoken::decode::<Claims>(token.expose(), key, &validation);
        let claims = claims.map_err(|error| match error.kind() {
            ErrorKind::InvalidAudience => TokenError::Audience(audience.to_owned()),
            ErrorKind::InvalidSignature => TokenError::Signature,
            _ => TokenError::Malformed,
        })?;
        // A cluster can change its issuer and keep its key.
        let keys = self.keys_with(|keys| keys.issuer == claims.claims.iss).await?;
        if keys.issuer != claims.claims.iss {
            return Err(TokenError::Issuer(keys.issuer.clone()));
        }
        claims.claims.valid_at(now)
    }

    /// The API server's keys if they have this one, or else those of its issuer on EKS.
    async fn keys_having(&self, key_id: &str) -> Result<Arc<SigningKeys>, TokenError> {
        let is_known = |keys: &SigningKeys| {
            keys.by_id.contains_key(key_id) || self.at_issuer.cached(&keys.issuer, key_id).is_some()
        };
        let listed = self.keys_with(is_known).await?;
        if listed.by_id.contains_key(key_id) {
            return Ok(listed);
        }
        let issuer = &listed.issuer;
        match self.at_issuer.with_key(issuer, key_id).await {
            Ok(keys) => keys.ok_or(TokenError::Signature),
            Err(cause) => Err(TokenError::UnlistedKey { issuer: issuer.clone(), cause }),
        }
    }

    /// Returns the API server's keys. It fetches them first if they are old or do not `suit`, unless
    /// it has just tried.
    async fn keys_with(
        &self,
        suit: impl Fn(&SigningKeys) -> bool,
    ) -> Result<Arc<SigningKeys>, ClusterError> {
        let current = || {
            self.keys.load_full().filter(|keys| suit(keys) && keys.fetched.elapsed() < MAX_KEY_AGE)
        };
        if let Some(keys) = current() {
            return Ok(keys);
        }
        let mut last_attempt = self.last_attempt.lock().await;
        if current().is_none() && last_attempt.is_none_or(|at| at.elapsed() >= MIN_REFETCH_INTERVAL)
        {
            let fetched = self.cluster.signing_keys().await;
            *last_attempt = Some(Instant::now());
            match fetched {
                Ok(keys) => self.keys.store(Some(Arc::new(keys))),
                // While the API server is unreachable, the last known keys let proxies go on
                // renewing.
                Err(error) => tracing::warn!(%error, "keeping the last known signing keys"),
            }
        }
        let never = || {
            ClusterError::new(
                "verify tokens",
                "the cluster has not given its keys yet; the plane's log says why",
            )
        };
        self.keys.load_full().ok_or_else(never)
    }
}

/// The audiences that a token names. Nothing is verified, so use them only to choose how to verify
/// it.
pub fn claimed_audiences(token: &Token) -> Vec<String> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Audiences {
        One { aud: String },
        Many { aud: Vec<String> },
    }
    match jsonwebtoken::dangerous::insecure_decode_claims(token.expose()) {
        Ok(Audiences::One { aud }) => vec![aud],
        Ok(Audiences::Many { aud }) => aud,
        Err(_) => Vec::new(),
    }
}

/// The claims of a bound ServiceAccount token.
#[derive(Serialize, Deserialize)]
pub(crate) struct Claims {
    pub(crate) iss: String,
    pub(crate) aud: Vec<String>,
    pub(crate) iat: u64,
    pub(crate) exp: u64,
    pub(crate) nbf: Option<u64>,
    pub(crate) jti: Option<String>,
    #[serde(rename = "kubernetes.io")]
    pub(crate) kubernetes: Binding,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Binding {
    pub(crate) namespace: Namespace,
    pub(crate) serviceaccount: BoundAccount,
    pub(crate) pod: Option<BoundPod>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct BoundAccount {
    pub(crate) name: AccountName,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct BoundPod {
    pub(crate) uid: PodUid,
}

impl Claims {
    fn valid_at(self, now: SystemTime) -> Result<VerifiedToken, TokenError> {
        let time = |seconds: u64| {
            UNIX_EPOCH.checked_add(Duration::from_secs(seconds)).ok_or(TokenError::Malformed)
        };
        let issued = time(self.iat)?;
        let expires = time(self.exp)?;
        if now >= expires {
            return Err(TokenError::Expired);
        }
        if now + CLOCK_LEEWAY < time(self.nbf.unwrap_or(self.iat))? {
            return Err(TokenError::NotYetValid);
        }
        let Binding { namespace, serviceaccount, pod } = self.kubernetes;
        let account = Account { namespace, name: serviceaccount.name };
        Ok(VerifiedToken {
            account,
            pod_uid: pod.map(|pod| pod.uid),
            issued,
            expires,
            id: self.jti,
        })
    }
}

#[cfg(test)]
mod tests;
