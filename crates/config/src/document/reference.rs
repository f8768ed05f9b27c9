//! The name of a document's ConfigMap. It alone says what the document is, and whose: labels can be
//! set by anyone who may patch that one ConfigMap.

use std::fmt;

use super::Kind;
use crate::{PlaneRef, ProjectName, Role};

/// The key of the ConfigMap that holds the document.
pub const DATA_KEY: &str = "document.yaml";
pub const MAX_DOCUMENT_BYTES: usize = 64 << 10;

/// The one ConfigMap that a Project's owners may patch. Each key is a Policy's name.
pub const OWNERS_POLICIES: &str = "borough.policies";

/// The most keys of a ConfigMap that [`is_keyed`].
pub const MAX_KEYS: usize = 100;

/// `borough.<plane namespace>.<plane name>.<kind>.<name>`, or `borough.<kind>.<name>`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DocumentRef {
    /// `None` for a kind that every plane of its namespace reads.
    pub plane: Option<PlaneRef>,
    pub kind: Kind,
    pub name: String,
}

const ROLES: [(Kind, Role); 4] = [
    (Kind::Member, Role::Member),
    (Kind::Federation, Role::Federation),
    (Kind::Project, Role::Project),
    (Kind::Template, Role::Template),
];

/// The plane and the Project whose roster a ConfigMap is. Each key of it is a namespace.
pub fn roster_of(config_map: &str) -> Option<(PlaneRef, ProjectName)> {
    let (prefix, project) = config_map.rsplit_once('.')?;
    Some((PlaneRef::of_object(prefix, Role::Roster)?, project.parse().ok()?))
}

/// Whether a ConfigMap has a key for each of several things, and not one document.
pub fn is_keyed(config_map: &str) -> bool {
    config_map == OWNERS_POLICIES || roster_of(config_map).is_some()
}

/// Whether a ConfigMap is named as one that a plane or a Project's owners write.
fn is_a_planes_own(config_map: &str) -> bool {
    let roles = [Role::Ca, Role::Trust, Role::State, Role::Imports, Role::Policies];
    is_keyed(config_map)
        || roles.into_iter().any(|role| PlaneRef::of_object(config_map, role).is_some())
}

impl DocumentRef {
    pub const NAME_RULE: &str = "a document's ConfigMap is named borough.<policy, egress, claim, httproute, grpcroute, fault, rollout or tracing>.<name>, or borough.<plane namespace>.<plane name>.<member, federation, project or template>.<name>";

    pub fn of_config_map(config_map: &str) -> Option<Self> {
        let (prefix, name) = config_map.rsplit_once('.')?;
        match prefix {
            "borough.policy" => return Some(Self::of_policy(name)),
            "borough.egress" => return Some(Self::of_egress(name)),
            "borough.claim" => return Some(Self::of_claim(name)),
            _ => {}
        }
        let of_plane = ROLES.into_iter().find_map(|(kind, role)| {
            Some(Self {
                plane: Some(PlaneRef::of_object(prefix, role)?),
                kind,
                name: name.to_owned(),
            })
        });
        // A route's name may have dots, so its ConfigMap's could also be read as that of a plane in
        // the namespace `httproute`. The plane goes first.
        of_plane.or_else(|| Self::of_routing(config_map).filter(|_| !is_a_planes_own(config_map)))
    }

    fn of_routing(config_map: &str) -> Option<Self> {
        let (kind, name) = config_map.strip_prefix("borough.")?.split_once('.')?;
        let kind = kind.parse::<Kind>().ok()?;
        let fits = kind.is_route()
            || (matches!(kind, Kind::Fault | Kind::Rollout | Kind::Tracing) && !name.contains('.'));
        fits.then(|| Self { plane: None, kind, name: name.to_owned() })
    }

    pub fn of_policy(name: &str) -> Self {
        Self { plane: None, kind: Kind::Policy, name: name.to_owned() }
    }

    /// Of the Policy under a key of [`OWNERS_POLICIES`], which may be named as a file is.
    pub fn of_key(key: &str) -> Self {
        Self::of_policy(key.strip_suffix(".yaml").unwrap_or(key))
    }

    pub fn of_egress(name: &str) -> Self {
        Self { plane: None, kind: Kind::Egress, name: name.to_owned() }
    }

    pub fn of_claim(name: &str) -> Self {
        Self { plane: None, kind: Kind::Claim, name: name.to_owned() }
    }

    pub fn is_of(&self, plane: &PlaneRef) -> bool {
        self.plane.as_ref() == Some(plane)
    }

    /// `None` for a kind that is no object of one plane.
    pub fn role(&self) -> Option<Role> {
        ROLES.into_iter().find_map(|(kind, role)| (kind == self.kind).then_some(role))
    }
}

impl fmt::Display for DocumentRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { plane, kind, name } = self;
        let kind = kind.as_str().to_ascii_lowercase();
        match plane {
            Some(plane) => write!(f, "borough.{}.{}.{kind}.{name}", plane.namespace, plane.name),
            None => write!(f, "borough.{kind}.{name}"),
        }
    }
}
