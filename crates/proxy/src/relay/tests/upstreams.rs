//! How the app's connections use a Service's endpoints, in memory and on a paused clock.

use std::{
    collections::HashSet,
    io,
    pin::pin,
    sync::{Arc, Weak},
    task::{Context, Poll, Waker},
    time::Duration,
};

use borough_api::{catalog::Service, v1::Endpoint};
use http::{Request, Response};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex},
    time::{Instant, sleep, timeout},
};

use crate::{
    balance::{Balancer, Balancers, Host},
    metrics::ConnectionMetrics,
    pipeline::Handler,
    relay::{Plan, Server, relay},
    routing::Router,
    upstream::{Connect, Dialer, Dialling, Pool, Upstream},
    view::{Destination, SharedView, View},
};

const POST: &str = "POST / HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi";
const OK: &str = "HTTP/1.1 204 Done\r\n\r\n";

/// A Service whose endpoints are other proxies. The test plays those.
struct Shop {
    view: SharedView,
    balancer: Arc<Balancer>,
    /// Empty for endpoints with no proxy.
    identity: Mutex<&'static str>,
    pool: Mutex<Weak<Pool>>,
    /// The far end of each connection that was made, in order. `None` once the test has closed it.
    servers: Mutex<Vec<Option<DuplexStream>>>,
    /// Set if the endpoints are HTTP/2 servers that answer by themselves, with their pods' names.
    open_http2: Option<Arc<()>>,
}

impl Connect for Shop {
    fn connect(self: Arc<Self>, host: Arc<Host>) -> Dialling {
        let (near, far) = duplex(1 << 20);
        match self.open_http2.clone() {
            Some(open) => drop(tokio::spawn(answer_http2(far, host.clone(), open))),
            None => self.servers.lock().push(Some(far)),
        }
        let mut upstream = Upstream::over(Box::new(near), ConnectionMetrics::unobserved());
        upstream.reports_idle_close = host.is_meshed;
        Box::pin(async { Ok(upstream) })
    }

    fn dialer_for(self: Arc<Self>, _: &Destination) -> Arc<Dialer> {
        unreachable!("the Service has no routes")
    }

    fn pool(&self) -> Arc<Pool> {
        let mut known = self.pool.lock();
        let pool = known.upgrade().unwrap_or_else(Pool::start);
        *known = Arc::downgrade(&pool);
        pool
    }

    fn unconnected_metrics(&self) -> ConnectionMetrics {
        ConnectionMetrics::unobserved()
    }

    fn count_failure(&self, _: Option<&Host>, _: &io::Error) {}
}

impl Shop {
    fn with_endpoints(count: usize) -> Arc<Self> {
        Self::new(count, None)
    }

    fn new(count: usize, open_http2: Option<Arc<()>>) -> Arc<Self> {
        let view = SharedView::default();
        let destination = Destination::Service { service: "a/shop".into(), port: 80 };
        let balancer = Balancers::new(view.clone(), [10, 0, 0, 1].into()).of(&destination);
        let shop = Self {
            view,
            balancer,
            identity: Mutex::new("id"),
            pool: Mutex::default(),
            servers: Mutex::default(),
            open_http2,
        };
        shop.scale_to(count);
        Arc::new(shop)
    }

    fn scale_to(&self, count: usize) {
        let mut service = Service::default();
        for pod_uid in (0..count).map(|number| number.to_string()) {
            let target_ports = [(80, 80)].into();
            let spiffe_id = self.identity.lock().to_owned();
            let endpoint = Endpoint {
                pod_uid: pod_uid.clone(),
                spiffe_id,
                target_ports,
                ..Default::default()
            };
            service.endpoints.insert(pod_uid, endpoint);
        }
        let mut view = View::default();
        view.catalog.insert("a/shop", service);
        self.view.store(Some(view.into()));
    }

    async fn client(self: &Arc<Self>) -> DuplexStream {
        let (app, mut client) = duplex(1 << 20);
        let dialer = Dialer::new(self.balancer.clone(), self.clone());
        let server = Server::Connected(dialer.clone().dial_first().await.unwrap());
        let plan = Plan {
            server,
            handler: Handler { router: Some(Router::new(dialer)), ..Handler::default() },
        };
        tokio::spawn(async move { relay(&mut client, plan).await });
        app
    }

    /// What each server has been sent since the last look. `None` if its connection is closed.
    async fn heard(&self) -> Vec<Option<String>> {
        let mut servers = std::mem::take(&mut *self.servers.lock());
        let mut heard = Vec::new();
        for server in &mut servers {
            heard.push(match server {
                Some(server) => waiting(server).await,
                None => None,
            });
        }
        *self.servers.lock() = servers;
        heard
    }

    /// The number of the one connection on which `request` has arrived.
    async fn receiver_of(&self, request: &str) -> usize {
        settle().await;
        let heard = self.heard().await;
        let texts = Vec::from_iter(heard.iter().flatten().filter(|text| !text.is_empty()));
        assert_eq!(texts, [request]);
        heard.iter().position(|text| text.as_deref() == Some(request)).unwrap()
    }

