//! The dashboard's guards, on the wire. `tests/browser` has what takes a browser.

use std::{fs, sync::Arc};

use anyhow::{Result, ensure};
use borough_api::{
    Token,
    channel::{self, Transport},
    fleet::Fleet,
    listen,
    v1::{CertifyRequest, identity_service_client::IdentityServiceClient},
};
use borough_config::{Role, ports};
use borough_dashboard::{Dashboard, SharedConfig};
use borough_demo::sandbox::{Pod, PodSpec, Process, Sandbox, eventually};
use borough_pki::{CertificateDer, PendingKey, Side, ca::AdminCommand, tls::Keyring};
use rustls::{
    ClientConfig, RootCertStore, client::verify_server_name, pki_types::ServerName,
    server::ParsedCertificate,
};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{
    ca::{order, stored},
    fleet::Folders,
};

const SERVICE: &str = "borough-main-dashboard.shop.svc";

struct Site {
    address: String,
    host: String,
    /// What a login proxy trusts. With `None` it speaks plain HTTP.
    roots: Option<Vec<CertificateDer<'static>>>,
}

/// A response's head, and its connection.
struct Answer {
    head: String,
    open: BufReader<Box<dyn Transport>>,
}

fn pod_as_dashboard(sandbox: &mut Sandbox, namespace: &str) -> Pod {
    let account = sandbox.plane.plane.object_name(Role::Dashboard);
    let namespace = namespace.parse().ok();
    sandbox.add_pod(PodSpec { namespace, meshed: false, ..PodSpec::meshed(&account, &[]) }).unwrap()
}

/// Asks the plane for a certificate with the pod's token, and looks at its names.
async fn is_certified_for_the_service(sandbox: &Sandbox, pod: &Pod) -> bool {
    let ca = stored(sandbox);
    let trust = ca.root_set().trust(ca.trust_domain(), ["shop".parse().unwrap()]).unwrap();
    let address: Arc<str> = pod.proxy.plane_address.as_str().into();
    let dial = move || channel::dial_tcp(address.clone());
    let plane = channel::to_plane(&Keyring::anonymous(trust), ca.trust_domain().clone(), dial);
    let token = Token::new(&fs::read_to_string(&pod.proxy.token_file).unwrap()).unwrap();
    let key = PendingKey::generate().unwrap();
    let certified = eventually(async || {
        let mut client = IdentityServiceClient::new(plane.clone());
        let request = token.request(CertifyRequest { csr: key.csr().to_vec() });
        Ok(client.certify(request).await?.into_inner())
    });
    let leaf = CertificateDer::from(certified.await.unwrap().chain.remove(0));
    let name = ServerName::try_from(SERVICE).unwrap();
    verify_server_name(&ParsedCertificate::try_from(&leaf).unwrap(), &name).is_ok()
}

async fn plane() -> (Sandbox, Process, TempDir) {
    let root = tempfile::tempdir().unwrap();
    let sandbox = Sandbox::create(root.path(), "shop/main".parse().unwrap(), "ann").unwrap();
    let plane = sandbox.start_plane().await.unwrap();
    (sandbox, plane, root)
}

impl Site {
    /// With the path of its link.
    fn local(sandbox: &Sandbox) -> (Self, String) {
        Self::serving(Dashboard::local(sandbox.client("ann"), 0).unwrap())
    }

    fn serving((dashboard, link): (Dashboard, String)) -> (Self, String) {
        tokio::spawn(dashboard.serve());
        let (port, path) = link.strip_prefix("http://127.0.0.1:").unwrap().split_once('/').unwrap();
        let address = format!("127.0.0.1:{port}");
        (Self { host: address.clone(), address, roots: None }, format!("/{path}"))
    }

