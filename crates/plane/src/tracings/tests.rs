use std::sync::Arc;

use borough_cluster::model::ConfigMap;

use super::*;
use crate::{
    directory::Member,
    documents::fixtures::{MemoryStorage, in_home},
};

const VERSION_1: &str = r#"{"version":1,"tracings":{"all":{"selector":{"app":"api"},"collector":{"endpoint":"http://otel.lab:4318/otlp","protocol":"http/protobuf"},"startTraces":"0.5%"}}}"#;

/// Its ConfigMap has its name as the UID.
fn tracing(name: &str, selector: &str) -> Arc<ConfigMap> {
    let spec =
        format!("{{selector: {selector}, collector: {{endpoint: 'http://otel', protocol: grpc}}}}");
    let document = format!(
        "{{apiVersion: borough.mesh/v1, kind: Tracing, metadata: {{name: {name}}}, spec: {spec}}}"
    );
    Arc::new(ConfigMap {
        name: format!("borough.tracing.{name}"),
        uid: name.into(),
        document: Some(document),
        ..ConfigMap::default()
    })
}

fn causes(config_maps: &[Arc<ConfigMap>]) -> Vec<String> {
    let tracings = StoredTracings::admit(&in_home(config_maps), &LastValidStore::default());
    tracings.into_iter().filter_map(|tracing| Some(tracing.admission.rejection?.cause)).collect()
}

#[tokio::test]
async fn a_broken_tracing_keeps_its_stored_version() {
    let storage = MemoryStorage::default();
    storage.put(VERSION_1);
    let store = LastValidStore::default();
    store.load(&storage).await.unwrap();
    let admitted =
        StoredTracings::admit(&in_home(&[tracing("all", "[]"), tracing("new", "[]")]), &store);
    let kept = admitted[0].in_force.as_ref().unwrap();
    assert_eq!(kept.collector.endpoint.to_string(), "http://otel.lab:4318/otlp");
    assert_eq!(admitted[1].in_force, None);
}

#[test]
fn a_namespace_is_held_to_a_number_of_tracings() {
    let many = Vec::from_iter((0..=MAX_TRACINGS).map(|index| tracing(&format!("t{index}"), "{}")));
    let causes = causes(&many);
    assert!(causes.len() == 1 && causes[0].contains("can have 20 Tracings"), "{causes:?}");
}

#[test]
fn a_namespace_is_held_to_a_size_of_tracings() {
    let labels = Vec::from_iter((0..100).map(|index| format!("k{index:060}: {}", "v".repeat(60))));
    let selector = format!("{{{}}}", labels.join(", "));
    let causes = causes(&[tracing("a", &selector), tracing("b", &selector)]);
    assert!(causes.len() == 1 && causes[0].contains("24 KiB in all"), "{causes:?}");
}

#[test]
fn the_tracing_with_the_most_labels_applies_and_then_the_first_by_name() {
    let config_maps =
        [tracing("all", "{}"), tracing("second", "{app: api}"), tracing("first", "{app: api}")];
    let mut member = Member::default();
    member.tracings =
        Some(Arc::new(StoredTracings::admit(&in_home(&config_maps), &LastValidStore::default())));
    let applied = |app: &str| member.tracing_for(&[("app".into(), app.into())].into()).unwrap().0;
    assert_eq!([applied("api"), applied("web")], ["first", "all"]);
}
