//! The TCP sockets of this network namespace. Unlike `/proc/net/tcp`, this can list listeners
//! without going through every connection of the node.

pub(crate) mod traffic;

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use self::traffic::ClosedSockets;

const NETLINK_SOCK_DIAG: i32 = 4;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const DUMP: u16 = 0x300;
const MESSAGE_BYTES: usize = 72;
const INET_DIAG_SKMEMINFO: u16 = 7;
/// Where `SK_MEMINFO_RMEM_ALLOC` and `SK_MEMINFO_WMEM_QUEUED` are in that attribute.
const BUFFERS_AT: [usize; 2] = [0, 20];
/// Where an `inet_diag_msg` has the socket's cookie, as two words with the low one first.
const COOKIE_AT: usize = 44;
/// Where it has the user that made the socket, and its inode, which is 0 once it is closed.
const USER_AT: usize = 64;
const INODE_AT: usize = 68;
const TIME_WAIT: u32 = 1 << 6;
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
    /// The kernel's own number for it, which no other socket ever has.
    pub(crate) cookie: u64,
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

/// The sockets that were closed with no connection ever made.
pub(crate) struct FailedDials(ClosedSockets);

impl FailedDials {
    pub(crate) fn subscribe() -> io::Result<Self> {
        ClosedSockets::subscribe().map(Self)
    }

    /// The address that was dialled.
    pub(crate) async fn next(&self) -> io::Result<IpAddr> {
        loop {
            if let Some(closed) = self.0.next().await?
                && !closed.has_connected
            {
                return Ok(closed.remote);
            }
        }
    }
}

pub(crate) fn listeners() -> io::Result<Vec<Listener>> {
    let mut found = Vec::new();
    list(LISTENING, 0, |answer| found.extend(read_listener(answer)))?;
    found.sort();
    Ok(found)
}

/// With those that closed in the last minute, if this end closed first.
pub(crate) fn connections(mut each: impl FnMut(Socket)) -> io::Result<()> {
    list(CONNECTED, 0, |answer| {
        if let Some(socket) = read(answer) {
            each(socket);
        }
    })
}

/// The user that made the socket with these addresses, if a process still holds it.
pub(crate) fn owner_of(local: SocketAddr, remote: SocketAddr) -> io::Result<Option<u32>> {
    let mut owner = None;
    list(CONNECTED, 0, |answer| {
        if read(answer).is_some_and(|socket| socket.local == local && socket.remote == remote)
            && number_at(answer, INODE_AT) != Some(0)
        {
            owner = number_at(answer, USER_AT);
        }
    })?;
    Ok(owner)
}

/// Gives `each` the cookie of every connection that has something in its buffers, and their size.
pub(crate) fn buffers(mut each: impl FnMut(u64, usize)) -> io::Result<()> {
    list(CONNECTED & !TIME_WAIT, 1 << (INET_DIAG_SKMEMINFO - 1), |answer| {
        if let Some((cookie, bytes @ 1..)) = read_buffers(answer) {
            each(cookie, bytes);
        }
    })
}

/// `extensions` has a bit for each attribute that the answers are to have.
fn list(states: u32, extensions: u8, mut each: impl FnMut(&[u8])) -> io::Result<()> {
    for family in [AF_INET, AF_INET6] {
        // An `inet_diag_req_v2` that names no socket.
        let request = [&[family, TCP, extensions, 0][..], &states.to_ne_bytes(), &[0; 48]].concat();
        let request = super::message(SOCK_DIAG_BY_FAMILY, DUMP, &request);
        super::ask(NETLINK_SOCK_DIAG, &request, &mut each)?;
    }
    Ok(())
}

fn read_listener(bytes: &[u8]) -> Option<Listener> {
    let attribute = |kind| attribute(bytes.get(MESSAGE_BYTES..)?, kind);
    Some(Listener {
        address: read(bytes)?.local,
        device: number_at(bytes, 40)?,
        is_v6_only: matches!(attribute(INET_DIAG_SKV6ONLY), Some([1, ..])),
        has_launchers_mark: matches!(attribute(INET_DIAG_SOCKOPT), Some([_, bits, ..]) if bits & 1 == 1),
        backlog: number_at(bytes, 60)?,
    })
}

fn read_buffers(bytes: &[u8]) -> Option<(u64, usize)> {
    let memory = attribute(bytes.get(MESSAGE_BYTES..)?, INET_DIAG_SKMEMINFO)?;
    let sizes = BUFFERS_AT.into_iter().filter_map(|at| number_at(memory, at));
    Some((cookie_of(bytes)?, sizes.map(|size| size as usize).sum()))
}

fn cookie_of(bytes: &[u8]) -> Option<u64> {
    let low = number_at(bytes, COOKIE_AT)?;
    let high = number_at(bytes, COOKIE_AT + 4)?;
    Some(u64::from(high) << 32 | u64::from(low))
}

fn number_at(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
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
        cookie: cookie_of(bytes)?,
    })
}

#[cfg(test)]
mod tests {
    use std::{
        net::{TcpListener, TcpStream},
        time::Duration,
    };

    use super::*;

    #[test]
    fn a_listener_and_its_connection_are_listed_apart() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let client = TcpStream::connect(address).unwrap().local_addr().unwrap();
        let listed =
            Vec::from_iter(listeners().unwrap().into_iter().map(|listener| listener.address));
        assert!(listed.contains(&address) && !listed.contains(&client));
        let mut ends = Vec::new();
        connections(|socket| ends.push((socket.local, socket.remote))).unwrap();
        assert!(ends.contains(&(client, address)));
    }

    #[tokio::test]
    async fn a_refused_dial_is_reported_and_one_that_connected_is_not() {
        let [served, unserved] = [[127, 99, 7, 1], [127, 99, 7, 2]].map(IpAddr::from);
        let dials = FailedDials::subscribe().unwrap();
        let listener = TcpListener::bind((served, 0)).unwrap();
        let address = listener.local_addr().unwrap();
        let client = TcpStream::connect(address).unwrap();
        // With a reset, the socket is gone at once.
        socket2::SockRef::from(&client).set_linger(Some(Duration::ZERO)).unwrap();
        drop(client);
        TcpStream::connect((unserved, address.port())).unwrap_err();

        // Other tests close sockets too.
        let first_of_ours = async {
            loop {
                let dialled = dials.next().await.unwrap();
                if [served, unserved].contains(&dialled) {
                    return dialled;
                }
            }
        };
        assert_eq!(
            tokio::time::timeout(Duration::from_secs(30), first_of_ours).await,
            Ok(unserved)
        );
    }
}
