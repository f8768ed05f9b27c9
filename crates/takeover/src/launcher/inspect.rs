//! `getsockname`, `getpeername` and `SO_ERROR`: the app is told what it would be told with no mesh.

use std::{io, net::SocketAddr};

use super::{
    outcome::Outcome,
    sockets::{Dial, Shown},
    supervisor::Supervisor,
    sys::Call,
};

pub(super) fn local_address(supervisor: &Supervisor, call: &Call) -> io::Result<Outcome> {
    show(supervisor, call, shown(supervisor, call).local)
}

pub(super) fn peer_address(supervisor: &Supervisor, call: &Call) -> io::Result<Outcome> {
    let shown = shown(supervisor, call);
    match shown.dial {
        Some(Dial::Pending { .. } | Dial::Failed(_)) => Ok(Outcome::Resume),
        Some(Dial::Connected { .. }) | None => show(supervisor, call, shown.peer),
    }
}

/// The kernel would report a reset for any dial that the launcher has ended.
pub(super) fn error(supervisor: &Supervisor, call: &Call) -> io::Result<Outcome> {
    let Some(inode) = supervisor.inode(call) else { return Ok(Outcome::Resume) };
    let Some(Dial::Failed(error)) = supervisor.sockets.shown(inode).dial else {
        return Ok(Outcome::Resume);
    };
    let [.., value_at, length_at, _] = call.arguments;
    let mut room = [0; 4];
    let Some(memory) = supervisor.read(call, length_at, &mut room)? else {
        return Ok(Outcome::Resume);
    };
    let length = u32::from_ne_bytes(room).min(4);
    let value = &error.to_ne_bytes()[..length as usize];
    memory.write([(value_at, value), (length_at, &length.to_ne_bytes())])?;
    supervisor.sockets.forget(inode);
    Ok(Outcome::Succeed)
}

fn shown(supervisor: &Supervisor, call: &Call) -> Shown {
    supervisor.inode(call).map(|inode| supervisor.sockets.shown(inode)).unwrap_or_default()
}

/// With no `address`, the kernel's answer is the right one.
fn show(supervisor: &Supervisor, call: &Call, address: Option<SocketAddr>) -> io::Result<Outcome> {
    let Some(address) = address else { return Ok(Outcome::Resume) };
    let Some(buffer) = supervisor.address_buffer(call)? else { return Ok(Outcome::Resume) };
    buffer.fill(address)?;
    Ok(Outcome::Succeed)
}
