//! A dial ends as it would with no mesh.

use anyhow::ensure;
use serde_json::json;

use super::{await_call, get, peer, status_of};
use crate::harness::{
    app::{self, App},
    shared::SharedTenant,
    wait::eventually,
};

#[test]
fn an_init_container_waits_until_the_service_has_a_pod() {
    let tenant = SharedTenant::join();
    let db = App::program("db", "redis").ready_at(6379).service(5432, 6379);
    tenant.inject(db.clone().replicas(0).deployment(), "");
    // The shell's own nc has no -z.
    let mut wait = app::runtimes("until nc.openbsd -vz -w 5 db 5432; do sleep 1; done");
    wait["name"] = json!("wait");
    let waiter = App::shell("waiter").pod("initContainers", json!([wait]));
    tenant.inject(waiter.deployment(), "");

    eventually("the init container is refused again and again", || {
        let log = tenant.admin.kubectl("logs deploy/waiter -c wait").attempt()?;
        assert!(!log.contains("succeeded"), "{log}");
        ensure!(log.matches("Connection refused").count() >= 3, "{log}");
        Ok(())
    });
    tenant.deploy(&[db]);
    tenant.await_app(&waiter);
}

#[test]
fn curl_goes_through_the_forward_proxy_that_it_is_given() {
    let tenant = SharedTenant::join();
    let forward_proxy = App::hop("fwd", "nginx").service(8888, 8888);
    tenant.deploy(&[forward_proxy, App::hop("srv", "go"), App::shell("curl")]);
    tenant.await_output("curl", &status_of("http://srv:8080/"), "200");
    tenant.await_output("curl", &status_of("-x http://fwd:8888 http://srv:8080/"), "407");
    tenant.assert_meshed("curl", "fwd");
}

#[test]
fn a_static_program_calls_another_at_the_port_that_it_listens_on() {
    let tenant = SharedTenant::join();
    tenant.deploy(&[App::hop("front", "go"), App::hop("back", "musl"), App::shell("visitor")]);
    for back in ["back".to_owned(), tenant.cluster_ip("back"), tenant.pod_ip("back")] {
        tenant.await_output("visitor", &get(&format!("http://front:8080/{back}")), "go musl");
    }
    tenant.assert_meshed("front", "back");
}

#[test]
fn an_unknown_name_and_a_closed_port_give_the_same_errors_as_with_no_mesh() {
    let tenant = SharedTenant::join();
    let server = |name| App::hop(name, "go").service(81, 8081);
    tenant.deploy(&[
        server("shut"),
        App::shell("knocker"),
        server("plain-shut").unmeshed(),
        App::shell("plain-knocker").unmeshed(),
    ]);
    let errors = |client: &str, server: &str| {
        tenant.await_output(client, &get(&format!("http://{server}:8080/")), "go");
        let targets = [
            format!("nowhere.{}.svc.cluster.local. 80", tenant.namespace),
            "nowhere 80".to_owned(),
            format!("{server} 81"),
            format!("{} 81", tenant.cluster_ip(server)),
            format!("{} 8081", tenant.pod_ip(server)),
            format!("{} 8081", tenant.pod_ip(client)),
        ];
        targets.map(|target| peer(&tenant, client, &format!("call {target}")))
    };

    let with_no_mesh = errors("plain-knocker", "plain-shut");
    let (of_names, of_ports) = with_no_mesh.split_at(2);
    assert!(of_names.iter().all(|it| it["error"] == "gaierror"), "{of_names:?}");
    assert!(of_ports.iter().all(|it| it["error"] == "ConnectionRefusedError"), "{of_ports:?}");
    assert_eq!(errors("knocker", "shut"), with_no_mesh);
}

#[test]
fn a_service_with_a_tcp_and_a_udp_port_has_its_tcp_meshed() {
    let tenant = SharedTenant::join();
    let mut server = App::shell("both").service(5353, 5353);
    server.service_ports.push(json!({"name": "udp", "port": 5353, "protocol": "UDP"}));
    tenant.deploy(&[server, App::shell("both-caller")]);
    peer(&tenant, "both", "serve 0.0.0.0 5353");

    await_call(&tenant, "both-caller", "both", 5353);
    assert_eq!(peer(&tenant, "both-caller", "send both 5353"), "echo");
    tenant.assert_meshed("both-caller", "both");
}
