//! Follows the plane's view of the mesh, for a session.

use std::sync::Arc;

use borough_api::v1::{
    WatchRequest, WatchResponse, discovery_service_client::DiscoveryServiceClient,
};
use borough_pki::Trust;
use parking_lot::Mutex;
use tokio::sync::watch;
use tonic::{Status, Streaming, transport::Channel};

use super::names::Names;
use crate::{
    control::discovery::{MAX_MESSAGE_BYTES, with_domain},
    outbound::Outbound,
    view::{Received, domains},
};

pub(super) struct Views {
    updates: Streaming<WatchResponse>,
    received: Received,
    trust: Trust,
    signing_root: watch::Sender<String>,
}

impl Views {
    pub(super) async fn watch(channel: Channel) -> Result<Self, Status> {
        let mut client =
            DiscoveryServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok(Self {
            updates: client.watch(WatchRequest::default()).await?.into_inner(),
            received: Received::default(),
            trust: Trust::default(),
            signing_root: watch::Sender::default(),
        })
    }

    /// The fingerprint of the root that the plane signs under.
    pub(super) fn signing_root(&self) -> watch::Receiver<String> {
        self.signing_root.subscribe()
    }

    /// Waits for the next whole view, and puts it into use.
    pub(super) async fn apply_next(
        &mut self,
        outbound: &Outbound,
        names: &Mutex<Names>,
    ) -> Result<(), Status> {
        while !self.read_update().await? {}
        let before = outbound.view.load_full().unwrap_or_default();
        let mut view = self.received.next_view(&before, &self.trust);
        // The plane splices to proxies only, so a pod with none is out of a session's reach.
        view.catalog.retain_endpoints(&before.catalog, |endpoint| !endpoint.spiffe_id.is_empty());
        if self.trust != **outbound.keyring.trust.load() {
            outbound.keyring.trust.store(Arc::new(self.trust.clone()));
            outbound.admissions.review();
        }
        let view = Arc::new(view);
        outbound.view.store(Some(view.clone()));
        let written = names.lock().follow(&view.catalog);
        written.map_err(|error| Status::internal(format!("cannot write the names down: {error}")))
    }

    /// Returns whether the view is now whole.
    async fn read_update(&mut self) -> Result<bool, Status> {
        let update = self.updates.message().await?;
        let update = update.ok_or_else(|| Status::unavailable("the plane ended the session"))?;
        let is_synced = update.synced;
        if let Some(trusted) = self.received.apply(update) {
            let trust = domains(&trusted).try_fold(Trust::default(), with_domain);
            self.trust = trust.map_err(|error| Status::internal(error.to_string()))?;
            self.signing_root.send_replace(trusted.signing_root);
        }
        Ok(is_synced)
    }
}
