//! Dials the pod's own app, and tells the launcher who the caller is.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use borough_api::v1::{LocalPod, SeriesKey};
use borough_config::Mode;
use borough_takeover::{callers::Ends, marks};
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};
use tokio::{net::TcpStream, time::timeout};

use crate::{
    Mesh,
    authz::ConnectionAuthorizer,
    observe::Link,
    relay::{Handling, Server, Stream, Wire},
};

/// Shorter than the caller's own limit, so that it hears why.
const CONNECT_TIME_LIMIT: Duration = Duration::from_secs(3);

/// A call for the app.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub(super) caller: IpAddr,
    /// `None` through a tunnel, whose one port all its connections share.
    pub(super) caller_port: Option<u16>,
    /// One of the pod's addresses.
    pub(super) local: SocketAddr,
    /// The app listens on 127.0.0.1, and the pod lets the mesh in there.
    pub(super) is_for_loopback: bool,
}

/// A connection to the app, which is in the launcher's table for as long as it lasts.
struct Listed {
    wire: Box<dyn Wire>,
    _entry: Entry,
}

struct Entry {
    mesh: Arc<Mesh>,
    source_port: u16,
    ends: Ends,
}

pub(super) fn handling(port: u16, pod: &LocalPod) -> Handling {
    if pod.opaque_ports.contains(&port.into()) { Handling::Opaque } else { Handling::ToApp }
}

/// The server for a call from outside the pod. Its link is tentative.
pub(super) async fn receive(
    mesh: &Arc<Mesh>,
    call: Call,
    guard: Arc<ConnectionAuthorizer>,
    key: SeriesKey,
    handling: Handling,
) -> io::Result<Server> {
    let handling = if guard.must_see_requests() { Handling::ToApp } else { handling };
    let server = if guard.is_denied() {
        Server::absent(mesh.observer.unconnected(key), handling)
    } else {
        connect(mesh, call, || mesh.observer.tentative(key), handling).await?
    };
    Ok(server.guarded_by(guard))
}

pub(super) async fn connect(
    mesh: &Arc<Mesh>,
    call: Call,
    link: impl FnOnce() -> Link,
    handling: Handling,
) -> io::Result<Server> {
    let taken_over = mesh.ports.taken_over(call.local);
    let app = SocketAddr::new(app_ip(mesh, call, taken_over), call.local.port());
    let socket = socket_for(mesh, app)?;
    // Only a socket that is tied as well reaches a listener that is tied to the loopback device.
    #[cfg(target_os = "linux")]
    if taken_over.is_some_and(|ip| !ip.is_loopback()) {
        marks::tie_to_loopback(&socket)?;
    }
    match socket.connect(&app.into()) {
        Err(error) if error.raw_os_error() == Some(Errno::INPROGRESS.raw_os_error()) => {}
        begun => begun?,
    }
    let stream = TcpStream::from_std(socket.into())?;
    // The app may accept at any moment now, so this comes before any wait.
    let is_launched = taken_over.is_some() || call.is_for_loopback;
    let entry =
        if is_launched { Entry::put(mesh, call, stream.local_addr()?.port())? } else { None };
    timeout(CONNECT_TIME_LIMIT, stream.writable()).await??;
    if let Some(error) = stream.take_error()? {
        return Err(error);
    }
    let server = Server::plain(stream, link(), handling);
    Ok(match entry {
        Some(_entry) => Server { wire: Box::new(Listed { wire: server.wire, _entry }), ..server },
        None => server,
    })
}

fn app_ip(mesh: &Mesh, call: Call, taken_over: Option<IpAddr>) -> IpAddr {
    match taken_over {
        // A listener that is tied to the loopback device takes the pod's address over IPv4 only.
        Some(ip) if ip.is_unspecified() && call.local.is_ipv6() => {
            mesh.pod_ips().find(IpAddr::is_ipv4).unwrap_or(marks::PROXY_SOURCE.into())
        }
        Some(ip) if !ip.is_unspecified() => ip,
        None if call.is_for_loopback => Ipv4Addr::LOCALHOST.into(),
        _ => call.local.ip(),
    }
}

/// Its source is what an app outside the launcher sees. That is never 127.0.0.1 or ::1, which apps
/// such as Postgres trust with no password, and no other loopback address if the pod has a choice.
fn socket_for(mesh: &Mesh, app: SocketAddr) -> io::Result<Socket> {
    let config = &mesh.config;
    let source = if config.mode == Mode::Nftables && config.owns_network {
        Some(marks::unknown_caller(app.is_ipv4()))
    } else if app.ip().is_loopback() {
        let own = mesh.pod_ips().find(|ip| ip.is_ipv4() == app.is_ipv4());
        let source = own.or(app.is_ipv4().then_some(marks::PROXY_SOURCE.into()));
        Some(source.ok_or_else(|| {
            io::Error::other("the app listens on IPv6 only, and the pod has no such address")
        })?)
    } else {
        None
    };
    let socket = Socket::new(Domain::for_address(app), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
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

impl Entry {
    /// `None` in a pod with no launcher.
    fn put(mesh: &Arc<Mesh>, call: Call, source_port: u16) -> io::Result<Option<Self>> {
        let Some(table) = mesh.callers.get() else { return Ok(None) };
        let caller = SocketAddr::new(call.caller, call.caller_port.unwrap_or(source_port));
        let ends = Ends { caller, local: call.local };
        table.put(source_port, ends)?;
        Ok(Some(Self { mesh: mesh.clone(), source_port, ends }))
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if let Some(table) = self.mesh.callers.get() {
            let _ = table.remove(self.source_port, self.ends);
        }
    }
}

impl Wire for Listed {
    fn stream(&mut self) -> &mut dyn Stream {
        self.wire.stream()
    }

    fn finish(self: Box<Self>) {
        self.wire.finish();
    }
}
