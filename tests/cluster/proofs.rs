//! The three ways to prove a right to the gRPC API.

use serde_json::json;

use crate::harness::{
    app::App,
    command::file_with,
    grpc::Call,
    tenant::Tenant,
    user::{User, grant_command},
    wait::eventually,
};

#[test]
fn a_ticket_an_own_token_and_a_forwarded_token_each_prove_just_the_right_that_is_held() {
    let tenant = Tenant::with_plane("proofs");
    let as_stat = App::idle("holder").pod("serviceAccountName", json!(tenant.object("stat")));
    tenant.deploy(&[App::idle("web"), as_stat.unmeshed()]);

    for call in [Call::stat, Call::edges, Call::tap] {
        call(&tenant).refused("Unauthenticated");
    }
    Call::stat(&tenant).token("not-a-token").refused("Unauthenticated");
    tickets(&tenant);
    own_and_forwarded_tokens(&tenant);
}

fn tickets(tenant: &Tenant) {
    assert_stats(tenant, &tenant.ticket("stat"));
    assert_taps(tenant, &tenant.ticket("tap"));
    let message = Call::tap(tenant).token(&tenant.ticket("stat")).refused("PermissionDenied");
    assert!(message.contains("borough grant tap"), "{message}");

    let projected = tenant.pod_token("holder", &tenant.audience("api"));
    let message = Call::stat(tenant).token(&projected).refused("Unauthenticated");
    assert!(message.contains("pod"), "{message}");

    // The plane can do nothing with a ticket, though the account itself can log in.
    let whoami = |token: &str| {
        let bearer = User::with_token(token, &tenant.namespace);
        bearer.kubectl("auth whoami -v 6").attempt()
    };
    let said = whoami(&tenant.kubernetes_token(&tenant.object("stat")));
    assert!(said.is_ok(), "{said:?}");
    for right in ["stat", "tap"] {
        let said = whoami(&tenant.ticket(right)).unwrap_err().to_string();
        assert!(said.contains("401 Unauthorized"), "{said}");
    }
}

fn own_and_forwarded_tokens(tenant: &Tenant) {
    tenant.admin.kubectl("create serviceaccount scraper").succeeds();
    let tokens = [tenant.api_token("scraper"), tenant.kubernetes_token("scraper")];
    let grant_for = |call: fn(&Tenant) -> Call| {
        let [own, forwarded] = tokens
            .each_ref()
            .map(|token| grant_command(&call(tenant).token(token).refused("PermissionDenied")));
        assert_eq!(own, forwarded);
        own
    };

    tenant.admin.shell(&grant_for(Call::stat)).succeeds();
    tokens.iter().for_each(|token| assert_stats(tenant, token));
    tenant.admin.shell(&grant_for(Call::tap)).succeeds();
    tokens.iter().for_each(|token| assert_taps(tenant, token));

    // The CLI sends the file's token, and does not fall back on its user's own right.
    let stat_with = |token: &str| {
        let file = file_with(token);
        tenant.admin.borough("stat --token-file").arg(file.path()).attempt()
    };
    tokens.iter().for_each(|token| assert!(stat_with(token).unwrap().contains("deploy/web")));
    for token in [tenant.api_token("web"), tenant.kubernetes_token("web")] {
        let said = stat_with(&token).unwrap_err().to_string();
        assert!(said.contains(&format!("--service-account {}:web", tenant.namespace)), "{said}");
    }
}

#[track_caller]
fn assert_stats(tenant: &Tenant, token: &str) {
    let answer = allowed(|| Call::stat(tenant).token(token));
    assert_eq!(answer["rows"][0]["resource"]["name"], tenant.namespace, "{answer}");
}

#[track_caller]
fn assert_taps(tenant: &Tenant, token: &str) {
    let answer = allowed(|| Call::tap(tenant).token(token));
    assert!(answer["started"].is_object(), "{answer}");
}

/// The plane keeps an earlier refusal for some seconds.
#[track_caller]
fn allowed(call: impl Fn() -> Call) -> serde_json::Value {
    eventually("the call is allowed", || call().answer().map_err(|it| anyhow::anyhow!("{it:?}")))
}
