//! Adds the deltas of a report to its pod's series, and to its member's totals.

use std::time::Duration;

use borough_api::{
    hosts::HostLabel,
    v1::{CounterReport, SeriesDelta, SeriesKey},
};
use borough_config::{Namespace, PodUid};

use super::member::MemberRecord;
use crate::{
    directory::Directory,
    metrics::{
        call_end::CallEnd,
        hashed::{Hashed, hash_of},
        key::Key,
        known_series::Known,
        locality::{KnownZones, Locality},
        series::Counters,
    },
};

/// One report of one pod.
pub(super) struct Recording<'a> {
    pub(super) namespace: &'a Namespace,
    pub(super) pod: &'a PodUid,
    pub(super) directory: &'a Directory,
    /// When the proxy counted it.
    pub(super) at: Duration,
    pub(super) now: Duration,
}

impl Recording<'_> {
    /// Returns false for a duplicate: a proxy repeats a report until it is acknowledged. With `forgives_start`,
    /// a gap before the first report is no loss.
    pub(super) fn count(
        &self,
        member: &mut MemberRecord,
        report: &CounterReport,
        forgives_start: bool,
    ) -> bool {
        member.extend_coverage(self.at);
        let Some(record) = member.pods.get_mut(self.pod) else { return false };
        // A history may have had this report's counts, and does not say that it was the last.
        record.has_last_report |= report.is_last;
        record.owes_reports &= !report.is_last;
        if report.sequence <= record.last_sequence {
            return false;
        }
        if report.sequence - record.last_sequence > 1
            && !(record.last_sequence == 0 && forgives_start)
        {
            record.missed_at = Some(self.at);
        }
        record.last_sequence = report.sequence;
        if let Some(entry) = self.directory.pod_in(self.namespace, self.pod) {
            record.observe(entry);
            if let Some(zone) = self.directory.zone_of(&entry.pod) {
                record.set_zone(zone);
            }
        }
        for delta in &report.series {
            if member.is_held() {
                self.add(member, delta);
            } else {
                self.set_gauge(member, delta);
            }
        }
        true
    }

    /// Like [`Self::count`], for a report that has waited while its proxy may have been started again.
    pub(super) fn count_of_instance(
        &self,
        member: &mut MemberRecord,
        instance: u64,
        report: &CounterReport,
    ) {
        let Some(record) = member.pods.get_mut(self.pod) else { return };
        let present = record.instance;
        if present == instance {
            self.count(member, report, false);
            return;
        }
        let has_last_report = record.has_last_report;
        let owes_reports = record.owes_reports;
        record.switch_to_instance(instance);
        self.count(member, report, false);
        if let Some(record) = member.pods.get_mut(self.pod) {
            record.switch_to_instance(present);
            record.has_last_report = has_last_report;
            record.owes_reports = owes_reports;
        }
    }

    /// Takes the number of open connections, and nothing else.
    fn set_gauge(&self, member: &mut MemberRecord, delta: &SeriesDelta) {
        let Some(reported) = delta.key.as_ref().filter(|_| delta.route.is_none()) else { return };
        let Some(record) = member.pods.get_mut(self.pod) else { return };
        let outside = HostLabel::of_series(reported).map(Key::of_host);
        let in_mesh = Key::of(delta, self.namespace, self.directory)
            .filter(|key| outside.is_none() || key.peer != CallEnd::default());
        for key in outside.into_iter().chain(in_mesh) {
            record.series.update(Hashed::new(key), &mut member.usage, |series| {
                series.open = delta.connections_open;
                series.last_active = self.at;
            });
        }
    }

    fn add(&self, member: &mut MemberRecord, delta: &SeriesDelta) {
        let Some(reported) = &delta.key else { return };
        let hash = hash_of((reported, &delta.route));
        if self.add_known(member, hash, delta).is_some() {
            return;
        }
        let host = HostLabel::of_series(reported);
        if let Some(host) = &host {
            self.add_outside(member, Key::of_host(host.clone()), delta);
        }
        let Some(mut key) = Key::of(delta, self.namespace, self.directory) else { return };
        let mut counters = Counters::of(delta);
        if host.is_some() {
            // A member's pod with no proxy is outside to an Egress, and is also the far end of an edge.
            if key.peer == CallEnd::default() {
                return;
            }
            counters.refusals.clear();
        }
        let own = member.pods.get(self.pod).and_then(|record| record.zone.as_deref());
        let mut zones = KnownZones { own, deleted_peer: None };
        if let Some((end, zone)) = deleted_peer(member, reported, &key) {
            key.peer = end;
            zones.deleted_peer = zone;
        }
        let locality = Locality::of(reported, &key.peer, &zones, self.directory);
        locality.attribute(&mut counters.tcp);
        // The directory may yet learn the far pod, or its zone. An address can pass to another pod.
        let is_settled = host.is_none()
            && (locality != Locality::Unknown || own.is_none())
            && self.is_listed_and_proven(&key.peer);

        let Some(record) = member.pods.get_mut(self.pod) else { return };
        let flow = record
            .workload()
            .map(|workload| member.totals.add(workload, &key, &counters, self.now));
        let open = key.route.is_none().then_some(delta.connections_open);
        let key = Hashed::new(key);
        record.series.add(key.clone(), &counters, open, self.at, &mut member.usage);
        if is_settled
            && record.known.len() <= record.series.len()
            && let Some((key, flow)) = record.series.own_key(&key).zip(flow)
        {
            record.known.insert(hash, Known { key, flow, locality }, self.now);
        }
    }

    /// `None` if the delta has not been added.
    fn add_known(&self, member: &mut MemberRecord, hash: u64, delta: &SeriesDelta) -> Option<()> {
        let record = member.pods.get_mut(self.pod)?;
        let known = record.known.get(hash, self.now)?;
        let mut counters = Counters::of(delta);
        known.locality.attribute(&mut counters.tcp);
        record.series.update_existing(&known.key, &mut member.usage, |series| {
            if known.key.route.is_none() {
                series.open = delta.connections_open;
            }
            series.add(&counters, self.at);
        })?;
        member.totals.add_to(&known.flow, &known.key, &counters, self.now);
        Some(())
    }

    /// A proxy does not read the calls that leave the mesh, so only connections and refusals are taken.
    fn add_outside(&self, member: &mut MemberRecord, key: Key, delta: &SeriesDelta) {
        let Some(record) = member.pods.get_mut(self.pod) else { return };
        let Counters { tcp, refusals, .. } = Counters::of(delta);
        let counters = Counters { tcp, refusals, ..Counters::default() };
        let key = Hashed::new(key);
        if let Some(workload) = record.workload() {
            // The pod's cap holds here too, or one pod could take all the flows of its namespace.
            let fitted = record.series.hosts.fit(key.clone(), member.usage.hosts);
            member.host_totals.add(workload, &fitted, &counters, self.now);
        }
        record.series.add(key, &counters, Some(delta.connections_open), self.at, &mut member.usage);
    }

    fn is_listed_and_proven(&self, peer: &CallEnd) -> bool {
        let entry =
            peer.member_pod().and_then(|(namespace, uid)| self.directory.pod_in(namespace, uid));
        peer.identity.is_some() && entry.is_some()
    }
}

/// The last calls with a pod are reported after its deletion, when only its record still has its workload
/// and its zone.
fn deleted_peer<'a>(
    member: &'a MemberRecord,
    reported: &SeriesKey,
    key: &Key,
) -> Option<(CallEnd, Option<&'a str>)> {
    if key.peer.workload.is_some() || key.peer.identity.is_none() {
        return None;
    }
    let pod: PodUid = reported.peer_pod_uid.parse().ok()?;
    let record = member.pods.get(&pod)?;
    let end = &record.observer.as_ref()?.end;
    (end.identity == key.peer.identity).then(|| (end.clone().without_pod(), record.zone.as_deref()))
}
