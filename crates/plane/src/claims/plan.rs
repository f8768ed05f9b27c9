//! Which Claims on a provider get an instance. No I/O.

use std::{collections::BTreeMap, sync::Arc};

use borough_cluster::model::ConfigMap;
use borough_config::{
    Namespace, ObjectUid, PlaneRef, TemplateName,
    document::{ClaimSpec, Document, Filling, Flaw, Kind, TemplateSpec},
};

use super::{
    Hitch, HitchKind, Published, read_claim, read_in,
    record::{ClaimRef, Record, Stored},
};

/// Of one provider.
pub(super) const MAX_INSTANCES: usize = 500;
const MAX_TEMPLATES: usize = 32;

/// A Claim of a namespace that its Template lists.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Wanted {
    pub(super) config_map: Arc<ConfigMap>,
    pub(super) record: Record,
    pub(super) template: Arc<TemplateSpec>,
    pub(super) filling: Result<Filling, Hitch>,
}

/// What one member has.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Holdings {
    pub(super) namespace_uid: Option<ObjectUid>,
    pub(super) config_maps: Vec<Arc<ConfigMap>>,
}

pub(super) fn templates(
    plane: &PlaneRef,
    provider: &Namespace,
    config_maps: &[Arc<ConfigMap>],
) -> BTreeMap<TemplateName, Published> {
    let own = config_maps.iter().filter_map(|config_map| {
        Some((
            config_map.carrier().filter(|it| it.kind == Kind::Template && it.is_of(plane))?,
            config_map,
        ))
    });
    let mut own = Vec::from_iter(own);
    own.sort_by_key(|(_, config_map)| config_map.created);
    let published = own.into_iter().enumerate().filter_map(|(index, (carrier, config_map))| {
        let spec = borough_manifest::check_provider(plane, provider).and_then(|()| {
            if index >= MAX_TEMPLATES {
                return Err(Flaw::new(
                    &[],
                    format!("a provider can have {MAX_TEMPLATES} Templates"),
                ));
            }
            match read_in(provider, &carrier, config_map)? {
                Document::Template(template) => Ok(Arc::new(template.spec.clone())),
                _ => Err(Flaw::new(&["kind"], format!("expected {}", Kind::Template))),
            }
        });
        Some((
            carrier.name.parse().ok()?,
            Published { config_map: config_map.clone(), spec, trouble: None },
        ))
    });
    published.collect()
}

/// The oldest first. Every record counts towards a quota, until its objects are gone.
pub(super) fn wanted(
    plane: &PlaneRef,
    provider: &Namespace,
    templates: &BTreeMap<TemplateName, Published>,
    members: &BTreeMap<Namespace, Holdings>,
    stored: &[Stored],
) -> Vec<Wanted> {
    let mut claims = Vec::from_iter(members.iter().flat_map(|(namespace, holdings)| {
        holdings.config_maps.iter().filter_map(move |config_map| {
            let carrier = config_map.carrier().filter(|it| it.kind == Kind::Claim)?;
            let spec = read_claim(namespace, &carrier, config_map)
                .ok()
                .filter(|it| it.template.provider == *provider)?;
            let template = templates
                .get(&spec.template.name)?
                .spec
                .as_ref()
                .ok()
                .filter(|it| it.claimants.namespaces.contains(namespace))?;
            let claim = ClaimRef {
                namespace: namespace.clone(),
                namespace_uid: holdings.namespace_uid.clone(),
                name: carrier.name.parse().ok()?,
                uid: config_map.uid.clone(),
            };
            Some((
                config_map,
                Record::new(plane, spec.template.name.clone(), claim),
                template,
                spec,
            ))
        })
    }));
    claims.sort_by_key(|(config_map, ..)| config_map.created);

    let mut held = Vec::from_iter(stored.iter().filter_map(|it| it.record.clone()));
    let unreadable = stored.len() - held.len();
    let wanted = claims.into_iter().map(|(config_map, record, template, spec)| {
        let filling = fill(&record, template, spec).and_then(|filling| {
            let is_sibling = |it: &&Record| {
                (&it.template, &it.claim.namespace, &it.claim.namespace_uid)
                    == (&record.template, &record.claim.namespace, &record.claim.namespace_uid)
            };
            let (siblings, most) = (held.iter().filter(is_sibling), template.claimants.max_each);
            if siblings.clone().any(|it| it.claim.uid == record.claim.uid) {
                return Ok(filling);
            }
            let config_maps = &members[&record.claim.namespace].config_maps;
            let is_claimed =
                |it: &&Record| config_maps.iter().any(|claim| claim.uid == it.claim.uid);
            if siblings.clone().count() >= most
                && siblings.clone().filter(is_claimed).count() < most
            {
                return Err(
                    HitchKind::Making.because("it waits for the instance of a deleted Claim to go")
                );
            }
            if siblings.count() >= most {
                return Err(HitchKind::Refused.because(format!(
                    "{} is at its quota of {most} for {}",
                    record.claim.namespace, spec.template
                )));
            }
            if held.len() + unreadable >= MAX_INSTANCES {
                return Err(HitchKind::Refused
                    .because(format!("a provider can have {MAX_INSTANCES} instances")));
            }
            held.push(record.clone());
            Ok(filling)
        });
        Wanted { config_map: config_map.clone(), record, template: template.clone(), filling }
    });
    wanted.collect()
}

fn fill(record: &Record, template: &TemplateSpec, claim: &ClaimSpec) -> Result<Filling, Hitch> {
    Ok(Filling {
        instance: record.instance(),
        claim_namespace: record.claim.namespace.clone(),
        claim_name: record.claim.name.to_string(),
        parameters: template.resolve(claim).map_err(|flaw| HitchKind::Refused.because(flaw))?,
    })
}
