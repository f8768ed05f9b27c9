use borough_api::v1::uncaptured_service::Reason;
use borough_cluster::model::{Service, Snapshot, TargetPort};

use super::{fixtures::*, *};

fn endpoints(directory: &Directory) -> Vec<&str> {
    directory.catalog.0["shop/web"].endpoints.keys().map(String::as_str).collect()
}

#[test]
fn nothing_is_published_before_every_kind_is_listed_or_when_nothing_changed() {
    let shop = config().plane.namespace;
    let whole = snapshot(vec![pod("web-1")], vec![], vec![]);
    assert!(
        build::member(&config(), &[].into(), &shop, &Snapshot { slices: None, ..whole.clone() })
            .is_none()
    );
    let member = || build::member(&config(), &[].into(), &shop, &whole).unwrap();
    let directory =
        Directory::new(&config(), Default::default()).with_member(&shop, member()).unwrap();
    assert!(directory.with_member(&shop, member()).is_none());
}

#[test]
fn an_endpoint_carries_the_identity_of_a_meshed_pod_only() {
    let foreign = Pod { plane: Some("shop/green".parse().unwrap()), ..pod("web-2") };
    let slices = vec![slice("web", 8080, &[("web-1", true), ("web-2", true)])];
    let directory = directory(vec![pod("web-1"), foreign], vec![service("web")], slices);
    let endpoints = &directory.catalog.0["shop/web"].endpoints;
    assert_eq!(endpoints["web-1"].spiffe_id, "spiffe://main.shop.borough/ns/shop/sa/web");
    assert_eq!(endpoints["web-2"].spiffe_id, "");
}

#[test]
fn a_listed_pod_that_is_not_known_is_no_endpoint() {
    let slices = vec![slice("web", 8080, &[("web-1", true), ("web-9", true)])];
    assert_eq!(endpoints(&directory(vec![pod("web-1")], vec![service("web")], slices)), ["web-1"]);
}

#[test]
fn terminating_pods_serve_only_when_none_is_ready() {
    let with = |ready| {
        let slices = vec![slice("web", 8080, &[("web-1", false), ("web-2", ready)])];
        directory(vec![pod("web-1"), pod("web-2")], vec![service("web")], slices)
    };
    assert_eq!(endpoints(&with(true)), ["web-2"]);
    assert_eq!(endpoints(&with(false)), ["web-1", "web-2"]);
}

#[test]
fn a_named_target_port_resolves_per_pod_halfway_through_a_rollout() {
    let new = Pod { ports: vec![(Some("http".into()), 9090)], ..pod("web-2") };
    let slices =
        vec![slice("web", 8080, &[("web-1", true)]), slice("web", 9090, &[("web-2", true)])];
    let directory = directory(vec![pod("web-1"), new], vec![service("web")], slices);
    let targets = directory.catalog.0["shop/web"].endpoints.values().map(|e| e.target_ports[&80]);
    assert_eq!(targets.collect::<Vec<_>>(), [8080, 9090]);
}

#[test]
fn a_pod_opens_its_declared_and_targeted_ports_and_reserves_its_probed_ones_too() {
    let mut undeclared = service("web");
    undeclared.ports[0].target = TargetPort::Number(7000);
    let probed = Pod { probed_ports: [9000].into(), ..pod("web-1") };
    let directory = directory(vec![probed], vec![undeclared, service("db")], vec![]);
    let local = &directory.pod(&"web-1".parse().unwrap()).unwrap().local;
    assert_eq!(local.open_ports, [7000, 8080]);
    assert_eq!(local.reserved_ports, [7000, 8080, 9000]);
    assert_eq!(local.services, ["shop/web"]);
    assert!(local.is_running);
}

#[test]
fn a_service_is_captured_when_it_has_a_meshed_pod_or_no_pod_yet() {
    let pods = vec![pod("web-1"), Pod { plane: None, ..pod("plain-1") }];
    let directory = directory(pods, ["web", "plain", "future"].map(service).into(), vec![]);
    let captured = |name: &str| directory.catalog.0[name].spec.capture;
    assert_eq!(["shop/web", "shop/plain", "shop/future"].map(captured), [true, false, true]);
}

#[test]
fn a_service_that_cannot_be_captured_is_reported_with_its_reason() {
    for (service, reason) in [
        (Service { headless: true, ..service("web") }, Reason::NotTcp),
        (Service { has_other_ports: true, ..service("web") }, Reason::NotTcp),
        (Service { opted_out: true, ..service("web") }, Reason::OptedOut),
    ] {
        let gossiping = Pod { has_other_ports: service.headless, ..pod("web-1") };
        let directory = directory(vec![gossiping], vec![service], vec![]);
        assert_eq!(directory.catalog.0["shop/web"].spec.by_address, reason == Reason::NotTcp);
        assert!(!directory.catalog.0["shop/web"].spec.capture);
        assert_eq!(
            directory.member(&config().plane.namespace).unwrap().uncaptured[0].reason(),
            reason
        );
    }
}

