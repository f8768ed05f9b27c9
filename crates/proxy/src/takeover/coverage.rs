//! Says of each of the pod's ports whether a call can reach it round the proxy.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use borough_api::v1::{Coverage, LocalPod, PortCoverage, port_coverage::State};
use borough_config::{Mode, ports::OF_PROXY};

use crate::Mesh;

const MAX_REPORTED: usize = 100;

pub(crate) fn report(mesh: &Mesh, pod: &LocalPod) -> Option<Coverage> {
    let (config, known) = (&mesh.config, mesh.ports.state());
    if !config.owns_network && !config.mode.takes_ports_over() {
        return None;
    }
    let is_proxys = |address: &SocketAddr| match address.ip() {
        _ if known.held.contains(address) || OF_PROXY.contains(&address.port()) => true,
        IpAddr::V4(ip) => {
            config.capture_range.contains(&ip) || ip == borough_config::pod::PROXY_ADDRESS
        }
        IpAddr::V6(_) => false,
    };
    let is_pods = |ip: IpAddr| {
        config.owns_network
            || ip.is_unspecified()
            || ip == Ipv4Addr::LOCALHOST
            || ip == config.pod_ip
    };
    let listeners = Vec::from_iter(
        known.listeners.iter().flatten().filter(|it| is_pods(it.ip()) && !is_proxys(it)),
    );
    let listened = listeners.iter().filter(|_| config.owns_network).map(|it| it.port());
    let moved = known.moved_ports().filter(|port| listeners.iter().any(|it| it.port() == *port));
    let declared = pod.open_ports.iter().filter_map(|&port| port.try_into().ok());

    let cover = |port: u16| {
        let ips = || listeners.iter().filter(|it| it.port() == port).map(|it| it.ip());
        let (on_all, on_pods) = (
            ips().any(|ip| ip.is_unspecified()),
            ips().any(|ip| mesh.pod_ips().any(|own| own == ip)),
        );
        let state = match () {
            () if known.listeners.is_none() && config.mode != Mode::Nftables => State::Unspecified,
            () if (on_all || on_pods) && config.mode == Mode::Nftables => State::Redirected,
            () if on_all => State::Open,
            () if on_pods => State::OpenAtAddress,
            () if ips().next().is_none() => State::NotListening,
            () if known.is_moved(port) => State::TakenOver,
            () if pod.loopback_ports.contains(&port.into()) => State::MeshOnly,
            () => State::Private,
        };
        let is_meshed = state == State::Redirected
            || (state != State::Private && pod.open_ports.contains(&port.into()));
        PortCoverage { port: port.into(), state: state.into(), is_meshed }
    };
    let mut ports: Vec<_> =
        BTreeSet::from_iter(declared.chain(listened).chain(moved)).into_iter().map(cover).collect();
    if ports.len() > MAX_REPORTED {
        ports.sort_by_key(|port| !matches!(port.state(), State::Open | State::OpenAtAddress));
        ports.truncate(MAX_REPORTED);
    }
    Some(Coverage {
        mode: config.mode.to_string(),
        trouble: known.trouble.clone(),
        ports,
        ..Coverage::default()
    })
}
