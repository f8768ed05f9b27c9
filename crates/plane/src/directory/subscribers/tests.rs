use borough_cluster::model::{self, Pod};
use futures::FutureExt;

use super::*;
use crate::directory::fixtures::*;

const PODS: [&str; 3] = ["web-1", "web-2", "web-3"];

/// `shop` has the Service `web`, of whose pods these are ready. `bank` has the callers.
fn with_ready(service: &model::Service, pods: Vec<Pod>, ready: &[&str]) -> Directory {
    let ready = Vec::from_iter(ready.iter().map(|name| (*name, true)));
    let callers = ["user-1", "idle-1"].map(bank_pod);
    let pods = pods.into_iter().chain(callers).collect();
    directory(pods, vec![service.clone()], vec![slice("web", 8080, &ready)])
}

fn web(ready: &[&str]) -> Directory {
    with_ready(&service("web"), PODS.map(pod).into(), ready)
}

fn subscribe(subscribers: &Subscribers, pod: &str, interest: Interest) -> PodSubscription {
    subscribers.add("bank".parse().unwrap(), pod.parse().unwrap(), interest)
}

fn is_woken(subscription: &PodSubscription) -> bool {
    subscription.changed().now_or_never().is_some()
}

/// Whether each step from one state to the next at once wakes a proxy that uses no Service.
fn wakes_bystander(states: &[Directory]) -> Vec<bool> {
    let subscribers = Subscribers::default();
    let bystander = subscribe(&subscribers, "idle-1", Interest::Services(vec![]));
    let step = |pair: &[Directory]| {
        subscribers.wake(&pair[0], &pair[1]);
        is_woken(&bystander)
    };
    states.windows(2).map(step).collect()
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_gets_ready_wakes_its_services_users_at_once_and_the_others_at_a_fixed_rate() {
    let subscribers = Subscribers::default();
    let user = subscribe(&subscribers, "user-1", Interest::Services(vec![key_hash("shop/web")]));
    let released = subscribe(&subscribers, "idle-1", Interest::Everything);
    let reports = subscribe(&subscribers, "user-1", Interest::Nothing);
    let bystander = |_| subscribe(&subscribers, "idle-1", Interest::Services(vec![7]));
    let bystanders = Vec::from_iter((0..3 * STREAMS_PER_STEP).map(bystander));
    let count_woken = || bystanders.iter().filter(|bystander| is_woken(bystander)).count();

    assert_eq!(subscribers.wake(&web(&PODS[..2]), &web(&PODS)), 2);
    assert!(is_woken(&user) && is_woken(&released));
    assert_eq!(count_woken(), 0);
    tokio::time::sleep(STEP_INTERVAL / 2).await;
    for expected in [STREAMS_PER_STEP, STREAMS_PER_STEP, STREAMS_PER_STEP, 0] {
        assert_eq!(count_woken(), expected);
        tokio::time::sleep(STEP_INTERVAL).await;
    }
    assert!(!is_woken(&user) && !is_woken(&reports));
    assert!(!subscribers.0.lock().is_sweeping);
}

#[tokio::test]
async fn whatever_decides_between_the_mesh_and_plaintext_wakes_every_proxy_at_once() {
    let with_pods = |pods: Vec<Pod>, ready: &[&str]| with_ready(&service("web"), pods, ready);
    let with_service = |service, ready: &[&str]| with_ready(&service, PODS.map(pod).into(), ready);
    let with_plain = || vec![pod("web-1"), Pod { plane: None, ..pod("web-2") }];
    let opted_out = || model::Service { opted_out: true, ..service("web") };
    let renamed = model::Service { name: "other".into(), ..service("web") };
    let moved = model::Service { addresses: vec![[10, 96, 0, 9].into()], ..service("web") };
    let one = &PODS[..1];
    let cases = [
        ("a new pod", [with_pods(vec![pod("web-1")], one), web(one)]),
        ("a pod that is gone", [web(one), with_pods(vec![pod("web-1")], one)]),
        ("a new Service", [web(one), with_service(renamed, one)]),
        ("a new cluster address", [web(one), with_service(moved, one)]),
        ("a pod with no proxy", [with_pods(with_plain(), &PODS), with_pods(with_plain(), one)]),
        ("opted out", [with_service(opted_out(), &PODS), with_service(opted_out(), one)]),
        ("a revocation", [web(one), with_revoked(&web(one), "shop/pod/web-1")]),
    ];
    for (case, states) in cases {
        assert_eq!(wakes_bystander(&states), [true], "{case}");
    }
}

#[tokio::test]
async fn no_change_of_a_headless_or_node_local_service_waits() {
    let headless = model::Service { headless: true, ..service("web") };
    let node_local = model::Service { node_local: true, ..service("web") };
    for service in [headless, node_local] {
        let states =
            [&PODS[..2], &PODS].map(|ready| with_ready(&service, PODS.map(pod).into(), ready));
        assert_eq!(wakes_bystander(&states), [true]);
    }
}

#[tokio::test]
async fn changes_wait_only_while_every_proxy_knows_an_endpoint_that_is_still_ready() {
    assert_eq!(wakes_bystander(&[web(&[]), web(&PODS[..1])]), [true]);
    let rollout = [&PODS[..1], &PODS[..2], &PODS[1..2], &PODS[1..]].map(web);
    assert_eq!(wakes_bystander(&rollout), [false, true, false]);
}

#[test]
fn a_change_of_one_pod_wakes_only_its_own_streams() {
    let with = |is_ready| {
        let pods = vec![Pod { is_ready, ..bank_pod("user-1") }, bank_pod("idle-1")];
        directory(pods, vec![], vec![])
    };
    let subscribers = Subscribers::default();
    let own = subscribe(&subscribers, "user-1", Interest::Nothing);
    let other = subscribe(&subscribers, "idle-1", Interest::Services(vec![]));
    subscribers.wake(&with(false), &with(true));
    assert!(is_woken(&own) && !is_woken(&other));
    drop(own);
    assert_eq!(subscribers.wake(&with(true), &with(false)), 0);
}
