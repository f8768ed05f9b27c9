//! A replica that alone loses the API server.

use anyhow::ensure;
use serde_json::Value;

use crate::harness::{
    app::App,
    command::Command,
    node::Node,
    tenant::{Tenant, addresses},
    wait::eventually,
};

/// Drops one pod's packets to the API server at its node, also those of open connections, until this is
/// dropped.
struct Cut {
    node: Node,
    address: String,
}

impl Cut {
    fn of(pod: &Value) -> Self {
        let [address, _] = addresses(pod);
        let cut = Self { node: Node::of(pod), address };
        cut.rule("--insert").succeeds();
        cut
    }

    fn rule(&self, verb: &str) -> Command {
        let rule = format!("FORWARD --source {} -p tcp --dport 6443 -j DROP", self.address);
        self.node.in_network("iptables --wait").arg(verb).words(&rule)
    }
}

impl Drop for Cut {
    fn drop(&mut self) {
        let _ = self.rule("--delete").attempt();
    }
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn a_replica_that_is_cut_off_from_the_api_server_hands_its_proxies_to_the_other() {
    let tenant = Tenant::with_plane("cut-off");
    // With one replica so far, this proxy is connected to the one that will be cut off.
    tenant.deploy(&[App::idle("caller")]);
    tenant.install("--replicas 2");
    let await_ready = |count: u32| {
        eventually(&format!("{count} replicas are ready"), || {
            let status = tenant.admin.get("statefulset borough-main")["status"].take();
            ensure!(status["readyReplicas"] == count, "{status}");
            Ok(())
        })
    };

    let cut = Cut::of(&tenant.admin.get("pod borough-main-0"));
    await_ready(1);
    tenant.await_finding("failed", &["borough-main-0 is cut off from the API server"]);
    tenant.deploy(&[App::web()]);
    tenant.await_call("caller", "web");
    tenant.await_counts("deploy/web --from deploy/caller", 1, 0);

    drop(cut);
    await_ready(2);
    tenant.await_check();
    tenant.assert_nothing_restarted();
}
