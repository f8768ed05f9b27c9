//! An upgrade in place and back, under load. The next release is this build under another tag.

mod from_release;
mod keeping;

use crate::harness::{
    app::App,
    environment,
    tenant::Tenant,
    traffic::{Outcomes, who},
};

#[test]
fn applying_again_restarts_nothing_and_an_upgrade_and_its_undoing_fail_no_request() {
    let tenant = Tenant::new("upgrade");
    let (admin, flags) = (&tenant.admin, "--replicas 2");
    tenant.install(flags);
    tenant.inject(App::web().deployment(), "--proxy-memory-limit 100Mi");
    tenant.await_app(&App::web());
    tenant.deploy(&[App::steady_caller("load", &[&who("web")]), App::idle("quiet")]);
    let mut outcomes = Outcomes::default();
    outcomes.follow(&tenant, "load");
    tenant.fetch("quiet", &who("web")).succeeds();
    tenant.await_counts("deploy/quiet --to svc/web", 1, 0);
    let (ca, set) = (tenant.stored_ca(), || {
        admin.get("statefulset borough-main")["metadata"]["generation"].take()
    });

    let generation = set();
    for apply in
        ["apply -f -", "apply --server-side -f -", "apply --server-side -f -", "apply -f -"]
    {
        admin.kubectl(apply).input(tenant.install_manifest(flags)).succeeds();
        assert_eq!(set(), generation, "{apply}");
    }
    assert_eq!(admin.borough("update").succeeds(), "");

    let upgrade = |image: &str| {
        admin.apply(admin.borough(&format!("install {flags} --image {image}")).succeeds());
        tenant.await_check();
    };
    upgrade(&environment::next_image());
    tenant.await_counts("deploy/quiet --to svc/web", 1, 0);
    for back in [false, true] {
        if back {
            upgrade(&environment::image());
        }
        tenant.await_finding("warning", &["outdated proxies", "Deployment/web", "borough update"]);
        admin.shell("borough update | kubectl apply -f -").succeeds();
        ["web", "load", "quiet"].iter().for_each(|app| tenant.await_replaced(app));
        outcomes.follow(&tenant, "load");
        let proxy = &tenant.pod("web")["spec"]["initContainers"][0];
        assert_eq!(
            proxy["image"],
            if back { environment::image() } else { environment::next_image() }
        );
        assert_eq!(proxy["resources"]["limits"]["memory"], "100Mi");
        assert!(!admin.borough("check --wait 60s").succeeds().contains("outdated"));
    }
    assert!(tenant.stored_ca() == ca, "the CA has changed");
    outcomes.assert_all_answered();
}
