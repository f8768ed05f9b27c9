//! The proxy's side of the plane's control port. Every part retries for ever, with jitter.

mod discovery;
mod identity;
mod reports;

use std::{fs, path::Path, pin::pin, sync::Arc, time::Duration};

use borough_api::{channel, text};
use borough_config::{TrustDomain, TrustRecord};
use borough_pki::{Credential, Trust, tls::Keyring};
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

/// The plane, as the mounted trust ConfigMap describes it.
#[derive(Clone, PartialEq)]
struct Plane {
    address: Arc<str>,
    trust_domain: TrustDomain,
    trust: Trust,
}

/// Returns once `drained` has fired and the plane holds the last report.
pub(crate) async fn run(
    config: &Config,
    mesh: &Mesh,
    capture: &Capture,
    drained: &CancellationToken,
) {
    let mut retry = Retry::new("waiting for the trust ConfigMap");
    let first = loop {
        match Plane::read(&config.plane_address, &config.trust_dir) {
            Ok(plane) => break plane,
            Err(error) => retry.after(error).await,
        }
    };
    let plane = watch::Sender::new(first);
    let certified = Notify::new();
    tokio::select! {
        never = follow_trust(config, &plane) => never,
        never = identity::keep_certified(&config.token_file, plane.subscribe(), &mesh.keyring, &certified) => never,
        () = stay_connected(plane.subscribe(), &certified, mesh, capture, drained) => {}
    }
}

/// A plane that was installed anew has other roots, and the kubelet brings them.
async fn follow_trust(config: &Config, plane: &watch::Sender<Plane>) -> ! {
    loop {
        tokio::time::sleep(TRUST_POLL_INTERVAL).await;
        if let Ok(now) = Plane::read(&config.plane_address, &config.trust_dir)
            && now != *plane.borrow()
        {
            tracing::info!("the trust ConfigMap has new roots");
            plane.send_replace(now);
        }
    }
}

async fn stay_connected(
    plane: watch::Receiver<Plane>,
    certified: &Notify,
    mesh: &Mesh,
    capture: &Capture,
    drained: &CancellationToken,
) {
    certified.notified().await;
    let (mut backlog, mut retry) = (Backlog::new(), Retry::new("no connection to the plane"));
    loop {
        let channel = plane.borrow().channel(mesh.keyring.credential.load_full());
        let mut following = pin!(discovery::follow(channel.clone(), mesh, capture));
        let failure = tokio::select! {
            Err(failure) = &mut following => failure,
            ended = reports::send(channel, &mut backlog, &mesh.observer, capture, drained) => match ended {
                Ok(()) => return,
                Err(failure) => {
                    let _ = tokio::time::timeout(LAST_WORD_TIME_LIMIT, following).await;
                    failure
                }
            },
        };
        mesh.note_plane_lost();
        mesh.observer.taps.replace(Vec::new());
        backlog.add(mesh.observer.stats.harvest(false));
        retry.after(failure).await;
    }
}

impl Plane {
    fn read(address: &str, trust_dir: &Path) -> Result<Self, Failure> {
        let record = TrustRecord::read(|key| fs::read_to_string(trust_dir.join(key)).ok())?;
        Ok(Self {
            address: address.into(),
            trust: Trust::of_record(&record, [])?,
            trust_domain: record.trust_domain,
        })
    }

    fn channel(&self, credential: Option<Arc<Credential>>) -> Channel {
        let (keyring, address) = (Keyring::anonymous(self.trust.clone()), self.address.clone());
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
