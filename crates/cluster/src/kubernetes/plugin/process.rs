//! Runs a credential plugin, and ends it with all that it started if it does not finish.

use std::{
    fs,
    io::{self, IsTerminal},
    process::Stdio,
    time::Duration,
};

use kube::config::{ExecConfig, ExecInteractiveMode};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
};

use super::PluginError;

const MAX_OUTPUT_BYTES: usize = 1 << 20;
/// The search for a plugin's descendants stops here, as they may be multiplying.
const MAX_DESCENDANTS: usize = 256;

/// Returns what the plugin printed.
pub(super) async fn run(plugin: &ExecConfig, limit: Duration) -> Result<Vec<u8>, PluginError> {
    let child = command_of(plugin)?.spawn().map_err(|error| {
        let hint = plugin.install_hint.as_deref().map(|hint| format!(". {}", hint.trim()));
        PluginError::Start(format!("{error}{}", hint.unwrap_or_default().replace('\n', " ")))
    })?;
    let mut running = Running(child);
    tokio::time::timeout(limit, running.output()).await.unwrap_or(Err(PluginError::Late(limit)))
}

fn command_of(plugin: &ExecConfig) -> Result<Command, PluginError> {
    let program = plugin.command.as_ref();
    let program = program.ok_or_else(|| PluginError::Start("it has no command".into()))?;
    // Standard input that is no terminal may be a manifest, which the plugin must not use up.
    let is_interactive =
        plugin.interactive_mode != Some(ExecInteractiveMode::Never) && io::stdin().is_terminal();
    let mut info = json!({
        "apiVersion": plugin.api_version,
        "kind": "ExecCredential",
        "spec": {"interactive": is_interactive},
    });
    if let Some(cluster) = plugin.cluster.as_ref().filter(|_| plugin.provide_cluster_info) {
        info["spec"]["cluster"] = json!(cluster);
    }
    let variables = plugin.env.iter().flatten();
    let mut command = Command::new(program);
    command
        .args(plugin.args.iter().flatten())
        .envs(variables.filter_map(|variable| variable.get("name").zip(variable.get("value"))))
        .env("KUBERNETES_EXEC_INFO", info.to_string())
        .stdin(if is_interactive { Stdio::inherit() } else { Stdio::null() })
        .stdout(Stdio::piped())
        // As under kubectl: a plugin that reads no input may still show a link or a device code.
        .stderr(Stdio::inherit())
        .kill_on_drop(true);
    for name in plugin.drop_env.iter().flatten() {
        command.env_remove(name);
    }
    Ok(command)
}

/// The plugin stays in this process's group, so that it can read the terminal and gets Ctrl-C. What
/// it started must therefore be found one by one.
struct Running(Child);

impl Running {
    async fn output(&mut self) -> Result<Vec<u8>, PluginError> {
        let stdout = self.0.stdout.take().ok_or(PluginError::NoCredential)?;
        let mut output = Vec::new();
        let read = stdout.take(MAX_OUTPUT_BYTES as u64).read_to_end(&mut output).await;
        if read.is_err() || output.len() == MAX_OUTPUT_BYTES {
            return Err(PluginError::NoCredential);
        }
        let status = self.0.wait().await.or(Err(PluginError::Interrupted))?;
        if status.success() { Ok(output) } else { Err(PluginError::Failed(status)) }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // A plugin that has been waited for has no ID. What it left behind, such as an agent, stays.
        let Some(plugin) = self.0.id() else { return };
        let descendants = descendants_of(plugin);
        let _ = self.0.start_kill();
        // One of them may be the user's browser, so they are asked to end, and not killed.
        for pid in descendants.into_iter().filter_map(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process(pid, Signal::TERM);
        }
    }
}

fn descendants_of(ancestor: u32) -> Vec<u32> {
    let processes = processes();
    let mut found = Vec::new();
    let mut parents = vec![ancestor];
    while let Some(parent) = parents.pop().filter(|_| found.len() < MAX_DESCENDANTS) {
        for process in processes.iter().filter(|process| process.parent == parent) {
            found.push(process.id);
            parents.push(process.id);
        }
    }
    found
}

struct Process {
    id: u32,
    parent: u32,
}

fn processes() -> Vec<Process> {
    match fs::read_dir("/proc") {
        Ok(entries) => entries.flatten().filter_map(|entry| from_proc(&entry)).collect(),
        // macOS has no /proc.
        Err(_) => from_ps().unwrap_or_default(),
    }
}

fn from_proc(entry: &fs::DirEntry) -> Option<Process> {
    let id = entry.file_name().to_str()?.parse().ok()?;
    let status = fs::read_to_string(entry.path().join("status")).ok()?;
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
    Some(Process { id, parent: parent.trim().parse().ok()? })
}

fn from_ps() -> Option<Vec<Process>> {
    let mut ps = std::process::Command::new("/bin/ps");
    let listed = ps.args(["-A", "-o", "pid=", "-o", "ppid="]).output().ok()?.stdout;
    let process = |line: &str| {
        let (id, parent) = line.trim().split_once(' ')?;
        Some(Process { id: id.parse().ok()?, parent: parent.trim().parse().ok()? })
    };
    Some(str::from_utf8(&listed).ok()?.lines().filter_map(process).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn script(script: &str) -> ExecConfig {
        let plugin = json!({
            "command": "/bin/sh",
            "args": ["-c", script],
            "env": [{"name": "PROFILE", "value": "prod"}],
            "interactiveMode": "Never",
        });
        serde_json::from_value(plugin).unwrap()
    }

    #[tokio::test]
    async fn a_plugin_gets_its_variables_and_is_told_that_nobody_can_answer() {
        let plugin = script("echo $PROFILE $KUBERNETES_EXEC_INFO");
        let output = run(&plugin, Duration::from_secs(60)).await.unwrap();
        let output = String::from_utf8(output).unwrap();
        assert!(output.starts_with("prod {") && output.contains(r#""interactive":false"#));
    }

    #[tokio::test]
    async fn a_plugin_past_its_time_limit_is_given_up() {
        let late = run(&script("exec sleep 60"), Duration::from_millis(50)).await;
        assert!(matches!(late, Err(PluginError::Late(_))));
    }

    #[tokio::test]
    async fn a_plugin_that_prints_without_end_is_given_up() {
        let endless =
            run(&script("exec cat /dev/zero 2> /dev/null"), Duration::from_secs(60)).await;
        assert!(matches!(endless, Err(PluginError::NoCredential)));
    }
}
