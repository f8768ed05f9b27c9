//! Gets a shared dashboard's certificate from the plane, and renews it with a new key each time.

use std::{
    error::Error,
    fs,
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_api::{
    Token, channel, text,
    v1::{CertifyRequest, identity_service_client::IdentityServiceClient},
};
use borough_config::{PlaneRef, Role, TrustRecord};
use borough_pki::{CertificateDer, Credential, PendingKey, Trust, tls::Keyring};
use tokio::time::{sleep, timeout};
use tokio_rustls::rustls::{
    client::verify_server_name, pki_types::ServerName, server::ParsedCertificate,
};

use crate::shared::SharedConfig;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
const CALL_TIME_LIMIT: Duration = Duration::from_secs(15);

type Failure = Box<dyn Error + Send + Sync>;

/// A certificate is kept until another has come, so the dashboard goes on while the plane is away.
pub async fn keep_certified(config: &SharedConfig, keyring: &Keyring) -> ! {
    let mut certified_under = None;
    let mut pause = CHECK_INTERVAL;
    let mut logged = String::new();
    loop {
        match renew_if_due(config, keyring, &mut certified_under).await {
            Ok(()) => {
                pause = CHECK_INTERVAL;
                logged.clear();
            }
            Err(failure) => {
                pause = LONGEST_PAUSE.min(2 * pause);
                let cause = text::printable(&text::root_cause(&*failure));
                if cause != logged {
                    tracing::warn!("cannot get a certificate: {cause}; trying again");
                    logged = cause;
                }
            }
        }
        sleep(pause).await;
    }
}

/// Any change of the roots is a reason to renew, since a login proxy may soon hold only the new ones.
async fn renew_if_due(
    config: &SharedConfig,
    keyring: &Keyring,
    certified_under: &mut Option<TrustRecord>,
) -> Result<(), Failure> {
    let record = config.read_trust()?;
    let renewal_time = keyring.credential.load().as_ref().map(|own| own.renewal_time(0.0));
    let is_fresh = renewal_time.is_some_and(|time| SystemTime::now() < time);
    if is_fresh && certified_under.as_ref() == Some(&record) {
        return Ok(());
    }
    keyring.credential.store(Some(Arc::new(certify(config, &record).await?)));
    *certified_under = Some(record);
    tracing::info!("got a certificate");
    Ok(())
}

async fn certify(config: &SharedConfig, record: &TrustRecord) -> Result<Credential, Failure> {
    // The token is read each time, as the kubelet replaces it.
    let file = config.token_file.display();
    let token = fs::read_to_string(&config.token_file)
        .map_err(|error| format!("cannot read a token from {file}: {error}"))?;
    let token = Token::new(&token).ok_or_else(|| format!("{file} holds no token"))?;

    let trust = Trust::of_record(record, [])?.with_every_namespace_of(&record.trust_domain);
    let address: Arc<str> = config.control_address.as_str().into();
    let dial = move || channel::dial_tcp(address.clone());
    let plane =
        channel::to_plane(&Keyring::anonymous(trust.clone()), record.trust_domain.clone(), dial);

    let key = PendingKey::generate()?;
    let request = token.request(CertifyRequest { csr: key.csr().to_vec() });
    let mut client = IdentityServiceClient::new(plane);
    let answer = timeout(CALL_TIME_LIMIT, client.certify(request)).await??.into_inner();
    let chain = Vec::from_iter(answer.chain.into_iter().map(CertificateDer::from));
    check_name(chain.first().ok_or("the plane sent no certificate")?, &config.plane)?;
    Ok(key.certified(chain, &trust, SystemTime::now())?)
}

/// During an upgrade a replica of the last release may answer, and its certificates have no DNS name.
/// A dashboard that took one would be ready, while no login proxy could verify it.
fn check_name(leaf: &CertificateDer<'_>, plane: &PlaneRef) -> Result<(), Failure> {
    let host = format!("{}.{}.svc", plane.dashboard_name(), plane.namespace);
    let name = ServerName::try_from(host.as_str())?;
    if verify_server_name(&ParsedCertificate::try_from(leaf)?, &name).is_ok() {
        return Ok(());
    }
    let account = plane.object_name(Role::Dashboard);
    let cause = format!(
        "the plane sent one that is not for {host}. The plane must be of this release, and this pod must run as {account}"
    );
    Err(cause.into())
}

#[cfg(test)]
mod tests {
    use borough_pki::{Authority, Subject};

    use super::*;

    #[test]
    fn a_certificate_without_the_name_of_the_dashboards_service_is_not_taken() {
        let now = SystemTime::now();
        let ca = Authority::generate("main.shop.borough".parse().unwrap(), now).unwrap();
        let key = PendingKey::generate().unwrap();
        let is_taken = |dns_names: &[&str]| {
            let subject = Subject::Dashboard {
                namespace: "shop".parse().unwrap(),
                account: "borough.shop.main.dashboard".parse().unwrap(),
                uid: "a".parse().unwrap(),
                dns_names: dns_names.iter().map(|name| name.to_string()).collect(),
            };
            let chain = ca.issue(&subject, key.csr(), Duration::from_secs(3600), now).unwrap();
            check_name(&chain[0], &"shop/main".parse().unwrap()).is_ok()
        };
        assert!(is_taken(&["borough-main-dashboard.shop.svc"]));
        assert!(!is_taken(&[]));
    }
}
