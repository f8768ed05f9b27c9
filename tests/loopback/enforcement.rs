//! An enforcing Policy is in force, or everything says that it is not.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
};

use anyhow::ensure;
use borough_api::v1::{
    CaptureReport, Coverage, Hello, PortCoverage, ReportRequest, ReportResponse,
    document_status::State, port_coverage, report_request::Message,
    report_service_client::ReportServiceClient,
};
use borough_config::{Capabilities, Capability, keys, ports};
use borough_demo::sandbox::{Pod, PodSpec, eventually};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

use crate::{
    cli::{Ran, run, run_in},
    mesh::*,
    policy::{document, put},
};

const NOBODY_MAY_CALL: &str = "{selector: {app: api}}";
const UNDECLARED_PORT: u32 = 2380;

/// A home folder in which `--demo` finds a test's own cluster.
pub struct Cli {
    home: TempDir,
    _lock: File,
}

impl Cli {
    pub fn of(mesh: &Mesh) -> Self {
        let home = tempfile::tempdir().unwrap();
        let demo = home.path().join(".cache/borough/demo");
        fs::create_dir_all(&demo).unwrap();
        symlink(mesh.dir.path(), demo.join("borough-demo-cluster")).unwrap();
        let lock = File::create(demo.join("borough-demo.lock")).unwrap();
        lock.lock().unwrap();
        Self { home, _lock: lock }
    }

    pub fn home(&self) -> &std::path::Path {
        self.home.path()
    }

    /// The test's own connections are served meanwhile.
    pub async fn run(&self, line: &str) -> Ran {
        let home = self.home.path().to_owned();
        let line = format!("{line} --demo");
        tokio::task::spawn_blocking(move || run_in(&home, &line, "")).await.unwrap()
    }

    /// What `check` gives as failures, one on each line.
    pub async fn failures(&self) -> String {
        let ran = self.run("check -o json").await;
        let report: Value = serde_json::from_str(&ran.out).unwrap();
        let failed =
            report["checks"].as_array().unwrap().iter().filter(|it| it["status"] == "failed");
        let failures: String =
            failed.map(|it| format!("{} {}\n", it["detail"], it["remedy"])).collect();
        assert_eq!(ran.code, i32::from(!failures.is_empty()));
        failures
    }
}

/// The test reports in the place of a pod's proxy.
pub struct Reporter {
    requests: mpsc::UnboundedSender<ReportRequest>,
    _replies: Streaming<ReportResponse>,
}

impl Reporter {
    async fn connect(mesh: &Mesh, pod: &Pod) -> Self {
        Self::connect_with(mesh, pod, Capabilities::all()).await
    }

    pub async fn connect_with(mesh: &Mesh, pod: &Pod, capabilities: Capabilities) -> Self {
        let channel = mesh.channel(&mesh.keyring_of(pod).await, ports::CONTROL);
        let (requests, stream) = mpsc::unbounded_channel();
        let replies =
            ReportServiceClient::new(channel).report(UnboundedReceiverStream::new(stream)).await;
        let reporter = Self { requests, _replies: replies.unwrap().into_inner() };
        let version = borough_config::VERSION.into();
        let capabilities = capabilities.names();
        reporter.send(Message::Hello(Hello { version, instance: 1, capabilities }));
        reporter
    }

    pub fn report(&self, coverage: Coverage) {
        self.send(Message::Capture(CaptureReport {
            coverage: Some(coverage),
            ..Default::default()
        }));
    }

    fn send(&self, message: Message) {
        self.requests.send(ReportRequest { message: Some(message) }).unwrap();
    }
}

fn coverage(undeclared: port_coverage::State) -> Coverage {
    let ports = [(UNDECLARED_PORT, undeclared), (APP_PORT.into(), port_coverage::State::TakenOver)];
    let ports =
        ports.map(|(port, state)| PortCoverage { port, state: state.into(), is_meshed: true });
    Coverage { mode: "launcher".into(), ports: ports.into(), ..Default::default() }
}

fn with_open_port() -> Coverage {
    Coverage { unlaunched: vec!["etcd".into()], ..coverage(port_coverage::State::Open) }
}

async fn enforced_with_reporter() -> (Mesh, Reporter) {
    let mut mesh = Mesh::lay_out(|_, _, _| ());
    put(&mesh, NOBODY_MAY_CALL);
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
    let reporter = Reporter::connect(&mesh, &mesh.api).await;
    document_status(&mesh.sandbox, "api", "Enforcing").await;
    (mesh, reporter)
}

/// Returns all the object's Events, once one has these words.
pub async fn await_event(mesh: &Mesh, object: &str, words: &str) -> String {
    let file = mesh.sandbox.folder.events_file(&mesh.api.namespace, object);
    let events = eventually(async || {
        let events = fs::read_to_string(&file)?;
        ensure!(events.contains(words), "{events}");
        Ok(events)
    });
    events.await.unwrap()
}

