//! What disturbs the whole cluster. `cargo xtask e2e --long` runs it after all else.

use std::{thread, time::Duration};

use borough_cluster::{Cluster, Consent};
use tokio::sync::Mutex;

use crate::harness::{
    app::App,
    outage,
    tenant::Tenant,
    traffic::who,
    wait::{PATIENCE, eventually},
};

/// Each test restarts the API server, so they take turns.
static TURN: Mutex<()> = Mutex::const_new(());

#[test]
#[ignore = "it stops the API server, so `cargo xtask e2e --long` runs it by itself"]
fn a_minute_without_the_api_server_fails_no_request_and_restarts_nothing() {
    let _turn = TURN.blocking_lock();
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

#[tokio::test]
#[ignore = "it stops the API server, so `cargo xtask e2e --long` runs it by itself"]
async fn a_restarting_api_server_is_never_taken_to_say_that_a_member_has_withdrawn() {
    let _turn = TURN.lock().await;
    let home = Tenant::new("restarting");
    let member = home.candidate("restarting-member");
    home.install_rights();
    member.admin.apply(member.consent());
    let agent = home.as_plane().await.agent(&member.namespace.parse().unwrap()).unwrap();
    let Ok(Consent::Given(uid)) = agent.log_in(None).await else { panic!("it does not consent") };

    let restart = thread::spawn(|| outage::without_api_server(Duration::ZERO));
    let mut doubts = 0;
    while !restart.is_finished() {
        match agent.log_in(Some(&uid)).await {
            Ok(consent) => assert_eq!(consent, Consent::Given(uid.clone())),
            Err(error) => doubts += usize::from(error.to_string().contains("still starting")),
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    restart.join().unwrap();
    eprintln!("{doubts} refusals came from the server while it was starting");

    member.admin.kubectl("delete rolebinding").arg(home.object("plane")).succeeds();
    let withdrawn = async {
        while !matches!(agent.log_in(Some(&uid)).await, Ok(Consent::Withheld(_))) {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    };
    tokio::time::timeout(PATIENCE, withdrawn).await.expect("the withdrawal never counts");
}
