//! What a test or the demo says of a pod or a Service that it adds.

use std::net::Ipv4Addr;

use borough_config::Namespace;

const UNUSED_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 98);

/// A pod of the Deployment `app`, which runs as the account `app`.
#[derive(Debug, Clone)]
pub struct PodSpec {
    /// `None` stands for the plane's own.
    pub namespace: Option<Namespace>,
    pub app: String,
    pub ports: Vec<u16>,
    pub loopback_ports: Vec<u16>,
    pub opaque_ports: Vec<u16>,
    pub proxy_protocol_ports: Vec<u16>,
    pub meshed: bool,
    /// Pods of one Deployment differ in this once its template has changed.
    pub template_hash: String,
    pub node: Option<String>,
    /// Its node's zone, which shows in its label and in the EndpointSlices that list it.
    pub zone: Option<String>,
}

#[derive(Debug, Clone)]
pub struct ServiceSpec {
    /// `None` stands for the plane's own.
    pub namespace: Option<Namespace>,
    pub name: String,
    /// The app whose pods it selects.
    pub app: String,
    /// The Service's ports, each with its target port.
    pub ports: Vec<(u16, u16)>,
    /// The peers to which its owner agrees to export it.
    pub export_to: Vec<String>,
    /// Its cluster address. With none it is headless, and each pod's host name is the pod's name.
    pub address: Option<Ipv4Addr>,
    pub annotations: Vec<(String, String)>,
    /// It has `trafficDistribution: PreferSameZone`, so each endpoint has a hint for its own zone.
    pub prefers_same_zone: bool,
    /// It has `internalTrafficPolicy: Local`.
    pub node_local: bool,
}

impl PodSpec {
    pub fn meshed(app: &str, ports: &[u16]) -> Self {
        Self {
            namespace: None,
            app: app.into(),
            ports: ports.into(),
            loopback_ports: Vec::new(),
            opaque_ports: Vec::new(),
            proxy_protocol_ports: Vec::new(),
            meshed: true,
            template_hash: "7c9d5".into(),
            node: None,
            zone: None,
        }
    }
}

impl ServiceSpec {
    pub fn of(app: &str, port: u16, target_port: u16) -> Self {
        Self {
            namespace: None,
            name: app.into(),
            app: app.into(),
            ports: vec![(port, target_port)],
            export_to: Vec::new(),
            address: Some(UNUSED_ADDRESS),
            annotations: Vec::new(),
            prefers_same_zone: false,
            node_local: false,
        }
    }
}
