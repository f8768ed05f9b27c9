//! Says of each of the pod's ports whether a call can reach it round the proxy.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr},
};

use borough_api::v1::{Coverage, LocalPod, PortCoverage, port_coverage::State};
use borough_config::{Mode, pod::PROXY_ADDRESS, ports::OF_PROXY};
use borough_takeover::marks;

use super::{Ports, is_on_loopback_device, is_taken_over};
use crate::{config::Config, kernel::sockets::Listener};

const MAX_REPORTED: usize = 100;

/// `None` if the proxy can see nothing of them. What is not about ports is left for the caller to set.
pub(crate) fn report(config: &Config, ports: &Ports, pod: &LocalPod) -> Option<Coverage> {
    if !config.owns_network && !config.mode.takes_ports_over() {
        return None;
    }
    let known = ports.state();
    let is_the_meshs = |listener: &Listener| match listener.address.ip() {
        _ if OF_PROXY.contains(&listener.address.port()) => true,
        _ if known.held.contains(&listener.address) && !is_taken_over(listener) => true,
        IpAddr::V4(ip) => {
            config.capture_range.contains(&ip)
                || [PROXY_ADDRESS, marks::LAUNCHER_ADDRESS].contains(&ip)
        }
        IpAddr::V6(ip) => ip.is_loopback() && listener.backlog == 0 && !is_taken_over(listener),
    };
    let is_pods = |ip: IpAddr| {
        config.owns_network
            || ip.is_unspecified()
            || ip == Ipv4Addr::LOCALHOST
            || ip == config.pod_ip
    };
    let listeners = known.listeners.iter().flatten();
    let listeners = Vec::from_iter(
        listeners.filter(|listener| is_pods(listener.address.ip()) && !is_the_meshs(listener)),
    );
    let listened =
        listeners.iter().filter(|_| config.owns_network).map(|listener| listener.address.port());
    let declared = pod.open_ports.iter().filter_map(|&port| port.try_into().ok());

    let cover = |port: u16| {
        let here = Vec::from_iter(
            listeners.iter().copied().filter(|listener| listener.address.port() == port),
        );
        let state = match state_of(&here, config) {
            State::Open | State::OpenAtAddress if config.mode == Mode::Nftables => {
                State::Redirected
            }
            _ if known.listeners.is_none() && config.mode != Mode::Nftables => State::Unspecified,
            State::Private if pod.loopback_ports.contains(&port.into()) => State::MeshOnly,
            state => state,
        };
        PortCoverage { port: port.into(), state: state.into(), is_meshed: state != State::Private }
    };
    let mut ports =
        Vec::from_iter(BTreeSet::from_iter(declared.chain(listened)).into_iter().map(cover));
    if ports.len() > MAX_REPORTED {
        ports.sort_by_key(|port| !port.is_open());
        ports.truncate(MAX_REPORTED);
    }
    let listing_error = known
        .listing_error
        .as_ref()
        .map(|error| format!("the proxy cannot list the pod's sockets: {error}"));
    let lacks_launcher = config.mode != Mode::Nftables && pod.is_running;
    Some(Coverage {
        mode: config.mode.to_string(),
        trouble: listing_error.or_else(|| known.launchers.trouble()).unwrap_or_default(),
        ports,
        unlaunched: known.launchers.unlaunched().filter(|_| lacks_launcher).cloned().collect(),
        ..Coverage::default()
    })
}

/// Of the listeners at one port.
fn state_of(listeners: &[&Listener], config: &Config) -> State {
    let exposed = listeners
        .iter()
        .filter(|listener| !is_on_loopback_device(listener))
        .map(|listener| listener.address.ip());
    let is_reachable = |ip: IpAddr| !ip.is_loopback() || config.is_pod_ip(ip);
    if exposed.clone().any(|ip| ip.is_unspecified()) {
        State::Open
    } else if exposed.into_iter().any(is_reachable) {
        State::OpenAtAddress
    } else if listeners.iter().any(|listener| is_taken_over(listener)) {
        State::TakenOver
    } else if listeners.is_empty() {
        State::NotListening
    } else {
        State::Private
    }
}