/// A peer that exports `shop/web` and `other/web`, and to which `exports` go.
pub(super) fn peer(cluster: &str, exports: &[&str]) -> FederatedPeer {
    let domain = "east".parse().unwrap();
    let now = std::time::SystemTime::now();
    let root = borough_pki::Authority::generate(TrustDomain::clone(&domain), now).unwrap().roots()
        [0]
    .to_vec();
    let spec = serde_json::json!({
        "trustDomain": "east", "endpoint": "east:1", "cluster": cluster, "namespaces": ["shop", "other"], "exports": exports, "roots": {"keys": []},
    });
    let imports = Catalog(
        ["shop/web", "other/web", "unlisted/web"].map(|key| (key.into(), Arc::default())).into(),
    );
    let roots = borough_pki::Roots::new(&domain, 1, [root]).unwrap();
    let record =
        serde_json::json!({"configMapUid": "", "spec": spec, "superseded": [], "absent": []});
    FederatedPeer::new(serde_json::from_value(record).unwrap(), roots, imports, now)
}

#[test]
fn an_import_gets_its_usual_name_only_in_this_cluster_and_outside_the_members() {
    let keys = |cluster| {
        let directory = directory(vec![], vec![], vec![])
            .with_peers([("east".parse().unwrap(), peer(cluster, &[]))].into());
        directory.unwrap().catalog.0.keys().map(ToString::to_string).collect::<Vec<_>>()
    };
    assert_eq!(keys("same"), ["other/web", "other/web@east", "shop/web@east"]);
    assert_eq!(keys("other"), ["other/web@east", "shop/web@east"]);
}

#[test]
fn an_export_holds_meshed_endpoints_only_and_opens_only_its_services_pods() {
    let pods = vec![
        pod("web-1"),
        Pod { plane: None, ..pod("web-2") },
        pod("db-1"),
        Pod { plane: None, ..pod("plain-1") },
    ];
    let slices = vec![slice("web", 8080, &[("web-1", true), ("web-2", true)])];
    let peer = peer("same", &["shop/web", "shop/db:81", "shop/plain", "shop/gone", "lab/web"]);
    let directory = directory(pods, ["web", "db", "plain"].map(service).into(), slices);
    let directory = directory.with_peers([("east".parse().unwrap(), peer)].into()).unwrap();

    let (_, _, exports) = directory.peers().next().unwrap();
    assert_eq!(exports.catalog.0.len(), 1);
    assert_eq!(exports.catalog.0["shop/web"].endpoints.keys().collect::<Vec<_>>(), ["web-1"]);
    assert!(!exports.catalog.0["shop/web"].endpoints["web-1"].opens_any_port);
    let obstacles = [
        ExportObstacle::NotMember,
        ExportObstacle::NoPort,
        ExportObstacle::NoService,
        ExportObstacle::NotMeshed,
    ];
    assert_eq!(exports.obstacles.values().copied().collect::<Vec<_>>(), obstacles);
    let opened =
        |uid: &str| directory.local_pod(directory.pod(&uid.parse().unwrap()).unwrap()).exports;
    assert_eq!((&opened("web-1")["east"].ports[..], opened("db-1").len()), (&[8080][..], 0));
}

#[test]
fn no_route_is_exported_to_a_peer() {
    let shop = config().plane.namespace;
    let objects = snapshot(vec![pod("web-1")], vec![service("web")], vec![]);
    let mut member = build::member(&config(), &[].into(), &shop, &objects).unwrap();
    let route = serde_json::json!({
        "name": "a", "created": 0, "isReal": false, "kind": "HTTPRoute", "spec": {"parentRefs": [{"kind": "Service", "name": "web"}]},
    });
    let in_force = [("a".to_owned(), serde_json::from_value(route).unwrap())].into();
    apply_routes(&mut member, &shop, Arc::new(AdmittedRoutes { in_force, admissions: vec![] }));
    let directory =
        Directory::new(&config(), Default::default()).with_member(&shop, member).unwrap();
    let peers = [("east".parse().unwrap(), peer("same", &["shop/web"]))].into();
    let directory = directory.with_peers(peers).unwrap();

    assert!(directory.catalog.0["shop/web"].spec.routes.is_some());
    assert_eq!(directory.peers().next().unwrap().2.catalog.0["shop/web"].spec.routes, None);
}

#[test]
fn a_member_cannot_fill_the_other_members_proxies() {
    let names: Vec<_> = (0..100).map(|index| format!("web-{index}")).collect();
    let pods = names
        .iter()
        .map(|name| Pod { opaque_ports: (8000..9000).collect(), ..pod(name) })
        .collect();
    let listed: Vec<_> = names.iter().map(|name| (name.as_str(), true)).collect();
    let services: Vec<_> =
        (0..400).map(|index| Service { name: format!("s{index}"), ..service("web") }).collect();
    let slices = services.iter().map(|service| slice(&service.name, 8080, &listed)).collect();
    let directory = directory(pods, services, slices);

    assert_eq!(directory.member(&config().plane.namespace).unwrap().breaches.len(), 1);
    assert_eq!(directory.catalog.0.len(), 400);
    assert_eq!(directory.catalog.0["shop/s0"].endpoints["web-0"].opaque_ports, [8080]);
    assert!(
        directory
            .catalog
            .0
            .values()
            .any(|service| service.endpoints.is_empty() && service.spec.capture)
    );
}

