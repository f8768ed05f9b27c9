//! The seccomp filter. Reads, writes and all other calls on an open connection pass untouched.

use std::{io, mem::offset_of};

use libc::{c_int, c_long, seccomp_data, sock_filter};

use super::{addresses, sys::Notifier};

const AUDIT_ARCH: u32 = if cfg!(target_arch = "x86_64") { 0xc000_003e } else { 0xc000_00b7 };
/// The first that can give a call a descriptor and its result in one step.
const OLDEST_KERNEL: [u32; 2] = [5, 14];

/// After any of these, the kernel may hide the process from the launcher.
pub(super) const CHANGES_OF_USER: [c_long; 8] = [
    libc::SYS_setuid,
    libc::SYS_setgid,
    libc::SYS_setreuid,
    libc::SYS_setregid,
    libc::SYS_setresuid,
    libc::SYS_setresgid,
    libc::SYS_setfsuid,
    libc::SYS_setfsgid,
];

struct Rule {
    call: c_long,
    conditions: Vec<Condition>,
    action: u32,
}

/// The argument at `index` is `value` in the bits of `mask`.
struct Condition {
    index: usize,
    mask: u32,
    value: u32,
}

/// For this thread, and all that it starts.
pub(super) fn install() -> io::Result<Notifier> {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let version = release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok());
    if version.lt(OLDEST_KERNEL) {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let mut rules = rules();
    match Notifier::install(&compile(&rules)) {
        // Without privilege, the kernel takes a filter only from a thread that gives up setuid bits.
        Err(error) if error.raw_os_error() == Some(libc::EACCES) => {
            rustix::thread::set_no_new_privs(true)?;
            rules.push(hold(libc::SYS_execve, []));
            rules.push(hold(libc::SYS_prctl, [is(0, libc::PR_SET_NO_NEW_PRIVS)]));
            Notifier::install(&compile(&rules))
        }
        installed => installed,
    }
}

fn rules() -> Vec<Rule> {
    let fast_open = |index| {
        let flag = libc::MSG_FASTOPEN as u32;
        [Condition { index, mask: flag, value: flag }]
    };
    let mut rules = vec![
        // These would dial with no `connect`. Programs meet the same errors on many nodes, and
        // fall back.
        refuse(libc::SYS_sendto, fast_open(3), libc::EOPNOTSUPP),
        refuse(libc::SYS_sendmsg, fast_open(2), libc::EOPNOTSUPP),
        refuse(libc::SYS_sendmmsg, fast_open(3), libc::EOPNOTSUPP),
        refuse(libc::SYS_io_uring_setup, [], libc::EPERM),
        hold(libc::SYS_socket, [is(0, libc::AF_INET)]),
        hold(libc::SYS_socket, [is(0, libc::AF_INET6)]),
        hold(libc::SYS_bind, []),
        hold(libc::SYS_listen, []),
        hold(libc::SYS_accept, []),
        hold(libc::SYS_accept4, []),
        hold(libc::SYS_connect, []),
        hold(libc::SYS_getpeername, []),
        hold(libc::SYS_getsockopt, [is(1, libc::SOL_SOCKET), is(2, libc::SO_ERROR)]),
        hold(libc::SYS_prctl, [is(0, libc::PR_SET_DUMPABLE), is(1, 0)]),
    ];
    if rustix::process::geteuid().is_root() {
        rules.extend(CHANGES_OF_USER.map(|call| hold(call, [])));
    }
    // With IPv4 alone, the kernel's own answer is always the right one.
    if addresses::pod_has_ipv6() {
        rules.push(hold(libc::SYS_getsockname, []));
    }
    rules
}

fn hold<const N: usize>(call: c_long, conditions: [Condition; N]) -> Rule {
    Rule { call, conditions: conditions.into(), action: libc::SECCOMP_RET_USER_NOTIF }
}

fn refuse<const N: usize>(call: c_long, conditions: [Condition; N], error: c_int) -> Rule {
    Rule { call, conditions: conditions.into(), action: libc::SECCOMP_RET_ERRNO | error as u32 }
}

fn is(index: usize, value: c_int) -> Condition {
    Condition { index, mask: u32::MAX, value: value as u32 }
}

fn compile(rules: &[Rule]) -> Vec<sock_filter> {
    let step = |code: u32, k: u32| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let load = |offset: usize| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32);
    let skip_unless = |value: u32, count: usize| sock_filter {
        jf: count as u8,
        ..step(libc::BPF_JMP | libc::BPF_JEQ, value)
    };
    let allow = step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW);

    let is_native = sock_filter { jt: 1, ..skip_unless(AUDIT_ARCH, 0) };
    let mut program = vec![load(offset_of!(seccomp_data, arch)), is_native, allow];
    for rule in rules {
        // Each condition takes three steps, and the action one.
        let steps_after = |done: usize| 3 * (rule.conditions.len() - done) + 1;
        program.push(load(offset_of!(seccomp_data, nr)));
        program.push(skip_unless(rule.call as u32, steps_after(0)));
        for (done, condition) in rule.conditions.iter().enumerate() {
            program.push(load(offset_of!(seccomp_data, args) + 8 * condition.index));
            program.push(step(libc::BPF_ALU | libc::BPF_AND, condition.mask));
            program.push(skip_unless(condition.value, steps_after(done + 1)));
        }
        program.push(step(libc::BPF_RET, rule.action));
    }
    program.push(allow);
    program
}
