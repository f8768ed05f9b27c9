//! `borough preview`, as someone who may only read.

mod agreement;

use std::fs;

use anyhow::ensure;
use serde_json::{Value, json};

use crate::harness::{
    command::file_with,
    environment,
    tenant::{Tenant, items, text},
    user::{User, operator},
    wait::eventually,
};

/// The exit code, and the answer as JSON.
fn preview(user: &User, flags: &str, manifest: impl ToString) -> (i32, Value) {
    let (code, answer) = printed(user, &format!("-o json {flags}"), manifest);
    (code, serde_json::Deserializer::from_str(&answer).into_iter().next().unwrap().unwrap())
}

/// The exit code, and all that it prints.
fn printed(user: &User, flags: &str, manifest: impl ToString) -> (i32, String) {
    let mut run = user.borough("preview -f -").words(flags).input(manifest).spawn();
    (run.wait().code().unwrap(), run.stdout() + &run.stderr())
}

fn viewer(tenant: &Tenant) -> User {
    let viewer = tenant.stranger("viewer");
    tenant.bind(&viewer, "view");
    viewer
}

fn config_map(data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "settings"}, "data": data})
}

fn secret(name: &str, password: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": {"password": password}})
}

fn policy(name: &str, account: &str) -> String {
    let spec =
        json!({"selector": {"app": "api"}, "allow": [{"from": [{"serviceAccount": account}]}]});
    json!({"apiVersion": "borough.mesh/v1", "kind": "Policy", "metadata": {"name": name}, "spec": spec}).to_string()
}

fn effects(report: &Value) -> Vec<String> {
    let effect = |it: &Value| format!("{} {}", text(&it["change"]), text(&it["subject"]));
    items(&report["effects"]).iter().map(effect).collect()
}

#[test]
fn the_audit_log_of_the_example_job_shows_only_reads() {
    let log = environment::audit_log();
    let tenant = Tenant::new("preview-ci");
    let example = |name| environment::in_repository(&format!("examples/preview/{name}"));
    tenant.admin.apply(fs::read_to_string(example("reader.yaml")).unwrap());
    let job = User::with_token(tenant.kubernetes_token("preview").trim(), &tenant.namespace);
    let write = |folder: &std::path::Path, version: &str| {
        let objects =
            format!("{}\n{}", config_map(json!({"a": version})), secret("login", version));
        fs::write(folder.join("objects.json"), objects).unwrap();
        fs::write(folder.join("policy.yaml"), policy("api", version)).unwrap();
    };
    let checkout = tempfile::tempdir().unwrap();
    let folder = checkout.path().join("deploy");
    fs::create_dir(&folder).unwrap();
    let within = |user: &User, line: &str| {
        user.shell(&format!("cd {} && {line}", checkout.path().display()))
    };
    write(&folder, "old");
    within(
        &tenant.admin,
        "borough render deploy/policy.yaml | kubectl apply -f - -f deploy/objects.json",
    )
    .succeeds();
    within(&job, "git init -q && git add . && git -c user.name=a -c user.email=a@example.test commit -qm old").succeeds();
    write(&folder, "new");
    fs::copy(environment::in_repository("examples/app.yaml"), folder.join("app.yaml")).unwrap();

    let comment = within(&job, &format!("{} HEAD deploy", example("preview.sh"))).succeeds();
    for words in
        ["3 to change", "compared with the base", "/new, at every port", "were not checked"]
    {
        assert!(comment.contains(words), "{words:?} is not in {comment}");
    }
    // This also marks the end of the preview in the log.
    let patch = r#"{"data":{"a":"new"}}"#;
    job.kubectl("patch configmap settings --dry-run=server -p")
        .arg(patch)
        .fails()
        .assert_says("Forbidden");
    let account = format!("system:serviceaccount:{}:preview", tenant.namespace);
    let requests = eventually("the log has the dry run", || {
        let log = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
        let lines = log.lines().filter(|line| line.contains(&account));
        let all = lines.filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let own: Vec<_> = all.filter(|it| it["user"]["username"] == account).collect();
        ensure!(own.iter().any(|it| it["verb"] == "patch"), "it has {} requests", own.len());
        Ok(own)
    });
    let is_kubectl =
        |it: &&Value| it["userAgent"].as_str().is_some_and(|it| it.starts_with("kubectl"));
    let ours: Vec<_> = requests.iter().filter(|it| !is_kubectl(it)).collect();
    for resource in ["configmaps", "secrets", "deployments", "services"] {
        assert!(ours.iter().any(|it| it["objectRef"]["resource"] == resource), "{resource}");
    }
    for request in ours {
        assert!(["get", "list"].contains(&text(&request["verb"])), "{request}");
        // A port-forward to the plane would be a get too.
        assert!(request["objectRef"]["subresource"].is_null(), "{request}");
    }
}

#[test]
fn what_a_viewer_cannot_read_is_not_compared_and_no_secret_is_printed() {
    let tenant = Tenant::new("preview-secret");
    let viewer = viewer(&tenant);
    let (old, new) = (secret("login", "hunter-old"), secret("login", "hunter-new"));
    tenant.admin.apply(&old);
    for manifest in [&old, &secret("absent", "x")] {
        let (code, report) = preview(&viewer, "", manifest);
        assert_eq!((code, text(&report["objects"][0]["action"])), (1, "not-compared"));
        assert_eq!(report["objects"][0]["unknowns"], json!([]));
    }
    let base = file_with(&old.to_string());
    let base = format!("--base {}", base.path().display());
    for (manifest, code, action) in [(&old, 0, "unchanged"), (&new, 1, "update")] {
        let (exit, report) = preview(&viewer, &base, manifest);
        let object = &report["objects"][0];
        assert_eq!(
            (exit, text(&object["action"]), text(&object["comparedWith"])),
            (code, action, "base")
        );
    }
    // The admin reads the values, and the annotation in which kubectl repeats them.
    for (user, flags) in [(&viewer, base.as_str()), (&tenant.admin, "")] {
        for format in ["", "-o json", "-o yaml", "-o markdown"] {
            let (code, answer) = printed(user, &format!("{flags} {format}"), &new);
            assert!(code == 1 && answer.contains("data.password"), "{answer}");
            assert!(!answer.contains("hunter") && !answer.contains("aHVudGVy"), "{answer}");
        }
    }
}

