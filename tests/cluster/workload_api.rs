//! A Python app uses the SPIFFE Workload API through stock libraries, in `tests/apps/svids.py`.

use anyhow::{Context, ensure};
use borough_config::{keys, pod, ports};
use serde_json::{Value, json};

use crate::harness::{
    app::{App, IDLE},
    tenant::{Tenant, items, text},
    wait::eventually,
};

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn pythons_spiffe_client_gets_and_validates_both_kinds_of_svid_through_a_root_rotation() {
    let tenant = Tenant::with_plane("svids");
    tenant.deploy(&[asking("watcher")]);
    let first = tenant.roots();
    await_only_root(&tenant, &first);
    tenant.admin.borough("ca rotate --wait 90s").succeeds();
    let second = tenant.roots();
    assert_ne!(second, first);

    let updates = await_only_root(&tenant, &second);
    let id = tenant.spiffe_id("watcher");
    assert!(updates.iter().all(|update| update["ids"] == json!([id, id, id])), "{updates:#?}");
    assert!(updates.iter().any(|update| items(&update["roots"]).len() == 2), "{updates:#?}");
    // The app ends at its first failure.
    tenant.assert_nothing_restarted();
    tenant.await_check();
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn an_apps_token_verifies_by_discovery_and_its_key_is_refused_on_the_control_port() {
    let tenant = Tenant::with_plane("oidc");
    let as_another_user_than_the_proxy = json!({
        "runAsUser": 2000,
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
    });
    let app = asking("app")
        .container("command", json!(["sh", "-c", IDLE]))
        .container("securityContext", as_another_user_than_the_proxy);
    tenant.deploy(&[app]);
    let run = |words: String| tenant.exec("app", &format!("python3 /apps/svids.py {words}"));
    let plane = format!("borough-main.{}.svc", tenant.namespace);

    let discover = || run(format!("discover https://{plane}:{}", ports::API));
    assert_eq!(discover().json()["sub"], tenant.spiffe_id("app"));

    let outcomes = run(format!("dial {plane} {}", ports::CONTROL)).json();
    assert_eq!(outcomes["anonymous"], "answered");
    assert!(text(&outcomes["app"]).contains("alert"), "{outcomes}");

    // The folder is part of the proxy's own volume.
    let folder = pod::WORKLOAD_API_DIR;
    assert_eq!(tenant.exec("app", &format!("ls -A {folder}")).succeeds().trim(), pod::SOCKET_FILE);
    tenant.exec("app", &format!("touch {folder}/file")).fails().assert_says("Read-only");

    tenant.kill(&tenant.pods("app"), pod::PROXY_CONTAINER);
    eventually("the app's mount has the new proxy's socket", || discover().attempt());
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn check_names_a_pod_that_asks_for_the_workload_api_after_it_was_injected() {
    let tenant = Tenant::with_plane("no-socket");
    tenant.deploy(&[App::idle("late")]);
    let late = tenant.pod_name("late");
    let annotate = format!("annotate pod {late} {}={}", keys::WORKLOAD_API, keys::ON);
    tenant.admin.kubectl(&annotate).succeeds();
    tenant.await_finding("failed", &[&late, "without its socket", "inject again"]);
}

fn asking(name: &str) -> App {
    App::program(name, "spiffe").annotation(keys::WORKLOAD_API, keys::ON)
}

/// Returns all that the watcher has printed, once its bundle is just this root.
fn await_only_root(tenant: &Tenant, root: &str) -> Vec<Value> {
    let unwrapped = |pem: &str| pem.replace(['\r', '\n'], "");
    eventually("the app's bundle has only the plane's root", || {
        let log = tenant.log("watcher", "app")?;
        // The log has standard error too.
        let updates: Vec<Value> =
            log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        let roots = items(&updates.last().with_context(|| log.clone())?["roots"]);
        ensure!(roots.len() == 1 && unwrapped(text(&roots[0])) == unwrapped(root), "{log}");
        Ok(updates)
    })
}
