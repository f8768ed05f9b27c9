//! The `borough-proxy` program.

use std::{env, io, net::IpAddr, process::ExitCode};

use borough_config::{Mode, PlaneRef, WorkerCount, pod};
use borough_proxy::{AccessLog, Config, Memory, Workers};
use clap::Parser;

/// Borough's sidecar. `borough inject` adds it to a pod.
#[derive(Parser)]
#[command(name = "borough-proxy", version)]
struct Args {
    /// The plane, as NAMESPACE/NAME
    #[arg(long, env = pod::PLANE_VARIABLE, required_unless_present = "redirect")]
    plane: Option<PlaneRef>,
    /// The pod's address
    #[arg(long, env = pod::POD_IP_VARIABLE, required_unless_present = "redirect")]
    pod_ip: Option<IpAddr>,
    /// All of the pod's addresses
    #[arg(long, env = pod::POD_IPS_VARIABLE, value_delimiter = ',')]
    pod_ips: Vec<IpAddr>,
    /// preload, launcher, off or nftables
    #[arg(long, env = pod::MODE_VARIABLE, default_value = "off")]
    mode: Mode,
    /// The app's containers that run for as long as the pod
    #[arg(long, env = pod::CONTAINERS_VARIABLE, value_delimiter = ',')]
    containers: Vec<String>,
    /// Serve the SPIFFE Workload API to the pod
    #[arg(long, env = pod::WORKLOAD_API_VARIABLE)]
    workload_api: bool,
    /// Print a line for each request and connection
    #[arg(long, env = pod::ACCESS_LOG_VARIABLE, value_parser = ["json"], value_name = "FORMAT")]
    access_log: Option<String>,
    /// The container's memory limit, for when its cgroup shows none
    #[arg(long, env = pod::MEMORY_LIMIT_VARIABLE, value_name = "BYTES")]
    memory_limit: Option<usize>,
    /// The threads for traffic [default: as the load needs, within the CPU limit]
    #[arg(long, env = pod::WORKERS_VARIABLE, value_name = "N")]
    workers: Option<WorkerCount>,
    /// Send all TCP of this network namespace to the proxy's ports, and exit. Needs NET_ADMIN
    #[arg(long, conflicts_with_all = ["plane", "pod_ip"])]
    redirect: bool,
    #[command(flatten)]
    log: borough_daemon::Log,
}

/// This thread is the first worker. The proxy starts any others itself.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let args = Args::parse();
    args.log.start();
    match run(args).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(args: Args) -> io::Result<()> {
    let Args { plane, pod_ip, pod_ips, mode, containers, access_log, memory_limit, .. } = args;
    let Some((plane, pod_ip)) = plane.zip(pod_ip) else { return borough_proxy::redirect() };
    let access_log = access_log.map(|_| AccessLog::to(io::stdout())).transpose()?;
    let other_ip = pod_ips.into_iter().find(|ip| *ip != pod_ip);
    let memory = Memory::of_container(memory_limit, borough_daemon::trim_heap);
    // Some clusters put a name there, which clients then look up as any other.
    let api_server = env::var("KUBERNETES_SERVICE_HOST").ok().and_then(|host| host.parse().ok());
    borough_proxy::run(
        Config {
            access_log,
            api_server,
            memory,
            workers: Workers::of_container(args.workers),
            other_ip,
            mode,
            containers,
            serves_workload_api: args.workload_api,
            ..Config::in_pod(&plane, pod_ip)
        },
        borough_daemon::stop_signal()?,
    )
    .await
}
