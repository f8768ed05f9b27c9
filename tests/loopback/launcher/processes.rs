//! The launcher as a parent, and the library that starts it.

use std::{fs, process::ExitStatus};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::*;

const BOROUGH: &str = env!("CARGO_BIN_EXE_borough");

pub(super) fn alone(words: &[&str]) -> Command {
    let mut command = Command::new(LAUNCHER);
    command.args(words).env("BOROUGH_TAKEOVER_DIR", "/nonexistent").kill_on_drop(true);
    command
}

pub(super) async fn stop(mut child: Child) -> ExitStatus {
    let kill = format!("kill {}", child.id().unwrap());
    assert!(Command::new("sh").args(["-c", &kill]).status().await.unwrap().success());
    soon(child.wait()).await.unwrap()
}

#[tokio::test]
async fn the_exit_status_passes_through() {
    for (words, code) in [
        (&["sh", "-c", "exit 42"][..], 42),
        (&["sh", "-c", "kill -KILL $$"], 137),
        (&["no-such-program"], 127),
        (&[], 2),
    ] {
        assert_eq!(soon(alone(words).output()).await.unwrap().status.code(), Some(code));
    }
}

#[tokio::test]
async fn a_signal_passes_through() {
    let script = "trap 'exit 7' TERM; echo ready; for i in $(seq 600); do sleep 0.1; done";
    let mut app = alone(&["sh", "-c", script]).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(app.stdout.take().unwrap()).lines().next_line().await.unwrap();
    assert_eq!(stop(app).await.code(), Some(7));
}

#[tokio::test]
async fn an_entrypoint_that_is_gone_from_the_image_is_named_with_its_remedy() {
    let mut command = alone(&["/old-entrypoint"]);
    command.env(pod::ENTRYPOINT_IMAGE_VARIABLE, "example.test/app:1");
    let said = String::from_utf8(soon(command.output()).await.unwrap().stderr).unwrap();
    for words in ["/old-entrypoint", "example.test/app:1", "borough inject"] {
        assert!(said.contains(words), "{said}");
    }
}

#[tokio::test]
async fn a_daemon_can_still_dial_after_the_launcher_has_ended() {
    let server = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = server.local_addr().unwrap();
    let script =
        format!("exec 3<&0; (read go <&3; {BOROUGH} demo-app greet {address}) >/dev/null 2>&1 &");
    let mut launcher = alone(&["sh", "-c", &script]).stdin(Stdio::piped()).spawn().unwrap();
    let mut daemon = launcher.stdin.take().unwrap();
    assert!(soon(launcher.wait()).await.unwrap().success());
    daemon.write_all(b"go\n").await.unwrap();
    soon(server.accept()).await.unwrap();
}

#[tokio::test]
async fn the_library_relaunches_a_program_with_its_own_arguments_and_variables() {
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join(pod::LIBRARY_FILE);
    fs::write(&library, borough_takeover::LIBRARY).unwrap();
    let script =
        r#"printf '%s|' "$@" "$LD_AUDIT$LD_PRELOAD"; grep Seccomp_filters /proc/self/status"#;
    let run = async |variable: &str, launcher: &str| {
        let mut shell = Command::new("sh");
        shell.args(["-c", script, "sh", "a b", ""]).env(variable, &library);
        let output = soon(shell.env("BOROUGH_LAUNCHER", launcher).output()).await.unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        let said = String::from_utf8(output.stdout).unwrap();
        let (words, filters) = said.split_once("Seccomp_filters:").unwrap();
        (words.to_owned(), filters.trim().parse::<u32>().unwrap())
    };
    for variable in ["LD_AUDIT", "LD_PRELOAD"] {
        let (_, filters) = run(variable, "/nonexistent").await;
        assert_eq!(run(variable, LAUNCHER).await, ("a b|||".to_owned(), filters + 1));
    }
}

#[tokio::test]
async fn with_its_filter_refused_the_app_runs_and_its_container_is_reported() {
    let mesh = mesh_with(|_, _, _| ()).await;
    // The kernel allows one such filter, so the inner launcher's is refused.
    let mut nested = launcher(&mesh.web);
    nested.env_remove(pod::CONTAINER_VARIABLE);
    nested.args([
        "env",
        &format!("{}=app", pod::CONTAINER_VARIABLE),
        LAUNCHER,
        "sh",
        "-c",
        "exit 3",
    ]);
    assert_eq!(soon(nested.status()).await.unwrap().code(), Some(3));
    await_coverage(&mesh, |coverage| coverage.trouble.contains("refuses the launcher's filter"))
        .await;
}
