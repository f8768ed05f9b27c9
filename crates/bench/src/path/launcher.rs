//! What the launcher costs: a static Go server behind it, a client behind it, and neither. All calls go
//! through the mesh.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use borough_config::pod;

use super::{
    load::Load,
    mesh::{Build, Mesh},
    network::{CLIENT, Network, SERVER, Side},
    volumes,
};
use crate::{
    bench::Bench,
    figures::{Figure, LAUNCHED, NOT_LAUNCHED},
    process::{self, Daemon},
    results::Results,
};

const NAMESPACE: &str = "launcher";
/// Where the launcher looks for its proxy's folder.
const FOLDER_VARIABLE: &str = "BOROUGH_TAKEOVER_DIR";

pub async fn run(bench: &Bench, results: &mut Results) -> Result<()> {
    let mesh = Mesh::install(bench, NAMESPACE).await?;
    let mut turns = [None, Some(SERVER), Some(CLIENT)];
    for _ in 0..bench.options.rounds {
        for launched in turns {
            let network = Network::create().await?;
            take_turn(bench, &mesh, launched, results).await?;
            network.remove().await?;
        }
        // So that none always follows the same other.
        turns.reverse();
    }
    Ok(())
}

async fn take_turn(
    bench: &Bench,
    mesh: &Mesh<'_>,
    launched: Option<Side>,
    results: &mut Results,
) -> Result<()> {
    let pair = mesh.start(Build::current(&bench.options), launched).await?;
    let _server = start_server(bench, launched == Some(SERVER))?;
    let load = Load::new(bench, pair.entrance)?.posting();
    process::eventually("the Go server", async || {
        ensure!(load.is_answered().await, "it does not answer through the mesh");
        Ok(())
    })
    .await?;
    let by_address = Load::new(bench, SERVER.address.into())?.posting();

    process::await_quiet().await?;
    if launched == Some(CLIENT) {
        return measure_dials(by_address.under(launcher(bench, CLIENT)), results).await;
    }
    let subject = if launched.is_some() { LAUNCHED } else { NOT_LAUNCHED };
    results.add(Figure::GoRate, subject, load.http1().await?.rate);
    let connection_rate = load.new_connections().await?;
    results.add(Figure::GoConnectionRate, subject, connection_rate);

    // A launcher that had only started the server would look free.
    let is_open = by_address.is_answered().await;
    if launched.is_some() {
        ensure!(!is_open, "plaintext reaches the server, so the launcher has not taken its port");
    } else {
        ensure!(is_open, "plaintext does not reach the server that has no launcher");
        results.add(Figure::GoDialRate, NOT_LAUNCHED, connection_rate);
    }
    Ok(())
}

async fn measure_dials(load: Load, results: &mut Results) -> Result<()> {
    results.add(Figure::GoDialRate, LAUNCHED, load.new_connections().await?);
    // The server itself answers at any path.
    ensure!(
        load.is_refused_in_http1("/admin").await?,
        "the Policy does not see the client's calls, so the launcher has not taken its dials"
    );
    Ok(())
}

/// As the first process of a PID namespace, as in a container, so that all of it ends together.
fn start_server(bench: &Bench, is_launched: bool) -> Result<Daemon> {
    let options = &bench.options;
    let mut command = SERVER.command("unshare --pid --fork --kill-child --mount-proc");
    if is_launched {
        command.args(launcher(bench, SERVER));
    }
    command.arg(&options.go_server);
    Daemon::start(command, &options.state.join("log/go-server.log"))
}

/// The words that run a command under the launcher of that side.
fn launcher(bench: &Bench, side: Side) -> Vec<OsString> {
    let folder = volumes::folder(side).join("state").join(pod::TAKEOVER_FOLDER);
    let variable = format!("{FOLDER_VARIABLE}={}", folder.display());
    vec!["env".into(), variable.into(), bench.options.borough_launcher.clone().into()]
}
