//! What the plane has accepted of its documents, stored so that a restart forgets no pin, no last
//! valid version and no followed root.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use borough_cluster::{Cluster, ClusterError, Store};
use borough_config::{
    Namespace, ObjectUid, PeerName, PlaneRef, ProjectName, Revocation, TrustDomain,
    document::{Body, Document, FederationSpec, MemberSpec, ProjectSpec, SpiffeBundle},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{RETRY, documents::Filing, election::Election, retrying};

const VERSION: u32 = 1;
/// How soon a ConfigMap that someone emptied is filled again.
const MEND_INTERVAL: Duration = Duration::from_secs(20);

pub(crate) struct Ledger {
    state: watch::Sender<State>,
    stored: watch::Sender<State>,
    /// Counts the times that something was taken over from another replica.
    merges: watch::Sender<u64>,
    error: Mutex<Option<String>>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct State {
    pub(crate) offers: BTreeMap<Namespace, OfferRecord>,
    pub(crate) peers: BTreeMap<PeerName, PeerRecord>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) projects: BTreeMap<ProjectName, ProjectRecord>,
    /// The namespaces whose Project bindings may have subjects, which must be taken out again.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) granting: BTreeMap<Namespace, ObjectUid>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ProjectRecord {
    pub(crate) config_map_uid: String,
    /// The last valid version.
    pub(crate) spec: ProjectSpec,
    /// The namespaces of its roster that were within its limits.
    pub(crate) offered: BTreeSet<Namespace>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct OfferRecord {
    /// A record lasts as long as the ConfigMap that it came from.
    pub(crate) config_map_uid: String,
    pub(crate) namespace_uid: Option<ObjectUid>,
    /// It is a member, and stays one through a restart until Kubernetes says otherwise.
    pub(crate) joined: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PeerRecord {
    pub(crate) config_map_uid: String,
    /// The last valid version.
    pub(crate) spec: FederationSpec,
    /// Roots that the peer sent, which count in place of the document's.
    pub(crate) followed: Option<SpiffeBundle>,
    /// The fingerprints of the roots that those took the place of, the oldest first.
    pub(crate) superseded: Vec<String>,
    /// Listed namespaces that the peer says are not its members.
    pub(crate) absent: BTreeSet<Namespace>,
    /// The first root that the admin gave, from which the others were followed.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(crate) lineage: String,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) revoked: BTreeSet<Revocation>,
    /// The peer has said that these roots are compromised.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) disowned: bool,
    /// The trust domains that the peer calls its siblings.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) siblings: BTreeSet<TrustDomain>,
    /// Of a sibling that calls this plane one too.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) members: BTreeSet<Namespace>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    state: T,
}

/// Starting from nothing would pin every offer anew.
#[derive(Debug, thiserror::Error)]
#[error(
    "the ConfigMap {config_map} cannot be used: {cause}. Restore it from a copy. Or delete it and \
     apply the install again, which pins each offer to the namespace that has its name now"
)]
pub struct LedgerError {
    config_map: String,
    cause: String,
}

impl Ledger {
    pub(crate) async fn open(plane: &PlaneRef, cluster: &dyn Cluster) -> Result<Self, LedgerError> {
        let stored = retrying(|| cluster.read_store(Store::State)).await;
        let state = stored.as_deref().map_or_else(|| Ok(State::default()), State::read);
        let state = state.map_err(|cause| LedgerError {
            config_map: plane.object_name(Store::State.role()),
            cause,
        })?;
        Ok(Self {
            state: watch::Sender::new(state.clone()),
            stored: watch::Sender::new(state),
            merges: watch::Sender::new(0),
            error: Mutex::default(),
        })
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<State> {
        self.state.subscribe()
    }

    pub(crate) fn subscribe_to_stored(&self) -> watch::Receiver<State> {
        self.stored.subscribe()
    }

    pub(crate) fn subscribe_to_merges(&self) -> watch::Receiver<u64> {
        self.merges.subscribe()
    }

    /// The change counts at once, and is stored soon after.
    pub(crate) fn change(&self, change: impl FnOnce(&mut State)) {
        self.state.send_if_modified(|state| {
            let before = state.clone();
            change(state);
            *state != before
        });
    }

    /// Takes the stored records of documents that this replica has not seen before.
    pub(crate) fn adopt(&self, filings: &[Filing]) {
        let stored = self.stored.borrow().clone();
        self.change(|state| {
            state.adopt(stored, |uid| filings.iter().any(|it| it.config_map.uid == uid))
        });
    }

    pub(crate) async fn until_stored(&self, condition: impl Fn(&State) -> bool) {
        let _ = self.stored.subscribe().wait_for(condition).await;
    }

    pub(crate) fn error(&self) -> Option<String> {
        self.error.lock().clone()
    }

    pub(crate) async fn keep_stored(&self, cluster: &dyn Cluster, election: &Election) -> ! {
        let (mut states, mut terms) = (self.state.subscribe(), election.subscribe());
        loop {
            let error = self
                .exchange(cluster, election, &mut states)
                .await
                .err()
                .map(|error| error.to_string());
            let before = std::mem::replace(&mut *self.error.lock(), error.clone());
            if let Some(error) = error {
                if before.is_none() {
                    tracing::warn!("{error}");
                }
                tokio::time::sleep(RETRY).await;
                continue;
            }
            let awaits_writer =
                !election.is_writer() && *self.state.borrow() != *self.stored.borrow();
            tokio::select! {
                _ = states.changed() => {}
                _ = terms.changed() => {}
                () = tokio::time::sleep(if awaits_writer { cluster.consent_interval() / 4 } else { MEND_INTERVAL }) => {}
            }
        }
    }

    /// Takes what another replica has stored, and then stores its own state if it is the writer.
    async fn exchange(
        &self,
        cluster: &dyn Cluster,
        election: &Election,
        states: &mut watch::Receiver<State>,
    ) -> Result<(), ClusterError> {
        let content = cluster.read_store(Store::State).await?;
        if let Some(Ok(stored)) = content.as_deref().map(State::read) {
            let before = self.stored.borrow().clone();
            if self.state.send_if_modified(|state| state.merge(&before, &stored)) {
                self.merges.send_modify(|merges| *merges += 1);
            }
            self.stored.send_if_modified(|known| std::mem::replace(known, stored) != *known);
        }
        let state = states.borrow_and_update().clone();
        let own = serde_json::to_vec(&Versioned { version: VERSION, state: &state })
            .expect("the keys are text");
        if election.is_writer() && content.as_ref() != Some(&own) {
            // A writer that was deposed meanwhile must not undo its successor's work.
            if !cluster.swap_state(content.as_deref(), &own).await? {
                return Err(ClusterError::new("store the plane's state", "it has just changed"));
            }
            self.stored.send_replace(state);
        }
        Ok(())
    }
}

/// The documents that would bring a new plane to this stored state: each offer with its pin, and
/// each Federation with the roots that were followed.
pub fn documents_in_force(stored: &[u8]) -> Result<Vec<Document>, String> {
    let State { offers, peers, .. } = State::read(stored)?;
    let offers = offers.into_iter().map(|(namespace, offer)| {
        Document::Member(Body::new(namespace, MemberSpec { uid: offer.namespace_uid }))
    });
    let peers = peers.into_iter().filter(|(_, peer)| !peer.disowned).map(|(name, peer)| {
        let roots = peer.followed.unwrap_or_else(|| peer.spec.roots.clone());
        Document::Federation(Body::new(name, FederationSpec { roots, ..peer.spec }))
    });
    Ok(offers.chain(peers).collect())
}

impl State {
    /// Takes what the writer has changed from `before` to `stored`, and this replica may have
    /// missed: a pin, a valid version that was soon replaced, or what a peer said.
    fn merge(&mut self, before: &Self, stored: &Self) -> bool {
        let own = self.clone();
        for (namespace, offer) in &mut self.offers {
            let pin = |state: &Self| {
                state
                    .offers
                    .get(namespace)
                    .filter(|it| it.config_map_uid == offer.config_map_uid)?
                    .namespace_uid
                    .clone()
            };
            if let Some(new) = pin(stored).filter(|new| {
                pin(before).as_ref() != Some(new) && offer.namespace_uid.as_ref() != Some(new)
            }) {
                (offer.namespace_uid, offer.joined) = (Some(new), false);
            }
        }
        for (name, peer) in &mut self.peers {
            let is_untouched = match before
                .peers
                .get(name)
                .filter(|it| it.config_map_uid == peer.config_map_uid)
            {
                Some(earlier) => earlier == peer,
                None => peer.followed.is_none() && peer.revoked.is_empty() && !peer.disowned,
            };
            if let Some(new) = stored
                .peers
                .get(name)
                .filter(|new| is_untouched && new.config_map_uid == peer.config_map_uid)
            {
                peer.clone_from(new);
            }
        }
        for (name, project) in &mut self.projects {
            let is_same = |it: &&ProjectRecord| it.config_map_uid == project.config_map_uid;
            if let Some(new) = stored
                .projects
                .get(name)
                .filter(is_same)
                .filter(|new| before.projects.get(name) != Some(new))
            {
                project.clone_from(new);
            }
        }
        let is_news = |(namespace, uid): &(&Namespace, &ObjectUid)| {
            before.granting.get(namespace) != Some(uid)
        };
        self.granting.extend(
            stored
                .granting
                .iter()
                .filter(is_news)
                .map(|(namespace, uid)| (namespace.clone(), uid.clone())),
        );
        *self != own
    }

    fn adopt(&mut self, stored: Self, is_filed: impl Fn(&str) -> bool) {
        let is_new = |own: Option<&String>, uid: &String| is_filed(uid) && own != Some(uid);
        for (namespace, offer) in stored.offers {
            if is_new(
                self.offers.get(&namespace).map(|it| &it.config_map_uid),
                &offer.config_map_uid,
            ) {
                self.offers.insert(namespace, offer);
            }
        }
        for (name, project) in stored.projects {
            if is_new(
                self.projects.get(&name).map(|it| &it.config_map_uid),
                &project.config_map_uid,
            ) {
                self.projects.insert(name, project);
            }
        }
        for (name, peer) in stored.peers {
            if is_new(self.peers.get(&name).map(|it| &it.config_map_uid), &peer.config_map_uid) {
                self.peers.insert(name, peer);
            }
        }
    }

    fn read(stored: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Anything {}
        let damaged = |error: serde_json::Error| {
            format!("it is damaged at line {}, column {}", error.line(), error.column())
        };
        match serde_json::from_slice::<Versioned<Anything>>(stored).map_err(damaged)?.version {
            VERSION => {
                Ok(serde_json::from_slice::<Versioned<Self>>(stored).map_err(damaged)?.state)
            }
            later => {
                Err(format!("it has version {later}, and this release reads version {VERSION}"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("ledger/state-v1.json");

    #[test]
    fn version_1_opens_whole() {
        let state = State::read(VERSION_1.as_bytes()).unwrap();
        let written = serde_json::to_value(Versioned { version: VERSION, state }).unwrap();
        assert_eq!(written, serde_json::from_str::<serde_json::Value>(VERSION_1).unwrap());
    }

    #[test]
    fn a_replica_takes_the_writers_pin_and_what_it_missed_but_keeps_its_own_news() {
        let base = State::read(VERSION_1.as_bytes()).unwrap();
        let with = |pin: Option<&str>, lineage: &str| {
            let mut state = base.clone();
            for offer in state.offers.values_mut() {
                (offer.namespace_uid, offer.joined) = (pin.map(|it| it.parse().unwrap()), false);
            }
            state.peers.values_mut().for_each(|peer| peer.lineage = lineage.into());
            state
        };
        let merged = |mut own: State, before, stored| {
            own.merge(&before, &stored);
            own
        };
        assert_eq!(
            merged(with(Some("late"), "a"), with(None, "a"), with(Some("first"), "b")),
            with(Some("first"), "b")
        );
        assert_eq!(
            merged(with(Some("new"), "c"), with(Some("old"), "a"), with(Some("old"), "b")),
            with(Some("new"), "c")
        );
        let mut late = State::default();
        late.adopt(base.clone(), |_| false);
        assert_eq!(late, State::default());
        late.adopt(base.clone(), |_| true);
        assert_eq!(late, base);
        assert_eq!(merged(State::default(), State::default(), base.clone()), State::default());
    }

    #[test]
    fn a_damaged_or_later_state_is_not_taken_for_an_empty_one() {
        for (stored, cause) in [
            ("", "damaged"),
            (r#"{"version": 1}"#, "damaged"),
            (r#"{"version": 2}"#, "has version 2"),
        ] {
            assert!(State::read(stored.as_bytes()).unwrap_err().contains(cause), "{stored}");
        }
    }
}
