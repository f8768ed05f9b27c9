//! The fleet is asked in rounds that outlast a request, so that a page never waits for its slowest
//! plane. No round starts unless a page is fetched.

use std::{collections::HashMap, sync::Arc, time::Duration};

use borough_api::{
    Client,
    fleet::{DEFAULT_TIME_LIMIT, Entry, Fleet, FleetSource, Report, SurveyOptions},
};
use http::StatusCode;
use parking_lot::Mutex;
use ring::digest::{SHA256, digest};
use tokio::{
    sync::watch,
    task::AbortHandle,
    time::{Instant, timeout},
};

use crate::{problem::Problem, query::Window};

/// Starts the folder that holds the pages of one listed plane.
pub const PLANE_FOLDER: &str = "plane-";

/// How long a page waits for a round, before it shows what has come.
const PATIENCE: Duration = Duration::from_secs(2);
/// Time for a page that showed part of a round to fetch the rest.
const FRESH_FOR: Duration = Duration::from_secs(5);
/// Up to this age, a round's answers stand in while the next is under way.
const STANDS_IN_FOR: Duration = Duration::from_secs(120);
/// A new client takes up a login that was made anew.
const CLIENT_LIFETIME: Duration = Duration::from_secs(60);

pub struct Rounds {
    fleet: Arc<Fleet>,
    /// The latest round for each window, by the window's name.
    latest: Mutex<HashMap<&'static str, Round>>,
    /// The clients of the planes whose own pages are open.
    clients: Mutex<HashMap<Entry, (Instant, Client)>>,
}

/// A round, as far as it has come.
#[derive(Clone)]
pub struct Progress {
    pub rows: Vec<(Entry, Option<Report>)>,
    pub ended: Option<Instant>,
}

struct Round {
    progress: watch::Receiver<Progress>,
    task: AbortHandle,
}

impl Rounds {
    pub fn new(fleet: Fleet) -> Self {
        Self { fleet: Arc::new(fleet), latest: Mutex::default(), clients: Mutex::default() }
    }

    pub fn source(&self) -> &dyn FleetSource {
        self.fleet.source()
    }

    pub async fn progress(&self, window: Window) -> Result<Progress, Problem> {
        let mut progress = self.join_or_start(self.entries()?, window);
        let _ = timeout(PATIENCE, progress.wait_for(|progress| progress.ended.is_some())).await;
        Ok(progress.borrow().clone())
    }

    /// The plane whose pages are in `folder`. An address can name no plane that the list lacks.
    pub async fn open(&self, folder: &str) -> Result<(Entry, Client), Problem> {
        let entry = self.entries()?.into_iter().find(|entry| folder_of(entry) == folder);
        let entry = entry.ok_or_else(|| {
            let advice = "Go back to the fleet's page, which has those that are.";
            Problem::new(StatusCode::NOT_FOUND, "This plane is not in the list", advice)
        })?;
        let held = {
            let mut clients = self.clients.lock();
            clients.retain(|_, (since, _)| since.elapsed() < CLIENT_LIFETIME);
            clients.get(&entry).map(|(_, client)| client.clone())
        };
        if let Some(client) = held {
            return Ok((entry, client));
        }
        let client = self.fleet.client(&entry).await.map_err(|cause| {
            Problem::new(StatusCode::BAD_GATEWAY, "This plane's login does not work", cause)
        })?;
        self.clients.lock().insert(entry.clone(), (Instant::now(), client.clone()));
        Ok((entry, client))
    }

    fn entries(&self) -> Result<Vec<Entry>, Problem> {
        self.source().entries().map_err(|error| {
            let advice = format!("Mend it, and this page follows. The error is: {error}");
            Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "The list cannot be read", advice)
        })
    }

    fn join_or_start(&self, entries: Vec<Entry>, window: Window) -> watch::Receiver<Progress> {
        let mut latest = self.latest.lock();
        let mut earlier = HashMap::new();
        if let Some(round) = latest.get(window.name) {
            let Progress { rows, ended } = &*round.progress.borrow();
            let age = ended.map(|at| at.elapsed()).unwrap_or_default();
            if age < FRESH_FOR && rows.iter().map(|(entry, _)| entry).eq(&entries) {
                return round.progress.clone();
            }
            if age < STANDS_IN_FOR {
                earlier.extend(rows.iter().cloned());
            }
        }
        let rows =
            entries.iter().map(|entry| (entry.clone(), earlier.remove(entry).flatten())).collect();
        let (news, progress) = watch::channel(Progress { rows, ended: None });
        let options = SurveyOptions { window: window.message(), time_limit: DEFAULT_TIME_LIMIT };
        let fleet = self.fleet.clone();
        let task = tokio::spawn(async move {
            let on_report = |index: usize, report| {
                news.send_modify(|progress| progress.rows[index].1 = Some(report))
            };
            fleet.ask_each(&entries, options, &on_report).await;
            news.send_modify(|progress| progress.ended = Some(Instant::now()));
        });
        latest.insert(window.name, Round { progress: progress.clone(), task: task.abort_handle() });
        progress
    }
}

impl Drop for Round {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// The folder of a plane's pages, which stays the same when the list is reordered.
pub fn folder_of(entry: &Entry) -> String {
    let name = digest(&SHA256, format!("{} {}", entry.plane, entry.context).as_bytes());
    format!("{PLANE_FOLDER}{}", data_encoding::HEXLOWER.encode(&name.as_ref()[..8]))
}
