//! One of the requests that a pod declares for the kubelet: a probe, or a lifecycle hook.
//!
//! Traffic from a NodePort can look exactly like it. So passing for one must be worth nothing: the app gets
//! only the declared request, the caller only its status, and no more go uncounted than the kubelet sends.

use std::{
    borrow::Cow,
    net::{IpAddr, SocketAddr},
    num::NonZeroU32,
    time::{Duration, Instant},
};

use borough_api::{
    routes::Request,
    v1::{self, Header},
};
use borough_config::policy::normal_path;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use http::{HeaderName, HeaderValue};
use parking_lot::Mutex;

const PROBE_AGENT: &str = "kube-probe/";
const HOOK_AGENT: &str = "kube-lifecycle/";
const MAX_VERSION_LENGTH: usize = 16;
/// The kubelet also probes out of turn, for example when a container has just started.
const BURST: NonZeroU32 = NonZeroU32::new(5).expect("it is not zero");
/// These frame a request or upgrade its connection, so the app never gets them as the pod declares them.
const NOT_DECLARABLE: [&str; 5] =
    ["connection", "content-length", "trailer", "transfer-encoding", "upgrade"];

pub(crate) struct Probe {
    pub(super) port: u16,
    pub(super) kind: Kind,
    /// With its query. `None` for an HTTPS probe of which the plane says no more, as the last release does.
    target: Option<String>,
    /// With names in lower case. `None` if the plane does not say, and a request then keeps its own.
    headers: Option<Vec<Header>>,
    /// Where a redirect leads, the kubelet repeats only some of the headers.
    is_redirect: bool,
    /// `None` for a hook.
    schedule: Option<Schedule>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Http,
    Https,
    Grpc,
}

struct Schedule {
    period: Duration,
    turns: DefaultDirectRateLimiter,
    last_answer: Mutex<Option<(Instant, Answer)>>,
}

/// All that the kubelet needs of a response.
#[derive(Clone)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) location: Option<String>,
}

impl Probe {
    pub(super) fn of(message: &v1::Probe) -> Option<Self> {
        let details = message.details.as_ref();
        let (kind, target) = match message.method.as_str() {
            "" => (Kind::Https, details.map(|details| details.https_path.clone())),
            "GET" => (Kind::Http, Some(message.path.clone())),
            _ => (Kind::Grpc, Some(message.path.clone())),
        };
        // With no details it may be a probe of the shortest period.
        let period_seconds = details.map_or(1, |details| details.period_seconds);
        Some(Self {
            port: message.port.try_into().ok()?,
            kind,
            target,
            headers: details.map(|details| details.headers.iter().filter_map(sendable).collect()),
            is_redirect: false,
            schedule: Schedule::new(Duration::from_secs(period_seconds.into())),
        })
    }

    /// The request that the kubelet sends after a redirect of this one. A declared `Host` is sent again
    /// only if the location `is_relative`.
    pub(super) fn redirected(
        &self,
        kind: Kind,
        port: u16,
        target: String,
        is_relative: bool,
    ) -> Self {
        let mut headers = self.headers.clone();
        if let Some(headers) = &mut headers {
            headers.retain(|header| is_relative || header.name != "host");
        }
        let schedule = self.period().and_then(Schedule::new);
        Self { port, kind, target: Some(target), headers, is_redirect: true, schedule }
    }

    pub(super) fn is_same_request(&self, other: &Self) -> bool {
        (self.port, self.kind, &self.target, &self.headers, self.period())
            == (other.port, other.kind, &other.target, &other.headers, other.period())
    }

    pub(super) fn matches(&self, request: &impl Request) -> bool {
        let method = if self.kind == Kind::Grpc { "POST" } else { "GET" };
        let Ok(sent) = str::from_utf8(request.target()) else { return false };
        request.method() == method
            && self.target.as_ref().is_none_or(|declared| is_same_target(declared, sent))
            && self.has_agent_of(request)
            && (self.is_redirect || self.declared().all(|header| has_header(request, header)))
    }

    /// Ranks the probes that a request matches, which may differ only in their headers. The best has no
    /// header that the request lacks, and accounts for the most of those that it has.
    pub(super) fn fit(&self, request: &impl Request) -> (bool, usize) {
        let is_complete = self.declared().all(|header| has_value(request, header));
        let sent = self.declared().filter(|header| has_value(request, header));
        (is_complete, sent.map(|header| header.value.len()).sum())
    }

    /// Whether the kubelet can be due to send it now. Each `true` uses one turn up.
    pub(super) fn take_turn(&self) -> bool {
        self.schedule.as_ref().is_some_and(|schedule| schedule.turns.check().is_ok())
    }

    /// A gRPC probe has a method of its own, which tells nothing but the health.
    pub(crate) fn is_grpc(&self) -> bool {
        self.kind == Kind::Grpc
    }

