//! The memory of a proxy that calls ten Services, in a plane that has no others and in one that has 5,000.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::{Result, ensure};
use futures::{TryStreamExt, stream};
use tokio::time::sleep;

use super::{
    HTTP1_PORT, MEMORY_ROUNDS,
    load::Load,
    mesh::{Build, Mesh},
    network::{CLIENT, Network},
    peers, volumes,
};
use crate::{
    bench::Bench,
    figures::{FEW_SERVICES, Figure, MANY_SERVICES},
    results::Results,
};

const CALLED_SERVICES: usize = 10;
const MEMBERS: usize = 25;
const SERVICES_OF_A_MEMBER: usize = 200;
const APPS_OF_A_MEMBER: usize = 20;
const PODS_OF_AN_APP: usize = 3;

pub async fn run(bench: &Bench, results: &mut Results) -> Result<()> {
    let mut mesh = Mesh::install(bench, "catalog").await?;
    for number in 0..CALLED_SERVICES {
        mesh.add_service(&format!("called-{number}")).await?;
    }
    for _ in 0..MEMORY_ROUNDS {
        results.add(Figure::CatalogMemory, FEW_SERVICES, take_turn(bench, &mesh, &[]).await?);
    }

    eprintln!("Making {} Services", MEMBERS * SERVICES_OF_A_MEMBER);
    for member in 0..MEMBERS {
        mesh.installation.add_member(&namespace(member)).await?;
    }
    let members = stream::iter((0..MEMBERS).map(Ok));
    members.try_for_each_concurrent(8, |member| fill(bench, &mesh, member)).await?;
    let last = SERVICES_OF_A_MEMBER - 1;
    let witnesses = Vec::from_iter(
        (0..MEMBERS).map(|member| format!("app-{last}.{}.svc.cluster.local", namespace(member))),
    );
    for _ in 0..MEMORY_ROUNDS {
        let memory = take_turn(bench, &mesh, &witnesses).await?;
        results.add(Figure::CatalogMemory, MANY_SERVICES, memory);
    }
    Ok(())
}

async fn fill(bench: &Bench, mesh: &Mesh<'_>, member: usize) -> Result<()> {
    let cluster = &bench.cluster;
    let plane = &mesh.installation.plane;
    let namespace = namespace(member);
    let template = mesh.installation.pod_template(&[HTTP1_PORT]).await?;
    let mut apps = Vec::new();
    for number in 0..APPS_OF_A_MEMBER {
        let app = format!("app-{number}");
        cluster.add_account(&namespace, &app).await?;
        let mut pods = Vec::new();
        for replica in 1..=PODS_OF_AN_APP {
            let host = number * PODS_OF_AN_APP + replica;
            let address = Ipv4Addr::new(10, 65, member as u8, host as u8);
            pods.push(cluster.add_pod(plane, &template, (&namespace, &app), address).await?);
        }
        apps.push(pods);
    }
    for (number, pods) in (0..SERVICES_OF_A_MEMBER).zip(apps.iter().cycle()) {
        cluster.add_service(&format!("app-{number}"), pods, &[HTTP1_PORT]).await?;
    }
    Ok(())
}

/// The memory of a new proxy that has made its calls. It must then resolve the names of the `witnesses`,
/// which shows that it had the whole catalog.
async fn take_turn(bench: &Bench, mesh: &Mesh<'_>, witnesses: &[String]) -> Result<f64> {
    let network = Network::create().await?;
    let _apps = peers::start_apps(bench).await?;
    let pair = mesh.start(Build::current(&bench.options), None).await?;
    for number in 0..CALLED_SERVICES {
        let entrance = mesh.entrance_of(&format!("called-{number}")).await?;
        ensure!(Load::new(bench, entrance)?.is_answered().await, "a Service does not answer");
    }
    sleep(Duration::from_secs(3)).await;
    let memory = pair.proxies[0].memory("VmRSS")?;
    for name in witnesses {
        volumes::resolve_at_once(CLIENT, name).await?;
    }
    network.remove().await?;
    Ok(memory)
}

fn namespace(member: usize) -> String {
    format!("catalog-{member}")
}
