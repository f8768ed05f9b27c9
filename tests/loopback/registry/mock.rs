//! A registry, and as much of an API server as `inject` and `update` ask.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, Mutex},
};

use borough_config::{PlaneRef, Role, TrustRecord};
use bytes::Bytes;
use data_encoding::{BASE64, HEXLOWER};
use http::{Request, Response, header};
use http_body_util::Full;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_rustls::{TlsAcceptor, rustls};

pub const USER: &str = "builder";
pub const PASSWORD: &str = "right-password";
pub const TOKEN: &str = "issued-token";

/// What a server asks of its callers.
#[derive(Clone, Copy, PartialEq)]
pub enum Gate {
    Open,
    Basic,
    Bearer,
    /// It issues a token with a line break in it.
    BadToken,
    Silent,
    Broken,
}

/// Serves documents by their paths.
#[derive(Clone)]
pub struct Server {
    pub address: String,
    gate: Gate,
    documents: Arc<Mutex<HashMap<String, String>>>,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Server {
    pub async fn start(gate: Gate) -> Self {
        Self::serve(gate, None).await
    }

    /// With its certificate.
    #[expect(deprecated, reason = "ring is the one backend, and so the default")]
    pub async fn start_with_tls() -> (Self, String) {
        let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let key =
            rustls::pki_types::PrivateKeyDer::Pkcs8(issued.signing_key.serialize_der().into());
        let config = rustls::ServerConfig::builder()
            .with_no_client_auth()
            .with_single_cert(vec![issued.cert.der().clone()], key)
            .unwrap();
        (Self::serve(Gate::Open, Some(Arc::new(config).into())).await, issued.cert.pem())
    }

    /// The namespace `shop`, with a plane and no workloads.
    pub async fn start_cluster() -> Self {
        let cluster = Self::start(Gate::Open).await;
        cluster.publish(&[]);
        for (group, kinds) in [
            ("apps", "deployments"),
            ("apps", "statefulsets"),
            ("apps", "daemonsets"),
            ("batch", "cronjobs"),
        ] {
            cluster.put_list(group, kinds, &[]);
        }
        cluster
    }

    /// Stores the plane's trust ConfigMap.
    pub fn publish(&self, pull_secrets: &[&str]) {
        let record = TrustRecord {
            trust_domain: "shop.example.test".parse().unwrap(),
            roots_pem: String::new(),
            sequence: 1,
            lineage: String::new(),
            jwks: String::new(),
            proxy_image: "example.test/borough:1".into(),
            proxy_pull_secrets: pull_secrets.iter().map(ToString::to_string).collect(),
        };
        let name = "shop/main".parse::<PlaneRef>().unwrap().object_name(Role::Trust);
        self.store(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": record.to_data()}));
    }

    pub fn store(&self, object: Value) {
        let kind = object["kind"].as_str().unwrap().to_lowercase();
        let name = object["metadata"]["name"].as_str().unwrap();
        self.put(format!("/api/v1/namespaces/shop/{kind}s/{name}"), &object);
    }

    pub fn put_list(&self, group: &str, kinds: &str, items: &[Value]) {
        let list = json!({"apiVersion": "v1", "kind": "List", "metadata": {}, "items": items});
        self.put(format!("/apis/{group}/v1/namespaces/shop/{kinds}"), &list);
    }

    pub fn put(&self, path: String, document: &Value) {
        self.documents.lock().unwrap().insert(path, document.to_string());
    }

    /// Stores an image for one platform, and returns its entry for an index.
    pub fn push(&self, tag: &str, platform: &str, entrypoint: &str) -> Value {
        let (os, architecture) = platform.split_once('/').unwrap();
        let process = json!({"Entrypoint": [entrypoint], "Cmd": ["--port=80"]});
        let config = json!({"os": os, "architecture": architecture, "config": process});
        let mut entry = self.push_config(tag, &config);
        entry["platform"] = json!({"os": os, "architecture": architecture});
        entry
    }

    pub fn push_config(&self, tag: &str, config: &Value) -> Value {
        self.put(format!("/v2/web/blobs/{}", digest(config)), config);
        let config = descriptor("application/vnd.oci.image.config.v1+json", config);
        self.push_manifest(tag, &json!({"schemaVersion": 2, "config": config, "layers": []}))
    }

    pub fn push_manifest(&self, tag: &str, manifest: &Value) -> Value {
        self.put(format!("/v2/web/manifests/{tag}"), manifest);
        self.put(format!("/v2/web/manifests/{}", digest(manifest)), manifest);
        descriptor("application/vnd.oci.image.manifest.v1+json", manifest)
    }

    pub fn image(&self, tag: &str) -> String {
        format!("{}/web:{tag}", self.address)
    }

    /// How many requests have had this in their paths.
    pub fn asked(&self, part: &str) -> usize {
        self.requests.lock().unwrap().iter().filter(|path| path.contains(part)).count()
    }

    async fn serve(gate: Gate, tls: Option<TlsAcceptor>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let server = Self { address, gate, documents: Arc::default(), requests: Arc::default() };
        let shared = server.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let server = shared.clone();
                let tls = tls.clone();
                tokio::spawn(async move {
                    let service = service_fn(|request| server.answer(request));
                    let http = http1::Builder::new();
                    let Some(tls) = tls else {
                        return http.serve_connection(TokioIo::new(stream), service).await.ok();
                    };
                    let stream = tls.accept(stream).await.ok()?;
                    http.serve_connection(TokioIo::new(stream), service).await.ok()
                });
            }
        });
        server
    }

    async fn answer<B>(&self, request: Request<B>) -> Result<Response<Full<Bytes>>, Infallible> {
        let path = request.uri().path();
        self.requests.lock().unwrap().push(path.to_owned());
        let sent =
            request.headers().get(header::AUTHORIZATION).map_or("", |it| it.to_str().unwrap());
        let has_password = sent == format!("Basic {}", basic(PASSWORD));
        // A careless server, which repeats what it was sent.
        let echo = json!({"errors": [{"code": "DENIED", "message": sent}]}).to_string();
        let (status, body) = match self.gate {
            Gate::Silent => std::future::pending().await,
            Gate::Broken => (503, echo),
            Gate::BadToken if path == "/token" => (200, json!({"token": "a\nb"}).to_string()),
            Gate::Bearer if path == "/token" && has_password => {
                (200, json!({"token": TOKEN}).to_string())
            }
            Gate::Basic if !has_password => (401, echo),
            Gate::Bearer | Gate::BadToken if sent != format!("Bearer {TOKEN}") => (401, echo),
            _ => match self.documents.lock().unwrap().get(path) {
                Some(document) => (200, document.clone()),
                None => (
                    404,
                    json!({"status": "Failure", "code": 404, "reason": "NotFound", "message": "not found"}).to_string(),
                ),
            },
        };
        let mut response = Response::builder().status(status);
        if status == 401 {
            let challenge = match self.gate {
                Gate::Basic => r#"Basic realm="test""#.to_owned(),
                _ => format!(r#"Bearer realm="http://{}/token",service="test""#, self.address),
            };
            response = response.header(header::WWW_AUTHENTICATE, challenge);
        }
        Ok(response.body(body.into()).unwrap())
    }
}

pub fn basic(password: &str) -> String {
    BASE64.encode(format!("{USER}:{password}").as_bytes())
}

pub fn digest(document: &Value) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, document.to_string().as_bytes());
    format!("sha256:{}", HEXLOWER.encode(hash.as_ref()))
}

fn descriptor(media_type: &str, document: &Value) -> Value {
    json!({"mediaType": media_type, "digest": digest(document), "size": document.to_string().len()})
}
