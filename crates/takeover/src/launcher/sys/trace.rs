//! Has a waiting `execve` run another program. A notification cannot change a call's arguments, so
//! this attaches to the thread for a moment, and has it make the call again with others.

use std::{io, mem::zeroed, os::fd::RawFd, thread, time::Duration};

use libc::{c_int, c_long, user_regs_struct};

use super::{Call, checked};

/// The kernel's own error for a call that is always made again.
const RESTART: c_int = 513;
const PAUSE: Duration = Duration::from_millis(1);
const MAX_PAUSES: u32 = 10_000;

/// `program` is a descriptor of the caller's, and `empty` the address of a zero in its memory. The
/// call is still unanswered if the kernel does not let the launcher attach.
pub(in crate::launcher) fn redirect_exec(
    call: &Call,
    program: impl FnOnce() -> io::Result<RawFd>,
    empty: u64,
) -> io::Result<()> {
    // SAFETY: these requests take no pointer.
    let request =
        |request| checked(unsafe { libc::ptrace(request, call.thread, 0_usize, 0_usize) });
    request(libc::PTRACE_SEIZE)?;
    // The thread stays attached after an error, but only until the launcher's thread ends.
    let program = program()?;
    request(libc::PTRACE_INTERRUPT)?;
    call.fail(RESTART);

    // SAFETY: registers are plain numbers.
    let mut registers: user_regs_struct = unsafe { zeroed() };
    // It fails until the thread has stopped. The main thread may be the one to hear of that.
    let mut pauses = 0;
    while let Err(error) = transfer(libc::PTRACE_GETREGSET, call.thread, &mut registers) {
        pauses += 1;
        if pauses == MAX_PAUSES {
            return Err(error);
        }
        thread::sleep(PAUSE);
    }
    let [_, argv, envp, ..] = call.arguments;
    let arguments = [program as u64, empty, argv, envp, libc::AT_EMPTY_PATH as u64];
    set_call(&mut registers, libc::SYS_execveat, arguments);
    transfer(libc::PTRACE_SETREGSET, call.thread, &mut registers)?;
    request(libc::PTRACE_DETACH).map(drop)
}

fn transfer(request: u32, thread: u32, registers: &mut user_regs_struct) -> io::Result<c_long> {
    let mut place = libc::iovec {
        iov_base: std::ptr::from_mut(registers).cast(),
        iov_len: size_of::<user_regs_struct>(),
    };
    // SAFETY: the kernel reads or writes no more than `place` describes.
    checked(unsafe {
        libc::ptrace(request as _, thread, libc::NT_PRSTATUS as usize, &raw mut place)
    })
}

#[cfg(target_arch = "x86_64")]
fn set_call(registers: &mut user_regs_struct, number: c_long, arguments: [u64; 5]) {
    registers.orig_rax = number as u64;
    [registers.rdi, registers.rsi, registers.rdx, registers.r10, registers.r8] = arguments;
}

#[cfg(target_arch = "aarch64")]
fn set_call(registers: &mut user_regs_struct, number: c_long, arguments: [u64; 5]) {
    registers.regs[8] = number as u64;
    registers.regs[..5].copy_from_slice(&arguments);
}
