//! Calls in the moment after a lone plane has come back.

use anyhow::ensure;
use borough_demo::{app, sandbox::eventually};

use crate::{mesh::*, plane_service::PlaneService, tcp::assert_reset};

/// After so many failures, a proxy that nothing hurries pauses for more than a second.
const FAILED_ATTEMPTS: usize = 8;

async fn with_service() -> (Mesh, PlaneService) {
    let mut mesh = Mesh::lay_out(|_, _, _| ());
    let service = PlaneService::start(&mesh.sandbox, 1).await;
    mesh.web.proxy.plane_address.clone_from(&service.address);
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    mesh.api_proxy = Some(mesh.api.start_proxy().await.unwrap());
    mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
    drop(mesh.connection().await);
    (mesh, service)
}

async fn until_turned_away(service: &PlaneService, times: usize) {
    let failed = eventually(async || {
        ensure!(service.turned_away() >= times);
        Ok(())
    });
    failed.await.unwrap();
}

#[tokio::test]
async fn a_call_reaches_the_pod_that_has_replaced_the_known_one_since_the_plane_came_back() {
    let (mut mesh, service) = with_service().await;
    mesh.plane = None;
    until_turned_away(&service, FAILED_ATTEMPTS).await;

    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    let (successor, _proxy) = start_pod(&mut mesh.sandbox, "shop", "api", &[APP_PORT]).await;
    tokio::spawn(app::serve_http(listen_in(&successor, APP_PORT)));
    mesh.api_proxy = None;
    assert_eq!(app::get(mesh.dial().await, "api", "/").await.unwrap(), 200);
}

#[tokio::test]
async fn a_call_with_no_endpoint_left_still_fails_while_the_plane_stays_away() {
    let (mut mesh, service) = with_service().await;
    mesh.plane = None;
    until_turned_away(&service, 1).await;
    mesh.api_proxy = None;
    assert_reset(mesh.dial().await).await;
}
