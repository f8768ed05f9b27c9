use std::{collections::BTreeMap, sync::Arc};

use borough_cluster::{
    ClusterError, Consent,
    model::ConfigMap,
    objects::{self, Failure, Objects, Write},
};
use borough_config::{PlaneRef, TemplateName};
use serde_json::{Value, json};

use super::{
    instance::InstanceWriter,
    plan::{DesiredInstance, MemberDocuments},
    readiness::Readiness,
    record::{ClaimRef, InstanceRecord, StoredRecord},
    *,
};
use crate::{
    controller_status::{NotReadyKind, TemplateStatus},
    documents::Documents,
};

fn plane() -> PlaneRef {
    "mesh/main".parse().unwrap()
}

fn carrying(name: &str, uid: &str, kind: &str, spec: &str) -> Arc<ConfigMap> {
    let own = name.rsplit('.').next().unwrap();
    let document = Some(format!(
        "{{apiVersion: borough.mesh/v1, kind: {kind}, metadata: {{name: {own}}}, spec: {spec}}}"
    ));
    Arc::new(ConfigMap {
        name: name.into(),
        uid: uid.into(),
        created: uid.parse().unwrap_or(0),
        document,
        ..ConfigMap::default()
    })
}

fn templates(
    provider: &str,
    config_maps: &[Arc<ConfigMap>],
) -> BTreeMap<TemplateName, TemplateStatus> {
    admit::templates(&Documents {
        plane: &plane(),
        namespace: &provider.parse().unwrap(),
        config_maps,
    })
}

fn template_status(provider: &str) -> BTreeMap<TemplateName, TemplateStatus> {
    let spec = "{claimants: {namespaces: [a, a-b], maxEach: 2}, objects: [{apiVersion: v1, kind: Secret, metadata: {name: '${instance}'}}]}";
    templates(provider, &[carrying("borough.mesh.main.template.db", "t", "Template", spec)])
}

/// Each Claim is a namespace, a name, and a UID that is also its age.
fn planned(claims: &[(&str, &str, &str)], stored: &[StoredRecord]) -> Vec<DesiredInstance> {
    let mut members = BTreeMap::new();
    for (namespace, name, uid) in claims {
        let member = members.entry(namespace.parse().unwrap()).or_insert(MemberDocuments {
            namespace_uid: namespace.parse().ok(),
            config_maps: Vec::new(),
        });
        member.config_maps.push(carrying(
            &format!("borough.claim.{name}"),
            uid,
            "Claim",
            "{template: store/db}",
        ));
    }
    plan::desired(&plane(), &"store".parse().unwrap(), &template_status("store"), &members, stored)
}

fn served(desired: &[DesiredInstance]) -> Vec<&str> {
    desired
        .iter()
        .filter(|instance| instance.filling.is_ok())
        .map(|instance| instance.record.claim.uid.as_str())
        .collect()
}

#[test]
fn the_oldest_claims_of_a_listed_namespace_are_served_and_a_record_keeps_its_place() {
    let claims = [
        ("a", "x", "3"),
        ("a", "w", "2"),
        ("a", "z", "1"),
        ("a-b", "x", "4"),
        ("unlisted", "x", "5"),
    ];
    let all = planned(&claims, &[]);
    assert_eq!((all.len(), served(&all)), (4, vec!["1", "2", "4"]));

    let stored = [StoredRecord::read(&plane(), &all[2].record.to_config_map(&plane()))];
    assert_eq!(served(&planned(&claims, &stored)), ["1", "3", "4"]);
    assert_eq!(served(&planned(&claims[1..], &stored)), ["1", "4"]);
    let not_ready = |claims| planned(claims, &stored).remove(1).filling.unwrap_err().kind;
    assert_eq!(
        (not_ready(&claims), not_ready(&claims[1..])),
        (NotReadyKind::Refused, NotReadyKind::Making)
    );
    let damaged = vec![StoredRecord { record: None, ..stored[0].clone() }; plan::MAX_INSTANCES];
    assert_eq!(served(&planned(&claims, &damaged)), [""; 0]);
}

#[test]
fn claims_whose_namespace_and_name_join_alike_do_not_share_an_instance() {
    let [one, other] = planned(&[("a", "b-c", "1"), ("a-b", "c", "2")], &[]).try_into().unwrap();
    assert_ne!(one.record.instance(), other.record.instance());
}

#[test]
fn a_template_in_the_planes_own_namespace_is_rejected() {
    assert!(
        template_status("mesh")
            .pop_first()
            .unwrap()
            .1
            .spec
            .unwrap_err()
            .problem
            .contains("a member other than mesh")
    );
}

#[test]
fn a_template_past_the_limit_is_rejected_unread() {
    let all = Vec::from_iter((0..33).map(|index| {
        carrying(
            &format!("borough.mesh.main.template.t{index}"),
            &index.to_string(),
            "Template",
            "{}",
        )
    }));
    let templates = templates("store", &all);
    let is_past = |name: &str| {
        templates[&name.parse().unwrap()]
            .spec
            .as_ref()
            .unwrap_err()
            .problem
            .contains("32 Templates")
    };
    assert!(is_past("t32") && !is_past("t31"));
}

