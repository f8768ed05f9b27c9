//! A Project, as its readers, its owners and their neighbours find it.

use std::{fs, time::Instant};

use anyhow::ensure;
use serde_json::json;

use crate::harness::{
    app::App,
    environment::in_repository,
    tenant::{Tenant, text},
    traffic::who,
    user::User,
    wait::{eventually, report},
};

const ACCEPTING: &str = "--project shop --accept-act-as-owner";
const CLOSED: &str = "{apiVersion: borough.mesh/v1, kind: Policy, metadata: {name: web}, spec: {selector: {app: web}}}";

/// The example, for these namespaces and people.
fn project(home: &Tenant, [dev, prod]: [&Tenant; 2], reader: &User, owner: &User) -> String {
    let example = fs::read_to_string(in_repository("examples/project.yaml")).unwrap();
    let document = example
        .replace("shop-dev, shop-prod", &format!("{}, {}", dev.namespace, prod.namespace))
        .replace("prefix: shop-, max: 10", "prefix: e2e-shop-, max: 1")
        .replace("Group, name: support", &format!("User, name: {}", reader.name))
        .replace("shop-lead", &owner.name);
    home.admin.borough("render -").input(document).succeeds()
}

fn enroll(tenant: &Tenant, flags: &str) {
    tenant.admin.apply(tenant.enroll().words(flags).succeeds());
}

fn account(tenant: &Tenant, name: &str) -> User {
    tenant.admin.kubectl("create serviceaccount").arg(name).succeeds();
    User::with_token(
        tenant.admin.kubectl("create token").arg(name).succeeds().trim(),
        &tenant.namespace,
    )
}

fn may(user: &User, what: &str, tenant: &Tenant) -> bool {
    let mut answer =
        user.kubectl("auth can-i").words(what).arg("-n").arg(&tenant.namespace).spawn();
    answer.wait();
    assert!(["yes", "no"].iter().any(|it| answer.stdout().starts_with(it)), "{answer}");
    answer.stdout().starts_with("yes")
}

