//! Proxies look after their own certificates, and outlive their plane.

use std::{collections::BTreeSet, fs, time::Duration};

use anyhow::ensure;
use borough_demo::{app, sandbox::eventually};
use borough_pki::tls::{self, Keyring};
use tokio::{io::AsyncReadExt, net::TcpStream};

use crate::{mesh::*, tcp::pass};

async fn probe(mesh: &Mesh, path: &str) -> anyhow::Result<u16> {
    app::get(TcpStream::connect(mesh.web.health_address()).await?, "web", path).await
}

#[tokio::test]
async fn open_streams_and_new_connections_survive_ten_renewals_in_a_row() {
    let mesh =
        Mesh::start_with(|sandbox, _, _| sandbox.plane.lifetimes.leaf = Duration::from_secs(6))
            .await;
    let (mut client, mut server) = mesh.connection().await;
    let onlooker = Keyring::anonymous(mesh.trust().await);
    let mut expiries = BTreeSet::new();
    let renewals = async {
        while expiries.len() <= 10 {
            pass(&mut client, &mut server, "still here").await;
            let (mut new_client, mut new_server) = mesh.connection().await;
            pass(&mut new_server, &mut new_client, "hello").await;

            let tunnel = mesh.raw_tunnel(&onlooker, tls::TUNNEL).await.unwrap();
            expiries.insert(tls::verified_peer(tunnel.get_ref().1).unwrap().not_after);
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), renewals).await.unwrap();
}

#[tokio::test]
async fn with_the_plane_away_an_expired_certificate_opens_nothing_new_and_is_replaced_later() {
    let mut mesh =
        Mesh::start_with(|sandbox, _, _| sandbox.plane.lifetimes.leaf = Duration::from_secs(6))
            .await;
    let (mut client, mut server) = mesh.connection().await;
    mesh.plane = None;
    // Each of these leaves an idle tunnel, which must not outlive the certificates either.
    soon(async {
        loop {
            let Ok(mut new) = mesh.web.connect("api", SERVICE_PORT).await else { break };
            tokio::select! {
                _ = mesh.app.accept() => tokio::time::sleep(Duration::from_millis(100)).await,
                _ = new.read_u8() => break,
            }
        }
    })
    .await;
    pass(&mut client, &mut server, "an open connection goes on").await;
    eventually(async || {
        ensure!(probe(&mesh, "/ready").await? == 503);
        Ok(())
    })
    .await
    .unwrap();

    mesh.sandbox.plane.lifetimes.leaf = Duration::from_secs(3600);
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    call_works(&mesh).await;
}

#[tokio::test]
async fn a_proxy_that_starts_before_the_plane_and_its_trust_waits_and_becomes_ready() {
    let mesh = Mesh::lay_out(|_, _, _| ());
    let mut proxy = mesh.web.spawn_proxy().unwrap();
    assert_eq!(eventually(async || probe(&mesh, "/live").await).await.unwrap(), 200);
    assert_eq!(probe(&mesh, "/ready").await.unwrap(), 503);
    assert_eq!(probe(&mesh, "/metrics").await.unwrap(), 404);

    let _plane = mesh.sandbox.start_plane().await.unwrap();
    proxy.wait_until_ready(mesh.web.health_address()).await.unwrap();
    let resolv_conf = fs::read_to_string(mesh.web.proxy.state_dir.join("resolv.conf")).unwrap();
    assert!(
        resolv_conf.starts_with(&format!("nameserver {}\nsearch shop.svc.", mesh.web.address)),
        "{resolv_conf}"
    );
}

#[tokio::test]
async fn proxies_follow_a_plane_that_was_installed_anew_and_then_refuse_the_old_ca() {
    let mut mesh = Mesh::start().await;
    let old = mesh.keyring_of(&mesh.web).await;
    mesh.plane = None;
    let folder = &mesh.sandbox.folder;
    let plane = &mesh.sandbox.plane.plane;
    fs::remove_file(folder.ca_file(plane)).unwrap();
    fs::remove_file(folder.ca_copy_file(plane)).unwrap();
    fs::remove_dir_all(folder.trust_dir(plane, &plane.namespace)).unwrap();
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());

    let admin = mesh.admin();
    eventually(async || {
        ensure!(admin.health().await?.proxies.iter().all(|proxy| proxy.connected));
        Ok(())
    })
    .await
    .unwrap();
    call_works(&mesh).await;

    old.trust.store(mesh.trust().await.into());
    let mut tunnel = mesh.raw_tunnel(&old, tls::TUNNEL).await.unwrap();
    let refusal = soon(tunnel.read_u8()).await.unwrap_err();
    assert!(refusal.to_string().contains("alert"), "{refusal}");
}

async fn call_works(mesh: &Mesh) {
    let connection = eventually(async || {
        let mut client = mesh.web.connect("api", SERVICE_PORT).await?;
        tokio::select! {
            accepted = mesh.app.accept() => Ok((client, accepted?.0)),
            refusal = client.read_u8() => anyhow::bail!("{refusal:?}"),
        }
    });
    let (mut client, mut server) = connection.await.unwrap();
    pass(&mut client, &mut server, "back").await;
}
