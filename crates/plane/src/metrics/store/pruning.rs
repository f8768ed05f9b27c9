//! Moves the series of deleted pods to their workloads, and forgets what is too old or does not fit.

use std::time::Duration;

use borough_config::{Namespace, PodUid};

use super::{
    MetricsStore,
    holding::Holding,
    member::{MemberRecord, PodRecord},
    series_set::{SeriesSet, Usage},
};
use crate::{
    directory::Directory,
    metrics::{
        losses::{Detail, Losses},
        series::{self, HOUR, MAX_WINDOW},
    },
};

const PODS_PER_STEP: usize = 64;
/// A deleted pod keeps its record for so long, as reports from it and about it are still on their way.
const LINGER: Duration = Duration::from_secs(30);
/// A proxy that is away for so long while its pod is ready has counted calls that the plane lacks.
const ABSENCE: Duration = Duration::from_secs(10);
/// A member whose series take more than its share gives up its oldest hours, but never the last one.
/// The share is at most the first of these, and less if all members together would pass the second.
const HISTORY_BYTES_PER_MEMBER: usize = 40 << 20;
const HISTORY_BYTES: usize = 96 << 20;

impl MetricsStore {
    pub(crate) fn forget_former_members(&self, directory: &Directory) {
        self.follow(directory, self.now());
    }

    /// Does a part of the work at each step of the iterator, so that the plane can serve in between.
    pub(crate) fn prune(&self, directory: &Directory, now: Duration) -> impl Iterator<Item = ()> {
        self.prune_within(HISTORY_BYTES, directory, now)
    }

    pub(crate) fn prune_within(
        &self,
        room: usize,
        directory: &Directory,
        now: Duration,
    ) -> impl Iterator<Item = ()> {
        self.follow(directory, now);
        let share = self.history_share(room);
        let mut steps = Vec::new();
        for (namespace, shard) in self.shards.all() {
            let pods = Vec::from_iter(shard.lock().pods.keys().cloned());
            steps.extend(
                pods.chunks(PODS_PER_STEP).map(|pods| (namespace.clone(), Some(pods.to_vec()))),
            );
            steps.push((namespace, None));
        }
        steps.into_iter().map(move |(namespace, pods)| {
            let Some(shard) = self.shards.get(&namespace) else { return };
            let mut member = shard.lock();
            if matches!(member.holding, Holding::Arriving(_)) {
                return;
            }
            // A handover would miss a pod that moved while it ran, or send it twice.
            let may_retire = !self.is_handing_over();
            let Some(pods) = pods else { return member.prune(&namespace, share, directory, now) };
            for pod in &pods {
                member.prune_pod(&namespace, pod, directory, now);
                if may_retire {
                    member.retire_if_due(&namespace, pod, now);
                }
            }
        })
    }

    fn follow(&self, directory: &Directory, now: Duration) {
        let mut former = std::mem::take(&mut self.state.lock().former_members);
        for (namespace, shard) in self.shards.all() {
            let mut member = shard.lock();
            member.follow(directory.member(&namespace));
            if let Some(uid) = member.dropped_uid.take() {
                former.insert(namespace, (uid, now));
                self.holdings_changed.send_replace(());
            }
            if member.uid.is_none() {
                member.pods.retain(|_, record| record.health.connected);
            }
        }
        self.shards.remove_unused(|member| member.uid.is_none() && member.pods.is_empty());
        // A namespace that joins again lacks what it had counted before it left.
        for (namespace, (uid, dropped_at)) in former {
            if directory.member(&namespace).is_some_and(|member| member.namespace_uid == uid) {
                self.with_member_mut(&namespace, directory, |member| {
                    member.losses.note(Detail::Totals, dropped_at);
                });
            } else if dropped_at > series::window_start(MAX_WINDOW, now) {
                self.state.lock().former_members.insert(namespace, (uid, dropped_at));
            }
        }
    }

