//! The chart is another way to write `borough install`.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::harness::{
    command::Command,
    environment::{self, BOROUGH},
    tenant::Tenant,
};

const IMAGE: &str = "example.test/borough:dev";

#[test]
fn the_chart_gives_the_same_objects_as_install() {
    let digest = format!("example.test/borough@sha256:{}", "0123456789abcdef".repeat(4));
    let every_option = [
        ("--plane shop/green2", "name=green2"),
        ("--image-pull-policy Always", "imagePullPolicy=Always"),
        ("--image-pull-secret one --image-pull-secret two", "imagePullSecrets={one,two}"),
        ("--trust-domain shop.example", "trustDomain=shop.example"),
        ("--cpu-request 100m", "resources.requests.cpu=100m"),
        ("--cpu-limit 2", "resources.limits.cpu=2"),
        ("--memory-request 64Mi", "resources.requests.memory=64Mi"),
        ("--memory-limit 1073741824", "resources.limits.memory=1073741824"),
        ("--log-level debug", "logLevel=debug"),
        ("--replicas 2 --auto-inject", "replicas=2,autoInject=true"),
        ("--gateway-routes", "gatewayRoutes=true"),
        ("--leaf-lifetime 10m --issuer-lifetime 12h", "ca.leafLifetime=10m,ca.issuerLifetime=12h"),
        (
            "--root-lifetime 1d --issuer-secret mesh-ca",
            "ca.rootLifetime=1d,ca.issuerSecret=mesh-ca",
        ),
        ("--jwt-issuer https://id.example.test/shop", "ca.jwtIssuer=https://id.example.test/shop"),
        ("--dashboard-host mesh.example.test:8443", "dashboard.host=mesh.example.test:8443"),
    ];
    for (image, options) in [(IMAGE, &[][..]), (&digest, &every_option)] {
        let mut install =
            Command::new(BOROUGH).words("install --offline -n shop --image").arg(image);
        let mut chart = template(image);
        for (flags, value) in options {
            (install, chart) = (install.words(flags), chart.arg("--set").arg(value));
        }
        let (install, chart) = (objects(&install.succeeds()), objects(&chart.succeeds()));
        assert_eq!(Vec::from_iter(chart.keys()), Vec::from_iter(install.keys()));
        for (name, object) in install {
            assert_eq!(chart[&name], object, "{name}");
        }
    }
}

#[test]
fn the_chart_passes_a_number_of_workers_to_the_gateway() {
    let rendered = template(IMAGE).words("--set gateway.enabled=true,gateway.workers=3").succeeds();
    assert!(rendered.contains(r#"{name: BOROUGH_WORKERS, value: "3"}"#), "{rendered}");
}

#[test]
fn the_schema_refuses_an_unknown_or_bad_value_by_name() {
    for (value, name) in [
        ("replicaCount=2", "replicaCount"),
        ("resources.limits.gpu=1", "gpu"),
        ("logLevel=loud", "logLevel"),
        ("gateway.workers=17", "workers"),
        ("ca.jwtIssuer=http://id.example.test", "jwtIssuer"),
        ("ca.jwtIssuer=https://id.example.test/", "jwtIssuer"),
        ("dashboard.host=https://mesh.example.test", "host"),
    ] {
        let refused = template(IMAGE).arg("--set").arg(value).fails();
        refused.assert_says("schema");
        refused.assert_says(name);
    }
}

#[test]
fn the_chart_refuses_the_lifetimes_that_install_refuses() {
    for (role, lifetime) in
        [("leaf", "9m"), ("leaf", "169h"), ("issuer", "71h"), ("root", "179d"), ("root", "7301d")]
    {
        let install = Command::new(BOROUGH).words(&format!(
            "install --offline -n shop --image {IMAGE} --{role}-lifetime {lifetime}"
        ));
        let chart = template(IMAGE).words(&format!("--set ca.{role}Lifetime={lifetime}")).fails();
        chart.assert_says(install.fails().stderr().trim().trim_start_matches("error: "));
    }
}

#[test]
fn a_namespace_admin_installs_the_chart_and_the_ca_outlives_the_release() {
    let tenant = Tenant::new("helm");
    let install = || {
        let helm =
            tenant.admin.helm("install borough").arg(chart()).arg("-n").arg(&tenant.namespace);
        helm.arg("--set").arg(format!("image={}", environment::image())).succeeds();
        tenant.await_check();
        tenant.roots()
    };
    let roots = install();
    let (pod, ca) =
        (|| tenant.admin.get("pod borough-main-0")["metadata"]["uid"].take(), tenant.stored_ca());
    let (before, set) = (pod(), format!("image={}", environment::image()));
    tenant.admin.helm("upgrade borough").arg(chart()).arg("--set").arg(set).succeeds();
    tenant.await_check();
    assert!(
        pod() == before && tenant.stored_ca() == ca,
        "the upgrade has changed the pod or the CA"
    );
    tenant.admin.borough("uninstall --yes").fails().assert_says("helm uninstall");
    tenant.admin.helm("uninstall borough").succeeds();
    tenant.admin.kubectl("wait --for delete pod/borough-main-0 --timeout 90s").succeeds();
    assert_eq!(install(), roots);
}

fn chart() -> String {
    environment::in_repository("charts/borough")
}

fn template(image: &str) -> Command {
    let helm = Command::new("helm").words("template borough -n shop").arg(chart());
    helm.arg("--set").arg(format!("image={image}"))
}

/// By kind and name, as Helm has an order of its own.
fn objects(yaml: &str) -> BTreeMap<String, Value> {
    let objects: Vec<Value> = serde_saphyr::from_multiple(yaml).unwrap();
    assert!(!objects.is_empty());
    objects
        .into_iter()
        .map(|it| (format!("{} {}", it["kind"], it["metadata"]["name"]), it))
        .collect()
}
