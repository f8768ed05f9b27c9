//! Answers the app's system calls. One thread takes them all, and whatever may have to wait gets a
//! thread of its own.

use std::{io, sync::Arc, thread, time::Duration};

use libc::c_int;
use socket2::{Domain, Socket, Type};

use super::{
    accept, addresses, dial, filter,
    helpers::Helpers,
    listen,
    memory::Memory,
    processes::{Holder, Inode, Processes},
    proxy::Proxy,
    rendezvous::Rendezvous,
    sockets::{self, Dial, Held, Sockets},
    standby_dns,
    sys::{Call, Notifier, Placement},
};
use crate::{
    channel::{Question, Trouble},
    marks,
};

/// For this long after the app has closed a listener, the launcher's copy may still take calls.
const SWEEP_INTERVAL: Duration = Duration::from_millis(50);
const STACK_BYTES: usize = 256 << 10;
const SOCKET_FLAGS: c_int = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;

pub(super) struct Supervisor {
    pub(super) proxy: Arc<Proxy>,
    pub(super) processes: Processes,
    pub(super) sockets: Sockets,
    pub(super) rendezvous: Rendezvous,
    pub(super) helpers: Helpers,
}

/// What becomes of a call. With an error it fails, and if it has had its answer nothing more happens.
pub(super) enum Outcome {
    /// The kernel makes it as the app asked.
    Resume,
    Succeed,
    /// It may have to wait, and so goes on in a thread of its own.
    Later(Work),
}

type Work = Box<dyn FnOnce(&Call) -> io::Result<Outcome> + Send>;

impl Outcome {
    pub(super) fn later(work: impl FnOnce(&Call) -> io::Result<Self> + Send + 'static) -> Self {
        Self::Later(Box::new(work))
    }
}

