//! What the app's containers get, so that their ports and calls reach the proxy.

use std::{fmt, str::FromStr};

use borough_config::{Mode, keys, pod, ports};
use serde_json::{Value, json};

use super::{
    Flaw, Inject, Workload,
    additions::{is_empty, push},
    containers, list,
    record::Record,
    sidecar::STATE_VOLUME,
};
use crate::{InvalidOption, options::choice};

const PRELOAD_LIST: &str = "/etc/ld.so.preload";
const LAUNCHER_PORTS: &str = "BOROUGH_LAUNCHER_PORTS";
const NOT_PROXIED: &str = "localhost,127.0.0.1,127.0.0.0/8,::1,169.254.169.254,kubernetes.default.svc,$(KUBERNETES_SERVICE_HOST)";
/// Long enough for every caller's proxy to have heard that the pod is going.
const DRAIN_SECONDS: u64 = 3;
const DEFAULT_GRACE_SECONDS: u64 = 30;

choice!(
    /// How a pod's calls reach its proxy.
    CaptureMode, "capture mode", "rootless or nftables",
    Rootless = "rootless", Nftables = "nftables"
);
choice!(
    /// How a rootless proxy takes the app's ports over.
    Takeover, "takeover", "preload, launcher or off",
    Preload = "preload", Launcher = "launcher", Off = "off"
);
choice!(Switch, "setting", "on or off", On = "on", Off = "off");

/// What the options and one pod's annotations add up to.
pub(super) struct Capture {
    pub(super) mode: Mode,
    /// Asked for by name, and so also where `envFrom` may hold a setting of the pod's own.
    insists_on_preload: bool,
    variables: Option<Switch>,
    pause_seconds: u64,
}

impl Capture {
    pub(super) fn of(workload: &Workload, options: &Inject) -> Result<Self, Flaw> {
        let spec = &workload.template["spec"];
        let takeover = workload.setting(keys::TAKEOVER)?.or(options.takeover);
        let mode = match (workload.setting(keys::CAPTURE)?.or(options.capture), takeover) {
            (Some(CaptureMode::Nftables), _) => Mode::Nftables,
            (_, None | Some(Takeover::Preload)) => Mode::Preload,
            (_, Some(Takeover::Launcher)) => Mode::Launcher,
            (_, Some(Takeover::Off)) => Mode::Off,
        };
        let is_exempt =
            |it: &Value| it["securityContext"]["runAsUser"] == pod::REDIRECT_EXEMPT_USER;
        if mode == Mode::Nftables && containers(spec).chain([spec]).any(is_exempt) {
            let problem = format!(
                "with nftables, user {} is the proxy's, and is not captured",
                pod::REDIRECT_EXEMPT_USER
            );
            return Err(workload.annotation_flaw(keys::CAPTURE, problem));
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
        let switched_off = (!options.proxy_variables).then_some(Switch::Off);
        let variables = workload.setting(keys::PROXY_VARIABLES)?.or(switched_off);
        Ok(Self {
            mode,
            insists_on_preload: takeover == Some(Takeover::Preload),
            variables,
            pause_seconds,
        })
    }

    /// The containers that the launcher was asked for and cannot start.
    pub(super) fn unlaunched<'a>(&self, spec: &'a Value) -> Vec<&'a str> {
        let unknown = list(&spec["containers"])
            .iter()
            .filter(|it| self.mode == Mode::Launcher && is_empty(&it["command"]));
        unknown.filter_map(|container| container["name"].as_str()).collect()
    }

    pub(super) fn fit(&self, container: &mut Value) {
        let own = container.clone();
        let sets = |wanted: &str| {
            list(&own["env"])
                .iter()
                .any(|it| it["name"].as_str().is_some_and(|it| it.eq_ignore_ascii_case(wanted)))
        };
        let mounts =
            |path: &str| list(&own["volumeMounts"]).iter().any(|mount| mount["mountPath"] == path);
        let has_unseen_variables = !is_empty(&own["envFrom"]);
        let mut variables = Vec::new();

        if self.mode.takes_ports_over() {
            // glibc reads this file whatever becomes of LD_PRELOAD. musl knows only the variable.
            for (path, source) in
                [(pod::TAKEOVER_DIR, pod::TAKEOVER_FOLDER), (PRELOAD_LIST, pod::PRELOAD_LIST_FILE)]
            {
                if !mounts(path) {
                    push(
                        &mut container["volumeMounts"],
                        json!({"name": STATE_VOLUME, "mountPath": path, "subPath": source, "readOnly": true}),
                    );
                }
            }
            variables.extend(
                (!sets("LD_PRELOAD") && (self.insists_on_preload || !has_unseen_variables))
                    .then(preload_variable),
            );
        }
        if self.mode == Mode::Launcher
            && let Some(Value::Array(command)) =
                container.get_mut("command").filter(|it| !is_empty(it))
        {
            command.insert(0, launcher().into());
            let declared =
                list(&own["ports"]).iter().filter_map(|port| port["containerPort"].as_u64());
            let declared = declared.map(|port| port.to_string()).collect::<Vec<_>>().join(",");
            variables.extend(
                (!declared.is_empty() && !sets(LAUNCHER_PORTS))
                    .then(|| json!({"name": LAUNCHER_PORTS, "value": declared})),
            );
        }
        let wants_variables = self.variables.map_or(!has_unseen_variables, |it| it == Switch::On);
        let has_own_proxy = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "GRPC_PROXY"]
            .into_iter()
            .any(sets);
        if self.mode != Mode::Nftables && wants_variables && !has_own_proxy {
            variables.extend(proxy_variables());
            variables.extend(self.variables.is_none().then(go_only_variable));
        }
        variables.into_iter().for_each(|variable| push(&mut container["env"], variable));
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
    proxy_variables()
        .into_iter()
        .chain([go_only_variable()])
        .any(|ours| list(&container["env"]).contains(&ours))
}

