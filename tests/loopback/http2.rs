//! HTTP/2 and gRPC, which the proxies relay stream by stream.

use std::future::poll_fn;

use borough_demo::sandbox::ServiceSpec;
use bytes::Bytes;
use h2::{
    Reason, RecvStream, SendStream,
    client::{ResponseFuture, SendRequest},
    server::SendResponse,
};
use http::{HeaderMap, Request, Response};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::{mpsc, oneshot},
    task::JoinHandle,
};

use crate::mesh::*;

type Accepted = (Request<RecvStream>, SendResponse<Bytes>);

/// Both ends of one connection from web to api.
pub struct Ends {
    pub client: SendRequest<Bytes>,
    client_task: JoinHandle<Result<(), h2::Error>>,
    accepted: mpsc::UnboundedReceiver<Accepted>,
    go_away: Option<oneshot::Sender<()>>,
    server_task: JoinHandle<()>,
}

/// One stream, from both ends.
pub struct Call {
    pub response: ResponseFuture,
    upload: SendStream<Bytes>,
    request: Request<RecvStream>,
    pub respond: SendResponse<Bytes>,
}

impl Ends {
    pub async fn connect(mesh: &Mesh) -> Self {
        let (client, server) = mesh.connection().await;
        Self::over(client, server, true).await
    }

    /// The server sends its settings first, as gRPC servers do.
    async fn over(client: TcpStream, server: TcpStream, takes_websockets: bool) -> Self {
        let (accept, accepted) = mpsc::unbounded_channel();
        let (go_away, mut going) = oneshot::channel();
        let server_task = tokio::spawn(async move {
            let mut builder = h2::server::Builder::new();
            builder.max_concurrent_streams(20);
            if takes_websockets {
                builder.enable_connect_protocol();
            }
            let mut server = builder.handshake(server).await.unwrap();
            loop {
                tokio::select! {
                    next = server.accept() => match next {
                        Some(Ok(stream)) => accept.send(stream).unwrap(),
                        _ => return,
                    },
                    _ = &mut going, if !going.is_terminated() => server.graceful_shutdown(),
                }
            }
        });
        tokio::task::yield_now().await;
        let mut builder = h2::client::Builder::new();
        builder.initial_connection_window_size(1 << 24).data_frame_budget(usize::MAX);
        let (client, connection) = builder.handshake(client).await.unwrap();
        Self {
            client,
            client_task: tokio::spawn(connection),
            accepted,
            go_away: Some(go_away),
            server_task,
        }
    }

    /// Sends an extended CONNECT.
    pub fn connect_to(
        &mut self,
        protocol: &str,
        path: &str,
    ) -> (ResponseFuture, SendStream<Bytes>) {
        let request = Request::connect(format!("http://api{path}"))
            .extension(h2::ext::Protocol::from(protocol));
        self.client.send_request(request.body(()).unwrap(), false).unwrap()
    }

    pub async fn accept(&mut self) -> Accepted {
        soon(self.accepted.recv()).await.unwrap()
    }

    pub async fn call(&mut self, content_type: &str) -> Call {
        let request = Request::post("http://api/shop.Stock/Count?q=1")
            .header("content-type", content_type)
            .header("te", "trailers");
        let (response, upload) =
            self.client.send_request(request.body(()).unwrap(), false).unwrap();
        let (request, respond) = soon(self.accepted.recv()).await.unwrap();
        Call { response, upload, request, respond }
    }
}

/// Its requests stay with one server, whose fate the client then shares.
async fn pinned_connection() -> (Mesh, Ends) {
    let mesh = Mesh::start_with(|sandbox, _, _| {
        sandbox
            .put_service(ServiceSpec {
                address: None,
                ..ServiceSpec::of("api", APP_PORT, APP_PORT)
            })
            .unwrap()
    })
    .await;
    let client = mesh.web.connect("api", APP_PORT).await.unwrap();
    let ends = Ends::over(client, soon(mesh.app.accept()).await.unwrap().0, true).await;
    (mesh, ends)
}

