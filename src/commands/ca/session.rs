//! What every `ca` command works with, and how it shows the CA's report.

use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use borough_admin::ca::{CaClient, PodNames};
use borough_config::Namespace;
use borough_pki::ca::{Report, Summary};
use tokio::time::Instant;

use crate::output::{self, Format};

/// The list of those who are behind is printed again no more often than this.
const QUIET_TIME: Duration = Duration::from_secs(5);

pub(super) struct Session {
    pub(super) client: CaClient,
    /// Where a pod or an account that the command names is.
    pub(super) namespace: Namespace,
    pub(super) format: Option<Format>,
}

impl Session {
    /// Prints what the plane waits for, until `is_done`. With no limit it returns at once.
    pub(super) async fn follow(
        &self,
        mut report: Report,
        limit: Option<Duration>,
        is_done: impl Fn(&Summary) -> bool,
    ) -> Result<Report> {
        let started = Instant::now();
        let mut said = None::<(Summary, Instant)>;
        while let Some((ca, limit)) = report.ca.as_ref().filter(|ca| !is_done(ca)).zip(limit) {
            let is_news = said.as_ref().is_none_or(|(before, at)| {
                before.rotation != ca.rotation
                    || (before.behind != ca.behind && at.elapsed() > QUIET_TIME)
            });
            if is_news {
                output::note(&output::ca::progress(ca, &self.client.pod_names(ca).await));
                said = Some((ca.clone(), Instant::now()));
            }
            if started.elapsed() > limit {
                bail!(
                    "not done after {}, and it goes on by itself. {}\nTo stop waiting for them: {}",
                    humantime::format_duration(limit),
                    output::ca::progress(ca, &self.client.pod_names(ca).await),
                    self.client.plane().ca_command("rotate --force")
                );
            }
            tokio::time::sleep(CaClient::POLL_INTERVAL).await;
            report = self.client.report().await?;
        }
        Ok(report)
    }

    pub(super) async fn show(&self, report: &Report) -> Result<()> {
        warn_if_stale(report);
        let names = match &report.ca {
            Some(ca) => self.client.pod_names(ca).await,
            None => PodNames::new(),
        };
        output::report(self.format, output::ca::json(self.client.plane(), report, &names), || {
            output::ca::text(report, &names)
        })
    }
}

pub(super) fn warn_if_stale(report: &Report) {
    if SystemTime::now() > report.observed + 2 * Report::REFRESH {
        let observed = humantime::format_rfc3339_seconds(report.observed);
        output::note(&format!(
            "warning: this is as of {observed}, so the plane may be down; see `borough check`"
        ));
    }
}
