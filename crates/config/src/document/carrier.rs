//! The name of a document's ConfigMap. It alone says what the document is, and whose: labels can be
//! set by anyone who may patch that one ConfigMap.

use std::fmt;

use super::Kind;
use crate::{PlaneRef, Role};

/// The key of the ConfigMap that holds the document.
pub const DATA_KEY: &str = "document.yaml";
pub const MAX_DOCUMENT_BYTES: usize = 64 << 10;

const POLICY_PREFIX: &str = "borough.policy.";

/// `borough.<plane namespace>.<plane name>.<kind>.<name>`, or `borough.policy.<name>`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Carrier {
    /// `None` for a Policy, which every plane of its namespace reads.
    pub plane: Option<PlaneRef>,
    pub kind: Kind,
    pub name: String,
}

const ROLES: [(Kind, Role); 2] =
    [(Kind::Member, Role::Member), (Kind::Federation, Role::Federation)];

impl Carrier {
    pub const NAME_RULE: &str = "a document's ConfigMap is named borough.policy.<name>, or borough.<plane namespace>.<plane name>.<member or federation>.<name>";

    pub fn of_config_map(config_map: &str) -> Option<Self> {
        if let Some(name) =
            config_map.strip_prefix(POLICY_PREFIX).filter(|name| !name.contains('.'))
        {
            return Some(Self::of_policy(name));
        }
        let (prefix, name) = config_map.rsplit_once('.')?;
        ROLES.into_iter().find_map(|(kind, role)| {
            Some(Self {
                plane: Some(PlaneRef::of_object(prefix, role)?),
                kind,
                name: name.to_owned(),
            })
        })
    }

    pub fn of_policy(name: &str) -> Self {
        Self { plane: None, kind: Kind::Policy, name: name.to_owned() }
    }

    pub fn is_of(&self, plane: &PlaneRef) -> bool {
        self.plane.as_ref() == Some(plane)
    }

    /// `None` for a kind that is no object of one plane.
    pub fn role(&self) -> Option<Role> {
        ROLES.into_iter().find_map(|(kind, role)| (kind == self.kind).then_some(role))
    }
}

impl fmt::Display for Carrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { plane, kind, name } = self;
        match plane {
            Some(plane) => write!(
                f,
                "borough.{}.{}.{}.{name}",
                plane.namespace,
                plane.name,
                kind.as_str().to_ascii_lowercase()
            ),
            None => write!(f, "{POLICY_PREFIX}{name}"),
        }
    }
}
