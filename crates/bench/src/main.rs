//! The benchmark's driver. `cargo xtask bench` runs it in namespaces of its own, beside an API server.
//!
//! Each [suite](Suite) adds samples to the [`results`], which are held against the [`targets`]. A run in
//! which a request fails gives no figures.

mod bench;
mod chart;
mod cluster;
mod figures;
mod issuing;
mod path;
mod plane;
mod process;
mod ratio;
mod report;
mod results;
mod scale;
mod targets;

use std::{fs, net::SocketAddr, process::ExitCode};

use anyhow::{Context, Result, ensure};
use clap::Parser;

use self::{
    bench::{Bench, Options, Suite},
    cluster::Cluster,
    results::Results,
};

#[derive(Parser)]
enum Task {
    Run(Box<Options>),
    /// Keep connections open, after one request each, until standard input ends
    Hold {
        address: SocketAddr,
        count: usize,
    },
    /// Send requests at a fixed rate, and print their latencies
    Pace {
        address: SocketAddr,
        rate: u32,
        seconds: u32,
    },
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Run(options) => run(*options),
        Task::Hold { address, count } => path::hold(address, count).map(|()| ExitCode::SUCCESS),
        Task::Pace { address, rate, seconds } => {
            path::pace(address, rate, seconds).map(|()| ExitCode::SUCCESS)
        }
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(2)
    })
}

#[tokio::main(flavor = "current_thread")]
async fn run(options: Options) -> Result<ExitCode> {
    if let Some(program) = &options.released_proxy {
        ensure!(program.is_file(), "--released-proxy: {} is not a file", program.display());
    }
    let bench = Bench { options, cluster: Cluster::connect().await? };
    let mut results = Results::default();
    let Options { suites, state, out, check, .. } = &bench.options;
    for suite in suites {
        let outcome = match suite {
            Suite::Path => path::run(&bench, &mut results).await,
            Suite::Instructions => path::instructions::run(&bench, &mut results).await,
            Suite::Catalog => path::catalog::run(&bench, &mut results).await,
            Suite::Launcher => path::launcher::run(&bench, &mut results).await,
            Suite::Gateway => path::gateway::run(&bench, &mut results).await,
            Suite::Issuing => issuing::run(&bench, &mut results).await,
            Suite::Scale => scale::run(&bench, &mut results).await,
        };
        outcome.with_context(|| format!("no figures; the logs are in {}/log", state.display()))?;
    }
    let setting = report::setting(&bench).await?;
    let verdicts = targets::judge(&results);
    let tables = report::tables(&setting, &results, &verdicts);
    fs::write(out.join("results.md"), &tables)?;
    fs::write(out.join("results.json"), report::json(&setting, &results, &verdicts))?;
    fs::write(out.join("results.svg"), chart::draw(&results))?;
    println!("{tables}");
    let has_missed = verdicts.iter().any(|verdict| !verdict.is_met);
    Ok(if *check && has_missed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
