//! The plane's interface to Kubernetes, called with the plane's own rights and no plane running,
//! for the races that a real plane meets too seldom.

use std::{sync::Arc, time::Duration};

use borough_cluster::{CaStore, Cluster, Consent, kubernetes::Kubernetes, model::Snapshot};
use serde_json::Value;
use tokio::{sync::watch, task::JoinSet};

use crate::harness::{tenant::Tenant, user::User, wait::eventually};

/// Installs all but the StatefulSet. Returns what was applied, and the plane's view.
async fn without_a_plane(tenant: &Tenant) -> (Value, Arc<Kubernetes>) {
    let mut install: Value = serde_json::from_str(&tenant.install_manifest("-o json")).unwrap();
    install["items"].as_array_mut().unwrap().retain(|object| object["kind"] != "StatefulSet");
    tenant.admin.apply(&install);
    let account =
        User::with_token(&tenant.kubernetes_token(&tenant.object("plane")), &tenant.namespace);
    eventually("the plane's Role counts", || {
        account.kubectl("get secret").arg(tenant.object("ca")).attempt()
    });
    let plane = format!("{}/main", tenant.namespace).parse().unwrap();
    (install, Arc::new(Kubernetes::new(plane, account.config().await).unwrap()))
}

#[tokio::test]
async fn replicas_that_all_find_the_secret_empty_end_with_the_ca_of_one() {
    let tenant = Tenant::new("race");
    let (_, cluster) = without_a_plane(&tenant).await;
    let empty = cluster.read_ca().await.unwrap().unwrap();
    assert_eq!(empty.ca, None);
    let mut replicas = JoinSet::new();
    for candidate in 0..16 {
        let (cluster, empty) = (cluster.clone(), empty.clone());
        replicas.spawn(async move {
            cluster.write_ca(&empty, Some(&[candidate]), None).await.unwrap().then_some(candidate)
        });
    }
    let winners = Vec::from_iter(replicas.join_all().await.into_iter().flatten());
    assert_eq!(Some(winners), cluster.read_ca().await.unwrap().unwrap().ca);
}

#[tokio::test]
async fn a_watch_that_is_refused_says_so_and_catches_up_when_the_right_is_back() {
    let tenant = Tenant::new("watch");
    let (install, cluster) = without_a_plane(&tenant).await;
    let agent = cluster.agent(&tenant.namespace.parse().unwrap()).unwrap();
    assert!(matches!(agent.log_in(None).await.unwrap(), Consent::Given(_)));
    tenant.admin.kubectl("delete rolebinding").arg(tenant.object("agent")).succeeds();
    let agents =
        User::with_token(&tenant.kubernetes_token(&tenant.object("agent")), &tenant.namespace);
    eventually("the agent has lost its rights", || {
        anyhow::ensure!(agents.kubectl("get pods").attempt().is_err());
        Ok(())
    });

    let (snapshots, mut latest) = watch::channel(Snapshot::default());
    tokio::spawn(async move { agent.follow(&snapshots).await });
    let mut until = async |condition: fn(&Snapshot) -> bool| {
        tokio::time::timeout(Duration::from_secs(60), latest.wait_for(condition))
            .await
            .unwrap()
            .unwrap()
            .clone()
    };
    let refused = until(|snapshot| snapshot.errors.contains_key("services")).await;
    assert!(
        refused.errors["services"].contains("forbidden") && refused.services.is_none(),
        "{refused:?}"
    );

    tenant.admin.apply(&install);
    let mended = until(|snapshot| snapshot.errors.is_empty()).await;
    assert!(mended.services.unwrap().contains_key("borough-main"));
}
