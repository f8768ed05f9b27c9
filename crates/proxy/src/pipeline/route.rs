//! Finds a request's rule and backend, and applies their filters.

use std::{sync::Arc, time::Duration};

use borough_api::{
    routes::{Matched, Origin, Request, RouteTable, Target, WHOLE_SHARE},
    v1::{Fault, HeaderChanges, Redirect, Rewrite, RouteBackend, RouteName, route_filter::Kind},
};

use super::{
    exchange::{Exchange, RequestHead},
    mirror::Mirror,
    reply::LocalReply,
};
use crate::{
    balance::{Attempts, Settings},
    memory::Account,
    routing::Router,
    upstream::Dialer,
};

/// What is to become of one request. The default is for one that has only one server to go to.
#[derive(Default)]
pub(super) struct Routing<'a> {
    pub(super) name: Option<Arc<RouteName>>,
    pub(super) dialer: Option<Arc<Dialer>>,
    pub(super) attempts: Attempts,
    /// How long the request is held before all else.
    pub(super) delay: Duration,
    /// Set if the request goes to no server.
    pub(super) reply: Option<LocalReply>,
    /// Where that reply redirects to.
    pub(super) location: Option<Vec<u8>>,
    /// Set for a probe that the kubelet was due to send, which is not counted.
    pub(super) is_due_probe: bool,
    pub(super) response_changes: Vec<&'a HeaderChanges>,
}

/// One request on its way through the filters.
struct Filtering<'a, 'b, E: Exchange> {
    route: Routing<'a>,
    router: &'a Router,
    account: &'a Account,
    table: &'a Arc<RouteTable>,
    matched: Matched<'a>,
    head: &'b mut E::Head,
    exchange: &'b mut E,
}

impl<'a> Routing<'a> {
    pub(super) fn apply_rule<E: Exchange>(
        router: &'a Router,
        settings: &'a Settings,
        account: &'a Account,
        head: &mut E::Head,
        exchange: &mut E,
    ) -> Self {
        let mut route = Self { dialer: Some(router.own.clone()), ..Self::default() };
        let waiting_since = |timeout| router.waiting_since(timeout);
        let Some(table) = &settings.routes else {
            route.attempts = Attempts::new(settings, None, head.method(), waiting_since);
            return route;
        };
        let Some(matched) = table.find(head) else {
            route.reply = Some(LocalReply::NoRoute);
            return route;
        };
        route.name = Some(matched.rule.name.clone());
        let mut route = Filtering { route, router, account, table, matched, head, exchange }.run();

        let backend = route.dialer.as_ref().filter(|dialer| !Arc::ptr_eq(dialer, &router.own));
        let merged = backend.map(|dialer| dialer.balancer.settings().with_parent(settings));
        let settings = merged.as_ref().unwrap_or(settings);
        route.attempts =
            Attempts::new(settings, Some(&matched.rule.spec), head.method(), waiting_since);
        route
    }
}

impl<'a, E: Exchange> Filtering<'a, '_, E> {
    fn run(mut self) -> Routing<'a> {
        if let Err(reply) = self.forward() {
            self.route.reply = Some(reply);
        }
        self.route
    }

    /// Fails with the reply that takes the place of a server's.
    fn forward(&mut self) -> Result<(), LocalReply> {
        let rule = self.matched.rule;
        if rule.unsound.is_some() {
            return Err(LocalReply::InvalidRoute);
        }
        let backend = self.choose_backend();
        let filters =
            rule.spec.filters.iter().chain(backend.iter().flat_map(|backend| &backend.filters));
        // These also apply to the reply of a filter that comes before them.
        for filter in filters.clone() {
            if let Some(Kind::ResponseHeaders(changes)) = &filter.kind {
                self.route.response_changes.push(changes);
            }
        }
        for filter in filters {
            self.apply(filter.kind.as_ref().ok_or(LocalReply::InvalidRoute)?)?;
        }
        let dialer = backend
            .and_then(|backend| self.router.dialer_for(self.table, &backend.service, backend.port));
        self.route.dialer = Some(dialer.ok_or(LocalReply::InvalidRoute)?);
        Ok(())
    }

    /// A connection that its server has authenticated stays with that server while the rule allows.
    fn choose_backend(&self) -> Option<&'a RouteBackend> {
        let rule = self.matched.rule;
        let pinned = self.exchange.pinned_to().and_then(|dialer| {
            let mut weighted = rule.spec.backends.iter().filter(|backend| backend.weight > 0);
            weighted.find(|backend| dialer.leads_to(&backend.service, backend.port))
        });
        pinned.or_else(|| rule.draw_backend(fastrand::u64(..)))
    }

    fn apply(&mut self, filter: &Kind) -> Result<(), LocalReply> {
        match filter {
            Kind::RequestHeaders(changes) => self.head.change_headers(changes),
            Kind::ResponseHeaders(_) => {}
            Kind::Rewrite(rewrite) => self.rewrite(rewrite),
            Kind::Redirect(redirect) => return Err(self.redirect(redirect)),
            Kind::Fault(fault) => return self.inject(fault),
            Kind::Mirror(mirror) => {
                if is_drawn(mirror.share)
                    && let Some(dialer) =
                        self.router.dialer_for(self.table, &mirror.service, mirror.port)
                    && let Some(mirror) = Mirror::to(dialer, self.account)
                {
                    self.exchange.mirror(self.head, mirror);
                }
            }
        }
        Ok(())
    }

    fn rewrite(&mut self, Rewrite { hostname, path }: &Rewrite) {
        let target = Target::split(self.head.target());
        // A server takes the host from an absolute target, and not from `Host`.
        let origin = if hostname.is_empty() { target.origin } else { b"" };
        let changed = [origin, &target.changed(path.as_ref(), self.matched.prefix_length)].concat();
        self.head.set_target(&changed);
        if !hostname.is_empty() {
            self.head.set_host(hostname);
        }
        // A later filter that replaces the prefix would otherwise cut the new path at the old length.
        if let Some(change) = path {
            self.matched.prefix_length = change.replacement.trim_end_matches('/').len();
        }
    }

    fn redirect(&mut self, redirect: &Redirect) -> LocalReply {
        let (service_host, port) = self.router.own.balancer.destination.authority();
        let host = self.head.header("host");
        let host = host.as_deref().and_then(|host| str::from_utf8(host).ok());
        let host = host.filter(|host| !host.is_empty()).unwrap_or(&service_host);
        let origin =
            Origin::of(host, self.head.header("x-forwarded-proto").as_deref(), &service_host, port);
        let target = Target::split(self.head.target());
        self.route.location = Some(target.location(redirect, self.matched.prefix_length, origin));
        LocalReply::Redirect { status: redirect.status as u16 }
    }

    fn inject(&mut self, fault: &Fault) -> Result<(), LocalReply> {
        if is_drawn(fault.delay_share) {
            self.route.delay += Duration::from_millis(fault.delay_millis.into());
        }
        if is_drawn(fault.abort_share) {
            let status = fault.abort_status as u16;
            return Err(LocalReply::Fault { status, grpc_status: fault.abort_grpc_status });
        }
        Ok(())
    }
}

fn is_drawn(share: u32) -> bool {
    fastrand::u32(..WHOLE_SHARE) < share
}
