use std::{sync::Arc, time::Duration};

use borough_cluster::{
    folder::Folder,
    model::{ConfigMap, Snapshot},
};
use borough_config::{PlaneRef, document::OWNERS_POLICIES};
use tokio::sync::watch;

use super::*;
use crate::{
    documents::{
        controller::keep_in_force,
        decode,
        fixtures::{MemoryStorage, in_home},
    },
    election::Election,
};

const VALID: &str = "{selector: {app: api}, allow: [{from: [{namespace: shop}]}]}";
/// The stored version of the Policy whose ConfigMap has the UID `u`.
const VERSION_1: &str = r#"{"version":1,"policies":{"u":{"selector":{"app":"api"},"mode":"audit","allow":[{"from":[{"peer":"east","namespace":"shop","serviceAccount":"web"},{"plaintext":"10.0.0.0/8"}],"ports":[80],"routes":[{"methods":["GET"],"path":"/a"},{"pathPrefix":"/b"}]}]}}}"#;
const VERSION_2: &str = r#"{"version":2,"policies":{"u":{"selector":{},"mode":"enforce","allow":[{"from":[{"namespace":"shop"}],"rateLimit":{"requests":5,"per":"minute","burst":9,"audit":true}}]}}}"#;

fn config_map(uid: &str, spec: &str) -> Arc<ConfigMap> {
    let document = format!(
        "{{apiVersion: borough.mesh/v1, kind: Policy, metadata: {{name: api}}, spec: {spec}}}"
    );
    Arc::new(ConfigMap {
        name: "borough.policy.api".into(),
        uid: uid.into(),
        document: Some(document),
        ..ConfigMap::default()
    })
}

/// Whether the Policy is rejected, and how many labels and rules are in force.
fn outcome(uid: &str, spec: &str, store: &LastValidStore<StoredPolicies>) -> (bool, usize, usize) {
    let AdmittedPolicy { in_force, admission, .. } =
        admit(&in_home(&[config_map(uid, spec)]), store).remove(0);
    assert!(in_force.is_enforcing());
    (admission.rejection.is_some(), in_force.spec.selector.len(), in_force.spec.allow.len())
}

/// Runs a writer that finds `stored` and the broken Policy `u`. Returns that Policy as it is in
/// force, what is stored afterwards, and the member's error.
async fn start_with_broken_policy(stored: &str) -> (InForce, String, Option<String>) {
    let dir = tempfile::tempdir().unwrap();
    let plane: PlaneRef = "shop/main".parse().unwrap();
    let cluster = Folder::create(dir.path()).unwrap().cluster(plane.clone());
    let agent = cluster.agent(&plane.namespace).unwrap();
    agent.swap_stored(MemberStore::Policies, None, stored).await.unwrap();
    let election = Election::new("first", &cluster);
    election.campaign().await;
    assert!(election.is_writer());

    let config_maps = Some([("api".to_owned(), config_map("u", "{alow: []}"))].into());
    let snapshot = watch::Sender::new(Snapshot { config_maps, ..Snapshot::default() });
    let publisher = watch::Sender::new(None);
    let controller = keep_in_force::<StoredPolicies>(
        &plane,
        &plane.namespace,
        &*agent,
        &election,
        &snapshot,
        &publisher,
    );
    let _ = tokio::time::timeout(Duration::from_secs(60), controller).await;

    let in_force = publisher.borrow().as_ref().unwrap()[0].in_force.clone();
    let error = snapshot.borrow().errors.get("policies").cloned();
    (in_force, agent.read_stored(MemberStore::Policies).await.unwrap().unwrap(), error)
}

#[test]
fn a_broken_policy_keeps_its_last_version_or_closes_its_target_or_the_namespace() {
    let store = LastValidStore::default();
    let misspelt = "{selector: {app: api}, mode: audit, alow: []}";
    assert_eq!(outcome("1", VALID, &store), (false, 1, 1));
    assert_eq!(outcome("1", misspelt, &store), (true, 1, 1));
    assert_eq!(outcome("2", misspelt, &store), (true, 1, 0));
    for unreadable in
        ["{selector: {app: [api]}}", "{selector: {app: 'a b'}}", "{selector: {app: api"]
    {
        assert_eq!(outcome("2", unreadable, &store), (true, 0, 0));
    }
    assert!(store.current().policies.is_empty());
}

