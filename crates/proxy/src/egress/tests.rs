use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    pin::Pin,
    task::{Context, Waker},
    time::Duration,
};

use borough_api::{
    catalog::Service,
    refusals,
    v1::{CompiledEgress, CompiledEgressRule, Endpoint, OutsideTarget, SeriesDelta, ServiceSpec},
};
use borough_takeover::snapshot::MeshSnapshot;
use socket2::{Domain, SockRef, Type};
use tempfile::TempDir;

use super::{hosts::MAX_HOSTS, *};
use crate::view::View;

/// A pod of a sandbox, to which the rest of 127.99.0.0/16 is the network.
const POD_IP: [u8; 4] = [127, 99, 9, 2];
const SERVER: &str = "127.99.9.1:0";

fn open_in(folder: &Path, pod_ip: [u8; 4]) -> Arc<Egress> {
    let config = Config::in_pod(&"shop/main".parse().unwrap(), pod_ip.into());
    let api_server = Some([10, 96, 0, 1].into());
    let config = Arc::new(Config { state_dir: folder.into(), api_server, ..config });
    Egress::open(&config, &SharedView::default(), &Arc::default(), &Arc::new(Metrics::new(None)))
}

fn open() -> (Arc<Egress>, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    (open_in(folder.path(), POD_IP), folder)
}

fn rule() -> CompiledEgressRule {
    CompiledEgressRule {
        hosts: vec!["*.listed.test".into()],
        networks: vec!["198.51.100.0/24".into()],
        ports: vec![443],
        ..CompiledEgressRule::default()
    }
}

fn allowing(allow: Vec<CompiledEgressRule>, is_audit: bool) -> PodEgress {
    let document = CompiledEgress { name: "web".into(), is_audit, is_broken: false, allow };
    PodEgress { documents: vec![document] }
}

fn look_up(egress: &Egress, name: &str, address: &str) {
    let names = vec![name.parse().unwrap()];
    egress.note_lookup(Resolved { names, addresses: vec![address.parse().unwrap()] });
}

/// The host that the call counts under, or what else becomes of it.
fn outcome(egress: &Egress, address: &str) -> String {
    match egress.admit(address.parse().unwrap()) {
        Ok(Some((key, _))) => key.outside.unwrap().host,
        Ok(None) => "not outside".into(),
        Err(Forbidden) => "forbidden".into(),
    }
}

fn refusals_of(egress: &Egress, is_enforced: bool) -> Vec<String> {
    let deltas = egress.metrics.stats.harvest(false).into_iter();
    let mut all = Vec::from_iter(deltas.filter_map(|delta| {
        let OutsideTarget { host, port } = delta.key?.outside?;
        Some(format!("{host}:{port} {}", refusals::in_words(&delta.refusals, is_enforced)?))
    }));
    all.sort();
    all
}

#[test]
fn with_no_egress_a_call_passes_under_its_name_or_else_its_address() {
    let (egress, _folder) = open();
    look_up(&egress, "any.test", "2001:db8::1");
    assert_eq!(outcome(&egress, "[2001:db8::1]:80"), "any.test");
    assert_eq!(outcome(&egress, "[::ffff:192.0.2.2]:80"), "192.0.2.2");
}

#[test]
fn a_listed_name_counts_only_for_addresses_that_the_pod_was_given() {
    let (egress, _folder) = open();
    egress.update(&allowing(vec![rule()], false));
    assert_eq!(outcome(&egress, "192.0.2.1:443"), "forbidden");
    look_up(&egress, "api.listed.test", "192.0.2.1");
    look_up(&egress, "other.test", "192.0.2.1");
    look_up(&egress, "api.listed.test.corp", "192.0.2.2");
    assert_eq!(outcome(&egress, "192.0.2.1:443"), "api.listed.test");
    assert_eq!(outcome(&egress, "198.51.100.7:443"), "198.51.100.7");
    assert_eq!(outcome(&egress, "192.0.2.2:443"), "forbidden");
    assert_eq!(outcome(&egress, "198.51.100.7:80"), "forbidden");
    let expected = [
        "192.0.2.1:443 1 egress-host",
        "198.51.100.7:80 1 egress-port",
        "api.listed.test.corp:443 1 egress-host",
    ];
    assert_eq!(refusals_of(&egress, true), expected);
}

