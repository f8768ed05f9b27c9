use borough_cluster::model::{Pod, Service, Workload};
use serde_json::json;

use super::*;
use crate::directory::{build, fixtures::*};

const STEP: Stage = Stage::Step { weight: 10 };

/// A pod of the Deployment `new`, which is behind the canary.
fn canary(name: &str, template: &str) -> Pod {
    let mut pod = pod(name);
    pod.labels.insert("pod-template-hash".into(), template.into());
    pod
}

/// The Service `api` has the pods of `old`, which is the stable backend.
fn member(pods: Vec<Pod>) -> Member {
    member_with(pods, |_| {})
}

fn member_with(pods: Vec<Pod>, change: impl FnOnce(&mut [Service; 3])) -> Member {
    let mut services =
        [Service { name: "api".into(), ..service("old") }, service("old"), service("new")];
    change(&mut services);
    let slices = services.iter().map(|service| {
        let selected = pods.iter().filter(|pod| service.selects(pod));
        let listed = Vec::from_iter(selected.map(|pod| (pod.name.as_str(), pod.is_ready)));
        slice(&service.name, 8080, &listed)
    });
    let slices = slices.collect();
    build::member(&config(), &[].into(), &shop(), &snapshot(pods, services.into(), slices)).unwrap()
}

fn shop() -> Namespace {
    "shop".parse().unwrap()
}

/// A split whose run is about the template `a`.
fn split(stage: Stage) -> Split {
    let spec = json!({"service": "api", "stable": "old", "canary": "new", "steps": []});
    Split {
        rollout: "api".into(),
        spec: serde_json::from_value(spec).unwrap(),
        stage,
        revisions: [revision_of(&canary("new-0", "a"))].into(),
    }
}

/// The backends of each rule of `api`.
fn shares(mut member: Member, stage: Stage) -> Vec<String> {
    apply_splits(&mut member, &shop(), &[split(stage)]);
    let routes = member.catalog.0["shop/api"].spec.routes.iter();
    let rules = routes.flat_map(|routes| &routes.tables).flat_map(|table| &table.rules);
    let share = |backend: &RouteBackend| format!("{}={}", backend.service, backend.weight);
    rules.map(|rule| Vec::from_iter(rule.backends.iter().map(share)).join(" ")).collect()
}

fn obstacle(member: &Member) -> Option<Obstacle> {
    Backends::of(member, &shop(), &split(STEP).spec).obstacle()
}

#[test]
fn each_stage_has_its_weight_however_many_pods_the_template_has() {
    let pods = || member(vec![pod("old-1"), canary("new-1", "a"), canary("new-2", "a")]);
    assert_eq!(shares(pods(), Stage::NotStarted), ["shop/old=100"]);
    assert_eq!(shares(pods(), STEP), ["shop/old=90 shop/new=10"]);
    assert_eq!(shares(pods(), Stage::Complete), ["shop/new=100"]);
    assert_eq!(shares(pods(), Stage::RolledBack), ["shop/old=100"]);
}

#[test]
fn pods_of_another_template_inherit_no_weight() {
    for stage in [STEP, Stage::Complete] {
        let replaced = member(vec![pod("old-1"), canary("new-2", "b")]);
        assert_eq!(shares(replaced, stage), ["shop/old=100"]);
        let mixed = member(vec![pod("old-1"), canary("new-1", "a"), canary("new-2", "b")]);
        assert_eq!(obstacle(&mixed), Some(Obstacle::MixedRevisions));
        assert_eq!(shares(mixed, stage), ["shop/old=100"]);
    }
}

#[test]
fn a_canary_whose_pods_are_all_terminating_gets_no_weight() {
    let leaving = Pod { is_ready: false, ..canary("new-1", "a") };
    assert_eq!(shares(member(vec![pod("old-1"), leaving]), Stage::Complete), ["shop/old=100"]);
}

#[test]
fn with_no_stable_pod_the_canary_serves_unless_it_was_rolled_back() {
    let alone = || member(vec![canary("new-1", "a")]);
    assert_eq!(shares(alone(), STEP), ["shop/new=100"]);
    assert_eq!(shares(alone(), Stage::RolledBack), ["shop/old=100"]);
}

#[test]
fn a_mistyped_stable_service_leaves_the_service_as_it_is() {
    let pods = vec![pod("old-1"), canary("new-1", "a")];
    let mistyped = member_with(pods, |services| services[1].name = "older".into());
    assert_eq!(obstacle(&mistyped), Some(Obstacle::NoService("old".parse().unwrap())));
    assert!(shares(mistyped, Stage::NotStarted).is_empty());
}

#[test]
fn services_that_cannot_be_divided_are_an_obstacle() {
    let with = |change: fn(&mut [Service; 3])| {
        obstacle(&member_with(vec![pod("old-1"), canary("new-1", "a")], change)).unwrap()
    };
    assert_eq!(with(|all| all[2].headless = true), Obstacle::Headless("new".parse().unwrap()));
    let many_ports = with(|all| all[0].ports = vec![all[0].ports[0].clone(); MAX_PORTS + 1]);
    assert_eq!(many_ports, Obstacle::TooManyPorts("api".parse().unwrap()));
    assert_eq!(with(|all| all[0].opted_out = true), Obstacle::NotCaptured);
    assert_eq!(with(|all| all[2].ports[0].port = 81), Obstacle::NoCommonPort);
    assert_eq!(
        with(|all| all[1].selector = all[2].selector.clone()),
        Obstacle::StableSelectsCanary
    );
}

#[test]
fn a_canary_of_too_many_workloads_is_an_obstacle() {
    let bare = |index| {
        let name = format!("new-{index}");
        Pod { workload: Workload { kind: "Pod".into(), name: name.as_str().into() }, ..pod(&name) }
    };
    let of = |count: usize| obstacle(&member((0..count).map(bare).chain([pod("old-1")]).collect()));
    assert_eq!(
        [of(MAX_REVISIONS), of(MAX_REVISIONS + 1)],
        [None, Some(Obstacle::TooManyWorkloads)]
    );
}

#[test]
fn a_rules_other_backends_keep_their_part_of_its_requests() {
    let mut routed = member(vec![pod("old-1"), canary("new-1", "a")]);
    let rule = |backends: &[(&str, u32)]| {
        let backends = backends.iter().map(|&(service, weight)| RouteBackend {
            service: service.into(),
            port: 80,
            weight,
            filters: Vec::new(),
        });
        RouteRule { backends: backends.collect(), ..RouteRule::default() }
    };
    let rules = vec![
        rule(&[("shop/old", 3), ("shop/other", 1)]),
        rule(&[("shop/api", 1)]),
        rule(&[("shop/new", 1)]),
    ];
    let service = Arc::make_mut(routed.catalog.0.get_mut("shop/api").unwrap());
    service.spec.routes =
        Some(ServiceRoutes { tables: vec![RouteTable { ports: vec![80], rules }] });
    let expected =
        ["shop/old=270 shop/new=30 shop/other=100", "shop/old=90 shop/new=10", "shop/new=1"];
    assert_eq!(shares(routed, STEP), expected);
}
