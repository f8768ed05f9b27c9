//! Runs programs, none of which can hang a test or outlive it.

use std::{
    ffi::OsStr,
    fmt, fs,
    process::{self, Child, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::wait::KUBELET_PATIENCE;

/// Longer than any wait that a command is asked to do itself.
const TIME_LIMIT: Duration = KUBELET_PATIENCE.saturating_add(Duration::from_secs(30));

#[must_use]
pub struct Command {
    inner: process::Command,
    input: Option<NamedTempFile>,
}

/// Its output goes to files, so it never blocks and can be read at any time.
pub struct Running {
    line: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Command {
    pub fn new(program: &str) -> Self {
        let mut inner = process::Command::new(program);
        // In a pod, clients could prefer its account to the kubeconfig.
        inner.env_remove("KUBERNETES_SERVICE_HOST").stdin(Stdio::null());
        // kubectl and the other Go programs end so soon that collecting garbage is a third of their work.
        inner.envs([("GOGC", "off"), ("GOMEMLIMIT", "256MiB"), ("GOMAXPROCS", "1")]);
        Self { inner, input: None }
    }

    /// Adds each word as an argument.
    pub fn words(mut self, words: &str) -> Self {
        self.inner.args(words.split_whitespace());
        self
    }

    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.inner.arg(arg);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.inner.env(name, value);
        self
    }

    pub fn input(self, text: impl ToString) -> Self {
        Self { input: Some(file_with(&text.to_string())), ..self }
    }

    /// Standard output, of a command that must succeed.
    #[track_caller]
    pub fn succeeds(self) -> String {
        self.spawn().succeeds()
    }

    /// The end of a command that must fail.
    #[track_caller]
    pub fn fails(self) -> Running {
        let mut running = self.spawn();
        assert!(!running.wait().success(), "this should have failed: {running}");
        running
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.succeeds()).unwrap()
    }

    /// Standard output, of a command that may fail for now.
    pub fn attempt(self) -> Result<String> {
        let mut running = self.spawn();
        ensure!(running.wait().success(), "{running}");
        Ok(running.stdout())
    }

    pub fn spawn(mut self) -> Running {
        let (stdout, stderr) = (file_with(""), file_with(""));
        self.inner.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        if let Some(input) = &self.input {
            self.inner.stdin(input.reopen().unwrap());
        }
        Running { line: self.line(), child: self.start(), stdout, stderr }
    }

    /// For a conversation. The caller must end the child.
    pub fn spawn_piped(mut self) -> Child {
        self.inner.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        self.start()
    }

    fn start(&mut self) -> Child {
        self.inner.spawn().unwrap_or_else(|error| panic!("cannot run `{}`: {error}", self.line()))
    }

    /// Without the environment, which may hold a token.
    fn line(&self) -> String {
        let words = [self.inner.get_program()].into_iter().chain(self.inner.get_args());
        words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
    }
}

impl Running {
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into_owned()
    }

    /// The values that it has printed whole so far.
    pub fn json_stream(&self) -> Vec<Value> {
        let text = self.stdout();
        serde_json::Deserializer::from_str(&text).into_iter().map_while(Result::ok).collect()
    }

    /// Lets it finish its output, which dropping it does not.
    pub fn terminate(&mut self) -> ExitStatus {
        Command::new("kill").arg(self.child.id().to_string()).succeeds();
        self.wait()
    }

    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    #[track_caller]
    pub fn succeeds(&mut self) -> String {
        assert!(self.wait().success(), "this failed: {self}");
        self.stdout()
    }

    #[track_caller]
    pub fn assert_says(&self, text: &str) {
        assert!(self.stderr().contains(text), "expected {text:?} from {self}");
    }

    pub fn wait(&mut self) -> ExitStatus {
        let deadline = Instant::now() + TIME_LIMIT;
        loop {
            if let Some(status) = self.status() {
                return status;
            }
            assert!(Instant::now() < deadline, "this did not end: {self}");
            thread::sleep(Duration::from_millis(10));
        }
    }
}

impl fmt::Display for Running {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`\nstdout: {}\nstderr: {}", self.line, self.stdout(), self.stderr())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn file_with(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    file
}
