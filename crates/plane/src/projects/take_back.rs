//! Takes a Project's rights back when a namespace stops being a member, and when the plane is removed.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use borough_cluster::{
    Agent, Cluster, ClusterError, Consent,
    objects::{Failure, Objects},
};
use borough_config::{Namespace, ObjectUid, PlaneRef};
use futures::future::join_all;

use super::{
    bindings::{BindingsController, in_rounds},
    editor::BindingEditor,
};
use crate::{documents::decode, election::Election, lifecycle::Lifecycle, state::State};

/// A request can fail or meet a conflict, and a deletion takes a moment.
const ATTEMPTS: usize = 10;
const PAUSE: Duration = Duration::from_millis(300);

/// The namespaces in which a plane may have given a Project's rights.
pub struct ProjectGrants(BTreeMap<Namespace, ObjectUid>);

/// A namespace that may still have a Project's rights.
struct Grantee<'a> {
    cluster: &'a dyn Cluster,
    plane: &'a PlaneRef,
    writer: Option<&'a Election>,
    namespace: &'a Namespace,
    uid: &'a ObjectUid,
    last_login: Option<Arc<dyn Agent>>,
    /// An offer is open to this very namespace. If that consents too, it is about to be a member, and
    /// keeps the rights.
    is_offered: bool,
}

/// Empties the bindings of namespaces that have lost their offer, or have withdrawn.
pub(crate) async fn keep_clearing_former_members(controller: &BindingsController) -> ! {
    in_rounds(controller, || async {
        let granting = controller.state.current().granting;
        controller.last_logins.write().retain(|namespace, _| granting.contains_key(namespace));
        let mut cleared = Vec::new();
        for (namespace, uid) in &granting {
            if clear_if_former(controller, namespace, uid).await {
                cleared.push((namespace, uid));
            }
        }
        if cleared.is_empty() {
            return;
        }
        // A namespace that is forgotten is never looked at again, so each is checked twice. The first
        // answer may have rested on a refusal from just before the API server had finished starting.
        tokio::time::sleep(controller.cluster.consent_interval()).await;
        for (namespace, uid) in cleared {
            if clear_if_former(controller, namespace, uid).await {
                forget(controller, namespace);
            }
        }
    })
    .await
}

/// Returns true if the namespace is no member, and has nothing left that the plane could take back.
async fn clear_if_former(
    controller: &BindingsController,
    namespace: &Namespace,
    uid: &ObjectUid,
) -> bool {
    let offer = controller.state.subscribe().borrow().offers.get(namespace).cloned();
    if offer.as_ref().is_some_and(|offer| offer.joined) {
        return false;
    }
    let last_login = controller.last_logins.read().get(namespace).cloned();
    let grantee = Grantee {
        cluster: &*controller.cluster,
        plane: &controller.config.plane,
        writer: Some(&controller.election),
        namespace,
        uid,
        last_login,
        is_offered: offer.is_some_and(|offer| offer.namespace_uid.is_none_or(|pin| pin == *uid)),
    };
    grantee.take_back().await.unwrap_or_else(|error| {
        tracing::warn!(%namespace, "cannot take a Project's rights back: {error}");
        false
    })
}

fn forget(controller: &BindingsController, namespace: &Namespace) {
    controller.state.change(|state| {
        if !state.offers.get(namespace).is_some_and(|offer| offer.joined) {
            state.granting.remove(namespace);
        }
    });
}

/// Empties every member's bindings if the replica is stopping because the plane is being removed. The
/// plane's own account may be gone by then, but the agents' tokens do not depend on it.
pub(crate) async fn take_back_on_removal(
    controller: &BindingsController,
    home: &dyn Agent,
    lifecycle: &Lifecycle,
) -> ! {
    let work = async {
        lifecycle.stopping.cancelled().await;
        let granting = controller.state.current().granting;
        if granting.is_empty() || !is_being_removed(controller, home).await {
            return;
        }
        tracing::info!("the plane is being removed, so it takes its Projects' rights back");
        let take_back = async |namespace: &Namespace| {
            let agent = [&controller.agents, &controller.last_logins]
                .into_iter()
                .find_map(|agents| agents.read().get(namespace).cloned());
            let Some(objects) = agent.and_then(|agent| agent.objects()) else { return };
            let plane = &controller.config.plane;
            let editor = BindingEditor { plane, objects: &*objects, writer: None };
            let empty = async || editor.empty().await.map_err(|failure| failure.message);
            if let Err(error) = until_nothing_is_left(empty).await {
                tracing::warn!(%namespace, "cannot take a Project's rights back: {error}");
            }
        };
        join_all(granting.keys().map(take_back)).await;
    };
    lifecycle.last_work.track_future(work).await;
    loop {
        std::future::pending::<()>().await
    }
}

