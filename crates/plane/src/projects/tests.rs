use std::sync::Arc;

use borough_cluster::model::ConfigMap;
use borough_config::document::Subject;

use super::{
    subjects::{SubjectResolver, Subjects},
    *,
};
use crate::{
    controller_status::{ProjectConsent, ProjectMemberStatus},
    documents::fixtures::{config_map, in_home},
};

const SPEC: &str = "{namespaces: [s-dev, s-prod], mayOffer: {prefix: s, max: 2}, readers: [{kind: Group, name: help}],
    owners: [{kind: User, name: lead}], serviceAccounts: [{name: gitops, actAsOwner: true}, {name: builder}]}";

/// The state after the Project `p` and its roster were read, and the keys that were refused.
fn after(before: &State, spec: &str, roster: &[&str]) -> (State, Vec<String>) {
    let text = format!(
        "{{apiVersion: borough.mesh/v1, kind: Project, metadata: {{name: p}}, spec: {spec}}}"
    );
    let entries = roster
        .iter()
        .map(|key| Arc::new(ConfigMap { key: Some(key.to_string()), ..ConfigMap::default() }));
    let roster = ConfigMap {
        name: "borough.shop.main.roster.p".into(),
        entries: entries.collect(),
        ..ConfigMap::default()
    };
    let config_maps = [config_map("project.p", "c1", &text), Arc::new(roster)];
    let mut admission = admit(&in_home(&config_maps), &before.projects);
    let mut offers = BTreeMap::new();
    admission.offer(&mut offers, before);
    let refused =
        admission.admitted.into_values().flat_map(|project| project.refused.into_keys()).collect();
    (State { offers, projects: admission.records, ..State::default() }, refused)
}

fn offered(state: &State) -> Vec<&str> {
    state.offers.keys().map(Namespace::as_str).collect()
}

fn joined() -> State {
    let (mut state, _) = after(&State::default(), SPEC, &["s-new"]);
    for offer in state.offers.values_mut() {
        offer.namespace_uid = "n1".parse().ok();
        offer.joined = true;
    }
    state
}

#[test]
fn a_roster_offers_within_the_limits_and_a_newcomer_takes_nobodys_place() {
    let (state, refused) =
        after(&State::default(), SPEC, &["S", "bank", "s-dev", "s-x", "s-y", "shop"]);
    assert_eq!(offered(&state), ["s-dev", "s-prod", "s-x", "s-y"]);
    assert_eq!(refused, ["S", "bank", "shop"]);
    let (state, refused) = after(&state, SPEC, &["s-a", "s-x", "s-y"]);
    assert_eq!(
        (offered(&state), refused),
        (vec!["s-dev", "s-prod", "s-x", "s-y"], vec!["s-a".into()])
    );
    assert_eq!(offered(&after(&state, "{namespaces: [s-dev]}", &["s-x"]).0), ["s-dev"]);
}

#[test]
fn an_invalid_project_keeps_its_last_version_and_its_pins_and_a_new_one_offers_nothing() {
    for invalid in ["{namspaces: [bank]}", "{namespaces: [shop]}"] {
        assert_eq!(after(&joined(), invalid, &["s-new"]).0, joined());
        assert_eq!(after(&State::default(), invalid, &["s-new"]).0, State::default());
    }
}

#[test]
fn a_project_does_not_take_a_plane_past_its_limit_of_offers() {
    let record = OfferRecord { config_map_uid: "m".into(), ..OfferRecord::default() };
    let mut offers = BTreeMap::from_iter(
        (1..MAX_OFFERS).map(|index| (format!("n{index}").parse().unwrap(), record.clone())),
    );
    let mut admission =
        Admission { records: joined().projects, results: Vec::new(), admitted: BTreeMap::new() };
    admission.offer(&mut offers, &State::default());
    assert_eq!(
        (offers.len(), admission.admitted.pop_first().unwrap().1.refused.len()),
        (MAX_OFFERS, 2)
    );
}

#[test]
fn act_as_owner_promotes_the_named_account_between_the_namespaces_that_accept_it() {
    let consent = |project: &str, accepts_act_as_owner| ProjectConsent {
        project: project.parse().unwrap(),
        accepts_act_as_owner,
    };
    let owners = |consents: &[(&str, ProjectConsent)], now: &Subjects| {
        let members = consents.iter().map(|(name, consent)| {
            (
                name.parse().unwrap(),
                ProjectMemberStatus { consent: Some(consent.clone()), problem: None },
            )
        });
        let [_, owners] = SubjectResolver { state: &joined(), members: &members.collect() }
            .in_member(&consents[0].0.parse().unwrap(), &consents[0].1, now);
        Vec::from_iter(owners.into_iter().map(|subject| {
            subject
                .namespace
                .map_or(subject.name.clone(), |namespace| format!("{namespace}:{}", subject.name))
        }))
    };
    let yes = consent("p", true);
    let no = consent("p", false);
    let none = Subjects::new();
    let all =
        [("s-dev", yes.clone()), ("s-new", yes.clone()), ("s-prod", no), ("bank", yes.clone())];
    assert_eq!(owners(&all, &none), ["lead", "s-dev:gitops", "s-new:gitops"]);
    assert_eq!(owners(&all[2..], &none), ["lead"]);
    assert_eq!(owners(&all[3..], &none), [""; 0]);
    assert_eq!(owners(&[("s-dev", consent("other", true))], &none), [""; 0]);
    assert_eq!(
        owners(&[("s-dev", yes), ("s-new", consent("other", true))], &none),
        ["lead", "s-dev:gitops"]
    );

    let now = [("s-new", "gitops"), ("s-new", "builder"), ("bank", "gitops")]
        .map(|(namespace, name)| Subject::account(&namespace.parse().unwrap(), name));
    assert_eq!(owners(&all[..1], &now.into()), ["lead", "s-dev:gitops", "s-new:gitops"]);
}

#[test]
fn the_stored_form_of_version_1_opens_whole() {
    let stored = r#"{"offers":{},"peers":{},"projects":{"p":{"configMapUid":"c1","spec":{"namespaces":["a"],"mayOffer":{"prefix":"s-","max":2},"readers":[{"kind":"Group","name":"help"}],"owners":[{"kind":"ServiceAccount","name":"ci","namespace":"a"}],"serviceAccounts":[{"name":"gitops","actAsOwner":true}]},"offered":["s-x"]}},"granting":{"a":"n1"}}"#;
    assert_eq!(
        serde_json::to_string(&serde_json::from_str::<State>(stored).unwrap()).unwrap(),
        stored
    );
}
