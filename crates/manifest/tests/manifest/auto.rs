//! Auto-injection and `update`, which both start from a workload as a cluster holds it.

use borough_config::keys;
use borough_manifest::{
    Inject, Update,
    auto::{Change, Decision, decide, undo},
    inject, uninject, update,
};
use serde_json::{Value, json};

use crate::fixtures::*;

const SPEC: &str = "/spec/template/spec";

fn asking(wish: &str) -> Value {
    let mut live = first_object(&uninject(DEPLOYMENT.as_bytes()).unwrap());
    live["metadata"]["annotations"] = json!({"own": "x"});
    live["spec"]["template"]["metadata"]["annotations"] = json!({keys::INJECT: wish});
    live["spec"]["template"]["spec"]["containers"][0]["env"] =
        json!([{"name": "OWN", "value": "1"}]);
    live
}

fn edited(mut live: Value, pointer: &str, edit: impl FnOnce(&mut Value)) -> Value {
    edit(live.pointer_mut(pointer).unwrap());
    live
}

#[track_caller]
fn written(live: &Value, options: &Inject, is_rolling: bool, expected: Change) -> Value {
    match decide(live, options, is_rolling) {
        Decision::Write(object, change) if change == expected => object,
        other => panic!("{other:?}"),
    }
}

fn injected() -> Value {
    written(&asking("on"), &options(), false, Change::Injected)
}

fn with(plane: &str, image: &str) -> Inject {
    Inject { plane: plane.parse().unwrap(), image: image.parse().unwrap(), ..options() }
}

fn by_hand(live: &Value, options: &Inject) -> Value {
    first_object(&inject(live.to_string().as_bytes(), options).unwrap())
}

#[test]
fn defaults_and_another_order_cause_no_write_but_a_proxy_that_is_not_first_or_whole_does() {
    let reordered = edited(injected(), SPEC, |spec| {
        spec["initContainers"][0]["terminationMessagePath"] = json!("/dev/termination-log");
        spec["containers"][0]["env"].as_array_mut().unwrap().reverse();
    });
    assert_eq!(decide(&reordered, &options(), true), Decision::Leave);

    let edits: [&dyn Fn(&mut Value); 3] = [
        &|spec| spec["initContainers"].as_array_mut().unwrap().reverse(),
        &|spec| spec["containers"].as_array_mut().unwrap().push(json!({"name": "new"})),
        &|spec| spec["containers"][0]["env"] = Value::Null,
    ];
    for edit in edits {
        let mended = written(&edited(injected(), SPEC, edit), &options(), true, Change::Mended);
        assert_eq!(names(&mended.pointer(SPEC).unwrap()["initContainers"])[0], "borough-proxy");
        assert_eq!(decide(&mended, &options(), true), Decision::Leave);
    }
}

#[test]
fn a_plane_leaves_commands_alone_and_uses_the_library() {
    let original = edited(asking("on"), SPEC, |spec| {
        spec["initContainers"][0]["command"] = json!(["migrate"])
    });
    let live = written(&original, &options(), false, Change::Injected);
    let spec = live.pointer(SPEC).unwrap();
    assert_eq!(spec["initContainers"][1]["command"], json!(["migrate"]));
    assert_eq!(spec["containers"][0].get("command"), None);
    assert_eq!(
        names(&spec["containers"][0]["env"]),
        ["OWN", "BOROUGH_CONTAINER", "LD_AUDIT", "LD_PRELOAD"]
    );
    assert_eq!(borough_manifest::images_to_update(&live, &options()), []);
    assert_eq!(update(&live, &options()), Update::NotNeeded);
}

#[test]
fn a_new_image_waits_for_the_workloads_own_rollout() {
    let upgraded = with("team-a/main", "example.test/borough:next");
    assert_eq!(decide(&injected(), &upgraded, false), Decision::Leave);
    assert_eq!(update(&injected(), &upgraded), Update::ByRollout);
    assert!(
        !written(&injected(), &upgraded, true, Change::Mended).to_string().contains("borough:dev")
    );
}

