//! What most tests start from: a plane, and the pod `web` that calls the Service `api`.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, bail, ensure};
use borough_api::{
    Client, Token, channel, listen,
    v1::{
        CertifyRequest, DocumentStatus, Resource, StatRequest, StatRow,
        identity_service_client::IdentityServiceClient,
    },
};
use borough_cluster::Store;
use borough_config::ports;
use borough_demo::{
    ADMIN,
    sandbox::{Pod, PodSpec, Process, Sandbox, ServiceSpec, eventually},
};
use borough_pki::{
    PendingKey, Trust,
    tls::{self, Expected, Keyring},
};
use tempfile::TempDir;
use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, TcpStream},
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tonic::{Status, transport::Channel};

pub const SERVICE_PORT: u16 = 17_690;
pub const APP_PORT: u16 = 17_691;

pub struct Mesh {
    pub web: Pod,
    pub api: Pod,
    pub web_proxy: Option<Process>,
    pub api_proxy: Option<Process>,
    pub plane: Option<Process>,
    /// Where api's app listens. The test plays the app.
    pub app: TcpListener,
    pub sandbox: Sandbox,
    /// The folder that stands for the cluster.
    pub dir: TempDir,
}

impl Mesh {
    pub async fn start() -> Self {
        Self::start_with(|_, _, _| ()).await
    }

    /// `adjust` gets the sandbox and the specs of web and api, before anything runs.
    pub async fn start_with(adjust: impl FnOnce(&mut Sandbox, &mut PodSpec, &mut PodSpec)) -> Self {
        let mut mesh = Self::lay_out(adjust);
        mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
        mesh.api_proxy = Some(mesh.api.start_proxy().await.unwrap());
        mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
        mesh
    }

    /// The objects, with nothing running.
    pub fn lay_out(adjust: impl FnOnce(&mut Sandbox, &mut PodSpec, &mut PodSpec)) -> Self {
        // This one process holds every end of every connection, and 1,024 files is a common limit.
        rlimit::increase_nofile_limit(16_384).unwrap();
        let dir = tempfile::tempdir().unwrap();
        let mut sandbox = Sandbox::create(dir.path(), "shop/main".parse().unwrap(), ADMIN).unwrap();
        let mut web = PodSpec::meshed("web", &[]);
        let mut api = PodSpec::meshed("api", &[APP_PORT]);
        sandbox.put_service(ServiceSpec::of("api", SERVICE_PORT, APP_PORT)).unwrap();
        adjust(&mut sandbox, &mut web, &mut api);
        let web = sandbox.add_pod(web).unwrap();
        let api = sandbox.add_pod(api).unwrap();
        let app = listen_in(&api, APP_PORT);
        Self { web, api, web_proxy: None, api_proxy: None, plane: None, app, sandbox, dir }
    }

    pub async fn dial(&self) -> TcpStream {
        self.web.connect("api", SERVICE_PORT).await.unwrap()
    }

    /// One connection from web to api: the client's end, and the server's.
    pub async fn connection(&self) -> (TcpStream, TcpStream) {
        (self.dial().await, soon(self.app.accept()).await.unwrap().0)
    }

    pub fn admin(&self) -> Client {
        self.sandbox.client(ADMIN)
    }

    /// Waits until what api received meets `condition`.
    pub async fn api_row(&self, condition: impl Fn(&StatRow) -> bool) -> StatRow {
        self.row(StatRequest { target: deployment("api"), ..Default::default() }, condition).await
    }

    pub async fn row(&self, request: StatRequest, condition: impl Fn(&StatRow) -> bool) -> StatRow {
        let client = self.admin();
        let window = Duration::from_secs(600).try_into().ok();
        let row = eventually(async || {
            let row = client.stat(StatRequest { window, ..request.clone() }).await?.rows.remove(0);
            ensure!(condition(&row), "{row:?}");
            Ok(row)
        });
        row.await.unwrap()
    }

    /// Until web has failed to reach this Service `count` times, and never reached it.
    pub async fn await_failed_dials(&self, service: &str, count: u64) {
        let to = Resource { kind: "Service".into(), name: service.into(), ..Default::default() };
        let peer = Some(borough_api::v1::stat_request::Peer::To(to));
        let request = StatRequest { target: deployment("web"), peer, ..Default::default() };
        let row = self.row(request, |row| row.tcp.is_some_and(|tcp| tcp.failed == count)).await;
        assert_eq!(row.tcp.unwrap().opened, 0);
    }

