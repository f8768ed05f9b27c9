//! What is printed for Projects, Templates and Claims, with no cluster.

use serde_json::{Value, json};

use crate::cli::run;

const PROJECT: &str = include_str!("../../examples/project.yaml");
const BUCKET: &str = include_str!("../../examples/claims/bucket.yaml");
const CLAIM: &str = include_str!("../../examples/claims/claim.yaml");
const PROVIDE: &str = "provide - --offline -n store --plane mesh/main";
const ENROLL: &str = "enroll --offline -n shop-dev --plane mesh/main";

fn printed(line: &str, input: &str, kind: &str, name: &str) -> Value {
    let list = run(&format!("{line} -o json"), input).json();
    let is_it = |it: &&Value| it["kind"] == kind && it["metadata"]["name"] == name;
    list["items"].as_array().unwrap().iter().find(is_it).cloned().unwrap_or_default()
}

#[test]
fn what_is_printed_for_them_validates_and_rendering_it_again_changes_nothing() {
    for (line, input) in [
        ("render -n mesh -", PROJECT),
        ("render -n shop-dev -", CLAIM),
        ("render -n store --plane mesh/main -", BUCKET),
        (PROVIDE, include_str!("../../examples/claims/postgres.yaml")),
    ] {
        let yaml = run(line, input).ok();
        assert_eq!(run("validate - -o json", &yaml).json()["ok"], true, "{line}");
        assert_eq!(run("render -", &yaml).ok(), yaml);
    }
}

#[test]
fn a_templates_role_has_only_what_its_objects_and_their_roles_need() {
    let role = "  - {apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: '${instance}'}, rules: [
      {apiGroups: [''], resources: [pods], resourceNames: ['${instance}-0'], verbs: [get]}]}\n  outputs:";
    let role = printed(
        PROVIDE,
        &BUCKET.replace("  outputs:", role),
        "Role",
        "borough.mesh.main.template-bucket",
    );
    let rule = |group, resource, verbs: &[&str]| json!({"apiGroups": [group], "resources": [resource], "verbs": verbs});
    let keep = ["create", "get", "patch"];
    assert_eq!(
        role["rules"],
        json!([
            rule("rbac.authorization.k8s.io", "roles", &keep),
            rule("storage.example.test", "buckets", &keep),
            rule("", "configmaps", &["create", "delete", "patch"]),
            rule("", "secrets", &["get"]),
            rule("", "pods", &["get"]),
        ])
    );
}

#[test]
fn a_project_is_not_given_more_than_its_flags_say() {
    let owners = |flags: &str| {
        printed(&format!("{ENROLL} {flags}"), "", "RoleBinding", "borough.mesh.main.owners")
    };
    assert_eq!(owners("--claims"), Value::Null);
    let binding = owners("--project shop");
    assert_eq!((&binding["roleRef"]["kind"], &binding["subjects"]), (&json!("Role"), &Value::Null));
    let ceiling = printed(
        &format!("{ENROLL} --project shop"),
        "",
        "RoleBinding",
        "borough.mesh.main.ceiling",
    );
    assert_eq!(ceiling["metadata"]["annotations"]["borough.mesh/act-as-owner"], "off");
    assert_eq!(owners("--project shop --owners edit")["roleRef"]["name"], "edit");
    assert!(
        run(&format!("{ENROLL} --project shop --accept-act-as-owner"), "")
            .err
            .contains("anyone with `edit` in any namespace")
    );
}

#[test]
fn what_would_land_in_the_wrong_place_is_refused() {
    let policies = "{apiVersion: v1, kind: ConfigMap, metadata: {name: borough.policies}, data: {api: 'kind: Policy'}}";
    for (line, input, words) in [
        ("provide - --offline -n mesh --plane mesh/main", BUCKET, "a member other than mesh"),
        ("provide - --offline -n store", BUCKET, "name the plane of store"),
        (PROVIDE, CLAIM, "expected a Template"),
        (PROVIDE, "", "holds no Template"),
        (PROVIDE, &format!("{BUCKET}---\n{BUCKET}"), "an earlier Template"),
        ("render - -n store", BUCKET, "name it with --plane"),
        ("render - -n shop-dev", PROJECT, "no Project may own"),
        ("enroll --offline -n mesh --project shop --claims", "", "is installed in that namespace"),
        (&format!("{ENROLL} --owners edit"), "", "--project"),
        (&format!("{ENROLL} --project shop --owners admin"), "", "use mesh or edit"),
        ("validate -", policies, "data.api: apiVersion"),
    ] {
        let ran = run(line, input);
        assert!(
            ran.code != 0 && ran.out.is_empty() && ran.err.contains(words),
            "{line}: {}",
            ran.err
        );
    }
}
