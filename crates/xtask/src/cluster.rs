//! The test cluster. The work is in the scripts of `cluster/`, as it is all calls of other programs.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail};
use clap::Subcommand;

use crate::process;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/cluster/cluster.sh");
/// The script's exit status for `status` when no cluster runs.
const STOPPED: i32 = 3;

#[derive(Subcommand)]
pub enum Action {
    /// Install the cluster's programs and make its images' layers, from Debian and conda-forge
    Tools,
    /// Start the cluster, with the image borough.test/busybox:1 and a registry of programs
    Up,
    /// Stop the cluster and delete its state
    Down,
    /// Run a command in the cluster's network, as its admin, with kubectl, helm and grpcurl
    Exec {
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        command: Vec<OsString>,
    },
    /// Load an image archive (OCI or `docker save`), as the cluster pulls only from its own registry
    Load { file: PathBuf },
}

pub fn run(action: &Action) -> Result<ExitCode> {
    require_linux()?;
    let mut command = script();
    match action {
        Action::Tools => command.arg("tools"),
        Action::Up => command.arg("up"),
        Action::Down => command.arg("down"),
        Action::Exec { command: words } => command.arg("exec").args(words),
        Action::Load { file } => command.arg("load").arg(file),
    };
    // Become the script, so that signals and the exit status need no passing on.
    #[cfg(unix)]
    let error = std::os::unix::process::CommandExt::exec(&mut command);
    #[cfg(not(unix))]
    let error = std::io::Error::from(std::io::ErrorKind::Unsupported);
    Err(error).with_context(|| process::not_started(&command))
}

pub fn install_tools() -> Result<()> {
    require_linux()?;
    step("install the cluster's tools", script().arg("tools"))
}

pub fn is_running() -> Result<bool> {
    match process::status(script().arg("status"))?.code() {
        Some(0) => Ok(true),
        Some(STOPPED) => Ok(false),
        _ => bail!("cannot tell whether the cluster runs"),
    }
}

/// Leaves nothing behind if it fails.
pub fn up() -> Result<()> {
    step("start the cluster", script().arg("up"))
}

pub fn down() -> Result<()> {
    step("stop the cluster", script().arg("down"))
}

pub fn load(archive: &Path) -> Result<()> {
    step("load the image", script().arg("load").arg(archive))
}

/// Adds the images that only the long tests run to the cluster's registry.
pub fn push_more_programs() -> Result<()> {
    step("push the long tests' images", script().arg("push-more"))
}

pub fn save_logs(folder: &Path) -> Result<()> {
    step("save the cluster's logs", script().arg("save-logs").arg(folder))
}

/// `program` in the cluster's network, with its admin's `KUBECONFIG`, the clients on `PATH`,
/// and the `BOROUGH_E2E_` variables that describe the cluster.
pub fn inside(program: impl AsRef<OsStr>) -> Command {
    let mut command = script();
    command.arg("exec").arg(program);
    command
}

/// `program` with kubectl and the other clients on `PATH`. It needs neither the cluster nor root.
pub fn with_clients(program: impl AsRef<OsStr>) -> Command {
    let mut command = script();
    command.arg("with-clients").arg(program);
    command
}

fn require_linux() -> Result<()> {
    crate::platform::require_linux(
        "the test cluster",
        "use `cargo xtask e2e --kubeconfig FILE --image REF`",
    )
}

/// The script has said why it failed, so the error only says what.
fn step(what: &str, command: &mut Command) -> Result<()> {
    if !process::status(command)?.success() {
        bail!("could not {what}");
    }
    Ok(())
}

fn script() -> Command {
    let mut command = Command::new("bash");
    command.arg(SCRIPT);
    command
}
