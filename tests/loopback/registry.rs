//! The CLI reads images' entrypoints from registries.

mod mock;

use std::{fs, os::unix::fs::PermissionsExt, process::Stdio};

use data_encoding::BASE64;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{io::AsyncWriteExt, net::TcpSocket, process::Command};

use self::mock::{Gate, PASSWORD, Server, TOKEN, USER, basic, digest};
use crate::cli::Ran;

const WEB: &str = "/spec/template/spec/containers/0";
const WRONG_PASSWORD: &str = "wrong-password";

/// A user's machine, with a kubeconfig for `cluster`.
struct Machine {
    home: TempDir,
    cluster: Server,
    variables: Vec<(&'static str, String)>,
}

impl Machine {
    async fn new() -> Self {
        let cluster = Server::start_cluster().await;
        let kubeconfig = json!({
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "namespace": "shop"}}],
            "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", cluster.address)}}],
        });
        let machine = Self { home: tempfile::tempdir().unwrap(), cluster, variables: Vec::new() };
        machine.write("kubeconfig", &kubeconfig.to_string());
        let unrelated = rcgen::generate_simple_self_signed(["example.test".to_owned()]).unwrap();
        machine.write("roots.pem", &unrelated.cert.pem());
        machine
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.home.path().join(name), text).unwrap();
    }

    fn install_helper(&self, script: &str) {
        self.write("config.json", r#"{"credsStore": "test"}"#);
        self.write("docker-credential-test", &format!("#!/bin/sh\nread -r server\n{script}\n"));
        let helper = self.home.path().join("docker-credential-test");
        fs::set_permissions(helper, fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// No run may print a credential.
    async fn run(&self, line: &str, input: &Value) -> Ran {
        let home = self.home.path();
        let mut command = Command::new(env!("CARGO_BIN_EXE_borough"));
        command.args(line.split(' ')).env_clear().envs(self.variables.clone());
        command.env("PATH", home).env("DOCKER_CONFIG", home);
        command
            .env("KUBECONFIG", home.join("kubeconfig"))
            .env("SSL_CERT_FILE", home.join("roots.pem"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let _ = child.stdin.take().unwrap().write_all(input.to_string().as_bytes()).await;
        let output = child.wait_with_output().await.unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        for secret in [PASSWORD, WRONG_PASSWORD, TOKEN, &basic(PASSWORD), &basic(WRONG_PASSWORD)] {
            assert!(!out.contains(secret) && !err.contains(secret), "{out}{err}");
        }
        Ran { code: output.status.code().unwrap(), out, err }
    }

    async fn inject(&self, manifest: &Value) -> Ran {
        self.run("inject --plane shop/main -", manifest).await
    }

    async fn entrypoint(&self, deployment: &Value) -> Value {
        self.inject(deployment).await.json().pointer(WEB).unwrap()["command"][1].clone()
    }
}

fn deployment(image: &str) -> Value {
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "web"},
        "spec": {"template": {"spec": {"containers": [{"name": "web", "image": image}]}}},
    })
}

fn with(mut deployment: Value, field: &str, value: Value) -> Value {
    deployment["spec"]["template"]["spec"][field] = value;
    deployment
}

fn list(items: &[Value]) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}

fn docker_config(registry: &Server, password: &str) -> String {
    json!({"auths": {&registry.address: {"auth": basic(password)}}}).to_string()
}

fn secret(name: &str, registry: &Server, password: &str) -> Value {
    let config = BASE64.encode(docker_config(registry, password).as_bytes());
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": {".dockerconfigjson": config}})
}

/// It has the image `web:1`, which runs `/web`.
async fn registry(gate: Gate) -> Server {
    let registry = Server::start(gate).await;
    registry.push("1", "linux/amd64", "/web");
    registry
}

fn push_index(registry: &Server, tag: &str, platforms: &[(&str, &str)]) -> Value {
    let entries =
        platforms.iter().map(|(platform, command)| registry.push("part", platform, command));
    let index = json!({"schemaVersion": 2, "manifests": Vec::from_iter(entries)});
    registry.push_manifest(tag, &index);
    index
}

