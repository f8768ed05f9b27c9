//! What a scrape is told, for the permits that it holds.

use std::time::{SystemTime, UNIX_EPOCH};

use borough_api::v1::{Direction, document_status::State};
use borough_config::{Right, VERSION};

use super::families::*;
use crate::{
    access::{Sight, StatPermit},
    directory::Directory,
    status::Reporter,
    telemetry::{Telemetry, totals::Flow},
};

pub(super) fn take(telemetry: &Telemetry, sight: &Sight) -> Readings {
    let (plane, directory, mut readings) =
        (&telemetry.plane, telemetry.directory(), Readings::default());
    readings.put(BUILD, &[("version", VERSION)], 1);
    readings.put(MISSING, &[], sight.in_doubt as u64);
    let (ca, concerns) = (plane.ca.authority(), plane.ca.concerns());
    readings.put(CA_ROTATING, &[], plane.ca.is_rotating().into());
    for (severity, is_failure) in [("warning", false), ("failure", true)] {
        let count = concerns.iter().filter(|it| it.is_failure == is_failure).count();
        readings.put(CA_CONCERNS, &[("severity", severity)], count as u64);
    }
    readings.put(CA_EXPIRY, &[("certificate", "root")], seconds(ca.root_expiry()));
    readings.put(CA_EXPIRY, &[("certificate", "issuer")], seconds(ca.issuer_expiry()));
    for permit in &sight.permits {
        let flows = telemetry.store.totals(permit, &directory).into_iter();
        readings.flows.extend(flows.map(|(flow, tally)| (labels(permit, flow), tally)));
        of_member(&mut readings, telemetry, permit, &directory);
        if *permit.namespace() == plane.config.plane.namespace {
            of_plane(&mut readings, telemetry, &directory);
        }
    }
    if let Some(replica @ 1..) = plane.config.plane.ordinal_of(&plane.config.replica) {
        readings.mark_counters(replica);
    }
    readings
}

fn of_member(
    readings: &mut Readings,
    telemetry: &Telemetry,
    permit: &StatPermit,
    directory: &Directory,
) {
    let (plane, reader) = (&telemetry.plane, permit.namespace());
    let Some(member) = directory.member(reader) else { return };
    let mut put = |family, labels: &[(&'static str, &str)], value: u64| {
        readings.put(family, &[&[("namespace", reader.as_str())], labels].concat(), value);
    };
    let proxies = telemetry.store.proxies(permit, directory);
    for (state, connected) in [("connected", true), ("disconnected", false)] {
        put(
            PROXIES,
            &[("state", state)],
            proxies.iter().filter(|it| !it.revoked && it.connected == connected).count() as u64,
        );
    }
    put(PROXIES, &[("state", "revoked")], proxies.iter().filter(|it| it.revoked).count() as u64);
    put(TAPS, &[], telemetry.taps.count_in(permit) as u64);
    put(WATCH_ERRORS, &[], member.watch_errors.len() as u64);
    put(WATCHED, &[("kind", "Pod")], member.pods.len() as u64);
    put(WATCHED, &[("kind", "Service")], member.catalog.0.len() as u64);
    let documents =
        Reporter { plane: &plane.config.plane, reader, directory, board: &plane.board.borrow() }
            .documents();
    for (name, state) in [
        ("ready", State::Ready),
        ("pending", State::Pending),
        ("rejected", State::Rejected),
        ("not_in_force", State::NotInForce),
    ] {
        put(
            DOCUMENTS,
            &[("state", name)],
            documents.iter().filter(|(_, it)| it.state() == state).count() as u64,
        );
    }

    let counts = plane.audit.counts();
    let own = counts.members.get(reader);
    put(ISSUED, &[], own.map_or(0, |it| it.certificates_issued));
    for right in Right::ALL {
        for (outcome, allowed) in [("allowed", true), ("refused", false)] {
            let count = own.and_then(|it| it.decisions.get(&(right, allowed))).copied();
            put(
                DECISIONS,
                &[("right", right.role().as_str()), ("outcome", outcome)],
                count.unwrap_or(0),
            );
        }
    }
    let live = member.pods.values().filter(|entry| {
        entry.has_live_proxy()
            && directory.revocation_of(&entry.pod.account, &entry.pod.uid).is_none()
    });
    if let Some(first) = live.filter_map(|entry| counts.expiries.get(&entry.pod.uid)).min() {
        put(PROXY_EXPIRY, &[], seconds(*first));
    }
}

fn of_plane(readings: &mut Readings, telemetry: &Telemetry, directory: &Directory) {
    let plane = &telemetry.plane;
    readings.put(MEMBERS, &[], directory.namespaces().count() as u64);
    readings.put(STATE_STORED, &[], plane.ledger.error().is_none().into());
    for (name, peer, _) in directory.peers() {
        let is_followed =
            plane.board.borrow().links.get(name).is_some_and(|link| link.failure.is_none());
        let expiry = peer.roots.iter().map(|root| seconds(root.not_after)).max();
        readings.put(PEER_CONNECTED, &[("peer", name.as_str())], is_followed.into());
        readings.put(PEER_EXPIRY, &[("peer", name.as_str())], expiry.unwrap_or(0));
    }
    let counts = plane.audit.counts();
    for (family, by_code) in [
        (CERTIFICATES_REFUSED, &counts.certificates_refused),
        (CALLS_REFUSED, &counts.calls_refused),
    ] {
        // From zero, or Prometheus would not see the first refusals as an increase.
        let mut by_code = by_code.clone();
        for usual in ["Unauthenticated", "PermissionDenied"] {
            by_code.entry(usual.to_owned()).or_default();
        }
        by_code.iter().for_each(|(code, count)| readings.put(family, &[("code", code)], *count));
    }
}

fn labels(permit: &StatPermit, flow: Flow) -> Labels {
    let far_end = flow.far_end.unwrap_or_default();
    let labels = [
        ("namespace", permit.namespace().to_string()),
        ("workload_kind", flow.workload.kind.to_string()),
        ("workload", flow.workload.name.to_string()),
        (
            "direction",
            if flow.direction == Direction::Inbound { "inbound" } else { "outbound" }.to_owned(),
        ),
        ("remote_namespace", far_end.namespace),
        ("remote_kind", far_end.kind),
        ("remote", far_end.name),
        ("peer", far_end.peer),
        ("target_service", flow.service),
        ("mtls", flow.is_mtls.map(|it| it.to_string()).unwrap_or_default()),
    ];
    labels.into_iter().filter(|(_, value)| !value.is_empty()).collect()
}

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
