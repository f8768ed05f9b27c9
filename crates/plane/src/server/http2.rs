//! Serves HTTP/2 to tower services, with the framing that the proxy uses.
//!
//! hyper's connections keep 28 KiB of buffers each, and a plane has one for every proxy. These keep none
//! while they are quiet.

mod body;
mod exchange;
mod heads;
#[cfg(test)]
mod tests;

use std::{io, pin::pin, sync::Arc, time::Duration};

use borough_api::channel::PING_INTERVAL;
use borough_http2::{Budget, Connection, Driver, Event, Limits, Reason, RequestHead, StreamError};
use http_body_util::BodyExt;
use hyper::{Request, Response, body::Body as _};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::{Instant, sleep},
};
use tonic::body::Body;

use self::{body::RequestBody, exchange::Exchange};
use crate::scheduler;

pub(super) const LIMITS: Limits = Limits {
    max_streams: 8,
    max_head_bytes: 16 * 1024,
    stream_window: 64 * 1024,
    connection_window: 64 * 1024,
};
/// Room for the largest head on every stream, with what it takes to keep one.
const HEAD_BUDGET: usize = 2 * (LIMITS.max_streams * LIMITS.max_head_bytes) as usize;
const PONG_TIME_LIMIT: Duration = Duration::from_secs(20);

/// When the client last sent a part of a request, or answered a ping.
type LastHeard = Arc<Mutex<Instant>>;

/// Serves one connection until it ends. Each request gets a task, which ends when its caller has gone.
pub(super) async fn serve<F>(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    answer: impl FnOnce(Request<Body>) -> F + Clone + Send + 'static,
) -> io::Result<()>
where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    let connection = Connection::server(LIMITS, Budget::new(HEAD_BUDGET));
    let mut driver = Driver::new(connection.clone(), socket);
    let last_heard = LastHeard::new(Mutex::new(Instant::now()));
    let mut timer = pin!(sleep(PING_INTERVAL));
    let mut awaits_pong = false;
    loop {
        tokio::select! {
            biased;
            event = driver.next_event() => match event? {
                Event::Request(request) => {
                    *last_heard.lock() = Instant::now();
                    scheduler::spawn(serve_request(request, last_heard.clone(), answer.clone()));
                }
                Event::Pong => {
                    awaits_pong = false;
                    timer.as_mut().reset(Instant::now() + PING_INTERVAL);
                }
                Event::Closed => return Ok(()),
                _ => {}
            },
            () = &mut timer => {
                if awaits_pong {
                    return Err(io::Error::new(io::ErrorKind::TimedOut, "it answers no ping"));
                }
                let mut due = *last_heard.lock() + PING_INTERVAL;
                if due <= Instant::now() {
                    connection.ping();
                    awaits_pong = true;
                    due = Instant::now() + PONG_TIME_LIMIT;
                }
                timer.as_mut().reset(due);
            }
        }
    }
}

async fn serve_request<F: Future<Output = Response<Body>>>(
    request: borough_http2::Request,
    last_heard: LastHeard,
    answer: impl FnOnce(Request<Body>) -> F,
) {
    let exchange = Arc::new(Exchange::new(request.stream));
    let body = if request.is_last {
        Body::empty()
    } else {
        Body::new(RequestBody::new(exchange.clone(), last_heard))
    };
    // The box is freed once the head has gone, so a long stream does not keep the service's state.
    let Ok(Some(body)) = Box::pin(send_head(&exchange, request.head, body, answer)).await else {
        return;
    };
    // An error means that the caller has gone.
    let _ = send_body(&exchange, body).await;
}

/// Returns the response's body, if it has one.
async fn send_head<F: Future<Output = Response<Body>>>(
    exchange: &Exchange,
    head: RequestHead,
    body: Body,
    answer: impl FnOnce(Request<Body>) -> F,
) -> Result<Option<Body>, StreamError> {
    let response = match heads::request(head, body) {
        Ok(request) => exchange.unless_failed(pin!(answer(request))).await?,
        Err(status) => {
            let mut refusal = Response::new(Body::empty());
            *refusal.status_mut() = status;
            refusal
        }
    };
    let (head, body) = response.into_parts();
    let is_last = body.is_end_stream();
    exchange.stream.send_response(&heads::of_response(&head), is_last)?;
    Ok((!is_last).then_some(body))
}

async fn send_body(exchange: &Exchange, mut body: Body) -> Result<(), StreamError> {
    loop {
        let data = match exchange.unless_failed(body.frame()).await? {
            Some(Ok(frame)) => match frame.into_data() {
                Ok(data) => data,
                Err(frame) => {
                    let trailers = frame.into_trailers().unwrap_or_default();
                    return exchange.stream.send_trailers(&heads::of_trailers(&trailers));
                }
            },
            Some(Err(_)) => {
                exchange.stream.reset(Reason::INTERNAL_ERROR);
                return Ok(());
            }
            None => return exchange.stream.send_data(&[], true),
        };
        exchange.send_data(data).await?;
    }
}
