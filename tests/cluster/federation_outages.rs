//! Calls between members and peers go on while either plane is away.

use std::collections::BTreeSet;

use anyhow::ensure;

use crate::harness::{
    app::App, federation::Planes, tenant::Tenant, traffic::who, wait::eventually,
};

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn no_call_of_a_member_or_a_peer_fails_while_the_planes_stop_and_start() {
    let Planes { ours, theirs, lab } = &Planes::new("away");
    let annotation = format!("borough.mesh/export-to={}", ours.namespace);
    lab.admin.kubectl("annotate service web").arg(annotation).succeeds();
    theirs.trust(ours, &format!("--namespaces {} --export {}/web", ours.namespace, lab.namespace));
    ours.trust(theirs, &ours.terms(&[lab]));
    ours.await_call("web", &lab.host("web"));
    lab.await_call("web", &ours.host("web"));

    let caller = |hosts: [String; 2]| {
        App::steady_caller("caller", &hosts.map(|it| who(&it)).each_ref().map(String::as_str))
    };
    Tenant::deploy_each(&[
        (ours, &caller([lab.host("web"), lab.remote_host("web")])),
        (lab, &caller([ours.host("web"), theirs.host("web")])),
    ]);
    let mut held = [ours.hold("web", &lab.host("web")), lab.hold("web", &ours.host("web"))];
    let mut assert_undisturbed = || {
        for tenant in [ours, lab] {
            tenant.await_answers("caller", 10);
            tenant.assert_all_answered("caller");
        }
        held.iter_mut().for_each(|held| held.assert_flows());
    };
    let await_last_known = || {
        ours.await_peer(theirs, "is down, and its endpoint is kept", |status| {
            status["connected"] == false && status["imports"][0]["endpoints"] == 1
        })
    };

    theirs.restart_plane();
    lab.await_check();
    assert_undisturbed();
    ours.restart_plane();
    ours.await_check();
    assert_undisturbed();

    theirs.stop_plane();
    await_last_known();
    ours.await_finding("warning", &["cannot follow", "last known"]);
    assert_undisturbed();
    // With nobody to ask, a new process and a new pod have only what was stored.
    ours.restart_plane();
    await_last_known();
    ours.deploy(&[App::idle("late")]);
    ours.fetch("late", &who(&lab.remote_host("web"))).succeeds();
    assert_undisturbed();

    lab.admin.kubectl("scale deploy/web --replicas 2").succeeds();
    theirs.start_plane();
    let mut servers = BTreeSet::new();
    eventually("calls reach the peer's new pod too", || {
        servers.insert(ours.await_call("late", &lab.remote_host("web")));
        ensure!(servers.len() == 2, "only {servers:?} answered");
        Ok(())
    });
    assert_undisturbed();
}
