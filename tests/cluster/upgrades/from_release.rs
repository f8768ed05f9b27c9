//! The steps of `docs/operations.md`, from a real build of the last release to this one, under load.

use std::path::Path;

use anyhow::{Context, ensure};
use borough_config::pod::PROXY_CONTAINER;
use serde_json::{Value, json};

use crate::harness::{
    app::{self, App, SHOP_GRPC},
    command::Command,
    environment::Build,
    tenant::{Tenant, items, text},
    traffic::Outcomes,
    wait::eventually,
};

const FLAGS: &str = "--replicas 2";
const PASSPHRASE: &str = "a long enough passphrase";
/// The first is updated before the callers and the other after them, so that old proxies call a new
/// one and new proxies call an old one.
const SERVERS: [&str; 2] = ["early", "late"];
/// HTTP/1 with a connection for each request, HTTP/1 on one connection, and gRPC. The last two end at
/// their first failure, which shows as a restart.
const CALLERS: [&str; 3] = ["fresh", "kept", "grpc"];

/// The servers are in the plane's namespace, and their callers in a member.
struct World {
    home: Tenant,
    member: Tenant,
    /// Its plane stays at the release.
    peer: Tenant,
}

#[test]
#[ignore = "it builds the last release, so `cargo xtask e2e --long` runs it"]
fn the_releases_ca_backup_and_documents_open_and_no_request_fails_between_old_and_new_proxies() {
    let mut world = World::with_the_release();
    let mut outcomes = Outcomes::default();
    outcomes.follow(&world.member, "fresh");
    world.assert_serves();
    let roots = world.home.roots();
    let folder = tempfile::tempdir().unwrap();
    let backup = folder.path().join("ca.age");
    world.with_backup("backup", &backup).succeeds();

    world.home.admin.build = Build::current();
    world.member.admin.build = Build::current();
    let World { home, member, .. } = &world;
    home.admin.apply(home.install_manifest(FLAGS));
    home.await_rollout("statefulset/borough-main");
    member.admin.apply(member.consent());
    home.await_check();
    home.await_finding("warning", &["outdated proxies", "Deployment/early", "borough update"]);
    assert_eq!(home.roots(), roots);
    world.assert_serves();

    update(home, "early");
    world.assert_serves();
    for caller in CALLERS {
        update(member, caller);
    }
    outcomes.follow(member, "fresh");
    assert_eq!(proxy_image(home, "late"), Build::released().image);
    world.assert_serves();
    update(home, "late");
    update(member, "stranger");
    world.assert_serves();
    for tenant in [home, member] {
        assert!(!tenant.admin.borough("check --wait 90s").succeeds().contains("outdated"));
    }
    outcomes.assert_all_answered();

    // The servers go with the namespace, so the load ends first.
    member.admin.kubectl("delete deployments").words(&CALLERS.join(" ")).succeeds();
    home.remake();
    world.with_backup("restore", &backup).succeeds();
    home.install("");
    assert_eq!(home.roots(), roots);
    world.assert_documents_count();
    member.await_check();
}

impl World {
    fn with_the_release() -> Self {
        let mut home = Tenant::new("released");
        let mut member = home.candidate("released-member");
        let mut peer = Tenant::new("released-peer");
        for tenant in [&mut home, &mut member, &mut peer] {
            tenant.admin.build = Build::released();
        }
        peer.admin.apply(peer.install_manifest(""));
        home.install(FLAGS);
        home.admit(&[&member]);
        peer.await_plane();
        peer.deploy(&[App::web()]);
        peer.trust(&home, &peer.terms(&[&home]));
        home.trust(&peer, &format!("--namespaces {}", peer.namespace));

        let allowed =
            CALLERS.map(|caller| json!({"namespace": member.namespace, "serviceAccount": caller}));
        let policy = json!({
            "apiVersion": "borough.mesh/v1",
            "kind": "Policy",
            "metadata": {"name": "servers"},
            "spec": {"selector": {}, "mode": "enforce", "allow": [{"from": allowed}]},
        });
        home.admin.apply(home.admin.borough("render -").input(policy).succeeds());
        // The release takes a static program's ports over only if it is asked to.
        let server = |name| App::shop(name).annotation("borough.mesh/takeover", "launcher");
        home.deploy(&SERVERS.map(server));
        member.deploy(&callers(&SERVERS.map(|server| home.host(server))));
        member.deploy(&[App::idle("stranger")]);
        Self { home, member, peer }
    }

