//! The rate of requests through two proxies and two gateways, and through four HAProxies on the same hosts.

use std::net::Ipv4Addr;

use anyhow::Result;

use super::{
    FAR_SERVICE, call_far_eventually,
    link::{CALLER, EAST_GATEWAY, EXPORTED, WEST_GATEWAY},
    site::Site,
};
use crate::{
    bench::Bench,
    cluster::Pod,
    figures::{BOROUGH, Figure},
    path::{load::Load, peers::Peer, volumes},
    process,
    results::Results,
};

pub async fn run(
    bench: &Bench,
    east: &Site<'_>,
    caller: &Pod,
    results: &mut Results,
) -> Result<()> {
    let mut contenders = [None, Some(Peer::HaproxyHttp), Some(Peer::HaproxyH2)];
    for _ in 0..bench.options.rounds {
        for peer in contenders {
            let (name, _proxies, entrance) = match peer {
                Some(peer) => {
                    let hosts = [CALLER, EAST_GATEWAY, WEST_GATEWAY, EXPORTED];
                    let proxies = peer.start_chain(bench, &hosts).await?;
                    (peer.name(), proxies, Ipv4Addr::LOCALHOST.into())
                }
                None => {
                    let proxy = east.start_proxy(CALLER, caller)?;
                    (BOROUGH, vec![proxy], volumes::resolve(CALLER, FAR_SERVICE).await?)
                }
            };
            call_far_eventually(entrance).await?;
            process::await_quiet().await?;
            let load = Load::new(bench, entrance)?.on(CALLER);
            results.add(Figure::ChainRate, name, load.http1().await?.rate);
        }
        // So that none always follows the same other.
        contenders.reverse();
    }
    Ok(())
}
