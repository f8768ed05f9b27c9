//! Runs the controllers of one member. All their requests are made as that member's agent.

use std::{sync::Arc, time::Duration};

use borough_cluster::{
    Agent, Cluster, ClusterError, Consent,
    model::{Snapshot, set_error},
};
use borough_config::{Epoch, Namespace, ObjectUid, PlaneRef};
use tokio::{sync::watch, time::Instant};

use crate::{
    agents::Agents,
    auto_inject::{self, InjectionController},
    ca::Ca,
    claims::{self, ClaimsController},
    config::Config,
    controller_status::SharedStatus,
    directory::{
        self, AdmittedRoutes, DirectoryWriter, EgressDocuments, LastBuild, Policies, Siblings,
        Tracings,
    },
    documents::controller,
    egress::StoredEgress,
    election::Election,
    policies::StoredPolicies,
    projects::{self, BindingsController},
    retry::retrying,
    rollouts::{self, RolloutController, Splits},
    routes::{self, StatusWriter},
    scheduler::{self, Party, Scheduler, Work},
    state::{State, StateStore},
    status::{self, EventRecorder},
    tracings::StoredTracings,
};

/// How soon a trust ConfigMap is repaired after someone has emptied or changed it.
const REPUBLISH_INTERVAL: Duration = Duration::from_secs(20);
/// This is much shorter than a token's life, so that the plane recovers soon after its agent's
/// account is deleted and made again.
const HOME_LOGIN_INTERVAL: Duration = Duration::from_secs(30);
/// About what it costs one proxy's stream to look at a new directory.
const WAKE_COST: Duration = Duration::from_micros(5);
/// A member that is over its share spends at most a fifth of its time on rebuilds, so that more of
/// its changes go into each.
const PAUSE_PER_REBUILD: u32 = 4;
const MAX_REBUILD_PAUSE: Duration = Duration::from_secs(1);

/// The controllers that run in every member, and the handles that joining and leaving need.
pub(crate) struct MemberControllers {
    pub(crate) config: Arc<Config>,
    pub(crate) cluster: Arc<dyn Cluster>,
    pub(crate) election: Arc<Election>,
    pub(crate) ca: Arc<Ca>,
    pub(crate) state: Arc<StateStore>,
    pub(crate) agents: Agents,
    pub(crate) directory: DirectoryWriter,
    pub(crate) status: SharedStatus,
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) injection: InjectionController,
    pub(crate) bindings: BindingsController,
    pub(crate) claims: ClaimsController,
    pub(crate) rollouts: RolloutController,
    pub(crate) events: EventRecorder,
}

pub(super) struct MemberWorker {
    namespace: Namespace,
    /// Empty for the plane's own namespace.
    namespace_uid: String,
    epoch: Option<Epoch>,
    agent: Arc<dyn Agent>,
    snapshot: watch::Sender<Snapshot>,
}

/// The plane's own namespace. Installing the plane there is its consent, and it never leaves.
pub(crate) struct Home(MemberWorker);

/// A guard for a namespace's entries in the directory, the agents and the status. Dropping it
/// removes them, even when the task is aborted.
pub(super) struct Membership<'a> {
    controllers: &'a MemberControllers,
    namespace: &'a Namespace,
}

impl MemberWorker {
    pub(super) fn new(
        namespace: &Namespace,
        uid: Option<&ObjectUid>,
        epoch: Option<Epoch>,
        agent: Arc<dyn Agent>,
    ) -> Self {
        let namespace_uid = uid.map(ToString::to_string).unwrap_or_default();
        Self {
            namespace: namespace.clone(),
            namespace_uid,
            epoch,
            agent,
            snapshot: watch::Sender::default(),
        }
    }

    pub(super) async fn run(&self, &Membership { controllers, .. }: &Membership<'_>) -> ! {
        let party = Party::Member(self.namespace.clone());
        controllers
            .scheduler
            .meter(party, Work::Objects)
            .run_within_task(self.run_controllers(controllers))
            .await
    }

