//! `borough plane`: wires a plane to the cluster that it runs in.

use std::{
    net::{Ipv4Addr, Ipv6Addr},
    num::NonZeroU32,
    sync::Arc,
};

use anyhow::{Context, Result};
use borough_api::listen;
use borough_cluster::kubernetes::Kubernetes;
use borough_config::{TrustDomain, pod, ports};
use borough_plane::{Config, Listeners};

use crate::{daemon, scope::Scope};

#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    trust_domain: TrustDomain,
    /// The image that `inject` uses by default
    #[arg(long)]
    proxy_image: String,
    /// For the proxies that it injects by itself
    #[arg(long)]
    image_pull_policy: Option<borough_manifest::PullPolicy>,
    #[arg(long = "image-pull-secret")]
    image_pull_secrets: Vec<String>,
    /// The name of this pod
    #[arg(long, env = pod::REPLICA_VARIABLE)]
    replica: String,
    /// The most that one member is issued, and a hundred times what one pod is
    #[arg(long, default_value_t = Config::CERTIFICATES_PER_SECOND)]
    certificates_per_second: NonZeroU32,
    #[command(flatten)]
    ca: super::install::CaFlags,
    #[command(flatten)]
    log: daemon::Log,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        self.log.start();
        let stop = daemon::stop_signal()?;
        let plane = scope.plane.clone().context("name the plane with --plane")?;
        let login =
            kube::Config::incluster().context("a plane runs in a pod; see `borough install`")?;
        let cluster = Arc::new(Kubernetes::new(plane.clone(), login)?);
        // The first takes both families, on a kernel that has IPv6.
        let bind = |port| {
            listen::bind((Ipv6Addr::UNSPECIFIED, port).into())
                .or_else(|_| listen::bind((Ipv4Addr::UNSPECIFIED, port).into()))
        };
        let listeners = Listeners {
            api: bind(ports::API)?,
            control: bind(ports::CONTROL)?,
            health: bind(ports::HEALTH)?,
        };
        let ca = borough_manifest::CaOptions::from(self.ca);
        let config = Config {
            plane,
            replica: self.replica,
            trust_domain: self.trust_domain,
            proxy_image: self.proxy_image,
            image_pull_policy: self.image_pull_policy,
            image_pull_secrets: self.image_pull_secrets,
            lifetimes: ca.lifetimes()?,
            issuer_secret: ca.issuer_secret,
            certificates_per_second: self.certificates_per_second,
        };
        Ok(borough_plane::run(config, cluster, listeners, stop).await?)
    }
}
