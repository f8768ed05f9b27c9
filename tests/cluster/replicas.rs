//! A plane of two replicas, within a small quota.

use std::time::Instant;

use anyhow::ensure;

use crate::harness::{
    app::App,
    grpc::Call,
    tenant::{Tenant, WHOLE_TEST, text},
    traffic::who,
    user::operator,
    wait::{eventually, report},
};

#[test]
fn the_loss_of_either_replica_fails_no_request_holds_up_no_pod_and_loses_no_figure() {
    let tenant = Tenant::new("replicas");
    let admin = &tenant.admin;
    let flags = "--replicas 2 --image-pull-policy IfNotPresent";
    tenant.install(flags);
    assert_eq!(tenant.roots().matches("BEGIN CERTIFICATE").count(), 1);
    for replica in [0, 1] {
        // The call checks the replica's certificate against that one root.
        Call::stat_of_replica(&tenant, replica).token(&tenant.ticket("stat")).answer().unwrap();
    }
    tenant.deploy(&[App::web()]);
    tenant.deploy(&[App::steady_caller("load", &[&who("web")]), App::idle("quiet")]);
    tenant.fetch("quiet", &who("web")).succeeds();
    tenant.await_counts("deploy/web --from deploy/quiet", 1, 0);
    let writer = || {
        text(&admin.get(&format!("lease {}", tenant.object("plane")))["spec"]["holderIdentity"])
            .to_owned()
    };

    for (replica, newcomer) in [(0, "first"), (1, "second")] {
        let pod = format!("borough-main-{replica}");
        // With an image that is not there, the replica stays away until the test lets it back.
        admin
            .kubectl("patch statefulset borough-main -p")
            .arg(r#"{"spec": {"updateStrategy": {"type": "OnDelete", "rollingUpdate": null}}}"#)
            .succeeds();

        let absent = r#"{"spec": {"template": {"spec": {"containers": [{"name": "plane", "image": "example.test/absent:1", "imagePullPolicy": "Never"}]}}}}"#;
        admin.kubectl("patch statefulset borough-main -p").arg(absent).succeeds();
        let killed = Instant::now();
        admin.kubectl("delete --grace-period=0 --force pod").arg(&pod).succeeds();

        tenant.deploy(&[App::idle(newcomer)]);
        tenant.fetch(newcomer, &who("web")).succeeds();
        report("a new pod has called", killed);
        tenant.await_counts(&format!("deploy/web --from deploy/{newcomer}"), 1, 0);
        tenant.await_counts("deploy/web --from deploy/quiet", 1, 0);
        eventually("the figures are whole, and the other replica writes", || {
            ensure!(admin.borough("stat -o json").words(WHOLE_TEST).json()["partial"] == false);
            ensure!(
                admin
                    .kubectl("get -o jsonpath={.spec.holderIdentity} lease")
                    .arg(tenant.object("plane"))
                    .attempt()?
                    == format!("borough-main-{}", 1 - replica)
            );
            Ok(())
        });
        admin.borough("tap deploy/web --count 1").succeeds();
        tenant.await_finding("failed", &["cannot be pulled"]);

        // The budget now keeps a drain from taking the one that is left.
        let eviction = format!(
            r#"{{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {{"name": "{}"}}}}"#,
            writer()
        );
        let path = format!("/api/v1/namespaces/{}/pods/{}/eviction", tenant.namespace, writer());
        admin
            .kubectl("create -f - --raw")
            .arg(path)
            .input(eviction)
            .fails()
            .assert_says("disruption budget");

        admin.apply(tenant.install_manifest(flags));
        admin.kubectl("delete pod").arg(&pod).succeeds();
        tenant.await_check();
    }
    tenant.await_finding("ok", &["hears every other replica"]);
    tenant.await_counts("deploy/web --from deploy/quiet", 1, 0);
    tenant.assert_all_answered("load");
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn two_replicas_and_ten_proxies_fit_a_small_quota_and_check_names_the_pod_past_it() {
    let tenant = Tenant::new("quota");
    operator(&format!(
        "create quota small -n {} --hard requests.cpu=250m,requests.memory=256Mi",
        tenant.namespace
    ))
    .succeeds();
    tenant.install("--replicas 2");
    // Quota counts a pod when it is made, so these need no node.
    let app = App::idle("many")
        .container("resources", serde_json::json!({"requests": {"cpu": "0", "memory": "0"}}));
    let app = app.pod("schedulingGates", serde_json::json!([{"name": "example.test/held"}]));
    tenant.inject(app.clone().replicas(10).deployment(), "");
    eventually("ten pods are admitted", || {
        ensure!(tenant.pods("many").len() == 10);
        Ok(())
    });
    tenant.inject(app.replicas(13).deployment(), "");
    tenant.await_finding("failed", &["cannot make its pods", "exceeded quota: small", "make room"]);
}
