//! Helm hooks that run with no proxy, as Helm 3 passes none through a post-renderer.

use borough_config::keys;
use borough_manifest::{auto::template_of, plane_of};
use kube::api::ListParams;
use serde_json::Value;

use super::finding::Finding;
use crate::live::{LiveNamespace, POD, items, title_of};

const HOOK: &str = "helm.sh/hook";

/// Objects that the caller may not read are passed over.
pub(super) async fn examine(live: LiveNamespace<'_>) -> Vec<Finding> {
    let unmeshed = ListParams::default().labels(&format!("!{}", keys::PLANE_NAME));
    let (jobs, pods) =
        tokio::join!(live.list(("batch/v1", "Job"), &unmeshed), live.list(POD, &unmeshed));
    let objects = jobs.into_iter().chain(pods).flatten();
    objects.filter_map(|object| of_object(&object)).collect()
}

/// A hook that has succeeded needed no proxy.
fn of_object(object: &Value) -> Option<Finding> {
    object["metadata"]["annotations"].get(HOOK)?;
    let status = &object["status"];
    let has_succeeded = status["phase"] == "Succeeded"
        || items(&status["conditions"]).iter().any(|condition| condition["type"] == "Complete");
    let has_opted_out = template_of(object)?["metadata"]["annotations"][keys::INJECT] == keys::OFF;
    let is_terminating = !object["metadata"]["deletionTimestamp"].is_null();
    if has_succeeded || has_opted_out || is_terminating || plane_of(object).is_some() {
        return None;
    }
    Some(Finding::warning(
        "hooks",
        format!(
            "the Helm hook {} has no proxy, so it calls in plaintext, which a Policy may refuse",
            title_of(object)
        ),
        "Helm 3 passes no hook through a post-renderer. Use Helm 4, or give Helm --no-hooks and put the hook through `helm template --show-only FILE` and `borough inject`.",
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn warns(edit: impl FnOnce(&mut Value)) -> bool {
        let mut job = json!({
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": "migrate", "annotations": {HOOK: "pre-upgrade"}},
            "spec": {"template": {"spec": {"containers": [{"name": "app", "command": ["a"]}]}}},
        });
        edit(&mut job);
        of_object(&job).is_some()
    }

    #[test]
    fn a_hook_with_no_proxy_is_named() {
        assert!(warns(|_| ()));
    }

    #[test]
    fn a_job_that_is_no_hook_has_succeeded_opts_out_or_is_injected_is_not_named() {
        assert!(!warns(|job| job["metadata"]["annotations"] = json!({})));
        assert!(!warns(|job| job["status"]["conditions"] = json!([{"type": "Complete"}])));
        assert!(!warns(|job| {
            job["spec"]["template"]["metadata"]["annotations"][keys::INJECT] = json!(keys::OFF);
        }));
        assert!(!warns(|job| {
            let plane = "a/main".parse().unwrap();
            let options = borough_manifest::Inject::new(plane, "b:1".parse().unwrap());
            let injected = borough_manifest::inject(job.to_string().as_bytes(), &options);
            *job = injected.unwrap().objects().unwrap().remove(0);
        }));
    }
}
