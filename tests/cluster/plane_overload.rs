//! A member's pods, however large or many, do not stop a plane that has its default memory limit.

use serde_json::{Map, Value, json};

use crate::harness::{app::App, tenant::Tenant, traffic::who};

/// A pod that is never scheduled, and so costs no node anything.
fn gated_pod(name: &str, labels: Value, variable: &str) -> Value {
    let context = json!({
        "runAsNonRoot": true,
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    let env = json!([{"name": "PADDING", "value": variable}]);
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels},
        "spec": {
            "schedulingGates": [{"name": "example.test/never"}],
            "containers": [{"name": "app", "image": "none", "env": env, "securityContext": context}],
        },
    })
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn a_members_large_and_many_pods_fail_its_check_and_cost_no_member_a_request() {
    let home = Tenant::with_plane("crowded");
    let noisy = home.candidate("noisy");
    home.admit(&[&noisy]);
    let web = App::web();
    Tenant::deploy_each(&[(&home, &web), (&noisy, &web)]);
    home.deploy(&[App::steady_caller("caller", &[&who("web"), &who(&noisy.host("web"))])]);
    let pods = format!("/api/v1/namespaces/{}/pods", noisy.namespace);

    // One page of these is 100 MB, of which the plane uses almost nothing.
    let padding = "x".repeat(1_000_000);
    for number in 0..100 {
        let pod = gated_pod(&format!("large-{number}"), json!({"junk": "large"}), &padding);
        noisy.admin.api.post(&pods, &pod);
    }
    home.assert_nothing_restarted();
    home.restart_plane();
    noisy.await_check();
    noisy.admin.api.delete(&format!("{pods}?labelSelector=junk%3Dlarge"));

    // The plane does use labels, and these take it past the member's limit.
    let labels = (0..300).map(|key| (format!("{key:063}"), json!("v".repeat(63))));
    let labels = Map::from_iter(labels.chain([("junk".into(), json!("many"))]));
    for number in 0..300 {
        noisy.admin.api.post(&pods, &gated_pod(&format!("many-{number}"), json!(labels), ""));
    }
    noisy.await_finding("failed", &["pods that take over 16 MiB", "leaves out"]);
    home.await_finding("warning", &[&noisy.namespace, "cannot do all its work"]);
    for member in [&home, &noisy] {
        member.deploy(&[App::idle("late")]);
    }

    noisy.admin.api.delete(&format!("{pods}?labelSelector=junk%3Dmany"));
    noisy.await_check();
    home.assert_nothing_restarted();
    home.await_answers("caller", 5);
    home.assert_all_answered("caller");
}
