//! A move from the plane `main` to `green` and back, under load and under a Policy.

use anyhow::ensure;

use crate::harness::{
    app::App,
    tenant::Tenant,
    traffic::{Outcomes, who},
    wait::eventually,
};

const POLICY: &str = "{apiVersion: borough.mesh/v1, kind: Policy, metadata: {name: web}, spec: {selector: {app: web}, allow: [{from: [{serviceAccount: load}]}]}}";

#[test]
fn a_move_to_green_and_back_fails_no_request_and_then_green_goes() {
    let tenant = Tenant::with_plane("move");
    let (admin, [blue, green]) = (
        &tenant.admin,
        ["main", "green"].map(|name| format!("--plane {}/{name}", tenant.namespace)),
    );
    let (web, load) = (App::web(), App::steady_caller("load", &[&who("web")]));
    admin.apply(admin.borough("render -").input(POLICY).succeeds());
    tenant.deploy(std::slice::from_ref(&web));
    tenant.deploy(std::slice::from_ref(&load));
    let mut outcomes = Outcomes::default();
    outcomes.follow(&tenant, "load");

    admin.apply(tenant.install_manifest(&green));
    let check = |plane: &str| admin.borough("check --wait 90s").words(plane).succeeds();
    let advice = check(&green);
    let advice =
        &advice[advice.find("borough federation siblings").unwrap_or_else(|| panic!("{advice}"))..];
    admin.shell(advice.lines().next().unwrap()).succeeds();
    eventually("both say that workloads can move", || {
        ensure!([&blue, &green].iter().all(|plane| check(plane).contains("can move either way")));
        Ok(())
    });

    // Server first and then caller first, so that each plane is called by the other.
    for (plane, apps, domain) in [(&green, [&web, &load], "green"), (&blue, [&load, &web], "main")]
    {
        for app in apps {
            tenant.inject(app.deployment(), plane);
            tenant.await_replaced(&app.name);
            outcomes.follow(&tenant, "load");
        }
        let id = format!("spiffe://{domain}.{0}.borough/ns/{0}/sa/web", tenant.namespace);
        eventually("the new plane sees the calls", || {
            ensure!(tenant.edges(plane).iter().any(|edge| edge["serverId"] == id));
            Ok(())
        });
    }

    assert!(check(&blue).contains("green can be uninstalled"));
    let removed = admin.borough("uninstall --yes --delete-ca -o json").words(&green).json();
    assert_eq!(removed["stillInjected"], serde_json::json!([]));
    eventually("blue has forgotten green", || {
        ensure!(!check("").contains("green"));
        Ok(())
    });
    tenant.await_answers("load", 5);
    outcomes.assert_all_answered();
}
