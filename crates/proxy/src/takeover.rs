//! The proxy's side of the launcher: it answers the launcher's questions, and holds the pod's addresses
//! at each port that the launcher has closed to the network, for as long as the app listens there.

pub(crate) mod bypass;
pub(crate) mod coverage;
mod dials;
pub(crate) mod files;
mod holds;
mod launchers;
mod ports;
pub(crate) mod readiness;

use std::{io, sync::Arc, time::Duration};

use borough_takeover::channel::{self, Answer, Question};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::Mutex,
    time::timeout,
};

use self::holds::Holds;
pub(crate) use self::ports::Ports;
use crate::{Mesh, capture::Capture, kernel::sockets};

/// The launcher says when a listener opens or closes, unless it has died or there is none.
const SURVEY_INTERVAL: Duration = Duration::from_millis(500);
/// For the launcher's next message.
const TIME_LIMIT: Duration = Duration::from_secs(10);

pub(crate) struct Takeover {
    mesh: Arc<Mesh>,
    capture: Arc<Capture>,
    socket: Option<UnixListener>,
    /// Locked for the whole of a change, which waits for sockets to close.
    holds: Mutex<Holds>,
}

impl Takeover {
    pub(crate) async fn open(mesh: &Arc<Mesh>, capture: &Arc<Capture>) -> io::Result<Arc<Self>> {
        let config = &mesh.config;
        let mut socket = None;
        if config.mode.takes_ports_over() {
            let (listener, callers) = files::install(config)?;
            socket = Some(listener);
            mesh.callers.get_or_init(|| callers);
        }
        mesh.ports.state().launchers = launchers::Launchers::restore(config);
        let takeover =
            Self { mesh: mesh.clone(), capture: capture.clone(), socket, holds: Mutex::default() };
        takeover.survey().await;
        Ok(Arc::new(takeover))
    }

    pub(crate) async fn serve(self: &Arc<Self>) -> ! {
        let answer = async {
            let Some(socket) = &self.socket else { return std::future::pending().await };
            loop {
                match socket.accept().await {
                    Ok((launcher, _)) => drop(tokio::spawn(self.clone().converse(launcher))),
                    Err(_) => tokio::time::sleep(SURVEY_INTERVAL).await,
                }
            }
        };
        let follow = async {
            loop {
                tokio::time::sleep(SURVEY_INTERVAL).await;
                self.survey().await;
            }
        };
        tokio::select! {
            never = answer => never,
            never = follow => never,
        }
    }

    async fn converse(self: Arc<Self>, mut launcher: UnixStream) -> io::Result<()> {
        let mut line = Vec::new();
        let mut reader =
            BufReader::with_capacity(128, (&mut launcher).take(channel::MAX_MESSAGE_BYTES));
        timeout(TIME_LIMIT, reader.read_until(b'\n', &mut line)).await??;
        match serde_json::from_slice(&line)? {
            Question::Launched { container, trouble } => {
                self.mesh.ports.state().launchers.note(&container, trouble);
                self.follow_view();
            }
            Question::ListenersChanged => self.survey().await,
            Question::Release(port) => {
                self.mesh.ports.state().release(port);
                self.survey().await;
                self.capture.close_listeners_at(port).await;
            }
            Question::Dial(address) => {
                return dials::dial(launcher, address, &self.mesh, &self.capture).await;
            }
            Question::HandOver => return dials::take(launcher, &self.mesh, &self.capture).await,
        }
        say(&mut launcher, Answer::Done).await
    }

    /// Lists the pod's listeners, and brings the proxy's own in line with them.
    async fn survey(&self) {
        if !self.mesh.config.owns_network && self.socket.is_none() {
            return;
        }
        let mut holds = self.holds.lock().await;
        let is_news = self.mesh.ports.state().update(sockets::listeners());
        if self.mesh.config.owns_network {
            holds.align(&self.mesh).await;
        }
        if is_news {
            self.follow_view();
        }
    }

    /// Which ports the proxy may use for stand-in addresses depends on the app's.
    fn follow_view(&self) {
        if let Some(view) = self.mesh.view.load_full() {
            self.capture.follow(&view);
        }
    }
}

async fn say(launcher: &mut UnixStream, answer: Answer) -> io::Result<()> {
    launcher.write_all(&channel::encode(&answer)?).await
}
