//! Streams the directory to a proxy.
//!
//! Each stream remembers what it last sent and sends the difference, so a slow proxy gets fewer,
//! larger changes and never a queue.

mod connect;
mod egress;
mod policy;
mod snapshot;

use std::{collections::BTreeMap, sync::Arc};

use axum::{Router, body::Body, extract::State, routing::post};
use borough_api::{
    catalog::Catalog,
    v1::{LocalPod, OwnGateway, TrustedDomain, TrustedDomains, WatchResponse},
};
use borough_config::{Capabilities, Capability, Namespace, RENEW_NOW};
use borough_pki::{Verified, tls::Keyring};
use bytes::Bytes;
use parking_lot::Mutex;
use tonic::{Request, Response, Status};

use self::{egress::SelectedEgress, policy::Selected, snapshot::CatalogSnapshot};
use super::{Out, Stream, flow_control::Transfers, if_changed, respond, send, wire};
use crate::{
    attest::{Attested, Eviction, check_root_is_trusted},
    audit::Audit,
    directory::{ConsumerRoutes, Directory, DirectoryReader, PodEntry, epochs_as_sent},
    freshness::{Caller, Freshness},
    grpc::client_certificate,
    scheduler::Limit,
};

const WATCH: &str = "/borough.v1.DiscoveryService/Watch";

pub(crate) struct DiscoveryApi {
    keyring: Arc<Keyring>,
    audit: Arc<Audit>,
    directory: DirectoryReader,
    freshness: Arc<Freshness>,
    latest: Mutex<Arc<SharedView>>,
    transfers: Transfers,
}

/// What is the same for all proxies, worked out once for each directory.
struct SharedView {
    directory: Arc<Directory>,
    trust: Arc<TrustedDomains>,
    catalog: Arc<CatalogSnapshot>,
    /// For the proxies that cannot use a gateway.
    direct_catalog: Arc<CatalogSnapshot>,
    gateway: Option<Arc<OwnGateway>>,
}

/// What one stream has last told its proxy.
#[derive(Default)]
struct Sent {
    trust: Option<Arc<TrustedDomains>>,
    /// Without the Policies' rules, the Egress documents and the routes.
    pod: Option<LocalPod>,
    policies: Option<Selected>,
    egress: Option<SelectedEgress>,
    routes: Option<Arc<ConsumerRoutes>>,
    catalog: Option<Arc<CatalogSnapshot>>,
    gateway: Option<Arc<OwnGateway>>,
}

pub(super) fn route(router: Router, discovery: Arc<DiscoveryApi>) -> Router {
    let watch = async |State(discovery): State<Arc<DiscoveryApi>>,
                       request: hyper::Request<Body>| {
        wire::response(discovery.watch(Request::from_http(request)).await)
    };
    let watch = post(watch).with_state(discovery);
    router.route(WATCH, watch)
}

impl DiscoveryApi {
    pub(crate) fn new(
        keyring: Arc<Keyring>,
        audit: Arc<Audit>,
        directory: DirectoryReader,
        freshness: Arc<Freshness>,
    ) -> Self {
        let latest = Mutex::new(SharedView::of(directory.current()));
        let transfers = Transfers::new(Limit::Discovery);
        Self { keyring, audit, directory, freshness, latest, transfers }
    }

    async fn watch(
        self: Arc<Self>,
        request: Request<Body>,
    ) -> Result<Response<Stream<Bytes>>, Status> {
        let caller = client_certificate(&request)?.clone();
        let directory = self.directory.current();
        if let Some(eviction) = Attested::eviction_of_caller(&caller, &directory) {
            // A replica that is behind would take a namespace that has joined since for a stranger.
            self.freshness.admit(Caller::WithView)?;
            return Ok(respond(async move |out| evict(eviction, &directory, &out).await));
        }
        let pod = Attested::by_certificate(&caller, &directory)?;

        drop(directory);
        self.audit.saw_certificate(pod.uid(), caller.peer.not_after);
        let request = wire::read_request(request.into_inner()).await?;
        let capabilities = Capabilities::of_proxy(&request.capabilities);
        let kind = if request.has_view { Caller::WithView } else { Caller::InNeed };
        Ok(respond(async move |out| {
            self.freshness.while_serving(kind, self.stream(pod, &caller, capabilities, &out)).await
        }))
    }

    async fn stream(
        &self,
        pod: Attested,
        caller: &Verified,
        capabilities: Capabilities,
        out: &Out<Bytes>,
    ) -> Result<(), Status> {
        let mut sent = Sent::default();
        let mut directories = self.directory.subscribe();
        let member = &pod.account().namespace;
        loop {
            let is_first = sent.catalog.is_none();
            // A stream that stalls keeps its messages in memory, and the catalog that they lead to.
            let update = async {
                let directory = directories.borrow_and_update().clone();
                let disowned = check_root_is_trusted(caller, &self.keyring)
                    .err()
                    .map(|error| Eviction { error, left_with: None, should_renew: false });
                if let Some(eviction) = disowned.or_else(|| pod.eviction(&directory)) {
                    return evict(eviction, &directory, out).await;
                }
                let entry = pod.pod(&directory)?;
                let messages = self.shared_view(&directory).advance(&mut sent, entry, capabilities);
                drop(directory);
                for message in messages {
                    send(out, message).await?;
                }
                Ok(())
            };
            // The boxes keep the timers out of the state of the many streams that are idle.
            if is_first {
                Box::pin(self.transfers.large(member, update)).await?;
            } else {
                Box::pin(self.transfers.small(member, update)).await?;
            }
            let _ = directories.changed().await;
        }
    }