/// Takes out all that [`Capture`] put in but the mounts.
pub(super) fn strip(container: &mut Value, record: &Record) {
    let is_among = |names: &[String]| names.iter().any(|name| container["name"] == *name);
    let (is_paused, looks_alike) = (is_among(&record.paused), is_among(&record.look_alike));
    let ours = [go_only_variable()].into_iter().chain(proxy_variables()).collect::<Vec<_>>();
    if let Some(Value::Array(variables)) = container.get_mut("env") {
        // A pod's own setting may read the same as some of ours, but not as the first.
        let has_ours = !looks_alike || variables.contains(&proxy_variables()[0]);
        let is_ours = |variable: &Value| {
            *variable == preload_variable() || (has_ours && ours.contains(variable))
        };
        variables.retain(|variable| !is_ours(variable) && variable["name"] != LAUNCHER_PORTS);
    }
    if let Some(Value::Array(command)) = container.get_mut("command")
        && command.first().is_some_and(|first| *first == launcher())
    {
        command.remove(0);
    }
    let seconds = record.pause_seconds.unwrap_or(DRAIN_SECONDS);
    if let Some(Value::Object(hooks)) = container
        .get_mut("lifecycle")
        .filter(|it| is_paused && it["preStop"]["sleep"]["seconds"] == seconds)
    {
        hooks.shift_remove("preStop");
    }
}

fn launcher() -> String {
    format!("{}/{}", pod::TAKEOVER_DIR, pod::LAUNCHER_FILE)
}

pub(super) fn preload_variable() -> Value {
    json!({"name": "LD_PRELOAD", "value": format!("{}/{}", pod::TAKEOVER_DIR, pod::LIBRARY_FILE)})
}

/// In capitals only, which is what Go reads. BusyBox reads the others, and would send `https://`
/// URLs to the proxy in the clear.
pub(super) fn proxy_variables() -> [Value; 3] {
    let proxy = format!("http://{}:{}", pod::PROXY_ADDRESS, ports::OUTBOUND);
    [("HTTP_PROXY", &*proxy), ("HTTPS_PROXY", &proxy), ("NO_PROXY", NOT_PROXIED)]
        .map(|(name, value)| json!({"name": name, "value": value}))
}

/// Go reads `NO_PROXY` first. Python, curl and Node's libraries read this first, and so keep to
/// direct calls, which the library covers. Some of them would send `https://` URLs to a proxy whole.
fn go_only_variable() -> Value {
    json!({"name": "no_proxy", "value": "*"})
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
