//! Reports the status of each document, the same in `check` and in Events.

mod balancing;
mod capabilities;
mod claims;
mod egress;
mod events;

mod held_pods;
mod modes;
mod moves;
mod path;
mod peer_failure;
mod policy;
mod project;
mod rollout;
mod routes;
mod tracings;

use std::sync::Arc;

use borough_api::{
    hops, text,
    v1::{DocumentStatus, Hop, document_status::State, hop},
};
use borough_cluster::model::ConfigMap;
use borough_config::{
    Namespace, PeerName, PlaneRef,
    document::{DocumentRef, Export, Kind, roster_of},
    keys,
};

use self::path::Path;
pub(crate) use self::{
    egress::egress_gap,
    events::{EventRecorder, keep_recording_events},
    held_pods::keep_reporting_held_pods,
    moves::{moves, readiness},
};
use crate::{
    controller_status::{ControllerStatus, OfferState, PeerStatus},
    directory::{Directory, ExportObstacle, FederatedPeer, MAX_EXPORTED_PORTS},
    documents::Rejection,
};

/// Reports the plane's status to a reader who has rights in one namespace.
pub(crate) struct Reporter<'a> {
    pub(crate) plane: &'a PlaneRef,
    pub(crate) reader: &'a Namespace,
    pub(crate) directory: &'a Directory,
    pub(crate) controllers: &'a ControllerStatus,
}

