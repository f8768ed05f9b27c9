//! Connects to the endpoints of one route.

use std::{io, net::IpAddr, sync::Arc, time::Duration};

use borough_api::v1::{Direction, SeriesKey};
use borough_config::ServiceKey;
use borough_pki::tls::Expected;
use parking_lot::MutexGuard;

use super::{
    Allowance, Destination, Target,
    balancer::{Balancer, Roster},
    dial_plain,
};
use crate::{
    Mesh,
    relay::{Handling, Meter, Server},
    tunnel::{self, Open},
};

/// How many endpoints one connection tries. Nothing has been sent when an attempt fails.
const MAX_ATTEMPTS: usize = 3;
const CONNECT_TIME_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Dialer {
    mesh: Arc<Mesh>,
    balancer: Arc<Balancer>,
    /// The family of the address that the app dialled, if it had a real one.
    is_ipv6: Option<bool>,
}

impl Dialer {
    pub(super) fn new(mesh: &Arc<Mesh>, route: &Destination, is_ipv6: Option<bool>) -> Self {
        Self { mesh: mesh.clone(), balancer: mesh.balancers.of(route), is_ipv6 }
    }

    pub(crate) fn allowance(&self, method: &str) -> Allowance {
        self.roster().rules.clone().map(|rules| rules.allow(method)).unwrap_or_default()
    }

    pub(crate) fn spreads_requests(&self) -> bool {
        matches!(self.balancer.route, Destination::Service { .. }) && !self.roster().is_sticky()
    }

    /// Whether a connection's next request had better go to another endpoint.
    pub(crate) fn should_leave(&self, target: &Target) -> bool {
        let roster = self.roster();
        let is_aside = |target: &Target| target.load().is_aside();
        (target.is_gone() || is_aside(target))
            && roster
                .choose(self.mesh.config.pod_ip, |_| Some(0))
                .is_some_and(|other| target.is_gone() || !is_aside(&other))
    }

    pub(crate) fn unconnected(&self) -> Meter {
        Meter::of(self.mesh.observer.unconnected(self.key(None)))
    }

    /// To `avoided` only if there is no other.
    pub(crate) async fn connect(&self, avoided: Option<&Arc<Target>>) -> io::Result<Server> {
        let reluctance =
            |target: &Arc<Target>| u8::from(avoided.is_some_and(|it| Arc::ptr_eq(it, target)));
        self.first_reached(reluctance, |target| self.dial(target)).await
    }

    /// Tries one endpoint after another.
    pub(crate) async fn first_reached<T, F: Future<Output = io::Result<T>>>(
        &self,
        reluctance: impl Fn(&Arc<Target>) -> u8,
        reach: impl Fn(Arc<Target>) -> F,
    ) -> io::Result<T> {
        let (mut failed, mut cause) = (Vec::new(), None);
        while failed.len() < MAX_ATTEMPTS {
            let untried = |it: &Arc<Target>| {
                (!failed.iter().any(|failed| Arc::ptr_eq(failed, it))).then(|| reluctance(it))
            };
            let Some(target) = self.roster().choose(self.mesh.config.pod_ip, untried) else {
                break;
            };
            match reach(target.clone()).await {
                Ok(reached) => return Ok(reached),
                Err(error) => cause = Some(error),
            }
            failed.push(target);
        }
        let error = cause.unwrap_or_else(|| {
            io::Error::other(
                match self.mesh.view.load().as_ref().and_then(|view| view.unconfirmed_since) {
                    Some(_) => {
                        "the plane is away, and no endpoint that is known can be used without it"
                    }
                    None => "the Service has no ready endpoint",
                },
            )
        });
        self.mesh.observer.failed(self.key(failed.last().map(Arc::as_ref)), &error);
        Err(error)
    }

    pub(crate) async fn dial(&self, target: Arc<Target>) -> io::Result<Server> {
        let dialled = self.open(&target).await;
        target.load().dialled(dialled.is_ok());
        let mut server = dialled?;
        if target.endpoint.opaque_ports.contains(&target.port.into()) {
            server.handling = Handling::Opaque;
        }
        server.meter.target = Some(target);
        Ok(server)
    }

    /// A meshed target is only ever dialled under its identity.
    async fn open(&self, target @ Target { endpoint, port, .. }: &Target) -> io::Result<Server> {
        let (mesh, address): (_, IpAddr) =
            (&self.mesh, endpoint.address.parse().map_err(io::Error::other)?);
        let link = || mesh.observer.opened(self.key(Some(target)));
        if !target.is_meshed {
            let stream = dial_plain(mesh, (address, *port).into(), CONNECT_TIME_LIMIT).await?;
            return Ok(Server::plain(stream, link(), Handling::ToApp));
        }
        let expected = Expected {
            id: endpoint.spiffe_id.parse().map_err(io::Error::other)?,
            pod_uid: Some(endpoint.pod_uid.parse().map_err(io::Error::other)?),
        };
        let service = self.service().map(|key| key.at_home().to_string()).unwrap_or_default();
        let is_for_other_address = endpoint.opens_any_port
            && !endpoint.other_address.is_empty()
            && self.is_ipv6 == Some(address.is_ipv4());
        let session = tunnel::open(
            &mesh.keyring,
            &mesh.pool,
            address,
            expected,
            &Open { port: *port, service, is_for_other_address },
        )
        .await?;
        Ok(Server {
            admitted: Some(mesh.admit(session.tunnel().admission(None))?),
            wire: Box::new(session),
            meter: Meter::of(link()),
            handling: Handling::ToProxy,
        })
    }

    fn roster(&self) -> MutexGuard<'_, Roster> {
        self.balancer.roster(&self.mesh.view.load_full().unwrap_or_default())
    }

    fn service(&self) -> Option<ServiceKey<'_>> {
        ServiceKey::split(self.balancer.service()).filter(|key| key.name != ServiceKey::EVERY_POD)
    }

    fn key(&self, target: Option<&Target>) -> SeriesKey {
        SeriesKey {
            direction: Direction::Outbound.into(),
            peer_pod_uid: target.map(|it| it.endpoint.pod_uid.clone()).unwrap_or_default(),
            peer_spiffe_id: target
                .filter(|it| it.is_meshed)
                .map(|it| it.endpoint.spiffe_id.clone())
                .unwrap_or_default(),
            service: self.service().map(|key| key.to_string()).unwrap_or_default(),
            ..SeriesKey::default()
        }
    }
}