#[test]
fn proxies_are_told_of_every_members_meshed_pods_ready_or_not() {
    let unready = Pod {
        is_ready: false,
        other_address: "fd00::1".parse().ok(),
        opaque_ports: [7000].into(),
        ..pod("web-1")
    };
    let pods = vec![
        unready,
        Pod { plane: None, ..pod("plain-1") },
        Pod { finished: true, ..pod("job-1") },
        bank_pod("vault-1"),
    ];
    let catalog = directory(pods, vec![], vec![]).catalog_for_proxies();
    let uids = |key: &str| Vec::from_iter(catalog.0[key].endpoints.keys().map(String::as_str));
    assert_eq!(["shop/*", "bank/*"].map(uids), [["web-1"], ["vault-1"]]);
    let web = &catalog.0["shop/*"].endpoints["web-1"];
    assert!(web.opens_any_port);
    assert_eq!(web.other_address, "fd00::1");
    assert_eq!(web.opaque_ports, [7000]);
}

#[test]
fn what_has_not_changed_is_shared_with_the_directory_before() {
    let services = vec![service("web"), Service { selector: [].into(), ..service("db") }];
    let before = directory(vec![pod("web-1")], services.clone(), vec![]);
    let shop = config().plane.namespace;
    let unready = snapshot(vec![Pod { is_ready: false, ..pod("web-1") }], services, vec![]);
    let member = build::member(&config(), &[].into(), &shop, &unready).unwrap();
    let after = before.with_member(&shop, member).unwrap().catalog_for_proxies();
    for key in ["shop/*", "shop/web", "shop/db"] {
        assert!(Arc::ptr_eq(&before.catalog_for_proxies().0[key], &after.0[key]), "{key}");
    }
}

/// Checks that proxies are told that `shop` is unknown, for this reason, and that `bank` is served.
fn assert_only_shop_is_withheld(directory: &Directory, reason: &str) {
    let shop = config().plane.namespace;
    assert_eq!(Vec::from_iter(directory.unknown_namespaces()), [&shop]);
    let breaches = &directory.member(&shop).unwrap().breaches;
    assert!(breaches.len() == 1 && breaches[0].contains(reason), "{breaches:?}");
    assert_eq!(Vec::from_iter(directory.pods().map(|entry| &entry.pod.name)), ["vault-1"]);
}

#[test]
fn a_member_whose_meshed_pods_do_not_fit_in_a_proxy_is_withheld() {
    let ports = Vec::from_iter((1..=30_000).map(|port| (None, port)));
    let large = (0..10).map(|index| Pod { ports: ports.clone(), ..pod(&format!("large-{index}")) });
    let directory = directory(large.chain([bank_pod("vault-1")]).collect(), vec![], vec![]);
    assert_only_shop_is_withheld(&directory, "meshed pods");
}

#[test]
fn a_member_whose_services_all_select_all_its_pods_is_withheld() {
    let pods = (0..500).map(|index| pod(&format!("web-{index}"))).chain([bank_pod("vault-1")]);
    let services = (0..500).map(|index| Service { name: format!("s{index}"), ..service("web") });
    assert_only_shop_is_withheld(&directory(pods.collect(), services.collect(), vec![]), "pairs");
}

#[test]
fn a_member_whose_slices_repeat_a_pod_with_many_ports_is_withheld() {
    let large = Pod { ports: (1..=2000).map(|port| (None, port)).collect(), ..pod("web-1") };
    let headless = Service { headless: true, ..service("web") };
    let slices = vec![slice("web", 8080, &[("web-1", true); 1000])];
    let directory = directory(vec![large, bank_pod("vault-1")], vec![headless], slices);
    assert_only_shop_is_withheld(&directory, "pairs");
}

#[test]
fn a_service_with_no_selector_exports_no_pod_that_it_names() {
    let mut listing = slice("web", 8080, &[("vault-1", true)]);
    listing.endpoints[0].address = bank_pod("vault-1").address;
    let selectorless = Service { selector: [].into(), ..service("web") };
    let directory = directory(vec![bank_pod("vault-1")], vec![selectorless], vec![listing]);
    let peers = [("east".parse().unwrap(), peer("same", &["shop/web"]))];
    let directory = directory.with_peers(peers.into()).unwrap();

    assert_eq!(endpoints(&directory), ["vault-1"]);
    let (_, _, exports) = directory.peers().next().unwrap();
    assert!(exports.catalog.0.is_empty());
    assert_eq!(Vec::from_iter(exports.obstacles.values()), [&ExportObstacle::NoSelector]);
    assert!(directory.local_pod(directory.pods().next().unwrap()).exports.is_empty());
}
