//! The `borough-plane` program: wires a plane to the cluster that it runs in.
//!
//! It holds the CA's key, so it is a program of its own, with no CLI, dashboard or demo in it.

use std::{num::NonZeroU32, process::ExitCode, sync::Arc};

use anyhow::{Context, Result};
use borough_api::listen;
use borough_cluster::kubernetes::Kubernetes;
use borough_config::{
    JwtIssuer, Lifetime, Lifetimes, PlaneRef, SecretName, TrustDomain, pod, ports,
};
use borough_plane::{Config, Listeners};
use clap::Parser;

/// This allocator keeps blocks of one size together and gives each thread its own, so threads do not wait
/// for each other, and what a burst has freed goes back to the kernel.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Borough's control plane. `borough install` prints the StatefulSet that runs it.
#[derive(Parser)]
#[command(name = "borough-plane", version)]
struct Args {
    /// The plane, as NAMESPACE/NAME
    #[arg(long)]
    plane: PlaneRef,
    /// The host part of identities
    #[arg(long)]
    trust_domain: TrustDomain,
    /// The image that `inject` uses by default
    #[arg(long)]
    proxy_image: String,
    /// For the proxies that it injects by itself
    #[arg(long)]
    image_pull_policy: Option<borough_manifest::PullPolicy>,
    /// For the same proxies. May be repeated
    #[arg(long = "image-pull-secret")]
    image_pull_secrets: Vec<String>,
    /// The name of this pod
    #[arg(long, env = pod::REPLICA_VARIABLE)]
    replica: String,
    /// The container's memory limit. The members' objects may take a quarter of it
    #[arg(long, env = pod::MEMORY_LIMIT_VARIABLE, value_name = "BYTES")]
    memory_limit: Option<usize>,
    /// The most that one member is issued, and a hundred times what one pod is
    #[arg(long, default_value_t = Config::CERTIFICATES_PER_SECOND)]
    certificates_per_second: NonZeroU32,
    /// Of a proxy's certificate
    #[arg(long)]
    leaf_lifetime: Option<Lifetime>,
    /// Of the issuer's certificate
    #[arg(long)]
    issuer_lifetime: Option<Lifetime>,
    /// Of the root's certificate
    #[arg(long)]
    root_lifetime: Option<Lifetime>,
    /// Sign with the CA in this Secret, and follow its changes
    #[arg(long)]
    issuer_secret: Option<SecretName>,
    /// The URL that JWT-SVIDs name as their issuer
    #[arg(long)]
    jwt_issuer: Option<JwtIssuer>,
    #[command(flatten)]
    log: borough_daemon::Log,
}

fn main() -> ExitCode {
    match Args::parse().start() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // `borough check` shows the last line of a plane that has failed.
            eprintln!("error: {}", borough_api::text::without_controls(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

impl Args {
    fn start(self) -> Result<()> {
        let runtime = borough_plane::runtime(borough_plane::available_cores());
        runtime.context("cannot start the plane's threads")?.block_on(self.run())
    }

    async fn run(self) -> Result<()> {
        self.log.start();
        let stop = borough_daemon::stop_signal()?;
        let plane = self.plane;
        let login =
            kube::Config::incluster().context("a plane runs in a pod; see `borough install`")?;
        let mut cluster = Kubernetes::new(plane.clone(), login)?;
        // The kubelet gives 0 where it knows no limit.
        if let Some(limit) = self.memory_limit.filter(|limit| *limit > 0) {
            cluster = cluster.with_memory_limit(limit);
        }
        let listeners = Listeners {
            api: listen::bind_everywhere(ports::API)?,
            control: listen::bind_everywhere(ports::CONTROL)?,
            health: listen::bind_everywhere(ports::HEALTH)?,
        };
        let lifetimes = Lifetimes::new(
            self.leaf_lifetime.as_ref(),
            self.issuer_lifetime.as_ref(),
            self.root_lifetime.as_ref(),
        )?;
        let config = Config {
            plane,
            replica: self.replica,
            trust_domain: self.trust_domain,
            proxy_image: self.proxy_image,
            image_pull_policy: self.image_pull_policy,
            image_pull_secrets: self.image_pull_secrets,
            lifetimes,
            issuer_secret: self.issuer_secret,
            jwt_issuer: self.jwt_issuer,
            certificates_per_second: self.certificates_per_second,
        };
        Ok(borough_plane::run(config, Arc::new(cluster), listeners, stop).await?)
    }
}

#[cfg(test)]
mod tests {
    use borough_manifest::{CaOptions, Install, PullPolicy};

    use super::*;

    #[test]
    fn it_takes_every_argument_that_install_gives_it() {
        let install = Install {
            image_pull_policy: Some(PullPolicy::Never),
            image_pull_secrets: vec!["one".into(), "two".into()],
            ca: CaOptions {
                leaf_lifetime: "1h".parse().ok(),
                issuer_lifetime: "10d".parse().ok(),
                root_lifetime: "100d".parse().ok(),
                issuer_secret: "corporate".parse().ok(),
                jwt_issuer: "https://id.example.test/shop".parse().ok(),
            },
            ..Install::new("shop/main".parse().unwrap(), "borough:1".parse().unwrap())
        };
        let objects = install.objects().unwrap();
        let set = objects.iter().find(|object| object["kind"] == "StatefulSet").unwrap();
        let container = &set["spec"]["template"]["spec"]["containers"][0];
        assert_eq!(container["command"], serde_json::json!([pod::PLANE_PROGRAM]));

        let given = container["args"].as_array().unwrap().iter().map(|word| word.as_str().unwrap());
        let words = ["borough-plane", "--replica=borough-main-0"].into_iter().chain(given);
        let args = Args::try_parse_from(words).unwrap();
        assert_eq!(args.plane, install.plane);
        assert_eq!(args.image_pull_secrets, install.image_pull_secrets);
        assert_eq!(args.root_lifetime.unwrap().to_string(), "100d");
        assert_eq!(args.issuer_secret.unwrap().as_str(), "corporate");
        assert_eq!(args.jwt_issuer.unwrap().path(), "/shop");
    }
}
