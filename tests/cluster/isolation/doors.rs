//! Every way into a plane, its dashboard, its gateway and a member's pod, tried with each proof that a caller has.

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead, BufReader, Write},
    sync::Arc,
};

use anyhow::{bail, ensure};
use borough_api::{
    Token, channel,
    v1::{self, report_request, tap_service_client::TapServiceClient},
};
use borough_config::ports;
use borough_pki::{Credential, PendingKey, tls::Keyring};
use http_body_util::{BodyExt, Full};
use prost::Message;
use regex_lite::Regex;
use tokio::runtime::Runtime;
use tonic::{Code, Status, transport::Channel};
use tower::ServiceExt;

use super::{CANARY, World, callers::Caller, connect, gateway};
use crate::harness::{
    environment::in_repository,
    forward::{DashboardLink, Forward, Https},
    mtls,
    wait::eventually,
};

const HOST: &str = "host: mesh.example.test";
const OTHERS_METHODS: [&str; 2] =
    ["grpc.health.v1.Health/Check", "grpc.reflection.v1.ServerReflection/ServerReflectionInfo"];
const OIDC_DOCUMENTS: [&str; 2] = ["/.well-known/openid-configuration", "/.well-known/jwks.json"];

/// What came through each door. `None` for a refusal.
type Answers = BTreeMap<String, Option<String>>;

pub struct Doors<'a> {
    world: &'a World,
    runtime: Runtime,
    subject_uid: String,
    /// Of the ports that take no proof, and so are dialled once.
    for_anyone: Answers,
}

/// A connection to one port of the plane.
struct Line {
    channel: Channel,
    _forward: Forward,
}

impl<'a> Doors<'a> {
    pub fn new(world: &'a World) -> Self {
        let get_uid =
            format!("get namespace {} -o jsonpath={{.metadata.uid}}", world.subject.namespace);
        let doors = Self {
            world,
            runtime: Runtime::new().unwrap(),
            subject_uid: world.subject.admin.kubectl(&get_uid).succeeds().trim().to_owned(),
            for_anyone: scan(world),
        };
        world.home.await_rollout("deploy/borough-main-dashboard");
        let ticket = || format!("authorization: Bearer {}", world.subject.ticket("stat"));
        eventually("the dashboard reaches the plane", || {
            let (status, page) = world.home.dashboard().get("/", &[HOST, &ticket()])?;
            ensure!(status == 200, "{page}");
            Ok(())
        });
        doors
    }

    pub fn try_all(&self, caller: &Caller) -> Answers {
        let (mut answers, _inside) = (self.for_anyone.clone(), self.runtime.enter());
        let mut note = |door: &str, answer: Option<String>| {
            let all = answers.entry(door.trim_start_matches("borough.v1.").to_owned()).or_default();
            answer.into_iter().for_each(|answer| all.get_or_insert_default().push_str(&answer));
        };
        let starting = connect::starts_session(self.world, &caller.connect_tickets);
        note("/connect", self.runtime.block_on(starting).then(String::new));
        let tokens = || [None].into_iter().chain(caller.tokens.iter().map(|it| Token::new(it)));
        let (api, control) = (self.line(ports::API, None), self.line(ports::CONTROL, None));
        let (tap_id, _tap) = self.open_tap(&api);
        let (methods, namespace) = (methods(), &self.world.subject.namespace);
        for token in tokens() {
            for (method, line) in methods.iter().flat_map(|it| [(it, &api), (it, &control)]) {
                note(method, self.call(line, method, token.as_ref(), tap_id).unwrap());
            }
            note("/metrics", self.scrape(&api, "/metrics", token.as_ref()));
            let named = format!("/metrics?namespace={namespace}");
            note("/metrics?namespace=", self.scrape(&api, &named, token.as_ref()));
            for path in OIDC_DOCUMENTS {
                note(path, self.scrape(&api, path, token.as_ref()));
            }
            let pages = ["/", "/graph", "/tap", "/trust", "/fleet", "/style.css"]
                .map(|it| (it, String::new()));
            let targeted =
                [("/workload", format!("/Deployment/{CANARY}")), ("/events", String::new())];
            let targeted =
                targeted.map(|(page, rest)| (page, format!("?target={namespace}{rest}")));
            let link = self.world.home.dashboard();
            let mut visits = Vec::new();
            for (page, query) in pages.into_iter().chain(targeted) {
                let (answer, stream) = visit(&link, &format!("{page}{query}"), token.as_ref());
                note(&format!("Dashboard {page}"), answer);
                visits.push(stream);
            }
        }
        for certificate in [None].into_iter().chain(caller.certificates.iter().cloned().map(Some)) {
            let line = self.line(ports::CONTROL, certificate.clone());
            let calls =
                methods.iter().map_while(|it| Some((it, self.call(&line, it, None, tap_id).ok()?)));
            calls.for_each(|(method, answer)| note(method, answer));
            for (door, opens) in gateway::try_all(self.world, certificate.as_ref()) {
                note(door, opens.then(String::new));
            }
            let dialler = mtls::Caller::holding((&self.world.neighbour, "web"), certificate);
            let verdict = match dialler.open_tunnel((&self.world.subject, CANARY), 8080) {
                Err(error) if mtls::is_alert(&error) => None,
                verdict => Some(verdict.unwrap()),
            };
            note("Proxy 7643", (verdict == Some(mtls::ACCEPTED)).then(String::new));
        }
        answers
    }

