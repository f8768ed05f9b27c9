//! Which systems a task runs on.

use anyhow::{Result, ensure};

pub fn require_linux(what: &str, instead: &str) -> Result<()> {
    ensure!(
        cfg!(target_os = "linux"),
        "{what} needs Linux, and this is {}; {instead}",
        std::env::consts::OS
    );
    Ok(())
}
