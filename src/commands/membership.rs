//! `borough offer`, `borough enroll` and `borough members`.

use anyhow::{Result, anyhow};
use borough_config::{
    Namespace, ObjectUid, ProjectName,
    document::{Body, Document, MemberSpec},
};
use borough_manifest::{Consent, OwnersRights, ProjectConsent};

use crate::{access::Access, output, scope::Scope};

#[derive(clap::Args)]
#[command(
    after_help = "The namespace joins once its admin has run `borough enroll`. To take the offer back,
pipe the same output to `kubectl delete -f -`."
)]
pub struct Offer {
    /// The namespace that may join
    #[arg(value_name = "NAMESPACE")]
    member: Namespace,
    /// That namespace's UID [default: that of the first namespace of this name to consent]
    #[arg(long)]
    uid: Option<ObjectUid>,
}

#[derive(clap::Args)]
pub struct Enroll {
    #[command(flatten)]
    joining: super::install::Joining,
    /// Let the plane give this Project's readers and owners their rights here
    #[arg(long, value_name = "NAME")]
    project: Option<ProjectName>,
    /// What owners get: mesh (stat, tap and Policies), or Kubernetes' edit [default: mesh]
    #[arg(long, value_name = "RIGHTS", requires = "project")]
    owners: Option<OwnersRights>,
    /// Let the Project's actAsOwner accounts, of any of its namespaces, be owners here
    #[arg(long, requires = "project")]
    accept_act_as_owner: bool,
    /// Make the Secret in which this namespace's Claims get their outputs
    #[arg(long)]
    claims: bool,
}

#[derive(clap::Args)]
pub struct Members {
    #[command(flatten)]
    access: Access,
}

impl Offer {
    pub fn run(self, scope: &Scope) -> Result<()> {
        let plane = scope.offline_at_home()?;
        let enroll = plane.enroll_command(&self.member);
        let offer = Document::Member(Body::new(self.member, MemberSpec { uid: self.uid }));
        let objects =
            borough_manifest::render(&plane, &offer).map_err(|flaw| anyhow!(flaw.problem))?;
        output::note(&format!("An admin of {} consents with: {enroll}", offer.name()));
        output::objects(scope.output, &objects)
    }
}

impl Enroll {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        let (namespace, plane) = scope.offline()?;
        let project = self.project.map(|project| ProjectConsent {
            project,
            owners: self.owners.unwrap_or_default(),
            accepts_act_as_owner: self.accept_act_as_owner,
        });
        let consent = Consent { project, claims: self.claims, ..self.joining.consent() };
        let objects = borough_manifest::enroll(&plane, &namespace, &consent)?;
        output::note(&borough_manifest::consent_in_words(&plane, &namespace, &consent));
        self.joining.print(scope, &plane, &namespace, &objects).await
    }
}

impl Members {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        let client = self.access.connect_to_plane(scope).await?;
        let members = client.members().await?;
        output::report(scope.output, output::members::json(client.plane(), &members), || {
            output::members::table(&members)
        })
    }
}
