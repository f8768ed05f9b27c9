//! What a plane, its admin and a member's people may do in each other's namespaces.

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use crate::harness::{
    app::App,
    grpc::Call,
    tenant::{Tenant, items, text},
    traffic::who,
    user::{User, grant_command},
    wait::eventually,
};

#[test]
fn a_member_gives_the_plane_what_enroll_says_and_is_seen_by_its_own_people_only() {
    let home = Tenant::with_plane("sight");
    let [member, other] = ["member", "other"].map(|stem| home.candidate(stem));
    home.admit(&[&member, &other]);
    member.admin.kubectl("get pods -n").arg(&home.namespace).fails().assert_says("Forbidden");
    member.deploy(&[App::web()]);
    home.deploy(&[App::steady_caller("caller", &[&who(&member.host("web"))])]);

    the_plane_has_the_rights_that_enroll_names(&home, &member);
    the_members_admin_sees_its_traffic(&home, &member);
    the_planes_admin_sees_none_of_it(&home, &member);

    assert_eq!(survey(&home.admin), (names(&[&home]), 2));
    assert_eq!(survey(&member.admin), (names(&[&member]), 2));
    let mut table = member.admin.borough("stat ns -A").spawn();
    table.succeeds();
    table.assert_says("Left out 2 namespaces");

    // Someone with no role anywhere, who never names the plane.
    let grantee = member.stranger("grantee");
    grantee.borough("stat").fails();
    let grant = |tenant: &Tenant, right: &str| {
        let words = format!("grant {right} -n {} --plane {}", tenant.namespace, tenant.plane());
        tenant
            .admin
            .apply(tenant.admin.borough(&words).arg("--user").arg(&grantee.name).succeeds());
    };
    grant(&member, "stat");
    let shown = eventually("the grant counts", || grantee.borough("stat deploy").attempt());
    assert!(shown.contains("deploy/web"), "{shown}");
    let refusal = grantee.borough("tap deploy/web --count 1").fails().stderr();
    member.admin.shell(&grant_command(&refusal)).succeeds();
    let shown = eventually("it taps", || grantee.borough("tap deploy/web --count 1").attempt());
    assert!(shown.contains("/cgi-bin/who"), "{shown}");
    grant(&home, "stat");
    eventually("the second grant counts", || {
        let seen = survey(&grantee);
        ensure!(seen == (names(&[&home, &member]), 1), "{seen:?}");
        Ok(())
    });
}

fn the_plane_has_the_rights_that_enroll_names(home: &Tenant, member: &Tenant) {
    let (namespace, [trust, policies]) =
        (&member.namespace, ["trust", "policies"].map(|role| member.object(role)));
    let login = |tenant: &Tenant, account: &str| {
        User::with_token(&tenant.kubernetes_token(account), namespace)
    };
    let everyones = rights(&login(member, "default"), namespace);
    let extra = |user: &User| &rights(user, namespace) - &everyones;

    let mut enroll = member.enroll().spawn();
    enroll.succeeds();
    let read = ["pods", "services", "endpointslices", "configmaps"];
    let read =
        read.iter().flat_map(|it| ["get", "list", "watch"].map(|verb| format!("{verb} {it}")));
    let promised = [
        ("every pod, Service, EndpointSlice and ConfigMap", read.collect()),
        ("the namespace's own object", vec![format!("get namespaces {namespace}")]),
        (
            &format!("write   the ConfigMaps {trust} and {policies}"),
            [&trust, &policies].map(|it| format!("patch configmaps {it}")).into(),
        ),
        ("new Events", vec!["create events".into()]),
        ("who holds which rights", vec!["create localsubjectaccessreviews".into()]),
    ];
    promised.iter().for_each(|(words, _)| enroll.assert_says(words));
    let agent = login(member, &member.object("agent"));
    assert_eq!(extra(&agent), promised.into_iter().flat_map(|(_, rights)| rights).collect());
    let mint = format!("create serviceaccounts/token {}", member.object("agent"));
    assert_eq!(extra(&login(home, &home.object("plane"))), [mint].into());

    enroll.assert_says("It cannot read Secrets, or change workloads");
    agent.kubectl("get pods").succeeds();
    let pod = format!("label pod {} touched=yes", member.pod_name("web"));
    for words in ["get secrets", "scale deploy/web --replicas 2", &pod, "create configmap new"] {
        agent.kubectl(words).fails().assert_says("forbidden");
    }
}

