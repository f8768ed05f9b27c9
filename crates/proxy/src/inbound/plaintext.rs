//! Carries calls from outside the mesh to the app, at a port that was taken over or redirected.

use std::{io, net::SocketAddr, pin::pin, sync::Arc};

use borough_api::{
    listen,
    v1::{Direction, SeriesKey},
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Semaphore, SemaphorePermit},
};
use tokio_util::either::Either;

use super::{Inbound, app::AppCall, https_probes};
use crate::{
    authz::Client,
    io::{reset, tune_for_network, tune_for_pod},
    memory::{Account, Caller},
    metrics::{ConnectionMetrics, plaintext_key},
    relay::{self, Plan},
    workers::{Assigned, Work},
};

/// Only so many callers that a Policy denies are told so at once. The rest get a reset.
static DENIED: Semaphore = Semaphore::const_new(256);

/// `destination` says which of the pod's addresses one connection was for.
pub(crate) async fn serve(
    listener: TcpListener,
    inbound: Arc<Inbound>,
    destination: impl Fn(&TcpStream) -> Option<SocketAddr>,
) {
    loop {
        let (client, caller) = listen::accept(&listener).await;
        let Some(local) = destination(&client) else {
            reset(client);
            continue;
        };
        let receiver = inbound.clone();
        inbound.dispatcher.place(Work::Connection).hand_over(client, move |client, assigned| {
            spawn(client, caller, local, &receiver, assigned);
        });
    }
}

fn spawn(
    mut client: TcpStream,
    caller: SocketAddr,
    local: SocketAddr,
    inbound: &Arc<Inbound>,
    assigned: Assigned,
) {
    let is_own = caller.ip() == local.ip() || inbound.config.is_pod_ip(caller.ip());
    let account =
        inbound.budget.open(if is_own { Caller::App } else { Caller::Plaintext(caller.ip()) });
    let receiver = inbound.clone();
    inbound.relays.spawn(async move {
        let _assigned = assigned;
        let _socket = account.charge_socket(&client);
        let carried = account
            .guard(pin!(async {
                // Boxed, so that an open connection does not keep the memory of its dial.
                let (relaying, _denied) =
                    Box::pin(plan(&client, caller, local, &account, &receiver))
                        .await
                        .map(|(plan, denied)| (carry(&mut client, plan), denied))?;
                relaying.await
            }))
            .await;
        if let Err(error) = carried {
            tracing::debug!(%caller, %error, "a connection in plaintext failed");
            reset(client);
        }
    });
}

fn carry(client: &mut TcpStream, plan: Plan) -> impl Future<Output = io::Result<()>> {
    let enforcer = plan.handler.enforcer.as_ref();
    if enforcer.is_some_and(|enforcer| enforcer.authorizer.opens_tls()) {
        Either::Left(Box::pin(https_probes::relay(client, plan)))
    } else {
        Either::Right(relay::relay(client, plan))
    }
}

/// The permit is for a caller that is denied.
async fn plan(
    client: &TcpStream,
    from: SocketAddr,
    local: SocketAddr,
    account: &Account,
    inbound: &Inbound,
) -> io::Result<(Plan, Option<SemaphorePermit<'static>>)> {
    let caller = from.ip();
    let wants_proxy_header =
        inbound.view.load().as_ref().map(|view| view.wants_proxy_header(local.port()));
    let mut call = AppCall {
        caller,
        caller_port: Some(from.port()),
        local,
        is_for_loopback: false,
        is_https_probe: false,
        wants_proxy_header: wants_proxy_header.unwrap_or(false),
    };
    if caller == local.ip() || inbound.config.is_pod_ip(caller) {
        tune_for_pod(client);
        let upstream = inbound.app.connect(call, None, ConnectionMetrics::unobserved).await?;
        return Ok((Plan::opaque(upstream, account), None));
    }
    if wants_proxy_header.is_none() {
        // The app may expect a header, and would then take the caller's first bytes for it.
        return Err(io::Error::other("the plane has not yet described the pod's ports"));
    }
    tune_for_network(client)?;
    let authorizer = inbound.authorizer.for_connection(Client::Plaintext(caller), local.port());
    let mut authorizer = authorizer.ok_or(io::ErrorKind::PermissionDenied)?;
    if authorizer.may_refuse_https_probe() && https_probes::begins_with_tls(client).await {
        authorizer.note_tls();
        call.is_https_probe = authorizer.opens_tls();
    }
    let mut permit = None;
    if authorizer.is_denied() && !authorizer.is_kubelet() {
        permit = Some(DENIED.try_acquire().or(Err(io::ErrorKind::PermissionDenied))?);
    }
    let key = SeriesKey { port: local.port().into(), ..plaintext_key(Direction::Inbound, caller) };
    Ok((inbound.plan(call, authorizer, key, account).await?, permit))
}
