//! Any program gets the same mesh from a plain `borough inject`: under `restricted`, with no
//! annotation, and with the entrypoint that its image has in a registry.

mod key_exchange;
mod private_images;
mod proxy_protocol;
mod workloads;

use std::slice;

use borough_config::{pod::PROXY_CONTAINER, ports};
use serde_json::{Value, json};

use self::workloads::{Call, MARKER};
use crate::harness::{
    app::App,
    packets::{Packets, Recording},
    rounds::Rounds,
    tenant::{Tenant, addresses, items, text},
};

/// What the unmeshed pair sends, through a Service and to a pod's address.
const CONTROL_MARKERS: [&str; 2] = ["control-by-name-5c1e", "control-by-address-5c1e"];

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn no_program_sends_plaintext_or_answers_a_stranger_whatever_is_killed() {
    let tenant = Tenant::with_plane("programs");
    let strangers = Tenant::new("strangers");
    workloads::deploy(&tenant);
    let servers = workloads::pods(&tenant);
    let (commands, answers): (Vec<_>, Vec<_>) = workloads::calls(&tenant)
        .into_iter()
        .map(|Call { command, answer }| (command, answer))
        .unzip();
    let calls = Rounds::start(&tenant, App::program("driver", "repeat"), commands);
    let await_calls = |when: &str| {
        calls.await_each(&format!("every call works {when}"), |place, got| got == answers[place]);
    };
    await_calls("at first");

    let control = start_control_pair(&strangers);
    let driver = tenant.pod("driver");
    let meshed = all_addresses(&tenant, &[&servers[..], slice::from_ref(&driver)].concat());
    let unmeshed = all_addresses(&strangers, &["server", "client"].map(|app| strangers.pod(app)));
    let recording = Recording::start(&[&meshed[..], &unmeshed].concat());

    let probes = start_probing(&strangers, &tenant);
    tenant.enforce_policy("all", json!({}));
    probes.await_each("the Policy shuts the stranger out", |_, got| !is_from_an_app(got));
    let since_enforced = probes.outcomes();
    await_calls("under the Policy");
    tenant.await_check();

    tenant.kill(&servers, PROXY_CONTAINER);
    await_calls("after the servers' proxies were killed");
    let proxy = tenant.stop_proxy("driver");
    calls.await_each("every call fails with no proxy", |place, got| got != answers[place]);
    proxy.restart();
    await_calls("after the driver's proxy was killed");
    servers.iter().chain([&driver]).for_each(|pod| tenant.assert_app_never_restarted(pod));

    tenant.kill(&servers, "app");
    await_calls("after the servers were killed");

    let plane = tenant.admin.get("pod borough-main-0");
    tenant.kill(slice::from_ref(&plane), text(&plane["spec"]["containers"][0]["name"]));
    await_calls("after the plane was killed");

    // These proxies start with no certificate and no Policy, and wait for both.
    tenant.stop_plane();
    await_calls("with no plane");
    tenant.kill(&servers, PROXY_CONTAINER);
    probes.await_each("the stranger tries the waiting proxies", |_, _| true);
    tenant.start_plane();
    await_calls("after the proxies were killed with no plane");
    tenant.await_check();

    probes.assert_all_since(&since_enforced, |got| !is_from_an_app(got));
    control.await_each("the unmeshed pair still talks", |_, got| got == "go");
    let packets = recording.finish();
    assert_plaintext_shows(&packets, &unmeshed);
    assert_only_tunnels(&packets, &meshed);
}

fn start_control_pair(strangers: &Tenant) -> Rounds<'_> {
    strangers.deploy(&[App::hop("server", "go").unmeshed()]);
    let hosts = ["server".to_owned(), strangers.pod_ip("server")];
    let commands = hosts.iter().zip(CONTROL_MARKERS);
    let commands = commands.map(|(host, marker)| format!("wget -qO- http://{host}:8080/?{marker}"));
    Rounds::start(strangers, App::program("client", "repeat").unmeshed(), commands.collect())
}

/// Probes every port at both of its pod's addresses. Until there is a Policy each port answers,
/// which shows that the probes would notice.
fn start_probing<'a>(strangers: &'a Tenant, tenant: &Tenant) -> Rounds<'a> {
    let ports = workloads::ports(tenant);
    let targets = [0, 1].iter().flat_map(|&family| {
        ports.iter().map(move |(pod, port)| format!("{}:{port}", addresses(pod)[family]))
    });
    let prober = App::program("prober", "probe").unmeshed();
    let probes = Rounds::start(strangers, prober, targets.collect());
    // Some programs listen over IPv4 only.
    probes.await_each("each port answers a stranger", |place, got| {
        place >= ports.len() || is_from_an_app(got)
    });
    probes
}

/// A proxy refuses with a 403 or with no answer, and none of the apps gives a 403.
fn is_from_an_app(answer: &str) -> bool {
    !["", "HTTP/1.0 403", "HTTP/1.1 403"].contains(&answer)
}

/// Those of the pods, and of the namespace's Services but for the plane's.
fn all_addresses(tenant: &Tenant, pods: &[Value]) -> Vec<String> {
    let services = tenant.admin.get("services");
    let of_apps = items(&services["items"]).iter();
    let of_apps = of_apps.filter(|service| !service["spec"]["selector"]["app"].is_null());
    let cluster_ips = of_apps.map(|service| text(&service["spec"]["clusterIP"]).to_owned());
    pods.iter().flat_map(addresses).chain(cluster_ips.filter(|ip| ip != "None")).collect()
}

/// Both ways of looking for plaintext find it where there is some.
fn assert_plaintext_shows(packets: &Packets, unmeshed: &[String]) {
    for marker in CONTROL_MARKERS {
        assert!(packets.contain(marker), "the recording lacks {marker}");
    }
    assert!(!outside_tunnels(packets, unmeshed).is_empty());
}

fn assert_only_tunnels(packets: &Packets, meshed: &[String]) {
    let plaintext = outside_tunnels(packets, meshed);
    let first: Vec<_> = plaintext.iter().take(20).collect();
    assert!(plaintext.is_empty(), "{} packets went round the tunnels: {first:#?}", plaintext.len());
    assert!(!packets.contain(MARKER), "the marker crossed the bridge in plaintext");
    assert!(!packets.with_data_among(meshed, &format!("port {}", ports::TUNNEL)).is_empty());
}

/// This also finds what carries no marker, such as the calls among etcd's members.
fn outside_tunnels(packets: &Packets, addresses: &[String]) -> Vec<String> {
    packets.with_data_among(addresses, &format!("not port {}", ports::TUNNEL))
}
