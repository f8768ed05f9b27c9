//! `GET /metrics`: the series of the namespaces that the caller may stat, and of no other.

mod collect;
mod families;

use std::sync::Arc;

use axum::{
    body::Body,
    extract::{Request, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use borough_api::keyed_semaphore::KeyedSemaphore;
use borough_config::Namespace;
use futures::StreamExt;

use crate::{
    access::{AccessControl, Credentials},
    audit::Audit,
    ca::Ca,
    config::Config,
    controller_status::SharedStatus,
    directory::DirectoryReader,
    error::{ErrorKind, RequestError},
    grpc,
    metrics::store::MetricsStore,
    queries::Queries,
    scheduler::Scheduler,
    taps::Taps,
};

const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// Limits memory, because the samples are held until the scraper has read them.
const MAX_UNREAD_PER_NAMESPACE: usize = 4;
const MAX_NAMED: usize = 101;

pub(crate) struct MetricsApi {
    pub(crate) config: Arc<Config>,
    pub(crate) access: Arc<AccessControl>,
    pub(crate) ca: Arc<Ca>,
    pub(crate) audit: Arc<Audit>,
    pub(crate) directory: DirectoryReader,
    pub(crate) status: SharedStatus,
    pub(crate) store: Arc<MetricsStore>,
    pub(crate) queries: Arc<Queries>,
    pub(crate) taps: Arc<Taps>,
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) unread: UnreadScrapes,
}

/// A response that has not been read yet holds one permit of each namespace that it covers.
pub(crate) struct UnreadScrapes(KeyedSemaphore<Namespace>);

impl Default for UnreadScrapes {
    fn default() -> Self {
        Self(KeyedSemaphore::new(MAX_UNREAD_PER_NAMESPACE))
    }
}

pub(super) async fn serve(State(api): State<Arc<MetricsApi>>, request: Request) -> Response {
    let query = request.uri().query().unwrap_or_default().to_owned();
    let credentials = grpc::credentials(&tonic::Request::from_http(request));
    match scrape(&api, &credentials, &query).await {
        Ok(body) => {
            let headers =
                [(header::CONTENT_TYPE, CONTENT_TYPE), (header::CACHE_CONTROL, "no-store")];
            (headers, body).into_response()
        }
        Err(error) => refusal(&error),
    }
}

async fn scrape(
    api: &MetricsApi,
    credentials: &Credentials,
    query: &str,
) -> Result<Body, RequestError> {
    let mut namespaces = named(query)?;
    if namespaces.is_empty() {
        // The plane's own namespace comes first, so that a refusal names the grant for that one.
        namespaces.extend(api.directory.current().namespaces().cloned());
        namespaces.sort_by_key(|namespace| *namespace != api.config.plane.namespace);
    }
    let mut granted = api.access.admit_stat_where_allowed(credentials, &namespaces).await?;
    let mut held_permits = Vec::new();
    granted.permits.retain(|permit| {
        let held = api.unread.0.try_acquire(permit.namespace().clone());
        granted.undecided += usize::from(held.is_none());
        held.map(|held| held_permits.push(held)).is_some()
    });
    if held_permits.is_empty() {
        return Err(RequestError::resource_exhausted(format!(
            "{MAX_UNREAD_PER_NAMESPACE} scrapes of that namespace are still being read"
        )));
    }
    let chunks = futures::stream::iter(collect::collect(api, &granted).await.into_chunks());
    Ok(Body::from_stream(chunks.then(move |chunk| {
        let _held = &held_permits;
        async {
            // Each chunk is a poll of its own, so a large scrape takes turns with other work.
            tokio::task::yield_now().await;
            chunk
        }
    })))
}

fn named(query: &str) -> Result<Vec<Namespace>, RequestError> {
    let pairs = form_urlencoded::parse(query.as_bytes()).map(|(key, value)| match &*key {
        "namespace" => {
            value.parse().map_err(|error| RequestError::invalid_argument(format!("{error}")))
        }
        _ => Err(RequestError::invalid_argument("the one parameter is namespace")),
    });
    let mut namespaces = pairs.collect::<Result<Vec<Namespace>, _>>()?;
    namespaces.sort();
    namespaces.dedup();
    if namespaces.len() > MAX_NAMED {
        return Err(RequestError::invalid_argument(format!("name {MAX_NAMED} namespaces at most")));
    }
    Ok(namespaces)
}

fn refusal(error: &RequestError) -> Response {
    let code = match error.kind() {
        ErrorKind::Unauthenticated => StatusCode::UNAUTHORIZED,
        ErrorKind::PermissionDenied => StatusCode::FORBIDDEN,
        ErrorKind::InvalidArgument => StatusCode::BAD_REQUEST,
        ErrorKind::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    let challenge =
        (code == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
    (code, challenge, format!("{}\n", error.message())).into_response()
}
