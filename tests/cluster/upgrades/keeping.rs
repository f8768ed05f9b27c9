//! A plane that the last release installed keeps its CA through an upgrade that prunes, and through
//! the deletion of the install after it.

use crate::harness::{
    environment::{self, Build},
    tenant::Tenant,
};

/// Only the cluster's admin could prune the cluster-scoped kinds of kubectl's own list.
const PRUNE: &str = "apply --prune -l borough.mesh/plane-name=main -f - \
    --prune-allowlist core/v1/Secret --prune-allowlist core/v1/ConfigMap \
    --prune-allowlist apps/v1/StatefulSet --prune-allowlist batch/v1/Job";

#[test]
#[ignore = "it builds the last release, so `cargo xtask e2e --long` runs it"]
fn the_releases_ca_outlasts_an_upgrade_that_prunes_and_then_the_pruning_of_the_install() {
    let mut home = Tenant::new("pruned");
    home.admin.build = Build::released();
    home.admin.kubectl(PRUNE).input(home.install_manifest("")).succeeds();
    home.await_plane();
    home.admin.borough("ca revoke sa/thief").succeeds();
    let roots = home.roots();

    home.admin.build = Build::current();
    let upgraded = home.admin.kubectl(PRUNE).input(home.install_manifest("")).succeeds();
    assert!(!upgraded.contains("pruned\n"), "{upgraded}");
    home.await_rollout("statefulset/borough-main");
    home.await_check();
    assert_eq!(home.roots(), roots);
    let kept = home.await_copies();

    // kubectl prunes nothing unless it is given one object to apply.
    let mut install: serde_json::Value =
        serde_json::from_str(&home.install_manifest("-o json")).unwrap();
    home.admin.kubectl(PRUNE).input(install["items"][0].take()).succeeds();
    home.await_no_plane_pod();
    home.assert_lacks_ca_secret();
    home.install("");
    home.assert_has_kept(&kept);
    assert!(home.admin.borough("ca status").succeeds().contains("sa/thief"));
}

#[test]
#[ignore = "it builds the last release, so `cargo xtask e2e --long` runs it"]
fn the_ca_of_the_releases_chart_outlasts_an_upgrade_and_then_the_deletion_of_its_manifest() {
    let mut home = Tenant::new("released-chart");
    let install = |home: &Tenant, chart: String| {
        let helm = home.admin.helm("upgrade --install borough").arg(chart);
        helm.arg("--set").arg(format!("image={}", home.admin.build.image)).succeeds();
        home.await_rollout("statefulset/borough-main");
        home.await_check();
    };
    home.admin.build = Build::released();
    install(&home, environment::released_chart());
    let roots = home.roots();

    home.admin.build = Build::current();
    install(&home, environment::in_repository("charts/borough"));
    assert_eq!(home.roots(), roots);
    let kept = home.await_copies();

    // A tool that only renders the chart does not heed Helm's annotation.
    home.admin.delete(home.admin.helm("get manifest borough").succeeds());
    home.admin.helm("uninstall borough").succeeds();
    home.await_no_plane_pod();
    home.assert_lacks_ca_secret();
    install(&home, environment::in_repository("charts/borough"));
    home.assert_has_kept(&kept);
}
