//! What a pod gets if it asks for the SPIFFE Workload API.

use borough_config::{PeerName, keys, pod};
use serde_json::{Value, json};

use super::{
    Flaw, Workload, containers, list, name, obstacles, push, record::Record, sidecar::STATE_VOLUME,
};

/// Where the standard has clients look for the socket.
const ENDPOINT_VARIABLE: &str = "SPIFFE_ENDPOINT_SOCKET";

impl Workload {
    /// Also refuses a list of peers that the plane could not use.
    pub(super) fn wants_workload_api(&self) -> Result<bool, Flaw> {
        let switch = self.setting::<String>(keys::WORKLOAD_API)?;
        // The plane reads this annotation too, and knows no other spelling.
        if !matches!(switch.as_deref(), None | Some(keys::ON | keys::OFF)) {
            return Err(self.annotation_flaw(keys::WORKLOAD_API, "write \"on\" or \"off\""));
        }
        if let Some(peers) = self.setting::<String>(keys::WORKLOAD_API_PEERS)? {
            let flaw = |problem: String| self.annotation_flaw(keys::WORKLOAD_API_PEERS, problem);
            if switch.is_none() {
                return Err(flaw(format!("it needs {}: \"{}\"", keys::WORKLOAD_API, keys::ON)));
            }
            for peer in peers.split(',').map(str::trim).filter(|peer| !peer.is_empty()) {
                peer.parse::<PeerName>().map_err(|error| flaw(error.to_string()))?;
            }
        }
        if switch.as_deref() != Some(keys::ON) {
            return Ok(false);
        }
        let is_in_the_way =
            |container: &&Value| obstacles::mounts(container, pod::WORKLOAD_API_DIR);
        if let Some(container) = containers(&self.template["spec"]).find(is_in_the_way) {
            let problem = format!(
                "container {} mounts its own {}, where the socket goes",
                name(container),
                pod::WORKLOAD_API_DIR
            );
            return Err(self.annotation_flaw(keys::WORKLOAD_API, problem));
        }
        Ok(true)
    }
}

/// Adds the mount to one of the app's containers, and the variable unless it sets that itself.
pub(super) fn fit(container: &mut Value, record: &mut Record) {
    push(
        &mut container["volumeMounts"],
        json!({
            "name": STATE_VOLUME,
            "mountPath": pod::WORKLOAD_API_DIR,
            "subPath": pod::WORKLOAD_API_FOLDER,
            "readOnly": true,
        }),
    );
    let variables = container.get("env").map_or(&[][..], list);
    if variables.contains(&endpoint_variable()) {
        record.look_alike.push(look_alike_entry(container));
    } else if !variables.iter().any(|variable| name(variable) == ENDPOINT_VARIABLE) {
        push(&mut container["env"], endpoint_variable());
    }
}

/// Takes the variable out. The mount must still be there, as it shows that the container was fitted.
pub(super) fn strip(container: &mut Value, record: &Record) {
    let is_ours = |mount: &Value| {
        mount["name"] == STATE_VOLUME && mount["subPath"] == pod::WORKLOAD_API_FOLDER
    };
    let was_fitted = container.get("volumeMounts").map_or(&[][..], list).iter().any(is_ours);
    if was_fitted
        && !record.look_alike.contains(&look_alike_entry(container))
        && let Some(Value::Array(variables)) = container.get_mut("env")
    {
        variables.retain(|variable| *variable != endpoint_variable());
    }
}

fn endpoint_variable() -> Value {
    let address = format!("unix://{}/{}", pod::WORKLOAD_API_DIR, pod::SOCKET_FILE);
    json!({"name": ENDPOINT_VARIABLE, "value": address})
}

fn look_alike_entry(container: &Value) -> String {
    format!("{}/{ENDPOINT_VARIABLE}", name(container))
}
