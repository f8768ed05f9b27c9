//! The fleet: two folders as clusters, and the command with the demo and with logins that fail.

use std::{collections::BTreeMap, fs, path::Path, sync::Arc};

use anyhow::ensure;
use borough_api::{
    Login,
    fleet::{DEFAULT_TIME_LIMIT, Entry, Fleet, FleetSource, Status, Summary, SurveyOptions},
};
use borough_cluster::folder::Folder;
use borough_config::{Namespace, VERSION};
use borough_demo::sandbox::{PodSpec, Sandbox, eventually};
use serde_json::{Value, json};
use tokio::net::TcpSocket;

use crate::cli::{Ran, run, run_in, start_demo};

/// Contexts by name, each a folder and a user of it.
#[derive(Default)]
pub struct Folders {
    contexts: BTreeMap<String, (Folder, String)>,
    entries: Vec<Entry>,
}

impl Folders {
    /// Lists the sandbox's plane in a new context.
    pub fn with(mut self, context: &str, sandbox: &Sandbox, user: &str) -> Self {
        self.contexts.insert(context.into(), (sandbox.folder.clone(), user.into()));
        self.entries.push(Entry::new(context, sandbox.plane.plane.clone()));
        self
    }
}

impl FleetSource for Folders {
    fn location(&self) -> String {
        "the test".into()
    }

    fn entries(&self) -> Result<Vec<Entry>, String> {
        Ok(self.entries.clone())
    }

    fn login(&self, context: &str) -> Result<Arc<dyn Login>, String> {
        let (folder, user) = self.contexts.get(context).ok_or("no such context")?;
        Ok(folder.login(user))
    }
}

fn list(planes: Value) -> String {
    let list =
        json!({"apiVersion": "borough.mesh/v1", "kind": "Fleet", "spec": {"planes": planes}});
    borough_manifest::to_yaml(&[list])
}

/// The exit code, and each plane.
fn planes(ran: Ran) -> (i32, Vec<Value>) {
    let report: Value = serde_json::from_str(&ran.out).expect(&ran.err);
    (ran.code, report["planes"].as_array().unwrap().clone())
}

