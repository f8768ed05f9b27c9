//! Takes the app's connections and calls, within limits that keep it from starving its own proxy.

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use borough_http2::{Budget, Connection, Driver, Event, Limits, Request, RequestHead};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use tokio::{
    net::{UnixListener, UnixStream},
    sync::{OwnedSemaphorePermit, Semaphore},
};
use tonic::Status;

use super::{grpc::Call, service, store::Store};

pub(super) const MAX_CONNECTIONS: usize = 128;
/// Open at once, on all connections together.
pub(super) const MAX_CALLS: usize = 256;
const CALLS_PER_SECOND: NonZeroU32 = NonZeroU32::new(1000).unwrap();
/// For the heads of all connections together.
const HEAD_BYTES: usize = 512 * 1024;
const LIMITS: Limits = Limits {
    max_streams: 100,
    max_head_bytes: 8 * 1024,
    stream_window: 65_535,
    connection_window: 65_535,
};
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct Server {
    store: Arc<Store>,
    calls: Arc<Semaphore>,
    rate: DefaultDirectRateLimiter,
    heads: Budget,
}

pub(super) async fn serve(listener: UnixListener, store: Arc<Store>) {
    Server::new(store, Quota::per_second(CALLS_PER_SECOND)).accept(listener).await
}

impl Server {
    pub(super) fn new(store: Arc<Store>, rate: Quota) -> Arc<Self> {
        Arc::new(Self {
            store,
            calls: Arc::new(Semaphore::new(MAX_CALLS)),
            rate: RateLimiter::direct(rate),
            heads: Budget::new(HEAD_BYTES),
        })
    }

    pub(super) async fn accept(self: Arc<Self>, listener: UnixListener) {
        let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        let mut has_warned = false;
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            match connections.clone().try_acquire_owned() {
                Ok(permit) => drop(tokio::spawn(self.clone().converse(socket, permit))),
                Err(_) if has_warned => {}
                Err(_) => {
                    has_warned = true;
                    tracing::warn!(
                        limit = MAX_CONNECTIONS,
                        "the app has too many connections to the Workload API; closing new ones"
                    );
                }
            }
        }
    }

    async fn converse(self: Arc<Self>, socket: UnixStream, _permit: OwnedSemaphorePermit) {
        let mut driver = Driver::new(Connection::server(LIMITS, self.heads.clone()), socket);
        loop {
            match driver.next_event().await {
                Ok(Event::Request(request)) => self.take(request),
                Ok(Event::Closed) | Err(_) => return,
                Ok(_) => {}
            }
        }
    }

    fn take(&self, Request { head, is_last, stream }: Request) {
        let mut call = Call::new(stream, !is_last);
        let (method, permit) = match self.admit(&head) {
            Ok(admitted) => admitted,
            Err(refusal) => return call.finish(refusal),
        };
        let store = self.store.clone();
        tokio::spawn(async move {
            let outcome = service::answer(method, &mut call, &store).await;
            call.finish(outcome.err().unwrap_or_else(|| Status::ok("")));
            drop(permit);
        });
    }

    /// The standard has a server that sheds load answer UNAVAILABLE, after which clients try again.
    fn admit(&self, head: &RequestHead) -> Result<(service::Method, OwnedSemaphorePermit), Status> {
        let RequestHead::Whole(head) = head else {
            return Err(Status::resource_exhausted("the call's metadata is too large"));
        };
        // An app that can be tricked into making requests seldom lets the attacker set a header too.
        if head.get("workload.spiffe.io") != Some(b"true") {
            return Err(Status::invalid_argument(
                "the call lacks the metadata workload.spiffe.io: true",
            ));
        }
        let method = head.get(":path").and_then(service::Method::at);
        let method = method.ok_or_else(|| Status::unimplemented("there is no such method"))?;
        if self.rate.check().is_err() {
            return Err(Status::unavailable("the pod makes too many calls to its Workload API"));
        }
        let permit = self.calls.clone().try_acquire_owned().map_err(|_| {
            Status::unavailable(format!("the pod has {MAX_CALLS} calls open, which is its limit"))
        })?;
        Ok((method, permit))
    }
}
