//! The CLI's login by a plugin, and its rights, against an API server that is a mock.

use std::{
    convert::Infallible,
    fs,
    path::Path,
    process::{Command, Stdio},
    sync::{Arc, Mutex},
};

use anyhow::ensure;
use borough_demo::sandbox::eventually;
use bytes::Bytes;
use http::{Request, Response, header::AUTHORIZATION};
use http_body_util::Full;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{net::TcpListener, task::spawn_blocking};

use crate::cli::{Ran, run_in};

const LIST: &str =
    "{apiVersion: borough.mesh/v1, kind: Fleet, spec: {planes: [{context: c, plane: shop/main}]}}";
/// It never returns, and has a child that does not either. Neither keeps the CLI's standard error,
/// or reading that to its end would wait for them.
const HANGING: &str =
    "exec 2> /dev/null; /bin/sleep 100 & echo $$ $! > pids.new; /bin/mv pids.new pids; wait";

/// A user's machine, whose kubeconfig has a plugin that runs a script.
struct Machine {
    home: TempDir,
    /// The `Authorization` of each request.
    sent: Arc<Mutex<Vec<String>>>,
}

impl Machine {
    async fn with_plugin(script: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let plugin = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "/bin/sh", "args": ["-c", script], "interactiveMode": "Never"});
        let kubeconfig = json!({
            "current-context": "c",
            "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
            "users": [{"name": "c", "user": {"exec": plugin}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c", "namespace": "shop"}}],
        });
        let machine = Self { home: TempDir::new().unwrap(), sent: Arc::default() };
        fs::write(machine.home.path().join("config"), kubeconfig.to_string()).unwrap();
        fs::write(machine.home.path().join("list"), LIST).unwrap();

        let sent = machine.sent.clone();
        let service = service_fn(move |request: Request<_>| {
            let login = request.headers()[AUTHORIZATION].to_str().unwrap();
            sent.lock().unwrap().push(login.to_owned());
            let (status, body) = answer(request.uri().path());
            let response =
                Response::builder().status(status).body(Full::<Bytes>::from(body.to_string()));
            std::future::ready(Ok::<_, Infallible>(response.unwrap()))
        });
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(
                    http1::Builder::new().serve_connection(TokioIo::new(stream), service.clone()),
                );
            }
        });
        machine
    }

    async fn run(&self, line: &str) -> Ran {
        let home = self.home.path().to_owned();
        let line = format!("{line} --kubeconfig config");
        spawn_blocking(move || run_in(&home, &line, "")).await.unwrap()
    }

    /// Waits until [`HANGING`] has started, and returns its processes.
    async fn plugin_processes(&self) -> Vec<String> {
        let pids = eventually(async || Ok(fs::read_to_string(self.home.path().join("pids"))?));
        pids.await.unwrap().split_whitespace().map(str::to_owned).collect()
    }

    async fn await_plugins_end(&self) {
        for pid in self.plugin_processes().await {
            let ended = eventually(async || {
                // A process that nobody has waited for yet has no program.
                ensure!(Path::new(&format!("/proc/{pid}/exe")).read_link().is_err(), "{pid} runs");
                Ok(())
            });
            ended.await.unwrap();
        }
    }
}

/// As a cluster whose rights come from an authorizer other than RBAC, as EKS's access policies do.
fn answer(path: &str) -> (u16, Value) {
    let failure = |code, reason, message| {
        (code, json!({"status": "Failure", "code": code, "reason": reason, "message": message}))
    };
    match path.rsplit('/').next().unwrap() {
        "version" => (200, json!({"major": "1", "minor": "34+", "gitVersion": "v1.34.0"})),
        "selfsubjectaccessreviews" => (201, json!({"metadata": {}, "status": {"allowed": true}})),
        "roles" => {
            failure(403, "Forbidden", "attempting to grant RBAC permissions not currently held")
        }
        _ => failure(404, "NotFound", "not found"),
    }
}

/// Its tokens are numbered by its runs.
fn counting(expiry: &str) -> String {
    format!(
        "echo >> runs; echo \"status: {{token: t$(/usr/bin/wc -l < runs), expirationTimestamp: '{expiry}'}}\""
    )
}

#[tokio::test]
async fn a_plugin_runs_once_while_its_credential_lasts() {
    let machine = Machine::with_plugin(&counting("2999-01-01T00:00:00Z")).await;
    machine.run("check --plane shop/main").await;
    let sent = machine.sent.lock().unwrap();
    assert!(sent.len() > 1 && sent.iter().all(|login| login == "Bearer t1"), "{sent:?}");
}

#[tokio::test]
async fn a_plugin_runs_again_once_its_credential_has_expired() {
    let machine = Machine::with_plugin(&counting("2000-01-01T00:00:00Z")).await;
    machine.run("check --plane shop/main").await;
    assert_eq!(machine.sent.lock().unwrap()[..2], ["Bearer t2", "Bearer t3"]);
}

#[tokio::test]
async fn what_a_plugin_that_reads_no_input_tells_its_user_is_shown() {
    let machine = Machine::with_plugin("echo 'Enter the code ABCD' >&2; exit 1").await;
    let ran = machine.run("check --plane shop/main").await;
    assert!(ran.err.contains("Enter the code ABCD"), "{}{}", ran.out, ran.err);
}

#[tokio::test]
async fn fleet_leaves_no_process_of_a_plugin_that_never_returns() {
    let machine = Machine::with_plugin(HANGING).await;
    let ran = machine.run("fleet -f list --timeout 2s").await;
    assert!(ran.code == 3 && ran.out.contains("did not finish"), "{}{}", ran.out, ran.err);
    machine.await_plugins_end().await;
}

#[tokio::test]
async fn fleet_ends_its_plugins_when_it_is_terminated() {
    let machine = Machine::with_plugin(HANGING).await;
    let mut fleet = Command::new(env!("CARGO_BIN_EXE_borough"));
    fleet.args(["fleet", "-f", "list", "--timeout", "1m", "--kubeconfig", "config"]);
    fleet.env_clear().current_dir(machine.home.path()).stdin(Stdio::null());
    let mut fleet = fleet.spawn().unwrap();
    machine.plugin_processes().await;
    let kill = format!("kill {}", fleet.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    assert_eq!(fleet.wait().unwrap().code(), Some(3));
    machine.await_plugins_end().await;
}

#[tokio::test]
async fn rights_that_pass_every_review_and_cannot_be_granted_fail_the_check() {
    let machine = Machine::with_plugin("echo 'status: {token: t}'").await;
    let ran = machine.run("check --pre --plane shop/main").await;
    assert_eq!(ran.code, 1, "{}{}", ran.out, ran.err);
    for words in ["do not come from RBAC", "RoleBinding to the ClusterRole `admin`"] {
        assert!(ran.out.contains(words), "{}{}", ran.out, ran.err);
    }
}
