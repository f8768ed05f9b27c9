//! What other platforms do differently, as far as this cluster can stand in for them.

use std::fs;

use anyhow::ensure;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{
    api::OPERATOR,
    app::App,
    command::Command,
    environment,
    shared::SharedTenant,
    tenant::{Tenant, items, text},
    user::User,
    wait::eventually,
};

/// Gives `user` what EKS's access policy for a namespace's admin gives: all of `admin`, but for
/// minting tokens and for Leases.
fn bind_like_eks(tenant: &Tenant, user: &User) {
    let rbac = "/apis/rbac.authorization.k8s.io/v1";
    let mut rules = OPERATOR.get(&format!("{rbac}/clusterroles/admin")).unwrap()["rules"].take();
    rules.as_array_mut().unwrap().retain(|rule| {
        !items(&rule["resources"])
            .iter()
            .any(|name| name == "serviceaccounts/token" || name == "leases")
    });
    let here = format!("{rbac}/namespaces/{}", tenant.namespace);
    let metadata = json!({"name": "access-policy"});
    OPERATOR.post(&format!("{here}/roles"), &json!({"metadata": metadata, "rules": rules}));
    let binding = json!({
        "metadata": metadata,
        "roleRef": {"kind": "Role", "name": "access-policy"},
        "subjects": [{"kind": "User", "name": user.name}],
    });
    OPERATOR.post(&format!("{here}/rolebindings"), &binding);
    eventually("the role counts", || user.api.get(&format!("{here}/roles")));
}

#[test]
fn an_admin_by_an_access_policy_like_ekss_is_told_to_get_a_role_binding() {
    let tenant = Tenant::new("eks");
    let user = tenant.stranger("eks-admin");
    bind_like_eks(&tenant, &user);
    let assert_told = |command: &str| {
        let said = user.borough(command).fails().stdout();
        for words in
            ["create serviceaccounts/token", "leases", "RoleBinding to the ClusterRole `admin`"]
        {
            assert!(said.contains(words), "{said}");
        }
    };
    assert_told("check --pre");
    let install = user.kubectl("apply -f -").input(tenant.install_manifest(""));
    install.fails().assert_says("not currently held");
    assert_told("check");

    tenant.bind(&user, "admin");
    eventually("the binding is enough", || user.borough("check --pre").attempt());
}

#[test]
fn a_client_certificate_of_version_1_logs_in() {
    let tenant = SharedTenant::join();
    let folder = TempDir::new().unwrap();
    let name = environment::unique("v1");
    let ca = std::path::Path::new(&environment::admin_kubeconfig()).with_file_name("pki");
    // With no extension to write, OpenSSL before 3.2 makes version 1, and later ones must be asked to.
    let script = r#"cd "$1"
        openssl ecparam -genkey -name prime256v1 -out key.pem
        openssl req -new -key key.pem -subj "/CN=$2" -out request.pem
        sign=(-in request.pem -CA "$3/ca.crt" -CAkey "$3/ca.key" -set_serial 1 -days 1 -out cert.pem)
        openssl req -config /dev/null -x509v1 "${sign[@]}" || openssl x509 -req "${sign[@]}"
        openssl x509 -in cert.pem -noout -text"#;
    let sign = Command::new("bash").words("-e -c").arg(script).arg("sign");
    let certificate = sign.arg(folder.path()).arg(&name).arg(ca).succeeds();
    assert!(certificate.contains("Version: 1 "), "{certificate}");

    let mut config = tenant.admin.kubectl("config view --flatten -o json").json();
    config["users"][0]["user"] = json!({"client-certificate": "cert.pem", "client-key": "key.pem"});
    let kubeconfig = folder.path().join("kubeconfig");
    fs::write(&kubeconfig, config.to_string()).unwrap();
    tenant.admin.apply(tenant.admin.borough("grant stat --user").arg(&name).succeeds());
    let stat = || tenant.admin.borough("stat deploy --kubeconfig").arg(&kubeconfig);
    eventually("the grant to the certificate's user counts", || stat().attempt());

    // A certificate is still worth nothing without its key.
    fs::write(folder.path().join("key.pem"), rcgen::KeyPair::generate().unwrap().serialize_pem())
        .unwrap();
    stat().fails();
}

/// The pod as the API server would store it.
fn admitted(tenant: &Tenant, app: &App, is_injected: bool) -> Value {
    let template = &app.deployment()["items"][1]["spec"]["template"];
    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": app.name}, "spec": template["spec"]});
    pod["spec"]["serviceAccountName"] = json!("default");
    if is_injected {
        pod = tenant.admin.borough("inject -").input(pod).json();
    }
    tenant.admin.api.post(&format!("/api/v1/namespaces/{}/pods?dryRun=All", tenant.namespace), &pod)
}

#[test]
fn a_guaranteed_pod_is_still_guaranteed_after_injection() {
    let tenant = SharedTenant::join();
    let limits = json!({"limits": {"cpu": 1, "memory": "64Mi"}});
    let app = App::idle("guaranteed").container("resources", limits);
    for is_injected in [false, true] {
        assert_eq!(admitted(&tenant, &app, is_injected)["status"]["qosClass"], "Guaranteed");
    }
}

/// The Cluster Autoscaler keeps the node of a pod with a `hostPath`, or with an `emptyDir` that is
/// not in memory.
#[test]
fn neither_an_injected_pod_nor_a_plane_has_a_volume_that_pins_its_node() {
    let tenant = SharedTenant::join();
    for pod in
        [admitted(&tenant, &App::idle("movable"), true), tenant.admin.get("pod borough-main-0")]
    {
        for volume in items(&pod["spec"]["volumes"]) {
            let is_on_disk = volume.get("emptyDir").is_some_and(|dir| dir["medium"] != "Memory");
            assert!(!is_on_disk && volume.get("hostPath").is_none(), "{volume}");
        }
    }
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn the_printed_network_policy_lets_in_a_listed_plaintext_pod_where_no_ip_block_matches_it() {
    let tenant = Tenant::with_plane("ip-block");
    let admin = &tenant.admin;
    tenant.deploy(&[
        App::site("api", "0.0.0.0:8080"),
        App::idle("listed").unmeshed(),
        App::idle("other").unmeshed(),
    ]);
    let from = json!([{"plaintext": format!("{}/32", tenant.pod_ip("listed"))}]);
    let spec = json!({"selector": {"app": "api"}, "allow": [{"from": from, "ports": [8080]}]});
    let policy = json!({"apiVersion": "borough.mesh/v1", "kind": "Policy", "metadata": {"name": "api"}, "spec": spec});
    admin.apply(admin.borough("render -").input(&policy).succeeds());
    let wget = format!("timeout 3 wget -q -O - http://{}:8080/cgi-bin/who", tenant.pod_ip("api"));
    let call = |caller| tenant.exec(caller, &wget).attempt();
    let print = |flags| admin.borough("policy network -").words(flags).input(&policy).succeeds();

    eventually("the listed caller is served", || call("listed"));
    admin.apply(print("--plaintext-from addresses"));
    eventually("an ipBlock shuts the listed pod out", || {
        ensure!(call("listed").is_err(), "it is served");
        Ok(())
    });
    admin.apply(print(""));
    eventually("the listed caller is served again", || call("listed"));
    let refusal = call("other").unwrap_err().to_string();
    assert!(refusal.contains("403"), "{refusal}");
    let findings = admin.borough("check -o json").json();
    assert!(
        items(&findings["checks"]).iter().all(|line| text(&line["check"]) != "network"),
        "{findings}"
    );
}
