//! Metrics outlive their pods and reach back a day, and what is lost is marked.

use std::time::Duration;

use borough_api::v1::{
    CounterReport, Direction::Inbound, Hello, SeriesDelta, SeriesKey, StatRequest,
    stat_request::Peer,
};

use super::{MINUTE, busy_store, calls, edge_list, heavy, read, report, retire, rows};
use crate::{
    access::StatPermit,
    attest::Attested,
    directory::{Directory, fixtures::*},
    metrics::{
        fixtures::*,
        losses::Detail,
        series::{HOUR, MAX_WINDOW},
        stat::stat,
        store::{MAX_SERIES, MetricsStore, WindowMetrics},
    },
};

fn rolled() -> Directory {
    directory(vec![pod("web-1"), pod("api-3")], vec![service("api")], vec![])
}

/// api-1 reports each of these, with its age.
pub(super) fn store_of(
    reports: impl IntoIterator<Item = (Duration, Vec<SeriesDelta>)>,
) -> MetricsStore {
    let store = MetricsStore::new();
    let shop = shop();
    let session = store.connect(&Attested::assume(&shop, "api-1"), &Hello::default());
    for ((age, series), sequence) in reports.into_iter().zip(1..) {
        let age_millis = age.as_millis() as u64;
        session.record(
            &CounterReport { sequence, age_millis, series, ..Default::default() },
            &shop,
            store.now(),
        );
    }
    drop(session);
    store
}

pub(super) fn over(store: &MetricsStore, directory: &Directory, window: Duration) -> WindowMetrics {
    store.read(&StatPermit::assume("shop"), directory, window, store.now())
}

pub(super) fn requests(metrics: &WindowMetrics) -> u64 {
    metrics.observations.iter().map(|seen| seen.counters.requests).sum()
}

#[test]
fn a_workload_its_service_and_its_edges_keep_the_counts_of_deleted_pods() {
    let store = busy_store();
    let rolled = rolled();
    let assert_kept = || {
        let rows = |target| rows(&store, &rolled, target, None).unwrap();
        assert_eq!(
            ["namespace", "deployment", "service", "pod"].map(rows),
            ["shop=17", "api=17 web=0", "api=17", "api-3=0 web-1=0"]
        );
        assert_eq!(edge_list(&store, &rolled, "workload"), "teller>api=10 web>api=7");
    };
    assert_kept();
    retire(&store, &rolled);
    assert_kept();
    assert!(!read(&store, &rolled).has_gaps(Detail::Pods));
    assert!(!edge_list(&store, &rolled, "pod").contains("api-1"));
}

#[test]
fn a_workload_with_no_pod_left_has_a_row_while_its_calls_are_in_the_window() {
    let store = busy_store();
    let empty = directory(vec![], vec![], vec![]);
    retire(&store, &empty);
    assert_eq!(rows(&store, &empty, "deployment/api", None).unwrap(), "api=17");
    let later = store.read(&StatPermit::assume("shop"), &empty, MINUTE, store.now() + 2 * MINUTE);
    assert_eq!(stat(&later, &empty, StatRequest::default()).unwrap().rows, []);
}

#[test]
fn the_pods_of_many_rollouts_take_the_series_of_one() {
    let store = MetricsStore::new();
    for index in 0..50 {
        let name = format!("api-{index}");
        let now = directory(vec![pod("web-1"), pod(&name)], vec![service("api")], vec![]);
        let session = store.connect(&Attested::assume(&now, &name), &Hello::default());
        let series = vec![calls(key(Inbound, "web-1"), 1)];
        session.record(
            &CounterReport { sequence: 1, series, ..Default::default() },
            &now,
            store.now(),
        );
        drop(session);
        retire(&store, &now);
    }
    assert_eq!(store.series_count(), 2);
    assert_eq!(rows(&store, &rolled(), "deployment/api", None).unwrap(), "api=50");
}

#[test]
fn calls_that_are_reported_after_their_callers_deletion_still_name_its_workload() {
    let store = MetricsStore::new();
    report(&store, "web-1", vec![]);
    let without_web = directory(vec![pod("api-1")], vec![], vec![]);
    store.prune(&without_web, store.now()).for_each(drop);
    let session = store.connect(&Attested::assume(&without_web, "api-1"), &Hello::default());
    let series = vec![calls(key(Inbound, "web-1"), 2)];
    session.record(
        &CounterReport { sequence: 1, series, ..Default::default() },
        &without_web,
        store.now(),
    );
    assert_eq!(edge_list(&store, &without_web, "workload"), "web>api=2");
}

#[test]
fn counts_reach_back_a_day_and_no_further() {
    let ages = [30 * HOUR, 23 * HOUR, 3 * HOUR, MINUTE];
    let store = store_of(ages.map(|age| (age, vec![calls(key(Inbound, "web-1"), 1)])));
    let rolled = rolled();
    retire(&store, &rolled);
    assert_eq!(
        [HOUR, 6 * HOUR, MAX_WINDOW].map(|window| requests(&over(&store, &rolled, window))),
        [1, 2, 3]
    );
    store.prune(&rolled, store.now() + MAX_WINDOW + 2 * HOUR).for_each(drop);
    assert_eq!(store.series_count(), 0);
}

