//! Follows the plane's view of the mesh.

use std::{convert::Infallible, sync::Arc};

use borough_api::v1::{
    Endpoint, TrustedDomain, TrustedDomains, WatchRequest,
    discovery_service_client::DiscoveryServiceClient,
};
use borough_config::{Namespace, TrustDomain};
use borough_pki::{CertificateDer, Fingerprint, RootSet, Trust, VerifiedRoots};
use tokio::sync::watch;
use tonic::transport::Channel;

use super::{DISOWNED, Failure, Plane};
use crate::{Mesh, View, capture::Capture};

const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// Each stream starts from nothing, and the view in use stays until the new one is whole.
pub(super) async fn follow(
    channel: Channel,
    plane: &watch::Sender<Plane>,
    grounds: &VerifiedRoots,
    mesh: &Mesh,
    capture: &Capture,
) -> Result<Infallible, Failure> {
    let mut client =
        DiscoveryServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let mut updates = client.watch(WatchRequest {}).await?.into_inner();
    tracing::info!("connected to the plane");
    let (mut view, mut new_trust, mut has_revocations) = (View::default(), None, false);
    loop {
        let update = updates.message().await?.ok_or("the plane ended discovery")?;
        if let Some(mut trusted) = update.trust {
            view.unknown_namespaces = std::mem::take(&mut trusted.unknown_namespaces);
            has_revocations = domains(&trusted).any(|domain| !domain.revoked.is_empty());
            new_trust = Some(trusted);
        }
        if let Some(pod) = update.pod {
            view.pod = pod;
        }
        update.services.into_iter().for_each(|change| view.catalog.apply(change));
        if !update.synced && !update.left {
            continue;
        }
        let mut is_news =
            new_trust.take().map_or(Ok(false), |it| take_trust(it, plane, grounds, mesh))?;
        if update.synced {
            let before = mesh.view.load_full().unwrap_or_default();
            let mut view = view.clone().with_last_known(&before);
            if has_revocations {
                drop_revoked(&mut view, &mesh.keyring.trust.load());
            }
            view.pod.policy.iter().for_each(|policy| mesh.guards.brief(policy));
            is_news |= before.pod != view.pod;
            let view = Arc::new(view);
            mesh.view.store(Some(view.clone()));
            capture.follow(&view);
        }
        if is_news {
            mesh.review_admissions();
        }
    }
}

/// Says whether it differs from the trust until now.
fn take_trust(
    trusted: TrustedDomains,
    plane: &watch::Sender<Plane>,
    grounds: &VerifiedRoots,
    mesh: &Mesh,
) -> Result<bool, Failure> {
    let trust = domains(&trusted).try_fold(Trust::default(), with_domain)?;
    let own = trusted.domains.first().ok_or("the plane named no roots of its own")?;
    let roots = RootSet {
        roots: roots_of(own),
        sequence: trusted.roots_sequence,
        lineage: own.lineage.clone(),
    };
    let mut next = Plane { signing_root: trusted.signing_root.clone(), ..plane.borrow().clone() };
    if !next.anchoring.update_from_plane(roots, grounds) {
        return Err(DISOWNED.into());
    }
    plane.send_replace(next);

    let is_news = trust != **mesh.keyring.trust.load();
    if is_news {
        mesh.keyring.trust.store(Arc::new(trust));
    }
    let held = domains(&trusted).flat_map(|domain| &domain.roots);
    mesh.held.lock().roots = held.map(|root| Fingerprint::of(root).to_string()).collect();
    Ok(is_news)
}

/// The plane's own comes last, so that no peer's can replace it.
fn domains(trusted: &TrustedDomains) -> impl Iterator<Item = &TrustedDomain> {
    trusted.peers.iter().chain(&trusted.domains)
}

fn with_domain(trust: Trust, domain: &TrustedDomain) -> Result<Trust, Failure> {
    let name: TrustDomain = domain.name.parse()?;
    let namespaces: Vec<Namespace> =
        domain.namespaces.iter().map(|it| it.parse()).collect::<Result<_, _>>()?;
    let revoked = domain.revoked.iter().map(|it| it.parse()).collect::<Result<_, _>>()?;
    let trust = trust.with_domain(name.clone(), &roots_of(domain), namespaces)?;
    Ok(trust.with_lineage(&name, &domain.lineage).with_revoked(&name, revoked))
}

fn roots_of(domain: &TrustedDomain) -> Vec<CertificateDer<'static>> {
    domain.roots.iter().map(|root| root.clone().into()).collect()
}

/// A dial of one would be refused, and would use up an attempt.
fn drop_revoked(view: &mut View, trust: &Trust) {
    let is_revoked = |endpoint: &Endpoint| {
        let (id, uid) = (endpoint.spiffe_id.parse(), endpoint.pod_uid.parse().ok());
        id.is_ok_and(|id| trust.revocation_of(&id, uid.as_ref()).is_some())
    };
    for service in view.catalog.0.values_mut().filter(|it| it.endpoints.values().any(is_revoked)) {
        Arc::make_mut(service).endpoints.retain(|_, endpoint| !is_revoked(endpoint));
    }
}
