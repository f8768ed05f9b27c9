//! Removes a plane, or a namespace's part in one.

mod plan;
mod projects;

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use borough_cluster::kubernetes::{describe, has_code, timed};
use borough_config::PlaneRef;
use borough_manifest::auto;
use kube::api::{DeleteParams, PostParams, Preconditions};
use serde_json::{Value, json};
use tokio::time::Instant;

pub use self::plan::Plan;
use crate::live::{LiveNamespace, kind_of, name_of, title_of};

const STOP_TIME_LIMIT: Duration = Duration::from_secs(90);
const PAUSE: Duration = Duration::from_millis(300);
/// A workload's controller writes it many times during a rollout, so an update can meet conflicts.
const UPDATE_ATTEMPTS: usize = 10;

impl Plan {
    pub async fn execute(&self, live: LiveNamespace<'_>, plane: &PlaneRef) -> Result<()> {
        for object in &self.delete {
            delete(live, object).await?;
        }
        // The install's Job may have created the copies since the plan was made, and the plane may
        // have put the CA's key in one.
        if self.delete.iter().any(|object| kind_of(object).1 == "Job") {
            let copies = borough_manifest::copies(plane);
            let is_copy =
                |object: &&Value| copies.iter().any(|copy| name_of(copy) == name_of(object));
            let left = Self::make(live, plane, self.deletes_ca).await?.delete;
            for copy in Vec::from_iter(left.iter().filter(is_copy)) {
                delete(live, copy).await?;
            }
        }
        // The proxies come out last, since a plane that still ran would inject them again.
        for workload in &self.uninject {
            uninject(live, plane, workload).await?;
        }
        Ok(())
    }
}

/// Deletes the very object that was listed, and waits until any pods of it have gone.
async fn delete(live: LiveNamespace<'_>, object: &Value) -> Result<()> {
    let api = live.api(kind_of(object));
    let name = name_of(object);
    let has_pods = ["apps/v1", "batch/v1"].contains(&kind_of(object).0);
    let uid = object["metadata"]["uid"].as_str().map(str::to_owned);
    let params = if has_pods { DeleteParams::foreground() } else { DeleteParams::background() };
    let params = params.preconditions(Preconditions { uid: uid.clone(), resource_version: None });
    match timed(api.delete(name, &params)).await {
        Err(error) if !has_code(&error, 404) => bail!(
            "cannot delete {}: {}. Run this again to go on",
            title_of(object),
            describe(&error)
        ),
        _ => {}
    }
    let deadline = Instant::now() + STOP_TIME_LIMIT;
    while has_pods
        && timed(api.get_metadata_opt(name))
            .await
            .map_or(true, |found| found.is_some_and(|object| object.metadata.uid == uid))
    {
        ensure!(
            Instant::now() < deadline,
            "the pods of {} have not stopped. Run this again to go on",
            title_of(object)
        );
        tokio::time::sleep(PAUSE).await;
    }
    Ok(())
}

async fn uninject(live: LiveNamespace<'_>, plane: &PlaneRef, workload: &Value) -> Result<()> {
    let api = live.api(kind_of(workload));
    let name = name_of(workload);
    let attempt = async || {
        let current = timed(api.get_opt(name)).await?;
        let Some(bare) = current.and_then(|workload| auto::undo(&json!(workload), plane)) else {
            return Ok(());
        };
        let bare = serde_json::from_value(bare).map_err(kube::Error::SerdeError)?;
        timed(api.replace(name, &PostParams::default(), &bare)).await.map(drop)
    };
    let mut outcome = attempt().await;
    for _ in 1..UPDATE_ATTEMPTS {
        if outcome.as_ref().is_err_and(|error| has_code(error, 409)) {
            outcome = attempt().await;
        }
    }
    outcome.map_err(|error| {
        anyhow!(
            "cannot take the proxy out of {}: {}. Run this again, with --plane {plane}",
            title_of(workload),
            describe(&error)
        )
    })
}
