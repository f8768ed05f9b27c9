//! The only code that deletes an instance. A Claim has no finalizer, so the plane deletes an
//! instance when it finds that the Claim is gone.

use std::sync::Arc;

use borough_cluster::{
    ClusterError, Consent,
    objects::{CONFIG_MAP, Failure, Objects},
};
use borough_config::{PlaneRef, document::DocumentRef};

use super::{
    outputs::{Data, Outputs},
    record::{ClaimRef, StoredRecord},
};

/// Proof that a Claim was deleted, which only [`confirm_gone`] can make.
#[derive(Debug, PartialEq)]
pub(super) struct Gone(());

/// Checks that the Claim is gone, and returns `None` if it exists. It asks the API server, because
/// a cache can be behind.
pub(super) async fn confirm_gone(
    claim: &ClaimRef,
    claimant: &dyn Objects,
    log_in: impl Future<Output = Result<Consent, ClusterError>>,
) -> Result<Option<Gone>, String> {
    let name = DocumentRef::of_claim(claim.name.as_str()).to_string();
    let found = claimant
        .get(CONFIG_MAP, &name)
        .await
        .map_err(|failure| format!("its Claim cannot be read: {failure}"))?;
    if found.is_some_and(|config_map| {
        config_map["metadata"]["uid"].as_str().is_none_or(|uid| uid == claim.uid)
    }) {
        return Ok(None);
    }
    // The Claim is also missing from a namespace that is being deleted or was made again. That must
    // not delete the instance, so the namespace's consent is checked too.
    match log_in.await.map_err(|error| error.to_string())? {
        Consent::Given(_) => Ok(Some(Gone(()))),
        Consent::Withheld(_) | Consent::OfAnother => {
            Err(format!("{} is not the member that claimed it", claim.namespace))
        }
    }
}

/// Deletes the outputs and then the record, because only the record says whose outputs they are.
/// The outputs are deleted even if the plane can no longer log in to the provider.
pub(super) async fn remove(
    _: Gone,
    plane: &PlaneRef,
    (stored, claim): (&StoredRecord, &ClaimRef),
    claimant: &dyn Objects,
    provider: Result<Arc<dyn Objects>, Failure>,
) -> Result<(), Failure> {
    if let Some(outputs) = Outputs::open(plane, claimant).await? {
        outputs.put(claim, &Data::new(), false).await?;
    }
    provider?.delete(CONFIG_MAP, &stored.name, &stored.uid).await
}
