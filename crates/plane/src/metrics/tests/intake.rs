//! A proxy that reports the same series again and again, and many that report at once.

use std::{thread, time::Duration};

use borough_api::v1::{
    CounterReport,
    Direction::{Inbound, Outbound},
    Hello, SeriesDelta, StatRequest,
    stat_request::Peer,
};

use super::{MINUTE, busy_store, calls, edge_list, read, retention::over, rows, totals};
use crate::{
    access::StatPermit,
    attest::Attested,
    directory::{Directory, fixtures::*},
    metrics::{
        fixtures::*,
        series::HOUR,
        stat,
        store::{MetricsStore, Session},
    },
};

fn from_web(session: &Session<'_>, store: &MetricsStore, directory: &Directory, sequence: u64) {
    let delta = SeriesDelta { connections_open: sequence, ..calls(key(Inbound, "web-1"), 2) };
    let report = CounterReport { sequence, series: vec![delta], ..Default::default() };
    session.record(&report, directory, store.now());
}

#[test]
fn a_series_that_is_reported_again_adds_to_its_row_its_totals_and_its_gauge() {
    let store = MetricsStore::new();
    let shop = shop();
    let session = store.connect(&Attested::assume(&shop, "api-1"), &Hello::default());
    for sequence in 1..=3 {
        from_web(&session, &store, &shop, sequence);
    }
    assert_eq!(edge_list(&store, &shop, "pod"), "web-1>api-1=6");
    assert_eq!(totals(&store, &shop), [("api".to_owned(), Some("web".to_owned()), 6)]);
    assert_eq!(read(&store, &shop).observations[0].counters.tcp.open, 3);
}

#[test]
fn a_caller_that_is_listed_late_has_its_name_from_the_next_report_on() {
    let store = MetricsStore::new();
    let shop = shop();
    let without_web = directory(vec![pod("api-1")], vec![], vec![]);
    let session = store.connect(&Attested::assume(&shop, "api-1"), &Hello::default());
    from_web(&session, &store, &without_web, 1);
    from_web(&session, &store, &shop, 2);
    let from = Some(Peer::From(resource("pod/web-1")));
    assert_eq!(rows(&store, &shop, "pod/api-1", from).unwrap(), "api-1=2");
}

#[test]
fn a_deleted_callers_series_does_not_come_back_once_it_has_been_merged() {
    let store = MetricsStore::new();
    let shop = shop();
    let without_web = directory(vec![pod("api-1")], vec![], vec![]);
    let _web = store.connect(&Attested::assume(&shop, "web-1"), &Hello::default());
    store.prune(&shop, store.now()).for_each(drop);
    let session = store.connect(&Attested::assume(&shop, "api-1"), &Hello::default());
    from_web(&session, &store, &shop, 1);
    store.prune(&without_web, store.now()).for_each(drop);
    from_web(&session, &store, &without_web, 2);
    assert_eq!(store.series_count(), 1);
    assert_eq!(edge_list(&store, &without_web, "workload"), "web>api=4");
}

#[test]
fn threads_that_report_for_each_others_members_and_prune_and_read_lose_no_count() {
    const REPORTS: u64 = 300;
    let store = MetricsStore::new();
    let shop = shop();
    let call_api = |pod| {
        let session = store.connect(&Attested::assume(&shop, pod), &Hello::default());
        let delta = SeriesDelta { dials_unanswered: 1, ..calls(key(Outbound, "api-1"), 1) };
        for sequence in 1..=REPORTS {
            let report =
                CounterReport { sequence, series: vec![delta.clone()], ..Default::default() };
            session.record(&report, &shop, store.now());
        }
    };
    thread::scope(|threads| {
        for pod in ["web-1", "api-2", "teller-1"] {
            threads.spawn(move || call_api(pod));
        }
        for _ in 0..50 {
            store.prune(&shop, store.now()).for_each(drop);
            read(&store, &shop);
        }
    });
    let sums = |namespace| {
        let seen = store.read(&StatPermit::assume(namespace), &shop, HOUR, store.now());
        let counters = || seen.observations.iter().map(|seen| &seen.counters);
        let requests: u64 = counters().map(|counters| counters.requests).sum();
        (requests, counters().map(|counters| counters.tcp.failed).sum::<u64>())
    };
    assert_eq!([sums("shop"), sums("bank")], [(2 * REPORTS, 2 * REPORTS), (REPORTS, 0)]);
}

#[tokio::test(start_paused = true)]
async fn a_query_reads_only_the_series_of_its_answer_and_answers_as_if_it_read_all() {
    let store = busy_store();
    let shop = shop();
    let without_web = directory(vec![pod("api-1"), pod("api-2")], vec![], vec![]);
    for (directory, target, peer, series) in [
        (&shop, "workload", None, 3),
        (&shop, "pod/api-2", None, 1),
        (&shop, "service/idle", None, 0),
        (&shop, "workload", Some(Peer::To(resource("pod/api-1"))), 1),
        (&without_web, "deployment/web", None, 5),
        (&shop, "deployment/wbe", None, 5),
    ] {
        let request = StatRequest { target: Some(resource(target)), peer, ..Default::default() };
        let permit = StatPermit::assume("shop");
        let narrowed = stat::read(&store, &permit, directory, &request, store.now()).unwrap();
        assert_eq!(narrowed.observations.len(), series, "{target}");
        assert_eq!(
            stat::stat(&narrowed, directory, request.clone()),
            stat::stat(&over(&store, directory, MINUTE), directory, request)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_hour_of_steady_calls_takes_under_a_kibibyte_of_slots() {
    let store = MetricsStore::new();
    let shop = shop();
    let session = store.connect(&Attested::assume(&shop, "api-1"), &Hello::default());
    let delta = SeriesDelta {
        latency: (57..73).zip(1..).collect(),
        latency_micros: 136 * 3500,
        response_bytes: 136 * 2000,
        ..calls(key(Inbound, "web-1"), 136)
    };
    for sequence in 1..=720 {
        tokio::time::advance(Duration::from_secs(5)).await;
        let report = CounterReport { sequence, series: vec![delta.clone()], ..Default::default() };
        session.record(&report, &shop, store.now());
        store.prune(&shop, store.now()).for_each(drop);
    }
    assert_eq!(over(&store, &shop, HOUR).observations[0].counters.latency[&72], 720 * 16);
    assert!(store.slot_bytes() < 1024, "{}", store.slot_bytes());
}