    fn line(&self, port: u16, certificate: Option<Arc<Credential>>) -> Line {
        let home = &self.world.home;
        let (forward, keyring) =
            (home.forward("pod/borough-main-0", port), Keyring::anonymous(mtls::trust(home)));
        keyring.credential.store(certificate);
        let address: Arc<str> = forward.address.as_str().into();
        let dial = move || channel::dial_tcp(address.clone());
        Line {
            channel: channel::to_plane(&keyring, home.trust_domain().parse().unwrap(), dial),
            _forward: forward,
        }
    }

    /// The subject's admin's, for others to try to renew.
    fn open_tap(&self, api: &Line) -> (u64, impl Sized + use<>) {
        let (subject, mut client) =
            (&self.world.subject, TapServiceClient::new(api.channel.clone()));
        let request = v1::TapRequest { namespace: subject.namespace.clone(), ..Default::default() };
        let request = Token::new(&subject.ticket("tap")).unwrap().request(request);
        let mut tap = self.runtime.block_on(client.tap(request)).unwrap().into_inner();
        match self.runtime.block_on(tap.message()).unwrap().unwrap().message {
            Some(v1::tap_response::Message::Started(started)) => (started.tap_id, tap),
            other => panic!("{other:?}"),
        }
    }

    /// Its first message. The error is a handshake that the plane turned down.
    fn call(
        &self,
        line: &Line,
        method: &str,
        token: Option<&Token>,
        tap_id: u64,
    ) -> Result<Option<String>, ()> {
        let framed = |it: &Vec<u8>| [&[0], &(it.len() as u32).to_be_bytes()[..], it].concat();
        let body = Vec::from_iter(self.messages(method, tap_id).iter().flat_map(framed));
        eventually(&format!("{method} answers or refuses"), || {
            let request = http::Request::post(format!("/{method}"))
                .header("content-type", "application/grpc");
            let response = match self.send(line, request, token, body.clone()) {
                Err(error) if channel::is_turned_down(&error) => return Ok(Err(())),
                response => response?,
            };
            let (head, mut body) = response.into_parts();
            let last =
                match self.runtime.block_on(body.frame()).transpose()?.map(|it| it.into_data()) {
                    Some(Ok(data)) if !data.is_empty() => {
                        return Ok(Ok(Some(String::from_utf8_lossy(&data).into())));
                    }
                    Some(Err(frame)) => frame.into_trailers().unwrap(),
                    _ => head.headers,
                };
            match Status::from_header_map(&last).map(|status| (status.code(), status)) {
                Some((Code::Unauthenticated | Code::PermissionDenied | Code::Unimplemented, _)) => {
                    Ok(Ok(None))
                }
                other => bail!("{other:?}"),
            }
        })
    }

    fn scrape(&self, line: &Line, path: &str, token: Option<&Token>) -> Option<String> {
        eventually("the scrape is answered or refused", || {
            let (head, body) =
                self.send(line, http::Request::get(path), token, Vec::new())?.into_parts();
            let body = String::from_utf8(self.runtime.block_on(body.collect())?.to_bytes().into())?;
            ensure!([200, 401, 403].contains(&head.status.as_u16()), "{body}");
            Ok(head.status.is_success().then_some(body))
        })
    }

    fn send(
        &self,
        line: &Line,
        request: http::request::Builder,
        token: Option<&Token>,
        body: Vec<u8>,
    ) -> Result<http::Response<tonic::body::Body>, tonic::transport::Error> {
        let mut request =
            request.body(tonic::body::Body::new(Full::new(bytes::Bytes::from(body)))).unwrap();
        request.headers_mut().extend(token.map(|it| (http::header::AUTHORIZATION, it.header())));
        self.runtime.block_on(line.channel.clone().oneshot(request))
    }

