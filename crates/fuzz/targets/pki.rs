//! The stored CA, orders, imported keys, JWT keys, CSRs and leaves.

use std::{sync::LazyLock, time::Duration};

use borough_config::{JwtIssuer, Lifetimes};
use borough_pki::{
    Authority, PendingKey, Roots, Side, Subject, Trust,
    ca::{AdminCommand, Intermediate, Settings},
    jwt::{JwtKey, oidc::Jwks},
};

use super::now;

const STORED: &[u8] = include_bytes!("../../pki/src/tests/ca-v2.json");
const CORPORATE: &str = concat!(
    include_str!("../../pki/src/tests/corporate/p256.crt"),
    include_str!("../../pki/src/tests/corporate/p256.sec1.key"),
);
/// The key is the curve's generator.
const JWKS: &[u8] = br#"{"keys": [{"use": "sig", "kty": "EC", "kid": "g", "crv": "P-256",
    "x": "axfR8uEsQkf4vOblY6RA8ncDfYEt6zOg9KE5RdiYwpY", "y": "T-NC4v4af5uO5-tKfA-eFivOM1drMV7Oy7ZAaDe_UfU"}]}"#;
const HOUR: Duration = Duration::from_secs(3600);

static CA: LazyLock<Authority> = LazyLock::new(|| Authority::from_stored(STORED).unwrap());

pub fn seeds() -> Vec<Vec<u8>> {
    let key = PendingKey::generate().unwrap();
    let leaf = CA.issue(&subject(), key.csr(), HOUR, now()).unwrap().remove(0);
    let order = AdminCommand::Rotate { force: true, own_root: true }.to_bytes();
    super::owned(&[STORED, CORPORATE.as_bytes(), key.csr(), &leaf, &CA.roots()[0], &order, JWKS])
}

pub fn run(input: &[u8]) -> bool {
    let domain = CA.trust_domain();
    let text = String::from_utf8_lossy(input);
    let settings = Settings {
        plane: "a/main".parse().unwrap(),
        trust_domain: domain.clone(),
        lifetimes: Lifetimes::DEFAULT,
        issuer_secret: None,
        jwt_issuer: None,
    };
    let stored = Authority::from_stored(input).inspect(|ca| {
        assert!(Authority::from_stored(&ca.to_stored()).unwrap().to_stored() == ca.to_stored());
        let _ = ca.advance(&settings, None, Some(&[]), now());
    });
    let order = AdminCommand::from_bytes(input)
        .map(|order| order.carry_out("id", Some(&CA), true, &settings, now()));
    let trust = Trust::default().with_domain(domain.clone(), &CA.roots(), ["a".parse().unwrap()]);
    let trust = trust.unwrap();
    // Whatever a CSR asks for, and whatever a leaf says, the CA has signed one name only.
    let is_trusted = |chain: &[_]| {
        let peer = trust.verify(chain, Side::Client, now());
        peer.inspect(|peer| assert!(peer.id.to_string().ends_with("/ns/a/sa/web"))).is_ok()
    };
    static ISSUERS: LazyLock<Vec<borough_pki::CertificateDer>> = LazyLock::new(|| {
        CA.issue(&subject(), PendingKey::generate().unwrap().csr(), HOUR, now())
            .unwrap()
            .split_off(1)
    });
    let issued =
        CA.issue(&subject(), input, HOUR, now()).inspect(|chain| assert!(is_trusted(chain)));
    let jwks = serde_json::from_slice::<Jwks>(input).inspect(|jwks| {
        let written = serde_json::to_vec(jwks).unwrap();
        assert_eq!(serde_json::from_slice::<Jwks>(&written).unwrap(), *jwks);
    });
    [
        jwks.is_ok(),
        JwtKey::new("id", input).is_some(),
        text.parse::<JwtIssuer>().is_ok_and(|issuer| text.ends_with(issuer.path())),
        stored.is_ok(),
        order.is_ok(),
        issued.is_ok(),
        is_trusted(&[&[input.to_vec().into()], &ISSUERS[..]].concat()),
        Roots::new(domain, Roots::FIRST_SEQUENCE, [input.to_vec()]).is_ok(),
        Intermediate::read(&text, &text, domain, now()).is_ok(),
    ]
    .contains(&true)
}

fn subject() -> Subject {
    let namespace = "a".parse();
    let account = "web".parse();
    let uid = "u".parse();
    Subject::Pod {
        namespace: namespace.unwrap(),
        account: account.unwrap(),
        uid: uid.unwrap(),
        epoch: None,
    }
}
