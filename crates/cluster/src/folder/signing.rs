//! The folder's tokens, which have the form of Kubernetes's own.

use std::{
    fs,
    path::PathBuf,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use borough_api::Token;
use borough_config::PodUid;
use jsonwebtoken::{
    Algorithm, DecodingKey, EncodingKey, Header, Validation,
    jwk::{Jwk, JwkSet},
};
use ring::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING as P256, EcdsaKeyPair, KeyPair},
};
use serde::{Deserialize, Serialize};

use super::{Folder, file_error, replace};
use crate::{
    error::ClusterError,
    model::Account,
    signing_keys::SigningKeys,
    tokens::{Binding, BoundAccount, BoundPod, Claims, install_provider},
};

/// The issuer, and the audience of a token that is for the folder itself.
const ISSUER: &str = "folder";
const LIFETIME: Duration = Duration::from_secs(3600);

/// What to put in a ServiceAccount token.
#[derive(Debug, Clone)]
pub struct TokenSpec {
    pub account: Account,
    pub audience: String,
    pub pod_uid: Option<PodUid>,
    pub issued: SystemTime,
    pub lifetime: Duration,
}

impl TokenSpec {
    pub fn new(account: Account, audience: impl Into<String>) -> Self {
        let audience = audience.into();
        let issued = SystemTime::now();
        Self { account, audience, pod_uid: None, issued, lifetime: LIFETIME }
    }
}

pub(super) struct SigningKey {
    id: String,
    private: EncodingKey,
    public: DecodingKey,
}

#[derive(Serialize, Deserialize)]
struct UserClaims {
    sub: String,
    aud: String,
    exp: u64,
}

impl Folder {
    pub fn mint(&self, spec: TokenSpec) -> Result<Token, ClusterError> {
        self.sign(&Claims {
            iss: ISSUER.to_owned(),
            aud: vec![spec.audience],
            iat: seconds(spec.issued),
            exp: seconds(spec.issued + spec.lifetime),
            nbf: None,
            jti: None,
            kubernetes: Binding {
                namespace: spec.account.namespace,
                serviceaccount: BoundAccount { name: spec.account.name },
                pod: spec.pod_uid.map(|uid| BoundPod { uid }),
            },
        })
    }

    /// A user's ordinary token, such as a login proxy forwards.
    pub fn user_token(&self, user: &str) -> Result<Token, ClusterError> {
        let exp = seconds(SystemTime::now() + LIFETIME);
        self.sign(&UserClaims { sub: user.to_owned(), aud: ISSUER.to_owned(), exp })
    }

    pub(super) fn user_of(&self, token: &Token) -> Result<Option<String>, ClusterError> {
        let mut validation = Validation::new(Algorithm::ES256);
        validation.set_audience(&[ISSUER]);
        let decoded = jsonwebtoken::decode::<UserClaims>(
            token.expose(),
            &self.signing_key()?.public,
            &validation,
        );
        Ok(decoded.ok().map(|decoded| decoded.claims.sub))
    }

    pub(super) fn public_keys(&self) -> Result<SigningKeys, ClusterError> {
        let key = self.signing_key()?;
        let jwk = Jwk::from_decoding_key(&key.public, Some(Algorithm::ES256));
        let mut jwk = jwk.map_err(|error| ClusterError::new("publish the signing key", error))?;
        jwk.common.key_id = Some(key.id);
        Ok(SigningKeys::new(ISSUER.to_owned(), &JwkSet { keys: vec![jwk] }))
    }

    pub(super) fn generate_key(&self) -> Result<(), ClusterError> {
        let key = EcdsaKeyPair::generate_pkcs8(&P256, &SystemRandom::new());
        replace(
            &self.key_file(),
            key.map_err(|error| ClusterError::new("make a key", error))?.as_ref(),
        )
    }

    pub(super) fn signing_key(&self) -> Result<SigningKey, ClusterError> {
        install_provider();
        let path = self.key_file();
        let pkcs8 = fs::read(&path).map_err(file_error("read", &path))?;
        let pair = EcdsaKeyPair::from_pkcs8(&P256, &pkcs8, &SystemRandom::new())
            .map_err(|error| ClusterError::new(format!("read {}", path.display()), error))?;
        let point = pair.public_key().as_ref();
        Ok(SigningKey {
            id: point.iter().take(9).map(|byte| format!("{byte:02x}")).collect(),
            private: EncodingKey::from_ec_der(&pkcs8),
            public: DecodingKey::from_ec_der(point),
        })
    }

    fn sign(&self, claims: &impl Serialize) -> Result<Token, ClusterError> {
        let key = self.signing_key()?;
        let header = Header { kid: Some(key.id), ..Header::new(Algorithm::ES256) };
        let token = jsonwebtoken::encode(&header, claims, &key.private);
        let token = token.map_err(|error| ClusterError::new("sign a token", error))?;
        Token::new(&token).ok_or_else(|| ClusterError::new("sign a token", "it is too long"))
    }

    fn key_file(&self) -> PathBuf {
        self.root.join("signing-key.der")
    }
}

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
