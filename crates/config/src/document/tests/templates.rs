use proptest::prelude::*;

use super::*;

fn with(pointer: &str, value: Value) -> Result<TemplateSpec, Flaw> {
    let mut spec = json!({
        "claimants": {"namespaces": ["shop"]},
        "parameters": {
            "note": {"type": "string", "default": ""},
            "size": {"type": "integer", "minimum": 1, "maximum": 9, "default": 1},
            "user": {"type": "string", "pattern": "[a-z]+|root", "default": "app"},
        },
        "objects": [{"apiVersion": "a.test/v1", "kind": "Db", "metadata": {"name": "${instance}"}, "spec": {}}],
        "outputs": {},
    });
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    spec.pointer_mut(parent).unwrap()[key] = value;
    match Document::read(
        &json!({"apiVersion": API_VERSION, "kind": "Template", "metadata": {"name": "db"}, "spec": spec}),
    )? {
        Document::Template(template) => Ok(template.spec),
        other => panic!("{other:?}"),
    }
}

fn filled(spec: Value, given: Value) -> Result<Value, String> {
    let template = with("/objects/0/spec", spec).unwrap();
    let claim =
        serde_json::from_value(json!({"template": "store/db", "parameters": given})).unwrap();
    let parameters = template.resolve(&claim).map_err(|flaw| flaw.to_string())?;
    let filling = Filling {
        instance: "db-1".into(),
        claim_namespace: "shop".parse().unwrap(),
        claim_name: "orders".into(),
        parameters,
    };
    Ok(filling.fill(&template.objects[0])?["spec"].take())
}

#[test]
fn a_whole_placeholder_keeps_its_type_and_any_other_is_text() {
    let spec = json!([
        "${params.size}",
        "${params.size:text}",
        "${params.size}Gi",
        "${claim.namespace}/${claim.name} ${instance}",
        "$${HOME} $HOME"
    ]);
    assert_eq!(
        filled(spec, json!({"size": 3})).unwrap(),
        json!([3, "3", "3Gi", "shop/orders db-1", "${HOME} $HOME"])
    );
}

#[test]
fn a_value_of_the_wrong_type_or_out_of_bounds_is_refused() {
    for (given, words) in [
        (json!({"size": "3"}), "size: expected a whole number from 1 up to 9"),
        (json!({"size": 0}), "from 1"),
        (json!({"size": 10}), "up to 9"),
        (json!({"size": 1.5}), "a whole number"),
        (json!({"note": true}), "expected a string"),
        (json!({"note": {"a": "b"}}), "expected a string"),
        (json!({"note": "a".repeat(254)}), "up to 253"),
        (json!({"note": "a\nb: c"}), "no line break"),
        (json!({"note": "$(PASSWORD)"}), "or $("),
        (json!({"user": "a; root"}), "that matches"),
        (json!({"sise": 1}), "did you mean size"),
    ] {
        let error = filled(json!({}), given).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
    for spec in [json!("${params.note}".repeat(1100)), json!(vec!["${params.note}"; 1100])] {
        assert!(filled(spec, json!({"note": "a".repeat(253)})).unwrap_err().contains("256 KiB"));
    }
    let claim = json!({"template": "store/db", "parameters": {"note": "a".repeat(17_000)}});
    let claim = json!({"apiVersion": API_VERSION, "kind": "Claim", "metadata": {"name": "a"}, "spec": claim});
    assert!(Document::read(&claim).unwrap_err().problem.contains("16 KiB"));
}

#[test]
fn a_template_in_which_a_claimant_could_choose_more_than_a_value_is_refused() {
    let binding = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "RoleBinding", "metadata": {"name": "${instance}"}, "roleRef": {"name": "${params.note}"}});
    let role = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": {"name": "${instance}"}, "rules": [{"resourceNames": ["${claim.name}"]}]});
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "${instance}"}});
    for (pointer, value, words) in [
        ("/objects/0/metadata/name", json!("shared"), "two claimants would share it"),
        ("/objects/0/metadata/name", json!("$${instance}"), "two claimants would share it"),
        ("/objects/0/metadata/name", json!("${instance}-${params.note}"), "no placeholder but"),
        ("/objects/0/metadata/name", json!("../${instance}"), "lower-case"),
        ("/objects/0/metadata/namespace", json!("bank"), "leave out metadata.namespace"),
        ("/objects/0/metadata/labels", json!({"a": "${params.note}"}), "metadata cannot hold"),
        ("/objects/0/metadata/labels", json!("a"), "a mapping of strings"),
        ("/objects/0/kind", json!("${params.note}"), "not one that Kubernetes could have"),
        ("/objects/0/apiVersion", json!("a/../v1"), "not one that Kubernetes could have"),
        ("/objects/0/spec", json!({"ref": {"kind": "${params.note}"}}), "a kind cannot hold"),
        (
            "/objects/0/spec",
            json!({"template": {"metadata": {"a": "${params.note}"}}}),
            "metadata cannot hold",
        ),
        ("/objects/0/spec", json!({"${params.note}": 1}), "a key cannot hold"),
        (
            "/objects/0/spec",
            json!(["${params.nota}"]),
            "spec.objects[0].spec[0]: unknown parameter; did you mean note",
        ),
        ("/objects/0/spec", json!("${HOME}"), "unknown placeholder"),
        ("/objects/0/spec", json!("${instance"), "not closed"),
        ("/objects", json!([binding]), "what is granted"),
        ("/objects", json!([role]), "what is granted"),
        ("/objects/0/spec", json!("a".repeat(66_000)), "64 KiB at most"),
        ("/objects", json!([secret, secret]), "another object"),
        ("/objects", json!([7]), "needs apiVersion"),
        ("/objects", json!([]), "at least one"),
        ("/outputs/key", json!({"secret": "${params.note}", "key": "a"}), "no placeholder but"),
        ("/outputs/key", json!({"secret": "a", "key": "${params.note}"}), "a key cannot hold"),
        ("/outputs/key", json!({"secret": "a"}), "either secret and key"),
        ("/parameters/size/default", json!(10), "does not fit"),
        ("/parameters/size/maxium", json!(10), "did you mean maximum"),
        ("/parameters/note/minimum", json!(1), "only an integer"),
        ("/parameters/note/pattern", json!("a)|(b"), "pattern cannot be used"),
        ("/claimants/maxEach", json!(101), "100 is the most"),
    ] {
        let flaw = with(pointer, value).unwrap_err().to_string();
        assert!(flaw.contains(words), "{pointer}: {flaw}");
    }
}

proptest! {
    #[test]
    fn a_string_is_refused_or_stays_the_plain_value_that_it_was(note in r#"(\$\{instance\}|\$\{params\.size\}|[-$({}:"'#&*\n a1]){0,12}"#) {
        if let Ok(spec) = filled(json!({"a": "${params.note}", "b": "<${params.note}>"}), json!({"note": note})) {
            prop_assert_eq!(spec, json!({"a": note, "b": format!("<{note}>")}));
        }
    }
}
