//! The plane's client against an API server that refuses it, which it may do just because it is starting.

use std::convert::Infallible;

use borough_cluster::{Cluster, ClusterError, Consent, kubernetes::Kubernetes};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::membership::lab;

const LOADING: &str = "[+]ping ok\n[-]informer-sync failed: reason withheld\nreadyz check failed";
const HOOKS_PENDING: &str = "[+]informer-sync ok\n[-]poststarthook/generic-apiserver-start-informers failed: reason withheld";
const KEYS_AWAY: &str = "[-]kms-providers failed: reason withheld\n[+]informer-sync ok\n[+]poststarthook/rbac/bootstrap-roles ok";

/// It refuses the plane every right in `lab`.
#[derive(Clone, Copy)]
struct ApiServer {
    readiness: (u16, &'static str),
    allows_at_home: bool,
}

impl ApiServer {
    async fn answer(self, request: Request<Incoming>) -> Response<String> {
        let (status, body) = if request.uri().path() == "/readyz" {
            (self.readiness.0, self.readiness.1.to_owned())
        } else {
            let body = request.into_body().collect().await.unwrap().to_bytes();
            let mut review: Value = serde_json::from_slice(&body).unwrap();
            let is_home = review["spec"]["resourceAttributes"]["namespace"] == "shop";
            review["status"] = json!({"allowed": is_home && self.allows_at_home});
            (201, review.to_string())
        };
        Response::builder().status(status).body(body).unwrap()
    }

    async fn serve(self, listener: TcpListener) {
        loop {
            let stream = TokioIo::new(listener.accept().await.unwrap().0);
            let service = service_fn(move |request| async move {
                Ok::<_, Infallible>(self.answer(request).await)
            });
            tokio::spawn(http1::Builder::new().serve_connection(stream, service));
        }
    }
}

/// What the plane concludes about the member `lab`.
async fn consent(
    readiness: (u16, &'static str),
    allows_at_home: bool,
) -> Result<Consent, ClusterError> {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(ApiServer { readiness, allows_at_home }.serve(listener));
    let mut config = kube::Config::new(url.parse().unwrap());
    config.root_cert = Some(Vec::new());
    let cluster = Kubernetes::new("shop/main".parse().unwrap(), config).unwrap();
    cluster.agent(&lab()).unwrap().log_in(Some(&"n1".parse().unwrap())).await
}

#[tokio::test]
async fn the_refusal_of_a_server_that_is_starting_is_no_withdrawal() {
    for (readiness, allows_at_home) in
        [((500, LOADING), true), ((500, HOOKS_PENDING), true), ((403, "forbidden"), false)]
    {
        let doubt = consent(readiness, allows_at_home).await.unwrap_err();
        assert!(doubt.to_string().contains("still starting"), "{doubt}");
    }
}

#[tokio::test]
async fn a_withdrawal_counts_also_where_the_server_is_unready_for_other_reasons_or_does_not_say() {
    for readiness in [(200, "ok"), (500, KEYS_AWAY), (403, "forbidden")] {
        assert!(
            matches!(consent(readiness, true).await, Ok(Consent::Withheld(_))),
            "{readiness:?}"
        );
    }
}
