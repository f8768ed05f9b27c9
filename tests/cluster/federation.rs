//! Planes let each other's pods in as far as each has said, and for as long.

use std::time::Instant;

use anyhow::{Context, ensure};
use serde_json::json;

use crate::harness::{
    app::{self, App, IDLE},
    federation::Planes,
    grpc::Call,
    mtls::{self, ACCEPTED, Caller, NOT_EXPORTED},
    tenant::Tenant,
    traffic::{Held, who},
    wait::{eventually, report},
};

#[test]
fn a_peer_gets_in_from_listed_namespaces_to_exported_ports_and_vouches_for_nobody_else() {
    let planes = Planes::new("peers");
    let Planes { ours, theirs, lab } = &planes;
    let second_port = app::busybox("admin", &format!("httpd -p 127.0.0.1:8081 -h /tmp\n{IDLE}"));
    let api = App::mesh_only_site("api").service(80, 8080).service(81, 8081);
    let api = api.and_container(second_port).annotation("borough.mesh/loopback-ports", "8080,8081");
    ours.deploy(&[api]);

    let terms = format!("--namespaces {} --export {}/api:80", theirs.namespace, ours.namespace);
    ours.trust(theirs, &terms);
    let document = ours.object(&format!("federation.{}", theirs.namespace));
    ours.await_finding("warning", &[&format!("Federation {}", theirs.namespace), "cannot follow"]);
    ours.await_event(&document, "Warning NotConnected", "trust this plane's bundle");
    theirs.trust(ours, &format!("{} --export {}/web", theirs.terms(&[ours]), lab.namespace));
    let applied = Instant::now();
    assert_eq!(theirs.await_call("web", &ours.host("api")), ours.pod_name("api"));
    report("the first call passed after the second side's trust", applied);
    ours.await_finding("ok", &[&format!("is followed, and trusted for {}", theirs.namespace)]);
    ours.await_event(&document, "Normal Federated", &theirs.trust_domain());

    only_the_listed_namespace_gets_through(&planes);
    only_the_exported_port_is_open(&planes);
    the_peers_people_see_only_their_own_side(&planes);
    let third = trust_is_not_transitive(&planes);
    a_ca_counts_for_its_own_domain_only(&planes, &third);
}

fn only_the_listed_namespace_gets_through(Planes { ours, theirs, lab }: &Planes) {
    let full_name = format!("{}.cluster.local", ours.host("api"));
    for host in [ours.remote_host("api"), format!("api.{}", ours.namespace), full_name] {
        assert_eq!(theirs.await_call("web", &host), ours.pod_name("api"));
    }
    Caller::certified(theirs, (lab, "web")).assert_refused((ours, "api"));
    for host in [ours.host("api"), ours.remote_host("api")] {
        lab.fetch("web", &who(&host)).fails();
    }

    // Nor is it called, though both its admin and its plane's export it.
    let is_exported = |exported: bool| {
        theirs.await_peer(ours, &format!("has the lab's export at {exported}"), |status| {
            let mut exports = status["exports"].as_array().unwrap().iter();
            let service = format!("{}/web", lab.namespace);
            exports.any(|it| it["service"] == service && it["exported"] == exported)
        })
    };
    let own = Caller::certified(ours, (ours, "web"));
    is_exported(false);
    theirs.await_finding("warning", &["is not exported", "borough.mesh/export-to"]);
    assert_eq!(own.open_tunnel((lab, "web"), 8080).unwrap(), NOT_EXPORTED);
    let annotation = format!("borough.mesh/export-to={}", ours.namespace);
    lab.admin.kubectl("annotate service web").arg(annotation).succeeds();
    is_exported(true);
    drop(own.hold((lab, "web")));
    assert_eq!(ours.await_call("web", &theirs.remote_host("web")), theirs.pod_name("web"));
    ours.await_imports(theirs, &[(theirs, "web")]);
    ours.fetch("web", &who(&lab.remote_host("web"))).fails().assert_says("bad address");
}

fn only_the_exported_port_is_open(Planes { ours, theirs, .. }: &Planes) {
    let [own, peer] = [ours, theirs].map(|tenant| Caller::certified(tenant, (tenant, "web")));
    for (app, port, verdict) in
        [("api", 8080, ACCEPTED), ("api", 8081, NOT_EXPORTED), ("web", 8080, NOT_EXPORTED)]
    {
        assert_eq!(own.open_tunnel((ours, app), port).unwrap(), ACCEPTED, "{app}:{port}");
        assert_eq!(peer.open_tunnel((ours, app), port).unwrap(), verdict, "{app}:{port}");
    }
    theirs.await_imports(ours, &[(ours, "api")]);
    let other_port = theirs.fetch("web", &who(&format!("{}:81", ours.host("api")))).fails();
    assert!(!other_port.stderr().contains("404 Not Found"), "the app answered: {other_port}");
    theirs.fetch("web", &who(&ours.remote_host("web"))).fails().assert_says("bad address");
    let error = peer.open_control(ours).unwrap_err();
    assert!(mtls::is_alert(&error), "{error:?}");
}

