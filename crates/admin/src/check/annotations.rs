//! Annotations of workloads and pods that are misspelt, misplaced or unusable. The plane reports those of Services.

use borough_config::{
    annotations::{Place, flaw},
    keys::PROXY_PROTOCOL_PORTS,
    proxy_protocol::check_ports,
};
use kube::api::ListParams;
use serde_json::Value;

use super::finding::Finding;
use crate::live::{LiveNamespace, POD, items, title_of};

pub(super) async fn examine(live: LiveNamespace<'_>) -> Vec<Finding> {
    let all = ListParams::default();
    let (workloads, pods) = match tokio::try_join!(live.workloads(), live.list(POD, &all)) {
        Ok(listed) => listed,
        Err(error) => return vec![Finding::skipped("workload", format!("{error:#}"))],
    };
    let mut findings = Vec::new();
    for workload in workloads.iter().filter(is_unowned) {
        findings.extend(of_object(workload, workload, Place::Workload));
        if let Some(template) = borough_manifest::auto::template_of(workload) {
            findings.extend(of_object(workload, template, Place::Pod));
        }
    }
    let staying = pods.iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null());
    for pod in staying.filter(is_unowned) {
        findings.extend(of_object(pod, pod, Place::Pod));
    }
    findings
}

/// An owned object has its annotations from its owner, which is where they have to be mended.
fn is_unowned(object: &&Value) -> bool {
    items(&object["metadata"]["ownerReferences"]).is_empty()
}

fn of_object(object: &Value, annotated: &Value, place: Place) -> Vec<Finding> {
    let keys =
        annotated["metadata"]["annotations"].as_object().into_iter().flat_map(|map| map.keys());
    let warning = |flaw| {
        let detail = format!("{}: {flaw}", title_of(object));
        Finding::warning("workload", detail, "It has no effect until it is mended.")
    };
    let mut findings = Vec::from_iter(keys.filter_map(|key| flaw(key, place)).map(warning));
    if place == Place::Pod {
        findings.extend(bad_proxy_protocol_ports(object, annotated));
    }
    findings
}

/// `inject` refuses such a value, but the annotation can be edited afterwards.
fn bad_proxy_protocol_ports(object: &Value, annotated: &Value) -> Option<Finding> {
    let list = annotated["metadata"]["annotations"][PROXY_PROTOCOL_PORTS].as_str()?;
    let cause = check_ports(list).err()?;
    let detail = format!("{}: its annotation {PROXY_PROTOCOL_PORTS}: {cause}", title_of(object));
    let remedy =
        "Mend it. A port that cannot be read gets no header, so its callers can write one.";
    Some(Finding::failed("workload", detail, remedy))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn proxy_protocol_ports_that_cannot_be_read_fail() {
        let failures = |list: &str| {
            let metadata = json!({"name": "db", "annotations": {PROXY_PROTOCOL_PORTS: list}});
            let pod = json!({"kind": "Pod", "metadata": metadata});
            of_object(&pod, &pod, Place::Pod).iter().filter(|found| found.has_failed()).count()
        };
        assert_eq!([failures("80,81"), failures("80;81")], [0, 1]);
    }
}
