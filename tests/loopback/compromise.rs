//! Revoking a pod or an account, and giving up the whole CA.

use std::{fs, time::SystemTime};

use anyhow::ensure;
use borough_demo::{app, sandbox::eventually};
use borough_pki::{Authority, ca::AdminCommand};
use tokio::net::TcpStream;
use tonic::Code;

use crate::{
    ca::{ROTATE, ca_where, freeze_mount, order, remount, stored},
    federation::*,
    mesh::*,
    tcp::{assert_reset, pass},
};

fn revoke(text: &str) -> AdminCommand {
    AdminCommand::Revoke { revocation: text.parse().unwrap(), pod: None }
}

#[tokio::test]
async fn a_revoked_pod_or_account_is_cut_off_through_a_restart_and_until_it_is_lifted() {
    let mut mesh = Mesh::start().await;
    let (twin, _proxy) = start_pod(&mut mesh.sandbox, "shop", "web", &[]).await;
    // A thief's copy, which no honest proxy gives up for him.
    let stolen = mesh.keyring_of(&mesh.web).await;
    let (client, server) = mesh.connection().await;
    let (mut twins_client, mut twins_server) = connection(&twin, "api", &mesh.app).await;

    let of_pod = format!("shop/pod/{}", mesh.web.uid);
    order(&mesh.sandbox, revoke(&of_pod)).await.unwrap();
    assert_reset(client).await;
    assert_reset(server).await;
    pass(&mut twins_client, &mut twins_server, "the same account, in another pod").await;
    let unready = eventually(async || {
        ensure!(
            app::get(TcpStream::connect(mesh.web.health_address()).await?, "web", "/ready").await?
                == 503
        );
        Ok(())
    });
    unready.await.unwrap();

    mesh.plane = None;
    mesh.api_proxy = None;
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    mesh.api_proxy = Some(mesh.api.start_proxy().await.unwrap());
    until_verdict(&mesh, &stolen, APP_PORT, None).await;
    let token = mesh.sandbox.folder.mint(mesh.sandbox.token_spec(&mesh.web).unwrap()).unwrap();
    let refusal = mesh.certify(&token).await.unwrap_err();
    assert!(refusal.code() == Code::PermissionDenied && refusal.message().ends_with("is revoked"));
    let proxies = mesh.admin().health().await.unwrap().proxies;
    assert!(proxies.iter().all(|it| it.revoked == (it.pod == mesh.web.name)));

    order(&mesh.sandbox, AdminCommand::Lift { revocation: of_pod.parse().unwrap() }).await.unwrap();
    until_verdict(&mesh, &stolen, APP_PORT, Some(0)).await;
    connection(&mesh.web, "api", &mesh.app).await;
    order(&mesh.sandbox, revoke("shop/sa/web")).await.unwrap();
    until_verdict(&mesh, &stolen, APP_PORT, None).await;
}

#[tokio::test]
async fn a_peers_revocation_counts_here_also_while_both_planes_are_down() {
    let (mut mesh, mut bank, _) = federated().await;
    let stolen = bank.sign(&mesh, "main.bank.borough", workload(&mesh, "bank")).await;
    until_verdict(&mesh, &stolen, APP_PORT, Some(0)).await;
    let (mut client, mut server) = connection(&bank.teller, "api.shop", &mesh.app).await;
    order(&bank.sandbox, revoke("bank/sa/web")).await.unwrap();
    until_verdict(&mesh, &stolen, APP_PORT, None).await;

    (bank.plane, mesh.plane) = (None, None);
    pass(&mut client, &mut server, "another account").await;
    mesh.api_proxy = None;
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    mesh.api_proxy = Some(mesh.api.start_proxy().await.unwrap());
    connection(&bank.teller, "api.shop", &mesh.app).await;
    until_verdict(&mesh, &stolen, APP_PORT, None).await;
}

#[tokio::test]
async fn after_a_compromise_the_old_key_opens_nothing_and_the_peer_must_trust_again() {
    let (mut mesh, bank, _) = federated().await;
    mesh.web_proxy = None;
    freeze_mount(&mut mesh.web);
    mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
    let (mut away, proxy) = start_pod(&mut mesh.sandbox, "shop", "away", &[]).await;
    drop(proxy);
    let live = freeze_mount(&mut away);
    let old_document = bank.sandbox.federation_for(&mesh.sandbox, &["shop"], &[]).await.unwrap();
    let forged = keyring_from(&stored(&mesh.sandbox), &workload(&mesh, "shop"));
    let open = [mesh.connection().await, connection(&bank.teller, "api.shop", &mesh.app).await];
    document_status(&bank.sandbox, "shop", "Federated").await;

    order(&mesh.sandbox, AdminCommand::Compromised).await.unwrap();
    for (client, _server) in open {
        assert_reset(client).await;
    }
    // web has heard by its stream, with no help from its ConfigMap.
    connection(&mesh.web, "api", &mesh.app).await;
    assert!(mesh.raw_tunnel(&forged, borough_pki::tls::TUNNEL).await.is_err());
    forged.trust.store(mesh.trust().await.into());
    until_verdict(&mesh, &forged, APP_PORT, None).await;

    let _proxy = away.spawn_proxy().unwrap();
    remount(&away, &live);
    connection(&away, "api", &mesh.app).await;

    document_status(&bank.sandbox, "shop", "Compromised").await;
    bank.sandbox.trust("shop", old_document).unwrap();
    ca_where(&mesh.sandbox, |ca| ca.behind_count == Some(1)).await;
    document_status(&bank.sandbox, "shop", "Compromised").await;
    trust(&bank.sandbox, "shop", &mesh.sandbox, &["shop"], &[]).await;
    connection(&bank.teller, "api.shop", &mesh.app).await;
    ca_where(&mesh.sandbox, |ca| ca.behind_count == Some(0)).await;
}

/// The running plane plays the thief: it has the old key, and has moved on to a root of its own.
#[tokio::test]
async fn a_proxy_that_follows_a_thief_is_taken_from_him_through_kubernetes() {
    let mut mesh = Mesh::start().await;
    mesh.api_proxy = None;
    freeze_mount(&mut mesh.api);
    mesh.api_proxy = Some(mesh.api.start_proxy().await.unwrap());
    order(&mesh.sandbox, ROTATE).await.unwrap();
    ca_where(&mesh.sandbox, |ca| ca.rotation.is_none()).await;
    let thiefs = mesh.keyring_of(&mesh.web).await;
    let (_client, server) = mesh.connection().await;

    let honest =
        Authority::generate(mesh.sandbox.plane.trust_domain.clone(), SystemTime::now()).unwrap();
    fs::write(mesh.api.proxy.trust_dir.join("roots.pem"), honest.roots_pem()).unwrap();
    fs::write(mesh.api.proxy.trust_dir.join("lineage"), honest.root_set().lineage).unwrap();
    assert_reset(server).await;
    mesh.plane = None;
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    connection_is_refused_for_good(&mesh, &thiefs).await;
}

async fn connection_is_refused_for_good(
    mesh: &Mesh,
    keyring: &std::sync::Arc<borough_pki::tls::Keyring>,
) {
    let connected = eventually(async || {
        let proxies = mesh.admin().health().await?.proxies;
        ensure!(proxies.iter().all(|it| it.connected == (it.pod == mesh.web.name)), "{proxies:?}");
        Ok(())
    });
    connected.await.unwrap();
    assert_eq!(crate::tunnel::open(mesh, keyring, borough_pki::tls::TUNNEL, APP_PORT).await, None);
}
