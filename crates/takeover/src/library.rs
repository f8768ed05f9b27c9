//! The library that brings a program under the launcher when nobody could put the launcher before its
//! command. The dynamic loader runs [`relaunch`] before the program's own code.
//!
//! It is `unsafe` because it makes system calls by hand. It must need no symbol of any C library, since
//! some programs have a dynamic loader and no such library. If anything fails, the program just runs.

#![cfg_attr(standalone, no_std)]
#![allow(unsafe_code, dead_code)]

use core::{arch::asm, ffi::CStr, slice};

/// The first argument of a launcher that was started from here.
const RELAUNCHED: &CStr = c"borough-relaunched";
const LAUNCHER: &CStr = c"/.borough/launcher";
/// Names another launcher.
const LAUNCHER_VARIABLE: &[u8] = b"BOROUGH_LAUNCHER=";

/// The kernel allows 6 MiB of arguments and variables together. Untouched pages cost nothing.
const TEXT_BYTES: usize = 8 << 20;

/// The number of a system call on x86-64, and on 64-bit Arm.
const fn number(x86_64: usize, arm: usize) -> usize {
    if cfg!(target_arch = "x86_64") { x86_64 } else { arm }
}

const CLOSE: usize = number(3, 57);
const EXECVE: usize = number(59, 221);
const MMAP: usize = number(9, 222);
const OPENAT: usize = number(257, 56);
const READ: usize = number(0, 63);
const READLINKAT: usize = number(267, 78);
const AT_FDCWD: usize = -100_isize as usize;

#[cfg_attr(standalone, used, unsafe(link_section = ".init_array"))]
static CONSTRUCTOR: extern "C" fn() = constructor;

extern "C" fn constructor() {
    relaunch();
}

/// glibc asks this of a library in `LD_AUDIT`. With 0 it drops the library and says nothing.
#[cfg_attr(standalone, unsafe(no_mangle))]
pub extern "C" fn la_version(_: u32) -> u32 {
    0
}

/// Returns only if the program is to run as it is.
fn relaunch() -> Option<()> {
    let arguments = read(c"/proc/self/cmdline")?;
    if strip_prefix(arguments, RELAUNCHED.to_bytes_with_nul()).is_some() {
        return None;
    }
    let variables = read(c"/proc/self/environ")?;
    let launcher = strings(variables)
        .find_map(|variable| strip_prefix(variable, LAUNCHER_VARIABLE))
        .unwrap_or(LAUNCHER.to_bytes_with_nul());

    let program = allocate::<u8>(4096)?;
    let link = c"/proc/self/exe".as_ptr() as usize;
    // SAFETY: the kernel writes no more than `program` holds, less the zero that ends it.
    unsafe { syscall(READLINKAT, [AT_FDCWD, link, program.as_mut_ptr() as usize, 4095, 0, 0]) }?;

    let argv = allocate::<usize>(arguments.len() + 3)?;
    let (first, rest) = argv.split_first_chunk_mut()?;
    *first = [RELAUNCHED.as_ptr() as usize, program.as_ptr() as usize];
    point_at(arguments, rest);
    let envp = allocate::<usize>(variables.len() + 1)?;
    point_at(variables, envp);
    let [path, argv, envp] =
        [launcher.as_ptr() as usize, argv.as_ptr() as usize, envp.as_ptr() as usize];
    // SAFETY: each string ends in a zero, and so do both lists.
    unsafe { syscall(EXECVE, [path, argv, envp, 0, 0, 0]) }.map(drop)
}

/// Each with the zero that ends it.
fn strings(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|byte| *byte == 0)
}

fn point_at(text: &[u8], pointers: &mut [usize]) {
    for (pointer, string) in pointers.iter_mut().zip(strings(text)) {
        *pointer = string.as_ptr() as usize;
    }
}

/// That of slices would call the C library's `memcmp`.
fn strip_prefix<'a>(text: &'a [u8], prefix: &[u8]) -> Option<&'a [u8]> {
    let (head, rest) = text.split_at_checked(prefix.len())?;
    head.iter().zip(prefix).all(|(a, b)| a == b).then_some(rest)
}

fn read(path: &CStr) -> Option<&'static [u8]> {
    let buffer = allocate::<u8>(TEXT_BYTES)?;
    // SAFETY: the kernel only reads the path.
    let file = unsafe { syscall(OPENAT, [AT_FDCWD, path.as_ptr() as usize, 0, 0, 0, 0]) }?;
    let mut length = 0;
    let last = loop {
        let free = buffer.get_mut(length..)?;
        // SAFETY: the kernel writes no more than `free` holds.
        match unsafe { syscall(READ, [file, free.as_mut_ptr() as usize, free.len(), 0, 0, 0]) } {
            Some(count @ 1..) => length += count,
            last => break last,
        }
    };
    // SAFETY: the descriptor was opened above.
    unsafe { syscall(CLOSE, [file, 0, 0, 0, 0, 0]) };
    last.and(buffer.get(..length))
}

/// Zeroed. `T` is a plain number.
fn allocate<T>(count: usize) -> Option<&'static mut [T]> {
    const READ_WRITE: usize = 3;
    const PRIVATE_ANONYMOUS_UNRESERVED: usize = 0x4022;
    let request = [0, count * size_of::<T>(), READ_WRITE, PRIVATE_ANONYMOUS_UNRESERVED, !0, 0];
    // SAFETY: the mapping is new, aligned to a page, of this size, and never unmapped.
    unsafe { Some(slice::from_raw_parts_mut(syscall(MMAP, request)? as *mut T, count)) }
}

/// # Safety
///
/// The arguments must be valid for that call.
unsafe fn syscall(number: usize, [a, b, c, d, e, f]: [usize; 6]) -> Option<usize> {
    let outcome: usize;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller's promise, and the kernel's calling convention.
    unsafe {
        asm!("syscall", inlateout("rax") number => outcome, in("rdi") a, in("rsi") b, in("rdx") c,
            in("r10") d, in("r8") e, in("r9") f, lateout("rcx") _, lateout("r11") _,
            options(nostack));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the caller's promise, and the kernel's calling convention.
    unsafe {
        asm!("svc 0", in("x8") number, inlateout("x0") a => outcome, in("x1") b, in("x2") c,
            in("x3") d, in("x4") e, in("x5") f, options(nostack));
    }
    (outcome as isize >= 0).then_some(outcome)
}

/// Nothing above can panic, and the linker refuses the library if that changes.
#[cfg(standalone)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    unsafe extern "C" {
        safe fn the_library_must_not_panic() -> !;
    }
    the_library_must_not_panic()
}
