use borough_cluster::{folder::Folder, model::ConfigMap};
use borough_config::document::Kind;
use serde_json::{Value, json};

use super::{
    admit::{MAX_BYTES, MAX_EXPRESSIONS},
    *,
};
use crate::documents::fixtures::in_home;

/// What this release stores for the HTTPRoute `api`, as a document and as a real route.
const STORED: &str = r#"{"version":1,"routes":{
    "carried":{"name":"api","created":1,"isReal":false,"kind":"HTTPRoute","spec":{"parentRefs":[{"kind":"Service","name":"api"}]}},
    "real":{"name":"api","created":2,"isReal":true,"kind":"HTTPRoute","spec":{"parentRefs":[{"kind":"Service","name":"api"}]}}}}"#;

fn config_map(uid: &str, rules: Value) -> Arc<ConfigMap> {
    let spec = json!({"parentRefs": [{"kind": "Service", "name": "api"}], "rules": rules});
    Arc::new(ConfigMap {
        name: format!("borough.httproute.{uid}"),
        uid: uid.into(),
        real_kind: None,
        ..ConfigMap::standing_for(Kind::HttpRoute, uid, &spec)
    })
}

fn causes(config_maps: &[Arc<ConfigMap>], store: &LastValidStore<StoredRoutes>) -> Vec<String> {
    let admissions = admit(&in_home(config_maps), store).admissions.into_iter();
    admissions.filter_map(|admission| Some(admission.rejection?.cause)).collect()
}

/// Runs a writer for `time`, which finds `stored`. Returns the IDs of the routes that it has
/// published, and what is stored afterwards.
async fn start(stored: &str, snapshot: Snapshot, time: Duration) -> (Option<Vec<String>>, String) {
    let dir = tempfile::tempdir().unwrap();
    let plane: PlaneRef = "shop/main".parse().unwrap();
    let cluster = Folder::create(dir.path()).unwrap().cluster(plane.clone());
    let agent = cluster.agent(&plane.namespace).unwrap();
    agent.swap_stored(MemberStore::Routes, None, stored).await.unwrap();
    let election = Election::new("first", &cluster);
    election.campaign().await;
    let snapshot = watch::Sender::new(snapshot);
    let publisher = watch::Sender::new(None);
    let controller =
        keep_in_force(&plane, &plane.namespace, &*agent, &election, &snapshot, &publisher);
    let _ = tokio::time::timeout(time, controller).await;
    let ids = publisher.borrow().as_ref().map(|routes| routes.in_force.keys().cloned().collect());
    (ids, agent.read_stored(MemberStore::Routes).await.unwrap().unwrap())
}

fn listed(config_maps: &[Arc<ConfigMap>]) -> Snapshot {
    let by_name = config_maps.iter().map(|listed| (listed.name.clone(), listed.clone()));
    Snapshot {
        config_maps: Some(by_name.collect()),
        http_routes: Some([].into()),
        grpc_routes: Some([].into()),
        ..Snapshot::default()
    }
}

#[test]
fn an_invalid_edit_keeps_the_last_valid_version_until_the_route_is_deleted() {
    let store = LastValidStore::default();
    let broken = [config_map("a", json!([{"sessionPersistence": {}}]))];
    let valid = admit(&in_home(&[config_map("a", json!([{"name": "one"}]))]), &store);
    assert_eq!(admit(&in_home(&broken), &store).in_force, valid.in_force);
    admit(&in_home(&[]), &store);
    assert!(admit(&in_home(&broken), &store).in_force.is_empty());
}

#[test]
fn a_route_past_the_namespaces_bytes_is_rejected() {
    let rules = json!(vec![json!({"matches": [{"path": {"value": "/a".repeat(500)}}]}); 50]);
    let fitting = MAX_BYTES / rules.to_string().len();
    let all = Vec::from_iter((0..=fitting).map(|n| config_map(&format!("r{n}"), rules.clone())));
    let causes = causes(&all, &LastValidStore::default());
    assert_eq!(causes, ["the routes of a namespace may have 256 KiB in all"]);
}

