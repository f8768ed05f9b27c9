//! The group that real proxies and planes agree on, with peers that have ML-KEM and peers that lack it.

use std::{net::SocketAddr, sync::Arc};

use borough_config::{Capabilities, Capability, ports};
use borough_pki::tls::{self, ClientCertificate, Expected, Keyring, probes};
use rustls::{
    ClientConfig, CommonState, HandshakeKind, NamedGroup, ServerConfig,
    crypto::{CryptoProvider, ring::kx_group::X25519},
};
use serde_json::json;
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{
    enforcement::{Cli, Reporter},
    mesh::*,
    proxy_protocol::await_finding,
};

/// The group of a handshake that took one ClientHello.
fn group_of(connection: &CommonState) -> NamedGroup {
    assert_eq!(connection.handshake_kind(), Some(HandshakeKind::Full));
    connection.negotiated_key_exchange_group().unwrap().name()
}

async fn group_at(address: SocketAddr, config: Arc<ClientConfig>) -> NamedGroup {
    let socket = TcpStream::connect(address).await.unwrap();
    let connecting = TlsConnector::from(config).connect(tls::unused_server_name(), socket);
    group_of(soon(connecting).await.unwrap().get_ref().1)
}

fn usual_server(keyring: Arc<Keyring>) -> Arc<ServerConfig> {
    keyring.server_config(ClientCertificate::Required, tls::TUNNEL)
}

fn classical_server(keyring: Arc<Keyring>) -> Arc<ServerConfig> {
    let usual = CryptoProvider::clone(usual_server(keyring.clone()).crypto_provider());
    let classical = CryptoProvider { kx_groups: vec![X25519], ..usual };
    let mut config = ServerConfig::builder_with_provider(classical.into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_cert_resolver(keyring);
    config.alpn_protocols = vec![tls::TUNNEL.to_vec()];
    config.into()
}

/// Stands in for api's proxy, and has web's proxy call it.
async fn group_of_call(configure: impl FnOnce(Arc<Keyring>) -> Arc<ServerConfig>) -> NamedGroup {
    let mut mesh = Mesh::start().await;
    mesh.api_proxy = None;
    let config = configure(mesh.keyring_of(&mesh.api).await);
    let listener = listen_in(&mesh.api, ports::TUNNEL);
    let _client = mesh.dial().await;
    let socket = soon(listener.accept()).await.unwrap().0;
    let tunnel = soon(TlsAcceptor::from(config).accept(socket)).await.unwrap();
    group_of(tunnel.get_ref().1)
}

#[tokio::test]
async fn the_plane_and_a_proxy_choose_the_hybrid_group() {
    let mesh = Mesh::start().await;
    let keyring = mesh.keyring_of(&mesh.web).await;
    let tunnel = mesh.raw_tunnel(&keyring, tls::TUNNEL).await.unwrap();
    assert_eq!(group_of(tunnel.get_ref().1), NamedGroup::X25519MLKEM768);

    let plane = Expected::plane(mesh.sandbox.plane.trust_domain.clone());
    for port in [ports::API, ports::CONTROL] {
        let config = keyring.client_config(plane.clone(), tls::H2);
        let group = group_at(mesh.sandbox.plane_address(port), config).await;
        assert_eq!(group, NamedGroup::X25519MLKEM768);
    }
}

#[tokio::test]
async fn the_plane_and_a_proxy_answer_a_client_with_no_ml_kem() {
    let mesh = Mesh::start().await;
    let of_plane = [ports::API, ports::CONTROL].map(|port| mesh.sandbox.plane_address(port));
    let mut classical = probes::client_config().unwrap();
    classical.client_auth_cert_resolver = mesh.keyring_of(&mesh.web).await;
    let classical = Arc::new(classical);
    for address in of_plane.into_iter().chain([(mesh.api.address, ports::TUNNEL).into()]) {
        assert_eq!(group_at(address, classical.clone()).await, NamedGroup::X25519);
    }
}

#[tokio::test]
async fn a_proxy_calls_with_the_hybrid_group() {
    assert_eq!(group_of_call(usual_server).await, NamedGroup::X25519MLKEM768);
}

#[tokio::test]
async fn a_proxy_calls_one_with_no_ml_kem() {
    assert_eq!(group_of_call(classical_server).await, NamedGroup::X25519);
}

#[tokio::test]
async fn check_names_the_group_and_the_pods_that_lack_it() {
    let mut mesh = Mesh::start().await;
    let cli = Cli::of(&mesh);
    assert_eq!(await_finding(&cli, "tls", "ok").await["group"], "X25519MLKEM768");

    mesh.api_proxy = None;
    let older = Capabilities::all().without(Capabilities::from_iter([Capability::PostQuantum]));
    let _older = Reporter::connect_with(&mesh, &mesh.api, older).await;
    let finding = await_finding(&cli, "tls", "warning").await;
    assert_eq!(finding["classicalPods"], json!([mesh.api.name]));
}
