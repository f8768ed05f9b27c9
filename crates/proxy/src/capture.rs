//! Which of the app's dials are for the mesh, and the names that lead there.
//!
//! A program under the launcher gets real addresses from DNS, since the launcher brings its dials here.
//! Any other gets a *stand-in* for each meshed name: a loopback address on which the proxy listens.
//! So does every program for a peer's Service, whose own address may be of another network.
//!
//! While the app listens on all addresses at some port, a dial of a stand-in at that port reaches the
//! app's listener. A launcher hands such a dial over. With none, the port *clashes*: the proxy binds no
//! port that the app may want, and gives a stand-in only while it has every port of the name there.

mod addresses;
pub(crate) mod dns;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod names;
pub(crate) mod redirected;
mod refusals;
mod report;
mod resolv;
pub(crate) mod snapshot;
mod socket_balancer;
pub(crate) mod variables;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::{Arc, atomic::AtomicBool},
};

use borough_api::{catalog::Service, listen, v1::Endpoint};
use borough_config::{Mode, pod};
use borough_pki::tls::Keyring;
use borough_takeover::snapshot::SnapshotCache;
use parking_lot::Mutex;
use tokio::net::TcpSocket;
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::names::Names;
use self::{
    addresses::AddressBook,
    names::Meshed,
    refusals::{Refusals, Watch},
};
use crate::{
    config::Config,
    egress::Egress,
    outbound::Outbound,
    ports::Ports,
    readiness::Readiness,
    view::{Destination, SharedView, View, address_label, is_named},
};

/// Of a headless Service's pods in one answer.
const MAX_ANSWERED: usize = 256;

pub(crate) struct Capture {
    config: Arc<Config>,
    keyring: Arc<Keyring>,
    view: SharedView,
    ports: Arc<Ports>,
    readiness: Arc<Readiness>,
    outbound: Arc<Outbound>,
    pub(crate) egress: Arc<Egress>,
    state: Mutex<State>,
    snapshot: SnapshotCache,
    refusals: Refusals,
    has_socket_balancer: AtomicBool,
}

struct State {
    book: AddressBook,
    /// The names that the pod has looked up.
    held: BTreeMap<Meshed, Held>,
    /// The Services that were not meshed when it last did.
    forwarded: BTreeSet<Arc<str>>,
}

#[derive(Default)]
struct Held {
    listeners: BTreeMap<u32, AbortOnDropHandle<()>>,
    /// Set while the Service has no endpoint, and so the proxy has no listener.
    refusals: Option<Watch>,
    /// A port of the name that the proxy does not hold.
    clash: Option<u32>,
}

#[derive(Debug, PartialEq, Eq)]
enum Answer {
    Addresses(Vec<IpAddr>),
    /// Whatever the cluster's DNS says.
    Real,
    /// The cluster's DNS may hear of a pod first, and its answer would mean plaintext.
    Missing,
    /// Any address would be wrong.
    Withheld,
    /// The plane has not said. The cluster's DNS answers, unless that could lead into the mesh.
    Unsure,
}

/// Who looks a name up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Asker {
    Launched,
    Other,
}

impl Capture {
    pub(crate) fn open(
        config: &Arc<Config>,
        keyring: &Arc<Keyring>,
        view: &SharedView,
        ports: &Arc<Ports>,
        readiness: &Arc<Readiness>,
        outbound: &Arc<Outbound>,
        egress: &Arc<Egress>,
    ) -> io::Result<Arc<Self>> {
        let book = AddressBook::open(&config.state_dir, config.capture_range)?;
        // The app may still hold answers from before a restart.
        let held = book.names().map(|line| (Meshed::of_line(line), Held::default())).collect();
        Ok(Arc::new(Self {
            config: config.clone(),
            keyring: keyring.clone(),
            view: view.clone(),
            ports: ports.clone(),
            readiness: readiness.clone(),
            outbound: outbound.clone(),
            egress: egress.clone(),
            state: Mutex::new(State { book, held, forwarded: BTreeSet::new() }),
            snapshot: SnapshotCache::new(config.state_dir.join(pod::TAKEOVER_FOLDER)),
            refusals: Refusals::default(),
            has_socket_balancer: AtomicBool::new(false),
        }))
    }

    /// Brings the listeners in line with a new view, or with a port that was taken over.
    pub(crate) fn follow(&self, view: &View) {
        let State { book, held, forwarded } = &mut *self.state.lock();
        forwarded.retain(|name| view.catalog.contains(name));
        for (name, held) in &mut *held {
            match (view.catalog.get(&name.service), book.get(&name.line())) {
                (Some(service), Some(address)) => self.listen(held, name, address, service, view),
                _ => *held = Held::default(),
            }
        }
        // A pod's name comes back, and its address label seldom does.
        held.retain(|name, held| {
            !name.is_by_address() || !held.listeners.is_empty() || held.clash.is_some()
        });
    }

