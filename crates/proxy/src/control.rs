//! The proxy's side of the plane's control port. Every part retries for ever, with jitter.

pub(crate) mod discovery;
pub(crate) mod gateway;
mod identity;
mod reports;
mod svids;

use std::{error::Error, fs, path::Path, pin::pin, sync::Arc, time::Duration};

use arc_swap::ArcSwapOption;
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use borough_api::{channel, text, v1::TrustReport};
use borough_config::{TrustDomain, TrustRecord};
use borough_pki::{Credential, RootSet, Trust, TrustAnchors, tls::Keyring};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;

use self::reports::Backlog;
use crate::{
    admission::Admissions,
    authz::Authorizer,
    capture::Capture,
    metrics::Metrics,
    view::{Outage, Received, View},
    workload_api,
};

type Failure = Box<dyn Error + Send + Sync>;

/// Jitter makes each pause up to twice as long, so they go from 50 ms to at most 4 s.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_secs(2))
    .with_factor(1.5)
    .with_jitter()
    .without_max_times();
/// An attempt that lasted this long had succeeded, so the pauses start anew.
const BACKOFF_RESET: Duration = Duration::from_secs(16);
/// Calls can shorten a pause to this, and jitter makes it up to twice as long.
const HURRIED_PAUSE: Duration = Duration::from_millis(250);
/// When the pod's namespace leaves, the stream of reports can fail first. Discovery then gets this
/// long to bring its last message, which narrows the proxy's trust.
const LAST_MESSAGE_TIME_LIMIT: Duration = Duration::from_secs(1);
const TRUST_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// What the plane sends ahead waits in the proxy's memory, and a first view can have many MiB.
const STREAM_WINDOW: u32 = 128 << 10;
const DISOWNED: &str = "the roots that verified it count no longer";

/// Where the proxy finds its plane, and what it shows to it.
#[derive(Clone, Copy)]
pub(crate) struct Settings<'a> {
    /// The plane's control port, as `HOST:PORT`.
    pub(crate) plane_address: &'a str,
    pub(crate) token_file: &'a Path,
    /// The keys of the trust ConfigMap, as files.
    pub(crate) trust_dir: &'a Path,
}

/// The parts of the data path that the plane configures, or gets reports from.
#[derive(Clone, Copy)]
pub(crate) struct Handles<'a> {
    pub(crate) keyring: &'a Keyring,
    /// `None` until the plane has first answered. It is kept while the plane is away.
    pub(crate) view: &'a ArcSwapOption<View>,
    pub(crate) authorizer: &'a Authorizer,
    pub(crate) metrics: &'a Metrics,
    pub(crate) capture: &'a Capture,
    pub(crate) admissions: &'a Admissions,
    pub(crate) workload_api: Option<&'a workload_api::Store>,
}

/// How to reach and verify the plane, from the mounted trust ConfigMap and from discovery.
#[derive(Clone, PartialEq)]
struct Plane {
    address: Arc<str>,
    trust_domain: TrustDomain,
    anchors: TrustAnchors,
    /// The fingerprint of the root that the plane signs under. Empty until discovery has sent it.
    signing_root: String,
}

/// What the identity, discovery and report loops share.
struct Shared {
    plane: watch::Sender<Plane>,
    /// The roots and the certificate that the keyring holds, as they are reported to the plane.
    trust_report: Mutex<TrustReport>,
    /// Fires when the proxy gets a certificate.
    certified: Notify,
    /// Fires when the plane refuses that certificate, as it does if its root has been retired.
    turned_down: Notify,
}

/// Returns once `drained` has fired and the plane holds the last report.
pub(crate) async fn run(settings: Settings<'_>, handles: Handles<'_>, drained: &CancellationToken) {
    let shared = Shared::load(settings).await;
    let review = || {
        handles.admissions.review();
        svids::suspend(handles);
    };
    tokio::select! {
        never = follow_mounted_trust(settings.trust_dir, &shared, handles.keyring, review) => never,
        never = identity::keep_certified(settings.token_file, &shared, handles.keyring) => never,
        never = svids::keep_issuing(&shared, handles) => never,
        () = stay_connected(&shared, handles, drained) => {}
    }
}

impl Shared {
    /// Waits until the trust ConfigMap can be read.
    async fn load(settings: Settings<'_>) -> Self {
        let mut retry = Retry::new("waiting for the trust ConfigMap");
        let (trust_domain, roots) = loop {
            match read_mounted(settings.trust_dir) {
                Ok(mounted) => break mounted,
                Err(error) => retry.after(error).await,
            }
        };
        Self {
            plane: watch::Sender::new(Plane {
                address: settings.plane_address.into(),
                trust_domain,
                anchors: TrustAnchors::new(roots),
                signing_root: String::new(),
            }),
            trust_report: Mutex::default(),
            certified: Notify::new(),
            turned_down: Notify::new(),
        }
    }
}

/// `review` has to close the connections that the keyring trusts no longer.
async fn follow_mounted_trust(
    trust_dir: &Path,
    shared: &Shared,
    keyring: &Keyring,
    review: impl Fn(),
) -> ! {
    loop {
        tokio::time::sleep(TRUST_POLL_INTERVAL).await;
        let Ok((trust_domain, roots)) = read_mounted(trust_dir) else { continue };
        let mut next = Plane { trust_domain, ..shared.plane.borrow().clone() };
        if next.anchors.update_from_config_map(roots) {
            tracing::warn!(
                "the plane's roots were replaced; trusting nobody until it answers under the new ones"
            );
            next.signing_root.clear();
            shared.trust_report.lock().roots.clear();
            keyring.trust.store(Arc::default());
            review();
        }
        if next != *shared.plane.borrow() {
            shared.plane.send_replace(next);
        }
    }
}

