//! What apps are issued.

use data_encoding::BASE64URL_NOPAD;
use ring::signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};
use serde_json::json;
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

use super::*;
use crate::jwt::{Audiences, BadAudiences, JwtKey, MAX_JWT_KEYS, jwk_members};

const WEB: &str = "spiffe://a.borough/ns/shop/sa/web";

fn app(account: &str) -> Subject {
    Subject::App {
        namespace: "shop".parse().unwrap(),
        account: account.parse().unwrap(),
        dns_names: vec!["web.shop.svc".into()],
    }
}

fn with_jwt_key() -> Authority {
    settled(authority("a.borough"), &[], SystemTime::now())
}

fn roots_of(ca: &Authority) -> Roots {
    Roots::new(ca.trust_domain(), 1, [ca.roots()[0].to_vec()]).unwrap()
}

#[test]
fn an_apps_leaf_is_an_svid_for_clients_and_servers() {
    let chain = chain(&authority("a.borough"), &app("web"));
    let (_, leaf) = X509Certificate::from_der(&chain[0]).unwrap();
    let names = &leaf.subject_alternative_name().unwrap().unwrap().value.general_names;
    assert_eq!(names, &[GeneralName::DNSName("web.shop.svc"), GeneralName::URI(WEB)]);
    assert_eq!(leaf.subject().to_string(), "O=Borough, CN=shop:web");
    assert!(!leaf.is_ca());
    assert_eq!(leaf.key_usage().unwrap().unwrap().value.to_string(), "Digital Signature");
    let purposes = leaf.extended_key_usage().unwrap().unwrap().value;
    assert!(purposes.server_auth && purposes.client_auth);
}

#[test]
fn a_common_name_that_is_too_long_is_left_out_and_not_cut() {
    let chain = chain(&authority("a.borough"), &app(&"a".repeat(60)));
    let (_, leaf) = X509Certificate::from_der(&chain[0]).unwrap();
    assert_eq!(leaf.subject().to_string(), "O=Borough");
}

#[test]
fn the_verifier_refuses_an_apps_leaf_on_either_side() {
    let ca = authority("a.borough");
    for side in [Side::Client, Side::Server] {
        let verdict =
            trusting(&ca, "shop").verify(&chain(&ca, &app("web")), side, SystemTime::now());
        assert!(verdict.unwrap_err().to_string().contains("must name its pod"));
    }
}

#[test]
fn a_jwt_svid_has_the_standards_claims_and_verifies_under_the_published_key() {
    let ca = with_jwt_key();
    let now = SystemTime::UNIX_EPOCH + Duration::from_millis(1_800_000_000_900);
    let audiences = Audiences::new(vec!["vault".into(), "\"}".into()]).unwrap();
    let issuer = settings().issuer_of_jwts();
    let svid = ca.issue_jwt(&issuer, &WEB.parse().unwrap(), &audiences, now).unwrap();

    let decode = |part: &str| BASE64URL_NOPAD.decode(part.as_bytes()).unwrap();
    let (signed, signature) = svid.token.rsplit_once('.').unwrap();
    let key = &ca.jwt_keys()[0];
    let verifier = UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, key.point());
    verifier.verify(signed.as_bytes(), &decode(signature)).unwrap();
    let parts =
        signed.split('.').map(|part| serde_json::from_slice::<Value>(&decode(part)).unwrap());
    let header = json!({"alg": "ES256", "kid": key.id(), "typ": "JWT"});
    let claims = json!({
        "iss": "https://borough-main.shop.svc:7443",
        "sub": WEB,
        "aud": ["vault", "\"}"],
        "iat": 1_800_000_000,
        "exp": 1_800_000_300,
    });
    assert_eq!(Vec::from_iter(parts), [header, claims]);
}

#[test]
fn audiences_that_are_missing_malformed_or_the_planes_own_are_refused() {
    let longest = "a".repeat(256);
    assert!(Audiences::new(vec![longest.clone(); 8]).is_ok());
    let plane = settings().plane;
    for (audiences, error) in [
        (vec![], BadAudiences::Missing),
        (vec!["a".into(); 9], BadAudiences::TooMany),
        (vec!["a".into(), String::new()], BadAudiences::Empty),
        (vec![" ".into()], BadAudiences::Empty),
        (vec![longest + "a"], BadAudiences::TooLong),
        (vec!["a\nb".into()], BadAudiences::Control),
        (vec!["a".into(), plane.identity_audience()], BadAudiences::Reserved),
        (vec![plane.api_audience()], BadAudiences::Reserved),
        (vec![plane.connect_audience()], BadAudiences::Reserved),
    ] {
        assert_eq!(Audiences::new(audiences), Err(error));
    }
}

#[test]
fn a_bundle_carries_a_jwt_key_as_the_standard_says() {
    let ca = with_jwt_key();
    let roots = roots_of(&ca).with_jwt_keys(ca.jwt_keys());
    let entry = &json!(roots.to_bundle())["keys"][1];
    assert!(entry["use"] == "jwt-svid" && entry["kid"] == ca.jwt_keys()[0].id(), "{entry}");
    assert_eq!(entry.get("x5c"), None);
    assert_eq!(Roots::of_bundle(ca.trust_domain(), &roots.to_bundle()), Ok(roots));
}

#[test]
fn a_jwt_key_that_no_verifier_could_use_is_refused() {
    let point = with_jwt_key().jwt_keys()[0].point().to_vec();
    let mut off_curve = point.clone();
    off_curve[64] ^= 1;
    assert!(JwtKey::new("k", &point).is_some());
    for bad in [&off_curve[..], &point[..33], &[]] {
        assert_eq!(JwtKey::new("k", bad), None);
    }
    for malformed in [&point[..64], &point[1..], &[]] {
        assert_eq!(jwk_members("k", malformed), None);
    }
    for bad in ["", "a\x1b", &"a".repeat(129)] {
        assert_eq!(JwtKey::new(bad, &point), None);
    }
}

#[test]
fn a_bundle_keeps_a_few_jwt_keys_and_each_id_once() {
    let ca = with_jwt_key();
    let key = |id: usize| JwtKey::new(&id.to_string(), ca.jwt_keys()[0].point()).unwrap();
    assert_eq!(roots_of(&ca).with_jwt_keys((0..20).map(key)).jwt_keys().len(), MAX_JWT_KEYS);
    assert_eq!(roots_of(&ca).with_jwt_keys([1, 1].map(key)).jwt_keys(), [key(1)]);
}
