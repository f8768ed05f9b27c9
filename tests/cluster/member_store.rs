//! What a plane stores in a member, with only the rights that `enroll` has given since the last release.

use std::sync::Arc;

use borough_cluster::{Agent, Cluster, Consent, MemberStore};
use futures::future::join_all;
use serde_json::json;

use crate::harness::tenant::Tenant;

/// The member stays in the result, as its namespace goes with it.
async fn agent_in(home: &Tenant) -> (Tenant, Arc<dyn Agent>) {
    let member = home.candidate("stored-in");
    home.install_rights();
    member.admin.apply(member.consent());
    let rules = json!([
        {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "list", "watch"]},
        {"apiGroups": [""], "resources": ["namespaces"], "resourceNames": [member.namespace], "verbs": ["get"]},
        {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [home.object("policies")], "verbs": ["patch"]},
    ]);
    let patch = member.admin.kubectl("patch role --type merge -p");
    patch.arg(json!({"rules": rules}).to_string()).arg(home.object("agent")).succeeds();
    let agent = home.as_plane().await.agent(&member.namespace.parse().unwrap()).unwrap();
    assert!(matches!(agent.log_in(None).await, Ok(Consent::Given(_))));
    (member, agent)
}

#[tokio::test]
async fn of_writers_that_have_read_the_same_policies_only_one_stores() {
    let home = Tenant::new("swap-one");
    let (_member, agent) = agent_in(&home).await;
    let texts = ["a", "b", "c", "d", "e", "f"];
    let stored = join_all(texts.map(|text| agent.swap_stored(MemberStore::Policies, None, text)));
    let outcomes = texts.into_iter().zip(stored.await);
    let winners =
        Vec::from_iter(outcomes.filter_map(|(text, stored)| stored.unwrap().then_some(text)));
    assert_eq!(winners, [agent.read_stored(MemberStore::Policies).await.unwrap().unwrap()]);
}

#[tokio::test]
async fn policies_routes_and_rollouts_are_stored_at_once_without_failing_each_other() {
    let home = Tenant::new("swap-keys");
    let (_member, agent) = agent_in(&home).await;
    let stores = [MemberStore::Policies, MemberStore::Routes, MemberStore::Rollouts];
    let stored = join_all(stores.map(|store| agent.swap_stored(store, None, store.key()))).await;
    for (store, stored) in stores.into_iter().zip(stored) {
        assert!(stored.unwrap());
        assert_eq!(agent.read_stored(store).await.unwrap().unwrap(), store.key());
    }
}
