//! The proxy's listeners in front of the app's, for callers in plaintext.
//!
//! The app's listener is tied to the loopback device, and each of these to a real one. So they can
//! have the same address and port.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use borough_api::listen;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    inbound::{Inbound, plaintext},
    ports::Ports,
};

#[derive(Default)]
pub(super) struct Holds {
    serving: BTreeMap<SocketAddr, AbortOnDropHandle<()>>,
    /// So that each failure is logged once.
    failed: BTreeSet<SocketAddr>,
    /// Each of the pod's addresses, with its device. A pod has them all before its containers start.
    devices: BTreeMap<IpAddr, String>,
}

impl Holds {
    pub(super) async fn align(&mut self, ports: &Ports, inbound: &Arc<Inbound>) {
        if self.devices.is_empty() {
            self.devices = devices();
        }
        let wanted = ports.state().wanted_holds(self.devices.keys().copied());
        let unwanted = self.serving.extract_if(.., |address, _| !wanted.contains(address));
        for (_, hold) in Vec::from_iter(unwanted) {
            hold.abort();
            let _ = hold.await;
        }
        self.failed.retain(|address| wanted.contains(address));
        for address in wanted {
            if self.serving.contains_key(&address) {
                continue;
            }
            match bind(address, &self.devices[&address.ip()]) {
                Ok(listener) => {
                    drop(self.serving.insert(address, serve(listener, address, inbound)))
                }
                Err(error) if self.failed.insert(address) => tracing::error!("{error}"),
                Err(_) => {}
            }
        }
        ports.state().held = self.serving.keys().copied().collect();
    }
}

fn serve(
    listener: TcpListener,
    address: SocketAddr,
    inbound: &Arc<Inbound>,
) -> AbortOnDropHandle<()> {
    let destination = move |_: &TcpStream| Some(address);
    AbortOnDropHandle::new(tokio::spawn(plaintext::serve(listener, inbound.clone(), destination)))
}

#[cfg(target_os = "linux")]
fn bind(address: SocketAddr, device: &str) -> io::Result<TcpListener> {
    listen::bind_with(address, |socket| socket.bind_device(Some(device.as_bytes())))
}

#[cfg(target_os = "linux")]
fn devices() -> BTreeMap<IpAddr, String> {
    let entries = nix::ifaddrs::getifaddrs().into_iter().flatten();
    let real =
        entries.filter(|entry| !entry.flags.contains(nix::net::if_::InterfaceFlags::IFF_LOOPBACK));
    real.filter_map(|entry| {
        let address = entry.address?;
        let ip = match address.as_sockaddr_in() {
            Some(v4) => IpAddr::V4(v4.ip()),
            None => Some(address.as_sockaddr_in6()?.ip())
                .filter(|ip| !ip.is_unicast_link_local())?
                .into(),
        };
        Some((ip, entry.interface_name))
    })
    .collect()
}

#[cfg(not(target_os = "linux"))]
fn bind(address: SocketAddr, _: &str) -> io::Result<TcpListener> {
    listen::bind(address)
}

#[cfg(not(target_os = "linux"))]
fn devices() -> BTreeMap<IpAddr, String> {
    BTreeMap::new()
}
