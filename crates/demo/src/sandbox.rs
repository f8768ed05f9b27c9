//! Does for one plane and its members what Kubernetes would: keeps their objects, gives pods addresses and
//! tokens, and runs their proxies and the gateway.
//!
//! Every pod has an address of its own in 127.0.0.0/8, all of which Linux treats as loopback.

mod gateway;
mod objects;
mod pod;
mod process;
mod spec;
mod tenancy;

use std::{
    collections::HashMap,
    fs,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use borough_api::{Client, listen};
use borough_cluster::{
    folder::{Folder, TokenSpec},
    model::Account,
};
use borough_config::{Mode, PlaneRef, Right, Role, keys, ports};
use borough_manifest::{Install, Subject};
use borough_plane::Listeners;
use ipnet::Ipv4Net;
use serde_json::{Value, json};

pub use self::{
    gateway::{Gateway, GatewayPod},
    pod::Pod,
    process::Process,
    spec::{PodSpec, ServiceSpec},
};

const IMAGE: &str = "example.test/borough:demo";
const CLUSTER_DOMAIN: &str = "sandbox.test";
/// DNS without the right to bind port 53.
const DNS_PORT: u16 = 7653;
/// Held at the sandbox's first address, to keep another sandbox off its block.
const CLAIM_PORT: u16 = 7650;
/// Each pod takes 16 of the block's 256 capture addresses.
const MAX_PODS: u8 = 15;
const TOKEN_LIFETIME: Duration = Duration::from_secs(365 * 24 * 3600);
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Sandbox {
    pub folder: Folder,
    /// Read by [`Self::start_plane`].
    pub plane: borough_plane::Config,
    /// The cores of each replica that starts from now on.
    pub plane_cores: NonZeroUsize,
    root: PathBuf,
    /// Addresses are `127.<block>.<host>`, and the plane's host is 1.
    block: [u8; 2],
    _claim: TcpListener,
    pods_made: u8,
    gateways_made: u8,
    pods: Vec<Pod>,
    services: Vec<ServiceSpec>,
    /// The UIDs of the objects that have been applied, by their names.
    uids: Mutex<HashMap<String, String>>,
}

impl Sandbox {
    /// Applies what `borough install` prints, with `admin` as the namespace's admin.
    pub fn create(root: &Path, plane: PlaneRef, admin: &str) -> Result<Self> {
        Self::install(Folder::create(root)?, root, plane, admin)
    }

    /// Another plane in the same cluster.
    pub fn neighbour(&self, plane: PlaneRef, admin: &str) -> Result<Self> {
        Self::install(self.folder.clone(), &self.root, plane, admin)
    }

    fn install(folder: Folder, root: &Path, plane: PlaneRef, admin: &str) -> Result<Self> {
        let mut install = Install::new(plane.clone(), IMAGE.parse()?).objects()?;
        install.push(objects::admin_binding(&plane.namespace, admin));

        let (block, claim) = claim_block()?;
        let plane = borough_plane::Config::new(plane, IMAGE.into());
        let sandbox = Self {
            folder,
            plane,
            root: root.into(),
            block,
            _claim: claim,
            plane_cores: NonZeroUsize::MIN,
            pods_made: 0,
            gateways_made: 0,
            pods: vec![],
            services: vec![],
            uids: Mutex::default(),
        };
        sandbox.apply("install", install)?;
        sandbox.folder.announce(&sandbox.plane.plane, sandbox.plane_address(ports::API))?;
        Ok(sandbox)
    }

    /// As `kubectl apply` would. The objects keep their UID until that name is deleted.
    pub fn apply(&self, name: &str, mut objects: Vec<Value>) -> Result<()> {
        let mut uids = self.uids.lock().unwrap_or_else(PoisonError::into_inner);
        let uid = uids.entry(name.to_owned()).or_insert_with(new_uid);
        for object in objects.iter_mut() {
            object["metadata"]["uid"] = json!(uid);
        }
        self.write(name, &borough_manifest::to_yaml(&objects))
    }

    pub fn delete(&self, name: &str) -> Result<()> {
        self.uids.lock().unwrap_or_else(PoisonError::into_inner).remove(name);
        self.write(name, "")
    }

    pub fn plane_address(&self, port: u16) -> SocketAddr {
        (self.address(1), port).into()
    }

    /// Where proxies forward the names that they do not capture. Nothing listens there by default.
    pub fn cluster_dns(&self) -> SocketAddr {
        self.plane_address(DNS_PORT)
    }

    /// Starts the plane, and waits until it is ready.
    pub async fn start_plane(&self) -> Result<Process> {
        self.start_replica(0).await
    }

    pub fn spawn_plane(&self) -> Result<Process> {
        self.spawn_replica(0, &self.folder)
    }

    /// Gives the plane the pods of so many replicas. Logins and new proxies go to the first.
    pub fn scale(&self, replicas: u8) -> Result<()> {
        let pods = (0..replicas).map(|ordinal| {
            let plane = &self.plane.plane;
            let address = self.replica_address(ordinal, 0).ip();
            objects::own_pod(plane, Role::Plane, &plane.pod_name(ordinal.into()), address)
        });
        self.write("replicas", &borough_manifest::to_yaml(&Vec::from_iter(pods)))
    }

    pub fn replica_address(&self, ordinal: u8, port: u16) -> SocketAddr {
        (self.address(if ordinal == 0 { 1 } else { 100 + ordinal }), port).into()
    }

    pub async fn start_replica(&self, ordinal: u8) -> Result<Process> {
        self.start_replica_on(ordinal, &self.folder).await
    }

    /// Starts a replica that has a way of its own to the cluster's folder, which a test can cut.
    pub async fn start_replica_on(&self, ordinal: u8, folder: &Folder) -> Result<Process> {
        let mut process = self.spawn_replica(ordinal, folder)?;
        process.wait_until_ready(self.replica_address(ordinal, ports::HEALTH)).await?;
        Ok(process)
    }

    fn spawn_replica(&self, ordinal: u8, folder: &Folder) -> Result<Process> {
        let config = borough_plane::Config {
            replica: self.plane.plane.pod_name(ordinal.into()),
            ..self.plane.clone()
        };
        let cluster = folder.cluster(self.plane.plane.clone());
        let [api, control, health] = [ports::API, ports::CONTROL, ports::HEALTH]
            .map(|port| self.replica_address(ordinal, port));
        Process::spawn_on(borough_plane::runtime(self.plane_cores)?, "plane", async move |stop| {
            let listeners = Listeners {
                api: listen::bind(api)?,
                control: listen::bind(control)?,
                health: listen::bind(health)?,
            };
            Ok(borough_plane::run(config, cluster, listeners, async { drop(stop.await) }).await?)
        })
    }

    /// Adds a pod that is ready at once. A meshed one goes through `inject`, and its proxy is
    /// started apart, by [`Pod::start_proxy`].
    pub fn add_pod(&mut self, spec: PodSpec) -> Result<Pod> {
        if self.pods_made == MAX_PODS {
            bail!("a sandbox has room for {MAX_PODS} pods");
        }
        self.pods_made += 1;
        let number = self.pods_made;
        let plane = &self.plane.plane;
        let name = format!("{}-{}-{number}", spec.app, spec.template_hash);
        let address = self.address(number + 1);
        let namespace = spec.namespace.clone().unwrap_or_else(|| plane.namespace.clone());
        let dir = self.root.join("pods").join(address.to_string());
        let proxy = borough_proxy::Config {
            plane_address: self.plane_address(ports::CONTROL).to_string(),
            pod_ip: address.into(),
            other_ip: None,
            mode: Mode::Off,
            containers: Vec::new(),
            owns_network: false,
            serves_workload_api: spec
                .annotations
                .iter()
                .any(|(key, value)| key == keys::WORKLOAD_API && value == keys::ON),
            token_file: dir.join("token"),
            trust_dir: self.folder.trust_dir(plane, &namespace),
            resolv_conf: dir.join("real-resolv.conf"),
            state_dir: dir,
            nameserver_port: DNS_PORT,
            dns_address: (address, DNS_PORT).into(),
            api_server: None,
            capture_range: Ipv4Net::new(
                Ipv4Addr::new(127, self.block[0] + 128, self.block[1], (number - 1) * 16),
                28,
            )?,
            access_log: None,
            memory: borough_proxy::Memory::default(),
            workers: borough_proxy::Workers::default(),
            // What an app here sees would otherwise depend on how quickly the calls come.
            keep_time: std::time::Duration::ZERO,
        };
        let pod = Pod { name, uid: new_uid().parse()?, namespace, address, spec, proxy };

        fs::create_dir_all(&pod.proxy.state_dir)?;
        fs::write(&pod.proxy.token_file, self.folder.mint(self.token_spec(&pod)?)?.expose())?;
        let search =
            format!("{}.svc.{CLUSTER_DOMAIN} svc.{CLUSTER_DOMAIN} {CLUSTER_DOMAIN}", pod.namespace);
        fs::write(
            &pod.proxy.resolv_conf,
            format!("search {search}\nnameserver {}\n", self.address(1)),
        )?;
        self.pods.push(pod.clone());
        self.publish()?;
        Ok(pod)
    }

    pub fn delete_pod(&mut self, pod: &Pod) -> Result<()> {
        self.pods.retain(|other| other.uid != pod.uid);
        self.publish()
    }

    /// Adds or replaces a Service.
    pub fn put_service(&mut self, service: ServiceSpec) -> Result<()> {
        self.services
            .retain(|other| (&other.name, &other.namespace) != (&service.name, &service.namespace));
        self.services.push(service);
        self.publish()
    }

    pub fn delete_service(&mut self, name: &str) -> Result<()> {
        self.services.retain(|other| other.name != name);
        self.publish()
    }

    /// The token that the kubelet would project into `pod`.
    pub fn token_spec(&self, pod: &Pod) -> Result<TokenSpec> {
        let account = Account { namespace: pod.namespace.clone(), name: pod.spec.app.parse()? };
        let spec = TokenSpec::new(account, self.plane.plane.identity_audience());
        Ok(TokenSpec { pod_uid: Some(pod.uid.clone()), lifetime: TOKEN_LIFETIME, ..spec })
    }

    /// Applies what `borough grant` prints.
    pub fn grant(&self, right: Right, user: &str) -> Result<()> {
        let plane = &self.plane.plane;
        let binding =
            borough_manifest::grant(plane, right, &plane.namespace, &Subject::User(user.into()))?;
        self.apply(&format!("grant-{right}-{user}"), vec![binding])
    }

    pub fn revoke(&self, right: Right, user: &str) -> Result<()> {
        self.delete(&format!("grant-{right}-{user}"))
    }

    pub fn client(&self, user: &str) -> Client {
        let plane = self.plane.plane.clone();
        Client::new(self.folder.login(user), plane.clone(), plane.namespace)
    }

    fn publish(&self) -> Result<()> {
        self.write("app", &objects::manifest(&self.plane.plane, &self.pods, &self.services)?)
    }

    fn write(&self, name: &str, yaml: &str) -> Result<()> {
        let PlaneRef { namespace, name: plane } = &self.plane.plane;
        Ok(self.folder.apply(&format!("{namespace}.{plane}.{name}"), yaml)?)
    }

    fn address(&self, host: u8) -> Ipv4Addr {
        Ipv4Addr::new(127, self.block[0], self.block[1], host)
    }
}

/// Tries `attempt` until it works, and fails with its last error when that takes too long.
pub async fn eventually<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let deadline = tokio::time::Instant::now() + PATIENCE;
    loop {
        match attempt().await {
            Err(_) if tokio::time::Instant::now() < deadline => {
                tokio::time::sleep(Duration::from_millis(50)).await
            }
            outcome => return outcome,
        }
    }
}

fn new_uid() -> String {
    format!("{:032x}", fastrand::u128(..))
}

fn claim_block() -> Result<([u8; 2], TcpListener)> {
    let claim = || {
        let block = [fastrand::u8(1..127), fastrand::u8(..)];
        TcpListener::bind((Ipv4Addr::new(127, block[0], block[1], 1), CLAIM_PORT))
            .map(|claim| (block, claim))
    };
    let claimed = claim().or_else(|_| claim()).or_else(|_| claim());
    claimed.context(
        "cannot listen on 127.x.y.1; this needs all of 127.0.0.0/8 on loopback, as on Linux",
    )
}
