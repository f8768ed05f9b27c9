//! What the proxy asks of Linux by netlink. The image has no `ss` and no `nft`, and the libraries
//! for this link C.

pub(crate) mod nftables;
pub(crate) mod sockets;

use std::{
    io::{self, Read},
    time::Duration,
};

use socket2::{Domain, Socket, Type};

const AF_NETLINK: i32 = 16;
const HEADER_BYTES: usize = 16;
const REQUEST: u16 = 1;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const TIME_LIMIT: Duration = Duration::from_secs(5);

fn message(kind: u16, flags: u16, body: &[u8]) -> Vec<u8> {
    let length = (HEADER_BYTES + body.len()) as u32;
    [
        &length.to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &(REQUEST | flags).to_ne_bytes(),
        &[0; 8],
        body,
    ]
    .concat()
}

fn open(protocol: i32) -> io::Result<Socket> {
    Socket::new(Domain::from(AF_NETLINK), Type::DGRAM, Some(protocol.into()))
}

/// A socket that does not block, and gets what the kernel sends to these groups.
#[cfg(target_os = "linux")]
fn subscribe(protocol: i32, groups: u32) -> io::Result<Socket> {
    use std::os::fd::AsRawFd;

    use nix::sys::socket::{NetlinkAddr, bind};

    let socket = open(protocol)?;
    socket.set_nonblocking(true)?;
    bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
    Ok(socket)
}

#[cfg(not(target_os = "linux"))]
fn subscribe(_: i32, _: u32) -> io::Result<Socket> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Sends `messages`, and gives `each` the body of every answer until a dump ends or one is acknowledged.
fn ask(protocol: i32, messages: &[u8], mut each: impl FnMut(&[u8])) -> io::Result<()> {
    let mut socket = open(protocol)?;
    socket.set_read_timeout(Some(TIME_LIMIT))?;
    socket.send(messages)?;
    let mut buffer = vec![0; 8192];
    loop {
        let count = socket.read(&mut buffer)?;
        let mut rest = &buffer[..count];
        while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
            let length = u32::from_ne_bytes([a, b, c, d]) as usize;
            let body = rest.get(HEADER_BYTES..length).ok_or(io::ErrorKind::InvalidData)?;
            if [ERROR, DONE].contains(&u16::from_ne_bytes([e, f])) {
                let code = body.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code));
                return if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(-code)) };
            }
            each(body);
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