fn write(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

#[tokio::test]
async fn planes_of_one_name_in_two_clusters_are_each_seen_with_that_contexts_rights() {
    let roots = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [mut east, mut west] = [0, 1]
        .map(|at| Sandbox::create(roots[at].path(), "shop/main".parse().unwrap(), "ann").unwrap());
    let staging: Namespace = "staging".parse().unwrap();
    east.offer(&staging).unwrap();
    east.enroll(&staging, "stan").unwrap();
    let web = east.add_pod(PodSpec::meshed("web", &[])).unwrap();
    // Neither of these proxies starts.
    east.add_pod(PodSpec { namespace: Some(staging.clone()), ..PodSpec::meshed("canary", &[]) })
        .unwrap();
    west.add_pod(PodSpec::meshed("web", &[])).unwrap();
    let _east = (east.start_plane().await.unwrap(), web.start_proxy().await.unwrap());
    let west_plane = west.start_plane().await.unwrap();

    let mut source = Folders::default()
        .with("east", &east, "ann")
        .with("east-stan", &east, "stan")
        .with("west", &west, "ann")
        .with("west-stan", &west, "stan");
    source.entries[1].namespace = staging;
    source.entries.push(Entry::new("north", "shop/main".parse().unwrap()));
    let entries = source.entries.clone();
    let fleet = Fleet::new(source);
    let options = SurveyOptions { window: None, time_limit: DEFAULT_TIME_LIMIT };
    let until = async |wanted: [Status; 5]| {
        let settled = eventually(async || {
            let reports = fleet.survey(&entries, options).await;
            ensure!(reports.iter().map(|it| it.status).eq(wanted), "{reports:#?}");
            Ok(reports)
        });
        settled.await.unwrap()
    };

    use Status::{Failing, Healthy, Refused, Unreachable};
    let reports = until([Healthy, Failing, Failing, Refused, Unreachable]).await;
    let seen = reports.iter().filter_map(|it| it.snapshot.as_ref()).map(|it| {
        let [(namespace, _)] = &it.namespaces[..] else { panic!("{it:?}") };
        (namespace.as_str(), it.left_out, it.total.connected, it.total.proxies)
    });
    assert_eq!(Vec::from_iter(seen), [("shop", 1, 1, 1), ("staging", 1, 0, 1), ("shop", 0, 0, 1)]);
    assert!(!format!("{:?}", reports[0]).contains("staging"));
    let commands = reports[1..].iter().map(|it| it.findings[0].command.as_str());
    assert_eq!(
        Vec::from_iter(commands),
        [
            "borough check --context east-stan -n staging --plane shop/main",
            "borough check --context west -n shop --plane shop/main",
            "borough grant stat -n shop --plane shop/main --user stan | kubectl apply -f -",
            "kubectl --context north auth whoami",
        ]
    );

    let summary = Summary::of(&reports);
    assert_eq!((summary.repeats, summary.left_out), ([(1, 0)].into(), 0));

    drop(west_plane);
    let reports = until([Healthy, Failing, Unreachable, Refused, Unreachable]).await;
    assert_eq!(reports[2].snapshot, None);
}

#[test]
fn the_command_merges_the_demos_planes_and_its_exit_code_says_how_they_are() {
    let home = tempfile::tempdir().unwrap();
    let _demo = start_demo(home.path());
    let run = |line: &str, input: &str| run_in(home.path(), line, input);

    let report = run("fleet --demo -t 10m -o json", "").json();
    let shop = &report["planes"][0];
    let summary = &report["summary"];
    assert_eq!([&shop["plane"], &shop["version"]], ["shop/main", VERSION]);
    assert_eq!(
        shop["proxies"],
        json!({"total": 7, "connected": 7, "outdated": 0, "versions": {VERSION: 7}})
    );
    assert!(shop["traffic"]["requests"].as_u64().unwrap() > 0, "{shop}");
    assert!(
        shop["ca"]["issuerExpiry"].as_str().unwrap() < shop["ca"]["rootExpiry"].as_str().unwrap()
    );
    assert_eq!(summary["versions"], json!({VERSION: 2}));
    let requests = [0, 1].map(|at| report["planes"][at]["traffic"]["requests"].as_u64().unwrap());
    assert_eq!(summary["traffic"]["requests"], requests[0] + requests[1]);

    let viewed = run("fleet --demo=viewer", "");
    assert!(viewed.out.contains("borough grant stat -n bank --plane bank/main --user viewer"));
    assert!(viewed.out.contains("2 planes: 1 healthy, 1 refused."), "{}", viewed.out);
    assert_eq!(viewed.code, 3);
    let (_, seen) = planes(run("fleet --demo=viewer -o json", ""));
    assert_eq!((&seen[1]["traffic"], &seen[1]["proxies"]), (&Value::Null, &Value::Null));
    let keys = |plane: &Value| Vec::from_iter(plane.as_object().unwrap().keys().cloned());
    assert_eq!(keys(&seen[0]), keys(&seen[1]));

    for picked in ["--plane shop/main", "-n shop"] {
        let yaml = run(&format!("fleet --demo=viewer --strict -o yaml {picked}"), "").ok();
        assert!(yaml.contains("plane: shop/main") && !yaml.contains("bank/main"), "{yaml}");
    }
    run("fleet --demo --context nobody", "").fails_with("no plane in the demo matches");
    let piped = list(json!([{"context": "viewer", "plane": "shop/main"}]));
    let twice = ["admin", "viewer"].map(|user| json!({"context": user, "plane": "shop/main"}));
    let twice = run("fleet --demo -f - -o json", &list(json!(twice))).json();
    assert_eq!([&twice["summary"]["planes"], &twice["summary"]["proxies"]["total"]], [1, 7]);
    assert_eq!(twice["planes"][1]["sameAs"], 0);
    let watched = run("fleet --demo -f - -w --interval 100ms --count 2 -o json", &piped).ok();
    assert_eq!(watched.lines().filter(|line| line.contains("\"viewer\"")).count(), 2);
}

#[test]
fn a_login_that_fails_hangs_or_leads_nowhere_is_a_row_and_shows_no_credential() {
    let home = tempfile::tempdir().unwrap();
    let closed = TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let plugin = |script: &str| {
        let version = "client.authentication.k8s.io/v1";
        json!({"exec": {"apiVersion": version, "command": "/bin/sh", "args": ["-c", script], "interactiveMode": "Never"}})
    };
    let users = [
        // It waits for as long as the command runs.
        (
            "waiting",
            plugin("while kill -0 $PPID; do /bin/sleep 1; done"),
            "did not finish within 5s",
        ),
        ("failing", plugin("echo s3cret; exit 7"), "plugin failed, with exit status: 7"),
        ("babbling", plugin("echo 'status: [s3cret'"), "plugin printed no credential"),
        ("closed", json!({"token": "s3cret"}), "Connection refused"),
    ];
    let server = format!("http://{}", closed.local_addr().unwrap());
    let kubeconfig = json!({
        "clusters": [{"name": "c", "cluster": {"server": server}}],
        "users": users.each_ref().map(|(name, user, _)| json!({"name": name, "user": user})),
        "contexts": users.each_ref().map(|(name, ..)| json!({"name": name, "context": {"cluster": "c", "user": name}})),
    });
    write(&home.path().join(".kube/config"), &kubeconfig.to_string());
    let mut causes = Vec::from_iter(users.map(|(name, _, cause)| (name, cause)));
    causes.push(("unknown", "it has no context \"unknown\""));
    let entries = causes.iter().map(|(name, _)| json!({"context": name, "plane": "shop/main"}));
    write(&home.path().join(".config/borough/fleet.yaml"), &list(entries.collect()));

    let ran = run_in(home.path(), "fleet --timeout 5s -o json", "");
    assert!(!(ran.out.clone() + &ran.err).contains("s3cret"), "{}{}", ran.out, ran.err);
    let (code, planes) = planes(ran);
    assert_eq!((code, planes.len()), (3, causes.len()));
    for (plane, (context, cause)) in planes.iter().zip(causes) {
        assert_eq!([&plane["context"], &plane["status"]], [context, "unreachable"]);
        assert!(plane["findings"][0]["detail"].as_str().unwrap().contains(cause), "{plane}");
    }
    assert_eq!(fs::read_dir(home.path().join(".config/borough")).unwrap().count(), 1);
}

#[test]
fn with_no_list_a_wrong_one_or_wrong_arguments_it_exits_with_2() {
    let good = list(json!([{"context": "a", "plane": "a/main"}]));
    for (line, input, cause) in [
        ("fleet", "", ".config/borough/fleet.yaml. A list looks like this"),
        ("fleet -f nowhere.yaml", "", "cannot read nowhere.yaml"),
        (
            "fleet -f -",
            &good.replace("context", "cluster"),
            "standard input: spec.planes[0].cluster",
        ),
        ("fleet -f - -t 25h", &good, "5 seconds to 24 hours"),
        ("fleet -f - --timeout 0s", &good, "from 1s to 10m"),
    ] {
        let ran = run(line, input);
        ran.fails_with(cause);
        assert_eq!(ran.code, 2, "{line}");
    }
    run("dashboard --fleet nowhere.yaml", "").fails_with("cannot read nowhere.yaml");
    run("dashboard --fleet --token-file token", "").fails_with("cannot be used with");
}
