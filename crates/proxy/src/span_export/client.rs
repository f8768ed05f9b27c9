//! OTLP's two transports: gRPC, and protobuf over HTTP/1.

use std::{error::Error, future::ready, io, sync::Arc, time::Duration};

use borough_api::{codec::Frugal, statuses::Status, text, v1::OtlpCollector};
use borough_config::{VERSION, document::CollectorUrl};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, header, uri::PathAndQuery};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use opentelemetry::TraceFlags;
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use prost::Message;
use tokio_util::task::AbortOnDropHandle;
use tonic::{
    Code,
    client::Grpc,
    metadata::MetadataMap,
    transport::{Channel, Endpoint},
};

use super::dial::Dialer;
use crate::{
    capture::Names,
    io::Stream,
    trace::{TRACEPARENT, TraceParent},
};

const GRPC_METHOD: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";
const MAX_RESPONSE_BYTES: usize = 16 << 10;
/// Those after which OTLP lets a client try again.
const PASSING_STATUSES: [u16; 4] = [429, 502, 503, 504];
const PASSING_CODES: [Code; 7] = [
    Code::Cancelled,
    Code::DeadlineExceeded,
    Code::ResourceExhausted,
    Code::Aborted,
    Code::OutOfRange,
    Code::Unavailable,
    Code::DataLoss,
];

pub(super) trait Export {
    /// `request` may be called twice. Dropping the future closes the connection.
    async fn export(
        &mut self,
        request: impl Fn() -> ExportTraceServiceRequest,
    ) -> Result<ExportTracePartialSuccess, ExportError>;

    fn disconnect(&mut self);
}

#[derive(Debug, Default)]
pub(super) struct ExportError {
    pub(super) cause: String,
    /// Whether the same spans may be sent again.
    pub(super) may_pass: bool,
    /// The pause that the collector has asked for.
    pub(super) retry_after: Duration,
    /// Whether the connection failed, and the collector gave no answer.
    is_lost: bool,
}

pub(super) struct Client {
    dialer: Dialer,
    is_grpc: bool,
    idle: Option<Connection>,
}

struct Connection {
    sender: Sender,
    _relaying: AbortOnDropHandle<()>,
}

enum Sender {
    Grpc(Grpc<Channel>),
    Http(http1::SendRequest<Full<Bytes>>),
}

impl ExportError {
    pub(super) fn passing(cause: String) -> Self {
        Self { cause, may_pass: true, ..Self::default() }
    }

    pub(super) fn lasting(cause: String) -> Self {
        Self { cause, ..Self::default() }
    }

    fn lost(error: &(dyn Error + 'static)) -> Self {
        Self { is_lost: true, ..Self::passing(text::root_cause(error)) }
    }

    fn of_grpc(status: &tonic::Status) -> Self {
        // A status that the collector has sent has no cause of its own.
        if status.source().is_some() {
            return Self::lost(status);
        }
        let code = Status::grpc(status.code() as u32);
        let cause = format!("it answers {code}: {}", status.message());
        Self { may_pass: PASSING_CODES.contains(&status.code()), ..Self::lasting(cause) }
    }

    /// The body is left out. The endpoint may be any server, and more people can read the error.
    fn of_http(head: &http::response::Parts) -> Self {
        let seconds = head.headers.get(header::RETRY_AFTER);
        let seconds = seconds.and_then(|value| value.to_str().ok()?.parse().ok());
        Self {
            may_pass: PASSING_STATUSES.contains(&head.status.as_u16()),
            retry_after: Duration::from_secs(seconds.unwrap_or_default()),
            ..Self::lasting(format!("it answers {}", head.status))
        }
    }
}

impl Client {
    pub(super) fn new(settings: &OtlpCollector, names: Arc<Names>) -> Result<Self, String> {
        Ok(Self { dialer: Dialer::new(settings, names)?, is_grpc: settings.is_grpc, idle: None })
    }

    async fn connect(&self) -> io::Result<Connection> {
        let (stream, _relaying) = self.dialer.dial().await?;
        let sender = if self.is_grpc {
            Sender::grpc(stream, &self.dialer.url)?
        } else {
            Sender::http(stream).await?
        };
        Ok(Connection { sender, _relaying })
    }

