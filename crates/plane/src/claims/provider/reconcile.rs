//! Reconciles one Claim's instance, and sweeps one record that has no Claim to serve.

use std::sync::Arc;

use borough_api::v1::instance::State;
use borough_cluster::{Agent, objects::Objects};
use borough_config::Namespace;

use super::Provider;
use crate::{
    claims::{
        instance::InstanceWriter,
        outputs::{self, Outputs},
        plan::DesiredInstance,
        record::{InstanceRecord, StoredRecord},
        sweep,
    },
    controller_status::{ClaimOutcome, NotReady, NotReadyKind},
};

impl Provider<'_> {
    pub(super) async fn reconcile(
        &mut self,
        desired: &DesiredInstance,
        stored: Option<&StoredRecord>,
    ) -> ClaimOutcome {
        let mut outcome = ClaimOutcome {
            instance: stored.map(|_| desired.record.instance()),
            ..ClaimOutcome::default()
        };
        outcome.not_ready = self.serve(desired, stored, &mut outcome).await.err();
        outcome
    }

    async fn serve(
        &mut self,
        desired: &DesiredInstance,
        stored: Option<&StoredRecord>,
        outcome: &mut ClaimOutcome,
    ) -> Result<(), NotReady> {
        let DesiredInstance { record, template, filling, .. } = desired;
        let plane = &self.controller.config.plane;
        let filling = filling.as_ref().map_err(NotReady::clone)?;
        let in_claimant = |failure| {
            NotReadyKind::Blocked.because(format!(
                "the plane cannot use the Secret {}: {failure}",
                plane.outputs_secret()
            ))
        };
        let (_, claimant) = self
            .claimant(&record.claim.namespace)
            .ok_or_else(|| NotReadyKind::Making.because("its namespace is joining"))?;
        let outputs = Outputs::open(plane, &*claimant).await.map_err(in_claimant)?;
        let outputs = outputs.ok_or_else(|| {
            NotReadyKind::NotEnrolled
                .because(format!("{} has not enrolled with --claims", record.claim.namespace))
        })?;
        let login = self.accounts.log_in(&record.template).await;
        let objects = login.map_err(|failure| {
            NotReadyKind::Blocked
                .because("the plane cannot log in as the Template's account")
                .caused_by(failure)
        })?;

        let is_dry_run = !self.controller.election.is_writer();
        let writer = InstanceWriter { plane, objects: &*objects, is_dry_run };
        let stored = writer.record(record, stored).await?;
        outcome.instance = Some(record.instance());
        let awaited = writer.objects(template, filling, &stored).await?;
        let data = outputs::collect(&*objects, template, filling)
            .await
            .map_err(|not_ready| awaited.clone().unwrap_or(not_ready))?;
        if !outputs.put(&record.claim, &data, is_dry_run).await.map_err(in_claimant)? && is_dry_run
        {
            return Err(NotReadyKind::Making.because("its outputs are being written"));
        }
        outcome.outputs = data.keys().cloned().collect();
        awaited.map_or(Ok(()), Err)
    }

    pub(super) async fn sweep(&mut self, stored: &StoredRecord) -> (State, String) {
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
        stored: &StoredRecord,
        InstanceRecord { claim, template, .. }: &InstanceRecord,
    ) -> Result<(State, String), String> {
        let (agent, claimant) = self
            .claimant(&claim.namespace)
            .ok_or_else(|| format!("{} is not a member", claim.namespace))?;
        let Some(gone) =
            sweep::confirm_gone(claim, &*claimant, agent.log_in(claim.namespace_uid.as_ref()))
                .await?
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
        if self.controller.election.is_writer() {
            sweep::remove(
                gone,
                &self.controller.config.plane,
                (stored, claim),
                &*claimant,
                provider,
            )
            .await
            .map_err(undeletable)?;
            tracing::info!(namespace = %self.namespace, record = stored.name, claimant = %claim.namespace, "deleted an instance, whose Claim is gone");
        } else {
            provider.map_err(undeletable)?;
        }
        Ok((State::Deleting, "its Claim is gone".to_owned()))
    }

    fn claimant(&self, namespace: &Namespace) -> Option<(Arc<dyn Agent>, Arc<dyn Objects>)> {
        let agent = self.controller.agents.read().get(namespace).cloned()?;
        agent.objects().map(|objects| (agent, objects))
    }
}