    /// Members that need less than an equal part leave the rest to the others.
    fn history_share(&self, mut room: usize) -> usize {
        let mut sizes =
            Vec::from_iter(self.shards.all().iter().map(|(_, shard)| shard.lock().usage.bytes));
        sizes.sort_unstable();
        for (index, size) in sizes.iter().enumerate() {
            let share = room / (sizes.len() - index);
            if *size > share {
                return share.min(HISTORY_BYTES_PER_MEMBER);
            }
            room -= size;
        }
        HISTORY_BYTES_PER_MEMBER
    }
}

impl MemberRecord {
    fn prune_pod(
        &mut self,
        namespace: &Namespace,
        pod: &PodUid,
        directory: &Directory,
        now: Duration,
    ) {
        let Some(record) = self.pods.get_mut(pod) else { return };
        let is_listed = directory.member(namespace).is_some_and(|member| member.is_listed);
        if let Some(entry) = directory.pod_in(namespace, pod) {
            record.observe(entry);
            record.owes_reports |= directory.expects_reports(entry) && record.is_long_away(now);
        } else if is_listed && !record.health.connected && record.gone_at.is_none() {
            // A connected pod is not gone: another replica can pass on its reports before this one has
            // listed it.
            record.gone_at = Some(now);
            let never_came = std::mem::take(&mut record.owes_reports).then_some(now);
            if let Some(until) = never_came.or(record.missed_at) {
                self.losses.note(Detail::Totals, until);
            }
        }
        record.known.prune(now);
        // Until the member has been listed, all of its pods would seem to be gone.
        if is_listed {
            prune_set(&mut record.series, &mut self.losses, self.horizon, directory, now);
            record.series.hosts.prune(self.usage.hosts, now);
        }
    }

    fn retire_if_due(&mut self, namespace: &Namespace, pod: &PodUid, now: Duration) {
        let is_due = |record: &PodRecord| {
            !record.health.connected && record.gone_at.is_some_and(|at| at + LINGER <= now)
        };
        if !self.pods.get(pod).is_some_and(is_due) {
            return;
        }
        let Some(PodRecord { observer: Some(observer), series, .. }) = self.pods.remove(pod) else {
            return;
        };
        self.usage.subtract(series.usage());
        let (retired, usage) = self.retired_set(observer.without_pod(), namespace, now);
        for (key, series) in series.iter() {
            retired.absorb(key.clone(), series, usage);
        }
    }

    /// The last step for a member, after those for its pods.
    fn prune(&mut self, namespace: &Namespace, share: usize, directory: &Directory, now: Duration) {
        self.behind_services.clear();
        self.retired.retain(|_, set| {
            prune_set(set, &mut self.losses, self.horizon, directory, now);
            set.hosts.prune(self.usage.hosts, now);
            !set.is_empty()
        });
        for totals in [&mut self.totals, &mut self.host_totals] {
            totals.prune(directory.pods_in(namespace).map(|entry| &entry.pod.workload), now);
        }
        let sets = self.pods.values().map(|record| &record.series).chain(self.retired.values());
        self.usage = Usage::default();
        for set in sets {
            self.usage.add(set.usage());
        }
        if self.usage.bytes > share {
            let oldest = series::window_start(MAX_WINDOW, now);
            // This is the edge of a slot of every width, and at least an hour ago.
            let latest = oldest + MAX_WINDOW - HOUR;
            self.horizon = latest.min(self.horizon.max(oldest) + HOUR);
        }
    }
}

impl PodRecord {
    fn is_long_away(&self, now: Duration) -> bool {
        !self.health.connected && self.left_at.is_some_and(|at| at + ABSENCE <= now)
    }
}

fn prune_set(
    set: &mut SeriesSet,
    losses: &mut Losses,
    horizon: Duration,
    directory: &Directory,
    now: Duration,
) {
    if horizon > series::window_start(MAX_WINDOW, now) && set.drop_before(horizon) {
        losses.note(Detail::Totals, horizon);
    }
    set.prune(directory, now);
    if set.make_room(now) {
        losses.note(Detail::Peers, now - HOUR);
    }
}
