//! The proxy's DNS, and the rule that a name never leads to the wrong server.

use std::{
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use anyhow::ensure;
use borough_api::{listen, v1::PortClash};
use borough_demo::sandbox::{PodSpec, ServiceSpec, eventually};
use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{RData, Record, RecordType},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
};

use crate::{mesh::*, tcp::pass};

/// What the cluster's DNS gives for every name. Nothing dials it.
pub const REAL: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 99);

pub async fn serve_cluster_dns(mesh: &Mesh) {
    serve_cluster_dns_with(mesh, |_| REAL).await;
}

pub async fn serve_cluster_dns_with(
    mesh: &Mesh,
    address_of: impl Fn(&str) -> Ipv4Addr + Copy + Send + 'static,
) {
    let answer = move |query: &[u8]| {
        let mut answer = Message::from_vec(query).ok()?.into_response();
        let name = answer.queries.first()?.name.clone();
        let address = address_of(&name.to_ascii());
        answer.add_answer(Record::from_rdata(name, 30, RData::A(address.into())));
        answer.to_vec().ok()
    };
    let udp = UdpSocket::bind(mesh.sandbox.cluster_dns()).await.unwrap();
    let tcp = listen::bind(mesh.sandbox.cluster_dns()).unwrap();
    tokio::spawn(async move {
        let mut query = [0; 512];
        while let Ok((length, client)) = udp.recv_from(&mut query).await {
            udp.send_to(&answer(&query[..length]).unwrap_or_default(), client).await.unwrap();
        }
    });
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = tcp.accept().await {
            let query = receive(&mut stream).await;
            send(&mut stream, &answer(&query).unwrap()).await;
        }
    });
}

pub async fn send(stream: &mut TcpStream, message: &[u8]) {
    stream.write_u16(message.len() as u16).await.unwrap();
    stream.write_all(message).await.unwrap();
}

pub async fn receive(stream: &mut TcpStream) -> Vec<u8> {
    let mut message = vec![0; soon(stream.read_u16()).await.unwrap().into()];
    stream.read_exact(&mut message).await.unwrap();
    message
}

async fn resolves(mesh: &Mesh, service: &str, condition: impl Fn(IpAddr) -> bool) -> IpAddr {
    let resolved = eventually(async || {
        let address = mesh.web.resolve(service).await?;
        ensure!(condition(address), "{service} is {address}");
        Ok(address)
    });
    resolved.await.unwrap()
}

async fn reported_clash(mesh: &Mesh, looked_up: bool) -> PortClash {
    let admin = mesh.admin();
    let clash = eventually(async || {
        let mut clashes = admin.health().await?.proxies.into_iter().flat_map(|proxy| proxy.clashes);
        clashes
            .find(|clash| clash.looked_up == looked_up)
            .ok_or_else(|| anyhow::anyhow!("no clash is reported"))
    });
    clash.await.unwrap()
}

#[tokio::test]
async fn a_meshed_name_gets_a_loopback_address_and_every_other_name_the_clusters_answer() {
    let mesh = Mesh::start_with(|sandbox, _, _| {
        sandbox.add_pod(PodSpec { meshed: false, ..PodSpec::meshed("plain", &[]) }).unwrap();
        sandbox.put_service(ServiceSpec::of("plain", SERVICE_PORT, APP_PORT)).unwrap();
    })
    .await;
    assert_eq!(
        mesh.web.ask("plain", RecordType::A).await.unwrap().metadata.response_code,
        ResponseCode::ServFail
    );
    serve_cluster_dns(&mesh).await;

    let IpAddr::V4(api) = mesh.web.resolve("api").await.unwrap() else { panic!() };
    assert!(mesh.web.proxy.capture_range.contains(&api));
    let mut over_tcp = TcpStream::connect(mesh.web.proxy.dns_address).await.unwrap();
    for (name, expected) in [("API", api), ("plain", REAL), ("unknown", REAL), ("api-0.api", REAL)]
    {
        assert_eq!(mesh.web.resolve(name).await.unwrap(), expected, "{name}");
        send(&mut over_tcp, &mesh.web.question(name, RecordType::A).unwrap()).await;
        let answer = Message::from_vec(&receive(&mut over_tcp).await).unwrap();
        assert_eq!(answer.answers[0].data.ip_addr(), Some(expected.into()), "{name} over TCP");
    }

    let v6 = mesh.web.ask("api", RecordType::AAAA).await.unwrap();
    assert_eq!((v6.metadata.response_code, v6.answers.len()), (ResponseCode::NoError, 0));
}

