//! The addresses and values by which the launcher and the proxy know each other's sockets.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The index of `lo` in every network namespace.
pub const LOOPBACK_DEVICE: u32 = 1;

/// The TTL of a launched program's UDP sockets. The proxy answers their lookups with real addresses,
/// since the launcher will see the dials that follow.
pub const LAUNCHED_TTL: u32 = 65;
/// The source of a launched program's lookups over TCP, and the far end of its meshed dials.
pub const LAUNCHER_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 127, 0, 54);

/// The proxy's source for a dial of the app's IPv4 listener, in a pod with no IPv4 address.
pub const PROXY_SOURCE: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 6);
/// Where a listener is moved that the app binds at one of the pod's IPv6 addresses.
pub const MOVED_IPV6_LISTENER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 7);

/// From then on the socket sends and receives on the loopback device alone.
#[cfg(target_os = "linux")]
pub fn tie_to_loopback(socket: &socket2::Socket) -> std::io::Result<()> {
    socket.bind_device_by_index_v4(LOOPBACK_DEVICE.try_into().ok())
}

/// What an app is shown for a caller whose address cannot be shown: the IPv4 dummy address of
/// RFC 7600, or one of the IPv6 discard prefix. No rule for localhost or for the pod matches them.
pub fn unknown_caller(is_ipv4: bool) -> IpAddr {
    if is_ipv4 {
        Ipv4Addr::new(192, 0, 0, 8).into()
    } else {
        Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 8).into()
    }
}

/// Whether this is of 127.128.0.0/9, from which the proxy answers programs outside the launcher.
pub fn is_stand_in(address: IpAddr) -> bool {
    matches!(address.to_canonical(), IpAddr::V4(ip) if matches!(ip.octets(), [127, 128..=255, ..]))
}