    async fn run_controllers(&self, controllers: &MemberControllers) -> ! {
        let Self { namespace, agent, snapshot, .. } = self;
        controllers.agents.write().insert(namespace.clone(), agent.clone());
        let in_force = watch::Sender::new(None);
        let egress = watch::Sender::new(None);
        let routes = watch::Sender::new(None);
        let splits = watch::Sender::new(None);
        let tracings = watch::Sender::new(None);
        let plane = &controllers.config.plane;
        let election = &controllers.election;
        let status_writer = StatusWriter { plane, namespace, agent: &**agent, election };

        tokio::select! {
            never = self.keep_directory_current(controllers, in_force.subscribe(), egress.subscribe(), routes.subscribe(), splits.subscribe(), tracings.subscribe()) => never,
            never = controller::keep_in_force::<StoredPolicies>(plane, namespace, &**agent, election, snapshot, &in_force) => never,
            never = controller::keep_in_force_once_used::<StoredEgress>(plane, namespace, &**agent, election, snapshot, &egress) => never,
            never = routes::keep_in_force(plane, namespace, &**agent, election, snapshot, &routes) => never,
            never = rollouts::keep_judging(&controllers.rollouts, namespace, &**agent, snapshot, &splits) => never,
            never = controller::keep_in_force_once_used::<StoredTracings>(plane, namespace, &**agent, election, snapshot, &tracings) => never,
            never = status_writer.run(snapshot, controllers.directory.reader()) => never,
            never = auto_inject::keep_injecting(&controllers.injection, namespace, &**agent) => never,
            never = projects::keep_member_bindings(&controllers.bindings, namespace, &**agent) => never,
            never = claims::keep_providing(&controllers.claims, namespace, &**agent) => never,
            never = self.keep_trust_published(controllers) => never,
            never = status::keep_recording_events(&controllers.events, namespace, &**agent) => never,
            never = status::keep_reporting_held_pods(&controllers.events, namespace, &**agent) => never,
            () = agent.follow(snapshot) => unreachable!("an agent follows until it is dropped"),
        }
    }

    pub(super) fn set_login_error(&self, failure: Option<&impl ToString>) {
        set_error(&self.snapshot, "agent", failure.map(ToString::to_string));
    }

    /// Rebuilds this member's part of the directory. A burst of changes costs one rebuild.
    async fn keep_directory_current(
        &self,
        controllers: &MemberControllers,
        mut policies: watch::Receiver<Option<Arc<Policies>>>,
        mut egress: watch::Receiver<Option<Arc<EgressDocuments>>>,
        mut routes: watch::Receiver<Option<Arc<AdmittedRoutes>>>,
        mut splits: watch::Receiver<Splits>,
        mut tracings: watch::Receiver<Option<Arc<Tracings>>>,
    ) -> ! {
        let MemberControllers { config, state, directory, .. } = controllers;
        let mut snapshots = self.snapshot.subscribe();
        let mut states = state.subscribe();
        let mut last_build = LastBuild::default();
        loop {
            let began = Instant::now();
            let mut woken = 0;
            let siblings = siblings_in(&states.borrow_and_update());
            let routes_now =
                routes.borrow_and_update().clone().zip(splits.borrow_and_update().clone());
            let mut build = |snapshot: &Snapshot| {
                let namespace = &self.namespace;
                directory::rebuild_member(config, &siblings, namespace, snapshot, &mut last_build)
            };
            let has_unknown_routes =
                routes_now.is_none() && cannot_list_routes(&snapshots.borrow());
            let member = if routes_now.is_some() || has_unknown_routes {
                build(&snapshots.borrow_and_update())
            } else {
                // The member counts as unlisted while its routes and splits are awaited, so that
                // proxies keep the Services and the routes that they have.
                build(&Snapshot { services: None, ..snapshots.borrow_and_update().clone() })
            };
            let policies_now = policies.borrow_and_update().clone();
            let egress_now = egress.borrow_and_update().clone();
            let tracings_now = tracings.borrow_and_update().clone();
            if let Some(mut member) = member {
                member.namespace_uid.clone_from(&self.namespace_uid);
                member.epoch.clone_from(&self.epoch);
                member.tracings = tracings_now;
                member.has_unknown_routes = has_unknown_routes;
                // A proxy that has just started waits for its Policies. It must not stop waiting before
                // its Egress documents are known too.
                (member.policies, member.egress) = policies_now.zip(egress_now).unzip();
                if let Some((routes, splits)) = routes_now.filter(|_| member.is_listed) {
                    directory::apply_routes(&mut member, &self.namespace, routes);
                    directory::apply_splits(&mut member, &self.namespace, &splits);
                }
                woken = directory.put_member(&self.namespace, member);
            }
            pace_rebuilds(began.elapsed(), woken).await;
            let siblings_changed =
                async { states.wait_for(|state| siblings_in(state) != siblings).await.map(drop) };
            let changed = tokio::select! {
                changed = snapshots.changed() => changed,
                changed = policies.changed() => changed,
                changed = egress.changed() => changed,
                changed = routes.changed() => changed,
                changed = splits.changed() => changed,
                changed = tracings.changed() => changed,
                changed = siblings_changed => changed,
            };
            changed.expect("the member's worker holds the senders");
        }
    }

