//! The example that makes a Postgres server for each Claim.

use std::time::Instant;

use serde_json::json;

use super::{Market, await_claim};
use crate::harness::{
    app::{self, App},
    environment,
    wait::{eventually, report},
};

#[test]
fn a_user_with_edit_gets_a_database_and_its_password_changes_it_and_deletes_it() {
    let market = Market::open("database", "");
    let Market { home, store, shop, user } = &market;
    market.enroll_for_claims();
    // The test cluster has its own image, with another user, and nothing that makes volumes.
    let template = market
        .example("postgres.yaml")
        .replace("postgres:17", &environment::runtimes())
        .replace(": 999", ": 1000")
        .replace(r#"persistentVolumeClaim: {claimName: "${instance}"}"#, "emptyDir: {}");
    market.provide(&template);
    store.await_finding("ok", &["Template postgres", "0 instances"]);
    assert!(
        user.borough("claims")
            .succeeds()
            .contains("connections: a whole number from 10 up to 200, by default 20")
    );

    let claimed = Instant::now();
    user.apply(
        user.borough("render -")
            .input(market.example("claim.yaml").replace("store/", &format!("{}/", store.namespace)))
            .succeeds(),
    );
    user.borough("claims orders --wait 90s").succeeds();
    report("a claimed database was ready", claimed);
    let instance = await_claim(user, "orders", "ready", "outputs");
    let variables = ["host", "user", "password"].map(|output| {
        let source = json!({"secretKeyRef": {"name": format!("borough.{}.outputs", home.namespace), "key": format!("orders.{output}")}});
        json!({"name": format!("PG{}", output.to_uppercase()), "valueFrom": source})
    });
    shop.deploy(&[App::new("web", app::runtimes("trap exit TERM; sleep 9999 & wait"))
        .container("env", json!(variables))]);
    let await_connections = |expected: &str| {
        eventually("the database answers as claimed", || {
            let answer = shop
                .exec("web", "PGCONNECT_TIMEOUT=3 psql --no-password -Atc 'show max_connections'")
                .attempt()?;
            anyhow::ensure!(answer.trim() == expected, "{answer}");
            Ok(())
        })
    };
    await_connections("50");
    shop.exec("web", "PGPASSWORD=guess psql -c 'select 1'")
        .fails()
        .assert_says("password authentication failed");
    for kind in ["secrets", "deployments", "configmaps"] {
        user.kubectl("get -n").arg(&store.namespace).arg(kind).fails().assert_says("forbidden");
    }

    market.claim(user, "orders", "postgres", json!({"connections": 70}));
    await_connections("70");
    assert_eq!(await_claim(user, "orders", "ready", ""), instance);

    let kinds = "deployments,services,persistentvolumeclaims,secrets,configmaps";
    market.await_objects(kinds, 5);
    let deleted = Instant::now();
    market.unclaim("orders");
    market.await_objects(kinds, 0);
    report("a database was gone after its Claim", deleted);
    assert_eq!(market.outputs(), json!({}));
}
