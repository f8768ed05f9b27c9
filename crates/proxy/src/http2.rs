//! Serves an HTTP/2 connection. Each stream goes through the pipeline on a task of its own.

mod body;
mod connection;
mod exchange;
mod fields;
mod mirror;
mod request;
mod settings;
mod upstreams;

use std::{
    future::{pending, poll_fn},
    io,
    pin::pin,
    sync::Arc,
    task::Poll,
};

use borough_http2::{Driver, Event, Fields, NO_MEMORY, Request, RequestHead};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use self::{
    exchange::Http2Exchange,
    request::Head,
    settings::{LIMITS, request_budget},
    upstreams::Upstreams,
};
use crate::{
    io::{IDLE_LIMIT, Replay, Stream, WhenWoken, linger},
    pipeline::{self, Handler, LocalReply},
    upstream::Upstream,
};

/// About what the task of one stream takes.
const STREAM_TASK_BYTES: usize = 3 * 1024;

/// What the streams of one client connection share.
struct Shared {
    handler: Arc<Handler>,
    upstreams: Arc<Upstreams>,
    /// What is added to each request.
    client_id: Fields,
}

/// `from_client` and `from_server` have been read already. After an error the caller must reset the
/// client's connection.
pub(crate) async fn serve(
    client: &mut dyn Stream,
    handler: Arc<Handler>,
    upstream: Option<Upstream>,
    from_client: Vec<u8>,
    from_server: Vec<u8>,
) -> io::Result<()> {
    let upstreams = Arc::new(Upstreams::new(upstream, from_server, &handler));
    let stream = Replay { first: from_client.into(), stream: &mut *client };
    let client_id = fields::of_origin(&handler.origin);
    let served = accept_streams(stream, Arc::new(Shared { handler, upstreams, client_id })).await;
    // A client that has broken a rule gets the time to read the GOAWAY that says which.
    if served.as_ref().err().is_none_or(|error| error.kind() == io::ErrorKind::InvalidData) {
        let _ = linger(client).await;
    }
    served
}

/// A client with one server sees that server's GOAWAY or loss, as it would with no proxy.
async fn accept_streams(client: impl Stream, shared: Arc<Shared>) -> io::Result<()> {
    let downstream =
        borough_http2::Connection::server(LIMITS, request_budget(&shared.handler.account));
    let mut driver = Driver::new(downstream.clone(), client);
    let only = shared.upstreams.only().map(|connection| &connection.signals);
    let lost = pin!(signal(only.map(|signals| &signals.lost)));
    let mut lost = WhenWoken::new(lost);
    let closing = pin!(signal(only.map(|signals| &signals.closing)));
    let mut closing = WhenWoken::new(closing);
    let mut idle_check = WhenWoken::new(Box::pin(sleep(IDLE_LIMIT)));
    let mut is_going_away = false;
    let mut was_used = false;
    loop {
        let should_go_away = tokio::select! {
            biased;
            () = &mut lost => {
                flush(&mut driver).await;
                return Err(io::ErrorKind::ConnectionReset.into());
            }
            () = &mut closing, if !is_going_away => true,
            () = &mut idle_check => {
                idle_check.get_mut().as_mut().reset(Instant::now() + IDLE_LIMIT);
                let is_in_use = std::mem::take(&mut was_used) || Arc::strong_count(&shared) > 1;
                if !is_in_use && is_going_away {
                    return Err(io::ErrorKind::TimedOut.into());
                }
                !is_in_use
            }
            event = driver.next_event() => match event? {
                Event::Request(request) => {
                    spawn(request, shared.clone());
                    was_used = true;
                    // A caller with no upstream is here only to be told no.
                    only.is_none() && shared.handler.router.is_none()
                }
                Event::Refused(cause) => {
                    tracing::debug!("refused an HTTP/2 request: {cause}");
                    if cause == NO_MEMORY {
                        shared.handler.account.count_refusal();
                    }
                    false
                }
                Event::Closed => return Ok(()),
                Event::Greeted | Event::GoingAway | Event::Pong => false,
            },
        };
        if should_go_away && !is_going_away {
            is_going_away = true;
            downstream.go_away();
        }
    }
}

