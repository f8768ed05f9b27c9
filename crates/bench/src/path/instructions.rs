//! What a request costs in instructions of the two proxies, as callgrind counts them. Unlike a time,
//! that moves by only a few percent on a busy machine, where the proxies' timers fire more often.

use std::{ffi::OsString, fs, path::PathBuf};

use anyhow::{Context, Result};

use super::{
    Pair,
    load::Load,
    mesh::{Build, Mesh},
    network::Network,
    peers,
};
use crate::{bench::Bench, figures::Figure, process, results::Results};

const REQUESTS: u32 = 4000;

pub async fn run(bench: &Bench, results: &mut Results) -> Result<()> {
    let mesh = Mesh::install(bench, "instructions").await?;
    let mut output = OsString::from("--callgrind-out-file=");
    output.push(profile_folder(bench).join("%p"));
    let callgrind = ["valgrind".into(), "--tool=callgrind".into(), output];
    fs::create_dir_all(profile_folder(bench))?;
    for build in Build::all(&bench.options) {
        let network = Network::create().await?;
        let _apps = peers::start_apps(bench).await?;
        let pair = mesh.start(build.under(&callgrind), None).await?;
        take_turn(bench, &pair, results).await?;
        network.remove().await?;
    }
    Ok(())
}

async fn take_turn(bench: &Bench, pair: &Pair, results: &mut Results) -> Result<()> {
    let load = Load::new(bench, pair.entrance)?;
    let figures = [Figure::Http1Instructions, Figure::Http2Instructions];
    for (dump, figure) in (1..).zip(figures) {
        let is_http2 = figure == Figure::Http2Instructions;
        // The first requests pay for handshakes.
        load.one_at_a_time(is_http2, 100).await?;
        tell_callgrind(pair, "zero").await?;
        load.one_at_a_time(is_http2, REQUESTS).await?;
        tell_callgrind(pair, "dump").await?;
        let mut instructions = 0.0;
        for proxy in &pair.proxies {
            let path = profile_folder(bench).join(format!("{}.{dump}", proxy.id()));
            instructions += total(&fs::read_to_string(path)?)?;
        }
        results.add(figure, pair.name, instructions / f64::from(REQUESTS));
    }
    Ok(())
}

async fn tell_callgrind(pair: &Pair, order: &str) -> Result<()> {
    for proxy in &pair.proxies {
        process::output(process::command(&format!("vgdb --pid={} {order}", proxy.id()))).await?;
    }
    Ok(())
}

fn profile_folder(bench: &Bench) -> PathBuf {
    bench.options.state.join("callgrind")
}

fn total(profile: &str) -> Result<f64> {
    let total = profile.lines().find_map(|line| line.strip_prefix("totals: "));
    Ok(total.context("callgrind's profile has no total")?.trim().parse()?)
}
