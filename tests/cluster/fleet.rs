//! The fleet under real RBAC. Contexts with different users stand for different clusters.

use anyhow::{Context, ensure};
use borough_config::VERSION;
use serde_json::{Value, json};
use tokio::net::TcpSocket;

use crate::harness::{
    command::file_with,
    tenant::{Tenant, items, text},
    user::User,
    wait::eventually,
};

/// A context for each user. That named `closed` leads to `server`.
fn kubeconfig(users: &[(&str, &User)], server: &str) -> Value {
    let mut merged =
        json!({"apiVersion": "v1", "kind": "Config", "clusters": [], "users": [], "contexts": []});
    for (name, user) in users {
        let mut own = user.kubectl("config view --flatten -o json").json();
        own["contexts"][0]["context"] = json!({"cluster": name, "user": name});
        if *name == "closed" {
            own["clusters"][0]["cluster"]["server"] = json!(server);
        }
        for part in ["clusters", "users", "contexts"] {
            own[part][0]["name"] = json!(name);
            merged[part].as_array_mut().unwrap().push(own[part][0].take());
        }
    }
    merged
}

#[test]
fn each_context_shows_what_its_own_login_may_see_and_a_broken_one_hides_no_other() {
    let home = Tenant::with_plane("fleet");
    let member = home.candidate("fleet-m");
    home.admit(&[&member]);
    home.deploy_example();
    // Someone with a grant in the member, and no other right anywhere.
    let (guest, plane) = (member.stranger("guest"), home.plane());
    let grant = format!("grant stat -n {} --plane {plane} --user {}", member.namespace, guest.name);
    member.admin.apply(member.admin.borough(&grant).succeeds());
    let viewer = home.stranger("viewer");
    home.bind(&viewer, "view");

    let closed = TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let expired = User::with_token("made-up", &home.namespace);
    let users = [
        ("closed", &viewer),
        ("admin", &home.admin),
        ("guest", &guest),
        ("viewer", &viewer),
        ("expired", &expired),
    ];
    let kubeconfig = kubeconfig(&users, &format!("https://{}", closed.local_addr().unwrap()));
    let kubeconfig = file_with(&kubeconfig.to_string());
    let mut planes = users.map(|(name, _)| json!({"context": name, "plane": plane})).to_vec();
    planes[2]["namespace"] = json!(member.namespace);
    planes.push(json!({"context": "admin", "plane": format!("{}/other", home.namespace)}));
    let list =
        json!({"apiVersion": "borough.mesh/v1", "kind": "Fleet", "spec": {"planes": planes}});
    let fleet = |flags: &str| {
        let command = viewer.borough("fleet -f -").words(flags).input(&list);
        command.env("KUBECONFIG", kubeconfig.path())
    };

    let (code, report) = eventually("each plane is as expected, and traffic is counted", || {
        let mut running = fleet("-o json").spawn();
        let code = running.wait().code();
        let report = running.json_stream().pop().with_context(|| running.to_string())?;
        let statuses = items(&report["planes"]).iter().map(|it| text(&it["status"]));
        let wanted = ["unreachable", "healthy", "healthy", "refused", "unreachable", "missing"];
        ensure!(statuses.eq(wanted), "{report:#}");
        ensure!(report["planes"][1]["traffic"]["requests"].as_u64() > Some(0), "{report:#}");
        Ok((code, report))
    });
    assert_eq!(code, Some(3));
    let [closed, admin, guest, refused, expired, _] = items(&report["planes"]) else { panic!() };
    for (seen, own, proxies) in [(admin, &home, 2), (guest, &member, 0)] {
        assert_eq!(
            Vec::from_iter(items(&seen["members"]).iter().map(|it| &it["namespace"])),
            [&own.namespace]
        );
        assert_eq!([&seen["leftOut"], &seen["proxies"]["connected"]], [1, proxies]);
        assert_eq!([&seen["version"], &seen["trustDomain"]], [VERSION, &home.trust_domain()]);
    }
    assert_eq!(guest["traffic"]["requests"], 0);
    assert!(text(&closed["findings"][0]["detail"]).contains("Connection refused"), "{closed}");
    assert!(text(&expired["findings"][0]["detail"]).contains("Unauthorized"), "{expired}");
    eprintln!("{}", fleet("").fails().stdout());

    // The command that a refusal names lets that user in.
    home.admin.shell(text(&refused["findings"][0]["command"])).succeeds();
    let table = eventually("the grant counts", || fleet("--context viewer").attempt());
    assert!(table.contains("1 plane: 1 healthy. Left out 1 namespace"), "{table}");
}
