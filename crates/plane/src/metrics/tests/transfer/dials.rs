//! Failed dials count for the server, whose member may be held by other replicas than the caller's.

use borough_api::v1::{
    CounterReport,
    Direction::{Inbound, Outbound},
    Hello, SeriesDelta, SeriesKey,
    share_response::Message,
};

use super::{copy, members, passed_on, without_shop};
use crate::{
    attest::Attested,
    metrics::{
        fixtures::*,
        losses::Detail,
        store::{Extent, MetricsStore},
        tests::read,
    },
};

/// Dials of `shop`'s Service, which has no endpoint. Each sequence number has a digit of its own in the sum.
fn dials(sequence: u64) -> CounterReport {
    let key = SeriesKey {
        direction: Outbound.into(),
        service: "shop/api".into(),
        ..SeriesKey::default()
    };
    let connections_failed = 10_u64.pow(sequence as u32 - 1);
    let series = vec![SeriesDelta { key: Some(key), connections_failed, ..Default::default() }];
    CounterReport { sequence, series, ..Default::default() }
}

fn send(store: &MetricsStore, caller: &str, report: &CounterReport) {
    passed_on(store, caller, 1).record(report, &shop(), store.now());
}

fn failed(store: &MetricsStore) -> u64 {
    let seen = read(store, &shop()).observations;
    let received = seen.iter().filter(|seen| seen.key.direction == Inbound);
    received.map(|seen| seen.counters.tcp.failed).sum()
}

fn without_bank() -> MetricsStore {
    let store = MetricsStore::new();
    store.release(&"bank".parse().unwrap(), &shop());
    store
}

#[test]
fn the_failed_dials_of_a_member_that_is_held_elsewhere_count_once_for_the_server() {
    let shop = shop();
    let store = without_bank();
    let mut report = dials(1);
    report.series.push(report.series[0].clone());
    // The proxy's replica dies, and it sends the report again, to this one.
    passed_on(&store, "teller-1", 0).record_dials(&report, &shop, store.now());
    let again = store.connect(&Attested::assume(&shop, "teller-1"), &Hello::default());
    again.record(&report, &shop, store.now());
    assert_eq!(failed(&store), 2);
}

#[test]
fn old_dials_that_may_be_a_repeat_are_not_counted() {
    let store = without_bank();
    send(&store, "teller-1", &CounterReport { age_millis: 600_000, ..dials(1) });
    assert_eq!(failed(&store), 0);
}

#[test]
fn dials_count_once_whether_they_come_with_the_history_beside_it_or_both() {
    for caller in ["web-1", "teller-1"] {
        let holder = MetricsStore::new();
        send(&holder, caller, &dials(1));
        send(&holder, caller, &dials(2));
        let store = without_shop();
        let members = members();
        let mut transfer = store.transfer(&members, &shop());
        send(&store, caller, &dials(2));
        send(&store, caller, &dials(3));
        copy(&holder, &mut transfer);
        transfer.finish(&shop());
        assert_eq!(failed(&store), 111, "{caller}");
    }
}

#[test]
fn dials_that_the_holder_counts_between_copying_the_caller_and_the_server_count_once() {
    let shop = shop();
    let holder = MetricsStore::new();
    send(&holder, "web-1", &dials(1));
    let store = without_shop();
    let members = members();
    let mut transfer = store.transfer(&members, &shop);
    for (pod, message) in holder.handover().messages_of(members.to_vec(), Extent::Everything) {
        if matches!(message, Message::Record(_)) {
            send(&holder, "web-1", &dials(2));
            send(&store, "web-1", &dials(2));
        }
        transfer.take(pod.parse().ok(), message, &shop);
    }
    transfer.finish(&shop);
    assert_eq!(failed(&store), 11);
}

#[test]
fn dials_that_do_not_fit_while_they_wait_leave_a_gap() {
    let store = without_shop();
    let members = members();
    let transfer = store.transfer(&members, &shop());
    let mut report = dials(1);
    report.series = vec![report.series[0].clone(); 10_001];
    send(&store, "web-1", &report);
    transfer.finish(&shop());
    assert_eq!(failed(&store), 10_000);
    assert!(read(&store, &shop()).has_gaps(Detail::Totals));
}
