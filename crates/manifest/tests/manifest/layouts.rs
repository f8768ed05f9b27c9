//! The author's text stays, and ours is written to match it.

use borough_manifest::{inject, uninject};
use serde_json::{Value, json};

use crate::fixtures::*;

fn json_pod() -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "p", "annotations": {"<<": "a"}},
        "spec": {"containers": [{"name": "app", "image": "app:1"}]},
    })
}

#[test]
fn every_line_of_a_block_manifest_stays_in_its_order() {
    let text = round_trip(DEPLOYMENT).text;
    let mut lines = text.lines();
    for original in DEPLOYMENT.lines() {
        assert!(lines.any(|line| line == original), "{original}");
    }
    assert!(text.contains("      # Runs first.\n      - name: migrate\n"), "{text}");
}

#[test]
fn new_lines_follow_the_documents_indentation() {
    let text = round_trip(
        "apiVersion: v1\nkind: Pod\nspec:\n    containers:\n        - name: app\n            # why\n",
    )
    .text;
    assert!(text.contains("# why\n          volumeMounts:\n              - name: borough-state\n"));
    assert!(text.contains("\n    volumes:\n        - name: borough-identity\n"), "{text}");
}

#[test]
fn a_block_scalar_keeps_its_value_whatever_follows_it() {
    for (scalar, value) in [
        ("|\n      a\n", "a\n"),
        ("|\n      a", "a\n"),
        ("|-\n      a\n\n\n", "a"),
        ("|+\n      a\n\n\n", "a\n\n\n"),
        ("|+\n\n", "\n"),
        ("| # nothing\n", ""),
        (">\n      a\n      # b\n     # c\n", "a # b\n"),
        ("|\n      a  \n        \n", "a  \n  \n"),
        ("|1\n       a\n", "  a\n"),
    ] {
        let original = pod_with_spec(&format!("  containers:\n  - name: app\n    x: {scalar}"));
        assert_eq!(first_object(&round_trip(&original))["spec"]["containers"][0]["x"], value);
    }
}

#[test]
fn empty_collections_are_filled_and_come_back_as_they_were_written() {
    for null in ["", " # none", " ~", " null", "   NULL # none"] {
        for (mapping, list) in [(null, null), (" {}", " []"), (" { } # none", " [ ] # none")] {
            let result = round_trip(&format!(
                "apiVersion: v1\nkind: Pod\nmetadata:{mapping}\nspec:\n  volumes:{list}\n  \
                 initContainers:{list}\n  securityContext:{mapping}\n  imagePullSecrets:{list}\n  \
                 containers:\n  - volumeMounts:{list}\n    name: app\n"
            ));
            let volumes = &first_object(&result)["spec"]["volumes"];
            assert_eq!(names(volumes), ["borough-identity", "borough-state"]);
        }
    }
}

#[test]
fn flow_style_stays_flow_style() {
    for original in [
        "{apiVersion: v1, kind: Pod, spec: {containers: [{name: app}]}}",
        "{apiVersion: v1, kind: Pod, metadata: , spec: {containers: [{name: app, x: }, ], }, }",
        "{ apiVersion: v1, kind: Pod, spec: { containers: [ { name: app, args: [a: b] } ] } }",
    ] {
        assert_eq!(round_trip(original).text.lines().count(), 1);
    }
}

#[test]
fn json_stays_json_with_its_indentation() {
    let compact = round_trip(&json_pod().to_string());
    let value: Value = serde_json::from_str(&compact.text).unwrap();
    assert_eq!(value, first_object(&compact));
    let before = format!("{:#}", json_pod());
    let after = format!("{value:#}");
    for indent in ["  ", "    ", "\t"] {
        assert_eq!(round_trip(&before.replace("  ", indent)).text, after.replace("  ", indent));
    }
}

#[test]
fn json_escapes_are_read_and_kept() {
    let escapes = r#""\ud83d\ude00 \/ \u0000""#;
    let result = round_trip(&json_pod().to_string().replace("\"p\"", escapes));
    assert!(result.text.contains(escapes));
    assert_eq!(first_object(&result)["metadata"]["name"], "😀 / \0");
}

#[test]
fn json_objects_may_follow_one_another() {
    let result = round_trip(&format!("{0:#}\n{0}{0}\n", json_pod()));
    assert_eq!(result.notes.iter().map(|note| note.document).collect::<Vec<_>>(), [1, 2, 3]);
}

#[test]
fn line_ends_a_byte_order_mark_and_a_missing_last_newline_are_kept() {
    let plain = round_trip(DEPLOYMENT).text;
    let crlf = |text: &str| text.replace('\n', "\r\n");
    assert_eq!(round_trip(&crlf(DEPLOYMENT)).text, crlf(&plain));
    assert_eq!(round_trip(&format!("\u{feff}{DEPLOYMENT}")).text, format!("\u{feff}{plain}"));
    assert_eq!(round_trip(DEPLOYMENT.trim_end()).text, plain.trim_end());
}

#[test]
fn utf_16_becomes_utf_8() {
    let original = format!("# é😀\n{DEPLOYMENT}");
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        let bytes: Vec<_> = format!("\u{feff}{original}").encode_utf16().flat_map(order).collect();
        let text = inject(&bytes, &options()).unwrap().text;
        assert_eq!(uninject(text.as_bytes()).unwrap().text, original);
    }
}

#[test]
fn tags_explicit_keys_and_repeated_keys_are_no_obstacle() {
    for spec in [
        "  containers: !!seq\n  - !!map\n    name: !!str app\n",
        "  ? containers\n  : - name: app\n",
        "  containers:\n  -\n    name: app\n    args:\n    -\n    - a\n      b\n    -\n",
        "  volumes: [{name: old}]\n  containers: [{name: app}]\n  volumes: []\n",
    ] {
        let pod = first_object(&round_trip(&pod_with_spec(spec)));
        assert_eq!(names(&pod["spec"]["volumes"]), ["borough-identity", "borough-state"]);
    }
}

#[test]
fn a_lone_dash_in_a_flow_list_is_a_string() {
    let spec = "  containers: [{name: app, args: [-f, -, '-,', _, -]}]\n";
    let pod = first_object(&round_trip(&pod_with_spec(spec)));
    assert_eq!(pod["spec"]["containers"][0]["args"], json!(["-f", "-", "-,", "_", "-"]));
}

#[test]
fn objects_have_the_types_that_kubectl_gives_them() {
    let text = "a: [off, 'off', y, 0644, 089, 0x1f, 1_000, 1e3, 1.5, 1:30, 2001-01-01, !!str 1, \
                !!binary aGk=, ~, 10m]";
    let types = json!([
        false,
        "off",
        true,
        420,
        89,
        31,
        1000,
        1000,
        1.5,
        "1:30",
        "2001-01-01",
        "1",
        "hi",
        null,
        "10m"
    ]);
    assert_eq!(first_object(&uninject(text.as_bytes()).unwrap())["a"], types);
}
