//! What all requests of one client connection have in common.

use std::sync::Arc;

use crate::{
    app_port::AppPort, client_id::Origin, enforce::Enforcer, memory::Account, routing::Router,
    trace::Tracer, upstream::Meters,
};

/// What the proxy does with the requests of one client connection.
#[cfg_attr(any(test, feature = "fuzz"), derive(Default))]
pub(crate) struct Handler {
    /// All that the connection and its requests hold is charged to this.
    pub(crate) account: Account,
    pub(crate) origin: Origin,
    /// Set on the way out, where each request can go to any endpoint of its destination or its routes.
    pub(crate) router: Option<Router>,
    /// Set on the way in, where the Policies apply.
    pub(crate) enforcer: Option<Enforcer>,
    /// Set on the way in, once the app has been reached.
    pub(crate) app_port: Option<Arc<AppPort>>,
    /// On the way in, the Service that the caller named, if it named one.
    pub(crate) called_service: Box<str>,
    /// Whether the client is a proxy that sends a request again if it is told that the app never got it.
    pub(crate) client_resends: bool,
    /// A mirror has none, and gets no span of its own.
    pub(crate) tracer: Option<Arc<Tracer>>,
}

impl Handler {
    /// For a connection with one server, and no Policy.
    pub(crate) fn new(account: Account) -> Self {
        Self {
            account,
            origin: Origin::Pod,
            router: None,
            enforcer: None,
            app_port: None,
            called_service: Box::default(),
            client_resends: false,
            tracer: None,
        }
    }

    /// Whether a Policy lets this caller send only some requests, and nothing that is not a request.
    pub(crate) fn requires_http(&self) -> bool {
        self.enforcer.as_ref().is_some_and(|enforcer| enforcer.authorizer.is_strict())
    }

    /// Whether a limit counts this caller's requests. Its HTTP must then not pass for another protocol.
    pub(crate) fn is_limited(&self) -> bool {
        self.app_port.as_ref().is_some_and(|port| port.max_requests() > 0)
            || self.enforcer.as_ref().is_some_and(|enforcer| enforcer.authorizer.is_rate_limited())
    }

    /// Where a request counts that is on no upstream connection.
    pub(crate) fn unconnected(&self) -> Option<Meters> {
        match (&self.enforcer, &self.router) {
            (Some(enforcer), _) => Some(Meters { metrics: enforcer.metrics.clone(), host: None }),
            (None, router) => router.as_ref().map(|router| router.own.unconnected()),
        }
    }
}
