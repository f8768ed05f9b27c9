//! Gives a proxy to each workload that asks for one, in a member that lets the plane change them.
//!
//! There is no webhook, so the plane acts after a workload was written, as one more manager of it.

use std::{
    collections::{BTreeMap, HashMap},
    hash::{BuildHasher, RandomState},
    num::NonZeroU32,
};

use borough_api::{text, v1::Uninjected};
use borough_cluster::{
    Agent, ClusterError, Event, Workloads,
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

use crate::{Plane, directory::PodEntry};

/// Each write can be a rollout, and something else may be undoing them.
const WRITES: Quota = Quota::per_hour(NonZeroU32::new(12).expect("not zero"))
    .allow_burst(NonZeroU32::new(6).expect("not zero"));
const REACHED: [&str; 3] = ["Deployment", "StatefulSet", "DaemonSet"];

/// Why a workload has no proxy, by `KIND/NAME`.
pub(crate) type Troubles = BTreeMap<String, String>;

struct Injector<'a> {
    plane: &'a Plane,
    namespace: &'a Namespace,
    agent: &'a dyn Agent,
    workloads: &'a dyn Workloads,
    hasher: RandomState,
}

/// What is remembered of one workload.
struct Progress {
    /// The generation that needs nothing more.
    settled: Option<i64>,
    /// A hash of its pod template, as it was last left.
    template: Option<u64>,
    trouble: Option<String>,
    writes: DefaultDirectRateLimiter,
    /// A write was allowed, and has not landed yet.
    may_write: bool,
}

/// Consent is polled, as the membership is.
pub(crate) async fn keep_injecting(plane: &Plane, namespace: &Namespace, agent: &dyn Agent) -> ! {
    let pause = || tokio::time::sleep(2 * plane.cluster.consent_interval());
    loop {
        if let Ok(Some(workloads)) = agent.workloads().await {
            let snapshot = watch::Sender::default();
            let injector = Injector {
                plane,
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
            plane.board.send_modify(|board| drop(board.injections.remove(namespace)));
        }
        pause().await;
    }
}

/// `troubles` is `None` where the plane may not inject.
pub(crate) fn uninjected<'a>(
    plane: &PlaneRef,
    pods: impl Iterator<Item = &'a PodEntry>,
    troubles: Option<Troubles>,
) -> Vec<Uninjected> {
    let (may_inject, mut troubles) = (troubles.is_some(), troubles.unwrap_or_default());
    for pod in pods.filter(|entry| entry.identity.is_none()).map(|entry| &entry.pod) {
        if pod.finished
            || !pod.wish.as_ref().is_some_and(|wish| wish.is_for(plane, pod.plane.as_ref()))
        {
            continue;
        }
        let reason = match &*pod.workload.kind {
            _ if !may_inject => "the namespace does not let the plane inject".to_owned(),
            kind if REACHED.contains(&kind) => format!(
                "its pod {} is older than the injection, so finish its rollout or delete that pod",
                pod.name
            ),
            "Pod" => "a pod cannot be changed once it exists".to_owned(),
            "Job" => "a Job cannot be changed once it exists".to_owned(),
            kind => format!("its pods are made by a {kind}, which the plane does not change"),
        };
        troubles.entry(format!("{}/{}", pod.workload.kind, pod.workload.name)).or_insert(reason);
    }
    troubles
        .into_iter()
        .map(|(workload, reason)| Uninjected { workload, reason: text::printable(&reason) })
        .collect()
}

