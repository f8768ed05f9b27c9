use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, KeyUsagePurpose, SanType};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

use super::*;

#[test]
fn a_leaf_conforms_to_the_svid_standard_whatever_its_csr_asks_for() {
    let mut greedy = CertificateParams::new(["bank.example".to_owned()]).unwrap();
    greedy.subject_alt_names.push(SanType::URI("spiffe://a.borough/plane".try_into().unwrap()));
    greedy.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    greedy.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    greedy.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::CodeSigning];
    let key = KeyPair::generate().unwrap();
    let csr = greedy.serialize_request(&key).unwrap();

    let ca = authority("a.borough");
    let chain = ca.issue(&pod("shop", "web", "u1"), csr.der(), HOUR, SystemTime::now()).unwrap();

    let (_, leaf) = X509Certificate::from_der(&chain[0]).unwrap();
    let names = &leaf.subject_alternative_name().unwrap().unwrap().value.general_names;
    assert_eq!(names, &[GeneralName::URI("spiffe://a.borough/ns/shop/sa/web")]);
    assert!(!leaf.basic_constraints().unwrap().unwrap().value.ca);
    let usage = leaf.key_usage().unwrap().unwrap();
    assert!(usage.critical);
    assert_eq!(usage.value.to_string(), "Digital Signature");
    let purposes = leaf.extended_key_usage().unwrap().unwrap().value;
    assert!(purposes.server_auth && purposes.client_auth && !purposes.code_signing);
    assert!(!leaf.subject().to_string().contains("rcgen"));
    assert_eq!(leaf.public_key().subject_public_key.data, key.public_key_raw());
}

#[test]
fn the_record_of_a_leaf_is_what_the_leaf_says() {
    let ca = authority("a.borough");
    let key = PendingKey::generate().unwrap();
    for _ in 0..50 {
        let (chain, issued) = ca
            .issue_on_record(&pod("shop", "web", "u1"), key.csr(), HOUR, SystemTime::now())
            .unwrap();
        let (_, leaf) = X509Certificate::from_der(&chain[0]).unwrap();
        let peer = PeerIdentity::claimed_by(&chain[0]).unwrap();
        assert_eq!(
            (issued.id, issued.serial, issued.not_after),
            (peer.id, leaf.serial.to_str_radix(16), peer.not_after)
        );
    }
}

#[test]
fn a_csr_that_is_garbage_or_not_signed_by_its_key_is_refused() {
    let ca = authority("a.borough");
    let mut forged = PendingKey::generate().unwrap().csr().to_vec();
    *forged.last_mut().unwrap() ^= 1;
    for csr in [&b""[..], b"junk", &forged] {
        let issued = ca.issue(&pod("shop", "web", "u1"), csr, HOUR, SystemTime::now());
        assert!(matches!(issued, Err(IssueError::Csr)));
    }
}

#[test]
fn two_leaves_for_one_key_have_different_serial_numbers() {
    let ca = authority("a.borough");
    let key = PendingKey::generate().unwrap();
    let serial = || {
        let chain =
            ca.issue(&pod("shop", "web", "u1"), key.csr(), HOUR, SystemTime::now()).unwrap();
        X509Certificate::from_der(&chain[0]).unwrap().1.raw_serial().to_vec()
    };
    assert_ne!(serial(), serial());
}

#[test]
fn a_leaf_never_outlives_its_issuer_and_is_renewed_before_the_shortened_expiry() {
    let ca = authority("a.borough");
    let key = PendingKey::generate().unwrap();
    let now = ca.issuer_expiry() - HOUR;
    let chain = ca.issue(&pod("shop", "web", "u1"), key.csr(), 24 * HOUR, now).unwrap();
    let credential = key.certified(chain, &trusting(&ca, "shop"), now).unwrap();
    assert_eq!(credential.holder().not_after, ca.issuer_expiry());
    assert_eq!(credential.renewal_time(0.0), now + HOUR / 2);
    assert!(credential.renewal_time(1.0) < now + HOUR / 2);
}

#[test]
fn an_expired_issuer_signs_nothing_and_gives_both_times() {
    let ca = authority("a.borough");
    let key = PendingKey::generate().unwrap();
    let now = ca.issuer_expiry() + HOUR;
    let error = ca.issue(&pod("shop", "web", "u1"), key.csr(), HOUR, now).unwrap_err().to_string();
    for time in [ca.issuer_expiry(), now] {
        assert!(error.contains(&humantime::format_rfc3339_seconds(time).to_string()), "{error}");
    }
}

#[test]
fn a_certificate_for_another_key_makes_no_credential() {
    let ca = authority("a.borough");
    let chain = chain(&ca, &pod("shop", "web", "u1"));
    let trust = trusting(&ca, "shop");
    let credential = PendingKey::generate().unwrap().certified(chain, &trust, SystemTime::now());
    assert!(matches!(credential, Err(CredentialError::Mismatch(_))));
}

#[test]
fn every_key_that_borough_makes_is_p256() {
    use x509_parser::prelude::{FromDer, X509Certificate};
    let ca = authority("a.borough");
    for der in chain(&ca, &pod("shop", "web", "u1")).into_iter().chain(ca.roots()) {
        let (_, certificate) = X509Certificate::from_der(&der).unwrap();
        assert_eq!(certificate.public_key().parsed().unwrap().key_size(), 256);
    }
}
