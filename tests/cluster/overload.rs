//! Callers that would take a proxy past its real memory limit.

use anyhow::ensure;
use serde_json::json;

use crate::harness::{
    app::{self, App, IDLE},
    tenant::{Tenant, items, text},
    wait::eventually,
};

const SERVER: &str = include_str!("overload/server.py");
const FLOOD: &str = include_str!("overload/flood.py");
const LIMIT_MIB: u64 = 128;

/// Its app can see the proxy's process.
fn with_python(name: &str) -> App {
    App::new(name, app::runtimes(IDLE)).pod("shareProcessNamespace", json!(true))
}

/// A size from the `/proc/PID/status` of the app's proxy.
fn proxy_mib(tenant: &Tenant, app: &str, field: &str) -> u64 {
    let script = format!("grep -h {field} $(grep -l '^Name:.borough-proxy' /proc/*/status)");
    let line = tenant.exec(app, &script).succeeds();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() / 1024
}

fn refused_for_memory(tenant: &Tenant, caller: &str) -> u64 {
    let edges = tenant.edges("");
    let own = edges.iter().filter(|edge| edge["client"]["name"] == caller);
    let refusals = own.flat_map(|edge| items(&edge["refusals"]));
    let for_memory = refusals.filter(|refusals| text(&refusals["reason"]) == "memory");
    for_memory.map(|refusals| refusals["count"].as_u64().unwrap()).sum()
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn no_overload_gets_a_proxy_killed_or_costs_a_steady_caller_a_request() {
    let tenant = Tenant::with_plane("overload");
    let mut api = with_python("api")
        .container("command", json!(["python3", "-c", SERVER]))
        .container("readinessProbe", json!({"tcpSocket": {"port": 8080}, "periodSeconds": 1}));
    for port in 8080..=8083 {
        api = api.service(port, port);
    }
    tenant.deploy(&[api]);
    tenant.deploy(&[
        App::steady_caller("till", &["http://api:8080/"]),
        with_python("web"),
        with_python("plain").unmeshed(),
    ]);
    let proxy = &tenant.pod("api")["spec"]["initContainers"][0];
    assert_eq!(proxy["resources"]["limits"]["memory"], format!("{LIMIT_MIB}Mi"));
    tenant.await_answers("till", 3);

    for (caller, load) in [
        ("web", "heads 1"),
        ("web", "heads 20"),
        ("web", "readers 980"),
        ("plain", "readers 980"),
        ("plain", "idle 8000"),
    ] {
        let refused = refused_for_memory(&tenant, caller);
        let python = format!("exec -i deploy/{caller} -c app -- python3 - {load}");
        tenant.admin.kubectl(&python).input(FLOOD).succeeds();
        eventually(&format!("{load} of {caller} shows as refused"), || {
            ensure!(refused_for_memory(&tenant, caller) > refused, "no more is refused");
            Ok(())
        });
        tenant.await_answers("till", 3);
        for app in ["web", "api"] {
            let resident = eventually(&format!("the proxy of {app} gives its memory back"), || {
                let resident = proxy_mib(&tenant, app, "RssAnon");
                ensure!(resident < LIMIT_MIB / 8, "it has {resident} MiB");
                Ok(resident)
            });
            let peak = proxy_mib(&tenant, app, "VmHWM");
            eprintln!(
                "after {load} of {caller}, {app}: heap {resident} MiB, peak so far {peak} MiB"
            );
        }
    }

    tenant.assert_all_answered("till");
    tenant.assert_nothing_restarted();
    assert_eq!(refused_for_memory(&tenant, "till"), 0);
    tenant.await_finding("warning", &["ran short of memory", "api", "proxy-memory-limit"]);
}