    async fn say(&self, connection: usize, text: &str) {
        let mut server = self.servers.lock()[connection].take().unwrap();
        server.write_all(text.as_bytes()).await.unwrap();
        self.servers.lock()[connection] = Some(server);
        settle().await;
    }

    fn close(&self, connection: usize) {
        self.servers.lock()[connection] = None;
    }

    /// Returns the number of the connection that took the request.
    async fn call(&self, client: &mut DuplexStream, request: &str) -> usize {
        client.write_all(request.as_bytes()).await.unwrap();
        let connection = self.receiver_of(request).await;
        self.say(connection, OK).await;
        assert_eq!(waiting(client).await.as_deref(), Some(OK));
        connection
    }

    async fn calls(&self, client: &mut DuplexStream, count: usize) -> Vec<usize> {
        let mut connections = Vec::new();
        for _ in 0..count {
            connections.push(self.call(client, POST).await);
        }
        connections.sort();
        connections.dedup();
        connections
    }

    async fn open_connections(&self) -> usize {
        settle().await;
        self.heard().await.iter().flatten().count()
    }
}

async fn answer_http2(stream: DuplexStream, host: Arc<Host>, _open: Arc<()>) {
    let Ok(mut server) = h2::server::handshake(stream).await else { return };
    while let Some(Ok((_, mut respond))) = server.accept().await {
        let response = Response::builder().header("pod", &host.endpoint().pod_uid);
        respond.send_response(response.body(()).unwrap(), true).unwrap();
    }
}

async fn settle() {
    sleep(Duration::from_millis(1)).await;
}

/// The bytes that can be read now. `None` at the end of the stream.
async fn waiting(stream: &mut DuplexStream) -> Option<String> {
    let mut bytes = Vec::with_capacity(4096);
    let read = pin!(tokio::task::coop::unconstrained(stream.read_buf(&mut bytes)));
    match read.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Ok(0)) => None,
        _ => Some(String::from_utf8(bytes).unwrap()),
    }
}

fn unprocessed() -> &'static str {
    str::from_utf8(crate::http1::UNPROCESSED).unwrap()
}

#[tokio::test(start_paused = true)]
async fn one_client_needs_one_connection_to_each_endpoint() {
    let shop = Shop::with_endpoints(3);
    assert_eq!(shop.calls(&mut shop.client().await, 100).await, [0, 1, 2]);
}