async fn stay_connected(shared: &Shared, handles: Handles<'_>, drained: &CancellationToken) {
    shared.certified.notified().await;
    let mut backlog = Backlog::new();
    let mut received = Received::default();
    let mut retry = Retry::new("no connection to the plane");
    loop {
        let mut changes = shared.plane.subscribe();
        let current = changes.borrow().clone();
        let channel = current.channel(handles.keyring.credential.load_full());
        let verified_by = current.anchors.verified_roots();
        let mut following =
            pin!(discovery::follow(channel.clone(), &mut received, &verified_by, shared, handles));
        let disowned = async {
            drop(changes.wait_for(|plane| !plane.anchors.still_trusts(&verified_by)).await)
        };
        let failure = tokio::select! {
            Err(failure) = &mut following => failure,
            () = disowned => DISOWNED.into(),
            ended = reports::send(channel, &mut backlog, shared, handles, drained) => match ended {
                Ok(()) => return,
                Err(failure) => {
                    let _ = tokio::time::timeout(LAST_MESSAGE_TIME_LIMIT, following).await;
                    failure
                }
            },
        };
        if channel::is_turned_down(&*failure) {
            shared.turned_down.notify_waiters();
        }
        let is_unreachable = is_unreachable(&*failure);
        let outage = mark_unconfirmed(handles.view);
        outage.note_failure(is_unreachable);
        handles.metrics.taps.replace(Vec::new());
        backlog.add(handles.metrics.stats.harvest(false));
        let hurried = async {
            tokio::time::sleep(HURRIED_PAUSE.mul_f64(1.0 + fastrand::f64())).await;
            outage.until_hurried().await;
        };
        let cut_short = async {
            tokio::select! {
                () = hurried, if is_unreachable => {}
                () = shared.certified.notified() => {}
            }
        };
        retry.after_or_until(failure, cut_short).await;
    }
}

/// Whether the attempt failed on the way to the plane. Such attempts cost the plane nothing, so they
/// may be hurried.
fn is_unreachable(failure: &(dyn Error + 'static)) -> bool {
    // A status that the plane has sent has no cause of its own.
    let is_answer = failure.is::<tonic::Status>() && failure.source().is_none();
    !is_answer && !channel::is_turned_down(failure)
}

/// Notes in the view when the plane was lost, unless it was lost already.
fn mark_unconfirmed(current: &ArcSwapOption<View>) -> Arc<Outage> {
    let Some(view) = current.load_full() else { return Arc::default() };
    view.outage.clone().unwrap_or_else(|| {
        let outage = Arc::<Outage>::default();
        let mut view = View::clone(&view);
        view.outage = Some(outage.clone());
        current.store(Some(Arc::new(view)));
        outage
    })
}

fn read_mounted(trust_dir: &Path) -> Result<(TrustDomain, RootSet), Failure> {
    let record = TrustRecord::read(|key| fs::read_to_string(trust_dir.join(key)).ok())?;
    let roots = RootSet::of_record(&record)?;
    roots.trust(&record.trust_domain, [])?;
    Ok((record.trust_domain, roots))
}

impl Plane {
    fn trust(&self) -> Trust {
        self.anchors.in_force().trust(&self.trust_domain, []).unwrap_or_default()
    }

    fn channel(&self, credential: Option<Arc<Credential>>) -> Channel {
        let keyring = Keyring::anonymous(self.trust());
        let address = self.address.clone();
        keyring.credential.store(credential);
        channel::with_window(Some(STREAM_WINDOW), &keyring, self.trust_domain.clone(), move || {
            channel::dial_tcp(address.clone())
        })
    }
}

/// Growing pauses between attempts, and one log line for each new cause.
struct Retry {
    what: &'static str,
    pauses: ExponentialBackoff,
    last_cause: String,
    last_attempt: Instant,
}

impl Retry {
    fn new(what: &'static str) -> Self {
        Self {
            what,
            pauses: BACKOFF.build(),
            last_cause: String::new(),
            last_attempt: Instant::now(),
        }
    }

    async fn after(&mut self, failure: Failure) {
        self.after_or_until(failure, std::future::pending()).await;
    }

    async fn after_or_until(&mut self, failure: Failure, cut_short: impl Future<Output = ()>) {
        if self.last_attempt.elapsed() > BACKOFF_RESET {
            *self = Self::new(self.what);
        }
        let cause = text::printable(&text::root_cause(&*failure));
        if cause != self.last_cause {
            tracing::warn!(%cause, "{}", self.what);
            self.last_cause = cause;
        }
        let pause = self.pauses.next().expect("the backoff has no end");
        let _ = tokio::time::timeout(pause, cut_short).await;
        self.last_attempt = Instant::now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn pause_of(retry: &mut Retry) -> u128 {
        let started = Instant::now();
        retry.after("refused".into()).await;
        started.elapsed().as_millis()
    }

    #[tokio::test(start_paused = true)]
    async fn pauses_grow_to_a_limit_and_start_anew_after_a_connection_that_lasted() {
        let mut retry = Retry::new("test");
        for _ in 0..20 {
            pause_of(&mut retry).await;
        }
        assert!((2000..=4001).contains(&pause_of(&mut retry).await));
        tokio::time::sleep(2 * BACKOFF_RESET).await;
        assert!((50..=101).contains(&pause_of(&mut retry).await));
    }
}
