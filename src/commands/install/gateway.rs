//! The flags of `borough install` that add a gateway.

use std::num::NonZeroU16;

use borough_config::{WorkerCount, document::Cidr};
use borough_manifest::{Annotation, GatewayOptions, Quantity, Resources, ServiceType};

#[derive(clap::Args)]
#[command(next_help_heading = "The gateway")]
pub struct Flags {
    /// Add a gateway, for peers whose pods and yours cannot reach each other
    #[arg(long)]
    gateway: bool,
    /// LoadBalancer, NodePort, or ClusterIP behind NAT or an ingress [default: LoadBalancer]
    #[arg(long, value_name = "TYPE", requires = "gateway")]
    gateway_service_type: Option<ServiceType>,
    /// From 1 to 8 [default: 2]
    #[arg(long, value_name = "N", requires = "gateway")]
    gateway_replicas: Option<u32>,
    /// The port of its Service [default: 7647]
    #[arg(long, value_name = "PORT", requires = "gateway")]
    gateway_port: Option<NonZeroU16>,
    /// Its port on each node [default: one that Kubernetes chooses]
    #[arg(long, value_name = "PORT", requires = "gateway")]
    gateway_node_port: Option<NonZeroU16>,
    /// An annotation of its Service. May be repeated
    #[arg(long, value_name = "KEY=VALUE", requires = "gateway")]
    gateway_annotation: Vec<Annotation>,
    /// A network that its LoadBalancer lets in. May be repeated [default: all]
    #[arg(long, value_name = "CIDR", requires = "gateway")]
    gateway_source_range: Vec<Cidr>,
    /// The gateway's CPU request
    #[arg(long, value_name = "QUANTITY", requires = "gateway")]
    gateway_cpu_request: Option<Quantity>,
    /// The gateway's CPU limit
    #[arg(long, value_name = "QUANTITY", requires = "gateway")]
    gateway_cpu_limit: Option<Quantity>,
    /// The gateway's memory request
    #[arg(long, value_name = "QUANTITY", requires = "gateway")]
    gateway_memory_request: Option<Quantity>,
    /// The gateway's memory limit
    #[arg(long, value_name = "QUANTITY", requires = "gateway")]
    gateway_memory_limit: Option<Quantity>,
    /// Its threads for traffic, from 1 to 16 [default: as the load needs, within its CPU limit]
    #[arg(long, value_name = "N", requires = "gateway")]
    gateway_workers: Option<WorkerCount>,
}

impl Flags {
    pub fn into_options(self) -> Option<GatewayOptions> {
        let defaults = GatewayOptions::default();
        self.gateway.then_some(GatewayOptions {
            replicas: self.gateway_replicas.unwrap_or(defaults.replicas),
            service_type: self.gateway_service_type.unwrap_or(defaults.service_type),
            port: self.gateway_port.map_or(defaults.port, NonZeroU16::get),
            node_port: self.gateway_node_port,
            annotations: self.gateway_annotation,
            source_ranges: self.gateway_source_range,
            workers: self.gateway_workers,
            resources: Resources {
                cpu_request: self.gateway_cpu_request,
                cpu_limit: self.gateway_cpu_limit,
                memory_request: self.gateway_memory_request,
                memory_limit: self.gateway_memory_limit,
            },
        })
    }
}
