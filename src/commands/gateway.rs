//! `borough gateway`, which a gateway's Deployment runs.

use std::net::IpAddr;

use anyhow::{Context, Result};
use borough_config::{WorkerCount, pod};
use borough_proxy::{
    Memory, Workers,
    gateway::{self, Config},
};

use crate::scope::Scope;

#[derive(clap::Args)]
pub struct Args {
    /// The pod's address
    #[arg(long, env = pod::POD_IP_VARIABLE, value_name = "IP")]
    pod_ip: IpAddr,
    /// The container's memory limit, for when its cgroup shows none
    #[arg(long, env = pod::MEMORY_LIMIT_VARIABLE, value_name = "BYTES")]
    memory_limit: Option<usize>,
    /// The threads for traffic [default: as the load needs, within the CPU limit]
    #[arg(long, env = pod::WORKERS_VARIABLE, value_name = "N")]
    workers: Option<WorkerCount>,
    #[command(flatten)]
    log: borough_daemon::Log,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        self.log.start();
        let stop = borough_daemon::stop_signal()?;
        let plane = scope.plane.as_ref().context("name the plane with --plane")?;
        // This program has mimalloc, which gives free pages back with no trim.
        let memory = Memory::of_container(self.memory_limit, || ());
        let workers = Workers::of_container(self.workers);
        let config = Config { memory, workers, ..Config::in_pod(plane, self.pod_ip) };
        Ok(gateway::run(config, stop).await?)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use borough_manifest::{GatewayOptions, Install};
    use clap::Parser;
    use serde_json::Value;

    use super::*;
    use crate::commands::{Cli, Command};

    fn installed_pod() -> Value {
        let mut install = Install::new("shop/main".parse().unwrap(), "borough:1".parse().unwrap());
        install.gateway = Some(GatewayOptions::default());
        install.objects().unwrap().pop().unwrap()["spec"]["template"]["spec"].take()
    }

    #[test]
    fn it_takes_the_arguments_that_install_gives_it() {
        let pod = installed_pod();
        let given = pod["containers"][0]["args"].as_array().unwrap().iter();
        let words = ["borough"].into_iter().chain(given.map(|word| word.as_str().unwrap()));
        let cli = Cli::try_parse_from(words.chain(["--pod-ip=192.0.2.1"])).unwrap();
        assert!(matches!(cli.command, Command::Gateway(_)));
        assert_eq!(cli.scope.plane.unwrap().to_string(), "shop/main");
    }

    #[test]
    fn the_grace_period_outlasts_the_longest_drain() {
        let pod = installed_pod();
        let seconds = |value: &Value| Duration::from_secs(value.as_u64().unwrap());
        let pause = seconds(&pod["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]);
        let config = Config::in_pod(&"shop/main".parse().unwrap(), [192, 0, 2, 1].into());
        let longest = pause + config.drain_delay + config.drain_limit;
        assert!(longest < seconds(&pod["terminationGracePeriodSeconds"]), "{longest:?}");
    }
}
