//! What is broken in one member stays there.

use serde_json::json;

use crate::harness::{
    app::App,
    tenant::{Tenant, items},
    traffic::who,
};

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn broken_members_are_named_by_check_and_disturb_no_other_across_a_restart() {
    let home = Tenant::with_plane("broken");
    let [sound, cut, bare] = ["sound", "cut", "bare"].map(|stem| home.candidate(stem));
    home.admit(&[&sound, &cut, &bare]);

    // What remains of the Role is enough to count as consent.
    let mut role = cut.admin.get(&format!("role {}", cut.object("agent")));
    let kept =
        items(&role["rules"]).iter().filter(|rule| rule["resources"] == json!(["namespaces"]));
    role["rules"] = kept.cloned().collect();
    cut.admin.kubectl("replace -f -").input(role).succeeds();
    bare.admin.kubectl("delete configmap").arg(bare.object("trust")).succeeds();

    home.deploy(&[App::web()]);
    sound.deploy(&[App::steady_caller("caller", &[&who(&home.host("web"))])]);
    let assert_named = || {
        for broken in [&cut, &bare] {
            let advice = format!("borough check -n {}", broken.namespace);
            home.await_finding("warning", &["cannot do all its work", &advice]);
        }
        home.await_check();
        sound.await_check();
    };
    assert_named();

    // Open watches outlive their right. Those of a new process do not start.
    home.restart_plane();
    assert_named();
    cut.await_finding("failed", &["pods", "forbidden"]);
    sound.deploy(&[App::web()]);
    assert_eq!(home.await_call("web", &sound.host("web")), sound.pod_name("web"));

    // What `check` advises must be enough.
    let enroll = format!("borough enroll -n {}", cut.namespace);
    for (mended, advice) in [(&cut, enroll.as_str()), (&bare, "Apply the manifest")] {
        mended.await_finding("failed", &[advice]);
        mended.admin.apply(mended.consent());
        mended.await_check();
        assert_eq!(mended.roots(), home.roots());
        home.await_finding("ok", &[&format!("{} is a member", mended.namespace)]);
    }
    sound.await_answers("caller", 5);
    sound.assert_all_answered("caller");
}
