//! What the plane and the CLI make of an Egress. The test stands in for the proxy.

use borough_api::v1::{
    CompiledEgress, CompiledEgressRule, Coverage, WatchRequest, WatchResponse,
    discovery_service_client::DiscoveryServiceClient, document_status::State,
};
use borough_config::{Capabilities, Capability, Right, keys, ports};
use borough_demo::sandbox::{Pod, PodSpec};
use serde_json::{Value, json};
use tonic::Streaming;

use crate::{
    cli::{run, run_in},
    enforcement::{Cli, Reporter, await_event},
    mesh::*,
};

const LISTED: &str = "{selector: {app: web}, allow: [{hosts: ['*.example.com'], ports: [443]}, {networks: [192.0.2.0/24]}]}";
const TOO_WIDE: &str = "{selector: {app: web}, allow: [{hosts: ['*']}]}";
const UNLISTED_CALL: &str = "egress explain deploy/web evil.test:443";

fn document(name: &str, spec: &str) -> String {
    format!(
        "{{apiVersion: borough.mesh/v1, kind: Egress, metadata: {{name: {name}}}, spec: {spec}}}"
    )
}

fn put(mesh: &Mesh, name: &str, spec: &str) {
    let metadata = json!({"name": format!("borough.egress.{name}"), "namespace": "shop", "labels": {keys::DOCUMENT: "egress"}});
    let config_map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"document.yaml": document(name, spec)}});
    mesh.sandbox.apply(&format!("egress-{name}"), vec![config_map]).unwrap();
}

/// A plane with the Egress `web`, and no proxy.
async fn start(spec: &str, reason: &str) -> Mesh {
    let mut mesh = Mesh::lay_out(|_, _, _| ());
    put(&mesh, "web", spec);
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    document_status(&mesh.sandbox, "web", reason).await;
    mesh
}

async fn watch(mesh: &Mesh, pod: &Pod) -> Streaming<WatchResponse> {
    let channel = mesh.channel(&mesh.keyring_of(pod).await, ports::CONTROL);
    let request = WatchRequest { capabilities: Capabilities::all().names(), ..Default::default() };
    DiscoveryServiceClient::new(channel).watch(request).await.unwrap().into_inner()
}

/// The first Egress documents that the stream brings and that differ from `earlier`.
async fn next_sent(
    stream: &mut Streaming<WatchResponse>,
    earlier: Option<&[CompiledEgress]>,
) -> Vec<CompiledEgress> {
    loop {
        let Some(pod) = soon(stream.message()).await.unwrap().unwrap().pod else { continue };
        assert_eq!(pod.policy.is_some(), pod.egress.is_some());
        if let Some(egress) = pod.egress.filter(|egress| Some(&egress.documents[..]) != earlier) {
            return egress.documents;
        }
    }
}

/// The one answer, after a look at the exit status.
async fn answer(cli: &Cli, line: &str) -> Value {
    let ran = cli.run(&format!("{line} -o json")).await;
    let mut report: Value = serde_json::from_str(&ran.out).expect(&ran.err);
    assert_eq!(ran.code, i32::from(report["allowed"] == false));
    report["answers"][0].take()
}

#[test]
fn an_egress_is_rendered_with_no_cluster() {
    let rendered =
        run("render -n lab -o json -", include_str!("../../examples/egress.yaml")).json();
    let [config_map] = &rendered["items"].as_array().unwrap()[..] else { panic!("{rendered}") };
    assert_eq!(config_map["metadata"]["name"], "borough.egress.web");
    assert_eq!(config_map["metadata"]["namespace"], "lab");
    run("validate -", &config_map.to_string()).ok();
}

#[test]
fn an_egress_for_every_host_is_not_rendered() {
    run("render -n lab -", &document("web", TOO_WIDE))
        .fails_with("spec.allow[0].hosts[0]: \"*\" is not a valid host");
}

#[tokio::test]
async fn a_proxy_is_sent_the_egress_of_its_own_pod_until_that_is_deleted() {
    let mesh = start(LISTED, "Enforcing").await;
    assert_eq!(next_sent(&mut watch(&mesh, &mesh.api).await, None).await, []);

    let mut stream = watch(&mesh, &mesh.web).await;
    let sent = next_sent(&mut stream, None).await;
    let allow = vec![
        CompiledEgressRule {
            hosts: vec!["*.example.com".into()],
            ports: vec![443],
            ..Default::default()
        },
        CompiledEgressRule { networks: vec!["192.0.2.0/24".into()], ..Default::default() },
    ];
    assert_eq!(sent, [CompiledEgress { name: "web".into(), allow, ..Default::default() }]);

    mesh.sandbox.delete("egress-web").unwrap();
    assert_eq!(next_sent(&mut stream, Some(&sent)).await, []);
}

