//! The Service `shop` and its backends. Each has one endpoint, which notes what it is sent.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use borough_api::{
    catalog::Service,
    v1::{
        Endpoint, RouteBackend, RouteFilter, RouteMatch, RouteName, RouteRule, RouteTable,
        ServiceRoutes, route_filter::Kind, route_match::Path,
    },
};
use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::{
    body::{Frame, Incoming},
    client::conn,
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use parking_lot::Mutex;
use tokio::{
    io::{DuplexStream, duplex},
    time::{Instant, sleep},
};
use tokio_stream::StreamExt;

use crate::{
    balance::{Balancer, Balancers, Host},
    memory::Account,
    metrics::ConnectionMetrics,
    outbound::plan,
    pipeline::LocalReply,
    relay::relay,
    upstream::{Connect, Dialer, Dialling, Pool, Upstream},
    view::{Destination, SharedView, View},
};

/// `stalled` reads nothing, `silent` finishes no dial, and `down` has no endpoint.
const SERVICES: [&str; 6] = ["shop", "stable", "canary", "stalled", "silent", "down"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Version {
    Http1,
    Http2,
}

pub(super) const VERSIONS: [Version; 2] = [Version::Http1, Version::Http2];

pub(super) struct Shop {
    view: SharedView,
    balancers: Balancers,
    pools: Mutex<HashMap<Destination, Weak<Pool>>>,
    /// The Service of each connection that was made.
    pub(super) dials: Mutex<Vec<String>>,
    /// How the dials of each of these pods go wrong.
    pub(super) troubles: Mutex<HashMap<String, Trouble>>,
    pub(super) takes_detour: AtomicBool,
    heard: Mutex<Vec<Heard>>,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Trouble {
    Refuses,
    /// A dial times out after five seconds.
    Hangs,
    /// A dial succeeds after two seconds.
    IsSlow,
}

/// A request that a server has read to its end.
#[derive(Debug)]
pub(super) struct Heard {
    pub(super) service: String,
    pub(super) host: String,
    pub(super) target: String,
    pub(super) headers: HeaderMap,
    pub(super) body: Bytes,
    pub(super) at: Instant,
}

struct Connector {
    shop: Arc<Shop>,
    balancer: Arc<Balancer>,
}

pub(super) enum Client {
    Http1(conn::http1::SendRequest<Full<Bytes>>),
    Http2(conn::http2::SendRequest<Full<Bytes>>),
}

impl Shop {
    pub(super) fn with(rules: Vec<RouteRule>) -> Arc<Self> {
        let view = SharedView::default();
        let shop = Self {
            balancers: Balancers::new(view.clone(), [10, 0, 0, 1].into()),
            view,
            pools: Mutex::default(),
            dials: Mutex::default(),
            troubles: Mutex::default(),
            takes_detour: AtomicBool::default(),
            heard: Mutex::default(),
        };
        let mut view = View::default();
        for name in SERVICES {
            let target_ports = [(80, 80)].into();
            let endpoint = Endpoint {
                pod_uid: name.into(),
                spiffe_id: "id".into(),
                target_ports,
                ..Default::default()
            };
            let mut service = Service::default();
            service.endpoints.extend((name != "down").then(|| (name.into(), endpoint)));
            view.catalog.insert(&format!("a/{name}"), service);
        }
        shop.view.store(Some(view.into()));
        shop.set_rules(rules);
        Arc::new(shop)
    }

    pub(super) fn set_rules(&self, rules: Vec<RouteRule>) {
        self.edit("shop", |service| service.spec.routes = routes(rules));
    }

    pub(super) fn edit(&self, service: &str, edit: impl FnOnce(&mut Service)) {
        let key = format!("a/{service}");
        self.edit_view(|view| view.catalog.edit(&key, edit));
    }

    pub(super) fn edit_view(&self, edit: impl FnOnce(&mut View)) {
        let mut view = View::clone(&self.view.load_full().unwrap());
        edit(&mut view);
        self.view.store(Some(view.into()));
    }

    pub(super) async fn dial(self: &Arc<Self>) -> io::Result<DuplexStream> {
        let destination = Destination::Service { service: "a/shop".into(), port: 80 };
        let plan = plan(self.dialer(&destination), &self.view, &Account::default()).await?;
        let (app, mut client) = duplex(1 << 16);
        tokio::spawn(async move { relay(&mut client, plan).await });
        Ok(app)
    }

    pub(super) async fn client(self: &Arc<Self>, version: Version) -> Client {
        let stream = TokioIo::new(self.dial().await.unwrap());
        if version == Version::Http1 {
            let (sender, connection) = conn::http1::handshake(stream).await.unwrap();
            tokio::spawn(connection);
            return Client::Http1(sender);
        }
        let (sender, connection) =
            conn::http2::handshake(TokioExecutor::new(), stream).await.unwrap();
        tokio::spawn(connection);
        Client::Http2(sender)
    }

    /// What the servers have read since the last look, by the names of their Services.
    pub(super) async fn heard(&self) -> Vec<Heard> {
        sleep(Duration::from_millis(1)).await;
        let mut heard = std::mem::take(&mut *self.heard.lock());
        heard.sort_by(|a, b| a.service.cmp(&b.service));
        heard
    }

    fn dialer(self: &Arc<Self>, destination: &Destination) -> Arc<Dialer> {
        let balancer = self.balancers.of(destination);
        Dialer::new(balancer.clone(), Arc::new(Connector { shop: self.clone(), balancer }))
    }

    /// The request's headers `status`, `head-after` and `body-after` say how to answer, in seconds.
    /// `busy` names a pod that is to answer as its proxy would at its limit of requests.
    async fn serve(self: Arc<Self>, service: String, stream: DuplexStream) {
        let answer = service_fn(move |request: Request<Incoming>| {
            let shop = self.clone();
            let service = service.clone();
            async move {
                let (head, body) = request.into_parts();
                let number =
                    |name: &str| head.headers.get(name)?.to_str().ok()?.parse::<u16>().ok();
                let seconds = |name: &str| Duration::from_secs(number(name).unwrap_or(0).into());
                let host = head.headers.get("host").map(|host| host.to_str().unwrap());
                let heard = Heard {
                    service: service.clone(),
                    host: head.uri.host().or(host).unwrap_or_default().into(),
                    target: head.uri.path_and_query().unwrap().to_string(),
                    headers: head.headers.clone(),
                    body: body.collect().await?.to_bytes(),
                    at: Instant::now(),
                };
                shop.heard.lock().push(heard);
                sleep(seconds("head-after")).await;
                let pod_uid = service.clone();
                let body_after = seconds("body-after");
                let body = tokio_stream::once(service).then(move |name| async move {
                    sleep(body_after).await;
                    io::Result::Ok(Frame::data(Bytes::from(name)))
                });
                let response = Response::builder().status(number("status").unwrap_or(200));
                let response = response.header("server", "app").header("via", "app");
                let busy = head.headers.get("busy").filter(|pod| **pod == *pod_uid);
                let response = match busy.map(|_| LocalReply::Overloaded.proxy_status()) {
                    Some(proxy_status) => response.status(503).header("proxy-status", proxy_status),
                    None => response,
                };
                hyper::Result::Ok(response.body(StreamBody::new(Box::pin(body))).unwrap())
            }
        });
        let server = auto::Builder::new(TokioExecutor::new());
        let _ = server.serve_connection(TokioIo::new(stream), answer).await;
    }
}

impl Connect for Connector {
    fn connect(self: Arc<Self>, host: Arc<Host>) -> Dialling {
        let service = host.endpoint().pod_uid.clone();
        self.shop.dials.lock().push(service.clone());
        let trouble = self.shop.troubles.lock().get(&service).copied();
        let (near, far) = duplex(1 << 16);
        match service.as_str() {
            "silent" => return Box::pin(std::future::pending()),
            "stalled" => std::mem::forget(far),
            _ => drop(tokio::spawn(self.shop.clone().serve(service, far))),
        }
        let mut upstream = Upstream::over(Box::new(near), ConnectionMetrics::unobserved());
        upstream.reports_idle_close = true;
        Box::pin(async move {
            match trouble {
                None => Ok(upstream),
                Some(Trouble::Refuses) => Err(io::ErrorKind::ConnectionRefused.into()),
                Some(Trouble::Hangs) => {
                    sleep(Duration::from_secs(5)).await;
                    Err(io::ErrorKind::TimedOut.into())
                }
                Some(Trouble::IsSlow) => {
                    sleep(Duration::from_secs(2)).await;
                    Ok(upstream)
                }
            }
        })
    }

    fn takes_detour(&self) -> bool {
        self.shop.takes_detour.load(Relaxed)
    }

    fn dialer_for(self: Arc<Self>, destination: &Destination) -> Arc<Dialer> {
        self.shop.dialer(destination)
    }

    fn pool(&self) -> Arc<Pool> {
        let mut pools = self.shop.pools.lock();
        let known = pools.entry(self.balancer.destination.clone()).or_default();
        let pool = known.upgrade().unwrap_or_else(Pool::start);
        *known = Arc::downgrade(&pool);
        pool
    }

    fn unconnected_metrics(&self) -> ConnectionMetrics {
        ConnectionMetrics::unobserved()
    }

    fn count_failure(&self, _: Option<&Host>, _: &io::Error) {}
}

impl Client {
    /// The body of a server's response is the name of its Service.
    pub(super) async fn send(
        &mut self,
        target: &str,
        headers: &[(&str, &str)],
        body: Bytes,
    ) -> hyper::Result<Response<String>> {
        let host = headers.iter().find(|(name, _)| *name == "host");
        let host = host.map_or("shop", |(_, value)| *value);
        let mut request = match self {
            Self::Http1(_) => Request::post(target).header("host", host),
            Self::Http2(_) => Request::post(format!("http://{host}{target}")),
        };
        for (name, value) in headers.iter().filter(|(name, _)| *name != "host") {
            request = request.header(*name, *value);
        }
        let request = request.body(Full::new(body)).unwrap();
        let response = match self {
            Self::Http1(sender) => {
                sender.ready().await?;
                sender.send_request(request).await?
            }
            Self::Http2(sender) => sender.send_request(request).await?,
        };
        let (head, body) = response.into_parts();
        let body = body.collect().await?.to_bytes();
        Ok(Response::from_parts(head, String::from_utf8(body.into()).unwrap()))
    }

    pub(super) async fn call(
        &mut self,
        target: &str,
        headers: &[(&str, &str)],
    ) -> Response<String> {
        self.send(target, headers, Bytes::new()).await.unwrap()
    }

    /// How many of so many calls the canary answers.
    pub(super) async fn canary_calls(&mut self, count: usize) -> usize {
        let mut answered = 0;
        for _ in 0..count {
            answered += usize::from(self.call("/", &[]).await.body() == "canary");
        }
        answered
    }
}

pub(super) fn routes(rules: Vec<RouteRule>) -> Option<ServiceRoutes> {
    let has_rules = !rules.is_empty();
    has_rules.then(|| ServiceRoutes { tables: vec![RouteTable { ports: vec![80], rules }] })
}

/// The empty name is that of an invalid backend.
pub(super) fn backend(name: &str, weight: u32) -> RouteBackend {
    let service = if name.is_empty() { String::new() } else { format!("a/{name}") };
    RouteBackend { service, port: 80, weight, filters: Vec::new() }
}

pub(super) fn split(stable: u32, canary: u32) -> Vec<RouteRule> {
    let backends = vec![backend("stable", stable), backend("canary", canary)];
    vec![RouteRule { backends, ..rule("/", "", []) }]
}

pub(super) fn rule(prefix: &str, to: &str, filters: impl IntoIterator<Item = Kind>) -> RouteRule {
    RouteRule {
        name: Some(RouteName::default()),
        matches: vec![RouteMatch {
            path: Some(Path::PathPrefix(prefix.into())),
            ..Default::default()
        }],
        filters: filters.into_iter().map(|kind| RouteFilter { kind: Some(kind) }).collect(),
        backends: vec![backend(to, 1)],
        ..RouteRule::default()
    }
}

/// The status, and the error that `Proxy-Status` names if the proxy answered.
pub(super) fn outcome(response: &Response<String>) -> (u16, &str) {
    let proxy_status = response.headers().get("proxy-status").map(|value| value.to_str().unwrap());
    let error = proxy_status.and_then(|value| value.strip_prefix("borough; error="));
    (response.status().as_u16(), error.unwrap_or_default())
}
