//! A namespace's admin installs a plane, injects apps, and sees their calls.

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use crate::harness::{
    app::{self, App, SHOP_GREETER, SHOP_GRPC},
    environment,
    tenant::{Tenant, items, text},
    wait::eventually,
};

#[test]
fn the_walk_through_shows_the_example_app_under_mtls() {
    let tenant = Tenant::new("walk");
    let (admin, namespace, image) = (&tenant.admin, &tenant.namespace, environment::image());
    admin.kubectl("get namespaces").fails().assert_says("Forbidden");

    admin
        .shell(&format!("borough install -n {namespace} --image {image} | kubectl apply -f -"))
        .succeeds();
    tenant.await_check();
    let inject = format!("borough inject -n {namespace} - | kubectl apply -n {namespace} -f -");
    admin.shell(&inject).input(app::example()).succeeds();

    let edge = eventually("an edge has requests", || {
        tenant.edges("").into_iter().find(|edge| edge["requests"] != 0).context("none has")
    });
    let (web, api) = (tenant.spiffe_id("web"), tenant.spiffe_id("api"));
    assert_eq!(ends(&edge), json!(["web", web, "api", api, true]));
    let table = admin.borough("edges").succeeds();
    assert!([&web, &api, "mTLS"].iter().all(|cell| table.contains(cell)), "{table}");

    tenant.await_more_requests("deploy/api");
    let table = admin.borough("stat deploy").succeeds();
    let row = table.lines().find(|line| line.starts_with("deploy/api"));
    assert!(row.is_some_and(|row| row.contains("1/1") && row.contains("100.00%")), "{table}");

    let event = admin.borough("tap deploy/web --count 1 -o json").json();
    assert_eq!((text(&event["client"]["id"]), text(&event["server"]["id"])), (&*web, &*api));
    assert_eq!(
        pick(&event, "direction method path status mtls"),
        json!(["outbound", "GET", "/index.html", 200, true])
    );

    tenant.await_check();
    let check = admin.borough("check -o json").json();
    assert!(items(&check["checks"]).iter().all(|it| it["status"] == "ok"), "{check:#}");
}

#[test]
fn stat_and_edges_count_exactly_what_was_sent_and_tap_filters_it() {
    let tenant = Tenant::with_plane("counts");
    // `till` serves only because its image has nothing else with which to stay up.
    tenant.deploy(&[App::shop("shop"), App::site("blog", "0.0.0.0:8080").service(80, 8080)]);
    let till = App::new("till", app::demo_app("app", "serve --http 1 --grpc 2 --greeter 3"));
    tenant.deploy(&[App::idle("web"), till]);

    let get = |times: u32, url: &str| {
        let script = format!(
            "for i in $(seq {times}); do wget -S -O /dev/null {url}; done 2>&1 | grep '^  HTTP/'"
        );
        let answers = tenant.exec("web", &script).succeeds();
        assert_eq!(answers.lines().count(), times as usize, "{answers}");
    };
    let till = |words: &str| {
        let exec =
            format!("exec deploy/till -c app -- {} demo-app", borough_config::pod::CLI_PROGRAM);
        tenant.admin.kubectl(&exec).words(words).succeeds();
    };
    get(17, "http://shop/cart");
    get(3, "http://shop/checkout");
    get(5, "http://blog/cgi-bin/who");
    get(2, "http://blog/missing");
    till(&format!("call-grpc shop:{SHOP_GRPC} --succeeding 11 --failing 4"));
    till(&format!("greet shop:{SHOP_GREETER}"));

    let shop_pod = format!("pod/{}", tenant.pod_name("shop"));
    for (query, requests, failures) in [
        ("ns", 42, 7),
        ("deploy/shop", 35, 7),
        (&shop_pod, 35, 7),
        ("svc/shop", 35, 7),
        // A 404 is the caller's fault.
        ("deploy/blog", 7, 0),
        ("deploy/web", 0, 0),
        ("deploy/shop --from deploy/web", 20, 3),
        ("svc/shop --from deploy/till", 15, 4),
        ("deploy/web --to svc/shop", 20, 3),
        ("deploy/web --to deploy/blog", 7, 0),
        ("deploy/till --to deploy/shop", 15, 4),
        ("deploy/till --to svc/blog", 0, 0),
    ] {
        tenant.await_counts(query, requests, failures);
    }
    let shop = eventually("shop's 22 connections are counted, and closed", || {
        let row = tenant.stat("deploy/shop").remove(0);
        ensure!(pick(&row["tcp"], "opened open failed") == json!([22, 0, 0]), "{row}");
        Ok(row)
    });
    assert_eq!(pick(&shop, "requests successRate pods meshedPods"), json!([35, 0.8, 1, 1]));
    let latencies = ["p50", "p95", "p99"].map(|rank| shop["latencyMs"][rank].as_f64().unwrap());
    assert!(latencies[0] > 0.0 && latencies.is_sorted(), "{shop}");

    let edge = |client: &str, server: &str, requests: u32| {
        let ends =
            json!([client, tenant.spiffe_id(client), server, tenant.spiffe_id(server), true]);
        (ends, json!(requests))
    };
    let edges: Vec<_> =
        tenant.edges("").iter().map(|it| (ends(it), it["requests"].clone())).collect();
    assert_eq!(edges, [edge("till", "shop", 15), edge("web", "blog", 7), edge("web", "shop", 20)]);

    let filters = [
        ("svc/shop --status 5xx", json!(["inbound", "GET", "/checkout", 500, null])),
        ("deploy/shop --path /cart --method GET", json!(["inbound", "GET", "/cart", 200, null])),
        ("deploy/web --method POST", json!(["outbound", "POST", "/cart", 200, null])),
        ("deploy/web --to svc/blog", json!(["outbound", "GET", "/missing", 404, null])),
        (
            "deploy/shop --from deploy/till --failures",
            json!(["inbound", "POST", "/legacy/grpc.health.v1.Health/Check", 200, 12]),
        ),
    ];
    let taps = filters.map(|(filter, expected)| (tenant.admin.tap(filter), expected));
    // Three of a kind span two whole rounds, in which a filter that let others by would show them.
    eventually("each tap shows three requests", || {
        for url in ["shop/cart", "shop/checkout", "blog/missing"] {
            get(1, &format!("http://{url}"));
        }
        get(1, "--post-data item http://shop/cart");
        till(&format!("call-grpc shop:{SHOP_GRPC} --succeeding 1 --failing 1"));
        taps.iter().try_for_each(|(tap, _)| {
            ensure!(tap.json_stream().len() >= 3, "{tap}");
            Ok(())
        })
    });
    for (tap, expected) in &taps {
        for event in tap.json_stream() {
            assert_eq!(pick(&event, "direction method path status grpcStatus"), *expected, "{tap}");
        }
    }
}

fn ends(edge: &Value) -> Value {
    let (client, server) = (&edge["client"]["name"], &edge["server"]["name"]);
    json!([client, edge["clientId"], server, edge["serverId"], edge["mtls"]])
}

fn pick(object: &Value, fields: &str) -> Value {
    fields.split(' ').map(|field| object[field].clone()).collect()
}
