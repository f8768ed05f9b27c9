//! The preloaded library: it stands in for `bind` and `connect`.
//!
//! It is `unsafe` because it exports C functions that take pointers. It links no C library and
//! uses only symbols that glibc and musl both have, so one file serves both. It allocates nothing
//! and keeps no state, so it is safe after a fork and in any thread.

#![cfg_attr(standalone, no_std)]
#![allow(unsafe_code, dead_code)]

#[cfg(standalone)]
#[path = "wire.rs"]
mod wire;

use core::{
    ffi::{CStr, c_char, c_int, c_long},
    net::{IpAddr, SocketAddr, SocketAddrV4},
};

#[cfg(not(standalone))]
use crate::wire;
use wire::Question;

/// The number of a system call on x86-64, and on 64-bit Arm.
const fn number(x86_64: c_long, arm: c_long) -> c_long {
    if cfg!(target_arch = "x86_64") { x86_64 } else { arm }
}

const BIND: c_long = number(49, 200);
const CLOSE: c_long = number(3, 57);
const CONNECT: c_long = number(42, 203);
const GETSOCKOPT: c_long = number(55, 209);
const RECVFROM: c_long = number(45, 207);
const SENDTO: c_long = number(44, 206);
const SETSOCKOPT: c_long = number(54, 208);
const SOCKET: c_long = number(41, 198);

const AF_UNIX: u16 = 1;
const SOCK_STREAM_CLOEXEC: usize = 0o2_000_001;
const MSG_NOSIGNAL: usize = 0x4000;
const MSG_WAITALL: usize = 0x100;
const SO_PROTOCOL: (usize, usize) = (1, 38);
const SO_TIMEOUTS: [(usize, usize); 2] = [(1, 20), (1, 21)];
const IPV6_V6ONLY: (usize, usize) = (41, 26);
const TCP_AND_MPTCP: [c_int; 2] = [6, 262];
const EINTR: c_int = 4;
/// What a socket that is IPv6 only, or tied to a device, says to a dial of IPv4's loopback.
const EINVAL_AND_ENETUNREACH: [c_int; 2] = [22, 101];

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
    fn getenv(name: *const c_char) -> *const c_char;
    safe fn __errno_location() -> *mut c_int;
    safe fn abort() -> !;
}

/// # Safety
///
/// `address` must be null, or point to `length` bytes.
#[cfg_attr(standalone, unsafe(no_mangle))]
pub unsafe extern "C" fn bind(fd: c_int, address: *const u8, length: u32) -> c_int {
    // SAFETY: the caller's promise.
    let asked = unsafe { read(address, length) };
    let moved = asked.and_then(|asked| {
        let question = Question::of_bind(asked, || option(fd, IPV6_V6ONLY) != Some(0))?;
        ask_about(fd, question)?;
        Some(wire::write_moved(question.moved_to()?, asked))
    });
    match moved {
        Some((bytes, length)) => with_address(BIND, fd, bytes.as_ptr(), length),
        None => with_address(BIND, fd, address, length as usize),
    }
}

/// # Safety
///
/// `address` must be null, or point to `length` bytes.
#[cfg_attr(standalone, unsafe(no_mangle))]
pub unsafe extern "C" fn connect(fd: c_int, address: *const u8, length: u32) -> c_int {
    // SAFETY: the caller's promise.
    let asked = unsafe { read(address, length) }.filter(|asked| !is_local(asked.ip()));
    let instead = asked.and_then(|asked| {
        Some(wire::write_address(ask_about(fd, Question::Connect(asked))?.into(), asked))
    });
    if let Some((bytes, length)) = instead {
        let outcome = with_address(CONNECT, fd, bytes.as_ptr(), length);
        if outcome == 0 || !EINVAL_AND_ENETUNREACH.contains(&errno()) {
            return outcome;
        }
    }
    with_address(CONNECT, fd, address, length as usize)
}

fn is_local(ip: IpAddr) -> bool {
    match ip.to_canonical() {
        IpAddr::V4(ip) => matches!(ip.octets(), [0, ..] | [127, 0 | 127, ..]),
        IpAddr::V6(ip) => ip.is_loopback() || ip.is_unspecified(),
    }
}

