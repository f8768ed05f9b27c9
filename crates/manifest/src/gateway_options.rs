//! The settings of a gateway, and the combinations of them that Kubernetes would refuse.

use std::{fmt, num::NonZeroU16, str::FromStr};

use borough_config::{AccountName, WorkerCount, document::Cidr, ports};

use crate::{InvalidOption, Resources, options::choice};

/// Each replica keeps a link to each replica of each peer, so the links grow with the square of this.
pub const MAX_GATEWAY_REPLICAS: u32 = 8;

const OWN_ANNOTATIONS: &str = "borough.mesh";

#[derive(Debug, Clone)]
pub struct GatewayOptions {
    pub replicas: u32,
    pub service_type: ServiceType,
    /// The Service's port. The pods always listen on [`ports::GATEWAY`].
    pub port: u16,
    /// `None` leaves the choice to Kubernetes.
    pub node_port: Option<NonZeroU16>,
    /// Of the Service, for the cloud's load balancer or for a DNS controller.
    pub annotations: Vec<Annotation>,
    /// The networks that the load balancer lets in. With none it lets in all.
    pub source_ranges: Vec<Cidr>,
    pub resources: Resources,
    /// With `None` their number follows the load, within the CPU limit.
    pub workers: Option<WorkerCount>,
}

choice!(
    /// How the gateway's Service is reached from outside the cluster.
    ServiceType,
    "Service type",
    "LoadBalancer, NodePort or ClusterIP",
    LoadBalancer = "LoadBalancer",
    NodePort = "NodePort",
    ClusterIp = "ClusterIP"
);

/// Written as `KEY=VALUE`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Annotation {
    pub(crate) key: String,
    pub(crate) value: String,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum BadGateway {
    #[error("a gateway has 1 to {MAX_GATEWAY_REPLICAS} replicas")]
    Replicas,
    #[error("the gateway's Service is of type ClusterIP, which has no node port")]
    NodePort,
    #[error("the gateway's Service is of type {0}, and only a LoadBalancer has source ranges")]
    SourceRanges(ServiceType),
    #[error("the gateway's annotation {0} is given twice")]
    RepeatedAnnotation(String),
}

impl Default for GatewayOptions {
    fn default() -> Self {
        Self {
            replicas: 2,
            service_type: ServiceType::LoadBalancer,
            port: ports::GATEWAY,
            node_port: None,
            annotations: Vec::new(),
            source_ranges: Vec::new(),
            resources: Resources::default(),
            workers: None,
        }
    }
}

impl GatewayOptions {
    pub(crate) fn check(&self) -> Result<(), BadGateway> {
        if !(1..=MAX_GATEWAY_REPLICAS).contains(&self.replicas) {
            return Err(BadGateway::Replicas);
        }
        if self.node_port.is_some() && self.service_type == ServiceType::ClusterIp {
            return Err(BadGateway::NodePort);
        }
        if !self.source_ranges.is_empty() && self.service_type != ServiceType::LoadBalancer {
            return Err(BadGateway::SourceRanges(self.service_type));
        }
        for (index, annotation) in self.annotations.iter().enumerate() {
            if self.annotations[..index].iter().any(|earlier| earlier.key == annotation.key) {
                return Err(BadGateway::RepeatedAnnotation(annotation.key.clone()));
            }
        }
        Ok(())
    }
}

impl FromStr for Annotation {
    type Err = InvalidOption;

    fn from_str(text: &str) -> Result<Self, InvalidOption> {
        let invalid = |rule| InvalidOption::new(text, "annotation", rule);
        let (key, value) = text.split_once('=').ok_or_else(|| invalid("KEY=VALUE"))?;
        let (prefix, name) = match key.split_once('/') {
            Some((prefix, name)) => (Some(prefix), name),
            None => (None, key),
        };
        if prefix == Some(OWN_ANNOTATIONS) {
            return Err(invalid("a key that is not under borough.mesh/"));
        }
        // A prefix follows the rule of DNS names, as an account's name does.
        let is_prefix = prefix.is_none_or(|prefix| prefix.parse::<AccountName>().is_ok());
        if !is_prefix || !is_key_name(name) {
            return Err(invalid(
                "a key of the form [DOMAIN/]NAME, whose name has up to 63 letters, digits and inner -, _ and .",
            ));
        }
        Ok(Self { key: key.to_owned(), value: value.to_owned() })
    }
}

fn is_key_name(name: &str) -> bool {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric();
    name.len() <= 63
        && name.starts_with(is_plain)
        && name.ends_with(is_plain)
        && name.chars().all(|letter| is_plain(letter) || "-_.".contains(letter))
}
