//! A replica gives a member up, and takes it again while its proxies go on reporting.

mod dials;

use std::time::Duration;

use borough_api::v1::{
    CounterReport, Direction::Inbound, Hello, SeriesDelta, SeriesKey, share_response::Message,
};
use borough_config::Namespace;

use super::{busy_store, calls, read, retire, rows};
use crate::{
    access::StatPermit,
    attest::Attested,
    directory::fixtures::*,
    metrics::{
        fixtures::*,
        losses::Detail,
        store::{Extent, MetricsStore, OtherHolders, ReportingPod, Session, Transfer},
        totals_message,
    },
};

fn members() -> [Namespace; 1] {
    ["shop".parse().unwrap()]
}

fn without_shop() -> MetricsStore {
    let store = MetricsStore::new();
    store.release(&members()[0], &shop());
    store
}

/// The proxy is connected to another replica, which passes its reports on.
fn passed_on<'a>(store: &'a MetricsStore, pod: &str, instance: u64) -> Session<'a> {
    let pod = ReportingPod { is_local: false, ..(&Attested::assume(&shop(), pod)).into() };
    store.connect(pod, &Hello { instance, ..Hello::default() })
}

/// Each sequence number has a digit of its own in the sum.
fn numbered(sequence: u64) -> CounterReport {
    let delta = calls(key(Inbound, "web-1"), 10_u64.pow(sequence as u32 - 1));
    let series = vec![SeriesDelta { connections_open: sequence, ..delta }];
    CounterReport { sequence, series, ..Default::default() }
}

fn send(store: &MetricsStore, session: &Session<'_>, sequences: &[u64]) {
    for &sequence in sequences {
        assert!(session.record(&numbered(sequence), &shop(), store.now()));
    }
}

fn copy(from: &MetricsStore, transfer: &mut Transfer<'_>) {
    for (pod, message) in from.handover().messages_of(members().into(), Extent::Everything) {
        transfer.take(pod.parse().ok(), message, &shop());
    }
    transfer.take(None, Message::Synced(from.synced()), &shop());
}

fn api_1(store: &MetricsStore) -> String {
    rows(store, &shop(), "pod/api-1", None).unwrap()
}

#[test]
fn a_member_that_is_given_up_leaves_no_counts_and_the_others_stay() {
    let store = busy_store();
    let shop = shop();
    store.release(&members()[0], &shop);
    send(&store, &passed_on(&store, "api-1", 1), &[1, 2]);
    store.prune(&shop, store.now()).for_each(drop);
    assert_eq!((store.lacking(), store.series_count()), (vec!["shop".to_owned()], 2));
    assert!(store.totals(&StatPermit::assume("shop"), &shop).is_empty());
    assert!(store.is_partial(&shop, &members()[0], Duration::ZERO));
}

#[test]
fn a_member_is_not_given_up_while_it_may_be_handed_over() {
    let store = busy_store();
    let _running = store.handover();
    store.release(&members()[0], &shop());
    assert!(store.holds(&members()[0]));
}

#[test]
fn each_report_counts_once_whether_it_comes_with_the_history_beside_it_or_both() {
    let holder = MetricsStore::new();
    let at_holder = passed_on(&holder, "api-1", 1);
    send(&holder, &at_holder, &[1, 2, 3]);
    let store = without_shop();
    let session = passed_on(&store, "api-1", 1);
    send(&store, &session, &[1, 2]);

    let members = members();
    let mut transfer = store.transfer(&members, &shop());
    send(&store, &session, &[3, 5]);
    transfer.add_earlier(&members[0], &"api-1".parse().unwrap(), 1, &numbered(4), &shop());
    copy(&holder, &mut transfer);
    assert!(!store.holds(&members[0]) && store.skipped().is_empty());
    transfer.finish(&shop());
    send(&store, &session, &[5, 6]);

    assert_eq!(api_1(&store), "api-1=111111");
    let metrics = read(&store, &shop());
    assert_eq!(metrics.observations[0].counters.tcp.open, 6);
    assert_eq!((metrics.unheard, metrics.has_gaps(Detail::Pods)), (2, false));
}

