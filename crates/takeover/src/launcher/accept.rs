//! `accept`: the launcher takes the connection, and gives it to the app with its real caller's address.

use std::{
    io,
    net::SocketAddr,
    sync::Arc,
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
    addresses::{self, AddressBuffer},
    outcome::{self, Outcome},
    processes::Holder,
    sockets::{self, Held, LeftOver, Shown},
    supervisor::{self, Supervisor},
    sys::{Call, Placement},
    wait::Wait,
};
use crate::{
    callers::{AppDial, Ends},
    channel::Question,
    marks,
};

/// The proxy names the caller just after it has connected, and may be off its core in between.
const CALLER_TIME_LIMIT: Duration = Duration::from_millis(500);
const FIRST_PATIENCE: Duration = Duration::from_micros(500);
const MAX_YIELDS: u32 = 2;
const FIRST_PAUSE: Duration = Duration::from_micros(20);

/// An `accept` of the app's.
#[derive(Clone)]
struct Accept {
    supervisor: &'static Supervisor,
    listener: Arc<Held>,
    flags: c_int,
}

/// What the app wants to know of its caller.
enum Wanted {
    Address(AddressBuffer),
    Nothing,
}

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
    let inode = supervisor.acceptors.inode(&supervisor.processes, supervisor::holder(call));
    let held = inode.and_then(|inode| supervisor.sockets.held(inode));
    let Some(listener) = held.filter(|held| held.is_or_was_listener()) else {
        return Ok(Outcome::Resume);
    };
    if flags & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) != 0 {
        return Err(Errno::INVAL.into());
    }
    let accept = Accept { supervisor, listener, flags };
    if !accept.listener.socket.nonblocking()? {
        return Ok(Outcome::later(move |call| accept.wait_for_caller(call)));
    }
    accept.take(call, Duration::ZERO)?.ok_or(Errno::AGAIN.into())
}

impl Accept {
    fn wait_for_caller(&self, call: &Call) -> io::Result<Outcome> {
        let mut wait = Wait::new(call, self.listener.socket.read_timeout()?, libc::EAGAIN);
        loop {
            // One waiting thread at a time watches the socket, so a caller wakes no more than that.
            if let Some(_watch) = self.listener.watch.try_lock_for(wait.pause())
                && call.is_waiting()
                && let Some(outcome) = self.take(call, wait.pause())?
            {
                return Ok(outcome);
            }
            if wait.is_over() {
                return Ok(Outcome::Succeed);
            }
        }
    }

    /// `None` if no caller comes within `patience`.
    fn take(&self, call: &Call, patience: Duration) -> io::Result<Option<Outcome>> {
        let supervisor = self.supervisor;
        let listener = &self.listener.socket;
        let left_over = self.listener.backlog.lock().pop_front();
        if let Some(LeftOver { socket, peer, .. }) = left_over {
            socket.set_nonblocking(self.flags & libc::SOCK_NONBLOCK != 0)?;
            return self.give(call, self.wanted(call), socket, peer).map(Some);
        }
        let patience = Timespec::try_from(patience).map_err(io::Error::other)?;
        while poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&patience))? > 0 {
            let Some(wanted) = self.wanted(call)? else { return Ok(Some(Outcome::Resume)) };
            // The connection must stay in the kernel's queue, or no event would tell the app of it again.
            if supervisor.acceptors.is_full(supervisor::holder(call)) {
                return Err(Errno::MFILE.into());
            }
            let (socket, peer) = listener.accept4(self.flags | libc::SOCK_CLOEXEC)?;
            let peer = addresses::of_internet(&peer)?;
            let local = addresses::of_internet(&socket.local_addr()?)?;
            if marks::is_stand_in(local.ip()) {
                hand_over(supervisor, socket);
                continue;
            }
            let mut arrival = Arrival { socket, peer, local, ends: None };
            if arrival.settle(supervisor, FIRST_PATIENCE) {
                let (socket, peer) = arrival.named(supervisor)?;
                return self.give(call, Ok(Some(wanted)), socket, peer).map(Some);
            }
            // A longer wait must not hold up the app's other calls.
            let accept = self.clone();
            return Ok(Some(Outcome::later(move |call| {
                arrival.settle(supervisor, CALLER_TIME_LIMIT);
                let (socket, peer) = arrival.named(supervisor)?;
                accept.give(call, accept.wanted(call), socket, peer)
            })));
        }
        Ok(None)
    }

    /// `None` if the kernel hides the app's memory.
    fn wanted(&self, call: &Call) -> io::Result<Option<Wanted>> {
        if call.arguments[1] == 0 {
            return Ok(self.supervisor.memory(call)?.map(|_| Wanted::Nothing));
        }
        Ok(self.supervisor.address_buffer(call)?.map(Wanted::Address))
    }

    /// If the app cannot take the connection now, its next `accept` gets it, if that comes soon.
    fn give(
        &self,
        call: &Call,
        wanted: io::Result<Option<Wanted>>,
        socket: Socket,
        peer: SocketAddr,
    ) -> io::Result<Outcome> {
        let outcome = wanted.and_then(|wanted| match wanted {
            Some(wanted) => self.answer(call, &wanted, &socket, peer),
            None => Ok(Outcome::Resume),
        });
        if !matches!(outcome, Ok(Outcome::Succeed)) {
            self.listener.backlog.lock().push_front(LeftOver {
                socket,
                peer,
                since: Instant::now(),
            });
        }
        outcome
    }

    fn answer(
        &self,
        call: &Call,
        wanted: &Wanted,
        socket: &Socket,
        peer: SocketAddr,
    ) -> io::Result<Outcome> {
        if let Wanted::Address(buffer) = wanted {
            buffer.fill(peer)?;
        }
        let closes_on_exec = self.flags & libc::SOCK_CLOEXEC != 0;
        let descriptor = call.give(socket, Placement::AsResult, closes_on_exec)?;
        let holder = Holder { thread: call.thread, descriptor };
        self.supervisor.processes.note_descriptor(holder, || sockets::inode_of(socket).ok());
        self.supervisor.acceptors.note_given(supervisor::holder(call), descriptor);
        Ok(Outcome::Succeed)
    }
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
        let dial = AppDial { source_port: self.peer.port(), app: self.local };
        let start = Instant::now();
        let mut has_ended = false;
        let mut yields = 0;
        loop {
            let callers = supervisor.proxy.callers();
            self.ends = callers.and_then(|table| table.get(dial));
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
    let _ = outcome::spawn(move || {
        let passed = supervisor.proxy.tell(&Question::HandOver).map(|proxy| proxy.pass(&socket));
        if !matches!(passed, Some(Ok(()))) {
            let _ = socket.set_linger(Some(Duration::ZERO));
        }
    });
}
