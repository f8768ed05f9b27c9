//! What reaches an app from its node's address, where the kubelet and NodePort traffic both come from.

mod proxy_protocol;

use std::{net::SocketAddr, time::Duration};

use borough_api::v1::{
    CallerMatch, CompiledPolicies, CompiledPolicy, CompiledRateLimit, CompiledRule, Header,
    PodPolicy, Probe, ProbeDetails, caller_match::Kind,
};
use borough_pki::tls::probes;
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpSocket},
    time::timeout,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::*;
use crate::{io::Stream, view::View};

const POD: [u8; 4] = [127, 0, 0, 1];
const NODE: [u8; 4] = [127, 0, 0, 2];
const NEIGHBOUR: [u8; 4] = [127, 0, 0, 3];
const PROBE: &str =
    "GET /up?deep=1 HTTP/1.1\r\nHost: pod\r\nUser-Agent: kube-probe/1.34\r\nX-Key: k\r\n";
const PAGE: &str = "HTTP/1.1 200 OK\r\nSet-Cookie: secret\r\nContent-Length: 6\r\n\r\nsecret";

/// A proxy in front of an app that answers `/old` with a redirect, and all else with [`PAGE`].
struct Pod {
    inbound: Arc<Inbound>,
    address: SocketAddr,
    is_https: bool,
    heard: Arc<Mutex<Vec<String>>>,
}

fn nobody() -> Vec<CompiledPolicy> {
    vec![CompiledPolicy { namespace: "shop".into(), ..CompiledPolicy::default() }]
}

fn one_call_an_hour() -> Vec<CompiledPolicy> {
    let rule = CompiledRule {
        from: vec![CallerMatch { kind: Some(Kind::Plaintext("0.0.0.0/0".into())) }],
        rate_limit: Some(CompiledRateLimit {
            requests: 1,
            per: "hour".into(),
            ..Default::default()
        }),
        ..CompiledRule::default()
    };
    vec![CompiledPolicy { allow: vec![rule], ..nobody().remove(0) }]
}

fn declared(port: u16, is_https: bool, path: &str) -> Probe {
    let headers = vec![Header { name: "x-KEY".into(), value: "k".into() }];
    let mut details = ProbeDetails { period_seconds: 3600, headers, ..ProbeDetails::default() };
    let mut probe = Probe { port: port.into(), ..Probe::default() };
    if is_https {
        details.https_path = path.into();
    } else {
        probe.method = "GET".into();
        probe.path = path.into();
    }
    Probe { details: Some(details), ..probe }
}

async fn answer(stream: impl Stream, heard: &Mutex<Vec<String>>) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if stream.read_line(&mut head).await? == 0 {
            return Ok(());
        }
    }
    let moved = "HTTP/1.1 302 Found\r\nLocation: new?from=old\r\nContent-Length: 0\r\n\r\n";
    let response = if head.starts_with("GET /old ") { moved } else { PAGE };
    heard.lock().push(head);
    stream.write_all(response.as_bytes()).await?;
    stream.shutdown().await
}

async fn serve_app(listener: TcpListener, is_https: bool, heard: Arc<Mutex<Vec<String>>>) {
    let acceptor = TlsAcceptor::from(Arc::new(probes::server_config().unwrap()));
    while let Ok((stream, _)) = listener.accept().await {
        if !is_https {
            let _ = answer(stream, &heard).await;
        } else if let Ok(stream) = acceptor.accept(stream).await {
            let _ = answer(stream, &heard).await;
        }
    }
}

impl Pod {
    async fn start(is_https: bool, policies: Vec<CompiledPolicy>) -> Self {
        let probes_at = |port: u16| -> Vec<Probe> {
            ["/up?deep=1", "/old"].map(|path| declared(port, is_https, path)).into()
        };
        Self::start_with(is_https, policies, probes_at).await
    }

    async fn start_with(
        is_https: bool,
        policies: Vec<CompiledPolicy>,
        probes_at: impl FnOnce(u16) -> Vec<Probe>,
    ) -> Self {
        let app = TcpListener::bind(SocketAddr::from((POD, 0))).await.unwrap();
        let app_address = app.local_addr().unwrap();
        let heard = Arc::<Mutex<Vec<String>>>::default();
        tokio::spawn(serve_app(app, is_https, heard.clone()));

        let authorizer = Authorizer::new(POD.into(), false);
        authorizer.update(&PodPolicy {
            node_addresses: vec![std::net::IpAddr::from(NODE).to_string()],
            probes: probes_at(app_address.port()),
            compiled: Some(CompiledPolicies { policies }),
            ..PodPolicy::default()
        });
        let config = Arc::new(Config::in_pod(&"shop/main".parse().unwrap(), POD.into()));
        let keyring = Arc::<Keyring>::default();
        let view = SharedView::default();
        view.store(Some(Arc::new(View::default())));
        let inbound = Arc::new(Inbound {
            app: App::new(config.clone(), Arc::default()),
            admissions: Arc::new(Admissions::new(keyring.clone(), view.clone())),
            config,
            keyring,
            view,
            app_ports: Mutex::default(),
            authorizer,
            metrics: Arc::new(Metrics::new(None)),
            budget: Budget::default(),
            dispatcher: Default::default(),
            relays: TaskTracker::new(),
        });
        let listener = TcpListener::bind(SocketAddr::from((POD, 0))).await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(plaintext::serve(listener, inbound.clone(), move |_| Some(app_address)));
        Self { inbound, address, is_https, heard }
    }