#[test]
fn an_egress_in_audit_counts_what_it_would_refuse_and_lets_it_pass() {
    let (egress, _folder) = open();
    egress.update(&allowing(vec![], true));
    assert_eq!(outcome(&egress, "192.0.2.1:443"), "192.0.2.1");
    // An app that asks how its dial went makes no second call.
    assert_eq!(egress.admit_direct("192.0.2.1:443".parse().unwrap(), None), Ok(()));
    assert_eq!(refusals_of(&egress, false), ["192.0.2.1:443 1 egress-host"]);
}

#[test]
fn a_rule_that_the_proxy_cannot_read_in_full_allows_nothing() {
    let (egress, _folder) = open();
    for unreadable in [
        CompiledEgressRule { requires: vec!["egress.novel".into()], ..rule() },
        CompiledEgressRule { hosts: vec!["*".into()], ..rule() },
        CompiledEgressRule { ports: vec![65_536 + 443], ..rule() },
    ] {
        egress.update(&allowing(vec![unreadable], false));
        assert_eq!(outcome(&egress, "198.51.100.7:443"), "forbidden");
    }
}

#[test]
fn a_restarted_proxy_holds_to_the_last_documents_until_the_plane_says_otherwise() {
    let (before, folder) = open();
    before.update(&allowing(vec![rule()], false));
    look_up(&before, "api.listed.test", "192.0.2.1");
    let egress = open_in(folder.path(), POD_IP);
    assert_eq!(outcome(&egress, "192.0.2.1:443"), "api.listed.test");
    assert_eq!(outcome(&egress, "192.0.2.2:443"), "forbidden");

    egress.update(&PodEgress::default());
    assert_eq!(outcome(&open_in(folder.path(), POD_IP), "192.0.2.2:443"), "192.0.2.2");
}

/// A dual-stack pod, an address that a Service with no selector lists, and a pod on its node's network.
fn view_with_plain_endpoints() -> View {
    let at = |uid: &str, address: &str| Endpoint {
        pod_uid: uid.into(),
        address: address.into(),
        ..Endpoint::default()
    };
    let endpoints = [
        Endpoint { other_address: "fd00::8".into(), ..at("u", "10.244.0.8") },
        at("192.0.2.9", "192.0.2.9"),
        Endpoint { on_host_network: true, ..at("v", "10.0.0.3") },
    ];
    let endpoints = endpoints.map(|endpoint| (endpoint.pod_uid.clone(), endpoint));
    let spec = ServiceSpec { addresses: vec!["10.96.0.8".into()], ..ServiceSpec::default() };
    let mut view = View::default();
    view.catalog.insert("shop/db", Service { spec, endpoints: endpoints.into() });
    view
}

#[test]
fn the_launcher_takes_the_same_addresses_for_the_members_as_the_proxy() {
    let view = view_with_plain_endpoints();
    let addresses = view.catalog.addresses();
    let unmeshed = addresses.unmeshed();
    let foreign = unmeshed.iter().copied().filter(|address| !view.is_of_member(*address)).collect();
    let services = addresses.of_meshed_services().collect();
    let snapshot = MeshSnapshot { services, unmeshed, foreign, ..MeshSnapshot::default() };
    for address in ["10.96.0.8", "10.244.0.8", "fd00::8", "192.0.2.9", "10.0.0.3"] {
        let address = address.parse().unwrap();
        assert_eq!(snapshot.is_of_member(address), view.is_of_member(address), "{address}");
    }
}

#[test]
fn only_the_pod_its_name_servers_and_the_members_are_not_outside() {
    let folder = tempfile::tempdir().unwrap();
    let egress = open_in(folder.path(), [10, 244, 0, 5]);
    egress.update(&allowing(vec![], false));
    egress.exempt_nameservers(&["10.96.0.10:53".parse().unwrap()]);
    egress.view.store(Some(Arc::new(view_with_plain_endpoints())));

    let exempt =
        ["127.5.0.1:1", "[::1]:1", "10.244.0.5:1", "10.96.0.10:53", "10.96.0.8:1", "10.244.0.8:1"];
    for address in exempt {
        assert_eq!(outcome(&egress, address), "not outside", "{address}");
    }
    for address in ["10.96.0.10:9153", "10.96.0.1:443", "10.244.0.9:1", "192.0.2.9:1", "10.0.0.3:1"]
    {
        assert_eq!(outcome(&egress, address), "forbidden", "{address}");
    }
}

