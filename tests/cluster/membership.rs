//! A namespace is a member while, and only while, both sides agree.

use std::time::Instant;

use borough_pki::PendingKey;
use serde_json::json;

use crate::harness::{
    app::App,
    grpc::Call,
    mtls::Caller,
    tenant::{Tenant, text},
    traffic::who,
    wait::report,
};

#[test]
fn a_namespace_joins_by_offer_and_consent_and_is_shut_out_when_it_loses_either() {
    let home = Tenant::with_plane("join");
    let [offered, eager] = ["offered", "eager"].map(|stem| home.candidate(stem));
    let plane_pod = || home.admin.get("pod borough-main-0")["metadata"]["uid"].take();
    let first_pod = plane_pod();

    home.admin.apply(home.offer(&offered));
    eager.admin.apply(eager.consent());
    home.await_finding("warning", &[&offered.namespace, "has not enrolled", "borough enroll"]);
    for outsider in [&offered, &eager] {
        assert_gets_no_certificate(&home, outsider);
    }
    assert_eq!(home.row_of(&offered).unwrap()["state"], "offered");
    assert_eq!(home.row_of(&eager).unwrap(), json!(null));
    assert!(!eager.has_roots());
    eager.await_finding("failed", &["borough offer"]);
    let made = offered.admin.kubectl("get configmaps,serviceaccounts,roles -o name").succeeds();
    assert!(!made.contains("borough"), "{made}");

    for (member, admin, missing, what) in [
        (&offered, &offered.admin, offered.consent(), "joined after its consent"),
        (&eager, &home.admin, home.offer(&eager), "joined after its offer"),
    ] {
        admin.apply(missing);
        let applied = Instant::now();
        home.await_state(member, "member");
        report(what, applied);
        member.await_check();
        assert_eq!(member.roots(), home.roots());
    }

    let (leaver, stayer, web) = (&offered, &eager, App::web());
    Tenant::deploy_each(&[(leaver, &web), (stayer, &web)]);
    assert_eq!(leaver.await_call("web", &stayer.host("web")), stayer.pod_name("web"));
    let [mut leaving, staying] = [leaver, stayer].map(|it| Caller::certified(&home, (it, "web")));
    let mut undisturbed = staying.hold((stayer, "web"));

    let object = |kind: &str, role: &str| {
        leaver.admin.get(&format!("{kind} {}", leaver.object(role))).to_string()
    };
    for (what, admin, withdrawn) in [
        ("the agent's account", &leaver.admin, object("serviceaccount", "agent")),
        ("the consent's binding", &leaver.admin, object("rolebinding", "plane")),
        ("the offer", &home.admin, home.offer(leaver)),
        ("all that `enroll` printed", &leaver.admin, leaver.consent()),
    ] {
        let (inbound, outbound) =
            (leaving.hold((stayer, "web")), stayer.hold("web", &leaver.host("web")));
        admin.delete(withdrawn);
        let deleted = Instant::now();
        inbound.await_close();
        outbound.await_close();
        report(&format!("connections closed after deleting {what}"), deleted);
        leaving.assert_refused((stayer, "web"));
        stayer.fetch("web", &who(&leaver.host("web"))).fails();
        assert_ne!(home.row_of(leaver).unwrap()["state"], "member", "without {what}");

        leaver.admin.apply(leaver.consent());
        home.admin.apply(home.offer(leaver));
        let applied = Instant::now();
        home.await_state(leaver, "member");
        report("joined again", applied);
        leaver.await_call("web", &stayer.host("web"));
        leaving.assert_refused((stayer, "web"));
        leaving = Caller::certified(&home, (leaver, "web"));
    }

    undisturbed.assert_flows();
    assert_eq!(plane_pod(), first_pod);
    [&home, leaver, stayer].into_iter().for_each(Tenant::assert_nothing_restarted);
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn a_namespace_that_is_made_again_must_be_offered_again() {
    let home = Tenant::with_plane("remade");
    let member = home.candidate("twice");
    let uid = || {
        let namespace = member.admin.get(&format!("namespace {}", member.namespace));
        text(&namespace["metadata"]["uid"]).to_owned()
    };
    home.admit(&[&member]);
    let first_uid = uid();

    member.remake();
    member.admin.apply(member.consent());
    home.await_state(&member, "replaced");
    // As a GitOps tool does, with nobody having decided anything.
    home.admin.apply(home.offer(&member));
    home.restart_plane();
    let row = home.await_state(&member, "replaced");
    assert_gets_no_certificate(&home, &member);
    assert!(!member.has_roots());

    let advice = text(&row["detail"]);
    home.admin.shell(&advice[advice.find("borough offer").unwrap()..]).succeeds();
    member.await_check();
    assert_eq!(member.roots(), home.roots());

    for (uid, state) in [(first_uid, "replaced"), (uid(), "member")] {
        let offer = home.admin.borough("offer").arg(&member.namespace).arg("--uid").arg(uid);
        home.admin.apply(offer.succeeds());
        home.await_state(&member, state);
    }
}

#[track_caller]
fn assert_gets_no_certificate(home: &Tenant, outsider: &Tenant) {
    outsider.deploy(&[App::idle("plain").unmeshed()]);
    let token = outsider.pod_token("plain", &home.audience("identity"));
    let call = Call::certify(home, PendingKey::generate().unwrap().csr()).token(&token);
    let message = call.refused("PermissionDenied");
    assert!(message.contains("not a member"), "{message}");
}
