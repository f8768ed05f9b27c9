//! The metrics' names, and their encoding as OpenMetrics. docs/metrics.md describes each.

use std::{collections::BTreeMap, fmt, ops::Range, sync::Arc};

use borough_api::{latency, statuses::Status};
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet, text},
    metrics::MetricType,
    registry::Registry,
};

use crate::metrics::series::Counters;

/// The most text that the routes of one scrape make. Each line repeats all labels, and proxies choose
/// those, so a number of routes would not bound the memory.
const MAX_ROUTE_BYTES: usize = 16 << 20;
/// The most that a line has beside its route's labels: the name, `replica`, one more label and the value.
const LINE_BYTES: usize = 120;
/// The most memory that the flows of one scrape hold, and what each label and each count adds to it.
const MAX_FLOW_BYTES: usize = 16 << 20;
const LABEL_BYTES: usize = 64;
const COUNT_BYTES: usize = 32;
/// The same for the flows that leave the mesh.
const MAX_HOST_BYTES: usize = 8 << 20;
/// The text is many times the size of the samples, so it is made for this many at a time.
const ROWS_PER_CHUNK: usize = 64;

pub(super) type Labels = Vec<(&'static str, String)>;
/// A flow or a route.
type Row = (Labels, Counters);

/// A metric family. The encoder adds `_total` to a counter's name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Family {
    name: &'static str,
    help: &'static str,
    is_counter: bool,
    /// Its values are microseconds, and are written as seconds.
    is_time: bool,
}

/// The samples of one scrape.
#[derive(Debug, Default)]
pub(super) struct Scrape {
    /// The flows of each namespace, with their memory.
    flows: Vec<(usize, Vec<Row>)>,
    routes: Vec<Row>,
    route_bytes: usize,
    /// The flows that leave the mesh.
    hosts: Vec<Row>,
    host_bytes: usize,
    samples: BTreeMap<Family, Vec<(Labels, u64)>>,
}

/// Some of the rows of one family. OpenMetrics wants all of a family's samples together.
#[derive(Debug)]
struct Chunk {
    section: Section,
    rows: Arc<[Row]>,
    range: Range<usize>,
}