    /// Returns once the dashboard has its certificate.
    async fn shared(sandbox: &mut Sandbox) -> Self {
        let pod = pod_as_dashboard(sandbox, "shop");
        let listener = listen::bind((pod.address, ports::DASHBOARD).into()).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let config = SharedConfig {
            plane: sandbox.plane.plane.clone(),
            address: sandbox.plane_address(ports::API).to_string(),
            control_address: pod.proxy.plane_address.clone(),
            token_file: pod.proxy.token_file.clone(),
            trust_dir: pod.proxy.trust_dir.clone(),
            host: "mesh.test".parse().unwrap(),
        };
        let dashboard = Dashboard::shared(config, listener);
        let is_ready = dashboard.readiness();
        assert!(!is_ready());
        tokio::spawn(dashboard.serve());
        let certified = eventually(async || {
            ensure!(is_ready(), "the dashboard has no certificate");
            Ok(())
        });
        certified.await.unwrap();
        Self { address, host: "mesh.test".into(), roots: Some(stored(sandbox).roots()) }
    }

    /// Verifies the dashboard as any HTTPS client does: by the roots, and by the name that it dials.
    async fn handshake(&self) -> Result<TlsStream<TcpStream>> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.roots.iter().flatten().cloned());
        #[expect(deprecated, reason = "ring is the one backend")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let builder = ClientConfig::builder_with_provider(provider);
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        let config = builder.with_root_certificates(roots).with_no_client_auth();
        let stream = TcpStream::connect(&self.address).await?;
        Ok(TlsConnector::from(Arc::new(config)).connect(SERVICE.try_into()?, stream).await?)
    }

    async fn get(&self, path: &str, headers: &[&str]) -> Answer {
        let headers: String = headers.iter().map(|line| format!("{line}\r\n")).collect();
        let request = format!("GET {path} HTTP/1.1\r\nhost: {}\r\n{headers}\r\n", self.host);
        let stream: Box<dyn Transport> = match self.roots {
            Some(_) => Box::new(self.handshake().await.unwrap()),
            None => Box::new(TcpStream::connect(&self.address).await.unwrap()),
        };
        let mut stream = BufReader::new(stream);
        stream.write_all(request.as_bytes()).await.unwrap();
        stream.flush().await.unwrap();
        let mut head = String::new();
        while stream.read_line(&mut head).await.unwrap() > "\r\n".len() {}
        Answer { head, open: stream }
    }

    async fn body(&self, path: &str, header: &str) -> String {
        let mut answer = self.get(path, &[header, "connection: close"]).await;
        let mut body = String::new();
        answer.open.read_to_string(&mut body).await.unwrap();
        body
    }

    async fn status(&self, path: &str, headers: &[&str]) -> u16 {
        self.get(path, headers).await.status()
    }
}

impl Answer {
    fn status(&self) -> u16 {
        self.head[9..12].parse().unwrap()
    }

    fn header(&self, name: &str) -> &str {
        let value = self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        value.unwrap_or_else(|| panic!("no {name} in {}", self.head))
    }
}

fn bearer(sandbox: &Sandbox, user: &str) -> String {
    format!("authorization: Bearer {}", sandbox.folder.user_token(user).unwrap().expose())
}

/// The body of a page of a local dashboard, as this user sees it.
pub async fn page_for(sandbox: &Sandbox, user: &str, page: &str) -> String {
    let (site, link) = Site::serving(Dashboard::local(sandbox.client(user), 0).unwrap());
    let (folder, _) = link.rsplit_once('/').unwrap();
    let opened = site.get(&link, &[]).await;
    let (cookie, _) = opened.header("set-cookie").split_once("; ").unwrap();
    site.body(&format!("{folder}/{page}"), &format!("cookie: {cookie}")).await
}