fn grpc_status(code: u32) -> HeaderMap {
    [("grpc-status".parse().unwrap(), code.into())].into_iter().collect()
}

async fn read_body(body: &mut RecvStream) -> Result<Vec<u8>, h2::Error> {
    let mut whole = Vec::new();
    while let Some(data) = soon(body.data()).await.transpose()? {
        body.flow_control().release_capacity(data.len())?;
        whole.extend(data);
    }
    Ok(whole)
}

#[tokio::test]
async fn grpc_streams_both_ways_and_its_status_decides_success() {
    let mesh = Mesh::start().await;
    let mut ends = Ends::connect(&mesh).await;
    for code in [0, 5, 14] {
        let mut call = ends.call("application/grpc").await;
        assert_eq!(call.request.uri(), "http://api/shop.Stock/Count?q=1");
        assert_eq!(call.request.headers()["te"], "trailers");
        let mut download = call.respond.send_response(Response::new(()), false).unwrap();
        let mut response = soon(call.response).await.unwrap().into_body();
        for word in ["one", "two"] {
            call.upload.send_data(word.into(), false).unwrap();
            let heard = soon(call.request.body_mut().data()).await.unwrap().unwrap();
            download.send_data(heard, false).unwrap();
            assert_eq!(soon(response.data()).await.unwrap().unwrap(), word);
        }
        download.send_trailers(grpc_status(code)).unwrap();
        assert_eq!(soon(response.trailers()).await.unwrap(), Some(grpc_status(code)));
    }

    // A call that fails at once has its status in the head, and must still end with it.
    let mut call = ends.call("application/grpc+proto").await;
    let mut head = Response::new(());
    *head.headers_mut() = grpc_status(13);
    call.respond.send_response(head, true).unwrap();
    assert!(soon(call.response).await.unwrap().body().is_end_stream());

    let row = mesh.api_row(|row| row.requests >= 4).await;
    assert_eq!((row.requests, row.failures), (4, 2));
}

#[tokio::test]
async fn bodies_larger_than_every_window_arrive_whole_while_another_stream_is_stalled() {
    let mesh = Mesh::start().await;
    let mut ends = Ends::connect(&mesh).await;
    let body = Bytes::from_iter((0..20_000_000u32).map(|n| (n % 251) as u8));
    let _stalled = ends.call("text/plain").await;

    let mut call = ends.call("text/plain").await;
    call.upload.send_data(body.clone(), true).unwrap();
    assert!(read_body(call.request.body_mut()).await.unwrap() == body);
    call.respond
        .send_response(Response::new(()), false)
        .unwrap()
        .send_data(body.clone(), true)
        .unwrap();
    assert!(read_body(soon(call.response).await.unwrap().body_mut()).await.unwrap() == body);
}

#[tokio::test]
async fn more_calls_than_the_server_takes_at_once_all_get_through() {
    let mesh = Mesh::start().await;
    let mut ends = Ends::connect(&mesh).await;
    let send = |ends: &Ends| {
        ends.client
            .clone()
            .send_request(Request::get("http://api/").body(()).unwrap(), true)
            .unwrap()
            .0
    };
    let responses: Vec<_> = (0..300).map(|_| send(&ends)).collect();
    for _ in &responses {
        soon(ends.accepted.recv()).await.unwrap().1.send_response(Response::new(()), true).unwrap();
    }
    for response in responses {
        assert_eq!(soon(response).await.unwrap().status(), 200);
    }
    assert_eq!(mesh.api_row(|row| row.requests >= 300).await.failures, 0);
}