#[test]
fn a_record_of_version_1_opens_whole_and_no_other_is_acted_on() {
    let text = r#"{"version":1,"plane":"main","template":"db","claim":{"namespace":"a","namespaceUid":"n1","name":"x","uid":"1"}}"#;
    let name = "borough.mesh.instance.db-6b86b273ff34fce1";
    let read = |name: &str, text: &str| {
        StoredRecord::read(
            &plane(),
            &json!({"metadata": {"name": name}, "data": {"instance.json": text}}),
        )
        .record
    };
    let record: InstanceRecord = read(name, text).unwrap();
    assert_eq!(record.to_config_map(&plane())["data"]["instance.json"], text);
    assert_eq!(
        (read(name, &text.replacen('1', "2", 1)), read(name, "{"), read("a-copy", text)),
        (None, None, None)
    );
}

#[tokio::test]
async fn the_record_of_a_later_release_is_not_overwritten() {
    let text = r#"{"version":1,"plane":"main","template":"db","claim":{"namespace":"a","name":"x","uid":"1"}}"#;
    let desired: InstanceRecord = serde_json::from_str(text).unwrap();
    let mut config_map = desired.to_config_map(&plane());
    // But for its version, this plane would take it over from its sibling.
    config_map["data"]["instance.json"] =
        json!(text.replacen('1', "2", 1).replace("main", "green"));
    let stored = StoredRecord::read(&plane(), &config_map);
    let writer =
        InstanceWriter { plane: &plane(), objects: &Answering(Ok(None)), is_dry_run: false };
    let refusal = writer.record(&desired, Some(&stored)).await.unwrap_err();
    assert_eq!(refusal.kind, NotReadyKind::Blocked);
}

/// A namespace that gives one answer to every read.
struct Answering(Result<Option<Value>, Failure>);

#[async_trait::async_trait]
impl Objects for Answering {
    async fn confirm_refusal(&self) -> Result<(), Failure> {
        unreachable!()
    }

    async fn get(&self, _: objects::Kind<'_>, _: &str) -> Result<Option<Value>, Failure> {
        self.0.clone()
    }

    async fn list(&self, _: objects::Kind<'_>, _: &str, _: u32) -> Result<Vec<Value>, Failure> {
        panic!("a list is no direct read")
    }

    async fn write(&self, _: &Value, _: Write<'_>) -> Result<Value, Failure> {
        panic!("asking writes nothing")
    }

    async fn delete(&self, _: objects::Kind<'_>, _: &str, _: &str) -> Result<(), Failure> {
        panic!("asking deletes nothing")
    }

    async fn may(&self, _: &str, _: objects::Kind<'_>) -> Result<bool, Failure> {
        panic!("a review is no direct read")
    }
}

#[tokio::test]
async fn a_claim_is_gone_only_if_its_own_consenting_namespace_says_so() {
    let claim = ClaimRef {
        namespace: "a".parse().unwrap(),
        namespace_uid: None,
        name: "x".parse().unwrap(),
        uid: "1".into(),
    };
    let is_gone = async |read, consent| {
        matches!(
            sweep::confirm_gone(&claim, &Answering(read), async { consent }).await,
            Ok(Some(_))
        )
    };
    let given = || Ok(Consent::Given("n1".parse().unwrap()));
    let with_uid = |uid: Value| Ok(Some(json!({"metadata": {"uid": uid}})));
    assert!(is_gone(Ok(None), given()).await && is_gone(with_uid(json!("2")), given()).await);

    assert!(
        !is_gone(with_uid(json!("1")), given()).await
            && !is_gone(with_uid(Value::Null), given()).await
    );
    for code in [None, Some(401), Some(403), Some(404), Some(410), Some(429), Some(500), Some(503)]
    {
        assert!(!is_gone(Err(Failure { code, message: String::new() }), given()).await, "{code:?}");
    }
    for consent in [
        Ok(Consent::Withheld("it is being deleted")),
        Ok(Consent::OfAnother),
        Err(ClusterError::new("log in", "timeout")),
    ] {
        assert!(!is_gone(Ok(None), consent).await);
    }
}

#[test]
fn an_object_is_ready_unless_it_says_otherwise() {
    let of = |version: &str, kind: &str, status| {
        readiness::of(
            &json!({"apiVersion": version, "kind": kind, "metadata": {"generation": 2}, "status": status}),
        )
    };
    let with = |condition: &str, status: &str| json!({"conditions": [{"type": condition, "status": status}]});
    let rolled = |seen: u32, all: u32| json!({"observedGeneration": seen, "replicas": all, "updatedReplicas": 1, "readyReplicas": 1});
    assert_eq!(of("a.test/v1", "Bucket", Value::Null), Readiness::Ready);
    assert_eq!(of("a.test/v1", "Bucket", with("Ready", "Unknown")), Readiness::NotYet);
    assert_eq!(
        [(2, 1), (1, 1), (2, 2)].map(|(seen, all)| of("apps/v1", "Deployment", rolled(seen, all))),
        [Readiness::Ready, Readiness::NotYet, Readiness::NotYet]
    );
    assert_eq!(
        ["Complete", "Suspended", "Failed"].map(|condition| of(
            "batch/v1",
            "Job",
            with(condition, "True")
        )),
        [Readiness::Ready, Readiness::NotYet, Readiness::Failed]
    );
}
