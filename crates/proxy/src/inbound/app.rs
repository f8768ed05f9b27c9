//! Dials the pod's own app, and says who the caller is: to the launcher, and to an app that asks.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::{Arc, OnceLock},
    time::Duration,
};

use borough_config::Mode;
use borough_pki::SpiffeId;
use borough_takeover::{
    callers::{AppDial, CallerTable, Ends},
    marks,
};
use parking_lot::Mutex;
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};
use tokio::{io::AsyncWriteExt, net::TcpStream, time::timeout};

use super::{https_probes, proxy_protocol};
use crate::{
    config::Config, io::tune_for_pod, metrics::ConnectionMetrics, ports::Ports, upstream::Upstream,
};

/// Shorter than the calling proxy's own limit, so that it hears why the dial failed.
const CONNECT_TIME_LIMIT: Duration = Duration::from_secs(3);

pub(crate) struct App {
    config: Arc<Config>,
    ports: Arc<Ports>,
    /// Set in a pod with a launcher. Locked, since a removal reads its slot and then writes it.
    callers: OnceLock<Arc<Mutex<CallerTable>>>,
}

/// A call for the app.
#[derive(Clone, Copy)]
pub(super) struct AppCall {
    pub(super) caller: IpAddr,
    /// `None` through a tunnel, whose one port all its connections share.
    pub(super) caller_port: Option<u16>,
    /// One of the pod's addresses.
    pub(super) local: SocketAddr,
    /// The app listens on 127.0.0.1, and the pod lets the mesh in there.
    pub(super) is_for_loopback: bool,
    /// The proxy speaks TLS to the app, in the place of the kubelet.
    pub(super) is_https_probe: bool,
    /// The port asks for a header of the PROXY protocol.
    pub(super) wants_proxy_header: bool,
}

impl AppCall {
    /// The caller as the app is shown it. One that has no port borrows that of the proxy's own dial.
    fn caller_address(&self, dial_port: u16) -> SocketAddr {
        SocketAddr::new(self.caller, self.caller_port.unwrap_or(dial_port))
    }
}

/// Keeps a connection in the launcher's table for as long as it lasts.
struct Entry {
    table: Arc<Mutex<CallerTable>>,
    dial: AppDial,
    ends: Ends,
}

impl App {
    pub(crate) fn new(config: Arc<Config>, ports: Arc<Ports>) -> Self {
        Self { config, ports, callers: OnceLock::new() }
    }

    /// From now on the launcher can look up who is calling.
    pub(crate) fn list_callers_in(&self, table: CallerTable) {
        self.callers.get_or_init(|| Arc::new(Mutex::new(table)));
    }

    pub(super) fn listens_at(&self, address: SocketAddr) -> bool {
        self.ports.is_served(address)
    }

    /// `id` is set for a caller under mutual TLS.
    pub(super) async fn connect(
        &self,
        call: AppCall,
        id: Option<&SpiffeId>,
        metrics: impl FnOnce() -> ConnectionMetrics,
    ) -> io::Result<Upstream> {
        let taken_over = self.ports.taken_over(call.local);
        let app = SocketAddr::new(self.app_ip(call, taken_over), call.local.port());
        let socket = self.socket_for(app)?;
        // Only a socket that is tied as well reaches a listener that is tied to the loopback device.
        #[cfg(target_os = "linux")]
        if taken_over.is_some_and(|ip| !ip.is_loopback()) {
            marks::tie_to_loopback(&socket)?;
        }
        match socket.connect(&app.into()) {
            Err(error) if error.raw_os_error() == Some(Errno::INPROGRESS.raw_os_error()) => {}
            begun => begun?,
        }
        let mut stream = TcpStream::from_std(socket.into())?;
        // The app may accept at any moment now, so this comes before any wait.
        let is_launched = taken_over.is_some() || call.is_for_loopback;
        let entry = if is_launched {
            self.list(call, AppDial { source_port: stream.local_addr()?.port(), app })?
        } else {
            None
        };
        timeout(CONNECT_TIME_LIMIT, stream.writable()).await??;
        if let Some(error) = stream.take_error()? {
            return Err(error);
        }
        tune_for_pod(&stream);
        if call.wants_proxy_header {
            let caller = call.caller_address(stream.local_addr()?.port());
            stream.write_all(&proxy_protocol::header(caller, call.local, id)?).await?;
        }
        let upstream = if call.is_https_probe {
            Upstream::over(Box::pin(https_probes::connect(stream)).await?, metrics())
        } else {
            Upstream::plain(stream, metrics())
        };
        Ok(match entry {
            Some(entry) => upstream.holding(entry),
            None => upstream,
        })
    }

    fn app_ip(&self, call: AppCall, taken_over: Option<IpAddr>) -> IpAddr {
        match taken_over {
            // A listener that is tied to the loopback device takes the pod's address over IPv4 only.
            Some(ip) if ip.is_unspecified() && call.local.is_ipv6() => {
                self.config.pod_ips().find(IpAddr::is_ipv4).unwrap_or(marks::PROXY_SOURCE.into())
            }
            Some(ip) if !ip.is_unspecified() => ip,
            None if call.is_for_loopback => Ipv4Addr::LOCALHOST.into(),
            _ => call.local.ip(),
        }
    }

    /// The socket's source is what an app outside the launcher sees. It is never 127.0.0.1 or ::1, which
    /// apps such as Postgres trust with no password, and no other loopback address if there is a choice.
    fn socket_for(&self, app: SocketAddr) -> io::Result<Socket> {
        let config = &self.config;
        let source = if config.mode == Mode::Nftables && config.owns_network {
            Some(marks::unknown_caller(app.is_ipv4()))
        } else if app.ip().is_loopback() {
            let own = self.config.pod_ips().find(|ip| ip.is_ipv4() == app.is_ipv4());
            let source = own.or(app.is_ipv4().then_some(marks::PROXY_SOURCE.into()));
            Some(source.ok_or_else(|| {
                io::Error::other("the app listens on IPv6 only, and the pod has no such address")
            })?)
        } else {
            None
        };
        let socket = nonblocking_socket(Domain::for_address(app))?;
        socket.set_tcp_nodelay(true)?;
        if let Some(source) = source {
            // A port that is chosen at the bind is lost for a minute, which would use them all up.
            #[cfg(target_os = "linux")]
            nix::sys::socket::setsockopt(
                &socket,
                nix::sys::socket::sockopt::IpBindAddressNoPort,
                &true,
            )?;
            socket.bind(&SocketAddr::new(source, 0).into())?;
        }
        Ok(socket)
    }

    /// `None` in a pod with no launcher.
    fn list(&self, call: AppCall, dial: AppDial) -> io::Result<Option<Entry>> {
        let Some(table) = self.callers.get() else { return Ok(None) };
        let ends = Ends { caller: call.caller_address(dial.source_port), local: call.local };
        table.lock().put(dial, ends)?;
        Ok(Some(Entry { table: table.clone(), dial, ends }))
    }
}

#[cfg(target_os = "linux")]
fn nonblocking_socket(domain: Domain) -> io::Result<Socket> {
    Socket::new(domain, Type::STREAM.nonblocking(), None)
}

#[cfg(not(target_os = "linux"))]
fn nonblocking_socket(domain: Domain) -> io::Result<Socket> {
    let socket = Socket::new(domain, Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

impl Drop for Entry {
    fn drop(&mut self) {
        let _ = self.table.lock().remove(self.dial, self.ends);
    }
}