#[tokio::test]
async fn a_public_image_is_read_once_with_no_credential_looked_at() {
    let machine = Machine::new().await;
    let registry = registry(Gate::Open).await;
    let web = with(deployment(&registry.image("1")), "imagePullSecrets", json!([{"name": "a"}]));
    let injected = machine.inject(&list(&[web.clone(), web])).await.json();
    let container = injected["items"][1].pointer(WEB).unwrap();
    assert_eq!(container["command"], json!(["/.borough/launcher", "/web"]));
    assert_eq!(container["args"], json!(["--port=80"]));
    assert_eq!(registry.asked("/manifests/"), 1);
    assert_eq!(machine.cluster.asked("/secrets/"), 0);
}

#[tokio::test]
async fn the_users_docker_login_opens_a_registry_of_either_kind() {
    for gate in [Gate::Basic, Gate::Bearer] {
        let machine = Machine::new().await;
        let registry = registry(gate).await;
        machine.write("config.json", &docker_config(&registry, PASSWORD));
        assert_eq!(machine.entrypoint(&deployment(&registry.image("1"))).await, "/web");
    }
}

#[tokio::test]
async fn a_credential_helper_is_asked_and_what_it_prints_is_never_shown() {
    let machine = Machine::new().await;
    let registry = registry(Gate::Bearer).await;
    let web = deployment(&registry.image("1"));
    let answer = format!("echo '{}'", json!({"Username": USER, "Secret": PASSWORD}));
    machine.install_helper(&answer);
    assert_eq!(machine.entrypoint(&web).await, "/web");
    machine.install_helper(&format!("{answer}; {answer} >&2; exit 1"));
    machine.inject(&web).await.fails_with("docker-credential-test failed");
}

#[tokio::test]
async fn a_credential_helper_that_hangs_is_given_up_on() {
    let machine = Machine::new().await;
    let registry = registry(Gate::Basic).await;
    machine.install_helper("while [ -e \"$0\" ]; do /bin/sleep 1; done");
    machine.inject(&deployment(&registry.image("1"))).await.fails_with("did not answer in time");
}

#[tokio::test]
async fn the_pull_secrets_of_the_pod_and_then_of_its_account_are_tried_in_turn() {
    let machine = Machine::new().await;
    let registry = registry(Gate::Bearer).await;
    machine.cluster.store(secret("stale", &registry, WRONG_PASSWORD));
    machine.cluster.store(secret("fresh", &registry, PASSWORD));
    machine.cluster.store(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}, "imagePullSecrets": [{"name": "fresh"}]}));
    let secrets = json!([{"name": "gone"}, {"name": "stale"}]);
    let web = with(deployment(&registry.image("1")), "imagePullSecrets", secrets);
    assert_eq!(machine.entrypoint(&web).await, "/web");
    assert_eq!(machine.cluster.asked("/secrets/"), 3);
}

#[tokio::test]
async fn a_secret_in_the_manifest_counts_only_for_its_own_namespace() {
    let machine = Machine::new().await;
    let registry = registry(Gate::Basic).await;
    let web = with(deployment(&registry.image("1")), "imagePullSecrets", json!([{"name": "own"}]));
    let mut own = secret("own", &registry, PASSWORD);
    let injected = machine.inject(&list(&[own.clone(), web.clone()])).await.json();
    assert_eq!(injected["items"][1].pointer(WEB).unwrap()["command"][1], "/web");
    own["metadata"]["namespace"] = json!("other");
    machine.inject(&list(&[own, web])).await.fails_with("the Secret shop/own cannot be used");
}

#[tokio::test]
async fn a_refusal_names_the_image_what_was_tried_and_the_ways_on() {
    for gate in [Gate::Basic, Gate::Bearer] {
        let machine = Machine::new().await;
        let registry = registry(gate).await;
        machine.write("config.json", &docker_config(&registry, WRONG_PASSWORD));
        let web =
            with(deployment(&registry.image("1")), "imagePullSecrets", json!([{"name": "../a"}]));
        let ran = machine.inject(&web).await;
        for part in [
            &registry.image("1"),
            "with your Docker config, access is denied",
            "not a valid name",
            "`command`",
            "docker login",
            "--offline",
            "--takeover preload",
        ] {
            ran.fails_with(part);
        }
    }
}

