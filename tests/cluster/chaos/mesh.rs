//! The plane and the apps that a chaos run disturbs.
//!
//! The apps keep their own records, so nothing that is checked rests on the mesh's word.

use std::time::SystemTime;

use anyhow::ensure;
use serde_json::{Value, json};

use crate::harness::{
    app::{self, App},
    tenant::{Tenant, items, text},
    wait::{KUBELET_PATIENCE, eventually, within},
};

pub const SERVER: &str = "ledger";
pub const SERVER_PORT: u16 = 8080;
const REPLICAS: [&str; 2] = ["borough-main-0", "borough-main-1"];
const SERVER_PODS: [&str; 2] = ["ledger-0", "ledger-1"];

/// Every version of the Policy lists this caller.
pub const ALWAYS: &str = "always";
/// Some versions list this one.
pub const SOMETIMES: &str = "sometimes";
/// None lists this one, though it is in the mesh.
pub const NEVER: &str = "never";
/// This one has no proxy, and none lists it.
pub const STRANGER: &str = "stranger";
pub const MESHED_CALLERS: [&str; 3] = [ALWAYS, SOMETIMES, NEVER];
/// The callers whose requests can count in `stat`.
const COUNTED_CALLERS: [&str; 2] = [ALWAYS, SOMETIMES];

pub const MESHED_MARKER: &str = "only-under-mutual-tls";
pub const STRANGER_MARKER: &str = "seen-in-the-clear";

pub struct Mesh {
    /// It has the plane and the servers.
    pub home: Tenant,
    /// It has the callers.
    pub member: Tenant,
}

/// A request as a server wrote it down.
pub struct Served {
    pub time: f64,
    pub caller: String,
    /// The same as the caller wrote down, and so it names the request.
    pub sent_at: f64,
}

/// A request as its caller wrote it down.
pub struct Sent {
    pub time: f64,
    pub host: String,
    /// 0 if there was no answer.
    pub status: u16,
}

/// Seconds since 1970. All pods share this machine's clock.
pub fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

impl Mesh {
    /// Returns once the Policy, which lists [`SOMETIMES`] at first, is in force.
    pub fn start() -> Self {
        let home = Tenant::new("chaos");
        let member = home.candidate("chaos-member");
        home.install("--replicas 2 --leaf-lifetime 10m --issuer-lifetime 30m");
        home.admit(&[&member]);
        let mesh = Self { home, member };
        mesh.apply_policy(true);
        mesh.home.inject(servers(), "");
        mesh.home.await_rollout(&format!("statefulset/{SERVER}"));
        mesh.home.await_finding("ok", &[&format!("Policy {SERVER}"), "enforced for 2 pods"]);
        mesh
    }

    pub fn start_callers(&self) {
        let mut callers = MESHED_CALLERS.map(|name| self.caller(name, MESHED_MARKER)).to_vec();
        callers.push(self.caller(STRANGER, STRANGER_MARKER).unmeshed());
        self.member.deploy(&callers);
    }

    /// The servers' Service, and each of them by its own name.
    fn hosts(&self) -> Vec<String> {
        let by_name = SERVER_PODS.map(|pod| self.home.host(&format!("{pod}.{SERVER}")));
        [&[self.home.host("balanced")], &by_name[..]].concat()
    }

    fn caller(&self, name: &str, marker: &str) -> App {
        let arguments = [vec![format!("/{marker}/{name}")], self.hosts()].concat();
        python(name, include_str!("caller.py")).container("args", json!(arguments))
    }

    pub fn apply_policy(&self, lists_sometimes: bool) {
        let listed = if lists_sometimes { &[ALWAYS, SOMETIMES][..] } else { &[ALWAYS] };
        let entry = |name| json!({"namespace": self.member.namespace, "serviceAccount": name});
        let from: Vec<_> = listed.iter().map(entry).collect();
        let policy = json!({
            "apiVersion": "borough.mesh/v1",
            "kind": "Policy",
            "metadata": {"name": SERVER},
            "spec": {"selector": {"app": SERVER}, "allow": [{"from": from}]},
        });
        self.home.admin.apply(self.home.admin.borough("render -").input(policy).succeeds());
    }