    /// Returns once the port is free for the app.
    pub(crate) async fn close_listeners_at(&self, port: u16) {
        let take = |held: &mut Held| held.listeners.remove(&port.into());
        let listeners = Vec::from_iter(self.state.lock().held.values_mut().filter_map(take));
        for listener in listeners {
            listener.abort();
            let _ = listener.await;
        }
    }

    /// Where a dial of `address` goes. `None` for a loopback address that stands for nothing.
    pub(crate) fn destination_of(&self, address: SocketAddr) -> Option<Destination> {
        match address.ip() {
            IpAddr::V4(ip) if self.config.capture_range.contains(&ip) => Some(
                Meshed::of_line(self.state.lock().book.name_at(ip)?).destination(address.port()),
            ),
            ip if self.config.is_pod_ip(ip) => Some(Destination::Outside(address)),
            _ => Some(
                self.view
                    .load()
                    .as_ref()?
                    .destination_of(address)
                    .unwrap_or(Destination::Outside(address)),
            ),
        }
    }

    /// The Service behind a name, or else the answer for that name.
    fn look_up(&self, name: &Meshed, asker: Asker) -> Result<(Arc<View>, Arc<Service>), Answer> {
        let State { book, forwarded, .. } = &mut *self.state.lock();
        let key = &name.service;
        let view = self.view.load_full();
        let service = view.as_ref().and_then(|view| view.catalog.get(key).cloned());
        let is_unknown = view.as_ref().is_none_or(|view| view.is_unknown(key));
        let may_be_new = view.as_ref().is_some_and(|view| view.outage.is_some());
        let Some((view, service)) = view.zip(service) else {
            // When trust ends, an app reconnects at once, and must not then go on in plaintext.
            return Err(if key.contains('@') || book.was_imported(key) {
                Answer::Withheld
            } else if is_unknown || may_be_new {
                Answer::Unsure
            } else {
                Answer::Real
            });
        };
        if asker == Asker::Launched && !service.spec.imported {
            return Err(if is_unknown { Answer::Unsure } else { Answer::Real });
        }
        if name.host.is_some() && !service.spec.headless {
            return Err(if service.spec.imported { Answer::Missing } else { Answer::Real });
        }
        if self.config.mode == Mode::Nftables && !service.spec.imported {
            return Err(Answer::Real);
        }
        if !service.spec.capture {
            forwarded.insert(key.clone());
            return Err(Answer::Real);
        }
        forwarded.remove(key);
        if service.spec.imported && !key.contains('@') {
            book.note_imported(key).map_err(unrecorded)?;
        }
        Ok((view, service))
    }

    fn answer(&self, name: &Meshed, asker: Asker) -> Answer {
        let answer = self.look_up(name, asker).and_then(|(view, service)| {
            if service.spec.headless {
                return self.answer_with_pods(name, &service, &view, asker);
            }
            Ok(match self.hold(name, &service, &view, asker)? {
                Some(address) => Answer::Addresses(vec![address.into()]),
                None if is_mesh_only(&service) => Answer::Withheld,
                None => Answer::Real,
            })
        });
        answer.unwrap_or_else(|answer| answer)
    }

    /// Each meshed pod has an address of its own, but for this pod, which may want to bind its name.
    fn answer_with_pods(
        &self,
        name: &Meshed,
        service: &Service,
        view: &View,
        asker: Asker,
    ) -> Result<Answer, Answer> {
        let named = service
            .endpoints
            .values()
            .filter(|endpoint| name.host.as_ref().is_none_or(|host| is_named(endpoint, host)));
        let mut addresses = Vec::new();
        for endpoint in named.take(MAX_ANSWERED) {
            let real: Option<IpAddr> = if endpoint.via_gateway {
                None
            } else {
                Some(endpoint.address.parse().or(Err(Answer::Withheld))?)
            };
            let is_own = real == Some(self.config.pod_ip) && !service.spec.imported;
            let pod = Meshed { service: name.service.clone(), host: Some(label(endpoint).into()) };
            let held = if is_own || endpoint.spiffe_id.is_empty() {
                real
            } else {
                self.hold(&pod, service, view, asker)?.map(IpAddr::V4)
            };
            addresses
                .push(held.or(real.filter(|_| !is_mesh_only(service))).ok_or(Answer::Withheld)?);
        }
        Ok(match view.outage {
            _ if !addresses.is_empty() => Answer::Addresses(addresses),
            Some(_) => Answer::Withheld,
            None => Answer::Missing,
        })
    }

