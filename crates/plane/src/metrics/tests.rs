mod failed_dials;
mod handover;
mod hosts;
mod intake;
mod killed_proxies;
mod restore;
mod retention;
mod routes;
mod snapshot;
mod suggested_egress;
mod transfer;
mod zones;

use std::{sync::LazyLock, time::Duration};

use borough_api::v1::{
    CaptureReport, CounterReport, Coverage,
    Direction::{Inbound, Outbound},
    EdgesRequest, Hello, SeriesDelta, SeriesKey, StatRequest,
    share_response::Message,
    stat_request::Peer,
};

use super::{
    edges,
    fixtures::*,
    series::{HOUR, MAX_WINDOW},
    stat,
    store::{Extent, Intake, MAX_SERIES, MetricsStore, WindowMetrics},
    suggest::suggest,
    totals::MAX_FLOWS_PER_NAMESPACE,
};
use crate::{
    access::StatPermit,
    attest::Attested,
    directory::{Directory, fixtures::*},
    error::{ErrorKind, RequestError},
};

const MINUTE: Duration = Duration::from_secs(60);

fn calls(key: SeriesKey, successes: u64) -> SeriesDelta {
    SeriesDelta { key: Some(key), successes, connections_opened: 1, ..Default::default() }
}

/// One call, with latencies that take about 2 KiB however they are packed.
fn heavy(service: usize) -> SeriesDelta {
    static FROM_WEB: LazyLock<SeriesKey> = LazyLock::new(|| key(Inbound, "web-1"));
    let key = SeriesKey { service: format!("shop/s{service}"), ..FROM_WEB.clone() };
    let latency = (0..185).map(|bucket| (bucket, fastrand::u64(..)));
    SeriesDelta { latency: latency.collect(), ..calls(key, 1) }
}

fn report(store: &MetricsStore, pod: &str, series: Vec<SeriesDelta>) {
    let session = store.connect(&Attested::assume(&shop(), pod), &Hello::default());
    session.record(
        &CounterReport { sequence: 1, series, ..Default::default() },
        &shop(),
        store.now(),
    );
}

fn busy_store() -> MetricsStore {
    let store = MetricsStore::new();
    report(
        &store,
        "web-1",
        vec![calls(key(Outbound, "api-1"), 3), calls(key(Outbound, "api-2"), 4)],
    );
    report(
        &store,
        "api-1",
        vec![calls(key(Inbound, "web-1"), 3), calls(key(Inbound, "teller-1"), 10)],
    );
    report(&store, "api-2", vec![calls(key(Inbound, "web-1"), 4)]);
    report(
        &store,
        "teller-1",
        vec![calls(key(Outbound, "api-1"), 10), calls(key(Inbound, "teller-1"), 99)],
    );
    store
}

/// Prunes until each pod that `directory` lacks has been merged under its workload.
fn retire(store: &MetricsStore, directory: &Directory) {
    for wait in [Duration::ZERO, MINUTE / 2] {
        store.prune(directory, store.now() + wait).for_each(drop);
    }
}

fn read(store: &MetricsStore, directory: &Directory) -> WindowMetrics {
    store.read(&StatPermit::assume("shop"), directory, MINUTE, store.now())
}

fn rows(
    store: &MetricsStore,
    directory: &Directory,
    target: &str,
    peer: Option<Peer>,
) -> Result<String, RequestError> {
    let request = StatRequest { target: Some(resource(target)), peer, ..Default::default() };
    let rows = stat::stat(&read(store, directory), directory, request)?.rows.into_iter();
    Ok(rows
        .map(|row| format!("{}={}", row.resource.unwrap().name, row.requests))
        .collect::<Vec<_>>()
        .join(" "))
}

