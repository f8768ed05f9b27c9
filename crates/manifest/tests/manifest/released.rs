//! Manifests whose record has format 1, as the release that wrote that format injected them.

use borough_config::keys;
use borough_manifest::{
    Update,
    auto::{Change, Decision, decide},
    inject, objects_in, uninject, update,
};
use serde_json::{Value, json};

use crate::fixtures::*;

const ORIGINAL: &str = include_str!("released/original.yaml");
const DEFAULT: &str = include_str!("released/default.yaml");
const LAUNCHER: &str = include_str!("released/launcher.yaml");

fn object(text: &str) -> Value {
    objects_in(text.as_bytes()).unwrap().remove(0)
}

#[test]
fn uninject_gives_back_the_original_bytes() {
    for released in [DEFAULT, LAUNCHER] {
        assert_eq!(uninject(released.as_bytes()).unwrap().text, ORIGINAL);
    }
}

#[test]
fn a_launcher_that_a_plane_put_in_is_taken_out_too() {
    let released = LAUNCHER.replace(r#""format":1"#, r#""format":1,"auto":true"#);
    assert_eq!(uninject(released.as_bytes()).unwrap().text, ORIGINAL);
}

#[test]
fn inject_ends_as_if_it_had_started_from_the_original() {
    for released in [DEFAULT, LAUNCHER] {
        assert_eq!(
            inject(released.as_bytes(), &options()).unwrap().text,
            round_trip(ORIGINAL).text
        );
    }
}

#[test]
fn update_moves_to_the_launcher_and_drops_the_proxy_variables() {
    for released in [DEFAULT, LAUNCHER] {
        let Update::Manifest(updated) = update(&object(released), &options()) else { panic!() };
        assert_eq!(updated, first_object(&round_trip(ORIGINAL)));
        assert!(released.contains("HTTP_PROXY") && !updated.to_string().contains("HTTP_PROXY"));
    }
}

#[test]
fn update_keeps_preload_where_it_was_asked_for_by_name() {
    let mut annotated = object(DEFAULT);
    annotated["spec"]["template"]["metadata"]["annotations"][keys::TAKEOVER] = json!("preload");
    let mut flagged = object(DEFAULT);
    flagged["spec"]["template"]["spec"]["containers"][0]["envFrom"] = json!([{"prefix": "A"}]);
    for live in [annotated, flagged] {
        let Update::Manifest(updated) = update(&live, &options()) else { panic!() };
        assert!(!updated.to_string().contains("/.borough/launcher"));
    }
}

#[test]
fn a_plane_upgrades_its_own_only_at_their_next_rollout_even_under_the_same_image_tag() {
    let mut live = object(&DEFAULT.replace(r#""format":1"#, r#""format":1,"auto":true"#));
    live["spec"]["template"]["metadata"]["annotations"][keys::INJECT] = json!("on");
    assert_eq!(decide(&live, &options(), false), Decision::Leave);
    assert_eq!(update(&live, &options()), Update::ByRollout);

    let Decision::Write(mended, Change::Mended) = decide(&live, &options(), true) else { panic!() };
    let text = mended.to_string();
    assert!(
        text.contains("LD_AUDIT")
            && !text.contains("HTTP_PROXY")
            && !text.contains("ld.so.preload")
    );
    assert_eq!(decide(&mended, &options(), true), Decision::Leave);
}