    fn with_backup(&self, verb: &str, file: &Path) -> Command {
        let words = format!("ca {verb} --passphrase-file -");
        self.home.admin.borough(&words).arg(file).input(PASSPHRASE)
    }

    /// Each caller gets more answers from each server, no other gets any, and nothing has failed.
    #[track_caller]
    fn assert_serves(&self) {
        let Self { home, member, .. } = self;
        for server in SERVERS {
            let query = format!("deploy --to {}/svc/{server}", home.namespace);
            let before = self.await_answers_past(&query, [0; CALLERS.len()]);
            self.await_answers_past(&query, before.map(|count| count + 10));

            let call = member.fetch("stranger", &format!("http://{}/", home.host(server)));
            call.fails().assert_says("403");
        }
        self.assert_documents_count();
        home.assert_nothing_restarted();
        member.assert_nothing_restarted();
    }

    /// Waits until each caller has more answers than `least` gives it, and returns how many.
    #[track_caller]
    fn await_answers_past(&self, query: &str, least: [u64; CALLERS.len()]) -> [u64; CALLERS.len()] {
        eventually(&format!("`stat {query}` counts on"), || {
            let rows = self.member.stat(query);
            let mut counts = least;
            for (caller, count) in CALLERS.iter().zip(&mut counts) {
                let row = rows.iter().find(|row| row["name"] == *caller);
                let row = row.with_context(|| format!("{caller} is not among {rows:?}"))?;
                assert!(row["failures"] == 0, "{row}");
                let requests = row["requests"].as_u64().unwrap();
                ensure!(requests > *count, "{row}");
                *count = requests;
            }
            Ok(counts)
        })
    }

    /// The Member and the Federation that the release wrote.
    #[track_caller]
    fn assert_documents_count(&self) {
        self.home.await_state(&self.member, "member");
        self.home.await_imports(&self.peer, &[(&self.peer, "web")]);
    }
}

/// The apps of [`CALLERS`], each of which calls both hosts.
fn callers([early, late]: &[String; 2]) -> [App; 3] {
    let grpc = |name, host| {
        let words = format!("call-grpc {host}:{SHOP_GRPC} --succeeding 9999999 --pause-millis 50");
        app::demo_app(name, &words)
    };
    [
        App::steady_caller("fresh", &[&format!("http://{early}/"), &format!("http://{late}/")]),
        App::new("kept", app::keep_alive_caller("app", early))
            .and_container(app::keep_alive_caller("second", late)),
        App::new("grpc", grpc("app", early)).and_container(grpc("second", late)),
    ]
}

/// Applies what `borough update` prints for one Deployment, and waits until its pod is replaced.
#[track_caller]
fn update(tenant: &Tenant, app: &str) {
    assert_eq!(proxy_image(tenant, app), Build::released().image);
    // A restart is known only for as long as its pod is there.
    tenant.assert_nothing_restarted();
    let outdated = tenant.admin.borough("update -o json").json();
    let is_it = |workload: &&Value| workload["metadata"]["name"] == app;
    let workload = items(&outdated["items"]).iter().find(is_it);
    tenant.admin.apply(workload.unwrap_or_else(|| panic!("{app} is not in {outdated:#}")));
    tenant.await_replaced(app);
    assert_eq!(proxy_image(tenant, app), Build::current().image);
}

#[track_caller]
fn proxy_image(tenant: &Tenant, app: &str) -> String {
    let pod = tenant.pod(app);
    let mut containers = items(&pod["spec"]["initContainers"]).iter();
    let proxy = containers.find(|container| container["name"] == PROXY_CONTAINER).unwrap();
    text(&proxy["image"]).to_owned()
}
