//! Works out which Services lead to which pods, within a limit on the work.
//!
//! Each Service can select every pod, so limits on the two alone do not bound the pairs.

use std::{collections::HashMap, sync::Arc};

use borough_cluster::model::{Pod, Service, Slice};
use borough_config::PodUid;

/// A step is one comparison of a label. What is kept counts for more, by its size.
const MAX_STEPS: usize = 4_000_000;
const STEPS_PER_PAIR: usize = 20;
const STEPS_PER_PORT: usize = 4;

/// The member's Services and pods make too many pairs.
pub(super) struct TooMuchWork;

pub(super) struct Selection<'a> {
    pods_by_service: HashMap<&'a str, Vec<&'a Pod>>,
    services_by_pod: HashMap<&'a PodUid, Vec<&'a Service>>,
    slices_by_service: HashMap<&'a str, Vec<&'a Slice>>,
}

#[derive(Default)]
struct Steps(usize);

impl<'a> Selection<'a> {
    /// Also counts the work that building the endpoints from the result will take.
    pub(super) fn of(
        pods: impl Iterator<Item = &'a Arc<Pod>>,
        services: &[&'a Service],
        slices: impl Iterator<Item = &'a Arc<Slice>>,
    ) -> Result<Self, TooMuchWork> {
        let mut selection = Self {
            pods_by_service: HashMap::new(),
            services_by_pod: HashMap::new(),
            slices_by_service: HashMap::new(),
        };
        for slice in slices {
            selection.slices_by_service.entry(&slice.service).or_default().push(slice);
        }
        let selectors = services.iter().flat_map(|service| &service.selector);
        let mut by_label: HashMap<_, Vec<&Pod>> = selectors.map(|label| (label, vec![])).collect();
        let mut by_uid = HashMap::new();
        for pod in pods {
            by_uid.insert(&pod.uid, pod);
            for label in &pod.labels {
                if let Some(holders) = by_label.get_mut(&label) {
                    holders.push(pod);
                }
            }
        }

        let mut steps = Steps::default();
        for service in services {
            let candidates = service.selector.iter().map(|label| &by_label[&label]);
            let Some(candidates) = candidates.min_by_key(|pods| pods.len()) else {
                steps.take(by_uid.len())?;
                continue;
            };
            steps.take(candidates.len() * service.selector.len())?;
            for pod in candidates.iter().filter(|pod| service.selects(pod)) {
                let lookups = service.ports.len() * (STEPS_PER_PORT + pod.ports.len() / 16);
                steps.take(STEPS_PER_PAIR + lookups)?;
                selection.pods_by_service.entry(&service.name).or_default().push(pod);
                selection.services_by_pod.entry(&pod.uid).or_default().push(service);
            }
        }
        // Whoever writes an EndpointSlice can name any pod in it, any number of times.
        let ports_of = |uid: &PodUid| {
            let targeted = selection.services_of(uid).iter().map(|service| service.ports.len());
            by_uid.get(uid).map_or(0, |pod| pod.ports.len() + pod.opaque_ports.len())
                + targeted.sum::<usize>()
        };
        for service in services {
            for slice in selection.slices_of(service) {
                for endpoint in &slice.endpoints {
                    let own = endpoint.pod_uid.as_ref().filter(|_| service.headless);
                    let ports =
                        service.ports.len().max(slice.ports.len()) + own.map_or(0, ports_of);
                    steps.take(STEPS_PER_PAIR + ports * STEPS_PER_PORT)?;
                }
            }
        }
        Ok(selection)
    }

    pub(super) fn pods_of(&self, service: &Service) -> &[&'a Pod] {
        self.pods_by_service.get(service.name.as_str()).map_or(&[], Vec::as_slice)
    }

    pub(super) fn services_of(&self, pod: &PodUid) -> &[&'a Service] {
        self.services_by_pod.get(pod).map_or(&[], Vec::as_slice)
    }

    pub(super) fn slices_of(&self, service: &Service) -> &[&'a Slice] {
        self.slices_by_service.get(service.name.as_str()).map_or(&[], Vec::as_slice)
    }
}

impl Steps {
    fn take(&mut self, steps: usize) -> Result<(), TooMuchWork> {
        self.0 += steps;
        if self.0 > MAX_STEPS { Err(TooMuchWork) } else { Ok(()) }
    }
}
