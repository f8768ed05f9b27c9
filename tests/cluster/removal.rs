//! `diagnose`, `uninstall`, and the user's own objects.

use std::{collections::BTreeMap, fs};

use anyhow::ensure;
use serde_json::{Value, json};

use crate::harness::{
    app::App,
    command::Command,
    environment,
    tenant::{Tenant, items, text},
    wait::eventually,
};

/// By kind and name, without what controllers write.
fn inventory(tenant: &Tenant) -> BTreeMap<String, Value> {
    let all = tenant.admin.get("statefulsets,deployments,jobs,services,pdb,rolebindings,roles,leases,serviceaccounts,configmaps,secrets");
    let entry = |it: &Value| {
        let (metadata, mut annotations) = (&it["metadata"], it["metadata"]["annotations"].clone());
        annotations["deployment.kubernetes.io/revision"] = Value::Null;
        (
            format!("{}/{}", text(&it["kind"]), text(&metadata["name"])),
            json!([
                metadata["uid"],
                metadata["labels"],
                annotations,
                it["spec"],
                it["data"],
                it["subjects"]
            ]),
        )
    };
    items(&all["items"]).iter().map(entry).collect()
}

#[test]
fn a_bundle_holds_no_secret_and_after_uninstall_the_users_objects_are_as_they_were() {
    let tenant = Tenant::new("removal");
    let (admin, member) = (&tenant.admin, tenant.candidate("removal-member"));
    let secret = environment::unique("password");
    let web = App::web()
        .annotation("borough.mesh/inject", "on")
        .container("env", json!([{"name": "PASSWORD", "value": secret}]));
    admin.apply(web.deployment());
    let labels = json!({"borough.mesh/plane-namespace": tenant.namespace, "borough.mesh/plane-name": "main", "borough.mesh/role": "trust"});
    for metadata in
        [json!({"name": "my-copy", "labels": labels}), json!({"name": tenant.object("notes")})]
    {
        admin.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"password": secret}}));
    }
    tenant.await_app(&web);
    let (before, members_before) = (inventory(&tenant), inventory(&member));

    tenant.install("--auto-inject --dashboard-host mesh.example.test");
    tenant.admit(&[&member]);
    admin.shell("borough grant tap --user vic | kubectl apply -f -").succeeds();
    let manual = App::idle("manual").replicas(0).deployment();
    tenant.inject(&manual, "");
    tenant.await_finding("ok", &["1 of 1 connected"]);
    let (roots, ca) = (tenant.roots(), tenant.stored_ca());

    let dir = tempfile::tempdir().unwrap();
    let bundle = dir.path().join("bundle.tar.gz");
    assert_eq!(admin.borough("diagnose -o json --out").arg(&bundle).json()["missing"], json!([]));
    admin.borough("diagnose --out").arg(&bundle).fails().assert_says("exists");
    let all = Command::new("tar").words("-xzOf").arg(&bundle).succeeds();
    for wanted in [
        "got a certificate",
        "\"PASSWORD\"",
        "\"checks\"",
        "BEGIN CERTIFICATE",
        &tenant.object("ca"),
    ] {
        assert!(all.contains(wanted), "{wanted} is missing");
    }
    for (index, unwanted) in
        [&secret, &text(&ca["ca.json"])[..60], "PRIVATE KEY", "eyJhbGci", "[redacted]"]
            .iter()
            .enumerate()
    {
        assert!(!all.contains(unwanted), "the bundle holds secret {index}");
    }
    fs::remove_file(&bundle).unwrap();
    let partial = member.admin.borough("diagnose -o json --out").arg(&bundle).json();
    assert!(partial["missing"][0].as_str().unwrap().contains("forbidden"), "{partial}");

    let installed = inventory(&tenant);
    let plan = admin.borough("uninstall --dry-run -o json").json();
    assert_eq!(
        (&plan["uninject"], &plan["stillInjected"]),
        (&json!(["Deployment/web"]), &json!(["Deployment/manual"]))
    );
    assert!(plan["warnings"].to_string().contains(&member.namespace));
    admin.borough("uninstall").fails().assert_says("--yes");
    let viewer = tenant.stranger("viewer");
    tenant.bind(&viewer, "view");
    viewer.borough("uninstall --yes").fails().assert_says("forbidden");
    admin.kubectl("delete rolebinding").arg(&viewer.name).succeeds();
    assert!(inventory(&tenant).keys().eq(installed.keys()));
    admin.delete(&manual);

    member.admin.borough("uninstall --yes").succeeds();
    assert_eq!(inventory(&member), members_before);
    admin.borough("uninstall --yes").succeeds();
    let mut after = inventory(&tenant);
    for kept in ["ca", "ca-copy"] {
        assert!(after.remove(&format!("Secret/{}", tenant.object(kept))).is_some(), "{kept}");
    }
    assert_eq!(after, before);

    tenant.install("");
    assert_eq!(tenant.roots(), roots);
    admin.borough("uninstall --yes --delete-ca").succeeds();
    assert_eq!(inventory(&tenant), before);
    assert!(admin.borough("uninstall").succeeds().contains("Nothing to remove"));
}

