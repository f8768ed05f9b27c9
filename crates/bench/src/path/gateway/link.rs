//! A network namespace for each pod, all on the API server's bridge. Only the two gateways' hosts
//! have routes to each other through the delay line.

use std::{fs, net::Ipv4Addr, process::Command, time::Duration};

use anyhow::Result;

use crate::{
    bench::Bench,
    path::network::{Side, shell},
    process::{self, CLIENT_CORE, Daemon, SERVER_CORE},
};

pub const ROUND_TRIP: Duration = Duration::from_millis(50);

pub const EAST_PLANE: Side = host("east-plane", 11, CLIENT_CORE);
pub const EAST_GATEWAY: Side = host("east-gateway", 12, CLIENT_CORE);
pub const CALLER: Side = host("caller", 13, CLIENT_CORE);
/// A server in the east, whose fallback is [`EXPORTED`].
pub const LOCAL: Side = host("local", 14, CLIENT_CORE);
pub const WEST_PLANE: Side = host("west-plane", 21, SERVER_CORE);
pub const WEST_GATEWAY: Side = host("west-gateway", 22, SERVER_CORE);
pub const EXPORTED: Side = host("exported", 23, SERVER_CORE);
const HOSTS: [Side; 7] =
    [EAST_PLANE, EAST_GATEWAY, CALLER, LOCAL, WEST_PLANE, WEST_GATEWAY, EXPORTED];

pub struct Link {
    _delay_line: Daemon,
}

impl Link {
    /// With Reno, as on the short path. The link has no limit on its rate, and loses nothing.
    pub async fn create(bench: &Bench) -> Result<Self> {
        let state = &bench.options.state;
        let setting = state.join("link-delay");
        fs::write(&setting, ROUND_TRIP.as_millis().to_string())?;
        let mut command = Command::new("python3");
        command.arg(&bench.options.delay_line).args(["wan-east", "wan-west"]).arg(setting);
        let delay_line = Daemon::start(command, &state.join("log/delay-line.log"))?;
        process::eventually("the delay line", async || shell("ip link show wan-west").await)
            .await?;

        let mut script = String::new();
        for Side { name, address, .. } in HOSTS {
            script += &format!(
                "ip netns add {name}
                 ip link add name {name} master node0 up type veth peer eth0 netns {name}
                 ip -n {name} address add {address}/24 dev eth0
                 for link in lo eth0; do ip -n {name} link set $link up; done
                 ip netns exec {name} sysctl -qw net.ipv4.tcp_congestion_control=reno\n"
            );
        }
        let ends =
            [("wan-east", EAST_GATEWAY, WEST_GATEWAY), ("wan-west", WEST_GATEWAY, EAST_GATEWAY)];
        for (device, Side { name, address, .. }, other) in ends {
            script += &format!(
                "ip link set {device} netns {name}
                 ip -n {name} link set {device} txqueuelen 10000 up
                 ip -n {name} route add {} dev {device} src {address}\n",
                other.address
            );
        }
        shell(&script).await?;
        Ok(Self { _delay_line: delay_line })
    }

    /// From now on the gateways' hosts reach each other over the bridge, with no delay.
    pub async fn shorten(&self) -> Result<()> {
        let lines = [(EAST_GATEWAY, WEST_GATEWAY), (WEST_GATEWAY, EAST_GATEWAY)]
            .map(|(side, other)| format!("ip -n {} route delete {}", side.name, other.address));
        shell(&lines.join("\n")).await
    }

    pub async fn remove(self) -> Result<()> {
        let lines = HOSTS
            .map(|Side { name, .. }| format!("ip link delete dev {name}; ip netns delete {name}"));
        shell(&lines.join("\n")).await
    }
}

/// Plugs a host's cable in, or pulls it. Packets to a host with no cable get no answer at all.
pub async fn set_cable(side: Side, is_plugged_in: bool) -> Result<()> {
    let state = if is_plugged_in { "up" } else { "down" };
    shell(&format!("ip link set dev {} {state}", side.name)).await
}

const fn host(name: &'static str, number: u8, core: &'static str) -> Side {
    Side { name, address: Ipv4Addr::new(10, 200, 0, number), core }
}
