//! Whether workloads can move between this plane and another of its namespace, with no call failing.

use std::collections::BTreeSet;

use borough_api::v1::{Move, MoveObstacle, PeerTerms, Readiness};
use borough_config::{Namespace, PlaneRef, Revocation};
use borough_pki::Fingerprint;
use ring::digest;

use crate::{
    access::StatPermit,
    ca::TrustAcks,
    controller_status::{ControllerStatus, PeerStatus},
    directory::{Directory, FederatedPeer},
};

/// Whether this plane is ready for workloads to move. It sends this to the sibling too.
pub(crate) fn readiness(
    directory: &Directory,
    controllers: &ControllerStatus,
    acks: &TrustAcks,
    sibling: &FederatedPeer,
) -> Readiness {
    let roots: Vec<_> = sibling.anchors.iter().map(|root| Fingerprint::of(root)).collect();
    let shared = directory.trusted_of(sibling).flat_map(|namespace| directory.pods_in(namespace));
    let mut proxies = shared.filter(|entry| directory.expects_reports(entry));
    let is_acknowledged = directory.trusted_domain(sibling).is_some()
        && proxies.all(|entry| roots.iter().all(|root| acks.holds(&entry.pod.uid, root)));

    let outside = directory.peers().filter(|(_, peer, _)| !peer.spec.sibling);
    let peers = outside.map(|(name, peer, exports)| {
        let link = controllers.peers.get(name).cloned().unwrap_or_else(PeerStatus::connecting);
        let exported =
            peer.spec.exports.iter().filter(|export| !exports.obstacles.contains_key(export));
        PeerTerms {
            name: name.to_string(),
            trust_domain: peer.spec.trust_domain.to_string(),
            is_trusted_back: link.failure.is_none()
                && link.held_roots.iter().any(|root| root.to_string() == directory.ca.signing_root),
            given: digest_of(&peer.spec.namespaces, exported),
            received: digest_of(&link.accepted, peer.imports.0.keys()),
        }
    });
    Readiness { is_acknowledged, peers: peers.collect() }
}

pub(crate) fn moves(
    own: &PlaneRef,
    directory: &Directory,
    controllers: &ControllerStatus,
    acks: &TrustAcks,
    permit: &StatPermit,
) -> Vec<Move> {
    let reader = permit.namespace();
    let pods = || {
        directory.pods().map(|entry| &entry.pod).filter(|pod| {
            !pod.finished && [&pod.account.namespace, &own.namespace].contains(&reader)
        })
    };
    let count = |of: &PlaneRef| pods().filter(|pod| pod.plane.as_ref() == Some(of)).count() as u32;
    let neighbours = pods()
        .filter_map(|pod| pod.plane.clone())
        .filter(|plane| plane.namespace == own.namespace && plane != own);
    let others: BTreeSet<_> = neighbours
        .chain(directory.peers().filter_map(|(_, peer, _)| peer.spec.sibling_plane()))
        .collect();
    let moves = others.into_iter().map(|other| {
        let sibling = directory
            .peers()
            .find(|(_, peer, _)| peer.spec.sibling_plane().as_ref() == Some(&other));
        let obstacles = sibling.map(|(name, peer, _)| {
            let link = controllers.peers.get(name).cloned().unwrap_or_else(PeerStatus::connecting);
            Pair { own, other: &other }.obstacles(
                directory,
                peer,
                link,
                &readiness(directory, controllers, acks, peer),
            )
        });
        Move {
            plane: other.to_string(),
            is_sibling: obstacles.is_some(),
            obstacles: obstacles.unwrap_or_default(),
            own_proxies: count(own),
            its_proxies: count(&other),
        }
    });
    moves.collect()
}

struct Pair<'a> {
    own: &'a PlaneRef,
    other: &'a PlaneRef,
}

