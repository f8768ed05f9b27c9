//! The Egress documents that are suggested for what was seen.

use borough_api::v1::{EgressGap, SeriesDelta, SuggestResponse};
use borough_config::{
    document::{Document, EgressSpec, PolicyMode},
    egress::{EgressInForce, MAX_NAMESPACE_BYTES},
};
use serde_json::{Value, json};

use super::{
    hosts::{dials, many_hosts, refused},
    read, report,
};
use crate::metrics::{
    fixtures::*,
    store::{MAX_HOSTS, MetricsStore},
    suggest::egress::suggest_egress,
};

fn for_web(series: Vec<SeriesDelta>, existing: &[&EgressInForce]) -> SuggestResponse {
    let store = MetricsStore::new();
    report(&store, "web-1", series);
    report(&store, "api-1", vec![dials("of-api.test", 443, 1)]);
    let target = Some(resource("deployment/web"));
    suggest_egress(&read(&store, &shop()), &shop(), existing, target, |_| None).unwrap()
}

/// The one document, which must be valid.
fn document(suggested: &SuggestResponse) -> Value {
    assert_eq!(suggested.documents.len(), 1, "{suggested:?}");
    let document = serde_json::from_str(&suggested.documents[0]).unwrap();
    Document::read(&document).unwrap();
    document
}

#[track_caller]
fn assert_notes(suggested: &SuggestResponse, words: &str) {
    assert!(suggested.notes.iter().any(|note| note.contains(words)), "{:?}", suggested.notes);
}

fn existing(name: &str, app: &str, mode: PolicyMode) -> EgressInForce {
    let selector = [("app".to_owned(), app.to_owned())].into();
    let spec = EgressSpec { selector, mode, allow: Vec::new() };
    EgressInForce { name: name.into(), spec, is_broken: false }
}

#[test]
fn the_hosts_that_share_their_ports_share_a_rule_in_audit() {
    let series = [("a.test", 443), ("203.0.113.7", 443), ("b.test", 80), ("b.test", 443)];
    let suggested = for_web(series.map(|(host, port)| dials(host, port, 1)).into(), &[]);
    let spec = json!({"selector": {"app": "web"}, "mode": "audit", "allow": [
        {"hosts": ["b.test"], "ports": [80, 443]},
        {"hosts": ["a.test"], "networks": ["203.0.113.7/32"], "ports": [443]},
    ]});
    assert_eq!(document(&suggested)["spec"], spec);
    assert_notes(&suggested, "addresses that it had not looked up");
}

#[test]
fn what_was_refused_never_answered_or_has_no_host_is_left_out_with_a_note() {
    let unanswered = SeriesDelta { connections_failed: 1, ..dials("down.test", 443, 0) };
    let suggested = for_web(vec![refused("ads.test", 80), unanswered, dials("*", 443, 1)], &[]);
    assert_eq!(document(&suggested)["spec"]["allow"], json!([]));
    assert_notes(&suggested, "refused, which are left out: ads.test:80");
    assert_notes(&suggested, "never answered, which are left out: down.test:443");
    assert_notes(&suggested, "past the limit on hosts");
}

#[test]
fn more_hosts_than_a_rule_can_list_get_several_rules() {
    let suggested = for_web(many_hosts(150), &[]);
    assert_eq!(document(&suggested)["spec"]["allow"].as_array().unwrap().len(), 2);
}

#[test]
fn of_too_many_hosts_for_one_document_the_quietest_are_left_out_with_a_note() {
    let ports = 1..=MAX_HOSTS as u32;
    let series = ports.map(|port| dials(&format!("h{port}.test"), port, port.into()));
    let suggested = for_web(series.collect(), &[]);
    let text = document(&suggested).to_string();
    assert!(text.contains(&format!("h{MAX_HOSTS}.test")) && !text.contains("h1.test"), "{text}");
    assert_notes(&suggested, "too many hosts for one Egress");
}

/// An Egress for api that leaves so many bytes of the namespace's limit.
fn leaving(room: usize) -> EgressInForce {
    let mut egress = existing("api", "api", PolicyMode::Audit);
    egress.spec.selector.insert("padding".into(), String::new());
    let padding = MAX_NAMESPACE_BYTES - room - json!(egress.spec).to_string().len();
    egress.spec.selector.insert("padding".into(), "x".repeat(padding));
    egress
}

#[test]
fn a_suggestion_stays_within_the_size_that_the_namespace_has_left() {
    let suggested = for_web(many_hosts(50), &[&leaving(300)]);
    assert!(document(&suggested)["spec"].to_string().len() <= 300);
    assert_notes(&suggested, "too many hosts for one Egress");

    let suggested = for_web(many_hosts(1), &[&leaving(10)]);
    assert!(suggested.documents.is_empty());
    assert_notes(&suggested, "at their limit of size");
}

#[test]
fn the_address_of_a_members_pod_gets_a_note() {
    let suggested = for_web(vec![dials("10.0.0.1", 80, 1), dials("10.9.9.9", 80, 2)], &[]);
    assert_notes(&suggested, "they need no rule: 10.0.0.1:80");
}

#[test]
fn a_workload_with_an_enforcing_egress_gets_no_other() {
    let suggested = for_web(many_hosts(1), &[&existing("fence", "web", PolicyMode::Enforce)]);
    assert!(suggested.documents.is_empty());
    assert_notes(&suggested, "has an enforcing Egress already");
}

#[test]
fn a_suggestion_does_not_take_the_name_of_an_egress_for_other_pods() {
    let suggested = for_web(many_hosts(1), &[&existing("web", "api", PolicyMode::Enforce)]);
    assert_eq!(document(&suggested)["metadata"]["name"], "web-2");
}

/// For an idle web, whose pod has such a gap.
fn with_gap(is_partial: bool) -> SuggestResponse {
    let metrics = read(&MetricsStore::new(), &shop());
    let gap = EgressGap { cause: "web-1 has a gap".into(), remedy: String::new(), is_partial };
    let target = Some(resource("deployment/web"));
    suggest_egress(&metrics, &shop(), &[], target, |_| Some(gap.clone())).unwrap()
}

#[test]
fn a_pod_whose_calls_are_not_seen_is_not_taken_for_one_that_made_none() {
    let suggested = with_gap(false);
    assert!(suggested.documents.is_empty());
    assert_notes(&suggested, "gets no Egress, as web-1 has a gap");
}

#[test]
fn a_pod_with_some_calls_that_are_not_seen_gets_a_note() {
    let suggested = with_gap(true);
    assert_eq!(suggested.documents.len(), 1);
    assert_notes(&suggested, "hosts that were not seen, as web-1 has a gap");
}
