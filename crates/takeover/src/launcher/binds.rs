//! Changes the address of a `bind` in the app's memory while the call waits, and changes it back
//! afterwards. The kernel then makes the call itself, on the app's own socket with all its options.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, MetadataExt},
};

use super::{
    ask,
    sys::{self, Call, Kind, Listener},
};
use crate::wire::{self, Question};

const MAX_REMEMBERED: usize = 256;
/// The family and the port come before this, and are never changed.
const HEAD: usize = 4;

#[derive(Default)]
struct Supervisor {
    /// By inode. Nothing else tells another process whether a socket is IPv6 only.
    v6_only: VecDeque<(u64, bool)>,
    changed: VecDeque<Change>,
}

struct Change {
    thread: u32,
    socket: u64,
    memory: File,
    at: u64,
    before: Vec<u8>,
    after: Vec<u8>,
}

/// Whatever goes wrong, the call goes on as the app made it.
pub(super) fn supervise(listener: &Listener) {
    let mut supervisor = Supervisor::default();
    while let Some(call) = listener.next() {
        let outcome = supervisor.handle(&call, listener);
        if outcome.is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied) {
            ask(Question::NoAccess);
        }
        listener.resume(&call);
    }
}

impl Supervisor {
    fn handle(&mut self, call: &Call, listener: &Listener) -> io::Result<()> {
        let path = format!("/proc/{}/fd/{}", call.thread, call.arguments[0] as i32);
        let socket = fs::metadata(&path)?.ino();
        // A thread that makes another call is done with its bind, and so is a socket that listens.
        self.changed.retain(|change| {
            let is_done = change.thread == call.thread
                || (call.kind == Kind::Listen && change.socket == socket);
            if is_done {
                change.undo();
            }
            !is_done
        });
        if call.kind == Kind::Listen || !sys::is_tcp(&path) {
            return Ok(());
        }
        let memory =
            File::options().read(true).write(true).open(format!("/proc/{}/mem", call.thread))?;
        if !listener.is_waiting(call) {
            // The thread's number may be another's by now.
            return Ok(());
        }
        if call.kind == Kind::SetV6Only {
            let mut value = [0; 4];
            memory.read_exact_at(&mut value, call.arguments[3])?;
            remember(&mut self.v6_only, (socket, value != [0; 4]));
            return Ok(());
        }
        self.move_bind(call, socket, memory)
    }

    fn move_bind(&mut self, call: &Call, socket: u64, memory: File) -> io::Result<()> {
        let mut given = vec![0; wire::ADDRESS_BYTES.min(call.arguments[2] as u32 as usize)];
        memory.read_exact_at(&mut given, call.arguments[1])?;
        let is_v6_only =
            || self.v6_only.iter().rfind(|(inode, _)| *inode == socket).is_some_and(|(_, is)| *is);
        let moved =
            wire::read_address(&given).filter(|_| !wire::is_moved(&given)).and_then(|asked| {
                let question = Question::of_bind(asked, is_v6_only)?;
                ask(question)?;
                Some((asked, question.moved_to()?))
            });
        let Some((asked, moved)) = moved else { return Ok(()) };

        let (bytes, length) = wire::write_moved(moved, asked);
        let changed = HEAD..length.min(given.len());
        let (before, after) = (given[changed.clone()].to_vec(), bytes[changed].to_vec());
        let at = call.arguments[1] + HEAD as u64;
        memory.write_all_at(&after, at)?;
        remember(
            &mut self.changed,
            Change { thread: call.thread, socket, memory, at, before, after },
        );
        Ok(())
    }
}

impl Change {
    /// An app may use the same address for its next socket, with another port or for UDP.
    fn undo(&self) {
        let mut now = vec![0; self.after.len()];
        if self.memory.read_exact_at(&mut now, self.at).is_ok() && now == self.after {
            // It fails only if the app has gone.
            let _ = self.memory.write_all_at(&self.before, self.at);
        }
    }
}

fn remember<T>(list: &mut VecDeque<T>, item: T) {
    list.push_back(item);
    list.drain(..list.len().saturating_sub(MAX_REMEMBERED));
}
