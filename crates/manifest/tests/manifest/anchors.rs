//! An edit reaches all the places that should change, and no other.

use borough_config::keys;
use borough_manifest::Outcome;
use serde_json::json;

use crate::fixtures::*;

#[test]
fn labels_that_repeat_the_selector_grow_without_it() {
    let original = DEPLOYMENT
        .replace("matchLabels: {", "matchLabels: &labels {")
        .replace("labels:\n        app: \"web\"", "labels: *labels # the same");
    let spec = &first_object(&round_trip(&original))["spec"];
    assert_eq!(spec["selector"]["matchLabels"], json!({"app": "web"}));
    assert_eq!(spec["template"]["metadata"]["labels"]["app"], "web");
    assert_eq!(spec["template"]["metadata"]["labels"][keys::PLANE_NAME], "main");

    let merged = round_trip(&original.replace("*labels", "{<<: *labels}"));
    assert_eq!(first_object(&merged)["spec"], *spec);
}

#[test]
fn containers_that_share_their_mounts_get_ours_once() {
    for containers in [
        "  - name: a\n    volumeMounts: &m\n    - name: v\n  - name: b\n    volumeMounts: *m\n",
        "  - &a\n    name: a\n    volumeMounts: [{name: v}]\n  - <<: *a\n    name: b\n",
        "  - name: a\n    <<: &c\n      volumeMounts:\n      - name: v\n  - {name: b, <<: [*c]}\n",
    ] {
        let pod =
            first_object(&round_trip(&pod_with_spec(&format!("  containers:\n{containers}"))));
        for index in [0, 1] {
            let mounts = &pod["spec"]["containers"][index]["volumeMounts"];
            assert_eq!(names(mounts), ["v", "borough-state", "borough-state"]);
        }
    }
}

#[test]
fn a_container_that_merges_another_inherits_our_mount() {
    let spec = "  containers:\n  - &a\n    name: a\n  - <<: *a\n    name: b\n";
    let pod = first_object(&round_trip(&pod_with_spec(spec)));
    assert_eq!(names(&pod["spec"]["containers"][1]["volumeMounts"]), ["borough-state"; 2]);
}

#[test]
fn containers_that_share_their_variables_each_get_their_own_name() {
    for containers in [
        "  - name: a\n    env: &e\n    - name: V\n  - name: b\n    env: *e # the same\n",
        "  - {name: a, env: &e [{name: V}]}\n  - {name: b, env: *e}\n",
        "  - &a\n    name: a\n    env: [{name: V}]\n  - <<: *a\n    name: b\n",
        "  - name: a\n    <<: &c\n      env:\n      - name: V\n  - {<<: *c, name: b}\n",
    ] {
        let pod =
            first_object(&round_trip(&pod_with_spec(&format!("  containers:\n{containers}"))));
        for (index, name) in ["a", "b"].into_iter().enumerate() {
            let variables = &pod["spec"]["containers"][index]["env"];
            assert_eq!(names(variables), ["V", "BOROUGH_CONTAINER", "LD_AUDIT", "LD_PRELOAD"]);
            assert_eq!(variables[1]["value"], name);
        }
    }
}

#[test]
fn a_list_that_was_written_out_stays_so_once_its_anchor_says_something_else() {
    let spec = "  containers:\n  - name: a\n    env: &e\n    - name: V\n  - name: b\n    env: *e\n";
    let edited = round_trip(&pod_with_spec(spec)).text.replacen("- name: V", "- name: W", 1);
    let pod = first_object(&borough_manifest::uninject(edited.as_bytes()).unwrap());
    assert_eq!(names(&pod["spec"]["containers"][1]["env"]), ["V"]);
}

#[test]
fn a_container_that_merges_another_runs_its_own_images_entrypoint() {
    let spec = "  containers:\n  - &a\n    name: a\n    image: app:1\n  - <<: *a\n    name: b\n    image: web:1\n";
    let pod = first_object(&round_trip(&pod_with_spec(spec)));
    assert_eq!(pod["spec"]["containers"][0]["command"][1], "app");
    assert_eq!(pod["spec"]["containers"][1]["command"][1], "/entry");
}

#[test]
fn workloads_that_share_a_template_are_injected_through_it() {
    let result = round_trip(
        "apiVersion: batch/v1\nkind: JobList\nitems:\n- spec:\n    template: &t\n      \
         spec: {containers: [{name: app}]}\n- spec: {template: *t}\n",
    );
    assert_eq!(
        outcomes(&result).iter().filter(|outcome| **outcome == Outcome::Injected).count(),
        2
    );
    assert_eq!(result.text.matches("name: borough-proxy").count(), 1);
}

#[test]
fn an_edit_that_would_reach_a_selector_is_refused_at_the_alias() {
    let message = refusal(
        "apiVersion: apps/v1\nkind: Deployment\nspec:\n  template:\n    metadata:\n      \
         labels: &labels {app: web}\n    spec: {containers: [{name: app}]}\n  selector:\n    \
         matchLabels: *labels\n",
    );
    assert!(message.starts_with("document 1, line 9: *labels is shared"), "{message}");
    assert!(message.ends_with("write the value out here"), "{message}");
}

#[test]
fn a_list_that_comes_from_outside_the_pod_is_refused_at_its_use() {
    for (usage, what) in [("volumes: *v", "*v"), ("<<: *all", "what << merges")] {
        let spec = format!("  containers: [{{name: app}}]\n  {usage}\n");
        let message = refusal(format!("x: &all {{volumes: &v []}}\n{}", pod_with_spec(&spec)));
        assert!(message.starts_with(&format!("document 1, line 8: {what} is shared")), "{message}");
    }
}
