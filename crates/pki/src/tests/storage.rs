use super::*;

/// A CA that was made for this test, as version 1 stored it. Every later release must open it.
const VERSION_1: &[u8] = include_bytes!("ca-v1.json");
/// The same for version 2, with something in every field.
const VERSION_2: &[u8] = include_bytes!("ca-v2.json");

fn open_edited(edit: impl Fn(&mut Value)) -> StoredCaError {
    let mut document = serde_json::from_slice(VERSION_1).unwrap();
    edit(&mut document);
    Authority::from_stored(document.to_string().as_bytes()).err().unwrap()
}

#[test]
fn version_1_opens_whole_and_signs() {
    let ca = Authority::from_stored(VERSION_1).unwrap();
    let (before, after): (Value, _) = (serde_json::from_slice(VERSION_1).unwrap(), document(&ca));
    for field in ["trustDomain", "root", "issuer"] {
        assert!(before[field] == after[field], "{field}");
    }
    let rotate = AdminCommand::Rotate { force: false, own_root: false };
    let settings = Settings { trust_domain: ca.trust_domain().clone(), ..settings() };
    let rotating = rotate.carry_out("id", Some(&ca), true, &settings, ca.issuer_expiry()).unwrap();
    assert!(accepts(
        &trusting(&ca, "shop"),
        &settled(rotating, &[], ca.issuer_expiry()),
        ca.issuer_expiry()
    ));

    let then = ca.issuer_expiry() - HOUR;
    let key = PendingKey::generate().unwrap();
    let chain = ca.issue(&pod("shop", "web", "u1"), key.csr(), HOUR, then).unwrap();
    assert!(trusting(&ca, "shop").verify(&chain, Side::Server, then).is_ok());
}

#[test]
fn version_2_opens_whole() {
    assert!(Authority::from_stored(VERSION_2).unwrap().to_stored() == VERSION_2.trim_ascii_end());
}

#[test]
fn a_damaged_document_is_refused_with_its_cause() {
    let other = document(&authority("a.borough"));
    assert_eq!(open_edited(|ca| ca["version"] = 3.into()), StoredCaError::Version(3));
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
