//! When calls leave their nearest endpoints for farther ones or for the fallback, and when they return.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use borough_api::{
    catalog::Service,
    v1::{Endpoint, Fallback, PeerAccess, RouteRetry, RouteRule, ServiceSpec, Topology},
};
use tokio::time::{Instant, sleep, timeout};

use super::shop::*;

const IMPORT: &str = "b/shop@east";
const FAILOVER_TIME: Duration = Duration::from_secs(5);

fn endpoint(pod: &str) -> (String, Endpoint) {
    let endpoint = Endpoint {
        pod_uid: pod.into(),
        spiffe_id: "id".into(),
        target_ports: [(80, 80)].into(),
        ..Endpoint::default()
    };
    (pod.into(), endpoint)
}

/// `shop` falls back to a peer's Service, whose one pod is `peer`.
fn with_fallback() -> Arc<Shop> {
    let shop = Shop::with(Vec::new());
    shop.edit_view(|view| {
        let spec = ServiceSpec { imported: true, ports: vec![80], ..ServiceSpec::default() };
        let import = Service { spec, endpoints: [endpoint("peer")].into() };
        view.catalog.insert(IMPORT, import);
        let trusted_namespaces = vec!["a".into()];
        view.pod.peer_access = Some(PeerAccess { trusted_namespaces, unlisted_by: Vec::new() });
    });
    shop.edit("shop", |service| {
        service.spec.fallback = Some(Fallback { service: IMPORT.into(), port: 0 });
    });
    shop
}

fn set_pods(shop: &Shop, pods: &[&str]) {
    shop.edit("shop", |service| service.endpoints = pods.iter().copied().map(endpoint).collect());
}

/// The caller is on the node and in the zone `near`. Each pod is where the first word of its name says.
fn set_placed_pods(shop: &Shop, pods: &[&str]) {
    set_pods(shop, pods);
    shop.edit_view(|view| {
        view.pod.node = "near".into();
        view.pod.zone = "near".into();
    });
    shop.edit("shop", |service| {
        for (pod, endpoint) in &mut service.endpoints {
            let place = pod.split('-').next().unwrap().to_owned();
            let topology =
                Topology { node: place.clone(), for_nodes: Vec::new(), for_zones: vec![place] };
            endpoint.topology = Some(Box::new(topology));
        }
    });
}

fn afflict(shop: &Shop, pods: &[&str], trouble: Trouble) {
    shop.troubles.lock().extend(pods.iter().map(|pod| (pod.to_string(), trouble)));
}

async fn answerer(client: &mut Client) -> String {
    client.call("/", &[]).await.into_body()
}

fn versions_and_affinities() -> impl Iterator<Item = (Version, bool)> {
    VERSIONS.into_iter().flat_map(|version| [(version, false), (version, true)])
}