    /// Waits until every host has given the caller this status, five times in a row from now on.
    #[track_caller]
    pub fn await_status(&self, caller: &str, status: u16) {
        let since = now();
        // The kubelet waits longer each time before it starts a killed container again.
        within(KUBELET_PATIENCE, &format!("{caller} gets {status} from every host"), || {
            let sent = self.sent_by(caller)?;
            for host in self.hosts() {
                let recent =
                    sent.iter().rev().filter(|sent| sent.host == host && sent.time > since);
                let statuses: Vec<_> = recent.take(5).map(|sent| sent.status).collect();
                ensure!(statuses == [status; 5], "{host} gave {statuses:?}");
            }
            Ok(())
        });
    }

    pub fn sent_by(&self, caller: &str) -> anyhow::Result<Vec<Sent>> {
        let log = self.member.log(caller, "app")?;
        // The launcher may log too.
        let parse = |line: &str| {
            let [time, host, status] = Vec::from_iter(line.split(' ')).try_into().ok()?;
            Some(Sent { time: time.parse().ok()?, host: host.into(), status: status.parse().ok()? })
        };
        Ok(log.lines().filter_map(parse).collect())
    }

    pub fn served(&self) -> Vec<Served> {
        let mut served = Vec::new();
        for pod in SERVER_PODS {
            let read = format!("exec {pod} -c app -- cat /data/ledger");
            let ledger = eventually("a ledger", || self.home.admin.kubectl(&read).attempt());
            for line in ledger.lines() {
                let [time, caller, sent_at] = Vec::from_iter(line.split(' ')).try_into().unwrap();
                let [time, sent_at] = [time, sent_at].map(|number| number.parse().unwrap());
                served.push(Served { time, caller: caller.into(), sent_at });
            }
        }
        served
    }

    /// Returns once no request that could count is under way.
    pub fn pause_callers(&self) {
        let hosts = self.hosts().len();
        let script = format!(
            "rm -f /tmp/paused-*; touch /tmp/pause
             until [ $(ls /tmp | grep -c ^paused-) = {hosts} ]; do sleep 0.2; done"
        );
        for caller in COUNTED_CALLERS {
            eventually("a caller pauses", || self.member.exec(caller, &script).attempt());
        }
    }

    pub fn resume_callers(&self) {
        for caller in COUNTED_CALLERS {
            self.member.exec(caller, "rm /tmp/pause").succeeds();
        }
    }

    pub fn replicas(&self) -> Vec<Value> {
        let pods = self.home.admin.get("pods");
        let is_replica = |pod: &&Value| REPLICAS.contains(&text(&pod["metadata"]["name"]));
        items(&pods["items"]).iter().filter(is_replica).cloned().collect()
    }
}

/// One on each node, with a headless Service and an ordinary one.
fn servers() -> Value {
    let apart = json!({
        "labelSelector": {"matchLabels": {"app": SERVER}},
        "topologyKey": "topology.kubernetes.io/zone",
    });
    let affinity =
        json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}});
    let mut list = python(SERVER, include_str!("server.py"))
        .container("volumeMounts", json!([{"name": "data", "mountPath": "/data"}]))
        .pod("affinity", affinity)
        .ready_at(SERVER_PORT)
        .service(SERVER_PORT, SERVER_PORT)
        .replicas(SERVER_PODS.len() as u32)
        .stateful_set();

    let set = &mut list["items"][2]["spec"];
    set["template"]["spec"]["securityContext"]["fsGroup"] = json!(1000);
    set["volumeClaimTemplates"] = json!([{
        "metadata": {"name": "data"},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}},
    }]);
    let mut balanced = list["items"][1].clone();
    balanced["metadata"]["name"] = json!("balanced");
    balanced["spec"]["clusterIP"] = Value::Null;
    list["items"].as_array_mut().unwrap().push(balanced);
    list
}

fn python(name: &str, program: &str) -> App {
    App::new(name, app::runtimes("")).container("command", json!(["python3", "-c", program]))
}
