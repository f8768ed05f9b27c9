//! Templates and Claims, between a provider's admin and a user with `edit` elsewhere.

mod custom;
mod runtimes;

use std::fs;

use anyhow::{Context, ensure};
use k8s_openapi::ByteString;
use serde_json::{Value, json};

use crate::harness::{
    environment::in_repository,
    tenant::{Tenant, items, text},
    user::User,
    wait::eventually,
};

struct Market {
    home: Tenant,
    store: Tenant,
    shop: Tenant,
    /// Has `edit` in the shop.
    user: User,
}

impl Market {
    fn open(stem: &str, flags: &str) -> Self {
        let home = Tenant::new(stem);
        home.admin.apply(home.install_manifest(flags));
        let (store, shop) = (home.candidate("store"), home.candidate("claimant"));
        let user = shop.stranger("editor");
        shop.bind(&user, "edit");
        home.admit(&[&store, &shop]);
        Self { home, store, shop, user }
    }

    fn enroll_for_claims(&self) {
        self.shop.admin.apply(self.shop.enroll().arg("--claims").succeeds());
    }

    fn example(&self, file: &str) -> String {
        let example =
            fs::read_to_string(in_repository(&format!("examples/claims/{file}"))).unwrap();
        example
            .replace("shop-dev", &self.shop.namespace)
            .replace(".store\"", &format!(".{}\"", self.store.namespace))
    }

    #[track_caller]
    fn provide(&self, template: &str) {
        self.store.admin.apply(self.store.admin.borough("provide -").input(template).succeeds());
    }

    #[track_caller]
    fn claim(&self, user: &User, name: &str, template: &str, parameters: Value) {
        let spec = json!({"template": format!("{}/{template}", self.store.namespace), "parameters": parameters});
        let claim = json!({"apiVersion": "borough.mesh/v1", "kind": "Claim", "metadata": {"name": name}, "spec": spec});
        user.apply(user.borough("render -").input(claim).succeeds());
    }

    fn unclaim(&self, name: &str) {
        self.user.kubectl("delete configmap").arg(format!("borough.claim.{name}")).succeeds();
    }

    fn outputs(&self) -> Value {
        let secret = self.user.get(&format!("secret borough.{}.outputs", self.home.namespace));
        let decode = |value: &Value| {
            json!(
                String::from_utf8(serde_json::from_value::<ByteString>(value.clone()).unwrap().0)
                    .unwrap()
            )
        };
        Value::Object(
            secret["data"]
                .as_object()
                .into_iter()
                .flatten()
                .map(|(key, value)| (key.clone(), decode(value)))
                .collect(),
        )
    }

    /// Waits until the store has objects of these kinds for so many instances.
    #[track_caller]
    fn await_objects(&self, kinds: &str, count: usize) -> Vec<Value> {
        eventually(&format!("the provider has {count} of {kinds}"), || {
            let found =
                items(&self.store.admin.get(&format!("{kinds} -l borough.mesh/instance"))["items"])
                    .to_vec();
            ensure!(found.len() == count, "it has {}", found.len());
            Ok(found)
        })
    }
}

/// Waits until `borough claims` shows a Claim in this state, and returns its instance.
#[track_caller]
fn await_claim(user: &User, name: &str, state: &str, words: &str) -> String {
    eventually(&format!("Claim {name} is {state}, with {words:?}"), || {
        let listed: Value = serde_json::from_str(&user.borough("claims -o json").attempt()?)?;
        let claim = items(&listed["claims"])
            .iter()
            .find(|it| it["name"] == name)
            .context("it is not listed")?;
        ensure!(claim["state"] == state && text(&claim["detail"]).contains(words), "{claim}");
        Ok(claim["instance"].as_str().unwrap_or_default().to_owned())
    })
}

