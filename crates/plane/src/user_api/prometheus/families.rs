//! The metrics' names, and their encoding as OpenMetrics. docs/metrics.md describes each.

use std::{collections::BTreeMap, fmt};

use borough_api::latency;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet, text},
    metrics::MetricType,
    registry::Registry,
};

use crate::metrics::series::Counters;

pub(super) type Labels = Vec<(&'static str, String)>;

/// A metric family. The encoder adds `_total` to a counter's name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Family {
    name: &'static str,
    help: &'static str,
    is_counter: bool,
}

/// The samples of one scrape.
#[derive(Debug, Default)]
pub(super) struct Scrape {
    pub(super) flows: Vec<(Labels, Counters)>,
    samples: BTreeMap<Family, Vec<(Labels, u64)>>,
}

const fn counter(name: &'static str, help: &'static str) -> Family {
    Family { name, help, is_counter: true }
}

const fn gauge(name: &'static str, help: &'static str) -> Family {
    Family { name, help, is_counter: false }
}

pub(super) const PROXIES: Family = gauge("borough_proxies", "Unfinished pods with a proxy");
pub(super) const ISSUED: Family =
    counter("borough_certificates_issued", "Certificates issued to proxies");
pub(super) const PROXY_EXPIRY: Family = gauge(
    "borough_proxy_certificate_expiry_timestamp_seconds",
    "When the first certificate of a proxy expires",
);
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
pub(super) const CERTIFICATES_REFUSED: Family =
    counter("borough_certificates_refused", "Requests for a certificate that were refused");
pub(super) const CALLS_REFUSED: Family =
    counter("borough_api_refusals", "Refused calls with no valid token, or about no member");
pub(super) const MEMBERS: Family = gauge("borough_members", "Namespaces that are members");
pub(super) const PEER_CONNECTED: Family =
    gauge("borough_peer_connected", "Whether a peer is being followed");
pub(super) const PEER_EXPIRY: Family =
    gauge("borough_peer_root_expiry_timestamp_seconds", "When the last root of a peer expires");
pub(super) const STATE_STORED: Family =
    gauge("borough_state_stored", "Whether the plane could store its state");

const REFUSALS: Family = counter(
    "borough_policy_refusals",
    "Requests and connections that a Policy refused, or in audit would have",
);

/// An extra label, if any, and the function that reads the value.
type Sample = (Option<(&'static str, &'static str)>, fn(&Counters) -> u64);

const OF_FLOWS: [(Family, &[Sample]); 5] = [
    (
        counter("borough_requests", "HTTP and gRPC requests that have ended"),
        &[
            (Some(("result", "success")), |counters| {
                counters.requests.saturating_sub(counters.failures)
            }),
            (Some(("result", "failure")), |counters| counters.failures),
        ],
    ),
    (
        counter("borough_tcp_connections", "Connections that were made"),
        &[(None, |counters| counters.tcp.opened)],
    ),
    (
        counter("borough_tcp_connection_failures", "Connections that could not be made"),
        &[(None, |counters| counters.tcp.failed)],
    ),
    (
        gauge("borough_tcp_open_connections", "Connections that are open"),
        &[(None, |counters| counters.tcp.open)],
    ),
    (
        counter("borough_tcp_bytes", "Bytes that were carried"),
        &[
            (Some(("towards", "server")), |counters| counters.tcp.request_bytes),
            (Some(("towards", "client")), |counters| counters.tcp.response_bytes),
        ],
    ),
];

impl Scrape {
    pub(super) fn put(&mut self, family: Family, labels: &[(&'static str, &str)], value: u64) {
        let labels = labels.iter().map(|&(key, value)| (key, value.to_owned())).collect();
        self.samples.entry(family).or_default().push((labels, value));
    }

    /// Labels every counter with the replica. Each replica counts from its own start, so a scraper
    /// that reaches another must see new series.
    pub(super) fn mark_counters(&mut self, replica: u32) {
        let counters = self.samples.iter_mut().filter(|(family, _)| family.is_counter);
        let labels = counters.flat_map(|(_, samples)| samples).map(|(labels, _)| labels);
        for labels in labels.chain(self.flows.iter_mut().map(|(labels, _)| labels)) {
            labels.push(("replica", replica.to_string()));
        }
    }

    pub(super) fn encode(self) -> Result<String, fmt::Error> {
        let mut registry = Registry::default();
        let mut out = String::new();
        registry.register_collector(Box::new(self));
        text::encode(&mut out, &registry).map(|()| out)
    }
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (family, metrics) in OF_FLOWS {
            let samples = self.flows.iter().flat_map(|(labels, counters)| {
                metrics.iter().map(move |(extra, sample)| {
                    (
                        labels
                            .iter()
                            .map(|(key, value)| (*key, value.as_str()))
                            .chain(*extra)
                            .collect(),
                        sample(counters),
                    )
                })
            });
            family.encode(&mut encoder, samples)?;
        }
        let refusals = self.flows.iter().flat_map(|(labels, counters)| {
            counters.refusals.iter().map(move |(refusal, count)| {
                let own = [
                    ("reason", refusal.reason.as_str()),
                    ("mode", if refusal.is_enforced { "enforce" } else { "audit" }),
                ];
                (
                    labels.iter().map(|(key, value)| (*key, value.as_str())).chain(own).collect(),
                    *count,
                )
            })
        });
        REFUSALS.encode(&mut encoder, refusals)?;
        for (family, samples) in &self.samples {
            let samples = samples.iter().map(|(labels, value)| {
                (labels.iter().map(|(key, value)| (*key, value.as_str())).collect(), *value)
            });
            family.encode(&mut encoder, samples)?;
        }

        let help = "From the head of a request to the head of its response";
        let mut histograms = encoder.encode_descriptor(
            "borough_response_latency_seconds",
            help,
            None,
            MetricType::Histogram,
        )?;
        for (labels, counters) in
            self.flows.iter().filter(|(_, counters)| !counters.latency.is_empty())
        {
            let mut buckets = latency::coarse(&counters.latency);
            // The counts are capped, because the encoder adds them up and a proxy can report any
            // number.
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
}

impl Family {
    fn encode<'a>(
        &self,
        encoder: &mut DescriptorEncoder,
        samples: impl Iterator<Item = (Vec<(&'a str, &'a str)>, u64)>,
    ) -> fmt::Result {
        let kind = if self.is_counter { MetricType::Counter } else { MetricType::Gauge };
        let mut family = encoder.encode_descriptor(self.name, self.help, None, kind)?;
        for (labels, value) in samples {
            let mut sample = family.encode_family(&labels)?;
            if self.is_counter {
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
    fn hostile_names_stay_in_their_label_and_absurd_figures_break_nothing() {
        let mut counters = Counters {
            latency: (0..180).map(|bucket| (bucket, u64::MAX)).collect(),
            ..Counters::default()
        };
        counters.tcp.open = u64::MAX;
        let flows = vec![(vec![("workload", "a\"} 1\nforged{b=\"\\".to_owned())], counters)];
        let text = Scrape { flows, ..Scrape::default() }.encode().unwrap();
        assert!(
            text.contains(r#"borough_tcp_connections_total{workload="a\"} 1\nforged{b=\"\\"} 0"#),
            "{text}"
        );
        assert!(text.lines().all(|line| line.starts_with("borough_") || line.starts_with("# ")));
    }
}
