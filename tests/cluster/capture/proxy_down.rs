//! While a proxy is away nothing goes round it, and calls to the outside go on.

use anyhow::ensure;
use serde_json::json;

use super::{get, status_of};
use crate::harness::{
    app::App, environment, shared::SharedTenant, tenant::Tenant, wait::eventually,
};

/// Ends the pod's server, if it has one, and starts one that answers with `page`.
fn serve(page: &str) -> String {
    format!(
        "if [ -e /tmp/pid ]; then
          kill $(cat /tmp/pid)
          while [ -e /proc/$(cat /tmp/pid)/fd/0 ]; do sleep 0.1; done
        fi
        mkdir /tmp/{page}; echo {page} > /tmp/{page}/index.html
        httpd -f -p 8080 -h /tmp/{page} & echo $! > /tmp/pid"
    )
}

#[test]
fn an_app_that_binds_again_with_no_proxy_stays_shut_to_strangers() {
    let tenant = SharedTenant::join();
    let stranger = App::shell("stranger").unmeshed();
    tenant.deploy(&[App::shell("rebinder"), App::shell("friend"), stranger]);
    let url = format!("http://{}:8080/", tenant.pod_ip("rebinder"));
    let serve = |page| {
        tenant.run("rebinder", &serve(page)).succeeds();
        tenant.await_output("rebinder", &get("http://127.0.0.1:8080/"), page);
    };
    serve("first");
    tenant.await_output("stranger", &get(&url), "first");
    tenant.enforce_policy("rebinder", json!({"app": "rebinder"}));
    tenant.await_output("stranger", &status_of(&url), "403");
    tenant.await_output("friend", &get(&url), "first");

    let proxy = tenant.stop_proxy("rebinder");
    serve("second");
    assert_eq!(tenant.run("stranger", &status_of(&url)).succeeds(), "000");
    tenant.run("friend", &get(&url)).fails();

    proxy.restart();
    tenant.await_output("friend", &get(&url), "second");
    assert_eq!(tenant.run("stranger", &status_of(&url)).succeeds(), "403");
    tenant.assert_app_never_restarted(&tenant.pod("rebinder"));
}

#[test]
fn with_no_proxy_a_dial_into_the_mesh_fails_and_one_to_the_outside_works() {
    let tenant = SharedTenant::join();
    tenant.deploy(&[App::hop("inside", "go"), App::shell("cut-off")]);
    let hosts = ["inside".to_owned(), tenant.cluster_ip("inside"), tenant.pod_ip("inside")];
    // curl is linked to glibc, and wget is static.
    let calls: Vec<_> = hosts
        .iter()
        .map(|host| format!("http://{host}:8080/"))
        .flat_map(|url| [get(&url), format!("timeout 10 wget -qO- {url}")])
        .collect();
    calls.iter().for_each(|call| tenant.await_output("cut-off", call, "go"));
    start_musl(&tenant, "cut-off");

    let proxy = tenant.stop_proxy("cut-off");
    calls.iter().for_each(|call| drop(tenant.run("cut-off", call).fails()));
    assert_outside_works(&tenant, "cut-off");

    proxy.restart();
    calls.iter().for_each(|call| tenant.await_output("cut-off", call, "go"));
    tenant.assert_meshed("cut-off", "inside");
    tenant.assert_app_never_restarted(&tenant.pod("cut-off"));
}

/// musl ends its search at the first failure, and asks for the name in the cluster's domains first.
#[test]
fn outside_names_resolve_while_a_restarted_proxy_waits_for_the_plane() {
    let tenant = Tenant::with_plane("waiting");
    tenant.deploy(&[App::shell("app")]);
    start_musl(&tenant, "app");
    tenant.stop_plane();
    tenant.stop_proxy("app").restart();
    eventually("the proxy has begun its log", || {
        let log = tenant.admin.kubectl("logs deploy/app -c borough-proxy").attempt()?;
        ensure!(!log.is_empty(), "its log is empty");
        Ok(())
    });
    assert_outside_works(&tenant, "app");
}

#[track_caller]
fn start_musl(tenant: &Tenant, shell: &str) {
    tenant.run(shell, "/apps/hop-musl &").succeeds();
    tenant.await_output(shell, &get("http://127.0.0.1:8080/"), "musl");
}

/// At the first try, for glibc, for a static program and for musl.
#[track_caller]
fn assert_outside_works(tenant: &Tenant, shell: &str) {
    let outside = environment::outside_host();
    for (call, answer) in [
        (get(&format!("http://{outside}:8080/")), "outside"),
        (format!("timeout 10 wget -qO- http://{outside}:8080/"), "outside"),
        (get(&format!("http://127.0.0.1:8080/{outside}")), "musl outside"),
    ] {
        assert_eq!(tenant.run(shell, &call).succeeds(), answer, "{call}");
    }
}
