//! The name server's UDP socket.

use std::{io, net::SocketAddr};

use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;

use crate::capture::Asker;

/// A launcher has the same address, and answers there while the proxy is away. The kernel prefers this
/// socket, because it is tied to a device.
pub(super) fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    socket.set_nonblocking(true)?;
    socket.set_reuse_address(true)?;
    #[cfg(target_os = "linux")]
    {
        use nix::sys::socket::{setsockopt, sockopt::Ipv4RecvTtl};
        // A kernel that refuses this is too old for the launcher.
        let _ = borough_takeover::marks::tie_to_loopback(&socket);
        let _ = setsockopt(&socket, Ipv4RecvTtl, &true);
    }
    socket.bind(&address.into())?;
    UdpSocket::from_std(socket.into())
}

#[cfg(target_os = "linux")]
pub(super) async fn receive(
    socket: &UdpSocket,
    buffer: &mut [u8],
) -> io::Result<(usize, SocketAddr, Asker)> {
    use std::{io::IoSliceMut, os::fd::AsRawFd};

    use borough_takeover::marks::LAUNCHED_TTL;
    use nix::sys::socket::{ControlMessageOwned::Ipv4Ttl, MsgFlags, SockaddrIn, recvmsg};

    let receive = || {
        let mut control = nix::cmsg_space!(i32);
        let mut buffers = [IoSliceMut::new(buffer)];
        let descriptor = socket.as_raw_fd();
        let message =
            recvmsg::<SockaddrIn>(descriptor, &mut buffers, Some(&mut control), MsgFlags::empty())?;
        let client = message.address.ok_or(io::ErrorKind::InvalidData)?;
        let is_launched = message.cmsgs()?.any(|control| control == Ipv4Ttl(LAUNCHED_TTL as i32));
        let asker = if is_launched { Asker::Launched } else { Asker::Other };
        Ok((message.bytes, client.into(), asker))
    };
    socket.async_io(tokio::io::Interest::READABLE, receive).await
}

#[cfg(not(target_os = "linux"))]
pub(super) async fn receive(
    socket: &UdpSocket,
    buffer: &mut [u8],
) -> io::Result<(usize, SocketAddr, Asker)> {
    let (length, client) = socket.recv_from(buffer).await?;
    Ok((length, client, Asker::Other))
}
