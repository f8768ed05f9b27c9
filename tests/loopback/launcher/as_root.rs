//! Tests that need root, to make a namespace or another user's program. Run them with
//! `cargo test --workspace --test loopback -- --ignored as_root`.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, chown, symlink},
    path::Path,
};

use borough_api::v1::port_coverage::State;
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;

use super::{
    listeners::{await_state, declaring},
    *,
};

const BOROUGH: &str = env!("CARGO_BIN_EXE_borough");
const TINI: &str = "/usr/bin/tini";
const APP_USER: u32 = 65_534;
const HELPER_USER: u32 = 65_533;

/// Starts `init` as a container's command, and returns the name of its process 1.
async fn run_server_under(init: &Path, port: u16) -> String {
    let mesh = declaring(port).await;
    let script = format!(
        "trap 'exit 7' TERM
         {BOROUGH} demo-app serve --http {port} --grpc 0 --greeter 0 >/dev/null 2>&1 &
         cat /proc/1/comm; read go; kill 1; wait"
    );
    let mut container = Command::new("unshare");
    container.args(["--pid", "--fork", "--kill-child", "--mount-proc", LAUNCHER]);
    container.arg(init).args(["--", "sh", "-c", &script]);
    in_app_container(&mut container, &mesh.web);
    container.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut container = container.spawn().unwrap();
    await_state(&mesh, State::TakenOver).await;

    container.stdin.as_mut().unwrap().write_all(b"go\n").await.unwrap();
    let output = soon(container.wait_with_output()).await.unwrap();
    assert_eq!(output.status.code(), Some(7), "a signal to process 1 reaches the app: {output:?}");
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
#[ignore = "it needs root and tini"]
async fn tini_runs_its_app_under_the_launcher_with_no_warning() {
    assert_eq!(run_server_under(Path::new(TINI), 17_729).await, "borough-launche\n");
}

#[tokio::test]
#[ignore = "it needs root and tini"]
async fn a_program_named_init_stays_process_1_and_its_app_is_covered() {
    let folder = tempfile::tempdir().unwrap();
    let init = folder.path().join("init");
    symlink(TINI, &init).unwrap();
    assert_eq!(run_server_under(&init, 17_730).await, "init\n");
}

/// A folder that the app's user can reach, with the launcher and the setuid program `calls`.
async fn folder_with_helper() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(LAUNCHER, folder.path().join("launcher")).unwrap();
    let helper = programs::build("calls", &[], folder.path()).await;
    chown(&helper, Some(HELPER_USER), None).unwrap();
    fs::set_permissions(&helper, Permissions::from_mode(0o4755)).unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    folder
}

