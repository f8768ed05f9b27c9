//! The requests that planes and callers both make, and their errors.

use std::{error::Error, io, iter, time::Duration};

use borough_api::{Token, text};
use borough_config::{Namespace, PlaneRef, Role, TrustRecord, TrustRecordError};
use k8s_openapi::api::{
    authentication::v1::{SelfSubjectReview, TokenRequest},
    authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec},
    core::v1::{ConfigMap, ServiceAccount},
};
use kube::{Api, Client, Config, api::PostParams, client::AuthError};
use serde_json::json;

use crate::error::ClusterError;

const TIME_LIMIT: Duration = Duration::from_secs(10);
/// The shortest lifetime that Kubernetes allows.
pub(super) const TOKEN_LIFETIME: Duration = Duration::from_secs(600);

/// The same server, with no token, certificate or impersonation.
pub(super) fn without_login(config: &Config) -> Config {
    let mut config = config.clone();
    config.auth_info = Default::default();
    config
}

/// Mints a token for one of the plane's accounts. With no audience it is for the API server.
pub(super) async fn mint(
    client: &Client,
    namespace: &Namespace,
    account: &str,
    audience: Option<String>,
) -> kube::Result<Token> {
    let accounts = Api::<ServiceAccount>::namespaced(client.clone(), namespace.as_str());
    let spec =
        json!({"audiences": audience.as_slice(), "expirationSeconds": TOKEN_LIFETIME.as_secs()});
    let request =
        json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": spec});
    let params = PostParams::default();
    let minted: TokenRequest =
        timed(accounts.create_subresource("token", account, &params, &request)).await?;
    let token = minted.status.and_then(|status| Token::new(&status.token));
    token.ok_or_else(|| kube::Error::Service("the answer holds no token".into()))
}

/// The permission to mint one account's token. Both a caller's right and a namespace's consent are
/// checked as that permission.
pub(super) fn mint_attributes(
    plane: &PlaneRef,
    namespace: &Namespace,
    account: Role,
) -> ResourceAttributes {
    ResourceAttributes {
        namespace: Some(namespace.to_string()),
        verb: Some("create".into()),
        resource: Some("serviceaccounts".into()),
        subresource: Some("token".into()),
        name: Some(plane.object_name(account)),
        ..Default::default()
    }
}

/// A review that asks whether its sender may mint that account's token.
pub(super) fn access_review(
    plane: &PlaneRef,
    namespace: &Namespace,
    account: Role,
) -> SelfSubjectAccessReview {
    let resource_attributes = Some(mint_attributes(plane, namespace, account));
    let spec = SelfSubjectAccessReviewSpec { resource_attributes, ..Default::default() };
    SelfSubjectAccessReview { spec, ..Default::default() }
}

/// Asks whether the client's own login may do this.
pub(super) async fn may(client: &Client, attributes: ResourceAttributes) -> kube::Result<bool> {
    let spec =
        SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
    let review = SelfSubjectAccessReview { spec, ..Default::default() };
    let answer = Api::all(client.clone()).create(&PostParams::default(), &review).await?;
    Ok(answer.status.is_some_and(|status| status.allowed))
}

pub(super) async fn read_trust(
    client: &Client,
    plane: &PlaneRef,
    namespace: &Namespace,
) -> kube::Result<Result<TrustRecord, TrustRecordError>> {
    let config_maps = Api::<ConfigMap>::namespaced(client.clone(), namespace.as_str());
    let data =
        timed(config_maps.get(&plane.object_name(Role::Trust))).await?.data.unwrap_or_default();
    Ok(TrustRecord::read(|key| data.get(key).cloned()))
}

pub(super) fn user_name(review: SelfSubjectReview) -> Option<String> {
    review.status?.user_info?.username
}

/// Puts a time limit on a request. kube's own is made for watches, and is nearly five minutes.
pub async fn timed<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    let late = || io::Error::new(io::ErrorKind::TimedOut, "the API server did not answer in time");
    let answer = tokio::time::timeout(TIME_LIMIT, request).await;
    answer.unwrap_or_else(|_| Err(kube::Error::Service(late().into())))
}

pub(super) async fn attempt<T>(
    action: String,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, ClusterError> {
    timed(request).await.map_err(|error| ClusterError::new(action, describe(&error)))
}

pub fn has_code(error: &kube::Error, code: u16) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == code)
}

/// Describes the error in one line that is safe to show.
pub fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => text::printable(&status.message),
        // serde quotes what it could not read, which may be a token or a key.
        kube::Error::SerdeError(_) => "the API server's answer could not be read".to_owned(),
        other => text::printable(&plugin_failure(other).unwrap_or_else(|| text::root_cause(other))),
    }
}

/// Describes the failure of a login plugin. kube's own error quotes what the plugin printed, which
/// may be a token or a key.
fn plugin_failure(error: &kube::Error) -> Option<String> {
    let mut causes =
        iter::successors(Some(error as &(dyn Error + 'static)), |&cause| cause.source());
    Some(match causes.find_map(|cause| cause.downcast_ref::<AuthError>())? {
        AuthError::AuthExecStart(error) => format!("its login plugin does not start: {error}"),
        AuthError::AuthExecRun { out, .. } => {
            format!("its login plugin failed, with {}", out.status)
        }
        AuthError::AuthExecParse(_) => "its login plugin printed no credential".to_owned(),
        _ => return None,
    })
}
