//! What becomes of a connection to a server when its client has gone.

use std::{
    future::pending,
    io,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use borough_api::{
    catalog::Service,
    v1::{CallRules, Endpoint},
};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream, duplex},
    sync::Semaphore,
    task::JoinSet,
    time::{Instant, sleep},
};

use crate::{
    balance::{Balancer, Balancers, Host, KEEP_TIME},
    memory::Account,
    metrics::ConnectionMetrics,
    outbound::plan,
    relay::relay,
    upstream::{Connect, Dialer, Dialling, Pool, Upstream},
    view::{Destination, SharedView, View},
};

const CLOSE: &str = "GET / HTTP/1.1\r\nConnection: close\r\n\r\n";
const GET: &str = "GET / HTTP/1.1\r\n\r\n";
const STAYS: &str =
    "HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: keep-alive\r\nKeep-Alive: max=9\r\n\r\nhi";
const CLOSES: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nhi";
const MISSING: &str = "HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n";
const MANY_WORKERS: usize = 1000;

/// One endpoint. Each of its workers serves one connection until that closes.
struct Server {
    view: SharedView,
    balancer: Arc<Balancer>,
    pool: Mutex<Weak<Pool>>,
    workers: Semaphore,
    dials: AtomicUsize,
    /// Each request, with the number of its connection.
    heard: Mutex<Vec<(usize, String)>>,
    /// What it does with the next request that is not its connection's first: it says this, and closes.
    last_words: Mutex<Option<&'static str>>,
    is_down: AtomicBool,
    /// It leaves a connection open after its first response, and never reads from it again.
    reads_once: AtomicBool,
}

impl Connect for Server {
    fn connect(self: Arc<Self>, _: Arc<Host>) -> Dialling {
        if self.is_down.load(Relaxed) {
            return Box::pin(async { Err(io::ErrorKind::ConnectionRefused.into()) });
        }
        let (near, far) = duplex(1 << 16);
        let number = self.dials.fetch_add(1, Relaxed);
        tokio::spawn(self.serve(far, number));
        let mut upstream = Upstream::over(Box::new(near), ConnectionMetrics::unobserved());
        upstream.reports_idle_close = true;
        upstream.keep_time = Some(KEEP_TIME);
        Box::pin(async { Ok(upstream) })
    }

    fn dialer_for(self: Arc<Self>, _: &Destination) -> Arc<Dialer> {
        unreachable!("the Service has no routes")
    }

    fn existing_pool(&self) -> Option<Arc<Pool>> {
        self.pool.lock().upgrade()
    }

    fn pool(&self) -> Arc<Pool> {
        let pool = self.existing_pool().unwrap_or_else(Pool::start);
        *self.pool.lock() = Arc::downgrade(&pool);
        pool
    }

    fn unconnected_metrics(&self) -> ConnectionMetrics {
        ConnectionMetrics::unobserved()
    }

    fn count_failure(&self, _: Option<&Host>, _: &io::Error) {}
}

impl Server {
    fn with_workers(count: usize) -> Arc<Self> {
        Self::behind(Service::default(), count)
    }

    fn behind(mut service: Service, workers: usize) -> Arc<Self> {
        let endpoint = Endpoint {
            pod_uid: "shop".into(),
            spiffe_id: "id".into(),
            target_ports: [(80, 80)].into(),
            ..Default::default()
        };
        service.endpoints.insert("shop".into(), endpoint);
        let mut first_view = View::default();
        first_view.catalog.insert("a/shop", service);
        let view = SharedView::default();
        view.store(Some(first_view.into()));
        let destination = Destination::Service { service: "a/shop".into(), port: 80 };
        Arc::new(Self {
            balancer: Balancers::new(view.clone(), [10, 0, 0, 1].into()).of(&destination),
            view,
            pool: Mutex::default(),
            workers: Semaphore::new(workers),
            dials: AtomicUsize::default(),
            heard: Mutex::default(),
            last_words: Mutex::default(),
            is_down: AtomicBool::default(),
            reads_once: AtomicBool::default(),
        })
    }

    /// It has passed its trial, and one connection to it is kept.
    async fn with_kept_connection(workers: usize) -> Arc<Self> {
        let server = Self::with_workers(workers);
        server.calls(CLOSE, 40).await;
        assert_eq!(server.last_heard().1, GET);
        server
    }

