//! Many planes in many clusters, each asked with the caller's own login there.
//!
//! Nothing is central: the answers are merged here, and logins are held in memory only.

mod ask;
mod findings;
mod logins;
mod metrics;
mod report;
mod summary;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use borough_config::{Namespace, PlaneRef, Right};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::timeout};

use self::logins::Logins;
pub use self::{
    findings::Finding,
    metrics::Metrics,
    report::{Report, Snapshot, Status},
    summary::Summary,
};
use crate::{Client, Login, LoginError};

/// This is longer than a request to Kubernetes may take, so that a slow request fails with its own error.
pub const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(15);
/// A list to start from.
pub const SAMPLE_LIST: &str = "apiVersion: borough.mesh/v1
kind: Fleet
spec:
  planes:
  - {context: prod-eu, plane: team-a/main}
  - {context: prod-us, plane: team-a/main}";

const AT_ONCE: usize = 32;
/// With this limit, a cluster whose planes all hang cannot take the permits of the others.
const AT_ONCE_IN_A_CONTEXT: usize = 8;

/// One plane of the list.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Entry {
    /// Names a login, and with it a cluster.
    pub context: String,
    pub plane: PlaneRef,
    /// A member that the caller may stat, through which the plane is reached.
    pub namespace: Namespace,
    /// `HOST:PORT` of the plane's API, in place of a port-forward.
    pub address: Option<String>,
}

/// Where the list and the logins come from.
pub trait FleetSource: Send + Sync + 'static {
    /// Where the list is, or is looked for.
    fn location(&self) -> String;

    /// The list as it is now.
    fn entries(&self) -> Result<Vec<Entry>, String>;

    /// May block, as a login plugin does. It runs on a thread of its own, with the runtime entered.
    fn login(&self, context: &str) -> Result<Arc<dyn Login>, String>;
}

#[derive(Debug, Clone, Copy)]
pub struct SurveyOptions {
    /// How far back the traffic goes. `None` leaves it to each plane.
    pub window: Option<prost_types::Duration>,
    /// How long each context has to log in, and then each plane to answer. Time in the queue does
    /// not count.
    pub time_limit: Duration,
}

pub struct Fleet {
    logins: Logins,
    permits: Semaphore,
}

impl Fleet {
    pub fn new(source: impl FleetSource) -> Self {
        Self { logins: Logins::new(Arc::new(source)), permits: Semaphore::new(AT_ONCE) }
    }

    pub fn source(&self) -> &dyn FleetSource {
        self.logins.source()
    }

    /// A report for each entry, in their order.
    pub async fn survey(&self, entries: &[Entry], options: SurveyOptions) -> Vec<Report> {
        let reports = Mutex::new(BTreeMap::new());
        self.ask_each(entries, options, &|index, report| {
            reports.lock().insert(index, report);
        })
        .await;
        reports.into_inner().into_values().collect()
    }

    /// Hands over each entry's index and report, as soon as that is known.
    pub async fn ask_each(
        &self,
        entries: &[Entry],
        options: SurveyOptions,
        on_report: OnReport<'_>,
    ) {
        let mut by_context = BTreeMap::<&str, Vec<_>>::new();
        for (index, entry) in entries.iter().enumerate() {
            by_context.entry(&entry.context).or_default().push((index, entry));
        }
        let mut asking = Vec::new();
        for entries in by_context.values() {
            asking.push(self.ask_context(entries, options, on_report));
        }
        join_all(asking).await;
    }

    /// A client of one plane, with its context's login.
    pub async fn client(&self, entry: &Entry) -> Result<Client, String> {
        let login = timeout(DEFAULT_TIME_LIMIT, self.logins.get(&entry.context)).await;
        Ok(entry.client(login.map_err(|_| login_is_late(DEFAULT_TIME_LIMIT))??))
    }

    async fn ask_context(
        &self,
        entries: &[(usize, &Entry)],
        options: SurveyOptions,
        on_report: OnReport<'_>,
    ) {
        let Some(&(_, first)) = entries.first() else { return };
        let login = match self.reach_cluster(first, options.time_limit).await {
            Ok(login) => login,
            Err(cause) => {
                self.logins.invalidate(&first.context);
                for &(index, entry) in entries {
                    on_report(index, Report::of_lost_context(entry, &cause));
                }
                return;
            }
        };
        let context_permits = &Semaphore::new(AT_ONCE_IN_A_CONTEXT);
        let login = &login;
        let mut asking = Vec::new();
        for &(index, entry) in entries {
            asking.push(async move {
                let _permits = (context_permits.acquire().await, self.permits.acquire().await);
                on_report(index, ask::plane(entry, entry.client(login.clone()), options).await);
            });
        }
        join_all(asking).await;
    }

    /// A cluster that is gone costs one time limit, however many of its planes are listed.
    async fn reach_cluster(
        &self,
        first: &Entry,
        limit: Duration,
    ) -> Result<Arc<dyn Login>, String> {
        let _permit = self.permits.acquire().await;
        let mut late = login_is_late(limit);
        let reaching = async {
            let login = self.logins.get(&first.context).await?;
            late = format!("the cluster did not answer within {limit:?}");
            if login.user().await.is_some() {
                return Ok(login);
            }
            // A cluster may refuse to tell callers their names. Minting a ticket tells that from an outage.
            match login.ticket(&first.plane, &first.namespace, Right::Stat).await {
                Err(LoginError::Failed { cause, .. }) => {
                    Err(format!("cannot ask the cluster: {cause}"))
                }
                _ => Ok(login),
            }
        };
        let reached = timeout(limit, reaching).await;
        reached.unwrap_or(Err(late))
    }
}

type OnReport<'a> = &'a (dyn Fn(usize, Report) + Sync);

impl Entry {
    /// Reached through the plane's own namespace, by port-forward.
    pub fn new(context: &str, plane: PlaneRef) -> Self {
        Self { context: context.into(), namespace: plane.namespace.clone(), plane, address: None }
    }

    fn client(&self, login: Arc<dyn Login>) -> Client {
        let client = Client::new(login, self.plane.clone(), self.namespace.clone());
        match &self.address {
            Some(address) => client.with_address(address),
            None => client,
        }
    }

    /// The command that has all the details, and the remedies.
    fn check_command(&self, namespace: &Namespace) -> String {
        let context = borough_config::shell_word(&self.context);
        let plane = &self.plane;
        let address = self
            .address
            .as_ref()
            .map(|address| format!(" --address {}", borough_config::shell_word(address)));
        let address = address.unwrap_or_default();
        format!("borough check --context {context} -n {namespace} --plane {plane}{address}")
    }
}

fn login_is_late(limit: Duration) -> String {
    format!("the login did not finish within {limit:?}; its plugin may be waiting for you")
}
