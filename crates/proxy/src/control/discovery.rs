//! Follows the plane's view of the mesh.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use borough_api::v1::{
    Endpoint, TrustedDomain, TrustedDomains, WatchRequest,
    discovery_service_client::DiscoveryServiceClient,
};
use borough_config::{Capabilities, Namespace, TrustDomain};
use borough_pki::{CertificateDer, Fingerprint, RootSet, Trust, VerifiedRoots, tls::Keyring};
use tonic::transport::Channel;

use super::{DISOWNED, Failure, Handles, Plane, Shared, svids};
use crate::view::View;

pub(crate) const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// Each stream starts from nothing, and the view in use stays until the new one is whole.
pub(super) async fn follow(
    channel: Channel,
    verified_by: &VerifiedRoots,
    shared: &Shared,
    handles: Handles<'_>,
) -> Result<Infallible, Failure> {
    let mut client =
        DiscoveryServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let has_view = handles.view.load().is_some();
    let request = WatchRequest { capabilities: Capabilities::all().names(), has_view };
    let mut updates = client.watch(request).await?.into_inner();
    tracing::info!("connected to the plane");
    let mut view = View::default();
    let mut new_trust = None;
    let mut has_revocations = false;
    loop {
        let update = updates.message().await?.ok_or("the plane ended discovery")?;
        if let Some(mut trusted) = update.trust {
            view.unknown_namespaces = std::mem::take(&mut trusted.unknown_namespaces);
            view.unknown_routes = std::mem::take(&mut trusted.unknown_routes);
            has_revocations = domains(&trusted).any(|domain| !domain.revoked.is_empty());
            new_trust = Some(trusted);
        }
        if let Some(pod) = update.pod {
            view.pod = pod;
        }
        if let Some(gateway) = update.gateway {
            view.gateway = Arc::new(gateway);
        }
        for change in update.services {
            view.catalog.apply(change);
        }
        if !update.synced && !update.left {
            continue;
        }
        let mut needs_review = match new_trust.take() {
            Some(trusted) => update_trust(&trusted, verified_by, shared, handles.keyring)?,
            None => false,
        };
        if update.synced {
            let before = handles.view.load_full().unwrap_or_default();
            let mut view = view.clone().with_last_known(&before);
            view.keep_unknown_routes(&before);
            if has_revocations {
                drop_revoked(&mut view, &handles.keyring.trust.load());
            }
            if let Some(policy) = &view.pod.policy {
                handles.authorizer.update(policy);
            }
            if !view.pod.has_unknown_tracing {
                handles.metrics.tracer.configure(view.pod.tracing.as_deref());
            }
            if let Some(egress) = &view.pod.egress {
                handles.capture.egress.update(egress);
            }
            needs_review |= before.pod != view.pod;
            let view = Arc::new(view);
            handles.view.store(Some(view.clone()));
            handles.capture.follow(&view);
            if let Some(outage) = &before.outage {
                outage.end();
            }
        }
        svids::follow(handles, update.left);
        if needs_review {
            handles.admissions.review();
        }
    }
}

/// Returns whether the keyring's trust has changed.
pub(super) fn update_trust(
    trusted: &TrustedDomains,
    verified_by: &VerifiedRoots,
    shared: &Shared,
    keyring: &Keyring,
) -> Result<bool, Failure> {
    let trust = domains(trusted).try_fold(Trust::default(), with_domain)?;
    let own = trusted.domains.first().ok_or("the plane named no roots of its own")?;
    let roots = RootSet {
        roots: roots_of(own),
        sequence: trusted.roots_sequence,
        lineage: own.lineage.clone(),
    };
    let mut next =
        Plane { signing_root: trusted.signing_root.clone(), ..shared.plane.borrow().clone() };
    if !next.anchors.update_from_plane(roots, verified_by) {
        return Err(DISOWNED.into());
    }
    shared.plane.send_replace(next);

    let has_changed = trust != **keyring.trust.load();
    if has_changed {
        keyring.trust.store(Arc::new(trust));
    }
    let held = domains(trusted).flat_map(|domain| &domain.roots);
    shared.trust_report.lock().roots = held.map(|root| Fingerprint::of(root).to_string()).collect();
    Ok(has_changed)
}

/// The plane's own domain comes last here, so that no peer's of the same name can replace it.
#[expect(deprecated, reason = "a plane that has not been upgraded yet still sends `peers`")]
pub(crate) fn domains(trusted: &TrustedDomains) -> impl Iterator<Item = &TrustedDomain> {
    trusted.peers.iter().chain(trusted.domains.iter().rev())
}

pub(crate) fn with_domain(trust: Trust, domain: &TrustedDomain) -> Result<Trust, Failure> {
    let name: TrustDomain = domain.name.parse()?;
    let namespaces: Vec<Namespace> =
        domain.namespaces.iter().map(|name| name.parse()).collect::<Result<_, _>>()?;
    let revoked = domain.revoked.iter().map(|entry| entry.parse()).collect::<Result<_, _>>()?;
    let mut epochs = BTreeMap::new();
    for (namespace, epoch) in &domain.epochs {
        epochs.insert(namespace.parse()?, epoch.parse()?);
    }
    let trust = trust.with_domain(name.clone(), &roots_of(domain), namespaces)?;
    Ok(trust
        .with_lineage(&name, &domain.lineage)
        .with_revoked(&name, revoked)
        .with_epochs(&name, epochs))
}

fn roots_of(domain: &TrustedDomain) -> Vec<CertificateDer<'static>> {
    domain.roots.iter().map(|root| root.clone().into()).collect()
}

/// The handshake with a revoked endpoint would fail, and waste one of a connection's attempts.
pub(crate) fn drop_revoked(view: &mut View, trust: &Trust) {
    let is_revoked = |endpoint: &Endpoint| {
        let uid = endpoint.pod_uid.parse().ok();
        endpoint.spiffe_id.parse().is_ok_and(|id| trust.revocation_of(&id, uid.as_ref()).is_some())
    };
    for service in
        view.catalog.0.values_mut().filter(|service| service.endpoints.values().any(is_revoked))
    {
        Arc::make_mut(service).endpoints.retain(|_, endpoint| !is_revoked(endpoint));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[expect(deprecated, reason = "it is what an older plane sends")]
    fn peers_are_trusted_in_either_list_and_the_planes_own_domain_is_applied_last() {
        let named = |name: &str| TrustedDomain { name: name.into(), ..TrustedDomain::default() };
        let current =
            TrustedDomains { domains: vec![named("own"), named("peer")], ..Default::default() };
        let older = TrustedDomains {
            domains: vec![named("own")],
            peers: vec![named("peer")],
            ..Default::default()
        };
        for trusted in [current, older] {
            assert_eq!(
                Vec::from_iter(domains(&trusted).map(|domain| &domain.name)),
                ["peer", "own"]
            );
        }
    }
}
