//! What a proxy holds of the Services that it does not use, and what it is sent when it reconnects.

use borough_api::{
    catalog::digest::key_hash,
    v1::{
        ServicesInUse, WatchRequest, WatchResponse,
        discovery_service_client::DiscoveryServiceClient,
    },
};
use borough_config::{Capabilities, ports};
use borough_demo::sandbox::{ServiceSpec, eventually};
use tonic::Streaming;

use crate::mesh::*;

/// A stream of web's, which says that it uses `api`.
async fn watch(mesh: &Mesh, held_digests: Vec<Vec<u8>>) -> Streaming<WatchResponse> {
    let channel = mesh.channel(&mesh.keyring_of(&mesh.web).await, ports::CONTROL);
    let request = WatchRequest {
        capabilities: Capabilities::all().names(),
        has_view: !held_digests.is_empty(),
        held_digests,
        in_use: Some(ServicesInUse { key_hashes: vec![key_hash("shop/api")] }),
    };
    DiscoveryServiceClient::new(channel).watch(request).await.unwrap().into_inner()
}

/// The messages up to the next that is synced, as one. The plane has one member, and so one digest.
async fn next_state(updates: &mut Streaming<WatchResponse>) -> WatchResponse {
    let mut all = WatchResponse::default();
    while !all.synced {
        let message = soon(updates.message()).await.unwrap().unwrap();
        all.services.extend(message.services);
        all.kept_digests.extend(message.kept_digests);
        all.digest = message.digest.or(all.digest);
        all.synced = message.synced;
    }
    all
}

#[tokio::test]
async fn a_proxy_that_holds_the_catalog_gets_none_of_it_from_a_plane_that_has_restarted() {
    let mut mesh = Mesh::start().await;
    let held = next_state(&mut watch(&mesh, vec![]).await).await.digest.unwrap().digest;
    mesh.plane = None;
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());

    let again = next_state(&mut watch(&mesh, vec![held.clone()]).await).await;
    assert_eq!((again.kept_digests, again.services), (vec![held.clone()], vec![]));
    let unknown = vec![vec![0; held.len()], held[..8].into(), vec![]];
    let stranger = next_state(&mut watch(&mesh, unknown).await).await;
    assert!(stranger.kept_digests.is_empty());
    assert_eq!(stranger.digest.unwrap().digest, held);
}

#[tokio::test]
async fn the_digest_that_comes_with_a_change_spares_the_next_stream_the_catalog() {
    let mut mesh = Mesh::start().await;
    let mut old = watch(&mesh, vec![]).await;
    next_state(&mut old).await;
    mesh.sandbox.put_service(ServiceSpec::of("db", 1, 1)).unwrap();
    let update = next_state(&mut old).await;
    assert_eq!(Vec::from_iter(update.services.iter().map(|it| &it.service)), ["shop/db"]);

    let again = next_state(&mut watch(&mesh, vec![update.digest.unwrap().digest]).await).await;
    assert_eq!(again.services, []);
}

#[tokio::test]
async fn a_name_that_was_never_used_resolves_and_is_called_through_the_mesh_without_the_plane() {
    let mut mesh = Mesh::start_with(|sandbox, _, _| {
        sandbox.put_service(ServiceSpec::of("db", SERVICE_PORT, APP_PORT)).unwrap();
    })
    .await;
    let (db, _proxy) = start_pod(&mut mesh.sandbox, "shop", "db", &[APP_PORT]).await;
    let listener = listen_in(&db, APP_PORT);
    // Changes come in their order, so web knows of db's pod once it knows of a later Service.
    mesh.sandbox.put_service(ServiceSpec::of("later", SERVICE_PORT, APP_PORT)).unwrap();
    let stand_in = eventually(async || {
        let address = mesh.web.resolve("later").await?;
        anyhow::ensure!(is_stand_in(&mesh, address));
        Ok(())
    });
    stand_in.await.unwrap();

    mesh.plane = None;
    assert!(is_stand_in(&mesh, mesh.web.resolve("db").await.unwrap()));
    connection(&mesh.web, "db", &listener).await;
}

fn is_stand_in(mesh: &Mesh, address: std::net::IpAddr) -> bool {
    matches!(address, std::net::IpAddr::V4(ip) if mesh.web.proxy.capture_range.contains(&ip))
}
