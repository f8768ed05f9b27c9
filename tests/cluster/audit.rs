//! Nothing that Borough makes or asks for is cluster-scoped.

use std::{collections::BTreeSet, fs};

use anyhow::ensure;
use serde_json::Value;

use crate::harness::{
    environment,
    grpc::Call,
    tenant::{Tenant, items, text},
    wait::eventually,
};

/// How a plane learns of a consent with no request to the namespace.
const OWN_RIGHTS: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
/// What any account may ask, outside every namespace.
const OPEN_TO_ALL: [&str; 5] = [
    "/readyz",
    "/.well-known/openid-configuration",
    "/openid/v1/jwks",
    "/apis/authentication.k8s.io/v1/selfsubjectreviews",
    OWN_RIGHTS,
];

#[test]
fn the_audit_log_shows_the_plane_asking_only_within_its_namespace() {
    let log = environment::audit_log();
    let tenant = Tenant::new("audit");
    let accounts = ["plane", "agent"]
        .map(|role| format!("system:serviceaccount:{}:{}", tenant.namespace, tenant.object(role)));
    let requests = || requests_of(&log, &accounts);

    tenant.admin.apply(tenant.install_manifest(""));
    let while_installing = requests().len();

    // Everything that makes the plane call Kubernetes: a first start, use, and a later start.
    tenant.await_check();
    tenant.deploy_example();
    tenant.admin.borough("tap --count 1").succeeds();
    tenant.admin.kubectl("delete pod borough-main-0").succeeds();
    tenant.await_check();
    Call::stat(&tenant).token(&tenant.kubernetes_token("web")).refused("PermissionDenied");
    Call::stat(&tenant).token(&tenant.api_token("web")).refused("PermissionDenied");

    let requests = eventually("the log has each kind of request", || {
        let requests = requests();
        let seen: BTreeSet<_> = requests.iter().map(summary).collect();
        for expected in [
            "plane get /openid/v1/jwks",
            "plane patch secrets",
            "plane create serviceaccounts",
            "agent patch configmaps",
            "agent watch pods",
            "agent watch services",
            "agent watch endpointslices",
            "agent create localsubjectaccessreviews",
        ] {
            ensure!(seen.contains(expected), "{expected:?} is not among {seen:?}");
        }
        Ok(requests)
    });
    let within = format!("/namespaces/{}", tenant.namespace);
    for request in &requests {
        let at_home = request["objectRef"]["namespace"] == tenant.namespace
            && path(request).contains(&within);
        assert!(at_home || OPEN_TO_ALL.contains(&path(request)), "{request}");
    }
    for request in &requests[while_installing..] {
        assert_ne!(request["responseStatus"]["code"], 403, "{request}");
    }
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn the_audit_log_shows_no_request_to_a_namespace_that_never_consented() {
    let log = environment::audit_log();
    let [ours, theirs] = Tenant::with_planes(["asks", "peer"]);
    let [member, offered, eager] = ["member", "offered", "eager"].map(|it| ours.candidate(it));
    let account = |tenant: &Tenant, role| {
        format!("system:serviceaccount:{}:{}", tenant.namespace, ours.object(role))
    };
    let agents = [&ours, &member, &offered, &eager].map(|tenant| account(tenant, "agent"));
    let accounts = [&agents[..], &[account(&ours, "plane")]].concat();

    // The offered namespace is also listed, exported from and asked about.
    ours.admin.apply(ours.offer(&offered));
    eager.admin.apply(eager.consent());
    ours.admit(&[&member]);
    let listed = format!("--namespaces {},{}", theirs.namespace, offered.namespace);
    ours.trust(&theirs, &format!("{listed} --export {}/web", offered.namespace));
    theirs.trust(&ours, &format!("--namespaces {}", ours.namespace));
    ours.await_imports(&theirs, &[]);
    for outsider in [&offered, &eager, &theirs] {
        let mint = format!("create token default --audience {}", ours.audience("api"));
        let token = outsider.admin.kubectl(&mint).succeeds();
        for call in Call::each_about(&ours, outsider, |_| token.clone()) {
            call.refused("PermissionDenied");
        }
    }
    ours.restart_plane();
    ours.await_imports(&theirs, &[]);
    ours.await_state(&member, "member");

    let is_review = |request: &Value| path(request) == OWN_RIGHTS;
    let reviews = || requests_of(&log, &accounts).into_iter().filter(is_review).count();
    let before = reviews();
    eventually("the plane asks again whether it has the consent", || {
        ensure!(reviews() > before, "it stays at {before}");
        Ok(())
    });
    let mut asked = BTreeSet::new();
    for request in requests_of(&log, &accounts) {
        match request["objectRef"]["namespace"].as_str() {
            Some(namespace) => drop(asked.insert(namespace.to_owned())),
            None => assert!(OPEN_TO_ALL.contains(&path(&request)), "{request}"),
        }
    }
    assert_eq!(asked, [&ours, &member].map(|tenant| tenant.namespace.clone()).into());
}

#[test]
fn install_and_grant_print_only_objects_of_the_namespace() {
    let tenant = Tenant::new("scope");
    let table = tenant.admin.kubectl("api-resources --namespaced=true --no-headers").succeeds();
    let namespaced: BTreeSet<_> =
        table.lines().filter_map(|row| row.split_whitespace().last()).collect();
    assert!(!namespaced.contains("ClusterRole"));

    let grant = tenant.admin.borough("grant tap --user vic --group ops -o json").succeeds();
    for list in [tenant.install_manifest("-o json"), grant] {
        let list: Value = serde_json::from_str(&list).unwrap();
        assert!(!items(&list["items"]).is_empty());
        for object in items(&list["items"]) {
            assert!(namespaced.contains(text(&object["kind"])), "{object}");
            assert_eq!(object["metadata"]["namespace"], tenant.namespace, "{object}");
        }
    }
}

fn requests_of(log: &str, accounts: &[String]) -> Vec<Value> {
    let log = String::from_utf8_lossy(&fs::read(log).unwrap()).into_owned();
    // The last line may be half written.
    let lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    lines
        .filter(|line| accounts.iter().any(|account| line.contains(account)))
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .filter(|request| accounts.iter().any(|account| request["user"]["username"] == *account))
        .collect()
}

fn summary(request: &Value) -> String {
    let role = text(&request["user"]["username"]).rsplit('.').next().unwrap();
    let object = request["objectRef"]["resource"].as_str().unwrap_or(path(request));
    format!("{role} {} {object}", text(&request["verb"]))
}

fn path(request: &Value) -> &str {
    text(&request["requestURI"]).split('?').next().unwrap()
}
