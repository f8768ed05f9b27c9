//! Decides whether this replica's view of Kubernetes is fresh enough to serve.
//!
//! Losing the API server is not enough to stop: if every replica has lost it, or there is only one,
//! nobody has a better view. So the replicas tell each other how long ago they last had *contact* with
//! it, and one stands aside only when another has kept contact while it had none. No clock is compared
//! with another's.

#[cfg(test)]
mod tests;
mod tracker;

use std::{collections::BTreeSet, sync::atomic::Ordering, time::Duration};

use borough_api::v1::Contact;
use borough_cluster::model::Snapshot;
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use self::tracker::{Standing, Tracker};
use crate::{election::Election, error::RequestError, lifecycle::Lifecycle};

pub(crate) struct Freshness {
    /// Every time limit here is a share of this.
    lease_duration: Duration,
    tracker: Mutex<Tracker>,
    standing: watch::Sender<Standing>,
    /// The other replicas that last said that they are behind.
    others_behind: Mutex<BTreeSet<String>>,
}

/// What a caller stands to lose by an outdated answer.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Caller {
    /// It needs a certificate or a first view, and an outdated one is better than none.
    InNeed,
    /// It may have had later Policies and revocations from another replica, and must not lose them.
    WithView,
}

impl Freshness {
    pub(crate) fn new(lease_duration: Duration) -> Self {
        Self {
            lease_duration,
            tracker: Mutex::new(Tracker::new(lease_duration)),
            standing: watch::Sender::new(Standing::Serving),
            others_behind: Mutex::default(),
        }
    }

    /// How often the replicas greet each other, and how often this one judges itself.
    pub(crate) fn interval(&self) -> Duration {
        self.lease_duration / 10
    }

    /// What this replica tells the others.
    pub(crate) fn contact(&self) -> Contact {
        let tracker = self.tracker.lock();
        let age_millis = tracker.last_contact().map(|at| at.elapsed().as_millis() as u64);
        Contact { age_millis, is_behind: tracker.is_behind() }
    }

    pub(crate) fn hear(&self, contact: Contact) {
        let now = Instant::now();
        let age = contact.age_millis.filter(|_| !contact.is_behind).map(Duration::from_millis);
        self.tracker.lock().note_other(age.and_then(|age| now.checked_sub(age)), now);
    }

    /// Like [`Self::hear`], for a replica whose pod is known.
    pub(crate) fn hear_from(&self, pod: &str, contact: Contact) {
        self.hear(contact);
        let mut behind = self.others_behind.lock();
        if contact.is_behind {
            behind.insert(pod.to_owned());
        } else {
            behind.remove(pod);
        }
    }

    pub(crate) fn has_heard_behind(&self, pod: &str) -> bool {
        self.others_behind.lock().contains(pod)
    }

    pub(crate) fn admit(&self, caller: Caller) -> Result<(), RequestError> {
        if self.standing.borrow().serves(caller) { Ok(()) } else { Err(cut_off()) }
    }

    /// Runs a stream until it ends, or until its caller should try another replica.
    pub(crate) async fn while_serving<E: From<RequestError>>(
        &self,
        caller: Caller,
        stream: impl Future<Output = Result<(), E>>,
    ) -> Result<(), E> {
        tokio::select! {
            biased;
            () = self.until_unfit_for(caller) => Err(cut_off().into()),
            ended = stream => ended,
        }
    }

    async fn until_unfit_for(&self, caller: Caller) {
        let mut standings = self.standing.subscribe();
        loop {
            let standing = *standings.borrow_and_update();
            if !standing.serves(caller) {
                return;
            }
            if standing != Standing::Isolated {
                let _ = standings.changed().await;
                continue;
            }
            // The caller dials the plane's Service again, and stays with any other replica that it finds.
            // The timer is boxed, so that a stream does not carry its size.
            let turn = self.lease_duration.mul_f64(1.0 + fastrand::f64());
            if Box::pin(tokio::time::timeout(turn, standings.changed())).await.is_err() {
                return;
            }
        }
    }

    /// A replica has contact when it reads the Lease while its watch of the plane's own namespace works.
    pub(crate) async fn keep_judging(
        &self,
        election: &Election,
        home: watch::Receiver<Snapshot>,
        lifecycle: &Lifecycle,
    ) -> ! {
        loop {
            let contact = election.last_read().filter(|_| !home.borrow().cannot_list_pods());
            let standing = self.judge(contact, lifecycle.has_other_replica.load(Ordering::Relaxed));
            lifecycle.stands_aside.store(standing == Standing::Aside, Ordering::Relaxed);
            tokio::time::sleep(self.interval()).await;
        }
    }

    fn judge(&self, contact: Option<Instant>, has_other_replica: bool) -> Standing {
        let mut tracker = self.tracker.lock();
        if let Some(at) = contact {
            tracker.note_own(at);
        }
        let standing = tracker.standing(has_other_replica, Instant::now());
        if self.standing.send_if_modified(|known| std::mem::replace(known, standing) != standing) {
            log(standing);
        }
        standing
    }
}

impl Standing {
    fn serves(self, caller: Caller) -> bool {
        match self {
            Self::Serving | Self::Isolated => true,
            Self::LastResort => caller == Caller::InNeed,
            Self::Aside => false,
        }
    }
}

fn log(standing: Standing) {
    match standing {
        Standing::Serving => tracing::info!("this replica serves again"),
        Standing::Isolated => tracing::warn!(
            "this replica reaches neither the API server nor another replica, so its proxies look for one"
        ),
        Standing::Aside => tracing::warn!(
            "this replica is cut off from the API server, so it leaves its proxies to another"
        ),
        Standing::LastResort => tracing::warn!(
            "this replica is behind and hears no other, so it serves only certificates and new proxies"
        ),
    }
}

fn cut_off() -> RequestError {
    RequestError::unavailable("this replica is cut off from the API server")
}
