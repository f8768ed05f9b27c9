//! Gets the proxy's certificate, and renews it with a new key each time.

use std::{
    fs,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_api::{
    Token,
    v1::{CertifyRequest, identity_service_client::IdentityServiceClient},
};
use borough_config::RENEW_NOW;
use borough_pki::{Credential, PendingKey, tls::Keyring};

use super::{Failure, Plane, Retry, Shared};

pub(super) const CALL_TIME_LIMIT: Duration = Duration::from_secs(15);
/// A certificate that the plane refuses is kept at least this long, so that refusals cause no storm
/// of requests.
const MIN_CERTIFICATE_USE: Duration = Duration::from_secs(10);
/// All proxies hear of a new root at the same time, so their requests are spread over this long.
const ROTATION_SPREAD: Duration = Duration::from_secs(2);
/// Timers stand still while a VM is suspended, and the wall clock does not.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(10);

pub(super) async fn keep_certified(token_file: &Path, shared: &Shared, keyring: &Keyring) -> ! {
    let mut plane = shared.plane.subscribe();
    loop {
        let mut retry = Retry::new("cannot get a certificate");
        let (credential, root) = loop {
            let current = plane.borrow_and_update().clone();
            match certify(token_file, &current).await {
                Ok((credential, root)) => break (Arc::new(credential), root),
                Err(failure) => retry.after(failure).await,
            }
        };
        tracing::info!(identity = %credential.holder().id, "got a certificate");
        keyring.credential.store(Some(credential.clone()));
        shared.trust_report.lock().signed_under.clone_from(&root);
        shared.plane.send_if_modified(|plane| {
            let was_asked = plane.signing_root == RENEW_NOW;
            if was_asked {
                plane.signing_root.clear();
            }
            was_asked
        });
        shared.certified.notify_one();
        let is_void = |plane: &Plane| {
            plane.signing_root == RENEW_NOW
                || !credential.is_valid(&plane.trust(), SystemTime::now())
        };
        let is_outdated = |plane: &Plane| !["", &root].contains(&plane.signing_root.as_str());
        let turned_down = async {
            tokio::time::sleep(MIN_CERTIFICATE_USE).await;
            shared.turned_down.notified().await;
        };
        let superseded = async {
            drop(plane.wait_for(|plane| is_void(plane) || is_outdated(plane)).await);
            if !is_void(&plane.borrow()) {
                rotation_pause().await;
            }
        };
        tokio::select! {
            () = wall_clock_reaches(credential.renewal_time(fastrand::f64()), SystemTime::now) => {}
            () = superseded => {}
            () = turned_down => {}
        }
    }
}

/// Returns the new credential, and the fingerprint of the root that it is signed under.
async fn certify(token_file: &Path, plane: &Plane) -> Result<(Credential, String), Failure> {
    // The token is read each time, as the kubelet replaces it.
    let unreadable =
        |cause: String| format!("cannot read a token from {}: {cause}", token_file.display());
    let token = fs::read_to_string(token_file).map_err(|error| unreadable(error.to_string()))?;
    let token = Token::new(&token).ok_or_else(|| unreadable("it holds none".into()))?;

    let key = PendingKey::generate()?;
    // The call has no client certificate, since an expired one would fail the handshake.
    let mut client = IdentityServiceClient::new(plane.channel(None));
    let call = client.certify(token.request(CertifyRequest { csr: key.csr().to_vec() }));
    let answer = tokio::time::timeout(CALL_TIME_LIMIT, call).await??.into_inner();
    let chain = answer.chain.into_iter().map(Into::into).collect();
    Ok((key.certified(chain, &plane.trust(), SystemTime::now())?, answer.root))
}

pub(super) async fn rotation_pause() {
    tokio::time::sleep(ROTATION_SPREAD.mul_f64(0.1 + 0.9 * fastrand::f64())).await;
}

pub(super) async fn wall_clock_reaches(time: SystemTime, now: impl Fn() -> SystemTime) {
    while let Ok(left) = time.duration_since(now())
        && !left.is_zero()
    {
        tokio::time::sleep(left.min(CLOCK_CHECK_INTERVAL)).await;
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn renewal_starts_within_a_minute_of_the_wall_clock_jumping_past_its_time() {
        let started = Instant::now();
        let hour = Duration::from_secs(3600);
        let wall_clock = || {
            let jump = if started.elapsed() > hour { 20 * hour } else { Duration::ZERO };
            SystemTime::UNIX_EPOCH + started.elapsed() + jump
        };
        wall_clock_reaches(SystemTime::UNIX_EPOCH + 12 * hour, wall_clock).await;
        assert!((hour..hour + Duration::from_secs(60)).contains(&started.elapsed()));
    }
}
