//! Builds the release programs and the benchmark's driver, and has `cluster/bench.sh` run them.

use std::fs;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

use crate::cargo::{self, Profile, Workspace};
use crate::interrupt::Interrupt;
use crate::process;
use crate::released::Release;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/cluster/bench.sh");
const SUITES: [&str; 7] =
    ["path", "instructions", "catalog", "launcher", "gateway", "issuing", "scale"];

#[derive(clap::Args)]
pub struct Args {
    /// Exit with 1 if a target is missed
    #[arg(long)]
    check: bool,
    /// The suites to run
    #[arg(long, value_delimiter = ',', value_parser = SUITES, default_values = SUITES)]
    only: Vec<String>,
    /// How often each contender takes its turn
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u32).range(1..=20))]
    rounds: u32,
    /// How long each load lasts
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=30))]
    seconds: u32,
    /// Leave out the path's peers and the stage with 10,000 proxies, to try a change
    #[arg(long, conflicts_with = "check")]
    quick: bool,
    /// Also build the proxy of the last release, and let it take turns with this one
    #[arg(long)]
    against_release: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let Args { check, only, rounds, seconds, quick, against_release } = args;
    crate::platform::require_linux("the benchmark", "run it in a Debian virtual machine")?;
    let workspace = Workspace::locate()?;
    let out = workspace.target.join("bench");
    let state = out.join("state");
    if state.exists() {
        fs::remove_dir_all(&state).with_context(|| format!("cannot clear {}", state.display()))?;
    }
    let mut command = Command::new("bash");
    command.arg(SCRIPT).arg(state).arg(cargo::build_bench_driver()?).arg("run");
    let programs = cargo::build_static_programs(&workspace, Profile::Release)?;
    for (program, built) in cargo::PROGRAMS.into_iter().zip(programs) {
        command.arg(format!("--{program}")).arg(built);
    }
    if *against_release {
        let release = Release::check_out(&workspace)?;
        let proxy = release.build_static_binary("borough-proxy", Profile::Release)?;
        command.arg("--released-proxy").arg(proxy);
    }
    command.arg("--out").arg(out).args(check.then_some("--check")).args(quick.then_some("--quick"));
    command.args(only.iter().map(|suite| format!("--suite={suite}")));
    command.args([format!("--rounds={rounds}"), format!("--seconds={seconds}")]);
    Ok(process::exit_code(Interrupt::catch()?.supervise(&mut command)?))
}
