//! What the launcher costs: a static Go server behind it and without it, both through the mesh.

use anyhow::{Result, ensure};
use borough_config::{Mode, pod};

use super::{
    CONNECTIONS,
    load::Load,
    mesh::Mesh,
    network::{Network, SERVER},
};
use crate::{
    Bench,
    figures::{Figure, LAUNCHED, NOT_LAUNCHED},
    process::{self, Daemon},
    results::Results,
};

const NAMESPACE: &str = "launcher";
/// Where the launcher looks for its proxy's folder.
const FOLDER_VARIABLE: &str = "BOROUGH_TAKEOVER_DIR";

pub async fn run(bench: &Bench, results: &mut Results) -> Result<()> {
    let mesh = Mesh::install(bench, NAMESPACE).await?;
    let mut subjects = [NOT_LAUNCHED, LAUNCHED];
    for _ in 0..bench.options.rounds {
        for subject in subjects {
            let network = Network::create().await?;
            take_turn(bench, &mesh, subject, results).await?;
            network.remove().await?;
        }
        // So that neither always follows the other.
        subjects.reverse();
    }
    Ok(())
}

async fn take_turn(
    bench: &Bench,
    mesh: &Mesh<'_>,
    subject: &'static str,
    results: &mut Results,
) -> Result<()> {
    let is_launched = subject == LAUNCHED;
    let pair = mesh.start(is_launched.then_some(Mode::Launcher)).await?;
    let _server = start_server(bench, mesh, is_launched)?;
    let load = Load::new(bench, pair.entrance)?;
    process::eventually("the Go server", async || {
        ensure!(load.is_answered().await, "it does not answer through the mesh");
        Ok(())
    })
    .await?;

    process::await_quiet().await?;
    results.add(Figure::GoRate, subject, load.http1(CONNECTIONS).await?.rate);
    results.add(Figure::GoConnectionRate, subject, load.new_connections().await?);

    // A launcher that had only started the server would look free.
    let is_open = Load::new(bench, SERVER.address.into())?.is_answered().await;
    if is_launched {
        ensure!(!is_open, "plaintext reaches the server, so the launcher has not taken its port");
    } else {
        ensure!(is_open, "plaintext does not reach the server that has no launcher");
    }
    Ok(())
}

/// As the first process of a PID namespace, as in a container, so that all of it ends together.
fn start_server(bench: &Bench, mesh: &Mesh<'_>, is_launched: bool) -> Result<Daemon> {
    let options = &bench.options;
    let mut command = mesh.with_volumes(SERVER);
    command.args(["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    if is_launched {
        command.env(FOLDER_VARIABLE, format!("{}/{}", pod::STATE_DIR, pod::TAKEOVER_FOLDER));
        command.arg(&options.borough_launcher);
    }
    command.arg(&options.go_server);
    Daemon::start(command, &options.state.join("log/go-server.log"))
}
