use borough_api::v1::{RouteRule, ServiceRoutes, route_filter::Kind};
use borough_cluster::model::{Pod, Service, ServicePort, Slice, SliceEndpoint, TargetPort};
use serde_json::{Value, json};

use super::*;
use crate::directory::{build, fixtures::*, tests::peer};

/// A route of this kind, with the age `created`. Its ID is its name.
fn route(kind: &str, name: &str, created: i64, parents: Value, rules: Value) -> RoutingDocument {
    let mut parents = parents;
    for parent in parents.as_array_mut().unwrap() {
        parent["kind"] = json!("Service");
    }
    document(kind, name, created, json!({"parentRefs": parents, "rules": rules}))
}

fn document(kind: &str, name: &str, created: i64, spec: Value) -> RoutingDocument {
    let record =
        json!({"name": name, "created": created, "isReal": false, "kind": kind, "spec": spec});
    serde_json::from_value(record).unwrap()
}

/// The HTTPRoute `a`, with one parent and one rule.
fn simple(parent: Value, rule: Value) -> Vec<RoutingDocument> {
    vec![route("HTTPRoute", "a", 0, json!([parent]), json!([rule]))]
}

fn to(backend: Value) -> Value {
    json!({"backendRefs": [backend]})
}

fn web() -> Service {
    let port = |name: &str, port| ServicePort {
        name: name.into(),
        port,
        target: TargetPort::Number(8080),
    };
    Service { ports: vec![port("http", 80), port("grpc", 90)], ..service("web") }
}

fn selectorless(name: &str) -> Service {
    Service { selector: [].into(), ..service(name) }
}

fn listing(service: &str, address: [u8; 4]) -> Slice {
    let endpoint = SliceEndpoint {
        pod_uid: None,
        address: Some(address.into()),
        ready: true,
        hostname: None,
        zone: None,
        topology: Default::default(),
    };
    Slice { endpoints: vec![endpoint], ..slice(service, 8080, &[]) }
}

/// Adds or replaces a member. `shop` has the pod `web-1` and `bank` the pod `vault-1`.
fn with(
    directory: &Directory,
    namespace: &str,
    services: Vec<Service>,
    slices: Vec<Slice>,
    documents: Vec<RoutingDocument>,
) -> Directory {
    let vault = Pod { address: Some([10, 0, 0, 2].into()), ..bank_pod("vault-1") };
    let plain = Pod { plane: None, address: Some([10, 0, 0, 3].into()), ..pod("plain-1") };
    let pods = if namespace == "shop" { vec![pod("web-1"), plain] } else { vec![vault] };
    let namespace = namespace.parse().unwrap();
    let snapshot = snapshot(pods, services, slices);
    let mut member = build::member(&config(), &[].into(), &namespace, &snapshot).unwrap();
    let in_force = documents.into_iter().map(|document| (document.name.clone(), document));
    let routes = AdmittedRoutes { in_force: in_force.collect(), admissions: Vec::new() };
    apply_routes(&mut member, &namespace, Arc::new(routes));
    directory.with_member(&namespace, member).unwrap_or_else(|| directory.clone())
}

/// `shop` has `web`, these further Services and these routes. `bank` has the Service `vault`.
fn shop(more: Vec<Service>, slices: Vec<Slice>, documents: Vec<RoutingDocument>) -> Directory {
    let empty = Directory::new(&config(), Default::default());
    let bank = with(&empty, "bank", vec![service("vault")], vec![], vec![]);
    with(&bank, "shop", [vec![web()], more].concat(), slices, documents)
}

fn outcome<'a>(directory: &'a Directory, namespace: &str, id: &str) -> &'a ParentOutcome {
    directory.route_outcomes(&namespace.parse().unwrap(), id)[0]
}

fn refusal(directory: &Directory, namespace: &str, id: &str) -> &'static str {
    outcome(directory, namespace, id).ports.as_ref().unwrap_err().reason
}

fn unresolved(directory: &Directory) -> &Problem {
    outcome(directory, "shop", "a").unresolved.as_ref().unwrap()
}

