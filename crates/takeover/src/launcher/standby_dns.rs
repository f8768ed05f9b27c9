//! Answers the pod's lookups while the proxy, which is its name server, is away.
//!
//! It has the proxy's address. The proxy's socket is also tied to the loopback device, so the kernel
//! prefers that one for as long as it exists.

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use borough_config::{pod, ports};
use hickory_proto::op::{Message, ResponseCode};
use socket2::{Domain, Socket, Type};

use super::{outcome::spawn, proxy::Proxy};
use crate::{egress::EgressSnapshot, upstream_dns};

const MAX_DATAGRAM: usize = 4096;
/// Past this many at once, queries are dropped, and resolvers retry.
const MAX_PENDING: usize = 64;
const TIME_LIMIT: Duration = Duration::from_secs(10);

/// Does nothing where it cannot have the address, as outside a pod.
pub(super) fn start(proxy: Arc<Proxy>) {
    if let Ok(socket) = bind() {
        let _ = spawn(move || serve(&Arc::new(socket), &proxy));
    }
}

fn bind() -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((pod::PROXY_ADDRESS, ports::DNS)).into())?;
    Ok(socket.into())
}

fn serve(socket: &Arc<UdpSocket>, proxy: &Arc<Proxy>) {
    static PENDING: AtomicUsize = AtomicUsize::new(0);
    let mut buffer = vec![0; MAX_DATAGRAM];
    while let Ok((length, client)) = socket.recv_from(&mut buffer) {
        let query = buffer[..length].to_vec();
        let socket = socket.clone();
        let proxy = proxy.clone();
        let work = move || {
            if let Some(answer) = answer(&query, &proxy) {
                let _ = socket.send_to(&answer, client);
            }
            PENDING.fetch_sub(1, Relaxed);
        };
        if PENDING.fetch_add(1, Relaxed) >= MAX_PENDING || spawn(work).is_err() {
            PENDING.fetch_sub(1, Relaxed);
        }
    }
}

fn answer(query: &[u8], proxy: &Proxy) -> Option<Vec<u8>> {
    let mesh = proxy.snapshot()?;
    let bytes = mesh.nameservers.iter().find_map(|upstream| ask(*upstream, query).ok())?;
    let mut answer = Message::from_vec(&bytes).ok()?;
    if !mesh.withholds(&answer) {
        let folder = proxy.folder();
        let egress = EgressSnapshot::read(folder);
        let has_changed = egress.is_some_and(|egress| egress.keep_recorded(&mut answer, folder));
        return if has_changed { answer.to_vec().ok() } else { Some(bytes) };
    }
    answer.answers.clear();
    answer.metadata.response_code = ResponseCode::ServFail;
    answer.to_vec().ok()
}

fn ask(upstream: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let socket = upstream_dns::send(upstream, query)?;
    socket.set_read_timeout(Some(TIME_LIMIT))?;
    let mut answer = vec![0; MAX_DATAGRAM];
    let length = socket.recv(&mut answer)?;
    answer.truncate(length);
    Ok(answer)
}
