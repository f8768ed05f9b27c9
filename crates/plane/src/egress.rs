//! Decides which of a member's Egress documents are in force.
//!
//! Their last valid versions have a key of their own in the member's ConfigMap. A release that has no
//! Egress neither reads nor writes that key.

#[cfg(test)]
mod tests;

use borough_cluster::MemberStore;
use borough_config::{
    document::{Document, EgressSpec, Flaw, Kind},
    egress::{EgressInForce, MAX_NAMESPACE_BYTES},
};
use serde::{Deserialize, Serialize};

use crate::{
    directory::{AdmittedEgress, EgressDocuments},
    documents::{
        AdmissionResult, Contents, Documents, LastValidStore, Records, Rules, Source, Spec,
        adopt_records,
        controller::{SizeBudget, StoredKind},
        merge_records,
    },
};

type EgressRecord = Spec<EgressSpec>;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredEgress {
    egress: Records<EgressRecord>,
}

#[derive(Default)]
struct EgressRules {
    budget: SizeBudget,
}

impl StoredKind for StoredEgress {
    const KIND: Kind = Kind::Egress;
    const STORE: MemberStore = MemberStore::Egress;
    const JOB: &'static str = "egress";
    type Admitted = AdmittedEgress;

    fn admit(documents: &Documents, store: &LastValidStore<Self>) -> EgressDocuments {
        store.adopt(documents);
        let admission = documents.admit(EgressRules::default(), &store.current().egress);
        store.change(|stored| stored.egress = admission.records);
        let admitted = admission.documents.iter().map(|document| {
            let name = document.source.reference.name.clone();
            let in_force = match document.in_force() {
                Some(Spec(spec)) => EgressInForce { name, spec: spec.clone(), is_broken: false },
                None => {
                    let text = document.source.config_map.document.as_deref();
                    EgressInForce::broken(name, borough_manifest::target_of_broken(text))
                }
            };
            AdmittedEgress { in_force, admission: document.result() }
        });
        admitted.collect()
    }

    fn admission(egress: &AdmittedEgress) -> &AdmissionResult {
        &egress.admission
    }
}

impl Rules for EgressRules {
    const KIND: Kind = Kind::Egress;
    type Record = EgressRecord;

    fn accept(
        &mut self,
        source: &Source,
        last_valid: Option<&EgressRecord>,
        records: &Records<EgressRecord>,
    ) -> Result<EgressRecord, Flaw> {
        let Document::Egress(egress) = source.parse()? else { return Err(source.wrong_kind()) };
        let record = Spec(egress.spec.clone());
        if !self.budget.try_take(MAX_NAMESPACE_BYTES, &record, last_valid, records) {
            let limit = MAX_NAMESPACE_BYTES >> 10;
            let problem =
                format!("the Egress documents of a namespace may have {limit} KiB in all");
            return Err(Flaw::new(&[], problem));
        }
        Ok(record)
    }
}

impl Contents for StoredEgress {
    const VERSION: u32 = 1;
    const IS_STORED_WHEN_EMPTY: bool = false;

    fn merge(&mut self, before: &Self, stored: &Self) {
        merge_records(&mut self.egress, &before.egress, &stored.egress);
    }

    fn adopt(&mut self, stored: &Self, exists: &dyn Fn(&str) -> bool) {
        adopt_records(&mut self.egress, &stored.egress, exists);
    }
}
