//! Streams the directory to a proxy.
//!
//! Each stream remembers what it last sent and sends the difference, so a slow proxy gets fewer,
//! larger changes and never a queue. The directory decides when a stream wakes.

mod connect;
mod egress;
mod policy;
mod snapshot;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc};

use axum::{Router, body::Body, extract::State, routing::post};
use borough_api::{
    catalog::{Catalog, digest::StateDigest},
    v1::{LocalPod, OwnGateway, TrustedDomain, TrustedDomains, WatchRequest, WatchResponse},
};
use borough_config::{Capabilities, Capability, Namespace, RENEW_NOW};
use borough_pki::{Verified, tls::Keyring};
use bytes::Bytes;
use parking_lot::Mutex;
use tonic::{Request, Response, Status};

use self::{
    egress::SelectedEgress,
    policy::Selected,
    snapshot::{CatalogSnapshot, KnownParts},
};
use super::{Out, Stream, flow_control::Transfers, if_changed, respond, send, wire};
use crate::{
    attest::{Attested, Eviction, check_root_is_trusted},
    audit::Audit,
    directory::{ConsumerRoutes, Directory, DirectoryReader, Interest, PodEntry, epochs_as_sent},
    freshness::{Caller, Freshness},
    grpc::client_certificate,
    scheduler::Limit,
};

const WATCH: &str = "/borough.v1.DiscoveryService/Watch";
/// Messages that are no larger than this together are sent in one write.
const MAX_JOINED_BYTES: usize = 4096;

pub(crate) struct DiscoveryApi {
    keyring: Arc<Keyring>,
    audit: Arc<Audit>,
    directory: DirectoryReader,
    freshness: Arc<Freshness>,
    latest: Mutex<Arc<SharedView>>,
    known_parts: KnownParts,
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
    catalog: Arc<CatalogSnapshot>,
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
        let known_parts = KnownParts::default();
        let latest = Mutex::new(SharedView::of(directory.current(), None, &known_parts));
        let transfers = Transfers::new(Limit::Discovery);
        Self { keyring, audit, directory, freshness, latest, known_parts, transfers }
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
        let kind = if request.has_view { Caller::WithView } else { Caller::InNeed };
        Ok(respond(async move |out| {
            self.freshness.while_serving(kind, self.stream(pod, &caller, request, &out)).await
        }))
    }

    async fn stream(
        &self,
        pod: Attested,
        caller: &Verified,
        request: WatchRequest,
        out: &Out<Bytes>,
    ) -> Result<(), Status> {
        let WatchRequest { capabilities: names, held_digests, in_use, .. } = request;
        let capabilities = Capabilities::of_proxy(&names);
        drop(names);
        let member = &pod.account().namespace;
        let interest =
            in_use.map_or(Interest::Everything, |used| Interest::Services(used.key_hashes));
        let subscription = self.directory.subscribe_pod(member, pod.uid(), interest);
        let mut sent = Sent::default();
        let well_formed = held_digests.into_iter().filter_map(|digest| digest.try_into().ok());
        let mut held_digests = Some(Vec::<StateDigest>::from_iter(well_formed));
        loop {
            let held = held_digests.take();
            let is_first = held.is_some();
            // A stream that stalls keeps its messages in memory, and the catalog that they lead to.
            let update = async {
                let view = self.shared_view();
                let disowned = check_root_is_trusted(caller, &self.keyring)
                    .err()
                    .map(|error| Eviction { error, left_with: None, should_renew: false });
                if let Some(eviction) = disowned.or_else(|| pod.eviction(&view.directory)) {
                    return evict(eviction, &view.directory, out).await;
                }
                let entry = pod.pod(&view.directory)?;
                let mut messages =
                    Vec::from_iter(held.and_then(|held| self.resume(&mut sent, &held)));
                messages.extend(view.advance_proxy(&mut sent, entry, capabilities));
                drop(view);
                send_all(out, messages).await
            };
            // The boxes keep the timers out of the state of the many streams that are idle.
            if is_first {
                Box::pin(self.transfers.large(member, update)).await?;
            } else {
                Box::pin(self.transfers.small(member, update)).await?;
            }
            subscription.changed().await;
        }
    }

    /// Starts a stream from what its proxy holds. Returns the message that says so, if any of it is known.
    fn resume(&self, sent: &mut Sent, held_digests: &[StateDigest]) -> Option<Bytes> {
        sent.catalog = Arc::new(self.known_parts.held_by(held_digests));
        let kept = Some(sent.catalog.digests()).filter(|kept| !kept.is_empty())?;
        let kept_digests = kept.into_iter().map(Vec::from).collect();
        Some(wire::framed(&WatchResponse { kept_digests, ..WatchResponse::default() }))
    }

    /// The directory is read under the lock, so that no thread can put an older one back.
    fn shared_view(&self) -> Arc<SharedView> {
        let mut latest = self.latest.lock();
        let directory = self.directory.current();
        if !Arc::ptr_eq(&latest.directory, &directory) {
            *latest = SharedView::of(directory, Some(&latest), &self.known_parts);
        }
        latest.clone()
    }
}

