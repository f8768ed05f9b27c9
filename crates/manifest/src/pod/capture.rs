//! What the app's containers get, so that their ports and calls reach the proxy.

use std::{fmt, str::FromStr};

use borough_config::{Mode, keys, pod, ports, proxy_protocol};
use serde_json::{Value, json};

use super::{
    CaptureMode, Flaw, Inject, Takeover, Workload, containers, is_empty, list, name, push,
    record::Record, sidecar::STATE_VOLUME,
};
use crate::{Image, InvalidOption, options::choice};

/// glibc's loader reads it, and leaves `LD_PRELOAD` to the image.
const AUDIT: &str = "LD_AUDIT";
/// musl's loader knows no other.
pub(super) const PRELOAD: &str = "LD_PRELOAD";
const NOT_PROXIED: &str = "localhost,127.0.0.1,127.0.0.0/8,::1,169.254.169.254,kubernetes.default.svc,$(KUBERNETES_SERVICE_HOST)";
/// Long enough for every caller's proxy to have heard that the pod is going.
const DRAIN_SECONDS: u64 = 3;
const DEFAULT_GRACE_SECONDS: u64 = 30;

choice!(Switch, "setting", "on or off", On = "on", Off = "off");

/// What the options and one pod's annotations add up to.
pub(super) struct Capture {
    pub(super) mode: Mode,
    /// Asked for by name, and so also where `envFrom` may hold a setting of the pod's own.
    insists_on_preload: bool,
    wants_proxy_variables: bool,
    pause_seconds: u64,
}

impl Capture {
    pub(super) fn of(workload: &Workload, options: &Inject) -> Result<Self, Flaw> {
        let spec = &workload.template["spec"];
        let takeover = workload.setting(keys::TAKEOVER)?.or(options.takeover);
        let mode = match (workload.setting(keys::CAPTURE)?.or(options.capture), takeover) {
            (Some(CaptureMode::Nftables), _) => Mode::Nftables,
            (_, None) if options.auto => Mode::Preload,
            (_, Some(Takeover::Preload)) => Mode::Preload,
            (_, None | Some(Takeover::Launcher)) => Mode::Launcher,
            (_, Some(Takeover::Off)) => Mode::Off,
        };
        let is_exempt =
            |holder: &Value| holder["securityContext"]["runAsUser"] == pod::REDIRECT_EXEMPT_USER;
        if mode == Mode::Nftables && containers(spec).chain([spec]).any(is_exempt) {
            let problem = format!(
                "with nftables, user {} is the proxy's, and is not captured",
                pod::REDIRECT_EXEMPT_USER
            );
            return Err(workload.annotation_flaw(keys::CAPTURE, problem));
        }
        if let Some(list) = workload.setting::<String>(keys::PROXY_PROTOCOL_PORTS)? {
            proxy_protocol::check_ports(&list)
                .map_err(|cause| workload.annotation_flaw(keys::PROXY_PROTOCOL_PORTS, cause))?;
        }

        // A Job takes no calls, and a pause must leave the app time to stop.
        let is_server = spec["restartPolicy"].as_str().is_none_or(|policy| policy == "Always");
        let grace = spec["terminationGracePeriodSeconds"].as_u64().unwrap_or(DEFAULT_GRACE_SECONDS);
        let pause_seconds = match workload.setting(keys::DRAIN_SECONDS)? {
            Some(seconds) if seconds > grace => {
                return Err(workload.annotation_flaw(
                    keys::DRAIN_SECONDS,
                    "it is longer than the pod's grace period",
                ));
            }
            Some(seconds) => seconds,
            None if is_server => DRAIN_SECONDS.min(grace / 2),
            None => 0,
        };
        Ok(Self {
            mode,
            insists_on_preload: takeover == Some(Takeover::Preload),
            wants_proxy_variables: workload.setting(keys::PROXY_VARIABLES)? == Some(Switch::On),
            pause_seconds,
        })
    }

