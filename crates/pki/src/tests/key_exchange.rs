use std::sync::Arc;

use ml_kem::{Decapsulate, DecapsulationKey768, KeyExport};
use rustls::{
    ClientConfig, ClientConnection, Error, HandshakeKind, NamedGroup, PeerMisbehaved, ServerConfig,
    ServerConnection,
    crypto::{CryptoProvider, SupportedKxGroup, ring::kx_group::X25519},
};

use super::{
    handshakes::{handshake, keyring},
    *,
};
use crate::{
    crypto::{PROVIDER, hybrid::X25519MlKem768},
    tls::{self, ClientCertificate, Expected, Keyring, probes},
};

const KEY_BYTES: usize = 1184;
const CIPHERTEXT_BYTES: usize = 1088;
const INVALID_SHARE: Option<Error> = Some(Error::PeerMisbehaved(PeerMisbehaved::InvalidKeyShare));

/// A plane's keyring, and the configuration of a client of that plane.
fn plane_and_client() -> (Arc<Keyring>, Arc<ClientConfig>) {
    let ca = authority("a.borough");
    let plane = keyring(&ca, &Subject::Plane { dns_names: vec![] });
    let expected = Expected::plane(ca.trust_domain().clone());
    (plane, Keyring::anonymous(trusting(&ca, "shop")).client_config(expected, tls::H2))
}

fn serving(plane: &Arc<Keyring>) -> Arc<ServerConfig> {
    plane.server_config(ClientCertificate::NotAsked, tls::H2)
}

/// The group of a handshake that took one ClientHello.
fn agreed(client: Arc<ClientConfig>, server: Arc<ServerConfig>) -> NamedGroup {
    let server = handshake(client, server).unwrap();
    assert!(!server.is_handshaking());
    assert_eq!(server.handshake_kind(), Some(HandshakeKind::Full));
    server.negotiated_key_exchange_group().unwrap().name()
}

fn with_wrong_lengths(share: &[u8]) -> [Vec<u8>; 5] {
    let x25519 = &share[share.len() - 32..];
    [vec![], vec![9; 31], x25519.to_vec(), share[1..].to_vec(), [&[0], share].concat()]
}

/// X25519 makes a secret of zeros from such a share, whatever the other key is.
fn with_x25519_of_zeros(share: &[u8]) -> Vec<u8> {
    [&share[..share.len() - 32], &[0; 32]].concat()
}

#[test]
fn two_ends_of_this_release_agree_on_the_hybrid_group() {
    let (plane, client) = plane_and_client();
    assert_eq!(agreed(client, serving(&plane)), NamedGroup::X25519MLKEM768);
}

#[test]
fn a_server_with_no_ml_kem_is_reached_with_no_second_hello() {
    let (plane, client) = plane_and_client();
    let classical = CryptoProvider { kx_groups: vec![X25519], ..CryptoProvider::clone(&PROVIDER) };
    let server = ServerConfig::builder_with_provider(classical.into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_cert_resolver(plane);
    assert_eq!(agreed(client, server.into()), NamedGroup::X25519);
}

#[test]
fn a_client_with_no_ml_kem_is_served_with_no_second_hello() {
    let (plane, _) = plane_and_client();
    let classical = probes::client_config().unwrap();
    assert_eq!(agreed(classical.into(), serving(&plane)), NamedGroup::X25519);
}

#[test]
fn only_the_classical_hello_fits_one_packet() {
    let expected = Expected::plane("a.borough".parse().unwrap());
    let keyring = Arc::<Keyring>::default();
    let length = |config| {
        let mut client = ClientConnection::new(config, tls::unused_server_name()).unwrap();
        client.write_tls(&mut Vec::new()).unwrap()
    };
    assert!(length(keyring.classical_client_config(expected.clone(), tls::H2)) < 536);
    assert!(length(keyring.client_config(expected, tls::H2)) > 1220);
}

#[test]
fn ml_kem_comes_first_in_both_shares_and_in_the_secret() {
    let ml_kem = DecapsulationKey768::from_seed([7; 64].into());
    let x25519 = X25519.start().unwrap();
    let share = [ml_kem.encapsulation_key().to_bytes().as_slice(), x25519.pub_key()].concat();
    assert_eq!(share.len(), KEY_BYTES + 32);

    let server = X25519MlKem768.start_and_complete(&share).unwrap();
    let (ciphertext, x25519_share) = server.pub_key.split_at(CIPHERTEXT_BYTES);
    let first = ml_kem.decapsulate_slice(ciphertext).unwrap();
    let second = x25519.complete(x25519_share).unwrap();
    assert_eq!(server.secret.secret_bytes(), [first.as_slice(), second.secret_bytes()].concat());
}

#[test]
fn each_handshake_has_its_own_key_and_ciphertext() {
    let [one, other] = [(); 2].map(|()| X25519MlKem768.start().unwrap());
    assert_ne!(one.pub_key()[..KEY_BYTES], other.pub_key()[..KEY_BYTES]);
    let [first, second] =
        [(); 2].map(|()| X25519MlKem768.start_and_complete(one.pub_key()).unwrap().pub_key);
    assert_ne!(first[..CIPHERTEXT_BYTES], second[..CIPHERTEXT_BYTES]);
}

#[test]
fn a_server_refuses_a_share_of_the_wrong_length_or_with_a_weak_x25519_part() {
    let client = X25519MlKem768.start().unwrap();
    let good = client.pub_key();
    for bad in with_wrong_lengths(good).into_iter().chain([with_x25519_of_zeros(good)]) {
        assert_eq!(X25519MlKem768.start_and_complete(&bad).err(), INVALID_SHARE, "{}", bad.len());
    }
}

#[test]
fn a_client_refuses_a_share_of_the_wrong_length_or_with_a_weak_x25519_part() {
    let start = || X25519MlKem768.start().unwrap();
    let good = X25519MlKem768.start_and_complete(start().pub_key()).unwrap().pub_key;
    for bad in with_wrong_lengths(&good).into_iter().chain([with_x25519_of_zeros(&good)]) {
        assert_eq!(start().complete(&bad).err(), INVALID_SHARE, "{}", bad.len());
    }
}

#[test]
fn a_hello_whose_key_has_a_coefficient_out_of_range_is_refused() {
    /// The group's number, and the length of a client's share.
    const BEFORE_KEY: [u8; 4] = [0x11, 0xec, 0x04, 0xc0];
    let (plane, client) = plane_and_client();
    let mut hello = Vec::new();
    let mut client = ClientConnection::new(client, tls::unused_server_name()).unwrap();
    client.write_tls(&mut hello).unwrap();
    let key = hello.windows(4).position(|bytes| bytes == BEFORE_KEY).unwrap() + 4;
    // The first coefficient is now 4095, and the modulus is 3329.
    hello[key..key + 2].fill(0xff);

    let mut server = ServerConnection::new(serving(&plane)).unwrap();
    server.read_tls(&mut hello.as_slice()).unwrap();
    assert_eq!(server.process_new_packets().err(), INVALID_SHARE);
}
