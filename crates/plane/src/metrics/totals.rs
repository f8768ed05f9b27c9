//! Counts that only grow, by workload, for Prometheus. A rollout adds no series and resets none.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use borough_api::v1::{Direction, Resource};
use borough_cluster::model::Workload;
use borough_config::{Namespace, ServiceKey};

use super::{
    key::Key,
    series::{Counters, MAX_WINDOW},
};
use crate::directory::Directory;

/// Past this limit, a workload's calls are still counted, but under no peer and no Service.
pub(crate) const MAX_FLOWS_PER_NAMESPACE: usize = 1000;

#[derive(Default)]
pub(crate) struct Totals(HashMap<Namespace, HashMap<Flow, Total>>);

/// One workload's calls to or from one far end.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Flow {
    pub(crate) workload: Workload,
    pub(crate) direction: Direction,
    pub(crate) far_end: Option<Resource>,
    /// `None` when no far end is known.
    pub(crate) is_mtls: Option<bool>,
    pub(crate) service: String,
}

#[derive(Default)]
struct Total {
    counters: Counters,
    last_active: Duration,
}

impl Totals {
    pub(crate) fn add(
        &mut self,
        namespace: &Namespace,
        flow: Flow,
        counters: &Counters,
        now: Duration,
    ) {
        let flows = self.0.entry(namespace.clone()).or_default();
        let has_room = flows.len() < MAX_FLOWS_PER_NAMESPACE || flows.contains_key(&flow);
        let total = flows.entry(if has_room { flow } else { flow.into_overflow() }).or_default();
        total.counters.add(counters);
        total.last_active = now;
    }

    /// Returns the counters of each flow. `open` gives the number of connections that are open now.
    pub(crate) fn read(
        &self,
        namespace: &Namespace,
        open: impl Iterator<Item = (Flow, u64)>,
    ) -> HashMap<Flow, Counters> {
        let flows = self.0.get(namespace).into_iter().flatten();
        let mut by_flow: HashMap<_, _> =
            flows.map(|(flow, total)| (flow.clone(), total.counters.clone())).collect();
        for (flow, count) in open {
            let is_known = by_flow.contains_key(&flow) || by_flow.len() < MAX_FLOWS_PER_NAMESPACE;
            let tcp = &mut by_flow
                .entry(if is_known { flow } else { flow.into_overflow() })
                .or_default()
                .tcp;
            tcp.open = tcp.open.saturating_add(count);
        }
        by_flow
    }

    /// Drops the flows that have been idle for an hour, or have a workload with no pod at either end.
    pub(crate) fn prune(&mut self, directory: &Directory, now: Duration) {
        self.0.retain(|namespace, flows| {
            let workloads = directory.pods_in(namespace).map(|entry| &entry.pod.workload);
            let workloads: HashSet<_> =
                workloads.map(|workload| (&*workload.kind, &*workload.name)).collect();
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
    pub(crate) fn new(workload: &Workload, key: &Key) -> Self {
        let is_name = |part: &str| part.parse::<Namespace>().is_ok();
        let is_service = ServiceKey::split(&key.service).is_some_and(|service| {
            is_name(service.namespace) && is_name(service.name) && service.peer.is_none_or(is_name)
        });
        Self {
            workload: workload.clone(),
            direction: key.direction,
            far_end: key.peer.workload_resource(),
            is_mtls: (key.peer.namespace.is_some() || key.peer.plaintext.is_some())
                .then(|| key.peer.identity.is_some()),
            service: if is_service { key.service.clone() } else { String::new() },
        }
    }

    fn into_overflow(self) -> Self {
        Self { far_end: None, is_mtls: None, service: String::new(), ..self }
    }
}
