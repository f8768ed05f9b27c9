//! An Egress holds for real programs, whichever way their calls are captured.

use anyhow::ensure;
use serde_json::{Value, json};

use super::get;
use crate::harness::{
    app::App,
    environment,
    shared::SharedTenant,
    tenant::{Tenant, WHOLE_TEST, items, text},
    wait::eventually,
};

/// A namespace that is no member, with a server at port 8080.
fn far_site() -> Tenant {
    let far = Tenant::new("far");
    far.deploy(&[App::site("site", "0.0.0.0:8080").service(8080, 8080).unmeshed()]);
    far
}

/// Lists the control host's web server, and nothing else.
fn apply_egress(tenant: &Tenant, app: &str, mode: &str) {
    let allow = json!([{"hosts": [environment::outside_host()], "ports": [8080]}]);
    let egress = json!({
        "apiVersion": "borough.mesh/v1",
        "kind": "Egress",
        "metadata": {"name": app},
        "spec": {"selector": {"app": app}, "mode": mode, "allow": allow},
    });
    tenant.admin.apply(tenant.admin.borough("render -").input(egress).succeeds());
}

/// Waits until `edges` has a call of `app` to a host whose name starts so, and that meets `condition`.
#[track_caller]
fn await_host(tenant: &Tenant, app: &str, host: &str, condition: impl Fn(&Value) -> bool) {
    eventually(&format!("`edges` shows that {app} called {host}"), || {
        let edges = tenant.admin.borough("edges -o json").words(WHOLE_TEST).json();
        let is_it = |edge: &Value| {
            edge["client"]["name"] == app
                && text(&edge["host"]).starts_with(host)
                && condition(edge)
        };
        ensure!(items(&edges["outside"]).iter().any(is_it), "{:#}", edges["outside"]);
        Ok(())
    });
}

fn has_bytes(edge: &Value) -> bool {
    edge["port"] == 8080 && edge["tcp"]["requestBytes"] != 0 && edge["tcp"]["responseBytes"] != 0
}

fn was_only_refused(edge: &Value) -> bool {
    edge["tcp"]["opened"] == 0 && edge["refusals"].to_string().contains("egress-host")
}

#[test]
fn an_enforced_egress_blocks_an_unlisted_host_for_go_and_python_by_name_and_by_address() {
    let tenant = SharedTenant::join();
    let apps = [("leaver-go", "go"), ("leaver-python", "python")];
    for (app, _) in apps {
        apply_egress(&tenant, app, "enforce");
    }
    let far = far_site();
    tenant.deploy(&apps.map(|(app, language)| App::hop(app, language)));
    let listed = environment::outside_host();
    let name = format!("site.{}", far.namespace);
    let address = far.pod_ip("site");
    let hop = |app: &str, path: &str| {
        far.fetch("site", &format!("http://{}:8080/{path}", tenant.pod_ip(app))).attempt()
    };

    for (app, language) in apps {
        assert_eq!(hop(app, &listed).unwrap(), format!("{language} outside"));
    }
    for host in [&name, &address] {
        let path = format!("{host}/cgi-bin/who");
        let answer = hop("leaver-go", &path).unwrap();
        assert!(answer.ends_with("connect: permission denied"), "{answer}");
        hop("leaver-python", &path).unwrap_err();
    }
    eventually("Python and its proxy have said why", || {
        let log = tenant.log("leaver-python", "app")?;
        ensure!(log.contains("PermissionError"), "{log}");
        let log = tenant.log("leaver-python", "borough-proxy")?;
        ensure!(log.contains("an Egress refuses a call") && log.contains(&name), "{log}");
        Ok(())
    });
    for (app, _) in apps {
        await_host(&tenant, app, &listed, has_bytes);
        await_host(&tenant, app, &name, was_only_refused);
        await_host(&tenant, app, &address, was_only_refused);
    }

    apply_egress(&tenant, "leaver-python", "audit");
    eventually("the call passes in audit", || hop("leaver-python", &format!("{name}/cgi-bin/who")));
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn an_egress_holds_under_nftables_and_while_a_launched_pods_proxy_is_away() {
    let tenant = Tenant::with_plane("egress");
    tenant.set_pod_security("privileged");
    let apps = ["redirected", "launched"];
    for app in apps {
        apply_egress(&tenant, app, "enforce");
    }
    let far = far_site();
    let redirected = App::shell("redirected").annotation("borough.mesh/capture", "nftables");
    tenant.deploy(&[redirected, App::shell("launched")]);
    let listed = environment::outside_host();
    let unlisted = [format!("site.{}", far.namespace), far.pod_ip("site")];
    let assert_holds = |app: &str| {
        assert_eq!(tenant.run(app, &get(&format!("http://{listed}:8080/"))).succeeds(), "outside");
        for host in &unlisted {
            tenant.run(app, &get(&format!("http://{host}:8080/cgi-bin/who"))).fails();
        }
    };
    for app in apps {
        assert_holds(app);
        await_host(&tenant, app, &listed, has_bytes);
        for host in &unlisted {
            await_host(&tenant, app, host, was_only_refused);
        }
    }

    // No launcher sees a static program that `kubectl exec` starts, but nftables does.
    tenant.fetch("redirected", &format!("http://{}:8080/cgi-bin/who", unlisted[1])).fails();
    let _proxy = tenant.stop_proxy("launched");
    assert_holds("launched");
}
