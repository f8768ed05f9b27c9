//! The data path: load generator, client proxy, mutual TLS, server proxy, app. Each contender gets new
//! namespaces, proxies and apps for each of its turns.

pub mod catalog;
mod client;
pub mod gateway;
mod grpc;
pub mod instructions;
pub mod launcher;
mod load;
mod mesh;
mod network;
mod paced;
mod peers;
mod routes;
mod volumes;

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::time::sleep;

pub use self::{client::hold, paced::pace};
use self::{
    load::Load,
    mesh::{Build, Mesh},
    network::Network,
    peers::Peer,
};
use crate::{
    bench::Bench,
    figures::{BOROUGH_ROUTED, Figure},
    process::{self, Daemon},
    results::Results,
};

const HTTP1_PORT: u16 = 8080;
const HTTP2_PORT: u16 = 8081;
const GRPC_PORT: u16 = 8082;
const BULK_PORT: u16 = 5201;
const CONNECTIONS: usize = 32;
const HELD_CONNECTIONS: usize = 1000;
/// Memory hardly varies, and a thousand handshakes take some peers long.
const MEMORY_ROUNDS: usize = 3;
const WARM_UP: Duration = Duration::from_millis(300);

/// Two proxies that have started.
struct Pair {
    name: &'static str,
    proxies: [Daemon; 2],
    /// Where the client's proxy listens, at the app's own ports.
    entrance: IpAddr,
    carries_http2: bool,
    carries_tcp: bool,
}

#[derive(Clone, Copy)]
enum Contender<'a> {
    Borough(Build<'a>),
    Peer(Peer),
}

#[derive(Clone, Copy)]
struct Round {
    number: usize,
    /// In requests a second.
    half_load: u32,
}

pub async fn run(bench: &Bench, results: &mut Results) -> Result<()> {
    let options = &bench.options;
    let mesh = Mesh::install(bench, "path").await?;
    let mut contenders = Vec::from_iter(Build::all(options).into_iter().map(Contender::Borough));
    if !options.quick {
        contenders.extend(Peer::ALL.map(Contender::Peer));
    }
    let half_load = find_half_load(bench, &mesh, &contenders).await?;
    for number in 0..options.rounds {
        for &contender in &contenders {
            let network = Network::create().await?;
            let _apps = peers::start_apps(bench).await?;
            take_turn(bench, &mesh, contender, Round { number, half_load }, results).await?;
            network.remove().await?;
        }
        // So that none always follows the same other.
        contenders.reverse();
    }
    Ok(())
}

/// Half the rate of the slowest, so that all have their latency measured under the same load.
async fn find_half_load(
    bench: &Bench,
    mesh: &Mesh<'_>,
    contenders: &[Contender<'_>],
) -> Result<u32> {
    let mut slowest = f64::MAX;
    for contender in contenders {
        let network = Network::create().await?;
        let _apps = peers::start_apps(bench).await?;
        let pair = contender.start(bench, mesh).await?;
        process::await_quiet().await?;
        slowest = slowest.min(Load::new(bench, pair.entrance)?.http1().await?.rate);
        network.remove().await?;
    }
    let half_load = (slowest / 2.0) as u32;
    eprintln!("Latency is measured at {half_load} requests a second");
    Ok(half_load)
}

async fn take_turn(
    bench: &Bench,
    mesh: &Mesh<'_>,
    contender: Contender<'_>,
    round: Round,
    results: &mut Results,
) -> Result<()> {
    let pair = contender.start(bench, mesh).await?;
    let load = Load::new(bench, pair.entrance)?;
    if round.number < MEMORY_ROUNDS {
        measure_memory(&pair, &load, results).await?;
    }
    measure_http1(&pair, &load, round.half_load, results).await?;
    let Contender::Borough(build) = contender else {
        return measure_the_rest(&pair, &load, results).await;
    };
    // Each routed load is next to its plain one, since the machine's speed drifts.
    let routed = if build.applies_routes {
        Some(Load::new(bench, mesh.entrance_of(routes::SERVICE).await?)?)
    } else {
        None
    };
    if let Some(routed) = &routed {
        results.add(Figure::Http1Rate, BOROUGH_ROUTED, routed.http1().await?.rate);
    }
    results.add(Figure::Http1Rate, build.tapped_name, mesh.tapped_rate(&load).await?);
    if let Some(routed) = &routed {
        results.add(Figure::Http2Rate, BOROUGH_ROUTED, routed.http2().await?);
    }
    measure_the_rest(&pair, &load, results).await?;
    if let Some(routed) = &routed {
        mesh.assert_split(routed).await?;
        mesh.assert_route_and_identity(&load).await?;
    }
    mesh.assert_counted(&load).await?;
    mesh.assert_policy(&load).await
}

async fn measure_memory(pair: &Pair, load: &Load, results: &mut Results) -> Result<()> {
    for (figure, count) in [(Figure::IdleMemory, 1), (Figure::BusyMemory, HELD_CONNECTIONS)] {
        let held = load.hold(count).await?;
        sleep(Duration::from_secs(1)).await;
        results.add(figure, pair.name, pair.memory()?);
        held.release().await?;
    }
    Ok(())
}

async fn measure_http1(
    pair: &Pair,
    load: &Load,
    half_load: u32,
    results: &mut Results,
) -> Result<()> {
    let mut add = |figure, value| results.add(figure, pair.name, value);
    process::await_quiet().await?;
    let latencies = load.latencies(half_load).await?;
    add(Figure::LatencyP50, latencies.p50);
    add(Figure::LatencyP99, latencies.p99);

    let (busy, cores) = tokio::try_join!(load.http1(), pair.cores_used(load.time()))?;
    add(Figure::CpuPerRequest, cores * 1e6 / busy.rate);
    add(Figure::Http1Rate, busy.rate);
    Ok(())
}

/// New connections come last, as they leave sockets in TIME_WAIT.
async fn measure_the_rest(pair: &Pair, load: &Load, results: &mut Results) -> Result<()> {
    let mut add = |figure, value| results.add(figure, pair.name, value);
    if pair.carries_http2 {
        let (rate, cores) = tokio::try_join!(load.http2(), pair.cores_used(load.time()))?;
        add(Figure::Http2Rate, rate);
        add(Figure::Http2CpuPerRequest, cores * 1e6 / rate);
        add(Figure::GrpcRate, load.grpc().await?);
    }
    if pair.carries_tcp {
        add(Figure::Bulk, load.bulk().await?);
    }
    add(Figure::ConnectionRate, load.new_connections().await?);
    Ok(())
}

impl Contender<'_> {
    async fn start(self, bench: &Bench, mesh: &Mesh<'_>) -> Result<Pair> {
        match self {
            Self::Borough(build) => mesh.start(build, None).await,
            Self::Peer(peer) => peer.start(bench).await,
        }
    }
}

impl Pair {
    /// Of the larger of the two.
    fn memory(&self) -> Result<f64> {
        Ok(self.proxies[0].memory("VmRSS")?.max(self.proxies[1].memory("VmRSS")?))
    }

    fn cpu_time(&self) -> Result<Duration> {
        self.proxies.iter().map(Daemon::cpu_time).sum()
    }

    /// By both, over the next `time` but for its first handshakes.
    async fn cores_used(&self, time: Duration) -> Result<f64> {
        sleep(WARM_UP).await;
        let started = Instant::now();
        let before = self.cpu_time()?;
        sleep(time - WARM_UP).await;
        Ok((self.cpu_time()? - before).div_duration_f64(started.elapsed()))
    }
}
