//! The proxy's side of the launcher: it answers the launcher's questions, and holds the pod's addresses
//! at each port that the launcher has closed to the network, for as long as the app listens there.

pub(crate) mod bypass;
pub(crate) mod dials;
mod holds;

use std::{io, sync::Arc, time::Duration};

use borough_takeover::channel::{self, Answer, Question};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::Mutex,
    time::timeout,
};

use self::holds::Holds;
use crate::{
    capture::Capture,
    config::Config,
    files,
    inbound::Inbound,
    kernel::sockets,
    outbound::Outbound,
    ports::{Launchers, Ports},
    view::SharedView,
};

/// The launcher says when a listener opens or closes, unless it has died or there is none.
const SURVEY_INTERVAL: Duration = Duration::from_millis(500);
/// For the launcher's next message.
const TIME_LIMIT: Duration = Duration::from_secs(10);

pub(crate) struct Takeover {
    config: Arc<Config>,
    view: SharedView,
    ports: Arc<Ports>,
    capture: Arc<Capture>,
    inbound: Arc<Inbound>,
    outbound: Arc<Outbound>,
    socket: Option<UnixListener>,
    /// Locked for the whole of a change, which waits for sockets to close.
    holds: Mutex<Holds>,
}

impl Takeover {
    pub(crate) async fn open(
        config: &Arc<Config>,
        view: &SharedView,
        ports: &Arc<Ports>,
        capture: &Arc<Capture>,
        inbound: &Arc<Inbound>,
        outbound: &Arc<Outbound>,
    ) -> io::Result<Arc<Self>> {
        let mut socket = None;
        if config.mode.takes_ports_over() {
            let (listener, callers) = files::install(config)?;
            socket = Some(listener);
            inbound.app.list_callers_in(callers);
        }
        ports.state().launchers = Launchers::restore(config);
        let takeover = Self {
            config: config.clone(),
            view: view.clone(),
            ports: ports.clone(),
            inbound: inbound.clone(),
            outbound: outbound.clone(),
            capture: capture.clone(),
            socket,
            holds: Mutex::default(),
        };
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
        match hear(&mut launcher).await? {
            Question::Launched { container, trouble } => {
                self.ports.state().launchers.note(&container, trouble);
                self.follow_view();
            }
            Question::ListenersChanged => self.survey().await,
            Question::Release(port) => {
                self.ports.state().release(port);
                self.survey().await;
                self.capture.close_listeners_at(port).await;
            }
            Question::Dial(address) => return dials::dial(launcher, address, None, &self).await,
            Question::DialFrom { cookie, address } => {
                return dials::dial(launcher, address, Some(cookie), &self).await;
            }
            Question::HandOver => return dials::take(launcher, &self).await,
        }
        say(&mut launcher, Answer::Done).await
    }

    /// Lists the pod's listeners, and brings the proxy's own in line with them.
    async fn survey(&self) {
        if !self.config.owns_network && self.socket.is_none() {
            return;
        }
        let mut holds = self.holds.lock().await;
        let is_news = self.ports.state().update(sockets::listeners());
        if self.config.owns_network {
            holds.align(&self.ports, &self.inbound).await;
        }
        if is_news {
            self.follow_view();
        }
    }

    /// Which ports the proxy may use for stand-in addresses depends on the app's.
    fn follow_view(&self) {
        if let Some(view) = self.view.load_full() {
            self.capture.follow(&view);
        }
    }
}

pub(crate) async fn hear(launcher: &mut UnixStream) -> io::Result<Question> {
    let mut line = Vec::new();
    let mut reader = BufReader::with_capacity(128, launcher.take(channel::MAX_MESSAGE_BYTES));
    timeout(TIME_LIMIT, reader.read_until(b'\n', &mut line)).await??;
    Ok(serde_json::from_slice(&line)?)
}

pub(crate) async fn say(launcher: &mut UnixStream, answer: Answer) -> io::Result<()> {
    launcher.write_all(&channel::encode(&answer)?).await
}
