//! What the plane says of each document, in `check` and in Events alike.

mod capabilities;
mod claims;
mod events;
mod exposure;
mod held_pods;
mod moves;
mod policy;
mod project;

use std::{collections::BTreeMap, sync::Arc};

use borough_api::{
    text,
    v1::{DocumentStatus, document_status::State},
};
use borough_cluster::model::ConfigMap;
use borough_config::{
    Capabilities, Namespace, PeerName, PlaneRef, PodUid,
    document::{DocumentRef, Export, Kind, roster_of},
    keys,
};

pub(crate) use self::{
    events::keep_recording_events,
    exposure::Exposure,
    held_pods::keep_reporting_held_pods,
    moves::{moves, readiness},
};
use crate::{
    auto_inject,
    claims::Provided,
    directory::{Directory, MAX_EXPORTED_PORTS, Obstacle},
    documents::{Rejection, Verdict},
    federation::Link,
    membership::Standing,
    projects,
};

/// What the controllers have found. No proxy is told any of it.
#[derive(Debug, Default)]
pub(crate) struct Board {
    pub(crate) verdicts: BTreeMap<Kind, Vec<Verdict>>,
    pub(crate) standings: BTreeMap<Namespace, Standing>,
    pub(crate) links: BTreeMap<PeerName, Link>,
    /// The other replicas by their pods' names, each with why it is not heard.
    pub(crate) replicas: BTreeMap<String, Option<String>>,
    /// Of the members that consent to auto-injection.
    pub(crate) injections: BTreeMap<Namespace, auto_inject::Troubles>,
    pub(crate) projects: projects::Findings,
    /// Of each member that has been looked at for Templates.
    pub(crate) providers: BTreeMap<Namespace, Provided>,
    pub(crate) exposures: BTreeMap<PodUid, Exposure>,
    /// The capabilities of each proxy that lacks some of this release's.
    pub(crate) older_proxies: BTreeMap<PodUid, Capabilities>,
}

/// The plane's state, as someone with rights in one namespace may be told it.
pub(crate) struct Reporter<'a> {
    pub(crate) plane: &'a PlaneRef,
    pub(crate) reader: &'a Namespace,
    pub(crate) directory: &'a Directory,
    pub(crate) board: &'a Board,
}

