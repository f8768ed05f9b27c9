//! Carries calls from outside the mesh to the app, at a port that was taken over or redirected.

use std::{io, net::SocketAddr, sync::Arc};

use borough_api::{
    listen,
    v1::{Direction, SeriesKey},
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Semaphore, SemaphorePermit},
};

use super::{Inbound, app::AppCall};
use crate::{
    authz::Client,
    io::{reset, tune_for_network},
    metrics::{ConnectionMetrics, plaintext_key},
    relay::{self, Plan},
};

/// Anyone can open these connections, and they must not use up the memory that meshed calls need.
const MAX_CONNECTIONS: usize = 8192;
static FROM_OTHERS: Semaphore = Semaphore::const_new(MAX_CONNECTIONS);
/// The node's connections are counted apart, so that no other pod can crowd the probes out.
static FROM_NODE: Semaphore = Semaphore::const_new(MAX_CONNECTIONS);
/// Only so many callers that a Policy denies are told so at once. The rest get a reset.
static DENIED: Semaphore = Semaphore::const_new(256);

/// `destination` says which of the pod's addresses one connection was for.
pub(crate) async fn serve(
    listener: TcpListener,
    inbound: Arc<Inbound>,
    destination: impl Fn(&TcpStream) -> Option<SocketAddr>,
) {
    loop {
        let (mut client, caller) = listen::accept(&listener).await;
        let is_node = inbound.authorizer.is_kubelet(caller.ip());
        let permit = if is_node { &FROM_NODE } else { &FROM_OTHERS }.try_acquire();
        let (Some(local), Ok(permit)) = (destination(&client), permit) else {
            reset(client);
            continue;
        };
        let receiver = inbound.clone();
        inbound.relays.spawn(async move {
            let carry = async {
                // Boxed, so that an open connection does not keep the memory of its dial.
                let (relaying, _denied) =
                    Box::pin(plan(&client, caller, local, &receiver))
                        .await
                        .map(|(plan, denied)| (relay::relay(&mut client, plan), denied))?;
                relaying.await
            };
            if let Err(error) = carry.await {
                tracing::debug!(%caller, %error, "a connection in plaintext failed");
                reset(client);
            }
            drop(permit);
        });
    }
}

/// The permit is for a caller that is denied.
async fn plan(
    client: &TcpStream,
    from: SocketAddr,
    local: SocketAddr,
    inbound: &Inbound,
) -> io::Result<(Plan, Option<SemaphorePermit<'static>>)> {
    let caller = from.ip();
    let call = AppCall { caller, caller_port: Some(from.port()), local, is_for_loopback: false };
    if caller == local.ip() || inbound.config.is_pod_ip(caller) {
        let upstream = inbound.app.connect(call, ConnectionMetrics::unobserved).await?;
        return Ok((Plan::opaque(upstream), None));
    }
    tune_for_network(client)?;
    let authorizer = inbound.authorizer.for_connection(Client::Plaintext(caller), local.port());
    let authorizer = authorizer.ok_or(io::ErrorKind::PermissionDenied)?;
    let mut permit = None;
    if authorizer.is_denied() && !authorizer.is_kubelet() {
        permit = Some(DENIED.try_acquire().or(Err(io::ErrorKind::PermissionDenied))?);
    }
    let key = SeriesKey { port: local.port().into(), ..plaintext_key(Direction::Inbound, caller) };
    Ok((inbound.plan(call, authorizer, key).await?, permit))
}
