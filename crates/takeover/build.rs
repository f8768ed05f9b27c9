//! Compiles the library that relaunches a program. Cargo cannot: it must have no unwinding and link
//! no C library, and neither can be set for one crate of a workspace.

use std::{env, error::Error, fs, path::Path, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=src/library.rs");
    let out = Path::new(&env::var("OUT_DIR")?).join("library.so");
    let is_supported = env::var("CARGO_CFG_TARGET_OS")? == "linux"
        && ["x86_64", "aarch64"].contains(&env::var("CARGO_CFG_TARGET_ARCH")?.as_str());
    if !is_supported {
        // Only the CLI runs there.
        return Ok(fs::write(out, [])?);
    }
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args([
        "src/library.rs",
        "--edition=2024",
        "--crate-type=cdylib",
        "--cfg=standalone",
        "-o",
    ]);
    rustc.arg(out).arg("--target").arg(env::var("TARGET")?);
    rustc.args([
        "-Copt-level=s",
        "-Clto",
        "-Cpanic=abort",
        "-Cstrip=symbols",
        "-Clink-arg=-nostdlib",
        // A symbol that the program's C library lacks would stop that program from starting.
        "-Clink-arg=-Wl,--no-undefined",
    ]);
    rustc.arg("-Ctarget-feature=-crt-static");
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    if rustc.status()?.success() {
        Ok(())
    } else {
        Err("cannot compile the library that relaunches a program".into())
    }
}