fn routes_of<'a>(directory: &'a Directory, key: &str) -> Option<&'a ServiceRoutes> {
    directory.catalog.0[key].spec.routes.as_ref()
}

fn first_rule(directory: &Directory) -> &RouteRule {
    &routes_of(directory, "shop/web").unwrap().tables[0].rules[0]
}

/// The names of the routes at a port of `shop/web`, in their order.
fn names_at(directory: &Directory, port: u16) -> Vec<&str> {
    let table = routes_of(directory, "shop/web").and_then(|routes| routes.at_port(port));
    let rules = table.into_iter().flat_map(|table| &table.rules);
    rules.map(|rule| rule.name.as_ref().unwrap().name.as_str()).collect()
}

fn consumer_tables<'a>(directory: &'a Directory, namespace: &str) -> Vec<&'a String> {
    let routes = directory.consumer_routes(&namespace.parse().unwrap());
    routes.into_iter().flat_map(|routes| routes.compiled.tables.keys()).collect()
}

#[test]
fn routes_merge_at_each_port_by_age_and_then_by_name() {
    let at =
        |name, created, parent| route("HTTPRoute", name, created, json!([parent]), json!([{}]));
    let directory = shop(
        vec![],
        vec![],
        vec![
            at("c", 1, json!({"name": "web"})),
            at("b", 2, json!({"name": "web", "port": 80})),
            at("a", 2, json!({"name": "web", "sectionName": "http"})),
        ],
    );
    assert_eq!(names_at(&directory, 80), ["c", "a", "b"]);
    assert_eq!(names_at(&directory, 90), ["c"]);
}

#[test]
fn a_route_that_names_a_port_twice_is_attached_once() {
    let parents = json!([{"name": "web"}, {"name": "web", "port": 80}]);
    let directory = shop(vec![], vec![], vec![route("HTTPRoute", "a", 0, parents, json!([{}]))]);
    assert_eq!(names_at(&directory, 80), ["a"]);
}

#[test]
fn a_grpc_route_takes_its_port_from_older_http_routes() {
    let only_grpc = json!([{"name": "web", "port": 90}]);
    let directory = shop(
        vec![],
        vec![],
        vec![
            route("HTTPRoute", "all", 0, json!([{"name": "web"}]), json!([{}])),
            route("HTTPRoute", "loser", 0, only_grpc.clone(), json!([{}])),
            route("GRPCRoute", "grpc", 9, only_grpc, json!([{}])),
        ],
    );
    assert_eq!([80, 90].map(|port| names_at(&directory, port)), [["all"], ["grpc"]]);
    assert_eq!(refusal(&directory, "shop", "loser"), "Conflicted");
}

#[test]
fn a_missing_headless_or_opted_out_service_or_a_missing_port_is_no_parent() {
    let services = vec![
        Service { headless: true, ..service("pods") },
        Service { opted_out: true, ..service("out") },
    ];
    for parent in [
        json!({"name": "gone"}),
        json!({"name": "pods"}),
        json!({"name": "out"}),
        json!({"name": "web", "port": 81}),
        json!({"name": "web", "port": 80, "sectionName": "grpc"}),
    ] {
        let directory = shop(services.clone(), vec![], simple(parent.clone(), json!({})));
        assert_eq!(refusal(&directory, "shop", "a"), "NoMatchingParent", "{parent}");
        assert!(directory.catalog.0.values().all(|service| service.spec.routes.is_none()));
    }
}

#[test]
fn a_parent_with_no_meshed_pod_is_captured_only_while_it_has_a_route() {
    for parent in [selectorless("front"), service("plain")] {
        let key = format!("shop/{}", parent.name);
        let is_captured = |documents| {
            let directory = shop(vec![parent.clone()], vec![], documents);
            let spec = &directory.catalog.0[key.as_str()].spec;
            (spec.capture, spec.by_address)
        };
        assert_eq!(is_captured(simple(json!({"name": parent.name}), json!({}))), (true, true));
        assert_eq!(is_captured(vec![]), (false, false));
    }
}