fn edge_list(store: &MetricsStore, directory: &Directory, target: &str) -> String {
    let request = EdgesRequest { target: Some(resource(target)), ..Default::default() };
    let edges =
        edges::edges(&read(store, directory), directory, request).unwrap().edges.into_iter().map(
            |edge| {
                format!(
                    "{}>{}={}",
                    edge.client.unwrap_or_default().name,
                    edge.server.unwrap_or_default().name,
                    edge.requests
                )
            },
        );
    edges.collect::<Vec<_>>().join(" ")
}

#[test]
fn rows_count_what_they_received_by_namespace_workload_pod_and_service() {
    let store = busy_store();
    let shop = shop();
    let rows = |target| rows(&store, &shop, target, None).unwrap();
    assert_eq!(rows("namespace"), "shop=17");
    assert_eq!(rows("deployment"), "api=17 web=0");
    assert_eq!(rows("statefulset"), "");
    assert_eq!(rows("pod"), "api-1=13 api-2=4 web-1=0");
    assert_eq!(rows("pod/api-2"), "api-2=4");
    assert_eq!(rows("service"), "api=17 idle=0");
}

#[test]
fn from_narrows_what_was_received_and_to_shows_what_was_sent() {
    let store = busy_store();
    let shop = shop();
    let rows = |target, peer| rows(&store, &shop, target, Some(peer)).unwrap();
    assert_eq!(rows("deployment/api", Peer::From(resource("deployment/web"))), "api=7");
    assert_eq!(rows("service/api", Peer::From(resource("namespace/bank"))), "api=10");
    assert_eq!(rows("deployment/api", Peer::From(resource("bank/serviceaccount/secret"))), "api=0");
    assert_eq!(
        rows("deployment/api", Peer::From(resource("bank/serviceaccount/teller"))),
        "api=10"
    );
    assert_eq!(rows("deployment", Peer::To(resource("service/api"))), "api=0 web=7");
    assert_eq!(rows("deployment/web", Peer::To(resource("pod/api-2"))), "web=4");
}

#[test]
fn a_target_outside_the_namespace_an_unknown_name_and_a_calling_service_are_refused() {
    let store = busy_store();
    let shop = shop();
    let kind = |target, peer| rows(&store, &shop, target, peer).unwrap_err().kind();
    assert_eq!(kind("bank/deployment/teller", None), ErrorKind::InvalidArgument);
    assert_eq!(kind("namespace/bank", None), ErrorKind::InvalidArgument);
    assert_eq!(kind("deployment/teller", None), ErrorKind::NotFound);
    assert_eq!(kind("pod", Some(Peer::From(resource("deployment/teller")))), ErrorKind::NotFound);
    assert_eq!(kind("pod", Some(Peer::To(resource("service/apu")))), ErrorKind::NotFound);
    let mistyped = EdgesRequest { target: Some(resource("deployment/wbe")), ..Default::default() };
    assert_eq!(
        edges::edges(&read(&store, &shop), &shop, mistyped).unwrap_err().kind(),
        ErrorKind::NotFound
    );
    assert_eq!(kind("pod", Some(Peer::From(resource("service/api")))), ErrorKind::InvalidArgument);
    assert_eq!(kind("service", Some(Peer::To(resource("pod")))), ErrorKind::InvalidArgument);
}

#[test]
fn an_edge_counts_once_and_another_namespaces_own_calls_do_not_show() {
    let store = busy_store();
    let shop = shop();
    assert_eq!(edge_list(&store, &shop, "workload"), "teller>api=10 web>api=7");
    assert_eq!(edge_list(&store, &shop, "pod/api-2"), "web-1>api-2=4");
    assert_eq!(edge_list(&store, &shop, "namespace/bank"), "teller>api=10");
}

#[test]
fn a_proxy_that_invents_series_stays_under_the_cap_and_is_still_counted() {
    let store = MetricsStore::new();
    let key = key(Inbound, "web-1");
    let invented =
        (0..10_000).map(|n| calls(SeriesKey { service: format!("shop/s{n}"), ..key.clone() }, 1));
    report(&store, "api-1", invented.collect());
    assert_eq!(store.series_count(), MAX_SERIES + 1);
    assert_eq!(rows(&store, &shop(), "pod/api-1", None).unwrap(), "api-1=10000");
}

