//! The rules of injection, on seeded random manifests. `PROPTEST_CASES` asks for more of them.

use borough_manifest::{Outcome, inject, uninject};
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::Value;

use crate::{fixtures::*, writer::Writer};

#[derive(Debug, Clone)]
struct Manifest {
    text: String,
    objects: Vec<Value>,
}

fn manifest(writer: &mut Writer) -> Manifest {
    let objects: Vec<_> = (0..=writer.below(2)).map(|_| writer.deployment()).collect();
    let mut text = writer.pick(&["", "---\n", "# head\n", "%YAML 1.1\n---\n"]).to_owned();
    for (index, object) in objects.iter().enumerate() {
        if index > 0 {
            text += writer.pick(&["\n---\n", "\n--- # next\n", "\n...\n---\n", "\n---\n---\n"]);
        }
        text += &writer.document(object);
    }
    // A blank last line of a `|+` scalar needs its line break to count.
    text += if text.ends_with(' ') { "\n" } else { writer.pick(&["\n", "\n", "", "\n# tail"]) };
    let text = text.replace('\n', writer.pick(&["\n", "\n", "\r\n"]));
    Manifest { text, objects }
}

fn manifests() -> impl Strategy<Value = Manifest> {
    Just(()).prop_perturb(|(), rng| manifest(&mut Writer(rng)))
}

/// Manifests with a few characters lost, or replaced by something that means much to YAML.
fn damaged() -> impl Strategy<Value = String> {
    Just(()).prop_perturb(|(), rng| {
        let mut writer = Writer(rng);
        let mut pieces: Vec<_> = manifest(&mut writer).text.chars().map(String::from).collect();
        for _ in 0..=writer.below(3) {
            let marks = ["", "", " ", "\n", "\r", "\t", "-", ":", ",", "? ", "#", "é", "[", "}"];
            let words = [" *unused", " &unused ", " !t ", "<<: ", " |", "\"", "\u{feff}", "\n---"];
            let index = writer.below(pieces.len());
            pieces[index] = writer.pick(&[&marks[..], &words[..]].concat()).to_owned();
        }
        pieces.concat()
    })
}

/// Whether `after` has all of `before`, in order, with nothing but additions.
fn only_grew(before: &Value, after: &Value) -> bool {
    match (before, after) {
        (Value::Null, _) => true,
        (Value::Object(old), Value::Object(new)) => {
            let mut new = new.iter();
            old.iter().all(|(key, old)| new.any(|(k, new)| k == key && only_grew(old, new)))
        }
        (Value::Array(old), Value::Array(new)) => {
            let mut new = new.iter();
            old.iter().all(|old| new.any(|new| only_grew(old, new)))
        }
        _ => before == after,
    }
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn in_any_layout_injection_only_adds_and_can_be_repeated_and_undone(manifest in manifests()) {
        let result = round_trip(&manifest.text);
        let objects = result.objects().unwrap();
        prop_assert_eq!(objects.len(), manifest.objects.len());
        for (before, after) in manifest.objects.iter().zip(&objects) {
            prop_assert!(only_grew(before, after), "{}", result.text);
        }
    }

    #[test]
    fn another_reader_finds_the_same_objects_in_the_result(manifest in manifests()) {
        let result = inject(manifest.text.as_bytes(), &other_options()).unwrap();
        let read: Vec<Value> = serde_saphyr::from_multiple(&result.text).unwrap();
        prop_assert_eq!(read, result.objects().unwrap());
    }

    #[test]
    fn in_any_layout_a_document_with_no_pod_is_untouched(manifest in manifests()) {
        let text = manifest.text.replace("Deployment", "Unknown");
        prop_assert_eq!(inject(text.as_bytes(), &options()).unwrap().text, text);
    }

    #[test]
    fn a_damaged_manifest_is_refused_by_place_or_injected_rightly(text in damaged()) {
        match inject(text.as_bytes(), &options()) {
            Err(error) => prop_assert!(error.to_string().starts_with("document "), "{error}"),
            Ok(result) if !outcomes(&result).contains(&Outcome::Injected) => {
                prop_assert_eq!(result.text, text);
            }
            Ok(result) => prop_assert_eq!(uninject(result.text.as_bytes()).unwrap().text, text),
        }
    }
}
