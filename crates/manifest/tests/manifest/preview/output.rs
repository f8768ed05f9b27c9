//! What is printed: no secret, and nobody's text as anything but text.

use borough_manifest::preview::{Live, MAX_MARKDOWN_BYTES, NOT_CHECKED, Report};
use proptest::prelude::*;
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};
use serde_json::json;

use super::{config_map, report, report_with};

/// What a renderer would format, link or run: all that is outside code.
fn prose(markdown: &str) -> String {
    let mut prose = String::new();
    let mut is_code = false;
    for event in Parser::new_ext(markdown, Options::all()) {
        match event {
            Event::Start(Tag::CodeBlock(_)) => is_code = true,
            Event::End(TagEnd::CodeBlock) => is_code = false,
            Event::Code(_) => {}
            Event::Text(_) if is_code => {}
            other => prose += &format!("{other:?}\n"),
        }
    }
    prose
}

/// With `text` as an object's name, a key, a value, a person and an error.
fn comment_with(text: &str) -> String {
    let binding = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "RoleBinding",
        "metadata": {"name": format!("a{}", text.replace(['/', '%'], ""))},
        "roleRef": {"kind": "Role", "name": text},
        "subjects": [{"kind": "User", "name": text}],
    });
    let unserved =
        json!({"apiVersion": "v1", "kind": format!("`{text}"), "metadata": {"name": "a"}});
    let settings = config_map("a", json!({text: format!("{text}\n{text}")}));
    let mut report = report(&config_map("a", json!({})), &format!("{binding}{unserved}{settings}"));
    report.errors.push(text.to_owned());
    report.to_markdown()
}

proptest! {
    #[test]
    fn names_and_values_stay_text_in_the_markdown(
        parts in prop::collection::vec(prop::sample::select(vec![
            "`", "```", "````````````````````", "~~~", "\n", "\r", "\n\n", " ", "\\", "|", "# ", "**", "$",
            "<img src=x>", "<!--", "[a](b)", "@all", "\n/merge", "\u{2028}", "\u{202e}", "\x1b[2J", "a",
        ]), 1..8),
    ) {
        let comment = comment_with(&parts.concat());
        prop_assert_eq!(prose(&comment), prose(&comment_with("plain")), "{}", comment);
        let steers = comment.contains(['\x1b', '\r', '\u{202e}']) || comment.contains("\n/");
        prop_assert!(!steers, "{}", comment);
    }
}

#[test]
fn a_long_answer_is_cut_to_fit_a_comment_and_still_names_each_object() {
    let large = |index| config_map(&format!("map-{index}"), json!({"a": "a line\n".repeat(2000)}));
    let comment = report("", &(0..100).map(large).collect::<String>()).to_markdown();
    assert!(comment.len() <= MAX_MARKDOWN_BYTES, "{}", comment.len());
    assert!(comment.contains("map-99`") && comment.contains("left out to fit"));
    assert!(prose(&comment).contains("quota and the deployer") && comment.contains(NOT_CHECKED));
}

#[test]
fn a_dropped_field_reads_as_removed_or_reset_and_a_text_by_its_lines() {
    let live = config_map("a", json!({"gone": "1", "text": "one\ntwo\nthree\n"}));
    let report = report(&live, &config_map("a", json!({"text": "one\n2\u{202e}\nthree\n"})));
    let expected = [
        "@@ data.gone: removed or reset to its default @@",
        "- \"1\"",
        "@@ data.text @@",
        "  one",
        "- two",
        "+ 2\\u{202e}",
        "  three",
    ];
    assert_eq!(report.objects[0].diff, expected);
}

#[test]
fn no_value_of_a_secret_is_printed_wherever_it_stands() {
    let secret =
        |rest: &str| format!("{{apiVersion: v1, kind: Secret, metadata: {{name: a}}, {rest}}}");
    let template = "{apiVersion: borough.mesh/v1, kind: Template, metadata: {name: a, namespace: store}, spec: {claimants: {namespaces: []}, objects: [{apiVersion: v1, kind: Secret, metadata: {name: '${instance}'}, stringData: {a: VALUE}}]}}";
    for shape in [
        secret("stringData: {a: VALUE}"),
        secret("data: {a: VALUE}"),
        secret("stringdata: {a: VALUE}"),
        secret("stringData: VALUE"),
        secret("data: [VALUE]"),
        "{apiVersion: v1, kind: Secret, metadata: {name: a, annotations: {copy: VALUE}}}".to_owned(),
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}, data: {key: 'PRIVATE KEY----- VALUE'}}".to_owned(),
        template.to_owned(),
    ] {
        let [old, new] = ["hunter1", "hunter2"].map(|value| shape.replace("VALUE", value));
        let reports: [Report; 4] = [
            report("", &new),
            report(&old, &new),
            report_with(&old, Some(&old), "", |live| live),
            report_with("", Some(&old), &new, |_| Live::Forbidden),
        ];
        for report in reports {
            let printed = format!("{report:?}{}{}", report.to_json(), report.to_markdown());
            assert!(!printed.contains("hunter"), "{printed}");
            assert!(report.objects[0].diff.iter().any(|line| line.contains("(hidden")), "{printed}");
        }
    }
}

#[test]
fn the_json_keeps_its_names() {
    let report = report(&config_map("a", json!({"a": "1"})), &config_map("a", json!({"a": "2"})));
    let mut answer = report.to_json();
    assert!(answer["objects"][0]["unknowns"].take().is_array());
    assert_eq!(answer["objects"][0]["result"].take()["data"], json!({"a": "2"}));
    let object = json!({
        "apiVersion": "v1", "kind": "ConfigMap", "namespace": "team-a", "name": "a",
        "action": "update", "comparedWith": "live", "method": "client-side",
        "fields": [{"path": "data.a", "change": "changed", "before": "1", "after": "2"}],
        "failures": [], "unknowns": null, "result": null,
    });
    let unchecked = ["admission", "quota", "rights"];
    assert_eq!(
        answer,
        json!({"verdict": "changed", "objects": [object], "effects": [], "errors": [], "notChecked": unchecked})
    );
}
