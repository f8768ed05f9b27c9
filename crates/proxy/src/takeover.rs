//! Answers the preloaded library and the launcher, and holds the pod's address at the ports that
//! they have moved to loopback, for as long as the app listens there.

pub(crate) mod bypass;
pub(crate) mod coverage;
mod files;
mod ports;

use std::{
    collections::BTreeMap,
    io,
    net::{Ipv6Addr, SocketAddr, SocketAddrV4, TcpListener},
    sync::Arc,
    time::Duration,
};

use borough_api::listen;
use borough_config::ports::OF_PROXY;
use borough_takeover::wire::{self, Families, Question};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    sync::Mutex,
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::ports::Ports;
use crate::{Mesh, capture::Capture, inbound::plaintext, kernel::sockets};

/// For this long after the app has closed a port, a TCP probe of it still passes.
const SURVEY_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct Takeover {
    mesh: Arc<Mesh>,
    capture: Arc<Capture>,
    socket: Option<UnixListener>,
    /// Locked for the whole of a change, which waits for sockets to close.
    holds: Mutex<Holds>,
}

type Holds = BTreeMap<SocketAddr, AbortOnDropHandle<()>>;

impl Takeover {
    pub(crate) async fn open(mesh: &Arc<Mesh>, capture: &Arc<Capture>) -> io::Result<Arc<Self>> {
        let config = &mesh.config;
        let socket = config.mode.takes_ports_over().then(|| files::install(config)).transpose()?;
        mesh.ports.state().restore(&config.state_dir)?;
        let takeover =
            Self { mesh: mesh.clone(), capture: capture.clone(), socket, holds: Mutex::default() };
        takeover.survey();
        takeover.align(&mut *takeover.holds.lock().await).await;
        Ok(Arc::new(takeover))
    }

    pub(crate) async fn serve(self: &Arc<Self>) -> ! {
        let answer = async {
            let Some(socket) = &self.socket else { return std::future::pending().await };
            loop {
                match socket.accept().await {
                    Ok((asker, _)) => drop(tokio::spawn(self.clone().converse(asker))),
                    Err(_) => tokio::time::sleep(SURVEY_INTERVAL).await,
                }
            }
        };
        let follow = async {
            loop {
                tokio::time::sleep(SURVEY_INTERVAL).await;
                let mut holds = self.holds.lock().await;
                self.survey();
                if self.mesh.ports.state().forget_closed() {
                    self.publish().ok();
                }
                self.align(&mut holds).await;
                self.capture.close_idle_detours();
            }
        };
        tokio::select! {
            never = answer => never,
            never = follow => never,
        }
    }

    async fn converse(self: Arc<Self>, mut asker: UnixStream) -> io::Result<()> {
        let mut question = [0; wire::QUESTION_BYTES];
        timeout(Duration::from_secs(wire::TIME_LIMIT_SECONDS), asker.read_exact(&mut question))
            .await??;
        let answer =
            self.answer(Question::decode(question).ok_or(io::ErrorKind::InvalidData)?).await;
        asker.write_all(&wire::encode_answer(answer)).await
    }

    async fn answer(&self, question: Question) -> Option<SocketAddrV4> {
        let ports = &self.mesh.ports;
        match question {
            Question::Connect(address) => return self.capture.detour(address),
            Question::Bind(families, port) => return self.take_over(families, port).await,
            Question::Promise(port) => ports.state().promise(port),
            Question::Reclaim(port) if ports.state().is_moved(port) => {
                let mut holds = self.holds.lock().await;
                self.survey();
                ports.state().forget_unless_listening(port);
                self.align(&mut holds).await;
            }
            Question::Reclaim(_) => return None,
            Question::NoFilter => {
                ports.state().trouble =
                    "the kernel or the pod's seccomp profile refuses the launcher's filter".into()
            }
            Question::NoAccess => ports.state().note_no_access(),
        }
        self.publish().ok();
        None
    }

    /// Agrees only once it holds the pod's addresses, so that a refusal leaves the app as it was.
    async fn take_over(&self, families: Families, port: u16) -> Option<SocketAddrV4> {
        let (mut holds, ports) = (self.holds.lock().await, &self.mesh.ports);
        let has_loopback =
            families != Families::V6 || TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).is_ok();
        if OF_PROXY.contains(&port)
            || !has_loopback
            || !self.survey()
            || ports.state().is_private(families, port)
        {
            return None;
        }
        let before = ports.state().note_bind(families, port)?;
        let is_held = !self.align(&mut holds).await.contains(&port);
        if is_held && self.publish().is_ok() {
            return Some(SocketAddrV4::new([127, 0, 0, 1].into(), port));
        }
        ports.state().take_back(port, before);
        self.align(&mut holds).await;
        None
    }

    /// Tells a later proxy, and the listeners for Services.
    fn publish(&self) -> io::Result<()> {
        let stored = self.mesh.ports.state().store(&self.mesh.config.state_dir);
        stored.inspect_err(|error| tracing::error!(%error, "cannot record the app's ports"))?;
        self.mesh.view.load_full().inspect(|view| self.capture.follow(view));
        Ok(())
    }

    /// Says whether the listeners could be listed.
    fn survey(&self) -> bool {
        if !self.mesh.config.owns_network && self.socket.is_none() {
            return false;
        }
        let (listeners, mut state) = (sockets::listeners(), self.mesh.ports.state());
        if let Err(error) = &listeners {
            state.trouble = format!("the proxy cannot list the pod's sockets: {error}");
        }
        state.listeners = listeners.ok();
        state.listeners.is_some()
    }

    /// Returns the ports at which an address of the pod cannot be held.
    async fn align(&self, holds: &mut Holds) -> Vec<u16> {
        let wanted = self.mesh.ports.state().wanted_holds(&Vec::from_iter(self.mesh.pod_ips()));
        for (_, hold) in
            Vec::from_iter(holds.extract_if(.., |address, _| !wanted.contains(address)))
        {
            hold.abort();
            let _ = hold.await;
        }
        let mut refused = Vec::new();
        for address in
            Vec::from_iter(wanted.into_iter().filter(|address| !holds.contains_key(address)))
        {
            let (mesh, port) = (self.mesh.clone(), address.port());
            let destination =
                move |_: &_| Some((mesh.ports.moved_to(port, address.ip())?, port).into());
            match listen::bind(address) {
                Ok(listener) => {
                    let serving = plaintext::serve(listener, self.mesh.clone(), destination);
                    holds.insert(address, AbortOnDropHandle::new(tokio::spawn(serving)));
                }
                // A pod may have no IPv6 at all.
                Err(_) if address.ip() == Ipv6Addr::LOCALHOST => {}
                Err(_) => refused.push(port),
            }
        }
        self.mesh.ports.state().held = holds.keys().copied().collect();
        refused
    }
}
