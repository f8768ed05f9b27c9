//! Two planes that are federated through their gateways, over a long link. The east dials, and calls.
//!
//! Plain TCP runs between the two gateways' hosts, and so over the same link.

mod chain;
mod failover;
mod link;
mod site;

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use borough_config::ports;

use self::{
    link::{
        CALLER, EAST_GATEWAY, EAST_PLANE, EXPORTED, Link, ROUND_TRIP, WEST_GATEWAY, WEST_PLANE,
    },
    site::Site,
};
use super::{BULK_PORT, HTTP1_PORT, load, network::Side, peers, volumes};
use crate::{
    bench::Bench,
    cluster::Pod,
    figures::{COLD_TUNNEL, Figure, PLAIN_TCP, WARM_TUNNEL},
    process,
    results::Results,
};

/// What the west's apps answer.
const FAR_ANSWER: &str = "far";
/// The name of the west's Service for the east's pods.
const FAR_SERVICE: &str = "exported.west.west.borough";
/// TCP takes about ten round trips to fill the link. They are no part of the figure.
const SLOW_START_SECONDS: u64 = 1;

pub async fn run(bench: &Bench, results: &mut Results) -> Result<()> {
    let link = Link::create(bench).await?;
    let east = Site::start(bench, "east", EAST_PLANE, EAST_GATEWAY).await?;
    let west = Site::start(bench, "west", WEST_PLANE, WEST_GATEWAY).await?;
    let caller = east.add_workload(CALLER, &[]).await?;
    let server = west.add_workload(EXPORTED, &[HTTP1_PORT, BULK_PORT]).await?;
    let endpoint = format!("--endpoint {}:{}", WEST_GATEWAY.address, ports::GATEWAY);
    east.trust(&west.bundle(&endpoint).await?, "--namespaces west").await?;
    let terms = "--namespaces east --export west/exported";
    west.trust(&east.bundle("--no-endpoint").await?, terms).await?;

    let mut servers = vec![west.start_proxy(EXPORTED, &server)?];
    for side in [EXPORTED, WEST_GATEWAY] {
        servers.push(peers::start_site(bench, side, FAR_ANSWER).await?);
        servers.push(peers::start_bulk_sink(bench, side).await?);
    }
    await_federation(&east, &caller).await?;

    for _ in 0..bench.options.rounds {
        take_turn(bench, &east, &caller, results).await?;
    }
    failover::run(bench, &east, &caller, results).await?;
    link.shorten().await?;
    chain::run(bench, &east, &caller, results).await?;
    link.remove().await
}

async fn await_federation(east: &Site<'_>, caller: &Pod) -> Result<()> {
    let _proxy = east.start_proxy(CALLER, caller)?;
    call_far_eventually(volumes::resolve(CALLER, FAR_SERVICE).await?).await
}

async fn call_far_eventually(entrance: IpAddr) -> Result<()> {
    let call = async || call_far(CALLER, entrance).await;
    process::eventually("the first call over the link", call).await?;
    Ok(())
}

/// The caller's proxy is new, so it has no tunnel at first. The gateways' link is up already.
async fn take_turn(
    bench: &Bench,
    east: &Site<'_>,
    caller: &Pod,
    results: &mut Results,
) -> Result<()> {
    let _proxy = east.start_proxy(CALLER, caller)?;
    let entrance = volumes::resolve(CALLER, FAR_SERVICE).await?;
    let plain = (PLAIN_TCP, EAST_GATEWAY, IpAddr::from(WEST_GATEWAY.address));
    let cold = (COLD_TUNNEL, CALLER, entrance);
    let warm = (WARM_TUNNEL, CALLER, entrance);

    process::await_quiet().await?;
    for (subject, from, to) in [plain, cold, warm] {
        let seconds = call_far(from, to).await?;
        let round_trips = (seconds / ROUND_TRIP.as_secs_f64()).round();
        ensure!(round_trips >= 1.0, "{subject} took {seconds} s, so it did not cross the link");
        results.add(Figure::FirstAnswer, subject, 1000.0 * seconds);
        results.add(Figure::RoundTrips, subject, round_trips);
    }
    for (subject, from, to) in [plain, warm] {
        let flags = format!("-O {SLOW_START_SECONDS} -t {}", bench.options.seconds);
        results.add(
            Figure::LinkBulk,
            subject,
            load::bits_per_second(from, to, &flags).await? / 1e6,
        );
    }
    Ok(())
}

/// The seconds from the start of a new connection to the end of the west's answer.
async fn call_far(from: Side, to: IpAddr) -> Result<f64> {
    let words = format!(r"curl -sS -m 10 -w \n%{{time_total}} http://{to}:{HTTP1_PORT}/");
    let output = process::output(from.command(&words)).await?;
    let (answer, seconds) = output.rsplit_once('\n').context("curl gave no time")?;
    ensure!(answer == FAR_ANSWER, "the answer is not the west's: {answer}");
    Ok(seconds.parse()?)
}
