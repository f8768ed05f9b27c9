//! The calls that leave the mesh.

use borough_api::v1::{
    CounterReport,
    Direction::{Inbound, Outbound},
    EdgesRequest, EdgesResponse, OutsideTarget, Refusals, RouteStatRequest, SeriesDelta, SeriesKey,
    StatRequest, StatResponse,
    stat_request::Peer,
};

use super::{MINUTE, calls, handover::hand_over, read, report, retention::over, retire, rows};
use crate::{
    access::StatPermit,
    attest::Attested,
    directory::{Directory, fixtures::*},
    error::{ErrorKind, RequestError},
    metrics::{
        edges::edges,
        fixtures::*,
        history::history,
        losses::Detail,
        routes::routes,
        selector::Scope,
        series::{HOUR, MAX_WINDOW},
        stat::stat,
        store::{Extent, HOSTS_PER_MEMBER, MAX_HOSTS, MAX_SERIES, MetricsStore},
    },
};

/// So many connections, as a proxy reports them.
pub(super) fn dials(host: &str, port: u32, connections_opened: u64) -> SeriesDelta {
    let key = SeriesKey {
        direction: Outbound.into(),
        peer_address: "public".into(),
        outside: Some(OutsideTarget { host: host.into(), port }),
        ..SeriesKey::default()
    };
    SeriesDelta { key: Some(key), connections_opened, ..SeriesDelta::default() }
}

pub(super) fn refused(host: &str, port: u32) -> SeriesDelta {
    let refusals = vec![Refusals { reason: "egress-host".into(), enforced: true, count: 1 }];
    SeriesDelta { refusals, ..dials(host, port, 0) }
}

pub(super) fn many_hosts(count: usize) -> Vec<SeriesDelta> {
    Vec::from_iter((0..count).map(|n| dials(&format!("h{n}.test"), 443, 1)))
}

fn store_with_hosts() -> MetricsStore {
    let store = MetricsStore::new();
    let web = vec![
        calls(key(Outbound, "api-1"), 3),
        dials("pay.example.com", 443, 2),
        dials("2001:db8::1", 5432, 1),
        refused("ads.test", 80),
    ];
    report(&store, "web-1", web);
    report(
        &store,
        "api-1",
        vec![dials("pay.example.com", 443, 4), dials("pay.example.com", 80, 8)],
    );
    report(&store, "teller-1", vec![dials("vault.bank.test", 8200, 1)]);
    store
}

fn ask(
    store: &MetricsStore,
    target: &str,
    peer: Option<Peer>,
) -> Result<StatResponse, RequestError> {
    let request = StatRequest { target: Some(resource(target)), peer, ..Default::default() };
    stat(&read(store, &shop()), &shop(), request)
}

/// Each row's new connections.
fn opened(store: &MetricsStore, target: &str, peer: Option<Peer>) -> String {
    let rows = ask(store, target, peer).unwrap().rows.into_iter();
    let rows =
        rows.map(|row| format!("{}={}", row.resource.unwrap().name, row.tcp.unwrap().opened));
    Vec::from_iter(rows).join(" ")
}

fn to(host: &str) -> Option<Peer> {
    Some(Peer::To(resource(host)))
}

fn edges_of(store: &MetricsStore, directory: &Directory, target: &str) -> EdgesResponse {
    let request = EdgesRequest { target: Some(resource(target)), ..Default::default() };
    edges(&read(store, directory), directory, request).unwrap()
}

const ALL_HOSTS: &str =
    "[2001:db8::1]:5432=1 ads.test:80=0 pay.example.com:443=6 pay.example.com:80=8";

#[test]
fn each_host_and_port_has_a_row_and_another_namespaces_hosts_have_none() {
    let store = store_with_hosts();
    assert_eq!(opened(&store, "host", None), ALL_HOSTS);
    assert_eq!(opened(&store, "host/vault.bank.test", None), "");
    let from_api = Some(Peer::From(resource("deployment/api")));
    assert_eq!(opened(&store, "host", from_api), "pay.example.com:443=4 pay.example.com:80=8");
}

#[test]
fn to_takes_a_name_a_wildcard_or_an_address_with_or_without_a_port() {
    let store = store_with_hosts();
    for (host, expected) in [
        ("host", "api=12 web=3"),
        ("host/PAY.example.com", "api=12 web=2"),
        ("host/pay.example.com:443", "api=4 web=2"),
        ("host/*.example.com:80", "api=8 web=0"),
        ("host/example.com", "api=0 web=0"),
        ("host/2001:db8::1", "api=0 web=1"),
        ("host/[2001:db8::1]:5432", "api=0 web=1"),
    ] {
        assert_eq!(opened(&store, "deployment", to(host)), expected, "{host}");
    }
}