    pub async fn trust(&self) -> Trust {
        let login = self.sandbox.folder.login(ADMIN);
        let plane = &self.sandbox.plane.plane;
        let record = login.trust_record(plane, &plane.namespace).await.unwrap();
        Trust::of_record(&record, [plane.namespace.clone()]).unwrap()
    }

    pub fn channel(&self, keyring: &Arc<Keyring>, port: u16) -> Channel {
        let address: Arc<str> = self.sandbox.plane_address(port).to_string().into();
        channel::to_plane(keyring, self.sandbox.plane.trust_domain.clone(), move || {
            channel::dial_tcp(address.clone())
        })
    }

    /// What a proxy does with its token.
    pub async fn certify(&self, token: &Token) -> Result<Arc<Keyring>, Status> {
        let key = PendingKey::generate().unwrap();
        let keyring = Keyring::anonymous(self.trust().await);
        let mut identity = IdentityServiceClient::new(self.channel(&keyring, ports::CONTROL));
        let chain = identity
            .certify(token.request(CertifyRequest { csr: key.csr().to_vec() }))
            .await?
            .into_inner()
            .chain;
        let credential = key.certified(
            chain.into_iter().map(Into::into).collect(),
            &keyring.trust.load(),
            SystemTime::now(),
        );
        keyring.credential.store(Some(Arc::new(credential.unwrap())));
        Ok(keyring)
    }

    pub async fn keyring_of(&self, pod: &Pod) -> Arc<Keyring> {
        self.certify(&self.sandbox.folder.mint(self.sandbox.token_spec(pod).unwrap()).unwrap())
            .await
            .unwrap()
    }

    /// A TLS connection to api's tunnel port, on which the test speaks for itself.
    pub async fn raw_tunnel(
        &self,
        keyring: &Arc<Keyring>,
        alpn: &[u8],
    ) -> std::io::Result<TlsStream<TcpStream>> {
        let id = "spiffe://main.shop.borough/ns/shop/sa/api".parse().unwrap();
        let connector = TlsConnector::from(
            keyring.client_config(Expected { id, pod_uid: Some(self.api.uid.clone()) }, alpn),
        );
        connector
            .connect(
                tls::unused_server_name(),
                TcpStream::connect((self.api.address, ports::TUNNEL)).await?,
            )
            .await
    }
}

pub fn listen_in(pod: &Pod, port: u16) -> TcpListener {
    listen::bind((pod.address, port).into()).unwrap()
}

pub fn deployment(name: &str) -> Option<Resource> {
    Some(Resource { kind: "Deployment".into(), name: name.into(), ..Default::default() })
}

/// Fails a test that would hang.
pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future).await.expect("it never happened")
}

/// Whether a connection waits on `listener` right now.
pub async fn has_caller(listener: &TcpListener) -> bool {
    tokio::task::yield_now().await;
    tokio::time::timeout(Duration::ZERO, listener.accept()).await.is_ok()
}

/// A connection from `caller` to the app behind `listener`, once `name` leads there.
pub async fn connection(
    caller: &Pod,
    name: &str,
    listener: &TcpListener,
) -> (TcpStream, TcpStream) {
    let connected = eventually(async || {
        let mut client = caller.connect(name, SERVICE_PORT).await?;
        tokio::select! {
            accepted = listener.accept() => Ok((client, accepted?.0)),
            ended = client.read_u8() => bail!("{name} refused: {ended:?}"),
        }
    });
    connected.await.unwrap()
}

/// Waits until the plane gives this reason for a document of its own namespace.
pub async fn document_status(sandbox: &Sandbox, name: &str, reason: &str) -> DocumentStatus {
    let client = sandbox.client(ADMIN);
    let status = eventually(async || {
        let documents = client.health().await?.documents;
        let found = documents.iter().find(|it| it.name == name && it.reason == reason);
        found.cloned().with_context(|| format!("{documents:?}"))
    });
    status.await.unwrap()
}

/// Adds a pod and starts its proxy.
pub async fn start_pod(
    sandbox: &mut Sandbox,
    namespace: &str,
    app: &str,
    ports: &[u16],
) -> (Pod, Process) {
    let spec = PodSpec { namespace: namespace.parse().ok(), ..PodSpec::meshed(app, ports) };
    let pod = sandbox.add_pod(spec).unwrap();
    let proxy = pod.start_proxy().await.unwrap();
    (pod, proxy)
}

/// What the sandbox's plane has stored, or null.
pub fn stored_state(sandbox: &Sandbox) -> serde_json::Value {
    let stored = std::fs::read(sandbox.folder.store_file(&sandbox.plane.plane, Store::State));
    stored.map(|bytes| serde_json::from_slice(&bytes).unwrap()).unwrap_or_default()
}
