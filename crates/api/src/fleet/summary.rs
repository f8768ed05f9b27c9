//! All planes together. A plane that several entries reach counts once.

use std::{
    collections::{BTreeMap, HashMap},
    time::SystemTime,
};

use super::{Entry, Metrics, Report, Snapshot, Status};

#[derive(Debug, Default)]
pub struct Summary<'a> {
    /// How many planes have each status. A plane has the worst that any of its entries saw.
    pub statuses: BTreeMap<Status, usize>,
    /// How many planes run each release.
    pub versions: BTreeMap<&'a str, usize>,
    /// The earliest expiry of any root or issuer, and its plane.
    pub first_expiry: Option<(SystemTime, &'a Entry)>,
    pub total: Metrics,
    /// Members that no entry may read.
    pub left_out: usize,
    /// How many planes have partial traffic.
    pub partial: usize,
    /// For each report that is of the same plane as an earlier one, the index of the first.
    pub repeats: BTreeMap<usize, usize>,
}

impl<'a> Summary<'a> {
    pub fn of(reports: impl IntoIterator<Item = &'a Report>) -> Self {
        let mut sum = Self::default();
        let mut first_by_id = HashMap::new();
        let mut planes = BTreeMap::<usize, Vec<&Report>>::new();
        for (index, report) in reports.into_iter().enumerate() {
            // Names cannot tell: clusters have planes of one name, and a cluster has many URLs.
            let id = report.snapshot.as_ref().map(|snapshot| &snapshot.plane_id);
            let first = match id.filter(|id| !id.is_empty()) {
                Some(id) => *first_by_id.entry((&report.entry.plane, id)).or_insert(index),
                None => index,
            };
            if first != index {
                sum.repeats.insert(index, first);
            }
            planes.entry(first).or_default().push(report);
        }
        for reports in planes.values() {
            sum.add_plane(reports);
        }
        sum
    }

    pub fn planes(&self) -> usize {
        self.statuses.values().sum()
    }

    pub fn count(&self, status: Status) -> usize {
        self.statuses.get(&status).copied().unwrap_or_default()
    }

    /// `reports` are all of one plane, and each may have read other members.
    fn add_plane(&mut self, reports: &[&'a Report]) {
        let Some(worst) = reports.iter().max_by_key(|report| report.status) else { return };
        *self.statuses.entry(worst.status).or_default() += 1;
        let snapshots =
            Vec::from_iter(reports.iter().filter_map(|report| report.snapshot.as_ref()));
        let Some(&first) = snapshots.first() else {
            self.total.is_partial = true;
            return;
        };
        *self.versions.entry(&first.version).or_default() += 1;
        let expiries = first.root_expiry.into_iter().chain(first.issuer_expiry);
        let expiries = expiries.map(|expiry| (expiry, &reports[0].entry));
        self.first_expiry =
            self.first_expiry.into_iter().chain(expiries).min_by_key(|expiry| expiry.0);

        let mut members = BTreeMap::new();
        for (namespace, metrics) in snapshots.iter().flat_map(|snapshot| &snapshot.namespaces) {
            members.entry(namespace).or_insert(metrics);
        }
        let unread = member_count(first).saturating_sub(members.len());
        let has_unanswered = snapshots.iter().any(|snapshot| snapshot.unanswered > 0);
        let mut total = Metrics { is_partial: has_unanswered && unread > 0, ..Metrics::default() };
        for metrics in members.values() {
            total.add(metrics);
        }
        self.partial += usize::from(total.is_partial);
        self.total.add(&total);
        self.left_out +=
            snapshots.iter().map(|snapshot| snapshot.left_out).fold(unread, usize::min);
    }
}

fn member_count(snapshot: &Snapshot) -> usize {
    snapshot.namespaces.len() + snapshot.left_out + snapshot.unanswered
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of a plane with three members, each of which has had 7 requests.
    fn report(plane_id: &str, read: &[&str]) -> Report {
        let metrics = Metrics { requests: 7, ..Metrics::default() };
        let snapshot = Snapshot {
            plane_id: plane_id.into(),
            namespaces: read.iter().map(|name| (name.parse().unwrap(), metrics.clone())).collect(),
            left_out: 3 - read.len(),
            ..Snapshot::default()
        };
        Report {
            entry: Entry::new("eu", "a/main".parse().unwrap()),
            status: Status::Healthy,
            findings: Vec::new(),
            snapshot: Some(snapshot),
        }
    }

    #[test]
    fn each_member_of_a_plane_that_is_reached_twice_counts_once() {
        let reports = [report("one", &["a", "b"]), report("one", &["b", "c"])];
        let sum = Summary::of(&reports);
        assert_eq!((sum.planes(), sum.total.requests, sum.left_out), (1, 21, 0));
        assert_eq!(sum.repeats, [(1, 0)].into());
    }

    #[test]
    fn a_plane_has_the_worst_status_that_any_entry_saw() {
        let failing = Report { status: Status::Failing, ..report("one", &["b"]) };
        let reports = [report("one", &["a"]), failing];
        assert_eq!(Summary::of(&reports).statuses, [(Status::Failing, 1)].into());
    }

    #[test]
    fn planes_of_one_name_with_other_ids_or_none_all_count() {
        let reports = ["one", "two", "", ""].map(|id| report(id, &["a"]));
        let sum = Summary::of(&reports);
        assert_eq!((sum.planes(), sum.total.requests), (4, 28));
    }
}
