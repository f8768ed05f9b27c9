//! Counts that only grow, by workload, for Prometheus. A rollout adds no series and resets none.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use borough_api::v1::{Direction, Resource};
use borough_cluster::model::Workload;
use borough_config::{Namespace, ServiceKey};

use super::{
    series::{MAX_WINDOW, Tally},
    store::Key,
};
use crate::directory::Directory;

/// Past this, a workload's figures still count, under no peer and no Service.
pub(super) const MAX_FLOWS_PER_NAMESPACE: usize = 1000;

#[derive(Default)]
pub(super) struct Totals(HashMap<Namespace, HashMap<Flow, Total>>);

/// One workload's calls to or from one far end.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Flow {
    pub(super) workload: Workload,
    pub(super) direction: Direction,
    pub(super) far_end: Option<Resource>,
    /// `None` when no far end is known.
    pub(super) is_mtls: Option<bool>,
    pub(super) service: String,
}

#[derive(Default)]
struct Total {
    tally: Tally,
    last_active: Duration,
}

impl Totals {
    pub(super) fn add(&mut self, namespace: &Namespace, flow: Flow, tally: &Tally, now: Duration) {
        let flows = self.0.entry(namespace.clone()).or_default();
        let has_room = flows.len() < MAX_FLOWS_PER_NAMESPACE || flows.contains_key(&flow);
        let total = flows.entry(if has_room { flow } else { flow.lumped() }).or_default();
        total.tally.add(tally);
        total.last_active = now;
    }

    /// `open` has the connections that are open now.
    pub(super) fn read(
        &self,
        namespace: &Namespace,
        open: impl Iterator<Item = (Flow, u64)>,
    ) -> HashMap<Flow, Tally> {
        let flows = self.0.get(namespace).into_iter().flatten();
        let mut tallies: HashMap<_, _> =
            flows.map(|(flow, total)| (flow.clone(), total.tally.clone())).collect();
        for (flow, count) in open {
            let is_known = tallies.contains_key(&flow) || tallies.len() < MAX_FLOWS_PER_NAMESPACE;
            let tcp =
                &mut tallies.entry(if is_known { flow } else { flow.lumped() }).or_default().tcp;
            tcp.open = tcp.open.saturating_add(count);
        }
        tallies
    }

    /// Drops the flows that have been idle for an hour, or have a workload with no pod at either end.
    pub(super) fn tidy(&mut self, directory: &Directory, now: Duration) {
        self.0.retain(|namespace, flows| {
            let workloads = directory.pods_in(namespace).map(|entry| &entry.pod.workload);
            let workloads: HashSet<_> = workloads.map(|it| (&*it.kind, &*it.name)).collect();
            let is_gone = |end: &Resource| {
                end.namespace == namespace.as_str()
                    && end.peer.is_empty()
                    && end.kind != "Service"
                    && !workloads.contains(&(&end.kind, &end.name))
            };
            flows.retain(|flow, total| {
                now.saturating_sub(total.last_active) < MAX_WINDOW
                    && workloads.contains(&(&flow.workload.kind, &flow.workload.name))
                    && !flow.far_end.as_ref().is_some_and(is_gone)
            });
            !flows.is_empty()
        });
    }
}

impl Flow {
    pub(super) fn new(workload: &Workload, key: &Key) -> Self {
        let is_name = |part: &str| part.parse::<Namespace>().is_ok();
        let is_service = ServiceKey::split(&key.service).is_some_and(|it| {
            is_name(it.namespace) && is_name(it.name) && it.peer.is_none_or(is_name)
        });
        Self {
            workload: workload.clone(),
            direction: key.direction,
            far_end: key.peer.workload_resource(),
            is_mtls: (key.peer.namespace.is_some() || key.peer.place.is_some())
                .then(|| key.peer.identity.is_some()),
            service: if is_service { key.service.clone() } else { String::new() },
        }
    }

    fn lumped(self) -> Self {
        Self { far_end: None, is_mtls: None, service: String::new(), ..self }
    }
}
