//! Certificates a second on one core: the plane, which checks a token each time, beside cfssl, which
//! checks a client certificate once for each connection. Both sign P-256 keys with a P-256 key.

use std::{
    fs,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use borough_api::{channel, v1::CertifyRequest};
use borough_pki::PendingKey;
use bytes::Bytes;
use futures::future::try_join_all;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::json;
use tokio_rustls::TlsConnector;

use crate::{
    bench::Bench,
    figures::{BOROUGH, CFSSL, Figure},
    plane::Installation,
    process::{self, Daemon, SERVER_CORE},
    results::Results,
};

const CONNECTIONS: usize = 16;
const CFSSL_PORT: u16 = 8888;

pub async fn run(bench: &Bench, results: &mut Results) -> Result<()> {
    let mut installation = Installation::new(bench, "issuing").await?;
    // One pod asks for all of them. Its share is still checked each time.
    installation.arguments.push("--certificates-per-second=10000000".into());
    let plane = installation.start().await?;
    bench.cluster.add_account("issuing", "app").await?;
    let template = installation.pod_template(&[]).await?;
    let pod = bench
        .cluster
        .add_pod(&installation.plane, &template, ("issuing", "app"), [10, 64, 0, 1].into())
        .await?;
    process::eventually("a certificate", async || {
        plane.keyring_of(&pod, plane.identity_service()).await
    })
    .await?;
    let _cfssl = start_cfssl(bench)?;
    let tls = cfssl_client(bench)?;
    process::eventually("cfssl", async || connect(&tls).await).await?;

    let key = PendingKey::generate()?;
    let csr = pem::encode(&pem::Pem::new("CERTIFICATE REQUEST", key.csr()));
    let hosts = ["spiffe://issuing.test/ns/issuing/sa/app"];
    let body = Bytes::from(json!({"certificate_request": csr, "hosts": hosts}).to_string());
    let time = Duration::from_secs(bench.options.seconds);
    for _ in 0..bench.options.rounds {
        let clients = (0..CONNECTIONS).map(|_| plane.identity_service()).collect();
        let ours = rate(clients, time, async |client| {
            Ok(client
                .certify(pod.token.request(CertifyRequest { csr: key.csr().into() }))
                .await
                .map(drop)?)
        });
        results.add(Figure::CertificateRate, BOROUGH, ours.await?);

        let clients = try_join_all((0..CONNECTIONS).map(|_| connect(&tls))).await?;
        let theirs = rate(clients, time, async |client| {
            let request = http::Request::post("/api/v1/cfssl/sign").header("host", "peer");
            client.ready().await?;
            let response = client.send_request(request.body(Full::new(body.clone()))?).await?;
            let status = response.status();
            let answer = response.collect().await?.to_bytes();
            ensure!(status.is_success(), "cfssl refused: {}", String::from_utf8_lossy(&answer));
            Ok(())
        });
        results.add(Figure::CertificateRate, CFSSL, theirs.await?);
    }
    Ok(())
}

/// Calls a second, with one under way on each client. The first on each is not timed.
async fn rate<C>(
    mut clients: Vec<C>,
    time: Duration,
    call: impl AsyncFn(&mut C) -> Result<()>,
) -> Result<f64> {
    try_join_all(clients.iter_mut().map(|client| call(client))).await?;
    let started = Instant::now();
    let counts = clients.iter_mut().map(async |client| {
        let mut count = 0.0;
        while started.elapsed() < time {
            call(client).await?;
            count += 1.0;
        }
        anyhow::Ok(count)
    });
    Ok(try_join_all(counts).await?.iter().sum::<f64>() / started.elapsed().as_secs_f64())
}

fn start_cfssl(bench: &Bench) -> Result<Daemon> {
    let pki = bench.options.state.join("pki");
    let profile =
        json!({"expiry": "24h", "usages": ["digital signature", "server auth", "client auth"]});
    fs::write(pki.join("cfssl.json"), json!({"signing": {"default": profile}}).to_string())?;
    let mut command = process::command(&format!(
        "taskset -c {SERVER_CORE} cfssl serve -address 127.0.0.1 -port {CFSSL_PORT} -config cfssl.json -ca ca.crt
         -ca-key ca.key -tls-cert peer.crt -tls-key peer.key -mutual-tls-ca ca.crt -loglevel 2"
    ));
    // At the default, a heap this small is collected hundreds of times a second.
    command.current_dir(pki).env("GOGC", "800");
    Daemon::start(command, &bench.options.state.join("log/cfssl.log"))
}

#[expect(deprecated, reason = "ring is the one backend, and so the default")]
fn cfssl_client(bench: &Bench) -> Result<TlsConnector> {
    let file = |name| bench.options.state.join("pki").join(name);
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(file("ca.crt"))?)?;
    let config = ClientConfig::builder().with_root_certificates(roots).with_client_auth_cert(
        vec![CertificateDer::from_pem_file(file("peer.crt"))?],
        PrivateKeyDer::from_pem_file(file("peer.key"))?,
    )?;
    Ok(Arc::new(config).into())
}

async fn connect(tls: &TlsConnector) -> Result<SendRequest<Full<Bytes>>> {
    let socket = channel::dial_tcp(format!("127.0.0.1:{CFSSL_PORT}").into()).await?;
    let stream = tls.connect("peer".try_into()?, socket).await?;
    let (client, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(client)
}