#[test]
fn a_proxy_that_restarts_during_a_transfer_keeps_the_counts_of_both_starts() {
    let holder = MetricsStore::new();
    send(&holder, &passed_on(&holder, "api-1", 1), &[1]);
    let store = without_shop();
    let members = members();
    let mut transfer = store.transfer(&members, &shop());
    send(&store, &passed_on(&store, "api-1", 1), &[1, 2]);
    let session = passed_on(&store, "api-1", 2);
    send(&store, &session, &[1]);
    copy(&holder, &mut transfer);
    transfer.finish(&shop());
    send(&store, &session, &[1, 2]);
    assert_eq!(api_1(&store), "api-1=22");
}

#[test]
fn a_history_that_is_copied_after_a_proxys_restart_has_its_earlier_reports_once() {
    for has_seen_restart in [true, false] {
        let holder = MetricsStore::new();
        send(&holder, &passed_on(&holder, "api-1", 1), &[1, 2]);
        send(&holder, &passed_on(&holder, "api-1", 2), &[1]);
        let store = without_shop();
        let members = members();
        let mut transfer = store.transfer(&members, &shop());
        send(&store, &passed_on(&store, "api-1", 1), &[1, 2, 3]);
        if has_seen_restart {
            send(&store, &passed_on(&store, "api-1", 2), &[1]);
        }
        copy(&holder, &mut transfer);
        transfer.finish(&shop());
        send(&store, &passed_on(&store, "api-1", 2), &[1]);
        assert_eq!(api_1(&store), "api-1=112", "{has_seen_restart}");
    }
}

#[test]
fn a_last_report_that_came_with_the_history_leaves_no_gap_when_its_pod_is_deleted() {
    let shop = shop();
    let last = CounterReport { is_last: true, ..numbered(1) };
    let holder = MetricsStore::new();
    let at_holder = passed_on(&holder, "api-1", 1);
    at_holder.record(&last, &shop, holder.now());
    let store = without_shop();
    let members = members();
    let mut transfer = store.transfer(&members, &shop);
    passed_on(&store, "api-1", 1).record(&last, &shop, store.now());
    copy(&holder, &mut transfer);
    transfer.finish(&shop);
    let emptied = directory(vec![], vec![], vec![]);
    retire(&store, &emptied);
    assert!(!read(&store, &emptied).has_gaps(Detail::Totals));
}

#[test]
fn a_namespace_that_takes_a_members_name_during_a_transfer_gets_none_of_its_history() {
    let holder = busy_store();
    retire(&holder, &directory(vec![], vec![], vec![]));
    let store = without_shop();
    let members = members();
    let mut transfer = store.transfer(&members, &shop());
    let handover = holder.handover();
    let mut messages = handover.messages_of(members.to_vec(), Extent::Everything);
    transfer.take(None, messages.next().unwrap().1, &shop());

    let successor = with_namespace_uid(&shop(), "shop", "later");
    store.forget_former_members(&successor);
    for (pod, message) in messages {
        transfer.take(pod.parse().ok(), message, &successor);
    }
    transfer.finish(&successor);
    assert!(read(&store, &successor).observations.is_empty());
}

#[tokio::test]
async fn the_stored_metrics_are_taken_whole_after_a_transfer_has_broken_off() {
    let holder = busy_store();
    let store = without_shop();
    let members = members();
    copy(&holder, &mut store.transfer(&members, &shop()));
    store.restore(&holder.snapshot().await, &shop()).unwrap();
    assert_eq!(api_1(&store), "api-1=13");
}

#[test]
fn a_transfer_that_breaks_off_holds_nothing_and_the_next_counts_nothing_twice() {
    let holder = busy_store();
    let store = without_shop();
    let members = members();
    copy(&holder, &mut store.transfer(&members, &shop()));
    assert_eq!(store.skipped(), ["shop"]);
    let mut transfer = store.transfer(&members, &shop());
    copy(&holder, &mut transfer);
    transfer.finish(&shop());
    assert_eq!(api_1(&store), "api-1=13");
}

