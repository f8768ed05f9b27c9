//! Tests that need root, to make a PID namespace or another user's program. Run them with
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

async fn assert_helper_has_its_user_and_our_limits(folder: &Path, command: &str) {
    let script = format!("ulimit -Sn 300; ulimit -Hn 400; {command}");
    let mut launcher = Command::new(folder.join("launcher"));
    launcher.args(["sh", "-c", &script]).current_dir(folder).uid(APP_USER).gid(APP_USER);
    launcher.env("BOROUGH_TAKEOVER_DIR", "/nonexistent").kill_on_drop(true);
    let output = soon(launcher.output()).await.unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert_eq!(said, format!("{HELPER_USER} 300 400\n"), "{output:?}");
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