impl Reporter<'_> {
    /// The documents in the reader's namespace, but for another plane's and any not yet judged.
    pub(crate) fn documents(&self) -> Vec<(Arc<ConfigMap>, DocumentStatus)> {
        let config_maps =
            self.directory.member(self.reader).into_iter().flat_map(|it| &it.config_maps);
        let statuses = config_maps.filter_map(|config_map| {
            let mut status = match config_map.carrier() {
                None => match roster_of(&config_map.name) {
                    Some((plane, project)) if plane == *self.plane => self.roster(&project)?,
                    Some(_) => return None,
                    None => rejected(DocumentRef::NAME_RULE, "Make it with `borough render`."),
                },
                Some(carrier) if carrier.plane.is_some() && !carrier.is_of(self.plane) => {
                    return None;
                }
                Some(carrier) => {
                    let (kind, name) = (carrier.kind.to_string(), carrier.name.clone());
                    DocumentStatus { kind, name, ..self.document(&carrier, config_map)? }
                }
            };
            status.config_map.clone_from(&config_map.name);
            status.detail = text::printable(&status.detail);
            Some((config_map.clone(), status))
        });
        statuses.collect()
    }

    fn document(
        &self,
        carrier: &DocumentRef,
        config_map: &Arc<ConfigMap>,
    ) -> Option<DocumentStatus> {
        match carrier.kind {
            Kind::Policy => {
                return policy::status(self.directory.member(self.reader)?, self.board, config_map);
            }
            Kind::Template => return self.template(config_map),
            Kind::Claim => return self.claim(carrier, config_map),
            _ => {}
        }
        let home = &self.plane.namespace;
        if self.reader != home {
            return Some(rejected(
                format!("it counts only in namespace {home}"),
                "Delete it here.",
            ));
        }
        let verdict = self
            .board
            .verdicts
            .get(&carrier.kind)?
            .iter()
            .find(|it| it.config_map == *config_map)?;
        match (&verdict.rejection, carrier.kind) {
            (Some(Rejection { cause, keeps_earlier }), _) => {
                let effect = if *keeps_earlier {
                    "Its last valid version stays in force."
                } else {
                    "It has no effect."
                };
                Some(rejected(cause, format!("{effect} Mend it and apply it again, or delete it.")))
            }
            (None, Kind::Member) => self.offer(&carrier.name.parse().ok()?),
            (None, Kind::Project) => self.project(&carrier.name.parse().ok()?),
            (None, _) => self.federation(&carrier.name.parse().ok()?),
        }
    }

    /// What is broken in a member is for its own admin to read.
    pub(crate) fn offer(&self, namespace: &Namespace) -> Option<DocumentStatus> {
        let plane = self.plane;
        let project =
            self.board.projects.admitted.iter().find(|(_, it)| it.namespaces.contains(namespace));
        let command = match project {
            Some((project, _)) => plane.project_enroll_command(namespace.as_str(), project),
            None => plane.enroll_command(namespace),
        };
        let enroll = format!("An admin of {namespace} consents with: {command}");
        Some(match self.board.standings.get(namespace)? {
            Standing::Member if self.directory.member(namespace)?.watch_errors.is_empty() => {
                ready("Joined", format!("{namespace} is a member"))
            }
            Standing::Member => pending(
                "Degraded",
                format!("{namespace} is a member, but the plane cannot do all its work there"),
                format!("An admin of {namespace} sees why with `borough check -n {namespace}`."),
            ),
            Standing::Waiting(cause) => {
                pending("Offered", format!("{namespace} is no member: {cause}"), enroll)
            }
            Standing::Left => pending(
                "Left",
                format!("{namespace} has withdrawn its consent"),
                format!("Delete the offer. Or else: {enroll}"),
            ),
            Standing::Unknown(cause) => {
                pending("Unknown", cause, "Wait, and ask the cluster's admin if it lasts.")
            }
            Standing::Replaced => pending(
                "Replaced",
                format!("{namespace} is not the namespace that the offer is pinned to"),
                format!(
                    "If its owner is still yours to trust, offer again: borough offer {namespace} --plane {plane} | kubectl replace --force -f -"
                ),
            ),
        })
    }

    fn federation(&self, name: &PeerName) -> Option<DocumentStatus> {
        let (_, peer, exports) = self.directory.peers().find(|(it, ..)| *it == name)?;
        let (domain, endpoint) = (&peer.spec.trust_domain, &peer.spec.endpoint);
        if peer.anchors.is_empty() {
            let remedy =
                "Ask the peer for a new bundle, and give it to `borough federation trust`.";
            return Some(match peer.disowned {
                true => pending(
                    "Compromised",
                    format!("{domain} has declared its roots compromised"),
                    remedy,
                ),
                false => pending("Expired", format!("the roots of {domain} have expired"), remedy),
            });
        }
        let link = self.board.links.get(name)?;
        if let Some(failure) = &link.failure {
            return Some(pending(
                "NotConnected",
                format!("cannot follow {domain} at {endpoint}: {failure}"),
                "The peer must run, be reachable there, and trust this plane's bundle. Until then, what was last known of it counts.",
            ));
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
        let trusted: Vec<_> = self.directory.trusted_of(peer).map(Namespace::as_str).collect();
        let trusted =
            if trusted.is_empty() { "no namespace".to_owned() } else { trusted.join(", ") };
        Some(ready("Federated", format!("{domain} is followed, and trusted for {trusted}")))
    }

    /// Whether a Service exists in another member is not the reader's to learn.
    pub(crate) fn obstacle(&self, peer: &PeerName, export: &Export, obstacle: Obstacle) -> String {
        let annotation = format!("the annotation {}: {peer}", keys::EXPORT_TO);
        match obstacle {
            Obstacle::NotMember => format!("{} is not a member", export.namespace),
            Obstacle::NoService | Obstacle::NotAgreed if export.namespace != *self.reader => {
                format!("its owner has not agreed, with {annotation}")
            }
            Obstacle::NoService => "there is no such Service".to_owned(),
            Obstacle::NotAgreed => format!("it lacks {annotation}"),
            Obstacle::NotMeshed => "the Service is not meshed".to_owned(),
            Obstacle::NoSelector => "the Service has no selector".to_owned(),
            Obstacle::NoPort => "the Service has no such TCP port".to_owned(),
            Obstacle::TooManyPorts => {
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

fn not_in_force(cause: &str, remedy: &str) -> DocumentStatus {
    let status = pending("NotInForce", format!("it is not in force: {cause}"), remedy);
    DocumentStatus { state: State::NotInForce.into(), ..status }
}

fn pending(reason: &str, detail: impl ToString, remedy: impl ToString) -> DocumentStatus {
    let (reason, detail, remedy) = (reason.to_owned(), detail.to_string(), remedy.to_string());
    DocumentStatus {
        state: State::Pending.into(),
        reason,
        detail,
        remedy,
        ..DocumentStatus::default()
    }
}