#[test]
fn the_last_releases_history_fills_only_the_members_that_are_being_taken() {
    let store = without_shop();
    let members = members();
    let mut transfer = store.transfer(&members, &shop());
    for (pod, message) in busy_store().handover().messages(Extent::Hour) {
        transfer.take(pod.parse().ok(), message, &shop());
    }
    transfer.finish(&shop());
    assert_eq!((api_1(&store), store.series_count()), ("api-1=13".to_owned(), 5));
}

#[test]
fn reports_that_do_not_fit_while_they_wait_leave_a_gap() {
    let store = without_shop();
    let session = passed_on(&store, "api-1", 1);
    let members = members();
    let transfer = store.transfer(&members, &shop());
    let key = SeriesKey { service: "x".repeat(9 << 20), ..SeriesKey::default() };
    let report = CounterReport { sequence: 1, series: vec![calls(key, 1)], ..Default::default() };
    session.record(&report, &shop(), store.now());
    transfer.finish(&shop());
    assert!(read(&store, &shop()).has_gaps(Detail::Totals));
}

#[test]
fn a_member_that_has_lost_all_its_holders_starts_anew_with_a_gap() {
    let store = without_shop();
    store.hold_anew(&members()[0], &shop());
    send(&store, &passed_on(&store, "api-1", 1), &[1]);
    assert_eq!(api_1(&store), "api-1=1");
    assert!(read(&store, &shop()).has_gaps(Detail::Totals));
}

#[test]
fn a_replica_tells_its_own_proxies_open_connections_though_it_does_not_hold_them() {
    let store = without_shop();
    let session = store.connect(&Attested::assume(&shop(), "api-1"), &Hello::default());
    send(&store, &session, &[1, 2]);
    let handover = store.handover();
    let told = handover.messages(Extent::Present).map(|(_, message)| match message {
        Message::Record(record) => record.last_sequence,
        Message::Series(series) => series.connections_open,
        _ => 0,
    });
    assert_eq!((Vec::from_iter(told), store.slot_bytes()), (vec![2, 2], 0));
}

struct Holder(Option<MetricsStore>);

#[tonic::async_trait]
impl OtherHolders for Holder {
    async fn pack(&self, member: &Namespace, room: usize, age: Duration) -> Option<Vec<u8>> {
        self.0.as_ref()?.pack_for_writer(member, room, age).await
    }
}

#[tokio::test(start_paused = true)]
async fn the_stored_metrics_have_a_member_from_its_holder_or_else_mark_it_as_lost() {
    for (holder, expected) in [
        (Some(busy_store()), ("api-1=13".to_owned(), false)),
        (Some(without_shop()), ("api-1=0".to_owned(), true)),
        (None, ("api-1=0".to_owned(), true)),
    ] {
        let writer = without_shop();
        writer.seal();
        let stored = writer.snapshot_with(Some(&Holder(holder))).await;
        let next = without_shop();
        next.restore(&stored, &shop()).unwrap();
        assert_eq!((api_1(&next), read(&next, &shop()).has_gaps(Detail::Totals)), expected);
    }
}

#[test]
fn totals_come_back_from_their_messages() {
    let store = MetricsStore::new();
    let shop = directory(vec![pod("web-1"), pod("api-1")], vec![], vec![]);
    let session = passed_on(&store, "api-1", 1);
    send(&store, &session, &[1, 2]);
    let (flow, counters) =
        store.totals(&StatPermit::assume("shop"), &shop).into_iter().next().unwrap();
    let expected = (flow.clone(), counters.all.clone());
    let (flow, counters) = totals_message::of_message(totals_message::to_message((flow, counters)));
    assert_eq!((counters.all.requests, counters.all.tcp.open), (11, 2));
    assert_eq!((flow, counters.all), expected);
}
