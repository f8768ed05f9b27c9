//! Serves the streams that a peer opens on a link. They lead to an exported pod or to the plane, and
//! never to another link.

use std::{future::pending, io, net::IpAddr, pin::pin, sync::Arc, time::Duration};

use borough_api::{
    channel::RELAYED,
    gateway::SPLICED,
    v1::{GatewayFault, PodTarget, gateway_open::Target},
};
use borough_config::ports;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpStream, ToSocketAddrs},
    sync::SemaphorePermit,
    time::{sleep, timeout},
};

use super::{
    peer::Peer,
    splice::{read_open, refuse, splice},
};
use crate::{
    io::{reset, when_woken},
    memory::{Account, SocketCharge},
    tunnel::{self, Session},
};

/// It allows for one lost SYN, and is shorter than the caller's own limit, so that it hears the cause.
const CONNECT_TIME_LIMIT: Duration = Duration::from_millis(2500);
/// How long a stream waits when the peer opens too many to one pod at once.
const TURN_TIME_LIMIT: Duration = Duration::from_secs(2);
const TURN_CHECK_INTERVAL: Duration = Duration::from_millis(50);

struct Server<'a> {
    socket: TcpStream,
    _charge: SocketCharge,
    _permit: SemaphorePermit<'a>,
}

pub(super) async fn serve(peer: Arc<Peer>, mut session: Session, account: Account) {
    session.charge_to(&account);
    let serving = pin!(carry(&peer, &mut session, &account));
    if let Err(error) = account.guard(serving).await {
        if error.kind() == io::ErrorKind::OutOfMemory {
            peer.note_refusal("the gateway is short of memory, and this peer holds the most");
        }
        tracing::debug!(peer = %peer.domain, %error, "an inbound stream failed");
    }
}

async fn carry(peer: &Peer, session: &mut Session, account: &Account) -> io::Result<()> {
    let target = read_open(session).await.ok().and_then(|open| open.target);
    let connected = match &target {
        Some(Target::Pod(pod)) => connect_to_pod(peer, pod, account).await,
        Some(Target::Plane(_)) => connect_to_plane(peer, account).await,
        None => Err(GatewayFault::BadOpen),
    };
    let mut server = match connected {
        Ok(server) => server,
        Err(fault) => {
            peer.note_refusal(&describe(target.as_ref(), fault));
            refuse(session, fault).await;
            return Ok(());
        }
    };
    let withdrawn = async {
        let Some(Target::Pod(pod)) = &target else { return pending().await };
        drop(peer.grants.subscribe().wait_for(|grants| !grants.still_admits(pod)).await);
    };
    let splicing = async {
        session.write_u8(SPLICED).await?;
        splice(&mut server.socket, session, &peer.counters, account).await
    };
    let spliced = tokio::select! {
        biased;
        () = when_woken(withdrawn) => Err(io::Error::new(io::ErrorKind::PermissionDenied, "its grant has ended")),
        spliced = splicing => spliced,
    };
    if spliced.is_err() {
        reset(server.socket);
    }
    spliced
}

async fn connect_to_pod<'a>(
    peer: &'a Peer,
    pod: &PodTarget,
    account: &Account,
) -> Result<Server<'a>, GatewayFault> {
    let address = peer.grants.borrow().admit(pod)?;
    let permit = peer.share.streams_to_pods.try_acquire().or(Err(GatewayFault::PeerOverShare))?;
    await_turn(peer, address).await?;
    let server = connect((address, ports::TUNNEL), permit, account).await;
    server.or(Err(GatewayFault::PodUnreachable))
}

async fn await_turn(peer: &Peer, pod: IpAddr) -> Result<(), GatewayFault> {
    let waiting = async {
        while peer.share.pod_rates.check_key(&pod).is_err() {
            sleep(TURN_CHECK_INTERVAL).await;
        }
    };
    timeout(TURN_TIME_LIMIT, waiting).await.or(Err(GatewayFault::PeerOverShare))
}

async fn connect_to_plane<'a>(
    peer: &'a Peer,
    account: &Account,
) -> Result<Server<'a>, GatewayFault> {
    let permit = peer.share.streams_to_plane.try_acquire().or(Err(GatewayFault::PeerOverShare))?;
    peer.share.plane_rate.check().or(Err(GatewayFault::PeerOverShare))?;
    let server = connect(peer.context.plane_address.as_str(), permit, account).await;
    let mut server = server.or(Err(GatewayFault::PlaneUnreachable))?;
    server.socket.write_u8(RELAYED).await.or(Err(GatewayFault::PlaneUnreachable))?;
    Ok(server)
}