#[test]
fn an_edit_whose_copies_would_fill_the_proxies_keeps_the_last_valid_version() {
    let with_parents = |count: usize| {
        let parents =
            (0..count).map(|index| json!({"kind": "Service", "name": format!("s{index}")}));
        let rule = json!({"matches": vec![json!({"headers": [{"name": "a", "value": "b"}]}); 256]});
        let spec = json!({"parentRefs": Value::from_iter(parents), "rules": [rule]});
        let document = ConfigMap::standing_for(Kind::HttpRoute, "a", &spec).document;
        [Arc::new(ConfigMap { document, ..ConfigMap::clone(&config_map("a", json!([]))) })]
    };
    let store = LastValidStore::default();
    let valid = admit(&in_home(&with_parents(2)), &store).in_force;
    assert!(causes(&with_parents(32), &store)[0].contains("2 MiB of copies"));
    assert_eq!((valid.len(), admit(&in_home(&with_parents(32)), &store).in_force), (1, valid));
}

#[test]
fn a_route_past_the_namespaces_expressions_is_rejected_and_takes_no_others_place() {
    let pattern = json!({"path": {"type": "RegularExpression", "value": "a"}});
    let rules = json!([{"matches": vec![pattern; 100]}]);
    let store = LastValidStore::default();
    let mut all = Vec::from_iter(
        (0..MAX_EXPRESSIONS / 100).map(|n| config_map(&format!("r{n}"), rules.clone())),
    );
    assert!(causes(&all, &store).is_empty());
    all.insert(0, config_map("first", rules));
    assert!(causes(&all, &store)[0].contains("500 regular expressions"));
    assert!(!store.current().routes.contains_key("first"));
}

#[tokio::test(start_paused = true)]
async fn nothing_is_published_or_stored_while_a_list_is_still_awaited() {
    let waiting = Snapshot { http_routes: None, ..listed(&[]) };
    assert_eq!(start(STORED, waiting, PATIENCE / 2).await, (None, STORED.to_owned()));
}

#[tokio::test(start_paused = true)]
async fn stored_routes_stand_in_for_a_list_that_fails() {
    let failing = |kind| [(kind, "it is down".to_owned())].into();
    for (snapshot, kept) in [
        (Snapshot { http_routes: None, errors: failing("httproutes"), ..listed(&[]) }, "real"),
        (Snapshot { config_maps: None, errors: failing("configmaps"), ..listed(&[]) }, "carried"),
    ] {
        let (ids, stored) = start(STORED, snapshot, PATIENCE / 2).await;
        assert_eq!(ids.unwrap(), [kept]);
        assert!(stored.contains(kept), "{stored}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_that_cannot_be_decoded_does_not_stand_in_for_a_list_that_fails() {
    let failing = |kind| [(kind, "it is down".to_owned())].into();
    for snapshot in [
        Snapshot { http_routes: None, errors: failing("httproutes"), ..listed(&[]) },
        Snapshot { config_maps: None, errors: failing("configmaps"), ..listed(&[]) },
    ] {
        assert_eq!(start("{", snapshot, PATIENCE * 2).await, (None, "{".to_owned()));
    }
}

#[tokio::test(start_paused = true)]
async fn stored_routes_stand_in_for_a_list_that_never_answers() {
    let waiting = Snapshot { http_routes: None, ..listed(&[]) };
    assert_eq!(start(STORED, waiting, PATIENCE * 2).await.0.unwrap(), ["real"]);
}

#[tokio::test(start_paused = true)]
async fn a_route_that_was_deleted_while_the_plane_was_down_is_gone() {
    let (ids, stored) = start(STORED, listed(&[]), PATIENCE / 2).await;
    assert_eq!((ids, stored.as_str()), (Some(vec![]), r#"{"version":1,"routes":{}}"#));
}

#[tokio::test(start_paused = true)]
async fn a_later_format_is_left_as_it_is_and_valid_routes_still_count() {
    let later = r#"{"version":2}"#;
    let (ids, stored) = start(later, listed(&[config_map("a", json!([]))]), PATIENCE / 2).await;
    assert_eq!((ids.unwrap(), stored.as_str()), (vec!["a".to_owned()], later));
}
