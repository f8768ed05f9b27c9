//! Containers with no command, which get their images' behind the launcher.

use borough_manifest::{
    Image, ImageUse, Inject, Outcome, Update, images_to_inject, images_to_update, inject,
    objects_in, patches, uninject, update,
};
use serde_json::{Value, json};

use crate::fixtures::*;

const LAUNCHER: &str = "/.borough/launcher";
const WEB: &str = "/spec/template/spec/containers/0";

/// The container `app` with these fields, injected when its image has this ENTRYPOINT and CMD.
fn injected(mut app: Value, entrypoint: &[&str], cmd: &[&str]) -> Value {
    app["name"] = json!("app");
    app["image"] = json!("app:1");
    let mut options = offline();
    read(&mut options, "app:1", entrypoint, cmd);
    let original = pod(json!({"spec": {"containers": [app]}}));
    first_object(&round_trip_with(&original, &options))["spec"]["containers"][0].take()
}

fn again(object: &Value, options: &Inject) -> Value {
    first_object(&inject(object.to_string().as_bytes(), options).unwrap())
}

fn with_image(mut deployment: Value, image: &str) -> Value {
    deployment.pointer_mut(WEB).unwrap()["image"] = json!(image);
    deployment
}

fn deployment() -> Value {
    first_object(&round_trip(DEPLOYMENT))
}

#[test]
fn a_container_runs_what_kubernetes_would_have_run() {
    for (own, command, args) in [
        (json!({}), json!([LAUNCHER, "entry"]), json!(["cmd"])),
        (json!({"command": [], "args": []}), json!([LAUNCHER, "entry"]), json!(["cmd"])),
        (json!({"command": null, "args": null}), json!([LAUNCHER, "entry"]), json!(["cmd"])),
        (json!({"args": ["$(A)"]}), json!([LAUNCHER, "entry"]), json!(["$(A)"])),
        (json!({"args": ["cmd"]}), json!([LAUNCHER, "entry"]), json!(["cmd"])),
        (json!({"command": ["entry"]}), json!([LAUNCHER, "entry"]), Value::Null),
        (json!({"command": ["own"], "args": ["a"]}), json!([LAUNCHER, "own"]), json!(["a"])),
    ] {
        let app = injected(own.clone(), &["entry"], &["cmd"]);
        assert_eq!((&app["command"], &app["args"]), (&command, &args), "{own}");
    }
}

#[test]
fn an_image_may_have_only_an_entrypoint_or_only_a_cmd() {
    let app = injected(json!({}), &[], &["cmd"]);
    assert_eq!((&app["command"], &app["args"]), (&json!([LAUNCHER]), &json!(["cmd"])));
    assert_eq!(injected(json!({}), &["entry"], &[]).get("args"), None);
}

#[test]
fn the_kubelet_does_not_expand_an_images_words() {
    let app = injected(json!({}), &["sh", "-c", "echo $(HOME) $$"], &["$A", "", "a\nb"]);
    assert_eq!(app["command"][3], "echo $$(HOME) $$$$");
    assert_eq!(app["args"], json!(["$$A", "", "a\nb"]));
}

#[test]
fn the_image_stays_as_written_and_is_named_to_the_launcher() {
    let app = injected(json!({}), &["entry"], &[]);
    assert_eq!(app["image"], "app:1");
    assert_eq!(names(&app["env"]), ["BOROUGH_CONTAINER", "BOROUGH_ENTRYPOINT_IMAGE", "LD_AUDIT"]);
    assert_eq!(app["env"][1]["value"], "app:1");
}

#[test]
fn words_that_the_owner_writes_later_stay_the_owners() {
    let migrate = "/spec/template/spec/initContainers/1";
    for (field, words, expected) in [
        ("args", json!(["own"]), json!({"args": ["own"]})),
        (
            "command",
            json!([LAUNCHER, "own"]),
            json!({"command": ["own"], "args": ["web", "--port=80"]}),
        ),
    ] {
        let mut edited = deployment();
        edited.pointer_mut(migrate).unwrap()[field] = words.clone();
        assert_eq!(again(&edited, &options()).pointer(migrate).unwrap()[field], words);
        let bare = first_object(&uninject(edited.to_string().as_bytes()).unwrap());
        let container = &bare["spec"]["template"]["spec"]["initContainers"][0];
        assert_eq!(container.get("command"), expected.get("command"));
        assert_eq!(container["args"], expected["args"]);
    }
}

