//! The rules for Templates and Claims.
//!
//! Neither kind keeps a last valid version: when one is rejected, its instances simply stay as they
//! are. So each pass starts with no records.

use std::{collections::BTreeMap, sync::Arc};

use borough_config::{
    TemplateName,
    document::{ClaimSpec, Document, Flaw, Kind, TemplateSpec},
};

use crate::{
    controller_status::TemplateStatus,
    documents::{Documents, Records, Rules, Source, Spec},
};

const MAX_TEMPLATES: usize = 32;

type TemplateRecord = Spec<Arc<TemplateSpec>>;
type ClaimRecord = Spec<Arc<ClaimSpec>>;

struct TemplateRules<'a> {
    provider: &'a Documents<'a>,
    /// Invalid Templates count towards the limit too, so that it bounds the parsing.
    seen: usize,
}

struct ClaimRules;

/// The provider's Templates for this plane, valid or not.
pub(super) fn templates(provider: &Documents) -> BTreeMap<TemplateName, TemplateStatus> {
    let admission = provider.admit(TemplateRules { provider, seen: 0 }, &BTreeMap::new());
    let templates = admission.documents.into_iter().filter_map(|document| {
        let name = document.source.reference.name.parse().ok()?;
        let spec = document.outcome.map(|Spec(spec)| spec).map_err(|rejected| rejected.flaw);
        Some((name, TemplateStatus { config_map: document.source.config_map, spec, problem: None }))
    });
    templates.collect()
}

/// The claimant's valid Claims, the oldest first.
pub(super) fn claims(claimant: &Documents) -> Vec<(Source, Arc<ClaimSpec>)> {
    let documents = claimant.admit(ClaimRules, &BTreeMap::new()).documents.into_iter();
    documents.filter_map(|document| Some((document.source, document.outcome.ok()?.0))).collect()
}

pub(crate) fn parse_claim(source: &Source) -> Result<&ClaimSpec, Flaw> {
    let Document::Claim(claim) = source.parse()? else { return Err(source.wrong_kind()) };
    Ok(&claim.spec)
}

impl Rules for TemplateRules<'_> {
    const KIND: Kind = Kind::Template;
    type Record = TemplateRecord;

    fn accept(
        &mut self,
        source: &Source,
        _: Option<&TemplateRecord>,
        _: &Records<TemplateRecord>,
    ) -> Result<TemplateRecord, Flaw> {
        borough_manifest::check_provider(self.provider.plane, self.provider.namespace)?;
        self.seen += 1;
        if self.seen > MAX_TEMPLATES {
            return Err(Flaw::new(&[], format!("a provider can have {MAX_TEMPLATES} Templates")));
        }
        let Document::Template(template) = source.parse()? else { return Err(source.wrong_kind()) };
        Ok(Spec(Arc::new(template.spec.clone())))
    }
}

impl Rules for ClaimRules {
    const KIND: Kind = Kind::Claim;
    type Record = ClaimRecord;

    fn accept(
        &mut self,
        source: &Source,
        _: Option<&ClaimRecord>,
        _: &Records<ClaimRecord>,
    ) -> Result<ClaimRecord, Flaw> {
        Ok(Spec(Arc::new(parse_claim(source)?.clone())))
    }
}
