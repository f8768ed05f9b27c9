//! The keys that EKS publishes at a cluster's issuer, as its API server does not list all that sign
//! its tokens.
//!
//! The issuer is always the one that the API server names, and never a token's own. No other
//! platform's issuer is asked: its URL may be only a name, which the cluster's admin does not
//! control, or may go on listing a key that the API server has withdrawn.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwapOption;
use borough_api::text;
use http::{Request, Uri, header::ACCEPT};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use rustls::{ClientConfig, RootCertStore, pki_types::CertificateDer};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::{sync::Mutex, time::Instant};

use crate::signing_keys::{MAX_KEY_AGE, SigningKeys};

/// Anyone can cause a fetch by presenting an unknown key ID, and EKS throttles its issuers.
pub(super) const MIN_REFETCH_INTERVAL: Duration = Duration::from_secs(10);
/// For both documents together.
const TIME_LIMIT: Duration = Duration::from_secs(5);
pub(super) const MAX_DOCUMENT_BYTES: usize = 256 << 10;
/// While the issuer is unreachable its keys count for this long, so that none outlives a rotation.
pub(super) const MAX_STALE_AGE: Duration = Duration::from_secs(24 * 3600);
/// What follows the region in the host of an EKS issuer.
const AWS_DOMAINS: [&str; 5] = [
    "amazonaws.com",
    "amazonaws.com.cn",
    "amazonaws.eu",
    "api.aws",
    "api.amazonwebservices.com.cn",
];

pub(super) struct IssuerKeys {
    is_trusted: fn(&str) -> bool,
    roots: &'static [CertificateDer<'static>],
    keys: Arc<ArcSwapOption<SigningKeys>>,
    last_attempt: Arc<Mutex<Option<Attempt>>>,
}

struct Attempt {
    ended: Instant,
    failure: Option<String>,
}

impl IssuerKeys {
    /// Only an issuer that `is_trusted` is asked, and its certificate must lead to one of `roots`.
    pub(super) fn new(
        is_trusted: fn(&str) -> bool,
        roots: &'static [CertificateDer<'static>],
    ) -> Self {
        Self { is_trusted, roots, keys: Arc::default(), last_attempt: Arc::default() }
    }

    /// The issuer's keys, if they are recent and have this one. It asks nobody.
    pub(super) fn cached(&self, issuer: &str, key_id: &str) -> Option<Arc<SigningKeys>> {
        self.last_known(issuer, key_id).filter(|keys| keys.fetched.elapsed() < MAX_KEY_AGE)
    }

    /// The issuer's keys, if they have this one. It fetches them first, unless it has just tried.
    /// An error says why the issuer could not be read.
    pub(super) async fn with_key(
        &self,
        issuer: &str,
        key_id: &str,
    ) -> Result<Option<Arc<SigningKeys>>, String> {
        // A token of a known key does not wait for a fetch that another has caused.
        if let Some(keys) = self.cached(issuer, key_id) {
            return Ok(Some(keys));
        }
        if !(self.is_trusted)(issuer) {
            return Ok(None);
        }
        let mut last_attempt = self.last_attempt.clone().lock_owned().await;
        let is_due = last_attempt
            .as_ref()
            .is_none_or(|attempt| attempt.ended.elapsed() >= MIN_REFETCH_INTERVAL);
        let failure = if is_due && self.cached(issuer, key_id).is_none() {
            let fetching = fetch(issuer.to_owned(), self.roots);
            let keys = self.keys.clone();
            // As a task, so that a caller who hangs up can neither stop the fetch nor get round
            // its rate limit.
            let task = tokio::spawn(async move {
                let failure = fetching.await.map(|new| keys.store(Some(Arc::new(new)))).err();
                if let Some(error) = &failure {
                    tracing::warn!(error, "cannot read the signing keys at the cluster's issuer");
                }
                *last_attempt = Some(Attempt { ended: Instant::now(), failure: failure.clone() });
                failure
            });
            task.await.unwrap_or_else(|error| Some(error.to_string()))
        } else {
            last_attempt.as_ref().and_then(|attempt| attempt.failure.clone())
        };
        // While the issuer is unreachable, the last known keys let proxies go on renewing.
        match (self.last_known(issuer, key_id), failure) {
            (None, Some(failure)) => Err(failure),
            (keys, _) => Ok(keys),
        }
    }

    fn last_known(&self, issuer: &str, key_id: &str) -> Option<Arc<SigningKeys>> {
        self.keys
            .load_full()
            .filter(|keys| keys.issuer == issuer && keys.by_id.contains_key(key_id))
            .filter(|keys| keys.fetched.elapsed() < MAX_STALE_AGE)
    }
}