#[test]
fn the_many_clients_of_an_ingress_leave_room_for_its_meshed_calls() {
    let store = MetricsStore::new();
    let from = |client: u32| SeriesKey {
        direction: Inbound.into(),
        peer_address: std::net::Ipv4Addr::from_bits(0x0a10_0000 + client).to_string(),
        ..SeriesKey::default()
    };
    let mut series = Vec::from_iter((0..5000).map(|client| calls(from(client), 1)));
    series.push(calls(key(Outbound, "api-1"), 7));
    report(&store, "web-1", series);
    let to_api = Some(Peer::To(resource("service/api")));
    assert_eq!(rows(&store, &shop(), "deployment/web", to_api).unwrap(), "web=7");
    assert_eq!(rows(&store, &shop(), "deployment/web", None).unwrap(), "web=5000");
}

/// Whether `stat` is partial for api's Deployment, for what that got from web, and for its Service.
fn partial_answers(store: &MetricsStore) -> [bool; 3] {
    let shop = shop();
    let from_web = Some(Peer::From(resource("deployment/web")));
    [("deployment/api", None), ("deployment/api", from_web), ("service/api", None)].map(
        |(target, peer)| {
            let request =
                StatRequest { target: Some(resource(target)), peer, ..Default::default() };
            stat::stat(&read(store, &shop), &shop, request).unwrap().has_gaps
        },
    )
}

#[test]
fn calls_past_the_planes_cap_make_the_answers_by_peer_and_by_service_partial() {
    for (count, expected) in [(MAX_SERIES, [false; 3]), (MAX_SERIES + 1, [false, true, true])] {
        let store = MetricsStore::new();
        let key = key(Inbound, "web-1");
        let series = (0..count)
            .map(|n| calls(SeriesKey { service: format!("shop/s{n}"), ..key.clone() }, 1));
        report(&store, "api-1", series.collect());
        assert_eq!(partial_answers(&store), expected);
    }
}

#[test]
fn calls_past_a_proxys_cap_make_narrowed_answers_partial_in_the_next_replica_too() {
    let store = MetricsStore::new();
    let overflow = SeriesKey { direction: Inbound.into(), ..SeriesKey::default() };
    report(&store, "api-1", vec![calls(overflow, 1)]);
    let next = MetricsStore::new();
    handover::hand_over(&store, &next, Extent::Everything, &shop());
    assert_eq!([&store, &next].map(partial_answers), [[false, true, true]; 2]);
}

#[test]
fn a_failed_dial_with_no_service_is_not_taken_for_an_overflow() {
    let store = MetricsStore::new();
    let key = Some(SeriesKey { direction: Outbound.into(), ..SeriesKey::default() });
    report(&store, "web-1", vec![SeriesDelta { key, connections_failed: 1, ..Default::default() }]);
    assert_eq!(partial_answers(&store), [false; 3]);
}

#[test]
fn a_call_to_a_public_address_is_not_taken_for_an_overflow() {
    let store = MetricsStore::new();
    let key = SeriesKey {
        direction: Outbound.into(),
        peer_address: "public".into(),
        ..SeriesKey::default()
    };
    report(&store, "web-1", vec![calls(key, 1)]);
    assert_eq!(partial_answers(&store), [false; 3]);
}

#[test]
fn a_suggestion_warns_of_a_gap_and_of_an_unheard_proxy() {
    let shop = shop();
    let warns = |store: &MetricsStore| {
        let suggested = suggest(&read(store, &shop), &shop, &Vec::new(), None, None).unwrap();
        suggested.notes.iter().any(|note| note.contains("are partial"))
    };
    let store = MetricsStore::new();
    assert!(warns(&store));
    let _connected = ["web-1", "api-1", "api-2"]
        .map(|pod| store.connect(&Attested::assume(&shop, pod), &Hello::default()));
    assert!(!warns(&store));
    store.note_loss();
    assert!(warns(&store));
}

