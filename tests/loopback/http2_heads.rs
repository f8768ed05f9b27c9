//! HTTP/2 heads that the h2 crate could not send or take: odd targets, and heads past the limits.

use std::future::poll_fn;

use borough_http2::{
    Body, Budget, Connection, Driver, Event, Fields, Limits, Reason, Request, RequestHead,
    Response, Stream, StreamError,
};
use tokio::{net::TcpStream, sync::mpsc};

use crate::{client_id::WEB, mesh::*, policy::apply};

const LIMITS: Limits =
    Limits { max_streams: 1024, max_head_bytes: 1 << 20, stream_window: 0, connection_window: 0 };

/// Both ends of one connection from web to api.
struct Ends {
    client: Connection,
    requests: mpsc::UnboundedReceiver<Request>,
}

impl Ends {
    async fn connect(mesh: &Mesh) -> Self {
        let (near, far) = mesh.connection().await;
        let (accept, requests) = mpsc::unbounded_channel();
        let client = Connection::client(LIMITS, Budget::new(usize::MAX));
        tokio::spawn(drive(client.clone(), near, accept.clone()));
        tokio::spawn(drive(Connection::server(LIMITS, Budget::new(usize::MAX)), far, accept));
        Self { client, requests }
    }

    /// The next request that the server gets.
    async fn accept(&mut self) -> (Fields, Stream) {
        let Request { head, stream, .. } = soon(self.requests.recv()).await.unwrap();
        let RequestHead::Whole(head) = head else { panic!("the head is too large") };
        (head, stream)
    }

    /// Checks that this is the next head that the server gets, and that its answer comes back.
    async fn pass(&mut self, head: &Fields) {
        let call = self.client.open(head, true).unwrap();
        let (arrived, stream) = self.accept().await;
        let mut expected = head.clone();
        expected.add("borough-client-id", WEB).unwrap();
        assert_eq!(arrived, expected);
        stream.send_response(&fields(&[(":status", b"204")]), true).unwrap();
        assert_eq!(response(&call).await.unwrap().status, 204);
    }
}

async fn drive(connection: Connection, socket: TcpStream, accept: mpsc::UnboundedSender<Request>) {
    let mut driver = Driver::new(connection, socket);
    loop {
        match driver.next_event().await {
            Ok(Event::Request(request)) => drop(accept.send(request)),
            Ok(Event::Closed) | Err(_) => return,
            Ok(_) => {}
        }
    }
}

fn fields(pairs: &[(&str, &[u8])]) -> Fields {
    let mut fields = Fields::default();
    for (name, value) in pairs {
        fields.add(name, value).unwrap();
    }
    fields
}

fn get(target: &[u8], headers: &[(&str, &[u8])]) -> Fields {
    let start: [(&str, &[u8]); 4] =
        [(":method", b"GET"), (":scheme", b"http"), (":authority", b"api"), (":path", target)];
    fields(&[&start, headers].concat())
}

async fn response(call: &Stream) -> Result<Response, StreamError> {
    soon(poll_fn(|cx| call.poll_response(cx))).await
}

#[tokio::test]
async fn a_target_that_is_no_uri_arrives_as_it_was_sent() {
    let mesh = Mesh::start().await;
    let mut ends = Ends::connect(&mesh).await;
    for target in [&b"/?q={\"a\":1}"[..], b"/<b>?`c`", b"/a b?c d", b"/a#b", b"/caf\xe9?\xff"] {
        ends.pass(&get(target, &[("b", b"1"), ("a", b"2 "), ("b", b"3")])).await;
    }
    assert_eq!(mesh.api_row(|row| row.requests == 5).await.failures, 0);
}

#[tokio::test]
async fn a_policy_s_route_takes_an_odd_query_and_no_odd_path() {
    let mut mesh = Mesh::start().await;
    let only_v1 = "{selector: {app: api}, allow: [{from: [{serviceAccount: web}], routes: [{pathPrefix: /v1/}]}]}";
    apply(&mut mesh, only_v1, "Enforcing").await;
    let mut ends = Ends::connect(&mesh).await;
    for target in
        [&b"/v1/\xc0\xae\xc0\xae/admin"[..], b"/v1/a /admin", b"/v1/#/../admin", b"/v1/.\t./admin"]
    {
        let call = ends.client.open(&get(target, &[]), true).unwrap();
        assert_eq!(response(&call).await.unwrap().status, 403, "{}", target.escape_ascii());
    }
    ends.pass(&get(b"/v1/a?q={\"a\": \xe9}", &[])).await;
}

#[tokio::test]
async fn a_head_past_the_limit_gets_the_proxy_s_431_and_the_connection_goes_on() {
    let mesh = Mesh::start().await;
    let mut ends = Ends::connect(&mesh).await;
    let call = ends.client.open(&get(b"/", &[("a", &[b'x'; 300_000])]), true).unwrap();
    let refusal = response(&call).await.unwrap();
    assert_eq!(refusal.status, 431);
    assert_eq!(refusal.fields.get("proxy-status").unwrap(), b"borough; error=http_request_error");
    let bytes = b"borough: the request's head is too large\n".to_vec();
    assert_eq!(
        soon(poll_fn(|cx| call.poll_body(cx))).await,
        Ok(Body::Data { bytes, is_last: true })
    );
    ends.pass(&get(b"/", &[("a", &[b'x'; 250_000])])).await;
}

#[tokio::test]
async fn a_grpc_call_whose_head_is_past_the_limit_gets_a_status() {
    let mesh = Mesh::start().await;
    let ends = Ends::connect(&mesh).await;
    let head = get(b"/", &[("content-type", b"application/grpc"), ("a", &[b'x'; 300_000])]);
    let refusal = response(&ends.client.open(&head, false).unwrap()).await.unwrap();
    assert_eq!(refusal.fields.get("grpc-status").unwrap(), b"13");
    assert_eq!(
        refusal.fields.get("grpc-message").unwrap(),
        b"borough: the request's head is too large"
    );
}

#[tokio::test]
async fn a_response_that_is_malformed_or_past_the_limit_gets_the_proxy_s_502() {
    let mesh = Mesh::start().await;
    let mut ends = Ends::connect(&mesh).await;
    for header in [("content-length", &b"5"[..]), ("a", &[b'x'; 300_000])] {
        let call = ends.client.open(&get(b"/", &[]), true).unwrap();
        ends.accept().await.1.send_response(&fields(&[(":status", b"200"), header]), true).unwrap();
        let refusal = response(&call).await.unwrap();
        assert_eq!(refusal.status, 502);
        assert_eq!(
            refusal.fields.get("proxy-status").unwrap(),
            b"borough; error=http_protocol_error"
        );
    }
}

#[tokio::test]
async fn large_heads_past_the_connection_s_budget_are_refused_until_earlier_ones_are_answered() {
    let mesh = Mesh::start().await;
    let mut ends = Ends::connect(&mesh).await;
    let head = get(b"/", &[("a", &[b'x'; 150_000])]);
    let mut under_way = Vec::new();
    for _ in 0..(8 << 20) / 150_000 {
        under_way.push((ends.client.open(&head, true).unwrap(), ends.accept().await.1));
    }
    let refused = ends.client.open(&head, true).unwrap();
    assert_eq!(response(&refused).await, Err(StreamError::Reset(Reason::REFUSED_STREAM)));

    for (call, stream) in under_way {
        stream.send_response(&fields(&[(":status", b"204")]), true).unwrap();
        assert_eq!(response(&call).await.unwrap().status, 204);
    }
    ends.pass(&head).await;
}
