//! Replicas that lose the API server. Each reaches the cluster's folder through a link of its own.

use std::{fs, os::unix::fs::symlink, time::Duration};

use anyhow::ensure;
use borough_api::v1::StatRequest;
use borough_cluster::folder::Folder;
use borough_config::ports;
use borough_demo::sandbox::{PodSpec, Process, ServiceSpec, eventually};
use tempfile::TempDir;

use crate::{
    mesh::*,
    plane_service::{PlaneService, is_ready},
};

/// Twice what a replica on a folder takes to find that it is behind.
const OUTAGE: Duration = Duration::from_secs(5);

/// All proxies start on the first replica.
struct World {
    _replicas: Vec<Process>,
    mesh: Mesh,
    service: PlaneService,
    links: TempDir,
}

impl World {
    async fn start(replicas: u8) -> Self {
        let mut mesh = Mesh::lay_out(|sandbox, _, _| sandbox.scale(replicas).unwrap());
        let links = tempfile::tempdir().unwrap();
        let mut running = Vec::new();
        for ordinal in 0..replicas {
            let link = links.path().join(ordinal.to_string());
            symlink(mesh.dir.path(), &link).unwrap();
            let folder = Folder::open(&link).unwrap();
            running.push(mesh.sandbox.start_replica_on(ordinal, &folder).await.unwrap());
        }
        let service = PlaneService::start(&mesh.sandbox, replicas).await;
        mesh.web.proxy.plane_address.clone_from(&service.address);
        mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
        Self { _replicas: running, mesh, service, links }
    }

    /// Under a plain file every path fails, and none counts as merely missing.
    fn set_link(&self, replica: u8, works: bool) {
        let file = self.links.path().join("file");
        fs::write(&file, "").unwrap();
        let next = self.links.path().join("next");
        symlink(if works { self.mesh.dir.path() } else { &file }, &next).unwrap();
        fs::rename(next, self.links.path().join(replica.to_string())).unwrap();
    }

    async fn is_ready(&self, replica: u8) -> bool {
        is_ready(self.mesh.sandbox.replica_address(replica, 0).ip()).await
    }

    async fn until_ready_is(&self, replica: u8, expected: bool) {
        let reached = eventually(async || {
            ensure!(self.is_ready(replica).await == expected);
            Ok(())
        });
        reached.await.unwrap();
    }

    /// A proxy that starts now gets its certificate and its view, and can be called.
    async fn assert_serves_a_new_proxy(&mut self) {
        self.mesh.api.proxy.plane_address.clone_from(&self.service.address);
        self.mesh.api_proxy = Some(self.mesh.api.start_proxy().await.unwrap());
        connection(&self.mesh.web, "api", &self.mesh.app).await;
    }
}

#[tokio::test]
async fn a_replica_that_alone_is_cut_off_is_unready_until_it_has_caught_up() {
    let world = World::start(2).await;
    world.set_link(0, false);
    world.until_ready_is(0, false).await;
    let other = world.mesh.sandbox.replica_address(1, ports::API).to_string();
    let named = eventually(async || {
        let replicas = world.mesh.admin().with_address(&other).health().await?.replicas;
        ensure!(!replicas[0].is_cut_off && replicas[1].is_cut_off, "{replicas:?}");
        Ok(())
    });
    named.await.unwrap();

    world.set_link(0, true);
    world.until_ready_is(0, true).await;
}

#[tokio::test]
async fn a_proxy_that_is_connected_to_a_cut_off_replica_moves_to_the_current_one() {
    let mut world = World::start(2).await;
    world.set_link(0, false);
    let sandbox = &mut world.mesh.sandbox;
    sandbox.put_service(ServiceSpec::of("late", SERVICE_PORT, APP_PORT)).unwrap();
    let mut late = sandbox.add_pod(PodSpec::meshed("late", &[APP_PORT])).unwrap();
    late.proxy.plane_address = sandbox.replica_address(1, ports::CONTROL).to_string();
    let _proxy = late.start_proxy().await.unwrap();
    connection(&world.mesh.web, "late", &listen_in(&late, APP_PORT)).await;
}

#[tokio::test]
async fn a_holder_that_is_cut_off_leaves_the_answers_about_its_members_to_the_other() {
    let mut world = World::start(3).await;
    // The third replica ranks first for `shop`, and the second ranks last.
    let address = world.mesh.sandbox.replica_address(1, ports::API).to_string();
    let client = world.mesh.admin().with_address(&address);
    let holders = [0, 2].map(|ordinal| world.mesh.sandbox.plane.plane.pod_name(ordinal));
    let shared = eventually(async || {
        ensure!(client.health().await?.metrics_holders == holders);
        Ok(())
    });
    shared.await.unwrap();

    world.set_link(2, false);
    world.until_ready_is(2, false).await;
    world.mesh.sandbox.add_pod(PodSpec::meshed("late", &[])).unwrap();
    let of_late = StatRequest { target: deployment("late"), ..Default::default() };
    eventually(async || Ok(client.stat(of_late.clone()).await?)).await.unwrap();
}

#[tokio::test]
async fn replicas_that_have_all_lost_the_api_server_go_on_serving() {
    for replicas in [1, 2] {
        let mut world = World::start(replicas).await;
        for replica in 0..replicas {
            world.set_link(replica, false);
        }
        tokio::time::sleep(OUTAGE).await;
        for replica in 0..replicas {
            assert!(world.is_ready(replica).await);
        }
        world.assert_serves_a_new_proxy().await;
    }
}