fn the_members_admin_sees_its_traffic(home: &Tenant, member: &Tenant) {
    member.await_check();
    member.await_more_requests("deploy/web");
    member.await_more_requests(&format!("deploy/web --from {}/sa/caller", home.namespace));

    // Of another namespace, it learns what the certificate says and no more.
    let caller = json!({"kind": "ServiceAccount", "namespace": home.namespace, "name": "caller", "peer": null});
    let edge = eventually("there is an edge", || member.edges("").pop().context("there is none"));
    assert_eq!((&edge["client"], &edge["mtls"]), (&caller, &json!(true)));
    let event = member.admin.borough("tap deploy/web --count 1 -o json").json();
    assert_eq!(
        event["client"],
        json!({"pod": null, "workload": caller, "id": home.spiffe_id("caller")})
    );
    for command in ["stat", "tap"] {
        let refused = member.admin.borough(command).arg("-n").arg(&home.namespace).fails();
        refused.assert_says(&format!("borough grant {command} -n {}", home.namespace));
    }
}

fn the_planes_admin_sees_none_of_it(home: &Tenant, member: &Tenant) {
    let flags = format!("-n {} --plane {}", member.namespace, home.plane());
    for (command, right) in [("stat", "stat"), ("edges", "stat"), ("tap", "tap")] {
        let refused = home.admin.borough(command).words(&flags).fails();
        refused.assert_says(&format!("borough grant {right} -n {}", member.namespace));
        assert_eq!(refused.stdout(), "");
    }
    let check = home.admin.borough("check").words(&flags).fails().stdout();
    assert!(check.contains("no stat right") && !check.contains("proxies"), "{check}");

    for call in Call::each_about(home, member, |right| member.ticket(right)) {
        call.answer().unwrap();
    }
    // The plane's admin can come by each of these, the agent's by way of the plane's account.
    let planes = home.kubernetes_token(&home.object("plane"));
    let agents = member.api_token(&member.object("agent"));
    let calls = Call::each_about(home, member, |right| home.ticket(right))
        .chain(Call::each_about(home, member, |_| planes.clone()))
        .chain(Call::each_about(home, member, |_| agents.clone()));
    for call in calls {
        call.refused("PermissionDenied");
    }
}

/// What Kubernetes says that the user may do in a namespace, as "VERB RESOURCE [NAME]".
fn rights(user: &User, namespace: &str) -> BTreeSet<String> {
    let review = json!({
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectRulesReview",
        "spec": {"namespace": namespace},
    });
    let review = user.kubectl("create --validate=false -o json -f -").input(review).json();
    let mut rights = BTreeSet::new();
    for rule in items(&review["status"]["resourceRules"]) {
        let names = rule.get("resourceNames").cloned().unwrap_or(json!([""]));
        for verb in items(&rule["verbs"]).iter().map(text) {
            for resource in items(&rule["resources"]).iter().map(text) {
                let right = |name: &Value| format!("{verb} {resource} {}", text(name));
                rights.extend(items(&names).iter().map(|name| right(name).trim_end().to_owned()));
            }
        }
    }
    rights
}

/// The namespaces that `stat -A` shows, and how many it says that it left out.
#[track_caller]
fn survey(user: &User) -> (BTreeSet<String>, u64) {
    let stat = user.borough("stat deploy -A -o json").json();
    assert_eq!(stat["failed"], json!([]));
    let shown = items(&stat["rows"]).iter().map(|row| text(&row["namespace"]).to_owned());
    (shown.collect(), stat["leftOut"].as_u64().unwrap())
}

fn names(tenants: &[&Tenant]) -> BTreeSet<String> {
    tenants.iter().map(|tenant| tenant.namespace.clone()).collect()
}
