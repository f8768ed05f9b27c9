//! Decides which of a member's Tracing documents are in force.
//!
//! Their last valid versions have a key of their own in the ConfigMap of the member's Policies. A release
//! that knows no such documents leaves that key alone.

#[cfg(test)]
mod tests;

use borough_cluster::MemberStore;
use borough_config::document::{Document, Flaw, Kind, TracingSpec};
use serde::{Deserialize, Serialize};

use crate::{
    directory::{AdmittedTracing, Tracings},
    documents::{
        AdmissionResult, Contents, Documents, LastValidStore, Records, Rules, Source, Spec,
        adopt_records,
        controller::{SizeBudget, StoredKind},
        merge_records,
    },
};

const MAX_TRACINGS: usize = 20;
/// The most that all valid Tracings of a namespace may take as JSON. They share a ConfigMap's 1 MiB
/// with its other documents.
const MAX_BYTES: usize = 24 << 10;

type TracingRecord = Spec<TracingSpec>;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredTracings {
    tracings: Records<TracingRecord>,
}

#[derive(Default)]
struct TracingRules {
    budget: SizeBudget,
}

impl StoredKind for StoredTracings {
    const KIND: Kind = Kind::Tracing;
    const STORE: MemberStore = MemberStore::Tracings;
    const JOB: &'static str = "tracings";
    type Admitted = AdmittedTracing;

    fn admit(documents: &Documents, store: &LastValidStore<Self>) -> Tracings {
        store.adopt(documents);
        let admission = documents.admit(TracingRules::default(), &store.current().tracings);
        store.change(|stored| stored.tracings = admission.records);
        let tracings = admission.documents.iter().map(|document| AdmittedTracing {
            name: document.source.reference.name.clone(),
            in_force: document.in_force().map(|Spec(spec)| spec.clone()),
            admission: document.result(),
        });
        tracings.collect()
    }

    fn admission(tracing: &AdmittedTracing) -> &AdmissionResult {
        &tracing.admission
    }
}

impl Rules for TracingRules {
    const KIND: Kind = Kind::Tracing;
    type Record = TracingRecord;

    /// The member can write its stored records.
    fn keeps(&self, Spec(spec): &TracingRecord) -> bool {
        spec.check().is_ok()
    }

    fn accept(
        &mut self,
        source: &Source,
        last_valid: Option<&TracingRecord>,
        records: &Records<TracingRecord>,
    ) -> Result<TracingRecord, Flaw> {
        let Document::Tracing(tracing) = source.parse()? else { return Err(source.wrong_kind()) };
        if last_valid.is_none() && records.len() >= MAX_TRACINGS {
            return Err(Flaw::new(&[], format!("a namespace can have {MAX_TRACINGS} Tracings")));
        }
        let record = Spec(tracing.spec.clone());
        if !self.budget.try_take(MAX_BYTES, &record, last_valid, records) {
            let limit = MAX_BYTES >> 10;
            let problem = format!("the Tracings of a namespace may have {limit} KiB in all");
            return Err(Flaw::new(&[], problem));
        }
        Ok(record)
    }
}

impl Contents for StoredTracings {
    const VERSION: u32 = 1;
    const IS_STORED_WHEN_EMPTY: bool = false;

    fn merge(&mut self, before: &Self, stored: &Self) {
        merge_records(&mut self.tracings, &before.tracings, &stored.tracings);
    }

    fn adopt(&mut self, stored: &Self, exists: &dyn Fn(&str) -> bool) {
        adopt_records(&mut self.tracings, &stored.tracings, exists);
    }
}
