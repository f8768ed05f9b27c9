//! Routes from a user's YAML to the tables that a plane sends, and what it reports of them.

use anyhow::{Context, ensure};
use borough_api::v1::{
    ExplainRouteRequest, ExplainRouteResponse, Header, WatchRequest, WatchResponse,
    discovery_service_client::DiscoveryServiceClient, explain_route_response::Outcome,
};
use borough_config::{Capabilities, Capability, Namespace, keys, ports};
use borough_demo::{
    ADMIN,
    sandbox::{Pod, PodSpec, Sandbox, ServiceSpec, eventually},
};
use serde_json::{Value, json};

use crate::{
    cli::run,
    enforcement::{Cli, Reporter},
    mesh::*,
};

const TO_API: &str = "{name: first, backendRefs: [{name: api, port: 17690}]}";

/// The HTTPRoute `split`, for the Service `shop/api`.
fn route(rules: &str) -> String {
    format!(
        "{{apiVersion: gateway.networking.k8s.io/v1, kind: HTTPRoute, metadata: {{name: split}}, spec: {{
            parentRefs: [{{group: '', kind: Service, namespace: shop, name: api}}], rules: [{rules}]}}}}"
    )
}

/// It does not go through `render`, which would refuse a route that is invalid.
pub fn put(sandbox: &Sandbox, namespace: &str, rules: &str) {
    let metadata = json!({"name": "borough.httproute.split", "namespace": namespace, "labels": {keys::DOCUMENT: "httproute"}});
    let config_map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"document.yaml": route(rules)}});
    sandbox.apply(&format!("route-{namespace}"), vec![config_map]).unwrap();
}

fn put_real(sandbox: &Sandbox, generation: u32, rules: &str) {
    let mut object: Value = serde_saphyr::from_str(&route(rules)).unwrap();
    object["metadata"] = json!({"name": "split", "namespace": "shop", "generation": generation});
    sandbox.apply("real", vec![object]).unwrap();
}

/// A plane with no proxy running. `lab` is a member, whose admin is `researcher`.
async fn start_plane() -> Mesh {
    let mut mesh = Mesh::lay_out(|sandbox, _, _| {
        sandbox.offer(&lab()).unwrap();
        sandbox.enroll(&lab(), "researcher").unwrap();
    });
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    document_status(&mesh.sandbox, "lab", "Joined").await;
    mesh
}

fn lab() -> Namespace {
    "lab".parse().unwrap()
}

fn asking(target: &str) -> ExplainRouteRequest {
    ExplainRouteRequest { service: "shop/api".into(), target: target.into(), ..Default::default() }
}

/// Waits until the request, sent from `lab`, gets the rule of this name.
async fn await_rule_in_lab(
    mesh: &Mesh,
    request: ExplainRouteRequest,
    rule: &str,
) -> ExplainRouteResponse {
    let client = mesh.sandbox.client("researcher").in_namespace(lab());
    let explained = eventually(async || {
        let response = client.explain_route(request.clone()).await?;
        let name = response.rule.as_ref().and_then(|rule| rule.name.as_ref());
        ensure!(name.is_some_and(|name| name.rule == rule), "{response:?}");
        Ok(response)
    });
    explained.await.unwrap()
}

/// The first whole state that the plane sends to a proxy of `pod`.
async fn first_state(mesh: &Mesh, pod: &Pod) -> WatchResponse {
    let token = mesh.sandbox.folder.mint(mesh.sandbox.token_spec(pod).unwrap()).unwrap();
    let keyring = eventually(async || Ok(mesh.certify(&token).await?)).await.unwrap();
    let mut discovery = DiscoveryServiceClient::new(mesh.channel(&keyring, ports::CONTROL));
    let request = WatchRequest { capabilities: Capabilities::all().names(), ..Default::default() };
    let mut stream = discovery.watch(request).await.unwrap().into_inner();
    let mut services = Vec::new();
    loop {
        let mut message = soon(stream.message()).await.unwrap().unwrap();
        services.append(&mut message.services);
        if message.synced {
            return WatchResponse { services, ..message };
        }
    }
}

