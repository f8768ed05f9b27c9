//! The `borough-launcher` program.

use std::process::ExitCode;

#[cfg(target_os = "linux")]
fn main() -> ExitCode {
    borough_takeover::launcher::run(&std::env::args_os().skip(1).collect::<Vec<_>>())
}

#[cfg(not(target_os = "linux"))]
fn main() -> ExitCode {
    eprintln!("borough-launcher: this runs on Linux only");
    ExitCode::FAILURE
}
