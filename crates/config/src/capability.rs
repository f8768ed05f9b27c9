//! What a proxy understands. Proxies are upgraded after their plane, so the plane asks and does
//! not assume.
//!
//! A feature that an older proxy would ignore or misread gets a [`Capability`]. The rules that use
//! the feature then name it, as [`Rule::requires`](crate::document::Rule::requires) does.

use std::fmt;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Capability {
    /// Takes Policies as protobuf, and not as JSON.
    CompiledPolicy,
    /// Matches requests against the `routes` of a Policy's rule.
    PolicyRoutes,
    /// Applies a Service's routes, and so a Rollout's weights, to the calls that its pod makes.
    Routes,
    /// Holds callers to the `rateLimit` of a Policy's rule.
    PolicyRateLimit,
    /// Marks its last report, so that the plane can tell a stop from a crash.
    LastReport,
    /// Sends calls to a peer's Service that a fallback or a route names, if they may go there.
    Failover,
    /// Follows topology hints and `internalTrafficPolicy`.
    Topology,
    /// Calls a peer's endpoints through the plane's gateway.
    Gateway,
    /// Tells its app who calls in a header, and removes any such header that a caller sent.
    ClientId,
    /// Sends a header of the PROXY protocol at the ports that ask for one.
    ProxyProtocol,
    /// Serves the SPIFFE Workload API.
    WorkloadApi,
    /// Holds its pod's calls outside the mesh to the Egress documents, and reports them by host.
    Egress,
    /// Adds spans to traces.
    Tracing,
    /// Prefers the key exchange X25519MLKEM768.
    PostQuantum,
    /// Carries traffic on as many threads as its pod asks for.
    Workers,
}

/// A set of the capabilities that this release knows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Capabilities(u64);

impl Capability {
    const ALL: [Self; 15] = [
        Self::CompiledPolicy,
        Self::PolicyRoutes,
        Self::Routes,
        Self::PolicyRateLimit,
        Self::LastReport,
        Self::Failover,
        Self::Topology,
        Self::Gateway,
        Self::ClientId,
        Self::ProxyProtocol,
        Self::WorkloadApi,
        Self::Egress,
        Self::Tracing,
        Self::PostQuantum,
        Self::Workers,
    ];

    /// Its name on the wire, which never changes.
    pub fn name(self) -> &'static str {
        match self {
            Self::CompiledPolicy => "policy.compiled",
            Self::PolicyRoutes => "policy.routes",
            Self::Routes => "routes",
            Self::PolicyRateLimit => "policy.rate-limit",
            Self::LastReport => "reports.last",
            Self::Failover => "failover",
            Self::Topology => "topology",
            Self::Gateway => "gateway",
            Self::ClientId => "client-id",
            Self::ProxyProtocol => "proxy-protocol",
            Self::WorkloadApi => "workload-api",
            Self::Egress => "egress",
            Self::Tracing => "tracing",
            Self::PostQuantum => "post-quantum",
            Self::Workers => "workers",
        }
    }

    /// `None` for a capability of a later release.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|capability| capability.name() == name)
    }

    fn bit(self) -> u64 {
        1 << self as u32
    }
}

impl Capabilities {
    /// Those of this release's proxy.
    pub fn all() -> Self {
        Capability::ALL.into_iter().collect()
    }

    /// Those of a proxy that listed `names`. A proxy that lists none is of the last release before
    /// capabilities, and understands what that release did.
    pub fn of_proxy(names: &[String]) -> Self {
        if names.is_empty() {
            return Self::from_iter([Capability::PolicyRoutes]);
        }
        Self::named(names)
    }

    /// Skips the names that this release does not know.
    pub fn named(names: &[String]) -> Self {
        names.iter().filter_map(|name| Capability::named(name)).collect()
    }

    pub fn names(self) -> Vec<String> {
        self.iter().map(|capability| capability.name().to_owned()).collect()
    }

    pub fn contains(self, capability: Capability) -> bool {
        self.0 & capability.bit() != 0
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn iter(self) -> impl Iterator<Item = Capability> {
        Capability::ALL.into_iter().filter(move |capability| self.contains(*capability))
    }
}

impl FromIterator<Capability> for Capabilities {
    fn from_iter<T: IntoIterator<Item = Capability>>(capabilities: T) -> Self {
        Self(capabilities.into_iter().fold(0, |bits, capability| bits | capability.bit()))
    }
}

impl fmt::Display for Capabilities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.names().join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_that_lists_nothing_has_what_its_release_had() {
        assert_eq!(Capabilities::of_proxy(&[]).names(), ["policy.routes"]);
    }

    #[test]
    fn a_later_proxys_capabilities_are_skipped() {
        let names = ["policy.compiled", "policy.telepathy"].map(String::from);
        assert_eq!(Capabilities::of_proxy(&names).names(), ["policy.compiled"]);
    }

    #[test]
    fn every_capability_is_known_by_its_name() {
        assert_eq!(Capabilities::of_proxy(&Capabilities::all().names()), Capabilities::all());
    }
}
