//! Collects the metrics of the namespaces that a scrape has permits for.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use borough_api::{
    hosts::{OTHER_HOSTS, host_and_port},
    v1::{Direction, RouteLabel, document_status::State},
};
use borough_config::{Right, VERSION};
use tokio::time::{Instant, timeout_at};

use super::{MetricsApi, families::*};
use crate::{
    access::{StatPermit, StatPermits},
    audit::SvidKind,
    controller_status::ControllerStatus,
    directory::Directory,
    metrics::totals::{Flow, FlowCounters},
    queries::MemberTotals,
    scheduler::{Limit, Party, Work},
    status::Reporter,
    user_api::limits,
};

/// For all the members that other replicas hold. A scraper usually waits for 10 seconds.
const ASKING_TIME_LIMIT: Duration = Duration::from_secs(5);

pub(super) async fn collect(api: &MetricsApi, granted: &StatPermits) -> Scrape {
    let directory = api.directory.current();
    let mut scraped = Scrape::default();
    scraped.put(BUILD, &[("version", VERSION)], 1);
    let ca = api.ca.authority();
    let concerns = api.ca.concerns();
    scraped.put(CA_ROTATING, &[], api.ca.is_rotating().into());
    for (severity, is_failure) in [("warning", false), ("failure", true)] {
        let count = concerns.iter().filter(|concern| concern.is_failure == is_failure).count();
        scraped.put(CA_CONCERNS, &[("severity", severity)], count as u64);
    }
    scraped.put(CA_EXPIRY, &[("certificate", "root")], seconds(ca.root_expiry()));
    scraped.put(CA_EXPIRY, &[("certificate", "issuer")], seconds(ca.issuer_expiry()));
    let mut without_routes = 0;
    let mut without_flows = 0;
    let mut without_hosts = 0;
    let deadline = Instant::now() + ASKING_TIME_LIMIT;
    for permit in &granted.permits {
        of_member(&mut scraped, api, permit, &directory);
        if *permit.namespace() == api.config.plane.namespace {
            of_plane(&mut scraped, api, &directory);
        }
        let Ok(Ok(MemberTotals { holder, flows, hosts })) =
            timeout_at(deadline, api.queries.totals(permit)).await
        else {
            without_flows += 1;
            continue;
        };
        // Each holder counts from its own start, so the series are marked with the one that has counted.
        let replica = api.config.plane.ordinal_of(holder.as_ref().unwrap_or(&api.config.replica));
        let marked = |mut labels: Labels| {
            let replica = replica.filter(|ordinal| *ordinal > 0);
            labels.extend(replica.map(|ordinal| ("replica", ordinal.to_string())));
            labels
        };
        let mut of_flows = Vec::new();
        let mut of_routes = Vec::new();
        for (flow, FlowCounters { all, routes }) in flows {
            let labels = labels(permit, flow);
            for (route, counters) in routes {
                of_routes.push((marked(route_labels(&labels, &route)), counters));
            }
            of_flows.push((marked(labels), all));
        }
        without_flows += scraped.put_flows(of_flows);
        if !scraped.put_routes(of_routes) {
            without_routes += 1;
        }
        let hosts = hosts.into_iter();
        let hosts =
            hosts.map(|(flow, counters)| (marked(host_labels(permit, &flow)), counters.all));
        if !scraped.put_hosts(hosts.collect()) {
            without_hosts += 1;
        }
    }
    scraped.put(MISSING, &[], (granted.undecided + without_flows) as u64);
    for party in parties_shown(api, granted, &directory) {
        of_party(&mut scraped, api, &party, &directory);
    }
    scraped.put(WITHOUT_ROUTES, &[], without_routes);
    scraped.put(WITHOUT_HOSTS, &[], without_hosts);
    if let Some(replica @ 1..) = api.config.plane.ordinal_of(&api.config.replica) {
        scraped.mark_counters(replica);
    }
    scraped
}

