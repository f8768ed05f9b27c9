//! What the library and the launcher ask the proxy, over a Unix socket: one question and one answer
//! to a connection. It uses only `core`, for the library's sake.

use core::{
    ffi::CStr,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4},
};

pub const SOCKET: &CStr = c"/.borough/socket";
/// Names another socket.
pub const SOCKET_VARIABLE: &CStr = c"BOROUGH_TAKEOVER_SOCKET";
/// The ports that the launcher's container declares, with commas between them.
pub const PORTS_VARIABLE: &str = "BOROUGH_LAUNCHER_PORTS";
pub const TIME_LIMIT_SECONDS: u64 = 2;

pub const QUESTION_BYTES: usize = 19;
pub const ANSWER_BYTES: usize = 6;
/// Of a `sockaddr_in6`, the longer of the two.
pub const ADDRESS_BYTES: usize = 28;

/// In bytes of an address that `bind` ignores. By it the launcher knows what the library has moved, and
/// memory that the app has not yet put to another use.
const MARK: [u8; 4] = *b"\xb0\x40\x09\x11";
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Question {
    /// May this bind be moved to [`Families::loopback`]? Any answer is a yes.
    Bind(Families, u16),
    /// Where should this dial go instead?
    Connect(SocketAddr),
    /// The launcher will ask before anything binds this port.
    Promise(u16),
    /// The kernel or the pod's seccomp profile refused the launcher's filter.
    NoFilter,
    /// The launcher may not read the memory of its app.
    NoAccess,
    /// The app binds this port at an address of its own choice, which must not be opened to others.
    Reclaim(u16),
}

/// Whom a wildcard socket would have served.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Families {
    V4 = 1,
    V6 = 2,
    Both = 3,
}

impl Families {
    pub fn of_code(code: u8) -> Option<Self> {
        [Self::V4, Self::V6, Self::Both].into_iter().find(|it| *it as u8 == code)
    }

    pub fn loopback(self) -> IpAddr {
        if self == Self::V6 { Ipv6Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.into() }
    }
}

impl Question {
    /// `None` for a bind that leaves the port to the kernel.
    pub fn of_bind(address: SocketAddr, is_v6_only: impl FnOnce() -> bool) -> Option<Self> {
        let families = match address.ip().to_canonical() {
            _ if address.port() == 0 => return None,
            ip if !ip.is_unspecified() => return Some(Self::Reclaim(address.port())),
            IpAddr::V4(_) => Families::V4,
            IpAddr::V6(_) if is_v6_only() => Families::V6,
            IpAddr::V6(_) => Families::Both,
        };
        Some(Self::Bind(families, address.port()))
    }

    /// Where a bind goes if the proxy agrees.
    pub fn moved_to(self) -> Option<SocketAddr> {
        let Self::Bind(families, port) = self else { return None };
        Some(SocketAddr::new(families.loopback(), port))
    }

    pub fn encode(self) -> [u8; QUESTION_BYTES] {
        let none = Ipv6Addr::UNSPECIFIED;
        let (kind, port, ip) = match self {
            Self::Bind(families, port) => (families as u8, port, none),
            Self::Connect(address) => (4, address.port(), as_v6(address.ip())),
            Self::Promise(port) => (5, port, none),
            Self::NoFilter => (6, 0, none),
            Self::NoAccess => (7, 0, none),
            Self::Reclaim(port) => (8, port, none),
        };
        let mut bytes = [kind; QUESTION_BYTES];
        bytes[1..3].copy_from_slice(&port.to_be_bytes());
        bytes[3..].copy_from_slice(&ip.octets());
        bytes
    }

    pub fn decode([kind, high, low, ip @ ..]: [u8; QUESTION_BYTES]) -> Option<Self> {
        let port = u16::from_be_bytes([high, low]);
        Some(match kind {
            4 => Self::Connect(SocketAddr::new(Ipv6Addr::from(ip).to_canonical(), port)),
            5 => Self::Promise(port),
            6 => Self::NoFilter,
            7 => Self::NoAccess,
            8 => Self::Reclaim(port),
            _ => Self::Bind(Families::of_code(kind)?, port),
        })
    }
}

pub fn encode_answer(answer: Option<SocketAddrV4>) -> [u8; ANSWER_BYTES] {
    let ([a, b, c, d], [high, low]) =
        answer.map(|it| (it.ip().octets(), it.port().to_be_bytes())).unwrap_or_default();
    [a, b, c, d, high, low]
}