fn note_template(market: &Market, data: &str) -> String {
    format!(
        "{{apiVersion: borough.mesh/v1, kind: Template, metadata: {{name: note}}, spec: {{
          claimants: {{namespaces: [{}], maxEach: 3}}, generated: [password],
          objects: [{{apiVersion: v1, kind: Secret, metadata: {{name: '${{instance}}'}}, stringData: {{a: b}}}},
                    {{apiVersion: v1, kind: ConfigMap, metadata: {{name: '${{instance}}'}}, data: {data}}}],
          outputs: {{password: {{secret: '${{instance}}-generated', key: password}}}}}}}}",
        market.shop.namespace
    )
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn an_instance_goes_with_its_claim_even_after_downtime_and_never_for_an_error_or_a_withdrawal() {
    let market = Market::open("sweep", "");
    let Market { home, store, shop, user } = &market;
    market.enroll_for_claims();
    market.provide(&note_template(&market, "{kept: a, dropped: b}"));
    let [gone, remade, kept] = ["gone", "remade", "kept"].map(|name| {
        market.claim(user, name, "note", json!({}));
        await_claim(user, name, "ready", "")
    });
    let before = market.outputs();
    assert_ne!(before["gone.password"], before["kept.password"]);
    let has = |instance: &str| {
        !store.admin.kubectl("get secret --ignore-not-found").arg(instance).succeeds().is_empty()
    };

    home.stop_plane();
    market.unclaim("gone");
    market.unclaim("remade");
    market.claim(user, "remade", "note", json!({}));
    market.provide(&note_template(&market, "{kept: c}"));
    assert!(has(&gone));
    home.start_plane();
    assert_ne!(await_claim(user, "remade", "ready", ""), remade);
    market.await_objects("secrets", 4);
    assert!(!has(&gone) && !has(&remade));
    await_claim(user, "kept", "ready", "");
    assert_eq!(store.admin.get(&format!("configmap {kept}"))["data"], json!({"kept": "c"}));
    let after = market.outputs();
    assert!(
        after["gone.password"].is_null() && after["remade.password"] != before["remade.password"]
    );
    assert_eq!(after["kept.password"], before["kept.password"]);

    // Neither a Claim that is invalid, nor one that the plane's watch no longer sees, is a deleted one.
    user.kubectl("patch configmap borough.claim.kept -p")
        .arg(r#"{"data": {"document.yaml": "{"}}"#)
        .succeeds();
    user.kubectl("label configmap borough.claim.remade borough.mesh/document-").succeeds();
    store.await_finding("warning", &["/kept is refused"]);
    store.await_finding("warning", &["/remade is refused"]);

    // The watch shows that it has gone, and the direct read is an error.
    let role = format!("patch role {} --type json -p", home.object("agent"));
    shop.admin
        .kubectl(&role)
        .arg(r#"[{"op": "replace", "path": "/rules/0/verbs", "value": ["list", "watch"]}]"#)
        .succeeds();
    market.unclaim("kept");
    store.await_finding("warning", &["/kept is orphaned", "cannot be read", "forbidden"]);
    shop.admin.delete(shop.consent());
    store.await_finding(
        "warning",
        &["/kept is orphaned", "is not a member", "kubectl delete configmap"],
    );
    market.await_objects("secrets", 4);
    assert!(has(&kept));

    market.enroll_for_claims();
    market.await_objects("secrets", 2);
    assert!(!has(&kept));
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn a_second_plane_takes_an_instance_over_with_its_secrets_once_the_first_has_no_template() {
    let market = Market::open("handover", "");
    let Market { home, store, shop, user } = &market;
    let (template, green) =
        (note_template(&market, "{a: b}"), format!("--plane {}/green", home.namespace));
    market.enroll_for_claims();
    market.provide(&template);
    market.claim(user, "kept", "note", json!({}));
    let (instance, outputs) = (await_claim(user, "kept", "ready", ""), market.outputs());

    home.admin.apply(home.install_manifest(&green));
    for member in [store, shop] {
        home.admin
            .apply(home.admin.borough("offer").arg(&member.namespace).words(&green).succeeds());
        member.admin.apply(
            member
                .admin
                .borough("enroll --claims -n")
                .arg(&member.namespace)
                .words(&green)
                .succeeds(),
        );
    }
    store.admin.apply(store.admin.borough("provide -").words(&green).input(&template).succeeds());
    let await_in_green = |words: &str| {
        eventually(&format!("green says {words:?}"), || {
            let listed = user.borough("claims -n").arg(&shop.namespace).words(&green).attempt()?;
            ensure!(listed.contains(words) && !listed.contains("refused"), "{listed}");
            Ok(())
        })
    };
    await_in_green("plane main has its instance");
    store
        .admin
        .kubectl("delete configmap")
        .arg(format!("{}.note", home.object("template")))
        .succeeds();
    await_in_green(&format!("ready   {instance}"));
    assert_eq!(market.outputs(), outputs);

    home.stop_plane();
    market.unclaim("kept");
    market.await_objects("secrets,configmaps", 0);
}
