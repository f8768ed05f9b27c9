//! The plane's side of the Workload API, called as a proxy calls it.

use std::{
    num::NonZeroU32,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::ensure;
use borough_api::{
    Token,
    v1::{
        CertifyRequest, IssueJwtSvidRequest, SvidBundle, WatchRequest,
        discovery_service_client::DiscoveryServiceClient, svid_service_client::SvidServiceClient,
    },
};
use borough_config::{keys, ports};
use borough_demo::sandbox::{Pod, Sandbox, ServiceSpec, eventually};
use borough_pki::{
    Authority, CertificateDer, Subject,
    ca::AdminCommand,
    tls::{self, Expected, Keyring},
};
use rcgen::{CertificateParams, KeyPair};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer},
    server::WebPkiClientVerifier,
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tonic::{Code, Status, transport::Channel};

use crate::{
    ca::{order, stored},
    federation::{Other, trust},
    mesh::*,
    metrics::await_line,
    tunnel::open_message,
};

type Svids = SvidServiceClient<Channel>;

/// An X.509-SVID with its key, as an app holds it.
pub struct AppSvid {
    chain: Vec<CertificateDer<'static>>,
    key: KeyPair,
}

impl AppSvid {
    pub fn signed_by(ca: &Authority, pod: &Pod) -> Self {
        let subject = Subject::App {
            namespace: pod.namespace.clone(),
            account: pod.spec.app.parse().unwrap(),
            dns_names: Vec::new(),
        };
        let (key, csr) = key_and_csr();
        let chain = ca.issue(&subject, &csr, Duration::from_secs(3600), SystemTime::now());
        Self { chain: chain.unwrap(), key }
    }

    async fn fetch(svids: &mut Svids) -> Result<Self, Status> {
        let (key, csr) = key_and_csr();
        let chain = svids.issue_x509_svid(CertifyRequest { csr }).await?.into_inner().chain;
        Ok(Self { chain: chain.into_iter().map(Into::into).collect(), key })
    }

    /// `config`, but with this as its client certificate.
    pub fn presented_in(&self, mut config: ClientConfig) -> ClientConfig {
        let key =
            CertifiedKey::from_der(self.chain.clone(), self.key_der(), config.crypto_provider());
        config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(key.unwrap()));
        config
    }

    fn key_der(&self) -> PrivateKeyDer<'static> {
        PrivatePkcs8KeyDer::from(self.key.serialize_der()).into()
    }
}

fn key_and_csr() -> (KeyPair, Vec<u8>) {
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let csr = CertificateParams::default().serialize_request(&key).unwrap().der().to_vec();
    (key, csr)
}

/// Only the plane runs. web asks for the Workload API and for the bundle of `bank`, and api does not.
pub async fn plane_with(adjust: impl FnOnce(&mut Sandbox)) -> Mesh {
    let mut mesh = Mesh::lay_out(|sandbox, web, _| {
        web.annotations.push((keys::WORKLOAD_API.into(), keys::ON.into()));
        web.annotations.push((keys::WORKLOAD_API_PEERS.into(), "bank".into()));
        adjust(sandbox);
    });
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    mesh
}

pub async fn svids_of(mesh: &Mesh, pod: &Pod) -> Svids {
    SvidServiceClient::new(mesh.channel(&mesh.keyring_of(pod).await, ports::CONTROL))
}

pub async fn jwt_for(svids: &mut Svids, audiences: &[&str]) -> Result<String, Status> {
    let audiences = audiences.iter().map(ToString::to_string).collect();
    Ok(svids.issue_jwt_svid(IssueJwtSvidRequest { audiences }).await?.into_inner().token)
}

/// The code of each kind's refusal, or `None` if it is issued.
async fn refusals(svids: &mut Svids) -> [Option<Code>; 2] {
    let x509 = AppSvid::fetch(svids).await.err();
    let jwt = jwt_for(svids, &["vault"]).await.err();
    [x509, jwt].map(|refusal| refusal.map(|status| status.code()))
}

/// Waits until what web's proxy is told meets `condition`.
async fn bundles_where(mesh: &Mesh, condition: impl Fn(&[SvidBundle]) -> bool) -> Vec<SvidBundle> {
    let channel = mesh.channel(&mesh.keyring_of(&mesh.web).await, ports::CONTROL);
    let updates = DiscoveryServiceClient::new(channel).watch(WatchRequest::default()).await;
    let mut updates = updates.unwrap().into_inner();
    loop {
        let Some(pod) = soon(updates.message()).await.unwrap().unwrap().pod else { continue };
        let bundles = pod.workload_api.unwrap().bundles;
        if condition(&bundles) {
            return bundles;
        }
    }
}

