//! `accept`: the launcher takes the connection, and gives it to the app with its real caller's address.

use std::{
    collections::VecDeque,
    io,
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use libc::c_int;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};
use socket2::Socket;

use super::{
    addresses,
    memory::Memory,
    processes::Holder,
    sockets::{self, Held, Shown},
    supervisor::{self, Outcome, Supervisor},
    sys::{Call, Placement},
    wait::Wait,
};
use crate::{callers::Ends, channel::Question, marks};

/// The proxy names the caller just after it has connected, and may be off its core in between.
const CALLER_TIME_LIMIT: Duration = Duration::from_millis(500);
const FIRST_PATIENCE: Duration = Duration::from_micros(500);
const MAX_YIELDS: u32 = 2;
const FIRST_PAUSE: Duration = Duration::from_micros(20);

type Backlog = VecDeque<(Socket, SocketAddr)>;

/// A connection that the launcher has taken, with its ends as the kernel has them.
struct Arrival {
    socket: Socket,
    peer: SocketAddr,
    local: SocketAddr,
    /// As the proxy has named them.
    ends: Option<Ends>,
}

pub(super) fn accept(
    supervisor: &'static Supervisor,
    call: &Call,
    flags: c_int,
) -> io::Result<Outcome> {
    let held = supervisor.held(call).filter(|held| held.is_listener());
    let Some(held) = held else { return Ok(Outcome::Resume) };
    if flags & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) != 0 {
        return Err(Errno::INVAL.into());
    }
    if !held.socket.nonblocking()? {
        return Ok(Outcome::later(move |call| wait_for_caller(supervisor, call, &held, flags)));
    }
    // The lock is taken only if a thread has been waiting since the socket was a blocking one.
    let mut none = Backlog::new();
    let mut backlog = held.backlog.try_lock();
    let backlog = backlog.as_deref_mut().unwrap_or(&mut none);
    take(supervisor, call, &held, backlog, flags, Duration::ZERO)?.ok_or(Errno::AGAIN.into())
}

fn wait_for_caller(
    supervisor: &'static Supervisor,
    call: &Call,
    held: &Held,
    flags: c_int,
) -> io::Result<Outcome> {
    let mut wait = Wait::new(call, held.socket.read_timeout()?, libc::EAGAIN);
    loop {
        // One waiting thread at a time watches the socket, so a caller wakes no more than that.
        if let Some(mut backlog) = held.backlog.try_lock_for(wait.pause())
            && call.is_waiting()
            && let Some(outcome) = take(supervisor, call, held, &mut backlog, flags, wait.pause())?
        {
            return Ok(outcome);
        }
        if wait.is_over() {
            return Ok(Outcome::Succeed);
        }
    }
}

/// `None` if no caller comes within `patience`.
fn take(
    supervisor: &'static Supervisor,
    call: &Call,
    held: &Held,
    backlog: &mut Backlog,
    flags: c_int,
    patience: Duration,
) -> io::Result<Option<Outcome>> {
    let patience = Timespec::try_from(patience).map_err(io::Error::other)?;
    while backlog.is_empty() {
        if poll(&mut [PollFd::new(&held.socket, PollFlags::IN)], Some(&patience))? == 0 {
            return Ok(None);
        }
        let Some(memory) = supervisor.memory(call)? else { return Ok(Some(Outcome::Resume)) };
        let (socket, peer) = held.socket.accept4(flags | libc::SOCK_CLOEXEC)?;
        let peer = addresses::of_internet(&peer)?;
        let local = addresses::of_internet(&socket.local_addr()?)?;
        if marks::is_stand_in(local.ip()) {
            hand_over(supervisor, socket);
            continue;
        }
        let mut arrival = Arrival { socket, peer, local, ends: None };
        if arrival.settle(supervisor, FIRST_PATIENCE) {
            backlog.push_back(arrival.named(supervisor)?);
            return give(supervisor, call, Some(memory), backlog, flags).map(Some);
        }
        // A longer wait must not hold up the app's other calls.
        return Ok(Some(Outcome::later(move |call| {
            arrival.settle(supervisor, CALLER_TIME_LIMIT);
            let mut alone = Backlog::from([arrival.named(supervisor)?]);
            give(supervisor, call, supervisor.memory(call)?, &mut alone, flags)
        })));
    }
    give(supervisor, call, supervisor.memory(call)?, backlog, flags).map(Some)
}