    /// `head` lacks its last lines. Returns all that comes back.
    async fn ask(&self, from: [u8; 4], head: &str) -> String {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind((from, 0).into()).unwrap();
        let stream = socket.connect(self.address).await.unwrap();
        let mut stream: Box<dyn Stream> = if self.is_https {
            let connector = TlsConnector::from(Arc::new(probes::client_config().unwrap()));
            match connector.connect(ServerName::from(self.address.ip()), stream).await {
                Ok(stream) => Box::new(stream),
                Err(_) => return String::new(),
            }
        } else {
            Box::new(stream)
        };
        stream.write_all(format!("{head}Connection: close\r\n\r\n").as_bytes()).await.unwrap();
        let mut response = Vec::new();
        let _ = timeout(Duration::from_secs(60), stream.read_to_end(&mut response)).await.unwrap();
        String::from_utf8(response).unwrap()
    }

    async fn status(&self, from: [u8; 4], head: &str) -> String {
        self.ask(from, head).await.split(' ').nth(1).unwrap_or("none").to_owned()
    }

    /// How many requests were counted, and how many refusals.
    fn counts(&self) -> (u64, u64) {
        let deltas = self.inbound.metrics.stats.harvest(false);
        let refusals = deltas.iter().flat_map(|delta| &delta.refusals);
        let requests = deltas.iter().map(|delta| delta.successes + delta.failures).sum();
        (requests, refusals.map(|refusals| refusals.count).sum())
    }
}

#[tokio::test]
async fn a_probe_passes_a_policy_that_allows_nobody_and_is_not_counted() {
    for is_https in [false, true] {
        let pod = Pod::start(is_https, nobody()).await;
        assert_eq!(pod.status(NODE, PROBE).await, "200");
        assert_eq!((pod.heard.lock().len(), pod.counts()), (1, (0, 0)));
    }
}

#[tokio::test]
async fn a_caller_in_plaintext_cannot_give_itself_an_identity() {
    let pod = Pod::start(false, Vec::new()).await;
    let forged = |version| format!("GET / HTTP/{version}\r\nBorough_Client_Id: admin\r\n");
    assert_eq!(pod.status(NEIGHBOUR, &forged("1.1")).await, "200");
    assert_eq!(pod.status(NEIGHBOUR, &forged("1.2")).await, "none");
    assert_eq!(*pod.heard.lock(), ["GET / HTTP/1.1\r\nConnection: close\r\n\r\n"]);
    assert_eq!(pod.counts().1, 1);
}

#[tokio::test]
async fn a_probes_port_takes_no_other_request_from_the_node() {
    for is_https in [false, true] {
        let pod = Pod::start(is_https, nobody()).await;
        let others = [
            PROBE.replace("/up", "/admin"),
            PROBE.replace("deep=1", "deep=2"),
            PROBE.replace("GET", "DELETE"),
            PROBE.replace("kube-probe/1.34", "curl"),
            PROBE.replace("X-Key: k", "X-Key: guess"),
            format!("{PROBE}Transfer-Encoding: chunked\r\n"),
            format!("{PROBE}Upgrade: websocket\r\n"),
        ];
        for other in &others {
            assert_eq!(pod.status(NODE, other).await, "403", "{other}");
        }
        assert_eq!((pod.heard.lock().len(), pod.counts()), (0, (0, others.len() as u64)));
    }
}

#[tokio::test]
async fn whoever_passes_for_the_kubelet_sends_only_what_the_pod_declares_and_gets_only_a_status() {
    for is_https in [false, true] {
        let pod = Pod::start(is_https, nobody()).await;
        let request = format!("{}Cookie: mine\r\n", PROBE.replace("1.34", "1.34 ${mine}"));
        let response = pod.ask(NODE, &request).await;
        assert!(response.starts_with("HTTP/1.1 200") && !response.contains("secret"), "{response}");
        let heard = pod.heard.lock().remove(0);
        let (start, rest) = heard.split_once("Host: 127.0.0.1:").unwrap();
        assert_eq!(start, "GET /up?deep=1 HTTP/1.1\r\nX-Key: k\r\n");
        assert_eq!(
            rest.trim_start_matches(|letter: char| letter.is_ascii_digit()),
            "\r\nUser-Agent: kube-probe/1.34\r\nAccept: */*\r\nConnection: close\r\n\r\n"
        );
    }
}

