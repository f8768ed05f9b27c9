use serde_json::{Value, json};

use super::*;
use crate::document::{Document, DocumentRef, Kind};

fn route(kind: &str, rules: Value) -> Value {
    json!({
        "apiVersion": GATEWAY_API_VERSION,
        "kind": kind,
        "metadata": {"name": "api.v2"},
        "spec": {"parentRefs": [{"group": "", "kind": "Service", "name": "api"}], "rules": rules},
    })
}

fn flaw_of(kind: &str, rule: Value) -> String {
    let flaw = Document::read(&route(kind, json!([rule]))).unwrap_err().to_string();
    flaw.strip_prefix("spec.rules[0].").unwrap_or(&flaw).to_owned()
}

#[track_caller]
fn assert_refused(rule: Value, expected: &str) {
    let flaw = flaw_of("HTTPRoute", rule);
    assert!(flaw.starts_with(expected), "{flaw}");
}

fn setting(name: &str, value: &str) -> Value {
    let set = json!([{"name": name, "value": value}]);
    json!({"type": "RequestHeaderModifier", "requestHeaderModifier": {"set": set}})
}

fn rewrite() -> Value {
    let path = json!({"type": "ReplacePrefixMatch", "replacePrefixMatch": "/"});
    json!({"type": "URLRewrite", "urlRewrite": {"path": path}})
}

#[test]
fn a_route_is_written_as_it_was_read() {
    let written = route(
        "HTTPRoute",
        json!([{
            "name": "reads",
            "matches": [{"path": {"value": "/v1"}, "method": "GET", "headers": [{"name": "a", "value": "b"}]}],
            "filters": [setting("x-env", "test"), rewrite()],
            "backendRefs": [{"name": "api", "port": 80, "weight": 0}],
            "timeouts": {"request": "1m30s", "backendRequest": "250ms"},
            "retry": {"codes": [503], "attempts": 2, "backoff": "10ms"},
        }]),
    );
    assert_eq!(Document::read(&written).unwrap().to_value(), written);
}

#[test]
fn what_the_api_server_adds_is_dropped() {
    let plain = route("HTTPRoute", json!([{}]));
    let mut printed = plain.clone();
    printed["apiVersion"] = json!("gateway.networking.k8s.io/v1beta1");
    printed["status"] = json!({"parents": []});
    printed["spec"]["rules"][0]["filters"] = Value::Null;
    printed["metadata"] = json!({
        "name": "api.v2", "uid": "u", "generation": 3, "resourceVersion": "9", "managedFields": [{}],
        "creationTimestamp": "2026-01-01T00:00:00Z", "ownerReferences": [{"kind": "Canary"}],
        "annotations": {"kubectl.kubernetes.io/last-applied-configuration": "{}"},
    });
    assert_eq!(Document::read(&printed).unwrap().to_value(), plain);
}

#[test]
fn only_a_route_with_a_service_among_its_parents_is_a_document() {
    let is_meant = |parent: Value| {
        let mut object = route("HTTPRoute", json!([]));
        object["spec"]["parentRefs"] = json!([{"name": "edge"}, parent]);
        Document::is_meant(&object)
    };
    assert!(is_meant(json!({"group": "core", "kind": "Service", "name": "api"})));
    assert!(is_meant(json!({"kind": "Service", "name": "api"})));
    assert!(!is_meant(json!({"name": "api"})));
    assert!(!is_meant(json!({"group": "serving.knative.dev", "kind": "Service", "name": "api"})));
}

#[test]
fn a_parents_kind_in_the_wrong_case_is_refused_and_not_taken_for_a_gateways() {
    let mut object = route("HTTPRoute", json!([]));
    object["spec"]["parentRefs"][0]["kind"] = json!("service");
    assert!(Document::is_meant(&object));
    assert!(Document::read(&object).unwrap_err().problem.contains("`kind: Service`"));
}

#[test]
fn an_unsupported_field_or_filter_is_refused_with_its_path() {
    assert_refused(json!({"sessionPersistence": {}}), "sessionPersistence: Borough does not");
    assert_refused(
        json!({"backendRefs": [{"filters": [{"type": "CORS", "cors": {}}]}]}),
        "backendRefs[0].filters[0].type: Borough does not support the filter CORS",
    );
    assert_refused(
        json!({"backendRef": []}),
        "backendRef: unknown field; did you mean backendRefs?",
    );
}

#[test]
fn a_grpc_route_has_none_of_the_fields_that_are_for_http_alone() {
    assert!(flaw_of("GRPCRoute", json!({"timeouts": {}})).starts_with("timeouts: unknown field"));
    assert!(flaw_of("GRPCRoute", json!({"filters": [rewrite()]})).contains("urlRewrite: unknown"));
    assert!(flaw_of("GRPCRoute", json!({"matches": [{"path": {}}]})).contains("path: unknown"));
}

