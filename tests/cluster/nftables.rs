//! Capture by nftables, where a namespace allows `NET_ADMIN`.

use serde_json::json;

use crate::harness::{
    app::App,
    tenant::{Tenant, text},
    user::operator,
    wait::eventually,
};

#[test]
fn literal_addresses_and_undeclared_ports_are_meshed_and_the_two_modes_talk_to_each_other() {
    let tenant = Tenant::with_plane("nftables");
    let redirected =
        |name| App::site(name, "0.0.0.0:8080").annotation("borough.mesh/capture", "nftables");
    let template = &redirected("default").deployment()["items"][1]["spec"]["template"];
    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"], "spec": template["spec"]});
    pod["metadata"]["name"] = json!("early");
    let pod = tenant.admin.borough("inject -").input(pod).succeeds();
    tenant.admin.kubectl("create -f -").input(pod).fails().assert_says("NET_ADMIN");
    operator("label --overwrite namespace")
        .arg(&tenant.namespace)
        .arg("pod-security.kubernetes.io/enforce=privileged")
        .succeeds();

    let rootless = App::site("rootless", "0.0.0.0:8080");
    let probe = json!({"tcpSocket": {"port": 8080}, "periodSeconds": 1});
    tenant.deploy(&[
        redirected("api").container("readinessProbe", probe).service(8080, 8080),
        redirected("unlisted"),
        rootless.service(8080, 8080),
        App::site("plain", "0.0.0.0:8080").service(8080, 8080).unmeshed(),
    ]);
    tenant.deploy(&[redirected("web")]);
    let call = |caller: &str, host: &str, server: &str| {
        let answer = tenant.fetch(caller, &format!("http://{host}:8080/cgi-bin/who")).succeeds();
        assert!(answer.starts_with(&tenant.pod_name(server)), "{caller} to {host}: {answer}");
    };
    for server in ["api", "rootless"] {
        let cluster_ip =
            text(&tenant.admin.get(&format!("service {server}"))["spec"]["clusterIP"]).to_owned();
        [server, &cluster_ip, &tenant.pod_ip(server)]
            .iter()
            .for_each(|host| call("web", host, server));
        tenant.await_counts(&format!("deploy/{server} --from deploy/web"), 3, 0);
    }
    let seen = tenant.fetch("web", "http://api:8080/cgi-bin/who").succeeds();
    assert!(seen.ends_with(" 192.0.0.8\n"), "no rule for the pod itself may match: {seen}");
    call("web", &tenant.pod_ip("unlisted"), "unlisted");
    call("web", "localhost", "web");
    call("rootless", "api", "api");
    let meshed = ["web api mtls", "web rootless mtls", "web unlisted mtls", "rootless api mtls"];
    assert_eq!(tenant.await_edges("", &meshed).len(), meshed.len());

    call("web", "plain", "plain");
    call("plain", "api", "api");
    tenant.await_edges("", &["web plain plaintext", "plain api plaintext"]);
    tenant.await_finding("ok", &[&tenant.pod_name("unlisted"), "8080 redirected"]);
    // kube-proxy rewrites packets, which must not be taken for a balancer at the socket.
    let findings = tenant.admin.borough("check").succeeds();
    assert!(!findings.contains("socket load balancer"), "{findings}");

    // The proxy relays for its own pod only, and only what was redirected to it.
    let api = tenant.pod_ip("api");
    tenant.exec("api", "httpd -p 127.0.0.1:9000 -h /tmp").succeeds();
    for (caller, authority) in [
        ("plain", format!("{api}:7646")),
        ("web", format!("{api}:7646")),
        ("web", format!("{api}:9000")),
        ("web", "127.0.0.1:7645".into()),
    ] {
        assert_eq!(
            tenant.fetch(caller, &format!("http://{authority}/cgi-bin/who")).fails().stdout(),
            ""
        );
    }
    tenant.exec("api", "killall httpd").succeeds();
    eventually("the TCP probe fails", || {
        tenant
            .admin
            .kubectl("wait pod -l app=api --for condition=Ready=false --timeout 5s")
            .attempt()
    });
}
