use borough_cluster::model::ConfigMap;

use super::*;
use crate::documents::fixtures::{config_map, in_home};

fn offer(name: &str, config_map_uid: &str, spec: &str) -> Arc<ConfigMap> {
    let text = format!(
        "{{apiVersion: borough.mesh/v1, kind: Member, metadata: {{name: {name}}}, spec: {spec}}}"
    );
    config_map(&format!("member.{name}"), config_map_uid, &text)
}

/// `lab` was offered by the ConfigMap `c1`, and has consented with the UID `n1`.
fn pin_after(config_maps: &[Arc<ConfigMap>]) -> Option<Option<String>> {
    let record = OfferRecord {
        config_map_uid: "c1".into(),
        namespace_uid: "n1".parse().ok(),
        joined: true,
        ..OfferRecord::default()
    };
    let before = [("lab".parse().unwrap(), record)].into();
    let mut records = in_home(config_maps).admit(MemberRules::default(), &before).records;
    Some(records.pop_first()?.1.namespace_uid.map(|uid| uid.to_string()))
}

#[test]
fn a_pin_outlasts_applying_the_offer_again_but_not_making_it_anew() {
    assert_eq!(pin_after(&[offer("lab", "c1", "{}")]), Some(Some("n1".into())));
    assert_eq!(pin_after(&[offer("lab", "c2", "{}")]), Some(None));
    assert_eq!(pin_after(&[offer("lab", "c1", "{uid: n2}")]), Some(Some("n2".into())));
    assert_eq!(pin_after(&[]), None);
}

#[test]
fn an_invalid_offer_keeps_its_last_valid_version_and_a_new_one_opens_nothing() {
    assert_eq!(pin_after(&[offer("lab", "c1", "{uuid: n2}")]), Some(Some("n1".into())));
    assert_eq!(pin_after(&[offer("lab", "c2", "{uuid: n2}")]), None);
}

#[test]
fn the_offer_past_the_limit_is_rejected_and_none_that_stood() {
    let config_maps: Vec<_> =
        (0..=MAX_OFFERS).map(|index| offer(&format!("n{index}"), "c", "{}")).collect();
    let before = in_home(&config_maps[1..])
        .admit(MemberRules::default(), &Records::<OfferRecord>::new())
        .records;
    let admission = in_home(&config_maps).admit(MemberRules::default(), &before);
    assert_eq!(admission.records, before);
    assert!(admission.results()[0].rejection.as_ref().unwrap().cause.contains("100 offers"));
}

#[test]
fn only_a_pinned_offer_that_a_plane_finds_at_its_first_start_counts_as_restored() {
    let is_restored = |is_first_start, spec| {
        let config_maps = [offer("lab", "c1", spec)];
        let admission = in_home(&config_maps)
            .admit(MemberRules { is_first_start }, &Records::<OfferRecord>::new());
        admission.records.values().any(|offer| offer.is_restored)
    };
    assert!(is_restored(true, "{uid: n1}"));
    assert!(!is_restored(true, "{}"));
    assert!(!is_restored(false, "{uid: n1}"));
}
