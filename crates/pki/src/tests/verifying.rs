use rcgen::{CertificateParams, DnType, KeyPair, KeyUsagePurpose, SanType};

use super::*;

fn verify(trust: &Trust, chain: &[CertificateDer<'_>]) -> Result<PeerIdentity, Distrust> {
    trust.verify(chain, Side::Client, SystemTime::now())
}

#[test]
fn a_leaf_names_its_workload_and_its_pod() {
    let ca = authority("a.borough");
    let peer = verify(&trusting(&ca, "shop"), &chain(&ca, &pod("shop", "web", "u1"))).unwrap();
    assert_eq!(peer.id.to_string(), "spiffe://a.borough/ns/shop/sa/web");
    assert_eq!(peer.pod_uid.unwrap().as_str(), "u1");
}

#[test]
fn a_clock_that_is_a_minute_behind_accepts_a_new_leaf_and_none_accepts_an_expired_one() {
    let ca = authority("a.borough");
    let chain = chain(&ca, &pod("shop", "web", "u1"));
    let trust = trusting(&ca, "shop");
    let now = SystemTime::now();
    let peer = trust.verify(&chain, Side::Server, now - Duration::from_secs(60)).unwrap();
    assert!(matches!(trust.verify(&chain, Side::Server, now + 2 * HOUR), Err(Distrust::Chain(..))));
    assert!(matches!(trust.still_accepts(&peer, now + 2 * HOUR), Err(Distrust::Expired(_))));
}

#[test]
fn other_domains_and_unlisted_namespaces_are_refused() {
    let ca = authority("a.borough");
    let trust = trusting(&ca, "shop");
    let stranger = chain(&authority("b.borough"), &pod("shop", "web", "u1"));
    assert!(matches!(verify(&trust, &stranger), Err(Distrust::UnknownDomain(_))));
    let outsider = chain(&ca, &pod("bank", "web", "u1"));
    assert!(matches!(verify(&trust, &outsider), Err(Distrust::UnlistedNamespace(_))));
}

#[test]
fn only_a_leaf_of_the_present_membership_counts_whatever_the_clocks_say() {
    let ca = authority("a.borough");
    let epochs = [("shop".parse().unwrap(), "second".parse().unwrap())].into();
    let trust = trusting(&ca, "shop").with_epochs(ca.trust_domain(), epochs);
    let skew = Duration::from_secs(240);
    let issued = |epoch: Option<&str>, at| {
        let subject = Subject::Pod {
            namespace: "shop".parse().unwrap(),
            account: "web".parse().unwrap(),
            uid: "u1".parse().unwrap(),
            epoch: epoch.map(|epoch| epoch.parse().unwrap()),
        };
        ca.issue(&subject, PendingKey::generate().unwrap().csr(), HOUR, at).unwrap()
    };
    let now = SystemTime::now();
    assert!(verify(&trust, &issued(Some("second"), now - skew)).is_ok());
    for earlier in [Some("first"), None] {
        let refusal = verify(&trust, &issued(earlier, now + skew));
        assert!(matches!(refusal, Err(Distrust::OtherEpoch(_))), "{refusal:?}");
    }
}

#[test]
fn a_root_counts_for_its_own_trust_domain_only() {
    let ours = authority("a.borough");
    let mut theirs = authority("b.borough");
    let trust = trusting(&ours, "shop")
        .with_domain(theirs.trust_domain().clone(), &theirs.roots(), ["shop".parse().unwrap()])
        .unwrap();
    theirs = renamed(&theirs, ours.trust_domain().as_str());
    let forged = chain(&theirs, &pod("shop", "web", "u1"));
    assert!(matches!(verify(&trust, &forged), Err(Distrust::Chain(..))));
}

#[test]
fn a_leaf_that_breaks_an_svid_rule_is_refused_though_the_issuer_signed_it() {
    let ca = authority("a.borough");
    let issuer = chain(&ca, &pod("shop", "web", "u1")).remove(1);
    let signing = rcgen::Issuer::from_ca_cert_der(&issuer, key_of(&ca, "issuer")).unwrap();
    let uri = |text: &str| SanType::URI(text.try_into().unwrap());
    let verify_edited = |edit: &dyn Fn(&mut CertificateParams)| {
        let mut leaf = CertificateParams::default();
        leaf.distinguished_name.push(DnType::from_oid(&crate::peer::POD_UID_OID), "u1");
        leaf.subject_alt_names = vec![uri("spiffe://a.borough/ns/shop/sa/web")];
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        edit(&mut leaf);
        let leaf = leaf.signed_by(&KeyPair::generate().unwrap(), &signing).unwrap();
        verify(&trusting(&ca, "shop"), &[leaf.der().clone(), issuer.clone()])
    };
    assert!(verify_edited(&|_| ()).is_ok());

    let edits: [&dyn Fn(&mut CertificateParams); 7] = [
        &|leaf| leaf.subject_alt_names.push(uri("spiffe://a.borough/ns/shop/sa/db")),
        &|leaf| leaf.subject_alt_names.clear(),
        &|leaf| leaf.subject_alt_names = vec![uri("spiffe://a.borough/plane")],
        &|leaf| leaf.key_usages.clear(),
        &|leaf| leaf.key_usages = vec![KeyUsagePurpose::KeyAgreement],
        &|leaf| leaf.key_usages.push(KeyUsagePurpose::KeyCertSign),
        &|leaf| leaf.distinguished_name = rcgen::DistinguishedName::new(),
    ];
    for (index, edit) in edits.into_iter().enumerate() {
        assert!(matches!(verify_edited(edit), Err(Distrust::NotAnSvid(_))), "edit {index}");
    }
}

#[test]
fn a_spiffe_id_has_one_spelling() {
    for id in ["spiffe://a.borough/plane", "spiffe://a.borough/ns/shop/sa/web.v2"] {
        assert_eq!(id.parse::<SpiffeId>().unwrap().to_string(), id);
    }
    for path in ["", "/", "/plane/", ":1/plane", "/ns/shop/sa/web/x", "/ns/shop/sa/..", "/plane?x"]
    {
        assert_eq!(format!("spiffe://a.borough{path}").parse::<SpiffeId>(), Err(InvalidSpiffeId));
    }
}

#[test]
fn a_domain_needs_a_root() {
    for roots in [vec![], vec![CertificateDer::from(b"junk".to_vec())]] {
        assert!(Trust::default().with_domain("a.borough".parse().unwrap(), &roots, []).is_err());
    }
}

#[test]
fn a_revocation_reaches_its_own_pod_or_account_in_its_own_domain() {
    let ca = authority("a.borough");
    let other = authority("b.borough");
    let both = trusting(&ca, "shop").with_domain(
        other.trust_domain().clone(),
        &other.roots(),
        ["shop".parse().unwrap()],
    );
    let revoked =
        ["shop/sa/db", "shop/pod/u1", "lab/sa/web", "lab/pod/u2"].map(|text| text.parse().unwrap());
    let trust = both.unwrap().with_revoked(ca.trust_domain(), revoked.into());
    for (account, uid, is_revoked) in
        [("db", "u9", true), ("web", "u1", true), ("web", "u2", false)]
    {
        let subject = pod("shop", account, uid);
        assert_eq!(
            matches!(verify(&trust, &chain(&ca, &subject)), Err(Distrust::Revoked(_))),
            is_revoked
        );
        assert!(verify(&trust, &chain(&other, &subject)).is_ok());
    }
}
