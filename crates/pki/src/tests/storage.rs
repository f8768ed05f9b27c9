use serde_json::Value;

use super::*;

/// A CA that was made for this test, as version 1 stored it. Every later release must open it.
const VERSION_1: &[u8] = include_bytes!("ca-v1.json");

fn open_edited(edit: impl Fn(&mut Value)) -> StoredCaError {
    let mut document = serde_json::from_slice(VERSION_1).unwrap();
    edit(&mut document);
    Authority::from_stored(document.to_string().as_bytes()).err().unwrap()
}

#[test]
fn version_1_opens_whole_and_signs() {
    let ca = Authority::from_stored(VERSION_1).unwrap();
    assert_eq!(ca.to_stored(), VERSION_1.trim_ascii_end());

    let (then, key) = (ca.issuer_expiry() - HOUR, PendingKey::generate().unwrap());
    let chain = ca.issue(&pod("shop", "web", "u1"), key.csr(), HOUR, then).unwrap();
    assert!(trusting(&ca, "shop").verify(&chain, Side::Server, then).is_ok());
}

#[test]
fn a_damaged_document_is_refused_with_its_cause() {
    let other: Value = serde_json::from_slice(&authority("a.borough").to_stored()).unwrap();
    assert_eq!(open_edited(|ca| ca["version"] = 2.into()), StoredCaError::Version(2));
    assert_eq!(open_edited(|ca| ca["root"]["key"] = "x".into()), StoredCaError::Damaged("root"));
    assert_eq!(
        open_edited(|ca| ca["issuer"]["key"] = other["issuer"]["key"].clone()),
        StoredCaError::KeyMismatch("issuer")
    );
    assert_eq!(open_edited(|ca| ca["root"] = other["root"].clone()), StoredCaError::BrokenChain);
}

#[test]
fn an_error_never_quotes_a_key() {
    let error = open_edited(|ca| ca["root"] = ca["root"]["key"].clone());
    assert!(matches!(error, StoredCaError::Malformed { .. }));
    assert!(!format!("{error} {error:?}").contains("PRIVATE"));
}