    /// The headers for the app, in which the caller has chosen no more than the kubelet's version.
    /// `None` if the plane has not said which the pod declares.
    pub(crate) fn headers_for(
        &self,
        request: &impl Request,
        pod_ip: IpAddr,
    ) -> Option<Vec<Header>> {
        let mut headers = self.headers.clone()?;
        let defaults = [
            ("host", SocketAddr::new(pod_ip, self.port).to_string()),
            ("user-agent", self.agent_with_version_of(request)),
            ("accept", "*/*".to_owned()),
            ("connection", "close".to_owned()),
        ];
        for (name, value) in defaults {
            if self.declared().all(|header| header.name != name) {
                headers.push(Header { name: name.to_owned(), value });
            }
        }
        // An empty value is how a pod turns one of the kubelet's own headers off.
        let is_turned_off = |header: &Header| {
            header.value.is_empty() && ["user-agent", "accept"].contains(&header.name.as_str())
        };
        headers.retain(|header| !is_turned_off(header));
        for header in &mut headers {
            header.name = capitalized(&header.name);
        }
        Some(headers)
    }

    pub(crate) fn note_answer(&self, answer: Answer) {
        if let Some(schedule) = self.schedule.as_ref().filter(|_| self.target.is_some()) {
            *schedule.last_answer.lock() = Some((Instant::now(), answer));
        }
    }

    /// What the app answered within the last period.
    pub(crate) fn recent_answer(&self) -> Option<Answer> {
        let schedule = self.schedule.as_ref()?;
        let (at, answer) = schedule.last_answer.lock().clone()?;
        (at.elapsed() < schedule.period).then_some(answer)
    }

    /// `None` for a hook.
    pub(super) fn period(&self) -> Option<Duration> {
        self.schedule.as_ref().map(|schedule| schedule.period)
    }

    fn declared(&self) -> impl Iterator<Item = &Header> {
        self.headers.iter().flatten()
    }

    fn agent(&self) -> &'static str {
        if self.schedule.is_some() { PROBE_AGENT } else { HOOK_AGENT }
    }

    /// This proves nothing. It keeps ordinary requests for the same page from being taken for probes.
    fn has_agent_of(&self, request: &impl Request) -> bool {
        let sent = request.header("user-agent").unwrap_or_default();
        match self.declared().find(|header| header.name == "user-agent") {
            Some(declared) => *sent == *declared.value.as_bytes(),
            None => self.headers.is_none() || sent.starts_with(self.agent().as_bytes()),
        }
    }

    fn agent_with_version_of(&self, request: &impl Request) -> String {
        let sent = request.header("user-agent").unwrap_or_default();
        let version = sent.iter().skip(self.agent().len()).take(MAX_VERSION_LENGTH);
        let version = version.take_while(|byte| byte.is_ascii_digit() || b".+".contains(byte));
        self.agent().chars().chain(version.map(|byte| char::from(*byte))).collect()
    }
}

impl Schedule {
    fn new(period: Duration) -> Option<Self> {
        let turns = RateLimiter::direct(Quota::with_period(period)?.allow_burst(BURST));
        Some(Self { period, turns, last_answer: Mutex::default() })
    }
}

/// `None` for a header that the kubelet would not send as it is declared.
fn sendable(header: &Header) -> Option<Header> {
    let name = HeaderName::try_from(&header.name).ok()?;
    let value = header.value.trim_ascii();
    HeaderValue::try_from(value).ok()?;
    let is_ignored =
        NOT_DECLARABLE.contains(&name.as_str()) || (name == "host" && value.is_empty());
    (!is_ignored).then(|| Header { name: name.to_string(), value: value.to_owned() })
}

/// A name may be declared several times, and its values then arrive as one list. The kubelet sends only
/// the first `User-Agent`, which is compared apart, and may rewrite a `Host`.
fn has_header(request: &impl Request, declared: &Header) -> bool {
    ["user-agent", "host"].contains(&declared.name.as_str()) || has_value(request, declared)
}

fn has_value(request: &impl Request, declared: &Header) -> bool {
    if declared.value.is_empty() {
        return true;
    }
    let sent = request.header(&declared.name).unwrap_or(Cow::Borrowed(b""));
    sent.windows(declared.value.len()).any(|part| part == declared.value.as_bytes())
}

/// As the kubelet writes a header's name.
fn capitalized(name: &str) -> String {
    let mut is_first = true;
    let letters = name.chars().map(|letter| {
        let written = if is_first { letter.to_ascii_uppercase() } else { letter };
        is_first = letter == '-';
        written
    });
    letters.collect()
}

/// The kubelet escapes a path where it has to, sends a query as it is, and drops a fragment.
fn is_same_target(declared: &str, sent: &str) -> bool {
    let (declared_path, declared_query) = split_query(without_fragment(declared));
    let (sent_path, sent_query) = split_query(sent);
    let is_same_path = declared_path == sent_path
        || normal_path(declared_path).is_some_and(|path| Some(path) == normal_path(sent_path));
    is_same_path && declared_query == sent_query
}

pub(super) fn without_fragment(target: &str) -> &str {
    target.split_once('#').map_or(target, |(before, _)| before)
}

pub(super) fn split_query(target: &str) -> (&str, &str) {
    target.split_once('?').unwrap_or((target, ""))
}
