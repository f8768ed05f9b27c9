//! Connects the app's socket to the proxy, but only once the proxy has reached the server.
//!
//! A dial that does not block has to stay unfinished until then, or it would succeed with no server.
//! So the app's socket dials a listener that drops every packet. To finish the dial, a second socket
//! with that listener's address dials the app's. TCP calls this a simultaneous open.

use std::{
    io,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};

use super::{addresses, sys};
use crate::marks;

/// Both ends are in one kernel, so this passes only if the app has closed its socket just then.
const TIME_LIMIT: Duration = Duration::from_secs(5);

/// The silent listeners drop each packet whose TTL is below this.
const MAX_TTL: u32 = 255;

/// The listeners that drop every packet, for IPv4 and for IPv6.
#[derive(Default)]
pub(super) struct Rendezvous([Mutex<Option<Socket>>; 2]);

/// A dial that has begun.
pub(super) struct Unfinished {
    near: SocketAddr,
    far: SocketAddr,
}

impl Rendezvous {
    /// The socket gets the local address that a dial of `server` would have given it.
    pub(super) fn begin(&self, socket: &Socket, server: SocketAddr) -> io::Result<Unfinished> {
        let far = self.address(server.ip().to_canonical().is_ipv4())?;
        let in_family = |address| {
            addresses::in_family_of(server, address).ok_or(rustix::io::Errno::AFNOSUPPORT)
        };
        let bound = addresses::of_internet(&socket.local_addr()?)?;
        if bound.port() == 0 && bound.ip().is_unspecified() {
            sys::set_bind_address_no_port(socket)?;
            socket.bind(&in_family((source_for(server)?, 0).into())?.into())?;
        }
        if socket.ttl_v4()? == MAX_TTL {
            socket.set_ttl_v4(MAX_TTL - 1)?;
        }
        if far.is_ipv6() && socket.unicast_hops_v6()? == MAX_TTL {
            socket.set_unicast_hops_v6(MAX_TTL - 1)?;
        }
        // TCP Fast Open would put the dial off until the first write.
        let _ = sys::disable_fast_open(socket);

        let was_nonblocking = socket.nonblocking()?;
        socket.set_nonblocking(true)?;
        let begun = socket.connect(&in_family(far)?.into());
        socket.set_nonblocking(was_nonblocking)?;
        match begun {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => {
                let near = addresses::canonical(addresses::of_internet(&socket.local_addr()?)?);
                Ok(Unfinished { near, far })
            }
        }
    }

    fn address(&self, is_ipv4: bool) -> io::Result<SocketAddr> {
        let mut slot = self.0[usize::from(is_ipv4)].lock();
        let listener = match &mut *slot {
            Some(listener) => listener,
            None => slot.insert(silent_listener(is_ipv4)?),
        };
        addresses::of_internet(&listener.local_addr()?)
    }
}

impl Unfinished {
    /// Returns the far end of the app's connection.
    pub(super) fn finish(self) -> io::Result<Socket> {
        let far = shared_socket(self.far)?;
        far.set_write_timeout(Some(TIME_LIMIT))?;
        far.connect(&self.near.into())?;
        Ok(far)
    }
}

fn silent_listener(is_ipv4: bool) -> io::Result<Socket> {
    let ip = if is_ipv4 { IpAddr::V4(marks::LAUNCHER_ADDRESS) } else { Ipv6Addr::LOCALHOST.into() };
    let listener = Socket::new(Domain::for_address((ip, 0).into()), Type::STREAM, None)?;
    // A socket filter would say it more plainly, but newer kernels keep those for the privileged.
    sys::set_min_ttl(&listener, is_ipv4, MAX_TTL)?;
    // Set only after the bind, or the kernel could choose the port of another launcher's listener.
    listener.bind(&SocketAddr::new(ip, 0).into())?;
    listener.set_reuse_port(true)?;
    // By this backlog the proxy knows that it is none of the app's.
    listener.listen(0)?;
    Ok(listener)
}

fn shared_socket(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_port(true)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// Connecting a UDP socket chooses a route, and sends nothing.
fn source_for(server: SocketAddr) -> io::Result<IpAddr> {
    let server = addresses::canonical(server);
    let trial = Socket::new(Domain::for_address(server), Type::DGRAM, None)?;
    trial.connect(&server.into())?;
    Ok(addresses::of_internet(&trial.local_addr()?)?.ip())
}
