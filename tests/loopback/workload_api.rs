//! An app gets its SVIDs from its proxy, with the `spiffe` crate as its client.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::{bail, ensure};
use borough_api::v1::{
    Hello, ReportRequest, report_request::Message, report_service_client::ReportServiceClient,
};
use borough_config::{keys, pod, ports};
use borough_demo::sandbox::{Pod, PodSpec, Process, Sandbox, eventually};
use borough_pki::ca::AdminCommand;
use futures::{Stream, StreamExt, stream};
use spiffe::{WorkloadApiClient, WorkloadApiError, X509Context};

use crate::{
    ca::{ROTATE, order, stored},
    federation::federated,
    mesh::*,
};

const WEB: &str = "spiffe://main.shop.borough/ns/shop/sa/web";

fn ask(spec: &mut PodSpec) {
    spec.annotations.push((keys::WORKLOAD_API.into(), keys::ON.into()));
}

fn socket_of(pod: &Pod) -> PathBuf {
    pod.proxy.state_dir.join(pod::WORKLOAD_API_FOLDER).join(pod::SOCKET_FILE)
}

async fn client_in(pod: &Pod) -> WorkloadApiClient {
    WorkloadApiClient::connect_to(format!("unix://{}", socket_of(pod).display())).await.unwrap()
}

/// The pod `web` asks for the API, and `api` does not.
async fn start() -> (Mesh, WorkloadApiClient) {
    let mesh = Mesh::start_with(|_, web, _| ask(web)).await;
    let client = client_in(&mesh.web).await;
    (mesh, client)
}

async fn start_asking(
    sandbox: &mut Sandbox,
    app: &str,
    peers: &str,
) -> (WorkloadApiClient, Process) {
    let mut spec = PodSpec::meshed(app, &[]);
    ask(&mut spec);
    spec.annotations.push((keys::WORKLOAD_API_PEERS.into(), peers.into()));
    let pod = sandbox.add_pod(spec).unwrap();
    let proxy = pod.start_proxy().await.unwrap();
    (client_in(&pod).await, proxy)
}

async fn token(client: &WorkloadApiClient) -> String {
    client.fetch_jwt_token(["vault"], None).await.unwrap()
}

async fn next<T>(updates: &mut (impl Stream<Item = Result<T, WorkloadApiError>> + Unpin)) -> T {
    soon(updates.next()).await.unwrap().unwrap()
}

async fn assert_ends_denied<T>(updates: impl Stream<Item = Result<T, WorkloadApiError>>) {
    let mut failures = std::pin::pin!(updates.filter_map(async |update| update.err()));
    let failure = soon(failures.next()).await.unwrap();
    assert!(matches!(&failure, WorkloadApiError::PermissionDenied(why) if why.contains("revoked")));
}

fn own_roots(context: &X509Context) -> Vec<Vec<u8>> {
    let domain = context.default_svid().unwrap().spiffe_id().trust_domain();
    let bundle = context.bundle_set().get(domain).unwrap();
    bundle.authorities().iter().map(|root| root.as_bytes().to_vec()).collect()
}

fn key_of(context: &X509Context) -> Vec<u8> {
    context.default_svid().unwrap().private_key().as_bytes().to_vec()
}

fn stored_roots(mesh: &Mesh) -> Vec<Vec<u8>> {
    stored(&mesh.sandbox).roots().iter().map(|root| root.to_vec()).collect()
}

#[tokio::test]
async fn an_app_gets_both_kinds_of_svid_and_their_bundles() {
    let (mesh, client) = start().await;
    let context = client.fetch_x509_context().await.unwrap();
    let id = context.default_svid().unwrap().spiffe_id();
    assert_eq!(id.to_string(), WEB);
    assert_eq!(own_roots(&context), stored_roots(&mesh));
    let bundles = client.fetch_x509_bundles().await.unwrap();
    assert_eq!(bundles.get(id.trust_domain()), context.bundle_set().get(id.trust_domain()));

    let svid = client.fetch_jwt_svid(["vault", "db"], Some(id)).await.unwrap();
    let keys = client.fetch_jwt_bundles().await.unwrap().get(id.trust_domain()).unwrap();
    assert!(keys.find_jwt_authority(svid.key_id()).is_some());
    assert_eq!(client.validate_jwt_token("db", svid.token()).await.unwrap().spiffe_id(), id);
    assert!(client.validate_jwt_token("cloud", svid.token()).await.is_err());
    assert!(client.fetch_jwt_token(["db", "vault"], None).await.unwrap() == svid.token());
    assert!(client.fetch_jwt_token(["borough.mesh/api/shop/main"], None).await.is_err());
}

