//! What a gateway is told when it starts.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use borough_config::{PlaneRef, pod, ports};

use crate::{memory::Memory, workers::Workers};

#[derive(Debug, Clone)]
pub struct Config {
    /// The plane's control port, as `HOST:PORT`. The planes of peers are spliced to it too.
    pub plane_address: String,
    /// Where it takes links and local callers.
    pub address: SocketAddr,
    pub health_address: SocketAddr,
    pub token_file: PathBuf,
    /// The keys of the trust ConfigMap, as files.
    pub trust_dir: PathBuf,
    /// How long it serves as usual, though unready, after it is told to stop.
    pub drain_delay: Duration,
    /// How long it then waits for connections that cannot move to another replica.
    pub drain_limit: Duration,
    /// How many streams one peer may have open to pods. One namespace may have half as many to a peer.
    pub streams_per_peer: usize,
    pub links_per_peer: usize,
    /// How many connections one pod of this plane, or the plane itself, may have open to it.
    pub connections_per_caller: usize,
    pub memory: Memory,
    pub workers: Workers,
}

impl Config {
    /// For a pod as `install` makes it.
    pub fn in_pod(plane: &PlaneRef, pod_ip: IpAddr) -> Self {
        Self {
            plane_address: format!("{}:{}", plane.host(), ports::CONTROL),
            address: (pod_ip, ports::GATEWAY).into(),
            health_address: (pod_ip, ports::HEALTH).into(),
            token_file: [pod::IDENTITY_DIR, pod::TOKEN_FILE].iter().collect(),
            trust_dir: pod::TRUST_DIR.into(),
            drain_delay: Duration::from_secs(2),
            drain_limit: Duration::from_secs(40),
            streams_per_peer: 4096,
            // That many links have room for 32,768 streams in each direction.
            links_per_peer: 256,
            connections_per_caller: 128,
            memory: Memory::default(),
            workers: Workers::default(),
        }
    }
}
