//! What a namespace's pods may call outside the mesh. [`crate::egress`] says what it means for one call.

use std::num::NonZeroU16;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Flaw,
    policy::{Cidr, Labels, MAX_LISTED, PolicyMode, check_selector},
};
use crate::host_pattern::HostPattern;

/// Lists what some pods of its own namespace may call outside the mesh. All else is then refused.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping")]
pub struct EgressSpec {
    /// The labels that a pod must have. An empty mapping selects every pod.
    pub selector: Labels,
    #[serde(default)]
    pub mode: PolicyMode,
    /// A call passes if one rule of one Egress allows it.
    #[serde(default)]
    #[schemars(length(max = MAX_LISTED))]
    pub allow: Vec<EgressRule>,
}

/// A call must go to one of its hosts or networks, at one of its ports.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping")]
pub struct EgressRule {
    /// Host names, such as api.example.com. *.example.com is every name below example.com.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = MAX_LISTED))]
    pub hosts: Vec<HostPattern>,
    /// Addresses or networks, such as 203.0.113.0/24.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = MAX_LISTED))]
    pub networks: Vec<Cidr>,
    /// Leave it out for all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = MAX_LISTED))]
    pub ports: Vec<NonZeroU16>,
}

impl EgressSpec {
    pub fn selects(&self, labels: &Labels) -> bool {
        self.selector.iter().all(|(key, value)| labels.get(key) == Some(value))
    }

    pub(super) fn check(&self) -> Result<(), Flaw> {
        check_selector(&self.selector)?;
        for (index, rule) in self.allow.iter().enumerate() {
            let index = index.to_string();
            if rule.hosts.is_empty() && rule.networks.is_empty() {
                let problem = "give hosts or networks; every address is 0.0.0.0/0 and ::/0";
                return Err(Flaw::new(&["spec", "allow", &index], problem));
            }
            if let Some(item) = rule.networks.iter().position(is_ipv4_mapped) {
                let path = ["spec", "allow", &index, "networks", &item.to_string()];
                return Err(Flaw::new(&path, "write an IPv4 network in IPv4's own form"));
            }
        }
        Ok(())
    }
}

/// Such a network would match no call, since a call to `::ffff:192.0.2.1` counts as one to `192.0.2.1`.
fn is_ipv4_mapped(Cidr(network): &Cidr) -> bool {
    network.addr().to_canonical() != network.addr()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::document::{Document, DocumentRef, Kind};

    fn read(spec: Value) -> Result<Document, String> {
        let metadata = json!({"name": "web"});
        let object = json!({"apiVersion": "borough.mesh/v1", "kind": "Egress", "metadata": metadata, "spec": spec});
        Document::read(&object).map_err(|flaw| flaw.to_string())
    }

    #[test]
    fn an_egress_is_written_back_in_one_spelling() {
        let rule =
            json!({"hosts": ["API.Example.com."], "networks": ["192.0.2.1"], "ports": [443]});
        let document = read(json!({"selector": {}, "allow": [rule]})).unwrap();
        let rule =
            json!({"hosts": ["api.example.com"], "networks": ["192.0.2.1/32"], "ports": [443]});
        let expected = json!({"selector": {}, "mode": "enforce", "allow": [rule]});
        assert_eq!(document.to_value()["spec"], expected);
        assert_eq!(Document::read(&document.to_value()).unwrap(), document);
    }

    #[test]
    fn a_bad_rule_of_an_egress_is_refused_with_its_place_and_its_cause() {
        let many = Vec::from_iter((0..101).map(|index| format!("h{index}.example.com")));
        for (rule, place, cause) in [
            (json!({"hosts": ["*"]}), ".hosts[0]", "such as *.example.com"),
            (json!({"hosts": ["a.test", "*.com"]}), ".hosts[1]", "two labels or more"),
            (json!({"hosts": ["https://a.test/v1"]}), ".hosts[0]", "no scheme, port or path"),
            (json!({"hosts": ["192.0.2.1"]}), ".hosts[0]", "under networks"),
            (json!({"hosts": []}), ".hosts", "list one or more"),
            (json!({"hosts": many}), ".hosts", "list 100 at most"),
            (json!({"host": ["a.test"]}), ".host", "did you mean hosts?"),
            (json!({"networks": ["10.0.0.1/8"]}), ".networks[0]", "no host bits"),
            (json!({"networks": ["::ffff:10.0.0.1"]}), ".networks[0]", "IPv4's own form"),
            (json!({"hosts": ["a.test"], "ports": []}), ".ports", "list one or more"),
            (json!({"hosts": ["a.test"], "ports": null}), ".ports", "it has no value"),
            (json!({"hosts": ["a.test"], "ports": ["https"]}), ".ports[0]", "a port number"),
            (json!({"ports": [443]}), "", "give hosts or networks"),
            (json!({}), "", "it says nothing"),
        ] {
            let flaw = read(json!({"selector": {}, "allow": [rule]})).unwrap_err();
            assert!(flaw.starts_with(&format!("spec.allow[0]{place}: ")), "{flaw}");
            assert!(flaw.contains(cause), "{flaw}");
        }
    }

    #[test]
    fn an_egress_needs_a_selector_that_a_pod_can_match() {
        for (spec, cause) in [
            (json!({}), "missing field `selector`"),
            (json!({"selector": {"app": "a b"}}), "no pod can have the label"),
            (json!({"selector": {"matchLabels": {"app": "web"}}}), "write the labels themselves"),
        ] {
            let flaw = read(spec).unwrap_err();
            assert!(flaw.contains(cause), "{flaw}");
        }
    }

    #[test]
    fn the_config_map_of_an_egress_is_for_every_plane() {
        let reference = DocumentRef::of_config_map("borough.egress.web").unwrap();
        assert_eq!((reference.kind, &reference.plane), (Kind::Egress, &None));
        assert_eq!(reference.to_string(), "borough.egress.web");
        // This is an object of the plane `egress/main`.
        assert_eq!(DocumentRef::of_config_map("borough.egress.main.trust"), None);
    }
}
