//! `check` names why a pod does not run.

use anyhow::{Context, ensure};
use borough_config::pod::{CLI_PROGRAM, PROXY_CONTAINER};
use serde_json::{Value, json};

use crate::harness::{
    app::App,
    environment,
    tenant::{Tenant, items, text},
    wait::eventually,
};

fn findings(tenant: &Tenant) -> anyhow::Result<Vec<Value>> {
    let mut check = tenant.admin.borough("check -o json").spawn();
    check.wait();
    let report = check.json_stream().pop().with_context(|| check.to_string())?;
    Ok(items(&report["checks"]).to_vec())
}

/// Waits for each finding, given as its cause and the start of its detail.
#[track_caller]
fn await_causes(tenant: &Tenant, expected: &[(&str, &str)]) {
    eventually("check names each cause", || {
        let findings = findings(tenant)?;
        for (cause, subject) in expected {
            let is_it = |line: &Value| {
                line["cause"] == *cause && text(&line["detail"]).starts_with(subject)
            };
            ensure!(findings.iter().any(is_it), "no {cause} of {subject} in {:#}", json!(findings));
        }
        Ok(())
    });
}

#[test]
fn each_container_that_cannot_be_created_has_its_cause() {
    let tenant = Tenant::with_plane("causes");
    let volume = json!([{"name": "keys", "secret": {"secretName": "absent"}}]);
    let mount = json!([{"name": "keys", "mountPath": "/keys"}]);
    for app in [
        App::idle("mount").pod("volumes", volume).container("volumeMounts", mount),
        App::idle("variables").container("envFrom", json!([{"configMapRef": {"name": "absent"}}])),
        App::idle("homeless").pod("nodeSelector", json!({"example.test/pool": "absent"})),
        App::idle("privileged").annotation("borough.mesh/capture", "nftables"),
    ] {
        tenant.inject(app.deployment(), "");
    }
    await_causes(
        &tenant,
        &[
            ("missingSecret", "mount-"),
            ("missingConfigMap", "variables-"),
            ("unschedulable", "homeless-"),
            ("podSecurity", "ReplicaSet/privileged-"),
        ],
    );
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn a_proxy_and_a_plane_that_run_out_of_memory_are_named() {
    let tenant = Tenant::with_plane("oom");
    // Neither program runs out of memory by itself, so one that reads 16 MiB takes its place.
    let starve = |workload: &str, list: &str, name: &str| {
        let memory = json!({"memory": "12Mi"});
        let container = json!({
            "name": name,
            "command": [CLI_PROGRAM],
            "args": ["validate", "/dev/zero"],
            "resources": {"requests": memory, "limits": memory},
        });
        let patch = json!({"spec": {"template": {"spec": {list: [container]}}}});
        tenant.admin.kubectl(&format!("patch {workload} -p")).arg(patch.to_string()).succeeds();
    };
    tenant.deploy(&[App::idle("starved")]);
    starve("deployment starved", "initContainers", PROXY_CONTAINER);
    await_causes(&tenant, &[("oomKilled", "starved-")]);

    starve("statefulset borough-main", "containers", "plane");
    await_causes(&tenant, &[("oomKilled", "borough-main-0")]);
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn the_planes_pull_secret_is_passed_on_and_a_member_that_lacks_it_is_told_first() {
    let home = Tenant::new("pull");
    let image = environment::private_program("go");
    // Only the proxies' image is private. It has no proxy, so it is pulled and never runs.
    let install = home.install_manifest("--image-pull-secret registry -o json");
    let mut install: Value = serde_json::from_str(&install).unwrap();
    let mut objects = install["items"].as_array_mut().unwrap().iter_mut();
    let set = objects.find(|object| object["kind"] == "StatefulSet").unwrap();
    let args = set["spec"]["template"]["spec"]["containers"][0]["args"].as_array_mut().unwrap();
    let flag = args.iter().position(|arg| arg == "--proxy-image").unwrap();
    args[flag + 1] = json!(image);
    args.push(json!("--image-pull-policy=Always"));
    home.admin.apply(install);
    home.await_plane();
    let member = home.candidate("pull-m");
    member.admin.apply(member.enroll().arg("--auto-inject").succeeds());
    home.admin.apply(home.offer(&member));
    member.await_finding("warning", &["lacks the pull Secret registry", "kubectl create secret"]);

    let inject = || {
        let command = member.admin.borough("inject --image-pull-policy Always -");
        command.input(App::idle("by-hand").deployment()).spawn()
    };
    let mut warned = inject();
    member.admin.apply(warned.succeeds());
    warned.assert_says("lacks the pull Secret registry");
    member.admin.apply(App::idle("by-plane").annotation("borough.mesh/inject", "on").deployment());
    member.await_event("by-plane", "Normal Injected", "needs the pull Secret registry");
    await_causes(&member, &[("imagePull", "by-hand-"), ("imagePull", "by-plane-")]);

    let login = environment::registry_login();
    let (user, password) = login.split_once(':').unwrap();
    let (server, _) = image.split_once('/').unwrap();
    let flags =
        format!("--docker-server {server} --docker-username {user} --docker-password {password}");
    member.admin.kubectl("create secret docker-registry registry").words(&flags).succeeds();
    member.admin.kubectl("delete pods --all --wait=false").succeeds();
    for app in ["by-hand", "by-plane"] {
        eventually("the proxy's image is pulled", || {
            let pods = member.pods(app);
            let is_pulled = |pod: &Value| {
                pod["status"]["initContainerStatuses"][0]["imageID"]
                    .as_str()
                    .is_some_and(|id| !id.is_empty())
            };
            ensure!(pods.iter().any(is_pulled), "{:#}", json!(pods));
            Ok(())
        });
    }
    let mut quiet = inject();
    quiet.succeeds();
    assert!(!quiet.stderr().contains("pull Secret"), "{quiet}");
}