impl SharedView {
    fn of(directory: Arc<Directory>, before: Option<&Self>, known: &KnownParts) -> Arc<Self> {
        let catalog_before = before.map(|view| view.catalog.clone()).unwrap_or_default();
        let catalog = CatalogSnapshot::of(directory.catalog_for_proxies(), &catalog_before, known);
        let direct_catalog = if directory.gateway_peers().next().is_some() {
            let direct = without_gateways(directory.catalog_for_proxies());
            CatalogSnapshot::of(direct, &catalog, known)
        } else {
            catalog.clone()
        };
        // While it keeps its `Arc`, no stream has to compare it.
        let trust = trust(&directory);
        let same_trust = before.map(|view| view.trust.clone()).filter(|known| **known == trust);
        Arc::new(Self {
            trust: same_trust.unwrap_or_else(|| Arc::new(trust)),
            catalog,
            direct_catalog,
            gateway: directory.own_gateway().map(Arc::new),
            directory,
        })
    }

    fn advance_proxy(
        &self,
        sent: &mut Sent,
        entry: &PodEntry,
        capabilities: Capabilities,
    ) -> Vec<Bytes> {
        let pod = self.pod_if_changed(sent, entry, capabilities);
        self.advance(sent, pod, capabilities.contains(Capability::Gateway))
    }

    /// The messages that bring a proxy to this state, with `pod` if that is news. There are none if it is
    /// up to date.
    fn advance(&self, sent: &mut Sent, pod: Option<LocalPod>, uses_gateway: bool) -> Vec<Bytes> {
        let catalog = if uses_gateway { &self.catalog } else { &self.direct_catalog };
        let mut messages = catalog.since(&sent.catalog);
        sent.catalog = catalog.clone();
        let gateway = self.gateway.clone().filter(|_| uses_gateway);
        let gateway = gateway.and_then(|gateway| if_changed(&mut sent.gateway, gateway));
        let sent_trust = sent.trust.replace(self.trust.clone());
        let has_trust =
            sent_trust.is_some_and(|sent| Arc::ptr_eq(&sent, &self.trust) || sent == self.trust);
        let last = WatchResponse {
            gateway: gateway.map(Arc::unwrap_or_clone),
            trust: (!has_trust).then(|| TrustedDomains::clone(&self.trust)),
            pod,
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

async fn send_all(out: &Out<Bytes>, mut messages: Vec<Bytes>) -> Result<(), Status> {
    if messages.len() > 1 && messages.iter().map(Bytes::len).sum::<usize>() <= MAX_JOINED_BYTES {
        messages = vec![messages.concat().into()];
    }
    for message in messages {
        send(out, message).await?;
    }
    Ok(())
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