#[test]
fn a_grpc_match_needs_a_sound_service_or_method() {
    let flaw = |method: Value| flaw_of("GRPCRoute", json!({"matches": [{"method": method}]}));
    assert_eq!(flaw(json!({})), "matches[0].method: give service, method or both");
    assert!(flaw(json!({"service": "a/b"})).starts_with("matches[0].method.service: use"));
    assert!(flaw(json!({"method": "1st"})).starts_with("matches[0].method.method: use"));
}

#[test]
fn a_header_value_with_a_line_break_is_refused_and_not_quoted() {
    assert_eq!(
        flaw_of("HTTPRoute", json!({"filters": [setting("x-a", "secret\r\nx-b: c")]})),
        "filters[0].requestHeaderModifier.set[0].value: a header's value cannot have a line break"
    );
    assert_refused(
        json!({"matches": [{"headers": [{"name": "a", "value": "b\n"}]}]}),
        "matches[0].headers[0].value: a header's value cannot have a line break",
    );
}

#[test]
fn a_header_that_frames_the_message_or_is_named_twice_is_refused() {
    let place = "filters[0].requestHeaderModifier";
    assert_refused(
        json!({"filters": [setting("Content-Length", "1")]}),
        &format!("{place}.set[0].name: a route cannot change"),
    );
    let mut twice = setting("X-A", "1");
    twice["requestHeaderModifier"]["remove"] = json!(["x-a"]);
    assert_refused(json!({"filters": [twice]}), &format!("{place}.remove[0]: the filter already"));
}

#[test]
fn a_route_cannot_name_the_caller() {
    let place = "filters[0].requestHeaderModifier";
    assert_refused(
        json!({"filters": [setting("Borough-Client-Id", "a")]}),
        &format!("{place}.set[0].name: a route cannot set Borough-Client-Id"),
    );
    let add = json!({"add": [{"name": "borough_client.id", "value": "a"}]});
    assert_refused(
        json!({"filters": [{"type": "RequestHeaderModifier", "requestHeaderModifier": add}]}),
        &format!("{place}.add[0].name: a route cannot set borough_client.id"),
    );
}

#[test]
fn a_bad_path_or_expression_is_refused() {
    for path in ["v1", "/a//b", "/a/..", "/a%2Fb", "/a%", "/a b", "/a?b", "/a#b"] {
        assert_refused(
            json!({"matches": [{"path": {"value": path}}]}),
            "matches[0].path.value: use",
        );
    }
    assert_refused(
        json!({"matches": [{"path": {"type": "RegularExpression", "value": "(a"}}]}),
        "matches[0].path.value: the expression cannot be used",
    );
}

#[test]
fn filters_that_exclude_each_other_are_refused_as_incompatible() {
    let redirect = json!({"type": "RequestRedirect", "requestRedirect": {}});
    for rule in [
        json!({"filters": [rewrite(), redirect]}),
        json!({"filters": [setting("a", "1"), setting("b", "2")]}),
        json!({"filters": [rewrite()], "backendRefs": [{"name": "a", "port": 1, "filters": [rewrite()]}]}),
    ] {
        let flaw = Document::read(&route("HTTPRoute", json!([rule]))).unwrap_err();
        assert!(is_about_incompatible_filters(&flaw.to_string()), "{flaw}");
    }
}

#[test]
fn a_rule_that_contradicts_itself_is_refused() {
    let backend = json!([{"name": "api", "port": 80}]);
    let redirect = json!([{"type": "RequestRedirect", "requestRedirect": {}}]);
    let mirror = |more: Value| {
        let mut mirror = more;
        mirror["backendRef"] = backend[0].clone();
        json!({"filters": [{"type": "RequestMirror", "requestMirror": mirror}]})
    };
    for (rule, expected) in [
        (
            json!({"filters": redirect, "backendRefs": backend}),
            "backendRefs: a rule that redirects",
        ),
        (json!({"filters": [{"type": "URLRewrite"}]}), "filters[0].urlRewrite: `type` asks for"),
        (
            json!({"matches": [{"path": {"type": "Exact"}}], "filters": [rewrite()]}),
            "filters[0].urlRewrite.path.replacePrefixMatch: each match",
        ),
        (json!({"backendRefs": [{"name": "api"}]}), "backendRefs[0].port: give"),
        (json!({"backendRefs": [{"name": "api@bank", "port": 1}]}), "backendRefs[0].name:"),
        (
            json!({"timeouts": {"request": "1s", "backendRequest": "2s"}}),
            "timeouts.backendRequest:",
        ),
        (json!({"retry": {"codes": [200]}}), "retry.codes[0]: use a status"),
        (mirror(json!({"percent": 101})), "filters[0].requestMirror.percent: use a share"),
        (
            mirror(json!({"fraction": {"numerator": 0, "denominator": 0}})),
            "filters[0].requestMirror.fraction: use a share",
        ),
    ] {
        assert_refused(rule, expected);
    }
}