/// Starts uploads that are larger than a stream's window, of which the server takes 20 at once. Returns
/// each one's status, or the reason for which it was reset.
async fn upload_together(ends: &mut Ends, count: usize) -> Vec<Result<u16, Reason>> {
    let body = Bytes::from(vec![0; 70_000]);
    let mut calls = tokio::task::JoinSet::new();
    let mut uploads = Vec::new();
    for _ in 0..count {
        let mut client = soon(ends.client.clone().ready()).await.unwrap();
        let request = Request::post("http://api/").body(()).unwrap();
        let (response, mut upload) = client.send_request(request, false).unwrap();
        upload.send_data(body.clone(), false).unwrap();
        uploads.push(upload);
        calls.spawn(async {
            let response = response.await.map_err(|error| error.reason().unwrap())?;
            Ok(response.status().as_u16())
        });
    }
    for mut upload in uploads {
        let _ = upload.send_data(Bytes::new(), true);
    }
    let mut outcomes = std::pin::pin!(calls.join_all());
    loop {
        tokio::select! {
            outcomes = &mut outcomes => return outcomes,
            (mut request, mut respond) = ends.accept() => tokio::spawn(async move {
                read_body(request.body_mut()).await?;
                respond.send_response(Response::new(()), true).map(drop)
            }),
        };
    }
}

#[tokio::test]
async fn uploads_that_wait_for_the_servers_limit_on_streams_all_get_through() {
    let mesh = Mesh::start().await;
    let mut ends = Ends::connect(&mesh).await;
    assert_eq!(soon(upload_together(&mut ends, 650)).await, [Ok(200); 650]);
}

#[tokio::test]
async fn waiting_uploads_that_there_is_no_memory_for_are_refused_and_stall_no_other() {
    let mut mesh = Mesh::start().await;
    mesh.api_proxy = None;
    mesh.api.proxy.memory = borough_proxy::Memory::limited_to(64 << 20);
    mesh.api_proxy = Some(mesh.api.start_proxy().await.unwrap());
    let mut ends = Ends::connect(&mesh).await;
    let outcomes = soon(upload_together(&mut ends, 650)).await;
    let is_expected =
        |outcome: &Result<_, _>| matches!(*outcome, Ok(200) | Err(Reason::REFUSED_STREAM));
    assert!(outcomes.iter().all(is_expected), "{outcomes:?}");
    assert!(outcomes.contains(&Ok(200)) && outcomes.contains(&Err(Reason::REFUSED_STREAM)));
}

#[tokio::test]
async fn an_interim_response_and_an_early_answer_reach_the_client() {
    let mesh = Mesh::start().await;
    let mut ends = Ends::connect(&mesh).await;
    let mut call = ends.call("text/plain").await;
    call.respond.send_informational(Response::builder().status(100).body(()).unwrap()).unwrap();
    let interim = soon(poll_fn(|cx| call.response.poll_informational(cx))).await;
    assert_eq!(interim.unwrap().unwrap().status(), 100);

    // The server answers and hangs up on an upload that has not ended.
    call.upload.send_data("too much".into(), false).unwrap();
    let refusal = Response::builder().status(413).body(()).unwrap();
    call.respond.send_response(refusal, false).unwrap().send_data("no".into(), true).unwrap();
    drop((call.request, call.respond));
    let mut response = soon(call.response).await.unwrap();
    assert_eq!(read_body(response.body_mut()).await.unwrap(), b"no");
    assert_eq!(soon(poll_fn(|cx| call.upload.poll_reset(cx))).await.unwrap(), Reason::NO_ERROR);
}

#[tokio::test]
async fn resets_cross_the_mesh_both_ways_and_cost_one_stream() {
    let mesh = Mesh::start().await;
    let mut ends = Ends::connect(&mesh).await;
    let mut cancelled = ends.call("application/grpc").await;
    cancelled.upload.send_reset(Reason::CANCEL);
    assert_eq!(soon(poll_fn(|cx| cancelled.respond.poll_reset(cx))).await.unwrap(), Reason::CANCEL);

    let mut refused = ends.call("application/grpc").await;
    refused.respond.send_reset(Reason::ENHANCE_YOUR_CALM);
    assert_eq!(soon(refused.response).await.unwrap_err().reason(), Some(Reason::ENHANCE_YOUR_CALM));

    let mut fine = ends.call("text/plain").await;
    fine.respond.send_response(Response::new(()), true).unwrap();
    assert_eq!(soon(fine.response).await.unwrap().status(), 200);
    assert_eq!(mesh.api_row(|row| row.requests == 3).await.failures, 2);
}

