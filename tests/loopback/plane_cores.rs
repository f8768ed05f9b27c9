//! A plane whose members, handshakes and requests run on several threads at once.

use anyhow::ensure;
use borough_api::v1::{
    StatRequest, WatchRequest, discovery_service_client::DiscoveryServiceClient, member::State,
};
use borough_config::{Namespace, ports};
use borough_demo::sandbox::eventually;
use futures::future::join_all;

use crate::{membership::restart_plane, mesh::*, tcp::pass};

const MEMBERS: usize = 6;

async fn mesh_on_four_cores() -> Mesh {
    Mesh::start_with(|sandbox, _, _| sandbox.plane_cores = 4.try_into().unwrap()).await
}

async fn await_all_members(mesh: &Mesh) {
    let joined = eventually(async || {
        let members = mesh.admin().members().await?.members;
        let joined = members.iter().filter(|member| member.state() == State::Member);
        ensure!(joined.count() == MEMBERS + 1, "{members:?}");
        Ok(())
    });
    joined.await.unwrap();
}

#[tokio::test]
async fn members_that_join_together_stay_through_a_restart() {
    let mut mesh = mesh_on_four_cores().await;
    for number in 0..MEMBERS {
        let namespace: Namespace = format!("team-{number}").parse().unwrap();
        mesh.sandbox.enroll(&namespace, "lena").unwrap();
        mesh.sandbox.offer(&namespace).unwrap();
    }
    await_all_members(&mesh).await;
    restart_plane(&mut mesh).await;
    await_all_members(&mesh).await;
}

#[tokio::test]
async fn certificates_discovery_queries_and_reports_are_served_side_by_side() {
    let mesh = mesh_on_four_cores().await;
    let call = async |_| {
        let keyring = mesh.keyring_of(&mesh.web).await;
        let mut discovery = DiscoveryServiceClient::new(mesh.channel(&keyring, ports::CONTROL));
        let mut updates = discovery.watch(WatchRequest::default()).await.unwrap().into_inner();
        while !updates.message().await.unwrap().unwrap().synced {}
        mesh.admin().stat(StatRequest::default()).await.unwrap();
        mesh.admin().health().await.unwrap();
    };
    let (mut client, mut server) = mesh.connection().await;
    pass(&mut client, &mut server, "x").await;
    soon(join_all((0..16).map(call))).await;
    mesh.api_row(|row| row.tcp.is_some_and(|tcp| tcp.open == 1)).await;
}
