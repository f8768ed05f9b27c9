//! The client is hyper's. The clock is paused, so a sleep ends once every task waits.

use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http_body_util::{Full, StreamBody};
use hyper::{
    StatusCode,
    body::Frame,
    client::conn::http2::{Builder, SendRequest},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{io::duplex, sync::Semaphore};
use tonic::Status;

use super::*;

const WINDOW: usize = LIMITS.connection_window as usize;

async fn client_of<F>(
    answer: impl FnOnce(Request<Body>) -> F + Clone + Send + 'static,
) -> SendRequest<Body>
where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    let (near, far) = duplex(4096);
    tokio::spawn(serve(far, answer));
    let mut builder = Builder::new(TokioExecutor::new());
    builder.initial_stream_window_size(WINDOW as u32);
    let (client, connection) = builder.handshake(TokioIo::new(near)).await.unwrap();
    tokio::spawn(connection);
    settle().await;
    client
}

async fn settle() {
    sleep(Duration::from_secs(1)).await;
}

fn post(body: Body) -> Request<Body> {
    Request::post("https://plane/a/b?c=d").body(body).unwrap()
}

fn body_of(frames: impl stream::Stream<Item = Frame<Bytes>> + Send + 'static) -> Body {
    Body::new(StreamBody::new(frames.map(Ok::<_, Status>)))
}

/// A body with no end, and how many bytes have been taken from it.
fn endless() -> (Body, Arc<AtomicUsize>) {
    let taken = Arc::<AtomicUsize>::default();
    let counted = taken.clone();
    let frames = stream::repeat_with(move || {
        counted.fetch_add(1024, Ordering::Relaxed);
        Frame::data(Bytes::from_static(&[0; 1024]))
    });
    (body_of(frames), taken)
}

async fn echo(request: Request<Body>) -> Response<Body> {
    Response::new(request.into_body())
}

#[tokio::test(start_paused = true)]
async fn a_service_gets_the_head_and_its_client_the_headers_and_the_trailers() {
    let mut client = client_of(|request: Request<Body>| async move {
        let said = format!("{} {}", request.method(), request.uri());
        let mut trailers = request.headers().clone();
        trailers.remove("content-length");
        let frames = stream::iter([Frame::data(said.into()), Frame::trailers(trailers)]);
        Response::builder().header("connection", "close").body(body_of(frames)).unwrap()
    })
    .await;
    let mut request = post(Body::empty());
    for value in ["one", "two"] {
        request.headers_mut().append("x-word", value.parse().unwrap());
    }
    let response = client.send_request(request).await.unwrap();
    assert_eq!(Vec::from_iter(response.headers().keys()), ["date"]);
    let body = response.collect().await.unwrap();
    assert_eq!(Vec::from_iter(body.trailers().unwrap().get_all("x-word")), ["one", "two"]);
    assert_eq!(body.to_bytes(), "POST /a/b?c=d");
}

#[tokio::test(start_paused = true)]
async fn a_body_of_many_windows_passes_while_another_task_reads_the_request() {
    let mut client = client_of(|request: Request<Body>| async {
        let (sender, receiver) = futures::channel::mpsc::channel(0);
        let parts = request.into_data_stream().map(|part| Ok(Frame::data(part.unwrap())));
        tokio::spawn(parts.forward(sender));
        Response::new(body_of(receiver))
    })
    .await;
    let sent = Bytes::from_iter((0..20 * WINDOW).map(|place| (place % 251) as u8));
    let response = client.send_request(post(Body::new(Full::new(sent.clone())))).await.unwrap();
    assert!(response.collect().await.unwrap().to_bytes() == sent);
}

#[tokio::test(start_paused = true)]
async fn a_head_that_is_too_large_is_refused_and_the_connection_serves_on() {
    let mut client = client_of(echo).await;
    for (bytes, status) in
        [(17 << 10, StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE), (15 << 10, StatusCode::OK)]
    {
        let mut request = post(Body::empty());
        request.headers_mut().insert("x-padding", "x".repeat(bytes).parse().unwrap());
        assert_eq!(client.send_request(request).await.unwrap().status(), status);
    }
}