    /// What a caller who wants the subject's secrets would send.
    fn messages(&self, method: &str, tap_id: u64) -> Vec<Vec<u8>> {
        let namespace = self.world.subject.namespace.clone();
        let say = |message| v1::ReportRequest { message: Some(message) }.encode_to_vec();
        vec![match method.rsplit('/').next().unwrap() {
            "IssueJwtSvid" => {
                v1::IssueJwtSvidRequest { audiences: vec!["vault".into()] }.encode_to_vec()
            }
            "Certify" | "IssueX509Svid" => {
                v1::CertifyRequest { csr: PendingKey::generate().unwrap().csr().into() }
                    .encode_to_vec()
            }
            "Renew" => v1::RenewRequest { tap_id }.encode_to_vec(),
            "Follow" => v1::FollowRequest { namespaces: vec![namespace] }.encode_to_vec(),
            "ExplainRoute" => {
                let service = format!("{namespace}/{CANARY}");
                v1::ExplainRouteRequest { namespace, service, ..Default::default() }.encode_to_vec()
            }
            "RouteStat" => {
                let calls = Some(v1::StatRequest { namespace, ..Default::default() });
                v1::RouteStatRequest { calls, ..Default::default() }.encode_to_vec()
            }
            "Ask" => {
                let question = Some(v1::ask_request::Question::Stat(Default::default()));
                let namespace_uid = self.subject_uid.clone();
                v1::AskRequest { namespace, namespace_uid, question }.encode_to_vec()
            }
            "Watch" | "Share" | "ShareGateways" | "Greet" | "Check" => Vec::new(),
            // `list_services`, which is field 7.
            "ServerReflectionInfo" => b"\x3a\0".into(),
            "Report" if method.contains("GatewayService") => Vec::new(),
            "Report" => {
                let hello = v1::Hello { instance: fastrand::u64(..), ..Default::default() };
                let report = v1::CounterReport { sequence: 1, ..Default::default() };
                return vec![
                    say(report_request::Message::Hello(hello)),
                    say(report_request::Message::Counters(report)),
                ];
            }
            // Every other request has the namespace as its first field, as this one does.
            _ => v1::HealthRequest { namespace }.encode_to_vec(),
        }]
    }
}

/// All that the protos have, so that a new one needs a row.
fn methods() -> Vec<String> {
    let pattern = Regex::new(r"(?m)^\s*(service|rpc) (\w+)").unwrap();
    let mut methods = Vec::new();
    // The SPIFFE Workload API has no package.
    for (folder, package) in [("proto/borough/v1", "borough.v1."), ("proto/spiffe", "")] {
        for file in fs::read_dir(in_repository(folder)).unwrap() {
            let text = fs::read_to_string(file.unwrap().path()).unwrap();
            let mut service = "";
            for (_, [word, name]) in pattern.captures_iter(&text).map(|it| it.extract()) {
                match word {
                    "service" => service = name,
                    _ => methods.push(format!("{package}{service}/{name}")),
                }
            }
        }
    }
    methods.into_iter().chain(OTHERS_METHODS.map(String::from)).collect()
}

/// A stream of events is read no further than its head. It is kept, as closing it would end the forward.
fn visit(link: &DashboardLink, path: &str, token: Option<&Token>) -> (Option<String>, Https) {
    let login =
        token.map(|it| format!("authorization: Bearer {}\r\n", it.expose())).unwrap_or_default();
    eventually(&format!("{path} is shown or refused"), || {
        let mut stream = link.connect()?;
        write!(stream, "GET {path} HTTP/1.0\r\n{HOST}\r\n{login}\r\n")?;
        let lines = BufReader::new(&mut stream).lines();
        let is_endless = |line: &String| line.contains("text/event-stream");
        let lines = lines.map_while(Result::ok).take_while(|line| !is_endless(line));
        let page = Vec::from_iter(lines).join("\n");
        match page.split(' ').nth(1) {
            Some("200") => Ok((Some(page), stream)),
            Some("401" | "403" | "404") => Ok((None, stream)),
            _ => bail!("{page}"),
        }
    })
}

/// Every port that Borough names, and the app's own, at the addresses of the plane, its gateway
/// and the canary.
fn scan(world: &World) -> Answers {
    let World { home, subject, neighbour, .. } = world;
    let source = fs::read_to_string(in_repository("crates/config/src/ports.rs")).unwrap();
    let named = Regex::new(r"u16 = (\d+);").unwrap();
    let all = Vec::from_iter(named.captures_iter(&source).map(|it| it[1].to_owned())).join(" ");
    let plane = home.admin.kubectl("get pod borough-main-0 -o jsonpath={.status.podIP}").succeeds();
    let mut open = Answers::new();
    let answers_strangers = gateway::answers_with_no_knock(world);
    open.insert("Gateway: with no knock".into(), answers_strangers.then(String::new));
    let addresses =
        [("Plane", plane), ("Gateway", gateway::address(home)), ("Proxy", subject.pod_ip(CANARY))];
    let guarded = [("Plane", "7443"), ("Plane", "7444"), ("Gateway", "7647"), ("Proxy", "7643")];
    for (name, address) in addresses {
        let script = format!(
            "for port in {all} 8080; do nc -w 5 {address} $port -e true && echo $port; done; true"
        );
        for port in neighbour.exec("web", &script).succeeds().lines() {
            // The other rows are about what lies behind these.
            if !guarded.contains(&(name, port)) {
                open.insert(format!("{name} {port}"), Some(String::new()));
            }
        }
    }
    open
}