#[tokio::test]
async fn a_named_pod_that_goes_away_finishes_its_calls_and_the_client_is_told() {
    let (mesh, mut ends) = pinned_connection().await;
    let mut call = ends.call("text/plain").await;
    ends.go_away.take().unwrap().send(()).unwrap();
    let told = borough_demo::sandbox::eventually(async || {
        ends.client
            .clone()
            .ready()
            .await
            .err()
            .ok_or_else(|| anyhow::anyhow!("the client has heard no GOAWAY"))
    });
    assert!(told.await.unwrap().is_go_away());

    call.upload.send_data(Bytes::new(), true).unwrap();
    call.respond
        .send_response(Response::new(()), false)
        .unwrap()
        .send_data("last".into(), true)
        .unwrap();
    assert_eq!(read_body(soon(call.response).await.unwrap().body_mut()).await.unwrap(), b"last");
    drop((call.upload, call.request, call.respond));
    mesh.api_row(|row| row.requests == 1 && row.tcp.is_some_and(|tcp| tcp.open == 0)).await;
}

#[tokio::test]
async fn a_named_pod_that_dies_takes_the_clients_connection_with_it() {
    let (mesh, mut ends) = pinned_connection().await;
    let call = ends.call("application/grpc").await;
    ends.server_task.abort();
    assert!(soon(call.response).await.unwrap_err().is_io());
    assert!(soon(ends.client_task).await.unwrap().is_err());
    assert_eq!(mesh.api_row(|row| row.requests == 1).await.failures, 1);
}

#[tokio::test]
async fn a_client_that_dies_frees_the_servers_connection() {
    let mesh = Mesh::start().await;
    let mut ends = Ends::connect(&mesh).await;
    let _call = ends.call("application/grpc").await;
    ends.client_task.abort();
    soon(ends.server_task).await.unwrap();
    mesh.api_row(|row| row.requests == 1 && row.tcp.is_some_and(|tcp| tcp.open == 0)).await;
}

#[tokio::test]
async fn streams_of_tiny_messages_that_nobody_reads_do_not_break_the_others() {
    const STREAMS: u64 = 16;
    const MESSAGES: usize = 28_000;
    let mesh = Mesh::start().await;
    let mut ends = Ends::connect(&mesh).await;
    let mut stalled = Vec::new();
    for _ in 0..STREAMS {
        let mut call = ends.call("application/grpc").await;
        let mut download = call.respond.send_response(Response::new(()), false).unwrap();
        (0..MESSAGES).for_each(|_| download.send_data("12345".into(), false).unwrap());
        download.send_trailers(grpc_status(0)).unwrap();
        stalled.push(call);
    }
    // Two windows of each stream, at 14 bytes on the wire for 5 of data.
    let full = STREAMS * 2 * 60_000;
    mesh.api_row(|row| row.tcp.is_some_and(|tcp| tcp.response_bytes > full * 14 / 5)).await;

    let mut other = ends.call("text/plain").await;
    other.respond.send_response(Response::new(()), true).unwrap();
    assert_eq!(soon(other.response).await.unwrap().status(), 200);
    for call in stalled {
        let body = read_body(soon(call.response).await.unwrap().body_mut()).await.unwrap();
        assert!(body == b"12345".repeat(MESSAGES));
    }
}

#[tokio::test]
async fn a_client_is_told_the_limit_on_streams_and_oversized_headers_go_no_further() {
    let mesh = Mesh::start().await;
    let mut ends = Ends::connect(&mesh).await;
    let mut call = ends.call("text/plain").await;
    call.respond.send_response(Response::new(()), true).unwrap();
    soon(call.response).await.unwrap();
    assert_eq!(ends.client.current_max_send_streams(), 1024);

    let request = Request::get("http://api/")
        .header("a", "x".repeat(150_000))
        .header("b", "y".repeat(150_000));
    let (response, _) = ends.client.send_request(request.body(()).unwrap(), true).unwrap();
    assert!(soon(response).await.ok().is_none_or(|response| response.status() == 431));
    assert!(ends.accepted.is_empty());
}

