//! What `federation status` prints.

use std::time::SystemTime;

use borough_api::v1::{Peer, PeersResponse};
use borough_config::PlaneRef;
use serde_json::{Value, json};

use super::cells::unless_empty;

pub fn text(listed: &PeersResponse) -> String {
    listed.peers.iter().map(peer).collect::<Vec<_>>().join("\n")
}

pub fn json(plane: &PlaneRef, listed: &PeersResponse) -> Value {
    let peers = listed.peers.iter().map(|peer| {
        let roots = peer.roots.iter().map(|root| json!({"fingerprint": root.fingerprint, "expiry": root.expiry.map(|time| time.to_string())}));
        let exports = peer.exports.iter().map(|export| json!({"service": export.service, "exported": export.obstacle.is_empty(), "obstacle": unless_empty(&export.obstacle)}));
        let imports = peer.imports.iter().map(|import| json!({"service": import.service, "hosts": import.hosts, "endpoints": import.endpoints}));
        json!({
            "name": peer.name,
            "trustDomain": peer.trust_domain,
            "endpoint": peer.endpoint,
            "cluster": if peer.same_cluster { "same" } else { "other" },
            "sibling": peer.is_sibling,
            "connected": peer.connected,
            "error": unless_empty(&peer.error),
            "roots": roots.collect::<Value>(),
            "rootsSequence": peer.roots_sequence,
            "namespaces": peer.namespaces,
            "absentNamespaces": peer.absent_namespaces,
            "acceptedNamespaces": peer.accepted_namespaces,
            "exports": exports.collect::<Value>(),
            "imports": imports.collect::<Value>(),
        })
    });
    json!({"plane": plane.to_string(), "peers": peers.collect::<Value>()})
}

pub fn cluster(is_same: bool) -> &'static str {
    if is_same { "this cluster" } else { "another cluster" }
}

fn peer(peer: &Peer) -> String {
    let link = if peer.connected {
        "connected".to_owned()
    } else {
        format!("not connected: {}", peer.error)
    };
    let namespaces = peer.namespaces.iter().map(|name| {
        if peer.absent_namespaces.contains(name) {
            format!("{name} (not its member)")
        } else {
            name.clone()
        }
    });
    let roots = peer.roots.iter().map(|root| {
        let expiry =
            root.expiry.and_then(|time| time.try_into().ok()).unwrap_or(SystemTime::UNIX_EPOCH);
        format!("{}, until {}", root.fingerprint, super::date(expiry))
    });
    let exports = peer.exports.iter().map(|export| match unless_empty(&export.obstacle) {
        Some(obstacle) => format!("{} is not exported: {obstacle}", export.service),
        None => export.service.clone(),
    });
    let imports = peer.imports.iter().map(|import| {
        format!(
            "{}, with {} endpoint{}",
            import.hosts.join(" or "),
            import.endpoints,
            if import.endpoints == 1 { "" } else { "s" }
        )
    });
    let accepted =
        if peer.connected { peer.accepted_namespaces.join(", ") } else { "not known".to_owned() };
    let fields: [(&str, Vec<String>); 7] = [
        (
            "plane",
            vec![format!(
                "{} at {}, in {}",
                peer.trust_domain,
                peer.endpoint,
                if peer.is_sibling {
                    "this namespace, as a sibling"
                } else {
                    cluster(peer.same_cluster)
                }
            )],
        ),
        ("state", vec![link]),
        ("roots", roots.collect()),
        ("we trust", vec![namespaces.collect::<Vec<_>>().join(", ")]),
        ("it trusts", vec![accepted]),
        ("exports", exports.collect()),
        ("imports", imports.collect()),
    ];
    let lines = fields.map(|(label, values)| {
        let values = values.join(&format!("\n{:13}", ""));
        format!("  {label:<11}{}\n", unless_empty(&values).unwrap_or("none"))
    });
    format!("{}\n{}", peer.name, lines.concat())
}