pub fn decode_answer([ip @ .., high, low]: [u8; ANSWER_BYTES]) -> Option<SocketAddrV4> {
    Some(SocketAddrV4::new(ip.into(), u16::from_be_bytes([high, low]))).filter(|it| it.port() != 0)
}

/// Reads a `sockaddr_in` or a `sockaddr_in6`.
pub fn read_address(bytes: &[u8]) -> Option<SocketAddr> {
    let (&[first, second, high, low], rest) = bytes.split_first_chunk()?;
    let ip = match u16::from_ne_bytes([first, second]) {
        AF_INET if bytes.len() >= 16 => IpAddr::from(*rest.first_chunk::<4>()?),
        AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(ip, u16::from_be_bytes([high, low])))
}

/// `address`, for a socket of the family of `like`, with its length.
pub fn write_address(address: SocketAddr, like: SocketAddr) -> ([u8; ADDRESS_BYTES], usize) {
    let mut bytes = [0; ADDRESS_BYTES];
    bytes[2..4].copy_from_slice(&address.port().to_be_bytes());
    if let (IpAddr::V4(ip), true) = (address.ip(), like.is_ipv4()) {
        bytes[..2].copy_from_slice(&AF_INET.to_ne_bytes());
        bytes[4..8].copy_from_slice(&ip.octets());
        return (bytes, 16);
    }
    bytes[..2].copy_from_slice(&AF_INET6.to_ne_bytes());
    bytes[8..24].copy_from_slice(&as_v6(address.ip()).octets());
    (bytes, ADDRESS_BYTES)
}

/// Where [`MARK`] goes: `sin_zero`, or `sin6_flowinfo`.
fn mark_place(like: SocketAddr) -> core::ops::Range<usize> {
    if like.is_ipv4() { 8..12 } else { 4..8 }
}

/// As [`write_address`], for a bind that is being moved.
pub fn write_moved(address: SocketAddr, like: SocketAddr) -> ([u8; ADDRESS_BYTES], usize) {
    let (mut bytes, length) = write_address(address, like);
    bytes[mark_place(like)].copy_from_slice(&MARK);
    (bytes, length)
}

pub fn is_moved(bytes: &[u8]) -> bool {
    read_address(bytes).is_some_and(|address| {
        bytes.get(mark_place(address)).is_some_and(|found| found.iter().eq(&MARK))
    })
}

fn as_v6(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(text: &str) -> SocketAddr {
        text.parse().unwrap()
    }

    #[test]
    fn questions_and_answers_keep_their_meaning() {
        let dials = ["10.0.0.1:80", "[fd00::1]:443"].map(|it| Question::Connect(address(it)));
        let others = [
            Question::Bind(Families::Both, 8080),
            Question::Promise(1),
            Question::Reclaim(2),
            Question::NoFilter,
            Question::NoAccess,
        ];
        for question in dials.into_iter().chain(others) {
            assert_eq!(Question::decode(question.encode()), Some(question));
        }
        assert_eq!([0, 9].map(|kind| Question::decode([kind; QUESTION_BYTES])), [None; 2]);
        for answer in [None, "127.0.0.1:9".parse().ok()] {
            assert_eq!(decode_answer(encode_answer(answer)), answer);
        }
    }

    #[test]
    fn only_a_wildcard_with_a_port_is_moved() {
        let of = |text, is_v6_only| Question::of_bind(address(text), || is_v6_only);
        let bind = |families| Some(Question::Bind(families, 80));
        assert_eq!(of("0.0.0.0:0", false), None);
        assert_eq!(
            [of("127.0.0.1:80", false), of("10.0.0.1:80", false)],
            [Some(Question::Reclaim(80)); 2]
        );
        assert_eq!(
            [of("0.0.0.0:80", true), of("[::ffff:0.0.0.0]:80", false)],
            [bind(Families::V4); 2]
        );
        assert_eq!(
            [of("[::]:80", true), of("[::]:80", false)],
            [bind(Families::V6), bind(Families::Both)]
        );
    }

    #[test]
    fn an_address_is_written_in_its_sockets_family_and_a_short_one_is_not_read() {
        for (like, expected) in [("0.0.0.0:1", "127.0.0.1:80"), ("[::]:1", "[::ffff:127.0.0.1]:80")]
        {
            let (bytes, length) = write_address(address("127.0.0.1:80"), address(like));
            assert_eq!(read_address(&bytes[..length]), Some(address(expected)));
            assert_eq!(read_address(&bytes[..15]), None);
        }
    }
}
