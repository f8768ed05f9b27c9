//! A plane's name, and the names that follow from it.

use std::{collections::BTreeMap, fmt, str::FromStr};

use crate::{
    AccountName, InvalidName, Namespace, PlaneName, ProjectName, TemplateName, TrustDomain, keys,
};

/// Starts the audience of every token that is meant for a plane.
pub const AUDIENCE_PREFIX: &str = "borough.mesh/";
/// Starts the name of every Service that an install makes.
pub const SERVICE_PREFIX: &str = "borough-";

/// A plane, written `NAMESPACE/NAME`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PlaneRef {
    pub namespace: Namespace,
    pub name: PlaneName,
}

impl PlaneRef {
    /// The name of the plane's Service and StatefulSet.
    pub fn service_name(&self) -> String {
        format!("{SERVICE_PREFIX}{}", self.name)
    }

    /// The name by which pods reach the plane. Their search path adds the cluster domain.
    pub fn host(&self) -> String {
        format!("{}.{}.svc", self.service_name(), self.namespace)
    }

    /// The name of one replica's pod.
    pub fn pod_name(&self, ordinal: u32) -> String {
        format!("{}-{ordinal}", self.service_name())
    }

    /// The ordinal of the replica whose pod has this name.
    pub fn ordinal_of(&self, pod: &str) -> Option<u32> {
        pod.rsplit_once('-')?.1.parse().ok().filter(|ordinal| self.pod_name(*ordinal) == pod)
    }

    /// The name of the shared dashboard's Service and Deployment. A plane's name has no hyphen, so
    /// this is not the Service of another.
    pub fn dashboard_name(&self) -> String {
        format!("{}-dashboard", self.service_name())
    }

    /// The name of the gateway's Service and Deployment.
    pub fn gateway_name(&self) -> String {
        format!("{}-gateway", self.service_name())
    }

    /// The account that the gateway's pods run as.
    pub fn gateway_account(&self) -> AccountName {
        self.object_name(Role::Gateway).parse().expect("a plane's names make a valid account")
    }

    /// The name of the Job that runs `borough protect`. A Job cannot be changed, so each `revision`
    /// of it has a name of its own.
    pub fn protect_job(&self, revision: &str) -> String {
        format!("{}-{}-{revision}", self.service_name(), Role::Protect.as_str())
    }

    /// Whether an object with these labels is one of this plane's own, and no user's or injected one.
    pub fn has_labelled(&self, labels: &BTreeMap<String, String>) -> bool {
        let label = |key| labels.get(key).map(String::as_str);
        label(keys::PLANE_NAMESPACE) == Some(self.namespace.as_str())
            && label(keys::PLANE_NAME) == Some(self.name.as_str())
            && label(keys::ROLE).is_some()
    }

    /// Whether this plane could have an object of that name.
    pub fn may_have_named(&self, name: &str) -> bool {
        name.starts_with(&format!("borough.{}.{}.", self.namespace, self.name))
            || [self.service_name(), self.dashboard_name(), self.gateway_name()]
                .iter()
                .any(|own| own == name)
            || name.starts_with(&self.protect_job(""))
    }

    /// The pods that a stat account may port-forward to. RBAC has no wildcard for names.
    pub fn forwarded_pods(&self) -> [String; 2] {
        [0, 1].map(|ordinal| self.pod_name(ordinal))
    }

    /// The name of the plane's objects of one role, in any namespace.
    pub fn object_name(&self, role: Role) -> String {
        format!("borough.{}.{}.{}", self.namespace, self.name, role.as_str())
    }

    /// The name of the copy of the plane's object of one role. No install prints a copy, so no tool
    /// that deletes the install deletes it.
    pub fn copy_name(&self, role: Role) -> String {
        format!("{}-copy", self.object_name(role))
    }

    /// The name of an object in the plane's namespace that serves one Project.
    pub fn project_object(&self, role: Role, project: &ProjectName) -> String {
        match role {
            // An offer's binding ends in a namespace, which may have a Project's name.
            Role::Forward => format!("{}.project.{project}", self.object_name(role)),
            _ => format!("{}.{project}", self.object_name(role)),
        }
    }

    /// The account as which a Template's objects are made.
    pub fn template_account(&self, template: &TemplateName) -> String {
        format!("{}-{template}", self.object_name(Role::Template))
    }

