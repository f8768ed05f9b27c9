//! `SO_BINDTODEVICE` and `SO_BINDTOIFINDEX`: the app ties a socket to a device.
//!
//! Only `NET_RAW` can change a tie, so a listener with one could not be closed to the network. The
//! launcher therefore puts the tie off. A listener never gets it, and a dial that passes no proxy does.
//!
//! That is only for a pod's sole device. The proxy takes calls on every device, so in a pod with more it
//! would open the listener to a network that the app has shut out.

use std::{collections::BTreeSet, io, num::NonZeroU32};

use libc::c_int;
use nix::{
    ifaddrs::{InterfaceAddress, getifaddrs},
    net::if_::{InterfaceFlags, if_nametoindex},
};

use super::{outcome::Outcome, supervisor::Supervisor, sys::Call};

pub(super) fn tie(supervisor: &Supervisor, call: &Call) -> io::Result<Outcome> {
    let Some(held) = supervisor.held(call) else { return Ok(Outcome::Resume) };
    let put_off = asked_device(supervisor, call)?.filter(|device| Some(*device) == sole_device());
    *held.put_off_tie.lock() = put_off;
    Ok(if put_off.is_some() { Outcome::Succeed } else { Outcome::Resume })
}

/// `None` if the call names no device, or the kernel hides the app's memory.
fn asked_device(supervisor: &Supervisor, call: &Call) -> io::Result<Option<NonZeroU32>> {
    let [_, _, option, value_at, length, _] = call.arguments;
    let is_by_name = option as c_int == libc::SO_BINDTODEVICE;
    let longest = if is_by_name { libc::IFNAMSIZ - 1 } else { size_of::<c_int>() };
    let mut value = vec![0; longest.min(usize::try_from(length as c_int).unwrap_or(0))];
    if supervisor.read(call, value_at, &mut value)?.is_none() {
        return Ok(None);
    }
    let index = if is_by_name {
        value.split(|byte| *byte == 0).next().and_then(|name| if_nametoindex(name).ok())
    } else {
        value.first_chunk().copied().map(u32::from_ne_bytes)
    };
    Ok(index.and_then(NonZeroU32::new))
}

/// `None` unless just one device has an address at which the proxy would take calls.
fn sole_device() -> Option<NonZeroU32> {
    let reachable = getifaddrs().ok()?.filter(is_reachable);
    let names = BTreeSet::from_iter(reachable.map(|entry| entry.interface_name));
    let name = names.first().filter(|_| names.len() == 1)?;
    NonZeroU32::new(if_nametoindex(name.as_str()).ok()?)
}

fn is_reachable(entry: &InterfaceAddress) -> bool {
    !entry.flags.contains(InterfaceFlags::IFF_LOOPBACK)
        && entry.address.is_some_and(|address| {
            address.as_sockaddr_in().is_some()
                || address.as_sockaddr_in6().is_some_and(|v6| !v6.ip().is_unicast_link_local())
        })
}
