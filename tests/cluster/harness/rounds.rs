//! Follows a pod that tries the same things again and again, as `repeat.sh` and `probe.py` do.

use anyhow::ensure;
use serde_json::json;

use super::{app::App, tenant::Tenant, wait::eventually};

pub struct Rounds<'a> {
    tenant: &'a Tenant,
    app: String,
    /// The program's arguments: one for each thing that it tries.
    tasks: Vec<String>,
}

/// For each task, what each of its tries gave.
pub type Outcomes = Vec<Vec<String>>;

impl<'a> Rounds<'a> {
    #[track_caller]
    pub fn start(tenant: &'a Tenant, app: App, tasks: Vec<String>) -> Self {
        let name = app.name.clone();
        tenant.deploy(&[app.container("args", json!(tasks))]);
        Self { tenant, app: name, tasks }
    }

    /// Waits until each task has had a try that began after this call, and its latest passes.
    /// `passes` is given the task's place and the outcome.
    #[track_caller]
    pub fn await_each(&self, what: &str, passes: impl Fn(usize, &str) -> bool) {
        let before = self.outcomes();
        eventually(what, || {
            let mut behind = Vec::new();
            for (place, outcomes) in self.outcomes_since(&before).iter().enumerate() {
                // The first may have been under way already.
                if outcomes.len() < 2 || !passes(place, &outcomes[outcomes.len() - 1]) {
                    behind.push(format!("{} gave {:?}", self.tasks[place], outcomes.last()));
                }
            }
            ensure!(behind.is_empty(), "{behind:#?}");
            Ok(())
        });
    }

    /// Each task has been tried since `before`, and every try has passed.
    #[track_caller]
    pub fn assert_all_since(&self, before: &Outcomes, passes: impl Fn(&str) -> bool) {
        for (task, outcomes) in self.tasks.iter().zip(self.outcomes_since(before)) {
            let wrong: Vec<_> = outcomes.iter().filter(|outcome| !passes(outcome)).collect();
            assert!(!outcomes.is_empty(), "{task} was not tried");
            assert!(wrong.is_empty(), "{task} gave {wrong:?} in {} tries", outcomes.len());
        }
    }

    #[track_caller]
    pub fn outcomes(&self) -> Outcomes {
        let log = self.tenant.log(&self.app, "app").unwrap();
        let mut outcomes = vec![Vec::new(); self.tasks.len()];
        for (place, outcome) in log.lines().filter_map(|line| line.split_once(' ')) {
            // The shell and the launcher may log too.
            if let Ok(place) = place.parse::<usize>() {
                outcomes[place].push(outcome.trim().to_owned());
            }
        }
        outcomes
    }

    fn outcomes_since(&self, before: &Outcomes) -> Outcomes {
        let pairs = self.outcomes().into_iter().zip(before);
        pairs.map(|(mut all, before)| all.split_off(before.len())).collect()
    }
}