#[test]
fn a_peers_service_is_a_service_import_with_its_whole_name() {
    let to = |backend: Value| json!({"backendRefs": [backend]});
    let import = |name: &str| json!({"group": "borough.mesh", "kind": "ServiceImport", "name": name, "port": 80});
    let name = "api.shop.east.borough";
    assert!(Document::read(&route("HTTPRoute", json!([to(import(name))]))).is_ok());
    assert_refused(to(import("api")), "backendRefs[0].name: use SERVICE.NAMESPACE.PEER.borough");
    assert_refused(to(json!({"name": name, "port": 80})), "backendRefs[0].name: for a peer's");
    let mut with_namespace = import(name);
    with_namespace["namespace"] = json!("shop");
    assert_refused(to(with_namespace), "backendRefs[0].namespace");
}

#[test]
fn two_rules_cannot_share_a_name() {
    let flaw = Document::read(&route("HTTPRoute", json!([{"name": "a"}, {"name": "a"}])));
    assert_eq!(flaw.unwrap_err().to_string(), "spec.rules[1].name: an earlier rule has this name");
}

#[test]
fn a_route_past_a_limit_is_refused() {
    let read = |rules: Value| Document::read(&route("HTTPRoute", rules)).map(drop);
    let pattern = json!({"path": {"type": "RegularExpression", "value": "/a+"}});
    for (rules, most) in [
        (&(|count| json!(vec![json!({}); count])) as &dyn Fn(usize) -> Value, MAX_RULES),
        (&|count| json!([{"matches": vec![json!({}); count]}]), MAX_MATCHES),
        (&|count| json!([{"matches": vec![pattern.clone(); count]}]), MAX_EXPRESSIONS),
        (&|count| json!([{"retry": {"attempts": count}}]), MAX_RETRIES as usize),
    ] {
        assert_eq!(read(rules(most)), Ok(()));
        assert!(read(rules(most + 1)).unwrap_err().problem.contains(&most.to_string()));
    }
}

#[test]
fn a_duration_has_up_to_four_parts_and_lasts_a_day_at_most() {
    let millis = |text: &str| text.parse::<Duration>().ok().map(|duration| duration.millis());
    assert_eq!(["0s", "1h2m3s4ms", "24h"].map(millis), [0, 3_723_004, 86_400_000].map(Some));
    for bad in ["", "5", "1.5s", "-1s", "1d", "25h", "100000ms", "1s1s1s1s1s", "1s "] {
        assert_eq!(millis(bad), None, "{bad}");
    }
}

#[test]
fn a_fault_needs_an_effect_with_a_share_and_a_failing_status() {
    let read = |spec: Value| {
        let fault = json!({"apiVersion": "borough.mesh/v1", "kind": "Fault", "metadata": {"name": "a"}, "spec": spec});
        Document::read(&fault).map(drop).map_err(|flaw| flaw.path.join("."))
    };
    assert_eq!(read(json!({"abort": {"percent": 0.5, "grpcStatus": "INTERNAL"}})), Ok(()));
    for (spec, path) in [
        (json!({}), "spec"),
        (json!({"delay": {"duration": "1s", "percent": 101}}), "spec.delay.percent"),
        (json!({"abort": {"httpStatus": 200, "percent": 1}}), "spec.abort.httpStatus"),
        (json!({"abort": {"grpcStatus": "OK", "percent": 1}}), "spec.abort.grpcStatus"),
    ] {
        assert_eq!(read(spec), Err(path.to_owned()));
    }
}

#[test]
fn a_routes_config_map_keeps_the_dots_of_its_name() {
    let reference = DocumentRef::of_config_map("borough.grpcroute.api.v2").unwrap();
    assert_eq!((reference.kind, reference.name.as_str()), (Kind::GrpcRoute, "api.v2"));
}

#[test]
fn a_plane_in_a_namespace_named_as_a_kind_of_route_keeps_its_config_maps() {
    let reference = DocumentRef::of_config_map("borough.httproute.main.member.lab").unwrap();
    assert_eq!(reference.kind, Kind::Member);
    assert_eq!(DocumentRef::of_config_map("borough.httproute.main.trust"), None);
}

#[test]
fn a_route_that_is_too_long_once_its_aliases_are_filled_in_is_refused() {
    let rule = json!({"matches": [{"path": {"value": "/a".repeat(500)}}]});
    let spec = json!({"parentRefs": [{"kind": "Service", "name": "api"}], "rules": vec![rule; 70]});
    let route = json!({"apiVersion": GATEWAY_API_VERSION, "kind": "HTTPRoute", "metadata": {"name": "a"}, "spec": spec});
    assert_eq!(Document::read(&route).unwrap_err().to_string(), "spec: it may take 64 KiB as JSON");
}
