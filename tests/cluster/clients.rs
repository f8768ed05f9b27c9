//! The API as other people's programs call it: grpcurl with no protos, Python, and the CLI over time.

use std::fs;

use borough_config::ports;

use crate::harness::{
    command::file_with,
    environment::in_repository,
    tenant::Tenant,
    user::{User, grant_command},
    wait::eventually,
};

#[test]
fn grpcurl_and_the_python_client_stat_and_tap_with_their_users_rights() {
    let tenant = Tenant::with_plane("clients");
    tenant.deploy_example();
    tenant.await_more_requests("deploy/api");
    let vic = tenant.stranger("vic");
    let allow = |right: &str| {
        let refusal = vic.borough(&format!("token {right}")).fails().stderr();
        tenant.admin.shell(&grant_command(&refusal)).succeeds();
        eventually("the grant counts", || vic.borough(&format!("token {right}")).attempt());
    };
    let (python, namespace) = (Python::generate(&vic), &tenant.namespace);

    allow("stat");
    assert!(grpcurl(&tenant, &vic, "stat", "StatService/Stat").contains("\"requests\""));
    assert!(python.run(&tenant, &vic, "stat").unwrap().starts_with("api: "));
    assert!(grpcurl(&tenant, &vic, "stat", "TapService/Tap").contains("Code: PermissionDenied"));
    let refusal = python.run(&tenant, &vic, "tap").unwrap_err().to_string();
    assert!(refusal.contains(&format!("borough grant tap -n {namespace}")), "{refusal}");

    allow("tap");
    assert!(grpcurl(&tenant, &vic, "tap", "TapService/Tap").contains("\"path\": \"/index.html\""));
    assert_eq!(python.run(&tenant, &vic, "tap").unwrap(), "200 GET /index.html\n".repeat(2));

    every_listed_method_needs_a_token(&tenant);
}

/// What it prints, up to a tap's first event.
fn grpcurl(tenant: &Tenant, user: &User, right: &str, method: &str) -> String {
    let (forward, roots) = (tenant.forward("pod/borough-main-0", ports::API), file_with(""));
    let (roots, namespace, address) = (roots.path().display(), &tenant.namespace, &forward.address);
    let line = format!(
        r#"export TICKET=$(borough token {right} --save-roots {roots})
        exec grpcurl -cacert {roots} -servername localhost -expand-headers -H 'authorization: Bearer ${{TICKET}}' -d '{{"namespace": "{namespace}"}}' {address} borough.v1.{method} 2>&1"#
    );
    let mut call = user.shell(&line).spawn();
    eventually("grpcurl has an answer", || {
        anyhow::ensure!(call.status().is_some() || call.stdout().contains("\"path\""), "{call}");
        Ok(call.stdout())
    })
}

fn every_listed_method_needs_a_token(tenant: &Tenant) {
    let roots = file_with(&tenant.roots());
    let anonymous = |words: &str| {
        let forward = tenant.forward("pod/borough-main-0", ports::API);
        let line = format!(
            "grpcurl -cacert {} -servername localhost {} {words} 2>&1 || true",
            roots.path().display(),
            forward.address
        );
        tenant.admin.shell(&line).succeeds()
    };
    assert!(anonymous("grpc.health.v1.Health/Check").contains("SERVING"));
    let services = anonymous("list");
    let services = services.lines().filter(|service| service.starts_with("borough."));
    let methods: String = services.map(|service| anonymous(&format!("list {service}"))).collect();
    assert!(methods.contains("borough.v1.TapService.Renew"), "{methods}");
    for method in methods.lines() {
        let said = anonymous(method);
        assert!(said.contains("Code: Unauthenticated"), "{method}: {said}");
    }
}

/// The example, beside the code that is generated for it.
struct Python(tempfile::TempDir);

impl Python {
    fn generate(user: &User) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::copy(in_repository("examples/python/client.py"), folder.path().join("client.py"))
            .unwrap();
        let (out, protos) = (folder.path().display(), in_repository("proto"));
        user.shell(&format!("python3 -m grpc_tools.protoc -I '{protos}' --python_out={out} --grpc_python_out={out} borough/v1/telemetry.proto")).succeeds();
        Self(folder)
    }

    fn run(&self, tenant: &Tenant, user: &User, right: &str) -> anyhow::Result<String> {
        let forward = tenant.forward("pod/borough-main-0", ports::API);
        let (folder, namespace, address) =
            (self.0.path().display(), &tenant.namespace, &forward.address);
        user.shell(&format!(
            "python3 {folder}/client.py {right} {namespace} --count 2 --address {address}"
        ))
        .attempt()
    }
}

#[test]
fn a_tap_and_a_watch_go_on_when_the_planes_pod_is_replaced() {
    let tenant = Tenant::with_plane("reconnect");
    tenant.deploy_example();
    let tap = tenant.admin.tap("deploy/api --reconnect");
    let watch = tenant.admin.borough("stat deploy/api --watch --interval 500ms -o json").spawn();
    let top = tenant.admin.borough("top -o json").spawn();
    let await_all = |what: &str, lost: bool| {
        let tapped = tap.json_stream().len();
        eventually(what, || {
            let [watched, topped] =
                [&watch, &top].map(|it| it.json_stream().pop().unwrap_or_default());
            anyhow::ensure!(
                [&watched, &topped].iter().all(|it| it["error"].is_string() == lost),
                "{watch}\n{top}"
            );
            anyhow::ensure!(
                lost || (tap.json_stream().len() > tapped
                    && topped["routes"][0]["path"] == "/index.html"),
                "{tap}\n{top}"
            );
            Ok(())
        });
    };
    await_all("all three show requests", false);
    tenant.stop_plane();
    await_all("they say that the plane is lost", true);
    tap.assert_says("Requests are being missed");
    tenant.start_plane();
    await_all("all three show requests again", false);
}
