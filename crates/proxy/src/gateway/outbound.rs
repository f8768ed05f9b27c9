//! Serves the plane's own workloads, and the plane itself, whose streams go onto a link.

use std::{io, pin::pin, sync::Arc};

use borough_api::{
    gateway,
    v1::{GatewayFault, GatewayOpen, gateway_open::Target},
};
use borough_pki::{Principal, SpiffeId};
use tokio::io::AsyncWriteExt;

use super::{
    context::Context,
    peer::Peer,
    peers::Peers,
    splice::{Leg, read_open, refuse, splice},
};
use crate::{
    io::when_woken,
    memory::Account,
    tunnel::{ConnectionDriver, OpenReply, SERVER_IDLE_LIMIT, Session},
};

/// Serves the tunnel from a proxy, until that closes it or is trusted no longer.
pub(super) async fn serve_tunnel(
    context: &Context,
    peers: &Arc<Peers>,
    driver: Box<ConnectionDriver>,
) -> io::Result<()> {
    let tunnel = driver.tunnel.clone();
    let account = driver.account().clone();
    let spawn = |mut session: Session| {
        if !session.tunnel().is_still_trusted(&context.keyring) {
            return session.answer(OpenReply::Retired);
        }
        let peers = peers.clone();
        let account = account.open_another();
        session.charge_to(&account);
        context.spawn(async move {
            let caller = session.tunnel().peer().id.clone();
            serve_stream(&peers, &caller, &mut session, &account).await;
        });
    };
    let distrusted = async {
        tokio::select! {
            error = context.until_distrusted(tunnel.far_end()) => return error,
            () = context.draining.cancelled() => tunnel.go_away(),
        }
        context.until_distrusted(tunnel.far_end()).await
    };
    tokio::select! {
        biased;
        error = when_woken(distrusted) => Err(error),
        ended = driver.run_with_pings(SERVER_IDLE_LIMIT, spawn) => ended,
        never = tunnel.keep_announcing(&context.dispatcher) => never,
    }
}

/// `caller` is of this plane's trust domain, and has been verified.
pub(super) async fn serve_stream(
    peers: &Peers,
    caller: &SpiffeId,
    stream: &mut dyn Leg,
    account: &Account,
) {
    let serving = pin!(carry(peers, caller, stream, account));
    if let Err(error) = account.guard(serving).await {
        tracing::debug!(%caller, %error, "an outbound stream failed");
    }
}

async fn carry(
    peers: &Peers,
    caller: &SpiffeId,
    stream: &mut dyn Leg,
    account: &Account,
) -> io::Result<()> {
    let admit = async {
        let open = vouch_for(caller, read_open(stream).await?)?;
        let peer: Arc<Peer> = peers.get(&open.peer).ok_or(GatewayFault::UnknownPeer)?;
        let permit = peer.share.streams_to_peer.try_acquire(caller.namespace().cloned());
        let permit = permit.ok_or(GatewayFault::CallerOverShare)?;
        let link = peer.links.open().await?;
        Ok::<_, GatewayFault>((open, peer, permit, link))
    };
    let (open, peer, _permit, mut link) = match admit.await {
        Ok(admitted) => admitted,
        Err(fault) => {
            refuse(stream, fault).await;
            return Err(fault.into());
        }
    };
    link.charge_to(account);
    link.write_all(&gateway::encode(&open)).await?;
    // The verdict comes from the peer's gateway, as the first byte of the splice.
    splice(stream, &mut link, &peer.counters, account).await
}

/// Returns the open that goes to the peer. A workload may ask only for a pod, and the namespace is
/// taken from its certificate, whatever it claims. The plane may ask only for the peer's plane.
pub(super) fn vouch_for(
    caller: &SpiffeId,
    mut open: GatewayOpen,
) -> Result<GatewayOpen, GatewayFault> {
    match (&caller.principal, &mut open.target) {
        (Principal::Workload { namespace, .. }, Some(Target::Pod(pod))) => {
            pod.namespace = namespace.to_string();
            Ok(open)
        }
        (Principal::Plane, Some(Target::Plane(_))) => Ok(open),
        _ => Err(GatewayFault::BadOpen),
    }
}

#[cfg(test)]
mod tests {
    use borough_api::v1::{GatewayPeer, GatewaySettings, TrustedDomains};
    use tokio::{
        io::AsyncReadExt,
        net::{TcpListener, TcpStream},
    };

    use super::*;
    use crate::{control::gateway::Configured, gateway::config::Config};

    fn vouched(caller: &str, open: GatewayOpen) -> Result<GatewayOpen, GatewayFault> {
        vouch_for(&format!("spiffe://a.borough/{caller}").parse().unwrap(), open)
    }

    fn to_pod(namespace: &str) -> GatewayOpen {
        gateway::to_pod(&"b.borough".parse().unwrap(), "u1", 80, namespace)
    }

    /// What a workload of `namespace` is told when it asks for a pod of the peer.
    async fn verdict_for(peers: &Peers, namespace: &str) -> GatewayFault {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (mut stream, _) = listener.accept().await.unwrap();
        client.write_all(&gateway::encode(&to_pod(""))).await.unwrap();
        client.shutdown().await.unwrap();
        let caller = format!("spiffe://a.borough/ns/{namespace}/sa/web").parse().unwrap();
        serve_stream(peers, &caller, &mut stream, &Account::default()).await;
        GatewayFault::of_verdict(client.read_u8().await.unwrap())
    }

    #[tokio::test]
    async fn a_namespace_that_holds_all_its_streams_to_a_peer_takes_none_from_another() {
        let in_pod = Config::in_pod(&"shop/main".parse().unwrap(), [127, 0, 0, 1].into());
        let config = Config { streams_per_peer: 2, ..in_pod };
        let peers = Peers::new(Arc::new(Context::new(&config, Default::default())));
        let settings =
            GatewaySettings { trust: Some(TrustedDomains::default()), ..Default::default() };
        peers.apply(&settings, &[("b.borough".into(), Arc::<GatewayPeer>::default())].into());
        let share = &peers.get("b.borough").unwrap().share;
        let _held = share.streams_to_peer.try_acquire("lab".parse().ok()).unwrap();

        assert_eq!(verdict_for(&peers, "lab").await, GatewayFault::CallerOverShare);
        assert_eq!(verdict_for(&peers, "shop").await, GatewayFault::NoLink);
    }

    #[test]
    fn a_workload_cannot_claim_another_namespace() {
        assert_eq!(vouched("ns/lab/sa/web", to_pod("shop")), Ok(to_pod("lab")));
    }

    #[test]
    fn only_the_plane_may_open_a_stream_to_a_peers_plane() {
        let to_plane = || gateway::to_plane(&"b.borough".parse().unwrap());
        let callers = ["plane", "ns/lab/sa/web", "gateway"];
        assert_eq!(callers.map(|caller| vouched(caller, to_plane()).is_ok()), [true, false, false]);
    }

    #[test]
    fn only_a_workload_may_open_a_stream_to_a_pod() {
        for caller in ["plane", "gateway"] {
            assert_eq!(vouched(caller, to_pod("shop")), Err(GatewayFault::BadOpen), "{caller}");
        }
    }
}