#[tokio::test]
async fn a_malformed_query_costs_nothing_else() {
    let mesh = Mesh::start().await;
    let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let good = mesh.web.question("api", RecordType::A).unwrap();
    for length in 0..good.len() {
        socket.send_to(&good[..length], mesh.web.proxy.dns_address).await.unwrap();
        socket.send_to(&vec![0xff; length], mesh.web.proxy.dns_address).await.unwrap();
    }
    assert!(mesh.web.resolve("api").await.unwrap().is_loopback());
}

#[tokio::test]
async fn a_name_keeps_its_address_through_service_churn_and_a_restart_of_the_proxy() {
    let mut mesh = Mesh::start().await;
    serve_cluster_dns(&mesh).await;
    let api = mesh.web.resolve("api").await.unwrap();

    mesh.sandbox.delete_service("api").unwrap();
    mesh.sandbox
        .put_service(ServiceSpec {
            name: "newer".into(),
            ..ServiceSpec::of("api", SERVICE_PORT, APP_PORT)
        })
        .unwrap();
    assert_ne!(resolves(&mesh, "newer", |address| address != REAL).await, api);
    assert!(TcpStream::connect((api, SERVICE_PORT)).await.is_err());

    mesh.sandbox.put_service(ServiceSpec::of("api", SERVICE_PORT, APP_PORT)).unwrap();
    assert_eq!(resolves(&mesh, "api", |address| address != REAL).await, api);

    // The cached answer works at once, with no new lookup.
    mesh.web_proxy = None;
    mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
    let mut client = TcpStream::connect((api, SERVICE_PORT)).await.unwrap();
    pass(&mut client, &mut soon(mesh.app.accept()).await.unwrap().0, "x").await;
}

#[tokio::test]
async fn the_proxy_binds_no_port_that_the_app_declares_and_the_clash_is_named() {
    let port = 17_692;
    let mesh = Mesh::start_with(|sandbox, web, _| {
        sandbox.put_service(ServiceSpec::of("api", port, APP_PORT)).unwrap();
        web.ports = vec![port];
    })
    .await;
    serve_cluster_dns(&mesh).await;
    let expected = PortClash {
        service: "shop/api".into(),
        port: port.into(),
        unreachable: false,
        looked_up: false,
    };
    assert_eq!(reported_clash(&mesh, false).await, expected);

    assert_eq!(mesh.web.resolve("api").await.unwrap(), REAL);
    assert_eq!(reported_clash(&mesh, true).await, PortClash { looked_up: true, ..expected });
    assert!(listen::bind((Ipv4Addr::UNSPECIFIED, port).into()).is_ok(), "the app can start");
}

#[tokio::test]
async fn a_name_whose_dial_would_reach_the_pods_own_app_gets_no_loopback_answer() {
    let undeclared = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0)).await.unwrap();
    let port = undeclared.local_addr().unwrap().port();
    let mesh = Mesh::start_with(|sandbox, _, _| {
        let ports = vec![(SERVICE_PORT, APP_PORT), (port, APP_PORT)];
        sandbox.put_service(ServiceSpec { ports, ..ServiceSpec::of("api", 1, 1) }).unwrap();
    })
    .await;
    serve_cluster_dns(&mesh).await;
    assert_eq!(mesh.web.resolve("api").await.unwrap(), REAL);
    assert_eq!(reported_clash(&mesh, true).await.port, u32::from(port));

    drop(undeclared);
    resolves(&mesh, "api", |address| address != REAL).await;
}

#[tokio::test]
async fn a_clashing_name_whose_real_address_takes_no_plaintext_gets_no_answer() {
    let mesh = Mesh::start_with(|_, web, api| {
        web.ports = vec![SERVICE_PORT];
        api.loopback_ports = vec![APP_PORT];
    })
    .await;
    serve_cluster_dns(&mesh).await;
    let answer = mesh.web.ask("api", RecordType::A).await.unwrap();
    assert_eq!((answer.metadata.response_code, answer.answers.len()), (ResponseCode::ServFail, 0));
    assert!(reported_clash(&mesh, true).await.unreachable);
}

#[tokio::test]
async fn a_port_that_a_new_service_targets_is_given_back_to_the_app() {
    let mut mesh = Mesh::start().await;
    serve_cluster_dns(&mesh).await;
    let api = mesh.web.resolve("api").await.unwrap();
    mesh.sandbox.put_service(ServiceSpec::of("web", 1, SERVICE_PORT)).unwrap();
    resolves(&mesh, "api", |address| address == REAL).await;
    assert!(TcpStream::connect((api, SERVICE_PORT)).await.is_err());
}

#[tokio::test]
async fn before_the_plane_has_spoken_no_service_resolves_to_plaintext() {
    let mesh = Mesh::lay_out(|_, _, _| ());
    serve_cluster_dns(&mesh).await;
    let _proxy = mesh.web.spawn_proxy().unwrap();
    assert_eq!(resolves(&mesh, "not.a.service.at.all", |_| true).await, REAL);
    assert_eq!(
        mesh.web.ask("api", RecordType::A).await.unwrap().metadata.response_code,
        ResponseCode::ServFail
    );
}

