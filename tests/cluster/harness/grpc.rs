//! Calls a plane as a third party would: with grpcurl, the protos and the published roots.

use borough_config::ports;
use k8s_openapi::ByteString;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::{
    command::{Command, Running, file_with},
    environment,
    forward::Forward,
    tenant::Tenant,
    wait::eventually,
};

/// One call in the making, through a port-forward of its own: kubectl ends one at the first reset.
#[must_use]
pub struct Call {
    grpcurl: Command,
    target: [String; 2],
    forward: Forward,
    roots: NamedTempFile,
}

pub struct OpenCall {
    pub grpcurl: Running,
    _forward: Forward,
    _roots: NamedTempFile,
}

/// A status other than OK.
#[derive(Debug)]
pub struct Refusal {
    pub code: String,
    pub message: String,
}

impl Call {
    pub fn stat(tenant: &Tenant) -> Self {
        Self::stat_of_replica(tenant, 0)
    }

    pub fn stat_of_replica(tenant: &Tenant, replica: u32) -> Self {
        let request = json!({"namespace": tenant.namespace, "target": {"kind": "Namespace"}});
        Self::new(tenant, replica, ports::API, "StatService/Stat", request)
    }

    pub fn edges(tenant: &Tenant) -> Self {
        Self::new(
            tenant,
            0,
            ports::API,
            "StatService/Edges",
            json!({"namespace": tenant.namespace}),
        )
    }

    /// A tap of the Deployment `web`.
    pub fn tap(tenant: &Tenant) -> Self {
        let target = json!({"kind": "Deployment", "name": "web"});
        let request = json!({"namespace": tenant.namespace, "target": target});
        Self::new(tenant, 0, ports::API, "TapService/Tap", request)
    }

    /// Stat, edges, health and tap of `subject`, each asked of the plane of `home` with the token
    /// for the right that it needs.
    pub fn each_about(
        home: &Tenant,
        subject: &Tenant,
        token: impl Fn(&str) -> String,
    ) -> impl Iterator<Item = Self> {
        let whole = json!({"namespace": subject.namespace});
        let targeted = json!({"namespace": subject.namespace, "target": {"kind": "Namespace"}});
        let requests = [
            ("stat", "StatService/Stat", targeted.clone()),
            ("stat", "StatService/Edges", whole.clone()),
            ("stat", "StatService/Health", whole),
            ("tap", "TapService/Tap", targeted),
        ];
        requests.into_iter().map(move |(right, method, request)| {
            Self::new(home, 0, ports::API, method, request).token(&token(right))
        })
    }

    pub fn certify(tenant: &Tenant, csr: &[u8]) -> Self {
        let request = json!({"csr": ByteString(csr.to_vec())});
        Self::new(tenant, 0, ports::CONTROL, "IdentityService/Certify", request)
    }

    pub fn discover(tenant: &Tenant) -> Self {
        Self::new(tenant, 0, ports::CONTROL, "DiscoveryService/Watch", json!({}))
    }

    fn new(tenant: &Tenant, replica: u32, port: u16, method: &str, request: Value) -> Self {
        let forward = tenant.forward(&format!("pod/borough-main-{replica}"), port);
        let roots = file_with(&tenant.roots());
        let protos = ["telemetry", "identity", "discovery"];
        let grpcurl = Command::new("grpcurl")
            .arg("-import-path")
            .arg(environment::in_repository("proto"))
            .words(&protos.map(|name| format!("-proto borough/v1/{name}.proto")).join(" "))
            .words("-servername localhost -connect-timeout 30 -cacert")
            .arg(roots.path())
            .arg("-d")
            .arg(request.to_string());
        Self {
            grpcurl,
            target: [forward.address.clone(), format!("borough.v1.{method}")],
            forward,
            roots,
        }
    }

    /// By way of the environment, so that a failure does not print it.
    pub fn token(self, token: &str) -> Self {
        let grpcurl = self.grpcurl.env("TOKEN", token).words("-expand-headers -H");
        Self { grpcurl: grpcurl.arg("authorization: Bearer ${TOKEN}"), ..self }
    }

    pub fn open(self) -> OpenCall {
        let grpcurl = self.grpcurl.words(&self.target.join(" ")).spawn();
        OpenCall { grpcurl, _forward: self.forward, _roots: self.roots }
    }

    /// The first message. A call that got no status from the plane has the code `None`.
    pub fn answer(self) -> Result<Value, Refusal> {
        let mut call = self.open();
        eventually("the plane answers", || {
            let ended = call.grpcurl.status().is_some();
            match call.grpcurl.json_stream().into_iter().next() {
                Some(message) => Ok(Ok(message)),
                None if ended => Ok(Err(call.refusal())),
                None => anyhow::bail!("{}", call.grpcurl),
            }
        })
    }

    /// The message of a call that must be refused with `code`.
    #[track_caller]
    pub fn refused(self, code: &str) -> String {
        let refusal = self.answer().expect_err("the call should be refused");
        assert_eq!(refusal.code, code, "{}", refusal.message);
        refusal.message
    }
}

impl OpenCall {
    /// How a call that has ended was refused.
    pub fn refusal(&self) -> Refusal {
        let said = self.grpcurl.stderr();
        let field = |name| said.lines().find_map(|line| line.trim().strip_prefix(name));
        Refusal {
            code: field("Code: ").unwrap_or("None").to_owned(),
            message: field("Message: ").unwrap_or(&said).to_owned(),
        }
    }
}

/// The certificates, in DER, of the identity service's answer.
pub fn chain(answer: &Value) -> Vec<Vec<u8>> {
    let chain: Vec<ByteString> = serde_json::from_value(answer["chain"].clone()).unwrap();
    chain.into_iter().map(|der| der.0).collect()
}

/// The same, each in PEM.
pub fn pem_chain(answer: &Value) -> Vec<String> {
    let pem = |base64: &Value| {
        let lines = base64.as_str().unwrap().as_bytes().chunks(64).map(String::from_utf8_lossy);
        let body = lines.collect::<Vec<_>>().join("\n");
        format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n")
    };
    answer["chain"].as_array().unwrap().iter().map(pem).collect()
}
