//! The names of resources, as pages show them.

use borough_api::v1::Resource;
use borough_config::connect::SESSION_KIND;

/// As the CLI writes an identity: `NAMESPACE/sa/NAME[@PEER]`. Else `NAMESPACE/NAME`.
pub fn full_name(resource: &Resource) -> String {
    let Resource { kind, namespace, name, peer } = resource;
    let at = if peer.is_empty() { "" } else { "@" };
    match kind.as_str() {
        "ServiceAccount" => format!("{namespace}/sa/{name}{at}{peer}"),
        SESSION_KIND => format!("{namespace}/connect/{name}{at}{peer}"),
        "Namespace" => format!("ns/{name}{at}{peer}"),
        "Service" => format!("{namespace}/svc/{name}"),
        _ if resource.is_host() => name.clone(),
        "Outside" => "outside the mesh".to_owned(),
        _ => format!("{namespace}/{name}"),
    }
}