#[test]
fn a_member_that_fills_its_room_loses_detail_until_it_has_some_and_no_other_member_does() {
    let store = MetricsStore::new();
    let shop = shop();
    let session = store.connect(&Attested::assume(&shop, "api-1"), &Hello::default());
    let now = store.now();
    for sequence in 1..=22 {
        let age_millis = sequence * 5000;
        let series = Vec::from_iter((0..2000).map(heavy));
        let report = CounterReport { sequence, age_millis, series, ..Default::default() };
        session.record(&report, &shop, now);
    }
    assert_eq!(store.series_count(), 2001);

    let from_web = Some(Peer::From(resource("deployment/web")));
    report(&store, "api-2", vec![calls(key(Inbound, "web-1"), 5)]);
    assert_eq!(rows(&store, &shop, "pod/api-2", None).unwrap(), "api-2=5");
    assert_eq!(rows(&store, &shop, "pod/api-2", from_web).unwrap(), "api-2=0");
    let hour =
        |namespace| store.read(&StatPermit::assume(namespace), &shop, 60 * MINUTE, store.now());
    report(&store, "teller-1", vec![calls(key(Outbound, "api-1"), 1)]);
    assert_eq!(hour("bank").observations[0].key.service, "shop/api");

    (0..2).for_each(|_| store.prune(&shop, store.now() + MAX_WINDOW + 2 * HOUR).for_each(drop));
    report(&store, "web-1", vec![calls(key(Outbound, "api-1"), 1)]);
    assert_eq!(hour("shop").observations[0].key.service, "shop/api");
}

#[test]
fn a_report_that_is_sent_again_counts_once_and_one_that_waited_counts_for_its_own_time() {
    let store = MetricsStore::new();
    let shop = shop();
    let deliver = |instance, sequence, age_millis| {
        let session = store
            .connect(&Attested::assume(&shop, "api-1"), &Hello { instance, ..Hello::default() });
        let series = vec![calls(key(Inbound, "web-1"), 1)];
        session.record(
            &CounterReport { sequence, age_millis, series, ..Default::default() },
            &shop,
            store.now(),
        );
        rows(&store, &shop, "pod/api-1", None).unwrap()
    };
    assert_eq!(deliver(7, 1, 0), "api-1=1");
    assert_eq!(deliver(7, 1, 0), "api-1=1");
    assert_eq!(deliver(7, 2, 600_000), "api-1=1");
    assert_eq!(deliver(8, 1, 30_000), "api-1=2");
}

#[test]
fn an_old_report_lengthens_the_window_of_its_own_member_only_in_the_next_replica_too() {
    let store = MetricsStore::new();
    let next = MetricsStore::new();
    let shop = shop();
    let report = CounterReport { sequence: 1, age_millis: 1_800_000, ..Default::default() };
    let session = store.connect(&Attested::assume(&shop, "teller-1"), &Hello::default());
    session.record(&report, &shop, store.now());
    Intake::of_replica(&next, true).take(None, Message::Synced(store.synced()), false, &shop);
    for store in [&store, &next] {
        let [bank, shop] = ["bank", "shop"].map(|member| {
            store.read(&StatPermit::assume(member), &shop, 60 * MINUTE, store.now()).covered
        });
        assert!(bank > shop + 29 * MINUTE, "{bank:?} and {shop:?}");
    }
}

