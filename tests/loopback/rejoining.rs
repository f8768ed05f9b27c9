//! The certificates that a namespace had before it left, once one of its name has joined again.

use std::sync::Arc;

use anyhow::ensure;
use borough_api::v1::{WatchRequest, discovery_service_client::DiscoveryServiceClient};
use borough_cluster::Store;
use borough_config::{
    Epoch,
    document::{Body, Document, MemberSpec},
    ports,
};
use borough_demo::sandbox::{Pod, PodSpec, Sandbox, eventually};
use borough_pki::tls::{self, Keyring};
use serde_json::{Value, json};

use crate::{
    federation::{Other, trust, until_verdict, workload},
    membership::{lab, restart_plane, with_lab},
    mesh::*,
    tcp::pass,
    tunnel::open,
};

const BANK: &str = "main.bank.borough";
const ACCEPTED: Option<u8> = Some(0);

/// A pod of `lab`, and a certificate of its present membership that `api` accepts.
async fn certified_job(mesh: &mut Mesh) -> (Pod, Arc<Keyring>) {
    let spec = PodSpec { namespace: Some(lab()), ..PodSpec::meshed("job", &[]) };
    let job = mesh.sandbox.add_pod(spec).unwrap();
    let keyring = certificate_of(mesh, &job).await;
    until_verdict(mesh, &keyring, APP_PORT, ACCEPTED).await;
    (job, keyring)
}

async fn certificate_of(mesh: &Mesh, pod: &Pod) -> Arc<Keyring> {
    let token = mesh.sandbox.folder.mint(mesh.sandbox.token_spec(pod).unwrap()).unwrap();
    eventually(async || Ok(mesh.certify(&token).await?)).await.unwrap()
}

async fn withdraw_and_rejoin(mesh: &Mesh) {
    mesh.sandbox.withdraw(&lab()).unwrap();
    document_status(&mesh.sandbox, "lab", "Left").await;
    mesh.sandbox.enroll(&lab(), "lena").unwrap();
    document_status(&mesh.sandbox, "lab", "Joined").await;
}

/// Once `api` accepts the pod's new certificate it has heard of the new membership, and only then does
/// its refusal of the `old` one prove anything.
async fn assert_only_a_new_certificate_counts(mesh: &Mesh, job: &Pod, old: &Arc<Keyring>) {
    until_verdict(mesh, &certificate_of(mesh, job).await, APP_PORT, ACCEPTED).await;
    assert_eq!(open(mesh, old, tls::TUNNEL, APP_PORT).await, None);
}

#[tokio::test]
async fn a_namespace_that_rejoins_does_not_get_its_old_certificates_back() {
    let mut mesh = with_lab().await;
    let (job, old) = certified_job(&mut mesh).await;
    withdraw_and_rejoin(&mesh).await;
    assert_only_a_new_certificate_counts(&mesh, &job, &old).await;
}

#[tokio::test]
async fn a_new_namespace_of_the_same_name_is_not_open_to_its_predecessors_certificates() {
    let mut mesh = with_lab().await;
    let (job, old) = certified_job(&mut mesh).await;
    until_joined_is_stored(&mesh).await;
    // All of it happens while the plane is down, so no proxy ever hears that `lab` had left.
    mesh.plane = None;
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "lab"}});
    mesh.sandbox.apply("namespace", vec![namespace]).unwrap();
    mesh.sandbox.delete("Member-lab").unwrap();
    mesh.sandbox.offer(&lab()).unwrap();
    restart_plane(&mut mesh).await;
    assert_only_a_new_certificate_counts(&mesh, &job, &old).await;
}

#[tokio::test]
async fn a_restart_of_the_plane_neither_revives_old_certificates_nor_voids_new_ones() {
    let mut mesh = with_lab().await;
    let (job, old) = certified_job(&mut mesh).await;
    withdraw_and_rejoin(&mesh).await;
    let new = certificate_of(&mesh, &job).await;
    until_joined_is_stored(&mesh).await;

    restart_plane(&mut mesh).await;
    mesh.api_proxy = None;
    mesh.api_proxy = Some(mesh.api.start_proxy().await.unwrap());
    until_verdict(&mesh, &new, APP_PORT, ACCEPTED).await;
    assert_eq!(open(&mesh, &old, tls::TUNNEL, APP_PORT).await, None);
}

#[tokio::test]
async fn the_plane_tells_an_old_certificate_nothing_of_the_mesh() {
    let mut mesh = with_lab().await;
    let (job, old) = certified_job(&mut mesh).await;
    withdraw_and_rejoin(&mesh).await;
    certificate_of(&mesh, &job).await;

    let mut client = DiscoveryServiceClient::new(mesh.channel(&old, ports::CONTROL));
    let mut updates = client.watch(WatchRequest::default()).await.unwrap().into_inner();
    assert!(updates.message().await.unwrap().unwrap().left);
    let refusal = updates.message().await.unwrap_err();
    assert!(refusal.message().contains("earlier membership"), "{refusal}");
}

#[tokio::test]
async fn a_running_proxy_gets_a_new_certificate_when_its_namespace_rejoins() {
    let mut mesh = with_lab().await;
    let (job, _proxy) = start_pod(&mut mesh.sandbox, "lab", "job", &[]).await;
    let (_, old) = certified_job(&mut mesh).await;
    withdraw_and_rejoin(&mesh).await;
    assert_only_a_new_certificate_counts(&mesh, &job, &old).await;
    connection(&job, "api.shop", &listen_anew(&mut mesh)).await;
}

