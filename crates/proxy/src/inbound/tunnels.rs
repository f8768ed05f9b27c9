//! Accepts tunnels, and the sessions that other proxies open in them.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::Arc,
};

use borough_api::{
    handshake_limiter::{HandshakeLimiter, HandshakePermit},
    keyed_semaphore::{KeyedPermit, KeyedSemaphore},
    listen,
    v1::{LocalPod, SeriesKey},
};
use borough_config::{PodUid, ports};
use borough_pki::{PeerIdentity, SpiffeId};
use tokio::net::{TcpListener, TcpStream};

use super::{
    Inbound,
    app::AppCall,
    leases::{self, Leases},
};
use crate::{
    admission::Admitted,
    authz::Client,
    memory::{self, Account},
    metrics::inbound_key,
    relay::{self, Plan},
    tunnel::{Acceptor, HANDSHAKE_BYTES, Open, OpenReply, Resources, SERVER_IDLE_LIMIT, Session},
    view::View,
    workers::{Assigned, Work},
};

const MAX_HANDSHAKES: usize = 256;
/// A proxy dials once at a time, but those of another cluster may share an address.
const FAIR_SHARE_OF_HANDSHAKES: usize = 16;
/// That many tunnels have room for 32,768 connections.
const MAX_TUNNELS_PER_CALLER: usize = 128;
/// This bounds the connections that are held only to be told no in their own protocol.
const MAX_DENIED_PER_CALLER: usize = 256;

/// The share of this proxy that each calling pod may take.
struct Callers {
    inbound: Arc<Inbound>,
    tunnels: KeyedSemaphore<Caller>,
    denied: KeyedSemaphore<Caller>,
    leases: Leases,
}

type Caller = (SpiffeId, Option<PodUid>);

struct Accepted {
    plan: Plan,
    admitted: Admitted,
    /// Set for a caller that is denied.
    permit: Option<KeyedPermit>,
}

pub(crate) async fn serve(
    listener: TcpListener,
    inbound: &Arc<Inbound>,
    resources: Resources,
) -> ! {
    let acceptor = Acceptor::new(&inbound.keyring, resources);
    let mut handshakes = HandshakeLimiter::new(MAX_HANDSHAKES, FAIR_SHARE_OF_HANDSHAKES);
    let callers = Arc::new(Callers {
        inbound: inbound.clone(),
        tunnels: KeyedSemaphore::new(MAX_TUNNELS_PER_CALLER),
        denied: KeyedSemaphore::new(MAX_DENIED_PER_CALLER),
        leases: Leases::default(),
    });
    loop {
        let (stream, client) = listen::accept(&listener).await;
        let handshake = handshakes.acquire(client.ip()).await;
        let acceptor = acceptor.clone();
        let callers = callers.clone();
        inbound.dispatcher.place(Work::Tunnel).hand_over(stream, move |stream, assigned| {
            spawn_tunnel(stream, client, handshake, acceptor, callers, assigned);
        });
    }
}

fn spawn_tunnel(
    stream: TcpStream,
    client: SocketAddr,
    mut handshake: HandshakePermit,
    acceptor: Acceptor,
    callers: Arc<Callers>,
    assigned: Assigned,
) {
    let stranger = callers.inbound.budget.open(memory::Caller::Plaintext(client.ip()));
    // Boxed, so that an open tunnel does not keep the memory of its handshake.
    let accepting = Box::pin(async move {
        let _charge = stranger.charge(HANDSHAKE_BYTES);
        handshake.run(stranger.guard(pin!(acceptor.accept(stream)))).await?
    });
    tokio::spawn(async move {
        let _assigned = assigned;
        let serve = async {
            let driver = accepting.await?;
            let tunnel = driver.tunnel.clone();
            let permit = callers.tunnels.try_acquire(caller(tunnel.peer()));
            let _permit = permit.ok_or_else(|| io::Error::other("its caller has too many"))?;
            let account = driver.account().clone();
            let carry = |session, open| {
                spawn(session, open, client.ip(), account.open_another(), &callers);
            };
            let lease = callers.leases.extend(tunnel.peer());
            tokio::select! {
                biased;
                ended = driver.run(SERVER_IDLE_LIMIT, carry) => ended,
                error = leases::until_expired(lease) => Err(error),
                never = tunnel.keep_announcing(&callers.inbound.dispatcher) => never,
            }
        };
        if let Err(error) = serve.await {
            tracing::debug!(%client, %error, "a tunnel failed");
        }
    });
}

