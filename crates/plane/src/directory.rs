//! What the plane knows of its members, in the form that its services need. It is a pure function
//! of the members' snapshots, and is published only when it differs.

mod build;
#[cfg(test)]
pub(crate) mod fixtures;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc};

use borough_api::{
    catalog::Catalog,
    v1::{LocalPod, UncapturedService},
};
use borough_cluster::{
    Agent,
    model::{Pod, Snapshot},
};
use borough_config::{Namespace, PodUid};
use borough_pki::SpiffeId;
use tokio::sync::watch;

use crate::Config;

/// The current directory, and word of the next.
pub(crate) type Current = watch::Receiver<Arc<Directory>>;

#[derive(Debug, Clone, Default)]
pub(crate) struct Directory {
    members: BTreeMap<Namespace, Arc<Member>>,
    /// The Services of all members.
    pub(crate) catalog: Catalog,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Member {
    pub(crate) pods: BTreeMap<PodUid, PodEntry>,
    pub(crate) catalog: Catalog,
    pub(crate) uncaptured: Vec<UncapturedService>,
    pub(crate) watch_errors: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct PodEntry {
    pub(crate) pod: Arc<Pod>,
    /// What its proxy must present, if it has a proxy of this plane.
    pub(crate) identity: Option<SpiffeId>,
    pub(crate) local: LocalPod,
}

impl PodEntry {
    /// It has a proxy of this plane, and has not finished.
    pub(crate) fn has_live_proxy(&self) -> bool {
        self.identity.is_some() && !self.pod.finished
    }
}

impl Directory {
    pub(crate) fn member(&self, namespace: &Namespace) -> Option<&Member> {
        self.members.get(namespace).map(Arc::as_ref)
    }

    pub(crate) fn namespaces(&self) -> impl Iterator<Item = &Namespace> {
        self.members.keys()
    }

    pub(crate) fn pod(&self, uid: &PodUid) -> Option<&PodEntry> {
        self.members.values().find_map(|member| member.pods.get(uid))
    }

    pub(crate) fn pods(&self) -> impl Iterator<Item = &PodEntry> {
        self.members.values().flat_map(|member| member.pods.values())
    }

    pub(crate) fn pods_in(
        &self,
        namespace: &Namespace,
    ) -> impl Iterator<Item = &PodEntry> + use<'_> {
        self.member(namespace).into_iter().flat_map(|member| member.pods.values())
    }

    /// `None` when nothing would change.
    fn with_member(&self, namespace: &Namespace, mut member: Member) -> Option<Self> {
        if self.member(namespace) == Some(&member) {
            return None;
        }
        // Each proxy's stream compares catalogs, which is quick for the Services that they share.
        for (name, service) in &mut member.catalog.0 {
            if let Some(same) = self.catalog.0.get(name).filter(|before| *before == service) {
                *service = same.clone();
            }
        }
        let mut members = self.members.clone();
        members.insert(namespace.clone(), Arc::new(member));
        let catalog =
            Catalog(members.values().flat_map(|member| member.catalog.0.clone()).collect());
        Some(Self { members, catalog })
    }
}

/// Keeps one member's part of the directory current. A burst of changes costs one rebuild.
pub(crate) async fn follow(
    config: &Config,
    namespace: &Namespace,
    agent: &dyn Agent,
    publisher: &watch::Sender<Arc<Directory>>,
) -> ! {
    let (snapshots, mut latest) = watch::channel(Snapshot::default());
    let rebuild = async {
        while latest.changed().await.is_ok() {
            let Some(member) = build::member(config, namespace, &latest.borrow_and_update()) else {
                continue;
            };
            publisher.send_if_modified(|directory| {
                directory
                    .with_member(namespace, member)
                    .map(|next| *directory = Arc::new(next))
                    .is_some()
            });
        }
    };
    tokio::join!(agent.follow(&snapshots), rebuild);
    unreachable!("the sender outlives the loop that waits for it")
}
