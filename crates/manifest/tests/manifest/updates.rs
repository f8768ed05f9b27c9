//! Manifests that were injected before, and have been through other hands since.

use borough_config::keys;
use borough_manifest::{Outcome, Rewritten, inject, to_yaml, uninject};
use serde_json::{Value, json};

use crate::fixtures::*;

/// As `kubectl get -o yaml` gives it back: sorted, defaulted, and with the proxy no longer first.
fn from_the_cluster(text: &str) -> String {
    let mut deployment = first_object(&Rewritten { text: text.into(), notes: Vec::new() });
    let spec = &mut deployment["spec"]["template"]["spec"];
    spec["volumes"][0]["projected"]["defaultMode"] = json!(420);
    spec["initContainers"][0]["terminationMessagePath"] = json!("/dev/termination-log");
    spec["initContainers"].as_array_mut().unwrap().reverse();
    deployment.sort_all_objects();
    to_yaml(&[deployment])
}

fn uninjected(text: &str) -> Value {
    first_object(&uninject(text.as_bytes()).unwrap())
}

#[test]
fn each_run_says_what_it_did() {
    let once = round_trip(DEPLOYMENT).text;
    assert_eq!(outcomes(&inject(once.as_bytes(), &options()).unwrap()), [Outcome::Unchanged]);
    assert_eq!(
        outcomes(&inject(once.as_bytes(), &other_options()).unwrap()),
        [Outcome::Updated, Outcome::MovedFrom(options().plane)]
    );
    assert_eq!(outcomes(&uninject(once.as_bytes()).unwrap()), [Outcome::Uninjected]);
}

#[test]
fn another_plane_leaves_nothing_of_the_old_one() {
    let old = round_trip_with(DEPLOYMENT, &other_options()).text;
    assert_eq!(inject(old.as_bytes(), &options()).unwrap().text, round_trip(DEPLOYMENT).text);
}

#[test]
fn a_manifest_from_the_cluster_is_updated_and_its_order_repaired() {
    let live = from_the_cluster(&round_trip_with(DEPLOYMENT, &other_options()).text);
    let updated = inject(live.as_bytes(), &options()).unwrap();
    assert_eq!(first_object(&updated), first_object(&round_trip(DEPLOYMENT)));
}

#[test]
fn a_manifest_from_the_cluster_is_uninjected() {
    for empty in ["", "      volumes: []\n", "      volumes: ~\n", "      securityContext: {}\n"] {
        let original = format!("{DEPLOYMENT}{empty}");
        let live = from_the_cluster(&round_trip(&original).text);
        assert_eq!(uninjected(&live), uninjected(&original));
    }
}

#[test]
fn what_the_author_adds_later_survives_and_gets_the_mount() {
    let edited = round_trip(DEPLOYMENT)
        .text
        .replace("      containers:\n", "      containers:\n      - name: new\n")
        .replace("      volumes:\n", "      volumes:\n      - name: cache\n");
    let updated = first_object(&inject(edited.as_bytes(), &options()).unwrap());
    let spec = &updated["spec"]["template"]["spec"];
    assert_eq!(names(&spec["containers"][0]["volumeMounts"]), ["borough-state"; 2]);
    assert_eq!(names(&uninjected(&edited)["spec"]["template"]["spec"]["volumes"]), ["cache"]);
}

#[test]
fn our_key_may_have_moved_to_the_line_of_a_dash() {
    let text = "apiVersion: v1\nkind: Pod\nmetadata:\n  annotations:\n    \
                borough.mesh/injected: '{\"format\":1}'\nspec:\n  containers:\n  \
                - volumeMounts:\n    - name: borough-state\n    name: app\n";
    let bare = "apiVersion: v1\nkind: Pod\nspec:\n  containers:\n  - name: app\n";
    assert_eq!(uninject(text.as_bytes()).unwrap().text, bare);
}

#[test]
fn an_injected_pod_that_opts_out_keeps_its_proxy_until_it_is_uninjected() {
    let opt_out = format!("annotations:\n        {}: 'off'", keys::INJECT);
    let text = round_trip(DEPLOYMENT).text.replace("annotations:", &opt_out);
    let result = inject(text.as_bytes(), &other_options()).unwrap();
    assert_eq!(result.text, text);
    assert!(result.notes[0].to_string().ends_with("which uninject removes"));
    assert!(!uninject(text.as_bytes()).unwrap().text.contains("borough-proxy"));
}

#[test]
fn a_record_that_is_damaged_or_from_a_later_release_is_refused() {
    let text = round_trip(DEPLOYMENT).text;
    assert!(refusal(text.replace("\"format\":2", "\"format\":3")).ends_with("upgrade Borough"));
    assert!(refusal(text.replace("\"format\":2", "")).ends_with("the original manifest"));
}

#[test]
fn an_error_in_an_update_names_a_line_of_the_input() {
    let text = round_trip(DEPLOYMENT).text.replace("  selector:", "  x: &v []\n  selector:");
    let new = "      - {name: new, volumeMounts: *v}";
    let text = text.replace("      containers:", &format!("      containers:\n{new}"));
    let line = 1 + text.lines().position(|line| line == new).unwrap();
    assert!(refusal(text).starts_with(&format!("document 1, line {line}: *v is shared")));
}