#[test]
fn a_question_about_hosts_that_makes_no_sense_is_refused_with_its_cause() {
    let store = store_with_hosts();
    let from = |caller| Some(Peer::From(resource(caller)));
    for (target, peer, cause) in [
        ("host/*", None, "a wildcard is"),
        ("host/<b>", None, "not a valid host"),
        ("host/a.test:0", None, "port from 1 to 65535"),
        ("bank/host/vault.bank.test", None, "in no namespace"),
        ("host", from("namespace/bank"), "must be in namespace shop"),
        ("host", to("deployment/api"), "can only be called"),
        ("pod", from("host/a.test"), "can only be called"),
    ] {
        let error = ask(&store, target, peer).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(error.message().contains(cause), "{target}: {}", error.message());
    }
}

#[test]
fn routes_and_taps_refuse_a_host() {
    let store = store_with_hosts();
    let permit = StatPermit::assume("shop");
    let calls = Some(StatRequest { peer: to("host"), ..Default::default() });
    let request = RouteStatRequest { calls, ..Default::default() };
    assert!(routes(&store, &permit, &shop(), request, store.now()).is_err());
    assert!(Scope::new(permit.namespace(), Some(resource("host")), None).is_err());
    assert!(Scope::new(permit.namespace(), None, Some((Outbound, resource("host")))).is_err());
}

#[test]
fn the_edges_that_leave_the_mesh_are_apart_from_the_others_and_have_their_refusals() {
    let answer = edges_of(&store_with_hosts(), &shop(), "deployment/web");
    assert_eq!(answer.edges.len(), 1);
    let hosts = answer.outside.iter().map(|edge| edge.server.clone().unwrap().name);
    assert_eq!(Vec::from_iter(hosts), ["[2001:db8::1]:5432", "ads.test:80", "pay.example.com:443"]);
    assert_eq!(answer.outside[1].refusals, refused("ads.test", 80).refusals);
}

#[test]
fn a_hosts_history_has_its_connections() {
    let store = store_with_hosts();
    let request =
        StatRequest { target: Some(resource("host/pay.example.com:80")), ..Default::default() };
    let past = history(&store, &StatPermit::assume("shop"), &shop(), request, store.now()).unwrap();
    assert_eq!(past.rows[0].points.iter().map(|point| point.tcp.unwrap().opened).sum::<u64>(), 8);
}

#[test]
fn a_host_that_is_no_name_and_no_address_is_counted_and_not_shown() {
    let store = MetricsStore::new();
    let hostile = ["<script>", "a\"} 1\nb", "\x1b[2J", ""].map(|host| dials(host, 443, 1));
    report(&store, "web-1", hostile.into());
    assert_eq!(opened(&store, "host", None), "(other)=4");
}

#[test]
fn calls_outside_the_mesh_change_no_figure_within_it() {
    let store = MetricsStore::new();
    let with_requests = SeriesDelta { successes: 9, ..dials("a.test", 443, 1) };
    report(&store, "web-1", vec![with_requests, refused("b.test", 80), dials("", 0, 1)]);
    assert_eq!(opened(&store, "deployment", None), "api=0 web=0");
    assert_eq!(opened(&store, "deployment", to("namespace")), "api=0 web=0");
    assert_eq!(rows(&store, &shop(), "deployment/web", to("host")).unwrap(), "web=0");
    assert!(store.totals(&StatPermit::assume("shop"), &shop()).is_empty());
    let answer = edges_of(&store, &shop(), "workload");
    assert!(answer.edges.is_empty() && !answer.has_gaps);
}

#[test]
fn a_call_that_was_received_cannot_name_a_host() {
    let store = MetricsStore::new();
    let outside = Some(OutsideTarget { host: "a.test".into(), port: 443 });
    report(&store, "api-1", vec![calls(SeriesKey { outside, ..key(Inbound, "web-1") }, 1)]);
    assert_eq!(opened(&store, "host", None), "");
}

#[test]
fn a_members_pod_with_no_proxy_stays_the_far_end_of_an_edge() {
    let address = Some([10, 0, 0, 9].into());
    let legacy = borough_cluster::model::Pod { plane: None, address, ..pod("legacy-1") };
    let directory = directory(vec![pod("web-1"), legacy], vec![], vec![]);
    let mut delta = dials("10.0.0.9", 80, 1);
    delta.key.as_mut().unwrap().peer_address = "10.0.0.9".into();
    let store = MetricsStore::new();
    report_in(&store, &directory, "web-1", vec![delta]);
    let answer = edges_of(&store, &directory, "workload");
    let servers =
        answer.edges.into_iter().chain(answer.outside).map(|edge| edge.server.unwrap().name);
    assert_eq!(Vec::from_iter(servers), ["legacy", "10.0.0.9:80"]);
}

