//! A plane's objects, grants, and how they are printed.

use std::collections::HashSet;

use borough_config::{AccountName, PlaneRef, Right, keys};
use borough_manifest::{
    GrantError, Install, InstallError, Subject, copies, grant, to_json_list, to_yaml, uninject,
};
use serde_json::{Value, json};

fn install(plane: &str) -> Install {
    Install::new(plane.parse().unwrap(), "example.test/borough:dev".parse().unwrap())
}

fn object(install: &Install, kind: &str, name_end: &str) -> Value {
    let named = |object: &Value| object["metadata"]["name"].as_str().unwrap().ends_with(name_end);
    install.objects().unwrap().into_iter().find(|o| o["kind"] == kind && named(o)).unwrap()
}

fn granted(right: Right, subject: Subject) -> Result<Value, GrantError> {
    let plane: PlaneRef = "team-a/main".parse().unwrap();
    grant(&plane, right, &"staging".parse().unwrap(), &subject)
}

#[test]
fn every_object_is_in_the_planes_namespace_and_carries_its_labels() {
    let objects = install("team-a/main").objects().unwrap();
    assert_eq!(objects.len(), 26);
    for object in objects {
        let metadata = &object["metadata"];
        assert_eq!(metadata["namespace"], "team-a");
        assert_eq!(metadata["labels"][keys::PLANE_NAMESPACE], "team-a");
        assert_eq!(metadata["labels"][keys::PLANE_NAME], "main");
        assert!(metadata["labels"][keys::ROLE].is_string());
        assert!(!object["kind"].as_str().unwrap().starts_with("Cluster"));
    }
}

#[test]
fn two_planes_in_one_namespace_share_no_object() {
    let objects = ["a/blue", "a/green"].into_iter().flat_map(|p| install(p).objects().unwrap());
    let ids: Vec<_> = objects.map(|o| format!("{} {}", o["kind"], o["metadata"]["name"])).collect();
    assert_eq!(ids.iter().collect::<HashSet<_>>().len(), ids.len());
}

#[test]
fn the_clusters_own_namespaces_are_refused() {
    for namespace in ["kube-system", "kube-public", "kube-node-lease"] {
        let error = install(&format!("{namespace}/main")).objects().unwrap_err();
        assert_eq!(error, InstallError::SystemNamespace(namespace.parse().unwrap()));
    }
}

#[test]
fn applying_again_cannot_reset_the_ca_or_the_roots() {
    for (kind, role) in [("Secret", ".ca"), ("ConfigMap", ".trust"), ("ConfigMap", ".state")] {
        let object = object(&install("a/main"), kind, role);
        assert_eq!(object.get("data"), None);
        assert_eq!(object["metadata"]["annotations"]["helm.sh/resource-policy"], "keep");
    }
}

#[test]
fn only_the_tap_role_mints_tap_tickets() {
    let mints = |role| object(&install("a/m"), "Role", role)["rules"][0]["resourceNames"].clone();
    assert_eq!(mints(".stat"), json!(["borough.a.m.stat"]));
    assert_eq!(mints(".tap"), json!(["borough.a.m.stat", "borough.a.m.tap"]));
}

#[test]
fn secrets_tokens_and_port_forwards_are_reached_by_name_only() {
    let mut objects = install("a/main").objects().unwrap();
    // The Job's Role reaches nothing that exists, as the next test shows.
    objects.retain(|object| object["metadata"]["labels"][keys::ROLE] != "protect");
    let rules = objects.iter().filter_map(|object| object["rules"].as_array()).flatten();
    let unnamed = rules.filter(|rule| rule.get("resourceNames").is_none());
    let resources: Vec<_> = unnamed.flat_map(|r| r["resources"].as_array().unwrap()).collect();
    assert_eq!(
        resources,
        ["pods", "services", "configmaps", "endpointslices", "events", "localsubjectaccessreviews"]
    );
}

#[test]
fn no_role_both_creates_secrets_and_reads_one() {
    let objects = install("a/main").objects().unwrap();
    let verbs_on_secrets = objects.iter().filter_map(|role| {
        let rules = role["rules"].as_array()?.iter();
        let on_secrets = rules.filter(|rule| rule["resources"].to_string().contains("secrets"));
        let verbs = Vec::from_iter(on_secrets.map(|rule| &rule["verbs"]));
        (!verbs.is_empty()).then(|| json!([role["metadata"]["name"], verbs]))
    });
    assert_eq!(
        Value::from_iter(verbs_on_secrets),
        json!([
            ["borough.a.main.plane", [["get", "patch"], ["get", "patch"]]],
            ["borough.a.main.protect", [["create"]]],
        ])
    );
}

#[test]
fn the_install_prints_no_copy() {
    let install = install("a/main");
    let printed = install.objects().unwrap();
    let copies = copies(&install.plane);
    assert_eq!(copies.len(), 4);
    for copy in copies {
        let name = &copy["metadata"]["name"];
        assert!(printed.iter().all(|object| object["metadata"]["name"] != *name), "{name}");
    }
}

#[test]
fn the_job_gets_a_new_name_when_its_pod_changes_and_only_then() {
    let name = |install: &Install| object(install, "Job", "")["metadata"]["name"].take();
    let mut install = install(&format!("a/{}", "x".repeat(32)));
    let first = name(&install);
    assert!(first.as_str().unwrap().len() <= 63, "{first}");
    install.replicas = 2;
    assert_eq!(name(&install), first);
    install.image = "example.test/borough:next".parse().unwrap();
    assert_ne!(name(&install), first);
}