    async fn serve(self: Arc<Self>, stream: DuplexStream, number: usize) -> io::Result<()> {
        let _worker = self.workers.acquire().await;
        let mut stream = BufReader::new(stream);
        let mut is_first = true;
        loop {
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                if stream.read_line(&mut head).await? == 0 {
                    return Ok(());
                }
            }
            let closes = head.contains("close") || head.contains("HTTP/1.0");
            let usual = if head.starts_with("GET /missing ") { MISSING } else { STAYS };
            if head.starts_with("GET /slow ") {
                sleep(Duration::from_secs(5)).await;
            }
            self.heard.lock().push((number, head));
            let last_words = self.last_words.lock().take_if(|_| !is_first);
            if let Some(response) = last_words.or(closes.then_some(CLOSES)) {
                return stream.write_all(response.as_bytes()).await;
            }
            stream.write_all(usual.as_bytes()).await?;
            if self.reads_once.load(Relaxed) {
                return pending().await;
            }
            if self.is_down.load(Relaxed) {
                return Ok(());
            }
            is_first = false;
        }
    }

    async fn dial(self: &Arc<Self>) -> io::Result<DuplexStream> {
        let dialer = Dialer::new(self.balancer.clone(), self.clone());
        let plan = plan(dialer, &self.view, &Account::default()).await?;
        let (app, mut client) = duplex(1 << 16);
        tokio::spawn(async move { relay(&mut client, plan).await });
        Ok(app)
    }

    /// One request on a new connection, and a pause of a millisecond. A client that has asked to close
    /// reads to the end, and any other closes when it has its response.
    async fn call(self: &Arc<Self>, request: &str) -> String {
        let mut app = self.dial().await.unwrap();
        app.write_all(request.as_bytes()).await.unwrap();
        let mut response = Vec::with_capacity(1024);
        if request.contains("close") {
            app.read_to_end(&mut response).await.unwrap();
        } else {
            app.read_buf(&mut response).await.unwrap();
        }
        drop(app);
        sleep(Duration::from_millis(1)).await;
        String::from_utf8(response).unwrap()
    }

    /// Returns how many connections the calls made.
    async fn calls(self: &Arc<Self>, request: &str, count: usize) -> usize {
        let before = self.dials.load(Relaxed);
        let expected = if request == GET { STAYS } else { CLOSES };
        for _ in 0..count {
            assert_eq!(self.call(request).await, expected);
        }
        self.dials.load(Relaxed) - before
    }

    fn last_heard(&self) -> (usize, String) {
        self.heard.lock().last().unwrap().clone()
    }

    fn open_connections(&self) -> usize {
        MANY_WORKERS - self.workers.available_permits()
    }
}

#[tokio::test(start_paused = true)]
async fn clients_that_close_or_ask_to_take_turns_on_one_connection() {
    for request in [CLOSE, GET] {
        let server = Server::with_workers(MANY_WORKERS);
        server.calls(request, 40).await;
        assert_eq!(server.calls(request, 50).await, 0);
        assert_eq!(server.last_heard().1, GET);
    }
}