impl Injector<'_> {
    async fn run(&self, mut snapshots: watch::Receiver<Snapshot>) -> ! {
        let (mut all, mut terms) =
            (HashMap::<ObjectRef, Progress>::new(), self.plane.election.subscribe());
        loop {
            let Snapshot { candidates, errors, .. } = snapshots.borrow_and_update().clone();
            let candidates: Vec<_> =
                candidates.into_values().flatten().flat_map(BTreeMap::into_values).collect();
            let (mut before, mut is_behind) = (std::mem::take(&mut all), false);
            let mut troubles: Troubles =
                errors.into_iter().map(|(kind, error)| (kind.to_owned(), error)).collect();
            for Candidate { workload, generation } in candidates.iter().map(|it| &**it) {
                let new = || Progress {
                    settled: None,
                    template: None,
                    trouble: None,
                    writes: RateLimiter::direct(WRITES),
                    may_write: false,
                };
                let mut progress = before.remove(workload).unwrap_or_else(new);
                if progress.settled < Some(*generation) {
                    let trouble = self
                        .settle(workload, &mut progress)
                        .await
                        .unwrap_or_else(|error| Some(error.to_string()));
                    if let Some(trouble) =
                        trouble.as_ref().filter(|it| progress.trouble.as_ref() != Some(it))
                    {
                        self.record(workload, true, "NotInjected", trouble).await;
                    }
                    progress.trouble = trouble;
                    is_behind |= progress.settled < Some(*generation);
                }
                troubles.extend(
                    progress
                        .trouble
                        .clone()
                        .map(|it| (format!("{}/{}", workload.kind, workload.name), it)),
                );
                all.insert(workload.clone(), progress);
            }
            self.plane.board.send_if_modified(|board| {
                board.injections.insert(self.namespace.clone(), troubles.clone()) != Some(troubles)
            });
            tokio::select! {
                _ = snapshots.changed() => {}
                _ = terms.changed() => {}
                () = tokio::time::sleep(self.plane.cluster.consent_interval()), if is_behind => {}
            }
        }
    }

    /// Returns why the workload stays without the proxy that it asks for.
    async fn settle(
        &self,
        workload: &ObjectRef,
        progress: &mut Progress,
    ) -> Result<Option<String>, ClusterError> {
        let config = &self.plane.config;
        let image =
            config.proxy_image.parse().map_err(|error| ClusterError::new("inject", error))?;
        let options = Inject {
            image_pull_policy: config.image_pull_policy,
            image_pull_secrets: config.image_pull_secrets.clone(),
            ..Inject::new(config.plane.clone(), image)
        };
        let hash =
            |object: &Value| self.hasher.hash_one(auto::template_of(object).map(Value::to_string));
        // Its own controller writes a workload's status many times as it rolls.
        for _attempt in 0..5 {
            let live = self.workloads.read(workload).await?;
            let is_rolling = progress.template.is_some_and(|before| before != hash(&live));
            let (stored, trouble) = match auto::decide(&live, &options, is_rolling) {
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
                Decision::Write(..) if !self.plane.election.is_writer() => return Ok(None),
                Decision::Write(object, change) => {
                    progress.may_write = progress.may_write || progress.writes.check().is_ok();
                    if !progress.may_write {
                        return Ok(Some("something keeps undoing its injection, so the plane waits before it tries again".into()));
                    }
                    let Some(stored) = self.workloads.replace(workload, &object).await? else {
                        continue;
                    };
                    progress.may_write = false;
                    let (reason, message) = match change {
                        Change::Injected => ("Injected", "its pods get the proxy"),
                        Change::Mended => ("Updated", "its proxy was brought up to date"),
                        Change::Uninjected => ("Uninjected", "it asks for the proxy no longer"),
                    };
                    self.record(workload, false, reason, message).await;
                    (stored, None)
                }
            };
            (progress.settled, progress.template) =
                (stored["metadata"]["generation"].as_i64(), Some(hash(&stored)));
            return Ok(trouble);
        }
        Ok(None)
    }

    /// Until a move to this plane has begun, the other's proxies may not trust it.
    fn is_newcomer(&self) -> bool {
        let directory = self.plane.directory();
        let mut planes = directory
            .pods_in(self.namespace)
            .filter(|it| !it.is_boroughs())
            .filter_map(|it| it.pod.plane.as_ref())
            .peekable();
        planes.peek().is_some() && planes.all(|plane| *plane != self.plane.config.plane)
    }

    async fn record(&self, workload: &ObjectRef, is_warning: bool, reason: &str, message: &str) {
        if !self.plane.election.is_writer() {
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