    fn shared_view(&self, directory: &Arc<Directory>) -> Arc<SharedView> {
        let mut latest = self.latest.lock();
        if !Arc::ptr_eq(&latest.directory, directory) {
            *latest = SharedView::of(directory.clone());
        }
        latest.clone()
    }
}

impl SharedView {
    fn of(directory: Arc<Directory>) -> Arc<Self> {
        let catalog = CatalogSnapshot::of(directory.catalog_for_proxies());
        let direct_catalog = match directory.gateway_peers().next() {
            Some(_) => CatalogSnapshot::of(without_gateways(directory.catalog_for_proxies())),
            None => catalog.clone(),
        };
        Arc::new(Self {
            trust: Arc::new(trust(&directory)),
            catalog,
            direct_catalog,
            gateway: directory.own_gateway().map(Arc::new),
            directory,
        })
    }

    /// The messages that bring a proxy to this state. There are none if it is up to date.
    fn advance(&self, sent: &mut Sent, entry: &PodEntry, capabilities: Capabilities) -> Vec<Bytes> {
        let uses_gateway = capabilities.contains(Capability::Gateway);
        let catalog = if uses_gateway { &self.catalog } else { &self.direct_catalog };
        let mut messages = catalog.since(sent.catalog.replace(catalog.clone()).as_ref());
        let gateway = self.gateway.clone().filter(|_| uses_gateway);
        let gateway = gateway.and_then(|gateway| if_changed(&mut sent.gateway, gateway));
        let last = WatchResponse {
            gateway: gateway.map(Arc::unwrap_or_clone),
            trust: if_changed(&mut sent.trust, self.trust.clone()).map(Arc::unwrap_or_clone),
            pod: self.pod_if_changed(sent, entry, capabilities),
            ..WatchResponse::default()
        };
        if !messages.is_empty() || last != WatchResponse::default() {
            messages.push(wire::framed(&WatchResponse { synced: true, ..last }));
        }
        messages
    }

    fn pod_if_changed(
        &self,
        sent: &mut Sent,
        entry: &PodEntry,
        capabilities: Capabilities,
    ) -> Option<LocalPod> {
        let selected = Selected::of(entry, &self.directory);
        let routes = self.directory.consumer_routes(&entry.pod.account.namespace);
        if sent.policies != selected || !have_same_tables(sent.routes.as_ref(), routes) {
            sent.pod = None;
        }
        let egress = SelectedEgress::of(entry, &self.directory);
        if sent.egress != egress {
            sent.pod = None;
        }
        sent.egress = egress;
        sent.routes = routes.cloned();
        sent.policies = selected;
        let mut pod = if_changed(&mut sent.pod, self.directory.local_pod(entry))?;
        let policy = pod.policy.zip(sent.policies.as_ref());
        pod.policy = policy.map(|(facts, selected)| selected.encode(facts, capabilities));
        pod.egress = sent.egress.as_ref().map(SelectedEgress::encode);
        pod.consumer_routes =
            routes.map(|routes| routes.compiled.tables.clone()).unwrap_or_default();
        Some(pod)
    }
}

/// The Services stay, so that calls to them fail and do not go in plaintext.
fn without_gateways(mut catalog: Catalog) -> Catalog {
    for service in catalog.0.values_mut() {
        if service.endpoints.values().any(|endpoint| endpoint.via_gateway) {
            Arc::make_mut(service).endpoints.retain(|_, endpoint| !endpoint.via_gateway);
        }
    }
    catalog
}

fn have_same_tables(sent: Option<&Arc<ConsumerRoutes>>, now: Option<&Arc<ConsumerRoutes>>) -> bool {
    match (sent, now) {
        (Some(sent), Some(now)) => {
            Arc::ptr_eq(sent, now) || sent.compiled.tables == now.compiled.tables
        }
        (sent, now) => sent.or(now).is_none_or(|routes| routes.compiled.tables.is_empty()),
    }
}

/// Narrows the proxy's trust before the stream ends. A proxy that just lost its stream would go on
/// accepting every caller that it last trusted.
async fn evict(eviction: Eviction, directory: &Directory, out: &Out<Bytes>) -> Result<(), Status> {
    let left_with = eviction.left_with.as_ref();
    let epoch = left_with.and_then(|(namespace, epoch)| Some((namespace, epoch.as_ref()?)));
    let namespace = left_with.map(|(namespace, _)| namespace);
    let mut trust = own_trust(directory, namespace, epochs_as_sent(epoch));
    if eviction.should_renew {
        trust.signing_root = RENEW_NOW.into();
    }
    let trust = Some(trust);
    send(out, wire::framed(&WatchResponse { trust, left: true, ..WatchResponse::default() }))
        .await?;
    Err(eviction.error.into())
}

