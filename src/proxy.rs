//! The `borough-proxy` program.

mod daemon;

use std::{net::IpAddr, process::ExitCode};

use borough_config::{PlaneRef, pod};
use borough_proxy::{AccessLog, Config};
use clap::Parser;

/// Borough's sidecar. `borough inject` adds it to a pod.
#[derive(Parser)]
#[command(name = "borough-proxy", version)]
struct Args {
    /// The plane, as NAMESPACE/NAME
    #[arg(long, env = pod::PLANE_VARIABLE)]
    plane: PlaneRef,
    /// The pod's address
    #[arg(long, env = pod::POD_IP_VARIABLE)]
    pod_ip: IpAddr,
    /// Print a line for each request and connection
    #[arg(long, env = pod::ACCESS_LOG_VARIABLE, value_parser = ["json"], value_name = "FORMAT")]
    access_log: Option<String>,
    #[command(flatten)]
    log: daemon::Log,
}

/// One thread: a sidecar's limit is a fraction of a core.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let args = Args::parse();
    args.log.start();
    let run = async {
        let access_log = args.access_log.map(|_| AccessLog::to(std::io::stdout())).transpose()?;
        borough_proxy::run(
            Config { access_log, ..Config::in_pod(&args.plane, args.pod_ip) },
            daemon::stop_signal()?,
        )
        .await
    };
    match run.await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::FAILURE
        }
    }
}
