//! Takes a backup of a CA and its plane's documents, and restores one.

use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use borough_cluster::Store;
use borough_pki::ca::{AdminCommand, CommandError, Report};
use serde_json::Value;

use super::{Archive, CaClient};

pub struct Restored {
    /// False if the plane is not running. It then takes the CA up when it starts.
    pub is_in_use: bool,
    /// The documents that were missing, each as `KIND NAME`.
    pub documents: Vec<String>,
}

impl CaClient {
    pub async fn backup(&self) -> Result<Archive> {
        let stored = self.admin.export().await.map_err(|error| self.explain(error))?;
        let stored = stored.context("the CA's Secret is empty; see `borough ca status`")?;
        Archive::new(&self.plane, &stored, self.documents().await?, SystemTime::now())
    }

    /// Restores a backup of this plane. Unless told to `replace` it, it leaves a sound CA alone.
    pub async fn restore(&self, archive: &Archive, replace: bool) -> Result<Restored> {
        let plane = &archive.plane;
        let objects =
            archive.documents.iter().map(|document| borough_manifest::render(plane, document));
        let objects = objects.collect::<Result<Vec<_>, _>>()?;

        let ca = String::from_utf8(archive.ca.to_stored())?;
        let command = AdminCommand::Restore { ca, replace };
        let is_running = self.admin.is_meant_to_run().await.map_err(|error| self.explain(error))?;
        if is_running {
            self.execute(&command).await?;
        } else {
            if !replace && self.has_sound_ca().await? {
                bail!("nothing was changed: {}", CommandError::Occupied);
            }
            self.submit(&command).await?;
        }
        // An admin can bind only a Role that exists, and an offer has a binding.
        self.admin.create(&borough_manifest::forward_role(plane)).await?;

        let mut documents = Vec::new();
        for (document, objects) in archive.documents.iter().zip(objects) {
            let was_missing = self.create_all(&objects).await;
            if was_missing.context("the CA is restored, but not all of its documents")? {
                documents.push(format!("{} {}", document.kind(), document.name()));
            }
        }
        Ok(Restored { is_in_use: is_running, documents })
    }

    /// Judges by the last report of a plane that is not running. It makes the CA's Secret if that is
    /// missing, which also shows that there was no CA.
    async fn has_sound_ca(&self) -> Result<bool> {
        let was_missing = self.admin.create(&borough_manifest::ca_secret(&self.plane)).await;
        if was_missing.map_err(|error| self.explain(error))? {
            return Ok(false);
        }
        let stored = self.admin.read_store(Store::CaReport).await.ok().flatten();
        let report = stored.and_then(|stored| Report::from_bytes(&stored));
        Ok(report.is_some_and(|report| {
            report.ca.is_some() && !report.concerns.iter().any(|concern| concern.is_failure)
        }))
    }

    /// Creates the objects that are missing, and returns whether there were any.
    async fn create_all(&self, objects: &[Value]) -> Result<bool> {
        let mut created = false;
        for object in objects {
            created |= self.admin.create(object).await?;
        }
        Ok(created)
    }
}
