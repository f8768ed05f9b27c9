//! The gateway's one port, which is open to anyone. It finds out who calls, at a bounded cost.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_api::{
    gateway::Protocol,
    handshake_limiter::{HandshakeLimiter, HandshakePermit},
    keyed_semaphore::{KeyedPermit, KeyedSemaphore},
    listen,
};
use borough_config::PodUid;
use borough_pki::{PeerIdentity, Principal, Side, SpiffeId, tls::ClientCertificate};
use rustls::ServerConfig;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Mutex,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

use super::{context::Context, diagnosis, hello, link, outbound, peers::Peers};
use crate::{
    io::Replay,
    memory::{Account, Caller},
    tunnel::{self, HANDSHAKE_BYTES, Secured, Socket},
    workers::Work,
};

/// Connections that have not knocked yet. A new one takes the place of the oldest from the address
/// that has the most.
const MAX_STRANGERS: usize = 512;
/// Connections that have knocked have room of their own. Behind a load balancer, peers and strangers
/// may all come from one address.
const MAX_HANDSHAKES: usize = 128;
const FAIR_SHARE_OF_HANDSHAKES: usize = 16;
/// For the ClientHello, and again for the rest.
const HANDSHAKE_TIME_LIMIT: Duration = Duration::from_secs(5);

struct Listener {
    context: Arc<Context>,
    peers: Arc<Peers>,
    handshakes: Mutex<HandshakeLimiter>,
    connections: KeyedSemaphore<(SpiffeId, Option<PodUid>)>,
}

/// A connection whose ClientHello had a knock.
struct Knocked {
    socket: TcpStream,
    protocol: Protocol,
    hello: Vec<u8>,
    permit: HandshakePermit,
    account: Account,
}

pub(super) async fn serve(port: TcpListener, context: &Arc<Context>, peers: &Arc<Peers>) -> ! {
    let mut strangers = HandshakeLimiter::new(MAX_STRANGERS, 0);
    let listener = Arc::new(Listener {
        context: context.clone(),
        peers: peers.clone(),
        handshakes: Mutex::new(HandshakeLimiter::new(MAX_HANDSHAKES, FAIR_SHARE_OF_HANDSHAKES)),
        connections: KeyedSemaphore::new(context.connections_per_caller),
    });
    loop {
        let (socket, client) = listen::accept(&port).await;
        let permit = strangers.acquire(client.ip()).await;
        let listener = listener.clone();
        context.spawn(async move {
            let serving = async {
                let knocked = listener.await_knock(socket, client.ip(), permit).await?;
                // Boxed, so that a stranger does not cost the size of a handshake.
                match knocked.protocol {
                    Protocol::Stream => Box::pin(listener.serve_stream(knocked)).await,
                    Protocol::Tunnel => {
                        listener.hand_over(knocked, client);
                        Ok(())
                    }
                    Protocol::Link => Box::pin(listener.serve_link(knocked)).await,
                }
            };
            if let Err(error) = serving.await {
                tracing::debug!(%client, %error, "a connection failed");
            }
        });
    }
}

impl Listener {
    async fn await_knock(
        &self,
        mut socket: TcpStream,
        client: IpAddr,
        mut as_stranger: HandshakePermit,
    ) -> io::Result<Knocked> {
        let account = self.context.budget.open(Caller::Plaintext(client));
        // The parser keeps a copy of the hello.
        let _held = (account.charge_socket(&socket), account.charge(2 * hello::MAX_HELLO_BYTES));
        let knocks = self.peers.knocks();
        let waiting = async {
            let (protocol, hello) = hello::read(&mut socket, &knocks).await?;
            let permit = self.handshakes.lock().await.acquire(client).await;
            Ok((protocol, hello, permit))
        };
        let (protocol, hello, permit) = bounded(waiting, &mut as_stranger, &account).await?;
        Ok(Knocked { socket, protocol, hello, permit, account })
    }

