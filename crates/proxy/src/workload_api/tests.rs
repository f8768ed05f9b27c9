//! The server, called with heads and bodies that no client library would send.

use std::{
    future::poll_fn,
    num::NonZeroU32,
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_api::{
    spiffe::{JwtsvidRequest, ValidateJwtsvidRequest, X509svidResponse},
    v1::SvidBundle,
};
use borough_http2::{Body, Budget, Connection, Driver, Event, Fields, Limits, Stream};
use borough_pki::{AppSvid, Authority, PendingKey, Subject};
use governor::Quota;
use tempfile::TempDir;
use tokio::{
    io::AsyncReadExt,
    net::{UnixListener, UnixStream},
};
use tonic::Code;

use super::{
    grpc::{self, MAX_REQUEST_BYTES},
    server::{MAX_CALLS, MAX_CONNECTIONS, Server},
    store::{Access, Grant, Store},
};

const ID: &str = "spiffe://a.borough/ns/shop/sa/web";
const NO_FIELDS: &[u8] = &[0; 5];
const HOUR: Duration = Duration::from_secs(3600);

struct Api {
    store: Arc<Store>,
    ca: Authority,
    dir: TempDir,
}

impl Api {
    fn start() -> Self {
        Self::with_rate(Quota::per_second(NonZeroU32::new(10_000).unwrap()))
    }

    fn with_rate(rate: Quota) -> Self {
        let api =
            Self { store: Arc::new(Store::new()), ca: new_ca(), dir: TempDir::new().unwrap() };
        let listener = UnixListener::bind(api.dir.path().join("socket")).unwrap();
        tokio::spawn(Server::new(api.store.clone(), rate).accept(listener));
        api.trust(&[&api.ca]);
        api
    }

    fn trust(&self, authorities: &[&Authority]) {
        let roots = authorities.iter().flat_map(|ca| ca.roots());
        let own = SvidBundle {
            trust_domain: "a.borough".into(),
            x509_roots: roots.map(|root| root.to_vec()).collect(),
            jwt_keys: Vec::new(),
        };
        let grant = Grant { id: ID.parse().unwrap(), own, peers: vec![], trust: Arc::default() };
        self.store.set_access(Access::Granted(Arc::new(grant)), SystemTime::now());
    }

    /// Gives the app an SVID of one hour, as if at the time `at`. Returns whether the store took it.
    fn issue(&self, ca: &Authority, at: SystemTime) -> bool {
        let subject = Subject::Pod {
            namespace: "shop".parse().unwrap(),
            account: "web".parse().unwrap(),
            uid: "u".parse().unwrap(),
            epoch: None,
        };
        let key = PendingKey::generate().unwrap();
        let chain = ca.issue(&subject, key.csr(), HOUR, at).unwrap();
        let svid = AppSvid::new(key, chain, &ID.parse().unwrap(), at).unwrap();
        self.store.put_x509(svid, ca.signing_root().to_string(), at).is_ok()
    }

    async fn dial(&self) -> UnixStream {
        UnixStream::connect(self.dir.path().join("socket")).await.unwrap()
    }

    async fn connect(&self) -> Connection {
        let limits = Limits {
            max_streams: 0,
            max_head_bytes: 65_535,
            stream_window: 65_535,
            connection_window: 1 << 20,
        };
        let connection = Connection::client(limits, Budget::new(1 << 20));
        let mut driver = Driver::new(connection.clone(), self.dial().await);
        tokio::spawn(async move {
            while !matches!(driver.next_event().await, Ok(Event::Closed) | Err(_)) {}
        });
        connection
    }

    async fn call(&self, method: &str, body: &[u8]) -> Stream {
        open(&self.connect().await, &head(method), body)
    }
}

fn new_ca() -> Authority {
    Authority::generate("a.borough".parse().unwrap(), SystemTime::now() - 3 * HOUR).unwrap()
}

/// With the `:authority` that gRPC's C core sends.
fn head(method: &str) -> Fields {
    let mut head = Fields::default();
    for (name, value) in [
        (":method", "POST"),
        (":scheme", "http"),
        (":authority", "var%2Frun%2Fborough%2Fworkload-api%2Fsocket"),
        (":path", &format!("/SpiffeWorkloadAPI/{method}")),
        ("content-type", "application/grpc"),
        ("workload.spiffe.io", "true"),
    ] {
        head.add(name, value).unwrap();
    }
    head
}

fn open(connection: &Connection, head: &Fields, body: &[u8]) -> Stream {
    let stream = connection.open(head, false).unwrap();
    stream.send_data(body, true).unwrap();
    stream
}

fn code_in(fields: &Fields) -> Option<Code> {
    fields.get("grpc-status").map(Code::from_bytes)
}

/// `None` if the call was accepted.
async fn refusal(stream: &Stream) -> Option<Code> {
    code_in(&poll_fn(|cx| stream.poll_response(cx)).await.unwrap().fields)
}

async fn next_svid(stream: &Stream) -> Result<X509svidResponse, Code> {
    match poll_fn(|cx| stream.poll_body(cx)).await.unwrap() {
        Body::Data { bytes, .. } => Ok(grpc::decode(&bytes).unwrap()),
        Body::Trailers(trailers) => Err(code_in(&trailers).unwrap()),
    }
}

#[tokio::test]
async fn a_call_without_the_security_header_is_refused() {
    let api = Api::start();
    let connection = api.connect().await;
    let mut head = head("FetchX509Bundles");
    assert_eq!(refusal(&open(&connection, &head, NO_FIELDS)).await, None);
    head.set("workload.spiffe.io", "TRUE").unwrap();
    assert_eq!(refusal(&open(&connection, &head, NO_FIELDS)).await, Some(Code::InvalidArgument));
    head.remove("workload.spiffe.io");
    assert_eq!(refusal(&open(&connection, &head, NO_FIELDS)).await, Some(Code::InvalidArgument));
}

#[tokio::test]
async fn a_token_for_no_audience_or_for_another_id_is_refused() {
    let api = Api::start();
    for (audiences, id, code) in [
        (&[][..], "", Code::InvalidArgument),
        (&["vault", ""], ID, Code::InvalidArgument),
        (&["vault"], "spiffe://a.borough/ns/shop/sa/api", Code::PermissionDenied),
    ] {
        let audience = audiences.iter().map(ToString::to_string).collect();
        let request = grpc::encode(&JwtsvidRequest { audience, spiffe_id: id.into() });
        assert_eq!(refusal(&api.call("FetchJWTSVID", &request).await).await, Some(code));
    }
}

#[tokio::test]
async fn a_malformed_compressed_oversized_or_unknown_request_is_refused() {
    let api = Api::start();
    let to_validate = |audience: &str, bytes| {
        grpc::encode(&ValidateJwtsvidRequest { audience: audience.into(), svid: "a".repeat(bytes) })
    };
    for (method, body, code) in [
        ("FetchJWTBundles", vec![], Code::InvalidArgument),
        ("FetchJWTBundles", NO_FIELDS.repeat(2), Code::InvalidArgument),
        ("FetchJWTBundles", vec![0, 255, 255, 255, 255], Code::InvalidArgument),
        ("FetchJWTBundles", vec![0, 0, 0, 0, 1, 255], Code::InvalidArgument),
        ("FetchJWTBundles", vec![1, 0, 0, 0, 0], Code::Unimplemented),
        ("FetchWITSVID", NO_FIELDS.to_vec(), Code::Unimplemented),
        ("ValidateJWTSVID", to_validate("", 1), Code::InvalidArgument),
        ("ValidateJWTSVID", to_validate("vault", 1), Code::InvalidArgument),
        ("ValidateJWTSVID", to_validate("vault", MAX_REQUEST_BYTES), Code::ResourceExhausted),
    ] {
        assert_eq!(refusal(&api.call(method, &body).await).await, Some(code), "{method}");
    }
}

#[tokio::test]
async fn a_stream_gets_each_change_and_ends_when_the_pod_is_denied() {
    let api = Api::start();
    assert!(api.issue(&api.ca, SystemTime::now()));
    let stream = api.call("FetchX509SVID", NO_FIELDS).await;
    assert_eq!(refusal(&stream).await, None);
    let first = next_svid(&stream).await.unwrap().svids.remove(0);

    let next_ca = new_ca();
    api.trust(&[&api.ca, &next_ca]);
    let second = next_svid(&stream).await.unwrap().svids.remove(0);
    assert!(second.x509_svid == first.x509_svid && second.bundle.len() > first.bundle.len());

    // The SVID goes with its root, and the stream waits for the next.
    api.trust(&[&next_ca]);
    assert_eq!(api.store.x509_root(), None);
    assert!(!api.issue(&api.ca, SystemTime::now()));
    assert!(api.issue(&next_ca, SystemTime::now()));
    let third = next_svid(&stream).await.unwrap().svids.remove(0);
    assert!(third.x509_svid_key != first.x509_svid_key);

    api.store.set_access(Access::Denied("it is revoked".into()), SystemTime::now());
    assert_eq!(next_svid(&stream).await.err(), Some(Code::PermissionDenied));
}

#[tokio::test]
async fn an_expired_svid_is_never_served() {
    let api = Api::start();
    assert!(api.issue(&api.ca, SystemTime::now() - 2 * HOUR));
    api.store.note_x509_failure("connection refused".into());
    assert_eq!(refusal(&api.call("FetchX509SVID", NO_FIELDS).await).await, Some(Code::Unavailable));
}

#[tokio::test]
async fn an_expired_svid_holds_up_no_rotation() {
    let api = Api::start();
    assert!(api.issue(&api.ca, SystemTime::now()));
    assert_eq!(api.store.x509_root(), Some(api.ca.signing_root().to_string()));
    assert!(api.issue(&api.ca, SystemTime::now() - 2 * HOUR));
    assert_eq!(api.store.x509_root(), None);
}

#[tokio::test]
async fn a_client_that_never_reads_holds_up_neither_a_rotation_nor_another_client() {
    let api = Api::start();
    assert!(api.issue(&api.ca, SystemTime::now()));
    // With so many roots, the first message does not fit into the stream's window.
    api.trust(&[&api.ca; 300]);
    let stalled = api.call("FetchX509SVID", NO_FIELDS).await;
    assert_eq!(refusal(&stalled).await, None);

    let next_ca = new_ca();
    api.trust(&[&next_ca]);
    assert!(api.issue(&next_ca, SystemTime::now()));
    assert_eq!(api.store.x509_root(), Some(next_ca.signing_root().to_string()));
    let stream = api.call("FetchX509SVID", NO_FIELDS).await;
    assert_eq!(refusal(&stream).await, None);
    assert_eq!(next_svid(&stream).await.unwrap().svids[0].bundle, next_ca.roots()[0].to_vec());
}

#[tokio::test]
async fn nothing_is_served_before_the_plane_has_answered() {
    let api = Api::start();
    api.store.set_access(Access::Pending, SystemTime::now());
    for method in ["FetchX509SVID", "FetchX509Bundles", "FetchJWTBundles"] {
        assert_eq!(refusal(&api.call(method, NO_FIELDS).await).await, Some(Code::Unavailable));
    }
}

#[tokio::test]
async fn calls_past_the_limit_are_refused_until_one_ends() {
    let api = Api::start();
    let mut streams = Vec::new();
    while streams.len() < MAX_CALLS {
        let connection = api.connect().await;
        for _ in 0..MAX_CALLS / 4 {
            let stream = open(&connection, &head("FetchJWTBundles"), NO_FIELDS);
            assert_eq!(refusal(&stream).await, None);
            streams.push(stream);
        }
    }
    let connection = api.connect().await;
    let another = async || refusal(&open(&connection, &head("FetchJWTBundles"), NO_FIELDS)).await;
    assert_eq!(another().await, Some(Code::Unavailable));
    streams.pop();
    while another().await.is_some() {}
}

#[tokio::test]
async fn calls_past_the_rate_are_refused() {
    let api = Api::with_rate(Quota::per_hour(NonZeroU32::MIN));
    for expected in [None, Some(Code::Unavailable)] {
        assert_eq!(refusal(&api.call("FetchJWTBundles", NO_FIELDS).await).await, expected);
    }
}

#[tokio::test]
async fn a_connection_past_the_limit_is_closed() {
    let api = Api::start();
    let mut held = Vec::new();
    for _ in 0..MAX_CONNECTIONS {
        let stream = api.call("FetchJWTBundles", NO_FIELDS).await;
        assert_eq!(refusal(&stream).await, None);
        held.push(stream);
    }
    assert_eq!(api.dial().await.read(&mut [0]).await.unwrap(), 0);
}
