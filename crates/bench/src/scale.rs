//! The plane at scale: one replica on one core, with [simulated proxies](proxy) in 50 namespaces.

mod audit;
mod proxy;

use std::{
    net::Ipv4Addr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use borough_api::v1::StatRequest;
use borough_config::Right;
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use serde_json::Value;
use tokio::time::sleep;

use self::proxy::{Crowd, Simulated};
use crate::{
    bench::Bench,
    cluster::Pod,
    figures::{Figure, NO_PROXIES, SIZES},
    plane::{Installation, Running},
    process,
    results::Results,
};

const NAMESPACES: usize = 50;
const PODS_PER_SERVICE: usize = 10;
/// One proxy in so many also calls the Service whose endpoints change.
const PROXIES_PER_USER: usize = 10;
const PORT: u16 = 8080;
/// Calls to the API server or the plane that are under way at once.
const PARALLEL: usize = 8;
/// Long enough for the plane to tidy what it was last sent.
const SETTLING_TIME: Duration = Duration::from_secs(5);

struct Scale<'a> {
    bench: &'a Bench,
    installation: Installation<'a>,
    template: Value,
    /// By namespace. The first is the plane's own.
    pods: Vec<Vec<Pod>>,
}

pub async fn run(bench: &Bench, results: &mut Results) -> Result<()> {
    let mut installation = Installation::new(bench, &namespace(0)).await?;
    let plane = installation.start().await?;
    sleep(SETTLING_TIME).await;
    results.add(Figure::PlaneMemory, NO_PROXIES, plane.daemon.memory("VmRSS")?);
    drop(plane);
    for index in 1..NAMESPACES {
        installation.add_member(&namespace(index)).await?;
    }
    let template = installation.pod_template(&[PORT]).await?;
    let pods = (0..NAMESPACES).map(|_| Vec::new()).collect();
    let mut scale = Scale { bench, installation, template, pods };
    for &(size, subject) in &SIZES[..SIZES.len() - usize::from(bench.options.quick)] {
        eprintln!("Making {subject} pods");
        scale.grow_to(size / NAMESPACES).await?;
        scale.measure(size, |figure, value| results.add(figure, subject, value)).await?;
    }
    Ok(())
}

