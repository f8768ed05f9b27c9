//! Keys that only the issuer lists, with an issuer on loopback.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use borough_api::Token;
use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};
use tokio_rustls::TlsAcceptor;

use super::{AUDIENCE, folder, p384_key, verifier};
use crate::{
    signing_keys::{MAX_KEY_AGE, SigningKeys},
    tokens::{
        TokenError, TokenVerifier,
        issuer::{IssuerKeys, MAX_DOCUMENT_BYTES, MAX_STALE_AGE, MIN_REFETCH_INTERVAL},
    },
};

const DISCOVERY: &str = "/id/1/.well-known/openid-configuration";
const KEYS: &str = "/id/1/keys";

#[derive(Default)]
struct Served {
    documents: HashMap<&'static str, Value>,
    connections: usize,
}

struct MockIssuer {
    url: String,
    certificate: CertificateDer<'static>,
    served: Arc<Mutex<Served>>,
}

impl MockIssuer {
    #[expect(deprecated, reason = "ring is the one backend, and so the default")]
    async fn start() -> Self {
        let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let certificate = issued.cert.der().clone();
        let key = PrivateKeyDer::Pkcs8(issued.signing_key.serialize_der().into());
        let config = rustls::ServerConfig::builder().with_no_client_auth();
        let config = config.with_single_cert(vec![certificate.clone()], key).unwrap();
        let acceptor = TlsAcceptor::from(Arc::new(config));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}/id/1", listener.local_addr().unwrap());
        let issuer = Self { url, certificate, served: Default::default() };
        issuer.put(
            DISCOVERY,
            json!({"issuer": issuer.url, "jwks_uri": issuer.url.clone() + "/keys"}),
        );

        let served = issuer.served.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                served.lock().connections += 1;
                let Ok(stream) = acceptor.accept(stream).await else { continue };
                let mut stream = BufReader::new(stream);
                let mut head = String::new();
                while stream.read_line(&mut head).await.is_ok_and(|length| length > 2) {}
                let path = head.split(' ').nth(1).unwrap_or_default();
                let body = served.lock().documents.get(path).map(Value::to_string);
                let status = if body.is_some() { 200 } else { 503 };
                let body = body.unwrap_or_default();
                let answer =
                    format!("HTTP/1.1 {status} X\r\ncontent-length: {}\r\n\r\n{body}", body.len());
                let _ = stream.write_all(answer.as_bytes()).await;
                let _ = stream.shutdown().await;
            }
        });
        issuer
    }

    fn put(&self, path: &'static str, document: Value) {
        self.served.lock().documents.insert(path, document);
    }

    /// Lists a new key alone, and returns a token that it signed.
    fn rotate(&self, key_id: &str) -> Token {
        let (jwks, token) = p384_key(key_id, &self.url);
        self.put(KEYS, jwks);
        token
    }

    fn connections(&self) -> usize {
        self.served.lock().connections
    }
}

/// A verifier whose API server names `issuer`, and lists no key.
struct Plane {
    verifier: TokenVerifier,
    issuer: String,
}

impl Plane {
    fn new(issuer: &MockIssuer, trusted: &[&MockIssuer]) -> Self {
        let roots = Vec::from_iter(trusted.iter().map(|mock| mock.certificate.clone())).leak();
        let verifier =
            TokenVerifier { at_issuer: IssuerKeys::new(|_| true, roots), ..verifier(&folder().1) };
        Self { verifier, issuer: issuer.url.clone() }
    }

    async fn verify(&self, token: &Token) -> Result<(), TokenError> {
        // As if the API server had just been asked.
        let no_keys = serde_json::from_value(json!({"keys": []})).unwrap();
        self.verifier.keys.store(Some(SigningKeys::new(self.issuer.clone(), &no_keys).into()));
        *self.verifier.last_attempt.lock().await = Some(tokio::time::Instant::now());
        self.verifier.verify(token, AUDIENCE, UNIX_EPOCH).await.map(drop)
    }
}

/// The clock stands still only for the jump, as a paused one would not wait for the sockets.
async fn skip(time: Duration) {
    tokio::time::pause();
    tokio::time::advance(time).await;
    tokio::time::resume();
}

#[tokio::test]
async fn a_key_that_only_the_issuer_lists_verifies_its_tokens() {
    let issuer = MockIssuer::start().await;
    Plane::new(&issuer, &[&issuer]).verify(&issuer.rotate("a")).await.unwrap();
}

