//! The TCP sockets of this network namespace. Unlike `/proc/net/tcp`, this can list listeners
//! without going through every connection of the node.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

const NETLINK_SOCK_DIAG: i32 = 4;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const DUMP: u16 = 0x300;
const MESSAGE_BYTES: usize = 72;
const INET_DIAG_SKV6ONLY: u16 = 11;
const INET_DIAG_SOCKOPT: u16 = 22;
const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;
const TCP: u8 = 6;
const ESTABLISHED: u8 = 1;
const LISTENING: u32 = 1 << 10;
/// Established, or closing or closed after that.
const CONNECTED: u32 = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 6 | 1 << 8 | 1 << 9 | 1 << 11;

pub(crate) struct Socket {
    pub(crate) local: SocketAddr,
    pub(crate) remote: SocketAddr,
    pub(crate) is_established: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Listener {
    pub(crate) address: SocketAddr,
    /// The index of the device that it is tied to, or 0.
    pub(crate) device: u32,
    pub(crate) is_v6_only: bool,
    /// `IP_BIND_ADDRESS_NO_PORT`, which no app has a use for on a listener.
    pub(crate) has_launchers_mark: bool,
    pub(crate) backlog: u32,
}

pub(crate) fn listeners() -> io::Result<Vec<Listener>> {
    let mut found = Vec::new();
    list(LISTENING, |answer| found.extend(read_listener(answer)))?;
    found.sort();
    Ok(found)
}

/// With those that closed in the last minute, if this end closed first.
pub(crate) fn connections(mut each: impl FnMut(Socket)) -> io::Result<()> {
    list(CONNECTED, |answer| {
        if let Some(socket) = read(answer) {
            each(socket);
        }
    })
}

fn list(states: u32, mut each: impl FnMut(&[u8])) -> io::Result<()> {
    for family in [AF_INET, AF_INET6] {
        // An `inet_diag_req_v2` that names no socket.
        let request = [&[family, TCP, 0, 0][..], &states.to_ne_bytes(), &[0; 48]].concat();
        let request = super::message(SOCK_DIAG_BY_FAMILY, DUMP, &request);
        super::ask(NETLINK_SOCK_DIAG, &request, &mut each)?;
    }
    Ok(())
}

fn read_listener(bytes: &[u8]) -> Option<Listener> {
    let number = |at: usize| Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
    let attribute = |kind| attribute(bytes.get(MESSAGE_BYTES..)?, kind);
    Some(Listener {
        address: read(bytes)?.local,
        device: number(40)?,
        is_v6_only: matches!(attribute(INET_DIAG_SKV6ONLY), Some([1, ..])),
        has_launchers_mark: matches!(attribute(INET_DIAG_SOCKOPT), Some([_, it, ..]) if it & 1 == 1),
        backlog: number(60)?,
    })
}

fn attribute(mut rest: &[u8], kind: u16) -> Option<&[u8]> {
    loop {
        let &[a, b, c, d] = rest.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = rest.get(4..length)?;
        if u16::from_ne_bytes([c, d]) == kind {
            return Some(value);
        }
        rest = rest.get(length.next_multiple_of(4)..)?;
    }
}

/// An `inet_diag_msg`.
fn read(bytes: &[u8]) -> Option<Socket> {
    let &[family, state, ..] = bytes else { return None };
    let address = |port_at: usize, ip_at: usize| {
        let ip = bytes.get(ip_at..)?;
        let ip = if family == AF_INET {
            IpAddr::from(*ip.first_chunk::<4>()?)
        } else {
            IpAddr::from(*ip.first_chunk::<16>()?)
        };
        Some(SocketAddr::new(
            ip.to_canonical(),
            u16::from_be_bytes(*bytes.get(port_at..)?.first_chunk()?),
        ))
    };
    Some(Socket {
        local: address(4, 8)?,
        remote: address(6, 24)?,
        is_established: state == ESTABLISHED,
    })
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_listener_and_its_connection_are_listed_apart() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let client = TcpStream::connect(address).unwrap().local_addr().unwrap();
        let listed = Vec::from_iter(listeners().unwrap().into_iter().map(|it| it.address));
        assert!(listed.contains(&address) && !listed.contains(&client));
        let mut ends = Vec::new();
        connections(|socket| ends.push((socket.local, socket.remote))).unwrap();
        assert!(ends.contains(&(client, address)));
    }
}
