mod copy;
mod simulation;

use std::{sync::Arc, time::SystemTime};

use borough_cluster::{CaSecret, CaStore, ClusterError, SecretData};
use borough_config::SecretName;
use borough_pki::{
    Authority,
    ca::{AdminCommand, Report, Settings},
};
use parking_lot::Mutex;

use super::CaReconciler;
use crate::directory::fixtures::config;

#[derive(Default)]
struct Memory {
    secret: Mutex<CaSecret>,
    copy: Mutex<CaSecret>,
    /// If set, reading the copy gives this and not the copy.
    copy_fault: Mutex<Option<CopyFault>>,
    report: Mutex<Option<Vec<u8>>>,
    /// If set, the answer to the next write is lost. The value says whether that write takes
    /// effect.
    cut: Mutex<Option<bool>>,
}

#[derive(Clone, Copy)]
enum CopyFault {
    Missing,
    Unreadable,
}

#[async_trait::async_trait]
impl CaStore for Memory {
    async fn read_ca(&self) -> Result<Option<CaSecret>, ClusterError> {
        Ok(Some(self.secret.lock().clone()))
    }

    async fn write_ca(
        &self,
        read: &CaSecret,
        ca: Option<&[u8]>,
        done: Option<&str>,
    ) -> Result<bool, ClusterError> {
        let mut secret = self.secret.lock();
        let cut = self.cut.lock().take();
        let lands = *secret == *read && cut != Some(false);
        if lands {
            secret.ca = ca.map(Vec::from).or(secret.ca.take());
            secret.commands.retain(|id, _| Some(id.as_str()) != done);
        }
        cut.map_or(Ok(lands), |_| Err(ClusterError::new("write", "the connection was lost")))
    }

    async fn read_ca_copy(&self) -> Result<Option<CaSecret>, ClusterError> {
        match *self.copy_fault.lock() {
            None => Ok(Some(self.copy.lock().clone())),
            Some(CopyFault::Missing) => Ok(None),
            Some(CopyFault::Unreadable) => Err(ClusterError::new("read the copy", "it timed out")),
        }
    }

    async fn write_ca_copy(&self, _: &CaSecret, ca: &[u8]) -> Result<bool, ClusterError> {
        self.copy.lock().ca = Some(ca.into());
        Ok(true)
    }

    async fn read_secret(&self, _: &SecretName) -> Result<SecretData, ClusterError> {
        Ok(SecretData::new())
    }

    async fn read_report(&self) -> Result<Option<Vec<u8>>, ClusterError> {
        Ok(self.report.lock().clone())
    }

    async fn write_report(&self, report: &[u8]) -> Result<(), ClusterError> {
        *self.report.lock() = Some(report.to_vec());
        Ok(())
    }
}

impl Memory {
    fn submit(&self, order: &AdminCommand) -> String {
        let id = fastrand::u64(..).to_string();
        self.secret.lock().commands.insert(id.clone(), order.to_bytes());
        id
    }

    fn stored(&self) -> Option<Vec<u8>> {
        self.secret.lock().ca.clone()
    }
}

/// Starts a plane, and returns what it reports once it has no more to do.
async fn run(store: &Arc<Memory>, settings: Settings, had_ca: bool) -> Report {
    let mut reconciler = CaReconciler::new(settings, store.clone(), had_ca);
    while reconciler.step(Some(&[]), SystemTime::now()).await {}
    reconciler.report(None, SystemTime::now()).await;
    Report::from_bytes(store.report.lock().as_ref().unwrap()).unwrap()
}

async fn started() -> Arc<Memory> {
    let store = Arc::default();
    assert_eq!(run(&store, config().ca_settings(), false).await.concerns, []);
    store
}

fn restore(ca: &[u8], replace: bool) -> AdminCommand {
    AdminCommand::Restore { ca: String::from_utf8(ca.to_vec()).unwrap(), replace }
}

