//! `connect`: a dial into the mesh goes to the proxy or fails. Any other goes on as it was, unless an
//! Egress refuses it.

use std::{
    io,
    net::{IpAddr, Shutdown, SocketAddr, TcpStream},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use borough_config::{pod, ports};
use libc::c_int;
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

use super::{
    addresses,
    outcome::Outcome,
    processes::Inode,
    proxy::{self, Conversation},
    rendezvous::Unfinished,
    sockets::{Dial, Held, Shown},
    supervisor::{self, Supervisor},
    sys::{self, Call, Placement},
    wait::Wait,
};
use crate::{
    channel::{Answer, Question},
    egress::EgressSnapshot,
    marks,
};

/// Longer than the proxy tries.
const VERDICT_TIME_LIMIT: Duration = Duration::from_secs(60);
const NEW_POD_TIME_LIMIT: Duration = Duration::from_secs(1);
const REPEAT_PAUSE: Duration = Duration::from_millis(5);

pub(super) fn connect(supervisor: &'static Supervisor, call: &Call) -> io::Result<Outcome> {
    let holder = supervisor::holder(call);
    let Some(inode) = supervisor.inode(call) else { return Ok(Outcome::Resume) };
    if supervisor.sockets.held(inode).is_none() && !supervisor.processes.is_tcp(holder) {
        return Ok(Outcome::Resume);
    }
    let Some(memory) = supervisor.memory(call)? else {
        supervisor.sockets.release(inode);
        return Ok(Outcome::Resume);
    };
    let Some(server) = addresses::read(&memory, call.arguments[1], call.arguments[2])? else {
        // With no family, the call ends a connection.
        supervisor.sockets.forget(inode);
        return Ok(Outcome::Resume);
    };
    match supervisor.sockets.shown(inode).dial {
        Some(Dial::Pending { is_blocking: true }) => {
            return Ok(Outcome::later(move |call| await_earlier_dial(supervisor, call, inode)));
        }
        Some(dial) => return repeat(supervisor, inode, dial),
        None => {}
    }
    if supervisor.sockets.held(inode).is_some_and(|held| held.is_listener()) {
        return Err(Errno::ISCONN.into());
    }
    if supervisor.proxy.is_local() && !marks::is_stand_in(server.ip()) {
        return dial_directly(supervisor, call, inode, server);
    }
    if addresses::canonical(server) == (pod::PROXY_ADDRESS, ports::DNS).into() {
        return Ok(Outcome::later(move |_| dial_name_server(supervisor, inode, server)));
    }
    if is_local(server.ip()) {
        supervisor.close_abandoned(|held| held.port() == Some(server.port()));
        return dial_directly(supervisor, call, inode, server);
    }
    Ok(Outcome::later(move |call| {
        let outcome = dial(supervisor, call, inode, server);
        if outcome.is_err() && !call.is_answered() {
            // An app that closes the socket now expects it to leave its `epoll` at once.
            supervisor.sockets.release(inode);
        }
        outcome
    }))
}

/// The rest of the loopback range holds the stand-in addresses.
fn is_local(ip: IpAddr) -> bool {
    match ip.to_canonical() {
        IpAddr::V4(ip) => matches!(ip.octets(), [0, ..] | [127, 0 | 127, ..]),
        IpAddr::V6(ip) => ip.is_loopback() || ip.is_unspecified(),
    }
}

fn dial(
    supervisor: &Supervisor,
    call: &Call,
    inode: Inode,
    server: SocketAddr,
) -> io::Result<Outcome> {
    if supervisor.sockets.held(inode).is_none()
        && !supervisor.processes.is_in_pods_network(call.thread)
    {
        return Ok(Outcome::Resume);
    }
    let address = addresses::canonical(server);
    let mut conversation = supervisor.proxy.ask(&question(supervisor, inode, address)).ok();
    let first = conversation.as_mut().map(|proxy| proxy.next(proxy::TIME_LIMIT));
    let answer = match first {
        Some(Ok(Some(Answer::Unknown)) | Err(_)) | None => {
            by_snapshot(supervisor, address, Answer::Refused)
        }
        Some(Ok(None)) => by_snapshot(supervisor, address, Answer::Pending),
        Some(Ok(Some(answer))) => answer,
    };
    match (answer, conversation) {
        (Answer::Outside, _) => dial_directly(supervisor, call, inode, server),
        (Answer::Pending, Some(proxy)) => dial_through(proxy, supervisor, call, inode, server),
        (answer, _) => Err(io::Error::from_raw_os_error(error_of(answer))),
    }
}

/// The launcher has no copy of a socket that has dialled before, and replaces one that it has confined.
fn question(supervisor: &Supervisor, inode: Inode, address: SocketAddr) -> Question {
    let is_confined = |held: &Held| held.binding.get().is_some_and(|binding| binding.is_confined);
    let held = supervisor.sockets.held(inode).filter(|held| !is_confined(held));
    match held.and_then(|held| held.socket.cookie().ok()) {
        Some(cookie) => Question::DialFrom { cookie, address },
        None => Question::Dial(address),
    }
}

/// With no word from the proxy. An address in the mesh gets `if_meshed`.
fn by_snapshot(supervisor: &Supervisor, address: SocketAddr, if_meshed: Answer) -> Answer {
    let ip = address.ip();
    let has_proxy =
        || TcpStream::connect_timeout(&(ip, ports::TUNNEL).into(), NEW_POD_TIME_LIMIT).is_ok();
    let Some(mesh) = supervisor.proxy.snapshot() else { return if_meshed };
    if marks::is_stand_in(ip) || mesh.contains(ip) || (mesh.may_be_new_pod(ip) && has_proxy()) {
        return if_meshed;
    }
    let folder = supervisor.proxy.folder();
    match EgressSnapshot::read(folder) {
        Some(egress) if egress.refuses(address, &mesh, folder) => Answer::Forbidden,
        _ => Answer::Outside,
    }
}

fn dial_directly(
    supervisor: &Supervisor,
    call: &Call,
    inode: Inode,
    server: SocketAddr,
) -> io::Result<Outcome> {
    let held = supervisor.sockets.release(inode);
    let binding = held.as_ref().and_then(|held| held.binding.get());
    if let Some(binding) = binding.filter(|binding| binding.is_confined) {
        let fresh = replace(supervisor, call, held.as_deref(), server)?;
        supervisor.sockets.release(fresh.inode);
        fresh.socket.set_reuse_address(true)?;
        // The kernel chooses another port if the proxy has this one.
        let _ = fresh.socket.bind(&binding.asked.into());
    } else if let Some(held) = &held {
        held.tie_as_asked()?;
    }
    Ok(Outcome::Resume)
}

fn dial_through(
    mut proxy: Conversation,
    supervisor: &Supervisor,
    call: &Call,
    inode: Inode,
    server: SocketAddr,
) -> io::Result<Outcome> {
    let sockets = &supervisor.sockets;
    let can_dial_loopback = |held: &Held| {
        held.binding.get().is_none_or(|binding| !binding.is_confined)
            && held.socket.device_index_v4().is_ok_and(|device| device.is_none())
    };
    let held = match sockets.held(inode) {
        Some(held) if can_dial_loopback(&held) => held,
        old => replace(supervisor, call, old.as_deref(), server)?,
    };
    let inode = held.inode;
    let is_blocking = !held.socket.nonblocking()?;
    let mut wait = Wait::new(call, held.socket.write_timeout()?, libc::EINPROGRESS);
    let unfinished = supervisor.rendezvous.begin(&held.socket, server)?;
    drop(held);
    let dial = Some(Dial::Pending { is_blocking });
    sockets.show(inode, Shown { peer: Some(server), local: None, dial });
    if !is_blocking {
        call.fail(libc::EINPROGRESS);
    }

    let start = Instant::now();
    let verdict = loop {
        match proxy.next(wait.pause()) {
            Ok(Some(Answer::Pending)) => {}
            Ok(Some(verdict)) => break verdict,
            Ok(None) if start.elapsed() < VERDICT_TIME_LIMIT => drop(wait.is_over()),
            Ok(None) => break Answer::TimedOut,
            Err(_) => break Answer::Refused,
        }
    };
    match verdict {
        Answer::Connected => finish(proxy, supervisor, call, inode, unfinished),
        verdict => Err(abort(supervisor, call, inode, error_of(verdict))),
    }
}

fn finish(
    proxy: Conversation,
    supervisor: &Supervisor,
    call: &Call,
    inode: Inode,
    unfinished: Unfinished,
) -> io::Result<Outcome> {
    // First, so that a socket which the app has closed is gone, and wakes no `epoll`.
    supervisor.sockets.release(inode);
    supervisor.sockets.set_dial(inode, Dial::Connected { is_known: !call.is_answered() });
    let far = unfinished.finish().inspect_err(|_| supervisor.sockets.forget(inode))?;
    if proxy.pass(&far).is_err() {
        far.set_linger(Some(Duration::ZERO))?;
    }
    Ok(Outcome::Succeed)
}

fn abort(supervisor: &Supervisor, call: &Call, inode: Inode, error: c_int) -> io::Error {
    supervisor.close_abandoned(|held| held.inode == inode);
    supervisor.sockets.set_dial(inode, Dial::Failed(error));
    if let Some(held) = supervisor.sockets.release(inode) {
        let _ = held.socket.shutdown(Shutdown::Both);
        if !call.is_answered() {
            // The call itself reports it.
            let _ = held.socket.take_error();
            supervisor.sockets.forget(inode);
        }
    }
    io::Error::from_raw_os_error(error)
}

/// A second `connect` must not reach the kernel, which could dial the real address.
fn repeat(supervisor: &Supervisor, inode: Inode, dial: Dial) -> io::Result<Outcome> {
    let error = match dial {
        Dial::Pending { .. } => libc::EALREADY,
        Dial::Connected { is_known: true } => libc::EISCONN,
        Dial::Connected { is_known: false } => {
            supervisor.sockets.set_dial(inode, Dial::Connected { is_known: true });
            return Ok(Outcome::Succeed);
        }
        Dial::Failed(error) => {
            supervisor.sockets.forget(inode);
            error
        }
    };
    Err(io::Error::from_raw_os_error(error))
}

/// A signal has interrupted a blocking dial, and the app asks again.
fn await_earlier_dial(supervisor: &Supervisor, call: &Call, inode: Inode) -> io::Result<Outcome> {
    let mut wait = Wait::new(call, None, 0);
    loop {
        match supervisor.sockets.shown(inode).dial {
            Some(Dial::Pending { .. }) if !wait.is_over() => thread::sleep(REPEAT_PAUSE),
            dial => return repeat(supervisor, inode, dial.unwrap_or(Dial::Failed(libc::EBADF))),
        }
    }
}

/// A lookup over TCP. Its source tells the proxy that the program is launched.
fn dial_name_server(
    supervisor: &Supervisor,
    inode: Inode,
    server: SocketAddr,
) -> io::Result<Outcome> {
    let Some(held) = supervisor.sockets.release(inode) else { return Ok(Outcome::Resume) };
    let in_family = |address| addresses::in_family_of(server, address);
    if supervisor.proxy.is_running() {
        if let Some(source) = in_family((marks::LAUNCHER_ADDRESS, 0).into()) {
            sys::set_bind_address_no_port(&held.socket)?;
            // If the app has bound it, the answers are stand-ins, which work as well.
            let _ = held.socket.bind(&source.into());
        }
        return Ok(Outcome::Resume);
    }
    let mesh = supervisor.proxy.snapshot().unwrap_or_default();
    let upstream =
        mesh.nameservers.iter().copied().find_map(in_family).ok_or(Errno::CONNREFUSED)?;
    held.socket.connect(&upstream.into()).map(|()| Outcome::Succeed)
}

/// Puts a new socket in place of one that the launcher cannot use, or no longer has.
fn replace(
    supervisor: &Supervisor,
    call: &Call,
    old: Option<&Held>,
    server: SocketAddr,
) -> io::Result<Arc<Held>> {
    let socket = Socket::new(Domain::for_address(server), Type::STREAM, None)?;
    let flags = supervisor::holder(call).flags();
    let closes_on_exec = flags.as_ref().map_or(true, |flags| flags & libc::O_CLOEXEC != 0);
    match old {
        Some(old) => {
            socket.set_nonblocking(old.socket.nonblocking()?)?;
            socket.set_tcp_nodelay(old.socket.tcp_nodelay()?)?;
            socket.set_keepalive(old.socket.keepalive()?)?;
            socket.set_read_timeout(old.socket.read_timeout()?)?;
            socket.set_write_timeout(old.socket.write_timeout()?)?;
            supervisor.sockets.release(old.inode);
        }
        None => {
            socket.set_nonblocking(flags.or(Err(Errno::CONNABORTED))? & libc::O_NONBLOCK != 0)?
        }
    }
    supervisor.give_socket(call, socket, Placement::At(call.descriptor()), closes_on_exec)
}

fn error_of(answer: Answer) -> c_int {
    match answer {
        Answer::TimedOut => libc::ETIMEDOUT,
        Answer::Unreachable => libc::EHOSTUNREACH,
        // What a firewall's rule gives, and unlike a server that is down it is no reason to try again.
        Answer::Forbidden => libc::EACCES,
        _ => libc::ECONNREFUSED,
    }
}
