//! Gives a proxy to each workload that asks for one, in a member that lets the plane change them.
//!
//! There is no webhook, so the plane acts after a workload was written, as one more manager of it.

use std::{
    collections::{BTreeMap, HashMap},
    hash::{BuildHasher, RandomState},
    num::NonZeroU32,
    sync::Arc,
};

use borough_api::{text, v1::Uninjected};
use borough_cluster::{
    Agent, Cluster, ClusterError, Event, Workloads,
    model::{Candidate, ObjectRef, Snapshot},
};
use borough_config::{Namespace, PlaneRef};
use borough_manifest::{
    Inject,
    auto::{self, Change, Decision},
};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use serde_json::Value;
use tokio::sync::watch;

use crate::{
    config::Config,
    controller_status::{InjectionProblems, SharedStatus},
    directory::{DirectoryReader, PodEntry},
    election::Election,
};

/// Limits the writes to one workload. Each can cause a rollout, and another controller may be
/// undoing them.
const WRITE_QUOTA: Quota = Quota::per_hour(NonZeroU32::new(12).expect("not zero"))
    .allow_burst(NonZeroU32::new(6).expect("not zero"));
const ROLLING_KINDS: [&str; 3] = ["Deployment", "StatefulSet", "DaemonSet"];

pub(crate) struct InjectionController {
    pub(crate) config: Arc<Config>,
    pub(crate) cluster: Arc<dyn Cluster>,
    pub(crate) election: Arc<Election>,
    pub(crate) directory: DirectoryReader,
    pub(crate) status: SharedStatus,
}

struct Injector<'a> {
    controller: &'a InjectionController,
    namespace: &'a Namespace,
    agent: &'a dyn Agent,
    workloads: &'a dyn Workloads,
    hasher: RandomState,
}

/// What is remembered of one workload.
struct WorkloadState {
    /// The latest generation that needs no change.
    settled: Option<i64>,
    /// A hash of the workload's pod template, as the plane last left it.
    template: Option<u64>,
    problem: Option<String>,
    writes: DefaultDirectRateLimiter,
    /// The rate limit has allowed a write that has not succeeded yet.
    may_write: bool,
}

/// Injects in one member for as long as it consents. That consent is polled, as membership is.
pub(crate) async fn keep_injecting(
    controller: &InjectionController,
    namespace: &Namespace,
    agent: &dyn Agent,
) -> ! {
    let pause = || tokio::time::sleep(2 * controller.cluster.consent_interval());
    loop {
        if let Ok(Some(workloads)) = agent.workloads().await {
            let snapshot = watch::Sender::default();
            let injector = Injector {
                controller,
                namespace,
                agent,
                workloads: &*workloads,
                hasher: RandomState::new(),
            };
            let withdrawn = async {
                while !matches!(agent.workloads().await, Ok(None)) {
                    pause().await;
                }
            };
            tokio::select! {
                () = withdrawn => {}
                () = workloads.follow(&snapshot) => {}
                never = injector.run(snapshot.subscribe()) => never,
            }
            controller.status.send_modify(|status| drop(status.injections.remove(namespace)));
        }
        pause().await;
    }
}

/// Lists the workloads that ask for a proxy and have none. `problems` is `None` if the plane may
/// not inject in their namespace.
pub(crate) fn uninjected<'a>(
    plane: &PlaneRef,
    pods: impl Iterator<Item = &'a PodEntry>,
    problems: Option<InjectionProblems>,
) -> Vec<Uninjected> {
    let may_inject = problems.is_some();
    let mut problems = problems.unwrap_or_default();
    for pod in pods.filter(|entry| entry.identity.is_none()).map(|entry| &entry.pod) {
        if pod.finished
            || pod.is_terminating
            || !pod
                .inject_request
                .as_ref()
                .is_some_and(|inject_request| inject_request.is_for(plane, pod.plane.as_ref()))
        {
            continue;
        }
        let reason = match &*pod.workload.kind {
            _ if !may_inject => "the namespace does not let the plane inject".to_owned(),
            kind if ROLLING_KINDS.contains(&kind) => format!(
                "its pod {} is older than the injection, so finish its rollout or delete that pod",
                pod.name
            ),
            "Pod" => "a pod cannot be changed once it exists".to_owned(),
            "Job" => "a Job cannot be changed once it exists".to_owned(),
            kind => format!("its pods are made by a {kind}, which the plane does not change"),
        };
        problems.entry(format!("{}/{}", pod.workload.kind, pod.workload.name)).or_insert(reason);
    }
    problems
        .into_iter()
        .map(|(workload, reason)| Uninjected { workload, reason: text::printable(&reason) })
        .collect()
}

