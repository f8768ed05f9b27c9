//! A plane that goes away and comes back.

use anyhow::ensure;
use serde_json::Value;

use crate::harness::{app::App, grpc::Call, tenant::Tenant, wait::eventually};

const URL: &str = "http://api/cgi-bin/who";

#[test]
fn no_request_fails_while_the_plane_is_deleted_and_comes_back() {
    let tenant = with_steady_traffic("outage");
    let (roots, ca) = (tenant.roots(), stored_ca(&tenant));

    tenant.admin.kubectl("delete statefulset borough-main --cascade=foreground").succeeds();
    tenant.admin.kubectl("get pod borough-main-0").fails().assert_says("NotFound");
    tenant.await_answers("web", 25);
    // This pod's first lookup, and its first handshake.
    tenant.fetch("quiet", URL).succeeds();

    tenant.install("");
    assert_eq!(tenant.roots(), roots);
    assert!(stored_ca(&tenant) == ca, "the CA has changed");
    tenant.await_more_requests("deploy/api --from deploy/web");
    tenant.await_counts("deploy/quiet --to svc/api", 1, 0);
    tenant.deploy(&[App::idle("late")]);
    tenant.fetch("late", URL).succeeds();

    tenant.assert_all_answered("web");
    tenant.assert_nothing_restarted();
}

#[test]
fn two_replicas_that_start_at_once_make_one_ca_and_applying_again_keeps_it() {
    let tenant = Tenant::new("replicas");
    let mut install: Value = serde_json::from_str(&tenant.install_manifest("-o json")).unwrap();
    let mut objects = install["items"].as_array_mut().unwrap().iter_mut();
    objects.find(|object| object["kind"] == "StatefulSet").unwrap()["spec"]["replicas"] = 2.into();
    tenant.admin.apply(&install);
    eventually("both replicas are ready", || {
        let status = &tenant.admin.get("statefulset borough-main")["status"];
        ensure!(status["readyReplicas"] == 2, "{status}");
        Ok(())
    });

    let (roots, ca) = (tenant.roots(), stored_ca(&tenant));
    assert_eq!(roots.matches("BEGIN CERTIFICATE").count(), 1);
    for replica in [0, 1] {
        // The call checks the replica's certificate against that one root.
        Call::stat_of_replica(&tenant, replica).token(&tenant.ticket("stat")).answer().unwrap();
    }
    tenant.assert_nothing_restarted();

    for apply in ["apply -f -", "apply --server-side --force-conflicts -f -"] {
        tenant.admin.kubectl(apply).input(tenant.install_manifest("")).succeeds();
        assert_eq!(tenant.roots(), roots);
        assert!(stored_ca(&tenant) == ca, "`{apply}` has changed the CA");
    }
}

/// `web` calls `api` five times a second, and `quiet` has called nobody.
fn with_steady_traffic(stem: &str) -> Tenant {
    let tenant = Tenant::with_plane(stem);
    tenant.deploy(&[App::mesh_only_site("api").service(80, 8080)]);
    tenant.deploy(&[App::steady_caller("web", &[URL]), App::idle("quiet")]);
    tenant.await_more_requests("deploy/api");
    tenant
}

/// It holds keys, so compare it without printing it.
fn stored_ca(tenant: &Tenant) -> Value {
    let data = tenant.admin.get(&format!("secret {}", tenant.object("ca")))["data"].take();
    assert!(data.as_object().is_some_and(|data| !data.is_empty()), "the CA's Secret is empty");
    data
}
