//! `borough dashboard`, and the shared dashboard that its Deployment runs.

use std::{
    io,
    net::IpAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use borough_api::{
    fleet::{Fleet, FleetSource},
    listen, probes,
};
use borough_config::{PublicHost, pod, ports};
use borough_dashboard::{Dashboard, SharedConfig};
use serde_json::json;
use tokio::net::TcpListener;

use super::fleet::LocalSource;
use crate::{access::Access, output, scope::Scope};

#[derive(clap::Args)]
pub struct Args {
    /// The port to listen on, on 127.0.0.1 [default: any that is free]
    #[arg(long)]
    port: Option<u16>,
    /// Start from the fleet's page, with no plane of the current context [default FILE: as for `borough fleet`]
    #[arg(long, value_name = "FILE", conflicts_with_all = ["address", "token_file"])]
    fleet: Option<Option<PathBuf>>,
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
    /// The plane's control port, which issues the dashboard's certificate [default: its Service]
    #[arg(long, value_name = "HOST:PORT")]
    control_address: Option<String>,
    /// The pod's token for that
    #[arg(long, value_name = "FILE", default_value_os_t = Path::new(pod::IDENTITY_DIR).join(pod::TOKEN_FILE))]
    token_file: PathBuf,
    /// Where the plane's trust ConfigMap is mounted
    #[arg(long, value_name = "DIR", default_value = pod::TRUST_DIR)]
    trust_dir: PathBuf,
    /// Listen on this address only
    #[arg(long, value_name = "IP")]
    bind: Option<IpAddr>,
    #[command(flatten)]
    log: borough_daemon::Log,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        let file = self.fleet.clone().flatten();
        let mut source = LocalSource::new(scope, file, self.access.backend(scope)?)?;
        // A wrong list, a wrong namespace or a missing right is best told in the terminal.
        let client = if self.fleet.is_some() {
            source = source.picking();
            source.entries().map_err(|error| anyhow!(error))?;
            None
        } else {
            let client = self.access.connect(scope).await?.client;
            client.members().await?;
            Some(client)
        };
        let stop = borough_daemon::stop_signal()?;
        let plane = client.as_ref().map(|client| client.plane().to_string());
        let (dashboard, link) =
            Dashboard::with_fleet(client, Fleet::new(source), self.port.unwrap_or(0))?;
        output::report(scope.output, json!({"plane": plane, "url": link}), || {
            let subject = plane.as_deref().unwrap_or("the fleet");
            format!(
                "The dashboard of {subject} runs until Ctrl-C. This link works once:\n\n    {link}\n"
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
        let stop = borough_daemon::stop_signal()?;
        let plane = scope.plane.clone().context("name the plane with --plane")?;
        let pages = self.listen(ports::DASHBOARD)?;
        let health = self.listen(ports::HEALTH)?;
        let Self { host, address, control_address, token_file, trust_dir, .. } = self;
        let of_service = |port: u16| format!("{}:{port}", plane.host());
        let address = address.unwrap_or_else(|| of_service(ports::API));
        let control_address = control_address.unwrap_or_else(|| of_service(ports::CONTROL));
        tracing::info!(%plane, %host, "serving the dashboard");
        let config = SharedConfig { plane, address, control_address, token_file, trust_dir, host };
        let dashboard = Dashboard::shared(config, pages);
        // It stays ready while the plane is away, and its pages then say so.
        let is_ready = dashboard.readiness();
        tokio::select! {
            never = dashboard.serve() => never,
            never = probes::serve(health, is_ready) => never,
            () = stop => Ok(()),
        }
    }

    fn listen(&self, port: u16) -> io::Result<TcpListener> {
        match self.bind {
            Some(address) => listen::bind((address, port).into()),
            None => listen::bind_everywhere(port),
        }
    }
}
