//! The root rotates under traffic, and another PKI's intermediate takes its place.

use std::time::{Instant, SystemTime};

use anyhow::ensure;
use borough_pki::{Authority, PendingKey};
use k8s_openapi::ByteString;
use serde_json::Value;

use crate::harness::{
    app::App,
    command::Command,
    environment::in_repository,
    grpc::Call,
    tenant::{Tenant, text},
    traffic::who,
    wait::{eventually, report},
};

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn no_request_fails_while_the_root_rotates_and_the_plane_is_killed_at_each_step() {
    let [ours, theirs] = &Tenant::with_planes(["rotate-a", "rotate-b"]);
    Tenant::deploy_each(&[(ours, &App::web()), (theirs, &App::web())]);
    ours.trust(theirs, &ours.terms(&[theirs]));
    theirs.trust(ours, &theirs.terms(&[ours]));
    let mut held = [ours.hold("web", &theirs.host("web")), theirs.hold("web", &ours.host("web"))];
    let caller =
        App::steady_caller("caller", &[&who(&ours.host("web")), &who(&theirs.host("web"))]);
    Tenant::deploy_each(&[(ours, &caller), (theirs, &caller)]);
    let (first, started) = (ours.roots(), Instant::now());
    ours.admin.borough("ca rotate --wait 90s").succeeds();
    report("a whole rotation", started);
    let second = ours.roots();
    assert!(second != first && second.matches("BEGIN").count() == 1);

    // With the order given and not yet read. The peer's absence then holds the next step.
    theirs.stop_plane();
    ours.stop_plane();
    ours.admin.borough("ca rotate").fails().assert_says("as soon as it runs");
    ours.start_plane();
    ours.admin
        .borough("ca rotate --wait 1s")
        .fails()
        .assert_says(&format!("peer {} is not connected", theirs.namespace));
    assert!(kill_plane(ours)["next"].is_object());
    theirs.start_plane();
    eventually("the plane is killed before it has retired the old root", || {
        let step = ours.admin.borough("ca status -o json").json()["ca"]["rotation"]["step"].take();
        if step.is_null() {
            ours.admin.borough("ca rotate").succeeds();
        }
        ensure!(step == "retiring" && kill_plane(ours)["retiring"][0].is_object());
        Ok(())
    });
    eventually("the rotation ends", || {
        let roots = ours.roots();
        ensure!(roots != second && roots.matches("BEGIN").count() == 1);
        Ok(())
    });

    for tenant in [ours, theirs] {
        tenant.await_check();
        tenant.await_answers("caller", 10);
        tenant.assert_all_answered("caller");
        tenant.assert_nothing_restarted();
    }
    held.iter_mut().for_each(|held| held.assert_flows());
    for root in [first, second, ours.roots()] {
        openssl_verifies(ours, &root, "").succeeds();
    }
    openssl_verifies(ours, &theirs.roots(), "").fails().assert_says("unable to get");
}

#[test]
fn a_secret_as_cert_manager_writes_it_is_followed_and_only_admins_give_orders() {
    let tenant = Tenant::new("own-pki");
    let corporate = |name: &str| in_repository(&format!("crates/pki/src/tests/corporate/{name}"));
    let put = |name: &str, key: &str| {
        let files = [
            ("tls.crt", format!("{name}.crt")),
            ("tls.key", key.into()),
            ("ca.crt", "root.crt".into()),
        ];
        let create = tenant.admin.kubectl(
            "create secret generic issuer --type kubernetes.io/tls --dry-run=client -o json",
        );
        let create = files.iter().fold(create, |it, (key, file)| {
            it.arg(format!("--from-file={key}={}", corporate(file)))
        });
        tenant.admin.apply(create.succeeds());
        std::fs::read_to_string(corporate(&format!("{name}.crt"))).unwrap()
    };
    tenant.admin.apply(tenant.install_manifest("--issuer-secret issuer"));
    tenant.await_finding("failed", &["the Secret issuer", "tls.crt"]);
    let first = put("p256", "p256.sec1.key");
    tenant.await_check();
    tenant.deploy(&[App::web()]);
    tenant.deploy(&[App::steady_caller("caller", &[&who("web")])]);
    assert_eq!(tenant.roots(), first);

    let (second, started) = (put("rsa", "rsa.pkcs1.key"), Instant::now());
    eventually("the new certificate is in use", || {
        ensure!(tenant.roots().starts_with(&second));
        Ok(())
    });
    report("a replaced Secret was in use", started);
    openssl_verifies(&tenant, &second, "-partial_chain").succeeds();
    tenant.await_answers("caller", 25);
    tenant.assert_all_answered("caller");
    tenant.assert_nothing_restarted();

    let viewer = tenant.stranger("viewer");
    viewer.borough("ca status").fails().assert_says("is for the admins of");
    tenant.bind(&viewer, "view");
    assert!(viewer.borough("ca status").succeeds().contains("follows the Secret issuer"));
    for words in ["rotate --compromised", "revoke sa/web", "backup - --passphrase-file -"] {
        viewer
            .borough("ca")
            .words(words)
            .input("a long enough passphrase")
            .fails()
            .assert_says("is for the admins of");
    }
}

/// With no time to end its work. Returns the CA as it is stored then, which must not be printed.
fn kill_plane(tenant: &Tenant) -> Value {
    tenant.admin.kubectl("delete pod borough-main-0 --force --grace-period 0").succeeds();
    let mut secret = tenant.admin.get(&format!("secret {}", tenant.object("ca")));
    let stored: ByteString = serde_json::from_value(secret["data"]["ca.json"].take()).unwrap();
    assert!(Authority::from_stored(&stored.0).unwrap().issuer_expiry() > SystemTime::now());
    tenant.start_plane();
    serde_json::from_slice(&stored.0).unwrap()
}

/// A certificate that the plane issues now, against this root alone.
fn openssl_verifies(tenant: &Tenant, root: &str, flags: &str) -> Command {
    let (key, token) =
        (PendingKey::generate().unwrap(), tenant.pod_token("web", &tenant.audience("identity")));
    let answer = Call::certify(tenant, key.csr()).token(&token).answer().unwrap();
    let pem = |der: &Value| {
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", text(der))
    };
    let chain: String = answer["chain"].as_array().unwrap().iter().map(pem).collect();
    let line = format!(
        "openssl verify -x509_strict -check_ss_sig -no-CApath -no-CAstore -purpose sslclient {flags} \
         -CAfile <(echo \"$ROOT\") -untrusted <(echo \"$CHAIN\") <(echo \"$CHAIN\")"
    );
    tenant.admin.shell(&line).env("ROOT", root).env("CHAIN", chain)
}
