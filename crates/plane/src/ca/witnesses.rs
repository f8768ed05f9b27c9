//! Who must keep up with the roots, and what each has said.

use std::collections::{BTreeMap, BTreeSet};

use borough_api::v1::TrustReport;
use borough_config::PodUid;
use borough_pki::{
    Fingerprint, MAX_ROOTS,
    ca::{AckStatus, Party, TrustAck},
};
use tokio::sync::watch;

use crate::{Plane, federation::MAX_PEERS};

/// What each connected proxy has said, with a number for its stream.
#[derive(Default)]
pub(crate) struct Words(watch::Sender<BTreeMap<PodUid, (u64, TrustAck)>>);

/// One stream's right to speak for its pod. What it said goes with it.
pub(crate) struct Voice<'a> {
    words: &'a Words,
    uid: PodUid,
    stream: u64,
}

impl Words {
    pub(crate) fn voice(&self, pod: &PodUid) -> Voice<'_> {
        Voice { words: self, uid: pod.clone(), stream: fastrand::u64(..) }
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<impl Sized + use<>> {
        self.0.subscribe()
    }

    pub(crate) fn holds(&self, pod: &PodUid, root: &Fingerprint) -> bool {
        self.0.borrow().get(pod).is_some_and(|(_, word)| word.roots.contains(root))
    }

    pub(crate) fn all_hold(&self, root: &Fingerprint) -> bool {
        self.0.borrow().values().all(|(_, word)| word.roots.contains(root))
    }
}

impl Voice<'_> {
    pub(crate) fn say(&self, report: &TrustReport) {
        let roots = report.roots.iter().take((MAX_PEERS + 1) * MAX_ROOTS);
        let roots: BTreeSet<_> = roots.filter_map(|root| root.parse().ok()).collect();
        let said =
            (self.stream, TrustAck { roots, signed_under: report.signed_under.parse().ok() });
        self.words
            .0
            .send_if_modified(|words| words.insert(self.uid.clone(), said.clone()) != Some(said));
    }
}

impl Drop for Voice<'_> {
    fn drop(&mut self) {
        self.words.0.send_if_modified(|words| {
            let is_ours = words.get(&self.uid).is_some_and(|(stream, _)| *stream == self.stream);
            is_ours && words.remove(&self.uid).is_some()
        });
    }
}

/// A pod with no address has started nothing, and a revoked one is told nothing.
pub(super) fn of(plane: &Plane) -> Vec<AckStatus> {
    let (directory, board) = (plane.directory(), plane.board.borrow());
    let words = plane.ca.words.0.borrow();
    let live =
        directory.pods().filter(|entry| entry.has_live_proxy() && entry.pod.address.is_some());
    let proxies = live
        .map(|entry| &entry.pod)
        .filter(|pod| directory.revocation_of(&pod.account, &pod.uid).is_none());
    let proxies = proxies.map(|pod| AckStatus {
        party: Party::Proxy {
            namespace: pod.account.namespace.clone(),
            service_account: pod.account.name.clone(),
            pod_uid: pod.uid.clone(),
        },
        ack: words.get(&pod.uid).map(|(_, word)| word.clone()),
    });
    let peers = directory.peers().map(|(name, ..)| {
        let link = board.links.get(name).filter(|link| link.failure.is_none());
        let word = link.map(|link| TrustAck { roots: link.held_roots.clone(), signed_under: None });
        AckStatus { party: Party::Peer { name: name.clone() }, ack: word }
    });
    let unknown = directory.unknown_namespaces().map(|namespace| AckStatus {
        party: Party::Namespace { namespace: namespace.clone() },
        ack: None,
    });
    peers.chain(unknown).chain(proxies).collect()
}
