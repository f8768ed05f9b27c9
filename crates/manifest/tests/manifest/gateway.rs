//! The objects of a gateway.

use borough_config::keys;
use borough_manifest::{GatewayOptions, Install};
use serde_json::{Value, json};

/// What a gateway adds to an install, which is otherwise the same.
fn added(options: GatewayOptions) -> [Value; 4] {
    let mut install = Install::new("a/main".parse().unwrap(), "borough:dev".parse().unwrap());
    let without = install.objects().unwrap();
    install.gateway = Some(options);
    let mut objects = install.objects().unwrap();
    let added = objects.split_off(without.len());
    assert_eq!(objects, without);
    added.try_into().unwrap()
}

#[test]
fn a_gateway_has_no_right_and_no_kubernetes_token() {
    let objects = added(GatewayOptions::default());
    let kinds = objects.each_ref().map(|object| &object["kind"]);
    assert_eq!(kinds, ["ServiceAccount", "Service", "PodDisruptionBudget", "Deployment"]);
    let pod = &objects[3]["spec"]["template"]["spec"];
    assert_eq!(pod["serviceAccountName"], "borough.a.main.gateway");
    assert_eq!(pod["automountServiceAccountToken"], false);
    let token = &pod["volumes"][1]["projected"]["sources"][0]["serviceAccountToken"];
    assert_eq!(token["audience"], "borough.mesh/identity/a/main");
}

#[test]
fn the_gateways_service_opens_one_port_of_the_gateways_pods_alone() {
    let [_, service, _, deployment] = added(GatewayOptions::default());
    let labels = &deployment["spec"]["template"]["metadata"]["labels"];
    assert_eq!(labels[keys::ROLE], "gateway");
    assert_eq!(service["spec"]["selector"], *labels);
    assert_eq!(
        service["spec"]["ports"],
        json!([{"name": "tls", "port": 7647, "targetPort": 7647}])
    );
}

#[test]
fn a_number_of_workers_reaches_the_gateway() {
    let options = GatewayOptions { workers: "3".parse().ok(), ..GatewayOptions::default() };
    let [.., deployment] = added(options);
    let env = &deployment["spec"]["template"]["spec"]["containers"][0]["env"];
    assert_eq!(env[2], json!({"name": "BOROUGH_WORKERS", "value": "3"}));
}

#[test]
fn the_gateways_options_reach_its_deployment() {
    let mut options = GatewayOptions { replicas: 3, ..GatewayOptions::default() };
    options.resources.memory_limit = "1Gi".parse().ok();
    let [.., deployment] = added(options);
    assert_eq!(deployment["spec"]["replicas"], 3);
    let container = &deployment["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(container["resources"]["limits"], json!({"cpu": "1", "memory": "1Gi"}));
}