#[test]
fn a_missed_report_keeps_its_window_partial_after_the_pod_is_deleted() {
    let store = MetricsStore::new();
    let shop = shop();
    let session = store.connect(&Attested::assume(&shop, "api-1"), &Hello::default());
    for sequence in [1, 3] {
        session.record(&CounterReport { sequence, ..Default::default() }, &shop, store.now());
    }
    drop(session);
    retire(&store, &rolled());
    assert!(read(&store, &rolled()).has_gaps(Detail::Totals));
    let later =
        store.read(&StatPermit::assume("shop"), &rolled(), MINUTE, store.now() + 2 * MINUTE);
    assert!(!later.has_gaps(Detail::Pods));
}

#[test]
fn a_ready_pod_that_was_long_unheard_leaves_a_gap_when_it_is_deleted() {
    let store = busy_store();
    store.prune(&shop(), store.now() + MINUTE / 2).for_each(drop);
    assert!(!read(&store, &shop()).has_gaps(Detail::Totals));
    retire(&store, &rolled());
    assert!(read(&store, &rolled()).has_gaps(Detail::Totals));
}

#[test]
fn a_member_that_leaves_takes_its_metrics_along() {
    let store = busy_store();
    let shop = shop();
    store.prune(&shop.without_member(&"bank".parse().unwrap()), store.now()).for_each(drop);
    let bank = store.read(&StatPermit::assume("bank"), &shop, MINUTE, store.now());
    assert_eq!(requests(&bank), 0);
    assert_eq!(rows(&store, &shop, "namespace", None).unwrap(), "shop=17");
}

#[test]
fn a_member_that_joins_again_has_a_gap_and_a_new_namespace_of_its_name_has_none() {
    let shop = shop();
    for (joined, has_gap) in [(&shop, true), (&with_namespace_uid(&shop, "bank", "second"), false)]
    {
        let store = busy_store();
        store.forget_former_members(&shop.without_member(&"bank".parse().unwrap()));
        store.forget_former_members(joined);
        let bank = store.read(&StatPermit::assume("bank"), joined, MAX_WINDOW, store.now());
        assert_eq!(bank.has_gaps(Detail::Totals), has_gap);
    }
}

#[test]
fn a_new_namespace_never_sees_the_metrics_of_an_earlier_one_of_its_name() {
    let store = busy_store();
    let replaced = with_namespace_uid(&shop(), "bank", "second");
    let permit = StatPermit::assume("bank");
    let bank = || requests(&store.read(&permit, &replaced, MINUTE, store.now()));
    assert_eq!(bank(), 0);
    assert!(store.totals(&permit, &replaced).is_empty());
    store.prune(&replaced, store.now()).for_each(drop);
    assert_eq!(bank(), 0);
}

#[test]
fn a_member_past_its_share_gives_up_its_oldest_hours_and_is_told_so() {
    let store =
        store_of((0..24).rev().map(|hours| (hours * HOUR, Vec::from_iter((0..10).map(heavy)))));
    report(&store, "teller-1", vec![calls(key(Inbound, "teller-1"), 1)]);
    let shop = shop();
    for _ in 0..10 {
        store.prune_within(400_000, &shop, store.now()).for_each(drop);
    }
    let day = over(&store, &shop, MAX_WINDOW);
    assert!((150..240).contains(&requests(&day)), "{}", requests(&day));
    assert!(day.has_gaps(Detail::Totals));
    assert!(!over(&store, &shop, 6 * HOUR).has_gaps(Detail::Pods));
    assert!(
        !store
            .read(&StatPermit::assume("bank"), &shop, MAX_WINDOW, store.now())
            .has_gaps(Detail::Pods)
    );
}

#[test]
fn callers_of_earlier_hours_do_not_keep_a_new_one_out() {
    let from = |index| SeriesKey {
        peer_spiffe_id: format!("spiffe://main.shop.borough/ns/bank/sa/a{index}"),
        ..key(Inbound, "gone")
    };
    let store =
        store_of([(2 * HOUR, (0..MAX_SERIES).map(|index| calls(from(index), 1)).collect())]);
    let shop = shop();
    store.prune(&shop, store.now()).for_each(drop);
    let session = store.connect(&Attested::assume(&shop, "api-1"), &Hello::default());
    let series = vec![calls(key(Inbound, "web-1"), 5)];
    session.record(
        &CounterReport { sequence: 2, series, ..Default::default() },
        &shop,
        store.now(),
    );

    let from_web = Some(Peer::From(resource("deployment/web")));
    assert_eq!(rows(&store, &shop, "deployment/api", from_web).unwrap(), "api=5");
    let day = over(&store, &shop, MAX_WINDOW);
    assert_eq!(requests(&day), MAX_SERIES as u64 + 5);
    assert_eq!([Detail::Totals, Detail::Peers].map(|detail| day.has_gaps(detail)), [false, true]);
}