#[derive(Debug, Clone, Copy)]
enum Section {
    Samples(Family, &'static [Sample]),
    Statuses(Family),
    Refusals(Family),
    ZoneBytes,
    Latencies(&'static str),
}

/// The samples that are not of flows or routes.
#[derive(Debug)]
struct Others(BTreeMap<Family, Vec<(Labels, u64)>>);

const fn counter(name: &'static str, help: &'static str) -> Family {
    Family { name, help, is_counter: true, is_time: false }
}

const fn gauge(name: &'static str, help: &'static str) -> Family {
    Family { name, help, is_counter: false, is_time: false }
}

const fn timer(name: &'static str, help: &'static str) -> Family {
    Family { is_time: true, ..counter(name, help) }
}

pub(super) const PROXIES: Family = gauge("borough_proxies", "Unfinished pods with a proxy");
pub(super) const ISSUED: Family =
    counter("borough_certificates_issued", "Certificates issued to proxies");
pub(super) const SVIDS_ISSUED: Family = counter("borough_svids_issued", "SVIDs issued for apps");
pub(super) const PROXY_EXPIRY: Family = gauge(
    "borough_proxy_certificate_expiry_timestamp_seconds",
    "When the first certificate of a proxy expires",
);
pub(super) const SPANS: Family =
    counter("borough_spans", "Spans that a proxy has exported or dropped");
pub(super) const DECISIONS: Family =
    counter("borough_access_decisions", "Known callers that were let in or refused");
pub(super) const TAPS: Family = gauge("borough_open_taps", "Taps that are open");
pub(super) const WATCH_ERRORS: Family =
    gauge("borough_watch_errors", "Watches and other work of the plane that are failing");
pub(super) const WATCHED: Family = gauge("borough_watched_objects", "Objects that the plane holds");
pub(super) const DOCUMENTS: Family = gauge("borough_documents", "Configuration documents");
pub(super) const CA_EXPIRY: Family =
    gauge("borough_ca_expiry_timestamp_seconds", "When a certificate of the CA expires");
pub(super) const CA_CONCERNS: Family =
    gauge("borough_ca_concerns", "What is wrong with the CA and will not mend itself");
pub(super) const CA_ROTATING: Family =
    gauge("borough_ca_rotating", "Whether the root is being rotated");
pub(super) const BUILD: Family = gauge("borough_build_info", "The release of the plane");
pub(super) const MISSING: Family =
    gauge("borough_scrape_missing_namespaces", "Namespaces that a fault kept out of this scrape");
pub(super) const WITHOUT_ROUTES: Family = gauge(
    "borough_scrape_namespaces_without_routes",
    "Namespaces whose routes did not fit in this scrape",
);
pub(super) const WITHOUT_HOSTS: Family = gauge(
    "borough_scrape_namespaces_without_hosts",
    "Namespaces whose calls outside the mesh did not fit in this scrape",
);
pub(super) const CERTIFICATES_REFUSED: Family =
    counter("borough_certificates_refused", "Requests for a certificate that were refused");
pub(super) const SVIDS_REFUSED: Family =
    counter("borough_svids_refused", "Requests for an SVID that were refused");
pub(super) const CALLS_REFUSED: Family =
    counter("borough_api_refusals", "Refused calls with no valid token, or about no member");
pub(super) const MEMBERS: Family = gauge("borough_members", "Namespaces that are members");
pub(super) const PEER_CONNECTED: Family =
    gauge("borough_peer_connected", "Whether a peer is being followed");
pub(super) const PEER_EXPIRY: Family =
    gauge("borough_peer_root_expiry_timestamp_seconds", "When the last root of a peer expires");
pub(super) const GATEWAY_LINKS: Family =
    gauge("borough_gateway_links", "Links that a pod of the gateway has to a peer");
pub(super) const GATEWAY_OPEN: Family =
    gauge("borough_gateway_open_streams", "Streams that a pod of the gateway carries");
pub(super) const GATEWAY_STREAMS: Family =
    counter("borough_gateway_streams", "Streams that a pod of the gateway opened or refused");
pub(super) const GATEWAY_BYTES: Family =
    counter("borough_gateway_bytes", "Bytes that a pod of the gateway sent to a peer or received");
pub(super) const STATE_STORED: Family =
    gauge("borough_state_stored", "Whether the plane could store its state");
pub(super) const WORK: Family = timer("borough_work_seconds", "Time that the plane has worked");
pub(super) const THROTTLED: Family =
    timer("borough_throttled_seconds", "Time that work has waited for being over its share");
pub(super) const LIMIT_HITS: Family =
    counter("borough_limit_hits", "Times that a party was refused or held back at a limit");
pub(super) const LIMITED: Family =
    gauge("borough_limited", "Whether a party is over a limit, or was in the last minute");

const REFUSALS: Family = counter(
    "borough_policy_refusals",
    "Requests and connections that a Policy or a lack of memory refused, or an audit would have",
);

const EGRESS_REFUSALS: Family = counter(
    "borough_egress_refusals",
    "Connections outside the mesh that were refused, or that an audit would have refused",
);

const ZONE_BYTES: Family =
    counter("borough_tcp_zone_bytes", "Bytes of both ways, by where the far end was");

const RESPONSES: Family =
    counter("borough_responses", "Requests that have ended or were refused, by status");
const ROUTE_REQUESTS: Family =
    counter("borough_route_requests", "Requests of a rule or a gRPC method that have ended");
const ROUTE_RESPONSES: Family =
    counter("borough_route_responses", "Requests of a rule or a gRPC method, by status");

/// An extra label, if any, and the function that reads the value.
type Sample = (Option<(&'static str, &'static str)>, fn(&Counters) -> u64);

const BY_RESULT: &[Sample] = &[
    (Some(("result", "success")), |counters| counters.requests.saturating_sub(counters.failures)),
    (Some(("result", "failure")), |counters| counters.failures),
];

const OPENED: &[Sample] = &[(None, |counters| counters.tcp.opened)];
const FAILED: &[Sample] = &[(None, |counters| counters.tcp.failed)];
const OPEN: &[Sample] = &[(None, |counters| counters.tcp.open)];
const BYTES: &[Sample] = &[
    (Some(("towards", "server")), |counters| counters.tcp.request_bytes),
    (Some(("towards", "client")), |counters| counters.tcp.response_bytes),
];

const OF_FLOWS: [(Family, &[Sample]); 5] = [
    (counter("borough_requests", "HTTP and gRPC requests that have ended"), BY_RESULT),
    (counter("borough_tcp_connections", "Connections that were made"), OPENED),
    (counter("borough_tcp_connection_failures", "Connections that could not be made"), FAILED),
    (gauge("borough_tcp_open_connections", "Connections that are open"), OPEN),
    (counter("borough_tcp_bytes", "Bytes that were carried"), BYTES),
];

const OF_HOSTS: [(Family, &[Sample]); 4] = [
    (counter("borough_egress_connections", "Connections made outside the mesh"), OPENED),
    (counter("borough_egress_connection_failures", "Failed dials outside the mesh"), FAILED),
    (gauge("borough_egress_open_connections", "Open connections outside the mesh"), OPEN),
    (counter("borough_egress_bytes", "Bytes to and from hosts outside the mesh"), BYTES),
];

impl Scrape {
    pub(super) fn put(&mut self, family: Family, labels: &[(&'static str, &str)], value: u64) {
        let labels = labels.iter().map(|&(key, value)| (key, value.to_owned())).collect();
        self.samples.entry(family).or_default().push((labels, value));
    }

    /// Adds all the flows of one namespace. If the scrape then holds too much, its largest namespace
    /// is left out. Returns how many were.
    pub(super) fn put_flows(&mut self, flows: Vec<Row>) -> usize {
        self.flows.push((flows.iter().map(held_bytes).sum(), flows));
        self.flows.sort_by_key(|(bytes, _)| *bytes);
        let before = self.flows.len();
        while self.flows.iter().map(|(bytes, _)| bytes).sum::<usize>() > MAX_FLOW_BYTES {
            self.flows.pop();
        }
        before - self.flows.len()
    }

    /// Adds all the routes of one namespace. Returns false, and adds none, if they do not fit.
    pub(super) fn put_routes(&mut self, routes: Vec<(Labels, Counters)>) -> bool {
        let bytes: usize =
            routes.iter().map(|(labels, counters)| route_bytes(labels, counters)).sum();
        if self.route_bytes + bytes > MAX_ROUTE_BYTES {
            return false;
        }
        self.route_bytes += bytes;
        self.routes.extend(routes);
        true
    }

    /// Like [`Self::put_routes`], for the flows that leave the mesh.
    pub(super) fn put_hosts(&mut self, hosts: Vec<Row>) -> bool {
        let bytes: usize = hosts.iter().map(held_bytes).sum();
        if self.host_bytes + bytes > MAX_HOST_BYTES {
            return false;
        }
        self.host_bytes += bytes;
        self.hosts.extend(hosts);
        true
    }

    /// Labels the counters that are not of flows, routes or hosts with the replica. Each replica counts
    /// from its own start, so a scraper that reaches another must see new series.
    pub(super) fn mark_counters(&mut self, replica: u32) {
        let counters = self.samples.iter_mut().filter(|(family, _)| family.is_counter);
        let labels = counters.flat_map(|(_, samples)| samples).map(|(labels, _)| labels);
        for labels in labels {
            labels.push(("replica", replica.to_string()));
        }
    }

    /// Each chunk of the text is made when it is asked for.
    pub(super) fn into_chunks(self) -> impl Iterator<Item = Result<String, fmt::Error>> + Send {
        let flows: Arc<[Row]> = self.flows.into_iter().flat_map(|(_, flows)| flows).collect();
        let routes: Arc<[Row]> = self.routes.into();
        let hosts: Arc<[Row]> = self.hosts.into();
        let of_flows = OF_FLOWS.map(|(family, samples)| Section::Samples(family, samples));
        let of_flows = of_flows.into_iter().chain([
            Section::Statuses(RESPONSES),
            Section::Refusals(REFUSALS),
            Section::ZoneBytes,
            Section::Latencies("borough_response_latency_seconds"),
        ]);
        let of_routes = [
            Section::Samples(ROUTE_REQUESTS, BY_RESULT),
            Section::Statuses(ROUTE_RESPONSES),
            Section::Latencies("borough_route_response_latency_seconds"),
        ];
        let of_hosts = OF_HOSTS.map(|(family, samples)| Section::Samples(family, samples));
        let of_hosts = of_hosts.into_iter().chain([Section::Refusals(EGRESS_REFUSALS)]);
        let mut chunks = Vec::new();
        let sections = of_flows
            .map(|section| (section, &flows))
            .chain(of_routes.map(|section| (section, &routes)))
            .chain(of_hosts.map(|section| (section, &hosts)));
        for (section, rows) in sections {
            for start in (0..rows.len().max(1)).step_by(ROWS_PER_CHUNK) {
                let range = start..rows.len().min(start + ROWS_PER_CHUNK);
                chunks.push(Chunk { section, rows: rows.clone(), range });
            }
        }
        let last = std::iter::once_with(|| {
            let mut text = encode(Others(self.samples))?;
            text::encode_eof(&mut text).map(|()| text)
        });
        chunks.into_iter().map(Chunk::into_text).chain(last)
    }
}

impl Chunk {
    /// Only a family's first chunk keeps the lines that describe it.
    fn into_text(self) -> Result<String, fmt::Error> {
        let is_first = self.range.start == 0;
        let text = encode(self)?;
        let lines = text.split_inclusive('\n');
        Ok(lines.filter(|line| is_first || !line.starts_with('#')).collect())
    }
}

impl Collector for Chunk {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let rows = &self.rows[self.range.clone()];
        match self.section {
            Section::Samples(family, samples) => family.encode_samples(&mut encoder, rows, samples),
            Section::Statuses(family) => family.encode_statuses(&mut encoder, rows),
            Section::Refusals(family) => encode_refusals(family, &mut encoder, rows),
            Section::ZoneBytes => encode_zone_bytes(&mut encoder, rows),
            Section::Latencies(name) => encode_latencies(&mut encoder, name, rows),
        }
    }
}

impl Collector for Others {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (family, samples) in &self.0 {
            let samples =
                samples.iter().map(|(labels, value)| (borrowed(labels).collect(), *value));
            family.encode(&mut encoder, samples)?;
        }
        Ok(())
    }
}

fn encode(collector: impl Collector) -> Result<String, fmt::Error> {
    let mut registry = Registry::default();
    let mut out = String::new();
    registry.register_collector(Box::new(collector));
    text::encode_registry(&mut out, &registry).map(|()| out)
}

fn encode_refusals(family: Family, encoder: &mut DescriptorEncoder, flows: &[Row]) -> fmt::Result {
    let refusals = flows.iter().flat_map(|(labels, counters)| {
        counters.refusals.iter().map(move |(refusal, count)| {
            let own = [
                ("reason", refusal.reason.as_str()),
                ("mode", if refusal.is_enforced { "enforce" } else { "audit" }),
            ];
            (borrowed(labels).chain(own).collect(), *count)
        })
    });
    family.encode(encoder, refusals)
}

/// A flow has a sample only for a locality that has had bytes, so a cluster with no zones gets none.
fn encode_zone_bytes(encoder: &mut DescriptorEncoder, flows: &[Row]) -> fmt::Result {
    let samples = flows.iter().flat_map(|(labels, Counters { tcp, .. })| {
        let by_locality = [
            ("same_zone", tcp.same_zone_bytes),
            ("cross_zone", tcp.cross_zone_bytes),
            ("other_cluster", tcp.other_cluster_bytes),
        ];
        by_locality.into_iter().filter(|(_, bytes)| *bytes > 0).map(move |(locality, bytes)| {
            (borrowed(labels).chain([("locality", locality)]).collect(), bytes)
        })
    });
    ZONE_BYTES.encode(encoder, samples)
}

fn held_bytes((labels, counters): &Row) -> usize {
    let counts = counters.latency.len() + counters.statuses.len() + counters.refusals.len();
    let labels: usize = labels.iter().map(|(_, value)| LABEL_BYTES + value.len()).sum();
    size_of::<Row>() + labels + counts * COUNT_BYTES
}

/// An upper bound on the text of one route.
fn route_bytes(labels: &Labels, counters: &Counters) -> usize {
    let label_bytes = borrowed(labels).map(|(key, value)| {
        let escapes = value.matches(['"', '\\', '\n']).count();
        key.len() + r#"="","#.len() + value.len() + escapes
    });
    let mut lines = BY_RESULT.len() + by_status(counters).len();
    if !counters.latency.is_empty() {
        // A histogram also has a line for its sum, and one for its count.
        lines += latency::coarse(&counters.latency).len() + 2;
    }
    lines * (LINE_BYTES + label_bytes.sum::<usize>())
}

fn borrowed(labels: &Labels) -> impl Iterator<Item = (&str, &str)> {
    labels.iter().map(|(key, value)| (*key, value.as_str()))
}

/// The label of each status, and its count. Requests whose status is not listed count as `other`.
fn by_status(counters: &Counters) -> Vec<((&'static str, String), u64)> {
    let mut unlisted = counters.requests.saturating_add(counters.refused_requests);
    let mut samples = Vec::new();
    for (status, &count) in &counters.statuses {
        unlisted = unlisted.saturating_sub(count);
        let label = if matches!(status, Status::Grpc(_)) { "grpc_status" } else { "http_status" };
        samples.push(((label, status.to_string()), count));
    }
    if unlisted > 0 {
        samples.push((("http_status", "other".to_owned()), unlisted));
    }
    samples
}

fn encode_latencies(
    encoder: &mut DescriptorEncoder,
    name: &str,
    all: &[(Labels, Counters)],
) -> fmt::Result {
    let help = "From the head of a request to the head of its response";
    let mut histograms = encoder.encode_descriptor(name, help, None, MetricType::Histogram)?;
    for (labels, counters) in all.iter().filter(|(_, counters)| !counters.latency.is_empty()) {
        let mut buckets = latency::coarse(&counters.latency);
        // The counts are capped, because the encoder adds them up and a proxy can report any number.
        for (_, count) in &mut buckets {
            *count = (*count).min(u64::MAX / 32);
        }
        let sum = counters.latency_micros as f64 / 1e6;
        let count = buckets.iter().map(|(_, count)| count).sum();
        histograms
            .encode_family(labels)?
            .encode_histogram::<NoLabelSet>(sum, count, &buckets, None)?;
    }
    Ok(())
}

impl Family {
    fn encode_samples(
        &self,
        encoder: &mut DescriptorEncoder,
        all: &[(Labels, Counters)],
        samples: &[Sample],
    ) -> fmt::Result {
        let samples = all.iter().flat_map(|(labels, counters)| {
            samples.iter().map(move |(extra, sample)| {
                (borrowed(labels).chain(*extra).collect(), sample(counters))
            })
        });
        self.encode(encoder, samples)
    }

    fn encode_statuses(
        &self,
        encoder: &mut DescriptorEncoder,
        all: &[(Labels, Counters)],
    ) -> fmt::Result {
        let all =
            Vec::from_iter(all.iter().map(|(labels, counters)| (labels, by_status(counters))));
        let samples = all.iter().flat_map(|(labels, statuses)| {
            statuses.iter().map(|((key, status), count)| {
                (borrowed(labels).chain([(*key, status.as_str())]).collect(), *count)
            })
        });
        self.encode(encoder, samples)
    }

    fn encode<'a>(
        &self,
        encoder: &mut DescriptorEncoder,
        samples: impl Iterator<Item = (Vec<(&'a str, &'a str)>, u64)>,
    ) -> fmt::Result {
        let kind = if self.is_counter { MetricType::Counter } else { MetricType::Gauge };
        let mut family = encoder.encode_descriptor(self.name, self.help, None, kind)?;
        for (labels, value) in samples {
            let mut sample = family.encode_family(&labels)?;
            if self.is_time {
                sample.encode_counter::<NoLabelSet, _, u64>(&(value as f64 / 1e6), None)?;
            } else if self.is_counter {
                sample.encode_counter::<NoLabelSet, _, u64>(&value, None)?;
            } else {
                sample.encode_gauge(&i64::try_from(value).unwrap_or(i64::MAX))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_whose_status_is_not_listed_count_as_other() {
        let statuses = [(Status::Http(403), 2), (Status::Grpc(0), 4)].into();
        let counters =
            Counters { requests: 9, refused_requests: 2, statuses, ..Counters::default() };
        let samples = by_status(&counters).into_iter();
        let samples = samples.map(|((label, status), count)| format!("{label}={status} {count}"));
        assert_eq!(
            Vec::from_iter(samples),
            ["http_status=403 2", "grpc_status=OK 4", "http_status=other 5"]
        );
    }

    fn routes(count: usize, name: &str) -> Vec<(Labels, Counters)> {
        let counters = Counters {
            statuses: (200..216).map(|code| (Status::Http(code), u64::MAX)).collect(),
            latency: [(40, u64::MAX)].into(),
            ..Counters::default()
        };
        vec![(vec![("route", name.to_owned())], counters); count]
    }

    fn text_of(scrape: Scrape) -> String {
        scrape.into_chunks().map(Result::unwrap).collect()
    }

    #[test]
    fn a_flow_has_a_sample_for_each_locality_that_has_had_bytes() {
        let mut known = Counters::default();
        known.tcp.same_zone_bytes = 1;
        known.tcp.cross_zone_bytes = 2;
        let mut remote = Counters::default();
        remote.tcp.other_cluster_bytes = 3;
        let mut unknown = Counters::default();
        unknown.tcp.request_bytes = 4;
        let flows = [("known", known), ("remote", remote), ("unknown", unknown)];
        let mut scrape = Scrape::default();
        scrape.put_flows(
            flows.map(|(name, counters)| (vec![("workload", name.to_owned())], counters)).into(),
        );
        let text = text_of(scrape);
        let samples =
            text.lines().filter_map(|line| line.strip_prefix("borough_tcp_zone_bytes_total"));
        assert_eq!(
            Vec::from_iter(samples),
            [
                r#"{workload="known",locality="same_zone"} 1"#,
                r#"{workload="known",locality="cross_zone"} 2"#,
                r#"{workload="remote",locality="other_cluster"} 3"#,
            ]
        );
    }

    #[test]
    fn the_largest_namespace_makes_room_for_the_flows_of_a_small_one() {
        let mut scrape = Scrape::default();
        assert_eq!(scrape.put_flows(routes(1000, &"a".repeat(15_500))), 0);
        assert_eq!(scrape.put_flows(routes(1000, "small")), 1);
        assert_eq!(scrape.flows[0].1[0].0[0].1, "small");
    }

    #[test]
    fn the_text_comes_in_small_chunks_that_describe_each_family_once() {
        let mut scrape = Scrape::default();
        scrape.put_flows(routes(5 * ROWS_PER_CHUNK + 1, "web"));
        let chunks = Vec::from_iter(scrape.into_chunks().map(Result::unwrap));
        assert!(chunks.iter().all(|chunk| chunk.lines().count() < 25 * ROWS_PER_CHUNK));
        let text = chunks.concat();
        assert_eq!(text.matches("# TYPE borough_tcp_connections ").count(), 1);
        assert_eq!(text.matches("borough_tcp_connections_total{").count(), 5 * ROWS_PER_CHUNK + 1);
        assert!(text.ends_with("\n# EOF\n"));
    }

    #[test]
    fn a_namespace_whose_routes_make_too_much_text_is_left_out_and_the_next_is_not() {
        let mut scrape = Scrape::default();
        assert!(!scrape.put_routes(routes(1000, &"a".repeat(1000))));
        assert!(scrape.put_routes(routes(1000, "cart")));
        assert_eq!(scrape.routes.len(), 1000);
    }

    #[test]
    fn a_namespace_whose_hosts_do_not_fit_is_left_out_and_the_next_is_not() {
        let mut scrape = Scrape::default();
        assert!(!scrape.put_hosts(routes(1000, &"a".repeat(9000))));
        assert!(scrape.put_hosts(routes(1000, "a.test")));
        assert_eq!(scrape.hosts.len(), 1000);
    }

    #[test]
    fn routes_make_no_more_text_than_they_are_charged_for() {
        let without_routes = text_of(Scrape::default()).len();
        let mut scrape = Scrape::default();
        assert!(scrape.put_routes(routes(3, &"\"".repeat(500))));
        let charged = scrape.route_bytes;
        assert!(text_of(scrape).len() - without_routes <= charged);
    }

    #[test]
    fn hostile_names_stay_in_their_label_and_absurd_counts_break_nothing() {
        let mut counters = Counters {
            latency: (0..180).map(|bucket| (bucket, u64::MAX)).collect(),
            ..Counters::default()
        };
        counters.tcp.open = u64::MAX;
        let flows = vec![(vec![("workload", "a\"} 1\nforged{b=\"\\".to_owned())], counters)];
        let text = text_of(Scrape { flows: vec![(0, flows)], ..Scrape::default() });
        assert!(
            text.contains(r#"borough_tcp_connections_total{workload="a\"} 1\nforged{b=\"\\"} 0"#),
            "{text}"
        );
        assert!(text.lines().all(|line| line.starts_with("borough_") || line.starts_with("# ")));
    }
}
