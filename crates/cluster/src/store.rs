//! The objects in which a plane stores its own data.

use borough_config::Role;

/// A key of a member's ConfigMap `….policies`. A write patches its own key alone, and all the keys
/// share that ConfigMap's 1 MiB.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MemberStore {
    Policies,
    Egress,
    Routes,
    Rollouts,
    Tracings,
}

/// The key of the plane's stored metrics, in their Secret.
pub(crate) const METRICS_KEY: &str = "metrics.pb";

/// A ConfigMap of the plane's own, which its install makes empty.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Store {
    /// The records of the plane's documents, as JSON.
    State,
    /// The peers' Services, as protobuf.
    Imports,
    /// The CA's status, as JSON.
    CaReport,
}

impl MemberStore {
    /// What it holds, in words for an error.
    pub fn contents(self) -> &'static str {
        match self {
            Self::Policies => "the last valid Policies",
            Self::Egress => "the last valid Egress documents",
            Self::Routes => "the last valid routes",
            Self::Rollouts => "the Rollouts",
            Self::Tracings => "the last valid Tracings",
        }
    }

    pub fn key(self) -> &'static str {
        match self {
            Self::Policies => "policies.json",
            Self::Egress => "egress.json",
            Self::Routes => "routes.json",
            Self::Rollouts => "rollouts.json",
            Self::Tracings => "tracings.json",
        }
    }
}

impl Store {
    pub fn role(self) -> Role {
        match self {
            Self::State => Role::State,
            Self::Imports => Role::Imports,
            Self::CaReport => Role::Ca,
        }
    }

    pub fn key(self) -> &'static str {
        match self {
            Self::State => "state.json",
            Self::Imports => "imports.pb",
            Self::CaReport => "status.json",
        }
    }
}
