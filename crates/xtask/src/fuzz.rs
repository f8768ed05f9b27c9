//! Builds the targets of `crates/fuzz` for libFuzzer, and runs each for a while.

use std::fs;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

use crate::cargo::{self, Workspace};
use crate::process;

const INSTRUMENT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz/instrument.sh");
const TARGETS: [&str; 11] = [
    "tunnel",
    "http",
    "http2",
    "words",
    "manifests",
    "documents",
    "openapi",
    "preview",
    "pki",
    "dns",
    "gateway",
];

#[derive(clap::Args)]
pub struct Args {
    /// The targets to run
    #[arg(value_parser = TARGETS, default_values = TARGETS)]
    targets: Vec<String>,
    /// How long each runs
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

pub fn run(Args { targets, seconds }: &Args) -> Result<ExitCode> {
    let (out, program) =
        (Workspace::locate()?.target.join("fuzz"), cargo::build_fuzzer(INSTRUMENT)?);
    let mut code = ExitCode::SUCCESS;
    for target in targets {
        let (corpus, log) = (out.join(target), out.join(format!("{target}.log")));
        fs::create_dir_all(&corpus).with_context(|| format!("cannot make {}", corpus.display()))?;
        let mut fuzzer = Command::new(&program);
        fuzzer.env("BOROUGH_FUZZ_TARGET", target).env("BOROUGH_FUZZ_CORPUS", &corpus).arg(&corpus);
        fuzzer.args(["-max_len=8192", "-timeout=10", "-rss_limit_mb=1024"]);
        fuzzer.arg(format!("-max_total_time={seconds}"));
        fuzzer.arg(format!("-artifact_prefix={}-", corpus.display()));
        let status = process::status(fuzzer.stderr(fs::File::create(&log)?))?;
        let said = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
        match said.lines().rfind(|line| line.contains("DONE")) {
            Some(summary) if status.success() => println!("{target}: {summary}"),
            _ => {
                println!("{target}: FAILED; see {}", log.display());
                code = ExitCode::FAILURE;
            }
        }
    }
    Ok(code)
}
