//! Follows the plane's view of the mesh.

mod watch;

use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use borough_api::v1::{TrustedDomain, TrustedDomains};
use borough_config::{Namespace, TrustDomain};
use borough_pki::{CertificateDer, Fingerprint, RootSet, Trust, VerifiedRoots, tls::Keyring};
use tonic::transport::Channel;

pub(crate) use self::watch::MAX_MESSAGE_BYTES;
use self::watch::Watch;
use super::{DISOWNED, Failure, Handles, Plane, Shared, svids};
use crate::view::{Received, domains};

/// The view in use stays until a stream has brought a whole one.
pub(super) async fn follow(
    channel: Channel,
    received: &mut Received,
    verified_by: &VerifiedRoots,
    shared: &Shared,
    handles: Handles<'_>,
) -> Result<Infallible, Failure> {
    let has_view = handles.view.load().is_some();
    let mut watch = Watch::open(channel, received.catalog(), has_view).await?;
    tracing::info!("connected to the plane");
    let mut new_trust = None;
    loop {
        let update = watch.next(received).await?;
        let is_synced = update.synced;
        let has_left = update.left;
        new_trust = received.apply(update).or(new_trust);
        if !is_synced && !has_left {
            continue;
        }
        let mut needs_review = match new_trust.take() {
            Some(trusted) => update_trust(&trusted, verified_by, shared, handles.keyring)?,
            None => false,
        };
        if is_synced {
            let before = handles.view.load_full().unwrap_or_default();
            let view = received.next_view(&before, &handles.keyring.trust.load());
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
        svids::follow(handles, has_left);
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