#[tokio::test(start_paused = true)]
async fn the_servers_are_left_with_no_connection_when_the_last_client_closes() {
    let shop = Shop::with_endpoints(3);
    let mut client = shop.client().await;
    shop.calls(&mut client, 100).await;
    assert_eq!(shop.open_connections().await, 3);
    drop(client);
    sleep(Duration::from_secs(3)).await;
    assert_eq!(shop.open_connections().await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_quiet_client_keeps_only_one_connection() {
    let shop = Shop::with_endpoints(3);
    let mut client = shop.client().await;
    shop.calls(&mut client, 100).await;
    sleep(Duration::from_secs(16)).await;
    assert_eq!(shop.open_connections().await, 1);
}

#[tokio::test(start_paused = true)]
async fn an_authenticated_connection_serves_its_client_alone_and_that_uses_no_other() {
    for header in ["Authorization: NTLM TlRM", "proxy-authorization: negotiate YII"] {
        let shop = Shop::with_endpoints(3);
        let mut user = shop.client().await;
        let mut other = shop.client().await;
        shop.calls(&mut user, 20).await;
        let own = shop.call(&mut user, &format!("GET / HTTP/1.1\r\n{header}\r\n\r\n")).await;
        assert_eq!(shop.calls(&mut user, 50).await, [own]);
        assert!(!shop.calls(&mut other, 50).await.contains(&own));

        drop(user);
        assert!(!shop.calls(&mut other, 50).await.contains(&own));
        assert_eq!(shop.heard().await[own], None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_does_not_outlive_its_authenticated_connection() {
    let shop = Shop::with_endpoints(3);
    let mut user = shop.client().await;
    let own = shop.call(&mut user, "GET / HTTP/1.1\r\nAuthorization: NTLM TlRM\r\n\r\n").await;
    user.write_all(POST.as_bytes()).await.unwrap();
    shop.receiver_of(POST).await;
    shop.say(own, unprocessed()).await;
    assert_eq!(waiting(&mut user).await, None);
    assert_eq!(shop.servers.lock().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn connections_that_their_servers_closed_cost_no_request() {
    let shop = Shop::with_endpoints(3);
    let mut client = shop.client().await;
    let used = shop.calls(&mut client, 100).await;
    sleep(Duration::from_secs(1)).await;
    used.into_iter().for_each(|connection| shop.close(connection));
    assert_eq!(shop.calls(&mut client, 100).await, [3, 4, 5]);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_crosses_the_apps_close_is_sent_again_whole() {
    let shop = Shop::with_endpoints(1);
    let mut client = shop.client().await;
    shop.call(&mut client, POST).await;
    client.write_all(POST.as_bytes()).await.unwrap();
    assert_eq!(shop.receiver_of(POST).await, 0);
    shop.say(0, unprocessed()).await;
    assert_eq!(shop.receiver_of(POST).await, 1);
    shop.say(1, OK).await;
    assert_eq!(waiting(&mut client).await.as_deref(), Some(OK));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_the_app_may_have_acted_on_is_not_sent_again() {
    for (last_words, expected) in
        [("", None), ("HTTP/1.1 408 Slow\r\n\r\n", Some("HTTP/1.1 408 Slow\r\n\r\n"))]
    {
        let shop = Shop::with_endpoints(1);
        let mut client = shop.client().await;
        shop.call(&mut client, POST).await;
        client.write_all(POST.as_bytes()).await.unwrap();
        shop.receiver_of(POST).await;
        shop.say(0, last_words).await;
        shop.close(0);
        settle().await;
        assert_eq!(waiting(&mut client).await.as_deref(), expected);
        assert_eq!(shop.servers.lock().len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_sees_its_servers_close_within_a_second_and_at_once_after_a_response() {
    for (idle_seconds, expected_seconds) in [(0, 0), (30, 1)] {
        let shop = Shop::with_endpoints(1);
        let mut client = shop.client().await;
        shop.call(&mut client, POST).await;
        sleep(Duration::from_secs(idle_seconds)).await;
        shop.close(0);
        let closed = Instant::now();
        let rest = timeout(Duration::from_secs(9), client.read_to_end(&mut Vec::new())).await;
        assert_eq!((rest.unwrap().unwrap(), closed.elapsed().as_secs()), (0, expected_seconds));
    }
}

#[tokio::test(start_paused = true)]
async fn an_open_connection_goes_on_when_its_service_has_no_endpoint_left() {
    let shop = Shop::with_endpoints(1);
    let mut client = shop.client().await;
    shop.call(&mut client, POST).await;
    shop.scale_to(0);
    assert_eq!(shop.calls(&mut client, 3).await, [0]);

    sleep(Duration::from_secs(1)).await;
    shop.close(0);
    client.write_all(POST.as_bytes()).await.unwrap();
    settle().await;
    let reply = waiting(&mut client).await.unwrap();
    assert!(reply.starts_with("HTTP/1.1 503 "), "{reply}");
    assert!(reply.contains("proxy-status: borough; error=destination_unavailable"), "{reply}");
}

#[tokio::test(start_paused = true)]
async fn a_connection_on_which_a_server_said_too_much_is_not_given_to_another_request() {
    let shop = Shop::with_endpoints(2);
    let mut client = shop.client().await;
    shop.calls(&mut client, 50).await;
    let pooled = 1 - shop.call(&mut client, POST).await;
    shop.say(pooled, OK).await;
    assert!(!shop.calls(&mut client, 50).await.contains(&pooled));
}

#[tokio::test(start_paused = true)]
async fn one_http2_connection_reaches_later_pods_of_a_large_service_with_few_connections() {
    let open = Arc::new(());
    let shop = Shop::new(40, Some(open.clone()));
    let (mut client, connection) = h2::client::handshake(shop.client().await).await.unwrap();
    tokio::spawn(connection);
    let mut reached = HashSet::new();
    for endpoints in [40, 50] {
        shop.scale_to(endpoints);
        let started = Instant::now();
        while reached.len() < endpoints {
            let request = Request::get("http://shop/").body(()).unwrap();
            let response = client.send_request(request, true).unwrap().0.await.unwrap();
            reached.insert(response.headers()["pod"].clone());
            sleep(Duration::from_millis(20)).await;
            assert!(started.elapsed() < Duration::from_secs(120), "{} pods", reached.len());
            // The test and the shop hold one each, and a connection that gives way may be closing.
            assert!(Arc::strong_count(&open) - 2 <= 33);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_connection_whose_close_would_be_reported_is_taken_from_the_pool_after_a_pause() {
    for (identity, connections) in [("id", 3), ("", 5)] {
        let shop = Shop::with_endpoints(0);
        *shop.identity.lock() = identity;
        shop.scale_to(3);
        let mut client = shop.client().await;
        shop.calls(&mut client, 60).await;
        sleep(Duration::from_secs(1)).await;
        shop.calls(&mut client, 60).await;
        // The client's own last connection is replaced too, unless it is the first to be chosen.
        let made = shop.servers.lock().len();
        assert!((connections..=connections + usize::from(identity.is_empty())).contains(&made));
    }
}

#[tokio::test(start_paused = true)]
async fn bytes_that_come_late_on_a_used_connection_do_not_reach_the_next_client() {
    let shop = Shop::with_endpoints(1);
    let mut client = shop.client().await;
    shop.call(&mut client, "HEAD / HTTP/1.1\r\n\r\n").await;
    client.write_all(POST.as_bytes()).await.unwrap();
    shop.receiver_of(POST).await;
    shop.say(0, "the body of the HEAD").await;
    let reply = waiting(&mut client).await.unwrap();
    assert!(reply.starts_with("HTTP/1.1 502 ") && !reply.contains("HEAD"), "{reply}");
}
