//! `socket`: the launcher makes the app's Internet sockets itself, to keep a copy of each one for TCP,
//! and to mark each one for UDP.

use std::io;

use libc::c_int;
use socket2::{Domain, Socket, Type};

use super::{
    outcome::Outcome,
    processes::Holder,
    supervisor::Supervisor,
    sys::{Call, Placement},
};
use crate::marks;

const SOCKET_FLAGS: c_int = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;

pub(super) fn socket(supervisor: &Supervisor, call: &Call) -> io::Result<Outcome> {
    let processes = &supervisor.processes;
    let [domain, kind, protocol, ..] = call.arguments.map(|argument| argument as c_int);
    let is_tcp = match (kind & !SOCKET_FLAGS, protocol) {
        // The proxy speaks plain TCP, to which multipath would fall back in any case.
        (libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP | libc::IPPROTO_MPTCP) => true,
        (libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => false,
        _ => return Ok(Outcome::Resume),
    };
    if !processes.is_in_pods_network(call.thread) {
        return Ok(Outcome::Resume);
    }
    let socket = Socket::new(Domain::from(domain), Type::from(kind), None)?;
    let closes_on_exec = kind & libc::SOCK_CLOEXEC != 0;
    if is_tcp {
        supervisor.give_socket(call, socket, Placement::AsResult, closes_on_exec)?;
        return Ok(Outcome::Succeed);
    }
    // A hidden process must get stand-in addresses, as the launcher cannot read its dials.
    if processes.memory(call.thread)?.is_some() {
        socket.set_ttl_v4(marks::LAUNCHED_TTL)?;
    }
    let descriptor = call.give(&socket, Placement::AsResult, closes_on_exec)?;
    processes.note_descriptor(Holder { thread: call.thread, descriptor }, || None);
    Ok(Outcome::Succeed)
}
