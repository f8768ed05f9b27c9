//! Who is shown what.

use borough_api::listen;
use borough_config::Right;
use borough_dashboard::Dashboard;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    chromium::Browser,
    town::{ANN, STAN, Town},
};

#[tokio::test(flavor = "multi_thread")]
async fn two_users_of_one_shared_dashboard_each_see_their_own_namespace() {
    let mut town = Town::start().await;
    let ann = town.browser_of(ANN).await;
    let stan = Browser::start().await;
    stan.open(&town.url).await;
    stan.until_shown(".problem", "You are not signed in").await;
    let token = town.shop.folder.user_token(STAN).unwrap();
    stan.send_header("x-forwarded-access-token", token.expose()).await;

    for (browser, namespace, workloads) in
        [(&ann, "shop", &["api", "legacy", "web"][..]), (&stan, "staging", &["canary"])]
    {
        browser.open(&town.url).await;
        assert_eq!(browser.texts(".namespace").await, [namespace]);
        assert_eq!(browser.texts("td .name").await, workloads);
        browser.until_shown("#left-out", "1 namespace left out").await;
    }

    // Of `shop`, Stan sees only the identity that his own pod called.
    stan.open(&town.page("graph")).await;
    stan.until_shown(".node.outside", "shop/sa/api").await;
    assert_eq!(stan.texts(".node .title").await, ["api", "canary"]);
    for page in ["workload?target=shop/Deployment/api", "graph?target=shop"] {
        stan.open(&town.page(page)).await;
        stan.until_shown(".problem .command", "borough grant stat -n shop").await;
    }
    stan.screenshot("refused").await;

    // An open page follows a grant, and its revocation.
    stan.open(&town.url).await;
    town.shop.grant(Right::Stat, STAN).unwrap();
    stan.until_shown(".namespace", "shop").await;
    town.shop.revoke(Right::Stat, STAN).unwrap();
    stan.until_shown("#left-out", "1 namespace left out").await;
    assert_eq!(stan.texts(".namespace").await, ["staging"]);

    town.dashboard.start_kill().unwrap();
    let log = String::from_utf8(town.dashboard.wait_with_output().await.unwrap().stderr).unwrap();
    assert!(log.contains("serving") && !log.contains(token.expose()), "{log}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_link_works_once_and_its_cookie_goes_to_no_other_port() {
    let town = Town::start().await;
    let (dashboard, link) = Dashboard::local(town.shop.client(ANN), 0).unwrap();
    tokio::spawn(dashboard.serve());
    let first = Browser::start().await;
    let second = Browser::start().await;

    first.open(&link).await;
    first.until_shown(".namespace", "shop").await;
    let address = first.eval("location.href").await.as_str().unwrap().to_owned();
    assert!(!address.contains('?'), "{address}");
    assert_eq!(first.eval("document.cookie").await, "");
    assert_eq!(first.console().await, [""; 0]);
    for address in [&link, &address] {
        second.open(address).await;
        second.until_shown(".problem", "This dashboard is locked").await;
    }
    second.screenshot("locked").await;

    let other = listen::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}/", other.local_addr().unwrap());
    let hear = async {
        loop {
            let (mut stream, _) = listen::accept(&other).await;
            let mut head = Vec::with_capacity(8192);
            if stream.read_buf(&mut head).await.unwrap() > 0 {
                stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n").await.unwrap();
                return String::from_utf8(head).unwrap().to_lowercase();
            }
        }
    };
    let (head, _) = tokio::join!(hear, first.devtools("Page.navigate", json!({"url": url})));
    assert!(head.starts_with("get / ") && !head.contains("cookie"), "{head}");
}
