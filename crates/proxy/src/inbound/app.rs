//! Dials the pod's own app.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use borough_api::v1::LocalPod;
use tokio::{
    net::{TcpSocket, TcpStream},
    time::timeout,
};

use crate::{Mesh, relay::Handling};

/// Shorter than the caller's own limit, so that it hears why.
const CONNECT_TIME_LIMIT: Duration = Duration::from_secs(3);
/// Stands for a pod that has no IPv4 address, to an app that was moved to 127.0.0.1.
const STAND_IN: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 6);

pub(super) fn handling(port: u16, pod: &LocalPod) -> Handling {
    if pod.opaque_ports.contains(&port.into()) { Handling::Opaque } else { Handling::ToApp }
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
    // Otherwise the kernel picks that source itself, and a bind would use up ports sooner.
    if app.ip().is_loopback() {
        socket.set_reuseaddr(true)?;
        socket.bind((source, 0).into())?;
    }
    socket.set_nodelay(true)?;
    timeout(CONNECT_TIME_LIMIT, socket.connect(app)).await?
}
