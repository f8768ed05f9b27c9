//! What a round does for one Claim, and for one record that has none to serve.

use std::sync::Arc;

use borough_api::v1::instance::State;
use borough_cluster::{Agent, objects::Objects};
use borough_config::Namespace;

use super::Provider;
use crate::claims::{
    Hitch, HitchKind, Outcome,
    instance::Maker,
    outputs::{self, Outputs},
    plan::Wanted,
    record::{Record, Stored},
    sweep,
};

impl Provider<'_> {
    pub(super) async fn tend(&mut self, wanted: &Wanted, stored: Option<&Stored>) -> Outcome {
        let mut outcome =
            Outcome { instance: stored.map(|_| wanted.record.instance()), ..Outcome::default() };
        outcome.hitch = self.serve(wanted, stored, &mut outcome).await.err();
        outcome
    }

    async fn serve(
        &mut self,
        wanted: &Wanted,
        stored: Option<&Stored>,
        outcome: &mut Outcome,
    ) -> Result<(), Hitch> {
        let Wanted { record, template, filling, .. } = wanted;
        let (plane, filling) = (&self.plane.config.plane, filling.as_ref().map_err(Hitch::clone)?);
        let in_claimant = |failure| {
            HitchKind::Blocked.because(format!(
                "the plane cannot use the Secret {}: {failure}",
                plane.outputs_secret()
            ))
        };
        let (_, claimant) = self
            .claimant(&record.claim.namespace)
            .ok_or_else(|| HitchKind::Making.because("its namespace is joining"))?;
        let outputs = Outputs::open(plane, &*claimant).await.map_err(in_claimant)?;
        let outputs = outputs.ok_or_else(|| {
            HitchKind::NotEnrolled
                .because(format!("{} has not enrolled with --claims", record.claim.namespace))
        })?;
        let login = self.accounts.log_in(&record.template).await;
        let objects = login.map_err(|failure| {
            HitchKind::Blocked
                .because("the plane cannot log in as the Template's account")
                .caused_by(failure)
        })?;

        let is_dry_run = !self.plane.election.is_writer();
        let maker = Maker { plane, objects: &*objects, is_dry_run };
        let stored = maker.record(record, stored).await?;
        outcome.instance = Some(record.instance());
        let awaited = maker.objects(template, filling, &stored).await?;
        let data = outputs::collect(&*objects, template, filling)
            .await
            .map_err(|hitch| awaited.clone().unwrap_or(hitch))?;
        if !outputs.put(&record.claim, &data, is_dry_run).await.map_err(in_claimant)? && is_dry_run
        {
            return Err(HitchKind::Making.because("its outputs are being written"));
        }
        outcome.outputs = data.keys().cloned().collect();
        awaited.map_or(Ok(()), Err)
    }

    pub(super) async fn sweep(&mut self, stored: &Stored) -> (State, String) {
        match &stored.record {
            _ if stored.is_being_deleted => {
                (State::Deleting, "Kubernetes is deleting its objects".to_owned())
            }
            None => (State::Orphaned, "its record is damaged, or of a later release".to_owned()),
            Some(record) => self
                .remove_if_gone(stored, record)
                .await
                .unwrap_or_else(|why| (State::Orphaned, why)),
        }
    }

    async fn remove_if_gone(
        &mut self,
        stored: &Stored,
        Record { claim, template, .. }: &Record,
    ) -> Result<(State, String), String> {
        let (agent, claimant) = self
            .claimant(&claim.namespace)
            .ok_or_else(|| format!("{} is not a member", claim.namespace))?;
        let Some(gone) =
            sweep::ask(claim, &*claimant, agent.log_in(claim.namespace_uid.as_ref())).await?
        else {
            return Ok((
                State::Refused,
                "its Claim is invalid, or no longer names a Template that lists its namespace"
                    .to_owned(),
            ));
        };
        let undeletable =
            |failure| format!("its Claim is gone, and the plane cannot delete it: {failure}");
        let provider = self.accounts.log_in(template).await;
        if self.plane.election.is_writer() {
            sweep::remove(gone, &self.plane.config.plane, (stored, claim), &*claimant, provider)
                .await
                .map_err(undeletable)?;
            tracing::info!(namespace = %self.namespace, record = stored.name, claimant = %claim.namespace, "deleted an instance, whose Claim is gone");
        } else {
            provider.map_err(undeletable)?;
        }
        Ok((State::Deleting, "its Claim is gone".to_owned()))
    }

    fn claimant(&self, namespace: &Namespace) -> Option<(Arc<dyn Agent>, Arc<dyn Objects>)> {
        let agent = self.plane.agents.read().get(namespace).cloned()?;
        agent.objects().map(|objects| (agent, objects))
    }
}