fn report_in(store: &MetricsStore, directory: &Directory, pod: &str, series: Vec<SeriesDelta>) {
    let session = store.connect(&Attested::assume(directory, pod), &Default::default());
    let report = CounterReport { sequence: 1, series, ..Default::default() };
    session.record(&report, directory, store.now());
}

#[test]
fn a_pod_that_invents_hosts_stays_under_the_cap_and_takes_no_room_of_the_mesh() {
    let store = MetricsStore::new();
    let mut series = many_hosts(2 * MAX_SERIES);
    series.push(calls(key(Outbound, "api-1"), 7));
    report(&store, "web-1", series);
    assert_eq!(store.series_count(), MAX_HOSTS + 2);
    assert_eq!(store.host_totals(&StatPermit::assume("shop"), &shop()).len(), MAX_HOSTS + 1);
    assert_eq!(rows(&store, &shop(), "deployment/web", to("service/api")).unwrap(), "web=7");
    assert_eq!(opened(&store, "deployment/web", to("host")), format!("web={}", 2 * MAX_SERIES));
    let is_partial = |host| ask(&store, "deployment/web", to(host)).unwrap().has_gaps;
    assert_eq!(["service/api", "host", "host/h1.test"].map(is_partial), [false, false, true]);
}

#[test]
fn a_namespace_past_its_cap_keeps_some_room_for_a_pod_with_few_hosts() {
    let greedy = HOSTS_PER_MEMBER.shared / MAX_HOSTS;
    let names = Vec::from_iter((0..=greedy).map(|n| format!("web-{n}")));
    let directory = directory(names.iter().map(|name| pod(name)).collect(), vec![], vec![]);
    let store = MetricsStore::new();
    for name in &names {
        report_in(&store, &directory, name, many_hosts(MAX_HOSTS));
    }
    assert_eq!(store.series_count(), HOSTS_PER_MEMBER.shared + HOSTS_PER_MEMBER.reserved + 1);
}

#[test]
fn idle_hosts_give_way_to_new_ones_only_when_room_is_short() {
    for (count, kept) in [(MAX_HOSTS - 1, MAX_HOSTS - 1), (MAX_HOSTS, 1)] {
        let store = MetricsStore::new();
        report(&store, "web-1", many_hosts(count));
        store.prune(&shop(), store.now() + HOUR + MINUTE).for_each(drop);
        assert_eq!(store.series_count(), kept);
        assert!(!over(&store, &shop(), MAX_WINDOW).has_gaps(Detail::Pods));
    }
}

#[test]
fn a_deleted_pods_hosts_stay_with_its_workload() {
    let store = store_with_hosts();
    let rolled = directory(vec![pod("web-2"), pod("api-1")], vec![service("api")], vec![]);
    retire(&store, &rolled);
    assert_eq!(edges_of(&store, &rolled, "deployment/web").outside.len(), 3);
}

#[tokio::test(start_paused = true)]
async fn hosts_pass_to_another_replica_and_through_a_restart() {
    let store = store_with_hosts();
    let replica = MetricsStore::new();
    hand_over(&store, &replica, Extent::Everything, &shop());
    let restarted = MetricsStore::new();
    restarted.restore(&store.snapshot().await, &shop()).unwrap();
    for next in [replica, restarted] {
        assert_eq!(opened(&next, "host", None), ALL_HOSTS);
        assert_eq!(ask(&next, "host/ads.test", None).unwrap().rows[0].refusals.len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_that_is_short_of_room_gives_up_hosts_before_the_pods_of_the_mesh() {
    let mut random = fastrand::Rng::with_seed(1);
    let hosts = (0..MAX_HOSTS).map(|_| dials(&format!("{:x}.test", random.u128(..)), 443, 1));
    let store = MetricsStore::new();
    report(&store, "web-1", hosts.collect());
    report(&store, "api-1", vec![calls(key(Inbound, "web-1"), 3)]);
    store.seal();
    let restarted = MetricsStore::new();
    restarted.restore(&store.snapshot_within(2000).await, &shop()).unwrap();
    assert_eq!(opened(&restarted, "host", None), format!("(other)={MAX_HOSTS}"));
    assert_eq!(rows(&restarted, &shop(), "pod/api-1", None).unwrap(), "api-1=3");
}