/// The connection stays in the backlog if the app cannot take it now.
fn give(
    supervisor: &Supervisor,
    call: &Call,
    memory: Option<Memory>,
    backlog: &mut Backlog,
    flags: c_int,
) -> io::Result<Outcome> {
    let Some(((socket, peer), memory)) = backlog.front().zip(memory) else {
        return Ok(Outcome::Resume);
    };
    let [_, at, length_at, ..] = call.arguments;
    if at != 0 {
        addresses::write(&memory, at, length_at, *peer)?;
    }
    let descriptor = call.give(socket, Placement::AsResult, flags & libc::SOCK_CLOEXEC != 0)?;
    let holder = Holder { thread: call.thread, descriptor };
    supervisor.processes.note_descriptor(holder, || sockets::inode_of(socket).ok());
    backlog.pop_front();
    Ok(Outcome::Succeed)
}

impl Arrival {
    /// Of any other caller, the kernel knows the truth.
    fn is_from_proxy(&self) -> bool {
        let source = self.peer.ip().to_canonical();
        !source.is_loopback() || source == marks::PROXY_SOURCE
    }

    /// Waits until the proxy has named the caller, or never will. It does so before it sends anything.
    fn settle(&mut self, supervisor: &Supervisor, patience: Duration) -> bool {
        if !self.is_from_proxy() {
            return true;
        }
        let start = Instant::now();
        let mut has_ended = false;
        let mut yields = 0;
        loop {
            let callers = supervisor.proxy.callers();
            self.ends = callers.and_then(|table| table.get(self.peer.port(), self.local.port()));
            if self.ends.is_some() || has_ended {
                return true;
            }
            if start.elapsed() > patience {
                return false;
            }
            // On one core, the proxy has most likely lost its turn to the app that it woke.
            if yields < MAX_YIELDS {
                yields += 1;
                thread::yield_now();
                continue;
            }
            let pause = Timespec::try_from(FIRST_PAUSE + start.elapsed() / 4).unwrap_or_default();
            has_ended =
                poll(&mut [PollFd::new(&self.socket, PollFlags::RDHUP)], Some(&pause)) != Ok(0);
        }
    }

    /// With the caller that the app is to see.
    fn named(self, supervisor: &Supervisor) -> io::Result<(Socket, SocketAddr)> {
        if !self.is_from_proxy() {
            return Ok((self.socket, self.peer));
        }
        let ends = self.ends;
        let in_family = |address| addresses::in_family_of(self.peer, address);
        let unknown = marks::unknown_caller(self.peer.ip().to_canonical().is_ipv4());
        let peer = ends
            .and_then(|ends| in_family(ends.caller))
            .or_else(|| in_family((unknown, self.peer.port()).into()))
            .ok_or(Errno::CONNABORTED)?;
        let local = ends.and_then(|ends| in_family(ends.local));
        let shown = Shown { peer: Some(peer), local, dial: None };
        supervisor.sockets.show(sockets::inode_of(&self.socket)?, shown);
        Ok((self.socket, peer))
    }
}

/// A program outside the launcher has dialled a Service at a port that the app has on all addresses.
/// That call is for the Service, and must not reach the app.
fn hand_over(supervisor: &'static Supervisor, socket: Socket) {
    let _ = supervisor::spawn(move || {
        let passed = supervisor.proxy.tell(&Question::HandOver).map(|proxy| proxy.pass(&socket));
        if !matches!(passed, Some(Ok(()))) {
            let _ = socket.set_linger(Some(Duration::ZERO));
        }
    });
}
