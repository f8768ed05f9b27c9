//! Helm, Kustomize and kubectl run the CLI.

use std::{fs, os::unix::fs::symlink, path::Path};

use serde_json::{Value, json};

use crate::harness::{
    app::{self, App},
    environment::{self, BOROUGH},
    tenant::Tenant,
    user::User,
};

fn objects(yaml: &str) -> Vec<Value> {
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(yaml).unwrap();
    objects.sort_by_key(|it| format!("{} {}", it["kind"], it["metadata"]["name"]));
    objects
}

/// Of the lists that a patch merges, only the order of the init containers has a meaning.
fn in_order(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            for (key, value) in fields {
                if let ("env" | "volumes" | "volumeMounts", Some(items)) =
                    (key.as_str(), value.as_array_mut())
                {
                    items.sort_by_key(|it| format!("{} {}", it["name"], it["mountPath"]));
                }
                in_order(value);
            }
        }
        Value::Array(items) => items.iter_mut().for_each(in_order),
        _ => {}
    }
}

fn in_folder(user: &User, folder: &Path, line: &str) -> String {
    user.shell(&format!("cd '{}' && {line}", folder.display()))
        .env("HELM_DATA_HOME", folder.join("helm"))
        .succeeds()
}

#[test]
fn helm_kustomize_and_committed_patches_give_what_inject_gives() {
    let tenant = Tenant::with_plane("tools");
    let (admin, dir) = (&tenant.admin, tempfile::tempdir().unwrap());
    let write = |path: &str, text: &str| {
        fs::create_dir_all(dir.path().join(path).parent().unwrap()).unwrap();
        fs::write(dir.path().join(path), text).unwrap();
    };
    let run = |line: &str| in_folder(admin, dir.path(), line);
    let own = App::idle("job")
        .pod("initContainers", json!([app::busybox("first", "true")]))
        .container("env", json!([{"name": "OWN", "value": "on"}]));
    let own = own.replicas(0).deployment();
    let manifest = format!(
        "{}\n{}",
        app::example(),
        borough_manifest::to_yaml(own["items"].as_array().unwrap())
    );
    write("app.yaml", &manifest);
    let mut expected = json!(objects(&run("borough inject app.yaml")));
    in_order(&mut expected);
    let assert_as_expected = |yaml: String| {
        let mut found = json!(objects(&yaml));
        in_order(&mut found);
        assert_eq!(found, expected);
    };

    write("kustomization.yaml", "{resources: [app.yaml], transformers: [borough.yaml]}");
    let annotations =
        json!({"config.kubernetes.io/function": "exec: {path: borough, args: [kustomize]}"});
    let spec = json!({"offline": true, "plane": tenant.plane(), "image": environment::image()});
    write("borough.yaml", &json!({"apiVersion": "borough.mesh/v1", "kind": "Inject", "metadata": {"name": "borough", "annotations": annotations}, "spec": spec}).to_string());
    assert_as_expected(run("kustomize build --enable-alpha-plugins --enable-exec ."));

    write("kustomization.yaml", "{resources: [app.yaml], patches: [{path: patches.yaml}]}");
    run("borough inject --patch app.yaml > patches.yaml");
    assert_as_expected(run("kustomize build ."));
    assert_as_expected(run("kubectl kustomize ."));

    write("chart/Chart.yaml", "{apiVersion: v2, name: app, version: 1.0.0}");
    write("chart/templates/app.yaml", &manifest);
    run(&format!("helm plugin install '{}'", environment::in_repository("plugins/helm")));
    let post_renderer =
        format!("--post-renderer borough --post-renderer-args --namespace={}", tenant.namespace);
    assert_as_expected(run(&format!("helm template app chart {post_renderer}")));
    for _ in 0..2 {
        run(&format!("helm upgrade --install app chart {post_renderer}"));
    }
    tenant.await_edges("", &["web api mtls"]);
    assert_eq!(admin.get("deploy/web")["metadata"]["generation"], 1);

    symlink(BOROUGH, dir.path().join("kubectl-borough")).unwrap();
    assert!(run("PATH=$PWD:$PATH kubectl borough edges").contains("mTLS"));
}