#[test]
fn the_proxy_goes_with_the_wish_even_when_an_apply_has_deleted_the_record() {
    let original = edited(asking("on"), "/spec/template/metadata", |metadata| {
        drop(metadata.as_object_mut().unwrap().remove("annotations"))
    });
    let unasked = edited(injected(), "/spec/template/metadata", |metadata| {
        drop(metadata.as_object_mut().unwrap().remove("annotations"))
    });
    assert_eq!(written(&unasked, &options(), true, Change::Uninjected), original);
    assert_eq!(undo(&injected(), &options().plane), Some(asking("on")));
    assert_eq!(undo(&injected(), &"team-a/green".parse().unwrap()), None);
}

#[test]
fn only_a_plane_that_is_named_takes_a_workload_from_another_and_none_from_inject() {
    let green = with("team-a/green", "example.test/borough:dev");
    assert_eq!(decide(&injected(), &green, true), Decision::Leave);
    assert_eq!(decide(&asking("team-a/green"), &options(), true), Decision::Leave);
    let named = edited(injected(), "/spec/template/metadata/annotations", |annotations| {
        annotations[keys::INJECT] = json!("team-a/green")
    });
    assert_eq!(decide(&named, &options(), true), Decision::Leave);
    let moved = written(&named, &green, true, Change::Mended);
    assert!(
        [&options(), &green].iter().all(|plane| decide(&moved, plane, true) == Decision::Leave)
    );

    let manual = by_hand(&asking("on"), &with("team-a/main", "example.test/borough:own"));
    assert_eq!(
        (decide(&manual, &options(), true), undo(&manual, &options().plane)),
        (Decision::Leave, None)
    );
}

#[test]
fn what_would_be_fought_over_or_cannot_work_is_skipped_with_its_reason() {
    let launcher = edited(asking("on"), "/spec/template", |template| {
        template["metadata"]["annotations"][keys::TAKEOVER] = json!("launcher");
        template["spec"]["containers"][0]["command"] = json!(["web"]);
    });
    for (live, cause) in [
        (launcher, "its own command"),
        (
            edited(asking("on"), SPEC, |spec| {
                spec["securityContext"] = json!({"sysctls": [{"name": "a", "value": "1"}]})
            }),
            "its own sysctls",
        ),
        (edited(asking("on"), SPEC, |spec| spec["hostNetwork"] = json!(true)), "hostNetwork"),
        (
            edited(asking("on"), "/metadata", |metadata| {
                metadata["ownerReferences"] = json!([{"kind": "Kafka", "controller": true}])
            }),
            "a Kafka controls it",
        ),
        (
            edited(asking("on"), "/spec/template/metadata/annotations", |annotations| {
                annotations[keys::CAPTURE] = json!("magic")
            }),
            "capture mode",
        ),
    ] {
        assert!(
            matches!(decide(&live, &options(), false), Decision::Skip(reason) if reason.contains(cause)),
            "{cause}"
        );
    }
}

#[test]
fn an_update_changes_the_image_alone_whatever_the_options_were() {
    let mut chosen = Inject { plane: options().plane, access_log: true, ..other_options() };
    for (capture, takeover) in
        [(None, "off"), (None, "launcher"), (None, "preload"), (Some("nftables"), "preload")]
    {
        (chosen.capture, chosen.takeover) =
            (capture.map(|mode| mode.parse().unwrap()), takeover.parse().ok());
        let mut live = by_hand(&asking("on"), &chosen);
        let expected = by_hand(&asking("on"), &Inject { image: options().image, ..chosen.clone() });
        (live["status"], live["metadata"]["resourceVersion"]) = (json!({}), json!("7"));
        assert_eq!(update(&live, &options()), Update::Manifest(expected.clone()));
        assert_eq!(update(&expected, &options()), Update::NotNeeded);
        assert_eq!(
            update(&live, &with("team-a/green", "example.test/borough:dev")),
            Update::NotNeeded
        );
    }
}

#[test]
fn an_update_adds_the_pull_secrets_of_the_new_image() {
    let old = Inject { image_pull_secrets: vec!["old".into()], ..with("team-a/main", "b:1") };
    let new = Inject { image_pull_secrets: vec!["old".into(), "new".into()], ..options() };
    let Update::Manifest(updated) = update(&by_hand(&asking("on"), &old), &new) else { panic!() };
    assert_eq!(names(&updated.pointer(SPEC).unwrap()["imagePullSecrets"]), ["old", "new"]);
}

