//! A Guaranteed pod stays Guaranteed.

use borough_config::keys;
use borough_manifest::{Inject, Outcome, Update, inject, update};
use serde_json::{Value, json};

use crate::fixtures::*;

fn limits() -> Value {
    json!({"cpu": "1", "memory": "1Gi"})
}

fn app(resources: Value) -> Value {
    json!({"spec": {"containers": [{"name": "app", "image": "app:1", "resources": resources}]}})
}

fn guaranteed_with(annotations: Value) -> String {
    let mut fields = app(json!({"limits": limits()}));
    fields["metadata"]["annotations"] = annotations;
    pod(fields)
}

fn proxy_requests(fields: Value) -> Value {
    first_object(&round_trip(&pod(fields)))["spec"]["initContainers"][0]["resources"]["requests"]
        .take()
}

#[test]
fn the_proxy_of_a_guaranteed_pod_requests_its_limits() {
    let respelt = json!({"cpu": "1000m", "memory": 1 << 30});
    for resources in [json!({"limits": limits()}), json!({"limits": limits(), "requests": respelt})]
    {
        assert_eq!(proxy_requests(app(resources)), json!({"cpu": "500m", "memory": "128Mi"}));
    }
}

#[test]
fn the_proxy_of_any_other_pod_keeps_its_small_requests() {
    let mut with_init = app(json!({"limits": limits()}));
    with_init["spec"]["initContainers"] = json!([{"name": "migrate"}]);
    let mut by_pod = app(json!({"limits": limits()}));
    by_pod["spec"]["resources"] = json!({"limits": {"cpu": "2", "memory": "2Gi"}});
    for fields in [
        app(json!({"limits": {"memory": "1Gi"}})),
        app(json!({"limits": {"cpu": "0", "memory": "1Gi"}})),
        app(json!({"limits": limits(), "requests": {"cpu": "0.5"}})),
        with_init,
        by_pod,
    ] {
        assert_eq!(proxy_requests(fields), json!({"cpu": "10m", "memory": "16Mi"}));
    }
}

#[test]
fn every_added_container_follows_a_limit_that_is_set() {
    let annotations = json!({keys::PROXY_CPU_LIMIT: "100m", keys::CAPTURE: "nftables"});
    let pod = first_object(&round_trip(&guaranteed_with(annotations)));
    let amounts = json!({"cpu": "100m", "memory": "128Mi"});
    for index in [0, 1] {
        let resources = &pod["spec"]["initContainers"][index]["resources"];
        assert_eq!(*resources, json!({"requests": amounts, "limits": amounts}));
    }
}

#[test]
fn a_lower_request_that_is_set_stays_and_gets_a_warning() {
    let injected = round_trip(&guaranteed_with(json!({keys::PROXY_CPU_REQUEST: "20m"})));
    let warns = |outcome: &Outcome| matches!(outcome, Outcome::Warning(text) if text.contains("Guaranteed"));
    assert!(outcomes(&injected).iter().any(warns), "{:?}", injected.notes);
    assert!(injected.text.contains("cpu: 20m") || injected.text.contains("cpu: \"20m\""));
}

#[test]
fn an_update_makes_a_pod_guaranteed_again_that_had_the_default_requests() {
    let mut earlier = Inject { image: "example.test/borough:old".parse().unwrap(), ..options() };
    earlier.resources.cpu_request = "10m".parse().ok();
    earlier.resources.memory_request = "16Mi".parse().ok();
    let manifest = pod(app(json!({"limits": limits()})));
    let live = first_object(&inject(manifest.as_bytes(), &earlier).unwrap());
    let Update::Manifest(updated) = update(&live, &options()) else { panic!() };
    let resources = &updated["spec"]["initContainers"][0]["resources"];
    assert_eq!(resources["requests"], resources["limits"]);
}

#[test]
fn an_update_keeps_a_pod_guaranteed_whose_annotations_have_changed_the_limits() {
    let earlier = Inject { image: "example.test/borough:old".parse().unwrap(), ..options() };
    let manifest = pod(app(json!({"limits": limits()})));
    let mut live = first_object(&inject(manifest.as_bytes(), &earlier).unwrap());
    live["metadata"]["annotations"][keys::PROXY_CPU_LIMIT] = json!("100m");
    live["metadata"]["annotations"][keys::PROXY_MEMORY_LIMIT] = json!("256Mi");
    let Update::Manifest(updated) = update(&live, &options()) else { panic!() };
    let amounts = json!({"cpu": "100m", "memory": "256Mi"});
    let resources = &updated["spec"]["initContainers"][0]["resources"];
    assert_eq!(*resources, json!({"requests": amounts, "limits": amounts}));
}