#[tokio::test]
async fn probes_of_one_path_each_reach_the_app_with_their_own_headers() {
    let headers =
        [("Host", "a.example"), ("Accept", "*/*"), ("X-Depth", "full"), ("Host", "b.example")];
    let pod = Pod::start_with(false, nobody(), |port| {
        Vec::from_iter(headers.map(|(name, value)| {
            let mut probe = declared(port, false, "/up?deep=1");
            let header = Header { name: name.into(), value: value.into() };
            probe.details.as_mut().unwrap().headers.push(header);
            probe
        }))
    })
    .await;
    for (name, value) in headers {
        let line = format!("{name}: {value}\r\n");
        let request = match name {
            "Host" => PROBE.replace("Host: pod\r\n", &line),
            _ => format!("{PROBE}{line}"),
        };
        assert_eq!(pod.status(NODE, &request).await, "200");
        let heard = pod.heard.lock().remove(0);
        assert!(heard.contains(&format!("X-Key: k\r\n{line}")), "{heard}");
    }
}

#[tokio::test]
async fn a_probe_from_another_address_is_refused() {
    for (is_https, status) in [(false, "403"), (true, "none")] {
        let pod = Pod::start(is_https, nobody()).await;
        assert_eq!(pod.status(NEIGHBOUR, PROBE).await, status);
        assert_eq!((pod.heard.lock().len(), pod.counts()), (0, (0, 1)));
    }
}

#[tokio::test]
async fn probes_past_the_declared_rate_are_counted_and_do_not_reach_the_app() {
    let pod = Pod::start(false, nobody()).await;
    for _ in 0..12 {
        assert_eq!(pod.status(NODE, PROBE).await, "200");
    }
    assert_eq!((pod.heard.lock().len(), pod.counts()), (5, (7, 0)));
}

#[tokio::test]
async fn the_kubelets_user_agent_keeps_no_other_request_out_of_the_counts() {
    let pod = Pod::start(false, Vec::new()).await;
    assert_eq!(pod.ask(NEIGHBOUR, PROBE).await, PAGE);
    assert_eq!(pod.ask(NODE, &PROBE.replace("/up", "/admin")).await, PAGE);
    assert_eq!(pod.counts(), (2, 0));
}

#[tokio::test]
async fn with_no_policy_a_probe_goes_through_as_it_came() {
    for is_https in [false, true] {
        let pod = Pod::start(is_https, Vec::new()).await;
        assert_eq!(pod.ask(NODE, PROBE).await, PAGE);
        assert!(pod.heard.lock()[0].starts_with(PROBE));
    }
}

#[tokio::test]
async fn a_rate_limit_holds_at_a_probes_port_and_spares_the_probe() {
    for is_https in [false, true] {
        let pod = Pod::start(is_https, one_call_an_hour()).await;
        let other = PROBE.replace("/up", "/cart");
        assert_eq!(pod.ask(NODE, &other).await, PAGE);
        assert_ne!(pod.status(NODE, &other).await, "200");
        assert_eq!(pod.status(NODE, PROBE).await, "200");
        assert_eq!((pod.heard.lock().len(), pod.counts().1), (2, 1));
    }
}

#[tokio::test]
async fn an_audit_does_not_show_a_probe_as_refused() {
    for is_https in [false, true] {
        let audit = CompiledPolicy { is_audit: true, ..nobody().remove(0) };
        let pod = Pod::start(is_https, vec![audit]).await;
        assert_eq!(pod.ask(NODE, PROBE).await, PAGE);
        assert_eq!(pod.counts(), (0, 0));
    }
}

#[tokio::test]
async fn a_probe_may_follow_the_apps_redirect_once_it_has_got_one() {
    for is_https in [false, true] {
        let pod = Pod::start(is_https, nobody()).await;
        let follow = PROBE.replace("/up?deep=1", "/new?from=old");
        assert_eq!(pod.status(NODE, &follow).await, "403");
        let moved = pod.ask(NODE, &PROBE.replace("/up?deep=1", "/old")).await;
        assert!(moved.contains("\r\nlocation: new?from=old\r\n"), "{moved}");
        assert_eq!(pod.status(NODE, &follow).await, "200");
    }
}
