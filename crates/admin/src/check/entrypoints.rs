//! Containers that run a command which was read from another image than the one they have now.

use std::collections::BTreeMap;

use borough_config::{Namespace, PlaneRef};
use borough_manifest::{CommandSource, command_sources, plane_of};
use serde_json::Value;

use super::{finding::Finding, health::some_of};
use crate::live::{LiveNamespace, items, name_of, title_of};

/// Objects that the caller may not read are passed over.
pub(super) async fn examine(live: LiveNamespace<'_>, plane: &PlaneRef) -> Vec<Finding> {
    let (workloads, pods) = tokio::join!(live.workloads(), live.meshed_pods(plane));
    let mut workloads = workloads.unwrap_or_default();
    workloads.retain(|workload| plane_of(workload).as_ref() == Some(plane));
    let mut findings = changed_images(&workloads, live.namespace);
    findings.extend(moved_tags(&pods.unwrap_or_default(), live.namespace));
    findings
}

/// This looks at workloads and not at pods, since admission may have pointed their images at a mirror.
fn changed_images(workloads: &[Value], namespace: &Namespace) -> Vec<Finding> {
    let mut findings = Vec::new();
    for workload in workloads {
        for CommandSource { container, read_from, image, .. } in command_sources(workload) {
            if image != read_from {
                let detail = format!(
                    "container {container} of {} has the image {image}, and the entrypoint of {read_from}",
                    title_of(workload)
                );
                findings.push(Finding::failed("proxies", detail, remedy(namespace)));
            }
        }
    }
    findings
}

/// A moved tag is only a warning: a node that has one image under several digests may name any of them.
fn moved_tags(pods: &[Value], namespace: &Namespace) -> Vec<Finding> {
    let mut by_image = BTreeMap::<(String, &str), Vec<&str>>::new();
    for pod in pods.iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()) {
        for CommandSource { container, read_from, config, .. } in command_sources(pod) {
            if let Some(running) = running_digest(pod, &container)
                && running != config.digest
                && !config.platform_digests.iter().any(|digest| digest == running)
            {
                by_image.entry((read_from, running)).or_default().push(name_of(pod));
            }
        }
    }
    let findings = by_image.into_iter().map(|((image, running), mut pods)| {
        pods.dedup();
        let detail = format!(
            "the entrypoint of {image} was read from another build than {running}, which runs in {}",
            some_of(&pods)
        );
        Finding::warning("proxies", detail, remedy(namespace))
    });
    findings.collect()
}

/// An image that was loaded into a node, and not pulled, has an ID with no manifest's digest in it.
fn running_digest<'a>(pod: &'a Value, container: &str) -> Option<&'a str> {
    let lists =
        ["initContainerStatuses", "containerStatuses"].map(|key| items(&pod["status"][key]));
    let status = lists.into_iter().flatten().find(|status| status["name"] == container)?;
    Some(status["imageID"].as_str()?.rsplit_once('@')?.1)
}

fn remedy(namespace: &Namespace) -> String {
    format!(
        "Inject its manifest again, or run `borough update -n {namespace} | kubectl apply -f -`."
    )
}

#[cfg(test)]
mod tests {
    use borough_manifest::{Image, ImageConfig, Inject, inject};
    use serde_json::json;

    use super::{super::finding::Status, *};

    fn injected(object: Value) -> Value {
        let mut options = Inject::new("a/main".parse().unwrap(), "borough:1".parse().unwrap());
        let config = ImageConfig {
            digest: "sha256:index".into(),
            platform_digests: vec!["sha256:amd".into()],
            entrypoint: vec!["serve".into()],
            cmd: Vec::new(),
        };
        options.image_configs.insert(Image { name: "web:1".into(), architecture: None }, config);
        inject(object.to_string().as_bytes(), &options).unwrap().objects().unwrap().remove(0)
    }

    fn spec() -> Value {
        json!({"containers": [{"name": "web", "image": "web:1"}]})
    }

    #[test]
    fn a_workload_fails_while_it_has_another_image_with_the_old_entrypoint() {
        let examine = |workload: &Value| {
            changed_images(std::slice::from_ref(workload), &"a".parse().unwrap())
        };
        let mut workload = injected(
            json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "d"}, "spec": {"template": {"spec": spec()}}}),
        );
        assert!(examine(&workload).is_empty());

        workload["spec"]["template"]["spec"]["containers"][0]["image"] = json!("web:2");
        let findings = examine(&workload);
        assert!(findings[0].has_failed());
        assert!(findings[0].detail.ends_with("has the image web:2, and the entrypoint of web:1"));

        workload["spec"]["template"]["spec"]["containers"][0]["command"][1] = json!("own");
        assert!(examine(&workload).is_empty());
    }

    #[test]
    fn a_pod_gets_a_warning_only_for_a_digest_that_was_not_read() {
        let mut pod = injected(
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec()}),
        );
        for (id, expected) in [
            ("example.test/web@sha256:index", None),
            ("example.test/web@sha256:amd", None),
            ("sha256:loaded", None),
            ("", None),
            ("example.test/web@sha256:moved", Some(Status::Warning)),
        ] {
            pod["status"] = json!({"containerStatuses": [{"name": "web", "imageID": id}]});
            let findings = moved_tags(std::slice::from_ref(&pod), &"a".parse().unwrap());
            assert_eq!(findings.first().map(|finding| finding.status), expected, "{id}");
        }
    }
}