#[test]
fn a_missing_right_and_an_object_under_one_of_our_names_are_named_and_the_object_is_left_alone() {
    let tenant = Tenant::new("names-taken");
    let (admin, editor) = (&tenant.admin, tenant.stranger("editor"));
    tenant.bind(&editor, "edit");
    admin.borough("check --pre --wait 30s").succeeds();
    let said = editor.borough("check --pre").fails().stdout();
    assert!(
        said.contains("create or get or patch rolebindings") && said.contains("`admin`"),
        "{said}"
    );

    let policies = tenant.object("policies");
    let own = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": policies}, "data": {"mine": "yes"}});
    admin.kubectl("create -f -").input(&own).succeeds();
    let version =
        || admin.get(&format!("configmap {policies}"))["metadata"]["resourceVersion"].take();
    let (before, title) = (version(), format!("ConfigMap/{policies}"));
    let refused = admin.borough("install --image").arg(environment::image()).fails();
    refused.assert_says(&title);
    assert_eq!(refused.stdout(), "");
    tenant.await_finding("failed", &["not Borough's", &title]);

    // As a tool that only creates would install it, and with one binding lost.
    let mut install: Value =
        serde_json::from_str(&tenant.install_manifest("--offline -o json")).unwrap();
    install["items"].as_array_mut().unwrap().retain(|it| it["metadata"]["name"] != policies);
    let whole = install.clone();
    install["items"].as_array_mut().unwrap().retain(|it| {
        it["kind"] != "RoleBinding" || it["metadata"]["name"] != tenant.object("agent")
    });
    admin.apply(&install);
    tenant.await_finding(
        "failed",
        &[
            &format!("the account {} may not", tenant.object("agent")),
            "get or list or watch pods",
            "borough install",
        ],
    );
    admin.apply(&whole);
    let policy = "{apiVersion: borough.mesh/v1, kind: Policy, metadata: {name: p}, spec: {selector: {app: x}}}";
    admin.apply(admin.borough("render -").input(policy).succeeds());
    tenant.await_finding("failed", &[&policies, "someone else's and is left alone"]);

    tenant.inject(
        App::idle("web").deployment(),
        "--image example.test/absent:1 --image-pull-policy Never",
    );
    tenant.await_finding(
        "failed",
        &["example.test/absent:1 cannot be pulled", "--image-pull-secret"],
    );
    admin.borough("uninstall --yes --delete-ca").succeeds();
    eventually("only the user's own ConfigMaps are left", || {
        let left = admin.kubectl("get configmaps,leases -o name").attempt()?;
        ensure!(left.lines().count() == 3, "{left}");
        Ok(())
    });
    assert_eq!(version(), before);
}
