//! `bind` and `listen`: closes a listener to the network before it takes its first call.
//!
//! The listener keeps its address, and is tied to the loopback device. Only calls from within the pod
//! reach it then, and the proxy can listen at the same address and port on the pod's real devices.
//! None of this needs the proxy, so a port stays closed while that is away.
//!
//! IPv6 does not route the pod's own address over that device. A listener for IPv6 alone is therefore
//! moved to a loopback address when it is bound.

use std::{
    io,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    num::NonZeroU32,
    sync::Arc,
    thread,
};

use socket2::{Domain, Socket, Type};

use super::{
    addresses,
    outcome::Outcome,
    sockets::{Binding, Held, Shown},
    supervisor::{self, Supervisor},
    sys::{self, Call},
    wait,
};
use crate::{
    channel::Question,
    marks::{self, tie_to_loopback},
};

pub(super) fn bind(supervisor: &'static Supervisor, call: &Call) -> io::Result<Outcome> {
    let Some(held) = supervisor.held(call) else { return Ok(Outcome::Resume) };
    let Some(memory) = supervisor.memory(call)? else {
        supervisor.close_abandoned(|_| true);
        return Ok(Outcome::Resume);
    };
    let Some(asked) = addresses::read(&memory, call.arguments[1], call.arguments[2])? else {
        // It is not the socket that the launcher took it for, or the call is about to fail.
        supervisor.processes.note_descriptor(supervisor::holder(call), || None);
        return Ok(Outcome::Resume);
    };
    // Before Linux 6.17, a signal can make a thread repeat a call that has had its answer.
    if held.binding.get().is_some_and(|binding| binding.asked == asked) {
        return Ok(Outcome::Succeed);
    }
    // Such an address means nothing without its device.
    if matches!(asked.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local()) {
        held.tie_as_asked()?;
    }
    match try_bind(supervisor, &held, asked, false) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
            Ok(Outcome::later(move |_| bind_past_the_mesh(supervisor, &held, asked)))
        }
        // The app may have a capability that the launcher lacks.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(Outcome::Resume),
        bound => bound.map(|()| Outcome::Succeed),
    }
}

pub(super) fn listen(supervisor: &'static Supervisor, call: &Call) -> io::Result<Outcome> {
    let held = supervisor.held(call).filter(|held| !held.is_listener());
    let Some(held) = held else { return Ok(Outcome::Resume) };
    let is_confined = held.binding.get().is_some_and(|binding| binding.is_confined);
    let address = addresses::of_internet(&held.socket.local_addr()?)?;
    let is_private = !is_confined
        && (address.ip().to_canonical().is_loopback() || is_tied_to_loopback(&held.socket));
    if !is_private {
        // `NET_RAW` could replace the app's own tie, which would open the port on every device.
        let can_be_tied = moved(&held.socket, address).is_none()
            && held.socket.device_index_v4().is_ok_and(|device| device.is_none());
        let is_closed = is_confined || (can_be_tied && tie_to_loopback(&held.socket).is_ok());
        if !is_closed {
            // It is tied to a device, or a hidden process has bound it. The proxy reports it as open.
            held.tie_as_asked()?;
            supervisor.sockets.release(held.inode);
            return Ok(Outcome::Resume);
        }
        sys::set_bind_address_no_port(&held.socket)?;
    }
    held.listen(call.arguments[1] as i32)?;
    // So that the port is open from outside when the app says that it is.
    Ok(Outcome::later(|_| {
        supervisor.proxy.tell(&Question::ListenersChanged);
        Ok(Outcome::Succeed)
    }))
}

/// The port may be in use only by the launcher's copy of a closed socket, or by the proxy.
fn bind_past_the_mesh(
    supervisor: &Supervisor,
    held: &Arc<Held>,
    asked: SocketAddr,
) -> io::Result<Outcome> {
    let is_in_the_way = |other: &Held| other.port() == Some(asked.port());
    supervisor.close_abandoned(is_in_the_way);
    thread::sleep(wait::time_to_notice_deaths());
    supervisor.proxy.tell(&Question::Release(asked.port()));
    match try_bind(supervisor, held, asked, false) {
        // The proxy stands in for another listener of the app's, or still has connections there.
        Err(_) if would_bind_if_tied(&held.socket, asked).is_ok() => {
            tie_to_loopback(&held.socket)?;
            try_bind(supervisor, held, asked, true)?;
        }
        // Nothing shows whether a hidden process still has its listener, but that it binds again.
        Err(_) if supervisor.sockets.release_hidden(is_in_the_way) => {
            return bind_past_the_mesh(supervisor, held, asked);
        }
        bound => bound?,
    }
    Ok(Outcome::Succeed)
}

fn try_bind(
    supervisor: &Supervisor,
    held: &Held,
    asked: SocketAddr,
    is_tied: bool,
) -> io::Result<()> {
    let moved = moved(&held.socket, asked);
    if let Some(moved) = moved {
        // An address that the pod does not have must still be refused.
        Socket::new(Domain::IPV6, Type::DGRAM, None)?
            .bind(&SocketAddr::new(asked.ip(), 0).into())?;
        held.socket.set_only_v6(asked.ip().is_unspecified())?;
        held.socket.bind(&moved.into())?;
        let local = held.port().map(|port| SocketAddr::new(asked.ip(), port));
        supervisor.sockets.show(held.inode, Shown { local, ..Shown::default() });
    } else {
        held.socket.bind(&asked.into())?;
    }
    let _ = held.binding.set(Binding { asked, is_confined: is_tied || moved.is_some() });
    Ok(())
}

/// Where a socket has to be bound instead, if tying it would cut it off from the proxy.
fn moved(socket: &Socket, address: SocketAddr) -> Option<SocketAddr> {
    let IpAddr::V6(ip) = address.ip().to_canonical() else { return None };
    let instead = if !addresses::pod_has_ipv6() || ip.is_loopback() || ip.is_unicast_link_local() {
        return None;
    } else if ip.is_unspecified() {
        socket.only_v6().ok()?.then_some(Ipv6Addr::LOCALHOST)?
    } else {
        // Not ::1, where such an app often listens as well.
        marks::MOVED_IPV6_LISTENER.to_ipv6_mapped()
    };
    Some((instead, address.port()).into())
}

/// The tie cannot be undone, so it is tried on another socket first.
fn would_bind_if_tied(socket: &Socket, address: SocketAddr) -> io::Result<()> {
    if moved(socket, address).is_some() {
        return Err(io::ErrorKind::AddrInUse.into());
    }
    let trial = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    trial.set_reuse_address(socket.reuse_address()?)?;
    trial.set_reuse_port(socket.reuse_port()?)?;
    if address.is_ipv6() {
        trial.set_only_v6(socket.only_v6()?)?;
    }
    tie_to_loopback(&trial)?;
    trial.bind(&address.into())
}

fn is_tied_to_loopback(socket: &Socket) -> bool {
    socket.device_index_v4().is_ok_and(|index| index == NonZeroU32::new(marks::LOOPBACK_DEVICE))
}
