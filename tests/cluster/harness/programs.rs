//! Apps from the cluster's registry, whose manifests have no `command` and no annotation.

use anyhow::ensure;
use serde_json::json;

use super::{
    app::{self, App},
    command::Command,
    environment,
    tenant::Tenant,
    wait::eventually,
};

impl App {
    pub fn program(name: &str, tag: &str) -> Self {
        Self::new(name, app::with_own_entrypoint("app", &environment::program(tag)))
            .pod("terminationGracePeriodSeconds", json!(1))
    }

    /// A program that answers `/NEXT/REST` with its language and what `NEXT` answers to `/REST`,
    /// at port 8080 of its pod and of its Service.
    pub fn hop(name: &str, tag: &str) -> Self {
        Self::program(name, tag).ready_at(8080).service(8080, 8080)
    }

    /// Does nothing until a test calls [`Tenant::run`].
    pub fn shell(name: &str) -> Self {
        Self::shell_of(name, "shell")
    }

    /// The same, with another image that starts `agent.sh`.
    pub fn shell_of(name: &str, tag: &str) -> Self {
        let probe = json!({
            "exec": {"command": ["test", "-p", "/tmp/jobs"]},
            "periodSeconds": 1,
            "timeoutSeconds": 5,
            "failureThreshold": 90,
        });
        Self::program(name, tag).container("startupProbe", probe)
    }

    /// Ready while something listens at `port`.
    pub fn ready_at(self, port: u16) -> Self {
        let probe = json!({"tcpSocket": {"port": port}, "periodSeconds": 1, "timeoutSeconds": 5});
        self.container("readinessProbe", probe)
    }
}

impl Tenant {
    /// Runs a script in an [`App::shell`]. Unlike with [`Tenant::exec`], it descends from the
    /// container's own command, and so is meshed as an app is.
    pub fn run(&self, shell: &str, script: &str) -> Command {
        let exec = format!("exec deploy/{shell} -c app -- sh /apps/agent.sh run");
        self.admin.kubectl(&exec).arg(script)
    }

    /// Waits until the script prints just this.
    #[track_caller]
    pub fn await_output(&self, shell: &str, script: &str, expected: &str) {
        eventually(&format!("`{script}` prints {expected:?} in {shell}"), || {
            let output = self.run(shell, script).attempt()?;
            ensure!(output.trim() == expected, "it prints {output:?}");
            Ok(())
        });
    }

    /// Waits until `edges` has calls between the two under mutual TLS. It must have no others.
    #[track_caller]
    pub fn assert_meshed(&self, client: &str, server: &str) {
        let edges = self.await_edges("", &[format!("{client} {server} mtls")]);
        assert!(!edges.contains(&format!("{client} {server} plaintext")), "{edges:#?}");
    }
}
