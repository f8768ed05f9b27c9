//! Rootless capture: a meshed Service's name resolves to a loopback address on which the proxy
//! listens.
//!
//! While the app listens on all addresses at some port, a dial of any loopback address at that port
//! reaches the app itself, and a proxy that got there first would crash the app. So the proxy binds
//! no port that the app may want, and gives a loopback answer only while it holds every port of the
//! Service there.

mod addresses;
pub(crate) mod dns;
mod resolv;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io,
    net::Ipv4Addr,
    sync::Arc,
};

use borough_api::{
    catalog::Service,
    listen,
    v1::{CaptureReport, PortClash},
};
use borough_config::ServiceKey;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use self::addresses::AddressBook;
use crate::{Config, Mesh, View, outbound};

/// Of each kind of name, so that the report fits one message.
const MAX_REPORTED: usize = 300;

pub(crate) struct Capture {
    mesh: Arc<Mesh>,
    state: Mutex<State>,
}

struct State {
    book: AddressBook,
    /// The Services that the pod has looked up.
    held: HashMap<Arc<str>, Held>,
    /// Those that were not meshed when it last did.
    forwarded: BTreeSet<Arc<str>>,
}

#[derive(Default)]
struct Held {
    listeners: BTreeMap<u32, AbortOnDropHandle<()>>,
    /// A port of the Service that the proxy does not hold.
    clash: Option<u32>,
}

#[derive(Debug, PartialEq, Eq)]
enum Answer {
    Loopback(Ipv4Addr),
    /// Whatever the cluster's DNS says.
    Real,
    /// Any address would be wrong.
    Withheld,
}

impl Capture {
    pub(crate) fn open(config: &Config, mesh: Arc<Mesh>) -> io::Result<Self> {
        let book = AddressBook::open(&config.state_dir, config.capture_range)?;
        // The app may still hold answers from before a restart.
        let held = book.services().map(|service| (service.clone(), Held::default())).collect();
        Ok(Self { mesh, state: Mutex::new(State { book, held, forwarded: BTreeSet::new() }) })
    }

    /// Brings the listeners in line with a new view.
    pub(crate) fn follow(&self, view: &View) {
        let State { book, held, forwarded } = &mut *self.state.lock();
        forwarded.retain(|name| view.catalog.0.contains_key(name));
        for (name, held) in held {
            match (view.catalog.0.get(name), book.get(name)) {
                (Some(service), Some(address)) => self.listen(held, name, address, service, view),
                _ => *held = Held::default(),
            }
        }
    }

    /// The meshed Services whose calls go round the mesh, or may.
    pub(crate) fn report(&self) -> CaptureReport {
        let Some(view) = self.mesh.view.load_full() else { return CaptureReport::default() };
        let state = self.state.lock();
        let captured = view.catalog.0.iter().filter(|(_, service)| service.spec.capture);
        // One with no pod yet is captured too, but nothing calls it.
        let stale = captured.clone().filter(|(name, service)| {
            state.forwarded.contains(*name) && !service.endpoints.is_empty()
        });
        let own = self.mesh.identity();
        let is_neighbour = |name: &str| {
            let here = own.as_ref().and_then(|id| id.namespace());
            ServiceKey::split(name)
                .zip(here)
                .is_some_and(|(key, here)| key.peer.is_none() && key.namespace == here.as_str())
        };
        let clashes = captured.filter_map(|(name, service)| {
            let held = state.held.get(name);
            let port = match held {
                Some(held) => held.clash?,
                // Few pods call their own Service, or most of those in other namespaces.
                None if view.pod.services.iter().any(|own| own == &**name)
                    || !is_neighbour(name) =>
                {
                    return None;
                }
                None => *service
                    .spec
                    .ports
                    .iter()
                    .find(|port| view.pod.reserved_ports.contains(port))?,
            };
            let (unreachable, looked_up) = (is_mesh_only(service), held.is_some());
            Some(PortClash { service: name.to_string(), port, unreachable, looked_up })
        });
        CaptureReport {
            clashes: clashes.take(MAX_REPORTED).collect(),
            stale_answers: stale.map(|(name, _)| name.to_string()).take(MAX_REPORTED).collect(),
            withdrawn: state
                .book
                .imported()
                .filter(|name| !view.catalog.0.contains_key(*name))
                .map(Into::into)
                .take(MAX_REPORTED)
                .collect(),
        }
    }

    /// The answer for the Service with this key.
    fn answer(&self, name: &str) -> Answer {
        // Until the plane has spoken, the real address could mean plaintext to a meshed Service.
        let Some(view) = self.mesh.view.load_full() else { return Answer::Withheld };
        let State { book, held, forwarded } = &mut *self.state.lock();
        let Some((name, service)) = view.catalog.0.get_key_value(name) else {
            // When trust ends, an app reconnects at once, and must not then go on in plaintext.
            let is_meshed = name.contains('@') || book.was_imported(name) || view.is_unknown(name);
            return if is_meshed { Answer::Withheld } else { Answer::Real };
        };
        if !service.spec.capture {
            forwarded.insert(name.clone());
            return Answer::Real;
        }
        forwarded.remove(name);
        let noted = if service.spec.imported && !name.contains('@') {
            book.note_imported(name)
        } else {
            Ok(())
        };
        let address = match noted.and_then(|()| book.assign(name)) {
            Ok(address) => address,
            Err(error) => {
                tracing::error!(service = %name, %error, "cannot assign a loopback address");
                return Answer::Withheld;
            }
        };
        let held = held.entry(name.clone()).or_default();
        self.listen(held, name, address, service, &view);
        match held.clash {
            None => Answer::Loopback(address),
            Some(_) if is_mesh_only(service) => Answer::Withheld,
            Some(_) => Answer::Real,
        }
    }

    fn listen(
        &self,
        held: &mut Held,
        name: &Arc<str>,
        address: Ipv4Addr,
        service: &Service,
        view: &View,
    ) {
        let allowed = |port: &u32| {
            service.spec.ports.contains(port) && !view.pod.reserved_ports.contains(port)
        };
        held.listeners.retain(|port, _| allowed(port));
        for &port in service.spec.ports.iter().filter(|port| allowed(port)) {
            // The bind fails when the app already listens at a port that it never declared.
            if !held.listeners.contains_key(&port)
                && let Ok(number) = u16::try_from(port)
                && let Ok(listener) = listen::bind((address, number).into())
            {
                let serving = outbound::serve(listener, self.mesh.clone(), name.clone(), port);
                held.listeners.insert(port, AbortOnDropHandle::new(tokio::spawn(serving)));
            }
        }
        let clash =
            service.spec.ports.iter().copied().find(|port| !held.listeners.contains_key(port));
        if let Some(port) = clash.filter(|_| clash != held.clash) {
            tracing::warn!(service = %name, port, "not capturing a Service whose port this pod uses");
        }
        held.clash = clash;
    }
}

/// A peer could bring about a port clash, and with it plaintext.
fn is_mesh_only(service: &Service) -> bool {
    service.spec.imported || service.endpoints.values().any(|endpoint| endpoint.mesh_only)
}
