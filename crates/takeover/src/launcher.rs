//! The launcher: runs a command, and moves its binds by seccomp notification, which works for a
//! static binary too. It stays as the parent, and passes signals and the exit status through.

mod binds;
mod sys;

use std::{
    env,
    ffi::{OsStr, OsString},
    io::{self, Read, Write},
    net::SocketAddrV4,
    os::unix::{ffi::OsStrExt, net::UnixStream, process::CommandExt},
    process::{Command, ExitCode},
    thread,
    time::Duration,
};

use crate::wire::{self, Question};

/// `words` are the command and its arguments.
pub fn run(words: &[OsString]) -> ExitCode {
    let Some((program, arguments)) = words.split_first() else {
        eprintln!("borough-launcher: give a command to run");
        return ExitCode::from(2);
    };
    let mut command = Command::new(program);
    command.args(arguments);
    let signals = sys::Signals::hold(&mut command);

    // A filter binds only the thread that installs it and what that starts, so the others stay free.
    let start = || {
        let listener = sys::Listener::install().ok()?;
        let ports = env::var(wire::PORTS_VARIABLE).unwrap_or_default();
        for port in ports.split(',').filter_map(|port| port.parse().ok()) {
            ask(Question::Promise(port));
        }
        Some((listener, command.spawn()))
    };
    let failure = match thread::scope(|scope| scope.spawn(start).join()) {
        Ok(Some((listener, Ok(app)))) => {
            thread::spawn(move || binds::supervise(&listener));
            return ExitCode::from(signals.pass_on_until_end(app.id()));
        }
        Ok(Some((_, Err(error)))) => error,
        Ok(None) | Err(_) => {
            ask(Question::NoFilter);
            command.exec()
        }
    };
    eprintln!("borough-launcher: cannot run {}: {failure}", program.display());
    // As a shell would.
    ExitCode::from(if failure.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}

/// `None` too whenever the proxy does not answer.
fn ask(question: Question) -> Option<SocketAddrV4> {
    let named = env::var_os(OsStr::from_bytes(wire::SOCKET_VARIABLE.to_bytes()));
    let mut proxy =
        UnixStream::connect(named.as_deref().unwrap_or(OsStr::from_bytes(wire::SOCKET.to_bytes())))
            .ok()?;
    proxy.set_read_timeout(Some(Duration::from_secs(wire::TIME_LIMIT_SECONDS))).ok()?;
    proxy.write_all(&question.encode()).ok()?;
    let mut answer = [0; wire::ANSWER_BYTES];
    proxy.read_exact(&mut answer).ok()?;
    wire::decode_answer(answer)
}