pub(super) fn is_of_eks(issuer: &str) -> bool {
    let Ok(url) = issuer.parse::<Uri>() else { return false };
    let host = url.host().unwrap_or_default();
    let regional = host.strip_prefix("oidc.eks.").or_else(|| host.strip_prefix("oidc-eks."));
    let Some((_region, domain)) = regional.and_then(|rest| rest.split_once('.')) else {
        return false;
    };
    url.scheme_str() == Some("https") && AWS_DOMAINS.contains(&domain)
}

/// Follows OpenID Connect Discovery.
async fn fetch(
    issuer: String,
    roots: &'static [CertificateDer<'static>],
) -> Result<SigningKeys, String> {
    #[derive(Deserialize)]
    struct Discovery {
        issuer: String,
        jwks_uri: String,
    }
    let fetching = async {
        let tls = tls_config(roots)?;
        let url = format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'));
        let discovery: Discovery = get(&url, &tls).await?;
        if discovery.issuer != issuer {
            return Err("its discovery document is another issuer's".to_owned());
        }
        Ok(SigningKeys::new(discovery.issuer, &get(&discovery.jwks_uri, &tls).await?))
    };
    let fetched = tokio::time::timeout(TIME_LIMIT, fetching).await;
    fetched.unwrap_or_else(|_| Err(format!("it did not answer within {TIME_LIMIT:?}")))
}

#[expect(deprecated, reason = "ring is the one backend, though it has no post-quantum group")]
fn tls_config(roots: &[CertificateDer<'static>]) -> Result<ClientConfig, String> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots.iter().cloned());
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| error.to_string())?;
    Ok(builder.with_root_certificates(store).with_no_client_auth())
}

/// Only over HTTPS, with no credential, and following no redirect.
async fn get<T: DeserializeOwned>(url: &str, tls: &ClientConfig) -> Result<T, String> {
    let failed = |cause: &str| text::printable(&format!("{cause}, at {url}"));
    let connector = HttpsConnectorBuilder::new()
        .with_tls_config(tls.clone())
        .https_only()
        .enable_http1()
        .build();
    let client = Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build(connector);
    let request = Request::get(url).header(ACCEPT, "application/json").body(Empty::<&[u8]>::new());
    let request = request.map_err(|_| failed("the URL is malformed"))?;
    let response = client.request(request).await;
    let response = response.map_err(|error| failed(&text::root_cause(&error)))?;
    if !response.status().is_success() {
        return Err(failed(&format!("the status is {}", response.status())));
    }
    let body = Limited::new(response.into_body(), MAX_DOCUMENT_BYTES).collect().await;
    let body = body.map_err(|error| failed(&error.to_string()))?;
    serde_json::from_slice(&body.to_bytes()).map_err(|_| failed("the document is malformed"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_issuer_of_eks_is_told_from_any_other() {
        assert!(is_of_eks("https://oidc.eks.eu-west-1.amazonaws.com/id/1"));
        assert!(is_of_eks("https://oidc-eks.eu-west-1.api.aws/id/1"));
        for issuer in [
            "https://kubernetes.default.svc.cluster.local",
            "https://oidc.example.test/id/1",
            "https://oidc.eks.eu-west-1.amazonaws.com.example.test/id/1",
            "https://oidc.eks.bucket.s3.amazonaws.com/id/1",
            "http://oidc.eks.eu-west-1.amazonaws.com/id/1",
            "kubernetes/serviceaccount",
        ] {
            assert!(!is_of_eks(issuer), "{issuer}");
        }
    }
}
