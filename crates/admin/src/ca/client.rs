//! Sends commands to a plane's CA and reads its report, all through Kubernetes: the plane's own API
//! is of no use when its CA has failed.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, anyhow, bail};
use borough_api::LoginError;
use borough_cluster::{CaAdmin, CaSecret, Store};
use borough_config::{PlaneRef, PodUid, document::Document};
use borough_pki::ca::{AdminCommand, Party, Report, Summary};
use tokio::time::Instant;

const ANSWER_TIME_LIMIT: Duration = Duration::from_secs(60);

pub type PodNames = HashMap<PodUid, String>;

pub struct CaClient {
    pub(super) admin: Box<dyn CaAdmin>,
    pub(super) plane: PlaneRef,
}

impl CaClient {
    /// How often to read the report while waiting for it to change.
    pub const POLL_INTERVAL: Duration = Duration::from_millis(400);

    pub fn new(admin: Box<dyn CaAdmin>, plane: PlaneRef) -> Self {
        Self { admin, plane }
    }

    pub fn plane(&self) -> &PlaneRef {
        &self.plane
    }

    pub async fn report(&self) -> Result<Report> {
        self.report_if_any().await?.with_context(|| {
            format!("plane {} has not started yet; see `borough check`", self.plane)
        })
    }

    async fn report_if_any(&self) -> Result<Option<Report>> {
        let stored =
            self.admin.read_store(Store::CaReport).await.map_err(|error| self.explain(error))?;
        let unreadable = "the plane's report cannot be read; use the CLI of its release";
        stored.map(|stored| Report::from_bytes(&stored).context(unreadable)).transpose()
    }

    /// Stores the command for the plane, and returns its ID without waiting.
    pub async fn submit(&self, command: &AdminCommand) -> Result<String> {
        let id = format!(
            "{:015}-{:08x}",
            SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis(),
            fastrand::u32(..)
        );
        let mut submitted = self.admin.submit(&id, &command.to_bytes()).await;
        if command.is_repair() && matches!(submitted, Err(LoginError::NotFound(_))) {
            // The Secret is made with the command in it. The plane would fill an empty one at once,
            // and then refuse the command as needless.
            let mut secret = borough_manifest::ca_secret(&self.plane);
            secret["stringData"][CaSecret::command_key(&id)] =
                String::from_utf8(command.to_bytes())?.into();
            if self.admin.create(&secret).await.map_err(|error| self.explain(error))? {
                return Ok(id);
            }
            submitted = self.admin.submit(&id, &command.to_bytes()).await;
        }
        submitted.map_err(|error| self.explain(error))?;
        Ok(id)
    }

    /// Submits the command, and returns the first report after the plane has carried it out.
    pub async fn execute(&self, command: &AdminCommand) -> Result<Report> {
        // This fails in a mistaken namespace, where submitting a repair would make a Secret.
        self.report_if_any().await?;
        let id = self.submit(command).await?;
        let deadline = Instant::now() + ANSWER_TIME_LIMIT;
        let is_meant_to_run = self.admin.is_meant_to_run().await.unwrap_or(true);
        while is_meant_to_run && Instant::now() < deadline {
            tokio::time::sleep(Self::POLL_INTERVAL).await;
            if let Some(report) = self.report_if_any().await? {
                match report.orders.get(&id) {
                    Some(None) => return Ok(report),
                    Some(Some(cause)) => bail!("nothing was changed: {cause}"),
                    None => {}
                }
            }
        }
        bail!(
            "plane {} has not answered. It carries the order out as soon as it runs; see `borough check`",
            self.plane
        )
    }

    /// The plane gives only identities. A name is shown to a caller who may list those pods.
    pub async fn pod_names(&self, ca: &Summary) -> PodNames {
        let namespaces = ca.behind.iter().filter_map(|pending| match &pending.party {
            Party::Proxy { namespace, .. } => Some(namespace),
            _ => None,
        });
        let mut names = PodNames::new();
        for namespace in namespaces.collect::<BTreeSet<_>>() {
            names.extend(
                self.admin
                    .pods(namespace)
                    .await
                    .into_iter()
                    .flatten()
                    .map(|pod| (pod.uid, pod.name)),
            );
        }
        names
    }

    pub(super) async fn documents(&self) -> Result<Vec<Document>> {
        let state =
            self.admin.read_store(Store::State).await.map_err(|error| self.explain(error))?;
        let documents = state.map(|state| borough_plane::documents_in_force(&state)).transpose();
        Ok(documents
            .map_err(|cause| anyhow!("the plane's state cannot be read: {cause}"))?
            .unwrap_or_default())
    }

    pub async fn peers(&self) -> Result<Vec<String>> {
        let documents = self.documents().await?;
        let peers = documents.iter().filter(|document| matches!(document, Document::Federation(_)));
        Ok(peers.map(|peer| peer.name().to_owned()).collect())
    }

    pub(super) fn explain(&self, error: LoginError) -> anyhow::Error {
        let plane = &self.plane;
        let home = &self.plane.namespace;
        match error {
            LoginError::Forbidden(_) => {
                anyhow!("{error}. The CA of plane {plane} is for the admins of {home}")
            }
            LoginError::NotFound(_) => {
                anyhow!(
                    "{error}. Is plane {plane} the one that you mean? `borough check` shows what it lacks"
                )
            }
            other => other.into(),
        }
    }
}
