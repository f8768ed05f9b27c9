//! Who waits for whom, on a paused clock. `tests/loopback` has real planes.

use std::future::pending;

use borough_config::TrustRecord;
use tokio::time::Instant;

use super::*;
use crate::{LoginError, Token, channel::Transport};

const LIMIT: Duration = Duration::from_secs(10);

struct Clusters;

/// `gone` answers nothing, `refusing` refuses at once, and in any other all planes hang.
struct Cluster(String);

impl FleetSource for Clusters {
    fn location(&self) -> String {
        String::new()
    }

    fn entries(&self) -> Result<Vec<Entry>, String> {
        Ok(Vec::new())
    }

    fn login(&self, context: &str) -> Result<Arc<dyn Login>, String> {
        Ok(Arc::new(Cluster(context.to_owned())))
    }
}

#[async_trait::async_trait]
impl Login for Cluster {
    async fn user(&self) -> Option<String> {
        match self.0.as_str() {
            "gone" => pending().await,
            "refusing" => None,
            _ => Some("ann".into()),
        }
    }

    async fn trust_record(&self, _: &PlaneRef, _: &Namespace) -> Result<TrustRecord, LoginError> {
        pending().await
    }

    async fn ticket(&self, _: &PlaneRef, _: &Namespace, _: Right) -> Result<Token, LoginError> {
        match self.0.as_str() {
            "refusing" => Err(LoginError::Forbidden("mint".into())),
            _ => pending().await,
        }
    }

    async fn connect(&self, _: &PlaneRef, _: &Namespace) -> Result<Box<dyn Transport>, LoginError> {
        pending().await
    }
}

/// For so many planes in each context: the number of time limits after which each was reported.
async fn waits(contexts: &[(&str, usize)]) -> Vec<(u64, Status)> {
    let fleet = Fleet::new(Clusters);
    let mut entries = Vec::new();
    for (context, planes) in contexts {
        // The paused clock would not wait for the login's thread.
        assert!(fleet.logins.get(context).await.is_ok());
        entries.extend(vec![Entry::new(context, "a/main".parse().unwrap()); *planes]);
    }
    let start = Instant::now();
    let heard = Mutex::new(BTreeMap::new());
    let hear = |index, report: Report| {
        heard.lock().insert(index, (start.elapsed().as_secs() / LIMIT.as_secs(), report.status));
    };
    fleet.ask_each(&entries, SurveyOptions { window: None, time_limit: LIMIT }, &hear).await;
    heard.into_inner().into_values().collect()
}

#[tokio::test(start_paused = true)]
async fn a_cluster_that_is_gone_costs_one_time_limit_and_holds_up_no_other() {
    let waits = waits(&[("gone", 100), ("refusing", 1)]).await;
    assert_eq!(waits[..100], [(1, Status::Unreachable); 100]);
    assert_eq!(waits[100], (0, Status::Refused));
}

#[tokio::test(start_paused = true)]
async fn planes_that_hang_take_only_their_contexts_share_of_the_turns() {
    let waits = waits(&[("hanging", 100), ("refusing", 1)]).await;
    assert_eq!(waits.iter().filter(|(limits, _)| *limits == 1).count(), AT_ONCE_IN_A_CONTEXT);
    assert_eq!(waits[100], (0, Status::Refused));
}

#[tokio::test(start_paused = true)]
async fn a_plane_past_the_bound_waits_for_a_turn_and_then_has_its_whole_time() {
    let names = Vec::from_iter((0..=AT_ONCE).map(|number| format!("c{number}")));
    let mut waits = waits(&Vec::from_iter(names.iter().map(|name| (name.as_str(), 1)))).await;
    waits.sort();
    assert_eq!(waits[..AT_ONCE], [(1, Status::Unreachable); AT_ONCE]);
    assert_eq!(waits[AT_ONCE], (2, Status::Unreachable));
}
