//! What each page shows, and how it behaves.

use borough_config::Right;

use crate::{
    chromium::{ENTER, HOME, TAB},
    town::{ANN, STAN, Town},
};

/// A name, an address, and what shows once the page has its figures.
const PAGES: [(&str, &str, &str, &str); 5] = [
    ("overview", "", "tr:has(.sparkline)", "api"),
    ("graph", "graph", ".label.federated", "bank/sa/teller@bank calls shop/api"),
    ("workload", "workload?target=shop/Deployment/api", ".chart:has(.slot + .slot)", "Latency"),
    ("tap", "tap?target=shop", "#tap .federated", "Federated"),
    ("trust", "trust", ".fields", "main.bank.borough"),
];
const BACKGROUND: &str = "getComputedStyle(document.body).backgroundColor";

#[tokio::test(flavor = "multi_thread")]
async fn every_page_fits_its_screen_in_both_themes_with_a_silent_console() {
    let town = Town::start().await;
    town.shop.grant(Right::Tap, STAN).unwrap();
    let browser = town.browser_of(STAN).await;
    for (name, page, selector, text) in PAGES {
        browser.open(&town.page(page)).await;
        browser.until_shown(selector, text).await;
        let mut backgrounds = Vec::new();
        for (width, theme) in [(1360, "light"), (1360, "dark"), (390, "light")] {
            browser.emulate(width, theme).await;
            browser.until("document.documentElement.scrollWidth <= innerWidth").await;
            backgrounds.push(browser.eval(BACKGROUND).await);
            browser.screenshot(&format!("{name}-{theme}-{width}")).await;
        }
        assert_ne!(backgrounds[0], backgrounds[1]);
        assert_eq!(browser.console().await, [""; 0], "{name}");
    }

    // The policy is in force, and a violation of it would have been heard.
    browser.eval("document.body.setAttribute('style', 'display: none')").await;
    browser.until_shown("h1", "Trust").await;
    assert!(browser.console().await.concat().contains("Content Security Policy"));

    // Stan may read both namespaces, so the call between them joins two workloads.
    browser.open(&town.page("graph")).await;
    let calls = [
        "shop/web calls shop/api: mTLS",
        "shop/web calls shop/legacy: mTLS",
        "shop/web calls shop/legacy: Plaintext",
        "staging/canary calls shop/api: mTLS",
        "bank/sa/teller@bank calls shop/api: Federated",
    ];
    assert_eq!(browser.texts(".label title").await, calls);
    let lines = "new Set([...document.querySelectorAll('.graph .stroke')].map(getComputedStyle).map(it => it.strokeWidth + it.strokeDasharray)).size";
    assert_eq!(browser.eval(lines).await, 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_keyboard_leads_from_the_graph_to_a_charts_points_and_keeps_its_place() {
    let town = Town::start().await;
    let browser = town.browser_of(ANN).await;
    browser.open(&town.url).await;
    browser.press(&format!("{TAB}{ENTER}")).await;
    assert_eq!(browser.eval("document.activeElement.id").await, "main");

    let light = browser.eval(BACKGROUND).await;
    browser.tab_to("#theme").await;
    browser.press(ENTER).await;
    browser.tab_to(".sidebar [href='./graph']").await;
    browser.press(ENTER).await;
    browser.until_shown(".node a", "shop/api").await;
    assert_ne!(browser.eval(BACKGROUND).await, light);

    browser.tab_to(".node [href$='/api']").await;
    browser.press(ENTER).await;
    browser.until_shown(".chart:has(.slot + .slot)", "Request rate").await;
    assert_eq!(browser.texts("[aria-label=Pods] .name").await, ["api-7c9d5-3"]);
    browser.tab_to(".rate .plot").await;
    let newest = browser.texts(".rate .reading").await;
    browser.press(HOME).await;
    let oldest = browser.texts(".rate .reading").await;
    assert!(newest[0].contains("/s, ") && oldest[0].contains("/s, ") && oldest != newest);
    browser.screenshot("reading").await;

    // The reading grows older when the page is fetched again.
    browser.until(&format!("document.activeElement.textContent != {:?}", oldest[0])).await;
    browser.until("document.activeElement.matches('.rate .plot:has(.picked)')").await;
    assert_eq!(browser.console().await, [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_page_says_when_the_plane_or_the_dashboard_is_gone_and_comes_back_by_itself() {
    let mut town = Town::start().await;
    let browser = town.browser_of("nobody").await;
    browser.open(&town.url).await;
    browser.until_shown(".problem", "You may see no namespace of this plane").await;
    town.shop.grant(Right::Stat, "nobody").unwrap();
    browser.until_shown(".namespace", "shop").await;

    town.plane = None;
    browser.until_shown(".problem", "The plane cannot be reached").await;
    browser.screenshot("plane-gone").await;
    town.plane = Some(town.shop.start_plane().await.unwrap());
    browser.until_shown(".namespace", "shop").await;

    town.dashboard.kill().await.unwrap();
    browser.until_shown("#offline", "Disconnected").await;
    browser.screenshot("dashboard-gone").await;
    browser.click("#live").await;
    assert_eq!(browser.eval("document.getElementById('live').ariaPressed").await, "false");
}
