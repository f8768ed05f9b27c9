//! Converts a member's totals to and from the messages in which one replica gives them to another.

use std::sync::Arc;

use borough_api::v1::{KeptFlow, KeptRoute, KeptSlot};
use borough_cluster::model::Workload;

use super::{
    series::Counters,
    totals::{Flow, FlowCounters},
};

pub(crate) fn to_message((flow, counters): (Flow, FlowCounters)) -> KeptFlow {
    let routes = counters.routes.into_iter().map(|(route, counters)| KeptRoute {
        route: Some(Arc::unwrap_or_clone(route)),
        counts: Some(counters.to_kept(0)),
    });
    KeptFlow {
        workload_kind: flow.workload.kind.to_string(),
        workload_name: flow.workload.name.to_string(),
        direction: flow.direction.into(),
        far_end: flow.far_end,
        is_mtls: flow.is_mtls,
        service: flow.service,
        counts: Some(counters.all.to_kept(0)),
        connections_open: counters.all.tcp.open,
        routes: routes.collect(),
    }
}

pub(crate) fn of_message(kept: KeptFlow) -> (Flow, FlowCounters) {
    let counters = |counts: Option<KeptSlot>| Counters::of_kept(&counts.unwrap_or_default());
    let flow = Flow {
        direction: kept.direction(),
        workload: Workload { kind: kept.workload_kind.into(), name: kept.workload_name.into() },
        far_end: kept.far_end,
        is_mtls: kept.is_mtls,
        service: kept.service,
    };
    let mut all = counters(kept.counts);
    all.tcp.open = kept.connections_open;
    let routes = kept.routes.into_iter();
    let routes =
        routes.map(|kept| (Arc::new(kept.route.unwrap_or_default()), counters(kept.counts)));
    (flow, FlowCounters { all, routes: routes.collect() })
}
