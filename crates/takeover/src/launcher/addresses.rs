//! Socket addresses, as they stand in the app's memory.

use std::{
    fs, io,
    net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6},
    sync::LazyLock,
};

use socket2::SockAddr;

use super::memory::Memory;

/// Of a `sockaddr_in6`, the longer of the two.
const MAX_BYTES: usize = 28;

/// Where the app wants an address written.
pub(super) struct AddressBuffer {
    pub(super) memory: Memory,
    pub(super) at: u64,
    pub(super) length_at: u64,
    /// The number that is at `length_at`.
    pub(super) room: i32,
}

impl AddressBuffer {
    /// As the kernel does, this writes as much as fits, and then the whole length.
    pub(super) fn fill(&self, address: SocketAddr) -> io::Result<()> {
        let room = usize::try_from(self.room).or(Err(rustix::io::Errno::INVAL))?;
        let bytes = encode(address);
        if room == bytes.len() {
            return self.memory.write([(self.at, &bytes)]);
        }
        let length = (bytes.len() as u32).to_ne_bytes();
        self.memory.write([(self.at, &bytes[..room.min(bytes.len())]), (self.length_at, &length)])
    }
}

/// Whether the pod has an address that others can reach: one of global scope.
pub(super) fn pod_has_ipv6() -> bool {
    static HAS: LazyLock<bool> = LazyLock::new(|| {
        let table = fs::read_to_string("/proc/net/if_inet6").unwrap_or_default();
        table.lines().any(|line| line.split_whitespace().nth(3) == Some("00"))
    });
    *HAS
}

/// `None` for any other family.
pub(super) fn read(memory: &Memory, at: u64, length: u64) -> io::Result<Option<SocketAddr>> {
    let mut bytes = [0; MAX_BYTES];
    let bytes = &mut bytes[..MAX_BYTES.min(length as u32 as usize)];
    memory.read(at, bytes)?;
    Ok(decode(bytes))
}

/// `address` for a socket of the family of `like`. `None` if such a socket cannot have it.
pub(super) fn in_family_of(like: SocketAddr, address: SocketAddr) -> Option<SocketAddr> {
    match (like, address.ip().to_canonical()) {
        (SocketAddr::V4(_), IpAddr::V6(_)) => None,
        (SocketAddr::V6(_), IpAddr::V4(ip)) => Some((ip.to_ipv6_mapped(), address.port()).into()),
        (_, ip) => Some((ip, address.port()).into()),
    }
}

pub(super) fn canonical(address: SocketAddr) -> SocketAddr {
    (address.ip().to_canonical(), address.port()).into()
}

pub(super) fn of_internet(address: &SockAddr) -> io::Result<SocketAddr> {
    address.as_socket().ok_or_else(|| rustix::io::Errno::AFNOSUPPORT.into())
}

fn decode(bytes: &[u8]) -> Option<SocketAddr> {
    let (&[first, second, high, low], rest) = bytes.split_first_chunk()?;
    let port = u16::from_be_bytes([high, low]);
    match u16::from_ne_bytes([first, second]).into() {
        libc::AF_INET if bytes.len() >= 16 => Some((*rest.first_chunk::<4>()?, port).into()),
        libc::AF_INET6 => {
            let (ip, scope) = rest.get(4..)?.split_first_chunk::<16>()?;
            let scope = scope.first_chunk().map_or(0, |scope| u32::from_ne_bytes(*scope));
            Some(SocketAddrV6::new(Ipv6Addr::from(*ip), port, 0, scope).into())
        }
        _ => None,
    }
}

fn encode(address: SocketAddr) -> Vec<u8> {
    let family = if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let family = &(family as u16).to_ne_bytes()[..];
    let port = &address.port().to_be_bytes();
    match address {
        SocketAddr::V4(v4) => [family, port, &v4.ip().octets(), &[0; 8]].concat(),
        SocketAddr::V6(v6) => {
            [family, port, &[0; 4], &v6.ip().octets(), &v6.scope_id().to_ne_bytes()].concat()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_survives_its_bytes_and_a_short_one_is_not_read() {
        for text in ["10.0.0.1:80", "[fd00::1]:443", "[fe80::1%2]:1"] {
            let address = text.parse().unwrap();
            assert_eq!(decode(&encode(address)), Some(address));
            assert_eq!(decode(&encode(address)[..15]), None);
        }
    }

    #[test]
    fn an_ipv4_socket_cannot_be_shown_an_ipv6_address() {
        let [v4, v6] = ["10.0.0.1:80", "[fd00::1]:80"].map(|text| text.parse().unwrap());
        assert_eq!(in_family_of(v6, v4), "[::ffff:10.0.0.1]:80".parse().ok());
        assert_eq!(in_family_of(v4, v6), None);
    }
}