#[test]
fn an_update_starts_from_what_was_last_applied_unless_the_template_has_changed_since() {
    let applied = by_hand(&asking("on"), &with("team-a/main", "example.test/borough:old"));
    let mut live = applied.clone();
    live["metadata"]["annotations"]["kubectl.kubernetes.io/last-applied-configuration"] =
        json!(applied.to_string());
    live["spec"]["replicas"] = json!(9);
    assert_eq!(update(&live, &options()), Update::Manifest(by_hand(&asking("on"), &options())));

    let live = edited(live, SPEC, |spec| spec["containers"][0]["image"] = json!("web:2"));
    assert!(
        matches!(update(&live, &options()), Update::Manifest(manifest) if manifest.to_string().contains("web:2"))
    );
}

#[test]
fn what_its_owner_sets_after_the_injection_stays_the_owners() {
    let longer = edited(injected(), SPEC, |spec| {
        spec["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"] = json!(20)
    });
    assert_eq!(decide(&longer, &options(), true), Decision::Leave);

    let sysctls = edited(injected(), SPEC, |spec| {
        spec["securityContext"]["sysctls"] = json!([{"name": "a", "value": "1"}])
    });
    assert!(
        matches!(decide(&sysctls, &options(), true), Decision::Skip(reason) if reason.contains("keeps the proxy"))
    );

    let mut with_variables = asking("on");
    with_variables["spec"]["template"]["metadata"]["annotations"][keys::PROXY_VARIABLES] =
        json!("on");
    let proxied = edited(
        written(&with_variables, &options(), false, Change::Injected),
        SPEC,
        |spec| {
            let variables = spec["containers"][0]["env"].as_array_mut().unwrap();
            variables.iter_mut().find(|variable| variable["name"] == "HTTP_PROXY").unwrap()["value"] =
                json!("http://own:1");
        },
    );
    let mended = written(&proxied, &options(), true, Change::Mended);
    assert_eq!(
        names(&mended.pointer(SPEC).unwrap()["containers"][0]["env"]),
        ["OWN", "HTTP_PROXY", "BOROUGH_CONTAINER", "LD_AUDIT", "LD_PRELOAD"]
    );
}

#[test]
fn an_update_leaves_the_replicas_to_an_autoscaler() {
    let mut applied = by_hand(&asking("on"), &with("team-a/main", "example.test/borough:old"));
    applied["spec"].as_object_mut().unwrap().remove("replicas");
    applied.pointer_mut(SPEC).unwrap()["containers"][0]["resources"] =
        json!({"limits": {"cpu": 0.5}});
    for (cpu, expected) in [("500m", json!(0.5)), ("2", json!("2"))] {
        let mut live = edited(applied.clone(), SPEC, |spec| {
            spec["containers"][0]["resources"]["limits"]["cpu"] = json!(cpu)
        });
        live["metadata"]["annotations"]["kubectl.kubernetes.io/last-applied-configuration"] =
            json!(applied.to_string());
        live["spec"]["replicas"] = json!(9);
        let Update::Manifest(manifest) = update(&live, &options()) else { panic!() };
        assert_eq!(manifest["spec"]["replicas"], Value::Null);
        assert_eq!(
            manifest.pointer(SPEC).unwrap()["containers"][0]["resources"]["limits"]["cpu"],
            expected
        );
    }
}

#[test]
fn a_workload_whose_record_is_of_a_later_release_is_not_rewritten() {
    let text = injected().to_string().replace(r#"\"format\":2"#, r#"\"format\":3"#);
    let live: Value = serde_json::from_str(&text).unwrap();
    let decision = decide(&live, &with("team-a/main", "example.test/borough:next"), true);
    assert!(
        matches!(&decision, Decision::Skip(cause) if cause.contains("format 3")),
        "{decision:?}"
    );
    assert_eq!(undo(&live, &options().plane), None);
    assert!(uninject(text.as_bytes()).is_err());
}