#[tokio::test]
async fn a_deleted_policy_that_is_still_stored_is_no_last_version_of_one_with_the_same_id() {
    let misspelt = "{selector: {app: api}, alow: []}";
    let storage = MemoryStorage::default();
    storage.put(VERSION_1);
    let store = LastValidStore::default();
    store.load(&storage).await.unwrap();
    let is_enforcing =
        || admit(&in_home(&[config_map("u", misspelt)]), &store)[0].in_force.is_enforcing();
    assert!(!is_enforcing());

    admit(&in_home(&[]), &store);
    assert!(is_enforcing());
    store.load(&storage).await.unwrap();
    assert!(is_enforcing());

    // The writer has seen a valid version of the new Policy.
    storage.put(&VERSION_1.replace("[80]", "[81]"));
    store.load(&storage).await.unwrap();
    assert!(!is_enforcing());
}

#[test]
fn past_the_limit_the_newest_policies_close_their_targets() {
    let rule =
        format!("{{from: [{{namespace: shop}}], routes: [{{path: /{}}}]}},", "a".repeat(1000));
    let spec = format!("{{selector: {{}}, allow: [{}]}}", rule.repeat(50));
    let config_maps = Vec::from_iter((0..12).map(|uid| config_map(&uid.to_string(), &spec)));
    let policies = admit(&in_home(&config_maps), &LastValidStore::default());
    assert_eq!(policies.iter().position(|policy| policy.in_force.is_broken), Some(9));
}

#[test]
fn each_key_of_the_owners_policies_has_its_own_last_version_and_too_many_close_all() {
    let under = |key: &str, spec| {
        Arc::new(ConfigMap {
            name: OWNERS_POLICIES.into(),
            key: Some(key.into()),
            ..(*config_map("1", spec)).clone()
        })
    };
    let store = LastValidStore::default();
    let admitted = |config_maps: &[Arc<ConfigMap>]| {
        let summary = |policy: &AdmittedPolicy| {
            (policy.admission.rejection.is_some(), policy.in_force.spec.allow.len())
        };
        Vec::from_iter(admit(&in_home(config_maps), &store).iter().map(summary))
    };
    assert_eq!(admitted(&[under("api.yaml", VALID)]), [(false, 1)]);
    assert_eq!(admitted(&[under("api.yaml", "{"), under("web", VALID)]), [(true, 1), (true, 0)]);
    assert_eq!(admitted(&[under(ConfigMap::EXCESS_KEY, VALID)]), [(true, 0)]);
}

#[tokio::test]
async fn each_version_opens_whole_and_is_written_as_it_was() {
    for stored in [VERSION_1, VERSION_2] {
        let store =
            LastValidStore::<StoredPolicies>::with_stored(decode(stored.as_bytes()).unwrap());
        let storage = MemoryStorage::default();
        let loaded = store.load(&storage).await.unwrap();
        store.save(&storage, loaded, true).await.unwrap();
        assert_eq!(storage.text().unwrap(), stored);
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_restart_a_broken_policy_has_its_stored_version() {
    let (in_force, stored, error) = start_with_broken_policy(VERSION_1).await;
    assert_eq!(in_force.spec.allow[0].routes.len(), 2);
    assert_eq!(stored, VERSION_1);
    assert_eq!(error, None);
}

#[tokio::test(start_paused = true)]
async fn a_later_format_is_reported_and_neither_read_nor_overwritten() {
    let later = VERSION_1.replacen('1', "3", 1);
    let (in_force, stored, error) = start_with_broken_policy(&later).await;
    assert!(in_force.is_broken);
    assert_eq!(stored, later);
    assert!(error.unwrap().contains("it has version 3"));
}
