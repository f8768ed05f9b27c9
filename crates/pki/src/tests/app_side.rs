//! What a proxy checks for its app: the SVID that it got, and the tokens that the app was shown.

use std::time::UNIX_EPOCH;

use borough_config::TrustDomain;
use data_encoding::BASE64URL_NOPAD;
use ring::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair},
};
use serde_json::json;

use super::*;
use crate::jwt::{InvalidJwt, ValidJwt};

const WEB: &str = "spiffe://a.borough/ns/shop/sa/web";
const NOW: u64 = 1_800_000_000;

fn app_svid(ca: &Authority, id: &str) -> Result<AppSvid, CredentialError> {
    let key = PendingKey::generate().unwrap();
    let now = SystemTime::now();
    let chain = ca.issue(&pod("shop", "web", "u1"), key.csr(), HOUR, now).unwrap();
    AppSvid::new(key, chain, &id.parse().unwrap(), now)
}

fn roots_of(ca: &Authority) -> Vec<Vec<u8>> {
    ca.roots().iter().map(|root| root.to_vec()).collect()
}

#[test]
fn an_apps_svid_holds_under_its_own_roots_until_it_expires() {
    let ca = authority("a.borough");
    let svid = app_svid(&ca, WEB).unwrap();
    let now = SystemTime::now();
    assert_eq!(svid.verify(&roots_of(&ca), now), Ok(()));
    assert!(svid.verify(&roots_of(&authority("a.borough")), now).is_err());
    assert!(!svid.has_expired(now) && svid.has_expired(now + HOUR));
    assert!((now + HOUR / 3..=now + HOUR / 2).contains(&svid.renewal_time(0.5)));
}

#[test]
fn a_certificate_for_another_id_or_key_is_not_taken_for_the_apps() {
    let ca = authority("a.borough");
    assert!(app_svid(&ca, "spiffe://a.borough/ns/shop/sa/api").is_err());
    for chain in [chain(&ca, &pod("shop", "web", "u1")), vec![], vec![vec![0].into()]] {
        let key = PendingKey::generate().unwrap();
        assert!(AppSvid::new(key, chain, &WEB.parse().unwrap(), SystemTime::now()).is_err());
    }
}

fn new_signer() -> EcdsaKeyPair {
    let key = crypto::new_key().unwrap().serialize_der();
    EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &key, &SystemRandom::new()).unwrap()
}

/// A valid token, after `edit` has changed its header or its claims.
fn token(signer: &EcdsaKeyPair, edit: impl Fn(&mut Value, &mut Value)) -> String {
    let mut header = json!({"alg": "ES256", "kid": "k1", "typ": "JWT"});
    let mut claims = json!({"sub": WEB, "aud": ["db", "vault"], "exp": NOW + 1});
    edit(&mut header, &mut claims);
    let parts = [header, claims].map(|part| BASE64URL_NOPAD.encode(part.to_string().as_bytes()));
    let signed = parts.join(".");
    let signature = signer.sign(&SystemRandom::new(), signed.as_bytes()).unwrap();
    format!("{signed}.{}", BASE64URL_NOPAD.encode(signature.as_ref()))
}

/// For the audience `vault`, with the signer's key as `k1` of `a.borough`.
fn validate(signer: &EcdsaKeyPair, token: &str) -> Result<ValidJwt, InvalidJwt> {
    let find_key = |domain: &TrustDomain, id: &str| {
        (domain.as_str() == "a.borough" && id == "k1").then(|| signer.public_key().as_ref())
    };
    ValidJwt::new(token, "vault", UNIX_EPOCH + Duration::from_secs(NOW), find_key)
}

#[test]
fn a_token_is_valid_with_its_audience_alone_or_in_a_list() {
    let signer = new_signer();
    for audience in [json!("vault"), json!(["db", "vault"])] {
        let token = token(&signer, |_, claims| claims["aud"] = audience.clone());
        let valid = validate(&signer, &token).unwrap();
        assert_eq!(valid.id.to_string(), WEB);
        assert_eq!(valid.claims["aud"], audience);
    }
}

#[test]
fn a_token_with_another_algorithm_or_a_key_of_its_own_is_refused() {
    let signer = new_signer();
    for (field, value, cause) in [
        ("alg", json!("none"), "not ES256"),
        ("alg", json!("HS256"), "not ES256"),
        ("typ", json!("at+jwt"), "its type"),
        ("jwk", json!({}), "no other field"),
        ("crit", json!(["b64"]), "no other field"),
        ("kid", Value::Null, "must have alg and kid"),
        ("kid", json!("k2"), "in no bundle"),
    ] {
        let token = token(&signer, |header, _| header[field] = value.clone());
        let refusal = validate(&signer, &token).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{field}: {refusal}");
    }
}

#[test]
fn a_token_of_another_domain_audience_or_time_is_refused() {
    let signer = new_signer();
    for (claim, value, cause) in [
        ("sub", json!("spiffe://b.borough/ns/shop/sa/web"), "in no bundle"),
        ("sub", json!("spiffe://a.borough/plane"), "its subject"),
        ("aud", json!(["db"]), "another audience"),
        ("aud", Value::Null, "another audience"),
        ("exp", json!(NOW), "expired"),
        ("exp", Value::Null, "no expiry"),
        ("nbf", json!(NOW + 61), "not in force yet"),
    ] {
        let token = token(&signer, |_, claims| claims[claim] = value.clone());
        let refusal = validate(&signer, &token).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{claim}: {refusal}");
    }
}

#[test]
fn a_forged_or_malformed_token_is_refused() {
    let signer = new_signer();
    let forged = token(&new_signer(), |_, _| ());
    assert!(validate(&signer, &forged).unwrap_err().to_string().contains("signature"));
    let good = token(&signer, |_, _| ());
    let unsigned = &good[..=good.rfind('.').unwrap()];
    for text in ["", ".", "..", "é.é.é", unsigned, &format!("{good}."), &format!("{good}=")] {
        assert!(validate(&signer, text).is_err(), "{text}");
    }
}

#[test]
fn an_id_counts_only_in_a_listed_namespace_and_while_its_account_is_not_revoked() {
    let ca = authority("a.borough");
    let revoked = ["shop/sa/old".parse().unwrap()].into();
    let trust = trusting(&ca, "shop").with_revoked(ca.trust_domain(), revoked);
    let check = |id: &str| trust.accepts_id(&id.parse().unwrap());
    assert_eq!(check(WEB), Ok(()));
    assert!(matches!(check("spiffe://a.borough/ns/shop/sa/old"), Err(Distrust::Revoked(_))));
    let unlisted = check("spiffe://a.borough/ns/lab/sa/web");
    assert!(matches!(unlisted, Err(Distrust::UnlistedNamespace(_))));
    let foreign = check("spiffe://b.borough/ns/shop/sa/web");
    assert!(matches!(foreign, Err(Distrust::UnknownDomain(_))));
}
