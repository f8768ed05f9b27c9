//! The one place that deletes an instance. A Claim has no finalizer, so its absence is the order.

use std::sync::Arc;

use borough_cluster::{
    ClusterError, Consent,
    objects::{CONFIG_MAP, Failure, Objects},
};
use borough_config::{PlaneRef, document::DocumentRef};

use super::{
    outputs::{Data, Outputs},
    record::{ClaimRef, Stored},
};

/// Proof that a Claim was deleted, which only [`ask`] can make.
#[derive(Debug, PartialEq)]
pub(super) struct Gone(());

/// Reads the Claim directly, as its namespace's agent: a cache can be behind. `None` if it is there.
pub(super) async fn ask(
    claim: &ClaimRef,
    claimant: &dyn Objects,
    log_in: impl Future<Output = Result<Consent, ClusterError>>,
) -> Result<Option<Gone>, String> {
    let name = DocumentRef::of_claim(claim.name.as_str()).to_string();
    let found = claimant
        .get(CONFIG_MAP, &name)
        .await
        .map_err(|failure| format!("its Claim cannot be read: {failure}"))?;
    if found.is_some_and(|it| it["metadata"]["uid"].as_str().is_none_or(|uid| uid == claim.uid)) {
        return Ok(None);
    }
    // A namespace that is being deleted, or was made again, has no such Claim either.
    match log_in.await.map_err(|error| error.to_string())? {
        Consent::Given(_) => Ok(Some(Gone(()))),
        Consent::Withheld(_) | Consent::OfAnother => {
            Err(format!("{} is not the member that claimed it", claim.namespace))
        }
    }
}

/// The outputs go first, since nothing would remember them afterwards, and even if the provider has
/// taken its account back.
pub(super) async fn remove(
    _: Gone,
    plane: &PlaneRef,
    (stored, claim): (&Stored, &ClaimRef),
    claimant: &dyn Objects,
    provider: Result<Arc<dyn Objects>, Failure>,
) -> Result<(), Failure> {
    if let Some(outputs) = Outputs::open(plane, claimant).await? {
        outputs.put(claim, &Data::new(), false).await?;
    }
    provider?.delete(CONFIG_MAP, &stored.name, &stored.uid).await
}
