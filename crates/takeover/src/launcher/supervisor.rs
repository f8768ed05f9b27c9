//! All that the launcher knows of the app, which the answers to its system calls share.

use std::{io, sync::Arc, thread, time::Duration};

use socket2::Socket;

use super::{
    acceptors::Acceptors,
    addresses::AddressBuffer,
    helpers::Helpers,
    memory::Memory,
    outcome,
    processes::{Holder, Inode, Processes},
    proxy::Proxy,
    rendezvous::Rendezvous,
    sockets::{self, Held, Sockets},
    sys::{Call, Placement},
};
use crate::channel::{Question, Trouble};

/// For this long after the app has closed a listener, the launcher's copy may still take calls.
const SWEEP_INTERVAL: Duration = Duration::from_millis(50);

pub(super) struct Supervisor {
    pub(super) proxy: Arc<Proxy>,
    pub(super) processes: Processes,
    pub(super) sockets: Sockets,
    pub(super) acceptors: Acceptors,
    pub(super) rendezvous: Rendezvous,
    pub(super) helpers: Helpers,
}

impl Supervisor {
    pub(super) fn new(proxy: Arc<Proxy>) -> Self {
        Self {
            proxy,
            processes: Processes::default(),
            sockets: Sockets::default(),
            acceptors: Acceptors::default(),
            rendezvous: Rendezvous::default(),
            helpers: Helpers::default(),
        }
    }

    /// The socket that the call is about.
    pub(super) fn inode(&self, call: &Call) -> Option<Inode> {
        self.processes.inode(holder(call))
    }

    pub(super) fn held(&self, call: &Call) -> Option<Arc<Held>> {
        self.sockets.held(self.inode(call)?)
    }

    /// The caller's memory. `None` if the kernel hides it, which `check` is then told.
    pub(super) fn memory(&self, call: &Call) -> io::Result<Option<Memory>> {
        let memory = self.processes.memory(call.thread)?;
        ensure_waiting(call)?;
        if memory.is_none() {
            self.proxy.note_trouble(Trouble::HiddenProcess);
        }
        Ok(memory)
    }

    /// As [`Self::memory`], but it also fills `bytes`. A read that succeeds saves the probe.
    pub(super) fn read(
        &self,
        call: &Call,
        at: u64,
        bytes: &mut [u8],
    ) -> io::Result<Option<Memory>> {
        let direct = Memory::Direct(call.thread);
        if direct.read(at, bytes).is_ok() {
            ensure_waiting(call)?;
            return Ok(Some(direct));
        }
        let Some(memory) = self.memory(call)? else { return Ok(None) };
        memory.read(at, bytes)?;
        Ok(Some(memory))
    }

    /// For a call whose second and third arguments take an address. `None` as for [`Self::memory`].
    pub(super) fn address_buffer(&self, call: &Call) -> io::Result<Option<AddressBuffer>> {
        let [_, at, length_at, ..] = call.arguments;
        let mut room = [0; 4];
        let memory = self.read(call, length_at, &mut room)?;
        let room = i32::from_ne_bytes(room);
        Ok(memory.map(|memory| AddressBuffer { memory, at, length_at, room }))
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
            let _ = outcome::spawn(move || drop(proxy.tell(&Question::ListenersChanged)));
        }
    }

    pub(super) fn keep_sweeping(&self) {
        loop {
            thread::sleep(SWEEP_INTERVAL);
            self.close_abandoned(|_| true);
            self.sockets.reset_left_overs();
            self.sockets.forget_closed(&self.processes);
            self.processes.forget_ended();
        }
    }
}

pub(super) fn holder(call: &Call) -> Holder {
    Holder { thread: call.thread, descriptor: call.descriptor() }
}

/// Once the caller has gone, its thread's number may be another's.
fn ensure_waiting(call: &Call) -> io::Result<()> {
    if call.is_waiting() { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
}
