use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_cluster::model::ConfigMap;
use borough_pki::{Authority, Roots, ca::AdminCommand};
use serde_json::json;

use super::admit::FederationRules;
use crate::{
    directory::fixtures::config,
    documents::{
        self,
        fixtures::{config_map, in_home},
    },
    limits::MAX_PEERS,
    state::PeerRecord,
};

type Records = documents::Records<PeerRecord>;

const OWN: &str = "main.shop.borough";
const DECADE: Duration = Duration::from_secs(3651 * 24 * 3600);

fn roots_made(domain: &str, sequence: u64, at: SystemTime) -> Roots {
    let ca = Authority::generate(domain.parse().unwrap(), at).unwrap();
    Roots::new(ca.trust_domain(), sequence, [ca.roots()[0].to_vec()]).unwrap()
}

fn roots(domain: &str, sequence: u64) -> Roots {
    roots_made(domain, sequence, SystemTime::now())
}

fn federation(name: &str, domain: &str, roots: &Roots, namespaces: &[&str]) -> Arc<ConfigMap> {
    let spec = json!({"trustDomain": domain, "endpoint": "peer:7444", "namespaces": namespaces, "roots": roots.to_bundle()});
    let document = json!({"apiVersion": "borough.mesh/v1", "kind": "Federation", "metadata": {"name": name}, "spec": spec});
    config_map(&format!("federation.{name}"), "c1", &document.to_string())
}

fn made_anew(mut config_map: Arc<ConfigMap>) -> Arc<ConfigMap> {
    Arc::make_mut(&mut config_map).uid = "c2".into();
    config_map
}

/// The records, and the causes of the rejections.
fn apply_at(
    config_maps: &[Arc<ConfigMap>],
    before: &Records,
    now: SystemTime,
) -> (Records, String) {
    let rules = FederationRules { own_domain: &OWN.parse().unwrap(), now };
    let admission = in_home(config_maps).admit(rules, before);
    let rejections = admission.results().into_iter().filter_map(|result| result.rejection);
    (admission.records, rejections.map(|rejection| rejection.cause).collect())
}

fn apply(config_maps: &[Arc<ConfigMap>], before: &Records) -> (Records, String) {
    apply_at(config_maps, before, SystemTime::now())
}

fn in_force(records: &Records) -> Roots {
    records.values().next().unwrap().roots().unwrap()
}

fn followed(mut records: Records, sent: &Roots) -> Records {
    records.values_mut().for_each(|record| record.follow(sent));
    records
}

#[test]
fn a_bad_change_is_rejected_with_its_cause_and_trust_stays_as_it_was() {
    let bank = roots("bank", 1);
    let lab = federation("lab", "lab", &roots("lab", 1), &["lab"]);
    let (before, _) =
        apply(&[federation("bank", "bank", &bank, &["bank"]), lab.clone()], &Records::new());
    let expired = roots_made("bank", 2, SystemTime::now() - DECADE);
    for (changed, cause) in [
        (federation("bank", "bank", &bank, &["*"]), "no wildcards"),
        (federation("bank", "bank", &expired, &["bank"]), "expired at"),
        (federation("bank", OWN, &roots(OWN, 1), &["bank"]), "own trust domain"),
        (
            federation("bank", "lab", &roots("lab", 1), &["bank"]),
            "the Federation lab already has lab",
        ),
        (federation("bank", "other", &bank, &["bank"]), "names a trust domain other than"),
        (config_map("federation.bank", "c1", "{"), "line 1"),
    ] {
        let (after, rejected) = apply(&[changed.clone(), lab.clone()], &before);
        assert!(rejected.contains(cause), "{rejected}");
        assert_eq!(after, before);
        // Deleting a Federation ends it, whatever takes its name.
        let (after, _) = apply(&[made_anew(changed), lab.clone()], &before);
        assert_eq!(after.keys().map(|name| name.as_str()).collect::<Vec<_>>(), ["lab"]);
    }
}

#[test]
fn a_name_passes_to_another_trust_domain_only_by_deleting_its_federation() {
    let (before, _) = apply(&[federation("bank", "x", &roots("x", 1), &[])], &Records::new());
    let other = federation("bank", "y", &roots("y", 1), &[]);
    let (after, rejected) = apply(std::slice::from_ref(&other), &before);
    assert!(after == before && rejected.contains("the Federation bank is for x"), "{rejected}");
    assert_eq!(apply(&[made_anew(other)], &before).1, "");
}

#[test]
fn followed_roots_only_move_forward_and_applying_an_earlier_document_undoes_nothing() {
    let [first, second, third] = [1, 2, 3].map(|sequence| roots("bank", sequence));
    let document = |roots| [federation("bank", "bank", roots, &["bank"])];
    let records = followed(followed(apply(&document(&first), &Records::new()).0, &second), &third);
    for stale in [&first, &second, &roots("bank", 3)] {
        assert_eq!(in_force(&followed(records.clone(), stale)), third);
    }
    for earlier in [&first, &second, &third] {
        assert_eq!(in_force(&apply(&document(earlier), &records).0), third);
    }
}

#[test]
fn a_document_stays_valid_when_its_own_root_expires_after_many_were_followed() {
    let document = [federation("bank", "bank", &roots("bank", 1), &["bank"])];
    let later = (2..50).map(|sequence| roots("bank", sequence));
    let records =
        later.fold(apply(&document, &Records::new()).0, |records, sent| followed(records, &sent));
    assert_eq!(apply_at(&document, &records, SystemTime::now() + DECADE), (records, String::new()));
}

#[test]
fn the_admins_new_root_replaces_all_that_was_followed_whatever_its_number() {
    let first = roots("bank", 1);
    let fresh = roots("bank", 1);
    let records = apply(&[federation("bank", "bank", &first, &[])], &Records::new()).0;
    let records = followed(records, &roots("bank", u64::MAX));
    assert_eq!(in_force(&apply(&[federation("bank", "bank", &fresh, &[])], &records).0), fresh);
    assert_eq!(
        in_force(&apply(&[made_anew(federation("bank", "bank", &first, &[]))], &records).0),
        first
    );
}

#[test]
fn the_federation_past_the_limit_is_rejected() {
    let names = (0..=MAX_PEERS).map(|index| format!("p{index}"));
    let config_maps: Vec<_> =
        names.map(|name| federation(&name, &name, &roots(&name, 1), &[])).collect();
    let (records, rejected) = apply(&config_maps, &Records::new());
    assert_eq!((records.len(), rejected.as_str()), (MAX_PEERS, "a plane can have 32 Federations"));
}

/// The roots, with a JWT key that nobody has seen before.
fn with_new_jwt_key(roots: &Roots) -> Roots {
    let settings = config().ca_settings();
    let ca = AdminCommand::Compromised.carry_out("id", None, false, &settings, SystemTime::now());
    roots.clone().with_jwt_keys(ca.unwrap().jwt_keys())
}

#[test]
fn jwt_keys_are_taken_from_the_peer_itself_and_never_from_a_document() {
    let bank = roots("bank", 2);
    let document = [federation("bank", "bank", &with_new_jwt_key(&bank), &["bank"])];
    let records = apply(&document, &Records::new()).0;
    assert_eq!(in_force(&records), bank);

    let sent = with_new_jwt_key(&bank);
    let records = apply(&document, &followed(records, &sent)).0;
    assert_eq!(in_force(&records), sent);

    let mut stale = with_new_jwt_key(&bank);
    stale.sequence = 1;
    assert_eq!(in_force(&followed(records, &stale)), sent);
}
