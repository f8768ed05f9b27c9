//! The status of a route or a Fault.

use std::sync::Arc;

use borough_api::v1::DocumentStatus;
use borough_cluster::model::ConfigMap;
use borough_config::{Capabilities, Capability, Namespace};

use super::{Reporter, capabilities::needs_newer_proxy, of_rejection, pending, ready};
use crate::directory::{AdmittedRoutes, ParentOutcome, Problem, RoutingSpec};

const WITHOUT_ROUTES: &str = "such a proxy sends each request to the Service's own pods";

impl Reporter<'_> {
    pub(super) fn route(&self, config_map: &Arc<ConfigMap>) -> Option<DocumentStatus> {
        let member = self.directory.member(self.reader).filter(|member| member.is_listed)?;
        let routes = &member.routes;
        let admission = routes.admissions.iter().find(|result| result.config_map == *config_map)?;
        if let Some(rejection) = &admission.rejection {
            return Some(of_rejection(rejection));
        }
        let id = config_map.id();
        let document = routes.in_force.get(&id)?;
        if let RoutingSpec::Fault(_) = document.spec {
            return Some(fault(&document.name, routes));
        }
        let outcomes = self.directory.route_outcomes(self.reader, &id);
        if let Some(status) = self.first_problem(&outcomes) {
            return Some(status);
        }
        if let Some(status) = self.old_callers(&outcomes) {
            return Some(status);
        }
        let places = Vec::from_iter(outcomes.iter().map(|outcome| outcome.place())).join(" and ");
        let remark = document.spec.first_dead_end().map(|index| {
            format!(". spec.rules[{index}] has no backend with a weight, so its requests get a 500")
        });
        let remark = remark.or_else(|| self.own_calls_only(&outcomes));
        Some(ready("Accepted", format!("it routes {places}{}", remark.unwrap_or_default())))
    }

    fn first_problem(&self, outcomes: &[&ParentOutcome]) -> Option<DocumentStatus> {
        let status =
            |Problem { reason, message }: &Problem, remedy| pending(reason, message, remedy);
        if let Some(problem) = outcomes.iter().find_map(|outcome| outcome.ports.as_ref().err()) {
            return Some(status(
                problem,
                "The route has no effect at that parent until this is mended.",
            ));
        }
        let (outcome, problem) = outcomes.iter().find_map(|outcome| {
            Some((outcome, self.directory.unresolved(self.reader, outcome)?))
        })?;
        let remedy = if problem.reason == "RefNotPermitted" && outcome.unresolved.is_none() {
            "Until the peer's Federation lists this namespace, the rule's other backends get its requests."
        } else {
            "Until this is mended, that share of the requests gets a 500, or is not mirrored."
        };
        Some(status(&problem, remedy))
    }

    /// A remark for a producer's route that names a peer's Service to which other members' calls do not go.
    fn own_calls_only(&self, outcomes: &[&ParentOutcome]) -> Option<String> {
        let own = format!("{}/", self.reader);
        let outcome = outcomes.iter().find(|outcome| outcome.service.starts_with(&own))?;
        let mut imports = outcome.imports.iter();
        let remark =
            imports.find_map(|import| self.directory.lacks_consent(self.reader, &import.key))?;
        Some(format!(". {remark}"))
    }

    /// Another member's pods are neither named nor counted.
    fn old_callers(&self, outcomes: &[&ParentOutcome]) -> Option<DocumentStatus> {
        let names_peer = outcomes.iter().any(|outcome| !outcome.imports.is_empty());
        let for_peer = names_peer.then_some(Capability::Failover);
        let required = Capabilities::from_iter([Capability::Routes].into_iter().chain(for_peer));
        let old_in = |namespace: &Namespace| {
            let callers = self.directory.pods_in(namespace).filter(|entry| entry.has_live_proxy());
            needs_newer_proxy(required, callers, self.controllers, WITHOUT_ROUTES)
        };
        let own = format!("{}/", self.reader);
        let is_for_every_member = outcomes.iter().any(|outcome| outcome.service.starts_with(&own));
        old_in(self.reader).or_else(|| {
            let mut members = self.directory.namespaces().filter(|_| is_for_every_member);
            members.find_map(old_in).map(|_| {
                pending(
                    "NeedsNewerProxy",
                    format!(
                        "another member has a proxy that is too old for routes: {WITHOUT_ROUTES}"
                    ),
                    "Each member updates its proxies with `borough update`.",
                )
            })
        })
    }
}

fn fault(name: &str, routes: &AdmittedRoutes) -> DocumentStatus {
    let users = routes.in_force.values().filter(|document| document.spec.names_fault(name));
    let users = Vec::from_iter(users.map(|route| format!("{} {}", route.spec.kind(), route.name)));
    if users.is_empty() {
        return ready("Unused", "no route names it".to_owned());
    }
    ready("Injecting", format!("it is injected by {}", users.join(", ")))
}