    /// The name's loopback address, unless a port clashes.
    fn hold(
        &self,
        name: &Meshed,
        service: &Service,
        view: &View,
        asker: Asker,
    ) -> Result<Option<Ipv4Addr>, Answer> {
        let State { book, held, .. } = &mut *self.state.lock();
        let address = book.assign(&name.line().into()).map_err(unrecorded)?;
        if asker == Asker::Launched {
            return Ok(Some(address));
        }
        let held = held.entry(name.clone()).or_default();
        self.listen(held, name, address, service, view);
        Ok(held.clash.is_none().then_some(address))
    }

    fn listen(
        &self,
        held: &mut Held,
        name: &Meshed,
        address: Ipv4Addr,
        service: &Service,
        view: &View,
    ) {
        let ports = match &name.host {
            // The dial is redirected whatever its port.
            _ if self.config.mode == Mode::Nftables => return,
            None => service.spec.ports.clone(),
            Some(host) => {
                let endpoint = service.endpoints.values().find(|endpoint| is_named(endpoint, host));
                endpoint
                    .iter()
                    .flat_map(|endpoint| endpoint.target_ports.values().copied())
                    .collect()
            }
        };
        let is_handed_over = |port: &u32| self.ports.is_handed_over(*port);
        let allowed = |port: &u32| {
            ports.contains(port) && !self.is_reserved(*port, view) && !is_handed_over(port)
        };
        // With no listener, a dial fails when there is no server.
        let has_server = |port: &u32| {
            let is_routed =
                |port| name.host.is_none() && view.routes_can_answer(&name.service, port);
            !service.endpoints.is_empty()
                || view.can_fall_back(&name.service, *port)
                || u16::try_from(*port).is_ok_and(is_routed)
        };
        if !service.endpoints.is_empty() {
            held.refusals = None;
        } else if held.refusals.is_none() {
            held.refusals =
                Some(self.refusals.watch(&self.outbound.metrics, address.into(), &name.service));
        }
        held.listeners.retain(|port, _| has_server(port) && allowed(port));
        let mut available = BTreeSet::from_iter(held.listeners.keys().copied());
        for &port in ports.iter().filter(|port| allowed(port)) {
            let Ok(number) = u16::try_from(port) else { continue };
            if available.contains(&port) {
                continue;
            }
            // The bind fails when the app already listens at a port that it never declared.
            let stand_in = SocketAddr::from((address, number));
            if !has_server(&port) {
                if try_bind(stand_in).is_ok() {
                    available.insert(port);
                }
            } else if let Ok(listener) = listen::bind(stand_in) {
                available.insert(port);
                let serving = self.outbound.clone().serve(listener, name.destination(number));
                held.listeners.insert(port, AbortOnDropHandle::new(tokio::spawn(serving)));
            }
        }
        // A pod may be called at a port that it does not declare. If this pod listens at one, that is
        // likely the port at which it will call the other replicas.
        let is_open_ended = name.host.is_some() && !ports.is_empty() && self.config.owns_network;
        let undeclared = || {
            self.ports.wildcards().into_iter().find(|port| !view.pod.reserved_ports.contains(port))
        };
        let clash =
            ports.iter().copied().find(|port| !available.contains(port) && !is_handed_over(port));
        let clash = clash.or_else(|| is_open_ended.then(undeclared).flatten());
        if let Some(port) = clash.filter(|_| clash != held.clash) {
            tracing::warn!(service = %name.service, port, "not capturing a Service whose port this pod uses");
        }
        held.clash = clash;
    }

    fn is_reserved(&self, port: u32, view: &View) -> bool {
        self.config.mode != Mode::Nftables
            && view.pod.reserved_ports.contains(&port)
            && !self.ports.are_all_watched()
            && !self.ports.is_handed_over(port)
    }
}

/// Fails where a listener would. It does not listen, since a dial in that moment would succeed.
fn try_bind(stand_in: SocketAddr) -> io::Result<()> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(stand_in)
}

fn label(endpoint: &Endpoint) -> String {
    if endpoint.hostname.is_empty() { address_label(endpoint) } else { endpoint.hostname.clone() }
}

fn unrecorded(error: io::Error) -> Answer {
    tracing::error!(%error, "cannot assign a loopback address");
    Answer::Withheld
}

/// A peer could bring about a port clash, and with it plaintext.
fn is_mesh_only(service: &Service) -> bool {
    service.spec.imported || service.endpoints.values().any(|endpoint| endpoint.mesh_only)
}
