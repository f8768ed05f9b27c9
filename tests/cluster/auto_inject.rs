//! Auto-injection beside the tools that own a workload.

use std::fs;

use anyhow::ensure;
use serde_json::{Value, json};

use crate::harness::{
    app::{self, App},
    tenant::{Tenant, items},
    wait::eventually,
};

const ASK: &str = "borough.mesh/inject";

fn asking(name: &str) -> App {
    App::idle(name).annotation(ASK, "on").replicas(0)
}

#[track_caller]
fn await_init_containers(tenant: &Tenant, workload: &str, expected: &[&str]) -> Value {
    eventually(&format!("{workload} has the init containers {expected:?}"), || {
        let live = tenant.admin.get(workload);
        let template = live.pointer("/spec/jobTemplate").unwrap_or(&live);
        let found = template["spec"]["template"]["spec"]["initContainers"]
            .as_array()
            .cloned()
            .unwrap_or_default();
        ensure!(found.iter().map(|it| &it["name"]).eq(expected), "{found:?}");
        Ok(live)
    })
}

/// The plane has looked at all that came before a workload which it then injects.
fn await_plane(tenant: &Tenant, marker: &str) {
    tenant.admin.apply(asking(marker).deployment());
    await_init_containers(tenant, &format!("deploy/{marker}"), &["borough-proxy"]);
}

#[test]
fn it_needs_consent_does_not_fight_kubectl_or_helm_and_says_what_it_cannot_reach() {
    let home = Tenant::with_plane("auto-home");
    let tenant = home.candidate("auto");
    let admin = &tenant.admin;
    home.admit(&[&tenant]);
    let web = App::web().annotation(ASK, "on");
    admin.apply(web.deployment());
    admin.apply(App::idle("plain").replicas(0).deployment());
    tenant.await_finding(
        "warning",
        &["Deployment/web asks for a proxy", "does not let the plane inject", "--auto-inject"],
    );

    admin.apply(tenant.enroll().arg("--auto-inject").succeeds());
    await_init_containers(&tenant, "deploy/web", &["borough-proxy"]);
    tenant.await_replaced("web");
    tenant.await_call("web", "web");
    tenant.await_event("web", "Normal Injected", "get the proxy");

    let chart = tempfile::tempdir().unwrap();
    fs::create_dir(chart.path().join("templates")).unwrap();
    fs::write(chart.path().join("Chart.yaml"), "{apiVersion: v2, name: app, version: 1.0.0}")
        .unwrap();
    let helm = |manifest: Value| {
        fs::write(
            chart.path().join("templates/app.yaml"),
            borough_manifest::to_yaml(items(&manifest["items"])),
        )
        .unwrap();
        admin.helm("upgrade --install app").arg(chart.path()).succeeds();
    };
    let client_side = |manifest: Value| admin.apply(manifest);
    let server_side = |manifest: Value| {
        drop(admin.kubectl("apply --server-side -f -").input(manifest).succeeds())
    };
    let tools: [(&str, &dyn Fn(Value)); 3] =
        [("client", &client_side), ("server", &server_side), ("helm", &helm)];
    for (name, apply) in tools {
        let (app, workload) = (asking(name), format!("deploy/{name}"));
        apply(app.deployment());
        let injected = await_init_containers(&tenant, &workload, &["borough-proxy"]);
        apply(app.deployment());
        await_plane(&tenant, &format!("after-{name}"));
        assert_eq!(admin.get(&workload)["spec"], injected["spec"], "{name}");

        let app = app.pod("initContainers", json!([app::busybox("first", "true")]));
        apply(app.deployment());
        // A server-side apply has both names in place before the plane has seen the new container.
        await_plane(&tenant, &format!("with-first-{name}"));
        let mended = await_init_containers(&tenant, &workload, &["borough-proxy", "first"]);
        apply(app.deployment());
        await_plane(&tenant, &format!("again-{name}"));
        let live = admin.get(&workload);
        assert_eq!(live["spec"], mended["spec"], "{name}");
        assert!(
            live["metadata"]["generation"].as_u64()
                <= mended["metadata"]["generation"].as_u64().map(|it| it + 1),
            "{name}: {live}"
        );

        apply(
            App::idle(name)
                .replicas(0)
                .pod("initContainers", json!([app::busybox("first", "true")]))
                .deployment(),
        );
        assert!(
            !await_init_containers(&tenant, &workload, &["first"])["spec"]
                .to_string()
                .contains("borough-"),
            "{name}"
        );
    }

    let job = App::idle("batch").annotation(ASK, "on").job();
    let spec = json!({"schedule": "0 0 1 1 *", "suspend": true, "jobTemplate": {"spec": job["items"][1]["spec"]}});
    admin.apply(json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "nightly"}, "spec": spec}));
    admin.apply(asking("db").service(80, 8080).stateful_set());
    let template = &job["items"][1]["spec"]["template"];
    admin.apply(&job);
    admin.apply(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "bare", "annotations": {ASK: "on"}}, "spec": template["spec"]}));
    admin.apply(asking("odd").pod("dnsPolicy", json!("Default")).deployment());
    await_init_containers(&tenant, "cronjob/nightly", &["borough-proxy"]);
    await_init_containers(&tenant, "statefulset/db", &["borough-proxy"]);
    for words in [
        ["Job/batch", "cannot be changed"],
        ["Pod/bare", "cannot be changed"],
        ["Deployment/odd", "dnsPolicy"],
    ] {
        tenant.await_finding("warning", &words);
    }
    tenant.await_event("odd", "Warning NotInjected", "dnsPolicy");
    assert_eq!(admin.get("deploy/plain")["metadata"]["generation"], 1);

    admin.apply(tenant.consent());
    tenant.await_finding("warning", &["Job/batch", "does not let the plane inject"]);
}