#[tokio::test]
async fn only_a_pod_that_asks_has_a_socket_and_it_is_back_after_a_restart() {
    let (mut mesh, _) = start().await;
    assert!(!socket_of(&mesh.api).parent().unwrap().exists());
    mesh.web_proxy = None;
    mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
    assert_eq!(fs::metadata(socket_of(&mesh.web)).unwrap().permissions().mode() & 0o777, 0o666);
    client_in(&mesh.web).await.fetch_x509_svid().await.unwrap();
}

#[tokio::test]
async fn a_socket_gives_nothing_to_a_pod_without_the_annotation() {
    let mut mesh = Mesh::lay_out(|_, _, _| ());
    mesh.web.proxy.serves_workload_api = true;
    let _plane = mesh.sandbox.start_plane().await.unwrap();
    let _proxy = mesh.web.start_proxy().await.unwrap();
    let refusal = client_in(&mesh.web).await.fetch_x509_svid().await.unwrap_err();
    assert!(matches!(refusal, WorkloadApiError::PermissionDenied(_)), "{refusal}");
}

#[tokio::test]
async fn a_rotation_brings_the_new_root_then_a_new_key_and_only_then_takes_the_old_root() {
    let (mesh, client) = start().await;
    let mut updates = Box::pin(client.stream_x509_contexts().await.unwrap());
    let first = next(&mut updates).await;
    let old_token = token(&client).await;
    order(&mesh.sandbox, ROTATE).await.unwrap();

    let published = next(&mut updates).await;
    assert!(own_roots(&published).len() == 2 && key_of(&published) == key_of(&first));
    let mut last = published;
    loop {
        let update = next(&mut updates).await;
        if own_roots(&update).len() == 1 {
            assert_ne!(own_roots(&update), own_roots(&first));
            assert!(key_of(&last) != key_of(&first), "the old root went before the app's SVID");
            break;
        }
        last = update;
    }
    client.validate_jwt_token("vault", &old_token).await.unwrap();
}

#[tokio::test]
async fn after_a_compromise_the_apps_old_root_key_and_tokens_are_all_replaced() {
    let (mesh, client) = start().await;
    let mut updates = Box::pin(client.stream_x509_contexts().await.unwrap());
    let first = next(&mut updates).await;
    let old_token = token(&client).await;
    order(&mesh.sandbox, AdminCommand::Compromised).await.unwrap();

    let second = next(&mut updates).await;
    assert!(key_of(&second) != key_of(&first));
    assert_eq!(own_roots(&second), stored_roots(&mesh));
    assert!(client.validate_jwt_token("vault", &old_token).await.is_err());
    let new_token = eventually(async || Ok(client.fetch_jwt_token(["vault"], None).await?)).await;
    client.validate_jwt_token("vault", &new_token.unwrap()).await.unwrap();
}

#[tokio::test]
async fn a_revoked_pods_streams_end_and_it_gets_nothing_until_that_is_lifted() {
    let (mesh, client) = start().await;
    let svids = client.stream_x509_svids().await.unwrap();
    let roots = client.stream_x509_bundles().await.unwrap();
    let keys = client.stream_jwt_bundles().await.unwrap();
    token(&client).await;

    let revocation = || format!("shop/pod/{}", mesh.web.uid).parse().unwrap();
    order(&mesh.sandbox, AdminCommand::Revoke { revocation: revocation(), pod: None })
        .await
        .unwrap();
    assert_ends_denied(svids).await;
    assert_ends_denied(roots).await;
    assert_ends_denied(keys).await;
    assert_ends_denied(stream::once(client.fetch_jwt_token(["vault"], None))).await;

    order(&mesh.sandbox, AdminCommand::Lift { revocation: revocation() }).await.unwrap();
    eventually(async || Ok(client.fetch_x509_svid().await?)).await.unwrap();
}

