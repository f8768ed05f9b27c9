//! A group of members, and the people who read and own them.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Flaw;
use crate::{AccountName, Namespace};

/// The longest that a list of a Project may be, and the highest `mayOffer.max`.
const MAX_LISTED: usize = 50;
const MAX_SUBJECT_BYTES: usize = 253;

/// Groups members, and gives people rights in each of them that consents.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping")]
pub struct ProjectSpec {
    /// Each is offered the plane, and joins with `borough enroll --project`.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(length(max = MAX_LISTED))]
    pub namespaces: BTreeSet<Namespace>,
    /// The further namespaces that an owner may offer. Without it, none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub may_offer: Option<MayOffer>,
    /// They may stat.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(length(max = MAX_LISTED))]
    pub readers: BTreeSet<Subject>,
    /// They may also tap, write Policies and offer namespaces.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(length(max = MAX_LISTED))]
    pub owners: BTreeSet<Subject>,
    /// Accounts that have one name in all of the namespaces.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MAX_LISTED))]
    pub service_accounts: Vec<ProjectAccount>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping")]
pub struct MayOffer {
    /// How the namespace's name must start.
    #[schemars(regex(pattern = "^[a-z0-9][-a-z0-9]{0,61}$"))]
    pub prefix: String,
    /// How many there may be, besides `namespaces`.
    #[schemars(range(max = MAX_LISTED))]
    pub max: usize,
}

/// As in a RoleBinding.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping")]
pub struct Subject {
    pub kind: SubjectKind,
    #[schemars(length(min = 1, max = MAX_SUBJECT_BYTES))]
    pub name: String,
    /// Of a ServiceAccount, and of nothing else.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<Namespace>,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum SubjectKind {
    User,
    Group,
    ServiceAccount,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping")]
pub struct ProjectAccount {
    pub name: AccountName,
    /// Makes the account of this name, in each namespace that accepts it, an owner in all of them.
    #[serde(default)]
    pub act_as_owner: bool,
}

impl ProjectSpec {
    /// The accounts of one namespace that `actAsOwner` makes owners.
    pub fn promoted_in<'a>(&'a self, namespace: &'a Namespace) -> impl Iterator<Item = Subject> {
        let promoted = self.service_accounts.iter().filter(|account| account.act_as_owner);
        promoted.map(|account| Subject::account(namespace, account.name.as_str()))
    }

    pub(super) fn check(&self) -> Result<(), Flaw> {
        for (field, count) in [
            ("namespaces", self.namespaces.len()),
            ("readers", self.readers.len()),
            ("owners", self.owners.len()),
            ("serviceAccounts", self.service_accounts.len()),
            ("mayOffer", self.may_offer.as_ref().map_or(0, |limit| limit.max)),
        ] {
            if count > MAX_LISTED {
                return Err(Flaw::new(&["spec", field], format!("{MAX_LISTED} is the most")));
            }
        }
        if let Some(system) = self.namespaces.iter().find(|namespace| namespace.is_system()) {
            return Err(Flaw::new(
                &["spec", "namespaces"],
                format!("{system} belongs to the cluster, not to a tenant"),
            ));
        }
        let is_no_start =
            |prefix: &str| prefix.is_empty() || format!("{prefix}a").parse::<Namespace>().is_err();
        if self.may_offer.as_ref().is_some_and(|limit| is_no_start(&limit.prefix)) {
            return Err(Flaw::new(
                &["spec", "mayOffer", "prefix"],
                "use the start of a namespace's name, with no wildcard, such as shop-",
            ));
        }
        let names = BTreeSet::from_iter(self.service_accounts.iter().map(|account| &account.name));
        if names.len() < self.service_accounts.len() {
            return Err(Flaw::new(&["spec", "serviceAccounts"], "a name is given twice"));
        }
        [("readers", &self.readers), ("owners", &self.owners)].into_iter().try_for_each(
            |(field, all)| {
                all.iter()
                    .try_for_each(Subject::check)
                    .map_err(|problem| Flaw::new(&["spec", field], problem))
            },
        )
    }
}

impl MayOffer {
    /// Why an owner may not offer `namespace`, when `taken` others have been.
    pub fn refusal(limits: Option<&Self>, namespace: &Namespace, taken: usize) -> Option<String> {
        match limits {
            None => Some("the Project has no mayOffer".to_owned()),
            Some(Self { prefix, .. }) if !namespace.as_str().starts_with(prefix) => {
                Some(format!("its name does not start with {prefix}"))
            }
            Some(_) if namespace.is_system() => Some("it belongs to the cluster".to_owned()),
            Some(Self { max, .. }) if taken >= *max => Some(format!("mayOffer.max is {max}")),
            Some(_) => None,
        }
    }
}

impl Subject {
    pub fn account(namespace: &Namespace, name: &str) -> Self {
        Self {
            kind: SubjectKind::ServiceAccount,
            name: name.to_owned(),
            namespace: Some(namespace.clone()),
        }
    }

    fn check(&self) -> Result<(), String> {
        let name = &self.name;
        if name.trim().is_empty()
            || name.len() > MAX_SUBJECT_BYTES
            || name.contains(char::is_control)
        {
            return Err(format!(
                "a name has 1 to {MAX_SUBJECT_BYTES} bytes, and no control character"
            ));
        }
        match (self.kind, &self.namespace) {
            (SubjectKind::ServiceAccount, None) => {
                Err(format!("the ServiceAccount {name} needs a namespace"))
            }
            (SubjectKind::ServiceAccount, Some(_)) => {
                name.parse::<AccountName>().map(drop).map_err(|error| error.to_string())
            }
            (_, Some(_)) => Err(format!("{name} is no ServiceAccount, and so has no namespace")),
            _ if ["system:anonymous", "system:unauthenticated"].contains(&name.as_str()) => {
                Err(format!("{name} is anyone at all"))
            }
            _ => Ok(()),
        }
    }
}
