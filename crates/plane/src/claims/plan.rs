//! Decides which Claims on a provider get an instance. It does no I/O.

use std::{collections::BTreeMap, sync::Arc};

use borough_cluster::model::ConfigMap;
use borough_config::{
    Namespace, ObjectUid, PlaneRef, TemplateName,
    document::{ClaimSpec, Filling, TemplateSpec},
};

use super::{
    admit,
    record::{ClaimRef, InstanceRecord, StoredRecord},
};
use crate::{
    controller_status::{NotReady, NotReadyKind, TemplateStatus},
    documents::Documents,
};

/// The limit for one provider.
pub(super) const MAX_INSTANCES: usize = 500;

/// The instance that a Claim asks for, whose namespace the Template lists.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct DesiredInstance {
    pub(super) config_map: Arc<ConfigMap>,
    pub(super) record: InstanceRecord,
    pub(super) template: Arc<TemplateSpec>,
    pub(super) filling: Result<Filling, NotReady>,
}

/// One member's Templates and Claims.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct MemberDocuments {
    pub(super) namespace_uid: Option<ObjectUid>,
    pub(super) config_maps: Vec<Arc<ConfigMap>>,
}

/// Returns the instances that are asked for, the oldest first. A record counts towards a quota
/// until all its objects are gone.
pub(super) fn desired(
    plane: &PlaneRef,
    provider: &Namespace,
    templates: &BTreeMap<TemplateName, TemplateStatus>,
    members: &BTreeMap<Namespace, MemberDocuments>,
    stored: &[StoredRecord],
) -> Vec<DesiredInstance> {
    let specs = || templates.values().flat_map(|template| &template.spec);
    let mut claims = Vec::new();
    for (namespace, member) in members {
        if !specs().any(|template| template.claimants.namespaces.contains(namespace)) {
            continue;
        }
        let documents = Documents { plane, namespace, config_maps: &member.config_maps };
        for (source, spec) in admit::claims(&documents) {
            let template = templates.get(&spec.template.name);
            let Some(TemplateStatus { spec: Ok(template), .. }) = template else { continue };
            if spec.template.provider != *provider
                || !template.claimants.namespaces.contains(namespace)
            {
                continue;
            }
            let Ok(name) = source.reference.name.parse() else { continue };
            let claim = ClaimRef {
                namespace: namespace.clone(),
                namespace_uid: member.namespace_uid.clone(),
                name,
                uid: source.config_map.uid.clone(),
            };
            let record = InstanceRecord::new(plane, spec.template.name.clone(), claim);
            claims.push((source.config_map, record, template, spec));
        }
    }
    claims.sort_by_key(|(config_map, ..)| config_map.created);

    let mut held = Vec::from_iter(stored.iter().filter_map(|stored| stored.record.clone()));
    let unreadable = stored.len() - held.len();
    let desired = claims.into_iter().map(|(config_map, record, template, spec)| {
        let filling = fill(&record, template, &spec).and_then(|filling| {
            let is_sibling = |other: &&InstanceRecord| {
                (&other.template, &other.claim.namespace, &other.claim.namespace_uid)
                    == (&record.template, &record.claim.namespace, &record.claim.namespace_uid)
            };
            let siblings = held.iter().filter(is_sibling);
            let most = template.claimants.max_each;
            if siblings.clone().any(|other| other.claim.uid == record.claim.uid) {
                return Ok(filling);
            }
            let config_maps = &members[&record.claim.namespace].config_maps;
            let is_claimed = |other: &&InstanceRecord| {
                config_maps.iter().any(|claim| claim.uid == other.claim.uid)
            };
            if siblings.clone().count() >= most
                && siblings.clone().filter(is_claimed).count() < most
            {
                return Err(NotReadyKind::Making
                    .because("it waits for the instance of a deleted Claim to go"));
            }
            if siblings.count() >= most {
                return Err(NotReadyKind::Refused.because(format!(
                    "{} is at its quota of {most} for {}",
                    record.claim.namespace, spec.template
                )));
            }
            if held.len() + unreadable >= MAX_INSTANCES {
                return Err(NotReadyKind::Refused
                    .because(format!("a provider can have {MAX_INSTANCES} instances")));
            }
            held.push(record.clone());
            Ok(filling)
        });
        DesiredInstance { config_map, record, template: template.clone(), filling }
    });
    desired.collect()
}

fn fill(
    record: &InstanceRecord,
    template: &TemplateSpec,
    claim: &ClaimSpec,
) -> Result<Filling, NotReady> {
    Ok(Filling {
        instance: record.instance(),
        claim_namespace: record.claim.namespace.clone(),
        claim_name: record.claim.name.to_string(),
        parameters: template.resolve(claim).map_err(|flaw| NotReadyKind::Refused.because(flaw))?,
    })
}
