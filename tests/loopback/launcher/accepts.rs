//! The launcher answers `accept` in the kernel's place, so these hold it to the kernel's behaviour.

use super::{processes::alone, *};

/// Runs a case of `programs/calls.c`, first with no launcher, which shows that the case is right.
async fn assert_as_with_no_launcher(case: &str) {
    let folder = tempfile::tempdir().unwrap();
    let program = programs::build("calls", &[], folder.path()).await;
    for mut command in [Command::new("env"), alone(&[])] {
        let output = soon(command.arg(&program).arg(case).output()).await.unwrap();
        assert!(output.status.success(), "{command:?}: {output:?}");
    }
}

#[tokio::test]
async fn a_signal_interrupts_a_blocking_accept() {
    assert_as_with_no_launcher("interrupted").await;
}

#[tokio::test]
async fn a_blocking_accept_goes_on_after_a_handler_that_asks_for_a_restart() {
    assert_as_with_no_launcher("restarted").await;
}

#[tokio::test]
async fn a_caller_stays_in_the_queue_while_the_app_has_no_free_descriptor() {
    assert_as_with_no_launcher("full").await;
}

#[tokio::test]
async fn a_second_caller_stays_in_the_queue_when_the_first_takes_the_last_descriptor() {
    assert_as_with_no_launcher("refilled").await;
}

#[tokio::test]
async fn a_caller_is_not_left_waiting_when_the_worker_that_accepts_it_is_killed() {
    assert_as_with_no_launcher("killed").await;
}

#[tokio::test]
async fn an_accept_is_for_the_listener_that_has_the_number_now() {
    assert_as_with_no_launcher("renumbered").await;
}

#[tokio::test]
async fn a_callers_address_is_cut_to_the_apps_buffer() {
    assert_as_with_no_launcher("short").await;
}