#[tokio::test]
async fn a_lost_damaged_later_or_foreign_ca_is_never_replaced_in_silence() {
    let good = started().await.stored().unwrap();
    let foreign =
        Authority::generate("other".parse().unwrap(), SystemTime::now()).unwrap().to_stored();
    for (document, remedy, may_be_overwritten) in [
        (None, "borough ca restore FILE --plane shop/main", true),
        (Some(b"{".to_vec()), "borough ca rotate --compromised --plane shop/main", true),
        (Some(br#"{"version": 9}"#.to_vec()), "the release that wrote it", false),
        (Some(foreign.clone()), "--trust-domain other", false),
    ] {
        let store = Arc::<Memory>::default();
        store.secret.lock().ca.clone_from(&document);
        let orders = [
            AdminCommand::RotateIssuer,
            AdminCommand::WriteBack,
            restore(b"{}", true),
            restore(&foreign, true),
        ];
        let refused = orders.map(|order| store.submit(&order));
        let report = run(&store, config().ca_settings(), true).await;
        assert!(
            report.concerns[0].is_failure && report.concerns[0].remedy.contains(remedy),
            "{report:?}"
        );
        assert!(refused.iter().all(|id| report.orders[id].is_some()) && store.stored() == document);

        store.submit(&restore(&good, false));
        assert_eq!(
            run(&store, config().ca_settings(), true).await.ca.is_some(),
            may_be_overwritten
        );
    }
}

#[tokio::test]
async fn no_command_replaces_the_ca_of_a_later_release() {
    let good = started().await.stored().unwrap();
    let later = Some(br#"{"version": 9}"#.to_vec());
    for command in [AdminCommand::Compromised, restore(&good, true)] {
        let store = Arc::<Memory>::default();
        store.secret.lock().ca.clone_from(&later);
        let id = store.submit(&command);
        let report = run(&store, config().ca_settings(), true).await;
        assert_eq!(store.stored(), later);
        let refusal = report.orders[&id].as_ref().unwrap();
        assert!(refusal.contains("the release that wrote it"), "{refusal}");
    }
}

#[tokio::test]
async fn a_damaged_status_is_replaced_and_that_of_a_later_release_is_not() {
    for (status, is_kept) in [(&b"{"[..], false), (br#"{"version": 2, "ca": []}"#, true)] {
        let store = started().await;
        *store.report.lock() = Some(status.to_vec());
        let mut reconciler = CaReconciler::new(config().ca_settings(), store.clone(), true);
        while reconciler.step(Some(&[]), SystemTime::now()).await {}
        let concerns = reconciler.report(None, SystemTime::now()).await;
        assert_eq!(store.report.lock().as_deref() == Some(status), is_kept);
        assert_eq!(
            concerns.iter().any(|concern| concern.detail.contains("later release")),
            is_kept
        );
    }
}

#[tokio::test]
async fn a_first_start_makes_no_ca_while_a_backup_or_a_followed_secret_is_awaited() {
    let store = Arc::<Memory>::default();
    let following = Settings { issuer_secret: "issuer".parse().ok(), ..config().ca_settings() };
    assert!(run(&store, following, false).await.concerns[0].detail.contains("the Secret issuer"));

    let backup = Authority::generate("other".parse().unwrap(), SystemTime::now()).unwrap();
    store.submit(&restore(&backup.to_stored(), false));
    assert!(
        run(&store, config().ca_settings(), false).await.concerns[0]
            .remedy
            .contains("--trust-domain")
    );
    assert!(store.stored().is_none());
    run(
        &store,
        Settings { trust_domain: backup.trust_domain().clone(), ..config().ca_settings() },
        false,
    )
    .await;
    assert_eq!(Authority::from_stored(&store.stored().unwrap()).unwrap().roots(), backup.roots());
}

#[tokio::test]
async fn an_order_counts_once_and_is_answered_whether_or_not_a_cut_write_landed() {
    for lands in [false, true] {
        let store = started().await;
        let id = store.submit(&AdminCommand::Compromised);
        *store.cut.lock() = Some(lands);
        run(&store, config().ca_settings(), true).await;
        assert_eq!(run(&store, config().ca_settings(), true).await.orders[&id], None);
        let document: serde_json::Value = serde_json::from_slice(&store.stored().unwrap()).unwrap();
        assert_eq!(
            document["disownedKeys"].as_array().unwrap().len(),
            2,
            "one key and one lineage"
        );
    }
}

#[tokio::test]
async fn an_order_that_cannot_be_read_is_refused_and_blocks_no_other() {
    let store = started().await;
    store.secret.lock().commands.insert("0".into(), b"secret junk".to_vec());
    let id = store.submit(&AdminCommand::RotateIssuer);
    let orders = run(&store, config().ca_settings(), true).await.orders;
    assert!(orders[&id].is_none() && !orders["0"].as_ref().unwrap().contains("junk"));
}
