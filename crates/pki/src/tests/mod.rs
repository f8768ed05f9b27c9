mod handshakes;
mod issuing;
mod model;
mod roots;
mod storage;
mod verifying;

use std::time::{Duration, SystemTime};

use crate::*;

const HOUR: Duration = Duration::from_secs(3600);

fn authority(domain: &str) -> Authority {
    Authority::generate(domain.parse().unwrap(), SystemTime::now()).unwrap()
}

fn pod(namespace: &str, account: &str, uid: &str) -> Subject {
    Subject::Pod {
        namespace: namespace.parse().unwrap(),
        account: account.parse().unwrap(),
        uid: uid.parse().unwrap(),
    }
}

fn trusting(ca: &Authority, namespace: &str) -> Trust {
    let namespaces = [namespace.parse().unwrap()];
    Trust::default().with_domain(ca.trust_domain().clone(), &ca.roots(), namespaces).unwrap()
}

fn chain(ca: &Authority, subject: &Subject) -> Vec<CertificateDer<'static>> {
    ca.issue(subject, PendingKey::generate().unwrap().csr(), HOUR, SystemTime::now()).unwrap()
}
