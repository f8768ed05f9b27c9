//! Streams the directory to a proxy.
//!
//! Each stream remembers what it last sent and sends the difference, so a slow proxy gets fewer,
//! larger changes and never a queue.

use std::sync::Arc;

use borough_api::{
    catalog::Catalog,
    v1::{
        LocalPod, TrustedDomain, TrustedDomains, WatchRequest, WatchResponse,
        discovery_service_server::DiscoveryService,
    },
};
use borough_config::Namespace;
use borough_pki::Verified;
use tonic::{Request, Response, Status};

use super::{
    Attested, Out, Stream,
    attest::{Dismissal, certified, still_holds},
    if_changed, respond, send,
};
use crate::{Plane, directory::Directory};

#[derive(Clone)]
pub(super) struct Discovery(pub(super) Arc<Plane>);

#[derive(Default)]
struct Sent {
    trust: Option<TrustedDomains>,
    pod: Option<LocalPod>,
    catalog: Catalog,
}

#[tonic::async_trait]
impl DiscoveryService for Discovery {
    type WatchStream = Stream<WatchResponse>;

    async fn watch(
        &self,
        request: Request<WatchRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let (discovery, directory) = (self.clone(), self.0.directory());
        if let Some(dismissal) = Attested::dismissal_of_caller(&request, &directory) {
            return Ok(respond(async move |out| dismiss(dismissal, &directory, &out).await));
        }
        let (pod, caller) =
            (Attested::by_certificate(&request, &directory)?, certified(&request)?.clone());
        self.0.audit.saw_certificate(pod.uid(), caller.peer.not_after);
        Ok(respond(async move |out| discovery.stream(pod, &caller, &out).await))
    }
}

impl Discovery {
    async fn stream(
        &self,
        pod: Attested,
        caller: &Verified,
        out: &Out<WatchResponse>,
    ) -> Result<(), Status> {
        let (mut sent, mut directories) = (Sent::default(), self.0.directory.subscribe());
        loop {
            let directory = directories.borrow_and_update().clone();
            let disowned = still_holds(caller, &self.0)
                .err()
                .map(|status| Dismissal { status, left_with: None });
            if let Some(dismissal) = disowned.or_else(|| pod.dismissal(&directory)) {
                return dismiss(dismissal, &directory, out).await;
            }
            let entry = pod.pod(&directory)?;
            let messages = sent.advance(
                trust(&directory),
                directory.local_pod(entry),
                &directory.catalog_for(entry),
            );
            for message in messages {
                send(out, message).await?;
            }
            drop(directory);
            let _ = directories.changed().await;
        }
    }
}

/// A proxy that hears no more would go on accepting all that it was last told to.
async fn dismiss(
    dismissal: Dismissal,
    directory: &Directory,
    out: &Out<WatchResponse>,
) -> Result<(), Status> {
    let trust = Some(own_trust(directory, &dismissal.left_with));
    send(out, WatchResponse { trust, left: true, ..WatchResponse::default() }).await?;
    Err(dismissal.status)
}

fn trust(directory: &Directory) -> TrustedDomains {
    TrustedDomains {
        peers: directory
            .peers()
            .filter_map(|(_, peer, _)| directory.trusted_domain(peer))
            .collect(),
        unknown_namespaces: directory.unknown_namespaces().map(ToString::to_string).collect(),
        ..own_trust(directory, directory.namespaces())
    }
}

fn own_trust<'a>(
    directory: &Directory,
    namespaces: impl IntoIterator<Item = &'a Namespace>,
) -> TrustedDomains {
    let ca = &directory.ca;
    let domain = TrustedDomain {
        name: directory.trust_domain.to_string(),
        roots: ca.roots.roots.iter().map(|root| root.to_vec()).collect(),
        namespaces: namespaces.into_iter().map(ToString::to_string).collect(),
        lineage: ca.roots.lineage.clone(),
        revoked: ca.revoked.iter().map(ToString::to_string).collect(),
    };
    TrustedDomains {
        domains: vec![domain],
        signing_root: ca.signing_root.clone(),
        roots_sequence: ca.roots.sequence,
        ..TrustedDomains::default()
    }
}

impl Sent {
    /// The messages that bring the proxy to this state. None, if it is there.
    fn advance(
        &mut self,
        trust: TrustedDomains,
        pod: LocalPod,
        catalog: &Catalog,
    ) -> Vec<WatchResponse> {
        let groups = self.catalog.advance_to(catalog).into_iter();
        let mut messages: Vec<_> =
            groups.map(|services| WatchResponse { services, ..WatchResponse::default() }).collect();

        let mut last = messages.pop().unwrap_or_default();
        last.trust = if_changed(&mut self.trust, trust);
        last.pod = if_changed(&mut self.pod, pod);
        if last != WatchResponse::default() {
            messages.push(WatchResponse { synced: true, ..last });
        }
        messages
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::directory::fixtures::*;

    #[test]
    fn the_first_state_comes_in_parts_and_later_only_what_changed() {
        let catalog = |count| {
            let services = (0..count).map(|index| service(&format!("s{index:062}"))).collect();
            directory(vec![], services, vec![]).catalog
        };
        let mut sent = Sent::default();
        let mut advance =
            |count| sent.advance(TrustedDomains::default(), LocalPod::default(), &catalog(count));

        let shape: Vec<_> = advance(900).iter().map(|m| (m.trust.is_some(), m.synced)).collect();
        assert_eq!(shape, [(false, false), (true, true)]);
        assert_eq!(advance(900), []);

        let [change] = &advance(901)[..] else { panic!("one message") };
        assert_eq!((change.services.len(), &change.trust, &change.pod), (1, &None, &None));
    }
}