#[tokio::test]
async fn a_peer_refuses_the_old_certificates_too_and_remembers_that() {
    let mut ours = Mesh::start().await;
    let mut bank = Other::beside(&ours, "bank").await;
    bank.sandbox.offer(&lab()).unwrap();
    bank.sandbox.enroll(&lab(), "lena").unwrap();
    document_status(&bank.sandbox, "lab", "Joined").await;
    trust(&ours.sandbox, "bank", &bank.sandbox, &["lab"], &["shop/api"]).await;
    trust(&bank.sandbox, "shop", &ours.sandbox, &["shop"], &[]).await;
    let old = bank.sign(&ours, BANK, workload(&ours, "lab")).await;
    let first_epoch = stored_offer(&bank.sandbox)["epoch"].take();
    document_status(&ours.sandbox, "bank", "Federated").await;
    until_verdict(&ours, &old, APP_PORT, ACCEPTED).await;

    bank.sandbox.withdraw(&lab()).unwrap();
    until_verdict(&ours, &old, APP_PORT, None).await;
    bank.sandbox.enroll(&lab(), "lena").unwrap();
    let heard = eventually(async || {
        let known = stored_state(&ours.sandbox)["peers"]["bank"]["epochs"]["lab"].take();
        ensure!(known.is_string() && known != first_epoch);
        Ok(())
    });
    heard.await.unwrap();
    let new = bank.sign(&ours, BANK, workload(&ours, "lab")).await;

    bank.plane = None;
    restart_plane(&mut ours).await;
    ours.api_proxy = None;
    ours.api_proxy = Some(ours.api.start_proxy().await.unwrap());
    until_verdict(&ours, &new, APP_PORT, ACCEPTED).await;
    assert_eq!(open(&ours, &old, tls::TUNNEL, APP_PORT).await, None);
}

#[tokio::test]
async fn a_plane_that_is_restored_from_its_pinned_offers_closes_no_connection() {
    let mut mesh = with_lab().await;
    let (job, _proxy) = start_pod(&mut mesh.sandbox, "lab", "job", &[]).await;
    let (mut client, mut server) = connection(&job, "api.shop", &mesh.app).await;
    let old = certificate_of(&mesh, &job).await;

    mesh.plane = None;
    let state = mesh.sandbox.folder.store_file(&mesh.sandbox.plane.plane, Store::State);
    std::fs::remove_file(state).unwrap();
    let pinned = MemberSpec { uid: "lab".parse().ok() };
    mesh.sandbox.put(&Document::Member(Body::new(lab(), pinned))).unwrap();
    restart_plane(&mut mesh).await;
    until_verdict(&mesh, &certificate_of(&mesh, &job).await, APP_PORT, ACCEPTED).await;
    pass(&mut client, &mut server, "still open").await;
    assert_eq!(open(&mesh, &old, tls::TUNNEL, APP_PORT).await, ACCEPTED);
}

#[tokio::test]
async fn an_offer_that_is_pruned_with_the_plane_and_applied_again_closes_no_connection() {
    for uid in [None, "lab".parse().ok()] {
        let mut mesh = with_lab().await;
        let (job, _proxy) = start_pod(&mut mesh.sandbox, "lab", "job", &[]).await;
        let (mut client, mut server) = connection(&job, "api.shop", &mesh.app).await;
        let epoch = epoch_in(&certificate_of(&mesh, &job).await);
        until_joined_is_stored(&mesh).await;

        mesh.plane = None;
        mesh.sandbox.delete("Member-lab").unwrap();
        mesh.sandbox.put(&Document::Member(Body::new(lab(), MemberSpec { uid }))).unwrap();
        restart_plane(&mut mesh).await;
        assert_eq!(epoch_in(&certificate_of(&mesh, &job).await), epoch);
        pass(&mut client, &mut server, "still open").await;
    }
}

#[tokio::test]
async fn a_member_stays_when_a_writer_of_the_last_release_stores_it_without_its_epoch() {
    let mut mesh = with_lab().await;
    let (job, _proxy) = start_pod(&mut mesh.sandbox, "lab", "job", &[]).await;
    let (mut client, mut server) = connection(&job, "api.shop", &mesh.app).await;
    until_joined_is_stored(&mesh).await;

    let mut state = stored_state(&mesh.sandbox);
    state["offers"]["lab"].as_object_mut().unwrap().remove("epoch").unwrap();
    let cluster = mesh.sandbox.folder.cluster(mesh.sandbox.plane.plane.clone());
    cluster.write_store(Store::State, state.to_string().as_bytes()).await.unwrap();
    // A new offer makes the plane read its state at once.
    mesh.sandbox.offer(&"other".parse().unwrap()).unwrap();
    let followed = eventually(async || {
        ensure!(epoch_in(&certificate_of(&mesh, &job).await).is_none());
        Ok(())
    });
    followed.await.unwrap();
    pass(&mut client, &mut server, "still open").await;
}

fn epoch_in(keyring: &Arc<Keyring>) -> Option<Epoch> {
    keyring.credential.load_full().unwrap().holder().epoch.clone()
}

/// Api's listener with none of the connections that earlier tunnels have left in its queue.
fn listen_anew(mesh: &mut Mesh) -> tokio::net::TcpListener {
    mesh.app = listen_in(&mesh.api, 0);
    listen_in(&mesh.api, APP_PORT)
}

fn stored_offer(sandbox: &Sandbox) -> Value {
    stored_state(sandbox)["offers"]["lab"].take()
}

async fn until_joined_is_stored(mesh: &Mesh) {
    let stored = eventually(async || {
        ensure!(stored_offer(&mesh.sandbox)["joined"] == true);
        Ok(())
    });
    stored.await.unwrap();
}
