//! An app sees its caller's real address, its own and its server's, in both families.

use serde_json::json;

use super::{await_call, peer, status_of};
use crate::harness::{
    app::App,
    shared::SharedTenant,
    tenant::{Tenant, addresses, text},
};

#[test]
fn nginx_judges_a_caller_by_its_real_address() {
    let tenant = SharedTenant::join();
    tenant.deploy(&["barred", "welcome"].map(App::shell));
    let variables = json!([
        {"name": "OWN", "valueFrom": {"fieldRef": {"fieldPath": "status.podIPs"}}},
        {"name": "DENIED", "value": addresses(&tenant.pod("barred")).join(",")},
    ]);
    tenant.deploy(&[App::hop("nginx", "nginx").container("env", variables)]);

    let [four, six] = addresses(&tenant.pod("nginx"));
    for host in ["nginx".to_owned(), four, format!("[{six}]")] {
        let status = |path| status_of(&format!("http://{host}:8080/{path}"));
        tenant.await_output("welcome", &status("others"), "200");
        assert_eq!(tenant.run("welcome", &status("own")).succeeds(), "403", "{host}");
        tenant.await_output("barred", &status("others"), "403");
        if host != "nginx" {
            assert_eq!(tenant.exec("nginx", &status("own")).succeeds(), "200", "{host}");
        }
    }
    tenant.assert_meshed("welcome", "nginx");
    tenant.assert_meshed("barred", "nginx");
}

#[test]
fn the_ipv4_addresses_that_a_program_tells_its_peers_work() {
    tell_addresses(&SharedTenant::join(), "IPv4");
}

#[test]
fn the_ipv6_addresses_that_a_program_tells_its_peers_work() {
    tell_addresses(&SharedTenant::join(), "IPv6");
}

/// The kernel chooses each port. One program binds its pod's address, and the other binds all.
fn tell_addresses(tenant: &Tenant, family: &str) {
    let (place, any) = if family == "IPv4" { (0, "0.0.0.0") } else { (1, "::") };
    let names = ["seed", "joiner"].map(|role| format!("{role}-{}", family.to_lowercase()));
    tenant.deploy(&names.each_ref().map(|name| App::shell(name)));
    let [seed, joiner] = &names;
    let [seed_ip, joiner_ip] =
        names.each_ref().map(|name| addresses(&tenant.pod(name))[place].clone());

    let seed_at = peer(tenant, seed, &format!("serve {seed_ip} 0"));
    let joiner_at = peer(tenant, joiner, &format!("serve {any} 0"));
    assert_eq!(seed_at[0], seed_ip);
    assert_eq!(joiner_at[0], any);

    let joined = await_call(tenant, joiner, &seed_ip, &seed_at[1]);
    assert_eq!(joined["client"]["peer"], seed_at, "{joined}");
    assert_eq!(joined["server"]["own"], seed_at, "{joined}");
    assert_eq!(joined["client"]["own"][0], joiner_ip, "{joined}");
    assert_eq!(joined["server"]["peer"][0], joiner_ip, "{joined}");

    // The seed calls back at the address that it saw, and the port that it was told.
    let called_back = await_call(tenant, seed, text(&joined["server"]["peer"][0]), &joiner_at[1]);
    assert_eq!(called_back["server"]["own"], json!([joiner_ip, joiner_at[1]]), "{called_back}");
    assert_eq!(called_back["server"]["peer"][0], seed_ip, "{called_back}");

    // The seed resolves a name, and the joiner dials what it got.
    let ports = json!([{"port": 7000, "targetPort": seed_at[1]}]);
    let spec = json!({"selector": {"app": seed}, "ports": ports, "ipFamilies": [family]});
    let service =
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": seed}, "spec": spec});
    tenant.admin.apply(service);
    let cluster_ip = tenant.cluster_ip(seed);
    let lookup = format!("import socket; print(socket.getaddrinfo('{seed}', 7000)[0][4][0])");
    tenant.await_output(seed, &format!("python3 -c \"{lookup}\""), &cluster_ip);
    for host in [seed, &cluster_ip] {
        let seen = await_call(tenant, joiner, host, 7000);
        assert_eq!(seen["client"]["peer"], json!([cluster_ip, 7000]), "{seen}");
        assert_eq!(seen["server"]["own"], seed_at, "{seen}");
        assert_eq!(seen["server"]["peer"][0], joiner_ip, "{seen}");
    }
    tenant.assert_meshed(joiner, seed);
    tenant.assert_meshed(seed, joiner);
}
