//! What Borough's long-running programs share: a log, a signal to stop on, and a trim of the heap.

mod heap;

use std::io;

use borough_config::{AUDIT_TARGET, pod::LOG_VARIABLE};
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    fmt,
    prelude::*,
};

pub use self::heap::trim_heap;

#[derive(Debug, clap::Args)]
pub struct Log {
    /// error, warn, info, debug or trace
    #[arg(long, env = LOG_VARIABLE, default_value = "info")]
    pub log_level: Level,
}

impl Log {
    /// Only Borough's own lines are kept: at their finer levels, libraries print headers and tokens.
    /// The audit trail goes to standard output as JSON, whatever the level.
    pub fn start(&self) {
        let ours = Targets::new()
            .with_target("borough", self.log_level)
            .with_target(AUDIT_TARGET, LevelFilter::OFF);
        let audit = fmt::layer().json().flatten_event(true).with_level(false).with_target(false);
        tracing_subscriber::registry()
            .with(fmt::layer().with_writer(io::stderr).with_filter(ours))
            .with(audit.with_filter(Targets::new().with_target(AUDIT_TARGET, Level::INFO)))
            .init();
    }
}

/// Completes at SIGTERM or SIGINT. The kernel does not end a container's first process for a signal
/// that it has no handler for, so each program must wait for these.
pub fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