#[test]
fn a_head_that_no_service_could_read_is_refused() {
    for (path, name, value) in [("/a b", "x", "y"), ("/", "x(", "y"), ("/", "x", "\x01")] {
        let mut fields = borough_http2::Fields::default();
        for (name, value) in [(":method", "GET"), (":path", path), (name, value)] {
            fields.add(name, value).unwrap();
        }
        let refusal = heads::request(RequestHead::Whole(fields), ()).unwrap_err();
        assert_eq!(refusal, StatusCode::BAD_REQUEST);
    }
}

#[tokio::test(start_paused = true)]
async fn only_so_many_calls_run_at_once_and_those_whose_caller_gives_up_are_dropped() {
    let places = Arc::new(Semaphore::new(100));
    let for_calls = places.clone();
    let mut client = client_of(move |_| async move {
        let _place = for_calls.acquire().await;
        std::future::pending().await
    })
    .await;
    let calls = Vec::from_iter((0..20).map(|_| client.send_request(post(Body::empty()))));
    settle().await;
    assert_eq!(places.available_permits(), 100 - LIMITS.max_streams as usize);
    drop(calls);
    settle().await;
    assert_eq!(places.available_permits(), 100);
}

#[tokio::test(start_paused = true)]
async fn a_client_may_replace_its_stream_ten_times_a_second() {
    let mut client = client_of(|_| async { Response::new(body_of(stream::pending())) }).await;
    let mut current = client.send_request(post(Body::empty())).await.unwrap();
    for _ in 0..300 {
        sleep(Duration::from_millis(100)).await;
        // The old one is reset only once the new one has been answered.
        current = client.send_request(post(Body::empty())).await.unwrap();
    }
    assert_eq!(current.status(), StatusCode::OK);
}

#[tokio::test(start_paused = true)]
async fn a_client_that_does_not_read_holds_its_response_up() {
    let (body, taken) = endless();
    let body = Arc::new(Mutex::new(Some(body)));
    let answer = move |_| std::future::ready(Response::new(body.lock().take().unwrap()));
    let mut client = client_of(answer).await;
    let response = client.send_request(post(Body::empty())).await.unwrap();
    settle().await;
    assert_eq!(taken.load(Ordering::Relaxed), WINDOW + 1024);
    drop(response);
    settle().await;
    assert_eq!(Arc::strong_count(&taken), 1, "the body is dropped when its caller has gone");
}

#[tokio::test(start_paused = true)]
async fn a_service_that_stops_reading_holds_its_client_up() {
    let mut client = client_of(|mut request: Request<Body>| async move {
        settle().await;
        let _first = request.frame().await;
        std::future::pending().await
    })
    .await;
    let (body, taken) = endless();
    let _call = client.send_request(post(body));
    sleep(Duration::from_secs(5)).await;
    let taken = taken.load(Ordering::Relaxed);
    assert!((WINDOW - 1024..WINDOW + WINDOW / 2).contains(&taken), "{taken}");
}

#[tokio::test(start_paused = true)]
async fn a_body_that_fails_is_not_taken_for_a_whole_one() {
    let mut client = client_of(|_| async {
        let frames = stream::iter([Ok(Frame::data(Bytes::from("a"))), Err(Status::internal(""))]);
        Response::new(Body::new(StreamBody::new(frames)))
    })
    .await;
    let call = async { client.send_request(post(Body::empty())).await?.collect().await };
    assert!(call.await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_quiet_client_that_answers_pings_keeps_its_connection() {
    let mut client = client_of(echo).await;
    sleep(10 * PONG_TIME_LIMIT).await;
    assert_eq!(client.send_request(post(Body::empty())).await.unwrap().status(), StatusCode::OK);
}

#[tokio::test(start_paused = true)]
async fn a_client_that_answers_no_ping_loses_its_connection() {
    let (_silent, far) = duplex(4096);
    let began = Instant::now();
    assert_eq!(serve(far, echo).await.unwrap_err().kind(), io::ErrorKind::TimedOut);
    assert_eq!(began.elapsed(), PING_INTERVAL + PONG_TIME_LIMIT);
}
