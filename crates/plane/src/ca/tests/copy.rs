//! The CA's copy stands in for a Secret that was deleted or emptied.

use std::{sync::Arc, time::SystemTime};

use borough_pki::{Authority, ca::AdminCommand};

use super::{CaReconciler, CopyFault, Memory, config, restore, run, started};
use crate::ca::copy::CaCopy;

/// What deleting the install and applying it again leaves. Returns the CA that was there.
fn reinstall(store: &Memory) -> Option<Vec<u8>> {
    store.secret.lock().ca.take()
}

async fn settle(reconciler: &mut CaReconciler) {
    while reconciler.step(Some(&[]), SystemTime::now()).await {}
}

async fn running(store: &Arc<Memory>) -> CaReconciler {
    let mut reconciler = CaReconciler::new(config().ca_settings(), store.clone(), false);
    settle(&mut reconciler).await;
    reconciler
}

#[tokio::test]
async fn a_new_install_takes_the_ca_from_the_copy_as_of_the_last_command_that_was_answered() {
    let store = started().await;
    let revocation = "shop/sa/thief".parse().unwrap();
    store.submit(&AdminCommand::Revoke { revocation, pod: None });
    run(&store, config().ca_settings(), true).await;
    let before = reinstall(&store);

    let report = run(&store, config().ca_settings(), false).await;
    assert!(store.stored() == before);
    assert_eq!(report.concerns, []);
    assert_eq!(report.ca.unwrap().revoked.len(), 1);
}

#[tokio::test]
async fn no_ca_is_made_while_the_copy_cannot_be_read() {
    let store = started().await;
    reinstall(&store);
    *store.copy_fault.lock() = Some(CopyFault::Unreadable);
    let report = run(&store, config().ca_settings(), false).await;
    assert!(store.stored().is_none());
    assert!(report.concerns[0].is_failure, "{report:?}");
}

#[tokio::test]
async fn no_ca_is_made_over_a_damaged_later_or_foreign_copy() {
    let foreign = Authority::generate("other".parse().unwrap(), SystemTime::now()).unwrap();
    for document in [b"{".to_vec(), br#"{"version": 9}"#.to_vec(), foreign.to_stored()] {
        let store = Arc::<Memory>::default();
        store.copy.lock().ca = Some(document.clone());
        let report = run(&store, config().ca_settings(), false).await;
        assert!(report.ca.is_none() && report.concerns[0].is_failure, "{report:?}");
        assert!(store.copy.lock().ca == Some(document));
    }
}

#[tokio::test]
async fn a_later_releases_copy_is_not_overwritten() {
    let store = started().await;
    let later = Some(br#"{"version": 9}"#.to_vec());
    store.copy.lock().ca.clone_from(&later);
    assert!(running(&store).await.copy_error().unwrap().contains("later release"));
    assert_eq!(store.copy.lock().ca, later);
}

#[tokio::test]
async fn a_backup_does_not_displace_the_copy_without_replace() {
    let store = started().await;
    let before = reinstall(&store);
    let id = store.submit(&restore(&started().await.stored().unwrap(), false));
    let report = run(&store, config().ca_settings(), false).await;
    assert!(report.orders[&id].as_ref().unwrap().contains("--replace"));
    assert!(store.stored() == before);
}

#[tokio::test]
async fn a_missing_copy_is_reported_until_it_is_there_and_filled() {
    let store = Arc::<Memory>::default();
    *store.copy_fault.lock() = Some(CopyFault::Missing);
    let mut reconciler = running(&store).await;
    assert!(reconciler.copy_error().unwrap().ends_with("ca-copy does not exist"));

    *store.copy_fault.lock() = None;
    settle(&mut reconciler).await;
    assert_eq!(reconciler.copy_error(), None);
    assert!(store.copy.lock().ca == store.stored());
}

#[tokio::test]
async fn a_copy_that_fell_behind_does_not_bring_a_compromised_ca_back() {
    let store = started().await;
    let mut reconciler = running(&store).await;
    *store.copy_fault.lock() = Some(CopyFault::Unreadable);
    store.submit(&AdminCommand::Compromised);
    settle(&mut reconciler).await;

    *store.copy_fault.lock() = None;
    let latest = reinstall(&store);
    settle(&mut reconciler).await;
    assert!(store.stored() == latest && store.copy.lock().ca == latest);
}

#[tokio::test]
async fn a_replica_that_fell_behind_takes_the_copy_and_not_its_own_memory() {
    let store = started().await;
    let mut behind = running(&store).await;
    store.submit(&AdminCommand::Compromised);
    running(&store).await;
    let latest = reinstall(&store);
    settle(&mut behind).await;
    assert!(store.stored() == latest);
}

#[tokio::test]
async fn a_replica_that_never_saw_its_ca_in_the_copy_takes_the_copys_later_roots() {
    let store = started().await;
    *store.copy_fault.lock() = Some(CopyFault::Unreadable);
    let mut behind = running(&store).await;
    *store.copy_fault.lock() = None;
    store.submit(&AdminCommand::Compromised);
    running(&store).await;

    let latest = reinstall(&store);
    settle(&mut behind).await;
    assert!(store.stored() == latest && store.copy.lock().ca == latest);
}

#[tokio::test]
async fn a_running_plane_does_not_go_back_to_the_roots_of_a_copy_that_was_set_back() {
    let store = started().await;
    let compromised = store.stored();
    store.submit(&AdminCommand::Compromised);
    let mut reconciler = running(&store).await;

    store.copy.lock().ca = compromised;
    let latest = reinstall(&store);
    settle(&mut reconciler).await;
    assert!(store.stored() == latest);
}

#[tokio::test]
async fn a_slow_replica_does_not_write_the_ca_that_it_read_over_a_later_copy() {
    let store = started().await;
    let compromised = store.stored().unwrap();
    store.submit(&AdminCommand::Compromised);
    running(&store).await;

    let mut slow = CaCopy::new(&config().plane, store.clone());
    slow.update(&compromised, true, SystemTime::now()).await;
    let latest = store.stored();
    assert!(store.copy.lock().ca == latest);
}

#[tokio::test]
async fn a_replica_that_does_not_write_reports_an_empty_copy() {
    let store = started().await;
    store.copy.lock().ca = None;
    let mut reconciler = CaReconciler::new(config().ca_settings(), store.clone(), true);
    reconciler.set_writing(false);
    settle(&mut reconciler).await;
    assert!(reconciler.copy_error().unwrap().ends_with("ca-copy is empty"));
}

#[tokio::test]
async fn a_plane_with_a_damaged_secret_starts_from_the_copy_and_overwrites_it_only_when_told() {
    let store = started().await;
    let damaged = b"{".to_vec();
    store.secret.lock().ca = Some(damaged.clone());
    let report = run(&store, config().ca_settings(), true).await;
    assert!(report.ca.is_some() && report.concerns[0].remedy.contains("--from-plane"));
    assert_eq!(store.stored(), Some(damaged));

    store.submit(&AdminCommand::WriteBack);
    assert_eq!(run(&store, config().ca_settings(), true).await.concerns, []);
}
