//! The OIDC documents, as the plane serves them and as the CLI writes them.

use std::fs::{self, File};

use borough_config::ports;
use borough_demo::{
    ADMIN,
    sandbox::{Sandbox, eventually},
};
use borough_pki::ca::AdminCommand;
use data_encoding::BASE64URL_NOPAD;
use ring::signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};
use serde_json::Value;

use crate::{
    ca::{ca_where, order},
    cli::{run, run_in},
    mesh::Mesh,
    metrics::get,
    svids::{jwt_for, plane_with, svids_of},
};

const ISSUER: &str = "https://id.example.test/shop";

async fn fetch(mesh: &Mesh, url: &str) -> Value {
    let path = url.strip_prefix("https://id.example.test").unwrap();
    let (status, body) = get(mesh, ports::API, path, None).await;
    assert_eq!(status, 200, "{body}");
    serde_json::from_str(&body).unwrap()
}

/// Whether a verifier that knows only [`ISSUER`] accepts the token.
async fn verifies(mesh: &Mesh, token: &str) -> bool {
    let decode = |text: &str| BASE64URL_NOPAD.decode(text.as_bytes()).unwrap();
    let json = |text: &str| serde_json::from_slice::<Value>(&decode(text)).unwrap();
    let (signed, signature) = token.rsplit_once('.').unwrap();
    let (header, claims) = signed.split_once('.').unwrap();

    let discovery = fetch(mesh, &format!("{ISSUER}/.well-known/openid-configuration")).await;
    assert!(discovery["issuer"] == ISSUER && json(claims)["iss"] == ISSUER);
    let jwks = fetch(mesh, discovery["jwks_uri"].as_str().unwrap()).await;
    jwks["keys"].as_array().unwrap().iter().any(|key| {
        assert!(key["use"] == "sig" && key.get("d").is_none(), "{key}");
        let [x, y] = ["x", "y"].map(|name| decode(key[name].as_str().unwrap()));
        let verifier = UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, [vec![4], x, y].concat());
        key["kid"] == json(header)["kid"]
            && verifier.verify(signed.as_bytes(), &decode(signature)).is_ok()
    })
}

#[tokio::test]
async fn a_token_verifies_by_the_discovery_document_through_a_restart_and_until_a_compromise() {
    let mut mesh = plane_with(|sandbox| sandbox.plane.jwt_issuer = ISSUER.parse().ok()).await;
    let token = jwt_for(&mut svids_of(&mesh, &mesh.web).await, &["vault"]).await.unwrap();
    assert!(verifies(&mesh, &token).await);
    let at_root = fetch(&mesh, "https://id.example.test/.well-known/openid-configuration").await;
    assert_eq!(at_root["issuer"], ISSUER);

    mesh.plane = None;
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    assert!(verifies(&mesh, &token).await);

    order(&mesh.sandbox, AdminCommand::Compromised).await.unwrap();
    // The test's client takes the roots from the trust ConfigMap, which is written a moment later.
    let published = eventually(async || Ok(mesh.admin().health().await?));
    published.await.unwrap();
    assert!(!verifies(&mesh, &token).await);
}

#[tokio::test]
async fn an_admin_hosts_the_documents_and_is_told_when_to_write_them_again() {
    // The CLI takes this sandbox for the running demo.
    let home = tempfile::tempdir().unwrap();
    let demo = home.path().join(".cache/borough/demo");
    let cluster = demo.join("borough-demo-cluster");
    fs::create_dir_all(&cluster).unwrap();
    let lock = File::create(demo.join("borough-demo.lock")).unwrap();
    lock.lock().unwrap();
    let mut sandbox = Sandbox::create(&cluster, "shop/main".parse().unwrap(), ADMIN).unwrap();
    let ca = |line: &str| run_in(home.path(), &format!("ca --demo {line}"), "");
    let hosted = |name: &str| {
        let bytes = fs::read(home.path().join("site/.well-known").join(name)).unwrap();
        serde_json::from_slice::<Value>(&bytes).unwrap()
    };

    let plane = sandbox.start_plane().await.unwrap();
    assert!(ca("oidc").ok().contains("https://borough-main.shop.svc:7443/.well-known/jwks.json"));
    ca("oidc --dir site").fails_with("--jwt-issuer");
    drop(plane);
    sandbox.plane.jwt_issuer = ISSUER.parse().ok();
    let _plane = sandbox.start_plane().await.unwrap();
    ca_where(&sandbox, |ca| ca.jwt.as_ref().is_some_and(|jwt| jwt.issuer.path() == "/shop")).await;

    let printed = ca("oidc --dir site -o json").json();
    assert_eq!(hosted("openid-configuration"), printed["discovery"]);
    assert_eq!(hosted("jwks.json"), printed["jwks"]);

    ca("rotate --jwt-key --wait 0s").fails_with("waits for the hosted copy");
    let checked = run_in(home.path(), "check --demo", "").out;
    assert!(checked.contains("lacks the next JWT key"), "{checked}");
    assert!(checked.contains(&format!("JWT-SVIDs of {ISSUER}")), "{checked}");

    ca("oidc --dir site").ok();
    ca_where(&sandbox, |ca| ca.jwt.as_ref().unwrap().next_key().unwrap().until.is_some()).await;
    let status = ca("status -o json").json();
    let next = &status["ca"]["jwt"]["keys"][1];
    assert!(next["role"] == "next" && next["jwk"] == hosted("jwks.json")["keys"][1], "{status}");
    assert!(ca("status").ok().contains("signs from"));
}

#[test]
fn install_refuses_an_issuer_that_is_no_plain_https_url() {
    let install = |url| run(&format!("install -n a --image a:1 --jwt-issuer {url}"), "");
    assert!(install(ISSUER).ok().contains(ISSUER));
    install("http://id.example.test").fails_with("not a valid JWT issuer");
}