    async fn serve_stream(&self, knocked: Knocked) -> io::Result<()> {
        let Knocked { socket, protocol, hello, permit, account } = knocked;
        let keyring = &self.context.keyring;
        let mut charge = tunnel::tune(&socket)?;
        let handshake = keyring.begin_handshake(SystemTime::now());
        let socket = Replay { first: hello.into(), stream: socket };
        let accepting = TlsAcceptor::from(self.tls(protocol)).accept(socket);
        let mut stream = shake_hands(accepting, permit, account).await?;
        let caller = handshake.verified(stream.get_ref().1, Side::Client);
        let caller = caller.ok_or(io::ErrorKind::PermissionDenied)?;
        let _permit = self.admit_local(&caller.peer, protocol)?;
        let account = self.context.budget.open(Caller::Meshed(Arc::new(caller.peer.clone())));
        let _buffers = account.charge(HANDSHAKE_BYTES);
        charge.move_to(&account);
        tokio::select! {
            biased;
            error = self.context.until_distrusted(&caller) => Err(error),
            () = outbound::serve_stream(&self.peers, &caller.peer.id, &mut stream, &account) => Ok(()),
        }
    }

    /// Only a caller that has knocked is given to a worker.
    fn hand_over(self: &Arc<Self>, knocked: Knocked, client: SocketAddr) {
        let Knocked { socket, protocol, hello, permit, account } = knocked;
        let listener = self.clone();
        self.context.dispatcher.place(Work::Tunnel).hand_over(socket, move |socket, assigned| {
            let knocked = Knocked { socket, protocol, hello, permit, account };
            listener.context.clone().spawn(async move {
                let _assigned = assigned;
                if let Err(error) = listener.serve_tunnel(knocked).await {
                    tracing::debug!(%client, %error, "a connection failed");
                }
            });
        });
    }

    async fn serve_tunnel(&self, knocked: Knocked) -> io::Result<()> {
        let secured = self.secure(knocked).await?;
        let _permit = self.admit_local(secured.peer(), Protocol::Tunnel)?;
        let driver = secured.into_hop(self.context.resources.clone());
        outbound::serve_tunnel(&self.context, &self.peers, driver).await
    }

    async fn serve_link(&self, knocked: Knocked) -> io::Result<()> {
        let duplicate = link::duplicate(&knocked.socket)?;
        let secured = self.secure(knocked).await.inspect_err(|error| {
            if let Some((claimed, failure)) = diagnosis::of_refusal(error)
                && let Some(peer) = self.peers.get(claimed.as_str())
            {
                peer.note_failure(failure);
            }
        })?;
        let id = &secured.peer().id;
        let peer = self.peers.get(id.trust_domain.as_str());
        let peer = peer.filter(|_| id.principal == Principal::Gateway);
        let peer = peer.ok_or_else(|| io::Error::other(format!("{id} is not a peer's gateway")))?;
        link::start(&peer, secured, duplicate, false).await
    }

    async fn secure(&self, knocked: Knocked) -> io::Result<Secured> {
        let Knocked { socket, protocol, hello, permit, account } = knocked;
        let socket = Socket::of(socket)?;
        let accepting = Secured::accept(&self.context.keyring, socket, hello, self.tls(protocol));
        shake_hands(accepting, permit, account).await
    }

    fn tls(&self, protocol: Protocol) -> Arc<ServerConfig> {
        self.context.keyring.server_config(ClientCertificate::Any, protocol.alpn())
    }

    /// The keyring trusts the workloads and the planes of peers too. They have no business here, as they
    /// could otherwise reach a third plane.
    fn admit_local(&self, caller: &PeerIdentity, protocol: Protocol) -> io::Result<KeyedPermit> {
        let may_speak = match caller.id.principal {
            Principal::Workload { .. } => true,
            Principal::Plane => protocol == Protocol::Stream,
            Principal::Gateway => false,
        };
        if !may_speak || !self.context.is_own(&caller.id.trust_domain) {
            return Err(io::Error::other(format!("{} is not a local caller", caller.id)));
        }
        let permit = self.connections.try_acquire((caller.id.clone(), caller.pod_uid.clone()));
        permit.ok_or_else(|| io::Error::other(format!("{} has too many connections", caller.id)))
    }
}

/// The caller's place among the unknown is free again when this returns.
async fn shake_hands<T>(
    handshake: impl Future<Output = io::Result<T>>,
    mut permit: HandshakePermit,
    account: Account,
) -> io::Result<T> {
    let _charge = account.charge(HANDSHAKE_BYTES);
    bounded(handshake, &mut permit, &account).await
}

/// Runs the work for a caller who is not known yet, unless time, room or memory runs out.
async fn bounded<T>(
    work: impl Future<Output = io::Result<T>>,
    permit: &mut HandshakePermit,
    account: &Account,
) -> io::Result<T> {
    let work = pin!(work);
    timeout(HANDSHAKE_TIME_LIMIT, permit.run(account.guard(work))).await??
}