#[tokio::test]
async fn a_websocket_is_carried_over_http2() {
    let mesh = Mesh::start().await;
    let mut ends = Ends::connect(&mesh).await;
    let (response, mut upload) = ends.connect_to("websocket", "/chat");
    let (mut request, mut respond) = ends.accept().await;
    assert_eq!(request.extensions().get::<h2::ext::Protocol>().unwrap().as_str(), "websocket");
    assert_eq!(request.uri(), "http://api/chat");

    let mut download = respond.send_response(Response::new(()), false).unwrap();
    let mut response = soon(response).await.unwrap().into_body();
    assert!(ends.client.is_extended_connect_protocol_enabled());
    upload.send_data("ping".into(), false).unwrap();
    let heard = soon(request.body_mut().data()).await.unwrap().unwrap();
    download.send_data(heard, false).unwrap();
    assert_eq!(soon(response.data()).await.unwrap().unwrap(), "ping");
}

#[tokio::test]
async fn a_websocket_to_a_server_that_takes_none_over_http2_is_told_to_use_http1() {
    let mesh = Mesh::start().await;
    let (client, server) = mesh.connection().await;
    let mut ends = Ends::over(client, server, false).await;
    let (response, _upload) = ends.connect_to("websocket", "/chat");
    assert_eq!(soon(response).await.unwrap_err().reason(), Some(Reason::HTTP_1_1_REQUIRED));
    assert!(ends.accepted.is_empty());
}

/// Plays a server that reads one request's head, and then goes away with an error and this last stream.
async fn go_away_after_a_request(mut server: TcpStream, last_stream: u8) {
    const HEADERS: u8 = 1;
    const ENHANCE_YOUR_CALM: u8 = 11;
    server.write_all(&[0, 0, 0, 4, 0, 0, 0, 0, 0]).await.unwrap();
    server.read_exact(&mut [0; 24]).await.unwrap();
    let mut frame = [0; 9];
    while frame[3] != HEADERS {
        server.read_exact(&mut frame).await.unwrap();
        server.read_exact(&mut vec![0; frame[2].into()]).await.unwrap();
    }
    let go_away = [0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, last_stream, 0, 0, 0, ENHANCE_YOUR_CALM];
    server.write_all(&go_away).await.unwrap();
    server.shutdown().await.unwrap();
    let _ = server.read_to_end(&mut Vec::new()).await;
}

#[tokio::test]
async fn after_a_goaway_with_an_error_only_a_request_above_its_last_stream_is_sent_again() {
    for (last_stream, expected) in [(0, 200), (1, 502)] {
        let mesh = Mesh::start().await;
        let (client, server) = mesh.connection().await;
        let (mut client, connection) = h2::client::handshake(client).await.unwrap();
        tokio::spawn(connection);
        let request = Request::post("http://api/").body(()).unwrap();
        let (response, mut upload) = client.send_request(request, false).unwrap();
        upload.send_data("order".into(), true).unwrap();
        tokio::spawn(go_away_after_a_request(server, last_stream));

        let second_server = async {
            let stream = mesh.app.accept().await.unwrap().0;
            let mut server = h2::server::handshake(stream).await.unwrap();
            let (mut request, mut respond) = server.accept().await.unwrap().unwrap();
            tokio::spawn(async move { server.accept().await.is_some() });
            assert_eq!(read_body(request.body_mut()).await.unwrap(), b"order");
            respond.send_response(Response::new(()), true).unwrap();
            std::future::pending().await
        };
        let status = tokio::select! {
            response = soon(response) => response.unwrap().status(),
            never = second_server => never,
        };
        assert_eq!(status, expected);
    }
}