impl Scale<'_> {
    async fn grow_to(&mut self, per_namespace: usize) -> Result<()> {
        let cluster = &self.bench.cluster;
        let plane = &self.installation.plane;
        let template = &self.template;
        let namespaces = stream::iter(self.pods.iter_mut().enumerate().map(Ok));
        let grow = namespaces.try_for_each_concurrent(PARALLEL, |(index, pods)| async move {
            let namespace = namespace(index);
            for number in pods.len()..per_namespace {
                let app = format!("app-{}", number / PODS_PER_SERVICE);
                if number % PODS_PER_SERVICE == 0 {
                    cluster.add_account(&namespace, &app).await?;
                }
                let address = Ipv4Addr::new(10, 64, index as u8, number as u8 + 1);
                pods.push(cluster.add_pod(plane, template, (&namespace, &app), address).await?);
            }
            for pods in pods.chunks(PODS_PER_SERVICE) {
                cluster.add_service(&pods[0].app, pods, &[PORT]).await?;
            }
            Ok(())
        });
        grow.await
    }

    async fn measure(&self, size: usize, mut add: impl FnMut(Figure, f64)) -> Result<()> {
        let options = &self.bench.options;
        let mut audit = audit::Log::from_now(self.bench)?;
        let plane = self.installation.start().await?;
        let proxies = self.certify(&plane).await?;
        let mut crowd = Crowd::connect(&proxies).await?;
        for _ in 0..(options.rounds * 1000 / size).clamp(1, options.rounds) {
            crowd.disconnect().await;
            sleep(Duration::from_secs(1)).await;
            let started = Instant::now();
            crowd = Crowd::connect(&proxies).await?;
            add(Figure::Reconnect, started.elapsed().as_secs_f64());
        }
        crowd.report_the_last_hour().await?;
        sleep(SETTLING_TIME).await;

        audit.catch_up()?;
        let started = Instant::now();
        let before = plane.daemon.cpu_time()?;
        sleep(Duration::from_secs(10 * options.seconds)).await;
        let time = started.elapsed().as_secs_f64();
        let members = NAMESPACES as f64;
        add(Figure::PlaneCpu, 1000.0 * (plane.daemon.cpu_time()? - before).as_secs_f64() / time);
        add(Figure::ApiRequests, audit.catch_up()? as f64 * 60.0 / time / members);
        add(Figure::ApiWatches, audit.open_watches() as f64 / members);

        let pods = self.changing_pods();
        let users = proxies.iter().filter(|proxy| proxy.uses_service_of(&pods[0])).count();
        for _ in 0..options.rounds {
            add(Figure::Stat, self.stat(size).await?.as_secs_f64() * 1000.0);
            for ready in [&pods[1..], pods] {
                sleep(Duration::from_millis(500)).await;
                let started = Instant::now();
                let change = self.bench.cluster.set_endpoints(&ready[0].app, ready, &[PORT]);
                let (_, arrivals) = tokio::try_join!(change, crowd.await_change(users))?;
                let p99 = arrivals[(users * 99).div_ceil(100) - 1];
                add(Figure::EndpointChange, (p99 - started).as_secs_f64() * 1000.0);
            }
        }
        add(Figure::PlaneMemory, plane.daemon.memory("VmRSS")?);
        add(Figure::PlanePeakMemory, plane.daemon.memory("VmHWM")?);
        crowd.disconnect().await;
        Ok(())
    }

    /// Those of the Service whose endpoints change.
    fn changing_pods(&self) -> &[Pod] {
        let pods = &self.pods[1];
        &pods[..PODS_PER_SERVICE.min(pods.len())]
    }

    /// Each is called by two pods and calls two: one of its own namespace, and one of the next.
    async fn certify(&self, plane: &Running) -> Result<Vec<Arc<Simulated>>> {
        let service = plane.identity_service();
        let places = (0..NAMESPACES)
            .flat_map(|index| (0..self.pods[index].len()).map(move |number| (index, number)));
        let proxies = stream::iter(places).map(async |(index, number)| {
            let pods = &self.pods[index];
            let count = self.pods[index].len();
            let callers = [
                &pods[(number + count - 1) % count],
                &self.pods[(index + NAMESPACES - 1) % NAMESPACES][number],
            ];
            let called =
                [&pods[(number + 1) % count], &self.pods[(index + 1) % NAMESPACES][number]];
            let pod = &pods[number];
            let also_used = (number % PROXIES_PER_USER == 0).then(|| &self.changing_pods()[0]);
            let keyring = process::eventually("a certificate", async || {
                plane.keyring_of(pod, service.clone()).await
            });
            Ok(Arc::new(Simulated::new(plane, keyring.await?, pod, callers, called, also_used)))
        });
        proxies.buffered(PARALLEL).try_collect().await
    }

    /// How long the default `stat` of every namespace takes, with the tickets in hand.
    async fn stat(&self, size: usize) -> Result<Duration> {
        let clients = try_join_all((0..NAMESPACES).map(async |index| {
            let client = self.installation.client.in_namespace(namespace(index).parse()?);
            anyhow::Ok(client.clone().with_token(client.ticket(Right::Stat).await?))
        }));
        let clients = clients.await?;
        let started = Instant::now();
        let answers = stream::iter(&clients).map(|client| client.stat(StatRequest::default()));
        let answers: Vec<_> = answers.buffered(PARALLEL).try_collect().await?;
        let time = started.elapsed();
        let rows = answers
            .iter()
            .filter(|answer| answer.unheard_proxies == 0)
            .flat_map(|answer| &answer.rows);
        let heard: u32 = rows.filter(|row| row.requests > 0).map(|row| row.meshed_pods).sum();
        ensure!(heard as usize == size, "stat has the figures of {heard} of {size} proxies");
        Ok(time)
    }
}

fn namespace(index: usize) -> String {
    format!("team-{index}")
}
