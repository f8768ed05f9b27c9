//! Refusals show with their reason.

use borough_config::document::Document;
use serde_json::json;

use crate::town::{ANN, Town};

#[tokio::test(flavor = "multi_thread")]
async fn the_overview_the_workload_and_the_tap_show_what_a_policy_refuses() {
    let town = Town::start().await;
    let rule =
        json!({"from": [{"serviceAccount": "web"}], "routes": [{"pathPrefix": "/products"}]});
    let spec = json!({"selector": {"app": "api"}, "allow": [rule]});
    let policy = json!({"apiVersion": "borough.mesh/v1", "kind": "Policy", "metadata": {"name": "api"}, "spec": spec});
    town.shop.put(&Document::read(&policy).unwrap()).unwrap();

    let browser = town.browser_of(ANN).await;
    for (name, page, selector, text) in [
        ("tap", "tap?target=shop/Deployment/api", "#tap", "403 · refused: route"),
        ("overview", "", ".workloads", "Refused: "),
        (
            "workload",
            "workload?target=shop/Deployment/api",
            "[aria-label=Refusals]",
            "no rule lists the caller",
        ),
    ] {
        browser.open(&town.page(page)).await;
        browser.until_shown(selector, text).await;
        browser.screenshot(&format!("refusals-{name}")).await;
    }
}
