//! Malformed manifests, and the limits.

use borough_manifest::{
    MAX_DEPTH, MAX_INPUT_BYTES, MAX_NODES, MAX_PODS, ManifestError, inject, uninject,
};
use serde_json::json;

use crate::fixtures::*;

#[test]
fn a_malformed_manifest_is_refused_with_its_document_and_line() {
    for (second, line) in [
        ("a: b\n c: d\n", 4),
        ("a: b\nc: [d}\n", 4),
        ("a:\n\t- b\n", 4),
        ("a: *x\n", 3),
        ("a: &y [*y]\n", 3),
        ("a: b\n<<: c\n", 4),
        ("a: {{ .Values.b }}\n", 3),
        ("just text\n", 3),
        ("{a: b}\nc\n", 4),
        ("kind: List\nitems:\n- 7\n", 5),
        ("a: b\nc: \0\n", 4),
    ] {
        let message = refusal(format!("a: &x 1\n---\n{second}"));
        assert!(message.starts_with(&format!("document 2, line {line}: ")), "{second}{message}");
    }
}

#[test]
fn bytes_that_are_not_text_are_refused_with_their_place() {
    assert!(refusal(b"a: b\n---\nc: d\ne: \xff\n").starts_with("document 2, line 4: this is not"));
}

#[test]
fn a_field_of_the_wrong_type_is_refused_by_its_path() {
    for (spec, expected) in [
        ("  containers: app\n", "line 6: Pod/p: spec.containers must be a list"),
        ("  containers: []\n", "line 6: Pod/p: spec.containers must list at least one container"),
        ("  containers:\n  - app\n", "line 7: Pod/p: spec.containers.0 must be a mapping"),
        ("  containers:\n  - image: a\n", "line 7: Pod/p: spec.containers.0.name must be a string"),
        (
            "  containers: [{name: a}]\n  volumes: {}\n",
            "line 7: Pod/p: spec.volumes must be a list",
        ),
        ("  - a\n", "line 6: Pod/p: spec must be a mapping"),
    ] {
        assert_eq!(refusal(pod_with_spec(spec)), format!("document 1, {expected}"));
    }
}

#[test]
fn a_bad_resource_annotation_is_refused_at_its_line() {
    for (value, expected) in [
        (json!("lots"), "not a valid quantity"),
        (json!(1), "put its value in quotes"),
        (json!("2"), "the CPU request 2 is above the limit 500m"),
    ] {
        let annotations = json!({"borough.mesh/proxy-cpu-request": value});
        let message = refusal(pod(json!({"metadata": {"annotations": annotations}})));
        assert!(
            message.starts_with("document 1, line 7") && message.contains(expected),
            "{message}"
        );
    }
}

#[test]
fn a_number_of_workers_that_is_out_of_range_is_refused() {
    for value in ["0", "17", "-1", "many"] {
        let annotations = json!({"borough.mesh/proxy-workers": value});
        let message = refusal(pod(json!({"metadata": {"annotations": annotations}})));
        assert!(message.contains("a number of workers from 1 to 16"), "{message}");
    }
}

#[test]
fn bad_options_are_refused_whatever_the_manifest() {
    let mut options = options();
    options.image_pull_secrets = vec!["a b".into()];
    assert!(matches!(inject(b"", &options), Err(ManifestError::Option(_))));
}

#[test]
fn an_input_or_a_result_above_the_size_limit_is_refused() {
    assert_eq!(uninject(&vec![b'\n'; MAX_INPUT_BYTES + 1]), Err(ManifestError::TooLarge));
    let full = format!("#{}\n{DEPLOYMENT}", "x".repeat(MAX_INPUT_BYTES - DEPLOYMENT.len() - 2));
    assert_eq!(inject(full.as_bytes(), &options()), Err(ManifestError::ResultTooLarge));
}

#[test]
fn nesting_is_bounded_through_aliases_too() {
    let nested = |depth, inner| format!("{}{inner}{}", "[".repeat(depth), "]".repeat(depth));
    round_trip(&format!("{DEPLOYMENT}x: {}\n", nested(MAX_DEPTH - 1, "1")));
    assert!(refusal(format!("x: {}", nested(MAX_DEPTH, "1"))).contains("nest more than"));
    assert!(refusal("[".repeat(1 << 20)).starts_with("document 1, line 1"));
    assert!(refusal("- ".repeat(1 << 20)).starts_with("document 1, line 1"));
    let chained = format!("a: &a {}\nb: {}", nested(100, "1"), nested(100, "*a"));
    assert!(refusal(chained).starts_with("document 1, line 2: values nest"));
}

#[test]
fn aliases_cannot_blow_a_small_manifest_up() {
    let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9));
    let levels: String = (1..30).map(level).collect();
    assert!(refusal(format!("a0: &a0 x\n{levels}")).contains("keys and values"));
    let long = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a, ".repeat(1000));
    assert!(refusal(long).contains("MiB of text"));
}

#[test]
fn the_numbers_of_values_and_of_workloads_are_bounded() {
    assert!(refusal(format!("a: [{}]", "1,".repeat(MAX_NODES))).ends_with("values: split it"));
    assert!(refusal(pod(json!({})).repeat(MAX_PODS + 1)).ends_with("workloads: split it"));
}
