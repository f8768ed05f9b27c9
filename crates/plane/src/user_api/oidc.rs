//! The OIDC discovery document and the JWT keys. They are public, and so need no token.
//!
//! Nothing of a request is read but its path, and each answer is under 2 KiB. So the port's limits on
//! strangers bound what a caller can cost.

use std::{collections::BTreeSet, future, sync::Arc};

use axum::{
    Router,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use borough_pki::jwt::oidc::{self, DISCOVERY_PATH, JWKS_PATH, Jwks};
use serde_json::{Value, json};

use crate::ca::Ca;

/// Short, so that a verifier which heeds it soon forgets a compromised key.
const CACHE_CONTROL: &str = "public, max-age=300";

#[derive(Clone)]
pub(crate) struct OidcApi {
    pub(crate) ca: Arc<Ca>,
}

impl OidcApi {
    /// Serves both under the issuer's path too, so that an ingress need not rewrite it.
    pub(super) fn add_to(self, mut router: Router) -> Router {
        let issuer = self.ca.jwt_issuer();
        for prefix in BTreeSet::from(["", issuer.path()]) {
            let discovery = oidc::discovery(&issuer);
            let api = self.clone();
            router = router
                .route(
                    &format!("{prefix}/{DISCOVERY_PATH}"),
                    get(move || future::ready(document(&discovery))),
                )
                .route(&format!("{prefix}/{JWKS_PATH}"), get(move || future::ready(api.jwks())));
        }
        router
    }

    /// An empty set is not served, since a verifier would cache it.
    fn jwks(&self) -> Response {
        let keys = self.ca.authority().jwt_keys();
        if keys.is_empty() {
            return (StatusCode::SERVICE_UNAVAILABLE, "the CA has no JWT key yet\n")
                .into_response();
        }
        document(&json!(Jwks { keys }))
    }
}

fn document(body: &Value) -> Response {
    let headers =
        [(header::CONTENT_TYPE, "application/json"), (header::CACHE_CONTROL, CACHE_CONTROL)];
    (headers, body.to_string()).into_response()
}