fn spawn(Request { head, is_last, stream }: Request, shared: Arc<Shared>) {
    let (mut head, is_too_large) = match head {
        RequestHead::Whole(fields) => (Head::received(fields, &shared.client_id), false),
        RequestHead::TooLarge(first_fields) => (Head::too_large(first_fields), true),
    };
    // Boxed, or the task's whole state would be copied as it is handed on and as it ends.
    tokio::spawn(Box::pin(async move {
        let Shared { handler, upstreams, .. } = &*shared;
        let _task = handler.account.charge(STREAM_TASK_BYTES);
        let mut exchange = Http2Exchange::new(&head, is_last, stream, handler, upstreams);
        if is_too_large {
            return pipeline::refuse(&mut head, &mut exchange, handler, LocalReply::HeadTooLarge);
        }
        pipeline::run(&mut head, &mut exchange, handler).await;
        exchange.outlast_lost_connection().await;
    }));
}

/// Gives the streams one more turn, and sends what they have queued. The client then knows which
/// requests the server had answered or refused before it was lost.
async fn flush(driver: &mut Driver<impl Stream>) {
    tokio::task::yield_now().await;
    poll_fn(|cx| {
        let _ = driver.poll_flush(cx);
        Poll::Ready(())
    })
    .await;
}

async fn signal(token: Option<&CancellationToken>) {
    match token {
        Some(token) => token.cancelled().await,
        None => pending().await,
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::{io::duplex, time::timeout};

    use super::*;
    use crate::metrics::ConnectionMetrics;

    /// For how many minutes a quiet connection stays up.
    async fn lasts(is_to_proxy: bool, server_answers: bool) -> u64 {
        let (app, mut client) = duplex(4096);
        let (server, far) = duplex(4096);
        let (_requests, app) = h2::client::handshake(app).await.unwrap();
        tokio::spawn(app);
        tokio::spawn(async move {
            let mut far = h2::server::handshake(far).await.unwrap();
            if server_answers {
                far.accept().await;
            }
            pending::<()>().await;
        });
        let mut upstream = Upstream::over(Box::new(server), ConnectionMetrics::unobserved());
        upstream.is_to_proxy = is_to_proxy;
        let started = Instant::now();
        let serving = serve(&mut client, Arc::default(), Some(upstream), Vec::new(), Vec::new());
        let _ = timeout(Duration::from_secs(86_400), serving).await.unwrap();
        started.elapsed().as_secs() / 60
    }

    #[tokio::test(start_paused = true)]
    async fn uploads_that_wait_for_the_servers_limit_on_streams_leave_room_for_the_others() {
        let (app, mut client) = duplex(1 << 16);
        let (server, far) = duplex(1 << 16);
        tokio::spawn(async move {
            let handshake = h2::server::Builder::new()
                .max_concurrent_streams(2)
                .handshake::<_, bytes::Bytes>(far);
            let mut far = handshake.await.unwrap();
            while let Some(Ok((request, mut respond))) = far.accept().await {
                tokio::spawn(async move {
                    let mut body = request.into_body();
                    while let Some(data) = body.data().await {
                        body.flow_control().release_capacity(data.unwrap().len()).unwrap();
                    }
                    respond.send_response(http::Response::new(()), true).unwrap();
                });
            }
        });
        let upstream = Upstream::over(Box::new(server), ConnectionMetrics::unobserved());
        tokio::spawn(async move {
            serve(&mut client, Arc::default(), Some(upstream), Vec::new(), Vec::new()).await
        });
        let (mut requests, app) = h2::client::handshake(app).await.unwrap();
        tokio::spawn(app);
        tokio::time::sleep(Duration::from_secs(1)).await;
        let mut responses = Vec::new();
        for _ in 0..100 {
            requests = requests.ready().await.unwrap();
            let request = http::Request::post("http://api/").body(()).unwrap();
            let (response, mut upload) = requests.send_request(request, false).unwrap();
            upload.send_data(vec![0; 200_000].into(), true).unwrap();
            responses.push(response);
        }
        for response in responses {
            timeout(Duration::from_secs(5), response).await.unwrap().unwrap();
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_idle_hour_ends_the_connection() {
        assert_eq!(lasts(true, true).await, 60);
    }

    #[tokio::test(start_paused = true)]
    async fn a_far_proxy_that_answers_no_ping_ends_the_connection() {
        assert_eq!(lasts(true, false).await, 0);
    }

    #[tokio::test(start_paused = true)]
    async fn an_app_is_never_pinged() {
        assert_eq!(lasts(false, false).await, 60);
    }
}
