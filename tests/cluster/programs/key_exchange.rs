//! Another implementation of the hybrid key exchange, across the nodes' real network.

use borough_config::ports;

use crate::harness::{app::App, shared::SharedTenant, wait::eventually};

#[test]
#[ignore = "it needs a newer Go, so `cargo xtask e2e --long` runs it"]
fn a_go_client_agrees_on_the_hybrid_group_with_a_proxy_and_the_plane() {
    let tenant = SharedTenant::join();
    let client = App::program("hybrid-client", "key-exchange").unmeshed();
    tenant.deploy(&[App::idle("hybrid-server"), client]);

    let plane = format!("borough-main.{}.svc", tenant.namespace);
    let proxy = tenant.pod_ip("hybrid-server");
    let line = format!("/apps/key-exchange {proxy}:{} {plane}:{}", ports::TUNNEL, ports::CONTROL);
    let groups = eventually("Go shakes hands", || tenant.exec("hybrid-client", &line).attempt());
    assert_eq!(groups, "X25519MLKEM768\n".repeat(2));
}