fn trust(directory: &Directory) -> TrustedDomains {
    let mut trusted = own_trust(directory, directory.namespaces(), directory.epochs());
    // No peer has the plane's own trust domain, as such a Federation is rejected.
    trusted
        .domains
        .extend(directory.peers().filter_map(|(_, peer, _)| directory.trusted_domain(peer)));
    trusted.unknown_namespaces = directory.unknown_namespaces().map(ToString::to_string).collect();
    trusted.unknown_routes = directory.with_unknown_routes().map(ToString::to_string).collect();
    trusted
}

pub(super) fn own_trust<'a>(
    directory: &Directory,
    namespaces: impl IntoIterator<Item = &'a Namespace>,
    epochs: BTreeMap<String, String>,
) -> TrustedDomains {
    let ca = &directory.ca;
    let domain = TrustedDomain {
        name: directory.trust_domain.to_string(),
        roots: ca.roots.roots.iter().map(|root| root.to_vec()).collect(),
        namespaces: namespaces.into_iter().map(ToString::to_string).collect(),
        lineage: ca.roots.lineage.clone(),
        epochs,
        revoked: ca.revoked.iter().map(ToString::to_string).collect(),
    };
    TrustedDomains {
        domains: vec![domain],
        signing_root: ca.signing_root.clone(),
        roots_sequence: ca.roots.sequence,
        ..TrustedDomains::default()
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::directory::fixtures::*;

    fn shared_view(count: usize) -> Arc<SharedView> {
        let services = (0..count).map(|index| service(&format!("s{index:062}")));
        SharedView::of(Arc::new(directory(vec![pod("lone-0")], services.collect(), vec![])))
    }

    fn advance(shared_view: &SharedView, sent: &mut Sent) -> Vec<Bytes> {
        shared_view.advance(sent, shared_view.directory.pods().next().unwrap(), Capabilities::all())
    }

    #[test]
    fn the_first_state_comes_in_parts_and_later_only_what_changed() {
        let mut sent = Sent::default();
        let first = shared_view(900);
        let mut shapes = |shared_view: &SharedView| -> Vec<_> {
            let messages = advance(shared_view, &mut sent).into_iter();
            let messages = messages.map(|bytes| WatchResponse::decode(&bytes[5..]).unwrap());
            messages
                .map(|response| {
                    (response.services.len().min(2), response.trust.is_some(), response.synced)
                })
                .collect()
        };
        assert_eq!(shapes(&first), [(2, false, false), (2, false, false), (0, true, true)]);
        assert_eq!(shapes(&first), []);

        let mut next = Directory::clone(&first.directory);
        next.catalog = shared_view(901).directory.catalog.clone();
        assert_eq!(shapes(&SharedView::of(Arc::new(next))), [(1, false, false), (0, false, true)]);
    }

    #[test]
    fn proxies_that_are_equally_far_share_their_messages_and_one_that_is_behind_gets_its_own() {
        let [mut one, mut two, mut late]: [Sent; 3] = Default::default();
        let states = [1, 2, 3].map(shared_view);
        advance(&states[0], &mut late);
        for state in &states[1..] {
            assert_eq!(advance(state, &mut one)[0].as_ptr(), advance(state, &mut two)[0].as_ptr());
        }
        let changes = WatchResponse::decode(&advance(&states[2], &mut late)[0][5..]).unwrap();
        assert_eq!(changes.services.len(), 2);
    }

    #[test]
    fn only_a_proxy_that_can_use_a_gateway_hears_of_it_and_of_the_endpoints_behind_one() {
        let shop = directory(vec![pod("web-1"), gateway_pod("g1")], vec![], vec![]);
        let shared_view = SharedView::of(Arc::new(with_east(&shop)));
        let told = |capabilities| {
            let entry = shared_view.directory.pods().next().unwrap();
            let messages = shared_view.advance(&mut Sent::default(), entry, capabilities);
            let decoded = |bytes: &Bytes| WatchResponse::decode(&bytes[5..]).unwrap();
            let services = decoded(&messages[0]).services;
            let api = services.iter().find(|change| change.service == "pay/api@east").unwrap();
            let gateway = decoded(messages.last().unwrap()).gateway;
            (api.put.len(), gateway.map(|gateway| gateway.replicas.len()))
        };
        assert_eq!(told(Capabilities::all()), (1, Some(1)));
        assert_eq!(told(Capabilities::of_proxy(&[])), (0, None));
    }

    #[test]
    fn an_endpoint_is_sent_with_the_zone_of_its_slice() {
        let slices = vec![slice("web", 8080, &[("web-1", true)])];
        let shared_view =
            SharedView::of(Arc::new(directory(vec![pod("web-1")], vec![service("web")], slices)));
        let first =
            WatchResponse::decode(&advance(&shared_view, &mut Sent::default())[0][5..]).unwrap();
        let web = first.services.iter().find(|change| change.service == "shop/web").unwrap();
        assert_eq!(web.put[0].zone, "west-1a");
    }
}
