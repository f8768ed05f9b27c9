use std::{sync::Arc, time::Duration};

use borough_cluster::{
    folder::Folder,
    model::{ConfigMap, Snapshot},
};
use borough_config::PlaneRef;
use tokio::sync::watch;

use super::*;
use crate::{
    documents::{controller::keep_in_force_once_used, fixtures::in_home},
    election::Election,
};

const VALID: &str = "{selector: {app: web}, allow: [{hosts: [a.test]}]}";
/// The stored version of the Egress whose ConfigMap has the UID `u`.
const VERSION_1: &str = r#"{"version":1,"egress":{"u":{"selector":{"app":"web"},"mode":"audit","allow":[{"hosts":["*.example.com"],"networks":["192.0.2.0/24"],"ports":[443]}]}}}"#;

fn config_map(uid: &str, spec: &str) -> Arc<ConfigMap> {
    let document = format!(
        "{{apiVersion: borough.mesh/v1, kind: Egress, metadata: {{name: web}}, spec: {spec}}}"
    );
    Arc::new(ConfigMap {
        name: "borough.egress.web".into(),
        uid: uid.into(),
        document: Some(document),
        ..ConfigMap::default()
    })
}

/// What a writer has done some time after it started.
struct Started {
    in_force: Vec<EgressInForce>,
    stored: Option<String>,
    stored_policies: Option<String>,
    error: Option<String>,
}

/// Runs a writer that finds `stored`, and the Egress `u` if there is a `spec`.
async fn start(stored: Option<&str>, spec: Option<&str>) -> Started {
    let dir = tempfile::tempdir().unwrap();
    let plane: PlaneRef = "shop/main".parse().unwrap();
    let cluster = Folder::create(dir.path()).unwrap().cluster(plane.clone());
    let agent = cluster.agent(&plane.namespace).unwrap();
    if let Some(stored) = stored {
        agent.swap_stored(MemberStore::Egress, None, stored).await.unwrap();
    }
    let election = Election::new("first", &cluster);
    election.campaign().await;

    let config_maps = spec.map(|spec| ("web".to_owned(), config_map("u", spec)));
    let config_maps = Some(config_maps.into_iter().collect());
    let snapshot = watch::Sender::new(Snapshot { config_maps, ..Snapshot::default() });
    let publisher = watch::Sender::new(None);
    let controller = keep_in_force_once_used::<StoredEgress>(
        &plane,
        &plane.namespace,
        &*agent,
        &election,
        &snapshot,
        &publisher,
    );
    let _ = tokio::time::timeout(Duration::from_secs(10), controller).await;

    let published = publisher.borrow().clone().unwrap();
    let error = snapshot.borrow().errors.get("egress").cloned();
    Started {
        in_force: published.iter().map(|egress| egress.in_force.clone()).collect(),
        stored: agent.read_stored(MemberStore::Egress).await.unwrap(),
        stored_policies: agent.read_stored(MemberStore::Policies).await.unwrap(),
        error,
    }
}

#[test]
fn a_broken_egress_keeps_its_last_version_or_closes_its_target_or_the_namespace() {
    let store = LastValidStore::default();
    // Whether it is rejected, and how many labels and rules are in force.
    let outcome = |uid, spec| {
        let AdmittedEgress { in_force, admission } =
            StoredEgress::admit(&in_home(&[config_map(uid, spec)]), &store).remove(0);
        assert!(in_force.is_enforcing());
        (admission.rejection.is_some(), in_force.spec.selector.len(), in_force.spec.allow.len())
    };
    let too_wide = "{selector: {app: web}, mode: audit, allow: [{hosts: ['*']}]}";
    assert_eq!(outcome("1", VALID), (false, 1, 1));
    assert_eq!(outcome("1", too_wide), (true, 1, 1));
    assert_eq!(outcome("2", too_wide), (true, 1, 0));
    assert_eq!(outcome("2", "{selector: {app: web"), (true, 0, 0));
    assert!(store.current().egress.is_empty());
}

#[test]
fn past_the_limit_the_newest_egress_documents_close_their_targets() {
    let hosts = format!("{}.test,", "a".repeat(60)).repeat(100);
    let spec = format!("{{selector: {{}}, allow: [{{hosts: [{hosts}]}}]}}");
    let config_maps = Vec::from_iter((0..12).map(|uid| config_map(&uid.to_string(), &spec)));
    let admitted = StoredEgress::admit(&in_home(&config_maps), &LastValidStore::default());
    assert_eq!(admitted.iter().position(|egress| egress.in_force.is_broken), Some(9));
    assert!(admitted[9].admission.rejection.as_ref().unwrap().cause.contains("64 KiB in all"));
}

#[tokio::test(start_paused = true)]
async fn an_egress_is_stored_apart_from_what_an_earlier_release_reads() {
    let spec = "{selector: {app: web}, mode: audit, allow: [{hosts: ['*.example.com'], networks: [192.0.2.0/24], ports: [443]}]}";
    let started = start(None, Some(spec)).await;
    assert_eq!(started.stored.unwrap(), VERSION_1);
    assert_eq!(started.stored_policies, None);
}

#[tokio::test(start_paused = true)]
async fn after_a_restart_a_broken_egress_has_its_stored_version() {
    let started = start(Some(VERSION_1), Some("{alow: []}")).await;
    assert_eq!(started.in_force[0].spec.allow[0].hosts[0].to_string(), "*.example.com");
    assert_eq!(started.stored.unwrap(), VERSION_1);
    assert_eq!(started.error, None);
}

#[tokio::test(start_paused = true)]
async fn a_later_format_of_egress_is_reported_and_neither_read_nor_overwritten() {
    let later = VERSION_1.replacen('1', "2", 1);
    let started = start(Some(&later), Some("{alow: []}")).await;
    assert!(started.in_force[0].is_broken);
    assert_eq!(started.stored.unwrap(), later);
    assert!(started.error.unwrap().contains("it has version 2"));
}

#[tokio::test(start_paused = true)]
async fn a_member_with_no_egress_is_known_to_have_none_and_stores_nothing() {
    let started = start(None, None).await;
    assert!(started.in_force.is_empty());
    assert_eq!(started.stored, None);
}
