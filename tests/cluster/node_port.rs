//! Traffic through a NodePort comes from the node's address, as the kubelet's probes do.

use anyhow::ensure;
use serde_json::{Value, json};

use crate::harness::{
    app::{self, App, IDLE},
    tenant::{Tenant, items, text},
    wait::eventually,
};

const SERVER: &str = include_str!("node_port/server.py");
const CLIENT: &str = include_str!("node_port/client.py");

fn get(scheme: &str, port: Value, path: &str) -> Value {
    let headers = json!([{"name": "x-key", "value": "k"}]);
    json!({"scheme": scheme, "port": port, "path": path, "httpHeaders": headers})
}

fn probed_api() -> App {
    let certified = rcgen::generate_simple_self_signed(["api".to_owned()]);
    let certified = certified.unwrap();
    let blocks = [
        ("CERTIFICATE", certified.cert.der().to_vec()),
        ("PRIVATE KEY", certified.signing_key.serialize_der()),
    ];
    let pem = blocks.map(|(label, der)| {
        let text = data_encoding::BASE64_MIME.encode(&der);
        format!("-----BEGIN {label}-----\n{text}-----END {label}-----\n")
    });
    let probe = |kind: &str, how: Value| json!({kind: how, "periodSeconds": 1, "timeoutSeconds": 10, "failureThreshold": 60});
    let ports = json!([{"name": "secure", "containerPort": 8443}, {"containerPort": 8080}]);
    App::new("api", app::runtimes(IDLE))
        .container("command", json!(["python3", "-c", SERVER]))
        .container("env", json!([{"name": "PEM", "value": pem.concat()}]))
        .container("ports", ports)
        .container("startupProbe", probe("tcpSocket", json!({"port": 8080})))
        .container("readinessProbe", probe("httpGet", get("HTTPS", json!("secure"), "/ready?a=1")))
        .container("livenessProbe", probe("httpGet", get("HTTP", json!(8080), "/")))
        .container("lifecycle", json!({"preStop": {"httpGet": get("HTTPS", json!(8443), "/stop")}}))
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn probes_and_hooks_pass_a_policy_and_a_node_port_at_their_ports_opens_nothing() {
    let tenant = Tenant::with_plane("node-port");
    tenant.enforce_policy("api", json!({"app": "api"}));
    let ports = json!([{"name": "https", "port": 8443}, {"name": "http", "port": 8080}]);
    let spec = json!({"type": "NodePort", "selector": {"app": "api"}, "ports": ports});
    tenant.admin.apply(
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "api"}, "spec": spec}),
    );
    tenant.deploy(&[probed_api(), App::new("outsider", app::runtimes(IDLE)).unmeshed()]);
    tenant.await_finding("ok", &["Policy api", "enforced for 1 pod"]);
    let log = tenant.admin.kubectl("logs --follow -c app").arg(tenant.pod_name("api")).spawn();
    let await_log = |line: &str| {
        eventually(&format!("the app logs {line}"), || {
            ensure!(log.stdout().lines().any(|logged| logged == line), "{log}");
            Ok(())
        });
    };
    await_log("/ready?a=1 200 None");
    await_log("/ 200 None");
    assert_eq!(tenant.stat("deploy/api")[0]["refusals"], json!([]));

    let node = text(&tenant.pod("api")["status"]["hostIP"]).to_owned();
    let service = tenant.admin.get("service api");
    let [https, http] = [0, 1].map(|place| {
        let port = &service["spec"]["ports"][place];
        format!("{}://{node}:{}", text(&port["name"]), port["nodePort"])
    });
    let ask = |urls: &str| {
        let python = tenant.admin.kubectl("exec -i deploy/outsider -c app -- python3 -");
        python.words(urls).input(CLIENT).attempt()
    };
    // That these pass shows that the proxy cannot tell them from the kubelet's by their address.
    let disguised = format!("{https}/ready?a=1 {http}/");
    let answers = eventually("the NodePort leads to the pod", || ask(&disguised));
    assert_eq!(
        answers,
        "200 borough: a probe gets only the status of the app's answer\n".repeat(2)
    );

    let others =
        format!("{https}/admin {https}/ready?a=2 {https}/stop {http}/admin {http}/?page=2");
    assert_eq!(ask(&others).unwrap(), "403 borough: a Policy refuses this call\n".repeat(5));
    ask(&format!("{http}/ ").repeat(60)).unwrap();
    eventually("the refusals, and the probes that were too many, are counted", || {
        let row = &tenant.stat("deploy/api")[0];
        let refused = items(&row["refusals"]).iter().map(|refusals| &refusals["count"]);
        ensure!(refused.eq([&json!(5)]) && row["requests"].as_u64() > Some(20), "{row}");
        Ok(())
    });

    let failed_probes = tenant.admin.get("events --field-selector reason=Unhealthy").to_string();
    assert!(!failed_probes.contains("statuscode: 403"), "{failed_probes}");
    tenant.assert_nothing_restarted();
    tenant.admin.kubectl("delete deploy/api").succeeds();
    await_log("/stop 200 None");
    let declared = ["/ready?a=1 200 None", "/ 200 None", "/stop 200 None"];
    let logged = log.stdout();
    let mut requests = logged.lines().filter(|line| line.starts_with('/'));
    assert!(requests.all(|line| declared.contains(&line)), "{log}");
}
