//! What disturbs the whole cluster. `cargo xtask e2e --long` runs it after all else.

use std::time::Duration;

use crate::harness::{app::App, outage, tenant::Tenant, traffic::who, wait::eventually};

#[test]
#[ignore = "it stops the API server, so `cargo xtask e2e --long` runs it by itself"]
fn a_minute_without_the_api_server_fails_no_request_and_restarts_nothing() {
    let tenant = Tenant::new("no-api");
    let member = tenant.candidate("no-api-member");
    tenant.install("--replicas 2");
    tenant.admit(&[&member]);
    tenant.deploy(&[App::web()]);
    member.deploy(&[App::steady_caller("load", &[&who(&tenant.host("web"))])]);
    member.await_answers("load", 5);
    let answers =
        || member.admin.kubectl("logs deploy/load -c app").attempt().map(|log| log.lines().count());
    let before = answers().unwrap();

    outage::without_api_server(Duration::from_secs(60));
    let during = eventually("the API server is back", answers) - before;
    assert!(during > 30, "the load made only {during} requests");
    eprintln!("{during} requests while the API server was away");
    member.await_check();
    member.deploy(&[App::idle("late")]);
    member.await_call("late", &tenant.host("web"));
    tenant.await_finding("ok", &["hears every other replica", "writes"]);
    member.assert_all_answered("load");
    tenant.assert_nothing_restarted();
    member.assert_nothing_restarted();
}
