//! Takes back the rights that a plane's Projects have in its members, before the plane is removed.
//!
//! A plane that is running does that itself when it stops. This also covers one that is down, or was
//! removed already by other means. The caller has no rights in the members, so it acts as the plane.

use anyhow::{Result, anyhow};
use borough_cluster::{
    Store,
    kubernetes::{KubeLogin, describe, has_code, timed},
};
use borough_config::{Namespace, PlaneRef, Role};
use borough_plane::ProjectGrants;
use kube::api::PostParams;
use serde_json::json;

use super::{Plan, delete};
use crate::live::{CONFIG_MAP, LiveNamespace, kind_of};

const ACCOUNT: (&str, &str) = ("v1", "ServiceAccount");

impl Plan {
    /// Call it before [`Plan::execute`]. Returns a warning for each member in which the rights stay.
    pub async fn take_back_projects(
        &self,
        login: &KubeLogin,
        live: LiveNamespace<'_>,
        plane: &PlaneRef,
    ) -> Result<Vec<String>> {
        if *live.namespace != plane.namespace {
            return Ok(Vec::new());
        }
        // The plane stops first, or it would grant the rights again. Its Service goes before that, which
        // tells it that this is no restart.
        for kind in ["Service", "StatefulSet"] {
            for object in self.delete.iter().filter(|object| kind_of(object).1 == kind) {
                delete(live, object).await?;
            }
        }
        let grants = match read_grants(live, plane).await? {
            Some(Ok(grants)) if grants.namespaces().next().is_some() => grants,
            Some(Err(cause)) => {
                return Ok(vec![format!(
                    "the plane's state cannot be read, as {cause}. A Project's rights may stay in a member until that runs `borough uninstall`"
                )]);
            }
            _ => return Ok(Vec::new()),
        };
        let failures = match as_plane(&grants, login, live, plane).await {
            Ok(failures) => failures,
            Err(error) => {
                grants.namespaces().map(|member| (member.clone(), error.to_string())).collect()
            }
        };
        let warning = |(member, cause)| {
            format!(
                "a Project's rights may stay in {member}: {cause}. Its admin ends them with `borough uninstall -n {member} --plane {plane}`"
            )
        };
        Ok(failures.into_iter().map(warning).collect())
    }
}

/// After the install was deleted, only the copy of the state is left.
async fn read_grants(
    live: LiveNamespace<'_>,
    plane: &PlaneRef,
) -> Result<Option<Result<ProjectGrants, String>>> {
    for name in [plane.object_name(Role::State), plane.copy_name(Role::State)] {
        let stored = timed(live.api(CONFIG_MAP).get_opt(&name)).await.map_err(|error| {
            anyhow!(
                "cannot read the ConfigMap {name}: {}. Run this again to go on",
                describe(&error)
            )
        })?;
        let text =
            stored.as_ref().and_then(|stored| stored.data["data"][Store::State.key()].as_str());
        if let Some(text) = text {
            return Ok(Some(ProjectGrants::of_state(text.as_bytes())));
        }
    }
    Ok(None)
}

/// Members consent to the plane's account by its name. If that is gone, one is made for the moment.
async fn as_plane(
    grants: &ProjectGrants,
    login: &KubeLogin,
    live: LiveNamespace<'_>,
    plane: &PlaneRef,
) -> Result<Vec<(Namespace, String)>> {
    let name = plane.object_name(Role::Plane);
    let account = json!({"apiVersion": ACCOUNT.0, "kind": ACCOUNT.1, "metadata": {"name": name}});
    let account = serde_json::from_value(account)?;
    let made = match timed(live.api(ACCOUNT).create(&PostParams::default(), &account)).await {
        Ok(made) => Some(json!(made)),
        Err(error) if has_code(&error, 409) => None,
        Err(error) => return Err(anyhow!("cannot make the account {name}: {}", describe(&error))),
    };
    let failures = async { Ok(grants.take_back(&login.as_plane(plane).await?, plane).await) }.await;
    if let Some(made) = made {
        delete(live, &made).await?;
    }
    failures
}