#[test]
fn it_exits_with_0_for_no_change_1_for_a_change_and_2_for_a_failure_or_an_error() {
    let tenant = Tenant::new("preview-exit");
    let viewer = viewer(&tenant);
    let (old, new) = (config_map(json!({"a": "1"})), config_map(json!({"a": "2"})));
    tenant.admin.kubectl("apply --server-side --field-manager ci -f -").input(&old).succeeds();
    let unserved =
        json!({"apiVersion": "none.example.test/v1", "kind": "Thing", "metadata": {"name": "a"}});
    let stranger = User::with_token("no-such-token", &tenant.namespace);
    for (user, flags, manifest, code, words) in [
        (&viewer, "--field-manager ci", old.to_string(), 0, "1 unchanged"),
        (&viewer, "", old.to_string(), 1, "kubectl has never applied it"),
        (&viewer, "--field-manager ci", new.to_string(), 1, "@@ data.a @@\n- \"1\"\n+ \"2\"\n"),
        (
            &viewer,
            "--field-manager ci --color always",
            new.to_string(),
            1,
            "\x1b[32m+ \"2\"\x1b[0m",
        ),
        (&viewer, "", new.to_string(), 2, "conflict: data.a: it is owned by ci"),
        (&viewer, "--force-conflicts", new.to_string(), 1, "(server-side apply)"),
        (&viewer, "--client-side", new.to_string(), 1, "(client-side apply)"),
        (&viewer, "", old.to_string().replace("settings", "Settings"), 2, "metadata.name: use"),
        (&viewer, "", config_map(json!({"b": "b".repeat((1 << 20) + 1)})).to_string(), 2, "1 MiB"),
        (&viewer, "", unserved.to_string(), 2, "the cluster has no Thing"),
        (&viewer, "", "a: [".to_owned(), 2, "error: standard input: document 1, line"),
        (&viewer, "-o markdown", String::new(), 2, "- Error: `the manifest holds no object`"),
        (&viewer, "--base no-such-file", old.to_string(), 2, "cannot read no-such-file"),
        (&viewer, "--base -", old.to_string(), 2, "only once"),
        (&stranger, "", old.to_string(), 2, "Unauthorized"),
    ] {
        let (exit, answer) = printed(user, flags, manifest);
        assert!(exit == code && answer.contains(words), "{flags}: {exit}: {answer}");
    }
}

/// A dry run cannot show this, as kubectl hands the fields over only after a real apply.
#[test]
fn a_move_to_server_side_apply_takes_over_what_was_applied_client_side() {
    let tenant = Tenant::new("preview-move");
    let new = config_map(json!({"a": "2"}));
    tenant.admin.apply(config_map(json!({"a": "1", "dropped": "1"})));
    let other = "--server-side --field-manager ci";
    assert_eq!(
        preview(&tenant.admin, other, &new).1["objects"][0]["failures"][0]["reason"],
        "conflict"
    );
    tenant.admin.kubectl("apply -f -").words(other).input(&new).fails().assert_says("conflict");

    let (_, report) = preview(&tenant.admin, "--server-side", &new);
    tenant.admin.kubectl("apply --server-side -f -").input(&new).succeeds();
    assert_eq!(
        report["objects"][0]["result"]["data"],
        tenant.admin.get("configmap settings")["data"]
    );
}

#[test]
fn what_borough_prints_is_unchanged_once_applied_and_a_change_says_what_it_means() {
    let tenant = Tenant::new("preview-own");
    let viewer = viewer(&tenant);
    let admin = &tenant.admin;
    operator("create quota nothing-runs --hard pods=0 -n").arg(&tenant.namespace).succeeds();
    let app = fs::read_to_string(environment::in_repository("examples/app.yaml")).unwrap();
    let injected =
        admin.borough("inject --offline --image example.test/borough:1 -").input(&app).succeeds();
    let rendered = |document: String| admin.borough("render -").input(document).succeeds();
    let all = [
        tenant.install_manifest(""),
        injected,
        rendered(policy("api", "web")),
        rendered(policy("more", "ops")),
    ]
    .join("\n---\n");
    let odd = "{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: 'é b?c#d'}}";
    let all = format!("{all}\n---\n{odd}");
    admin.apply(&all);
    let (code, answer) = printed(admin, "", &all);
    assert_eq!(code, 0, "{answer}");
    assert_eq!(preview(&viewer, "", policy("api", "web")).0, 0);

    // The other Policy lets ops in already.
    let lost = [format!("lost account {}/web", tenant.namespace)];
    for manifest in [policy("api", "ops"), rendered(policy("api", "ops"))] {
        assert_eq!(effects(&preview(&viewer, "", manifest).1), lost);
    }
    let (_, report) = preview(&viewer, "", admin.borough("offer e2e-nowhere").succeeds());
    assert_eq!(effects(&report), ["gained e2e-nowhere"]);
    let (_, answer) = printed(&viewer, "", &app);
    assert!(
        answer.contains(&format!("/web has the proxy of plane {}", tenant.plane())),
        "{answer}"
    );
}
