//! The ConfigMaps in which a plane stores its own data.

use borough_config::Role;

/// The key of a member's stored Policies.
pub(crate) const POLICIES_KEY: &str = "policies.json";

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

impl Store {
    pub fn role(self) -> Role {
        match self {
            Self::State => Role::State,
            Self::Imports => Role::Imports,
            Self::CaReport => Role::Ca,
        }
    }

    pub(crate) fn key(self) -> &'static str {
        match self {
            Self::State => "state.json",
            Self::Imports => "imports.pb",
            Self::CaReport => "status.json",
        }
    }
}
