//! What the proxy says of the calls that it does not capture.

use std::{collections::BTreeMap, sync::atomic::Ordering};

use borough_api::v1::{CaptureReport, Coverage, PortClash};
use borough_config::ServiceKey;

use super::{Capture, is_mesh_only};
use crate::ports::coverage;

/// Of each kind of name, so that the report fits one message.
const MAX_REPORTED: usize = 300;

impl Capture {
    /// The meshed Services whose calls go round the mesh, or may.
    pub(crate) fn report(&self) -> CaptureReport {
        let Some(view) = self.view.load_full() else { return CaptureReport::default() };
        let mut unrouted = view.unrouted_services(&self.outbound.balancers.destinations());
        unrouted.truncate(MAX_REPORTED);
        let state = self.state.lock();
        // One with no pod yet is captured too, but nothing calls it.
        let forwarded = state.forwarded.iter().filter_map(|name| view.catalog.entry(name));
        let stale = forwarded.filter(|entry| entry.flags().capture && entry.has_endpoints());

        let own = self.keyring.credential.load_full();
        let is_neighbour = |name: &str| {
            let here = own.as_ref().and_then(|own| own.holder().id.namespace());
            ServiceKey::split(name)
                .zip(here)
                .is_some_and(|(key, here)| key.peer.is_none() && key.namespace == here.as_str())
        };
        let holds_readiness = self.readiness.is_holding();
        let has_socket_balancer = self.has_socket_balancer.load(Ordering::Relaxed);
        let coverage = coverage::report(&self.config, &self.ports, &view.pod)
            .map(|coverage| Coverage { holds_readiness, has_socket_balancer, ..coverage });
        let lacks_launcher = !self.config.mode.takes_ports_over()
            || coverage.as_ref().is_some_and(|coverage| !coverage.unlaunched.is_empty());
        let mut held_clashes = BTreeMap::new();
        for (name, held) in &state.held {
            let first = held_clashes.entry(&*name.service).or_insert(None);
            *first = first.or(held.clash);
        }
        let captured = view.catalog.entries().filter(|entry| entry.flags().capture);
        let clashes = captured.filter_map(|entry| {
            let name = entry.key();
            let held_clash = held_clashes.get(name);
            // Few pods call their own Service, or most of those in other namespaces.
            let is_likely_called =
                || is_neighbour(name) && !view.pod.services.iter().any(|own| own == name);
            let port = if let Some(clash) = held_clash {
                (*clash)?
            } else if lacks_launcher && is_likely_called() {
                entry.spec().ports.into_iter().find(|port| self.is_reserved(*port, &view))?
            } else {
                return None;
            };
            Some(PortClash {
                service: name.to_string(),
                port,
                unreachable: is_mesh_only(&entry.decode()),
                looked_up: held_clash.is_some(),
            })
        });
        let withdrawn = state.book.imported().filter(|name| !view.catalog.contains(name));
        CaptureReport {
            clashes: clashes.take(MAX_REPORTED).collect(),
            stale_answers: stale.map(|entry| entry.key().to_owned()).take(MAX_REPORTED).collect(),
            withdrawn: withdrawn.map(Into::into).take(MAX_REPORTED).collect(),
            coverage,
            unrouted,
            workers: self.outbound.dispatcher.in_use() as u32,
            max_workers: self.config.workers.most() as u32,
            lacks_workload_api_socket: view.pod.workload_api.is_some()
                && !self.config.serves_workload_api,
        }
    }
}