#[tokio::test(start_paused = true)]
async fn an_open_connection_moves_when_the_last_endpoint_goes_and_returns_with_the_next() {
    for (version, sticky) in versions_and_affinities() {
        let shop = with_fallback();
        shop.edit("shop", |service| service.spec.sticky = sticky);
        let mut client = shop.client(version).await;
        for (pods, expected) in [(&["shop"][..], "shop"), (&[], "peer"), (&["next"], "next")] {
            set_pods(&shop, pods);
            for _ in 0..10 {
                assert_eq!(answerer(&mut client).await, expected, "{version:?}, sticky: {sticky}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_reaches_the_fallback_in_time_however_many_endpoints_refuse_or_hang() {
    let pods = ["p0", "p1", "p2", "p3", "p4", "p5", "p6", "p7"];
    for version in VERSIONS {
        for trouble in [Trouble::Refuses, Trouble::Hangs] {
            let shop = with_fallback();
            set_pods(&shop, &pods);
            afflict(&shop, &pods, trouble);
            let began = Instant::now();
            assert_eq!(answerer(&mut shop.client(version).await).await, "peer");
            assert!(
                began.elapsed() < FAILOVER_TIME,
                "{version:?} {trouble:?}: {:?}",
                began.elapsed()
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn calls_return_soon_after_a_long_outage_and_none_waits_for_a_dial_meanwhile() {
    for (version, sticky) in versions_and_affinities() {
        let shop = with_fallback();
        shop.edit("shop", |service| service.spec.sticky = sticky);
        afflict(&shop, &["shop"], Trouble::Hangs);
        let mut client = shop.client(version).await;
        for _ in 0..90 {
            let began = Instant::now();
            assert_eq!(answerer(&mut client).await, "peer");
            assert!(began.elapsed() < Duration::from_secs(1), "{version:?}: {:?}", began.elapsed());
            sleep(Duration::from_secs(1)).await;
        }
        shop.troubles.lock().clear();
        // A dial that has just begun hangs for its full time.
        sleep(Duration::from_millis(6100)).await;
        assert_eq!(answerer(&mut client).await, "shop", "{version:?}, sticky: {sticky}");
    }
}

#[tokio::test(start_paused = true)]
async fn requests_leave_an_open_connection_whose_endpoint_has_fallen_silent() {
    let shop = with_fallback();
    let mut client = shop.client(Version::Http2).await;
    assert_eq!(answerer(&mut client).await, "shop");
    sleep(Duration::from_secs(2)).await;
    afflict(&shop, &["shop"], Trouble::Hangs);
    let unanswered = client.call("/", &[("head-after", "600")]);
    assert!(timeout(Duration::from_secs(3), unanswered).await.is_err());
    assert_eq!(answerer(&mut client).await, "peer");
}

#[tokio::test(start_paused = true)]
async fn a_healthy_endpoint_gets_no_connection_but_the_apps() {
    let shop = with_fallback();
    let mut client = shop.client(Version::Http2).await;
    for _ in 0..10 {
        answerer(&mut client).await;
        sleep(Duration::from_millis(700)).await;
    }
    assert_eq!(*shop.dials.lock(), ["shop"]);
}

#[tokio::test(start_paused = true)]
async fn calls_move_while_every_endpoint_is_ejected_for_its_failures() {
    for version in VERSIONS {
        let shop = with_fallback();
        let mut client = shop.client(version).await;
        for _ in 0..5 {
            assert_eq!(client.call("/", &[("status", "500")]).await.body(), "shop");
        }
        assert_eq!(answerer(&mut client).await, "peer", "{version:?}");
        sleep(Duration::from_secs(6)).await;
        assert_eq!(answerer(&mut client).await, "shop", "{version:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_does_not_leave_a_healthy_endpoint_for_the_fallback() {
    let retry = Some(RouteRetry { retries: 2, statuses: vec![500], backoff_millis: 0 });
    for version in VERSIONS {
        let shop = with_fallback();
        shop.set_rules(vec![RouteRule { retry: retry.clone(), ..rule("/", "shop", []) }]);
        shop.client(version).await.call("/", &[("status", "500")]).await;
        let heard = Vec::from_iter(shop.heard().await.into_iter().map(|heard| heard.service));
        assert_eq!(heard, ["shop"; 3], "{version:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_endpoint_still_gets_the_call_if_the_fallback_fails() {
    let shop = with_fallback();
    afflict(&shop, &["shop"], Trouble::IsSlow);
    afflict(&shop, &["peer"], Trouble::Refuses);
    assert_eq!(answerer(&mut shop.client(Version::Http1).await).await, "shop");
}

#[tokio::test(start_paused = true)]
async fn a_slow_dial_moves_a_pods_call_but_not_one_that_takes_a_detour() {
    for (takes_detour, expected) in [(false, "peer"), (true, "shop")] {
        let shop = with_fallback();
        shop.takes_detour.store(takes_detour, Relaxed);
        afflict(&shop, &["shop"], Trouble::IsSlow);
        assert_eq!(answerer(&mut shop.client(Version::Http1).await).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_fallback_across_a_slow_link_gets_the_full_time_for_its_dial() {
    for version in VERSIONS {
        let shop = with_fallback();
        set_pods(&shop, &[]);
        afflict(&shop, &["peer"], Trouble::IsSlow);
        assert_eq!(answerer(&mut shop.client(version).await).await, "peer");
        assert_eq!(*shop.dials.lock(), ["peer"], "{version:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_call_falls_back_to_plaintext() {
    let shop = with_fallback();
    set_pods(&shop, &[]);
    shop.edit_view(|view| {
        view.catalog.edit(IMPORT, |import| {
            import.endpoints.get_mut("peer").unwrap().spiffe_id.clear();
        });
    });
    assert!(shop.dial().await.is_err());
    assert!(shop.dials.lock().is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_open_connection_leaves_a_fallback_that_is_no_longer_for_its_pod() {
    let shop = with_fallback();
    set_pods(&shop, &[]);
    let mut client = shop.client(Version::Http2).await;
    assert_eq!(answerer(&mut client).await, "peer");
    shop.edit_view(|view| view.pod.peer_access = Some(PeerAccess::default()));
    assert_eq!(outcome(&client.call("/", &[]).await), (503, "destination_unavailable"));
}

#[tokio::test(start_paused = true)]
async fn an_http1_connection_does_not_keep_a_fallback_that_is_no_longer_for_its_pod() {
    let shop = with_fallback();
    set_pods(&shop, &[]);
    let mut client = shop.client(Version::Http1).await;
    assert_eq!(answerer(&mut client).await, "peer");
    shop.edit("shop", |service| service.spec.fallback = None);
    assert_eq!(outcome(&client.call("/", &[]).await), (503, "destination_unavailable"));
}

#[tokio::test(start_paused = true)]
async fn an_open_connection_moves_to_an_endpoint_that_appears_in_its_zone() {
    for (version, sticky) in versions_and_affinities() {
        let shop = with_fallback();
        shop.edit("shop", |service| service.spec.sticky = sticky);
        set_placed_pods(&shop, &["far"]);
        let mut client = shop.client(version).await;
        assert_eq!(answerer(&mut client).await, "far");
        set_placed_pods(&shop, &["far", "near"]);
        for _ in 0..20 {
            assert_eq!(answerer(&mut client).await, "near", "{version:?}, sticky: {sticky}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_spills_into_another_zone_before_it_leaves_for_the_fallback() {
    let near = ["near-1", "near-2", "near-3", "near-4"];
    for trouble in [Trouble::Refuses, Trouble::Hangs] {
        let shop = with_fallback();
        set_placed_pods(&shop, &[&near[..], &["far"]].concat());
        afflict(&shop, &near, trouble);
        assert_eq!(answerer(&mut shop.client(Version::Http1).await).await, "far", "{trouble:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_local_traffic_policy_spills_to_no_other_node() {
    let shop = Shop::with(Vec::new());
    set_placed_pods(&shop, &["near", "far"]);
    shop.edit("shop", |service| service.spec.node_local = true);
    afflict(&shop, &["near"], Trouble::Refuses);
    assert!(shop.dial().await.is_err());
    assert_eq!(*shop.dials.lock(), ["near"]);
}

#[tokio::test(start_paused = true)]
async fn a_fallback_with_a_local_traffic_policy_is_called_only_on_the_callers_node() {
    for (node, is_reached) in [("near", true), ("far", false)] {
        let shop = with_fallback();
        set_placed_pods(&shop, &[]);
        shop.edit_view(|view| {
            view.catalog.edit(IMPORT, |import| {
                import.spec.node_local = true;
                let topology = Topology { node: node.into(), ..Topology::default() };
                import.endpoints.get_mut("peer").unwrap().topology = Some(Box::new(topology));
            });
        });
        assert_eq!(shop.dial().await.is_ok(), is_reached, "{node}");
    }
}
