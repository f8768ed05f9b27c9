//! Dials the pod's own app.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use borough_api::v1::{LocalPod, SeriesKey};
use tokio::{
    net::{TcpSocket, TcpStream},
    time::timeout,
};

use crate::{
    Mesh,
    guard::Guard,
    relay::{Handling, Server},
};

/// Shorter than the caller's own limit, so that it hears why.
const CONNECT_TIME_LIMIT: Duration = Duration::from_secs(3);
/// Stands for a pod that has no IPv4 address, to an app that was moved to 127.0.0.1.
const STAND_IN: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 6);

pub(super) fn handling(port: u16, pod: &LocalPod) -> Handling {
    if pod.opaque_ports.contains(&port.into()) { Handling::Opaque } else { Handling::ToApp }
}

/// The server for a call from outside the pod. Its link is tentative.
pub(super) async fn receive(
    mesh: &Mesh,
    app: SocketAddr,
    guard: Arc<Guard>,
    key: SeriesKey,
    handling: Handling,
) -> io::Result<Server> {
    let handling = if guard.must_see_requests() { Handling::ToApp } else { handling };
    let server = match guard.is_shut() {
        true => Server::absent(mesh.observer.unconnected(key), handling),
        false => Server::plain(connect(mesh, app).await?, mesh.observer.tentative(key), handling),
    };
    Ok(server.guarded_by(guard))
}

/// Never from 127.0.0.1 or ::1, which apps such as Postgres trust with no password.
pub(super) async fn connect(mesh: &Mesh, app: SocketAddr) -> io::Result<TcpStream> {
    let source = mesh
        .pod_ips()
        .find(|ip| ip.is_ipv4() == app.is_ipv4())
        .or(app.is_ipv4().then_some(IpAddr::V4(STAND_IN)));
    let source = source.ok_or_else(|| {
        io::Error::other("the app listens on IPv6 only, and the pod has no such address")
    })?;
    let socket = if app.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // Otherwise the kernel picks that source itself.
    if app.ip().is_loopback() {
        // A port that is chosen at the bind is lost for a minute, which would use them all up.
        #[cfg(target_os = "linux")]
        nix::sys::socket::setsockopt(
            &socket,
            nix::sys::socket::sockopt::IpBindAddressNoPort,
            &true,
        )?;
        socket.bind((source, 0).into())?;
    }
    socket.set_nodelay(true)?;
    timeout(CONNECT_TIME_LIMIT, socket.connect(app)).await?
}
