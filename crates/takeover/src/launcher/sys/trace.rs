//! Has a waiting `execve` run another program. A notification cannot change a call's arguments, so
//! this attaches to the thread for a moment, and has it make the call again with others.

use std::{io, os::fd::RawFd, thread, time::Duration};

use libc::{c_int, user_regs_struct};

use super::{errno::checked, seccomp::Call};

/// The kernel's own error for a call that is always made again.
const RESTART: c_int = 513;
const PAUSE: Duration = Duration::from_millis(1);
const MAX_PAUSES: u32 = 10_000;

/// Where a call's number and first five arguments are among a thread's registers, counted in words.
struct Layout {
    word_bytes: usize,
    number: usize,
    arguments: [usize; 5],
}

/// `orig_rax`, and then `rdi`, `rsi`, `rdx`, `r10` and `r8`.
#[cfg(target_arch = "x86_64")]
const LAYOUT_64: Layout = Layout { word_bytes: 8, number: 15, arguments: [14, 13, 12, 7, 9] };
/// `orig_eax`, and then `ebx`, `ecx`, `edx`, `esi` and `edi`.
#[cfg(target_arch = "x86_64")]
const LAYOUT_32: Layout = Layout { word_bytes: 4, number: 11, arguments: [0, 1, 2, 3, 4] };
#[cfg(target_arch = "aarch64")]
const LAYOUT_64: Layout = Layout { word_bytes: 8, number: 8, arguments: [0, 1, 2, 3, 4] };
#[cfg(target_arch = "aarch64")]
const LAYOUT_32: Layout = Layout { word_bytes: 4, number: 7, arguments: [0, 1, 2, 3, 4] };

/// `execveat` is the caller's number for that call, `program` one of its descriptors, and `empty` the
/// address of a zero in its memory, as `argv` and `envp` are of those lists. The call is still
/// unanswered if the kernel does not let the launcher attach.
pub(in crate::launcher) fn redirect_exec(
    call: &Call,
    execveat: u32,
    program: impl FnOnce() -> io::Result<RawFd>,
    [empty, argv, envp]: [u64; 3],
) -> io::Result<()> {
    // SAFETY: these requests take no pointer.
    let request =
        |request| checked(unsafe { libc::ptrace(request, call.thread, 0_usize, 0_usize) });
    request(libc::PTRACE_SEIZE)?;
    // The thread stays attached after an error, but only until the launcher's thread ends.
    let program = program()?;
    request(libc::PTRACE_INTERRUPT)?;
    call.fail(RESTART);

    let mut registers = [0; size_of::<user_regs_struct>()];
    let length = read_once_stopped(call.thread, &mut registers)?;
    // The kernel gives the shorter set for a thread that runs 32-bit code.
    let layout = if length < registers.len() { LAYOUT_32 } else { LAYOUT_64 };
    let arguments = [program as u64, empty, argv, envp, libc::AT_EMPTY_PATH as u64];
    layout.set(&mut registers, layout.number, execveat.into());
    for (index, argument) in layout.arguments.into_iter().zip(arguments) {
        layout.set(&mut registers, index, argument);
    }
    transfer(libc::PTRACE_SETREGSET, call.thread, &mut registers[..length])?;
    request(libc::PTRACE_DETACH).map(drop)
}

/// This tries until it succeeds, as the main thread may be the one to hear that the thread has stopped.
fn read_once_stopped(thread: u32, registers: &mut [u8]) -> io::Result<usize> {
    for _ in 1..MAX_PAUSES {
        if let Ok(length) = transfer(libc::PTRACE_GETREGSET, thread, registers) {
            return Ok(length);
        }
        thread::sleep(PAUSE);
    }
    transfer(libc::PTRACE_GETREGSET, thread, registers)
}

/// Returns the number of bytes.
fn transfer(request: u32, thread: u32, registers: &mut [u8]) -> io::Result<usize> {
    let mut place =
        libc::iovec { iov_base: registers.as_mut_ptr().cast(), iov_len: registers.len() };
    // SAFETY: the kernel reads or writes no more than `place` describes.
    checked(unsafe {
        libc::ptrace(request as _, thread, libc::NT_PRSTATUS as usize, &raw mut place)
    })?;
    Ok(place.iov_len)
}

impl Layout {
    fn set(&self, registers: &mut [u8], index: usize, value: u64) {
        let register = &mut registers[index * self.word_bytes..][..self.word_bytes];
        register.copy_from_slice(&value.to_le_bytes()[..self.word_bytes]);
    }
}