#[tokio::test]
async fn a_rejected_edit_of_an_egress_leaves_the_last_valid_version_in_force() {
    let mesh = start(LISTED, "Enforcing").await;
    put(&mesh, "web", TOO_WIDE);
    let status = document_status(&mesh.sandbox, "web", "Rejected").await;
    assert!(status.remedy.contains("last valid version stays"), "{status:?}");
    let sent = next_sent(&mut watch(&mesh, &mesh.web).await, None).await;
    assert_eq!(sent[0].allow[0].hosts, ["*.example.com"]);
}

#[tokio::test]
async fn an_egress_that_was_never_valid_allows_its_pods_nothing() {
    let mesh = start(&TOO_WIDE.replace("allow:", "mode: audit, allow:"), "Rejected").await;
    let sent = next_sent(&mut watch(&mesh, &mesh.web).await, None).await;
    assert_eq!(
        sent,
        [CompiledEgress { name: "web".into(), is_broken: true, ..Default::default() }]
    );

    let cli = Cli::of(&mesh);
    assert_eq!(answer(&cli, UNLISTED_CALL).await["reason"], "broken-egress");
    assert!(cli.failures().await.contains("Egress web is rejected"));
    cli.run("egress network-policy").await.fails_with("the Egress web is invalid");
}

#[tokio::test]
async fn egress_explain_names_the_rule_or_the_reason() {
    let mesh = start(LISTED, "Enforcing").await;
    let cli = Cli::of(&mesh);
    for (call, expected) in [
        ("deploy/web a.example.com:443", json!([true, 0, null])),
        ("deploy/web a.example.com:80", json!([false, null, "egress-port"])),
        ("deploy/web 192.0.2.7:22", json!([true, 1, null])),
        ("deploy/web 203.0.113.1:443", json!([false, null, "egress-host"])),
        ("deploy/web db.test:22", json!([false, null, "egress-host"])),
        ("deploy/web db.test:22 --resolves-to 192.0.2.7", json!([true, 1, null])),
        ("deploy/web api.shop.svc:80", json!([true, null, null])),
        ("deploy/web api.pay.east.borough:80", json!([true, null, null])),
        ("deploy/web db.other.svc.cluster.local:80", json!([false, null, "egress-host"])),
        ("deploy/web api.shop.test:80", json!([false, null, "egress-host"])),
        ("deploy/api evil.test:443", json!([true, null, null])),
    ] {
        let answer = answer(&cli, &format!("egress explain {call}")).await;
        assert_eq!(
            json!([answer["allowed"], answer["rule"], answer["reason"]]),
            expected,
            "{call}"
        );
    }
    let said = cli.run(UNLISTED_CALL).await.out;
    assert!(
        said.starts_with("REFUSED  no rule lists the host or its address (Egress web)"),
        "{said}"
    );
    cli.run("egress explain deploy/gone a.test:1").await.fails_with("has no pod");
    cli.run("egress explain bank/deploy/web a.test:1").await.fails_with("with -n");
    cli.run("egress explain deploy/web 192.0.2.7:1 --resolves-to ::1")
        .await
        .fails_with("host name");
}

#[tokio::test]
async fn an_egress_in_audit_refuses_nothing_and_counts_for_nothing_beside_an_enforcing_one() {
    let mesh = start("{selector: {app: web}, mode: audit}", "Auditing").await;
    let cli = Cli::of(&mesh);
    let said = cli.run(UNLISTED_CALL).await.ok();
    assert!(said.starts_with("allowed  but enforcing would refuse it"), "{said}");
    cli.run("egress network-policy").await.fails_with("there is no enforcing Egress");

    put(&mesh, "all", "{selector: {}}");
    document_status(&mesh.sandbox, "web", "Overlaps").await;
    assert_eq!(answer(&cli, UNLISTED_CALL).await["allowed"], false);
}

