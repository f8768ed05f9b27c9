//! What the launcher asks the proxy, over a Unix socket: one question to a connection. Each message
//! is a line of JSON, and a socket is passed beside a single byte.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};

pub const MAX_MESSAGE_BYTES: u64 = 512;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Question {
    /// A launcher has started this container's command.
    Launched { container: String, trouble: Option<Trouble> },
    /// The app has opened or closed a listener.
    ListenersChanged,
    /// The app wants this port, and the proxy may be in its way.
    Release(u16),
    /// The app dials this address. After [`Answer::Connected`], the launcher passes the proxy's end
    /// of the app's connection.
    Dial(SocketAddr),
    /// As [`Self::Dial`], from the socket that the kernel knows by this cookie. If the address is outside
    /// the mesh, the proxy can then count the connection without carrying it.
    DialFrom { cookie: u64, address: SocketAddr },
    /// A dial of a stand-in address has reached the app's own listener. After [`Answer::Done`], the
    /// launcher passes that connection.
    HandOver,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    Done,
    /// The address is not in the mesh.
    Outside,
    /// It is not, and an Egress refuses the dial.
    Forbidden,
    /// The proxy has not heard from the plane, and cannot tell.
    Unknown,
    /// The proxy has taken the dial. One of the answers below follows.
    Pending,
    Connected,
    Refused,
    TimedOut,
    Unreachable,
}

/// Why a launcher cannot cover all of its container.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Trouble {
    /// The kernel, or the pod's seccomp profile, refuses the filter. The app runs without it.
    FilterRefused,
    /// The command is an init system that may need a setuid bit. It runs without the filter.
    SetuidInit,
    /// The kernel does not let the launcher read a process that uses TCP.
    HiddenProcess,
}

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}

pub fn send_descriptor(channel: impl AsFd, descriptor: BorrowedFd<'_>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let descriptors = [descriptor];
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(channel, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
    Ok(())
}

pub fn receive_descriptor(channel: impl AsFd) -> io::Result<OwnedFd> {
    #[cfg(target_os = "linux")]
    let flags = RecvFlags::CMSG_CLOEXEC;
    #[cfg(not(target_os = "linux"))]
    let flags = RecvFlags::empty();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(channel, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    descriptor.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
}