    async fn keep_trust_published(&self, controllers: &MemberControllers) -> ! {
        let mut authorities = controllers.ca.subscribe();
        let mut terms = controllers.election.subscribe();
        loop {
            let failure = if controllers.election.is_writer() {
                controllers.ca.publish(&*self.agent).await.err()
            } else {
                // The other replicas read the ConfigMap, so that `check` shows that it is missing
                // whichever replica it asks.
                controllers.ca.read_published(&*self.agent).await.err()
            };
            let pause = if failure.is_some() {
                controllers.cluster.consent_interval()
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
    pub(super) fn new(controllers: &'a MemberControllers, namespace: &'a Namespace) -> Self {
        Self { controllers, namespace }
    }

    /// Puts the namespace in the directory before it has been listed. After a restart, proxies
    /// would otherwise be told that it has left.
    pub(super) fn resume(&self, uid: &ObjectUid, epoch: Option<Epoch>) {
        let mut unlisted = directory::Member::default();
        unlisted.namespace_uid = uid.to_string();
        unlisted.epoch = epoch;
        unlisted
            .watch_errors
            .push(format!("the plane has not listed {} since it started", self.namespace));
        self.controllers.directory.put_member(self.namespace, unlisted);
    }
}

impl Drop for Membership<'_> {
    fn drop(&mut self) {
        self.controllers.agents.write().remove(self.namespace);
        self.controllers.status.send_if_modified(|status| {
            status.injections.remove(self.namespace).is_some()
                | status.projects.members.remove(self.namespace).is_some()
                | status.providers.remove(self.namespace).is_some()
                | status.rollouts.remove(self.namespace).is_some()
        });
        self.controllers.directory.remove_member(self.namespace);
    }
}

impl Home {
    pub(crate) async fn log_in(
        plane: &PlaneRef,
        cluster: &dyn Cluster,
    ) -> Result<Self, ClusterError> {
        let home =
            Self(MemberWorker::new(&plane.namespace, None, None, cluster.agent(&plane.namespace)?));
        retrying(|| home.renew_login()).await;
        Ok(home)
    }

    pub(crate) fn agent(&self) -> &dyn Agent {
        &*self.0.agent
    }

    pub(crate) fn snapshots(&self) -> watch::Receiver<Snapshot> {
        self.0.snapshot.subscribe()
    }

    pub(crate) async fn run(&self, controllers: &MemberControllers) -> ! {
        let stay_logged_in = async {
            let mut pause = HOME_LOGIN_INTERVAL;
            loop {
                tokio::time::sleep(pause).await;
                let failure = self.renew_login().await.err();
                pause = if failure.is_some() {
                    controllers.cluster.consent_interval()
                } else {
                    HOME_LOGIN_INTERVAL
                };
                self.0.set_login_error(failure.as_ref());
            }
        };
        let membership = Membership::new(controllers, &self.0.namespace);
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

/// Such a failure can last. The member's pods must get certificates and endpoints meanwhile.
fn cannot_list_routes(snapshot: &Snapshot) -> bool {
    snapshot.cannot_list_documents() || snapshot.cannot_list_real_routes()
}

/// Charges the member for the readers that its change has woken, as they work for other members.
async fn pace_rebuilds(build_time: Duration, woken: usize) {
    let waking = WAKE_COST * woken as u32;
    scheduler::charge(waking);
    if scheduler::is_over_share() {
        tokio::time::sleep(MAX_REBUILD_PAUSE.min((build_time + waking) * PAUSE_PER_REBUILD)).await;
    }
}

/// The siblings come from the stored state and not from the directory, so that a sibling's pods are
/// never taken for unmeshed ones just after a restart.
fn siblings_in(state: &State) -> Siblings {
    let specs = state.peers.values().map(|peer| &peer.spec);
    specs.filter_map(|spec| Some((spec.sibling_plane()?, spec.trust_domain.clone()))).collect()
}
