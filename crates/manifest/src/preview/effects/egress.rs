//! What pods may call outside the mesh, by the Egress documents.

use borough_config::document::{Document, EgressRule, PolicyMode};

use super::{Facts, Topic, callers::target, documents::Documents};

pub(super) fn facts(documents: &Documents, facts: &mut Facts) {
    for held in &documents.held {
        let Document::Egress(egress) = &held.document else { continue };
        let pods = target(&egress.spec.selector, &held.namespace);
        if egress.spec.mode == PolicyMode::Audit {
            let name = &egress.metadata.name;
            let statement = format!("the Egress {name} audits {pods}, and refuses nothing");
            facts.add(Topic::Egress, &pods, statement);
            continue;
        }
        let statement = format!("{pods} may call outside the mesh only what an Egress lists");
        facts.add(Topic::Egress, &pods, statement);
        for rule in &egress.spec.allow {
            let ports = ports_in_words(rule);
            let hosts = rule.hosts.iter().map(ToString::to_string);
            for listed in hosts.chain(rule.networks.iter().map(ToString::to_string)) {
                let statement = format!("an Egress lists {listed} for {pods}, at {ports}");
                facts.add(Topic::Egress, listed, statement);
            }
        }
    }
}

fn ports_in_words(rule: &EgressRule) -> String {
    let mut ports = rule.ports.clone();
    ports.sort_unstable();
    match Vec::from_iter(ports.iter().map(ToString::to_string)).as_slice() {
        [] => "every port".to_owned(),
        [port] => format!("port {port}"),
        several => format!("ports {}", several.join(", ")),
    }
}