impl Reporter<'_> {
    /// The status of each document in the reader's namespace. It leaves out another plane's
    /// documents, and those that have not been admitted yet.
    pub(crate) fn documents(&self) -> Vec<(Arc<ConfigMap>, DocumentStatus)> {
        let config_maps =
            self.directory.member(self.reader).into_iter().flat_map(|member| &member.config_maps);
        let statuses = config_maps.filter_map(|config_map| {
            let mut status = match config_map.document_ref() {
                None => match roster_of(&config_map.name) {
                    Some((plane, project)) if plane == *self.plane => self.roster(&project)?,
                    Some(_) => return None,
                    None => rejected(DocumentRef::NAME_RULE, "Make it with `borough render`."),
                },
                Some(reference) if reference.plane.is_some() && !reference.is_of(self.plane) => {
                    return None;
                }
                Some(reference) => {
                    let kind = reference.kind.to_string();
                    let name = reference.name.clone();
                    DocumentStatus { kind, name, ..self.document(&reference, config_map)? }
                }
            };
            if config_map.real_kind.is_none() {
                status.config_map.clone_from(&config_map.name);
            }
            status.detail = text::printable(&status.detail);
            Some((config_map.clone(), status))
        });
        statuses.collect()
    }

    fn document(
        &self,
        reference: &DocumentRef,
        config_map: &Arc<ConfigMap>,
    ) -> Option<DocumentStatus> {
        match reference.kind {
            Kind::Policy => {
                return policy::status(
                    self.directory.member(self.reader)?,
                    self.controllers,
                    config_map,
                );
            }
            Kind::Egress => {
                let member = self.directory.member(self.reader)?;
                return egress::status(member, self.controllers, config_map);
            }
            Kind::Template => return self.template(config_map),
            Kind::Claim => return self.claim(config_map),
            Kind::Rollout => return self.rollout(config_map),
            Kind::Tracing => return self.tracing(config_map),
            kind if kind.is_for_routing() => return self.route(config_map),
            _ => {}
        }
        let home = &self.plane.namespace;
        if self.reader != home {
            return Some(rejected(
                format!("it counts only in namespace {home}"),
                "Delete it here.",
            ));
        }
        let admission = self
            .controllers
            .admissions
            .get(&reference.kind)?
            .iter()
            .find(|result| result.config_map == *config_map)?;
        match (&admission.rejection, reference.kind) {
            (Some(rejection), _) => Some(of_rejection(rejection)),
            (None, Kind::Member) => self.offer(&reference.name.parse().ok()?),
            (None, Kind::Project) => self.project(&reference.name.parse().ok()?),
            (None, _) => self.federation(&reference.name.parse().ok()?),
        }
    }

    /// The status of an offer. It does not say what is broken in a member, which only that member's
    /// admin may read.
    pub(crate) fn offer(&self, namespace: &Namespace) -> Option<DocumentStatus> {
        let plane = self.plane;
        let project = self
            .controllers
            .projects
            .admitted
            .iter()
            .find(|(_, project)| project.namespaces.contains(namespace));
        let command = match project {
            Some((project, _)) => plane.project_enroll_command(namespace.as_str(), project),
            None => plane.enroll_command(namespace),
        };
        let enroll = format!("An admin of {namespace} consents with: {command}");
        Some(match self.controllers.offers.get(namespace)? {
            OfferState::Member if self.directory.member(namespace)?.watch_errors.is_empty() => {
                ready("Joined", format!("{namespace} is a member"))
            }
            OfferState::Member => pending(
                "Degraded",
                format!("{namespace} is a member, but the plane cannot do all its work there"),
                format!("An admin of {namespace} sees why with `borough check -n {namespace}`."),
            ),
            OfferState::Waiting(cause) => {
                pending("Offered", format!("{namespace} is no member: {cause}"), enroll)
            }
            OfferState::Left => pending(
                "Left",
                format!("{namespace} has withdrawn its consent"),
                format!("Delete the offer. Or else: {enroll}"),
            ),
            OfferState::Unknown(cause) => {
                pending("Unknown", cause, "Wait, and ask the cluster's admin if it lasts.")
            }
            OfferState::Replaced => pending(
                "Replaced",
                format!("{namespace} is not the namespace that the offer is pinned to"),
                format!(
                    "If its owner is still yours to trust, offer again: borough offer {namespace} --plane {plane} | kubectl replace --force -f -"
                ),
            ),
        })
    }

    fn federation(&self, name: &PeerName) -> Option<DocumentStatus> {
        let (_, peer, exports) = self.directory.peers().find(|(other, ..)| *other == name)?;
        let domain = &peer.spec.trust_domain;
        let endpoint = peer.endpoint_text();
        if peer.anchors.is_empty() {
            let remedy =
                "Ask the peer for a new bundle, and give it to `borough federation trust`.";
            return Some(if peer.disowned {
                pending(
                    "Compromised",
                    format!("{domain} has declared its roots compromised"),
                    remedy,
                )
            } else {
                pending("Expired", format!("the roots of {domain} have expired"), remedy)
            });
        }
        let link = self.controllers.peers.get(name)?;
        let path = self.hops(peer, link);
        if let Some(failed) = path.iter().find(|step| step.state() == hop::State::Failed) {
            let place = hops::label(failed.kind());
            let detail = format!("the path to {domain} fails at {place}: {}", failed.detail);
            return Some(pending(&failed.reason, detail, &failed.remedy));
        }
        if let Some(failure) = &link.failure {
            let (cause, remedy) = peer_failure::explain(failure);
            let detail = format!("cannot follow {domain} at {endpoint}: {cause}");
            return Some(pending("NotConnected", detail, remedy));
        }
        if link.sequence < peer.roots.sequence {
            return Some(pending(
                "Behind",
                format!(
                    "{domain} sends roots of sequence {}, which cannot replace those of {}",
                    link.sequence, peer.roots.sequence
                ),
                "If that lasts, delete the Federation, and trust a new bundle.",
            ));
        }
        if let Some((export, obstacle)) = exports.obstacles.first_key_value() {
            let obstacle = self.obstacle(name, export, *obstacle);
            return Some(pending(
                "NotExported",
                format!("{export} is not exported: {obstacle}"),
                "`borough federation status` lists every export.",
            ));
        }
        if peer.spec.sibling && !peer.siblings.contains(&self.directory.trust_domain) {
            return Some(pending(
                "OneSided",
                format!("{domain} does not call this plane its sibling"),
                "Make both Federations with `borough federation siblings`.",
            ));
        }
        if let Some(status) =
            capabilities::cannot_use_gateway(peer, link, self.directory, self.controllers)
        {
            return Some(status);
        }
        let trusted: Vec<_> = self.directory.trusted_of(peer).map(Namespace::as_str).collect();
        let trusted =
            if trusted.is_empty() { "no namespace".to_owned() } else { trusted.join(", ") };
        Some(ready("Federated", format!("{domain} is followed, and trusted for {trusted}")))
    }

    /// The path to a peer behind a gateway. It is empty for any other peer.
    pub(crate) fn hops(&self, peer: &FederatedPeer, following: &PeerStatus) -> Vec<Hop> {
        if !peer.spec.gateway {
            return Vec::new();
        }
        let Self { plane, directory, controllers, .. } = *self;
        Path { plane, directory, controllers, peer, following }.hops()
    }

    /// Says why a Service is not exported, without revealing whether it exists in another member.
    pub(crate) fn obstacle(
        &self,
        peer: &PeerName,
        export: &Export,
        obstacle: ExportObstacle,
    ) -> String {
        let annotation = format!("the annotation {}: {peer}", keys::EXPORT_TO);
        match obstacle {
            ExportObstacle::NotMember => format!("{} is not a member", export.namespace),
            ExportObstacle::NoService | ExportObstacle::NotAgreed
                if export.namespace != *self.reader =>
            {
                format!("its owner has not agreed, with {annotation}")
            }
            ExportObstacle::NoService => "there is no such Service".to_owned(),
            ExportObstacle::NotAgreed => format!("it lacks {annotation}"),
            ExportObstacle::NotMeshed => "the Service is not meshed".to_owned(),
            ExportObstacle::NoSelector => "the Service has no selector".to_owned(),
            ExportObstacle::NoPort => "the Service has no such TCP port".to_owned(),
            ExportObstacle::TooManyPorts => {
                format!("the Service has more than {MAX_EXPORTED_PORTS} ports")
            }
        }
    }
}

fn ready(reason: &str, detail: String) -> DocumentStatus {
    DocumentStatus { state: State::Ready.into(), ..pending(reason, detail, "") }
}

fn rejected(detail: impl ToString, remedy: impl ToString) -> DocumentStatus {
    DocumentStatus { state: State::Rejected.into(), ..pending("Rejected", detail, remedy) }
}

/// For a kind whose document has no effect until it has a valid version.
fn of_rejection(Rejection { cause, keeps_earlier }: &Rejection) -> DocumentStatus {
    let effect =
        if *keeps_earlier { "Its last valid version stays in force." } else { "It has no effect." };
    rejected(cause, format!("{effect} Mend it and apply it again, or delete it."))
}

fn not_in_force(cause: &str, remedy: &str) -> DocumentStatus {
    let status = pending("NotInForce", format!("it is not in force: {cause}"), remedy);
    DocumentStatus { state: State::NotInForce.into(), ..status }
}

fn pending(reason: &str, detail: impl ToString, remedy: impl ToString) -> DocumentStatus {
    let reason = reason.to_owned();
    let detail = detail.to_string();
    let remedy = remedy.to_string();
    DocumentStatus {
        state: State::Pending.into(),
        reason,
        detail,
        remedy,
        ..DocumentStatus::default()
    }
}