#[tokio::test]
async fn a_local_dashboard_answers_only_the_first_to_bring_its_key() {
    let (sandbox, _plane, _root) = plane().await;
    let (site, link) = Site::local(&sandbox);
    let (folder, _) = link.rsplit_once('/').unwrap();
    // Neither a wrong key nor another site's request uses the link up.
    assert_eq!(site.status(&format!("{link}0"), &[]).await, 401);
    assert_eq!(site.status(&link, &["origin: http://other.test"]).await, 403);

    let opened = site.get(&link, &[]).await;
    let (cookie, attributes) = opened.header("set-cookie").split_once("; ").unwrap();
    assert_eq!(attributes, format!("Path={folder}/; HttpOnly; SameSite=Strict"));
    let cookie = format!("cookie: other=é; {cookie}");
    assert_eq!([site.status(&link, &[]).await, site.status(&link, &[&cookie]).await], [401, 303]);

    for page in ["", "graph", "tap", "trust", "events?target=shop"] {
        let page = format!("{folder}/{page}");
        assert_eq!(site.status(&page, &[&cookie]).await, 200, "{page}");
        for wrong in
            [&cookie[..cookie.len() - 1], "cookie: borough-session=", &bearer(&sandbox, "ann")]
        {
            assert_eq!(site.status(&page, &[wrong]).await, 401, "{page}");
        }
    }
    assert_eq!(site.status("/", &[&cookie]).await, 404);
    let rebound = Site { host: "other.test".into(), ..site };
    assert_eq!(rebound.status(&format!("{folder}/"), &[&cookie]).await, 421);
}

#[tokio::test]
async fn a_shared_dashboard_has_only_each_requests_rights_and_guards_every_answer() {
    let (mut sandbox, _plane, _root) = plane().await;
    let site = Site::shared(&mut sandbox).await;
    let ann = bearer(&sandbox, "ann");
    let eve = bearer(&sandbox, "eve");
    let cases: [(&str, &[&str], u16); 13] = [
        ("/", &[&ann], 200),
        ("/", &[&eve], 403),
        ("/", &[], 401),
        ("/", &["authorization: Bearer made-up"], 401),
        ("/", &[&ann, "origin: https://other.test"], 403),
        ("/", &[&ann, "host: other.test"], 421),
        ("/?window=2h", &[&ann], 400),
        ("/workload", &[&ann], 400),
        ("/workload?target=shop/Deployment/nobody", &[&ann], 404),
        ("/open", &[&ann], 404),
        ("/events?target=shop", &[&ann], 200),
        ("/events?target=shop", &[&eve], 403),
        ("/style.css", &[], 200),
    ];
    // Often enough that connections to the plane pass from one visitor to another.
    for (path, headers, status) in cases.repeat(3) {
        let answer = site.get(path, headers).await;
        assert_eq!(answer.status(), status, "{path}");
        let policy = answer.header("content-security-policy");
        assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"));
        assert!(policy.contains("frame-ancestors 'none'"));
        let others = ["x-content-type-options", "cache-control", "referrer-policy"];
        assert_eq!(others.map(|name| answer.header(name)), ["nosniff", "no-store", "no-referrer"]);
    }
    let crowd = Vec::from_iter((0..200).map(|number| format!("x-{number}: 1")));
    assert_eq!(site.status("/", &Vec::from_iter(crowd.iter().map(String::as_str))).await, 431);
    assert_eq!(site.status("/", &[&format!("x: {}", "x".repeat(64 * 1024))]).await, 431);
}

#[tokio::test]
async fn a_shared_dashboard_serves_no_request_that_comes_in_plaintext() {
    let (mut sandbox, _plane, _root) = plane().await;
    let site = Site::shared(&mut sandbox).await;
    let ann = bearer(&sandbox, "ann");
    assert_eq!(site.status("/", &[&ann]).await, 200);
    let plain = Site { roots: None, ..site };
    assert_eq!(plain.status("/", &[&ann]).await, 400);
    assert!(plain.body("/", &ann).await.contains("speaks only HTTPS"));
}

#[tokio::test]
async fn a_shared_dashboards_certificate_is_no_clients() {
    let (mut sandbox, _plane, _root) = plane().await;
    let connection = Site::shared(&mut sandbox).await.handshake().await.unwrap();
    let chain = connection.get_ref().1.peer_certificates().unwrap();
    let ca = stored(&sandbox);
    let trust = ca.root_set().trust(ca.trust_domain(), ["shop".parse().unwrap()]).unwrap();
    let is_accepted = |side| trust.verify(chain, side, std::time::SystemTime::now()).is_ok();
    assert_eq!([Side::Server, Side::Client].map(is_accepted), [true, false]);
}

