use super::*;

fn file(name: &str) -> String {
    std::fs::read_to_string(format!("{}/src/tests/corporate/{name}", env!("CARGO_MANIFEST_DIR")))
        .unwrap()
}

fn read(certificates: &str, key: &str) -> Result<Intermediate, ImportError> {
    Intermediate::read(certificates, key, &settings().trust_domain, SystemTime::now())
}

fn imported(name: &str) -> Authority {
    let intermediate = read(&file(&format!("{name}.crt")), &file(&format!("{name}.pkcs8.key")));
    Authority::with_intermediate(settings().trust_domain, &intermediate.unwrap())
}

fn import(name: &str) -> AdminCommand {
    AdminCommand::Import {
        certificates: file(&format!("{name}.crt")),
        key: file(&format!("{name}.pkcs8.key")),
    }
}

#[test]
fn a_key_loads_in_every_encoding_and_however_its_file_was_saved() {
    assert!(file("p256.sec1.key").contains("EC PARAMETERS"));
    for key in ["p256.sec1", "p256.pkcs8", "p384.sec1", "p384.pkcs8", "rsa.pkcs1", "rsa.pkcs8"] {
        let own = file(&format!("{}.crt", key.split('.').next().unwrap()));
        let key = file(&format!("{key}.key"));
        let root = file("root.crt");
        let bundle =
            format!("Bag Attributes\n    localKeyID: 01\n{key}subject=CN = x\n{root}\n{own}{root}");
        let windows = bundle.replace('\n', "\r\n");
        for (certificates, key) in
            [(&format!("{own}{root}"), &key), (&bundle, &bundle), (&windows, &windows)]
        {
            let intermediate = read(certificates, key).unwrap();
            assert_eq!(intermediate.to_pem().0, format!("{own}{root}"));
            let ca = Authority::with_intermediate(settings().trust_domain, &intermediate);
            let ca = Authority::from_stored(&ca.to_stored()).unwrap();
            assert!(accepts(&trusting(&ca, "shop"), &ca, SystemTime::now()));
        }
    }
}

#[test]
fn what_cannot_be_an_issuer_is_refused_with_its_cause() {
    let [own, key] = ["p256.crt", "p256.pkcs8.key"].map(file);
    let made = |algorithm, is_ca| {
        let key = rcgen::KeyPair::generate_for(algorithm).unwrap();
        let mut params = rcgen::CertificateParams::default();
        params.is_ca = is_ca;
        (params.self_signed(&key).unwrap().pem(), key.serialize_pem())
    };
    let p256 = &rcgen::PKCS_ECDSA_P256_SHA256;
    let ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    for ((certificates, key), cause) in [
        ((own.clone(), file("encrypted.pkcs8.key")), "is encrypted"),
        ((own.clone(), file("encrypted.sec1.key")), "is encrypted"),
        ((own.clone(), file("rsa.pkcs8.key")), "does not match"),
        ((own.clone(), own.clone()), "exactly one private key"),
        ((own.clone(), key.repeat(2)), "exactly one private key"),
        ((own.clone(), key.replace('M', "A")), "key is damaged"),
        ((key.clone(), key.clone()), "no certificate"),
        ((own.replace("MII", "AII"), key.clone()), "certificate is damaged"),
        ((own.repeat(1000), key.clone()), "more than 256 KiB"),
        ((file("constrained.crt"), key.clone()), "name constraints"),
        (made(p256, rcgen::IsCa::NoCa), "not a CA's"),
        (made(p256, ca), "keyCertSign"),
        (made(&rcgen::PKCS_ED25519, ca), "not P-256, P-384 or RSA"),
    ] {
        let error = read(&certificates, &key).err().unwrap().to_string();
        assert!(error.contains(cause), "{cause}: {error}");
    }
    let at = |time| Intermediate::read(&own, &key, &settings().trust_domain, time).err();
    assert!(matches!(at(imported("p256").root_expiry()), Some(ImportError::Expired(..))));
    assert!(matches!(at(SystemTime::UNIX_EPOCH), Some(ImportError::Early(..))));
}