#[tokio::test]
async fn every_image_that_cannot_be_read_is_named_with_its_cause() {
    let closed = TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let cases = [
        (format!("{}/web:1", closed.local_addr().unwrap()), "its registry cannot be reached"),
        (registry(Gate::Silent).await.image("1"), "its registry did not answer in time"),
        (registry(Gate::Broken).await.image("1"), "its registry failed, with status 503"),
        (registry(Gate::BadToken).await.image("1"), "what its registry sent is not an image"),
        (
            registry(Gate::Open).await.image("2"),
            "its registry refused\n  with no credentials, there is no such image",
        ),
        ("${IMAGE}".to_owned(), "that is not the name of an image"),
    ];
    let manifest = list(&Vec::from_iter(cases.iter().map(|(image, _)| deployment(image))));
    let ran = Machine::new().await.inject(&manifest).await;
    for (image, cause) in cases {
        ran.fails_with(&format!("{image}: {cause}"));
    }
}

#[tokio::test]
async fn what_is_too_large_or_not_as_its_digest_says_is_refused() {
    let registry = registry(Gate::Open).await;
    let config =
        |cmd: &str| json!({"os": "linux", "architecture": "amd64", "config": {"Cmd": [cmd]}});
    registry.push_config("config", &json!({"padding": "x".repeat(5 << 20)}));
    registry.push_config("command", &config(&"x".repeat(40 << 10)));
    registry.push_manifest("manifest", &json!("x".repeat(5 << 20)));
    push_index(&registry, "index", &[("linux/amd64", "/web"); 17]);
    for (tag, served) in [("longer", "much longer"), ("forged", "forgeD")] {
        registry.push_config(tag, &config(tag));
        registry.put(format!("/v2/web/blobs/{}", digest(&config(tag))), &config(served));
    }
    let too_large = ["config", "command", "manifest", "index", "longer"];
    let tags = too_large.iter().chain(&["forged"]);
    let manifest = list(&Vec::from_iter(tags.map(|tag| deployment(&registry.image(tag)))));
    let ran = Machine::new().await.inject(&manifest).await;
    for tag in too_large {
        ran.fails_with(&format!(":{tag}: its manifest or config is too large"));
    }
    ran.fails_with(":forged: what its registry sent does not match its digest");
}

#[tokio::test]
async fn an_index_whose_linux_platforms_agree_is_recorded_with_their_digests() {
    let registry = Server::start(Gate::Open).await;
    let platforms = [
        ("linux/amd64", "/web"),
        ("linux/arm64", "/web"),
        ("linux/s390x", "/other"),
        ("windows/amd64", "web.exe"),
    ];
    let index = push_index(&registry, "1", &platforms);
    let injected = Machine::new().await.inject(&deployment(&registry.image("1"))).await.json();
    let config = borough_manifest::command_sources(&injected).remove(0).config;
    assert_eq!(config.entrypoint, ["/web"]);
    assert_eq!(config.digest, digest(&index));
    assert_eq!(
        json!(config.platform_digests),
        json!([index["manifests"][0]["digest"], index["manifests"][1]["digest"]])
    );
}

#[tokio::test]
async fn the_pods_architecture_picks_the_platform_and_none_or_two_are_refused() {
    let machine = Machine::new().await;
    let registry = registry(Gate::Open).await;
    push_index(&registry, "both", &[("linux/amd64", "/amd"), ("linux/arm64", "/arm")]);
    registry.push("windows", "windows/amd64", "web.exe");
    let on = |tag, architecture| {
        with(
            deployment(&registry.image(tag)),
            "nodeSelector",
            json!({"kubernetes.io/arch": architecture}),
        )
    };
    assert_eq!(machine.entrypoint(&on("both", "arm64")).await, "/arm");
    for (web, cause) in [
        (deployment(&registry.image("both")), "one command on amd64 and another on arm64"),
        (on("both", "riscv64"), "not built for linux/riscv64"),
        (on("1", "arm64"), "not built for linux/arm64"),
        (deployment(&registry.image("windows")), "not built for Linux"),
    ] {
        machine.inject(&web).await.fails_with(cause);
    }
}

/// macOS verifies certificates by its keychain.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_registry_with_a_private_ca_is_trusted_only_by_ssl_cert_file() {
    let machine = Machine::new().await;
    let (registry, certificate) = Server::start_with_tls().await;
    registry.push("1", "linux/amd64", "/web");
    let web = deployment(&registry.image("1"));
    machine.inject(&web).await.fails_with("certificate is not trusted");
    machine.write("roots.pem", &certificate);
    assert_eq!(machine.entrypoint(&web).await, "/web");
}

