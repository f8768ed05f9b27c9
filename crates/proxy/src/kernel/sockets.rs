//! The TCP sockets of this network namespace. Unlike `/proc/net/tcp`, this can list listeners
//! without going through every connection of the node.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

const NETLINK_SOCK_DIAG: i32 = 4;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const DUMP: u16 = 0x300;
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

pub(crate) fn listeners() -> io::Result<Vec<SocketAddr>> {
    let mut found = Vec::new();
    list(LISTENING, |socket| found.push(socket.local))?;
    found.sort();
    Ok(found)
}

/// With those that closed in the last minute, if this end closed first.
pub(crate) fn connections(each: impl FnMut(Socket)) -> io::Result<()> {
    list(CONNECTED, each)
}

fn list(states: u32, mut each: impl FnMut(Socket)) -> io::Result<()> {
    for family in [AF_INET, AF_INET6] {
        // An `inet_diag_req_v2` that names no socket.
        let request = [&[family, TCP, 0, 0][..], &states.to_ne_bytes(), &[0; 48]].concat();
        let request = super::message(SOCK_DIAG_BY_FAMILY, DUMP, &request);
        super::ask(NETLINK_SOCK_DIAG, &request, |answer| {
            read(answer).into_iter().for_each(&mut each)
        })?;
    }
    Ok(())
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
        assert!(listeners().unwrap().contains(&address) && !listeners().unwrap().contains(&client));
        let mut ends = Vec::new();
        connections(|socket| ends.push((socket.local, socket.remote))).unwrap();
        assert!(ends.contains(&(client, address)));
    }
}
