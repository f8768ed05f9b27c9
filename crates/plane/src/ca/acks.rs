//! Which roots each connected proxy has acknowledged. A rotation waits for these.

use std::collections::{BTreeMap, BTreeSet};

use borough_api::v1::TrustReport;
use borough_config::PodUid;
use borough_pki::{Fingerprint, MAX_ROOTS, ca::TrustAck};
use tokio::sync::watch;

use crate::limits::MAX_PEERS;

/// Each pod's latest ack, with the ID of the stream that sent it.
#[derive(Default)]
pub(crate) struct TrustAcks(watch::Sender<BTreeMap<PodUid, (u64, TrustAck)>>);

/// Records the acks of one stream. When it is dropped, so is its pod's ack, unless a later stream
/// has replaced that.
pub(crate) struct AckHandle<'a> {
    acks: &'a TrustAcks,
    uid: PodUid,
    stream: u64,
}

impl TrustAcks {
    pub(crate) fn handle(&self, pod: &PodUid) -> AckHandle<'_> {
        AckHandle { acks: self, uid: pod.clone(), stream: fastrand::u64(..) }
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<impl Sized + use<>> {
        self.0.subscribe()
    }

    pub(crate) fn of_pod(&self, pod: &PodUid) -> Option<TrustAck> {
        self.0.borrow().get(pod).map(|(_, ack)| ack.clone())
    }

    pub(crate) fn holds(&self, pod: &PodUid, root: &Fingerprint) -> bool {
        self.0.borrow().get(pod).is_some_and(|(_, ack)| ack.roots.contains(root))
    }

    pub(crate) fn all_hold(&self, root: &Fingerprint) -> bool {
        self.0.borrow().values().all(|(_, ack)| ack.roots.contains(root))
    }
}

impl AckHandle<'_> {
    pub(crate) fn record(&self, report: &TrustReport) {
        let roots = report.roots.iter().take((MAX_PEERS + 1) * MAX_ROOTS);
        let roots: BTreeSet<_> = roots.filter_map(|root| root.parse().ok()).collect();
        let ack = (self.stream, TrustAck { roots, signed_under: report.signed_under.parse().ok() });
        self.acks
            .0
            .send_if_modified(|acks| acks.insert(self.uid.clone(), ack.clone()) != Some(ack));
    }
}

impl Drop for AckHandle<'_> {
    fn drop(&mut self) {
        self.acks.0.send_if_modified(|acks| {
            let is_ours = acks.get(&self.uid).is_some_and(|(stream, _)| *stream == self.stream);
            is_ours && acks.remove(&self.uid).is_some()
        });
    }
}