#[tokio::test]
async fn plain_http_to_this_machine_does_not_go_through_the_users_proxy() {
    let mut machine = Machine::new().await;
    let registry = registry(Gate::Open).await;
    let proxy = Server::start(Gate::Broken).await;
    machine.variables.push(("HTTP_PROXY", format!("http://{}", proxy.address)));
    assert_eq!(machine.entrypoint(&deployment(&registry.image("1"))).await, "/web");
    assert_eq!(proxy.asked("/v2/"), 0);
}

#[tokio::test]
async fn offline_and_preload_ask_no_registry() {
    let machine = Machine::new().await;
    let registry = registry(Gate::Open).await;
    let web = deployment(&registry.image("1"));
    let offline = machine.run("inject --offline --image b:1 --no-proxy-variables -", &web).await;
    assert!(offline.err.contains("container web has no command"), "{}", offline.err);
    machine.cluster.put_list("apps", "deployments", &[offline.json()]);
    let updated = machine.run("update --plane shop/main --offline", &Value::Null).await;
    assert!(updated.err.contains("container web has no command"), "{}", updated.err);
    machine.run("inject --plane shop/main --takeover preload -", &web).await.ok();
    assert_eq!(registry.asked("/"), 0);
}

#[tokio::test]
async fn every_way_to_inject_gives_the_same_command() {
    let machine = Machine::new().await;
    let registry = registry(Gate::Open).await;
    let web = deployment(&registry.image("1"));
    let expected = machine.inject(&web).await.json();

    let function = json!({"kind": "ResourceList", "items": [web], "functionConfig": {"spec": {"plane": "shop/main"}}});
    assert_eq!(machine.run("kustomize", &function).await.json()["items"][0], expected);

    let mut patch =
        machine.run("inject --plane shop/main --patch -o json -", &web).await.json()["items"][0]
            .take();
    patch.pointer_mut(WEB).unwrap()["image"] = json!(registry.image("1"));
    assert_eq!(patch, expected);

    let offline = machine.run("inject --offline --image b:1 -", &web).await.json();
    machine.cluster.put_list("apps", "deployments", &[offline]);
    let updated = machine.run("update --plane shop/main -o json", &Value::Null).await.json();
    assert_eq!(updated["items"][0], expected);
}

#[tokio::test]
async fn a_moved_tag_is_read_again_by_inject_and_by_update() {
    let machine = Machine::new().await;
    let registry = registry(Gate::Open).await;
    let injected = machine.inject(&deployment(&registry.image("1"))).await.json();
    machine.cluster.put_list("apps", "deployments", std::slice::from_ref(&injected));
    let update =
        async || machine.run("update --plane shop/main -o json", &Value::Null).await.json();
    assert_eq!(update().await["items"], json!([]));

    registry.push("1", "linux/amd64", "/new");
    assert_eq!(machine.entrypoint(&injected).await, "/new");
    assert_eq!(update().await["items"][0].pointer(WEB).unwrap()["command"][1], "/new");
}

/// Its plane names the pull Secret `registry`.
async fn machine_with_private_plane() -> Machine {
    let machine = Machine::new().await;
    machine.cluster.publish(&["registry"]);
    machine
}

fn with_command() -> Value {
    let mut manifest = deployment("web:1");
    manifest.pointer_mut(WEB).unwrap()["command"] = json!(["web"]);
    manifest
}

#[tokio::test]
async fn the_planes_pull_secret_is_passed_on_for_its_registry_unless_a_flag_names_another() {
    let machine = machine_with_private_plane().await;
    for (flags, expected) in [
        ("", json!([{"name": "registry"}])),
        (" --image example.test/other:2", json!([{"name": "registry"}])),
        (" --image mirror.test/borough:1", Value::Null),
        (" --image-pull-secret own", json!([{"name": "own"}])),
    ] {
        let injected =
            machine.run(&format!("inject --plane shop/main -{flags}"), &with_command()).await;
        assert_eq!(
            injected.json()["spec"]["template"]["spec"]["imagePullSecrets"],
            expected,
            "{flags}"
        );
    }
}

#[tokio::test]
async fn a_pull_secret_that_is_neither_in_the_namespace_nor_in_the_manifest_gets_a_warning() {
    let machine = machine_with_private_plane().await;
    let warns = async |manifest| {
        machine.inject(&manifest).await.err.contains("lacks the pull Secret registry")
    };
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "registry"}});
    assert!(warns(with_command()).await);
    assert!(!warns(list(&[with_command(), secret.clone()])).await);
    machine.cluster.store(secret);
    assert!(!warns(with_command()).await);
}
