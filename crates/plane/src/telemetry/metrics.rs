//! `GET /metrics`: the series of the namespaces that the caller may stat, and of no other.

mod families;
mod readings;

use std::sync::Arc;

use axum::{
    body::Body,
    extract::{Request, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use borough_api::keyed_semaphore::{KeyedPermit, KeyedSemaphore};
use borough_config::Namespace;
use bytes::Bytes;
use tonic::{Code, Status};

use super::Telemetry;
use crate::access::Call;

const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// An answer stays in memory until it has been read.
const MAX_UNREAD_PER_NAMESPACE: usize = 4;
const MAX_FLOWS: usize = 5000;
const MAX_NAMED: usize = 101;

/// Each unread answer holds a place of each namespace that it is about.
pub(super) fn scrapes() -> KeyedSemaphore<Namespace> {
    KeyedSemaphore::new(MAX_UNREAD_PER_NAMESPACE)
}

struct Answer {
    text: String,
    _places: Vec<KeyedPermit>,
}

pub(super) async fn serve(State(telemetry): State<Arc<Telemetry>>, request: Request) -> Response {
    let query = request.uri().query().unwrap_or_default().to_owned();
    let call = Call::of(&tonic::Request::from_http(request));
    match scrape(&telemetry, &call, &query).await {
        Ok(answer) => {
            let headers =
                [(header::CONTENT_TYPE, CONTENT_TYPE), (header::CACHE_CONTROL, "no-store")];
            (headers, Body::from(Bytes::from_owner(answer))).into_response()
        }
        Err(status) => refusal(&status),
    }
}

async fn scrape(telemetry: &Telemetry, call: &Call, query: &str) -> Result<Answer, Status> {
    let mut namespaces = named(query)?;
    if namespaces.is_empty() {
        // Its own comes first, so that a refusal names the grant for that.
        namespaces.extend(telemetry.directory().namespaces().cloned());
        namespaces.sort_by_key(|namespace| *namespace != telemetry.plane.config.plane.namespace);
    }
    let mut sight = telemetry.gate.admit_stat_where_allowed(call, &namespaces).await?;
    let mut places = Vec::new();
    sight.permits.retain(|permit| {
        let place = telemetry.scrapes.try_acquire(permit.namespace().clone());
        sight.in_doubt += usize::from(place.is_none());
        place.map(|place| places.push(place)).is_some()
    });
    if places.is_empty() {
        return Err(Status::resource_exhausted(format!(
            "{MAX_UNREAD_PER_NAMESPACE} scrapes of that namespace are still being read"
        )));
    }
    let readings = readings::take(telemetry, &sight);
    if readings.flows.len() > MAX_FLOWS {
        return Err(Status::invalid_argument(format!(
            "these namespaces have over {MAX_FLOWS} flows; scrape them in groups, with ?namespace=NAME"
        )));
    }
    Ok(Answer {
        text: readings.encode().map_err(|_| Status::internal("cannot write the metrics"))?,
        _places: places,
    })
}

fn named(query: &str) -> Result<Vec<Namespace>, Status> {
    let pairs = form_urlencoded::parse(query.as_bytes()).map(|(key, value)| match &*key {
        "namespace" => value.parse().map_err(|error| Status::invalid_argument(format!("{error}"))),
        _ => Err(Status::invalid_argument("the one parameter is namespace")),
    });
    let mut namespaces = pairs.collect::<Result<Vec<Namespace>, _>>()?;
    namespaces.sort();
    namespaces.dedup();
    if namespaces.len() > MAX_NAMED {
        return Err(Status::invalid_argument(format!("name {MAX_NAMED} namespaces at most")));
    }
    Ok(namespaces)
}

fn refusal(status: &Status) -> Response {
    let code = match status.code() {
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::InvalidArgument => StatusCode::BAD_REQUEST,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    let challenge =
        (code == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
    (code, challenge, format!("{}\n", status.message())).into_response()
}

impl AsRef<[u8]> for Answer {
    fn as_ref(&self) -> &[u8] {
        self.text.as_bytes()
    }
}
