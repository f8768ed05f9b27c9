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
use borough_pki::{Credential, PendingKey};
use tokio::sync::watch;

use super::{Failure, Plane, Retry, Signals};
use crate::Mesh;

const CALL_TIME_LIMIT: Duration = Duration::from_secs(15);
/// A new certificate that is turned down too is not replaced at once.
const LEAST_USE: Duration = Duration::from_secs(10);
/// All proxies hear of a new root at once, and need not ask at once.
const ROTATION_SPREAD: Duration = Duration::from_secs(2);
/// Timers stand still while a VM is suspended, and the wall clock does not.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(10);

pub(super) async fn keep_certified(
    token_file: &Path,
    mut plane: watch::Receiver<Plane>,
    mesh: &Mesh,
    signals: &Signals,
) -> ! {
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
        mesh.keyring.credential.store(Some(credential.clone()));
        mesh.held.lock().signed_under.clone_from(&root);
        signals.certified.notify_one();
        let is_void = |plane: &Plane| !credential.is_valid(&plane.trust(), SystemTime::now());
        let is_outdated = |plane: &Plane| !["", &root].contains(&plane.signing_root.as_str());
        let turned_down = async {
            tokio::time::sleep(LEAST_USE).await;
            signals.turned_down.notified().await;
        };
        let superseded = async {
            drop(plane.wait_for(|plane| is_void(plane) || is_outdated(plane)).await);
            if !is_void(&plane.borrow()) {
                tokio::time::sleep(ROTATION_SPREAD.mul_f64(0.1 + 0.9 * fastrand::f64())).await;
            }
        };
        tokio::select! {
            () = wall_clock_reaches(credential.renewal_time(fastrand::f64()), SystemTime::now) => {}
            () = superseded => {}
            () = turned_down => {}
        }
    }
}

/// With the fingerprint of its root.
async fn certify(token_file: &Path, plane: &Plane) -> Result<(Credential, String), Failure> {
    // Read each time: the kubelet replaces it.
    let unreadable =
        |cause: String| format!("cannot read a token from {}: {cause}", token_file.display());
    let token = fs::read_to_string(token_file).map_err(|error| unreadable(error.to_string()))?;
    let token = Token::new(&token).ok_or_else(|| unreadable("it holds none".into()))?;

    let key = PendingKey::generate()?;
    // With no client certificate, since an expired one would fail the handshake.
    let mut client = IdentityServiceClient::new(plane.channel(None));
    let call = client.certify(token.request(CertifyRequest { csr: key.csr().to_vec() }));
    let answer = tokio::time::timeout(CALL_TIME_LIMIT, call).await??.into_inner();
    let chain = answer.chain.into_iter().map(Into::into).collect();
    Ok((key.certified(chain, &plane.trust(), SystemTime::now())?, answer.root))
}

async fn wall_clock_reaches(time: SystemTime, now: impl Fn() -> SystemTime) {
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
        let (started, hour) = (Instant::now(), Duration::from_secs(3600));
        let wall_clock = || {
            let jump = if started.elapsed() > hour { 20 * hour } else { Duration::ZERO };
            SystemTime::UNIX_EPOCH + started.elapsed() + jump
        };
        wall_clock_reaches(SystemTime::UNIX_EPOCH + 12 * hour, wall_clock).await;
        assert!((hour..hour + Duration::from_secs(60)).contains(&started.elapsed()));
    }
}
