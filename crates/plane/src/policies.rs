//! A member's Policies, as they count. Their last valid versions are stored in that member, so that
//! a restart opens nothing and no member can use up another's room.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use borough_cluster::{
    Agent, ClusterError,
    model::{ConfigMap, Snapshot, set_error},
};
use borough_config::{
    Namespace,
    document::{Document, DocumentRef, Flaw, Kind, Labels, MAX_KEYS, OWNERS_POLICIES, PolicySpec},
    policy::InForce,
};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{
    documents::{Rejection, Verdict},
    election::Election,
};

const VERSION: u32 = 1;
/// Of all valid Policies of a namespace, as JSON. A ConfigMap holds 1 MiB.
const MAX_BYTES: usize = 512 << 10;
const RETRY: Duration = Duration::from_secs(2);
/// How soon a ConfigMap that someone emptied is filled again.
const MEND_INTERVAL: Duration = Duration::from_secs(60);

/// One for each ConfigMap that is named as a Policy's.
pub(crate) type Policies = Vec<Judged>;

#[derive(Debug, PartialEq)]
pub(crate) struct Judged {
    pub(crate) in_force: InForce,
    pub(crate) json: String,
    pub(crate) verdict: Verdict,
}

/// By [`ConfigMap::id`], so that deleting one always ends it.
type Records = BTreeMap<String, PolicySpec>;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    policies: Records,
}

/// What is missing or damaged counts as no earlier version.
pub(crate) async fn keep_in_force(
    namespace: &Namespace,
    agent: &dyn Agent,
    election: &Election,
    snapshot: &watch::Sender<Snapshot>,
    publisher: &watch::Sender<Option<Arc<Policies>>>,
) -> ! {
    let (mut snapshots, mut terms) = (snapshot.subscribe(), election.subscribe());
    let (mut records, mut stored) = (Records::new(), None::<Records>);
    loop {
        let listed =
            snapshots.wait_for(|it| it.config_maps.is_some()).await.map(|it| policy_maps(&it));
        let config_maps = listed.expect("the member's work holds the sender");
        let publish = |records: &mut Records, has_read: bool| {
            let judged = judge(namespace, &config_maps, records);
            let has_rejections = judged.iter().any(|it| it.verdict.rejection.is_some());
            // A broken Policy's last valid version may select other pods than it seems to.
            if has_read || !judged.iter().any(|it| it.in_force.is_broken) {
                publisher.send_replace(Some(Arc::new(judged)));
            }
            has_rejections
        };
        let mut has_rejections = publish(&mut records, stored.is_some());
        let exchange = async {
            let text = agent.read_policies().await?;
            let now = text.as_deref().map_or(Some(Records::new()), decode);
            merge(&mut records, stored.as_ref(), now.clone().unwrap_or_default());
            stored = Some(now.clone().unwrap_or_default());
            has_rejections = publish(&mut records, true);
            if election.is_writer() && now.as_ref() != Some(&records) {
                let text =
                    serde_json::json!(Stored { version: VERSION, policies: records.clone() });
                agent.write_policies(&text.to_string()).await?;
                stored = Some(records.clone());
            }
            Ok::<_, ClusterError>(())
        };
        let failure = exchange.await.err();
        let awaits_writer = has_rejections && !election.is_writer();
        let pause = if failure.is_some() || awaits_writer { RETRY } else { MEND_INTERVAL };
        set_error(snapshot, "policies", failure.map(|error| error.to_string()));
        tokio::select! {
            () = async { drop(snapshots.wait_for(|it| policy_maps(it) != config_maps).await) } => {}
            _ = terms.changed() => {}
            () = tokio::time::sleep(pause) => {}
        }
    }
}

/// Takes what was stored before this replica started, and since then by another: that may have seen
/// a valid version which this one missed.
fn merge(records: &mut Records, before: Option<&Records>, stored: Records) {
    for (uid, spec) in stored {
        if before.map_or(!records.contains_key(&uid), |before| before.get(&uid) != Some(&spec)) {
            records.insert(uid, spec);
        }
    }
}

pub(crate) fn selecting<'a>(
    policies: &'a Policies,
    labels: &'a Labels,
) -> impl Iterator<Item = &'a Judged> + Clone {
    policies.iter().filter(|it| it.in_force.spec.selects(labels))
}

/// The oldest first.
fn policy_maps(snapshot: &Snapshot) -> Vec<Arc<ConfigMap>> {
    let mut found = Vec::from_iter(
        snapshot
            .documents()
            .filter(|it| it.carrier().is_some_and(|it| it.kind == Kind::Policy))
            .cloned(),
    );
    found.sort_by_key(|config_map| config_map.created);
    found
}

fn judge(namespace: &Namespace, config_maps: &[Arc<ConfigMap>], records: &mut Records) -> Policies {
    records.retain(|uid, _| config_maps.iter().any(|config_map| config_map.id() == *uid));
    let size = |spec: &PolicySpec| serde_json::json!(spec).to_string().len();
    let mut bytes: usize = records.values().map(size).sum();
    let judged = config_maps.iter().filter_map(|config_map| {
        let (carrier, text) = (config_map.carrier()?, config_map.document.as_deref());
        let outcome = read(namespace, &carrier, text).and_then(|spec| {
            let with_it = bytes - records.get(&config_map.id()).map_or(0, size) + size(&spec);
            if with_it > MAX_BYTES {
                return Err(Flaw::new(
                    &[],
                    format!("the Policies of a namespace may have {} KiB in all", MAX_BYTES >> 10),
                ));
            }
            bytes = with_it;
            records.insert(config_map.id(), spec);
            Ok(())
        });
        let (name, namespace) = (carrier.name, namespace.clone());
        let in_force = match records.get(&config_map.id()) {
            Some(spec) => InForce { name, namespace, spec: spec.clone(), is_broken: false },
            None => InForce::broken(name, namespace, borough_manifest::target_of_broken(text)),
        };
        let rejection = outcome
            .err()
            .map(|flaw| Rejection { cause: flaw.to_string(), keeps_earlier: !in_force.is_broken });
        Some(Judged {
            json: in_force.to_json(),
            in_force,
            verdict: Verdict { config_map: config_map.clone(), rejection },
        })
    });
    judged.collect()
}

