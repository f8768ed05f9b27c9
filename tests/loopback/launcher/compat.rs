//! Programs of the other ABIs of x86-64. The kernel must be able to run i386 programs.

use std::net::IpAddr;

use borough_api::v1::port_coverage::State;

use super::{
    listeners::{await_state, call_unnamed, declaring},
    *,
};

/// `programs/compat.c` dials api's pod, and then takes one call at `port`.
async fn assert_meshed(flags: &[&str], port: u16) {
    let mesh = declaring(port).await;
    let server = mesh.app.local_addr().unwrap();
    let IpAddr::V4(server_ip) = server.ip() else { panic!("{server}") };
    let settings = [
        format!("-DSERVER_IP={}", server_ip.to_bits()),
        format!("-DSERVER_PORT={}", server.port()),
        format!("-DOWN_PORT={port}"),
    ];
    let flags = [flags, &settings.each_ref().map(String::as_str)].concat();
    let folder = tempfile::tempdir().unwrap();
    let program = programs::build_compat(&flags, folder.path()).await;
    let mut app = launcher(&mesh.web).arg(program).spawn().unwrap();

    let (_dial, caller) = soon(mesh.app.accept()).await.unwrap();
    assert_eq!(caller.ip(), mesh.api.address, "it came through that pod's proxy");
    await_state(&mesh, State::TakenOver).await;
    let client = call_unnamed(port).await;
    // A reset leaves nothing in TIME_WAIT, which would keep the next run from its port.
    client.set_zero_linger().unwrap();
    assert_eq!(soon(app.wait()).await.unwrap().code(), Some(0), "the line of the failed check");
}

#[tokio::test]
async fn an_i386_program_is_meshed_both_ways() {
    assert_meshed(&["-m32"], 17_726).await;
}

#[tokio::test]
async fn an_i386_program_that_uses_socketcall_is_meshed_both_ways() {
    assert_meshed(&["-m32", "-DSOCKETCALL"], 17_727).await;
}

#[tokio::test]
async fn calls_by_the_numbers_of_x32_are_meshed_both_ways() {
    assert_meshed(&[], 17_728).await;
}