#[tokio::test]
async fn with_the_plane_away_what_is_valid_is_still_served() {
    let (mut mesh, client) = start().await;
    let before = client.fetch_x509_context().await.unwrap();
    let old_token = token(&client).await;
    mesh.plane = None;
    assert!(client.fetch_jwt_token(["db"], None).await.is_err());
    assert!(key_of(&client.fetch_x509_context().await.unwrap()) == key_of(&before));
    assert!(token(&client).await == old_token);
    client.validate_jwt_token("vault", &old_token).await.unwrap();
}

#[tokio::test]
async fn an_svid_is_renewed_and_is_withheld_once_it_has_expired_with_the_plane_away() {
    let lifetime = Duration::from_secs(6);
    let mut mesh = Mesh::start_with(|sandbox, web, _| {
        sandbox.plane.lifetimes.leaf = lifetime;
        ask(web);
    })
    .await;
    let client = client_in(&mesh.web).await;
    let updates = eventually(async || Ok(client.stream_x509_contexts().await?)).await.unwrap();
    let mut updates = Box::pin(updates);
    assert!(key_of(&next(&mut updates).await) != key_of(&next(&mut updates).await));

    mesh.plane = None;
    let last_expiry = SystemTime::now() + lifetime;
    let withheld = eventually(async || {
        let asked_at = SystemTime::now();
        if client.fetch_x509_svid().await.is_ok() {
            assert!(asked_at < last_expiry, "an expired SVID was served");
            bail!("it is still served");
        }
        Ok(())
    });
    withheld.await.unwrap();

    mesh.sandbox.plane.lifetimes.leaf = Duration::from_secs(3600);
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    let renewed = eventually(async || Ok(client.fetch_x509_context().await?)).await.unwrap();
    while key_of(&next(&mut updates).await) != key_of(&renewed) {}
}

#[tokio::test]
async fn a_peers_tokens_count_only_in_a_pod_that_asks_for_its_bundle() {
    let (mut mesh, mut bank, _) = federated().await;
    let (payer, _proxy) = start_asking(&mut bank.sandbox, "payer", "").await;
    let (wary, _proxy) = start_asking(&mut mesh.sandbox, "wary", "").await;
    let (trusting, _proxy) = start_asking(&mut mesh.sandbox, "trusting", "bank").await;
    let foreign = token(&payer).await;

    eventually(async || Ok(trusting.validate_jwt_token("vault", &foreign).await?)).await.unwrap();
    assert_eq!(trusting.fetch_x509_context().await.unwrap().bundle_set().len(), 2);
    assert!(wary.validate_jwt_token("vault", &foreign).await.is_err());
    assert_eq!(wary.fetch_x509_context().await.unwrap().bundle_set().len(), 1);

    let revocation = "bank/sa/payer".parse().unwrap();
    order(&bank.sandbox, AdminCommand::Revoke { revocation, pod: None }).await.unwrap();
    let refused = eventually(async || {
        ensure!(trusting.validate_jwt_token("vault", &foreign).await.is_err());
        Ok(())
    });
    refused.await.unwrap();
}

#[tokio::test]
async fn the_plane_names_the_pods_that_ask_and_have_no_socket_or_an_old_proxy() {
    let mut mesh = Mesh::lay_out(|_, web, api| {
        ask(web);
        ask(api);
    });
    mesh.web.proxy.serves_workload_api = false;
    let _plane = mesh.sandbox.start_plane().await.unwrap();
    let _proxy = mesh.web.start_proxy().await.unwrap();

    // The test plays api's proxy, which lists no capability.
    let channel = mesh.channel(&mesh.keyring_of(&mesh.api).await, ports::CONTROL);
    let hello = ReportRequest { message: Some(Message::Hello(Hello::default())) };
    let reports = stream::iter([hello]).chain(stream::pending());
    let mut plane = ReportServiceClient::new(channel);
    let _replies = plane.report(reports).await.unwrap();

    let admin = mesh.admin();
    let named = eventually(async || {
        let proxies = admin.health().await?.proxies;
        let gaps =
            proxies.iter().map(|it| (it.is_too_old_for_workload_api, it.lacks_workload_api_socket));
        ensure!(gaps.eq([(true, false), (false, true)]), "{proxies:?}");
        Ok(())
    });
    named.await.unwrap();
}
