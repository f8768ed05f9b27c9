//! The live tap.

use borough_config::Right;
use borough_demo::app;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    chromium::{Browser, ENTER},
    town::{ANN, Town},
};

const PATHS: &str = "#tap td.path";

async fn number(browser: &Browser, id: &str) -> u64 {
    browser.texts(id).await[0].parse().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tap_is_filtered_paused_and_resumed_by_keyboard_and_ends_on_revocation() {
    let town = Town::start().await;
    town.shop.grant(Right::Tap, "vic").unwrap();
    let browser = town.browser_of("vic").await;
    browser.open(&town.page("tap")).await;
    browser.tab_to("[name=path]").await;
    browser.press(&format!("/products{ENTER}")).await;
    browser.until(&format!("document.querySelectorAll('{PATHS}').length >= 20")).await;
    let paths = browser.texts(PATHS).await;
    assert!(paths.iter().all(|path| path.starts_with("/products/")), "{paths:?}");

    browser.tab_to("#pause").await;
    browser.press(" ").await;
    let rows = browser.texts("#tap tbody tr").await;
    let seen = number(&browser, "#seen").await;
    app::get(town.call_api().await, "api", "/products/while-paused").await.unwrap();
    browser.until(&format!("document.getElementById('seen').textContent > {}", seen + 20)).await;
    assert_eq!(browser.texts("#tap tbody tr").await, rows);
    browser.press(" ").await;
    browser.until_shown(PATHS, "/products/while-paused").await;

    town.shop.revoke(Right::Tap, "vic").unwrap();
    browser.until_shown("#ended", "borough grant tap -n shop --plane shop/main --user vic").await;
    assert_eq!(browser.texts("#state").await, ["Ended"]);
    assert_eq!(browser.console().await, [""; 0]);
    browser.screenshot("tap-ended").await;

    // With stat alone, a tap is refused from the start.
    town.shop.grant(Right::Stat, "val").unwrap();
    let token = town.shop.folder.user_token("val").unwrap();
    browser.send_header("authorization", &format!("Bearer {}", token.expose())).await;
    browser.open(&town.page("tap?target=shop")).await;
    browser.until_shown("#ended", "--user val").await;
    assert_eq!(browser.texts(PATHS).await, [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn hostile_text_stays_text_and_what_passes_the_limit_is_counted_as_dropped() {
    const PATH: &str = "/x\"><img/src=x/onerror=document.title='run'><script>alert(1)</script>";
    let town = Town::start().await;
    let browser = town.browser_of(ANN).await;
    let marked_up = "document.querySelectorAll('main img, main b, main script:not([src])').length";

    browser.open(&town.page("tap?target=shop/Deployment/api&path=/x&limit=1")).await;
    browser.until_shown("#state", "Tapping 1 pod").await;
    let request = format!("GET {PATH} HTTP/1.1\r\nhost: <b>api\r\nconnection: close\r\n\r\n");
    let keep_sending = async {
        loop {
            let mut stream = town.call_api().await;
            stream.write_all(request.as_bytes()).await.unwrap();
            stream.read_to_end(&mut Vec::new()).await.unwrap();
        }
    };
    let watch = async {
        browser.until_shown(PATHS, PATH).await;
        browser.until("document.getElementById('dropped').textContent > 0").await;
    };
    tokio::select! {
        () = watch => {}
        () = keep_sending => {}
    }
    assert_eq!(browser.eval(marked_up).await, 0);
    assert_eq!(browser.console().await, [""; 0]);

    // An address is echoed too: in the form, and in the plane's refusal.
    for page in [
        "tap?target=shop/Deployment/\"><b>x&method=<b>&path=/\"><b>",
        "workload?target=shop/Deployment/<b>x",
    ] {
        browser.open(&town.page(page)).await;
        browser.until_shown("#ended, .problem", "<b>x").await;
        assert_eq!(browser.eval(marked_up).await, 0);
    }
}
