//! The status of Templates and Claims. A claimant learns nothing of a Template that does not list
//! it.

use std::sync::Arc;

use borough_api::{
    text,
    v1::{ClaimStatus, DocumentStatus, Instance, OfferedTemplate},
};
use borough_cluster::model::ConfigMap;
use borough_config::document::{DocumentRef, Kind, Parameter, TemplateRef};

use super::{Reporter, pending, ready, rejected};
use crate::{
    claims::parse_claim,
    controller_status::{ClaimOutcome, NotReady, NotReadyKind},
    documents::Source,
};

const STAYS: &str = "Any instance that it has stays as it is.";

impl Reporter<'_> {
    pub(super) fn template(&self, config_map: &Arc<ConfigMap>) -> Option<DocumentStatus> {
        let provided = self.controllers.providers.get(self.reader)?;
        let (name, template_status) =
            provided.templates.iter().find(|(_, template)| template.config_map == *config_map)?;
        Some(match (&template_status.spec, &template_status.problem, &provided.error) {
            (Err(flaw), ..) => rejected(
                flaw,
                "Its instances stay as they are. Mend it and apply it again, or delete it.",
            ),
            (_, Some(problem), _) => pending(
                "MissingRight",
                problem,
                "Apply all that `borough provide` prints. You can grant only what you hold, so for a custom kind you may have to ask the cluster's admin.",
            ),
            (_, _, Some(error)) => pending(
                "Degraded",
                format!("the plane cannot list its instances: {error}"),
                "Wait, and enroll again if it lasts.",
            ),
            (Ok(spec), ..) => {
                let count = provided
                    .instances
                    .iter()
                    .filter(|instance| instance.template == name.as_str())
                    .count();
                let claimants = Vec::from_iter(
                    spec.claimants.namespaces.iter().map(|namespace| namespace.as_str()),
                );
                let claimants = if claimants.is_empty() {
                    "no namespace".to_owned()
                } else {
                    claimants.join(", ")
                };
                ready(
                    "Published",
                    format!(
                        "it is open to {claimants}, and has {count} {}",
                        if count == 1 { "instance" } else { "instances" }
                    ),
                )
            }
        })
    }

    pub(super) fn claim(&self, config_map: &Arc<ConfigMap>) -> Option<DocumentStatus> {
        let source = Source::new(self.reader, config_map)?;
        let template = match parse_claim(&source) {
            Ok(claim) => claim.template.clone(),
            Err(flaw) => {
                return Some(rejected(
                    flaw,
                    format!("{STAYS} Mend it and apply it again, or delete it."),
                ));
            }
        };
        let mut claim = ClaimStatus { template: template.to_string(), ..ClaimStatus::default() };
        let status = match self.outcome(&template, config_map)? {
            Err(status) => status,
            Ok(ClaimOutcome { instance, outputs, not_ready }) => {
                claim.instance = instance.clone().unwrap_or_default();
                claim.outputs = outputs.clone();
                match not_ready {
                    Some(not_ready) => self.not_ready(&template, not_ready),
                    None if outputs.is_empty() => {
                        ready("Ready", format!("it has the instance {}", claim.instance))
                    }
                    None => ready(
                        "Ready",
                        format!("its outputs are in the Secret {}", self.plane.outputs_secret()),
                    ),
                }
            }
        };
        Some(DocumentStatus { claim: Some(claim), ..status })
    }

    /// Returns `None` for a Claim that a sibling plane serves.
    fn outcome(
        &self,
        template @ TemplateRef { provider, name }: &TemplateRef,
        config_map: &Arc<ConfigMap>,
    ) -> Option<Result<&ClaimOutcome, DocumentStatus>> {
        let unseen = || Some(Err(pending("Making", "the plane has yet to look at it", "Wait.")));
        let Some(member) = self.directory.member(provider) else {
            let detail = format!("{provider} is not a member of plane {}", self.plane);
            return Some(Err(pending(
                "NoProvider",
                detail,
                "`borough members` lists those that are.",
            )));
        };
        let mut references = member.config_maps.iter().filter_map(|config_map| {
            config_map.document_ref().map(|reference| (config_map, reference))
        });
        let is_named = |reference: &DocumentRef| {
            reference.kind == Kind::Template && reference.name == name.as_str()
        };
        let own = references
            .clone()
            .find(|(_, reference)| is_named(reference) && reference.is_of(self.plane))
            .map(|(config_map, _)| config_map);
        if own.is_none()
            && references.any(|(_, reference)| {
                is_named(&reference)
                    && reference.plane.is_some_and(|owner| owner.namespace == self.plane.namespace)
            })
        {
            return None;
        }
        let Some(provided) = self.controllers.providers.get(provider) else { return unseen() };
        let template_status = provided.templates.get(name);
        match template_status.map(|template| &template.spec) {
            _ if template_status.map(|template| &template.config_map) != own => unseen(),
            Some(Ok(spec)) if spec.claimants.namespaces.contains(self.reader) => {
                match provided.claims.get(&config_map.uid) {
                    Some((judged, outcome)) if judged == config_map => Some(Ok(outcome)),
                    _ => unseen(),
                }
            }
            _ => Some(Err(refused(
                format!("there is no valid Template {template} that lists {}", self.reader),
                format!(
                    "{STAYS} `borough claims` shows the Templates that do, and an admin of {provider} can add to them."
                ),
            ))),
        }
    }

    fn not_ready(
        &self,
        TemplateRef { provider, .. }: &TemplateRef,
        NotReady { kind, detail, cause }: &NotReady,
    ) -> DocumentStatus {
        let ask = format!("An admin of {provider} sees more with `borough claims -n {provider}`.");
        match kind {
            NotReadyKind::Making => pending("Making", detail, "Wait."),
            NotReadyKind::NotEnrolled => pending(
                "NotEnrolled",
                detail,
                "Its admin adds --claims to the flags of its `borough enroll`.",
            ),
            NotReadyKind::Blocked => pending("Blocked", detail, ask),
            NotReadyKind::Refused if cause.is_some() => {
                refused(detail, format!("Change it. {ask}"))
            }
            NotReadyKind::Refused => refused(detail, format!("{STAYS} Change it, or delete it.")),
        }
    }

    pub(crate) fn offered_templates(&self) -> Vec<OfferedTemplate> {
        let describe = |parameter: &Parameter| {
            let mut text = parameter.to_string();
            if let Some(value) = &parameter.default {
                text = format!("{text}, by default {value}");
            }
            if let Some(description) = &parameter.description {
                text = format!("{text}. {description}");
            }
            text::printable(&text)
        };
        let all = self.controllers.providers.iter().flat_map(|(provider, provided)| {
            provided.templates.iter().map(move |template| (provider, template))
        });
        let offered = all.filter_map(|(provider, (name, template_status))| {
            let spec = template_status
                .spec
                .as_ref()
                .ok()
                .filter(|spec| spec.claimants.namespaces.contains(self.reader))?;
            Some(OfferedTemplate {
                template: format!("{provider}/{name}"),
                max_each: spec.claimants.max_each as u32,
                parameters: spec
                    .parameters
                    .iter()
                    .map(|(name, parameter)| (name.to_string(), describe(parameter)))
                    .collect(),
            })
        });
        offered.collect()
    }

    pub(crate) fn instances(&self) -> Vec<Instance> {
        self.controllers
            .providers
            .get(self.reader)
            .map(|provided| provided.instances.clone())
            .unwrap_or_default()
    }
}

fn refused(detail: impl ToString, remedy: String) -> DocumentStatus {
    DocumentStatus { reason: "Refused".to_owned(), ..rejected(detail, remedy) }
}
