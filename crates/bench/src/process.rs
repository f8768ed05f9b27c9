//! Other programs, and what they take.

use std::{
    fs::{self, File},
    path::Path,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use tokio::io::AsyncWriteExt;

pub const CLIENT_CORE: &str = "0";
pub const SERVER_CORE: &str = "1";
const PATIENCE: Duration = Duration::from_secs(120);

/// A server, which ends when this is dropped.
pub struct Daemon(Child);

impl Daemon {
    pub fn start(mut command: Command, log: &Path) -> Result<Self> {
        let log = File::create(log)?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        Ok(Self(command.spawn().with_context(|| format!("cannot start {command:?}"))?))
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    /// In MiB: `VmRSS` for what is resident, or `VmHWM` for its peak.
    pub fn memory(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id()))?;
        let line = status.lines().find_map(|line| line.strip_prefix(field));
        let kib =
            line.and_then(|line| line.split_whitespace().nth(1)).context("a server has ended")?;
        Ok(kib.parse::<f64>()? / 1024.0)
    }

    /// Of all its threads, in the kernel too.
    pub fn cpu_time(&self) -> Result<Duration> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.id()))?;
        let times = threads.map(|thread| {
            let figures = fs::read_to_string(thread?.path().join("schedstat"))?;
            Ok(Duration::from_nanos(figures.split(' ').next().unwrap_or_default().parse()?))
        });
        times.sum()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The words are split at spaces.
pub fn command(words: &str) -> Command {
    let mut words = words.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}

pub async fn output(command: Command) -> Result<String> {
    filter(command, "").await
}

/// What `command` prints when it is given `input`. It must succeed, and in good time.
pub async fn filter(command: Command, input: &str) -> Result<String> {
    let name = format!("{command:?}");
    let mut command = tokio::process::Command::from(command);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().with_context(|| format!("cannot start {name}"))?;
    let mut stdin = child.stdin.take().context("it has no standard input")?;
    let feed = async move { stdin.write_all(input.as_bytes()).await };
    let finished = async { tokio::join!(child.wait_with_output(), feed).0 };
    let output = tokio::time::timeout(PATIENCE, finished)
        .await
        .with_context(|| format!("{name} hangs"))??;
    let [out, errors] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    ensure!(output.status.success(), "{name} failed: {errors}{out}");
    Ok(out.into_owned())
}

pub async fn eventually<T>(what: &str, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt().await {
            Ok(value) => return Ok(value),
            Err(error) if started.elapsed() > PATIENCE => {
                bail!("waited in vain for {what}: {error:#}")
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

/// Until the machine is nine tenths idle, so that what came before is no part of a figure.
pub async fn await_quiet() -> Result<()> {
    let idle_seconds = || {
        let uptime = fs::read_to_string("/proc/uptime")?;
        anyhow::Ok(uptime.split_whitespace().nth(1).unwrap_or_default().parse::<f64>()?)
    };
    let cores = std::thread::available_parallelism()?.get();
    let time = Duration::from_millis(300);
    eventually("a quiet machine", async || {
        let before = idle_seconds()?;
        tokio::time::sleep(time).await;
        let idle = (idle_seconds()? - before) / time.as_secs_f64() / cores as f64;
        ensure!(idle > 0.9, "it is {:.0}% idle", 100.0 * idle);
        Ok(())
    })
    .await
}