#[tokio::test]
async fn an_apps_svid_serves_a_stock_tls_client_and_server_for_an_hour() {
    let mesh =
        plane_with(|sandbox| sandbox.put_service(ServiceSpec::of("web", 1, 1)).unwrap()).await;
    let svid = AppSvid::fetch(&mut svids_of(&mesh, &mesh.web).await).await.unwrap();
    let parsed = spiffe::X509Svid::parse_from_der(&svid.chain[0], &svid.key.serialize_der());
    assert_eq!(
        parsed.unwrap().spiffe_id().to_string(),
        "spiffe://main.shop.borough/ns/shop/sa/web"
    );

    let mut roots = RootCertStore::empty();
    let own = bundles_where(&mesh, |_| true).await.remove(0);
    roots.add_parsable_certificates(own.x509_roots.into_iter().map(Into::into));
    #[expect(deprecated, reason = "ring is the one backend")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let verifier =
        WebPkiClientVerifier::builder_with_provider(roots.clone().into(), provider.clone());
    let verifier = verifier.build().unwrap();
    let is_valid_in = |minutes: u64| {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap() + Duration::from_secs(60 * minutes);
        let time = rustls::pki_types::UnixTime::since_unix_epoch(time);
        verifier.verify_client_cert(&svid.chain[0], &svid.chain[1..], time).is_ok()
    };
    assert_eq!([50, 61].map(is_valid_in), [true, false]);

    let server = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(verifier)
        .with_single_cert(svid.chain.clone(), svid.key_der());
    let client = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_client_auth_cert(svid.chain.clone(), svid.key_der());
    let (near, far) = tokio::io::duplex(1 << 16);
    let (accepted, connected) = tokio::join!(
        TlsAcceptor::from(Arc::new(server.unwrap())).accept(far),
        TlsConnector::from(Arc::new(client.unwrap()))
            .connect("web.shop.svc".try_into().unwrap(), near),
    );
    accepted.unwrap();
    connected.unwrap();
    await_line(&mesh, &[r#"borough_svids_issued_total{namespace="shop",kind="x509"} 1"#]).await;
}

/// Renewing and asking for JWTs both need a connection to the control port.
#[tokio::test]
async fn an_apps_svid_opens_neither_the_control_port_nor_a_tunnel() {
    let mut mesh = plane_with(|_| ()).await;
    mesh.api_proxy = Some(mesh.api.start_proxy().await.unwrap());
    let proxys = mesh.keyring_of(&mesh.web).await;
    let apps = AppSvid::fetch(&mut svids_of(&mesh, &mesh.web).await).await.unwrap();

    let plane = Expected::plane(mesh.sandbox.plane.trust_domain.clone());
    let id = "spiffe://main.shop.borough/ns/shop/sa/api".parse().unwrap();
    let api = Expected { id, pod_uid: Some(mesh.api.uid.clone()) };
    let open = open_message(APP_PORT, "shop/api");
    for (address, expected, alpn, greeting) in [
        (mesh.sandbox.plane_address(ports::CONTROL), plane, tls::H2, &[][..]),
        ((mesh.api.address, ports::TUNNEL).into(), api, tls::TUNNEL, &open[..]),
    ] {
        let is_answered = async |config: ClientConfig| {
            let connector = TlsConnector::from(Arc::new(config));
            let stream = TcpStream::connect(address).await?;
            let mut stream = connector.connect(tls::unused_server_name(), stream).await?;
            stream.write_all(greeting).await?;
            soon(stream.read_u8()).await
        };
        let config = Arc::unwrap_or_clone(proxys.client_config(expected, alpn));
        assert!(is_answered(config.clone()).await.is_ok(), "{address}");
        assert!(is_answered(apps.presented_in(config)).await.is_err(), "{address}");
    }
}

#[tokio::test]
async fn a_jwt_svid_is_no_token_for_the_plane() {
    let mesh = plane_with(|_| ()).await;
    let mut svids = svids_of(&mesh, &mesh.web).await;
    let identity = mesh.sandbox.plane.plane.identity_audience();
    for audiences in [&[][..], &[""], &[identity.as_str()]] {
        assert_eq!(jwt_for(&mut svids, audiences).await.unwrap_err().code(), Code::InvalidArgument);
    }
    let token = Token::new(&jwt_for(&mut svids, &["vault"]).await.unwrap()).unwrap();
    assert_eq!(mesh.certify(&token).await.unwrap_err().code(), Code::Unauthenticated);
    await_line(&mesh, &[r#"borough_svids_refused_total{code="InvalidArgument"} 3"#]).await;
}

#[tokio::test]
async fn only_a_live_pod_that_asks_and_is_not_revoked_gets_svids() {
    const DENIED: [Option<Code>; 2] = [Some(Code::PermissionDenied); 2];
    let mut mesh = plane_with(|_| ()).await;
    let anonymous = mesh.channel(&Keyring::anonymous(mesh.trust().await), ports::CONTROL);
    let mut anonymous = SvidServiceClient::new(anonymous);
    assert_eq!(refusals(&mut anonymous).await, [Some(Code::Unauthenticated); 2]);
    assert_eq!(refusals(&mut svids_of(&mesh, &mesh.api).await).await, DENIED);

    let mut svids = svids_of(&mesh, &mesh.web).await;
    let junk = svids.issue_x509_svid(CertifyRequest { csr: vec![0; 9] }).await;
    assert_eq!(junk.unwrap_err().code(), Code::InvalidArgument);
    let revocation = || "shop/sa/web".parse().unwrap();
    order(&mesh.sandbox, AdminCommand::Revoke { revocation: revocation(), pod: None })
        .await
        .unwrap();
    assert_eq!(refusals(&mut svids).await, DENIED);
    order(&mesh.sandbox, AdminCommand::Lift { revocation: revocation() }).await.unwrap();
    assert_eq!(refusals(&mut svids).await, [None; 2]);

    mesh.sandbox.delete_pod(&mesh.web).unwrap();
    let refused = eventually(async || {
        let refusals = refusals(&mut svids).await;
        ensure!(refusals == DENIED, "{refusals:?}");
        Ok(())
    });
    refused.await.unwrap();
}

#[tokio::test]
async fn a_connection_under_a_compromised_root_gets_no_svid_of_the_new_one() {
    let mesh = plane_with(|_| ()).await;
    let mut svids = svids_of(&mesh, &mesh.web).await;
    assert_eq!(refusals(&mut svids).await, [None; 2]);
    order(&mesh.sandbox, AdminCommand::Compromised).await.unwrap();
    assert_eq!(refusals(&mut svids).await, [Some(Code::Unauthenticated); 2]);
}

#[tokio::test]
async fn a_flood_of_requests_for_jwts_is_refused_and_holds_up_no_certificate() {
    let mesh = plane_with(|sandbox| sandbox.plane.certificates_per_second = NonZeroU32::MIN).await;
    let mut svids = svids_of(&mesh, &mesh.web).await;
    let refusal = soon(async {
        loop {
            if let Err(status) = jwt_for(&mut svids, &["vault"]).await {
                return status;
            }
        }
    });
    assert_eq!(refusal.await.code(), Code::ResourceExhausted);
    assert!(AppSvid::fetch(&mut svids_of(&mesh, &mesh.web).await).await.is_ok());
}

#[tokio::test]
async fn a_peers_bundle_follows_its_jwt_keys_for_as_long_as_it_lists_the_namespace() {
    let mesh = plane_with(|_| ()).await;
    let bank = Other::beside(&mesh, "bank").await;
    let has_keys_of = |bundle: &SvidBundle, sandbox: &Sandbox| {
        let keys = stored(sandbox).jwt_keys();
        let is_sent = |id: &str| bundle.jwt_keys.iter().any(|key| key.key_id == id);
        keys.len() == bundle.jwt_keys.len() && keys.iter().all(|key| is_sent(key.id()))
    };
    let has_both = |bundles: &[SvidBundle]| matches!(bundles, [own, peers] if has_keys_of(own, &mesh.sandbox) && has_keys_of(peers, &bank.sandbox));
    trust(&mesh.sandbox, "bank", &bank.sandbox, &["bank"], &[]).await;
    trust(&bank.sandbox, "shop", &mesh.sandbox, &["shop"], &[]).await;
    assert_eq!(bundles_where(&mesh, has_both).await[1].trust_domain, "main.bank.borough");

    order(&bank.sandbox, AdminCommand::RotateJwtKey { force: false }).await.unwrap();
    assert_eq!(bundles_where(&mesh, has_both).await[1].jwt_keys.len(), 2);

    trust(&bank.sandbox, "shop", &mesh.sandbox, &["lab"], &[]).await;
    bundles_where(&mesh, |bundles| bundles.len() == 1).await;
    let withheld = mesh.admin().health().await.unwrap().withheld_bundles.concat();
    assert!(withheld.contains("does not list this namespace"), "{withheld}");
}
