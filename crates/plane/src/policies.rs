//! Decides which of a member's Policies are in force.
//!
//! Their last valid versions are stored in that member, so that a restart opens nothing and no
//! member can use up another's room.

#[cfg(test)]
mod tests;

use borough_cluster::MemberStore;
use borough_config::{
    document::{Document, Flaw, Kind, PolicySpec},
    policy::InForce,
};
use serde::{Deserialize, Serialize};

use crate::{
    directory::{AdmittedPolicy, Policies},
    documents::{
        AdmissionResult, Contents, Documents, LastValidStore, Records, Rules, Source, Spec,
        adopt_records,
        controller::{SizeBudget, StoredKind},
        merge_records,
    },
};

/// The most that all valid Policies of a namespace may take as JSON. They share a ConfigMap's
/// 1 MiB with its routes.
const MAX_BYTES: usize = 512 << 10;

type PolicyRecord = Spec<PolicySpec>;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredPolicies {
    policies: Records<PolicyRecord>,
}

#[derive(Default)]
struct PolicyRules {
    budget: SizeBudget,
}

impl StoredKind for StoredPolicies {
    const KIND: Kind = Kind::Policy;
    const STORE: MemberStore = MemberStore::Policies;
    const JOB: &'static str = "policies";
    type Admitted = AdmittedPolicy;

    fn admit(documents: &Documents, store: &LastValidStore<Self>) -> Policies {
        admit(documents, store)
    }

    fn admission(policy: &AdmittedPolicy) -> &AdmissionResult {
        &policy.admission
    }
}

/// Returns one entry for each Policy, valid or not, and leaves the valid versions in `store`.
fn admit(documents: &Documents, store: &LastValidStore<StoredPolicies>) -> Policies {
    store.adopt(documents);
    let before = store.current().policies;
    let admission = documents.admit(PolicyRules::default(), &before);
    for id in before.keys().filter(|id| !admission.records.contains_key(*id)) {
        store.note_deleted(id);
    }
    store.change(|stored| stored.policies = admission.records);
    let policies = admission.documents.iter().map(|document| {
        let name = document.source.reference.name.clone();
        let namespace = documents.namespace.clone();
        let in_force = match document.in_force() {
            Some(Spec(spec)) => InForce { name, namespace, spec: spec.clone(), is_broken: false },
            None => {
                let text = document.source.config_map.document.as_deref();
                InForce::broken(name, namespace, borough_manifest::target_of_broken(text))
            }
        };
        AdmittedPolicy { json: in_force.to_json(), in_force, admission: document.result() }
    });
    policies.collect()
}

impl Rules for PolicyRules {
    const KIND: Kind = Kind::Policy;
    type Record = PolicyRecord;

    fn accept(
        &mut self,
        source: &Source,
        last_valid: Option<&PolicyRecord>,
        records: &Records<PolicyRecord>,
    ) -> Result<PolicyRecord, Flaw> {
        let Document::Policy(policy) = source.parse()? else { return Err(source.wrong_kind()) };
        let record = Spec(policy.spec.clone());
        if !self.budget.try_take(MAX_BYTES, &record, last_valid, records) {
            let limit = MAX_BYTES >> 10;
            let problem = format!("the Policies of a namespace may have {limit} KiB in all");
            return Err(Flaw::new(&[], problem));
        }
        Ok(record)
    }
}

impl Contents for StoredPolicies {
    /// Version 2 adds `rateLimit`.
    const VERSION: u32 = 2;
    /// A member with no Policy need not have the ConfigMap.
    const IS_STORED_WHEN_EMPTY: bool = false;

    fn least_version(&self) -> u32 {
        let mut rules = self.policies.values().flat_map(|Spec(spec)| &spec.allow);
        if rules.any(|rule| rule.rate_limit.is_some()) { 2 } else { 1 }
    }

    fn merge(&mut self, before: &Self, stored: &Self) {
        merge_records(&mut self.policies, &before.policies, &stored.policies);
    }

    fn adopt(&mut self, stored: &Self, exists: &dyn Fn(&str) -> bool) {
        adopt_records(&mut self.policies, &stored.policies, exists);
    }
}
