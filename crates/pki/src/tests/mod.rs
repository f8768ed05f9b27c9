mod gateways;
mod handshakes;
mod importing;
mod issuing;
mod key_exchange;
mod model;
mod roots;
mod rotating;
mod storage;
mod verifying;

use std::time::{Duration, SystemTime};

use borough_config::Lifetimes;
use serde_json::Value;

use crate::{ca::*, *};

const HOUR: Duration = Duration::from_secs(3600);

fn authority(domain: &str) -> Authority {
    Authority::generate(domain.parse().unwrap(), SystemTime::now()).unwrap()
}

fn pod(namespace: &str, account: &str, uid: &str) -> Subject {
    Subject::Pod {
        namespace: namespace.parse().unwrap(),
        account: account.parse().unwrap(),
        uid: uid.parse().unwrap(),
        epoch: None,
    }
}

fn trusting(ca: &Authority, namespace: &str) -> Trust {
    let namespaces = [namespace.parse().unwrap()];
    Trust::default().with_domain(ca.trust_domain().clone(), &ca.roots(), namespaces).unwrap()
}

fn chain(ca: &Authority, subject: &Subject) -> Vec<CertificateDer<'static>> {
    ca.issue(subject, PendingKey::generate().unwrap().csr(), HOUR, SystemTime::now()).unwrap()
}

fn settings() -> Settings {
    let plane = "shop/main".parse().unwrap();
    let trust_domain = "a.borough".parse().unwrap();
    Settings { plane, trust_domain, lifetimes: Lifetimes::DEFAULT, issuer_secret: None }
}

fn document(ca: &Authority) -> Value {
    serde_json::from_slice(&ca.to_stored()).unwrap()
}

fn key_of(ca: &Authority, role: &str) -> rcgen::KeyPair {
    rcgen::KeyPair::from_pem(document(ca)[role]["key"].as_str().unwrap()).unwrap()
}

fn ordered(
    ca: &Authority,
    order: AdminCommand,
    now: SystemTime,
) -> Result<Authority, CommandError> {
    order.carry_out("id", Some(ca), true, &settings(), now)
}

/// Takes every step that is due, through the stored form as a plane that crashes each time would.
fn settled(mut ca: Authority, acks: &[AckStatus], now: SystemTime) -> Authority {
    while let Some((next, _)) = ca.advance(&settings(), None, Some(acks), now).unwrap() {
        ca = Authority::from_stored(&next.to_stored()).unwrap();
    }
    ca
}

fn accepts(trust: &Trust, ca: &Authority, now: SystemTime) -> bool {
    let chain =
        ca.issue(&pod("shop", "web", "u1"), PendingKey::generate().unwrap().csr(), HOUR, now);
    trust.verify(&chain.unwrap(), Side::Client, now).is_ok()
}

/// What its admin can make of a CA: one that signs any name.
fn renamed(ca: &Authority, domain: &str) -> Authority {
    let mut document = document(ca);
    document["trustDomain"] = domain.into();
    Authority::from_stored(document.to_string().as_bytes()).unwrap()
}