#[tokio::test(start_paused = true)]
async fn an_app_that_seldom_connects_has_its_close_passed_on() {
    let server = Server::with_workers(MANY_WORKERS);
    for _ in 0..10 {
        assert_eq!(server.calls(CLOSE, 1).await, 1);
        assert_eq!((server.last_heard().1.as_str(), server.open_connections()), (CLOSE, 0));
        sleep(Duration::from_millis(25)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_kept_connection_closes_when_no_client_comes() {
    let server = Server::with_kept_connection(MANY_WORKERS).await;
    assert_eq!(server.open_connections(), 1);
    sleep(Duration::from_millis(25)).await;
    assert_eq!(server.open_connections(), 0);
}

#[tokio::test(start_paused = true)]
async fn only_so_many_connections_are_kept() {
    let server = Server::with_kept_connection(MANY_WORKERS).await;
    let mut apps = Vec::new();
    for _ in 0..100 {
        apps.push(server.dial().await.unwrap());
    }
    for app in &mut apps {
        app.write_all(GET.as_bytes()).await.unwrap();
        app.read_exact(&mut [0; STAYS.len()]).await.unwrap();
    }
    drop(apps);
    sleep(Duration::from_millis(1)).await;
    assert_eq!(server.open_connections(), 64);
}

#[tokio::test(start_paused = true)]
async fn a_server_of_one_connection_at_a_time_fails_its_trials_and_loses_little_to_them() {
    let server = Server::with_workers(1);
    let began = Instant::now();
    assert_eq!(server.calls(CLOSE, 2000).await, 2000);
    let hidden = server.heard.lock().iter().filter(|(_, request)| request == GET).count();
    assert!((1..=6).contains(&hidden), "{hidden}");
    assert!(began.elapsed() < Duration::from_millis(2200), "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_server_that_never_reads_a_second_request_fails_its_trials_and_loses_no_call() {
    for request in [CLOSE, GET] {
        let server = Server::with_workers(10_000);
        server.reads_once.store(true, Relaxed);
        let began = Instant::now();
        assert_eq!(server.calls(request, 2000).await, 2000);
        assert_eq!(server.heard.lock().len(), 2000);
        assert!((2200..3300).contains(&began.elapsed().as_millis()), "{:?}", began.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_trial_leaves_its_request_the_time_to_go_again_within_its_timeout() {
    let mut service = Service::default();
    service.spec.rules = Some(CallRules { timeout_millis: 50, ..CallRules::default() });
    let server = Server::behind(service, MANY_WORKERS);
    server.reads_once.store(true, Relaxed);
    let began = Instant::now();
    server.calls(CLOSE, 10).await;
    assert!(began.elapsed() > Duration::from_millis(25), "no trial was made");
}

#[tokio::test(start_paused = true)]
async fn a_slow_request_goes_only_once_to_a_server_that_has_passed_its_trial() {
    let server = Server::with_kept_connection(MANY_WORKERS).await;
    assert_eq!(server.calls("GET /slow HTTP/1.1\r\nConnection: close\r\n\r\n", 1).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_its_client_and_then_its_server_give_up_does_not_go_again() {
    let server = Server::with_kept_connection(MANY_WORKERS).await;
    let before = server.heard.lock().len();
    *server.last_words.lock() = Some("");
    let mut app = server.dial().await.unwrap();
    app.write_all(GET.as_bytes()).await.unwrap();
    drop(app);
    sleep(Duration::from_secs(1)).await;
    assert_eq!(server.heard.lock().len(), before + 1);
}

#[tokio::test(start_paused = true)]
async fn a_connection_is_not_kept_after_an_error() {
    let server = Server::with_kept_connection(MANY_WORKERS).await;
    assert_eq!(server.call("GET /missing HTTP/1.1\r\n\r\n").await, MISSING);
    assert_eq!(server.open_connections(), 0);
}

#[tokio::test(start_paused = true)]
async fn kept_connections_that_take_every_worker_hold_up_another_caller_only_briefly() {
    let server = Server::with_kept_connection(2).await;
    server.workers.acquire().await.unwrap().forget();
    let mut busy_app = JoinSet::new();
    let called = server.clone();
    busy_app.spawn(async move { called.calls(CLOSE, 10_000).await });
    let began = Instant::now();
    let _worker = server.workers.acquire().await.unwrap();
    assert!((100..=220).contains(&began.elapsed().as_millis()), "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_request_that_meets_the_end_of_a_kept_connection_goes_on_a_new_one() {
    let unprocessed = str::from_utf8(crate::http1::UNPROCESSED).unwrap();
    for last_words in ["", unprocessed, "the rest of an earlier body"] {
        let server = Server::with_kept_connection(MANY_WORKERS).await;
        *server.last_words.lock() = Some(last_words);
        assert_eq!(server.calls(CLOSE, 1).await, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_ends_with_its_connection_comes_whole() {
    let server = Server::with_kept_connection(MANY_WORKERS).await;
    *server.last_words.lock() = Some("HTTP/1.1 200 OK\r\nConnection: X-Hop\r\n\r\nall of it");
    let expected = "HTTP/1.1 200 OK\r\nConnection: close, X-Hop\r\n\r\nall of it";
    assert_eq!(server.call(CLOSE).await, expected);
    assert_eq!(server.open_connections(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_cannot_be_repeated_has_a_connection_to_itself() {
    for request in [
        "DELETE / HTTP/1.1\r\nConnection: close\r\n\r\n",
        "GET / HTTP/1.1\r\nAuthorization: NTLM TlRM\r\n\r\n",
        "GET / HTTP/1.1\r\nAuthorization: NTLM TlRM\r\nConnection: close\r\n\r\n",
    ] {
        let server = Server::with_kept_connection(MANY_WORKERS).await;
        let (kept, _) = server.last_heard();
        server.call(request).await;
        assert_eq!(server.last_heard(), (kept + 1, request.to_owned()));
        assert_eq!(server.open_connections(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_has_been_authenticated_is_not_kept_after_a_later_request() {
    let server = Server::with_kept_connection(MANY_WORKERS).await;
    let mut app = server.dial().await.unwrap();
    for request in [GET, "GET / HTTP/1.1\r\nAuthorization: NTLM TlRM\r\n\r\n", GET] {
        app.write_all(request.as_bytes()).await.unwrap();
        app.read_exact(&mut [0; STAYS.len()]).await.unwrap();
    }
    drop(app);
    sleep(Duration::from_millis(1)).await;
    assert_eq!(server.open_connections(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_request_of_http_1_0_goes_as_it_came_and_ends_its_connection() {
    const OLD: &str = "GET / HTTP/1.0\r\nConnection: close\r\n\r\n";
    let server = Server::with_kept_connection(MANY_WORKERS).await;
    server.calls(OLD, 1).await;
    assert_eq!((server.last_heard().1.as_str(), server.open_connections()), (OLD, 0));
}

#[tokio::test(start_paused = true)]
async fn a_client_of_another_protocol_or_a_silent_one_gets_a_new_connection() {
    for start in ["\0\r\n\r\n", ""] {
        let server = Server::with_kept_connection(MANY_WORKERS).await;
        let before = server.dials.load(Relaxed);
        let mut app = server.dial().await.unwrap();
        app.write_all(start.as_bytes()).await.unwrap();
        sleep(Duration::from_millis(25)).await;
        assert_eq!(server.dials.load(Relaxed), before + 1);
        assert_eq!(server.last_heard().0 == before, !start.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_dial_fails_when_the_server_has_died_under_a_kept_connection() {
    let server = Server::with_kept_connection(MANY_WORKERS).await;
    server.is_down.store(true, Relaxed);
    assert_eq!(server.call(CLOSE).await, CLOSES);
    assert!(server.dial().await.is_err());
}