#[test]
fn the_api_server_is_listed_by_its_name_with_no_lookup() {
    let (egress, _folder) = open();
    for name in ["kubernetes.default.svc", "kubernetes.default.svc.cluster.local"] {
        egress.update(&allowing(
            vec![CompiledEgressRule { hosts: vec![name.into()], ..rule() }],
            false,
        ));
        assert_eq!(outcome(&egress, "10.96.0.1:443"), "kubernetes.default.svc");
    }
}

#[test]
fn a_host_with_several_addresses_has_one_series() {
    let (egress, _folder) = open();
    let [first, second] = ["10.1.0.2", "10.1.0.3"].map(|ip| {
        look_up(&egress, "db.test", ip);
        carry(&egress, &format!("{ip}:5432")).0
    });
    assert_eq!(first, second);
}

fn carry(egress: &Egress, address: &str) -> (SeriesKey, Admitted) {
    egress.admit(address.parse().unwrap()).unwrap().unwrap()
}

fn is_cut(admitted: &mut Admitted) -> bool {
    Pin::new(admitted).poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

#[test]
fn an_open_connection_is_audited_once_and_cut_when_the_egress_is_enforced() {
    let (egress, _folder) = open();
    let mut connection = carry(&egress, "192.0.2.1:443").1;
    drop(carry(&egress, "192.0.2.2:443"));
    egress.update(&allowing(vec![], true));
    egress.update(&allowing(vec![rule()], true));
    assert_eq!(refusals_of(&egress, false), ["192.0.2.1:443 1 egress-host"]);
    assert!(!is_cut(&mut connection));

    egress.update(&allowing(vec![rule()], false));
    assert_eq!(refusals_of(&egress, true), ["192.0.2.1:443 1 egress-host"]);
    assert!(is_cut(&mut connection));
}

#[test]
fn an_open_connection_to_a_listed_host_stays_though_its_address_has_lost_the_name() {
    let (egress, _folder) = open();
    look_up(&egress, "api.listed.test", "192.0.2.1");
    let mut connection = carry(&egress, "192.0.2.1:443").1;
    for number in 0..100 {
        look_up(&egress, &format!("n{number}.test"), "192.0.2.1");
    }
    egress.update(&allowing(vec![rule()], false));
    assert_eq!(outcome(&egress, "192.0.2.1:443"), "forbidden");
    assert!(!is_cut(&mut connection));
}

#[test]
fn calls_past_the_cap_on_hosts_share_one_series() {
    let (egress, _folder) = open();
    for port in 1..=MAX_HOSTS {
        assert_eq!(outcome(&egress, &format!("10.1.0.1:{port}")), "10.1.0.1");
    }
    let [first, second] = ["10.1.0.2:1", "10.1.0.3:2"]
        .map(|address| egress.admit(address.parse().unwrap()).unwrap().unwrap().0);
    assert_eq!(first, second);
    assert_eq!(first.outside, Some(OutsideTarget::default()));
}

/// As a launched program dials.
fn dial(egress: &Egress, server: SocketAddr) -> io::Result<TcpStream> {
    let socket = socket2::Socket::new(Domain::IPV4, Type::STREAM, None)?;
    egress.admit_direct(server, Some(socket.cookie()?))?;
    socket.connect(&server.into())?;
    Ok(socket.into())
}

fn exchange(client: &mut TcpStream, server: &mut TcpStream) {
    client.write_all(b"hello").unwrap();
    server.read_exact(&mut [0; 5]).unwrap();
    server.write_all(b"goodbye").unwrap();
    client.read_exact(&mut [0; 7]).unwrap();
}

/// Adds up the reports until they come to `expected`: connections opened, failed and still open, and the
/// bytes sent and received.
async fn await_counts(egress: &Egress, expected: [u64; 5]) {
    let mut sum = [0; 5];
    for _ in 0..1000 {
        for delta in egress.metrics.stats.harvest(false) {
            let SeriesDelta { request_bytes, response_bytes, .. } = delta;
            sum = [
                sum[0] + delta.connections_opened,
                sum[1] + delta.connections_failed,
                delta.connections_open,
                sum[3] + request_bytes,
                sum[4] + response_bytes,
            ];
        }
        if sum == expected {
            return;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    panic!("the counts are {sum:?}");
}

#[tokio::test(start_paused = true)]
async fn an_open_connection_has_each_of_its_bytes_counted_once() {
    let (egress, _folder) = open();
    let listener = TcpListener::bind(SERVER).unwrap();
    let mut client = dial(&egress, listener.local_addr().unwrap()).unwrap();
    let mut server = listener.accept().unwrap().0;
    exchange(&mut client, &mut server);
    await_counts(&egress, [1, 0, 1, 5, 7]).await;
    exchange(&mut client, &mut server);
    await_counts(&egress, [0, 0, 1, 5, 7]).await;
}

#[tokio::test]
async fn a_connection_that_ends_between_two_looks_is_counted_with_its_bytes() {
    let (egress, _folder) = open();
    let listener = TcpListener::bind(SERVER).unwrap();
    let mut client = dial(&egress, listener.local_addr().unwrap()).unwrap();
    let mut server = listener.accept().unwrap().0;
    exchange(&mut client, &mut server);
    drop(client);
    await_counts(&egress, [1, 0, 0, 5, 7]).await;
}

#[tokio::test]
async fn a_dial_that_no_server_takes_counts_as_a_failure() {
    let (egress, _folder) = open();
    let unserved = socket2::Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    unserved.bind(&SERVER.parse::<SocketAddr>().unwrap().into()).unwrap();
    dial(&egress, unserved.local_addr().unwrap().as_socket().unwrap()).unwrap_err();
    await_counts(&egress, [0, 1, 0, 0, 0]).await;
}

fn as_found(client: &TcpStream) -> Socket {
    Socket {
        local: client.local_addr().unwrap(),
        remote: client.peer_addr().unwrap(),
        is_established: true,
        cookie: SockRef::from(client).cookie().unwrap(),
    }
}

#[tokio::test]
async fn a_connection_that_went_round_an_enforcing_egress_shows_as_one_that_it_would_refuse() {
    let (egress, _folder) = open();
    egress.update(&allowing(vec![], false));
    let listener = TcpListener::bind(SERVER).unwrap();
    let address = listener.local_addr().unwrap();
    let client = TcpStream::connect(address).unwrap();
    assert!(egress.count_found(&as_found(&client)));
    assert_eq!(refusals_of(&egress, false), [format!("{address} 1 egress-host")]);
}

#[tokio::test]
async fn a_dial_that_is_followed_is_not_counted_again_when_its_socket_is_found() {
    let (egress, _folder) = open();
    let listener = TcpListener::bind(SERVER).unwrap();
    let client = dial(&egress, listener.local_addr().unwrap()).unwrap();
    assert!(egress.count_found(&as_found(&client)));
    assert_eq!(egress.metrics.stats.harvest(false), []);
}

#[tokio::test]
async fn a_launched_programs_open_connection_shows_as_one_that_a_new_egress_would_refuse() {
    let (egress, _folder) = open();
    let listener = TcpListener::bind(SERVER).unwrap();
    let address = listener.local_addr().unwrap();
    let _client = dial(&egress, address).unwrap();
    egress.update(&allowing(vec![], false));
    assert_eq!(refusals_of(&egress, false), [format!("{address} 1 egress-host")]);
}

#[tokio::test]
async fn a_connection_that_is_found_is_in_the_series_of_those_that_are_dialled() {
    let (egress, _folder) = open();
    let listener = TcpListener::bind(SERVER).unwrap();
    let address = listener.local_addr().unwrap();
    let client = TcpStream::connect(address).unwrap();
    egress.count_found(&as_found(&client));
    let found = egress.metrics.stats.harvest(false).remove(0).key;
    assert_eq!(found, Some(carry(&egress, &address.to_string()).0));
}
