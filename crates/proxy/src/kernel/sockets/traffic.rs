//! What the kernel has counted for a TCP socket, while it is open and when it has closed.

use std::{io, net::IpAddr};

use rustix::io::Errno;
use tokio::net::UdpSocket;

use super::{CONNECTED, MESSAGE_BYTES, NETLINK_SOCK_DIAG, TIME_WAIT, attribute, number_at};
use crate::kernel;

/// `SKNLGRP_INET_TCP_DESTROY` and `SKNLGRP_INET6_TCP_DESTROY`, as bits.
const CLOSED_TCP_SOCKETS: u32 = 0b101;
/// A report of a closed socket takes about 400.
const MAX_REPORT_BYTES: usize = 1024;
/// For the reports that wait. The node may allow less.
const QUEUE_BYTES: usize = 1 << 20;
const SYN_SENT: u32 = 1 << 2;
const INET_DIAG_INFO: u16 = 2;
/// Where a `tcp_info` has `tcpi_min_rtt`. That is `u32::MAX` until a handshake succeeds, and unlike the
/// counts of bytes it is not cleared when a socket is closed with a reset.
const MIN_RTT_AT: usize = 148;
const BYTES_ACKED_AT: usize = 120;
const BYTES_RECEIVED_AT: usize = 128;
const BYTES_SENT_AT: usize = 200;
const BYTES_SENT_AGAIN_AT: usize = 208;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Traffic {
    pub(crate) cookie: u64,
    /// The address that was dialled. The kernel forgets the port of a dial that blocked and failed.
    pub(crate) remote: IpAddr,
    pub(crate) has_connected: bool,
    pub(crate) sent: u64,
    /// The kernel counts the server's FIN as a byte.
    pub(crate) received: u64,
}

/// The kernel's reports of the sockets that are closed. Any user may have them.
pub(crate) struct ClosedSockets(UdpSocket);

impl ClosedSockets {
    pub(crate) fn subscribe() -> io::Result<Self> {
        let socket = kernel::subscribe(NETLINK_SOCK_DIAG, CLOSED_TCP_SOCKETS)?;
        socket.set_recv_buffer_size(QUEUE_BYTES)?;
        // tokio has no type for netlink, and this one receives from any datagram socket.
        UdpSocket::from_std(socket.into()).map(Self)
    }

    /// `None` if reports are lost, because more sockets closed at once than the kernel could queue.
    pub(crate) async fn next(&self) -> io::Result<Option<Traffic>> {
        let mut buffer = [0; MAX_REPORT_BYTES];
        loop {
            let count = match self.0.recv(&mut buffer).await {
                Err(error) if Errno::from_io_error(&error) == Some(Errno::NOBUFS) => {
                    return Ok(None);
                }
                count => count?,
            };
            if let Some(traffic) = buffer.get(kernel::HEADER_BYTES..count).and_then(read) {
                return Ok(Some(traffic));
            }
        }
    }
}

/// Of every socket that is dialling or connected.
pub(crate) fn of_open_sockets(mut each: impl FnMut(Traffic)) -> io::Result<()> {
    super::list((CONNECTED & !TIME_WAIT) | SYN_SENT, 1 << (INET_DIAG_INFO - 1), |answer| {
        if let Some(traffic) = read(answer) {
            each(traffic);
        }
    })
}

fn read(bytes: &[u8]) -> Option<Traffic> {
    let socket = super::read(bytes)?;
    let info = attribute(bytes.get(MESSAGE_BYTES..)?, INET_DIAG_INFO)?;
    // An old kernel has fewer counters.
    let counter = |at: usize| {
        let bytes = info.get(at..).and_then(<[u8]>::first_chunk);
        bytes.map_or(0, |bytes| u64::from_ne_bytes(*bytes))
    };
    Some(Traffic {
        cookie: socket.cookie,
        remote: socket.remote.ip(),
        // A handshake whose SYN was sent twice may give no round trip, but that SYN counts as acknowledged.
        has_connected: number_at(info, MIN_RTT_AT)? != u32::MAX || counter(BYTES_ACKED_AT) > 0,
        sent: counter(BYTES_SENT_AT).saturating_sub(counter(BYTES_SENT_AGAIN_AT)),
        received: counter(BYTES_RECEIVED_AT),
    })
}
