//! What the plane and the proxy need as long-running processes: a log, and a signal to stop on.

use std::io;

use borough_config::pod::LOG_VARIABLE;
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::{filter::Targets, prelude::*};

#[derive(Debug, clap::Args)]
pub struct Log {
    /// error, warn, info, debug or trace
    #[arg(long, env = LOG_VARIABLE, default_value = "info")]
    pub log_level: Level,
}

impl Log {
    /// Only Borough's own lines are kept: at their finer levels, libraries print headers and tokens.
    pub fn start(&self) {
        let ours = Targets::new().with_target("borough", self.log_level);
        tracing_subscriber::registry()
            .with(tracing_subscriber::fmt::layer().with_writer(io::stderr))
            .with(ours)
            .init();
    }
}

/// Completes at SIGTERM or SIGINT. As a container's first process, one that ignores them is not ended.
pub fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