/// What a command prints, which must succeed.
async fn output_in(folder: &Path, command: &mut Command) -> String {
    command.current_dir(folder).env("BOROUGH_TAKEOVER_DIR", "/nonexistent").kill_on_drop(true);
    let output = soon(command.output()).await.unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

async fn launch_as_app_user(folder: &Path, script: &str) -> String {
    let mut launcher = Command::new(folder.join("launcher"));
    output_in(folder, launcher.args(["sh", "-c", script]).uid(APP_USER).gid(APP_USER)).await
}

/// The start of a command that does the same, for a script that needs root first.
fn launcher_as_app_user() -> String {
    format!("setpriv --reuid {APP_USER} --regid {APP_USER} --clear-groups ./launcher")
}

/// Copies a program, which then has this mode and belongs to the helper's user.
async fn install(folder: &Path, mode: &str, from: &str, to: &str) {
    // A file that this process wrote could still be open in another test's child, and so not run.
    let owner = HELPER_USER.to_string();
    output_in(folder, Command::new("install").args(["-o", &owner, "-m", mode, from, to])).await;
}

async fn assert_helper_has_its_user_and_our_limits(folder: &Path, command: &str) {
    let script = format!("ulimit -Sn 300; ulimit -Hn 400; {command}");
    let said = launch_as_app_user(folder, &script).await;
    assert_eq!(said, format!("{HELPER_USER} 300 400\n"), "{command}");
}

#[tokio::test]
#[ignore = "it needs root"]
async fn a_setuid_helper_has_the_limits_of_its_caller() {
    let folder = folder_with_helper().await;
    assert_helper_has_its_user_and_our_limits(folder.path(), "./calls limits").await;
}

#[cfg(target_arch = "x86_64")]
#[tokio::test]
#[ignore = "it needs root"]
async fn an_i386_program_can_run_a_setuid_helper() {
    let folder = folder_with_helper().await;
    programs::build_compat(&["-m32", r#"-DHELPER="./calls""#], folder.path()).await;
    assert_helper_has_its_user_and_our_limits(folder.path(), "./compat").await;
}

#[tokio::test]
#[ignore = "it needs root"]
async fn a_setuid_helper_can_be_run_by_execveat() {
    let folder = folder_with_helper().await;
    install(folder.path(), "755", "calls", "plain").await;
    symlink("calls", folder.path().join("link")).unwrap();
    for case in ["helper-by-descriptor", "helper-in-folder", "helper-by-link"] {
        assert_helper_has_its_user_and_our_limits(folder.path(), &format!("./plain {case}")).await;
    }
}

#[tokio::test]
#[ignore = "it needs root"]
async fn a_hidden_process_can_bind_and_dial_after_it_runs_an_unreadable_program() {
    let folder = folder_with_helper().await;
    install(folder.path(), "755", "calls", "plain").await;
    install(folder.path(), "111", "calls", "unreadable").await;
    assert_eq!(launch_as_app_user(folder.path(), "./plain hide && echo done").await, "done\n");
}

#[tokio::test]
#[ignore = "it needs root and iproute2"]
async fn a_listener_that_is_tied_to_a_device_is_closed_unless_the_pod_has_another() {
    let folder = folder_with_helper().await;
    install(folder.path(), "755", "calls", "plain").await;
    for (more_setup, devices) in
        [("", "lo lo near "), ("ip address add 198.51.100.1/24 dev far", "near near near ")]
    {
        for launcher in [launcher_as_app_user().as_str(), "./launcher"] {
            let script = format!(
                "ip link set lo up
                 ip link add near type veth peer name far
                 ip address add 192.0.2.1/24 dev near
                 {more_setup}
                 {launcher} ./plain tied"
            );
            let mut pod = Command::new("unshare");
            pod.args(["--net", "sh", "-ec", &script]);
            assert_eq!(output_in(folder.path(), &mut pod).await, devices, "{script}");
        }
    }
}

#[tokio::test]
#[ignore = "it needs root"]
async fn an_init_system_with_no_root_is_filtered_unless_that_would_cost_it_a_setuid_bit() {
    let folder = folder_with_helper().await;
    let folder = folder.path();
    fs::write(folder.join("script"), "#!/bin/sh\nexec sh \"$@\"\n").unwrap();
    fs::write(folder.join("s6"), "#!/bin/sh\n# s6-overlay-suexec\nexec sh \"$@\"\n").unwrap();
    let yama = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    let can_run_helpers = !yama.is_ok_and(|scope| scope.trim() != "0");
    for (mode, program, is_filtered) in [
        ("755", "/bin/sh", can_run_helpers),
        ("755", "script", can_run_helpers),
        ("4755", "/bin/sh", false),
        ("755", "s6", false),
    ] {
        install(folder, mode, program, "init").await;
        let mut container = Command::new("unshare");
        container.args(["--pid", "--fork", "--kill-child", "--mount-proc"]);
        container.args(launcher_as_app_user().split(' '));
        container.args(["./init", "-c", "echo $$; grep NoNewPrivs /proc/1/status; ./calls limits"]);
        let said = output_in(folder, &mut container).await;
        let expected = format!("1\nNoNewPrivs:\t{}\n{HELPER_USER} ", u8::from(is_filtered));
        assert!(said.starts_with(&expected), "{program} with mode {mode}: {said}");
    }
}