fn spawn(mut session: Session, open: Open, from: IpAddr, account: Account, callers: &Arc<Callers>) {
    let Inbound { keyring, view, relays, .. } = &*callers.inbound;
    let is_welcome = !relays.is_closed() && session.tunnel().is_still_trusted(keyring);
    let Some(view) = view.load_full().filter(|_| is_welcome) else {
        return session.answer(OpenReply::Retired);
    };
    let callers = callers.clone();
    session.charge_to(&account);
    tokio::spawn(async move {
        let carried = account
            .guard(pin!(async {
                // Boxed, so that an open connection does not keep the memory of its dial.
                let (relaying, admitted, _permit) =
                    match Box::pin(callers.accept(&session, open, from, view, &account)).await? {
                        Some(Accepted { plan, admitted, permit }) => {
                            (relay::relay(&mut session, plan), admitted, permit)
                        }
                        None => return Ok(()),
                    };
                tokio::select! {
                    biased;
                    error = admitted => Err(error),
                    relayed = relaying => relayed,
                }
            }))
            .await;
        if let Err(error) = carried {
            let caller = &session.tunnel().peer().id;
            tracing::debug!(%caller, %error, "an inbound connection failed");
        }
    });
}

impl Callers {
    /// Dials the app and answers the caller. `None` if that answer is a refusal.
    async fn accept(
        &self,
        session: &Session,
        open: Open,
        from: IpAddr,
        view: Arc<View>,
        account: &Account,
    ) -> io::Result<Option<Accepted>> {
        let Inbound { admissions, authorizer, metrics, .. } = &*self.inbound;
        let tunnel = session.tunnel();
        let key = series_key(tunnel.peer(), &open, &view.pod);
        let call = if admissions.may_call(tunnel.peer(), open.port, &view.pod) {
            self.app_call(from, &open, &view).ok_or(OpenReply::PortClosed)
        } else {
            Err(OpenReply::NotExported)
        };
        let id = tunnel.peer().id.clone();
        let is_own = admissions.counts_as_own(&id.trust_domain, &view.pod);
        drop(view);
        // The header of the PROXY protocol describes one connection of the caller.
        if call.is_ok_and(|call| call.wants_proxy_header) {
            session.forbid_reuse();
        }

        let authorizer = authorizer.for_connection(Client::Meshed { is_own, id }, open.port);
        let authorizer = authorizer.ok_or(io::ErrorKind::PermissionDenied)?;
        let is_denied = authorizer.is_denied();
        let permit = is_denied.then(|| self.denied.try_acquire(caller(tunnel.peer()))).flatten();
        let planned = match call {
            Ok(_) if is_denied && permit.is_none() => Err(OpenReply::AppRefused),
            Ok(call) => self
                .inbound
                .plan(call, authorizer, key.clone(), account)
                .await
                .or(Err(OpenReply::AppRefused)),
            Err(refusal) => Err(refusal),
        };
        let mut plan = match planned {
            Ok(plan) => plan,
            Err(refusal) => {
                // A caller who may not use the port says nothing of the app behind it. With no port,
                // its dials cannot count against a canary.
                let is_shut_out = is_denied || matches!(refusal, OpenReply::NotExported);
                let key = SeriesKey { port: if is_shut_out { 0 } else { key.port }, ..key };
                metrics.failed(key, &refusal.to_error(open.port));
                session.answer(refusal);
                return Ok(None);
            }
        };
        // The kubelet has no certificate, so this is no probe.
        if let Some(enforcer) = &plan.handler.enforcer {
            enforcer.metrics.confirm();
            if !is_denied {
                session.count_reuse_in(enforcer.metrics.clone());
            }
        }
        plan.handler.client_resends = tunnel.handles_idle_close();
        let admitted = admissions.admit(tunnel.admission(Some(open.port)))?;
        session.answer(OpenReply::Accepted);
        Ok(Some(Accepted { plan, admitted, permit }))
    }

    /// A port that the app bound to loopback refuses a dial of the pod's address, and so stays private
    /// unless the pod lists it.
    fn app_call(&self, from: IpAddr, open: &Open, view: &View) -> Option<AppCall> {
        if ports::OF_PROXY.contains(&open.port) {
            return None;
        }
        let Inbound { config, app, .. } = &*self.inbound;
        let wanted = config.other_ip.filter(|_| open.is_for_other_address).unwrap_or(config.pod_ip);
        let mut own = [wanted].into_iter().chain(config.pod_ips());
        let local = own.find(|ip| app.listens_at((*ip, open.port).into())).unwrap_or(wanted);
        let is_same_family = from.is_ipv4() == local.is_ipv4();
        Some(AppCall {
            caller: if is_same_family { from } else { view.other_address_of(from).unwrap_or(from) },
            caller_port: None,
            local: (local, open.port).into(),
            is_for_loopback: view.pod.loopback_ports.contains(&open.port.into()),
            is_https_probe: false,
            wants_proxy_header: view.wants_proxy_header(open.port),
        })
    }
}

fn caller(peer: &PeerIdentity) -> Caller {
    (peer.id.clone(), peer.pod_uid.clone())
}

/// The Service's name is the caller's claim, and counts only if that Service selects this pod.
fn series_key(peer: &PeerIdentity, open: &Open, pod: &LocalPod) -> SeriesKey {
    SeriesKey {
        service: pod.services.iter().find(|own| **own == open.service).cloned().unwrap_or_default(),
        port: open.port.into(),
        ..inbound_key(peer)
    }
}
