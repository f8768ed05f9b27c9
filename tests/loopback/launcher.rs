//! The launcher, on real system calls. Most tests run themselves again under it, to play the app.
//! Pods of a sandbox share one network, so each test has ports of its own.

mod accepts;
mod as_root;
#[cfg(target_arch = "x86_64")]
mod compat;
mod dials;
mod egress;
mod listeners;
mod processes;
mod programs;

use std::{env, process::Stdio, thread};

use anyhow::{Context, ensure};
use borough_api::v1::Coverage;
use borough_config::{Mode, pod};
use borough_demo::sandbox::{Pod, PodSpec, Sandbox, eventually};
use tokio::process::{Child, Command};

use crate::mesh::*;

const LAUNCHER: &str = env!("CARGO_BIN_EXE_borough-launcher");
const ORDERS_VARIABLE: &str = "LAUNCHED_TEST_ORDERS";

/// In which web has the one container `app`.
async fn mesh_with(adjust: impl FnOnce(&mut Sandbox, &mut PodSpec, &mut PodSpec)) -> Mesh {
    let mut mesh = Mesh::lay_out(adjust);
    mesh.web.proxy.mode = Mode::Launcher;
    mesh.web.proxy.containers = vec!["app".into()];
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    mesh.api_proxy = Some(mesh.api.start_proxy().await.unwrap());
    mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
    mesh
}

fn launcher(pod: &Pod) -> Command {
    let mut command = Command::new(LAUNCHER);
    in_app_container(&mut command, pod);
    command
}

fn in_app_container(command: &mut Command, pod: &Pod) {
    command.env("BOROUGH_TAKEOVER_DIR", pod.proxy.state_dir.join(pod::TAKEOVER_FOLDER));
    command.env(pod::CONTAINER_VARIABLE, "app").kill_on_drop(true);
}

/// What the test was told, if this is its run under the launcher.
fn orders() -> Option<String> {
    env::var(ORDERS_VARIABLE).ok()
}

/// Runs the calling test again, under the launcher.
fn launch_self(pod: &Pod, orders: impl ToString) -> Child {
    let mut command = launcher(pod);
    command.arg(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]);
    command.env(ORDERS_VARIABLE, orders.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped());
    command.spawn().unwrap()
}

async fn assert_passes(launched: Child) {
    let output = soon(launched.wait_with_output()).await.unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains(" 1 passed"), "{said}");
}

async fn await_coverage(mesh: &Mesh, condition: impl Fn(&Coverage) -> bool) {
    let covered = eventually(async || {
        let proxies = mesh.admin().health().await?.proxies;
        let coverage = proxies.into_iter().find_map(|proxy| proxy.coverage).context("none")?;
        ensure!(condition(&coverage), "{coverage:?}");
        Ok(())
    });
    covered.await.unwrap();
}