    /// Adds the mount and the variables. `read_from` is the image that its command came from.
    pub(super) fn fit(&self, container: &mut Value, is_launched: bool, read_from: Option<&Image>) {
        let own = Vec::from_iter(
            list(&container["env"]).iter().map(|variable| name(variable).to_owned()),
        );
        let sets = |wanted: &str| own.iter().any(|name| name == wanted);
        let mut variables = Vec::new();

        if self.mode.takes_ports_over() {
            push(
                &mut container["volumeMounts"],
                json!({"name": STATE_VOLUME, "mountPath": pod::TAKEOVER_DIR, "subPath": pod::TAKEOVER_FOLDER, "readOnly": true}),
            );
            variables.push(variable(pod::CONTAINER_VARIABLE, name(container)));
            variables.extend(
                read_from.map(|image| variable(pod::ENTRYPOINT_IMAGE_VARIABLE, &image.name)),
            );
            // Also behind the launcher: `kubectl exec`, hooks and probes do not descend from it.
            if !sets(AUDIT) {
                variables.push(library_in(AUDIT));
            }
            let may_preload = self.insists_on_preload || is_empty(&container["envFrom"]);
            if !is_launched && !sets(PRELOAD) && may_preload {
                variables.push(library_in(PRELOAD));
            }
        }
        let has_own_proxy = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "GRPC_PROXY"]
            .into_iter()
            .any(|wanted| own.iter().any(|name| name.eq_ignore_ascii_case(wanted)));
        if self.mode != Mode::Nftables && self.wants_proxy_variables && !has_own_proxy {
            variables.extend(proxy_variables());
        }
        for variable in variables {
            push(&mut container["env"], variable);
        }
    }

    pub(super) fn unusual_pause(&self) -> Option<u64> {
        Some(self.pause_seconds).filter(|seconds| *seconds != DRAIN_SECONDS)
    }

    /// Returns the container's name if it got one.
    pub(super) fn add_pause(&self, container: &mut Value) -> Option<String> {
        if self.pause_seconds == 0 || container["lifecycle"].get("preStop").is_some() {
            return None;
        }
        container["lifecycle"]["preStop"] = json!({"sleep": {"seconds": self.pause_seconds}});
        container["name"].as_str().map(str::to_owned)
    }
}

pub(super) fn has_look_alike(container: &Value) -> bool {
    proxy_variables().iter().any(|ours| list(&container["env"]).contains(ours))
}

/// Takes out all that [`Capture`] put in but the mounts.
pub(super) fn strip(container: &mut Value, record: &Record) {
    let is_among = |names: &[String]| names.iter().any(|name| container["name"] == *name);
    let is_paused = is_among(&record.paused);
    let mut values = vec![library_in(AUDIT), library_in(PRELOAD)];
    let mut names = vec![pod::CONTAINER_VARIABLE, pod::ENTRYPOINT_IMAGE_VARIABLE];
    if record.has_earlier_format() {
        names.push("BOROUGH_LAUNCHER_PORTS");
    }
    // A pod's own setting may read the same as some of ours, but not as the first.
    if !is_among(&record.look_alike) || list(&container["env"]).contains(&proxy_variables()[0]) {
        values.extend(proxy_variables());
        values.extend(record.has_earlier_format().then(|| variable("no_proxy", "*")));
    }
    if let Some(Value::Array(variables)) = container.get_mut("env") {
        variables.retain(|variable| !values.contains(variable) && !names.contains(&name(variable)));
    }
    let seconds = record.pause_seconds.unwrap_or(DRAIN_SECONDS);
    if let Some(Value::Object(hooks)) = container
        .get_mut("lifecycle")
        .filter(|lifecycle| is_paused && lifecycle["preStop"]["sleep"]["seconds"] == seconds)
    {
        hooks.shift_remove("preStop");
    }
}

fn variable(name: &str, value: &str) -> Value {
    json!({"name": name, "value": value})
}

pub(super) fn library_in(name: &str) -> Value {
    variable(name, &format!("{}/{}", pod::TAKEOVER_DIR, pod::LIBRARY_FILE))
}

/// In capitals only, which is what Go reads. BusyBox reads the others, and would send `https://`
/// URLs to the proxy in the clear.
fn proxy_variables() -> [Value; 3] {
    let proxy = format!("http://{}:{}", pod::PROXY_ADDRESS, ports::OUTBOUND);
    [("HTTP_PROXY", &*proxy), ("HTTPS_PROXY", &proxy), ("NO_PROXY", NOT_PROXIED)]
        .map(|(name, value)| variable(name, value))
}

impl Workload {
    fn setting<T: FromStr<Err: fmt::Display>>(&self, key: &str) -> Result<Option<T>, Flaw> {
        match self.annotation(key) {
            Value::Null => Ok(None),
            Value::String(text) => {
                text.parse().map(Some).map_err(|error| self.annotation_flaw(key, error))
            }
            _ => Err(self.annotation_flaw(key, "put its value in quotes")),
        }
    }
}
