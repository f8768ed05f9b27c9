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
use tonic::{Request, Response, Status};

use super::{
    Attested, Out, Stream,
    attest::{certified, not_a_member},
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
        if let Some(namespace) = Attested::former_member(&request, &directory) {
            return Ok(respond(async move |out| discovery.dismiss(&namespace, &out).await));
        }
        let pod = Attested::by_certificate(&request, &directory)?;
        self.0.audit.saw_certificate(&pod, certified(&request)?.peer.not_after);
        Ok(respond(async move |out| discovery.stream(pod, &out).await))
    }
}

impl Discovery {
    async fn stream(&self, pod: Attested, out: &Out<WatchResponse>) -> Result<(), Status> {
        let (mut sent, mut directories) = (Sent::default(), self.0.directory.subscribe());
        let namespace = &pod.account().namespace;
        loop {
            let directory = directories.borrow_and_update().clone();
            if directory.member(namespace).is_none() {
                return self.dismiss(namespace, out).await;
            }
            let local = directory.local_pod(pod.pod(&directory)?);
            for message in sent.advance(self.trust(&directory), local, &directory.catalog) {
                send(out, message).await?;
            }
            drop(directory);
            let _ = directories.changed().await;
        }
    }

    /// A proxy that hears no more would go on accepting all that it was last told to.
    async fn dismiss(&self, namespace: &Namespace, out: &Out<WatchResponse>) -> Result<(), Status> {
        let trust =
            TrustedDomains { domains: vec![self.own_domain([namespace])], ..Default::default() };
        send(out, WatchResponse { trust: Some(trust), left: true, ..WatchResponse::default() })
            .await?;
        Err(not_a_member(namespace))
    }

    fn trust(&self, directory: &Directory) -> TrustedDomains {
        TrustedDomains {
            domains: vec![self.own_domain(directory.namespaces())],
            peers: directory.peers().filter_map(|(_, peer, _)| peer.to_message()).collect(),
            unknown_namespaces: directory.unknown_namespaces().map(ToString::to_string).collect(),
        }
    }

    fn own_domain<'a>(&self, namespaces: impl IntoIterator<Item = &'a Namespace>) -> TrustedDomain {
        TrustedDomain {
            name: self.0.ca.trust_domain().to_string(),
            roots: self.0.ca.roots().iter().map(|root| root.to_vec()).collect(),
            namespaces: namespaces.into_iter().map(ToString::to_string).collect(),
        }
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