/// The names of the rules that the state has for `shop/api`.
fn producer_rules(state: &WatchResponse) -> Vec<String> {
    let api = state.services.iter().find(|change| change.service == "shop/api").unwrap();
    let tables = api.spec.clone().unwrap().routes.unwrap_or_default().tables;
    tables.into_iter().flat_map(|table| table.rules).map(|rule| rule.name.unwrap().rule).collect()
}

async fn await_conditions(mesh: &Mesh, generation: u32) -> Value {
    let shop = &mesh.sandbox.plane.plane.namespace;
    let file = mesh.sandbox.folder.events_file(shop, "split").with_file_name("status.json");
    let conditions = eventually(async || {
        let status: Value = serde_json::from_slice(&std::fs::read(&file)?)?;
        let conditions = &status["parents"][0]["conditions"];
        ensure!(conditions[0]["observedGeneration"] == generation, "{status}");
        Ok(conditions.clone())
    });
    conditions.await.unwrap()
}

#[tokio::test]
async fn an_invalid_edit_keeps_the_last_valid_route_from_the_first_state_after_a_restart() {
    let mut mesh = start_plane().await;
    put(&mesh.sandbox, "shop", TO_API);
    document_status(&mesh.sandbox, "split", "Accepted").await;
    put(&mesh.sandbox, "shop", "{name: second}, {sessionPersistence: {}}");
    let status = document_status(&mesh.sandbox, "split", "Rejected").await;
    assert!(status.detail.starts_with("spec.rules[1].sessionPersistence: "), "{status:?}");
    assert!(status.remedy.contains("last valid version stays"), "{status:?}");

    let plane = &mesh.sandbox.plane.plane;
    let stored = mesh.sandbox.folder.trust_dir(plane, &plane.namespace).join("routes.json");
    eventually(async || Ok(std::fs::metadata(&stored)?)).await.unwrap();
    mesh.plane = None;
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    assert_eq!(producer_rules(&first_state(&mesh, &mesh.web).await), ["first"]);
}

#[tokio::test]
async fn a_deleted_route_is_no_longer_sent() {
    let mesh = start_plane().await;
    put(&mesh.sandbox, "shop", TO_API);
    document_status(&mesh.sandbox, "split", "Accepted").await;
    mesh.sandbox.delete("route-shop").unwrap();
    let gone = eventually(async || {
        ensure!(mesh.admin().explain_route(asking("/")).await?.outcome() == Outcome::Unrouted);
        Ok(())
    });
    gone.await.unwrap();
    assert!(producer_rules(&first_state(&mesh, &mesh.web).await).is_empty());
}

#[tokio::test]
async fn a_consumers_route_is_sent_to_the_pods_of_its_own_namespace_alone() {
    let mut mesh = start_plane().await;
    let probe = PodSpec { namespace: Some(lab()), ..PodSpec::meshed("probe", &[]) };
    let probe = mesh.sandbox.add_pod(probe).unwrap();
    put(
        &mesh.sandbox,
        "lab",
        "{name: own, backendRefs: [{namespace: shop, name: api, port: 17690}]}",
    );
    assert!(await_rule_in_lab(&mesh, asking("/"), "own").await.is_consumers);

    let in_lab = first_state(&mesh, &probe).await;
    assert_eq!(Vec::from_iter(in_lab.pod.unwrap().consumer_routes.into_keys()), ["shop/api"]);
    let in_shop = first_state(&mesh, &mesh.web).await;
    assert!(producer_rules(&in_shop).is_empty());
    assert!(in_shop.pod.unwrap().consumer_routes.is_empty());
}

