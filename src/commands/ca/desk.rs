//! Gives orders to a plane's CA and reads its report, all through Kubernetes: the plane's own API
//! is of no use when its CA has failed.

use std::{
    collections::BTreeSet,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, anyhow, bail};
use borough_api::LoginError;
use borough_cluster::{CaAdmin, Store, kubernetes::KubeAdmin};
use borough_config::{Namespace, PlaneRef, document::Document};
use borough_demo::ADMIN;
use borough_pki::ca::{AdminCommand, Party, Report, Summary};
use tokio::time::Instant;

use crate::{
    commands::DemoDir,
    output::{self, Format, ca::PodNames},
    scope::{Scope, demo_scope},
};

const POLL_INTERVAL: Duration = Duration::from_millis(400);
const QUIET_TIME: Duration = Duration::from_secs(5);
const ANSWER_TIME_LIMIT: Duration = Duration::from_secs(60);

pub(super) struct Desk {
    pub(super) admin: Box<dyn CaAdmin>,
    pub(super) plane: PlaneRef,
    /// Where a pod or an account that the command names is.
    pub(super) namespace: Namespace,
    pub(super) format: Option<Format>,
}

impl Desk {
    pub(super) async fn open(scope: &Scope, is_demo: bool) -> Result<Self> {
        let (admin, namespace, plane) = if is_demo {
            let (namespace, plane) = demo_scope(scope, ADMIN);
            (DemoDir::locate()?.running_cluster()?.ca_admin(plane.clone()), namespace, plane)
        } else {
            let (login, namespace, plane) = scope.online_at_home().await?;
            (Box::new(KubeAdmin::new(&login, plane.clone())) as _, namespace, plane)
        };
        Ok(Self { admin, plane, namespace, format: scope.output })
    }

    pub(super) async fn report(&self) -> Result<Report> {
        self.report_if_any().await?.with_context(|| {
            format!("plane {} has not started yet; see `borough check`", self.plane)
        })
    }

    pub(super) async fn report_if_any(&self) -> Result<Option<Report>> {
        let stored =
            self.admin.read_store(Store::CaReport).await.map_err(|error| self.explain(error))?;
        let unreadable = "the plane's report cannot be read; use the CLI of its release";
        stored.map(|stored| Report::from_bytes(&stored).context(unreadable)).transpose()
    }

    /// Returns the order's ID.
    pub(super) async fn submit(&self, order: &AdminCommand) -> Result<String> {
        let id = format!(
            "{:015}-{:08x}",
            SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis(),
            fastrand::u32(..)
        );
        let mut submitted = self.admin.submit(&id, &order.to_bytes()).await;
        if order.is_repair() && matches!(submitted, Err(LoginError::NotFound(_))) {
            self.admin
                .create(&borough_manifest::ca_secret(&self.plane))
                .await
                .map_err(|error| self.explain(error))?;
            submitted = self.admin.submit(&id, &order.to_bytes()).await;
        }
        submitted.map_err(|error| self.explain(error))?;
        Ok(id)
    }

    /// Returns the first report after the plane has carried it out.
    pub(super) async fn order(&self, order: &AdminCommand) -> Result<Report> {
        // So that a mistaken namespace gets no Secret.
        self.report_if_any().await?;
        let (id, deadline) = (self.submit(order).await?, Instant::now() + ANSWER_TIME_LIMIT);
        let is_meant_to_run = self.admin.is_meant_to_run().await.unwrap_or(true);
        while is_meant_to_run && Instant::now() < deadline {
            tokio::time::sleep(POLL_INTERVAL).await;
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

    /// Says what the plane waits for until `is_done`. With no limit it does not wait.
    pub(super) async fn follow(
        &self,
        mut report: Report,
        limit: Option<Duration>,
        is_done: impl Fn(&Summary) -> bool,
    ) -> Result<Report> {
        let (started, mut said) = (Instant::now(), None::<(Summary, Instant)>);
        while let Some((ca, limit)) = report.ca.as_ref().filter(|ca| !is_done(ca)).zip(limit) {
            let is_news = said.as_ref().is_none_or(|(before, at)| {
                before.rotation != ca.rotation
                    || (before.behind != ca.behind && at.elapsed() > QUIET_TIME)
            });
            if is_news {
                output::note(&output::ca::progress(ca, &self.pod_names(ca).await));
                said = Some((ca.clone(), Instant::now()));
            }
            if started.elapsed() > limit {
                bail!(
                    "not done after {}, and it goes on by itself. {}\nTo stop waiting for them: {}",
                    humantime::format_duration(limit),
                    output::ca::progress(ca, &self.pod_names(ca).await),
                    self.plane.ca_command("rotate --force")
                );
            }
            tokio::time::sleep(POLL_INTERVAL).await;
            report = self.report().await?;
        }
        Ok(report)
    }

    pub(super) async fn show(&self, report: &Report) -> Result<()> {
        if SystemTime::now() > report.observed + 2 * Report::REFRESH {
            let observed = humantime::format_rfc3339_seconds(report.observed);
            output::note(&format!(
                "warning: this is as of {observed}, so the plane may be down; see `borough check`"
            ));
        }
        let names = match &report.ca {
            Some(ca) => self.pod_names(ca).await,
            None => PodNames::new(),
        };
        output::report(self.format, output::ca::json(&self.plane, report, &names), || {
            output::ca::text(report, &names)
        })
    }

    /// The plane gives only identities. A name is shown to a caller who may list those pods.
    pub(super) async fn pod_names(&self, ca: &Summary) -> PodNames {
        let namespaces = ca.behind.iter().filter_map(|it| match &it.party {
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

    pub(super) async fn peers(&self) -> Result<Vec<String>> {
        let documents = self.documents().await?;
        let peers = documents.iter().filter(|it| matches!(it, Document::Federation(_)));
        Ok(peers.map(|it| it.name().to_owned()).collect())
    }

    pub(super) fn explain(&self, error: LoginError) -> anyhow::Error {
        let (plane, home) = (&self.plane, &self.plane.namespace);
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