#[test]
fn a_pod_of_another_member_is_known_by_its_identity_and_not_by_its_names() {
    let store = busy_store();
    let shop = shop();
    let request = EdgesRequest { target: Some(resource("pod")), ..Default::default() };
    let edges = edges::edges(&read(&store, &shop), &shop, request).unwrap().edges;
    assert_eq!(edges[0].client, Some(resource("bank/ServiceAccount/teller")));
    for probe in ["bank/deployment/teller", "bank/pod/teller-1", "deployment/web@east"] {
        let asked = rows(&store, &shop, "pod", Some(Peer::From(resource(probe))));
        assert_eq!(asked.unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
}

#[test]
fn a_peers_workload_never_passes_for_ours_though_it_has_our_names_and_a_pods_uid() {
    let store = MetricsStore::new();
    let shop = shop();
    let peer_spiffe_id = "spiffe://east/ns/shop/sa/web".into();
    report(&store, "api-1", vec![calls(SeriesKey { peer_spiffe_id, ..key(Inbound, "web-1") }, 5)]);
    let from = |peer| rows(&store, &shop, "pod/api-1", Some(Peer::From(resource(peer)))).unwrap();
    assert_eq!(
        ["deployment/web", "serviceaccount/web", "namespace/shop"].map(from),
        ["api-1=0"; 3]
    );
    assert_eq!(["serviceaccount/web@east", "namespace/shop@east"].map(from), ["api-1=5"; 2]);
    assert_eq!(from("namespace/shop@west"), "api-1=0");
}

fn totals(store: &MetricsStore, directory: &Directory) -> Vec<(String, Option<String>, u64)> {
    let flows = store.totals(&StatPermit::assume("shop"), directory).into_iter();
    let mut flows: Vec<_> = flows
        .map(|(flow, counters)| {
            (
                flow.workload.name.to_string(),
                flow.far_end.map(|end| end.name),
                counters.all.requests,
            )
        })
        .collect();
    flows.sort();
    flows
}

#[test]
fn totals_outlast_a_pod_and_go_ten_minutes_after_its_workload_or_after_an_idle_hour() {
    let store = busy_store();
    let flow = |own: &str, far: &str, requests| (own.to_owned(), Some(far.to_owned()), requests);
    let rolled = directory(vec![pod("web-2"), pod("api-2")], vec![], vec![]);
    store.prune(&rolled, store.now()).for_each(drop);
    assert_eq!(
        totals(&store, &rolled),
        [flow("api", "teller", 10), flow("api", "web", 7), flow("web", "api", 7)]
    );

    let without_web = directory(vec![pod("api-2")], vec![], vec![]);
    store.prune(&without_web, store.now()).for_each(drop);
    assert_eq!(totals(&store, &without_web).len(), 3);
    store.prune(&without_web, store.now() + 10 * MINUTE).for_each(drop);
    assert_eq!(totals(&store, &without_web), [flow("api", "teller", 10)]);
    store.prune(&without_web, store.now() + 60 * MINUTE).for_each(drop);
    assert_eq!(totals(&store, &without_web), []);
}

#[test]
fn ten_thousand_callers_leave_the_totals_under_their_cap_and_lose_no_request() {
    let store = MetricsStore::new();
    let caller = |index| format!("spiffe://main.shop.borough/ns/bank/sa/a{index}");
    let keys = (0..10_000)
        .map(|index| SeriesKey { peer_spiffe_id: caller(index), ..key(Inbound, "gone") });
    report(&store, "api-1", keys.map(|key| calls(key, 1)).collect());
    let totals = totals(&store, &shop());
    assert_eq!(totals.len(), MAX_FLOWS_PER_NAMESPACE + 1);
    assert_eq!(totals.iter().map(|(.., requests)| requests).sum::<u64>(), 10_000);
}

#[test]
fn the_containers_that_a_proxy_names_are_bounded_and_safe_to_print() {
    let store = MetricsStore::new();
    let session = store.connect(&Attested::assume(&shop(), "api-1"), &Hello::default());
    let unlaunched = vec![format!("\x1b{}", "a".repeat(600)); 500];
    let coverage = Some(Coverage { unlaunched, holds_readiness: true, ..Default::default() });
    let kept = session.set_capture(CaptureReport { coverage, ..Default::default() }).unwrap();
    assert_eq!(kept.unlaunched, vec!["a".repeat(511); 100]);
    assert!(kept.holds_readiness);
}
