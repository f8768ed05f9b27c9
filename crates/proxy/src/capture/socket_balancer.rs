//! Finds out whether the node balances a Service's connections at the socket, as Cilium can.
//!
//! Such a node puts a pod's address in place of the Service's during `connect`, so nftables never
//! sees which Service was dialled. The launcher sees the call before the kernel does.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use tokio::{net::TcpStream, time};

use super::Capture;
use crate::kernel::sockets;

/// The cluster's admin can change the setting while the pod runs.
const INTERVAL: Duration = Duration::from_secs(300);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
const TIME_LIMIT: Duration = Duration::from_secs(5);

/// It dials the plane, which is the one Service that every pod can reach.
pub(super) async fn keep_looking(capture: Arc<Capture>) {
    loop {
        let looking = is_replaced(&capture.config.plane_address);
        if let Ok(Ok(is_replaced)) = time::timeout(TIME_LIMIT, looking).await {
            capture.has_socket_balancer.store(is_replaced, Ordering::Relaxed);
            time::sleep(INTERVAL).await;
        } else {
            time::sleep(RETRY_INTERVAL).await;
        }
    }
}

/// Whether the kernel connects a socket to another address than the one that was dialled. A balancer
/// hides that from `getpeername`, but not from the kernel's list of sockets. NAT changes neither.
async fn is_replaced(service: &str) -> io::Result<bool> {
    let dialled = tokio::net::lookup_host(service).await?.next().ok_or(io::ErrorKind::NotFound)?;
    let stream = TcpStream::connect(dialled).await?;
    let local = stream.local_addr()?;
    let is_same =
        |one: SocketAddr, other: SocketAddr| (one.ip(), one.port()) == (other.ip(), other.port());
    // Connections to different servers can share a local port.
    let mut servers = Vec::new();
    sockets::connections(|socket| {
        servers.extend(is_same(socket.local, local).then_some(socket.remote));
    })?;
    if servers.is_empty() {
        return Err(io::ErrorKind::NotConnected.into());
    }
    Ok(!servers.into_iter().any(|server| is_same(server, dialled)))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    /// Linux itself puts 127.0.0.1 in place of 0.0.0.0 during `connect`, as a balancer would.
    #[tokio::test]
    async fn an_address_that_the_kernel_replaces_is_told_from_one_that_it_keeps() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        assert!(is_replaced(&format!("0.0.0.0:{port}")).await.unwrap());
        assert!(!is_replaced(&format!("127.0.0.1:{port}")).await.unwrap());
    }
}