#[tokio::test]
async fn an_open_port_puts_a_policy_out_of_force_until_it_is_covered() {
    let (mesh, reporter) = enforced_with_reporter().await;
    let cli = Cli::of(&mesh);
    reporter.report(with_open_port());

    let status = document_status(&mesh.sandbox, "api", "NotInForce").await;
    assert_eq!(status.state(), State::NotInForce);
    assert!(status.detail.contains("port 2380 open"), "{status:?}");
    await_event(&mesh, "borough.policy.api", "Warning NotInForce it is not in force").await;
    let failures = cli.failures().await;
    assert!(failures.contains("Policy api: it is not in force"), "{failures}");
    assert!(failures.contains("give container etcd a `command`"), "{failures}");

    reporter.report(coverage(port_coverage::State::TakenOver));
    document_status(&mesh.sandbox, "api", "Enforcing").await;
    cli.run("check --wait 60s").await.ok();
}

#[tokio::test]
async fn a_policy_that_needs_a_newer_proxy_says_so_until_that_is_updated() {
    let (mesh, _reporter) = enforced_with_reporter().await;
    let cli = Cli::of(&mesh);
    let allow = "allow: [{from: [{serviceAccount: web}], routes: [{path: /a}]}]";
    let explain = "policy explain deploy/web deploy/api --path /a";
    let without_routes = Capabilities::from_iter([Capability::CompiledPolicy]);
    let _older = Reporter::connect_with(&mesh, &mesh.api, without_routes).await;
    put(&mesh, &format!("{{selector: {{app: api}}, {allow}}}"));

    let status = document_status(&mesh.sandbox, "api", "NeedsNewerProxy").await;
    assert_eq!(status.state(), State::Pending);
    await_event(&mesh, "borough.policy.api", "Warning NeedsNewerProxy").await;
    let report: Value = serde_json::from_str(&cli.run("check -o json").await.out).unwrap();
    let said = format!("it needs a newer proxy, with policy.routes, in {}", mesh.api.name);
    let mut checks = report["checks"].as_array().unwrap().iter();
    let finding = checks.find(|check| check["detail"].to_string().contains(&said)).unwrap();
    assert_eq!(finding["status"], "warning");
    assert!(finding["remedy"].to_string().contains("borough update -n shop"), "{finding}");
    assert_eq!(cli.run(explain).await.code, 1);

    let _updated = Reporter::connect(&mesh, &mesh.api).await;
    document_status(&mesh.sandbox, "api", "Enforcing").await;
    cli.run(explain).await.ok();
}

#[tokio::test]
async fn a_policy_in_audit_mode_needs_a_newer_proxy_only_for_rules_that_it_cannot_apply() {
    let (mesh, _reporter) = enforced_with_reporter().await;
    let without_routes = Capabilities::from_iter([Capability::CompiledPolicy]);
    let _older = Reporter::connect_with(&mesh, &mesh.api, without_routes).await;
    for (routes, reason) in [(", routes: [{path: /a}]", "NeedsNewerProxy"), ("", "Auditing")] {
        let rule = format!("{{from: [{{serviceAccount: web}}]{routes}}}");
        put(&mesh, &format!("{{selector: {{app: api}}, mode: audit, allow: [{rule}]}}"));
        document_status(&mesh.sandbox, "api", reason).await;
    }
}

#[tokio::test]
async fn explain_refuses_nobody_at_an_open_port() {
    let (mesh, reporter) = enforced_with_reporter().await;
    let cli = Cli::of(&mesh);
    reporter.report(with_open_port());
    document_status(&mesh.sandbox, "api", "NotInForce").await;

    for caller in ["deploy/web", "192.0.2.1"] {
        let said = cli.run(&format!("policy explain {caller} deploy/api --port 2380")).await.ok();
        assert!(said.contains("not in force") && said.contains("`command`"), "{said}");
        assert!(!said.to_lowercase().contains("refused"), "{said}");
    }
    let every_port = cli.run("policy explain 192.0.2.1 deploy/api -o json").await;
    let report: Value = serde_json::from_str(&every_port.out).unwrap();
    let answers = report["answers"].as_array().unwrap().iter();
    assert_eq!(
        Value::from_iter(answers.map(|it| json!([
            it["port"],
            it["allowed"],
            it["reason"],
            it["notInForce"]
        ]))),
        json!([[2380, true, "not-in-force", true], [APP_PORT, false, "caller", false]])
    );
    assert_eq!(report["notInForce"][0]["pod"], mesh.api.name);
    assert_eq!(every_port.code, 1);
}

#[tokio::test]
async fn a_port_counts_as_open_while_its_proxy_is_away() {
    let (mesh, reporter) = enforced_with_reporter().await;
    reporter.report(with_open_port());
    document_status(&mesh.sandbox, "api", "NotInForce").await;
    drop(reporter);
    let health = eventually(async || {
        let health = mesh.admin().health().await?;
        ensure!(health.proxies.iter().any(|it| it.pod == mesh.api.name && !it.connected));
        Ok(health)
    });
    assert_eq!(health.await.unwrap().documents[0].state(), State::NotInForce);
}

