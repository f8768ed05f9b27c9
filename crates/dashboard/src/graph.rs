//! The calls that several namespaces observed, as one graph.

mod draw;
mod geometry;
pub mod hosts;
mod layout;
pub mod table;
#[cfg(test)]
mod tests;

use borough_api::units;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use borough_api::v1::{Edge, EdgesResponse, Resource};

pub use self::draw::{draw, legend};
use crate::{query::Target, view::icons};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Security {
    Mtls,
    Federated,
    Plaintext,
    /// The call left the mesh. Whether the app encrypts it is not known.
    Egress,
}

/// A workload, an identity of another namespace or plane, or `None` for pods that are gone.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct End(pub Option<Resource>);

#[derive(Debug, Clone)]
pub struct Flow {
    pub client: End,
    pub server: End,
    pub security: Security,
    pub requests: u64,
    pub failures: u64,
    pub rate: f64,
    pub p95: Option<f64>,
    pub connections: u64,
    /// What its line says, in place of its rate.
    pub caption: Option<String>,
    /// `None` if the zones of its ends are not known.
    pub cross_zone_bytes: Option<u64>,
}

/// For a pair of identities, the workloads that were seen behind the caller's and the server's.
type Workloads<'a> = HashMap<(&'a str, &'a str), [BTreeSet<End>; 2]>;

/// Joins the answers of the namespaces that a visitor may read. A call between two of them is in
/// both, each time with an identity at the far end. That identity gives way to a workload when
/// its own namespace saw exactly one take part in such calls.
pub fn calls(answers: &[&EdgesResponse]) -> Vec<Flow> {
    let mut workloads = Workloads::new();
    for edge in answers.iter().flat_map(|answer| with_calls(answer)) {
        let seen = workloads.entry(identities(edge)).or_default();
        for (side, end) in ends(edge).into_iter().enumerate() {
            seen[side].extend((!end.is_identity()).then_some(end));
        }
    }

    let mut all = BTreeMap::<_, Flow>::new();
    for answer in answers {
        let mut here = BTreeMap::<_, Flow>::new();
        let seconds = units::seconds(answer.window);
        for edge in with_calls(answer) {
            let Some(ends) = joined(edge, &workloads) else { continue };
            let call = Flow::new(edge, ends, seconds);
            here.entry(call.key()).and_modify(|sum| sum.add(&call)).or_insert(call);
        }
        for (key, call) in here {
            // Both ends counted the same calls.
            let known = all.entry(key).or_insert_with(|| call.clone());
            if (call.requests, call.connections) > (known.requests, known.connections) {
                *known = call;
            }
        }
    }
    all.into_values().collect()
}

/// A dial that failed is neither plaintext nor mutual TLS, so it is not drawn as either.
fn with_calls(answer: &EdgesResponse) -> impl Iterator<Item = &Edge> {
    answer.edges.iter().filter(|edge| !edge.has_only_failed_dials())
}

/// `None` when the far namespace tells of the same calls, and names more workloads.
fn joined(edge: &Edge, workloads: &Workloads) -> Option<[End; 2]> {
    let mut ends = ends(edge);
    let seen = &workloads[&identities(edge)];
    // Plaintext proves no identity, and a peer's workloads are not this plane's to name.
    let far = ends.iter().position(End::is_identity).filter(|_| security(edge) == Security::Mtls);
    if let Some(far) = far {
        match (seen[far].len(), seen[1 - far].len()) {
            (1, _) => ends[far] = seen[far].first()?.clone(),
            (2.., 1) => return None,
            _ => {}
        }
    }
    Some(ends)
}

fn ends(edge: &Edge) -> [End; 2] {
    [End(edge.client.clone()), End(edge.server.clone())]
}

fn identities(edge: &Edge) -> (&str, &str) {
    (&edge.client_spiffe_id, &edge.server_spiffe_id)
}

fn security(edge: &Edge) -> Security {
    let is_federated =
        [&edge.client, &edge.server].into_iter().flatten().any(|end| !end.peer.is_empty());
    Security::of(&edge.client_spiffe_id, &edge.server_spiffe_id, is_federated)
}

impl Flow {
    fn new(edge: &Edge, [client, server]: [End; 2], seconds: f64) -> Self {
        Self {
            client,
            server,
            security: security(edge),
            requests: edge.requests,
            failures: edge.failures,
            rate: edge.requests as f64 / seconds.max(1.0),
            p95: edge.latency.map(|latency| latency.p95),
            connections: edge.tcp.unwrap_or_default().opened,
            caption: None,
            cross_zone_bytes: edge.tcp.and_then(|tcp| tcp.known_cross_zone_bytes()),
        }
    }

    fn key(&self) -> (End, End, Security) {
        (self.client.clone(), self.server.clone(), self.security)
    }

    /// Quantiles do not add, so the worse one stands.
    fn add(&mut self, other: &Self) {
        self.requests = self.requests.saturating_add(other.requests);
        self.failures = self.failures.saturating_add(other.failures);
        self.connections = self.connections.saturating_add(other.connections);
        let crossed = self.cross_zone_bytes.into_iter().chain(other.cross_zone_bytes);
        self.cross_zone_bytes = crossed.reduce(u64::saturating_add);
        self.rate += other.rate;
        self.p95 = self.p95.into_iter().chain(other.p95).reduce(f64::max);
    }
}

impl End {
    fn is_identity(&self) -> bool {
        self.0.as_ref().is_some_and(|resource| Target::of(resource).is_none())
    }

    pub fn is_in(&self, namespace: &str) -> bool {
        self.0
            .as_ref()
            .is_some_and(|resource| resource.namespace == namespace && resource.peer.is_empty())
    }
}

impl Ord for End {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        let [this, other] = [self, other].map(|end| {
            end.0.as_ref().map(|resource| {
                (&resource.peer, &resource.namespace, &resource.name, &resource.kind)
            })
        });
        this.cmp(&other)
    }
}

impl PartialOrd for End {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Security {
    pub fn of(client_id: &str, server_id: &str, is_federated: bool) -> Self {
        match (client_id.is_empty() || server_id.is_empty(), is_federated) {
            (true, _) => Self::Plaintext,
            (false, true) => Self::Federated,
            (false, false) => Self::Mtls,
        }
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Mtls => "mTLS",
            Self::Federated => "Federated",
            Self::Plaintext => "Plaintext",
            Self::Egress => "Egress",
        }
    }

    pub fn class(self) -> String {
        self.word().to_lowercase()
    }

    pub fn icon(self) -> &'static str {
        match self {
            Self::Mtls => icons::LOCK,
            Self::Federated => icons::PEER,
            Self::Plaintext => icons::UNLOCKED,
            Self::Egress => icons::EXIT,
        }
    }
}