#[test]
fn a_missing_backend_keeps_its_share_and_heals_when_the_service_appears() {
    let documents =
        simple(json!({"name": "web"}), to(json!({"name": "next", "port": 80, "weight": 7})));
    let before = shop(vec![], vec![], documents.clone());
    let backend = &first_rule(&before).backends[0];
    assert_eq!((backend.service.as_str(), backend.weight), ("", 7));
    assert_eq!(unresolved(&before).reason, "BackendNotFound");
    assert!(unresolved(&before).message.starts_with("spec.rules[0].backendRefs[0]: "));

    let after = shop(vec![service("next")], vec![], documents);
    assert_eq!(first_rule(&after).backends[0].service, "shop/next");
    assert_eq!(outcome(&after, "shop", "a").unresolved, None);
}

#[test]
fn a_backend_of_another_kind_or_at_a_missing_port_is_invalid() {
    for (backend, reason) in [
        (json!({"kind": "ServiceImport", "name": "web", "port": 80}), "InvalidKind"),
        (json!({"name": "web", "port": 81}), "BackendNotFound"),
    ] {
        let directory = shop(vec![], vec![], simple(json!({"name": "web"}), to(backend)));
        assert_eq!(unresolved(&directory).reason, reason);
        assert_eq!(first_rule(&directory).backends[0].service, "");
    }
}

#[test]
fn a_producer_can_neither_send_nor_mirror_calls_to_what_is_not_its_own() {
    let services = vec![selectorless("theirs"), selectorless("outside")];
    let slices = vec![listing("theirs", [10, 0, 0, 2]), listing("outside", [192, 0, 2, 9])];
    for target in [
        json!({"namespace": "bank", "name": "vault", "port": 80}),
        json!({"name": "theirs", "port": 80}),
        json!({"name": "outside", "port": 80}),
    ] {
        let mut rule = to(target.clone());
        rule["filters"] =
            json!([{"type": "RequestMirror", "requestMirror": {"backendRef": target}}]);
        let directory =
            shop(services.clone(), slices.clone(), simple(json!({"name": "web"}), rule));
        assert_eq!(unresolved(&directory).reason, "RefNotPermitted", "{target}");
        assert_eq!(first_rule(&directory).backends[0].service, "");
        assert_eq!(first_rule(&directory).filters, []);
    }
}

#[test]
fn a_backend_with_no_selector_leads_to_its_own_members_pod_though_another_claims_the_address() {
    let documents = simple(json!({"name": "web"}), to(json!({"name": "own", "port": 80})));
    let directory = shop(vec![selectorless("own")], vec![listing("own", [10, 0, 0, 1])], documents);
    let bank = "bank".parse().unwrap();
    let clashing = snapshot(vec![bank_pod("vault-1")], vec![], vec![]);
    let clashing = build::member(&config(), &[].into(), &bank, &clashing).unwrap();
    let directory = directory.with_member(&bank, clashing).unwrap();
    assert_eq!(first_rule(&directory).backends[0].service, "shop/own");
    assert_eq!(Vec::from_iter(directory.catalog.0["shop/own"].endpoints.keys()), ["web-1"]);
}

#[test]
fn a_consumers_route_is_for_its_own_namespace_and_may_name_any_backend() {
    let parent = json!({"namespace": "bank", "name": "vault"});
    let backend = json!({"namespace": "bank", "name": "vault", "port": 80});
    let directory = shop(vec![], vec![], simple(parent, to(backend)));
    assert_eq!(outcome(&directory, "shop", "a").unresolved, None);
    assert_eq!(consumer_tables(&directory, "shop"), ["bank/vault"]);
    assert!(consumer_tables(&directory, "bank").is_empty());
    assert_eq!(routes_of(&directory, "bank/vault"), None);
}

#[test]
fn a_consumers_route_follows_the_other_members_services() {
    let directory =
        shop(vec![], vec![], simple(json!({"namespace": "bank", "name": "new"}), json!({})));
    assert_eq!(refusal(&directory, "shop", "a"), "NoMatchingParent");
    let directory = with(&directory, "bank", vec![service("new")], vec![], vec![]);
    assert_eq!(consumer_tables(&directory, "shop"), ["bank/new"]);
}