#[tokio::test]
async fn only_the_dashboards_account_in_the_planes_namespace_is_certified_for_its_host() {
    let (mut sandbox, _plane, _root) = plane().await;
    let lab = "lab".parse().unwrap();
    sandbox.offer(&lab).unwrap();
    sandbox.enroll(&lab, "lea").unwrap();
    let of_a_member = pod_as_dashboard(&mut sandbox, "lab");
    let of_another_account = sandbox.add_pod(PodSpec::meshed("web", &[])).unwrap();
    let dashboard = pod_as_dashboard(&mut sandbox, "shop");
    assert!(is_certified_for_the_service(&sandbox, &dashboard).await);
    assert!(!is_certified_for_the_service(&sandbox, &of_a_member).await);
    assert!(!is_certified_for_the_service(&sandbox, &of_another_account).await);
}

#[tokio::test]
async fn a_shared_dashboard_follows_the_plane_to_a_new_ca() {
    let (mut sandbox, _plane, _root) = plane().await;
    let site = Site::shared(&mut sandbox).await;
    order(&sandbox, AdminCommand::Compromised).await.unwrap();
    let site = Site { roots: Some(stored(&sandbox).roots()), ..site };
    eventually(async || site.handshake().await).await.unwrap();
}

#[tokio::test]
async fn a_shared_dashboard_offers_no_fleet() {
    let (mut sandbox, _plane, _root) = plane().await;
    let site = Site::shared(&mut sandbox).await;
    let ann = bearer(&sandbox, "ann");
    for path in ["/fleet", "/plane-0/", "/plane-0/events?target=shop"] {
        assert_eq!(site.status(path, &[&ann]).await, 404, "{path}");
    }
    assert!(site.body("/fleet", &ann).await.contains("borough dashboard --fleet"));
    let overview = site.body("/", &ann).await;
    assert!(overview.contains("./trust") && !overview.contains("fleet"), "{overview}");
}

#[tokio::test]
async fn the_fleet_and_its_planes_pages_take_the_cookie_and_lead_to_listed_planes_only() {
    let (sandbox, _plane, _root) = plane().await;
    let fleet = Fleet::new(Folders::default().with("east", &sandbox, "ann"));
    let (site, link) = Site::serving(Dashboard::with_fleet(None, fleet, 0).unwrap());
    let (root, _) = link.rsplit_once('/').unwrap();
    let opened = site.get(&link, &[]).await;
    let cookie = format!("cookie: {}", opened.header("set-cookie").split_once(';').unwrap().0);
    let folder = eventually(async || {
        let page = site.body(&format!("{root}/"), &cookie).await;
        let folder = page.split('"').find_map(|value| value.strip_prefix("./plane-"));
        folder.map(|it| format!("plane-{it}")).ok_or_else(|| anyhow::anyhow!("{page}"))
    });
    let folder = folder.await.unwrap();

    for (page, status) in [
        ("fleet".to_owned(), 200),
        (folder.clone(), 200),
        (format!("{folder}trust"), 200),
        (format!("{folder}events?target=shop"), 200),
        (format!("{folder}fleet"), 404),
        (format!("{folder}open"), 404),
        ("plane-0/".to_owned(), 404),
        ("graph".to_owned(), 404),
    ] {
        let page = format!("{root}/{page}");
        assert_eq!(
            [site.status(&page, &[&cookie]).await, site.status(&page, &[]).await],
            [status, 401],
            "{page}"
        );
    }
}

#[tokio::test]
async fn a_fifth_tap_is_refused_until_one_is_closed() {
    let (mut sandbox, _plane, _root) = plane().await;
    let site = Site::shared(&mut sandbox).await;
    let ann = bearer(&sandbox, "ann");
    let mut taps = Vec::new();
    for _ in 0..5 {
        taps.push(site.get("/events?target=shop", &[&ann]).await);
    }
    assert_eq!(Vec::from_iter(taps.iter().map(Answer::status)), [200, 200, 200, 200, 429]);
    taps.remove(0);
    let reopened = eventually(async || {
        ensure!(site.status("/events?target=shop", &[&ann]).await == 200, "there is no room");
        Ok(())
    });
    reopened.await.unwrap();
}
