//! What is known of the app's ports. The kernel is asked, so a proxy that restarts has lost nothing.

pub(crate) mod coverage;
mod launchers;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    io,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use borough_takeover::marks;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

pub(crate) use self::launchers::Launchers;
use crate::kernel::sockets::Listener;

const MAX_OWN_DIALS: usize = 8192;
/// The proxy keeps off a port for this long after the app has asked for it: from `bind` to `listen`.
const RELEASE_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Ports(Mutex<State>);

#[derive(Default)]
pub(crate) struct State {
    /// `None` if they cannot be listed.
    pub(crate) listeners: Option<Vec<Listener>>,
    /// Those of them that the proxy has in front of the app's.
    pub(crate) held: BTreeSet<SocketAddr>,
    /// Where the proxy itself has connected in plaintext, or has counted a connection that the app made.
    pub(crate) own_dials: HashSet<SocketAddr>,
    pub(crate) launchers: Launchers,
    pub(crate) listing_error: Option<String>,
    released: BTreeMap<u16, Instant>,
}

impl Ports {
    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    /// The address that the app's listener really has, if that was taken over and is for `address`.
    pub(crate) fn taken_over(&self, address: SocketAddr) -> Option<IpAddr> {
        let state = self.state();
        let serving = state
            .at(address.port())
            .filter(|listener| is_taken_over(listener) && serves(listener, address));
        // As the kernel does, prefer one that is not for all addresses.
        serving.map(|listener| listener.address.ip()).min_by_key(IpAddr::is_unspecified)
    }

    pub(crate) fn is_served(&self, address: SocketAddr) -> bool {
        self.state().at(address.port()).any(|listener| serves(listener, address))
    }

    /// Whether the launcher will ask before the app binds any port.
    pub(crate) fn are_all_watched(&self) -> bool {
        self.state().launchers.see_everything()
    }

    /// Whether the app has this port on all addresses, or is about to, under a launcher that hands
    /// the dials of stand-in addresses over to the proxy.
    pub(crate) fn is_handed_over(&self, port: u32) -> bool {
        let Ok(port) = u16::try_from(port) else { return false };
        let state = self.state();
        state.released.contains_key(&port)
            || state
                .at(port)
                .any(|listener| takes_stand_ins(listener) && state.hands_over(listener))
    }

    /// The ports at which a dial of a stand-in address would reach the app.
    pub(crate) fn wildcards(&self) -> Vec<u32> {
        let state = self.state();
        let listeners = state.listeners.iter().flatten();
        let wildcards =
            listeners.filter(|listener| takes_stand_ins(listener) && !state.hands_over(listener));
        wildcards.map(|listener| listener.address.port().into()).collect()
    }

    pub(crate) fn note_own_dial(&self, address: SocketAddr) {
        let dials = &mut self.state().own_dials;
        if dials.len() < MAX_OWN_DIALS {
            dials.insert(address);
        }
    }
}

impl State {
    /// Says whether anything has changed that matters for stand-in addresses.
    pub(crate) fn update(&mut self, listeners: io::Result<Vec<Listener>>) -> bool {
        let released = self.released.len();
        self.released.retain(|_, since| since.elapsed() < RELEASE_TIME);
        let before = Vec::from_iter(self.wildcard_listeners().cloned());
        match listeners {
            Ok(listeners) => {
                self.listeners = Some(listeners);
                self.listing_error = None;
            }
            // The last list stays, since a failure to list is no reason to take a serving app off the network.
            Err(error) => self.listing_error = Some(error.to_string()),
        }
        released != self.released.len() || !self.wildcard_listeners().eq(&before)
    }

    pub(crate) fn release(&mut self, port: u16) {
        self.released.insert(port, Instant::now());
    }

    pub(crate) fn is_taken_over(&self, port: u16) -> bool {
        self.at(port).any(is_taken_over)
    }

    /// The addresses at which the app would have been listening.
    pub(crate) fn wanted_holds(
        &self,
        pod_ips: impl Iterator<Item = IpAddr> + Clone,
    ) -> BTreeSet<SocketAddr> {
        let taken_over = self.listeners.iter().flatten().filter(|listener| is_taken_over(listener));
        taken_over
            .flat_map(|listener| {
                let addresses =
                    pod_ips.clone().map(|ip| SocketAddr::new(ip, listener.address.port()));
                addresses.filter(move |address| serves(listener, *address))
            })
            .collect()
    }

    fn at(&self, port: u16) -> impl Iterator<Item = &Listener> {
        self.listeners.iter().flatten().filter(move |listener| listener.address.port() == port)
    }

    fn wildcard_listeners(&self) -> impl Iterator<Item = &Listener> {
        self.listeners.iter().flatten().filter(|listener| takes_stand_ins(listener))
    }

    fn hands_over(&self, listener: &Listener) -> bool {
        is_taken_over(listener) && !self.launchers.is_any_hidden()
    }
}

/// The launcher has closed it to the network, and the app meant it to be open.
pub(crate) fn is_taken_over(listener: &Listener) -> bool {
    listener.has_launchers_mark && (is_on_loopback_device(listener) || is_moved(listener))
}

pub(crate) fn is_on_loopback_device(listener: &Listener) -> bool {
    listener.device == marks::LOOPBACK_DEVICE
}

fn is_moved(listener: &Listener) -> bool {
    let ip = listener.address.ip();
    listener.has_launchers_mark && (ip == Ipv6Addr::LOCALHOST || ip == marks::MOVED_IPV6_LISTENER)
}

fn takes_stand_ins(listener: &Listener) -> bool {
    listener.address.ip().is_unspecified() && !listener.is_v6_only
}

/// Whether the app meant this listener for calls to `address`, which is one of the pod's.
fn serves(listener: &Listener, address: SocketAddr) -> bool {
    match listener.address.ip() {
        _ if is_moved(listener) => address.is_ipv6(),
        IpAddr::V4(ip) if ip.is_unspecified() => address.is_ipv4(),
        IpAddr::V6(ip) if ip.is_unspecified() && listener.is_v6_only => {
            address.is_ipv6() && !is_on_loopback_device(listener)
        }
        ip => ip.is_unspecified() || ip == address.ip(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holds(address: &str, device: u32, has_launchers_mark: bool) -> String {
        let address = address.parse().unwrap();
        let listener =
            Listener { address, device, has_launchers_mark, is_v6_only: false, backlog: 1 };
        let state = State { listeners: Some(vec![listener]), ..State::default() };
        let pod_ips = ["10.0.0.1", "fd00::1"].map(|ip| ip.parse().unwrap());
        format!("{:?}", Vec::from_iter(state.wanted_holds(pod_ips.into_iter())))
    }

    #[test]
    fn the_proxy_holds_just_the_addresses_that_the_app_would_have_served() {
        assert_eq!(holds("0.0.0.0:80", 1, true), "[10.0.0.1:80]");
        assert_eq!(holds("10.0.0.1:80", 1, true), "[10.0.0.1:80]");
        assert_eq!(holds("[::]:80", 1, true), "[10.0.0.1:80, [fd00::1]:80]");
        assert_eq!(holds("[::1]:80", 0, true), "[[fd00::1]:80]");
        assert_eq!(holds("127.0.0.7:80", 0, true), "[[fd00::1]:80]");
    }

    #[test]
    fn a_listener_that_the_app_keeps_private_itself_is_never_opened() {
        for (address, device, has_mark) in
            [("0.0.0.0:80", 1, false), ("[::1]:80", 0, false), ("127.0.0.1:80", 0, true)]
        {
            assert_eq!(holds(address, device, has_mark), "[]", "{address}");
        }
    }
}