#[tokio::test]
async fn a_missing_backend_is_reported_in_an_event_until_its_service_appears() {
    let mut mesh = start_plane().await;
    put(&mesh.sandbox, "shop", "{backendRefs: [{name: next, port: 17690}]}");
    let shop = &mesh.sandbox.plane.plane.namespace;
    let events = mesh.sandbox.folder.events_file(shop, "borough.httproute.split");
    let warned = eventually(async || {
        let events = std::fs::read_to_string(&events)?;
        ensure!(events.contains("Warning BackendNotFound spec.rules[0].backendRefs[0]: "), events);
        Ok(())
    });
    warned.await.unwrap();
    mesh.sandbox.put_service(ServiceSpec::of("next", SERVICE_PORT, APP_PORT)).unwrap();
    document_status(&mesh.sandbox, "split", "Accepted").await;
}

#[tokio::test]
async fn a_real_route_gets_conditions_for_each_generation() {
    let mesh = start_plane().await;
    put_real(&mesh.sandbox, 1, "{backendRefs: [{namespace: lab, name: api, port: 1}]}");
    let conditions = await_conditions(&mesh, 1).await;
    assert_eq!([&conditions[0]["status"], &conditions[1]["reason"]], ["True", "RefNotPermitted"]);

    put_real(&mesh.sandbox, 2, "{filters: [{type: CORS, cors: {}}]}");
    let accepted = &await_conditions(&mesh, 2).await[0];
    assert_eq!([&accepted["status"], &accepted["reason"]], ["False", "UnsupportedValue"]);
    assert!(accepted["message"].as_str().unwrap().starts_with("spec.rules[0].filters[0].type: "));
    assert_eq!(producer_rules(&first_state(&mesh, &mesh.web).await), ["0"]);
}

#[tokio::test]
async fn explain_names_each_better_match_that_the_request_does_not_meet() {
    let mesh = start_plane().await;
    let rules = "{name: exact, matches: [{path: {type: Exact, value: /v1}}]},
        {name: posts, matches: [{path: {value: /v1}, method: POST}]},
        {name: reads, matches: [{path: {value: /v1}}], backendRefs: [{name: api, port: 17690}]},
        {name: worse}";
    put(&mesh.sandbox, "shop", rules);
    let response = await_rule_in_lab(&mesh, asking("/v1/a"), "reads").await;
    let passed = response.passed.into_iter().map(|passed| [passed.rule.unwrap().rule, passed.part]);
    assert_eq!(Vec::from_iter(passed), [["exact", "path"], ["posts", "method"]]);
    assert_eq!(response.endpoints["shop/api"], 1);
}

#[tokio::test]
async fn explain_withholds_the_header_values_of_another_namespaces_route() {
    let mesh = start_plane().await;
    let rules = "{name: keyed, matches: [{headers: [{name: x-key, value: hunter2}]}]},
        {name: rest, filters: [{type: RequestHeaderModifier, requestHeaderModifier: {set: [{name: x-key, value: hunter2}]}}]}";
    put(&mesh.sandbox, "shop", rules);
    let from_lab = format!("{:?}", await_rule_in_lab(&mesh, asking("/"), "rest").await);
    assert!(from_lab.contains("x-key") && !from_lab.contains("hunter2"), "{from_lab}");
    let at_home = format!("{:?}", mesh.admin().explain_route(asking("/")).await.unwrap());
    assert_eq!(at_home.matches("hunter2").count(), 2);

    let headers = vec![Header { name: "X-Key".into(), value: "hunter2".into() }];
    await_rule_in_lab(&mesh, ExplainRouteRequest { headers, ..asking("/") }, "keyed").await;
}

#[tokio::test]
async fn explain_needs_the_stat_right_in_the_calling_namespace() {
    let mesh = start_plane().await;
    let in_lab = mesh.sandbox.client(ADMIN).in_namespace(lab());
    assert!(in_lab.explain_route(asking("/")).await.unwrap_err().is_refusal());
}