fn the_peers_people_see_only_their_own_side(Planes { ours, theirs, .. }: &Planes) {
    for command in ["stat", "edges", "tap", "federation status"] {
        let refused = theirs.admin.borough(command).arg("-n").arg(&ours.namespace).fails();
        refused.assert_says("borough grant");
        assert_eq!(refused.stdout(), "");
    }
    for call in Call::each_about(ours, ours, |right| theirs.ticket(right)) {
        call.refused("Unauthenticated");
    }
    let addressed_to_us = |right: &str| {
        let mint = theirs.admin.kubectl("create token").arg(theirs.object(right));
        mint.arg("--audience").arg(ours.audience("api")).succeeds()
    };
    let through_their_plane = Call::each_about(theirs, ours, |right| theirs.ticket(right));
    for call in Call::each_about(ours, ours, addressed_to_us).chain(through_their_plane) {
        call.refused("PermissionDenied");
    }

    let edge = eventually("our side shows the peer's calls", || {
        let mut edges = ours.edges("").into_iter();
        edges
            .find(|edge| edge["clientId"] == theirs.spiffe_id("web") && edge["requests"] != 0)
            .context("no edge has any")
    });
    let peer = &theirs.namespace;
    assert_eq!(
        edge["client"],
        json!({"kind": "ServiceAccount", "namespace": peer, "name": "web", "peer": peer})
    );
    let table = ours.admin.borough("edges --window 15m").succeeds();
    assert!(table.contains(&format!("{peer}/sa/web@{peer}")), "{table}");
}

/// Returns a third plane, which has federated with theirs and trusts ours.
fn trust_is_not_transitive(Planes { ours, theirs, .. }: &Planes) -> Tenant {
    let third = Tenant::with_plane("peers-c");
    theirs.trust(&third, &theirs.terms(&[&third]));
    third.trust(theirs, &third.terms(&[theirs]));
    third.trust(ours, &format!("--namespaces {} --cluster other", ours.namespace));
    third.deploy(&[App::web()]);

    assert_eq!(third.await_call("web", &theirs.host("web")), theirs.pod_name("web"));
    assert_eq!(theirs.await_call("web", &third.host("web")), third.pod_name("web"));
    Caller::certified(&third, (&third, "web")).assert_refused((ours, "api"));
    third.fetch("web", &who(&ours.remote_host("api"))).fails().assert_says("bad address");
    third.await_imports(theirs, &[(theirs, "web")]);
    ours.await_imports(theirs, &[(theirs, "web")]);
    third.await_peer(ours, "refuses to be followed", |status| {
        status["error"].as_str().is_some_and(|error| !error.contains("not answered"))
            && status["imports"] == json!([])
    });
    third
}

fn a_ca_counts_for_its_own_domain_only(Planes { ours, theirs, lab }: &Planes, third: &Tenant) {
    // Now that we trust the third plane, only the signature stands between its name and our app.
    ours.trust(third, &format!("--namespaces {} --export {}/api", third.namespace, ours.namespace));
    assert_eq!(third.await_call("web", &ours.remote_host("api")), ours.pod_name("api"));
    // It takes us for another cluster's, so the usual name means the Service's own address.
    third.fetch("web", &who(&ours.host("api"))).fails().assert_says("Connection refused");

    for signer in [theirs, third] {
        Caller::signed_by((signer, "web"), (signer, "web")).assert_accepted((ours, "api"));
    }
    for claimed in [ours, third, lab] {
        let caller = Caller::signed_by((theirs, "web"), (claimed, "web"));
        caller.assert_refused((ours, "api"));
        let error = caller.open_control(ours).unwrap_err();
        assert!(mtls::is_alert(&error), "{error:?}");
    }
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn taking_trust_back_closes_open_connections_and_refuses_new_ones() {
    let Planes { ours, theirs, lab } = &Planes::new("ends");
    let annotation = format!("borough.mesh/export-to={}", ours.namespace);
    lab.admin.kubectl("annotate service web").arg(annotation).succeeds();
    theirs.trust(ours, &format!("{} --export {}/web", theirs.terms(&[ours]), lab.namespace));
    let both = ours.trust(theirs, &ours.terms(&[theirs, lab]));
    let [listed, delisted] = [theirs, lab].map(|it| Caller::certified(theirs, (it, "web")));
    // Our own proxy must close both: the peer goes on trusting us.
    let hold = |caller: &Caller, server: &Tenant| {
        [caller.hold((ours, "web")), ours.hold("web", &server.host("web"))]
    };
    let await_end = |what: &str, held: [Held; 2], caller: &Caller, server: &Tenant| {
        let changed = Instant::now();
        held.into_iter().for_each(Held::await_close);
        report(&format!("connections closed after {what}"), changed);
        caller.assert_refused((ours, "web"));
        // The usual name would lead to the app in plaintext.
        for host in [server.host("web"), server.remote_host("web")] {
            eventually(&format!("{host} gets no answer"), || {
                let said = ours.fetch("web", &who(&host)).fails().stderr();
                ensure!(said.contains("bad address"), "{said}");
                Ok(())
            });
        }
    };

    let (mut kept, held) = (hold(&listed, theirs), hold(&delisted, lab));
    ours.trust(theirs, &ours.terms(&[theirs]));
    await_end("delisting a namespace", held, &delisted, lab);
    ours.await_finding("warning", &[&lab.namespace, "no longer imported"]);

    ours.admin.apply(&both);
    let held = hold(&delisted, lab);
    theirs.admin.delete(theirs.offer(lab));
    await_end("a listed namespace left the peer", held, &delisted, lab);
    kept.iter_mut().for_each(Held::assert_flows);

    ours.trust(theirs, &ours.terms(&[]));
    await_end("emptying the list", kept, &listed, theirs);
    ours.await_finding("ok", &["trusted for no namespace"]);

    ours.admin.apply(&both);
    let held = hold(&listed, theirs);
    ours.admin.delete(&both);
    await_end("deleting the Federation", held, &listed, theirs);
    assert_eq!(json!(ours.peers()), json!([]));
    theirs.await_peer(ours, "is followed no more", |status| status["connected"] == false);
    ours.restart_plane();
    ours.await_check();
    listed.assert_refused((ours, "web"));
    assert_eq!(json!(ours.peers()), json!([]));
}
