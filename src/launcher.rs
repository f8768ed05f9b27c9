//! The `borough-launcher` program.

use std::process::ExitCode;

#[cfg(target_os = "linux")]
fn main() -> ExitCode {
    borough_takeover::launcher::run(&Vec::from_iter(std::env::args_os()))
}

#[cfg(not(target_os = "linux"))]
fn main() -> ExitCode {
    eprintln!("borough-launcher: this runs on Linux only");
    ExitCode::FAILURE
}
