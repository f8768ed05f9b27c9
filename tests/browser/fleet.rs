//! The fleet's page, served by the real program. The demo's users stand for contexts.

use std::{fs, path::Path, process::Stdio};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::TcpListener,
    process::{Child, Command},
};

use crate::chromium::{Browser, ENTER};

/// Returns once a line of its output has `sign` in it, with that line.
async fn start(home: &Path, line: &str, sign: &str) -> (Child, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_borough"));
    command.args(line.split(' ')).env_clear().env("HOME", home).current_dir(home);
    let mut child = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    loop {
        let line = lines.next_line().await.unwrap().expect("it ended early");
        if line.contains(sign) {
            return (child, line.trim().to_owned());
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_page_follows_the_list_waits_for_no_plane_and_leads_to_each_by_keyboard() {
    let home = tempfile::tempdir().unwrap();
    let file = home.path().join("fleet.yaml");
    let list = |planes: Value| {
        let list =
            json!({"apiVersion": "borough.mesh/v1", "kind": "Fleet", "spec": {"planes": planes}});
        fs::write(&file, list.to_string()).unwrap();
    };
    list(json!([]));
    let _demo = start(home.path(), "demo", "In another terminal").await;
    let (mut dashboard, link) =
        start(home.path(), "dashboard --demo --fleet fleet.yaml", "http://").await;
    let browser = Browser::start().await;
    browser.open(&link).await;
    browser.until_shown(".empty", "No planes are listed yet").await;
    assert_eq!(browser.texts(".sidebar nav a").await, ["Fleet"]);
    browser.screenshot("fleet-empty").await;

    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    list(json!([
        {"context": "viewer", "plane": "shop/main", "address": silent.local_addr().unwrap()},
        {"context": "admin", "plane": "shop/main"},
        {"context": "banker", "plane": "bank/main"},
        {"context": "<b>guest", "plane": "bank/main"},
    ]));
    browser.until_shown("tbody:has(tr:nth-child(2) a.name) tr:first-child", "Asking").await;
    drop(silent);
    browser.until_shown(".trouble", "Cannot reach the plane").await;
    browser.until_shown(".trouble .command", "--plane bank/main --user '<b>guest'").await;
    assert_eq!(browser.texts(".why").await, ["Unreachable", "Refused"]);
    assert_eq!(browser.texts("a.name").await, ["shop/main", "bank/main"]);
    for (width, theme) in [(390, "light"), (1360, "dark"), (1360, "light")] {
        browser.emulate(width, theme).await;
        browser.until("document.documentElement.scrollWidth <= innerWidth").await;
        browser.screenshot(&format!("fleet-{theme}-{width}")).await;
    }

    browser.tab_to("[aria-label='bank/main in banker']").await;
    browser.press(ENTER).await;
    browser.until_shown(".namespace", "bank").await;
    assert_eq!(browser.texts(".plane .context").await, ["banker"]);
    browser.until_shown(".elsewhere", "--context banker").await;
    browser.screenshot("fleet-plane").await;
    browser.tab_to(".sidebar [href$='/fleet']").await;
    browser.press(ENTER).await;
    browser.until_shown(".why", "Unreachable").await;
    browser.tab_to(".why").await;
    browser.press(ENTER).await;
    browser.until("document.activeElement.matches('.trouble:target')").await;
    assert_eq!(browser.console().await, [""; 0]);

    list(json!([{"context": "admin", "plain": "shop/main"}]));
    browser.open(&link).await;
    browser.until_shown(".problem", "spec.planes[0].plain: unknown field").await;
    browser.screenshot("fleet-broken").await;
    dashboard.kill().await.unwrap();
    browser.until_shown("#offline", "Disconnected").await;
}
