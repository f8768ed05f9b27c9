//! The memory of one of the app's processes.

use std::{fs::File, io, os::unix::fs::FileExt, sync::Arc};

use rustix::io::Errno;

use super::sys;

#[derive(Clone)]
pub(super) enum Memory {
    /// By its thread's number, which is quicker. Some seccomp profiles refuse that, and it does not
    /// reach a process of another user.
    Direct(u32),
    /// `/proc/PID/mem`, which stays usable after the kernel has hidden the process.
    File(Arc<File>),
}

impl Memory {
    pub(super) fn direct(thread: u32) -> Option<Self> {
        // Nothing is at address 0, and the kernel finds that out only after it has checked the access.
        let error = sys::read_memory(thread, 0, &mut [0]).err()?;
        (Errno::from_io_error(&error) == Some(Errno::FAULT)).then_some(Self::Direct(thread))
    }

    pub(super) fn open(thread: u32) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(format!("/proc/{thread}/mem"))?;
        Ok(Self::File(Arc::new(file)))
    }

    /// The file is for the program that ran when it was opened, and is empty after an `execve`. Until
    /// then, a read of address 0 is an error.
    pub(super) fn is_gone(&self) -> bool {
        matches!(self.read_some(0, &mut [0]), Ok(0))
    }

    pub(super) fn read(&self, at: u64, bytes: &mut [u8]) -> io::Result<()> {
        whole(self.read_some(at, bytes), bytes.len())
    }

    /// Each piece is an address and the bytes for it.
    pub(super) fn write<const N: usize>(&self, pieces: [(u64, &[u8]); N]) -> io::Result<()> {
        let count = match self {
            Self::Direct(thread) => sys::write_memory(*thread, pieces),
            Self::File(file) => pieces.iter().map(|(at, bytes)| file.write_at(bytes, *at)).sum(),
        };
        whole(count, pieces.iter().map(|(_, bytes)| bytes.len()).sum())
    }

    /// A path, without the zero that ends it.
    pub(super) fn read_path(&self, at: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; libc::PATH_MAX as usize];
        let count = self.read_some(at, &mut bytes).ok()?;
        bytes.truncate(bytes[..count].iter().position(|byte| *byte == 0)?);
        Some(bytes)
    }

    /// It stops at the first page that is not mapped.
    fn read_some(&self, at: u64, bytes: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Direct(thread) => sys::read_memory(*thread, at, bytes),
            Self::File(file) => file.read_at(bytes, at),
        }
    }
}

fn whole(count: io::Result<usize>, wanted: usize) -> io::Result<()> {
    if count.is_ok_and(|count| count == wanted) { Ok(()) } else { Err(Errno::FAULT.into()) }
}
