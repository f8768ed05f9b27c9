//! Gives a member's metrics up, and takes them from another replica while reports go on arriving.

use std::time::Duration;

use borough_api::v1::{CounterReport, share_response::Message};
use borough_config::{Namespace, PodUid};
use tokio::sync::watch;

use super::{
    MetricsStore, failed_dials,
    holding::{Backlog, Holding},
    intake::Intake,
    member::MemberRecord,
    recording::Recording,
    series_set::SeriesSet,
};
use crate::{
    directory::Directory,
    metrics::{known_series::KnownSeries, losses::Detail},
};

/// Takes the history of some members. Their reports wait meanwhile, and those that the history lacks are
/// counted after it. If this is dropped unfinished, the members are not held.
pub(crate) struct Transfer<'a> {
    store: &'a MetricsStore,
    namespaces: &'a [Namespace],
    intake: Intake<'a>,
}

impl MetricsStore {
    pub(crate) fn holds(&self, namespace: &Namespace) -> bool {
        self.with_member(namespace, MemberRecord::is_held)
    }

    /// The members that this replica cannot answer for.
    pub(crate) fn lacking(&self) -> Vec<String> {
        self.names_where(|holding| !matches!(holding, Holding::Here))
    }

    /// The members whose counters this replica has no use for.
    pub(crate) fn skipped(&self) -> Vec<String> {
        self.names_where(|holding| matches!(holding, Holding::Elsewhere))
    }

    /// Changes when either of those lists may have.
    pub(crate) fn subscribe_to_holdings(&self) -> watch::Receiver<()> {
        self.holdings_changed.subscribe()
    }

    /// Drops a member's metrics. It does nothing while a handover runs, which may be of that member.
    pub(crate) fn release(&self, namespace: &Namespace, directory: &Directory) {
        let is_released = self.with_member_mut(namespace, directory, |member| {
            let may_release = member.is_held() && !self.is_handing_over();
            if may_release {
                member.release();
            }
            may_release
        });
        if is_released {
            self.holdings_changed.send_replace(());
        }
    }

    /// Holds a member whose history no replica has any more.
    pub(crate) fn hold_anew(&self, namespace: &Namespace, directory: &Directory) {
        self.with_member_mut(namespace, directory, |member| {
            member.hold();
            member.losses.note(Detail::Totals, self.now());
        });
        self.holdings_changed.send_replace(());
    }

    /// For a replica that starts, and finds no other to take its share from.
    pub(crate) fn hold_all(&self) {
        for (_, shard) in self.shards.all() {
            shard.lock().hold();
        }
        self.holdings_changed.send_replace(());
    }

    /// There must be only one at a time.
    pub(crate) fn transfer<'a>(
        &'a self,
        namespaces: &'a [Namespace],
        directory: &Directory,
    ) -> Transfer<'a> {
        for namespace in namespaces {
            self.with_member_mut(namespace, directory, |member| {
                if !member.is_held() {
                    member.await_history();
                }
            });
        }
        self.holdings_changed.send_replace(());
        Transfer { store: self, namespaces, intake: Intake::of_transfer(self) }
    }

    fn names_where(&self, wanted: fn(&Holding) -> bool) -> Vec<String> {
        let shards = self.shards.all().into_iter();
        let shards = shards.filter(|(_, shard)| wanted(&shard.lock().holding));
        let mut names = Vec::from_iter(shards.map(|(namespace, _)| namespace.to_string()));
        names.sort_unstable();
        names
    }
}

impl Transfer<'_> {
    /// For a report that came before the transfer began, and may not have reached the other replica yet.
    pub(crate) fn add_earlier(
        &self,
        namespace: &Namespace,
        pod: &PodUid,
        instance: u64,
        report: &CounterReport,
        directory: &Directory,
    ) {
        let now = self.store.now();
        if let Some(shard) = self.store.shards.get(namespace)
            && let Holding::Arriving(backlog) = &mut shard.lock().holding
        {
            backlog.push(pod, instance, report, now);
        }
        let at = now.saturating_sub(Duration::from_millis(report.age_millis));
        let recording = Recording { namespace, pod, directory, at, now };
        failed_dials::count_if_recent(self.store, &recording, instance, report);
    }

    pub(crate) fn take(&mut self, pod: Option<PodUid>, message: Message, directory: &Directory) {
        self.intake.take(pod, message, false, directory);
    }

    /// Comes after the history's last message.
    pub(crate) fn finish(self, directory: &Directory) {
        for namespace in self.namespaces {
            self.count_backlog(namespace, directory);
        }
    }

    fn count_backlog(&self, namespace: &Namespace, directory: &Directory) {
        let Some(shard) = self.store.shards.get(namespace) else { return };
        let mut member = shard.lock();
        let Holding::Arriving(backlog) = &mut member.holding else { return };
        let backlog = std::mem::take(backlog);
        member.holding = Holding::Here;
        let now = self.store.now();
        if backlog.has_overflowed() {
            member.losses.note(Detail::Totals, now);
        }
        let (reports, dials) = backlog.in_order();
        for waiting in reports {
            let Some(report) = waiting.report() else { continue };
            let at = waiting.at;
            let recording = Recording { namespace, pod: &waiting.pod, directory, at, now };
            recording.count_of_instance(&mut member, waiting.instance, &report);
        }
        for dials in dials {
            member.add_dials(dials, namespace, directory, now);
        }
        for record in member.pods.values_mut().filter(|record| !record.health.connected) {
            record.series.close_connections();
        }
    }
}

impl Drop for Transfer<'_> {
    fn drop(&mut self) {
        for shard in self.namespaces.iter().filter_map(|namespace| self.store.shards.get(namespace))
        {
            let mut member = shard.lock();
            if !member.is_held() {
                // What has come of the history must not keep the stored metrics from being taken.
                member.await_history();
                member.release();
            }
        }
        self.store.holdings_changed.send_replace(());
    }
}

impl MemberRecord {
    fn hold(&mut self) {
        if matches!(self.holding, Holding::Elsewhere) {
            self.holding = Holding::Here;
        }
    }

    fn release(&mut self) {
        self.start_afresh(Holding::Elsewhere);
        for record in self.pods.values_mut() {
            record.known = KnownSeries::default();
            if record.is_local {
                record.series.drop_before(Duration::MAX);
            } else {
                record.series = SeriesSet::default();
            }
        }
    }

    /// Forgets all that the history will say.
    fn await_history(&mut self) {
        self.start_afresh(Holding::Arriving(Backlog::default()));
        for record in self.pods.values_mut() {
            record.series = SeriesSet::default();
            record.last_sequence = 0;
            record.other_instances.clear();
            record.missed_at = None;
            record.owes_reports = false;
            record.has_taken_slots = false;
        }
    }

    /// Keeps only the pods' records, which say whose proxies are connected.
    fn start_afresh(&mut self, holding: Holding) {
        let Self { uid, dropped_uid, pods, .. } = std::mem::take(self);
        *self = Self { uid, dropped_uid, pods, holding, ..Self::default() };
    }
}
