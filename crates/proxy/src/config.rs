//! What a proxy is told when it starts.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use borough_config::{Mode, PlaneRef, pod, ports};
use ipnet::Ipv4Net;

use crate::{balance::KEEP_TIME, memory::Memory, metrics::AccessLog, workers::Workers};

#[derive(Debug, Clone)]
pub struct Config {
    /// The plane's control port, as `HOST:PORT`.
    pub plane_address: String,
    pub pod_ip: IpAddr,
    /// A dual-stack pod's second address.
    pub other_ip: Option<IpAddr>,
    pub mode: Mode,
    /// The app's containers that run for as long as the pod.
    pub containers: Vec<String>,
    /// Whether every socket that the proxy can see is its own pod's.
    pub owns_network: bool,
    pub serves_workload_api: bool,
    pub token_file: PathBuf,
    /// The keys of the trust ConfigMap, as files.
    pub trust_dir: PathBuf,
    /// A folder that outlives a restart of the proxy.
    pub state_dir: PathBuf,
    /// The pod's real `resolv.conf`.
    pub resolv_conf: PathBuf,
    /// The port of the name servers in it.
    pub nameserver_port: u16,
    pub dns_address: SocketAddr,
    /// The address of the Service `kubernetes`, so that an Egress can list it by name.
    pub api_server: Option<IpAddr>,
    /// The loopback addresses that stand for Services.
    pub capture_range: Ipv4Net,
    pub access_log: Option<AccessLog>,
    pub memory: Memory,
    pub workers: Workers,
    /// How long a connection to a server waits for the app's next one. With zero, none is kept.
    pub keep_time: Duration,
}

impl Config {
    /// For a pod as `inject` leaves it.
    pub fn in_pod(plane: &PlaneRef, pod_ip: IpAddr) -> Self {
        Self {
            plane_address: format!("{}:{}", plane.host(), ports::CONTROL),
            pod_ip,
            other_ip: None,
            mode: Mode::default(),
            containers: Vec::new(),
            owns_network: true,
            serves_workload_api: false,
            token_file: [pod::IDENTITY_DIR, pod::TOKEN_FILE].iter().collect(),
            trust_dir: pod::IDENTITY_DIR.into(),
            state_dir: pod::STATE_DIR.into(),
            resolv_conf: "/etc/resolv.conf".into(),
            nameserver_port: ports::DNS,
            dns_address: (pod::PROXY_ADDRESS, ports::DNS).into(),
            api_server: None,
            capture_range: Ipv4Net::new_assert(Ipv4Addr::new(127, 128, 0, 0), 9),
            access_log: None,
            memory: Memory::default(),
            workers: Workers::default(),
            keep_time: KEEP_TIME,
        }
    }

    pub(crate) fn pod_ips(&self) -> impl Iterator<Item = IpAddr> + use<> {
        [self.pod_ip].into_iter().chain(self.other_ip)
    }

    pub(crate) fn is_pod_ip(&self, address: IpAddr) -> bool {
        self.pod_ips().any(|own| own == address)
    }
}
