//! How Templates and Claims fare. A claimant learns nothing of a Template that does not list it.

use std::sync::Arc;

use borough_api::{
    text,
    v1::{ClaimStatus, DocumentStatus, Instance, OfferedTemplate},
};
use borough_cluster::model::ConfigMap;
use borough_config::document::{DocumentRef, Kind, Parameter, TemplateRef};

use super::{Reporter, pending, ready, rejected};
use crate::claims::{Hitch, HitchKind, Outcome, read_claim};

const STAYS: &str = "Any instance that it has stays as it is.";

impl Reporter<'_> {
    pub(super) fn template(&self, config_map: &Arc<ConfigMap>) -> Option<DocumentStatus> {
        let provided = self.board.providers.get(self.reader)?;
        let (name, published) =
            provided.templates.iter().find(|(_, it)| it.config_map == *config_map)?;
        Some(match (&published.spec, &published.trouble, &provided.error) {
            (Err(flaw), ..) => rejected(
                flaw,
                "Its instances stay as they are. Mend it and apply it again, or delete it.",
            ),
            (_, Some(trouble), _) => pending(
                "MissingRight",
                trouble,
                "Apply all that `borough provide` prints. You can grant only what you hold, so for a custom kind you may have to ask the cluster's admin.",
            ),
            (_, _, Some(error)) => pending(
                "Degraded",
                format!("the plane cannot list its instances: {error}"),
                "Wait, and enroll again if it lasts.",
            ),
            (Ok(spec), ..) => {
                let count =
                    provided.instances.iter().filter(|it| it.template == name.as_str()).count();
                let claimants =
                    Vec::from_iter(spec.claimants.namespaces.iter().map(|it| it.as_str()));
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

    pub(super) fn claim(
        &self,
        carrier: &DocumentRef,
        config_map: &Arc<ConfigMap>,
    ) -> Option<DocumentStatus> {
        let template = match read_claim(self.reader, carrier, config_map) {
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
            Ok(Outcome { instance, outputs, hitch }) => {
                (claim.instance, claim.outputs) =
                    (instance.clone().unwrap_or_default(), outputs.clone());
                match hitch {
                    Some(hitch) => self.hitch(&template, hitch),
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

    /// `None` for a Claim that is another plane's to serve.
    fn outcome(
        &self,
        template @ TemplateRef { provider, name }: &TemplateRef,
        config_map: &Arc<ConfigMap>,
    ) -> Option<Result<&Outcome, DocumentStatus>> {
        let unseen = || Some(Err(pending("Making", "the plane has yet to look at it", "Wait.")));
        let Some(member) = self.directory.member(provider) else {
            let detail = format!("{provider} is not a member of plane {}", self.plane);
            return Some(Err(pending(
                "NoProvider",
                detail,
                "`borough members` lists those that are.",
            )));
        };
        let mut carriers =
            member.config_maps.iter().filter_map(|it| it.carrier().map(|carrier| (it, carrier)));
        let is_named =
            |carrier: &DocumentRef| carrier.kind == Kind::Template && carrier.name == name.as_str();
        let own = carriers
            .clone()
            .find(|(_, it)| is_named(it) && it.is_of(self.plane))
            .map(|(config_map, _)| config_map);
        if own.is_none()
            && carriers.any(|(_, it)| {
                is_named(&it) && it.plane.is_some_and(|it| it.namespace == self.plane.namespace)
            })
        {
            return None;
        }
        let Some(provided) = self.board.providers.get(provider) else { return unseen() };
        let published = provided.templates.get(name);
        match published.map(|it| &it.spec) {
            _ if published.map(|it| &it.config_map) != own => unseen(),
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

    fn hitch(
        &self,
        TemplateRef { provider, .. }: &TemplateRef,
        Hitch { kind, detail, cause }: &Hitch,
    ) -> DocumentStatus {
        let ask = format!("An admin of {provider} sees more with `borough claims -n {provider}`.");
        match kind {
            HitchKind::Making => pending("Making", detail, "Wait."),
            HitchKind::NotEnrolled => pending(
                "NotEnrolled",
                detail,
                "Its admin adds --claims to the flags of its `borough enroll`.",
            ),
            HitchKind::Blocked => pending("Blocked", detail, ask),
            HitchKind::Refused if cause.is_some() => refused(detail, format!("Change it. {ask}")),
            HitchKind::Refused => refused(detail, format!("{STAYS} Change it, or delete it.")),
        }
    }

    pub(crate) fn offered_templates(&self) -> Vec<OfferedTemplate> {
        let in_words = |it: &Parameter| {
            let default = it
                .default
                .as_ref()
                .map(|value| format!(", by default {value}"))
                .unwrap_or_default();
            text::printable(
                &it.description
                    .iter()
                    .fold(format!("{it}{default}"), |words, more| format!("{words}. {more}")),
            )
        };
        let all = self
            .board
            .providers
            .iter()
            .flat_map(|(provider, it)| it.templates.iter().map(move |it| (provider, it)));
        let offered = all.filter_map(|(provider, (name, published))| {
            let spec = published
                .spec
                .as_ref()
                .ok()
                .filter(|it| it.claimants.namespaces.contains(self.reader))?;
            Some(OfferedTemplate {
                template: format!("{provider}/{name}"),
                max_each: spec.claimants.max_each as u32,
                parameters: spec
                    .parameters
                    .iter()
                    .map(|(name, it)| (name.to_string(), in_words(it)))
                    .collect(),
            })
        });
        offered.collect()
    }

    pub(crate) fn instances(&self) -> Vec<Instance> {
        self.board.providers.get(self.reader).map(|it| it.instances.clone()).unwrap_or_default()
    }
}

fn refused(detail: impl ToString, remedy: String) -> DocumentStatus {
    DocumentStatus { reason: "Refused".to_owned(), ..rejected(detail, remedy) }
}
