//! Who gets a certificate, and what it holds.

use anyhow::ensure;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, SanType};

use crate::harness::{
    app::App,
    command::{Command, file_with},
    grpc::{self, Call},
    tenant::Tenant,
    wait::eventually,
};

#[test]
fn only_a_live_pods_token_for_this_plane_gets_a_certificate_and_openssl_accepts_it() {
    let tenant = Tenant::with_plane("identity");
    tenant.deploy(&[App::idle("web")]);
    let audience = tenant.audience("identity");
    let token = tenant.pod_token("web", &audience);

    // The request asks for more than the pod is.
    let mut params = CertificateParams::new(["other.example".to_owned()]).unwrap();
    params.subject_alt_names.push(SanType::URI(tenant.spiffe_id("db").try_into().unwrap()));
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let csr = params.serialize_request(&KeyPair::generate().unwrap()).unwrap();
    let certify = || Call::certify(&tenant, csr.der());

    let chain = grpc::pem_chain(&certify().token(&token).answer().unwrap());
    let [leaf, issuer] = &chain[..] else { panic!("expected a leaf and its issuer: {chain:?}") };
    let (roots, issuer) = (file_with(&tenant.roots()), file_with(issuer));
    for purpose in ["sslserver", "sslclient"] {
        let verify = Command::new("openssl").words("verify -x509_strict -purpose").arg(purpose);
        verify
            .arg("-CAfile")
            .arg(roots.path())
            .arg("-untrusted")
            .arg(issuer.path())
            .input(leaf)
            .succeeds();
    }
    let fields = Command::new("openssl").words("x509 -noout -text").input(leaf).succeeds();
    let names = fields.lines().skip_while(|line| !line.contains("Subject Alternative Name")).nth(1);
    assert_eq!(
        names.map(str::trim),
        Some(&*format!("URI:{}", tenant.spiffe_id("web"))),
        "{fields}"
    );
    assert!(fields.contains("CA:FALSE"), "{fields}");

    certify().refused("Unauthenticated");
    let other_plane = format!("borough.mesh/identity/{}/green", tenant.namespace);
    for other in [&tenant.audience("api"), &other_plane, "vault"] {
        let message = certify().token(&tenant.pod_token("web", other)).refused("Unauthenticated");
        assert!(message.contains(&audience), "{message}");
    }
    let unbound = tenant.admin.kubectl("create token web --audience").arg(&audience).succeeds();
    certify().token(&unbound).refused("PermissionDenied");

    // Another pod of the same account takes its place.
    tenant.admin.kubectl("delete pod").arg(tenant.pod_name("web")).succeeds();
    tenant.await_rollout("deploy/web");
    eventually("the deleted pod's token is refused", || {
        let answer = certify().token(&token).answer();
        ensure!(answer.as_ref().is_err_and(|it| it.code == "PermissionDenied"), "{answer:?}");
        Ok(())
    });
    certify().token(&tenant.pod_token("web", &audience)).answer().unwrap();
}