async fn connect<'a>(
    address: impl ToSocketAddrs,
    permit: SemaphorePermit<'a>,
    account: &Account,
) -> io::Result<Server<'a>> {
    let socket = timeout(CONNECT_TIME_LIMIT, TcpStream::connect(address)).await??;
    let mut charge = tunnel::tune(&socket)?;
    charge.move_to(account);
    Ok(Server { socket, _charge: charge, _permit: permit })
}

/// For this plane's admin. A fault's own message is worded for the caller's.
fn describe(target: Option<&Target>, fault: GatewayFault) -> String {
    match (target, fault) {
        (_, GatewayFault::PeerOverShare) => "the peer has used up its share".into(),
        (Some(Target::Pod(pod)), GatewayFault::NotListed) => {
            format!("the namespace {} is not listed", pod.namespace)
        }
        (Some(Target::Pod(pod)), GatewayFault::NotExported) => {
            format!("port {} of the pod with UID {} is not exported", pod.port, pod.pod_uid)
        }
        (Some(Target::Pod(pod)), _) => {
            format!("the pod with UID {} cannot be reached", pod.pod_uid)
        }
        (Some(Target::Plane(_)), _) => "the plane cannot be reached".into(),
        (None, _) => "the open is malformed".into(),
    }
}

#[cfg(test)]
mod tests {
    use borough_api::v1::ExportedPod;
    use tokio::{io::AsyncReadExt, net::TcpListener};

    use super::*;
    use crate::gateway::{config::Config, context::Context, grants::Grants};

    /// Two peers of a gateway whose plane is the listener.
    async fn peers() -> ([Peer; 2], TcpListener) {
        let plane = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = Config {
            plane_address: plane.local_addr().unwrap().to_string(),
            streams_per_peer: 1,
            ..Config::in_pod(&"shop/main".parse().unwrap(), [127, 0, 0, 1].into())
        };
        let context = Arc::new(Context::new(&config, Default::default()));
        let peer = |name: &str| Peer::new(name.parse().unwrap(), context.clone());
        (["a.borough", "b.borough"].map(peer), plane)
    }

    #[tokio::test]
    async fn the_plane_is_told_first_that_a_connection_is_a_peers() {
        let ([peer, _], plane) = peers().await;
        let _server = connect_to_plane(&peer, &Account::default()).await.unwrap();
        assert_eq!(plane.accept().await.unwrap().0.read_u8().await.unwrap(), RELAYED);
    }

    #[tokio::test]
    async fn a_peer_that_holds_all_its_streams_to_the_plane_takes_none_from_another() {
        let ([greedy, other], _plane) = peers().await;
        let account = Account::default();
        let mut held = Vec::new();
        for _ in 0..16 {
            held.push(connect_to_plane(&greedy, &account).await.unwrap());
        }
        let refusal = connect_to_plane(&greedy, &account).await.err();
        assert_eq!(refusal, Some(GatewayFault::PeerOverShare));
        assert_eq!(connect_to_plane(&other, &account).await.err(), None);
    }

    #[tokio::test]
    async fn a_peer_that_opens_streams_to_the_plane_too_fast_is_refused() {
        let ([peer, _], _plane) = peers().await;
        let account = Account::default();
        let mut refusals = Vec::new();
        for _ in 0..100 {
            refusals.extend(connect_to_plane(&peer, &account).await.err());
        }
        assert_eq!(refusals.first(), Some(&GatewayFault::PeerOverShare));
    }

    /// The limiter goes by the real clock, and the waits by the paused one.
    #[tokio::test(start_paused = true)]
    async fn a_peer_that_floods_a_pod_with_new_streams_is_refused_and_another_is_not() {
        let ([greedy, other], _plane) = peers().await;
        let pod = IpAddr::from([10, 0, 0, 7]);
        let mut refusals = Vec::new();
        for _ in 0..200 {
            refusals.extend(await_turn(&greedy, pod).await.err());
        }
        assert_eq!(refusals.first(), Some(&GatewayFault::PeerOverShare));
        assert_eq!(await_turn(&other, pod).await, Ok(()));
    }

    #[tokio::test]
    async fn a_peer_that_holds_all_its_streams_to_pods_is_refused_before_any_dial() {
        let ([peer, _], _plane) = peers().await;
        let pod = ExportedPod {
            pod_uid: "u1".into(),
            address: "127.0.0.1".into(),
            ports: vec![80],
            ..ExportedPod::default()
        };
        peer.grants.send_replace(Grants::new(&["web".into()], &[pod]));
        let _held = peer.share.streams_to_pods.try_acquire().unwrap();
        let target = PodTarget { pod_uid: "u1".into(), port: 80, namespace: "web".into() };
        let refusal = connect_to_pod(&peer, &target, &Account::default()).await.err();
        assert_eq!(refusal, Some(GatewayFault::PeerOverShare));
    }
}
