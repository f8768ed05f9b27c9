//! The workloads that auto-injection has to look at.

use borough_config::{InjectRequest, keys};
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    batch::v1::CronJob,
    core::v1::PodTemplateSpec,
};
use kube::ResourceExt;

use super::{Candidate, Followed, Listed, ObjectRef, Snapshot, shapes};
use crate::json_filter::Shape;

macro_rules! candidate {
    ($kind:ty, $spec:ident => $template:expr) => {
        impl Followed for $kind {
            type Model = Candidate;

            const SHAPE: Shape = shapes::WORKLOAD;
            const MAX_OBJECTS: usize = 2000;

            fn to_model(&self) -> Option<Candidate> {
                let $spec = self.spec.as_ref()?;
                candidate(self, $template)
            }

            fn slot_in(snapshot: &mut Snapshot) -> &mut Listed<Candidate> {
                snapshot.candidates.entry(<Self as k8s_openapi::Resource>::KIND).or_default()
            }
        }
    };
}

candidate!(Deployment, spec => &spec.template);
candidate!(StatefulSet, spec => &spec.template);
candidate!(DaemonSet, spec => &spec.template);
candidate!(CronJob, spec => &spec.job_template.spec.as_ref()?.template);

fn candidate<K: Followed>(object: &K, template: &PodTemplateSpec) -> Option<Candidate> {
    let annotations = template.metadata.as_ref().and_then(|metadata| metadata.annotations.as_ref());
    let inject_request =
        annotations.and_then(|annotations| InjectRequest::read(annotations.get(keys::INJECT)?));
    let workload = ObjectRef {
        api_version: K::API_VERSION,
        kind: K::KIND,
        name: object.name_any(),
        uid: object.uid()?,
    };
    (inject_request.is_some() || object.annotations().contains_key(keys::AUTO_INJECTED))
        .then(|| Candidate { workload, generation: object.meta().generation.unwrap_or_default() })
}
