//! Follows the plane's view of the mesh.

use std::{convert::Infallible, sync::Arc};

use borough_api::v1::{
    TrustedDomains, WatchRequest, discovery_service_client::DiscoveryServiceClient,
};
use borough_config::Namespace;
use borough_pki::{CertificateDer, Trust};
use tonic::transport::Channel;

use super::Failure;
use crate::{Mesh, View, capture::Capture};

const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// Each stream starts from nothing, and the view in use stays until the new one is whole.
pub(super) async fn follow(
    channel: Channel,
    mesh: &Mesh,
    capture: &Capture,
) -> Result<Infallible, Failure> {
    let mut client =
        DiscoveryServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let mut updates = client.watch(WatchRequest {}).await?.into_inner();
    tracing::info!("connected to the plane");
    let (mut view, mut new_trust) = (View::default(), None);
    loop {
        let update = updates.message().await?.ok_or("the plane ended discovery")?;
        if let Some(mut domains) = update.trust {
            view.unknown_namespaces = std::mem::take(&mut domains.unknown_namespaces);
            new_trust = Some(trust(domains)?);
        }
        if let Some(pod) = update.pod {
            view.pod = pod;
        }
        update.services.into_iter().for_each(|change| view.catalog.apply(change));
        if !update.synced && !update.left {
            continue;
        }
        let new_trust = new_trust.take().filter(|trust| *trust != **mesh.keyring.trust.load());
        let mut is_news =
            new_trust.map(|trust| mesh.keyring.trust.store(Arc::new(trust))).is_some();
        if update.synced {
            let before = mesh.view.load_full().unwrap_or_default();
            let view = Arc::new(view.clone().with_last_known(&before));
            is_news |= before.pod != view.pod;
            mesh.view.store(Some(view.clone()));
            capture.follow(&view);
        }
        if is_news {
            mesh.review_admissions();
        }
    }
}

fn trust(trusted: TrustedDomains) -> Result<Trust, Failure> {
    trusted.peers.into_iter().chain(trusted.domains).try_fold(Trust::default(), |trust, domain| {
        let roots: Vec<CertificateDer<'_>> = domain.roots.into_iter().map(Into::into).collect();
        let namespaces: Vec<Namespace> =
            domain.namespaces.iter().map(|name| name.parse()).collect::<Result<_, _>>()?;
        Ok(trust.with_domain(domain.name.parse()?, &roots, namespaces)?)
    })
}