#[test]
fn offline_each_container_that_is_not_covered_is_named() {
    let notes = round_trip_with(DEPLOYMENT, &offline()).notes;
    assert_eq!(notes.len(), 3);
    for (note, name) in notes[1..].iter().zip(["migrate", "web"]) {
        let note = note.to_string();
        assert!(note.contains(&format!("container {name} has no command")), "{note}");
        assert!(note.ends_with("write its command, or leave out --offline"), "{note}");
    }
}

#[test]
fn offline_a_recorded_entrypoint_is_kept_while_the_image_is_the_same() {
    let once = round_trip(DEPLOYMENT).text;
    assert_eq!(outcomes(&inject(once.as_bytes(), &offline()).unwrap()), [Outcome::Unchanged]);
    assert_eq!(patches(once.as_bytes(), &offline()), patches(DEPLOYMENT.as_bytes(), &options()));

    let changed = again(&with_image(deployment(), "web:2"), &offline());
    assert_eq!(changed.pointer(WEB).unwrap().get("command"), None);
}

#[test]
fn another_image_or_a_moved_tag_gives_another_command() {
    for image in ["web:1", "web:2"] {
        let mut options = options();
        read(&mut options, image, &["/new"], &[]);
        let live = with_image(deployment(), image);
        assert!(images_to_update(&live, &offline()).iter().any(|used| used.image.name == image));
        let expected = again(&live, &options);
        assert_eq!(expected.pointer(WEB).unwrap()["command"], json!([LAUNCHER, "/new"]));
        assert_eq!(update(&live, &options), Update::Manifest(expected.clone()));
        assert_eq!(update(&expected, &options), Update::NotNeeded);
    }
}

#[test]
fn an_update_covers_what_was_injected_offline() {
    let live = first_object(&round_trip_with(DEPLOYMENT, &offline()));
    assert_eq!(update(&live, &offline()), Update::NotNeeded);
    assert_eq!(update(&live, &options()), Update::Manifest(deployment()));
}

#[test]
fn an_image_comes_with_its_pods_architecture_and_credentials() {
    let original = pod(json!({"metadata": {"namespace": "shop"}, "spec": {
        "nodeSelector": {"kubernetes.io/arch": "arm64"},
        "serviceAccountName": "web",
        "imagePullSecrets": [{"name": "own"}],
    }}));
    let options = Inject { image_pull_secrets: vec!["added".into()], ..offline() };
    let expected = ImageUse {
        image: Image { name: "app:1".into(), architecture: Some("arm64".into()) },
        namespace: Some("shop".into()),
        service_account: "web".into(),
        pull_secrets: vec!["own".into(), "added".into()],
    };
    assert_eq!(images_to_inject(&objects_in(original.as_bytes()).unwrap(), &options), [expected]);
}

#[test]
fn no_image_is_read_for_a_container_that_would_not_use_it() {
    for fields in [
        json!({"spec": {"containers": [{"name": "a", "image": "a:1", "command": ["a"]}]}}),
        json!({"spec": {"hostNetwork": true}}),
        json!({"metadata": {"annotations": {"borough.mesh/takeover": "preload"}}}),
        json!({"metadata": {"annotations": {"borough.mesh/takeover": "off"}}}),
        json!({"metadata": {"annotations": {"borough.mesh/capture": "nftables"}}}),
    ] {
        assert_eq!(images_to_inject(&objects_in(pod(fields).as_bytes()).unwrap(), &offline()), []);
    }
}

#[test]
fn a_command_that_is_no_list_is_refused() {
    let original = pod(json!({"spec": {"containers": [{"name": "a", "command": "a b"}]}}));
    assert!(refusal(original).ends_with("spec.containers.0.command must be a list"));
}