#[test]
fn another_intermediate_of_the_same_corporate_root_cannot_sign_our_identities() {
    let ours = imported("p256");
    let sibling = imported("rsa");
    let mut forged = chain(&sibling, &pod("shop", "web", "u1"));
    forged.extend(sibling.roots());
    let intermediate =
        read(&(file("p256.crt") + &file("root.crt")), &file("p256.pkcs8.key")).unwrap();
    assert_eq!(
        Authority::with_intermediate(settings().trust_domain, &intermediate).roots(),
        ours.roots()
    );
    let refusal = trusting(&ours, "shop").verify(&forged, Side::Client, SystemTime::now());
    assert!(matches!(refusal, Err(Distrust::Chain(..))));
}

#[test]
fn each_root_vouches_for_the_next_into_a_pki_within_it_and_out_of_it() {
    let mut ca = authority("a.borough");
    let now = SystemTime::now();
    let mut earlier = vec![trusting(&ca, "shop")];
    for order in [
        import("rsa"),
        import("p384"),
        import("p256"),
        AdminCommand::Rotate { force: false, own_root: true },
    ] {
        ca = settled(ordered(&ca, order, now).unwrap(), &[], now);
        earlier.push(trusting(&ca, "shop"));
        assert!(ca.roots().len() == 1 && earlier.iter().all(|trust| accepts(trust, &ca, now)));
    }
}

#[test]
fn an_imported_ca_is_never_left_unasked_and_warns_early() {
    let ca = imported("p256");
    let day = 24 * HOUR;
    for order in [AdminCommand::Rotate { force: true, own_root: false }, AdminCommand::RotateIssuer]
    {
        assert!(matches!(ordered(&ca, order, SystemTime::now()), Err(CommandError::Imported)));
    }
    let expiry = ca.root_expiry();
    assert_eq!(settled(ca.clone(), &[], expiry - HOUR).roots(), ca.roots());
    let failures = |now| {
        Vec::from_iter(ca.concerns(&settings(), now).iter().map(|concern| concern.is_failure))
    };
    assert_eq!(
        [expiry - 91 * day, expiry - 89 * day, expiry].map(failures),
        [vec![], vec![false], vec![true]]
    );
}

#[test]
fn a_key_that_was_declared_compromised_comes_back_by_no_way() {
    let old = imported("p256");
    let now = SystemTime::now();
    let ca = ordered(&old, AdminCommand::Compromised, now).unwrap();
    let restore =
        AdminCommand::Restore { ca: String::from_utf8(old.to_stored()).unwrap(), replace: true };
    for order in [import("p256"), restore] {
        assert!(matches!(ordered(&ca, order, now), Err(CommandError::Disowned)));
    }
    let following = Settings { issuer_secret: "issuer".parse().ok(), ..settings() };
    let ca = settled(ca, &[], now);
    let followed = read(&file("p256.crt"), &file("p256.sec1.key")).unwrap();
    assert!(ca.advance(&following, Some(&followed), Some(&[]), now).unwrap().is_none());
}

#[test]
fn an_intermediate_at_the_end_of_its_life_is_neither_imported_nor_followed() {
    let followed = read(&file("p256.crt"), &file("p256.sec1.key")).unwrap();
    let expiry = imported("p256").root_expiry();
    let ca = settled(
        Authority::generate(settings().trust_domain, expiry - HOUR).unwrap(),
        &[],
        expiry - HOUR,
    );
    assert!(matches!(ordered(&ca, import("p256"), expiry - HOUR), Err(CommandError::Fleeting)));
    let following = Settings { issuer_secret: "issuer".parse().ok(), ..settings() };
    let step = |now| ca.advance(&following, Some(&followed), Some(&[]), now).unwrap();
    assert!(step(expiry - HOUR).is_some() && step(expiry).is_none());
}