fn read(
    namespace: &Namespace,
    carrier: &DocumentRef,
    text: Option<&str>,
) -> Result<PolicySpec, Flaw> {
    if carrier.name == ConfigMap::EXCESS_KEY {
        return Err(Flaw::new(&[], format!("{OWNERS_POLICIES} may have {MAX_KEYS} keys")));
    }
    match borough_manifest::read_carried(carrier, text)? {
        Document::Policy(policy)
            if policy.metadata.namespace.as_ref().is_none_or(|own| own == namespace) =>
        {
            Ok(policy.spec)
        }
        _ => Err(Flaw::new(&["metadata", "namespace"], format!("its ConfigMap is in {namespace}"))),
    }
}

fn decode(text: &str) -> Option<Records> {
    serde_json::from_str(text)
        .ok()
        .filter(|stored: &Stored| stored.version == VERSION)
        .map(|stored| stored.policies)
}

#[cfg(test)]
mod tests {
    use super::*;

    const VALID: &str = "{selector: {app: api}, allow: [{from: [{namespace: shop}]}]}";

    fn config_map(uid: &str, spec: &str) -> Arc<ConfigMap> {
        let document = format!(
            "{{apiVersion: borough.mesh/v1, kind: Policy, metadata: {{name: api}}, spec: {spec}}}"
        );
        Arc::new(ConfigMap {
            name: "borough.policy.api".into(),
            uid: uid.into(),
            document: Some(document),
            ..ConfigMap::default()
        })
    }

    /// Whether it is rejected, and how many labels and rules are in force.
    fn outcome(uid: &str, spec: &str, records: &mut Records) -> (bool, usize, usize) {
        let Judged { in_force, verdict, .. } =
            judge(&"shop".parse().unwrap(), &[config_map(uid, spec)], records).remove(0);
        assert!(in_force.is_enforcing());
        (verdict.rejection.is_some(), in_force.spec.selector.len(), in_force.spec.allow.len())
    }

    #[test]
    fn a_broken_policy_keeps_its_last_version_or_closes_its_target_or_the_namespace() {
        let (mut records, misspelt) =
            (Records::new(), "{selector: {app: api}, mode: audit, alow: []}");
        assert_eq!(outcome("1", VALID, &mut records), (false, 1, 1));
        assert_eq!(outcome("1", misspelt, &mut records), (true, 1, 1));
        assert_eq!(outcome("2", misspelt, &mut records), (true, 1, 0));
        for unreadable in
            ["{selector: {app: [api]}}", "{selector: {app: 'a b'}}", "{selector: {app: api"]
        {
            assert_eq!(outcome("2", unreadable, &mut records), (true, 0, 0));
        }
        assert!(records.is_empty());
    }

    #[test]
    fn past_the_limit_the_newest_policies_close_their_targets() {
        let rules =
            format!("{{from: [{{namespace: shop}}], routes: [{{path: /{}}}]}},", "a".repeat(1000))
                .repeat(50);
        let config_maps = Vec::from_iter((0..12).map(|uid| {
            config_map(&uid.to_string(), &format!("{{selector: {{}}, allow: [{rules}]}}"))
        }));
        let judged = judge(&"shop".parse().unwrap(), &config_maps, &mut Records::new());
        assert_eq!(judged.iter().position(|it| it.in_force.is_broken), Some(9));
    }

    #[test]
    fn each_key_of_the_owners_policies_has_its_own_last_version_and_too_many_close_all() {
        let under = |key: &str, spec| {
            Arc::new(ConfigMap {
                name: OWNERS_POLICIES.into(),
                key: Some(key.into()),
                ..(*config_map("1", spec)).clone()
            })
        };
        let mut records = Records::new();
        let mut judged = |all: &[Arc<ConfigMap>]| {
            let judged = judge(&"shop".parse().unwrap(), all, &mut records);
            Vec::from_iter(
                judged
                    .iter()
                    .map(|it| (it.verdict.rejection.is_some(), it.in_force.spec.allow.len())),
            )
        };
        assert_eq!(judged(&[under("api.yaml", VALID)]), [(false, 1)]);
        assert_eq!(judged(&[under("api.yaml", "{"), under("web", VALID)]), [(true, 1), (true, 0)]);
        assert_eq!(judged(&[under(ConfigMap::EXCESS_KEY, VALID)]), [(true, 0)]);
    }

    #[test]
    fn version_1_opens_whole_and_a_later_one_is_not_read() {
        let stored = r#"{"version":1,"policies":{"u":{"selector":{"app":"api"},"mode":"audit","allow":[{"from":[{"peer":"east","namespace":"shop","serviceAccount":"web"},{"plaintext":"10.0.0.0/8"}],"ports":[80],"routes":[{"methods":["GET"],"path":"/a"},{"pathPrefix":"/b"}]}]}}}"#;
        assert_eq!(
            serde_json::to_string(&Stored { version: 1, policies: decode(stored).unwrap() })
                .unwrap(),
            stored
        );
        assert_eq!(decode(&stored.replacen('1', "2", 1)), None);
    }
}
