//! Only a grant opens stat or tap to someone who is not the namespace's admin.

use crate::harness::{
    tenant::Tenant,
    user::{User, grant_command},
    wait::eventually,
};

const TAP: &str = "tap deploy/web --count 1";

#[test]
fn a_refused_user_is_told_the_grant_that_lets_them_in_and_no_further() {
    let tenant = Tenant::with_plane("grants");
    tenant.deploy_example();
    tenant.await_more_requests("deploy/api");
    let (stranger, viewer) = (tenant.stranger("stranger"), tenant.stranger("viewer"));
    tenant.bind(&viewer, "view");

    for user in [&stranger, &viewer] {
        assert_eq!(refusal(user, "stat", "stat"), refusal(user, "edges", "stat"));
        refusal(user, TAP, "tap");
        user.shell(&refusal(user, "stat", "stat")).fails().assert_says("orbidden");
    }

    tenant.admin.shell(&refusal(&stranger, "stat", "stat")).succeeds();
    assert_sees(&stranger, "stat", "deploy/api");
    assert_sees(&stranger, "edges", &tenant.spiffe_id("web"));
    refusal(&stranger, TAP, "tap");
    refusal(&viewer, "stat", "stat");

    tenant.admin.shell(&refusal(&viewer, TAP, "tap")).succeeds();
    assert_sees(&viewer, TAP, "/index.html");
    assert_sees(&viewer, "stat", "deploy/api");
    assert_sees(&viewer, "edges", &tenant.spiffe_id("web"));

    tenant.admin.shell(&refusal(&stranger, TAP, "tap")).succeeds();
    assert_sees(&stranger, TAP, "/index.html");
    stranger.kubectl("get pods").fails().assert_says("Forbidden");
}

/// The grant of `right` that the user is told to ask for.
#[track_caller]
fn refusal(user: &User, command: &str, right: &str) -> String {
    let refused = user.borough(command).fails();
    assert_eq!(refused.stdout(), "");
    refused.assert_says(&format!("borough grant {right} "));
    refused.assert_says(&format!("--user {}", user.name));
    grant_command(&refused.stderr())
}

#[track_caller]
fn assert_sees(user: &User, command: &str, expected: &str) {
    let shown = eventually("the grant counts", || user.borough(command).attempt());
    assert!(shown.contains(expected), "{shown}");
}
