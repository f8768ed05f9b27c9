//! A plane that goes away and comes back.

use crate::harness::{app::App, tenant::Tenant};

const URL: &str = "http://api/cgi-bin/who";

#[test]
fn no_request_fails_while_the_plane_is_deleted_and_comes_back() {
    let tenant = with_steady_traffic("outage", api());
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

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn no_request_fails_when_a_pod_is_replaced_as_soon_as_a_lone_plane_is_back() {
    let tenant =
        with_steady_traffic("replaced", api().pod("terminationGracePeriodSeconds", 1.into()));
    tenant.stop_plane();
    // The new pod waits for the plane, and the old one is deleted as soon as the new one is ready.
    tenant.admin.kubectl("rollout restart deploy/api").succeeds();
    // By the end of these, the callers' proxies pause for seconds between their attempts.
    tenant.await_answers("web", 50);

    tenant.start_plane();
    tenant.await_replaced("api");
    tenant.await_answers("web", 25);
    tenant.assert_all_answered("web");
}

fn api() -> App {
    App::mesh_only_site("api").service(80, 8080)
}

/// `web` calls `api` five times a second, and `quiet` has called nobody.
fn with_steady_traffic(stem: &str, api: App) -> Tenant {
    let tenant = Tenant::with_plane(stem);
    tenant.deploy(&[api]);
    tenant.deploy(&[App::steady_caller("web", &[URL]), App::idle("quiet")]);
    tenant.await_more_requests("deploy/api");
    tenant
}
