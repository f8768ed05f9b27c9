//! The programs, and calls that show that each works.

use serde_json::{Value, json};

use crate::harness::{
    app::App,
    tenant::{Tenant, addresses},
};

/// Every call carries this.
pub const MARKER: &str = "for-meshed-eyes-9d41";

/// Each calls the next, and the last calls the first.
const HOPS: [&str; 8] = ["python", "node", "java", "dotnet", "musl", "go", "go-pie", "caddy"];
const OTHERS: [&str; 4] = ["etcd", "prometheus", "postgres", "redis"];
const ETCD_MEMBERS: [&str; 3] = ["etcd-0", "etcd-1", "etcd-2"];

/// A line for the shell, and what it prints when it works.
pub struct Call {
    pub command: String,
    pub answer: String,
}

pub fn deploy(tenant: &Tenant) {
    tenant.inject(etcd(), "");
    let mut apps = Vec::from(HOPS.map(hop));
    apps.push(prometheus(tenant));
    apps.push(App::program("postgres", "postgres").ready_at(5432).service(5432, 5432));
    apps.push(App::program("redis", "redis").ready_at(6379).service(6379, 6379));
    tenant.deploy(&apps);
    tenant.await_rollout("statefulset/etcd");
}

pub fn pods(tenant: &Tenant) -> Vec<Value> {
    HOPS.iter().chain(&OTHERS).flat_map(|app| tenant.pods(app)).collect()
}

/// Every port at which the programs listen for other pods.
pub fn ports(tenant: &Tenant) -> Vec<(Value, u16)> {
    let others = [
        ("dotnet", 8081),
        ("etcd", 2379),
        ("etcd", 2380),
        ("prometheus", 9090),
        ("postgres", 5432),
        ("redis", 6379),
    ];
    let all = HOPS.map(|app| (app, 8080)).into_iter().chain(others);
    all.flat_map(|(app, port)| tenant.pods(app).into_iter().map(move |pod| (pod, port))).collect()
}

pub fn calls(tenant: &Tenant) -> Vec<Call> {
    let hosts = |app: &str| [app.to_owned(), tenant.cluster_ip(app), tenant.pod_ip(app)];
    let mut calls = Vec::new();
    let mut add = |command, answer: &str| calls.push(Call { command, answer: answer.to_owned() });

    for (&caller, &server) in HOPS.iter().zip(HOPS.iter().cycle().skip(1)) {
        let answer = match caller {
            // As a reverse proxy, it adds nothing to the answer.
            "caddy" => server.to_owned(),
            _ => format!("{caller} {server}").replace("go-pie", "go"),
        };
        for (first, next) in hosts(caller).iter().zip(hosts(server)) {
            add(format!("wget -qO- http://{first}:8080/{next}/?{MARKER}"), &answer);
        }
    }
    for (first, next) in hosts("dotnet").iter().zip(hosts("caddy")) {
        let url = format!("http://{first}:8081/{next}/?{MARKER}");
        add(format!("curl -sS --http2-prior-knowledge {url}"), "dotnet caddy");
    }
    for host in hosts("postgres") {
        let url = format!("postgres://postgres:sesame@{host}");
        add(format!("psql {url} -Atc \"select '{MARKER}'\""), MARKER);
    }
    for host in hosts("redis") {
        add(format!("redis-cli -h {host} echo {MARKER}"), MARKER);
    }
    // A write succeeds only once the members have passed it among themselves.
    let [by_address, _] = addresses(&tenant.admin.get("pod etcd-2"));
    for host in ["etcd-0.etcd", "etcd-1.etcd", &by_address] {
        add(format!("etcdctl --endpoints {host}:2379 put key {MARKER}"), "OK");
    }
    for host in ["prometheus", &tenant.pod_ip("prometheus")] {
        let query = "query=sum(min_over_time(up[5s]))";
        let url = format!("http://{host}:9090/api/v1/query?{MARKER}");
        add(format!("curl -sSg '{url}&{query}' | grep -o '\"[0-9]\"'"), "\"3\"");
    }
    calls
}

fn hop(name: &str) -> App {
    match name {
        "dotnet" => App::hop(name, name).service(8081, 8081),
        _ => App::hop(name, name),
    }
}

fn etcd() -> Value {
    let members = ETCD_MEMBERS.map(|member| format!("{member}=http://{member}.etcd:2380"));
    let variables = json!([
        {"name": "ETCD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        {"name": "ETCD_DATA_DIR", "value": "/data/etcd"},
        {"name": "ETCD_INITIAL_CLUSTER", "value": members.join(",")},
        {"name": "ETCD_LISTEN_PEER_URLS", "value": "http://0.0.0.0:2380"},
        {"name": "ETCD_LISTEN_CLIENT_URLS", "value": "http://0.0.0.0:2379"},
        {"name": "ETCD_INITIAL_ADVERTISE_PEER_URLS", "value": "http://$(ETCD_NAME).etcd:2380"},
        {"name": "ETCD_ADVERTISE_CLIENT_URLS", "value": "http://$(ETCD_NAME).etcd:2379"},
    ]);
    let etcd = App::program("etcd", "etcd")
        .container("env", variables)
        .container("volumeMounts", json!([{"name": "data", "mountPath": "/data"}]))
        .pod("volumes", json!([{"name": "data", "emptyDir": {"medium": "Memory"}}]))
        .ready_at(2379)
        .service(2379, 2379)
        .service(2380, 2380);
    // No member is ready until it has found the others.
    let mut list = etcd.replicas(3).stateful_set();
    list["items"][1]["spec"]["publishNotReadyAddresses"] = json!(true);
    list["items"][2]["spec"]["podManagementPolicy"] = json!("Parallel");
    list
}

/// It asks the API server for etcd's pods, and scrapes them at their addresses.
fn prometheus(tenant: &Tenant) -> App {
    let job = json!({
        "job_name": "etcd",
        "scrape_interval": "3s",
        "params": {"marker": [MARKER]},
        "kubernetes_sd_configs": [{"role": "pod", "namespaces": {"names": [tenant.namespace]}}],
        "relabel_configs": [
            {"source_labels": ["__meta_kubernetes_pod_label_app"], "regex": "etcd", "action": "keep"},
            {"source_labels": ["__meta_kubernetes_pod_container_name"], "regex": "app", "action": "keep"},
            {"source_labels": ["__meta_kubernetes_pod_ip"], "replacement": "$1:2379", "target_label": "__address__"},
        ],
    });
    let config = format!("prometheus.yml={}", json!({"scrape_configs": [job]}));
    let admin = &tenant.admin;
    admin.kubectl("create configmap prometheus --from-literal").arg(config).succeeds();
    admin.kubectl("create role prometheus --verb list,watch --resource pods").succeeds();
    let account = format!("{}:prometheus", tenant.namespace);
    admin
        .kubectl("create rolebinding prometheus --role prometheus --serviceaccount")
        .arg(account)
        .succeeds();

    let volumes = json!([
        {"name": "config", "configMap": {"name": "prometheus"}},
        {"name": "data", "emptyDir": {}},
    ]);
    let mounts =
        ["config", "data"].map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
    App::program("prometheus", "prometheus")
        .container("volumeMounts", json!(mounts))
        .pod("volumes", volumes)
        .ready_at(9090)
        .service(9090, 9090)
}