#[tokio::test]
async fn explain_refuses_a_service_or_a_port_that_does_not_exist() {
    let mesh = start_plane().await;
    let client = mesh.admin();
    let unknown = ExplainRouteRequest { service: "shop/gone".into(), ..asking("/") };
    assert!(client.explain_route(unknown).await.unwrap_err().is_not_found());
    let error = client.explain_route(ExplainRouteRequest { port: 1, ..asking("/") }).await;
    let error = error.err().context("it passed").unwrap().to_string();
    assert_eq!(error, "name one of the TCP ports of shop/api: 17690");
}

#[tokio::test]
async fn a_route_says_that_a_callers_proxy_is_too_old_and_names_no_other_members_pod() {
    let mut mesh = start_plane().await;
    let probe = PodSpec { namespace: Some(lab()), ..PodSpec::meshed("probe", &[]) };
    let probe = mesh.sandbox.add_pod(probe).unwrap();
    first_state(&mesh, &probe).await;
    let older = Capabilities::all().without(Capabilities::from_iter([Capability::Routes]));
    let _in_lab = Reporter::connect_with(&mesh, &probe, older).await;
    put(&mesh.sandbox, "shop", TO_API);
    let detail = document_status(&mesh.sandbox, "split", "NeedsNewerProxy").await.detail;
    assert!(detail.starts_with("another member") && !detail.contains("probe"), "{detail}");

    let _at_home = Reporter::connect_with(&mesh, &mesh.web, older).await;
    let named = eventually(async || {
        let status = document_status(&mesh.sandbox, "split", "NeedsNewerProxy").await;
        ensure!(status.detail.contains(&mesh.web.name), "{status:?}");
        Ok(())
    });
    named.await.unwrap();
}

/// The example's routes, for the Services `api`, `api-v1` and `api-v2` at port 80.
async fn with_example() -> (Mesh, Cli) {
    let mut mesh = start_plane().await;
    for name in ["api", "api-v1", "api-v2"] {
        let service = ServiceSpec { name: name.into(), ..ServiceSpec::of("api", 80, APP_PORT) };
        mesh.sandbox.put_service(service).unwrap();
    }
    let list = run("render -n shop -o json -", include_str!("../../examples/routes.yaml")).json();
    for (index, object) in list["items"].as_array().unwrap().iter().enumerate() {
        mesh.sandbox.apply(&format!("example-{index}"), vec![object.clone()]).unwrap();
    }
    document_status(&mesh.sandbox, "api", "Accepted").await;
    let cli = Cli::of(&mesh);
    (mesh, cli)
}

#[tokio::test]
async fn route_explain_prints_the_rule_with_all_that_it_does() {
    let (_mesh, cli) = with_example().await;
    assert_eq!(
        cli.run("route explain svc/api --path /legacy/a?b=1").await.ok(),
        "shop/api:80: it gets rule legacy of HTTPRoute shop/api
  match    path prefix /legacy
  filter   rewrite to /v1/a?b=1
  filter   mirror 5% to shop/api-v2:80
  backend  100% to shop/api-v1:80, with 1 endpoint
  timeout  10s in all
  timeout  3s for each attempt
  retry    up to 2 times after no response or 503, 50ms apart or more
"
    );
    let testers = cli.run("route explain api -H X-Tester:yes").await.ok();
    assert!(testers.contains("delay 10% by 2s; fail 0.5% with a 503"), "{testers}");
}

#[tokio::test]
async fn route_explain_gives_the_shares_and_the_passed_rules_in_json() {
    let (_mesh, cli) = with_example().await;
    let report = cli.run("route explain shop/api -o json").await.json();
    assert_eq!([&report["outcome"], &report["rule"]["rule"]], ["matched", "rest"]);
    assert_eq!([0, 1].map(|index| report["backends"][index]["percent"].clone()), [90.0, 10.0]);
    assert_eq!(report["passedOver"][1]["why"], "the header x-tester is missing or differs");
}

