mod at_issuer;

use tempfile::TempDir;

use super::*;
use crate::folder::{Folder, TokenSpec};

const AUDIENCE: &str = "borough.mesh/identity/shop/main";

fn folder() -> (TempDir, Folder) {
    let dir = tempfile::tempdir().unwrap();
    let folder = Folder::create(dir.path()).unwrap();
    (dir, folder)
}

fn verifier(folder: &Folder) -> TokenVerifier {
    TokenVerifier::new(folder.cluster("shop/main".parse().unwrap()))
}

fn spec() -> TokenSpec {
    let account = Account { namespace: "shop".parse().unwrap(), name: "web".parse().unwrap() };
    TokenSpec { pod_uid: Some("u1".parse().unwrap()), ..TokenSpec::new(account, AUDIENCE) }
}

#[tokio::test]
async fn a_token_counts_for_its_audience_and_within_its_lifetime() {
    let (_dir, folder) = folder();
    let verifier = verifier(&folder);
    let token = folder.mint(spec()).unwrap();
    let now = SystemTime::now();
    let verified = verifier.verify(&token, AUDIENCE, now).await.unwrap();
    assert_eq!(verified.account.to_string(), "system:serviceaccount:shop:web");
    assert_eq!(verified.pod_uid, spec().pod_uid);

    let other = verifier.verify(&token, "borough.mesh/identity/shop/green", now).await;
    assert!(matches!(other, Err(TokenError::Audience(_))));
    let late = verifier.verify(&token, AUDIENCE, verified.expires).await;
    assert!(matches!(late, Err(TokenError::Expired)));
    let early = verifier.verify(&token, AUDIENCE, now - 2 * CLOCK_LEEWAY).await;
    assert!(matches!(early, Err(TokenError::NotYetValid)));
}

#[tokio::test]
async fn forged_unsigned_and_garbled_tokens_are_refused() {
    let (_a, ours) = folder();
    let (_b, theirs) = folder();
    let good = ours.mint(spec()).unwrap();
    let foreign = theirs.mint(spec()).unwrap();
    let [header, claims, signature] = good.expose().split('.').collect::<Vec<_>>()[..] else {
        panic!()
    };
    let foreign_signature = foreign.expose().rsplit('.').next().unwrap();
    let none = "eyJhbGciOiJub25lIn0";
    let hs256 = "eyJhbGciOiJIUzI1NiIsImtpZCI6ImsifQ";

    let verifier = verifier(&ours);
    for (token, cause) in [
        (foreign.expose().to_owned(), "not signed by this cluster"),
        (format!("{header}.{claims}.{foreign_signature}"), "not signed by this cluster"),
        (format!("{none}.{claims}."), "RS256, ES256 or ES384"),
        (format!("{hs256}.{claims}.{signature}"), "RS256, ES256 or ES384"),
        ("junk".to_owned(), "RS256, ES256 or ES384"),
    ] {
        let verified =
            verifier.verify(&Token::new(&token).unwrap(), AUDIENCE, SystemTime::now()).await;
        let error = verified.unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains(claims), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_key_is_fetched_at_a_limited_rate_and_a_withdrawn_one_stops_counting() {
    let (dir, folder) = folder();
    let verifier = verifier(&folder);
    let accepts =
        async |token: &Token| verifier.verify(token, AUDIENCE, SystemTime::now()).await.is_ok();
    let rotate = || Folder::create(dir.path()).unwrap().mint(spec()).unwrap();
    assert!(accepts(&folder.mint(spec()).unwrap()).await);

    let second = rotate();
    assert!(!accepts(&second).await);
    tokio::time::advance(MIN_REFETCH_INTERVAL).await;
    assert!(accepts(&second).await);

    rotate();
    assert!(accepts(&second).await);
    tokio::time::advance(MAX_KEY_AGE).await;
    assert!(!accepts(&second).await);
}

/// The keys of a cluster that signs with P-384, and one of its tokens, both made from their wire
/// forms.
fn p384_key(key_id: &str, issuer: &str) -> (serde_json::Value, Token) {
    use data_encoding::BASE64URL_NOPAD as BASE64;
    use ring::signature::{ECDSA_P384_SHA384_FIXED_SIGNING as P384, EcdsaKeyPair, KeyPair};
    use serde_json::json;

    let random = ring::rand::SystemRandom::new();
    let key = EcdsaKeyPair::generate_pkcs8(&P384, &random).unwrap();
    let key = EcdsaKeyPair::from_pkcs8(&P384, key.as_ref(), &random).unwrap();
    let (x, y) = key.public_key().as_ref()[1..].split_at(48);
    let jwk = json!({"kty": "EC", "crv": "P-384", "kid": key_id, "x": BASE64.encode(x), "y": BASE64.encode(y)});
    let unusable =
        json!({"kty": "EC", "crv": "P-521", "alg": "ES512", "kid": "l", "x": "AA", "y": "AA"});
    let jwks = json!({"keys": [unusable, jwk]});
    let bound = json!({"namespace": "shop", "serviceaccount": {"name": "web"}});
    let claims =
        json!({"iss": issuer, "aud": [AUDIENCE], "iat": 0, "exp": 9, "kubernetes.io": bound});
    let signed = [json!({"alg": "ES384", "kid": key_id}), claims];
    let signed = signed.map(|part| BASE64.encode(part.to_string().as_bytes())).join(".");
    let signature = BASE64.encode(key.sign(&random, signed.as_bytes()).unwrap().as_ref());
    (jwks, Token::new(&format!("{signed}.{signature}")).unwrap())
}

#[tokio::test]
async fn a_p384_key_counts_beside_one_that_cannot_be_used_and_another_issuer_does_not() {
    let verifier = verifier(&folder().1);
    let verify = async |issuer| {
        let (jwks, token) = p384_key("k", issuer);
        let keys = SigningKeys::new("now".into(), &serde_json::from_value(jwks).unwrap());
        verifier.keys.store(Some(Arc::new(keys)));
        verifier.verify(&token, AUDIENCE, UNIX_EPOCH).await
    };
    verify("now").await.unwrap();
    assert!(matches!(verify("before").await, Err(TokenError::Issuer(current)) if current == "now"));
}

#[tokio::test]
async fn a_new_issuer_with_the_same_key_counts_at_once() {
    let (_dir, folder) = folder();
    let verifier = verifier(&folder);
    let keys = verifier.cluster.signing_keys().await.unwrap();
    verifier.keys.store(Some(Arc::new(SigningKeys { issuer: "before".into(), ..keys })));
    verifier.verify(&folder.mint(spec()).unwrap(), AUDIENCE, SystemTime::now()).await.unwrap();
}
