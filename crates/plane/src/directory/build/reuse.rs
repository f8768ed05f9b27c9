//! What one build of a member leaves for the next, and which parts of it still hold.
//!
//! A snapshot keeps the `Arc` of each object that no event has touched, so objects are compared by
//! their addresses. This holds the `Arc`s, and no other object can take such an address.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use borough_api::{
    catalog,
    v1::{Endpoint, ServiceSpec},
};
use borough_cluster::model::{Pod, Service, Slice};
use borough_config::PodUid;
use prost::Message;

use super::{Pods, Siblings, among_meshed_pods};
use crate::directory::{Member, PodEntry, differences::differences, selectorless::Selectorless};

type Slices = BTreeMap<String, Arc<Slice>>;

#[derive(Default)]
pub(crate) struct LastBuild {
    siblings: Siblings,
    pods: Pods,
    services: BTreeMap<String, Arc<Service>>,
    slices: Slices,
    every_pod: Option<Arc<catalog::Service>>,
    /// By name, and without their routes.
    built: HashMap<String, BuiltService>,
}

#[derive(Clone)]
pub(super) struct BuiltService {
    pub(super) service: Arc<catalog::Service>,
    /// Its size as it is sent.
    pub(super) bytes: usize,
}

/// What is new, gone or changed since the last build.
pub(super) struct Touched<'a> {
    pods: BTreeSet<&'a PodUid>,
    /// The names of the Services of such EndpointSlices.
    sliced_services: BTreeSet<&'a str>,
}

impl LastBuild {
    pub(super) fn of(siblings: &Siblings, member: &Member, slices: &Slices) -> Self {
        Self {
            siblings: siblings.clone(),
            pods: member.pods.clone(),
            services: member.services.clone(),
            slices: slices.clone(),
            every_pod: Some(member.every_pod.clone()),
            built: HashMap::new(),
        }
    }

    pub(super) fn add_service(&mut self, service: &Service, built: BuiltService) {
        self.built.insert(service.name.clone(), built);
    }

    /// Leaves nothing behind, so that a member which is not served keeps no memory. With other
    /// siblings any pod may have another identity, and nothing holds.
    pub(super) fn take_for(&mut self, siblings: &Siblings) -> Self {
        Some(std::mem::take(self)).filter(|last| last.siblings == *siblings).unwrap_or_default()
    }

    /// The pod's entry, if the pod and the Services that lead to it are as they were.
    pub(super) fn pod_entry(
        &self,
        pod: &Arc<Pod>,
        services: &[&Service],
        selectorless: &[Selectorless],
    ) -> Option<Arc<PodEntry>> {
        let entry = self.pods.get(&pod.uid).filter(|entry| Arc::ptr_eq(&entry.pod, pod))?;
        // An unchanged Service selected the pod before too. So if their number is the same, no other did.
        let holds = entry.local.services.len() == services.len()
            && services.iter().all(|service| self.had(service))
            && !selectorless.iter().any(|service| service.lists(pod));
        holds.then(|| entry.clone())
    }

    pub(super) fn touched_by<'a>(&'a self, pods: &'a Pods, slices: &'a Slices) -> Touched<'a> {
        let pods = differences(&self.pods, pods, PartialEq::eq);
        let slices = differences(&self.slices, slices, Arc::ptr_eq);
        let slices = slices.iter().flat_map(|slice| slice.before.into_iter().chain(slice.now));
        Touched {
            pods: pods.iter().map(|pod| pod.key).collect(),
            sliced_services: slices.map(|slice| slice.service.as_str()).collect(),
        }
    }

    /// The list of all meshed pods, unless a change shows in it.
    pub(super) fn every_pod(
        &self,
        pods: &Pods,
        touched: &Touched<'_>,
    ) -> Option<Arc<catalog::Service>> {
        let every_pod = self.every_pod.as_ref()?;
        let holds = touched.pods.iter().all(|&uid| {
            let now = pods.get(uid).and_then(|entry| among_meshed_pods(entry));
            every_pod.endpoints.get(uid.as_str()) == now.as_ref()
        });
        holds.then(|| every_pod.clone())
    }

    /// The Service's entry in the catalog. It calls `endpoints` only if those may have changed.
    pub(super) fn service(
        &self,
        service: &Service,
        spec: &ServiceSpec,
        slices: &[&Slice],
        touched: &Touched<'_>,
        endpoints: impl FnOnce() -> BTreeMap<String, Endpoint>,
    ) -> BuiltService {
        let known = self.built.get(&service.name).filter(|known| known.service.spec == *spec);
        let listed = slices.iter().flat_map(|slice| &slice.endpoints);
        let is_untouched = self.had(service)
            && !touched.sliced_services.contains(service.name.as_str())
            && !listed.filter_map(|it| it.pod_uid.as_ref()).any(|uid| touched.pods.contains(uid));
        if let Some(known) = known.filter(|_| is_untouched) {
            return known.clone();
        }
        let endpoints = endpoints();
        if let Some(known) = known.filter(|known| known.service.endpoints == endpoints) {
            return known.clone();
        }
        BuiltService {
            bytes: spec.encoded_len() + endpoints.values().map(Message::encoded_len).sum::<usize>(),
            service: Arc::new(catalog::Service { spec: spec.clone(), endpoints }),
        }
    }

    fn had(&self, service: &Service) -> bool {
        self.services.get(&service.name).is_some_and(|known| std::ptr::eq(&**known, service))
    }
}