#[test]
fn a_consumers_route_with_a_port_holds_while_the_other_member_is_unlisted() {
    let with_bank_unlisted = |parent| {
        let backend = json!({"namespace": "bank", "name": "vault", "port": 80});
        let directory = shop(vec![], vec![], simple(parent, to(backend)));
        directory.with_member(&"bank".parse().unwrap(), Member::default()).unwrap()
    };
    let at_port = with_bank_unlisted(json!({"namespace": "bank", "name": "vault", "port": 80}));
    assert_eq!(consumer_tables(&at_port, "shop"), ["bank/vault"]);
    assert_eq!(outcome(&at_port, "shop", "a").unresolved, None);
    let at_all = with_bank_unlisted(json!({"namespace": "bank", "name": "vault"}));
    assert_eq!(refusal(&at_all, "shop", "a"), "Pending");
}

#[test]
fn a_consumer_learns_nothing_that_its_proxies_do_not_hold() {
    let status = |parent: Value, banks: Vec<Service>| {
        let directory = shop(vec![], vec![], simple(parent, json!({})));
        outcome(&with(&directory, "bank", banks, vec![], vec![]), "shop", "a").clone()
    };
    let hidden = Service { opted_out: true, ..selectorless("web") };
    let parent = json!({"namespace": "bank", "name": "web"});
    assert_eq!(status(parent.clone(), vec![hidden]), status(parent, vec![]));

    let by_name = |name| json!({"namespace": "bank", "name": "web", "sectionName": name});
    assert_eq!(status(by_name("http"), vec![web()]), status(by_name("none"), vec![web()]));
}

#[test]
fn a_consumer_cannot_bring_another_members_service_into_the_mesh() {
    let directory =
        shop(vec![], vec![], simple(json!({"namespace": "bank", "name": "db"}), json!({})));
    let directory = with(&directory, "bank", vec![selectorless("db")], vec![], vec![]);
    assert_eq!(refusal(&directory, "shop", "a"), "NoMatchingParent");
    assert!(!directory.catalog.0["bank/db"].spec.capture);
}

#[test]
fn a_fault_is_compiled_into_the_rule_and_a_missing_one_fails_its_requests() {
    let named = json!({"group": "borough.mesh", "kind": "Fault", "name": "slow"});
    let rule = json!({"filters": [{"type": "ExtensionRef", "extensionRef": named}]});
    let mut documents = simple(json!({"name": "web"}), rule);
    let missing = shop(vec![], vec![], documents.clone());
    assert_eq!(first_rule(&missing).filters[0].kind, None);
    assert!(unresolved(&missing).message.starts_with("spec.rules[0].filters[0].extensionRef: "));

    let spec = json!({"delay": {"duration": "2s", "percent": 0.5}, "abort": {"percent": 100}});
    documents.push(document("Fault", "slow", 0, spec));
    let expected = borough_api::v1::Fault {
        delay_millis: 2000,
        delay_share: 5000,
        abort_status: 503,
        abort_grpc_status: 14,
        abort_share: 1_000_000,
    };
    let directory = shop(vec![], vec![], documents);
    assert_eq!(first_rule(&directory).filters[0].kind, Some(Kind::Fault(expected)));
}

#[test]
fn of_two_matches_on_one_header_the_first_counts() {
    let headers = json!([{"name": "X-A", "value": "1"}, {"name": "x-a", "value": "2"}]);
    let documents = simple(json!({"name": "web"}), json!({"matches": [{"headers": headers}]}));
    let directory = shop(vec![], vec![], documents);
    let compiled = &first_rule(&directory).matches[0].headers;
    assert_eq!(Vec::from_iter(compiled.iter().map(|header| header.value.as_str())), ["1"]);
}

