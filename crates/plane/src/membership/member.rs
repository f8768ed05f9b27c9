//! The plane's work in one member, all of it done as that member's agent.

use std::{sync::Arc, time::Duration};

use borough_cluster::{
    Agent, Cluster, ClusterError, Consent,
    model::{Snapshot, set_error},
};
use borough_config::{Namespace, PlaneRef};
use tokio::sync::watch;

use crate::{Plane, auto_inject, claims, directory, policies, projects, retrying, status};

/// How soon a trust ConfigMap that someone emptied or changed is mended.
const REPUBLISH_INTERVAL: Duration = Duration::from_secs(20);
/// Far within a token's life, so that an account which was made again is soon back in use.
const HOME_LOGIN_INTERVAL: Duration = Duration::from_secs(30);

pub(super) struct Work {
    namespace: Namespace,
    agent: Arc<dyn Agent>,
    snapshot: watch::Sender<Snapshot>,
}

/// The plane's own namespace, whose consent is the install. It never leaves.
pub(crate) struct Home(Work);

/// A namespace's place in the plane. It is taken out when this is dropped, however that comes.
pub(super) struct Membership<'a> {
    plane: &'a Plane,
    namespace: &'a Namespace,
}

impl Work {
    pub(super) fn new(namespace: &Namespace, agent: Arc<dyn Agent>) -> Self {
        Self { namespace: namespace.clone(), agent, snapshot: watch::Sender::default() }
    }

    pub(super) async fn run(&self, &Membership { plane, .. }: &Membership<'_>) -> ! {
        let Self { namespace, agent, snapshot } = self;
        plane.agents.write().insert(namespace.clone(), agent.clone());
        let in_force = watch::Sender::new(None);

        tokio::select! {
            never = directory::keep_current(plane, namespace, snapshot.subscribe(), in_force.subscribe()) => never,
            never = policies::keep_in_force(namespace, &**agent, &plane.election, snapshot, &in_force) => never,
            never = auto_inject::keep_injecting(plane, namespace, &**agent) => never,
            never = projects::keep_member_bindings(plane, namespace, &**agent) => never,
            never = claims::keep_providing(plane, namespace, &**agent) => never,
            never = self.keep_trust_published(plane) => never,
            never = status::keep_recording_events(plane, namespace, &**agent) => never,
            never = status::keep_reporting_held_pods(plane, namespace, &**agent) => never,
            () = agent.follow(snapshot) => unreachable!("an agent follows until it is dropped"),
        }
    }

    pub(super) fn note_login(&self, failure: Option<&impl ToString>) {
        set_error(&self.snapshot, "agent", failure.map(ToString::to_string));
    }

    async fn keep_trust_published(&self, plane: &Plane) -> ! {
        let (mut authorities, mut terms) = (plane.ca.subscribe(), plane.election.subscribe());
        loop {
            let failure = match plane.election.is_writer() {
                true => plane.ca.publish(&*self.agent).await.err(),
                // So that `check` shows a missing ConfigMap whichever replica it asks.
                false => self.agent.read_trust().await.err(),
            };
            let pause = if failure.is_some() {
                plane.cluster.consent_interval()
            } else {
                REPUBLISH_INTERVAL
            };
            set_error(&self.snapshot, "trust", failure.map(|error| error.to_string()));
            tokio::select! {
                _ = authorities.changed() => {}
                _ = terms.changed() => {}
                () = tokio::time::sleep(pause) => {}
            }
        }
    }
}

impl<'a> Membership<'a> {
    pub(super) fn new(plane: &'a Plane, namespace: &'a Namespace) -> Self {
        Self { plane, namespace }
    }

    /// Makes it a member of which nothing is known yet, so that no proxy is told that it has left.
    pub(super) fn resume(&self) {
        let mut unlisted = directory::Member::default();
        unlisted
            .watch_errors
            .push(format!("the plane has not listed {} since it started", self.namespace));
        directory::put_member(&self.plane.directory, self.namespace, unlisted);
    }
}

impl Drop for Membership<'_> {
    fn drop(&mut self) {
        self.plane.agents.write().remove(self.namespace);
        self.plane.board.send_if_modified(|board| {
            board.injections.remove(self.namespace).is_some()
                | board.projects.members.remove(self.namespace).is_some()
                | board.providers.remove(self.namespace).is_some()
        });
        self.plane.directory.send_modify(|directory| {
            *directory = Arc::new(directory.without_member(self.namespace))
        });
    }
}

impl Home {
    pub(crate) async fn log_in(
        plane: &PlaneRef,
        cluster: &dyn Cluster,
    ) -> Result<Self, ClusterError> {
        let home = Self(Work::new(&plane.namespace, cluster.agent(&plane.namespace)?));
        retrying(|| home.renew_login()).await;
        Ok(home)
    }

    pub(crate) fn agent(&self) -> &dyn Agent {
        &*self.0.agent
    }

    pub(crate) async fn tend(&self, plane: &Plane) -> ! {
        let stay_logged_in = async {
            let mut pause = HOME_LOGIN_INTERVAL;
            loop {
                tokio::time::sleep(pause).await;
                let failure = self.renew_login().await.err();
                pause = if failure.is_some() {
                    plane.cluster.consent_interval()
                } else {
                    HOME_LOGIN_INTERVAL
                };
                self.0.note_login(failure.as_ref());
            }
        };
        let membership = Membership::new(plane, &self.0.namespace);
        tokio::select! {
            never = self.0.run(&membership) => never,
            never = stay_logged_in => never,
        }
    }

    pub(crate) async fn renew_login(&self) -> Result<(), String> {
        match self.0.agent.log_in(None).await.map_err(|error| error.to_string())? {
            Consent::Withheld(_) => Err(format!(
                "cannot log in as the agent of {}: its account, Role or binding is missing",
                self.0.namespace
            )),
            _ => Ok(()),
        }
    }
}