    /// The Secret with the outputs of a namespace's Claims. Sibling planes share it.
    pub fn outputs_secret(&self) -> String {
        format!("borough.{}.{}", self.namespace, Role::Outputs.as_str())
    }

    /// The plane that an object of this role belongs to, going by the object's name alone.
    pub fn of_object(object_name: &str, role: Role) -> Option<Self> {
        match object_name.split('.').collect::<Vec<_>>()[..] {
            ["borough", namespace, name, last] if last == role.as_str() => {
                Some(Self { namespace: namespace.parse().ok()?, name: name.parse().ok()? })
            }
            _ => None,
        }
    }

    pub fn default_trust_domain(&self) -> TrustDomain {
        TrustDomain::of_plane(&self.namespace, &self.name)
    }

    /// The audience of the token that a proxy trades for a certificate.
    pub fn identity_audience(&self) -> String {
        format!("{AUDIENCE_PREFIX}identity/{self}")
    }

    /// The audience of a ticket, and of a program's own token.
    pub fn api_audience(&self) -> String {
        format!("{AUDIENCE_PREFIX}api/{self}")
    }

    /// What a caller who lacks `right` is told, by the plane and by the client alike.
    pub fn refusal(&self, right: Right, namespace: &Namespace, user: Option<&str>) -> String {
        let grant = self.grant_command(right, namespace, user);
        format!("you may not {right} namespace {namespace}. Its admin can allow that with: {grant}")
    }

    /// `borough ca`, with these words, for this plane.
    pub fn ca_command(&self, words: &str) -> String {
        format!("borough ca {words} --plane {self}")
    }

    /// The command with which the plane's admin offers it to `namespace`.
    pub fn offer_command(&self, namespace: &Namespace) -> String {
        format!("borough offer {namespace} --plane {self} | kubectl apply -f -")
    }

    /// The command with which an admin of `namespace` consents.
    pub fn enroll_command(&self, namespace: &Namespace) -> String {
        format!("borough enroll -n {namespace} --plane {self} | kubectl apply -f -")
    }

    /// The command that enrolls a namespace and also consents to a Project.
    pub fn project_enroll_command(&self, namespace: &str, project: &ProjectName) -> String {
        format!(
            "borough enroll -n {namespace} --plane {self} --project {project} | kubectl apply -f -"
        )
    }

    /// The command with which an admin of `namespace` gives `user` a right.
    pub(crate) fn grant_command(
        &self,
        right: impl fmt::Display,
        namespace: &Namespace,
        user: Option<&str>,
    ) -> String {
        let account = user.and_then(|user| user.strip_prefix("system:serviceaccount:"));
        let subject = match (account, user) {
            (Some(account), _) => format!("--service-account {}", shell_word(account)),
            (None, Some(user)) => format!("--user {}", shell_word(user)),
            (None, None) => "--user NAME".to_owned(),
        };
        format!(
            "borough grant {right} -n {namespace} --plane {self} {subject} | kubectl apply -f -"
        )
    }
}

/// Someone else's text, as one word of a command that is meant to be pasted into a shell.
pub fn shell_word(text: &str) -> String {
    let printable: String = text.chars().filter(|c| !c.is_control()).collect();
    shlex::try_quote(&printable).unwrap_or_default().into_owned()
}

impl FromStr for PlaneRef {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let (namespace, name) = text.split_once('/').ok_or_else(|| {
            InvalidName::new(text, "plane", "NAMESPACE/NAME, such as team-a/main")
        })?;
        Ok(Self { namespace: namespace.parse()?, name: name.parse()? })
    }
}

