//! The five methods of the Workload API.

use std::time::SystemTime;

use borough_api::spiffe::{
    JwtBundlesRequest, JwtBundlesResponse, Jwtsvid, JwtsvidRequest, JwtsvidResponse,
    ValidateJwtsvidRequest, ValidateJwtsvidResponse, X509BundlesRequest, X509BundlesResponse,
    X509svid, X509svidRequest, X509svidResponse,
};
use borough_pki::jwt::{Audiences, ValidJwt};
use prost::Message;
use prost_types::{ListValue, Struct, value::Kind};
use serde_json::{Map, Value};
use tonic::{Code, Status};

use super::{
    bundles,
    grpc::Call,
    store::{State, Store},
};

#[derive(Clone, Copy)]
pub(super) enum Method {
    FetchX509Svid,
    FetchX509Bundles,
    FetchJwtSvid,
    FetchJwtBundles,
    ValidateJwtSvid,
}

impl Method {
    pub(super) fn at(path: &[u8]) -> Option<Self> {
        match path.strip_prefix(b"/SpiffeWorkloadAPI/")? {
            b"FetchX509SVID" => Some(Self::FetchX509Svid),
            b"FetchX509Bundles" => Some(Self::FetchX509Bundles),
            b"FetchJWTSVID" => Some(Self::FetchJwtSvid),
            b"FetchJWTBundles" => Some(Self::FetchJwtBundles),
            b"ValidateJWTSVID" => Some(Self::ValidateJwtSvid),
            _ => None,
        }
    }
}

pub(super) async fn answer(method: Method, call: &mut Call, store: &Store) -> Result<(), Status> {
    match method {
        Method::FetchX509Svid => {
            let X509svidRequest {} = call.request().await?;
            tokio::select! {
                () = store.ask_for_x509() => {}
                cancelled = call.cancelled() => return Err(cancelled),
            }
            send_each_change(call, store, x509_svid).await
        }
        Method::FetchX509Bundles => {
            let X509BundlesRequest {} = call.request().await?;
            send_each_change(call, store, x509_bundles).await
        }
        Method::FetchJwtBundles => {
            let JwtBundlesRequest {} = call.request().await?;
            send_each_change(call, store, jwt_bundles).await
        }
        Method::FetchJwtSvid => {
            let request = call.request().await?;
            let response = tokio::select! {
                response = jwt_svid(request, store) => response?,
                cancelled = call.cancelled() => return Err(cancelled),
            };
            call.send(&response).await
        }
        Method::ValidateJwtSvid => {
            let response = validate(&call.request().await?, store)?;
            call.send(&response).await
        }
    }
}

/// A stream that has had its first message stays open while there is nothing to give. Its client then gets
/// the next at once, and not after a backoff.
async fn send_each_change<M: Message + PartialEq>(
    call: &mut Call,
    store: &Store,
    response_in: fn(&State) -> Result<M, Status>,
) -> Result<(), Status> {
    let mut states = store.subscribe();
    let mut sent = None;
    loop {
        let response = response_in(&states.borrow_and_update());
        match response {
            Ok(response) if sent.as_ref() == Some(&response) => {}
            Ok(response) => {
                call.send(&response).await?;
                sent = Some(response);
            }
            Err(status) if status.code() == Code::Unavailable && sent.is_some() => {}
            Err(status) => return Err(status),
        }
        tokio::select! {
            _ = states.changed() => {}
            cancelled = call.cancelled() => return Err(cancelled),
        }
    }
}

fn x509_svid(state: &State) -> Result<X509svidResponse, Status> {
    let grant = state.grant()?;
    let svid = state.x509(SystemTime::now())?;
    let svid = X509svid {
        spiffe_id: grant.id.to_string(),
        x509_svid: svid.chain_der(),
        x509_svid_key: svid.expose_key().to_vec(),
        bundle: bundles::roots(&grant.own),
    };
    let federated_bundles = bundles::by_trust_domain(&grant.peers, bundles::roots);
    Ok(X509svidResponse { svids: vec![svid], federated_bundles })
}

fn x509_bundles(state: &State) -> Result<X509BundlesResponse, Status> {
    let bundles = bundles::by_trust_domain(state.grant()?.bundles(), bundles::roots);
    Ok(X509BundlesResponse { bundles })
}

fn jwt_bundles(state: &State) -> Result<JwtBundlesResponse, Status> {
    let bundles = bundles::by_trust_domain(state.grant()?.bundles(), bundles::jwk_set);
    Ok(JwtBundlesResponse { bundles })
}

async fn jwt_svid(request: JwtsvidRequest, store: &Store) -> Result<JwtsvidResponse, Status> {
    let audiences = Audiences::new(request.audience)
        .map_err(|error| Status::invalid_argument(error.to_string()))?;
    let spiffe_id = store.grant()?.id.to_string();
    if !request.spiffe_id.is_empty() && request.spiffe_id != spiffe_id {
        return Err(Status::permission_denied(format!("the pod's only SPIFFE ID is {spiffe_id}")));
    }
    let token = store.tokens.get(audiences.as_slice().iter().cloned().collect()).await;
    // The pod may have been revoked in the meantime.
    store.grant()?;
    Ok(JwtsvidResponse { svids: vec![Jwtsvid { spiffe_id, svid: token? }] })
}

fn validate(
    request: &ValidateJwtsvidRequest,
    store: &Store,
) -> Result<ValidateJwtsvidResponse, Status> {
    if request.audience.is_empty() || request.svid.is_empty() {
        return Err(Status::invalid_argument("give both an audience and a token"));
    }
    let grant = store.grant()?;
    let now = SystemTime::now();
    let valid = ValidJwt::new(&request.svid, &request.audience, now, |domain, key_id| {
        let bundle = grant.bundles().find(|bundle| bundle.trust_domain == domain.as_str())?;
        let key = bundle.jwt_keys.iter().find(|key| key.key_id == key_id)?;
        Some(key.public_key.as_slice())
    });
    let valid = valid.map_err(|error| Status::invalid_argument(error.to_string()))?;
    // A bundle cannot say which namespaces count or which accounts are revoked, but the proxy knows.
    grant
        .trust
        .accepts_id(&valid.id)
        .map_err(|error| Status::invalid_argument(error.to_string()))?;
    let claims = Some(to_struct(valid.claims));
    Ok(ValidateJwtsvidResponse { spiffe_id: valid.id.to_string(), claims })
}

/// The JSON parser has bounded the depth.
fn to_struct(object: Map<String, Value>) -> Struct {
    Struct { fields: object.into_iter().map(|(name, value)| (name, to_value(value))).collect() }
}

fn to_value(value: Value) -> prost_types::Value {
    let kind = match value {
        Value::Null => Kind::NullValue(0),
        Value::Bool(flag) => Kind::BoolValue(flag),
        Value::Number(number) => Kind::NumberValue(number.as_f64().unwrap_or_default()),
        Value::String(text) => Kind::StringValue(text),
        Value::Array(items) => {
            Kind::ListValue(ListValue { values: items.into_iter().map(to_value).collect() })
        }
        Value::Object(object) => Kind::StructValue(to_struct(object)),
    };
    prost_types::Value { kind: Some(kind) }
}
