//! Programs in C, for calls that a test in Rust cannot make. Rust links with the same compiler.

use std::path::{Path, PathBuf};

use tokio::process::Command;

/// Builds `programs/NAME.c` in `folder`.
pub(super) async fn build(name: &str, flags: &[&str], folder: &Path) -> PathBuf {
    let source =
        format!("{}/tests/loopback/launcher/programs/{name}.c", env!("CARGO_MANIFEST_DIR"));
    let program = folder.join(name);
    let mut compiler = Command::new("cc");
    compiler.args(flags).arg(source).arg("-o").arg(&program);
    let output = compiler.output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    program
}

/// Builds `programs/compat.c`, which has no C library.
#[cfg(target_arch = "x86_64")]
pub(super) async fn build_compat(flags: &[&str], folder: &Path) -> PathBuf {
    let freestanding = ["-nostdlib", "-static", "-fno-pie", "-fno-stack-protector"];
    build("compat", &[&freestanding, flags].concat(), folder).await
}
