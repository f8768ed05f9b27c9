use borough_config::{TrustDomain, document::SpiffeBundle};
use data_encoding::{BASE64, BASE64URL_NOPAD};
use rcgen::{CertificateParams, IsCa, KeyPair};
use serde_json::json;

use super::*;

fn name() -> TrustDomain {
    "a.borough".parse().unwrap()
}

fn bundle(entries: &[(&str, &[u8])]) -> SpiffeBundle {
    let keys: Vec<_> = entries
        .iter()
        .map(|(usage, der)| json!({"use": usage, "x5c": [BASE64.encode(der)]}))
        .collect();
    serde_json::from_value(json!({"keys": keys})).unwrap()
}

fn read(der: &[u8]) -> Result<Roots, BadRoots> {
    Roots::of_bundle(&name(), &bundle(&[("x509-svid", der)]))
}

#[test]
fn a_root_is_written_as_a_jwk_of_its_own_key_and_read_back() {
    let ca = authority("a.borough");
    let roots = Roots::new(&name(), 7, [ca.roots()[0].to_vec()]).unwrap();
    let key = key_of(&ca, "root");
    let (x, y) = key.public_key_raw()[1..].split_at(32);
    let [x, y] = [x, y].map(|coordinate| BASE64URL_NOPAD.encode(coordinate));
    let key = json!({"use": "x509-svid", "kty": "EC", "crv": "P-256", "x": x, "y": y, "x5c": [BASE64.encode(&ca.roots()[0])]});
    assert_eq!(json!(roots.to_bundle()), json!({"spiffe_sequence": 7, "keys": [key]}));
    assert_eq!(Roots::of_bundle(&name(), &roots.to_bundle()), Ok(roots));
}

#[test]
fn entries_of_other_uses_are_passed_over_and_one_to_four_must_remain() {
    let root = authority("a.borough").roots().remove(0);
    let count = |entries: &[(&str, &[u8])]| {
        Roots::of_bundle(&name(), &bundle(entries)).map(|roots| roots.iter().count())
    };
    assert_eq!(count(&[("jwt-svid", b"junk"), ("x509-svid", &root)]), Ok(1));
    assert_eq!(count(&[("jwt-svid", &root)]), Err(BadRoots::Count));
    assert_eq!(count(&[("x509-svid", &root[..]); 5]), Err(BadRoots::Count));
}

#[test]
fn what_is_no_root_of_that_domain_is_refused() {
    let ca = authority("a.borough");
    let key = KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap();
    let mut edwards = CertificateParams::default();
    edwards.is_ca = IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    assert_eq!(read(b"junk"), Err(BadRoots::Malformed));
    assert_eq!(
        read(&[&ca.roots()[0][..], &key.serialize_der()].concat()),
        Err(BadRoots::Malformed)
    );
    for secret in [key.serialize_der(), key.serialize_pem().into_bytes()] {
        let mut beside = bundle(&[("x509-svid", &ca.roots()[0])]);
        beside.keys[0].parameters.insert("key".into(), json!(BASE64.encode(&secret)));
        assert_eq!(
            [read(&secret), Roots::of_bundle(&name(), &beside)],
            [const { Err(BadRoots::PrivateKey) }; 2]
        );
    }
    assert!(matches!(read(&chain(&ca, &pod("shop", "web", "u1"))[0]), Err(BadRoots::NotCa(_))));
    assert!(matches!(read(edwards.self_signed(&key).unwrap().der()), Err(BadRoots::KeyType(_))));
    assert!(matches!(read(&authority("b.borough").roots()[0]), Err(BadRoots::OtherDomain(..))));
}

#[test]
fn an_expired_root_is_refused_and_is_no_anchor() {
    let ca = authority("a.borough");
    let roots = read(&ca.roots()[0]).unwrap();
    let expiry = ca.root_expiry();
    assert_eq!((roots.check_expiry(expiry), roots.unexpired(expiry)), (Ok(()), ca.roots()));
    assert!(matches!(roots.check_expiry(expiry + HOUR), Err(BadRoots::Expired(..))));
    assert_eq!(roots.unexpired(expiry + HOUR), []);
}

#[test]
fn a_fingerprint_is_read_as_borough_and_openssl_write_it() {
    let fingerprint =
        read(&authority("a.borough").roots()[0]).unwrap().iter().next().unwrap().fingerprint();
    let written = fingerprint.to_string();
    let pairs: Vec<_> =
        (7..written.len()).step_by(2).map(|at| written[at..at + 2].to_uppercase()).collect();
    assert_eq!([written.parse(), pairs.join(":").parse()], [Ok(fingerprint); 2]);
    assert!(written[..40].parse::<Fingerprint>().is_err());
}