impl Supervisor {
    pub(super) fn start(notifier: Notifier, proxy: Arc<Proxy>) -> io::Result<()> {
        let notifier: &'static Notifier = Box::leak(Box::new(notifier));
        let supervisor: &'static Self = Box::leak(Box::new(Self {
            proxy: proxy.clone(),
            processes: Processes::default(),
            sockets: Sockets::default(),
            rendezvous: Rendezvous::default(),
            helpers: Helpers::default(),
        }));
        if proxy.speaks_for_container() {
            proxy.report();
            standby_dns::start(proxy);
        }
        spawn(|| supervisor.keep_sweeping())?;
        spawn(move || {
            while let Some(call) = notifier.next() {
                let outcome = supervisor.handle(&call);
                conclude(call, outcome);
            }
        })
    }

    fn handle(&'static self, call: &Call) -> io::Result<Outcome> {
        match call.number {
            libc::SYS_socket => self.make_socket(call),
            libc::SYS_bind => listen::bind(self, call),
            libc::SYS_listen => listen::listen(self, call),
            libc::SYS_accept => accept::accept(self, call, 0),
            libc::SYS_accept4 => accept::accept(self, call, call.arguments[3] as c_int),
            libc::SYS_connect => dial::connect(self, call),
            libc::SYS_getpeername | libc::SYS_getsockname => self.show_address(call),
            libc::SYS_getsockopt => self.show_error(call),
            libc::SYS_execve => Ok(self.helpers.exec(&self.processes, call)),
            libc::SYS_prctl if call.arguments[0] as c_int == libc::PR_SET_NO_NEW_PRIVS => {
                self.helpers.forbid();
                Ok(Outcome::Resume)
            }
            number if number == libc::SYS_prctl || filter::CHANGES_OF_USER.contains(&number) => {
                self.processes.keep_in_sight(call.thread);
                Ok(Outcome::Resume)
            }
            _ => Ok(Outcome::Resume),
        }
    }

    /// The socket that the call is about.
    pub(super) fn inode(&self, call: &Call) -> Option<Inode> {
        self.processes.inode(holder(call))
    }

    pub(super) fn held(&self, call: &Call) -> Option<Arc<Held>> {
        self.sockets.held(self.inode(call)?)
    }

    /// `None` if the kernel hides it, which `check` is then told.
    pub(super) fn memory(&self, call: &Call) -> io::Result<Option<Memory>> {
        let memory = self.processes.memory(call.thread)?;
        if !call.is_waiting() {
            return Err(io::ErrorKind::Interrupted.into());
        }
        if memory.is_none() {
            self.proxy.note_trouble(Trouble::HiddenProcess);
        }
        Ok(memory)
    }

    /// Gives the app a TCP socket, and keeps a copy.
    pub(super) fn give_socket(
        &self,
        call: &Call,
        socket: Socket,
        placement: Placement,
        closes_on_exec: bool,
    ) -> io::Result<Arc<Held>> {
        let inode = sockets::inode_of(&socket)?;
        let descriptor = call.give(&socket, placement, closes_on_exec)?;
        let holder = Holder { thread: call.thread, descriptor };
        self.processes.note_descriptor(holder, || Some(inode));
        Ok(self.sockets.hold(socket, inode, holder))
    }

    /// Lets go of the listeners that the app has closed, so that their ports are closed too.
    pub(super) fn close_abandoned(&self, of_interest: impl Fn(&Held) -> bool) {
        if self.sockets.close_abandoned(&self.processes, of_interest) {
            let proxy = self.proxy.clone();
            let _ = spawn(move || drop(proxy.tell(&Question::ListenersChanged)));
        }
    }

    fn make_socket(&self, call: &Call) -> io::Result<Outcome> {
        let [domain, kind, protocol, ..] = call.arguments.map(|argument| argument as c_int);
        let is_tcp = match (kind & !SOCKET_FLAGS, protocol) {
            // The proxy speaks plain TCP, to which multipath would fall back in any case.
            (libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP | libc::IPPROTO_MPTCP) => true,
            (libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => false,
            _ => return Ok(Outcome::Resume),
        };
        if !self.processes.is_in_pods_network(call.thread) {
            return Ok(Outcome::Resume);
        }
        let socket = Socket::new(Domain::from(domain), Type::from(kind), None)?;
        let closes_on_exec = kind & libc::SOCK_CLOEXEC != 0;
        if is_tcp {
            self.give_socket(call, socket, Placement::AsResult, closes_on_exec)?;
            return Ok(Outcome::Succeed);
        }
        // A hidden process must get stand-in addresses, as the launcher cannot read its dials.
        if self.processes.memory(call.thread)?.is_some() {
            socket.set_ttl_v4(marks::LAUNCHED_TTL)?;
        }
        let descriptor = call.give(&socket, Placement::AsResult, closes_on_exec)?;
        self.processes.note_descriptor(Holder { thread: call.thread, descriptor }, || None);
        Ok(Outcome::Succeed)
    }

    fn show_address(&self, call: &Call) -> io::Result<Outcome> {
        let shown = self.inode(call).map(|inode| self.sockets.shown(inode)).unwrap_or_default();
        let address = match shown.dial {
            _ if call.number == libc::SYS_getsockname => shown.local,
            Some(Dial::Pending { .. } | Dial::Failed(_)) => None,
            Some(Dial::Connected { .. }) | None => shown.peer,
        };
        let Some(address) = address else { return Ok(Outcome::Resume) };
        let Some(memory) = self.memory(call)? else { return Ok(Outcome::Resume) };
        addresses::write(&memory, call.arguments[1], call.arguments[2], address)?;
        Ok(Outcome::Succeed)
    }

    /// `SO_ERROR`. The kernel would call any dial that the launcher has ended a reset.
    fn show_error(&self, call: &Call) -> io::Result<Outcome> {
        let Some(inode) = self.inode(call) else { return Ok(Outcome::Resume) };
        let Some(Dial::Failed(error)) = self.sockets.shown(inode).dial else {
            return Ok(Outcome::Resume);
        };
        let Some(memory) = self.memory(call)? else { return Ok(Outcome::Resume) };
        let [.., value_at, length_at, _] = call.arguments;
        let mut room = [0; 4];
        memory.read(length_at, &mut room)?;
        let length = u32::from_ne_bytes(room).min(4);
        memory.write(value_at, &error.to_ne_bytes()[..length as usize])?;
        memory.write(length_at, &length.to_ne_bytes())?;
        self.sockets.forget(inode);
        Ok(Outcome::Succeed)
    }

    fn keep_sweeping(&self) {
        loop {
            thread::sleep(SWEEP_INTERVAL);
            self.close_abandoned(|_| true);
            self.sockets.forget_closed(&self.processes);
            self.processes.forget_ended();
        }
    }
}

pub(super) fn holder(call: &Call) -> Holder {
    Holder { thread: call.thread, descriptor: call.descriptor() }
}

pub(super) fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().stack_size(STACK_BYTES).spawn(work).map(drop)
}

fn conclude(call: Call, outcome: io::Result<Outcome>) {
    match outcome {
        Ok(Outcome::Resume) => call.resume(),
        Ok(Outcome::Succeed) => call.succeed(),
        Ok(Outcome::Later(work)) => {
            // With no thread the call is dropped, and so fails.
            let _ = spawn(move || {
                let outcome = work(&call);
                conclude(call, outcome);
            });
        }
        Err(error) => call.fail(error.raw_os_error().unwrap_or(libc::EIO)),
    }
}