#[tokio::test]
async fn an_issuer_that_is_not_of_eks_is_never_asked() {
    let issuer = MockIssuer::start().await;
    let plane = Plane { verifier: verifier(&folder().1), issuer: issuer.url.clone() };
    assert!(matches!(plane.verify(&issuer.rotate("a")).await, Err(TokenError::Signature)));
    assert_eq!(issuer.connections(), 0);
}

#[tokio::test]
async fn the_issuer_that_a_token_names_is_never_asked() {
    let ours = MockIssuer::start().await;
    let theirs = MockIssuer::start().await;
    ours.rotate("a");
    let plane = Plane::new(&ours, &[&ours, &theirs]);
    for key_id in ["a", "b"] {
        assert!(matches!(plane.verify(&theirs.rotate(key_id)).await, Err(TokenError::Signature)));
    }
    assert_eq!(theirs.connections(), 0);
}

#[tokio::test]
async fn an_issuers_key_does_not_vouch_for_another_issuer() {
    let issuer = MockIssuer::start().await;
    let (jwks, token) = p384_key("a", "https://other.example.test");
    issuer.put(KEYS, jwks);
    let refused = Plane::new(&issuer, &[&issuer]).verify(&token).await;
    assert!(matches!(refused, Err(TokenError::Issuer(_))));
}

#[tokio::test]
async fn an_issuer_with_an_untrusted_certificate_gives_no_keys() {
    let issuer = MockIssuer::start().await;
    let error = Plane::new(&issuer, &[]).verify(&issuer.rotate("a")).await.unwrap_err();
    assert!(error.to_string().contains("UnknownIssuer"), "{error}");
}

#[tokio::test]
async fn documents_that_are_anothers_in_the_clear_or_too_large_give_no_keys() {
    for cause in ["another issuer's", "unsupported scheme", "length limit"] {
        let issuer = MockIssuer::start().await;
        let token = issuer.rotate("a");
        let mut discovery = issuer.served.lock().documents[DISCOVERY].clone();
        match cause {
            "another issuer's" => discovery["issuer"] = json!("https://other.example.test"),
            "length limit" => discovery["padding"] = json!("a".repeat(MAX_DOCUMENT_BYTES)),
            _ => discovery["jwks_uri"] = json!(issuer.url.replace("https", "http") + "/keys"),
        }
        issuer.put(DISCOVERY, discovery);
        let error = Plane::new(&issuer, &[&issuer]).verify(&token).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[tokio::test]
async fn unknown_keys_cause_fetches_at_a_limited_rate() {
    let issuer = MockIssuer::start().await;
    let plane = Plane::new(&issuer, &[&issuer]);
    plane.verify(&issuer.rotate("a")).await.unwrap();
    let next = issuer.rotate("b");
    assert!(plane.verify(&next).await.is_err());
    assert_eq!(issuer.connections(), 2);
    skip(MIN_REFETCH_INTERVAL).await;
    plane.verify(&next).await.unwrap();
}

#[tokio::test]
async fn a_key_that_the_issuer_has_withdrawn_stops_counting() {
    let issuer = MockIssuer::start().await;
    let plane = Plane::new(&issuer, &[&issuer]);
    let token = issuer.rotate("a");
    plane.verify(&token).await.unwrap();
    issuer.rotate("b");
    skip(MAX_KEY_AGE).await;
    assert!(matches!(plane.verify(&token).await, Err(TokenError::Signature)));
}

#[tokio::test]
async fn the_last_known_keys_count_while_the_issuer_is_down() {
    let issuer = MockIssuer::start().await;
    let plane = Plane::new(&issuer, &[&issuer]);
    let token = issuer.rotate("a");
    plane.verify(&token).await.unwrap();
    issuer.served.lock().documents.clear();
    skip(MAX_KEY_AGE).await;
    plane.verify(&token).await.unwrap();
    assert_eq!(issuer.connections(), 3);
}

#[tokio::test]
async fn the_keys_of_an_issuer_that_stays_down_stop_counting() {
    let issuer = MockIssuer::start().await;
    let plane = Plane::new(&issuer, &[&issuer]);
    let token = issuer.rotate("a");
    plane.verify(&token).await.unwrap();
    issuer.served.lock().documents.clear();
    skip(MAX_STALE_AGE).await;
    assert!(matches!(plane.verify(&token).await, Err(TokenError::UnlistedKey { .. })));
}