/// # Safety
///
/// `address` must be null, or point to `length` bytes.
unsafe fn read(address: *const u8, length: u32) -> Option<SocketAddr> {
    let length = (!address.is_null()).then_some(wire::ADDRESS_BYTES.min(length as usize))?;
    // SAFETY: the caller's promise.
    wire::read_address(unsafe { core::slice::from_raw_parts(address, length) })
}

fn with_address(call: c_long, fd: c_int, address: *const u8, length: usize) -> c_int {
    // SAFETY: the kernel only reads the address, and checks the pointer.
    unsafe { syscall(call, c_long::from(fd), address, length) as c_int }
}

fn option(fd: c_int, (level, name): (usize, usize)) -> Option<c_int> {
    let (mut value, mut length) = (0, size_of::<c_int>() as u32);
    // SAFETY: the kernel writes no more than `length` bytes to `value`.
    let outcome = unsafe {
        syscall(GETSOCKOPT, c_long::from(fd), level, name, &raw mut value, &raw mut length)
    };
    (outcome == 0).then_some(value)
}

fn errno() -> c_int {
    // SAFETY: it is this thread's own, and always valid.
    unsafe { *__errno_location() }
}

/// `None` for a socket that is not TCP, and whenever the proxy does not answer.
fn ask_about(fd: c_int, question: Question) -> Option<SocketAddrV4> {
    let before = errno();
    let is_tcp = option(fd, SO_PROTOCOL).is_some_and(|protocol| TCP_AND_MPTCP.contains(&protocol));
    // SAFETY: no pointer is passed.
    let proxy = is_tcp
        .then(|| unsafe { syscall(SOCKET, usize::from(AF_UNIX), SOCK_STREAM_CLOEXEC, 0usize) });
    let answer = proxy.filter(|proxy| *proxy >= 0).and_then(|proxy| {
        let answer = converse(proxy, question);
        // SAFETY: the descriptor was made above.
        unsafe { syscall(CLOSE, proxy) };
        answer
    });
    // SAFETY: it is this thread's own, and always valid.
    unsafe { *__errno_location() = before };
    answer
}

fn converse(proxy: c_long, question: Question) -> Option<SocketAddrV4> {
    // SAFETY: getenv takes a C string, and gives null or one that stays while it is copied here.
    let path = unsafe {
        let named = getenv(wire::SOCKET_VARIABLE.as_ptr());
        if named.is_null() { wire::SOCKET } else { CStr::from_ptr(named) }
    };
    let mut address = [0; 110];
    address[..2].copy_from_slice(&AF_UNIX.to_ne_bytes());
    address[2..].get_mut(..path.count_bytes())?.copy_from_slice(path.to_bytes());

    let (limit, question, mut answer) =
        ([wire::TIME_LIMIT_SECONDS, 0], question.encode(), [0; wire::ANSWER_BYTES]);
    for (level, name) in SO_TIMEOUTS {
        // SAFETY: the kernel reads a `timeval`, which is two 64-bit numbers.
        unsafe { syscall(SETSOCKOPT, proxy, level, name, &raw const limit, size_of_val(&limit)) };
    }
    let done = |call: &mut dyn FnMut() -> c_long| {
        // Bounded, since each try starts the time limit anew.
        (0..8).map(|_| call()).find(|outcome| *outcome >= 0 || errno() != EINTR)
    };
    let is_connected = done(&mut || {
        with_address(CONNECT, proxy as c_int, address.as_ptr(), address.len()).into()
    })? == 0;
    // SAFETY: the kernel reads just `question`.
    let mut send = || unsafe {
        syscall(SENDTO, proxy, question.as_ptr(), question.len(), MSG_NOSIGNAL, 0usize, 0usize)
    };
    // SAFETY: the kernel writes just `answer`.
    let mut receive = || unsafe {
        syscall(RECVFROM, proxy, answer.as_mut_ptr(), answer.len(), MSG_WAITALL, 0usize, 0usize)
    };
    let is_answered =
        is_connected && done(&mut send)? > 0 && done(&mut receive)? == wire::ANSWER_BYTES as c_long;
    wire::decode_answer(answer).filter(|_| is_answered)
}

#[cfg(standalone)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    abort()
}
