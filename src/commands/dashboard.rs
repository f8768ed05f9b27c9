//! `borough dashboard`, and the shared dashboard that its Deployment runs.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::PathBuf,
};

use anyhow::{Context, Result};
use borough_api::{listen, probes};
use borough_config::{PublicHost, pod, ports};
use borough_dashboard::{Dashboard, SharedConfig};
use serde_json::json;
use tokio::net::TcpListener;

use crate::{
    daemon, output,
    scope::{Access, Scope},
};

#[derive(clap::Args)]
pub struct Args {
    /// The port to listen on, on 127.0.0.1 [default: any that is free]
    #[arg(long)]
    port: Option<u16>,
    #[command(flatten)]
    access: Access,
}

#[derive(clap::Args)]
pub struct Shared {
    /// The host at which browsers reach the login proxy
    #[arg(long)]
    host: PublicHost,
    /// The plane's API [default: its Service]
    #[arg(long, value_name = "HOST:PORT")]
    address: Option<String>,
    /// Where the plane's trust ConfigMap is mounted
    #[arg(long, value_name = "DIR", default_value = pod::TRUST_DIR)]
    trust_dir: PathBuf,
    /// Listen on this address only
    #[arg(long, value_name = "IP")]
    bind: Option<IpAddr>,
    #[command(flatten)]
    log: daemon::Log,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        let client = self.access.connect(scope).await?.client;
        // A wrong namespace or a missing right is best told in the terminal.
        client.members().await?;
        let (stop, plane) = (daemon::stop_signal()?, client.plane().clone());
        let (dashboard, link) = Dashboard::local(client, self.port.unwrap_or(0))?;
        output::report(scope.output, json!({"plane": plane.to_string(), "url": link}), || {
            format!(
                "The dashboard of {plane} runs until Ctrl-C. This link works once:\n\n    {link}\n"
            )
        })?;
        tokio::select! {
            never = dashboard.serve() => never,
            () = stop => Ok(()),
        }
    }
}

impl Shared {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        self.log.start();
        let stop = daemon::stop_signal()?;
        let plane = scope.plane.clone().context("name the plane with --plane")?;
        let (pages, health) = (self.listen(ports::DASHBOARD)?, self.listen(ports::HEALTH)?);
        let Self { host, address, trust_dir, .. } = self;
        let address = address.unwrap_or_else(|| format!("{}:{}", plane.host(), ports::API));
        tracing::info!(%plane, %host, "serving the dashboard");
        let dashboard = Dashboard::shared(SharedConfig { plane, address, trust_dir, host }, pages);
        tokio::select! {
            never = dashboard.serve() => never,
            // Ready with no plane too: its pages then say so.
            never = probes::serve(health, |_| true) => never,
            () = stop => Ok(()),
        }
    }

    fn listen(&self, port: u16) -> io::Result<TcpListener> {
        let on = |address: IpAddr| listen::bind((address, port).into());
        match self.bind {
            Some(address) => on(address),
            None => on(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| on(Ipv4Addr::UNSPECIFIED.into())),
        }
    }
}