    /// Keeps the connection only if the export succeeds.
    async fn export_on(
        &mut self,
        mut connection: Connection,
        request: ExportTraceServiceRequest,
    ) -> Result<ExportTracePartialSuccess, ExportError> {
        let response = match &mut connection.sender {
            Sender::Grpc(grpc) => call(grpc, request).await?,
            Sender::Http(sender) => post(sender, &self.dialer.url, request).await?,
        };
        self.idle = Some(connection);
        Ok(response.partial_success.unwrap_or_default())
    }
}

impl Export for Client {
    async fn export(
        &mut self,
        request: impl Fn() -> ExportTraceServiceRequest,
    ) -> Result<ExportTracePartialSuccess, ExportError> {
        if let Some(idle) = self.idle.take() {
            match self.export_on(idle, request()).await {
                // Closing an idle connection is no failure of the collector.
                Err(error) if error.is_lost => {}
                answered => return answered,
            }
        }
        let connection = self.connect().await.map_err(|error| ExportError::lost(&error))?;
        self.export_on(connection, request()).await
    }

    fn disconnect(&mut self) {
        self.idle = None;
    }
}

impl Sender {
    /// A channel shares its code with that of the connection to the plane.
    fn grpc(stream: Box<dyn Stream>, url: &CollectorUrl) -> io::Result<Self> {
        let mut unused = Some(TokioIo::new(stream));
        let connector = tower::service_fn(move |_| {
            ready(unused.take().ok_or(io::Error::from(io::ErrorKind::ConnectionAborted)))
        });
        // The scheme only keeps tonic from adding TLS of its own.
        let channel = Endpoint::from_static("http://collector")
            .origin(url.origin().parse().map_err(io::Error::other)?)
            .user_agent(user_agent())
            .map_err(io::Error::other)?
            .connect_with_connector_lazy(connector);
        Ok(Self::Grpc(Grpc::new(channel).max_decoding_message_size(MAX_RESPONSE_BYTES)))
    }

    async fn http(stream: Box<dyn Stream>) -> io::Result<Self> {
        let (sender, connection) =
            http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        Ok(Self::Http(sender))
    }
}

async fn call(
    grpc: &mut Grpc<Channel>,
    message: ExportTraceServiceRequest,
) -> Result<ExportTraceServiceResponse, ExportError> {
    grpc.ready().await.map_err(|error| ExportError::lost(&error))?;
    let mut request = tonic::Request::new(message);
    *request.metadata_mut() = MetadataMap::from_headers(unsampled());
    let method = PathAndQuery::from_static(GRPC_METHOD);
    let response = grpc.unary(request, method, Frugal::default()).await;
    response.map(tonic::Response::into_inner).map_err(|status| ExportError::of_grpc(&status))
}

async fn post(
    sender: &mut http1::SendRequest<Full<Bytes>>,
    url: &CollectorUrl,
    message: ExportTraceServiceRequest,
) -> Result<ExportTraceServiceResponse, ExportError> {
    let mut request = Request::post(url.traces_path())
        .header(header::HOST, url.authority())
        .header(header::USER_AGENT, user_agent())
        .header(header::CONTENT_TYPE, "application/x-protobuf")
        .body(Full::from(message.encode_to_vec()))
        .map_err(|error| ExportError::lasting(error.to_string()))?;
    request.headers_mut().extend(unsampled());
    drop(message);

    sender.ready().await.map_err(|error| ExportError::lost(&error))?;
    let response = sender.send_request(request).await.map_err(|error| ExportError::lost(&error))?;
    let (head, body) = response.into_parts();
    if !head.status.is_success() {
        return Err(ExportError::of_http(&head));
    }
    let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await.ok();
    body.and_then(|body| ExportTraceServiceResponse::decode(body.to_bytes()).ok())
        .ok_or_else(|| ExportError::lasting("its answer is not that of an OTLP collector".into()))
}

/// An export is in a trace that is not sampled. Otherwise this proxy or the collector's could start a
/// trace for it, whose span would cause the next export.
fn unsampled() -> HeaderMap {
    let context = TraceParent::of_new_trace(TraceFlags::NOT_SAMPLED).to_string();
    let mut headers = HeaderMap::new();
    headers.insert(TRACEPARENT, HeaderValue::try_from(context).expect("digits and hyphens"));
    headers
}

fn user_agent() -> String {
    format!("borough-proxy/{VERSION}")
}
