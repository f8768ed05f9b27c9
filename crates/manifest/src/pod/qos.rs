//! Keeps a Guaranteed pod Guaranteed, which takes requests that equal limits in every container.

use serde_json::Value;

use super::{Workload, containers, is_empty};
use crate::resources::{is_zero, same_amount};

impl Workload {
    /// Whether its containers make the pod Guaranteed. A pod with resources of its own gets its
    /// class from those, whatever containers it has.
    pub(super) fn is_guaranteed_by_containers(&self) -> bool {
        let spec = &self.template["spec"];
        is_empty(&spec["resources"]) && containers(spec).all(is_guaranteed)
    }

    /// For the workload as it was before injection.
    pub fn qos_warning(&self, injected: &Self) -> Option<String> {
        (self.is_guaranteed_by_containers() && !injected.is_guaranteed_by_containers()).then(|| {
            "its pods are no longer Guaranteed: leave the proxy's requests out, or make them equal its limits"
                .to_owned()
        })
    }
}

/// A request that is left out defaults to the limit.
fn is_guaranteed(container: &Value) -> bool {
    ["cpu", "memory"].into_iter().all(|resource| {
        let limit = &container["resources"]["limits"][resource];
        let request = &container["resources"]["requests"][resource];
        !limit.is_null() && !is_zero(limit) && (request.is_null() || same_amount(request, limit))
    })
}