#[tokio::test]
async fn route_explain_fails_when_no_rule_matches() {
    let mesh = start_plane().await;
    put(
        &mesh.sandbox,
        "shop",
        "{matches: [{method: POST}], backendRefs: [{name: api, port: 17690}]}",
    );
    document_status(&mesh.sandbox, "split", "Accepted").await;
    let ran = Cli::of(&mesh).run("route explain api").await;
    assert!(ran.code == 1 && ran.out.contains("404") && ran.out.contains("the method differs"));
}

#[test]
fn route_explain_refuses_a_request_that_could_not_be_sent() {
    run("route explain api --path v1", "").fails_with("start it with /");
    run("route explain api -H x-a", "").fails_with("use NAME: VALUE");
    run("route explain a/b/c/d", "").fails_with("use NAME or NAMESPACE/NAME");
}

#[test]
fn rendering_the_example_again_changes_nothing() {
    let yaml = run("render -n team-a -", include_str!("../../examples/routes.yaml")).ok();
    assert_eq!(yaml.matches("kind: ConfigMap").count(), 3);
    assert_eq!(run("render -", &yaml).ok(), yaml);
}

#[test]
fn render_leaves_a_gateways_route_alone_and_splits_one_with_both_kinds_of_parent() {
    let both = route(TO_API).replace("parentRefs: [", "parentRefs: [{name: edge}, ");
    let gateways = route("{filters: [{type: CORS}]}").replace("kind: Service", "kind: Gateway");
    let list = run("render -n shop -o json -", &format!("{both}\n---\n{gateways}")).json();
    let [carried, rest, untouched] = &list["items"].as_array().unwrap()[..] else {
        panic!("{list}")
    };
    assert_eq!(carried["metadata"]["name"], "borough.httproute.split");
    assert_eq!(rest["spec"]["parentRefs"], json!([{"name": "edge"}]));
    assert_eq!(*untouched, serde_saphyr::from_str::<Value>(&gateways).unwrap());
}

#[test]
fn render_names_the_line_and_the_path_of_a_routes_fault() {
    let example = include_str!("../../examples/routes.yaml");
    let line = example.lines().position(|line| line.contains("backendRequest")).unwrap() + 1;
    run("render -n shop -", &example.replace("backendRequest: 3s", "backendRequest: 3x"))
        .fails_with(&format!("line {line}: spec.rules[1].timeouts.backendRequest: "));
}

#[test]
fn render_refuses_a_route_with_a_repeated_key_or_a_name_that_no_config_map_can_carry() {
    let named = |name: &str| route(TO_API).replace("name: split", &format!("name: {name}"));
    run("render -n shop -", &route("{name: a, name: b}")).fails_with("given twice");
    run("render -n shop -", &named("main.member.lab")).fails_with("would be read as a plane's");
    run("render -n shop -", &named(&"a".repeat(236))).fails_with("235 characters at most");
}

#[tokio::test]
async fn a_route_takes_no_request_past_its_backends_policy() {
    let mut mesh = Mesh::start().await;
    let rewrite =
        "{type: URLRewrite, urlRewrite: {path: {type: ReplaceFullPath, replaceFullPath: /admin}}}";
    put(&mesh.sandbox, "shop", &TO_API.replace("name: first", &format!("filters: [{rewrite}]")));
    let only_v1 =
        "{selector: {}, allow: [{from: [{namespace: shop}], routes: [{pathPrefix: /v1}]}]}";
    crate::policy::apply(&mut mesh, only_v1, "Enforcing").await;
    document_status(&mesh.sandbox, "split", "Accepted").await;
    // The caller's proxy has the route once it has a Service that was made later.
    mesh.sandbox.put_service(ServiceSpec::of("later", 17_699, 1)).unwrap();
    eventually(async || mesh.web.resolve("later").await).await.unwrap();
    crate::policy::assert_forbidden(&mut mesh.dial().await, "GET /v1 HTTP/1.1\r\n\r\n").await;
}
