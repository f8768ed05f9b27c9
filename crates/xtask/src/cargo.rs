//! Asks Cargo where the workspace is, and has it build programs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::Value;

use crate::process;

const STATIC_RUSTC: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/static-rustc.sh");

/// The programs of the image.
pub const PROGRAMS: [&str; 4] = ["borough", "borough-plane", "borough-proxy", "borough-launcher"];

/// The packages that the [`PROGRAMS`] are in.
const PACKAGES: [&str; 2] = ["borough", "borough-plane"];

/// A Cargo profile.
#[derive(Clone, Copy, ValueEnum)]
pub enum Profile {
    Dev,
    Release,
}

impl Profile {
    fn name(self) -> &'static str {
        match self {
            Self::Dev => "dev",
            Self::Release => "release",
        }
    }
}

/// The workspace around the current folder.
pub struct Workspace {
    pub root: PathBuf,
    pub target: PathBuf,
}

impl Workspace {
    pub fn locate() -> Result<Self> {
        let metadata = metadata()?;
        let path = |key: &str| {
            let path = metadata[key].as_str().map(PathBuf::from);
            path.with_context(|| format!("`cargo metadata` has no {key}"))
        };
        Ok(Self { root: path("workspace_root")?, target: path("target_directory")? })
    }
}

/// What Cargo knows of the workspace's own packages.
pub fn metadata() -> Result<Value> {
    let output = process::read(cargo().args(["metadata", "--no-deps", "--format-version=1"]))?;
    serde_json::from_slice(&output).context("bad `cargo metadata`")
}

/// Builds the [`PROGRAMS`], stripped and with the C library linked in. One run of Cargo builds all,
/// so that their dependencies are compiled once.
pub fn build_static_programs(workspace: &Workspace, profile: Profile) -> Result<[PathBuf; 4]> {
    let mut command = build("build");
    command.args(["--profile", profile.name()]);
    match profile {
        Profile::Release => {
            command.args(PACKAGES.map(|package| format!("--package={package}"))).arg("--bins");
            command.env("RUSTC_WORKSPACE_WRAPPER", STATIC_RUSTC);
        }
        Profile::Dev => {
            // These select the features of `cargo test --workspace`, and so reuse what it has built.
            command.args(["--workspace", "--examples"]);
            command.args(PROGRAMS.map(|program| format!("--bin={program}")));
            // A workspace wrapper would compile each of our crates again. Cargo ignores this kind of
            // wrapper, so it needs another setting to tell these programs from the ordinary ones.
            command.env("RUSTC_WRAPPER", STATIC_RUSTC);
            for package in PACKAGES {
                command.arg(format!("--config=profile.dev.package.{package}.strip='symbols'"));
            }
            put_programs_in(&mut command, &workspace.target.join("static"), workspace);
        }
    }
    let messages = process::read(&mut command)?;
    let [cli, plane, proxy, launcher] = PROGRAMS.map(|name| executable(&messages, "bin", name));
    Ok([cli?, plane?, proxy?, launcher?])
}

/// Builds a static program of another checkout's root package.
pub fn build_static_binary_in(
    checkout: &Path,
    workspace: &Workspace,
    name: &str,
    profile: Profile,
) -> Result<PathBuf> {
    let mut command = build("rustc");
    put_programs_in(command.current_dir(checkout), &checkout.join("target"), workspace);
    // Cargo would take the crates of the two checkouts for the same ones, and could link this
    // one's code into the other. It keeps crates apart that were built through a workspace wrapper.
    command.env("RUSTC_WORKSPACE_WRAPPER", "env");
    command.args(["--package", "borough", "--bin", name, "--profile", profile.name()]);
    command.args(["--", "-C", "target-feature=+crt-static", "-C", "strip=symbols"]);
    executable(&process::read(&mut command)?, "bin", name)
}

/// Leaves the workspace's own programs in place, but shares its compiled dependencies.
fn put_programs_in(command: &mut Command, folder: &Path, workspace: &Workspace) {
    command.arg("--target-dir").arg(folder).env("CARGO_BUILD_BUILD_DIR", &workspace.target);
}

/// The root package is named too, so that the two share their dependencies' features.
pub fn build_bench_driver() -> Result<PathBuf> {
    let (mut command, name) = (build("build"), "borough-bench");
    command.args(["--release", "--package", "borough", "--package", name, "--bin", name]);
    executable(&process::read(&mut command)?, "bin", name)
}

/// Builds an integration test, with the features of `cargo test --workspace` to share its work.
pub fn build_test(name: &str) -> Result<PathBuf> {
    let mut command = build("test");
    command.args(["--workspace", "--test", name, "--no-run"]);
    executable(&process::read(&mut command)?, "test", name)
}

/// The same for the fuzzer, with `wrapper` in place of rustc for the workspace's own crates.
pub fn build_fuzzer(wrapper: &str) -> Result<PathBuf> {
    let mut command = build("test");
    command.args(["--workspace", "--features=borough-fuzz/libfuzzer", "--test=fuzzer", "--no-run"]);
    executable(&process::read(command.env("RUSTC_WORKSPACE_WRAPPER", wrapper))?, "test", "fuzzer")
}

fn build(subcommand: &str) -> Command {
    let mut command = cargo();
    command.args([subcommand, "--locked", "--message-format=json-render-diagnostics"]);
    command
}

fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // `cargo run` set these for us. ring's build script watches them, so passing them on would
    // rebuild ring and all above it, here and again in the next ordinary build.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(&name);
        }
    }
    command
}

fn executable(messages: &[u8], kind: &str, name: &str) -> Result<PathBuf> {
    String::from_utf8_lossy(messages)
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|message| message["target"]["name"] == name && message["target"]["kind"][0] == kind)
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .with_context(|| format!("Cargo reported no program for the {kind} target {name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_program_among_targets_of_the_same_name() {
        let messages = br#"{"target":{"name":"cluster","kind":["lib"]},"executable":null}
printed by a macro
{"target":{"name":"cluster","kind":["bin"]},"executable":"/t/cluster"}
{"target":{"name":"cluster","kind":["test"]},"executable":"/t/deps/cluster-1"}"#;
        let found = executable(messages, "test", "cluster").unwrap();
        assert_eq!(found, PathBuf::from("/t/deps/cluster-1"));
        assert!(executable(messages, "test", "other").is_err());
    }
}