#[tokio::test]
async fn an_answer_from_before_a_service_was_meshed_is_named_until_the_pod_asks_again() {
    let mut mesh = Mesh::start_with(|sandbox, _, _| {
        sandbox.add_pod(PodSpec { meshed: false, ..PodSpec::meshed("db", &[]) }).unwrap();
        sandbox.put_service(ServiceSpec::of("db", SERVICE_PORT, APP_PORT)).unwrap();
    })
    .await;
    serve_cluster_dns(&mesh).await;
    assert_eq!(mesh.web.resolve("db").await.unwrap(), REAL);
    mesh.sandbox.add_pod(PodSpec::meshed("db", &[])).unwrap();

    let admin = mesh.admin();
    let reports = async |expected: &[&str]| {
        let stale: Vec<_> = admin
            .health()
            .await?
            .proxies
            .into_iter()
            .flat_map(|proxy| proxy.stale_answers)
            .collect();
        ensure!(stale == expected, "{stale:?}");
        Ok(())
    };
    eventually(async || reports(&["shop/db"]).await).await.unwrap();
    assert_ne!(mesh.web.resolve("db").await.unwrap(), REAL);
    eventually(async || reports(&[]).await).await.unwrap();
}

/// The code that web gets for `name`, when the cluster's DNS takes this long to say that it is unknown.
async fn ask_of_unknown(mesh: &Mesh, name: &str, delay: Duration) -> ResponseCode {
    let cluster_dns = UdpSocket::bind(mesh.sandbox.cluster_dns()).await.unwrap();
    let answering = tokio::spawn(async move {
        let mut query = [0; 512];
        while let Ok((length, client)) = cluster_dns.recv_from(&mut query).await {
            let mut answer = Message::from_vec(&query[..length]).unwrap().into_response();
            answer.metadata.response_code = ResponseCode::NXDomain;
            tokio::time::sleep(delay).await;
            cluster_dns.send_to(&answer.to_vec().unwrap(), client).await.unwrap();
        }
    });
    let answer = eventually(async || mesh.web.ask(name, RecordType::A).await).await.unwrap();
    answering.abort();
    answer.metadata.response_code
}

#[tokio::test]
async fn a_slow_answer_of_the_cluster_is_waited_for() {
    let mesh = Mesh::start().await;
    let code = ask_of_unknown(&mesh, "unknown", Duration::from_secs(3)).await;
    assert_eq!(code, ResponseCode::NXDomain);
}

#[tokio::test]
async fn before_the_plane_has_spoken_an_unknown_name_is_still_said_not_to_exist() {
    let mesh = Mesh::lay_out(|_, _, _| ());
    let _proxy = mesh.web.spawn_proxy().unwrap();
    let code = ask_of_unknown(&mesh, "api.example.com", Duration::ZERO).await;
    assert_eq!(code, ResponseCode::NXDomain);
}

#[tokio::test]
async fn a_dial_of_the_stand_in_of_a_service_with_no_pod_is_refused_and_counted() {
    let mesh = Mesh::start_with(|sandbox, _, _| {
        sandbox.put_service(ServiceSpec::of("db", SERVICE_PORT, APP_PORT)).unwrap();
    })
    .await;
    let db = mesh.web.resolve("db").await.unwrap();
    let blocking = std::net::TcpStream::connect((db, SERVICE_PORT)).unwrap_err();
    let from_loop = TcpStream::connect((db, SERVICE_PORT)).await.unwrap_err();
    assert_eq!([blocking.kind(), from_loop.kind()], [std::io::ErrorKind::ConnectionRefused; 2]);
    mesh.await_failed_dials("db", 2).await;
}

#[tokio::test]
async fn no_dial_of_a_service_with_no_pod_succeeds_while_its_name_is_looked_up() {
    let mesh = Mesh::start_with(|sandbox, _, _| {
        sandbox.put_service(ServiceSpec::of("db", SERVICE_PORT, APP_PORT)).unwrap();
    })
    .await;
    let db = mesh.web.resolve("db").await.unwrap();
    let dialling = std::thread::spawn(move || {
        for _ in 0..20_000 {
            let error = std::net::TcpStream::connect((db, SERVICE_PORT)).unwrap_err();
            assert_eq!(error.kind(), std::io::ErrorKind::ConnectionRefused);
        }
    });
    while !dialling.is_finished() {
        assert_eq!(mesh.web.resolve("db").await.unwrap(), db);
    }
    dialling.join().unwrap();
}