#[test]
fn options_reach_the_planes_pod() {
    let mut install = install("a/main");
    install.image_pull_policy = "Never".parse().ok();
    install.image_pull_secrets = vec!["registry".into(), "registry".into()];
    install.trust_domain = "shop.example".parse().ok();
    install.resources.memory_limit = "1Gi".parse().ok();
    install.log_level = "debug".parse().ok();
    let spec = &object(&install, "StatefulSet", "")["spec"]["template"]["spec"];
    assert_eq!(spec["imagePullSecrets"], json!([{"name": "registry"}]));
    let container = &spec["containers"][0];
    assert_eq!(container["imagePullPolicy"], "Never");
    assert_eq!(container["args"][3], "shop.example");
    assert_eq!(container["resources"]["limits"], json!({"cpu": "500m", "memory": "1Gi"}));
    assert_eq!(container["env"][3]["value"], "debug");

    install.image_pull_secrets = vec!["Not a name".into()];
    assert!(matches!(install.objects(), Err(InstallError::Option(_))));
}

#[test]
fn a_shared_dashboard_has_no_right_and_no_kubernetes_token_and_is_not_behind_the_planes_service() {
    let mut install = install("a/main");
    let without = install.objects().unwrap();
    install.dashboard_host = "mesh.example.test".parse().ok();
    let objects = install.objects().unwrap();
    let (same, added) = objects.split_at(without.len());
    assert_eq!(same, without);
    let kinds: Vec<_> = added.iter().map(|object| &object["kind"]).collect();
    assert_eq!(kinds, ["ServiceAccount", "Service", "Deployment"]);

    let pod = &added[2]["spec"]["template"];
    assert_eq!(pod["spec"]["automountServiceAccountToken"], false);
    let [trust, identity] = &pod["spec"]["volumes"].as_array().unwrap()[..] else {
        panic!("{pod}")
    };
    assert_eq!(trust["configMap"]["name"], "borough.a.main.trust");
    let token = &identity["projected"]["sources"][0]["serviceAccountToken"];
    assert_eq!(token["audience"], "borough.mesh/identity/a/main");
    assert_eq!(added[1]["spec"]["selector"], pod["metadata"]["labels"]);
    let selector = &object(&install, "Service", "borough-main")["spec"]["selector"];
    assert_ne!(selector[keys::ROLE], pod["metadata"]["labels"][keys::ROLE]);
}

#[test]
fn a_dashboards_host_is_a_name_and_perhaps_a_port() {
    let is_host = |text: &str| text.parse::<borough_config::PublicHost>().is_ok();
    assert_eq!(["mesh.example.test", "localhost:4180"].map(is_host), [true; 2]);
    assert_eq!(
        ["", "*", "https://a", "a/b", "a:", "a:0", "a:+1", "a:65536"].map(is_host),
        [false; 8]
    );
}

#[test]
fn a_grant_keeps_its_name_so_that_a_later_release_can_revoke_it() {
    let binding = granted(Right::Stat, Subject::User("vic".into())).unwrap();
    assert_eq!(binding["metadata"]["name"], "borough.team-a.main.stat.user-vic-c447ab6de156");
    assert_eq!(binding["metadata"]["namespace"], "staging");
    assert_eq!(binding["roleRef"]["name"], "borough.team-a.main.stat");
    assert_eq!(binding["subjects"][0]["name"], "vic");
}

#[test]
fn no_grant_replaces_another_whatever_the_names() {
    let long = "x".repeat(900);
    let people = ["vic", "Vic", "a b", "a-b", "https://issuer#a b", "李", "王", "ops:vic", &long];
    let account = Subject::ServiceAccount("ops".parse().unwrap(), "vic".parse().unwrap());
    let subjects = people.iter().flat_map(|&n| [Subject::User(n.into()), Subject::Group(n.into())]);
    let mut seen = HashSet::new();
    for subject in subjects.chain([account]) {
        for right in Right::ALL {
            let binding = granted(right, subject.clone()).unwrap();
            let name = binding["metadata"]["name"].as_str().unwrap();
            assert!(seen.insert(name.parse::<AccountName>().unwrap()), "{name}");
        }
    }
}

#[test]
fn a_name_that_no_login_has_gets_no_grant() {
    assert_eq!(granted(Right::Tap, Subject::User(" ".into())), Err(GrantError::Empty));
    let error = granted(Right::Tap, Subject::Group("ops\n".into())).unwrap_err();
    assert_eq!(error.to_string(), r#"the name "ops\n" holds a control character"#);
}

#[test]
fn strings_that_yaml_1_1_would_retype_are_quoted() {
    for text in ["off", "On", "no", "y", "N", "0123", "1e3", "1_0", "0x1f", "~", "null", "<<", ""] {
        assert_eq!(to_yaml(&[json!({text: text})]), format!("---\n\"{text}\": \"{text}\"\n"));
    }
}

#[test]
fn printed_text_reads_back_as_it_was() {
    let texts =
        ["a: b", "a #b", "- a", "*a", "\"'\\", "\"a\"", "a\n---\nb", "\u{85}\u{2028}\x7f😀"];
    let objects = [json!({"texts": texts, "nested": [[1, [true]], {}, [], {"a": [null]}]})];
    let text = to_yaml(&objects);
    assert_eq!(uninject(text.as_bytes()).unwrap().objects().unwrap(), objects);
    assert_eq!(to_json_list(&objects)["items"][0], objects[0]);
}
