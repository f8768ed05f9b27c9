//! Carries calls from outside the pod to its own app, and nowhere else.

mod app;
mod https_probes;
mod leases;
pub(crate) mod plaintext;
mod proxy_protocol;
#[cfg(test)]
mod tests;
pub(crate) mod tunnels;

use std::{collections::HashMap, io, sync::Arc};

use borough_api::v1::SeriesKey;
use borough_pki::tls::Keyring;
use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

pub(crate) use self::app::App;
use self::app::AppCall;
use crate::{
    admission::Admissions,
    app_port::AppPort,
    authz::{Authorizer, ConnectionAuthorizer},
    client_id::Origin,
    config::Config,
    enforce::Enforcer,
    memory::{Account, Budget},
    metrics::Metrics,
    pipeline::Handler,
    relay::{Plan, Server},
    view::SharedView,
    workers::Dispatcher,
};

pub(crate) struct Inbound {
    pub(crate) config: Arc<Config>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) view: SharedView,
    pub(crate) app: App,
    /// Each port at which the app has been reached.
    pub(crate) app_ports: Mutex<HashMap<u16, Arc<AppPort>>>,
    pub(crate) admissions: Arc<Admissions>,
    pub(crate) authorizer: Arc<Authorizer>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) budget: Budget,
    pub(crate) dispatcher: Dispatcher,
    /// The connections that are being carried. A proxy that stops waits for them.
    pub(crate) relays: TaskTracker,
}

impl Inbound {
    /// Dials the app, unless the Policies deny this caller everything. The connection's metrics are
    /// tentative, as it may be the kubelet's probe.
    async fn plan(
        &self,
        call: AppCall,
        authorizer: ConnectionAuthorizer,
        key: SeriesKey,
        account: &Account,
    ) -> io::Result<Plan> {
        let is_opaque = self.is_opaque(call.local.port()) && !authorizer.must_see_requests();
        let mut handler = Handler {
            called_service: key.service.as_str().into(),
            origin: Origin::of_caller(authorizer.client_id()),
            tracer: Some(self.metrics.tracer.clone()),
            ..Handler::new(account.clone())
        };
        let (server, metrics) = if authorizer.is_denied() {
            (Server::Denied { is_opaque }, Arc::new(self.metrics.unconnected(key)))
        } else {
            let id = authorizer.client_id();
            let mut upstream = self.app.connect(call, id, || self.metrics.tentative(key)).await?;
            upstream.is_opaque = is_opaque;
            handler.app_port = Some(self.app_port(call.local.port()));
            let metrics = upstream.meters.metrics.clone();
            (Server::Connected(upstream), metrics)
        };
        handler.enforcer = Some(Enforcer { authorizer: Arc::new(authorizer), metrics });
        Ok(Plan { server, handler })
    }

    fn app_port(&self, port: u16) -> Arc<AppPort> {
        let mut ports = self.app_ports.lock();
        ports.entry(port).or_insert_with(|| AppPort::new(port, self.view.clone())).clone()
    }

    fn is_opaque(&self, port: u16) -> bool {
        self.view.load().as_ref().is_none_or(|view| view.pod.opaque_ports.contains(&port.into()))
    }
}
