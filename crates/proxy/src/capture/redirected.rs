//! The two ports to which nftables sends the pod's connections.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use borough_api::listen;
use borough_config::{Mode, ports};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use super::{Capture, socket_balancer};
use crate::{
    inbound::{Inbound, plaintext},
    io::reset,
};

/// They are served until the set is dropped.
pub(crate) fn listen(capture: &Arc<Capture>, inbound: &Arc<Inbound>) -> io::Result<JoinSet<()>> {
    let config = &capture.config;
    let mut serving = JoinSet::new();
    if config.mode != Mode::Nftables {
        return Ok(serving);
    }
    serving.spawn(socket_balancer::keep_looking(capture.clone()));
    let v6 = config.pod_ips().any(|ip| ip.is_ipv6()).then_some(IpAddr::V6(Ipv6Addr::LOCALHOST));
    for ip in [Ipv4Addr::LOCALHOST.into()].into_iter().chain(v6) {
        serving.spawn(serve_outbound(listen::bind((ip, ports::OUTBOUND).into())?, capture.clone()));
    }
    for ip in config.pod_ips() {
        // A neighbour can send packets for any address here, and the proxy relays for its own pod only.
        let destination = move |client: &TcpStream| {
            original_destination(client)
                .filter(|address| address.ip() == ip && !ports::OF_PROXY.contains(&address.port()))
        };
        serving.spawn(plaintext::serve(
            listen::bind((ip, ports::INBOUND).into())?,
            inbound.clone(),
            destination,
        ));
    }
    Ok(serving)
}

async fn serve_outbound(listener: TcpListener, capture: Arc<Capture>) {
    loop {
        let (app, _) = listen::accept(&listener).await;
        match original_destination(&app).and_then(|address| capture.destination_of(address)) {
            Some(destination) => capture.outbound.spawn(app, destination),
            None => reset(app),
        }
    }
}

/// `None` for a dial of the listener itself.
#[cfg(target_os = "linux")]
fn original_destination(stream: &TcpStream) -> Option<SocketAddr> {
    let socket = socket2::SockRef::from(stream);
    let local = stream.local_addr().ok()?;
    let original =
        if local.is_ipv4() { socket.original_dst_v4() } else { socket.original_dst_v6() };
    original
        .ok()?
        .as_socket()
        .filter(|original| (original.ip(), original.port()) != (local.ip(), local.port()))
}

#[cfg(not(target_os = "linux"))]
fn original_destination(_: &TcpStream) -> Option<SocketAddr> {
    None
}
