use super::*;
use crate::documents::fixtures::filing;

fn offer(name: &str, config_map_uid: &str, spec: &str) -> Filing {
    let text = format!(
        "{{apiVersion: borough.mesh/v1, kind: Member, metadata: {{name: {name}}}, spec: {spec}}}"
    );
    filing(&format!("member.{name}"), config_map_uid, &text)
}

/// `lab` was offered by the ConfigMap `c1`, and has consented with the UID `n1`.
fn pin_after(filings: &[Filing]) -> Option<Option<String>> {
    let record =
        OfferRecord { config_map_uid: "c1".into(), namespace_uid: "n1".parse().ok(), joined: true };
    let (mut records, _) = admit(filings, &[("lab".parse().unwrap(), record)].into());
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
    let filings: Vec<_> =
        (0..=MAX_OFFERS).map(|index| offer(&format!("n{index}"), "c", "{}")).collect();
    let (standing, _) = admit(&filings[1..], &Records::new());
    let (records, verdicts) = admit(&filings, &standing);
    assert_eq!(records, standing);
    assert!(verdicts[0].rejection.as_ref().unwrap().cause.contains("100 offers"));
}
