//! Turns Ctrl-C into a request, so that there is time to take the cluster down.

use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use signal_hook::consts;

use crate::process;

const SIGNALS: &[i32] = &[
    consts::SIGINT,
    consts::SIGTERM,
    #[cfg(unix)]
    consts::SIGHUP,
];

/// Whether this process was asked to end.
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// From now on, the usual signals no longer end this process.
    pub fn catch() -> Result<Self> {
        let raised = Arc::default();
        for &signal in SIGNALS {
            signal_hook::flag::register(signal, Arc::clone(&raised))
                .with_context(|| format!("cannot catch signal {signal}"))?;
        }
        Ok(Self(raised))
    }

    pub fn is_raised(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    /// Runs `command`, and ends it on a signal, which may have come to this process alone.
    pub fn supervise(&self, command: &mut Command) -> Result<ExitStatus> {
        let mut child = command.spawn().with_context(|| process::not_started(command))?;
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status);
            }
            if self.is_raised() {
                child.kill()?;
            }
            thread::sleep(Duration::from_millis(50));
        }
    }
}
