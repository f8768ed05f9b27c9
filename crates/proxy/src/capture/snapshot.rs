//! Keeps the mesh's addresses in a file, for the launcher and for a proxy that restarts.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    io,
    path::PathBuf,
    sync::{Arc, Weak},
    time::Duration,
};

use borough_config::{ServiceKey, pod};
use borough_takeover::snapshot::{self, MeshSnapshot};
use hickory_proto::op::Message;

use super::{Capture, names::Names};
use crate::{
    files,
    view::{MeshAddresses, View},
};

/// A burst of changes costs one write.
const INTERVAL: Duration = Duration::from_millis(250);

pub(crate) async fn keep_current(names: &Names) -> ! {
    let capture = &names.capture;
    if !capture.config.mode.takes_ports_over() {
        std::future::pending::<()>().await;
    }
    let mut written = Weak::new();
    let mut written_hash = None;
    loop {
        let view = capture.view.load_full().filter(|view| !written.ptr_eq(&Arc::downgrade(view)));
        if let Some(view) = view {
            written = Arc::downgrade(&view);
            if let Err(error) = write(names, &view, &mut written_hash) {
                tracing::error!(%error, "cannot record the mesh's addresses");
            }
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// Leaves the file alone if it would be the same, since each launcher parses a new one.
fn write(names: &Names, view: &View, written_hash: &mut Option<u64>) -> io::Result<()> {
    let folder = names.capture.folder();
    // While the plane cannot list a member, what was known of that is all there is.
    let earlier = (!view.unknown_namespaces.is_empty()).then(|| MeshSnapshot::read(&folder));
    let mut snapshot = earlier.flatten().unwrap_or_default();
    snapshot.nameservers.clone_from(&names.nameservers);
    let addresses = view.catalog.addresses();
    snapshot.unmeshed = addresses.unmeshed();
    let unmeshed = snapshot.unmeshed.iter().copied();
    snapshot.foreign = unmeshed.filter(|address| !view.is_of_member(*address)).collect();

    let services = names.zones.services.to_ascii();
    let zone = |key: &str, is_imported: bool| {
        let ServiceKey { namespace, name, .. } =
            ServiceKey::split(key).filter(|key| key.peer.is_none())?;
        let host = if is_imported { format!("{name}.") } else { String::new() };
        Some(format!("{host}{namespace}.{services}"))
    };
    let current =
        view.catalog.entries().filter_map(|entry| zone(entry.key(), entry.flags().imported));
    snapshot.zones.extend(current);
    snapshot
        .zones
        .extend(view.unknown_namespaces.iter().map(|namespace| format!("{namespace}.{services}")));
    snapshot
        .zones
        .extend(names.capture.state.lock().book.imported().filter_map(|key| zone(key, true)));

    let path = folder.join(snapshot::FILE);
    let hash = Some(hash_of(&snapshot, &addresses));
    if hash != *written_hash || !path.exists() {
        files::put_with(&path, |file| {
            snapshot.write_with(addresses.of_meshed_services(), addresses.of_meshed_pods(), file)
        })?;
        *written_hash = hash;
    }
    Ok(())
}

fn hash_of(snapshot: &MeshSnapshot, addresses: &MeshAddresses<'_>) -> u64 {
    let mut hasher = DefaultHasher::new();
    snapshot.hash(&mut hasher);
    for address in addresses.of_meshed_services() {
        ("service", address).hash(&mut hasher);
    }
    for address in addresses.of_meshed_pods() {
        ("pod", address).hash(&mut hasher);
    }
    hasher.finish()
}

impl Capture {
    /// For the cluster's answer to a name of which the plane has said nothing.
    pub(super) fn withholds(&self, service: &str, answer: &Message) -> bool {
        let addresses =
            Vec::from_iter(answer.answers.iter().filter_map(|record| record.data.ip_addr()));
        if addresses.is_empty() {
            return false;
        }
        let view = self.view.load_full();
        if let Some(view) = view.as_ref().filter(|view| view.is_unknown(service)) {
            // A dial of an address that the Service had when it was last listed is still meshed.
            return !addresses.iter().all(|address| view.is_address_of(service, *address));
        }
        self.snapshot.read().map_or(view.is_none(), |mesh| mesh.withholds(answer))
    }

    fn folder(&self) -> PathBuf {
        self.config.state_dir.join(pod::TAKEOVER_FOLDER)
    }
}
