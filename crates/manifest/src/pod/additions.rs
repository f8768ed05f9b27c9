//! Putting the proxy's parts into a workload, and taking exactly those out.

use std::collections::HashSet;

use borough_config::{Mode, keys, pod};
use serde_json::{Value, json};

use super::{
    CONTAINER_LISTS, Flaw, Inject, Workload, Written,
    capture::{self, Capture},
    is_empty, launcher, list, name, obstacles, push,
    record::{self, Record},
    sidecar::{self, IDENTITY_VOLUME, STATE_VOLUME, SYSCTL},
    workload_api,
};

impl Workload {
    /// The workload with the proxy. It must have none, and no [`obstacle`](Self::obstacle).
    pub fn with_proxy(&self, options: &Inject, written: &Written) -> Result<Self, Flaw> {
        let mut injected = self.clone();
        let capture = Capture::of(self, options)?;
        let wants_workload_api = self.wants_workload_api()?;
        let mut record = Record::new();
        record.auto = options.auto;

        // Writing out what the selector would default to keeps our labels out of it.
        let labels = &self.template["metadata"]["labels"];
        if self.selects_by_default && is_empty(&self.object["spec"]["selector"]) {
            injected.object["spec"]["selector"] = labels.clone();
            record.selector = true;
        }
        let metadata = &mut injected.template["metadata"];
        metadata["labels"][keys::PLANE_NAMESPACE] = json!(options.plane.namespace);
        metadata["labels"][keys::PLANE_NAME] = json!(options.plane.name);
        metadata["annotations"][record::ANNOTATION] = Value::Null;

        let spec = &mut injected.template["spec"];
        for container in containers_mut(spec) {
            push(&mut container["volumeMounts"], sidecar::resolv_conf_mount());
            let name = name(container).to_owned();
            record.look_alike.extend(capture::has_look_alike(container).then(|| name.clone()));
            let wants_launcher = capture.mode == Mode::Launcher;
            let entrypoint = self.entrypoint_of(container, options).filter(|_| wants_launcher);
            let is_launched = wants_launcher && launcher::add(container, entrypoint.as_ref());
            capture.fit(
                container,
                is_launched,
                entrypoint.as_ref().map(|entrypoint| &entrypoint.image),
            );
            if wants_workload_api {
                workload_api::fit(container, &mut record);
            }
            record.entrypoints.extend(entrypoint.map(|entrypoint| (name, entrypoint)));
        }
        for container in spec["containers"].as_array_mut().into_iter().flatten() {
            record.paused.extend(capture.add_pause(container));
        }
        record.pause_seconds = capture.unusual_pause().filter(|_| !record.paused.is_empty());
        let others = list(&spec["initContainers"]).iter().cloned();
        let ours = options
            .redirector(self, capture.mode)?
            .into_iter()
            .chain([options.container(self, capture.mode)?]);
        spec["initContainers"] = ours.chain(others).collect();
        for volume in options.volumes() {
            push(&mut spec["volumes"], volume);
        }
        if obstacles::lowest_port_sysctl(spec).is_none() {
            push(&mut spec["securityContext"]["sysctls"], json!({"name": SYSCTL, "value": "0"}));
            record.sysctl = true;
        }
        for name in &options.image_pull_secrets {
            if !list(&spec["imagePullSecrets"]).iter().any(|secret| secret["name"] == *name) {
                push(&mut spec["imagePullSecrets"], json!({"name": name}));
                record.pull_secrets.push(name.clone());
            }
        }

        let filled = injected.filled_places();
        for place in self.places().into_iter().filter(|place| filled.contains(&place.name)) {
            if let Some(spelling) = written.shared.get(&place.name) {
                record.shared.insert(place.name.clone(), spelling.clone());
            }
            let spelling = match self.get(&place.pointer) {
                Some(Value::Null) => written.nulls.get(&place.name).cloned().unwrap_or_default(),
                Some(value) if is_empty(value) => value.to_string(),
                _ => continue,
            };
            record.empty.insert(place.name, spelling);
        }
        injected.template["metadata"]["annotations"][record::ANNOTATION] = record.to_annotation();
        Ok(injected)
    }

    /// The workload as it was before injection. Our parts are known by name, since an API server
    /// adds defaults to them and other tools move them.
    pub fn without_proxy(&self, record: &Record) -> Self {
        let mut bare = self.clone();
        let template = &mut bare.template;
        remove_keys(template, "/metadata/labels", &[keys::PLANE_NAMESPACE, keys::PLANE_NAME]);
        remove_keys(template, "/metadata/annotations", &[record::ANNOTATION]);
        remove_named(
            template,
            "/spec/initContainers",
            &[pod::PROXY_CONTAINER, pod::REDIRECT_CONTAINER],
        );
        remove_named(template, "/spec/volumes", &[IDENTITY_VOLUME, STATE_VOLUME]);
        remove_named(template, "/spec/imagePullSecrets", &record.pull_secrets);
        if record.sysctl {
            remove_named(template, "/spec/securityContext/sysctls", &[SYSCTL]);
        }
        for container in containers_mut(&mut template["spec"]) {
            workload_api::strip(container, record);
            remove_named(container, "/volumeMounts", &[IDENTITY_VOLUME, STATE_VOLUME]);
            capture::strip(container, record);
            // A plane changes no command, though with format 1 it may have changed an init container's.
            if !record.auto || record.has_earlier_format() {
                launcher::remove(container, record);
            }
        }
        if record.selector
            && self.selects_by_default
            && self.object["spec"]["selector"] == template["metadata"]["labels"]
        {
            bare.object["spec"]["selector"] = json!({});
        }

        let filled = self.filled_places();
        for place in bare.places().iter().rev().filter(|place| filled.contains(&place.name)) {
            let Some(emptied) = bare.get_mut(&place.pointer).filter(|v| is_empty(v)) else {
                continue;
            };
            match record.empty.get(&place.name).map(String::as_str) {
                Some("[]" | "{}") => {}
                Some(_) => *emptied = Value::Null,
                None => bare.remove(&place.pointer),
            }
        }
        bare
    }

    /// The names of the places that hold something.
    fn filled_places(&self) -> HashSet<String> {
        let places = self.places().into_iter();
        places.filter(|p| !self.get(&p.pointer).is_none_or(is_empty)).map(|p| p.name).collect()
    }

    fn remove(&mut self, pointer: &str) {
        if let Some((parent, key)) = pointer.rsplit_once('/')
            && let Some(Value::Object(fields)) = self.get_mut(parent)
        {
            fields.shift_remove(key);
        }
    }
}

fn containers_mut(spec: &mut Value) -> impl Iterator<Item = &mut Value> {
    let fields = spec.as_object_mut().into_iter().flatten();
    let lists = fields.filter(|(key, _)| CONTAINER_LISTS.contains(&key.as_str()));
    lists.filter_map(|(_, containers)| containers.as_array_mut()).flatten()
}

fn remove_keys(parent: &mut Value, pointer: &str, keys: &[&str]) {
    if let Some(Value::Object(fields)) = parent.pointer_mut(pointer) {
        fields.retain(|key, _| !keys.contains(&key.as_str()));
    }
}

fn remove_named(parent: &mut Value, pointer: &str, names: &[impl AsRef<str>]) {
    let names: HashSet<_> = names.iter().map(AsRef::as_ref).collect();
    if let Some(Value::Array(items)) = parent.pointer_mut(pointer) {
        items.retain(|item| !item["name"].as_str().is_some_and(|name| names.contains(name)));
    }
}