#[track_caller]
fn await_owner(user: &User, tenant: &Tenant, expected: bool) {
    eventually(&format!("being an owner of {} is {expected}", tenant.namespace), || {
        ensure!(may(user, "patch configmap/borough.policies", tenant) == expected);
        Ok(())
    });
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn a_gitops_account_brings_in_a_namespace_and_manages_its_policies_and_its_neighbour_cannot() {
    let home = Tenant::with_plane("projects");
    let [dev, prod, new] = ["shop-dev", "shop-prod", "shop-new"].map(|stem| home.candidate(stem));
    let (reader, lead) = (dev.stranger("reader"), dev.stranger("lead"));
    let (gitops, neighbour, in_prod) =
        (account(&dev, "gitops"), account(&dev, "builder"), account(&prod, "gitops"));
    home.admin.apply(project(&home, [&dev, &prod], &reader, &lead));
    home.await_finding("warning", &["Project shop", "have not consented", "--project shop"]);
    enroll(&dev, ACCEPTING);
    enroll(&prod, "--project shop");
    home.await_finding("ok", &["Project shop", "have their rights"]);

    let at = |tenant: &Tenant| format!("-n {} --plane {}", tenant.namespace, home.plane());
    eventually("a reader may stat", || reader.borough("stat").words(&at(&prod)).attempt());
    reader.borough("tap deploy/web").words(&at(&prod)).fails().assert_says("may not tap");
    reader.borough("project apply-policy -").input(CLOSED).fails().assert_says("no owner");
    await_owner(&lead, &prod, true);
    await_owner(&gitops, &dev, true);
    // It has not accepted actAsOwner, so no account is an owner there, and its own is one nowhere.
    assert!(!may(&gitops, "patch configmap/borough.policies", &prod));
    assert!(!may(&in_prod, "patch configmap/borough.policies", &dev));

    let offer = |user: &User, namespace: &str| {
        user.borough("project offer --project shop").arg(namespace).words(&at(&dev))
    };
    offer(&neighbour, &new.namespace).fails().assert_says("no owner");
    offer(&in_prod, &new.namespace).fails().assert_says("no owner");
    eventually("the account may patch the roster", || offer(&gitops, &new.namespace).attempt());
    offer(&gitops, "e2e-bank").fails().assert_says("does not start with e2e-shop-");
    offer(&gitops, "e2e-shop-more").fails().assert_says("mayOffer.max is 1");
    // The limits are the plane's, and hold for one who goes round the CLI.
    let roster = format!("{}.shop", home.object("roster"));
    let patch_roster = |value: Option<&str>| {
        let patch =
            json!({"data": {"e2e-bank": value, "e2e-shop-a": value, &home.namespace: value}});
        gitops
            .kubectl(&format!("patch configmap {roster} -n {} --type merge -p", home.namespace))
            .arg(patch.to_string())
            .succeeds()
    };
    home.await_state(&new, "offered");
    patch_roster(Some(""));
    home.await_finding("warning", &["e2e-bank is not offered", "Nor are 2 more"]);
    assert_eq!(
        home.admin.borough("members -o json").json()["members"].as_array().unwrap().len(),
        4
    );
    patch_roster(None);
    assert!(!may(&gitops, "patch configmap/borough.policies", &new));

    let enrolled = Instant::now();
    enroll(&new, ACCEPTING);
    await_owner(&gitops, &new, true);
    report("an account was an owner of a namespace that had just enrolled", enrolled);
    new.await_check();
    new.deploy(&[App::web()]);
    new.deploy(&[App::idle("caller")]);
    new.await_call("caller", "web");
    let apply =
        |user: &User| user.borough("project apply-policy - -n").arg(&new.namespace).input(CLOSED);
    apply(&neighbour).fails().assert_says("no owner");
    apply(&gitops).succeeds();
    let await_refusal = || {
        eventually("the Policy refuses", || {
            new.fetch("caller", &who("web")).attempt().err().ok_or(anyhow::anyhow!("it passes"))
        })
    };
    assert!(await_refusal().to_string().contains("403"));
    // Enrolling again keeps both the Policies and the owners.
    enroll(&new, ACCEPTING);
    assert!(may(&gitops, "patch configmap/borough.policies", &new));
    new.await_finding("ok", &["Policy web", "enforced for 1 pod"]);
    gitops.borough("project delete-policy web -n").arg(&new.namespace).succeeds();
    new.await_call("caller", "web");

    for owner in [&gitops, &lead] {
        for (what, tenant) in [
            ("create configmaps".to_owned(), &home),
            (format!("patch configmap/{}.shop", home.object("project")), &home),
            (format!("patch rolebinding/{roster}"), &home),
            (format!("create serviceaccounts/{} --subresource token", home.object("stat")), &home),
            (format!("patch rolebinding/{}", home.object("owners")), &new),
            (format!("patch configmap/{}", home.object("trust")), &new),
            ("get secrets".to_owned(), &new),
        ] {
            assert!(!may(owner, &what, tenant), "{what}");
        }
    }
    // Not even the plane can raise a member's ceiling.
    let agent = User::with_token(
        new.admin.kubectl("create token").arg(home.object("agent")).succeeds().trim(),
        &new.namespace,
    );
    let (owners, to_admin) =
        (home.object("owners"), json!({"roleRef": {"kind": "ClusterRole", "name": "admin"}}));
    agent
        .kubectl("patch rolebinding --type merge -p")
        .arg(to_admin.to_string())
        .arg(&owners)
        .fails();
    // An editor can act as the agent, and that neither changes the consent nor keeps a right.
    assert!(!may(&agent, &format!("patch rolebinding/{}", home.object("ceiling")), &new));
    agent.kubectl("label rolebinding").arg(&owners).arg("borough.mesh/role-").succeeds();

    // Its offer goes with its line on the roster, and the plane takes back what it granted.
    lead.borough("project remove --project shop").arg(&new.namespace).words(&at(&dev)).succeeds();
    await_owner(&gitops, &new, false);
    assert!(home.row_of(&new).unwrap().is_null());
}

#[test]
fn a_projects_rights_end_with_the_consent_or_the_project_even_while_the_plane_is_down() {
    let home = Tenant::with_plane("project-end");
    let [dev, prod] = ["shop-dev", "shop-prod"].map(|stem| home.candidate(stem));
    let (reader, lead, gitops) =
        (dev.stranger("reader"), dev.stranger("lead"), account(&dev, "gitops"));
    let rendered = project(&home, [&dev, &prod], &reader, &lead);
    let mut consent =
        dev.enroll().words("--project shop --owners edit --accept-act-as-owner").spawn();
    dev.admin.apply(consent.succeeds());
    consent.assert_says("get `edit`");
    enroll(&prod, ACCEPTING);
    home.admin.apply(&rendered);
    await_owner(&lead, &dev, true);
    await_owner(&gitops, &prod, true);
    assert!(may(&lead, "create deployments", &dev) && !may(&lead, "create deployments", &prod));

    // A rejected change leaves the last valid version, after a restart too.
    home.admin.apply(rendered.replace("readers:", "raeders:"));
    home.await_finding("failed", &["did you mean readers", "last valid version"]);
    let version = || {
        text(&prod.admin.get(&format!("rolebinding {}", home.object("owners")))["metadata"]["resourceVersion"]).to_owned()
    };
    let before = version();
    home.restart_plane();
    prod.await_check();
    assert_eq!(version(), before);

    home.admin.apply(rendered.replace("actAsOwner: true", "actAsOwner: false"));
    await_owner(&gitops, &prod, false);
    await_owner(&gitops, &dev, false);
    assert!(may(&lead, "patch configmap/borough.policies", &prod));

    home.stop_plane();
    prod.admin.kubectl("delete serviceaccount").arg(home.object("agent")).succeeds();
    await_owner(&lead, &prod, false);
    home.admin
        .kubectl("delete configmap")
        .arg(format!("{}.shop", home.object("project")))
        .succeeds();
    assert!(may(&lead, "create deployments", &dev));
    home.start_plane();
    await_owner(&lead, &dev, false);
    eventually("the roster is closed", || {
        ensure!(!may(&lead, &format!("patch configmap/{}.shop", home.object("roster")), &home));
        Ok(())
    });
    assert!(!may(
        &reader,
        &format!("create serviceaccounts/{} --subresource token", home.object("stat")),
        &dev
    ));
}

/// A plane whose Project gives `lead` an owner's rights in two members.
struct Granted {
    home: Tenant,
    members: [Tenant; 2],
    lead: User,
}

impl Granted {
    fn new(stem: &str) -> Self {
        let home = Tenant::with_plane(stem);
        let members = ["shop-dev", "shop-prod"].map(|stem| home.candidate(stem));
        let lead = members[0].stranger("lead");
        for member in &members {
            enroll(member, "--project shop");
        }
        home.admin.apply(project(&home, members.each_ref(), &lead, &lead));
        let granted = Self { home, members, lead };
        granted.await_rights(true);
        granted
    }

    /// `lead` is a reader too, so this covers both bindings.
    #[track_caller]
    fn await_rights(&self, expected: bool) {
        let stat =
            format!("create serviceaccounts/{} --subresource token", self.home.object("stat"));
        for member in &self.members {
            await_owner(&self.lead, member, expected);
            eventually("the right to stat follows", || {
                ensure!(may(&self.lead, &stat, member) == expected);
                Ok(())
            });
        }
    }

    #[track_caller]
    fn await_copy(&self) {
        eventually("the state's copy has the grants", || {
            let copy =
                self.home.admin.get(&format!("configmap {}", self.home.object("state-copy")));
            let stored = copy["data"]["state.json"].as_str().unwrap_or("null");
            let stored: serde_json::Value = serde_json::from_str(stored)?;
            let is_listed = |member: &Tenant| stored["granting"][&member.namespace].is_string();
            ensure!(self.members.iter().all(is_listed), "{stored}");
            Ok(())
        });
    }

    /// One member deletes the consent's binding, and the other its agent's Role.
    fn withdraw(&self) {
        let [first, second] = &self.members;
        first.admin.kubectl("delete rolebinding").arg(self.home.object("plane")).succeeds();
        second.admin.kubectl("delete role").arg(self.home.object("agent")).succeeds();
    }
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn a_projects_rights_are_taken_back_at_a_withdrawal_with_the_last_releases_consent() {
    let granted = Granted::new("withdrawn");
    for member in &granted.members {
        // The last release bound this Role to the agent alone.
        let patch = member.admin.kubectl("patch rolebinding --type json -p");
        let patch = patch.arg(r#"[{"op": "remove", "path": "/subjects/1"}]"#);
        patch.arg(granted.home.object("project")).succeeds();
    }
    granted.withdraw();
    granted.await_rights(false);
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn a_projects_rights_are_taken_back_after_a_withdrawal_that_the_plane_was_down_for() {
    let granted = Granted::new("withdrawn-down");
    let Granted { home, members: [member, _], .. } = &granted;
    home.stop_plane();
    // A plane that only stops takes nothing back.
    granted.await_rights(true);
    granted.withdraw();

    let plane = User::with_token(&home.kubernetes_token(&home.object("plane")), &member.namespace);
    let to_itself = json!({"subjects": [{"kind": "User", "name": "mallory"}]}).to_string();
    let grant = plane.kubectl("patch rolebinding --type merge -p").arg(to_itself);
    grant.arg(home.object("owners")).fails().assert_says("not currently held");

    home.start_plane();
    granted.await_rights(false);
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn a_projects_rights_are_taken_back_by_a_plane_whose_install_is_deleted() {
    let granted = Granted::new("pruned");
    granted.home.admin.delete(granted.home.install_manifest(""));
    granted.await_rights(false);
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn a_projects_rights_come_back_with_an_install_that_is_applied_again() {
    let granted = Granted::new("reapplied");
    let home = &granted.home;
    granted.await_copy();
    home.admin.delete(home.install_manifest(""));
    granted.await_rights(false);
    home.install("");
    granted.await_rights(true);
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn a_projects_rights_are_taken_back_by_uninstall_when_only_the_copy_of_the_state_is_left() {
    let granted = Granted::new("pruned-down");
    let home = &granted.home;
    granted.await_copy();
    home.stop_plane();
    home.admin.delete(home.install_manifest(""));
    granted.await_rights(true);
    home.admin.borough("uninstall --yes --plane").arg(home.plane()).succeeds();
    granted.await_rights(false);
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn a_projects_rights_are_taken_back_by_uninstall_when_the_plane_is_gone_already() {
    let granted = Granted::new("uninstalled");
    let home = &granted.home;
    home.stop_plane();
    home.admin.kubectl("delete serviceaccount").arg(home.object("plane")).succeeds();
    let report = home.admin.borough("uninstall --yes -o json").json();
    assert!(!report["warnings"].to_string().contains("may stay"), "{report}");
    granted.await_rights(false);
    home.admin.kubectl("get serviceaccount").arg(home.object("plane")).fails();
}
