//! Documents: what the CLI accepts, the plane reads the same from its ConfigMap.

use borough_config::document::{DATA_KEY, Document, DocumentRef, Filling};
use borough_manifest::{read_carried, read_documents, read_own_file, render, target_of_broken};
use serde_json::json;

pub fn seeds() -> Vec<Vec<u8>> {
    super::owned(&[
        include_str!("../../../examples/documents.yaml"),
        include_str!("../../../examples/policy.yaml"),
        include_str!("../../../examples/egress.yaml"),
        include_str!("../../../examples/project.yaml"),
        include_str!("../../../examples/rollout.yaml"),
        include_str!("../../../examples/tracing.yaml"),
        include_str!("../../../examples/claims/bucket.yaml"),
        include_str!("../../../examples/claims/claim.yaml"),
        include_str!("../../../examples/routes.yaml"),
    ])
}

pub fn run(input: &[u8]) -> bool {
    let _ = (read_own_file(input), target_of_broken(str::from_utf8(input).ok()));
    let Ok(entries) = read_documents(input, super::now(), |_| Ok(())) else { return false };
    entries.iter().flatten().filter_map(|entry| entry.document()).for_each(check);
    entries.iter().all(Result::is_ok)
}

fn check(document: &Document) {
    for object in render(&"a/main".parse().unwrap(), document).unwrap_or_default() {
        let Some(text) = object["data"][DATA_KEY].as_str() else { continue };
        let carrier =
            DocumentRef::of_config_map(object["metadata"]["name"].as_str().unwrap()).unwrap();
        let carried = read_carried(&carrier, Some(text)).unwrap();
        // Roots are written anew, in their one spelling.
        let [read, meant] = [&carried, document].map(|it| {
            let mut spec = it.to_value()["spec"].take();
            spec["roots"].take();
            spec
        });
        assert_eq!(read, meant);
    }
    let Document::Template(template) = document else { return };
    let hostile =
        template.spec.parameters.keys().map(|name| (name.clone(), json!("${instance}\nkind: x")));
    let filling = Filling {
        instance: "i".into(),
        claim_namespace: "a".parse().unwrap(),
        claim_name: "c".into(),
        parameters: hostile.collect(),
    };
    for object in &template.spec.objects {
        let Ok(filled) = filling.fill(object) else { continue };
        assert_eq!(
            [&filled["apiVersion"], &filled["kind"]],
            [&object["apiVersion"], &object["kind"]]
        );
        assert!(!filled["metadata"].to_string().contains("${instance}\\nkind: x"));
    }
}
