//! A plane or a proxy on a runtime of its own, so that it can be killed as a process can.

use std::{net::SocketAddr, thread};

use anyhow::{Context, Result, anyhow, ensure};
use tokio::{net::TcpStream, sync::oneshot};

use super::eventually;
use crate::app;

/// Dropping it kills it: every socket closes, and nothing drains.
pub struct Process {
    name: String,
    stop: Option<oneshot::Sender<()>>,
    kill: Option<oneshot::Sender<()>>,
    ended: oneshot::Receiver<Result<()>>,
    thread: Option<thread::JoinHandle<()>>,
}

impl Process {
    /// `main` gets what fires when it is asked to stop.
    pub(super) fn spawn(
        name: &str,
        main: impl AsyncFnOnce(oneshot::Receiver<()>) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        Self::spawn_on(
            tokio::runtime::Builder::new_current_thread().enable_all().build()?,
            name,
            main,
        )
    }

    pub(super) fn spawn_on(
        runtime: tokio::runtime::Runtime,
        name: &str,
        main: impl AsyncFnOnce(oneshot::Receiver<()>) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (stop, stopped) = oneshot::channel();
        let (kill, killed) = oneshot::channel();
        let (end, ended) = oneshot::channel();
        let thread = thread::Builder::new().name(name.to_owned()).spawn(move || {
            let outcome = runtime.block_on(async {
                tokio::select! {
                    outcome = main(stopped) => outcome,
                    _ = killed => Ok(()),
                }
            });
            drop(runtime);
            let _ = end.send(outcome);
        })?;
        Ok(Self {
            name: name.to_owned(),
            stop: Some(stop),
            kill: Some(kill),
            ended,
            thread: Some(thread),
        })
    }

    pub async fn wait_until_ready(&mut self, health: SocketAddr) -> Result<()> {
        let ready = eventually(async || {
            ensure!(
                app::get(TcpStream::connect(health).await?, "localhost", "/ready").await? == 200,
                "it is not ready"
            );
            Ok(())
        });
        let outcome = tokio::select! {
            ready = ready => ready,
            ended = &mut self.ended => ended?.and(Err(anyhow!("it ended"))),
        };
        outcome.with_context(|| format!("{} did not start", self.name))
    }

    /// Stops the process as SIGTERM would.
    pub async fn stop(mut self) -> Result<()> {
        drop(self.stop.take());
        (&mut self.ended).await?
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        drop(self.kill.take());
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
