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
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::Attested;
use crate::{
    ca::Ca,
    directory::{self, Directory},
};

const SERVICES_PER_MESSAGE: usize = 64;

#[derive(Clone)]
pub(super) struct Discovery {
    pub(super) ca: Arc<Ca>,
    pub(super) directory: directory::Current,
}

#[derive(Default)]
struct Sent {
    trust: Option<TrustedDomains>,
    pod: Option<LocalPod>,
    catalog: Catalog,
}

#[tonic::async_trait]
impl DiscoveryService for Discovery {
    type WatchStream = ReceiverStream<Result<WatchResponse, Status>>;

    async fn watch(
        &self,
        request: Request<WatchRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let pod = Attested::by_certificate(&request, &self.directory.borrow())?;
        let (out, stream) = mpsc::channel(1);
        let discovery = self.clone();
        tokio::spawn(async move {
            if let Err(status) = discovery.stream(pod, &out).await {
                let _ = out.send(Err(status)).await;
            }
        });
        Ok(Response::new(ReceiverStream::new(stream)))
    }
}

impl Discovery {
    async fn stream(
        mut self,
        pod: Attested,
        out: &mpsc::Sender<Result<WatchResponse, Status>>,
    ) -> Result<(), Status> {
        let mut sent = Sent::default();
        loop {
            let directory = self.directory.borrow_and_update().clone();
            let local = &pod.pod(&directory)?.local;
            for message in sent.advance(self.trust(&directory), local, &directory.catalog) {
                if out.send(Ok(message)).await.is_err() {
                    return Ok(());
                }
            }
            tokio::select! {
                changed = self.directory.changed() => changed.map_err(|_| Status::unavailable("the plane is stopping"))?,
                () = out.closed() => return Ok(()),
            }
        }
    }

    fn trust(&self, directory: &Directory) -> TrustedDomains {
        let domain = TrustedDomain {
            name: self.ca.trust_domain().to_string(),
            roots: self.ca.roots().iter().map(|root| root.to_vec()).collect(),
            namespaces: directory.namespaces().map(ToString::to_string).collect(),
        };
        TrustedDomains { domains: vec![domain] }
    }
}

impl Sent {
    /// The messages that bring the proxy to this state. None, if it is there.
    fn advance(
        &mut self,
        trust: TrustedDomains,
        pod: &LocalPod,
        catalog: &Catalog,
    ) -> Vec<WatchResponse> {
        let changes = catalog.changes_since(&self.catalog);
        self.catalog = catalog.clone();
        let mut messages: Vec<_> = changes
            .chunks(SERVICES_PER_MESSAGE)
            .map(|services| WatchResponse {
                services: services.to_vec(),
                ..WatchResponse::default()
            })
            .collect();

        let mut last = messages.pop().unwrap_or_default();
        last.trust = replace_if_different(&mut self.trust, &trust);
        last.pod = replace_if_different(&mut self.pod, pod);
        if last != WatchResponse::default() {
            messages.push(WatchResponse { synced: true, ..last });
        }
        messages
    }
}

fn replace_if_different<T: Clone + PartialEq>(sent: &mut Option<T>, now: &T) -> Option<T> {
    (sent.as_ref() != Some(now)).then(|| sent.insert(now.clone()).clone())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::directory::fixtures::*;

    #[test]
    fn the_first_state_comes_in_parts_and_later_only_what_changed() {
        let catalog = |count| {
            let services = (0..count).map(|index| service(&format!("s{index}"))).collect();
            directory(vec![], services, vec![]).catalog
        };
        let mut sent = Sent::default();
        let mut advance =
            |count| sent.advance(TrustedDomains::default(), &LocalPod::default(), &catalog(count));

        let first = advance(100);
        let shape: Vec<_> =
            first.iter().map(|m| (m.services.len(), m.trust.is_some(), m.synced)).collect();
        assert_eq!(shape, [(64, false, false), (36, true, true)]);
        assert_eq!(advance(100), []);

        let [change] = &advance(101)[..] else { panic!("one message") };
        assert_eq!((change.services.len(), &change.trust, &change.pod), (1, &None, &None));
    }
}