impl Pair<'_> {
    fn obstacles(
        &self,
        directory: &Directory,
        sibling: &FederatedPeer,
        link: PeerStatus,
        ours: &Readiness,
    ) -> Vec<MoveObstacle> {
        let Self { own, other } = *self;
        let Some(theirs) = link.readiness.filter(|_| link.failure.is_none()) else {
            let cause =
                link.failure.unwrap_or_else(|| "it does not call this plane its sibling".into());
            let remedy = format!(
                "Start it, and apply the output of `borough federation siblings {} {} -n {}`. If it has gone for good, delete this plane's Federation for it.",
                own.name, other.name, own.namespace
            );
            return vec![obstacle(format!("{other} is not followed: {cause}"), remedy)];
        };

        let members: BTreeSet<Namespace> = directory.namespaces().cloned().collect();
        let lacking = [(other, &members - &sibling.trusted), (own, &sibling.trusted - &members)];
        let mut obstacles: Vec<_> = lacking
            .iter()
            .flat_map(|(plane, namespaces)| {
                namespaces.iter().map(move |namespace| {
                    let remedy = format!(
                        "Run `{}`, and as its admin `{}`.",
                        plane.offer_command(namespace),
                        plane.enroll_command(namespace)
                    );
                    obstacle(format!("{plane} does not share the member {namespace}"), remedy)
                })
            })
            .collect();

        for (plane, readiness, its_sibling, siblings) in
            [(own, ours, other, &theirs), (other, &theirs, own, ours)]
        {
            if !readiness.is_acknowledged {
                let remedy = format!(
                    "Wait. If it lasts, `borough check --plane {plane}` in each member names the proxies that are not connected."
                );
                obstacles.push(obstacle(
                    format!(
                        "not every proxy of {plane} has acknowledged the roots of {its_sibling}"
                    ),
                    remedy,
                ));
            }
            for peer in &readiness.peers {
                let name = &peer.name;
                let domain = &peer.trust_domain;
                if !peer.is_trusted_back {
                    let remedy = format!(
                        "Give the peer's admin `borough federation bundle --plane {plane}`, to trust beside the other."
                    );
                    obstacles.push(obstacle(
                        format!("the peer {name} does not trust {plane} yet"),
                        remedy,
                    ));
                }
                if !siblings
                    .peers
                    .iter()
                    .any(|peer| (&peer.name, &peer.trust_domain) == (name, domain))
                {
                    let remedy = format!(
                        "Give that peer's bundle to `borough federation trust --plane {its_sibling} --name {name}`, with the same namespaces and exports."
                    );
                    obstacles.push(obstacle(
                        format!("{its_sibling} has no Federation {name} for {domain}"),
                        remedy,
                    ));
                }
            }
        }
        for ours in &ours.peers {
            let Some(theirs) =
                theirs.peers.iter().find(|peer| peer.trust_domain == ours.trust_domain)
            else {
                continue;
            };
            let name = &ours.name;
            let compare = "Compare `borough federation status` of the two planes.";
            if ours.given != theirs.given {
                obstacles.push(obstacle(
                    format!("the two planes give the peer {name} different namespaces or exports"),
                    compare,
                ));
            }
            if ours.is_trusted_back && theirs.is_trusted_back && ours.received != theirs.received {
                obstacles.push(obstacle(
                    format!("the peer {name} gives the two planes different namespaces or exports"),
                    compare,
                ));
            }
        }
        let is_account = |revocation: &&Revocation| matches!(revocation, Revocation::Account(..));
        if !directory
            .ca
            .revoked
            .iter()
            .filter(is_account)
            .eq(sibling.revoked.iter().filter(is_account))
        {
            obstacles.push(obstacle(
                "the two planes have revoked different accounts",
                "Compare `borough ca status` of the two, and revoke each account in both.",
            ));
        }
        obstacles
    }
}

fn obstacle(detail: impl ToString, remedy: impl ToString) -> MoveObstacle {
    MoveObstacle {
        detail: borough_api::text::printable(&detail.to_string()),
        remedy: remedy.to_string(),
    }
}

fn digest_of<'a>(
    namespaces: impl IntoIterator<Item = &'a Namespace>,
    services: impl Iterator<Item = impl ToString>,
) -> Vec<u8> {
    let names: Vec<_> = namespaces
        .into_iter()
        .map(ToString::to_string)
        .chain(services.map(|service| service.to_string()))
        .collect();
    digest::digest(&digest::SHA256, names.join(" ").as_bytes()).as_ref().to_vec()
}
