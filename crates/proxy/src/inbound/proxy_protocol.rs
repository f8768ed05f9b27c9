//! The header of HAProxy's PROXY protocol, version 2, which tells an app who is calling.
//!
//! The proxy writes it as soon as it has connected to the app. So a server that speaks first need not
//! wait, and a header that a caller sends can only come second, where it is data. A connection to the
//! app serves one connection of one caller, so the header holds for all that follows it.

use std::{
    io,
    net::{IpAddr, Ipv6Addr, SocketAddr},
};

use borough_pki::SpiffeId;
use ppp::v2::{
    Addresses, Builder, Command, IPv4, IPv6, Protocol, Type, Version, WriteToHeader, Writer,
};

/// The first of the types that the specification leaves to applications.
const SPIFFE_ID_TYPE: u8 = 0xe0;
/// The client spoke TLS, and showed a certificate in this connection and in this session.
const CLIENT_FLAGS: u8 = 0x01 | 0x02 | 0x04;
/// The result for a certificate that was verified.
const VERIFIED: u32 = 0;
const TLS_VERSION: &[u8] = b"TLSv1.3";

/// `id` is set for a caller under mutual TLS.
pub(super) fn header(
    caller: SocketAddr,
    local: SocketAddr,
    id: Option<&SpiffeId>,
) -> io::Result<Vec<u8>> {
    let addresses = addresses(caller, local);
    let header =
        Builder::with_addresses(Version::Two | Command::Proxy, Protocol::Stream, addresses);
    let Some(id) = id.map(SpiffeId::to_string) else { return header.build() };
    header.write_tlv(SPIFFE_ID_TYPE, id.as_bytes())?.write_tlv(Type::SSL, &ssl_value(&id)?)?.build()
}

/// Both ends must be of one family. Beside an IPv6 address, an IPv4 one is written as `::ffff:A.B.C.D`.
fn addresses(caller: SocketAddr, local: SocketAddr) -> Addresses {
    match (caller.ip().to_canonical(), local.ip().to_canonical()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            IPv4::new(from, to, caller.port(), local.port()).into()
        }
        (from, to) => IPv6::new(as_ipv6(from), as_ipv6(to), caller.port(), local.port()).into(),
    }
}

fn as_ipv6(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

/// The ID stands in for the common name, where servers that know only the standard types look for a caller.
fn ssl_value(id: &str) -> io::Result<Vec<u8>> {
    let mut value = Writer::default();
    CLIENT_FLAGS.write_to(&mut value)?;
    VERIFIED.write_to(&mut value)?;
    (Type::SSLVersion, TLS_VERSION).write_to(&mut value)?;
    (Type::SSLCommonName, id.as_bytes()).write_to(&mut value)?;
    Ok(value.finish())
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x21";
    const ENDS: &[u8] = b"\x0a\0\0\x02\x0a\0\0\x01\x9c\x40\0\x50";

    fn written(id: Option<&SpiffeId>) -> Vec<u8> {
        header("10.0.0.2:40000".parse().unwrap(), "10.0.0.1:80".parse().unwrap(), id).unwrap()
    }

    #[test]
    fn a_caller_in_plaintext_has_only_its_address() {
        assert_eq!(written(None), [START, b"\x11\0\x0c", ENDS].concat());
    }

    #[test]
    fn an_identity_is_in_its_own_tlv_and_in_the_standard_one() {
        let id = "spiffe://a.borough/ns/shop/sa/web";
        let own = [b"\xe0\0\x21", id.as_bytes()].concat();
        let ssl = [b"\x20\0\x33\x07\0\0\0\0\x21\0\x07TLSv1.3\x22\0\x21", id.as_bytes()].concat();
        let expected = [START, b"\x11\0\x66", ENDS, &own, &ssl].concat();
        assert_eq!(written(Some(&id.parse().unwrap())), expected);
    }

    #[test]
    fn ends_of_two_families_are_both_written_as_ipv6() {
        let of =
            |caller: &str, local: &str| addresses(caller.parse().unwrap(), local.parse().unwrap());
        let ip = |text: &str| text.parse::<Ipv6Addr>().unwrap();
        let mixed = IPv6::new(ip("::ffff:10.0.0.2"), ip("fd00::1"), 7, 80);
        assert_eq!(of("10.0.0.2:7", "[fd00::1]:80"), Addresses::IPv6(mixed));
        let mapped = IPv4::new([10, 0, 0, 2], [10, 0, 0, 1], 7, 80);
        assert_eq!(of("[::ffff:10.0.0.2]:7", "10.0.0.1:80"), Addresses::IPv4(mapped));
    }
}
