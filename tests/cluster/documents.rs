//! The plane reports on each document, with an Event and in `check`.

use serde_json::{Value, json};

use crate::harness::tenant::{Tenant, items};

#[test]
fn each_document_gets_an_event_and_a_line_in_check_and_can_be_applied_in_every_way() {
    let home = Tenant::with_plane("documents");
    let [member, outsider] = ["member", "outsider"].map(|stem| home.candidate(stem));
    let document = |tenant: &Tenant| {
        let metadata = json!({"name": tenant.namespace, "labels": {"team": "payments"}});
        json!({"apiVersion": "borough.mesh/v1", "kind": "Member", "metadata": metadata})
    };
    let render = |tenant, flags| {
        home.admin.borough("render -").words(flags).input(document(tenant)).succeeds()
    };
    let name = |tenant: &Tenant| home.object(&format!("member.{}", tenant.namespace));
    let (rendered, title) = (render(&member, ""), format!("Member {}", member.namespace));

    home.admin.kubectl("apply --server-side -f -").input(&rendered).succeeds();
    home.await_finding("warning", &[&title, "has not enrolled"]);
    home.await_event(&name(&member), "Normal Offered", "borough enroll");
    member.admin.kubectl("apply --server-side -f -").input(member.consent()).succeeds();
    home.await_finding("ok", &[&title, "is a member"]);
    home.await_event(&name(&member), "Normal Joined", "is a member");

    // Each tool finds nothing to change, and none empties what the plane has written.
    member.await_check();
    let stored = || home.admin.get(&format!("configmap {}", name(&member)));
    let before = stored();
    assert_eq!(before["metadata"]["labels"]["team"], "payments");
    for mode in ["--server-side --field-manager gitops", "--server-side", "--server-side=false"] {
        for (tenant, manifest) in [(&home, &rendered), (&member, &member.consent())] {
            for verb in ["apply", "diff"] {
                tenant.admin.kubectl(&format!("{verb} {mode} -f -")).input(manifest).succeeds();
            }
        }
        assert_eq!(stored()["data"], before["data"], "with {mode}");
        assert_eq!(member.roots(), home.roots(), "with {mode}");
    }
    home.admin.borough("validate -").input(stored()).succeeds();

    let carrier = |tenant| {
        let list: Value = serde_json::from_str(&render(tenant, "-o json")).unwrap();
        items(&list["items"]).iter().find(|it| it["kind"] == "ConfigMap").unwrap().clone()
    };
    outsider.admin.apply(outsider.consent());
    for (tenant, effect) in [(&member, "last valid version stays"), (&outsider, "no effect")] {
        let (mut misspelt, mut config_map) = (document(tenant), carrier(tenant));
        misspelt["spec"] = json!({"uuid": "1"});
        config_map["data"]["document.yaml"] = misspelt.to_string().into();
        home.admin.borough("render -").input(misspelt).fails().assert_says("did you mean uid?");
        home.admin
            .borough("validate -")
            .input(&config_map)
            .fails()
            .assert_says("did you mean uid?");
        home.admin.apply(config_map);
        home.await_finding(
            "failed",
            &[&tenant.namespace, "spec.uuid", "did you mean uid?", effect],
        );
        home.await_event(&name(tenant), "Warning Rejected", "did you mean uid?");
    }

    // A member cannot bring another namespace in.
    let mut misplaced = carrier(&outsider);
    misplaced["metadata"]["namespace"] = member.namespace.clone().into();
    member.admin.apply(misplaced);
    let cause = format!("counts only in namespace {}", home.namespace);
    member.await_finding("failed", &[&outsider.namespace, &cause]);
    member.await_event(&name(&outsider), "Warning Rejected", &cause);

    home.restart_plane();
    home.await_state(&member, "member");
    home.await_finding("failed", &[&outsider.namespace, "no effect"]);
    assert_eq!(home.row_of(&outsider).unwrap(), json!(null));
    assert!(!outsider.has_roots());

    [&member, &outsider].into_iter().for_each(|tenant| home.admin.apply(render(tenant, "")));
    home.await_check();
    home.await_state(&outsider, "member");
    outsider.admin.delete(outsider.consent());
    home.await_finding("warning", &[&outsider.namespace, "has withdrawn"]);
    home.await_event(&name(&outsider), "Warning Left", "has withdrawn");
}
