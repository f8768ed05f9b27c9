//! Estimates the memory that the plane holds for each object, to count it against its member's limit.

use std::{collections::BTreeMap, fmt};

use borough_api::v1::Probe;

use super::{Candidate, ConfigMap, Pod, Service, Slice, SliceEndpoint};

/// An object's own struct, its name and UID, and its entries in the maps that lead to it.
pub(super) const OBJECT_BYTES: usize = 1024;
/// An item of a list or a map, without its text.
const ITEM_BYTES: usize = 96;

pub(crate) trait Footprint {
    fn bytes(&self) -> usize;
}

impl Footprint for Pod {
    fn bytes(&self) -> usize {
        let numbers = self.probed_ports.len()
            + self.loopback_ports.len()
            + self.opaque_ports.len()
            + self.proxy_protocol_ports.len();
        OBJECT_BYTES
            + of_map(&self.labels)
            + (self.ports.len() + self.node_addresses.len()) * ITEM_BYTES
            + numbers * size_of::<u64>()
            + self.probes.iter().map(of_probe).sum::<usize>()
            + self.workload.kind.len()
            + self.workload.name.len()
            + self.node.as_ref().map_or(0, String::len)
            + self.proxy_image.as_ref().map_or(0, String::len)
    }
}

impl Footprint for Service {
    fn bytes(&self) -> usize {
        OBJECT_BYTES
            + of_map(&self.selector)
            + (self.ports.len() + self.export_to.len() + 2 * self.backend_for.len()) * ITEM_BYTES
            + self.fallback.as_ref().map_or(0, |fallback| fallback.service.len())
            + self.flaws.iter().map(String::len).sum::<usize>()
    }
}

impl Footprint for Slice {
    fn bytes(&self) -> usize {
        OBJECT_BYTES
            + self.ports.len() * ITEM_BYTES
            + self.endpoints.iter().map(of_endpoint).sum::<usize>()
            + of_map(&self.zones)
    }
}

impl Footprint for ConfigMap {
    /// The parsed document counts too, as YAML's aliases can make it far larger than its text.
    fn bytes(&self) -> usize {
        OBJECT_BYTES
            + self.document.as_ref().map_or(0, String::len)
            + self.parsed.outcome().map_or(0, of_parsed)
            + self.entries.iter().map(|entry| entry.bytes()).sum::<usize>()
    }
}

impl Footprint for Candidate {
    fn bytes(&self) -> usize {
        OBJECT_BYTES
    }
}

fn of_endpoint(SliceEndpoint { topology, .. }: &SliceEndpoint) -> usize {
    let hints = topology.for_nodes.iter().chain(&topology.for_zones);
    let hints = hints.map(|name| size_of::<String>() + name.len());
    2 * ITEM_BYTES + topology.node.len() + hints.sum::<usize>()
}

fn of_probe(probe: &Probe) -> usize {
    let details = probe.details.as_ref().map_or(0, |details| {
        let headers = details.headers.iter();
        let headers = headers.map(|header| ITEM_BYTES + header.name.len() + header.value.len());
        details.https_path.len() + headers.sum::<usize>()
    });
    size_of::<Probe>() + probe.path.len() + details
}

fn of_map(map: &BTreeMap<String, String>) -> usize {
    map.iter().map(|(key, value)| ITEM_BYTES + key.len() + value.len()).sum()
}

/// `Debug` visits every field and item of a value of any type, and writes a comma between them.
pub(super) fn of_parsed<T: fmt::Debug>(value: &T) -> usize {
    struct Tally(usize);

    impl fmt::Write for Tally {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            self.0 += if text == ", " { ITEM_BYTES } else { text.len() };
            Ok(())
        }
    }

    let mut tally = Tally(0);
    fmt::write(&mut tally, format_args!("{value:?}")).map_or(0, |()| tally.0)
}

#[cfg(test)]
mod tests {
    use borough_api::v1::{Header, ProbeDetails};
    use serde_json::Value;

    use super::*;

    #[test]
    fn a_probes_headers_count() {
        let headers = vec![Header { name: "X-Padding".into(), value: "x".repeat(100_000) }];
        let details = Some(ProbeDetails { headers, ..ProbeDetails::default() });
        assert!(of_probe(&Probe { details, ..Probe::default() }) > 100_000);
    }

    #[test]
    fn a_parsed_value_counts_for_its_items_however_short_their_text_is() {
        let zeros = Value::from(vec![0; 1000]);
        assert!(of_parsed(&zeros) >= 1000 * size_of::<Value>());
    }
}
