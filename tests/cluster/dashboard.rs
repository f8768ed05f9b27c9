//! Both dashboards under real RBAC. `tests/browser` has how they look and behave.

use anyhow::{Context, ensure};

use crate::harness::{
    app::App,
    forward,
    tenant::{Tenant, text},
    user::User,
    wait::eventually,
};

const HOST: &str = "host: mesh.example.test";

#[test]
fn a_shared_dashboard_has_no_rights_and_shows_each_visitor_their_own_namespace() {
    let home = Tenant::new("dashboard");
    home.install("--dashboard-host mesh.example.test");
    let member = home.candidate("dashboard-m");
    home.admit(&[&member]);
    Tenant::deploy_each(&[(&home, &App::idle("ledger")), (&member, &App::idle("canary"))]);
    home.await_rollout("deploy/borough-main-dashboard");

    let visit = |path: &str, token: &str| {
        home.dashboard().get(path, &[HOST, &format!("authorization: Bearer {token}")])
    };
    for (tenant, own, others) in [(&home, "ledger", "canary"), (&member, "canary", "ledger")] {
        tenant.admin.kubectl("create serviceaccount visitor").succeeds();
        let (token, namespace) = (tenant.kubernetes_token("visitor"), &tenant.namespace);
        let flags = format!(
            "--plane {} -n {namespace} --service-account {namespace}:visitor",
            home.plane()
        );
        tenant.admin.apply(tenant.admin.borough("grant stat").words(&flags).succeeds());
        let page = eventually("the visitor is shown the overview", || {
            let (status, page) = visit("/", &token)?;
            ensure!(status == 200, "{page}");
            Ok(page)
        });
        assert!(page.contains(own) && !page.contains(others), "{page}");
        assert_eq!(visit(&format!("/events?target={namespace}"), &token).unwrap().0, 403);
    }
    assert_eq!(visit("/", "made-up").unwrap().0, 401);
    let plain = forward::get(&home.dashboard().forward.address, "/style.css", &[HOST]).unwrap();
    assert!(plain.0 == 400 && plain.1.contains("only HTTPS"), "{plain:?}");

    let own_token = home.kubernetes_token(&home.object("dashboard"));
    assert_eq!(visit("/", &own_token).unwrap().0, 403);
    User::with_token(&own_token, &home.namespace)
        .kubectl("get pods")
        .fails()
        .assert_says("Forbidden");

    let local = member.admin.borough("dashboard -o json").spawn();
    let link = eventually("the link is printed", || {
        local.json_stream().pop().with_context(|| local.to_string())
    });
    let (address, _) = text(&link["url"]).trim_start_matches("http://").split_once('/').unwrap();
    assert!(address.starts_with("127.0.0.1:"), "{address}");
}
