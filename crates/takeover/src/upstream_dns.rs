//! Passes a lookup on to one of the cluster's name servers, for the proxy and for the launcher.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
};

/// Returns the socket on which the answer will come. Each query has a port of its own, so that answers
/// cannot be mixed up. It does not block, since a new socket's buffer is empty.
pub fn send(upstream: SocketAddr, query: &[u8]) -> io::Result<UdpSocket> {
    let any: IpAddr = match upstream {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(upstream)?;
    socket.send(query)?;
    Ok(socket)
}