/// A restart leaves the plane's Service and its rights in place, and no way of removing it does. They can
/// go a moment after the pod was told to stop, so this looks twice. A mistake is mended by the next start.
async fn is_being_removed(controller: &BindingsController, home: &dyn Agent) -> bool {
    let Some(objects) = home.objects() else { return false };
    let service = controller.config.plane.service_name();
    for pause in [Duration::ZERO, controller.cluster.consent_interval() / 2] {
        tokio::time::sleep(pause).await;
        let is_gone = match objects.get(("v1", "Service"), &service).await {
            Ok(None) | Err(Failure { code: Some(401), .. }) => true,
            Err(failure) => failure.is_forbidden() && objects.confirm_refusal().await.is_ok(),
            // A namespace that is being deleted loses its pods first.
            Ok(Some(_)) => matches!(home.log_in(None).await, Ok(Consent::Withheld(_))),
        };
        if is_gone {
            return true;
        }
    }
    false
}

impl ProjectGrants {
    /// Reads them from a plane's stored state.
    pub fn of_state(stored: &[u8]) -> Result<Self, String> {
        Ok(Self(decode::<State>(stored).map_err(|error| error.to_string())?.granting))
    }

    pub fn namespaces(&self) -> impl Iterator<Item = &Namespace> {
        self.0.keys()
    }

    /// Takes the rights back for a plane that has stopped, with `cluster` logged in as that plane.
    /// Returns the namespaces in which that failed, each with the cause.
    pub async fn take_back(
        &self,
        cluster: &dyn Cluster,
        plane: &PlaneRef,
    ) -> Vec<(Namespace, String)> {
        let outcomes = self.0.iter().map(async |(namespace, uid)| {
            let grantee = Grantee {
                cluster,
                plane,
                writer: None,
                namespace,
                uid,
                last_login: None,
                is_offered: false,
            };
            let error = until_nothing_is_left(async || grantee.take_back().await).await.err()?;
            Some((namespace.clone(), error))
        });
        join_all(outcomes).await.into_iter().flatten().collect()
    }
}

async fn until_nothing_is_left(
    take_back: impl AsyncFn() -> Result<bool, String>,
) -> Result<(), String> {
    let mut cause = String::new();
    for _ in 0..ATTEMPTS {
        cause = match take_back().await {
            Ok(true) => return Ok(()),
            Ok(false) => "its bindings keep their subjects".into(),
            Err(error) => error,
        };
        tokio::time::sleep(PAUSE).await;
    }
    Err(cause)
}

impl Grantee<'_> {
    /// Returns true once nothing is left that the plane could take back.
    async fn take_back(&self) -> Result<bool, String> {
        let (agent, consent) = self.log_in().await.map_err(|error| error.to_string())?;
        let outcome = match consent {
            Consent::Given(_) if self.is_offered => Ok(false),
            Consent::Given(_) => self.empty(agent.objects()).await,
            Consent::Withheld(_) => self.empty_after_withdrawal().await,
            Consent::OfAnother => Ok(true),
        };
        outcome.map_err(|failure| failure.message)
    }

    /// A refusal can lead to a deletion, so it must come twice.
    async fn log_in(&self) -> Result<(Arc<dyn Agent>, Consent), ClusterError> {
        let agent = self.cluster.agent(self.namespace)?;
        let mut consent = agent.log_in(Some(self.uid)).await?;
        if matches!(consent, Consent::Withheld(_)) {
            consent = agent.log_in(Some(self.uid)).await?;
        }
        Ok((agent, consent))
    }

    /// The agent's last token can empty the bindings. With none, the plane's own account deletes them,
    /// which `enroll --project` lets it do for this case.
    async fn empty_after_withdrawal(&self) -> Result<bool, Failure> {
        let as_agent =
            match self.empty(self.last_login.as_ref().and_then(|agent| agent.objects())).await {
                Ok(false) => return Ok(false),
                Err(Failure { code: Some(401), .. }) => Ok(true),
                outcome => outcome,
            };
        Ok(self.empty(self.cluster.objects_in(self.namespace)).await? && as_agent?)
    }

    async fn empty(&self, objects: Option<Arc<dyn Objects>>) -> Result<bool, Failure> {
        let Some(objects) = objects else { return Ok(true) };
        BindingEditor { plane: self.plane, objects: &*objects, writer: self.writer }.empty().await
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn one_failed_request_does_not_leave_the_rights_in_place() {
        let outcomes = RefCell::new([Err("timed out".to_owned()), Ok(false), Ok(true)].into_iter());
        let take_back = async || outcomes.borrow_mut().next().unwrap();
        assert_eq!(until_nothing_is_left(take_back).await, Ok(()));
    }

    #[tokio::test(start_paused = true)]
    async fn a_failure_that_lasts_is_reported() {
        let take_back = async || Err("timed out".to_owned());
        assert_eq!(until_nothing_is_left(take_back).await, Err("timed out".to_owned()));
    }
}
