//! The proxy's side of the plane's control port. Every part retries for ever, with jitter.

mod discovery;
mod identity;
mod reports;

use std::{fs, path::Path, pin::pin, sync::Arc, time::Duration};

use borough_api::{channel, text};
use borough_config::{TrustDomain, TrustRecord};
use borough_pki::{Credential, RootSet, Trust, TrustAnchors, tls::Keyring};
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;

use self::reports::Backlog;
use crate::{Config, Mesh, capture::Capture};

type Failure = Box<dyn std::error::Error + Send + Sync>;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(4);
/// When a namespace leaves, the reports can end before discovery has said so.
const LAST_WORD_TIME_LIMIT: Duration = Duration::from_secs(1);
const TRUST_POLL_INTERVAL: Duration = Duration::from_secs(5);
const DISOWNED: &str = "the roots that verified it count no longer";

/// The plane, as the mounted trust ConfigMap and its own word describe it.
#[derive(Clone, PartialEq)]
struct Plane {
    address: Arc<str>,
    trust_domain: TrustDomain,
    anchoring: TrustAnchors,
    /// The fingerprint of the root that it signs under. Empty until it has said.
    signing_root: String,
}

#[derive(Default)]
struct Signals {
    certified: Notify,
    /// The plane refused the certificate, as it does one whose root was retired meanwhile.
    turned_down: Notify,
}

/// Returns once `drained` has fired and the plane holds the last report.
pub(crate) async fn run(
    config: &Config,
    mesh: &Mesh,
    capture: &Capture,
    drained: &CancellationToken,
) {
    let mut retry = Retry::new("waiting for the trust ConfigMap");
    let (trust_domain, roots) = loop {
        match read_mounted(&config.trust_dir) {
            Ok(mounted) => break mounted,
            Err(error) => retry.after(error).await,
        }
    };
    let plane = watch::Sender::new(Plane {
        address: config.plane_address.as_str().into(),
        trust_domain,
        anchoring: TrustAnchors::new(roots),
        signing_root: String::new(),
    });
    let signals = Signals::default();
    tokio::select! {
        never = follow_trust(config, &plane, mesh) => never,
        never = identity::keep_certified(&config.token_file, plane.subscribe(), mesh, &signals) => never,
        () = stay_connected(&plane, &signals, mesh, capture, drained) => {}
    }
}

async fn follow_trust(config: &Config, plane: &watch::Sender<Plane>, mesh: &Mesh) -> ! {
    loop {
        tokio::time::sleep(TRUST_POLL_INTERVAL).await;
        let Ok((trust_domain, roots)) = read_mounted(&config.trust_dir) else { continue };
        let mut next = Plane { trust_domain, ..plane.borrow().clone() };
        if next.anchoring.update_from_config_map(roots) {
            tracing::warn!(
                "the plane's roots were replaced; trusting nobody until it answers under the new ones"
            );
            next.signing_root.clear();
            mesh.held.lock().roots.clear();
            mesh.keyring.trust.store(Arc::default());
            mesh.review_admissions();
        }
        if next != *plane.borrow() {
            plane.send_replace(next);
        }
    }
}

async fn stay_connected(
    plane: &watch::Sender<Plane>,
    signals: &Signals,
    mesh: &Mesh,
    capture: &Capture,
    drained: &CancellationToken,
) {
    signals.certified.notified().await;
    let (mut backlog, mut retry) = (Backlog::new(), Retry::new("no connection to the plane"));
    loop {
        let mut changes = plane.subscribe();
        let current = changes.borrow().clone();
        let (channel, grounds) = (
            current.channel(mesh.keyring.credential.load_full()),
            current.anchoring.verified_roots(),
        );
        let mut following =
            pin!(discovery::follow(channel.clone(), plane, &grounds, mesh, capture));
        let disowned =
            async { drop(changes.wait_for(|plane| !plane.anchoring.still_trusts(&grounds)).await) };
        let failure = tokio::select! {
            Err(failure) = &mut following => failure,
            () = disowned => DISOWNED.into(),
            ended = reports::send(channel, &mut backlog, mesh, capture, drained) => match ended {
                Ok(()) => return,
                Err(failure) => {
                    let _ = tokio::time::timeout(LAST_WORD_TIME_LIMIT, following).await;
                    failure
                }
            },
        };
        if channel::is_turned_down(&*failure) {
            signals.turned_down.notify_waiters();
        }
        mesh.note_plane_lost();
        mesh.observer.taps.replace(Vec::new());
        backlog.add(mesh.observer.stats.harvest(false));
        retry.after(failure).await;
    }
}

fn read_mounted(trust_dir: &Path) -> Result<(TrustDomain, RootSet), Failure> {
    let record = TrustRecord::read(|key| fs::read_to_string(trust_dir.join(key)).ok())?;
    let roots = RootSet::of_record(&record)?;
    roots.trust(&record.trust_domain, [])?;
    Ok((record.trust_domain, roots))
}

impl Plane {
    fn trust(&self) -> Trust {
        self.anchoring.in_force().trust(&self.trust_domain, []).unwrap_or_default()
    }

    fn channel(&self, credential: Option<Arc<Credential>>) -> Channel {
        let (keyring, address) = (Keyring::anonymous(self.trust()), self.address.clone());
        keyring.credential.store(credential);
        channel::to_plane(&keyring, self.trust_domain.clone(), move || {
            channel::dial_tcp(address.clone())
        })
    }
}

/// Growing pauses between attempts, and one log line for each new cause.
struct Retry {
    what: &'static str,
    pause: Duration,
    last_cause: String,
    last_attempt: Instant,
}

impl Retry {
    fn new(what: &'static str) -> Self {
        Self { what, pause: FIRST_RETRY, last_cause: String::new(), last_attempt: Instant::now() }
    }

    async fn after(&mut self, failure: Failure) {
        if self.last_attempt.elapsed() > 4 * LAST_RETRY {
            *self = Self::new(self.what);
        }
        let cause = text::printable(&text::root_cause(&*failure));
        if cause != self.last_cause {
            tracing::warn!(%cause, "{}", self.what);
            self.last_cause = cause;
        }
        tokio::time::sleep(self.pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        (self.pause, self.last_attempt) = (LAST_RETRY.min(self.pause.mul_f64(1.5)), Instant::now());
    }
}