fn of_member(scraped: &mut Scrape, api: &MetricsApi, permit: &StatPermit, directory: &Directory) {
    let reader = permit.namespace();
    let Some(member) = directory.member(reader) else { return };
    let mut put = |family, labels: &[(&'static str, &str)], value: u64| {
        scraped.put(family, &[&[("namespace", reader.as_str())], labels].concat(), value);
    };
    let proxies = api.store.proxies(permit, directory);
    for (state, connected) in [("connected", true), ("disconnected", false)] {
        put(
            PROXIES,
            &[("state", state)],
            proxies.iter().filter(|proxy| !proxy.revoked && proxy.connected == connected).count()
                as u64,
        );
    }
    put(
        PROXIES,
        &[("state", "revoked")],
        proxies.iter().filter(|proxy| proxy.revoked).count() as u64,
    );
    for proxy in &proxies {
        let Some(report) = &proxy.tracing else { continue };
        for (outcome, count) in [
            ("exported", report.exported),
            ("over_rate", report.dropped_over_rate),
            ("queue_full", report.dropped_queue_full),
            ("undelivered", report.dropped_undelivered),
        ] {
            put(SPANS, &[("proxy", proxy.pod.as_str()), ("outcome", outcome)], count);
        }
    }
    put(TAPS, &[], api.taps.count_in(permit) as u64);
    put(WATCH_ERRORS, &[], member.watch_errors.len() as u64);
    put(WATCHED, &[("kind", "Pod")], member.pods.len() as u64);
    put(WATCHED, &[("kind", "Service")], member.catalog.0.len() as u64);
    let documents =
        Reporter { plane: &api.config.plane, reader, directory, controllers: &api.status.borrow() }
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
            documents.iter().filter(|(_, status)| status.state() == state).count() as u64,
        );
    }

    let counts = api.audit.counts();
    let own = counts.members.get(reader);
    put(ISSUED, &[], own.map_or(0, |counts| counts.certificates_issued));
    for kind in SvidKind::ALL {
        let count = own.and_then(|counts| counts.svids_issued.get(&kind)).copied();
        put(SVIDS_ISSUED, &[("kind", kind.as_str())], count.unwrap_or(0));
    }
    for right in Right::ALL {
        for (outcome, allowed) in [("allowed", true), ("refused", false)] {
            let count = own.and_then(|counts| counts.decisions.get(&(right, allowed))).copied();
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

fn of_plane(scraped: &mut Scrape, api: &MetricsApi, directory: &Directory) {
    scraped.put(MEMBERS, &[], directory.namespaces().count() as u64);
    scraped.put(STATE_STORED, &[], api.status.borrow().state_error.is_none().into());
    for (name, peer, _) in directory.peers() {
        let is_followed =
            api.status.borrow().peers.get(name).is_some_and(|link| link.failure.is_none());
        let expiry = peer.roots.iter().map(|root| seconds(root.not_after)).max();
        scraped.put(PEER_CONNECTED, &[("peer", name.as_str())], is_followed.into());
        scraped.put(PEER_EXPIRY, &[("peer", name.as_str())], expiry.unwrap_or(0));
    }
    of_gateway(scraped, &api.status.borrow(), directory);
    let counts = api.audit.counts();
    for (family, by_code) in [
        (CERTIFICATES_REFUSED, &counts.certificates_refused),
        (SVIDS_REFUSED, &counts.svids_refused),
        (CALLS_REFUSED, &counts.calls_refused),
    ] {
        // The usual codes start at zero, or Prometheus would not see the first refusals as an
        // increase.
        let mut by_code = by_code.clone();
        for usual in ["Unauthenticated", "PermissionDenied"] {
            by_code.entry(usual.to_owned()).or_default();
        }
        for (code, count) in &by_code {
            scraped.put(family, &[("code", code)], *count);
        }
    }
}

fn of_gateway(scraped: &mut Scrape, status: &ControllerStatus, directory: &Directory) {
    for pod in directory.gateway_pods() {
        let Some(gateway) = status.gateways.get(&pod.uid) else { continue };
        for (name, peer, _) in directory.gateway_peers() {
            let Some(report) = gateway.of_peer(&peer.spec.trust_domain) else { continue };
            let of_pod = [("peer", name.as_str()), ("gateway", pod.name.as_str())];
            let mut put = |family, labels: &[(&'static str, &str)], value: u64| {
                scraped.put(family, &[&of_pod[..], labels].concat(), value);
            };
            put(GATEWAY_LINKS, &[], report.links.len() as u64);
            put(GATEWAY_OPEN, &[], report.streams_open);
            put(GATEWAY_STREAMS, &[("outcome", "opened")], report.streams_opened);
            put(GATEWAY_STREAMS, &[("outcome", "refused")], report.streams_refused);
            put(GATEWAY_BYTES, &[("direction", "sent")], report.sent_bytes);
            put(GATEWAY_BYTES, &[("direction", "received")], report.received_bytes);
        }
    }
}

/// Whoever may stat the plane's namespace also sees the callers that are no members, and the members
/// that have reached a limit.
fn parties_shown(api: &MetricsApi, granted: &StatPermits, directory: &Directory) -> Vec<Party> {
    let is_granted =
        |namespace| granted.permits.iter().any(|permit| permit.namespace() == namespace);
    let sees_plane = is_granted(&api.config.plane.namespace);
    let members = directory.namespaces().filter(|namespace| {
        is_granted(namespace)
            || (sees_plane && !limits::reached(namespace, directory, &api.scheduler).is_empty())
    });
    let others = Party::NOT_MEMBERS.into_iter().filter(|_| sees_plane);
    members.cloned().map(Party::Member).chain(others).collect()
}

fn of_party(scraped: &mut Scrape, api: &MetricsApi, party: &Party, directory: &Directory) {
    let name = party.to_string();
    for work in Work::ALL {
        let labels = [("party", name.as_str()), ("work", work.as_str())];
        let usage = api.scheduler.usage_of(party, work);
        scraped.put(WORK, &labels, usage.worked.as_micros() as u64);
        scraped.put(THROTTLED, &labels, usage.throttled.as_micros() as u64);
    }
    for limit in Limit::ALL {
        let labels = [("party", name.as_str()), ("limit", limit.as_str())];
        let hits = api.scheduler.limit_hits.of(party, limit);
        scraped.put(LIMIT_HITS, &labels, hits.count);
        scraped.put(LIMITED, &labels, hits.is_recent().into());
    }
    if let Some(member) = party.namespace().and_then(|namespace| directory.member(namespace)) {
        let labels = [("party", name.as_str()), ("limit", limits::OBJECTS)];
        scraped.put(LIMITED, &labels, (!member.breaches.is_empty()).into());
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
        ("mtls", flow.is_mtls.map(|is_mtls| is_mtls.to_string()).unwrap_or_default()),
    ];
    labels.into_iter().filter(|(_, value)| !value.is_empty()).collect()
}

fn host_labels(permit: &StatPermit, flow: &Flow) -> Labels {
    let mut labels = vec![
        ("namespace", permit.namespace().to_string()),
        ("workload_kind", flow.workload.kind.to_string()),
        ("workload", flow.workload.name.to_string()),
    ];
    match flow.far_end.as_ref().and_then(|end| host_and_port(&end.name)) {
        Some((host, port)) => {
            labels.extend([("host", host.to_string()), ("port", port.to_string())])
        }
        None => labels.push(("host", OTHER_HOSTS.to_owned())),
    }
    labels
}

fn route_labels(of_flow: &Labels, route: &RouteLabel) -> Labels {
    let rule = route.rule.clone().unwrap_or_default();
    let labels = [
        ("parent_service", rule.service),
        ("route_kind", rule.kind),
        ("route_namespace", rule.namespace),
        ("route", if route.is_overflow { "(other)".to_owned() } else { rule.name }),
        ("rule", rule.rule),
        ("grpc_method", route.grpc_method.clone()),
    ];
    let labels = labels.into_iter().filter(|(_, value)| !value.is_empty());
    of_flow.iter().cloned().chain(labels).collect()
}

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

#[cfg(test)]
mod tests {
    use borough_api::v1::{GatewayPeerReport, GatewayReport, LinkReport};

    use super::{Scrape, of_gateway};
    use crate::{
        controller_status::SharedStatus,
        directory::fixtures::{directory, gateway_pod, with_east},
        gateway_reports::GatewaySession,
    };

    #[test]
    fn each_gateway_that_reports_has_its_metrics_for_each_peer() {
        let pods = vec![gateway_pod("g1"), gateway_pod("away")];
        let directory = with_east(&directory(pods, vec![], vec![]));
        let east = GatewayPeerReport {
            trust_domain: "east".into(),
            links: vec![LinkReport::default()],
            streams_open: 2,
            streams_opened: 3,
            streams_refused: 4,
            sent_bytes: 5,
            received_bytes: 6,
            ..GatewayPeerReport::default()
        };
        let former = GatewayPeerReport { trust_domain: "former".into(), ..east.clone() };
        let status = SharedStatus::default();
        let session = GatewaySession::local(&status, "g1".parse().unwrap());
        session.record(GatewayReport { peers: vec![former, east], ..GatewayReport::default() });

        let mut scraped = Scrape::default();
        of_gateway(&mut scraped, &status.borrow(), &directory);
        let text: String = scraped.into_chunks().map(Result::unwrap).collect();
        let mut samples = Vec::from_iter(text.lines().filter(|line| !line.starts_with('#')));
        samples.sort_unstable();
        assert_eq!(
            samples,
            [
                r#"borough_gateway_bytes_total{peer="east",gateway="g1",direction="received"} 6"#,
                r#"borough_gateway_bytes_total{peer="east",gateway="g1",direction="sent"} 5"#,
                r#"borough_gateway_links{peer="east",gateway="g1"} 1"#,
                r#"borough_gateway_open_streams{peer="east",gateway="g1"} 2"#,
                r#"borough_gateway_streams_total{peer="east",gateway="g1",outcome="opened"} 3"#,
                r#"borough_gateway_streams_total{peer="east",gateway="g1",outcome="refused"} 4"#,
            ]
        );
    }
}
