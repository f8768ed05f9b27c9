//! The handles through which the current directory is read and replaced.

use std::{collections::BTreeMap, sync::Arc};

use borough_config::{Namespace, PeerName, PodUid};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    CaSnapshot, Directory, FederatedPeer, Listings, Member,
    subscribers::{Interest, PodSubscription, Subscribers},
};

#[derive(Clone)]
pub(crate) struct DirectoryReader(Arc<Shared>);

/// Each change is atomic, and each part of the directory has one controller that writes it.
#[derive(Clone)]
pub(crate) struct DirectoryWriter(Arc<Shared>);

struct Shared {
    current: watch::Sender<Arc<Directory>>,
    subscribers: Subscribers,
    /// Held for the whole of a change, so that there is one writer at a time. No reader waits for it.
    writing: Mutex<()>,
}

impl DirectoryReader {
    pub(crate) fn current(&self) -> Arc<Directory> {
        self.0.current.borrow().clone()
    }

    /// Tells of every change. A stream of which each proxy has one uses [`Self::subscribe_pod`].
    pub(crate) fn subscribe(&self) -> watch::Receiver<Arc<Directory>> {
        self.0.current.subscribe()
    }

    /// Tells of the changes that concern one pod. Subscribe first, and then read the directory.
    pub(crate) fn subscribe_pod(
        &self,
        namespace: &Namespace,
        pod: &PodUid,
        interest: Interest,
    ) -> PodSubscription {
        self.0.subscribers.add(namespace.clone(), pod.clone(), interest)
    }
}

impl DirectoryWriter {
    pub(crate) fn new(directory: Directory) -> Self {
        Self(Arc::new(Shared {
            current: watch::Sender::new(Arc::new(directory)),
            subscribers: Subscribers::default(),
            writing: Mutex::default(),
        }))
    }

    pub(crate) fn reader(&self) -> DirectoryReader {
        DirectoryReader(self.0.clone())
    }

    /// Returns how many readers it has woken.
    pub(crate) fn put_member(&self, namespace: &Namespace, member: Member) -> usize {
        self.replace(|directory| directory.with_member(namespace, member))
    }

    pub(crate) fn remove_member(&self, namespace: &Namespace) {
        self.replace(|directory| Some(directory.without_member(namespace)));
    }

    pub(crate) fn set_peers(&self, peers: BTreeMap<PeerName, FederatedPeer>) {
        self.replace(|directory| directory.with_peers(peers));
    }

    pub(crate) fn set_listings(&self, listings: Listings) {
        self.replace(|directory| {
            (*directory.listings != listings)
                .then(|| Directory { listings: Arc::new(listings), ..directory.clone() })
        });
    }

    pub(crate) fn set_ca(&self, ca: Arc<CaSnapshot>) {
        self.replace(|directory| Some(Directory { ca, ..directory.clone() }));
    }

    /// Wakes readers only if `change` returns a new directory, and returns how many.
    fn replace(&self, change: impl FnOnce(&Directory) -> Option<Directory>) -> usize {
        let Shared { current, subscribers, writing } = &*self.0;
        let _writing = writing.lock();
        let before = current.borrow().clone();
        let Some(next) = change(&before).map(Arc::new) else { return 0 };
        current.send_replace(next.clone());
        subscribers.wake(&before, &next) + current.receiver_count()
    }
}
