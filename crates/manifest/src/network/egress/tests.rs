use super::*;

/// The NetworkPolicy of an Egress of `shop`, and how it differs.
fn fence(mode: &str, allow: Value, options: Value) -> (Option<Value>, Vec<String>) {
    let spec = json!({"selector": {"app": "web"}, "mode": mode, "allow": allow});
    let egress = json!({"name": "web", "isBroken": false, "spec": spec});
    let egress = serde_json::from_value(egress).unwrap();
    let fence = EgressFence {
        namespace: &"shop".parse().unwrap(),
        members: &["mesh".to_owned(), "shop".to_owned()].into(),
        peer_namespaces: &["bank".to_owned()].into(),
        options: &serde_json::from_value(options).unwrap(),
    };
    (fence.network_policy(&egress), fence.differences(&egress))
}

/// The rules after those for DNS, the members and the peers.
fn own_rules(allow: Value, options: Value) -> (Vec<Value>, Vec<String>) {
    let (policy, differences) = fence("enforce", allow, options);
    (policy.unwrap()["spec"]["egress"].as_array().unwrap()[3..].to_vec(), differences)
}

#[test]
fn an_egress_with_no_rule_leaves_only_dns_and_the_mesh_open() {
    let policy = fence("enforce", json!([]), json!({"dns": ["169.254.20.10"]})).0.unwrap();
    assert_eq!(policy["metadata"]["name"], "borough.fence.web");
    assert_eq!(policy["spec"]["podSelector"]["matchLabels"], json!({"app": "web"}));
    assert_eq!(policy["spec"]["podSelector"]["matchExpressions"][0]["key"], keys::ROLE);
    let [dns, members, peers] = &policy["spec"]["egress"].as_array().unwrap()[..] else {
        panic!("{policy}");
    };
    assert_eq!(dns["to"][0]["podSelector"]["matchLabels"]["k8s-app"], "kube-dns");
    assert_eq!(dns["to"][1]["ipBlock"]["cidr"], "169.254.20.10/32");
    let listed =
        |rule: &Value| rule["to"][0]["namespaceSelector"]["matchExpressions"][0]["values"].clone();
    assert_eq!(listed(members), json!(["mesh", "shop"]));
    assert_eq!((listed(peers), &peers["ports"]), (json!(["bank"]), &json!([tcp(7643)])));
}

#[test]
fn an_egress_in_audit_gets_no_fence() {
    assert_eq!(fence("audit", json!([]), json!({})).0, None);
}

#[test]
fn a_network_is_fenced_exactly() {
    let (rules, differences) =
        own_rules(json!([{"networks": ["192.0.2.0/24"], "ports": [5432]}]), json!({}));
    assert_eq!(
        rules,
        [json!({"to": [{"ipBlock": {"cidr": "192.0.2.0/24"}}], "ports": [tcp(5432)]})]
    );
    assert!(differences.is_empty());
}

#[test]
fn a_host_opens_its_ports_at_public_addresses_only() {
    let allow =
        json!([{"hosts": ["a.test"], "ports": [443]}, {"hosts": ["b.test"], "ports": [443]}]);
    let options = json!({"clusterNetworks": ["2001:db8::/56", "0.0.0.0/0", "fd00::/8"]});
    let (rules, differences) = own_rules(allow, options);
    let to = json!([
        {"ipBlock": {"cidr": "0.0.0.0/0", "except": PRIVATE_NETWORKS}},
        {"ipBlock": {"cidr": "2000::/3", "except": ["2001:db8::/56"]}},
    ]);
    assert_eq!(rules, [json!({"to": to, "ports": [tcp(443)]})]);
    assert!(differences[1].starts_with("allow[1] of the Egress web: a NetworkPolicy cannot name"));
}

#[test]
fn a_service_of_the_cluster_opens_its_namespace_and_no_public_address() {
    for host in ["db.data.svc.cluster.local", "db-0.db.data.svc", "*.data.svc.cluster.local"] {
        let (rules, differences) = own_rules(json!([{"hosts": [host]}]), json!({}));
        let to = json!([{"namespaceSelector": {"matchLabels": {NAME_LABEL: "data"}}}]);
        assert_eq!(rules, [json!({"to": to, "ports": [{"protocol": "TCP"}]})], "{host}");
        assert!(differences[0].contains("cannot name a Service"));
    }
}

#[test]
fn the_api_server_is_open_only_at_an_address_that_is_given() {
    let allow = json!([{"hosts": ["kubernetes.default.svc.cluster.local"]}]);
    let (rules, differences) = own_rules(allow.clone(), json!({}));
    assert!(rules.is_empty() && differences[0].contains("--api-server"));

    let (rules, differences) = own_rules(allow, json!({"apiServers": ["10.0.0.1:6443"]}));
    assert_eq!(
        rules,
        [json!({"to": [{"ipBlock": {"cidr": "10.0.0.1/32"}}], "ports": [tcp(6443)]})]
    );
    assert!(differences.is_empty());
}

#[test]
fn a_private_network_may_be_a_services_which_the_fence_cannot_match() {
    let (_, differences) = own_rules(json!([{"networks": ["10.96.0.1"]}]), json!({}));
    assert!(differences[0].contains("--api-server"), "{differences:?}");
}