#[tokio::test]
async fn a_pod_that_is_kept_from_becoming_ready_gets_one_event_with_the_port_and_the_fix() {
    let (mesh, reporter) = enforced_with_reporter().await;
    let held = Coverage { holds_readiness: true, ..with_open_port() };
    reporter.report(held.clone());
    let events = await_event(&mesh, &mesh.api.name, "Warning PortOpen").await;
    assert!(events.contains("port 2380") && events.contains("`borough inject`"), "{events}");

    reporter.report(held.clone());
    reporter.report(Coverage { trouble: "the node refuses the filter".into(), ..held });
    let events = await_event(&mesh, &mesh.api.name, "the node refuses the filter").await;
    assert_eq!(events.lines().count(), 2, "{events}");
}

#[tokio::test]
async fn a_large_rollout_that_is_held_gets_only_so_many_events() {
    let mut mesh = Mesh::lay_out(|_, _, _| ());
    let pods =
        Vec::from_iter((0..13).map(|_| mesh.sandbox.add_pod(mesh.api.spec.clone()).unwrap()));
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    let mut reporters = Vec::new();
    for pod in &pods {
        let reporter = Reporter::connect(&mesh, pod).await;
        reporter.report(Coverage { holds_readiness: true, ..with_open_port() });
        reporters.push(reporter);
    }
    let with_events = || {
        let files =
            pods.iter().map(|pod| mesh.sandbox.folder.events_file(&pod.namespace, &pod.name));
        files.filter(|file| file.exists()).count()
    };
    let burst = eventually(async || {
        ensure!(with_events() >= 10);
        Ok(())
    });
    burst.await.unwrap();
    // Two later Events show that the plane has had the time to record the others.
    for (spec, reason) in [(NOBODY_MAY_CALL, "NotInForce"), ("{selector: {app: x}}", "NoPods")] {
        put(&mesh, spec);
        await_event(&mesh, "borough.policy.api", reason).await;
    }
    assert!(with_events() < pods.len());
}

#[tokio::test]
async fn a_pod_with_no_proxy_fails_an_enforcing_policy_and_warns_of_one_in_audit() {
    let mut mesh = Mesh::start().await;
    let cli = Cli::of(&mesh);
    let bare = mesh.sandbox.add_pod(PodSpec { meshed: false, ..mesh.api.spec.clone() }).unwrap();
    put(&mesh, NOBODY_MAY_CALL);
    document_status(&mesh.sandbox, "api", "NotInForce").await;
    let failures = cli.failures().await;
    assert!(failures.contains(&format!("not in force: {} has no proxy", bare.name)), "{failures}");
    let said = cli.run(&format!("policy explain deploy/web pod/{}", bare.name)).await.ok();
    assert!(said.contains("not in force") && said.contains("`borough inject`"), "{said}");

    put(&mesh, "{selector: {app: api}, mode: audit}");
    document_status(&mesh.sandbox, "api", "NotMeshed").await;
    cli.run("check --wait 60s").await.ok();
}

#[tokio::test]
async fn an_enforcing_policy_that_selects_no_pod_is_said_not_to_be_in_force() {
    let mesh = Mesh::start().await;
    let cli = Cli::of(&mesh);
    put(&mesh, "{selector: {app: apii}}");
    let status = document_status(&mesh.sandbox, "api", "NoPods").await;
    assert!(status.detail.contains("not in force"), "{status:?}");
    for line in ["check --wait 60s", "policy explain deploy/web deploy/api"] {
        let said = cli.run(line).await.ok();
        assert!(said.contains("Policy api: it is not in force: it selects no pod"), "{said}");
    }
}

#[test]
fn render_closes_an_enforcing_policys_pods_that_have_no_proxy() {
    let policy = document(NOBODY_MAY_CALL).replace("name: api", "name: api, labels: {team: a}");
    let ran = run("render -n lab -o json -", &policy);
    assert!(ran.err.contains("borough.unmeshed.api") && ran.err.contains("--no-network-policy"));
    let lacks =
        [keys::PLANE_NAME, keys::ROLE].map(|key| json!({"key": key, "operator": "DoesNotExist"}));
    assert_eq!(
        ran.json()["items"][1],
        json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": {"name": "borough.unmeshed.api", "namespace": "lab", "labels": {"team": "a"}},
            "spec": {
                "podSelector": {"matchLabels": {"app": "api"}, "matchExpressions": lacks},
                "policyTypes": ["Ingress"],
            },
        })
    );
    let rendered = run("render -n lab -", &policy).ok();
    assert_eq!(run("render -", &rendered).ok(), rendered);
}

#[test]
fn render_prints_no_network_policy_in_audit_or_when_told_not_to() {
    for (line, spec) in [
        ("render -n lab -o json -", "{selector: {}, mode: audit}"),
        ("render -n lab -o json --no-network-policy -", NOBODY_MAY_CALL),
    ] {
        let ran = run(line, &document(spec));
        assert_eq!(ran.err, "");
        assert_eq!(ran.json()["items"].as_array().unwrap().len(), 1);
    }
}
