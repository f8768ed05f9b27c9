//! An injected pod starts, is probed and stops as it would with no proxy.

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use crate::harness::{
    app::{self, App, IDLE},
    environment,
    tenant::{Tenant, items},
    wait::{KUBELET_PATIENCE, eventually, within},
};

#[test]
fn a_job_connects_at_its_first_try_completes_and_has_its_last_requests_counted() {
    let tenant = Tenant::with_plane("job");
    tenant.deploy(&[App::mesh_only_site("api").service(80, 8080)]);
    let call = "wget -q -O - http://api/cgi-bin/who";
    let job = App::script("batch", &format!("set -e; for i in $(seq 9); do {call}; done"))
        .pod("initContainers", json!([app::busybox("first", call)]));
    tenant.inject(job.job(), "");

    let status = eventually("the Job ends", || {
        let status = tenant.admin.get("job batch")["status"].take();
        ensure!(status["succeeded"] == 1 || status["failed"] == 1, "{status}");
        Ok(status)
    });
    assert_eq!(status["succeeded"], 1, "{status}");
    let proxy = &tenant.pod("batch")["status"]["initContainerStatuses"][0];
    assert_eq!(proxy["name"], "borough-proxy");
    assert_eq!(proxy["state"]["terminated"]["exitCode"], 0, "{proxy}");
    tenant.await_counts("job/batch --to svc/api", 10, 0);
    tenant.await_counts("deploy/api --from job/batch", 10, 0);
    tenant.await_check();
}

/// Holds a request until well after SIGTERM, longer than a proxy drains, and only then makes the
/// call whose answer it passes on.
const SLOW_TO_STOP: &str = r#"mkdir -p /tmp/cgi-bin
cat > /tmp/cgi-bin/slow <<'END'
#!/bin/sh
touch /tmp/asked
until [ -e /tmp/stopping ]; do sleep 0.1; done
sleep 7
echo
wget -q -O - http://api/cgi-bin/who
END
chmod +x /tmp/cgi-bin/slow
trap 'touch /tmp/stopping' TERM
httpd -f -p 127.0.0.1:8080 -h /tmp &
server=$!
until [ -e /tmp/stopping ]; do sleep 0.1; done
while [ "$(pidof httpd)" != $server ]; do sleep 0.1; done"#;

#[test]
fn a_stopping_app_finishes_its_requests_in_and_out_before_the_proxy_goes() {
    let tenant = Tenant::with_plane("stop");
    let listening = json!({"exec": {"command": ["pidof", "httpd"]}, "periodSeconds": 1});
    let leaver = App::script("leaver", SLOW_TO_STOP)
        .annotation("borough.mesh/loopback-ports", "8080")
        .container("startupProbe", listening)
        .pod("terminationGracePeriodSeconds", json!(600))
        .service(80, 8080);
    tenant.deploy(&[App::mesh_only_site("api").service(80, 8080), leaver]);
    tenant.deploy(&[App::idle("web")]);

    let mut request = tenant.exec("web", "wget -q -O - http://leaver/cgi-bin/slow").spawn();
    eventually("the request arrives", || tenant.exec("leaver", "test -e /tmp/asked").attempt());
    tenant.admin.kubectl("scale deploy/leaver --replicas 0").succeeds();
    let answer = request.succeeds();
    assert!(answer.starts_with(&tenant.pod_name("api")), "{request}");

    tenant.await_counts("deploy/web --to svc/leaver", 1, 0);
    tenant.await_counts("deploy/api", 1, 0);
    eventually("the pod goes long before its grace period ends", || {
        tenant.pods("leaver").is_empty().then_some(()).context("it is still there")
    });
}

#[test]
fn probes_pass_and_a_tcp_probe_fails_once_the_apps_port_is_closed() {
    let tenant = Tenant::with_plane("probes");
    let probe = |kind: &str, port: u16| {
        // A busy node can take longer than the default of one second.
        json!({kind: {"port": port}, "periodSeconds": 1, "timeoutSeconds": 5})
    };
    let probed = [("http", "httpGet", 8080), ("grpc", "grpc", 9090), ("tcp", "tcpSocket", 2525)];
    let [http, grpc, tcp] = probed
        .map(|(name, kind, port)| App::shop(name).container("readinessProbe", probe(kind, port)));
    let closing =
        App::script("closing", &format!("httpd -f -p 8080 -h /tmp & echo $! > /tmp/pid; {IDLE}"))
            .container("ports", json!([{"containerPort": 8080}]))
            .container("readinessProbe", probe("tcpSocket", 8080))
            .service(80, 8080);
    tenant.deploy(&[http, grpc, tcp, closing]);

    tenant.exec("closing", "kill $(cat /tmp/pid)").succeeds();
    let status = eventually("the probe fails", || {
        let status = tenant.pod("closing")["status"].take();
        ensure!(status["containerStatuses"][0]["ready"] == false, "{status}");
        Ok(status)
    });
    assert!(is_running(&status["containerStatuses"][0]), "{status}");
    assert_eq!(status["initContainerStatuses"][0]["ready"], true, "{status}");
    for (name, ..) in probed {
        let status = &tenant.pod(name)["status"];
        assert_eq!(status["initContainerStatuses"][0]["name"], "borough-proxy");
        assert_eq!(status["containerStatuses"][0]["ready"], true, "{status}");
    }
    tenant.assert_nothing_restarted();
}

#[test]
fn a_proxy_that_starts_before_its_plane_waits_and_becomes_ready_with_no_restart() {
    let tenant = Tenant::new("early");
    let apps = [App::mesh_only_site("api").service(80, 8080), App::idle("web")];
    for app in &apps {
        tenant.inject(app.deployment(), &format!("--offline --image {}", environment::image()));
    }
    for app in &apps {
        eventually("the proxy says what it waits for", || {
            let log = tenant
                .admin
                .kubectl(&format!("logs deploy/{} -c borough-proxy", app.name))
                .attempt()?;
            ensure!(log.contains("waiting for the trust ConfigMap"), "{log}");
            Ok(())
        });
        let status = &tenant.pod(&app.name)["status"];
        assert!(!items(&status["containerStatuses"]).iter().any(is_running), "{status}");
    }

    tenant.admin.apply(tenant.install_manifest(""));
    within(KUBELET_PATIENCE, "web reaches api", || {
        tenant
            .admin
            .kubectl("wait --for condition=Available deploy --all --timeout 10s")
            .attempt()?;
        tenant.fetch("web", "http://api/cgi-bin/who").attempt()
    });
    tenant.assert_nothing_restarted();
}

fn is_running(container: &Value) -> bool {
    container["state"]["running"].is_object()
}
