//! Real programs that know nothing of the mesh, under `restricted`.

use anyhow::ensure;
use serde_json::json;

use crate::harness::{
    app::{self, App, IDLE, SHOP_GRPC},
    tenant::{Tenant, items, text},
    user::operator,
    wait::eventually,
};

/// One of `tests/apps`, at port 8080 of its pod and of its Service.
fn hop(name: &str, command: &str) -> App {
    App::new(name, app::runtimes(&format!("exec {command}")))
        .container("ports", json!([{"containerPort": 8080}]))
        .container(
            "readinessProbe",
            json!({"httpGet": {"port": 8080}, "periodSeconds": 1, "timeoutSeconds": 5}),
        )
        .pod("terminationGracePeriodSeconds", json!(1))
        .service(8080, 8080)
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn java_node_python_musl_and_a_static_binary_call_each_other_at_one_port_under_mtls() {
    let tenant = Tenant::with_plane("one-port");
    let apps = [
        hop("java", "java -XX:TieredStopAtLevel=1 /apps/Hop.java"),
        hop("node", "node /apps/hop.js"),
        hop("python", "python3 /apps/hop.py"),
        hop("go", "/apps/hop-go"),
        hop("musl", "/apps/hop-musl"),
    ];
    tenant.deploy(&apps);
    let names = apps.map(|app| app.name);
    let mut expected = Vec::new();
    for caller in &names {
        for server in &names {
            let url = format!("http://127.0.0.1:8080/{server}");
            assert_eq!(
                eventually("the call is answered", || tenant.fetch(caller, &url).attempt()),
                format!("{caller} {server}")
            );
            expected.push(format!("{caller} {server} mtls"));
        }
    }
    tenant.await_finding("ok", &["8080 taken over"]);
    let check = tenant.admin.borough("check -o json").json();
    assert!(items(&check["checks"]).iter().all(|it| it["status"] == "ok"), "{check:#}");
    // The probes and the calls of localhost are not among them.
    assert_eq!(tenant.await_edges("", &expected).len(), expected.len());

    // With its command left alone, the library brings a dynamically linked program to the launcher.
    // A static one has only the variables for its calls.
    let left_alone = |name, program: &str| {
        let app = hop(name, "").container("command", json!(Vec::from_iter(program.split(' '))));
        app.annotation("borough.mesh/takeover", "preload")
    };
    tenant.deploy(&[
        left_alone("glibc", "python3 /apps/hop.py"),
        left_alone("relaunched-musl", "/apps/hop-musl"),
        left_alone("bare", "/apps/hop-go").annotation("borough.mesh/proxy-variables", "on"),
    ]);
    for (app, answer) in [("glibc", "python go"), ("relaunched-musl", "musl go")] {
        let url = format!("http://127.0.0.1:8080/{}", tenant.pod_ip("go"));
        assert_eq!(tenant.fetch(app, &url).succeeds(), answer);
        tenant.assert_meshed(app, "go");
    }
    assert_eq!(tenant.fetch("bare", "http://localhost:8080/node/java").succeeds(), "go node java");
    tenant.await_edges("", &["bare node mtls"]);
    tenant.await_finding("warning", &["bare-", "8080 open around the proxy", "no launcher runs"]);
    let check = tenant.admin.borough("check -o json").json();
    let uncovered = items(&check["checks"]).iter().filter(|it| it["unlaunched"] == json!(["app"]));
    assert_eq!(
        Vec::from_iter(uncovered.map(|it| &it["pods"])),
        [&json!([tenant.pod_name("bare")])]
    );
    tenant.assert_nothing_restarted();
}

/// Its access rules are those of Postgres' usual image: a password for all but localhost.
const POSTGRES: &str = r#"export PGDATA=/tmp/data PGUSER=postgres
if [ "$HOSTNAME" = db-0 ]; then
  echo sesame > /tmp/password
  initdb --username postgres --pwfile /tmp/password --auth trust --no-sync
  printf 'host %s all all scram-sha-256\n' all replication >> $PGDATA/pg_hba.conf
else
  until PGPASSWORD=sesame pg_basebackup -h db-0.db -D $PGDATA --write-recovery-conf --checkpoint fast --no-sync; do sleep 1; done
fi
exec postgres -c 'listen_addresses=*' -c unix_socket_directories=/tmp -c jit=off"#;

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn a_postgres_replica_streams_under_mtls_and_a_caller_is_still_asked_for_its_password() {
    let tenant = Tenant::with_plane("postgres");
    let db = App::new("db", app::runtimes(POSTGRES))
        .container("ports", json!([{"containerPort": 5432}]))
        .container("readinessProbe", json!({"tcpSocket": {"port": 5432}, "periodSeconds": 1}))
        .service(5432, 5432);
    tenant.inject(db.replicas(2).stateful_set(), "");
    tenant.deploy(&[
        App::new("web", app::runtimes(IDLE)),
        App::new("plain", app::runtimes(IDLE)).unmeshed(),
    ]);
    tenant.await_rollout("statefulset/db");

    let psql = |caller, host, password, sql| {
        tenant.exec(
            caller,
            &format!(
                "PGPASSWORD={password} psql -h {host} -U postgres --no-password -Atc \"{sql}\""
            ),
        )
    };
    eventually("the primary takes a row", || {
        psql("web", "db-0.db", "sesame", "create table t as select 42").attempt()
    });
    assert_eq!(
        eventually("the replica has it", || psql("web", "db-1.db", "sesame", "table t").attempt()),
        "42\n"
    );
    assert_eq!(
        psql("web", "db-0.db", "sesame", "select state from pg_stat_replication").succeeds(),
        "streaming\n"
    );
    psql("web", "db-0.db", "", "table t").fails().assert_says("no password supplied");

    let web = tenant.pod_name("web");
    let edges = tenant.await_edges(
        "pod",
        &["db-1 db-0 mtls".to_owned(), format!("{web} db-0 mtls"), format!("{web} db-1 mtls")],
    );
    assert_eq!(edges.len(), 3, "{edges:?}");
    psql("plain", "db-0.db", "", "table t").fails().assert_says("no password supplied");
    tenant.await_edges("", &["plain db plaintext"]);
    tenant
        .admin
        .kubectl("exec db-0 -c app -- psql -h localhost -U postgres --no-password -c")
        .arg("table t")
        .succeeds();
}

#[test]
fn one_grpc_channel_spreads_over_three_pods_and_a_rolling_update_under_load_loses_no_request() {
    let tenant = Tenant::with_plane("rolling");
    tenant.deploy(&[App::shop("shop").replicas(3)]);
    let grpc = format!("call-grpc shop:{SHOP_GRPC} --succeeding 1000000 --pause-millis 20");
    let served_by_each = || {
        eventually("each of three pods has gRPC calls", || {
            let rows = tenant.stat("pod --from deploy/grpc");
            let busy = rows.iter().filter(|row| row["requests"].as_u64() > Some(10));
            ensure!(tenant.pods("shop").len() == 3 && busy.count() == 3, "{rows:?}");
            Ok(())
        });
    };
    let callers = [
        App::new("grpc", app::demo_app("app", &grpc)),
        App::new("kept", app::keep_alive_caller("app", "shop")),
        App::script("fresh", "while wget -q -O /dev/null http://shop/cart; do sleep 0.05; done"),
    ];
    tenant.deploy(&callers);
    served_by_each();

    tenant.admin.kubectl("rollout restart deploy/shop").succeeds();
    tenant.await_rollout("deploy/shop");
    served_by_each();
    for App { name, .. } in callers {
        let query = format!("deploy/{name} --to svc/shop");
        tenant.await_more_requests(&query);
        let row = &tenant.stat(&query)[0];
        assert!(row["failures"] == 0 && row["tcp"]["failed"] == 0, "{row}");
        eprintln!("{name}: {} requests, and none failed", row["requests"]);
    }
    tenant.assert_nothing_restarted();
}

#[test]
fn ipv6_services_and_addresses_are_carried_in_both_modes() {
    let tenant = Tenant::with_plane("ipv6");
    operator("label --overwrite namespace")
        .arg(&tenant.namespace)
        .arg("pod-security.kubernetes.io/enforce=privileged")
        .succeeds();
    let ports = json!([{"port": 8080}]);
    let spec = json!({"selector": {"app": "node"}, "ports": ports, "ipFamilies": ["IPv6"]});
    tenant.admin.apply(
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "six"}, "spec": spec}),
    );
    let redirected =
        hop("redirected", "node /apps/hop.js").annotation("borough.mesh/capture", "nftables");
    let python = hop("python", "python3 /apps/hop.py");
    tenant.deploy(&[
        hop("node", "node /apps/hop.js"),
        redirected,
        python,
        App::idle("plain").unmeshed(),
    ]);

    let address = format!("[{}]", text(&tenant.admin.get("service six")["spec"]["clusterIP"]));
    for caller in ["python", "redirected"] {
        for host in ["six", &address] {
            let answer =
                tenant.fetch(caller, &format!("'http://127.0.0.1:8080/{host}'")).succeeds();
            assert!(answer.ends_with(" node"), "{answer}");
        }
        tenant.await_counts(&format!("deploy/{caller} --to svc/six"), 2, 0);
    }
    assert_eq!(tenant.await_edges("", &["python node mtls", "redirected node mtls"]).len(), 2);

    assert_eq!(tenant.fetch("node", "http://[::1]:8080/").succeeds(), "node");
    for server in ["node", "redirected"] {
        let address = text(&tenant.pod(server)["status"]["podIPs"][1]["ip"]).to_owned();
        assert_eq!(tenant.fetch("plain", &format!("http://[{address}]:8080/")).succeeds(), "node");
        tenant.await_edges("", &[format!("plain {server} plaintext")]);
    }
}
