//! Whom the plane works for, and at what.

use std::fmt;

use borough_config::Namespace;

/// No caller can make more parties, as it could make more addresses, accounts or tokens.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Party {
    /// A member, its pods, and the callers that have proven a right in it.
    Member(Namespace),
    Replicas,
    Peers,
    /// Callers that come through the API server, until they have proven a right.
    PortForwards,
    /// All other callers, until they have proven a right.
    Strangers,
}

/// Each has a share of its own, so that a member's queries do not hold up its certificates.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Work {
    /// Following a member's objects, and running its controllers.
    Objects,
    /// Serving the control port.
    Proxies,
    /// Serving the API port.
    Queries,
}

impl Party {
    pub(crate) const NOT_MEMBERS: [Self; 4] =
        [Self::Replicas, Self::Peers, Self::PortForwards, Self::Strangers];

    pub(crate) fn namespace(&self) -> Option<&Namespace> {
        if let Self::Member(namespace) = self { Some(namespace) } else { None }
    }
}

/// No namespace's name has parentheses.
impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Member(namespace) => namespace.as_str(),
            Self::Replicas => "(replicas)",
            Self::Peers => "(peers)",
            Self::PortForwards => "(port-forwards)",
            Self::Strangers => "(strangers)",
        })
    }
}

impl Work {
    pub(crate) const ALL: [Self; 3] = [Self::Objects, Self::Proxies, Self::Queries];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Objects => "objects",
            Self::Proxies => "proxies",
            Self::Queries => "queries",
        }
    }
}
