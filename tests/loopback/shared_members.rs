//! A plane of three replicas, of which two hold each member's metrics.

use std::time::Duration;

use anyhow::ensure;
use borough_api::{
    Client,
    v1::{Resource, RouteStatRequest, StatRequest},
};
use borough_config::{document::Document, ports};
use borough_demo::{
    ADMIN, app,
    sandbox::{PodSpec, Process, ServiceSpec, eventually},
};
use serde_json::json;

use crate::{membership::lab, mesh::*, metrics::get_at, plane_service::PlaneService};

const ALL: [u8; 3] = [0, 1, 2];

struct Trio {
    replicas: Vec<Option<Process>>,
    mesh: Mesh,
}

impl Trio {
    /// The proxies are connected to the first replica that is ready.
    async fn start() -> Self {
        let mut mesh = Mesh::lay_out(|sandbox, _, _| sandbox.scale(3).unwrap());
        let mut replicas = Vec::new();
        for ordinal in ALL {
            replicas.push(Some(mesh.sandbox.start_replica(ordinal).await.unwrap()));
        }
        let service = PlaneService::start(&mesh.sandbox, 3).await;
        mesh.api.proxy.plane_address.clone_from(&service.address);
        mesh.web.proxy.plane_address.clone_from(&service.address);
        mesh.api_proxy = Some(mesh.api.start_proxy().await.unwrap());
        mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
        tokio::spawn(app::serve_http(std::mem::replace(&mut mesh.app, listen_in(&mesh.api, 0))));
        let trio = Self { replicas, mesh };
        trio.until_held_by(2, &ALL).await;
        trio.until_counts(&ALL, 0).await;
        trio
    }

    fn client(&self, replica: u8) -> Client {
        let address = self.mesh.sandbox.replica_address(replica, ports::API);
        self.mesh.admin().with_address(&address.to_string())
    }

    async fn call(&self, times: u64) {
        for _ in 0..times {
            assert_eq!(app::get(self.mesh.dial().await, "api", "/").await.unwrap(), 200);
        }
    }

    /// Waits until these replicas agree that so many of them hold `shop`, and returns those.
    async fn until_held_by(&self, count: usize, replicas: &[u8]) -> Vec<u8> {
        let plane = &self.mesh.sandbox.plane.plane;
        let agreed = eventually(async || {
            let mut views = Vec::new();
            for &replica in replicas {
                views.push(self.client(replica).health().await?.metrics_holders);
            }
            let mut holders = replicas.to_vec();
            holders.retain(|ordinal| views[0].contains(&plane.pod_name((*ordinal).into())));
            ensure!(holders.len() == count && views[0].len() == count, "{views:?}");
            ensure!(views.iter().all(|view| *view == views[0]), "{views:?}");
            Ok(holders)
        });
        agreed.await.unwrap()
    }

    async fn until_counts(&self, replicas: &[u8], requests: u64) {
        for &replica in replicas {
            let counted = eventually(async || {
                let stat = self.client(replica).stat(of_api()).await?;
                let seen = (stat.rows[0].requests, stat.unheard_proxies, stat.has_gaps);
                ensure!(seen == (requests, 0, false), "replica {replica}: {stat:?}");
                Ok(())
            });
            counted.await.unwrap();
        }
    }
}

fn of_api() -> StatRequest {
    let window = Duration::from_secs(600).try_into().ok();
    StatRequest { target: deployment("api"), window, ..Default::default() }
}

fn all_but(left_out: &[u8]) -> Vec<u8> {
    ALL.into_iter().filter(|ordinal| !left_out.contains(ordinal)).collect()
}

#[tokio::test]
async fn a_replica_that_does_not_hold_a_member_answers_for_it_after_its_own_access_check() {
    let trio = Trio::start().await;
    trio.call(7).await;
    trio.until_counts(&ALL, 7).await;
    let other = all_but(&trio.until_held_by(2, &ALL).await)[0];
    let client = trio.client(other);

    assert_eq!(client.edges(Default::default()).await.unwrap().edges[0].requests, 7);
    let points = client.history(of_api()).await.unwrap().rows.remove(0).points;
    assert_eq!(points.iter().map(|point| point.requests).sum::<u64>(), 7);
    let routes = RouteStatRequest { calls: Some(of_api()), ..Default::default() };
    assert_eq!(client.route_stat(routes).await.unwrap().rows[0].requests, 7);
    let suggested = client.suggest(Default::default()).await.unwrap().documents;
    assert!(suggested.iter().any(|it| it.contains("api") && it.contains("web")), "{suggested:?}");
    let mistyped = StatRequest { target: deployment("apu"), ..of_api() };
    assert!(client.stat(mistyped).await.unwrap_err().is_not_found());

    let folder = &trio.mesh.sandbox.folder;
    let stranger = trio.client(other).with_token(folder.user_token("eve").unwrap());
    assert!(stranger.stat(of_api()).await.unwrap_err().is_refusal());

    let address = trio.mesh.sandbox.replica_address(other, ports::API);
    let token = folder.user_token(ADMIN).unwrap();
    let (_, text) = get_at(&trio.mesh, address, "/metrics", Some(&token)).await;
    let is_received = |line: &&str| {
        line.starts_with("borough_requests_total")
            && ["inbound", "success"].iter().all(|label| line.contains(label))
    };
    let line = text.lines().find(is_received).expect(&text);
    // The first replica adds no label.
    let marked = ALL.into_iter().find(|ordinal| line.contains(&format!("replica=\"{ordinal}\"")));
    assert!(line.ends_with(" 7") && marked.unwrap_or(0) != other, "{line}");
}

