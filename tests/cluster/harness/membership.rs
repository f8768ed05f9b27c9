//! What the admins of a plane and of another namespace do to join the two.

use anyhow::ensure;
use borough_config::Epoch;
use serde_json::Value;

use super::{
    command::Command,
    tenant::{Tenant, items, text},
    wait::eventually,
};

impl Tenant {
    #[track_caller]
    pub fn offer(&self, candidate: &Tenant) -> String {
        self.admin.borough("offer").arg(&candidate.namespace).succeeds()
    }

    pub fn enroll(&self) -> Command {
        self.admin.borough(&format!("enroll -n {} --plane {}", self.namespace, self.plane()))
    }

    #[track_caller]
    pub fn consent(&self) -> String {
        self.enroll().succeeds()
    }

    /// Both sides agree, and the candidates become members.
    #[track_caller]
    pub fn admit(&self, candidates: &[&Tenant]) {
        for candidate in candidates {
            candidate.admin.apply(candidate.consent());
            self.admin.apply(self.offer(candidate));
        }
        candidates.iter().for_each(|candidate| candidate.await_check());
    }

    /// The candidate's row of `members`, or null.
    pub fn row_of(&self, candidate: &Tenant) -> anyhow::Result<Value> {
        let listed: Value =
            serde_json::from_str(&self.admin.borough("members -o json").attempt()?)?;
        let mut rows = items(&listed["members"]).iter();
        Ok(rows.find(|row| row["namespace"] == candidate.namespace).cloned().unwrap_or_default())
    }

    /// Waits until `members` shows the candidate in this state, and returns its row.
    #[track_caller]
    pub fn await_state(&self, candidate: &Tenant, state: &str) -> Value {
        eventually(&format!("{} is listed as {state}", candidate.namespace), || {
            let row = self.row_of(candidate)?;
            ensure!(row["state"] == state, "its row is {row}");
            Ok(row)
        })
    }

    /// What this namespace's plane has stored.
    #[track_caller]
    pub fn stored_state(&self) -> Value {
        let stored = self.admin.get(&format!("configmap {}", self.object("state")));
        serde_json::from_str(text(&stored["data"]["state.json"])).unwrap()
    }

    /// What this namespace's plane puts in the certificates of `member`.
    #[track_caller]
    pub fn epoch_of(&self, member: &Tenant) -> Option<Epoch> {
        self.stored_state()["offers"][&member.namespace]["epoch"].as_str()?.parse().ok()
    }

    /// Whether the plane has written to this namespace's trust ConfigMap.
    #[track_caller]
    pub fn has_roots(&self) -> bool {
        !self.admin.get(&format!("configmap {}", self.object("trust")))["data"].is_null()
    }
}
