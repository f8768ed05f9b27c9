//! The plane's client against an API server that refuses it, which it may do just because it is starting.

use std::convert::Infallible;

use borough_cluster::{Cluster, ClusterError, Consent, kubernetes::Kubernetes};
use http::{Request, Response, header::AUTHORIZATION, request::Parts};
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

/// The plane reaches a server that has started, and gets the agent's token. The agent reaches another one,
/// which refuses it the namespace.
#[derive(Clone, Copy)]
struct TwoServers {
    agents_readiness: (u16, &'static str),
    agents_discovery: u16,
}

trait Answers: Copy + Send + Sync + 'static {
    fn answer(self, request: &Parts, body: Value) -> (u16, String);
}

impl Answers for ApiServer {
    fn answer(self, request: &Parts, mut review: Value) -> (u16, String) {
        if request.uri.path() == "/readyz" {
            return (self.readiness.0, self.readiness.1.to_owned());
        }
        let is_home = review["spec"]["resourceAttributes"]["namespace"] == "shop";
        review["status"] = json!({"allowed": is_home && self.allows_at_home});
        (201, review.to_string())
    }
}

impl Answers for TwoServers {
    fn answer(self, request: &Parts, mut body: Value) -> (u16, String) {
        let is_agent = request.headers.contains_key(AUTHORIZATION);
        match request.uri.path() {
            "/readyz" if is_agent => (self.agents_readiness.0, self.agents_readiness.1.to_owned()),
            "/api" if is_agent => (self.agents_discovery, String::new()),
            _ if is_agent => (403, "forbidden".to_owned()),
            "/readyz" => (200, "ok".to_owned()),
            // One status serves both the access review and the token request.
            _ => {
                body["status"] = json!({"allowed": true, "token": "a.b.c", "expirationTimestamp": "2099-01-01T00:00:00Z"});
                (201, body.to_string())
            }
        }
    }
}

async fn serve(server: impl Answers, listener: TcpListener) {
    loop {
        let stream = TokioIo::new(listener.accept().await.unwrap().0);
        let service = service_fn(move |request: Request<Incoming>| async move {
            let (request, body) = request.into_parts();
            let body = body.collect().await.unwrap().to_bytes();
            let (status, text) =
                server.answer(&request, serde_json::from_slice(&body).unwrap_or_default());
            Ok::<_, Infallible>(Response::builder().status(status).body(text).unwrap())
        });
        tokio::spawn(http1::Builder::new().serve_connection(stream, service));
    }
}

/// What the plane concludes about the member `lab`.
async fn consent(server: impl Answers) -> Result<Consent, ClusterError> {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(serve(server, listener));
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
        let doubt = consent(ApiServer { readiness, allows_at_home }).await.unwrap_err();
        assert!(doubt.to_string().contains("still starting"), "{doubt}");
    }
}

#[tokio::test]
async fn a_withdrawal_counts_also_where_the_server_is_unready_for_other_reasons_or_does_not_say() {
    for readiness in [(200, "ok"), (500, KEYS_AWAY), (403, "forbidden")] {
        let consent = consent(ApiServer { readiness, allows_at_home: true }).await;
        assert!(matches!(consent, Ok(Consent::Withheld(_))), "{readiness:?}");
    }
}

#[tokio::test]
async fn a_starting_server_that_only_the_agent_reaches_causes_no_withdrawal() {
    for (agents_readiness, agents_discovery) in [((500, LOADING), 200), ((403, "forbidden"), 403)] {
        let doubt = consent(TwoServers { agents_readiness, agents_discovery }).await.unwrap_err();
        assert!(doubt.to_string().contains("still starting"), "{doubt}");
    }
}

#[tokio::test]
async fn the_loss_of_the_agents_role_counts_once_its_own_server_has_started() {
    for agents_readiness in [(200, "ok"), (500, KEYS_AWAY), (403, "forbidden")] {
        let consent = consent(TwoServers { agents_readiness, agents_discovery: 200 }).await;
        assert_eq!(consent.unwrap(), Consent::Withheld("its agent lacks its Role"));
    }
}
