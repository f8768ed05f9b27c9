//! A public key that verifies JWT-SVIDs, and its form as a JWK.

use borough_config::document::Jwk;
use data_encoding::BASE64URL_NOPAD;
use ring::{
    agreement::{self, ECDH_P256, EphemeralPrivateKey, UnparsedPublicKey},
    digest::{SHA256, digest},
    rand::SystemRandom,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use serde_json::{Map, Value};

/// The most that one trust domain has at a time.
pub const MAX_JWT_KEYS: usize = 8;
pub(super) const ALGORITHM: &str = "ES256";
/// The `use` of a key in a SPIFFE bundle.
const JWT_SVID: &str = "jwt-svid";
/// The `use` of a key in any other JWK set.
const SIGNATURE: &str = "sig";
const MAX_ID_BYTES: usize = 128;
const UNCOMPRESSED: u8 = 4;
const COORDINATE_BYTES: usize = 32;

/// A point of P-256, with its `kid`. Its serde form is the JWK that OIDC verifiers expect.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct JwtKey {
    id: String,
    point: Vec<u8>,
}

impl JwtKey {
    /// `None` unless a verifier could use it. SPIFFE's clients refuse all their bundles over one bad
    /// key, so a peer's must never reach them.
    pub fn new(id: &str, point: &[u8]) -> Option<Self> {
        let is_id = (1..=MAX_ID_BYTES).contains(&id.len())
            && id.bytes().all(|byte| byte.is_ascii_graphic());
        (is_id && is_on_curve(point)).then(|| Self { id: id.to_owned(), point: point.to_vec() })
    }

    /// For a key that ring has loaded. Its ID is its thumbprint, by RFC 7638.
    pub(super) fn of_own(point: &[u8]) -> Self {
        let [x, y] = coordinates(point).expect("ring gives an uncompressed point");
        let members = format!(r#"{{"crv":"P-256","kty":"EC","x":"{x}","y":"{y}"}}"#);
        let id = BASE64URL_NOPAD.encode(digest(&SHA256, members.as_bytes()).as_ref());
        Self { id, point: point.to_vec() }
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// Uncompressed, in 65 bytes.
    pub fn point(&self) -> &[u8] {
        &self.point
    }

    /// `None` for an entry of another use, or with another kind of key.
    pub(crate) fn of_bundle_entry(entry: &Jwk) -> Option<Self> {
        Self::of_jwk(entry, JWT_SVID)
    }

    pub(crate) fn to_bundle_entry(&self) -> Jwk {
        self.to_jwk(JWT_SVID)
    }

    fn of_jwk(jwk: &Jwk, usage: &str) -> Option<Self> {
        let member = |name: &str| jwk.parameters.get(name)?.as_str();
        if jwk.usage != usage || member("kty")? != "EC" || member("crv")? != "P-256" {
            return None;
        }
        let mut point = vec![UNCOMPRESSED];
        for name in ["x", "y"] {
            let coordinate = BASE64URL_NOPAD.decode(member(name)?.as_bytes()).ok();
            point.extend(coordinate.filter(|bytes| bytes.len() == COORDINATE_BYTES)?);
        }
        Self::new(member("kid")?, &point)
    }

    fn to_jwk(&self, usage: &str) -> Jwk {
        let parameters = jwk_members(&self.id, &self.point).expect("the point was checked");
        Jwk { usage: usage.to_owned(), parameters, x5c: Vec::new() }
    }
}

/// All of a key's JWK but its `use`. `None` unless `point` has the form of an uncompressed one.
pub fn jwk_members(id: &str, point: &[u8]) -> Option<Map<String, Value>> {
    let [x, y] = coordinates(point)?;
    let members =
        [("kty", "EC"), ("kid", id), ("alg", ALGORITHM), ("crv", "P-256"), ("x", &x), ("y", &y)];
    Some(members.into_iter().map(|(name, value)| (name.to_owned(), value.into())).collect())
}

fn coordinates(point: &[u8]) -> Option<[String; 2]> {
    let (x, y) = point.strip_prefix(&[UNCOMPRESSED])?.split_at_checked(COORDINATE_BYTES)?;
    (y.len() == COORDINATE_BYTES).then(|| [x, y].map(|bytes| BASE64URL_NOPAD.encode(bytes)))
}

/// ring checks a point only as it uses one, so this agrees on a secret and throws that away.
fn is_on_curve(point: &[u8]) -> bool {
    let theirs = UnparsedPublicKey::new(&ECDH_P256, point);
    EphemeralPrivateKey::generate(&ECDH_P256, &SystemRandom::new())
        .and_then(|ours| agreement::agree_ephemeral(ours, &theirs, |_| ()))
        .is_ok()
}

impl Serialize for JwtKey {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.to_jwk(SIGNATURE).serialize(out)
    }
}

impl<'de> Deserialize<'de> for JwtKey {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Self::of_jwk(&Jwk::deserialize(input)?, SIGNATURE)
            .ok_or_else(|| D::Error::custom("it is not a P-256 key for signatures, with a kid"))
    }
}
