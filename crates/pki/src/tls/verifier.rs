//! Joins [`Trust`](crate::Trust) to rustls.

use std::{
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use borough_config::PodUid;
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError,
    PeerIncompatible, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
};

use super::{ClientCertificate, Expected, Keyring, PROVIDER};
use crate::{Distrust, PeerIdentity, Side, SpiffeId};

#[derive(Debug)]
pub(super) struct ServerVerifier {
    pub(super) keyring: Arc<Keyring>,
    pub(super) expected: Expected,
}

#[derive(Debug)]
pub(super) struct ClientVerifier {
    pub(super) keyring: Arc<Keyring>,
    pub(super) asks: ClientCertificate,
}

/// The methods that rustls's two verifier traits have in common.
macro_rules! handshake_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOfferedOrEnabled.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            leaf: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &PROVIDER.signature_verification_algorithms;
            rustls::crypto::verify_tls13_signature(message, leaf, signature, algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            PROVIDER.signature_verification_algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let peer = verify(&self.keyring, leaf, issuers, Side::Server, now)?;
        let Expected { id, pod_uid } = &self.expected;
        if peer.id != *id || peer.pod_uid != *pod_uid {
            return Err(unexpected(describe(id, pod_uid.as_ref()), &peer));
        }
        Ok(ServerCertVerified::assertion())
    }

    handshake_signatures!();
}

impl ClientCertVerifier for ClientVerifier {
    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let peer = verify(&self.keyring, leaf, issuers, Side::Client, now)?;
        if self.asks == ClientCertificate::Required && peer.id.namespace().is_none() {
            return Err(unexpected("a workload".into(), &peer));
        }
        Ok(ClientCertVerified::assertion())
    }

    fn offer_client_auth(&self) -> bool {
        self.asks != ClientCertificate::NotAsked
    }

    fn client_auth_mandatory(&self) -> bool {
        self.asks == ClientCertificate::Required
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    handshake_signatures!();
}

fn verify(
    keyring: &Keyring,
    leaf: &CertificateDer<'_>,
    issuers: &[CertificateDer<'_>],
    side: Side,
    now: UnixTime,
) -> Result<PeerIdentity, Error> {
    let chain: Vec<_> = std::iter::once(leaf).chain(issuers).cloned().collect();
    let now = UNIX_EPOCH + Duration::from_secs(now.as_secs());
    keyring.trust.load().verify(&chain, side, now).map_err(refusal)
}

fn unexpected(expected: String, found: &PeerIdentity) -> Error {
    refusal(Distrust::Unexpected { expected, found: describe(&found.id, found.pod_uid.as_ref()) })
}

fn describe(id: &SpiffeId, pod_uid: Option<&PodUid>) -> String {
    pod_uid.map_or_else(|| id.to_string(), |uid| format!("{id} in the pod with UID {uid}"))
}

/// rustls prints such a cause with `Debug`, so it gets the finished sentence.
fn refusal(distrust: Distrust) -> Error {
    let cause = Box::<dyn std::error::Error + Send + Sync>::from(distrust.to_string());
    CertificateError::Other(OtherError(cause.into())).into()
}
