//! A plane that goes away and comes back.

use crate::harness::{app::App, tenant::Tenant};

const URL: &str = "http://api/cgi-bin/who";

#[test]
fn no_request_fails_while_the_plane_is_deleted_and_comes_back() {
    let tenant = with_steady_traffic("outage");
    let (roots, ca) = (tenant.roots(), tenant.stored_ca());

    tenant.admin.kubectl("delete statefulset borough-main --cascade=foreground").succeeds();
    tenant.admin.kubectl("get pod borough-main-0").fails().assert_says("NotFound");
    tenant.await_answers("web", 25);
    // This pod's first lookup, and its first handshake.
    tenant.fetch("quiet", URL).succeeds();

    tenant.install("");
    assert_eq!(tenant.roots(), roots);
    assert!(tenant.stored_ca() == ca, "the CA has changed");
    tenant.await_more_requests("deploy/api --from deploy/web");
    tenant.await_counts("deploy/quiet --to svc/api", 1, 0);
    tenant.deploy(&[App::idle("late")]);
    tenant.fetch("late", URL).succeeds();

    tenant.assert_all_answered("web");
    tenant.assert_nothing_restarted();
}

/// `web` calls `api` five times a second, and `quiet` has called nobody.
fn with_steady_traffic(stem: &str) -> Tenant {
    let tenant = Tenant::with_plane(stem);
    tenant.deploy(&[App::mesh_only_site("api").service(80, 8080)]);
    tenant.deploy(&[App::steady_caller("web", &[URL]), App::idle("quiet")]);
    tenant.await_more_requests("deploy/api");
    tenant
}
