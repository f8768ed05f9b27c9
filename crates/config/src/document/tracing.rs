//! Where the proxies of a namespace's pods send their spans.

#[cfg(test)]
mod tests;
mod url;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::url::{CollectorUrl, InvalidUrl};
use super::{
    Flaw,
    policy::{Labels, check_selector},
    rollout::Percent,
};

/// The roots go to every selected pod's proxy.
const MAX_CA_BYTES: usize = 8 << 10;

/// Has the proxies of some pods of its own namespace add spans to traces, and names their collector.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping")]
pub struct TracingSpec {
    /// The labels that a pod must have. An empty mapping selects every pod.
    pub selector: Labels,
    /// Where the spans go.
    pub collector: Collector,
    /// The share of requests with no traceparent for which a proxy starts a trace. Without it, none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_traces: Option<Percent>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping")]
pub struct Collector {
    /// Its URL as the pods would call it, such as `http://collector.monitoring:4317`.
    pub endpoint: CollectorUrl,
    /// Collectors usually take grpc at port 4317, and http/protobuf at 4318.
    pub protocol: OtlpProtocol,
    /// For https, the certificates that verify the collector, in PEM. Without them, the public roots.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OtlpProtocol {
    #[serde(rename = "grpc")]
    Grpc,
    #[serde(rename = "http/protobuf")]
    HttpProtobuf,
}

impl TracingSpec {
    pub fn selects(&self, labels: &Labels) -> bool {
        self.selector.iter().all(|(key, value)| labels.get(key) == Some(value))
    }

    /// Checks all but the certificates themselves, which is the work of `borough-pki`.
    pub fn check(&self) -> Result<(), Flaw> {
        check_selector(&self.selector)?;
        self.collector.check()
    }
}

impl Collector {
    fn check(&self) -> Result<(), Flaw> {
        let flaw = |field, problem: &str| Err(Flaw::new(&["spec", "collector", field], problem));
        if self.protocol == OtlpProtocol::Grpc && self.endpoint.has_path() {
            return flaw("endpoint", "with grpc it has no path");
        }
        match (&self.ca, self.endpoint.is_https()) {
            (Some(_), false) => flaw("ca", "it is only for an https endpoint"),
            (Some(ca), true) if ca.len() > MAX_CA_BYTES => {
                flaw("ca", &format!("it may have {} KiB at most", MAX_CA_BYTES >> 10))
            }
            _ => Ok(()),
        }
    }
}