#[test]
fn a_route_whose_copies_pass_the_limit_is_attached_to_no_parent() {
    let names = Vec::from_iter((0..32).map(|index| format!("s{index}")));
    let parents = Value::from_iter(names.iter().map(|name| json!({"name": name})));
    let long = json!({"matches": [{"path": {"value": "/a".repeat(500)}}]});
    let rules = json!(vec![long; MAX_COMPILED_BYTES / 32 / 1000]);
    let services = names.iter().map(|name| service(name)).collect();
    let directory = shop(services, vec![], vec![route("HTTPRoute", "a", 0, parents, rules)]);
    assert_eq!(refusal(&directory, "shop", "a"), "UnsupportedValue");
    assert!(directory.catalog.0.values().all(|service| service.spec.routes.is_none()));
}

#[test]
fn a_route_must_name_a_port_of_a_service_that_has_very_many() {
    let port =
        |port| ServicePort { name: format!("p{port}"), port, target: TargetPort::Number(8080) };
    let many = Service { ports: (1..=65).map(port).collect(), ..service("many") };
    let attached = |parent| {
        let directory = shop(vec![many.clone()], vec![], simple(parent, json!({})));
        outcome(&directory, "shop", "a").ports.clone().map_err(|problem| problem.reason)
    };
    assert_eq!(attached(json!({"name": "many"})), Err("UnsupportedValue"));
    assert_eq!(attached(json!({"name": "many", "sectionName": "p65"})), Ok([65].into()));
}

#[test]
fn a_headless_backend_is_named_by_its_services_port_and_called_at_its_pods() {
    let headless = Service { name: "pods".into(), headless: true, ..web() };
    let routes = simple(json!({"name": "web"}), to(json!({"name": "pods", "port": 80})));
    let directory = shop(vec![headless], vec![], routes);
    let backend = &first_rule(&directory).backends[0];
    assert_eq!((&*backend.service, backend.port), ("shop/pods", 8080));
}

#[test]
fn a_route_does_not_make_a_service_with_no_meshed_pod_fit_for_export() {
    let objects = snapshot(vec![Pod { plane: None, ..pod("web-1") }], vec![web()], vec![]);
    let namespace = config().plane.namespace;
    let mut member = build::member(&config(), &[].into(), &namespace, &objects).unwrap();
    let in_force = [("a".to_owned(), simple(json!({"name": "web"}), json!({})).remove(0))].into();
    apply_routes(
        &mut member,
        &namespace,
        Arc::new(AdmittedRoutes { in_force, admissions: vec![] }),
    );
    let directory = Directory::new(&config(), Default::default()).with_member(&namespace, member);
    let peers = [("east".parse().unwrap(), peer("same", &["shop/web"]))].into();
    let directory = directory.unwrap().with_peers(peers).unwrap();
    assert!(directory.catalog.0["shop/web"].spec.capture);
    assert!(directory.peers().next().unwrap().2.catalog.0.is_empty());
}

#[test]
fn a_peers_service_is_a_backend_only_at_proxies_that_ask_who_may_call_it() {
    let name = "web.other.east.borough";
    let backend =
        json!({"group": "borough.mesh", "kind": "ServiceImport", "name": name, "port": 80});
    let directory = shop(vec![], vec![], simple(json!({"name": "web"}), to(backend)));
    let rule = first_rule(&directory);
    assert_eq!(rule.backends[0].service, "other/web@east");
    assert_eq!(rule.requires, ["failover"]);
}

#[test]
fn a_stored_route_that_sets_the_callers_identity_stays_in_force_without_that_header() {
    let set = ["Borough_Client_Id", "x-a"].map(|name| json!({"name": name, "value": "a"}));
    let changes = json!({"set": set, "add": [{"name": "borough-client-id", "value": "a"}]});
    let filter = json!({"type": "RequestHeaderModifier", "requestHeaderModifier": changes});
    let directory =
        shop(vec![], vec![], simple(json!({"name": "web"}), json!({"filters": [filter]})));
    let Some(Kind::RequestHeaders(changes)) = &first_rule(&directory).filters[0].kind else {
        panic!("the filter is gone");
    };
    let written = changes.set.iter().chain(&changes.add).map(|header| &header.name);
    assert_eq!(Vec::from_iter(written), ["x-a"]);
}