impl fmt::Display for PlaneRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// What one of a plane's objects is for: the last part of its name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The account that the plane's pods run as, and its rights.
    Plane,
    /// The account as which the plane works in a member, and its rights.
    Agent,
    /// The Secret that holds the CA, and the ConfigMap in which the plane reports on it.
    Ca,
    /// The ConfigMap that holds a [`TrustRecord`](crate::TrustRecord).
    Trust,
    /// The account whose token is a stat ticket, and the right to mint it.
    Stat,
    /// The account whose token is a tap ticket, and the right to mint it.
    Tap,
    /// The account whose token lets one grantee connect as one other account, and the right to mint it.
    Connect,
    /// The right to port-forward to the plane's pods.
    Forward,
    /// The ConfigMap in which the plane remembers what it has accepted of its documents.
    State,
    /// The ConfigMap that holds the last known Services of its peers.
    Imports,
    /// The Secret that holds its metrics through a restart.
    Metrics,
    /// The ConfigMap in each member that holds the last valid version of its Policies.
    Policies,
    /// The ConfigMap of a Member document.
    Member,
    /// The ConfigMap of a Federation document.
    Federation,
    /// The shared dashboard, and the account with no rights that it runs as.
    Dashboard,
    /// The ConfigMap of a Project document, and the agent's right to fill in a Project's bindings.
    Project,
    /// The ConfigMap in which a Project's owners offer further namespaces, and the right to.
    Roster,
    /// The binding of a Project's readers in a member.
    Readers,
    /// The binding of a Project's owners in a member, and their rights.
    Owners,
    /// The binding by which the agent holds what it grants to owners. It names the Project.
    Ceiling,
    /// The ConfigMap of a Template document, and the account that makes its objects.
    Template,
    /// The Secret with the outputs of Claims, and the agent's right to write it.
    Outputs,
    /// The agent's right to follow real HTTPRoutes and GRPCRoutes, and to write their status.
    Routes,
    /// The Job that creates the objects for the plane's copies, with its account and its rights.
    Protect,
    /// The gateway, and the account with no rights that it runs as.
    Gateway,
}

impl Role {
    /// The ConfigMaps of the plane's own namespace that have a copy. The CA's Secret has one too.
    pub const COPIED_CONFIG_MAPS: [Self; 3] = [Self::State, Self::Imports, Self::Policies];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Plane => "plane",
            Self::Agent => "agent",
            Self::Ca => "ca",
            Self::Trust => "trust",
            Self::Stat => "stat",
            Self::Tap => "tap",
            Self::Connect => "connect",
            Self::Forward => "forward",
            Self::State => "state",
            Self::Imports => "imports",
            Self::Metrics => "metrics",
            Self::Policies => "policies",
            Self::Member => "member",
            Self::Federation => "federation",
            Self::Dashboard => "dashboard",
            Self::Project => "project",
            Self::Roster => "roster",
            Self::Readers => "readers",
            Self::Owners => "owners",
            Self::Ceiling => "ceiling",
            Self::Template => "template",
            Self::Outputs => "outputs",
            Self::Routes => "routes",
            Self::Protect => "protect",
            Self::Gateway => "gateway",
        }
    }
}

/// A way of looking at a namespace's traffic. One holds it by being allowed to mint a token for
/// the account of its [`role`](Self::role) in that namespace.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Right {
    Stat,
    Tap,
}

impl Right {
    pub const ALL: [Self; 2] = [Self::Stat, Self::Tap];

    pub fn role(self) -> Role {
        match self {
            Self::Stat => Role::Stat,
            Self::Tap => Role::Tap,
        }
    }
}

impl FromStr for Right {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        Self::ALL
            .into_iter()
            .find(|right| right.role().as_str() == text)
            .ok_or_else(|| InvalidName::new(text, "right", "stat or tap"))
    }
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.role().as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plane() -> PlaneRef {
        "team-a/main".parse().unwrap()
    }

    #[test]
    fn an_object_name_leads_back_to_its_plane() {
        assert_eq!(plane().object_name(Role::Trust), "borough.team-a.main.trust");
        assert_eq!(PlaneRef::of_object("borough.team-a.main.trust", Role::Trust), Some(plane()));
        assert_eq!(PlaneRef::of_object("borough.team-a.main.ca", Role::Trust), None);
        assert_eq!(PlaneRef::of_object("borough.a.b.main.trust", Role::Trust), None);
    }

    #[test]
    fn the_grant_command_keeps_a_user_name_as_one_word() {
        let command = plane().grant_command(Right::Tap, &plane().namespace, Some("a; rm x\x1b"));
        assert_eq!(
            command,
            "borough grant tap -n team-a --plane team-a/main --user 'a; rm x' | kubectl apply -f -"
        );
    }

    #[test]
    fn the_grant_command_names_a_service_account_as_one() {
        let user = Some("system:serviceaccount:ops:scraper");
        let command = plane().grant_command(Right::Stat, &plane().namespace, user);
        assert!(command.contains("--service-account ops:scraper |"), "{command}");
    }
}