impl Injector<'_> {
    async fn run(&self, mut snapshots: watch::Receiver<Snapshot>) -> ! {
        let mut all = HashMap::<ObjectRef, WorkloadState>::new();
        let mut terms = self.controller.election.subscribe();
        loop {
            let Snapshot { candidates, errors, .. } = snapshots.borrow_and_update().clone();
            let candidates: Vec<_> =
                candidates.into_values().flatten().flat_map(BTreeMap::into_values).collect();
            let mut before = std::mem::take(&mut all);
            let mut is_behind = false;
            let mut problems: InjectionProblems =
                errors.into_iter().map(|(kind, error)| (kind.to_owned(), error)).collect();
            for Candidate { workload, generation } in
                candidates.iter().map(|candidate| &**candidate)
            {
                let new = || WorkloadState {
                    settled: None,
                    template: None,
                    problem: None,
                    writes: RateLimiter::direct(WRITE_QUOTA),
                    may_write: false,
                };
                let mut state = before.remove(workload).unwrap_or_else(new);
                if state.settled < Some(*generation) {
                    let problem = self
                        .reconcile(workload, &mut state)
                        .await
                        .unwrap_or_else(|error| Some(error.to_string()));
                    if let Some(problem) =
                        problem.as_ref().filter(|now| state.problem.as_ref() != Some(now))
                    {
                        self.record(workload, true, "NotInjected", problem).await;
                    }
                    state.problem = problem;
                    is_behind |= state.settled < Some(*generation);
                }
                problems.extend(
                    state
                        .problem
                        .clone()
                        .map(|problem| (format!("{}/{}", workload.kind, workload.name), problem)),
                );
                all.insert(workload.clone(), state);
            }
            self.controller.status.send_if_modified(|status| {
                status.injections.insert(self.namespace.clone(), problems.clone()) != Some(problems)
            });
            tokio::select! {
                _ = snapshots.changed() => {}
                _ = terms.changed() => {}
                () = tokio::time::sleep(self.controller.cluster.consent_interval()), if is_behind => {}
            }
        }
    }

    /// Brings one workload up to date. Returns why it stays without the proxy that it asks for, if
    /// it does.
    async fn reconcile(
        &self,
        workload: &ObjectRef,
        state: &mut WorkloadState,
    ) -> Result<Option<String>, ClusterError> {
        let config = &self.controller.config;
        let image =
            config.proxy_image.parse().map_err(|error| ClusterError::new("inject", error))?;
        let options = Inject {
            image_pull_policy: config.image_pull_policy,
            image_pull_secrets: config.image_pull_secrets.clone(),
            ..Inject::new(config.plane.clone(), image)
        };
        let hash =
            |object: &Value| self.hasher.hash_one(auto::template_of(object).map(Value::to_string));
        // Conflicts are common, because a workload's controller writes its status many times during
        // a rollout.
        for _attempt in 0..5 {
            let live = self.workloads.read(workload).await?;
            let is_rolling = state.template.is_some_and(|before| before != hash(&live));
            let (stored, problem) = match auto::decide(&live, &options, is_rolling) {
                Decision::Leave => (live, None),
                Decision::Skip(reason) => (live, Some(reason)),
                Decision::Write(_, Change::Injected)
                    if auto::names_no_plane(&live) && self.is_newcomer() =>
                {
                    (
                        live,
                        Some(format!(
                            "the pods here are another plane's, so its annotation must name {} to get this one",
                            config.plane
                        )),
                    )
                }
                Decision::Write(..) if !self.controller.election.is_writer() => return Ok(None),
                Decision::Write(object, change) => {
                    state.may_write = state.may_write || state.writes.check().is_ok();
                    if !state.may_write {
                        return Ok(Some("something keeps undoing its injection, so the plane waits before it tries again".into()));
                    }
                    let Some(stored) = self.workloads.replace(workload, &object).await? else {
                        continue;
                    };
                    state.may_write = false;
                    let (reason, message) = match change {
                        Change::Injected => ("Injected", "its pods get the proxy"),
                        Change::Mended => ("Updated", "its proxy was brought up to date"),
                        Change::Uninjected => ("Uninjected", "it asks for the proxy no longer"),
                    };
                    let need = self.pull_secret_need().filter(|_| change != Change::Uninjected);
                    let message = message.to_owned() + &need.unwrap_or_default();
                    self.record(workload, false, reason, &message).await;
                    (stored, None)
                }
            };
            state.settled = stored["metadata"]["generation"].as_i64();
            state.template = Some(hash(&stored));
            return Ok(problem);
        }
        Ok(None)
    }

    /// The plane may read no Secret of a member, so it can only say which one must be there.
    fn pull_secret_need(&self) -> Option<String> {
        let config = &self.controller.config;
        let secrets = &config.image_pull_secrets;
        (!secrets.is_empty() && *self.namespace != config.plane.namespace).then(|| {
            format!(". The proxy's image needs the pull Secret {} here", secrets.join(" or "))
        })
    }

    /// Whether all meshed pods here belong to another plane. Until a move has begun, their proxies
    /// may not trust this one.
    fn is_newcomer(&self) -> bool {
        let directory = self.controller.directory.current();
        let mut planes = directory
            .pods_in(self.namespace)
            .filter(|entry| !entry.is_borough_component())
            .filter_map(|entry| entry.pod.plane.as_ref())
            .peekable();
        planes.peek().is_some() && planes.all(|plane| *plane != self.controller.config.plane)
    }

    async fn record(&self, workload: &ObjectRef, is_warning: bool, reason: &str, message: &str) {
        if !self.controller.election.is_writer() {
            return;
        }
        let event =
            Event { is_warning, reason: reason.to_owned(), message: text::printable(message) };
        tracing::info!(namespace = %self.namespace, kind = workload.kind, name = workload.name, reason, "{}", event.message);
        if let Err(error) = self.agent.record_event(workload, &event).await {
            tracing::warn!("{error}");
        }
    }
}