#[tokio::test]
async fn failed_dials_count_once_at_each_holder_of_the_server_whoever_holds_the_caller() {
    let mut trio = Trio::start().await;
    let sandbox = &mut trio.mesh.sandbox;
    sandbox.put_service(ServiceSpec::of("db", SERVICE_PORT, APP_PORT)).unwrap();
    sandbox.offer(&lab()).unwrap();
    sandbox.enroll(&lab(), "lena").unwrap();
    document_status(sandbox, "lab", "Joined").await;
    let spec = PodSpec { namespace: Some(lab()), ..PodSpec::meshed("job", &[]) };
    let mut job = sandbox.add_pod(spec).unwrap();
    job.proxy.plane_address = sandbox.replica_address(1, ports::CONTROL).to_string();
    let _proxy = job.start_proxy().await.unwrap();

    // The first replica holds the server's member, and neither the caller's member nor its connection.
    let holders = [1, 2].map(|ordinal| sandbox.plane.plane.pod_name(ordinal));
    let lena = sandbox.client("lena").in_namespace(lab());
    let shared = eventually(async || {
        ensure!(lena.health().await?.metrics_holders == holders);
        Ok(())
    });
    shared.await.unwrap();
    assert_eq!(trio.until_held_by(2, &ALL).await, [0, 2]);

    let db = eventually(async || job.resolve("db.shop").await).await.unwrap();
    let fail_and_count = async |trio: &Trio, replicas: &[u8], expected: u64| {
        tokio::net::TcpStream::connect((db, SERVICE_PORT)).await.unwrap_err();
        let target = Resource { kind: "Service".into(), name: "db".into(), ..Default::default() };
        let of_db = StatRequest { target: Some(target), ..of_api() };
        for &replica in replicas {
            let counted = eventually(async || {
                let stat = trio.client(replica).stat(of_db.clone()).await?;
                let tcp = stat.rows.first().and_then(|row| row.tcp);
                ensure!(tcp.is_some_and(|tcp| tcp.failed == expected), "{stat:?}");
                Ok(())
            });
            counted.await.unwrap();
        }
    };
    fail_and_count(&trio, &ALL, 1).await;

    // The survivors take each other's member, and are passed the recent reports again.
    trio.replicas[2] = None;
    trio.until_held_by(2, &[0, 1]).await;
    fail_and_count(&trio, &[0, 1], 2).await;
}

#[tokio::test]
async fn no_count_is_lost_or_doubled_as_each_replica_dies_and_comes_back() {
    let mut trio = Trio::start().await;
    let holders = trio.until_held_by(2, &ALL).await;
    let mut sent = 0;
    for victim in ALL {
        // It dies with some calls counted and not acknowledged, and others not reported.
        trio.call(3).await;
        trio.until_counts(&[victim], sent + 3).await;
        trio.call(10).await;
        trio.replicas[usize::from(victim)] = None;
        trio.call(20).await;
        let survivors = all_but(&[victim]);
        trio.until_held_by(2, &survivors).await;
        trio.until_counts(&survivors, sent + 33).await;

        let (replica, ()) = tokio::join!(trio.mesh.sandbox.start_replica(victim), trio.call(20));
        trio.replicas[usize::from(victim)] = Some(replica.unwrap());
        sent += 53;
        assert_eq!(trio.until_held_by(2, &ALL).await, holders);
        trio.until_counts(&ALL, sent).await;
    }
}

#[tokio::test]
async fn the_replica_that_stops_last_stores_a_member_that_it_did_not_hold() {
    let mut trio = Trio::start().await;
    trio.call(7).await;
    trio.until_counts(&ALL, 7).await;
    let holders = trio.until_held_by(2, &ALL).await;
    let mut stop = |ordinal: u8| trio.replicas[usize::from(ordinal)].take().unwrap().stop();
    tokio::try_join!(stop(holders[0]), stop(holders[1])).unwrap();
    // The sandbox's pods are always ready, so the third knows that it is the last only when they are gone.
    let last = all_but(&holders)[0];
    trio.mesh.sandbox.scale(0).unwrap();
    let is_alone = async || {
        let replicas = trio.client(last).health().await?.replicas;
        ensure!(replicas.len() <= 1, "{replicas:?}");
        Ok(())
    };
    eventually(is_alone).await.unwrap();
    trio.replicas[usize::from(last)].take().unwrap().stop().await.unwrap();

    trio.mesh.sandbox.scale(1).unwrap();
    trio.replicas[0] = Some(trio.mesh.sandbox.start_replica(0).await.unwrap());
    let stat = trio.client(0).stat(of_api()).await.unwrap();
    assert_eq!((stat.rows[0].requests, stat.has_gaps), (7, false));
}

#[tokio::test]
async fn every_replica_holds_a_member_that_has_a_rollout() {
    let trio = Trio::start().await;
    trio.call(7).await;
    let spec =
        json!({"service": "api", "canary": "next", "steps": [{"weight": 50, "duration": "1h"}]});
    let rollout = json!({"apiVersion": "borough.mesh/v1", "kind": "Rollout", "metadata": {"name": "api"}, "spec": spec});
    trio.mesh.sandbox.put(&Document::read(&rollout).unwrap()).unwrap();
    trio.until_held_by(3, &ALL).await;
    trio.until_counts(&ALL, 7).await;
}