#[tokio::test]
async fn an_egress_is_not_in_force_at_a_proxy_that_is_too_old() {
    let mesh = start(LISTED, "Enforcing").await;
    let cli = Cli::of(&mesh);
    let older = Capabilities::all().without(Capabilities::from_iter([Capability::Egress]));
    let _older = Reporter::connect_with(&mesh, &mesh.web, older).await;

    let status = document_status(&mesh.sandbox, "web", "NeedsNewerProxy").await;
    assert_eq!(status.state(), State::NotInForce);
    await_event(&mesh, "borough.egress.web", "Warning NeedsNewerProxy").await;
    let failures = cli.failures().await;
    assert!(failures.contains(&format!("{} needs a newer proxy", mesh.web.name)), "{failures}");
    let answer = answer(&cli, UNLISTED_CALL).await;
    assert_eq!(json!([answer["allowed"], answer["reason"]]), json!([true, "not-in-force"]));
}

#[tokio::test]
async fn an_egress_is_not_in_force_where_no_launcher_sees_the_dials() {
    let mesh = start(LISTED, "Enforcing").await;
    let cli = Cli::of(&mesh);
    let reporter = Reporter::connect_with(&mesh, &mesh.web, Capabilities::all()).await;
    let coverage = |mode: &str, unlaunched: &[&str]| Coverage {
        mode: mode.into(),
        unlaunched: unlaunched.iter().map(ToString::to_string).collect(),
        ..Default::default()
    };
    for (gap, cause, is_let_out, mended) in [
        (coverage("off", &[]), "has takeover off", true, "nftables"),
        (coverage("launcher", &["job"]), "runs no launcher in container job", false, "launcher"),
    ] {
        reporter.report(gap);
        let status = document_status(&mesh.sandbox, "web", "NotInForce").await;
        assert!(status.detail.contains(cause), "{status:?}");
        let answer = answer(&cli, UNLISTED_CALL).await;
        assert_eq!(json!([answer["allowed"], answer["notInForce"]]), json!([is_let_out, true]));

        reporter.report(coverage(mended, &[]));
        document_status(&mesh.sandbox, "web", "Enforcing").await;
    }
}

#[tokio::test]
async fn an_egress_is_not_in_force_for_a_pod_with_no_proxy_or_for_no_pod() {
    let mut mesh = start("{selector: {app: job}}", "NoPods").await;
    let said = Cli::of(&mesh).run("check").await.out;
    assert!(said.contains("Egress web: it is not in force: it selects no pod, and"), "{said}");

    let bare = PodSpec { meshed: false, ..PodSpec::meshed("job", &[]) };
    mesh.sandbox.add_pod(bare).unwrap();
    let status = document_status(&mesh.sandbox, "web", "NotInForce").await;
    assert!(status.detail.contains("has no proxy"), "{status:?}");
}

#[tokio::test]
async fn the_fence_of_an_egress_says_what_it_cannot_express() {
    let mesh = start(LISTED, "Enforcing").await;
    let cli = Cli::of(&mesh);
    let ran = cli.run("egress network-policy web --api-server 10.0.0.1:6443 -o json").await;
    assert!(ran.err.contains("cannot name a host") && ran.err.contains("--dns"), "{}", ran.err);
    let rules = ran.json()["items"][0]["spec"]["egress"].take();
    assert_eq!(
        rules[1]["to"][0]["namespaceSelector"]["matchExpressions"][0]["values"],
        json!(["shop"])
    );
    assert_eq!(rules[2]["to"][0]["ipBlock"]["cidr"], "10.0.0.1/32");
    cli.run("egress network-policy other").await.fails_with("there is no Egress other");
    cli.run("egress network-policy --api-server 10.0.0.1:0").await.fails_with("port 0");
}

#[tokio::test]
async fn the_egress_commands_need_the_stat_right() {
    let mesh = start(LISTED, "Enforcing").await;
    let cli = Cli::of(&mesh);
    let as_vic = async |line: &str| {
        let home = cli.home().to_owned();
        let line = format!("{line} -n shop --plane shop/main --demo=vic");
        tokio::task::spawn_blocking(move || run_in(&home, &line, "")).await.unwrap()
    };
    let lines = ["egress explain deploy/web a.example.com:443", "egress network-policy"];
    for line in lines {
        as_vic(line).await.fails_with("borough grant stat");
    }
    mesh.sandbox.grant(Right::Stat, "vic").unwrap();
    for line in lines {
        as_vic(line).await.ok();
    }
}
