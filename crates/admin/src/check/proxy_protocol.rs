//! Whether an app that asks for the PROXY protocol can believe its headers. It takes the first bytes of
//! a connection for one, so wherever the proxy does not write those, the caller can claim any identity.

use borough_api::{
    coverage::ports_in_words,
    v1::{Coverage, HealthResponse, ProxyHealth},
};
use borough_config::Namespace;
use serde_json::json;

use super::{finding::Finding, health::some_of};

const CHECK: &str = "proxy-protocol";
const FORGEABLE: &str = "so a caller can write the PROXY protocol's header itself";

/// One finding for all the pods of which the same is to be said.
pub(super) fn examine(health: &HealthResponse, namespace: &Namespace) -> Vec<Finding> {
    let mut groups = Vec::<(Verdict, Vec<&str>)>::new();
    for proxy in &health.proxies {
        let Some(verdict) = Verdict::of(proxy) else { continue };
        match groups.iter_mut().find(|(known, _)| *known == verdict) {
            Some((_, pods)) => pods.push(&proxy.pod),
            None => groups.push((verdict, vec![&proxy.pod])),
        }
    }
    groups.iter().map(|(verdict, pods)| verdict.finding(pods, namespace)).collect()
}

#[derive(PartialEq)]
struct Verdict {
    ports: Vec<u32>,
    state: State,
}

#[derive(PartialEq)]
enum State {
    InForce,
    NeedsNewerProxy,
    Open { remedy: String },
}

impl Verdict {
    /// `None` if the pod does not ask, or nothing is known of its proxy.
    fn of(proxy: &ProxyHealth) -> Option<Self> {
        let mut ports = proxy.proxy_protocol_ports.clone();
        if ports.is_empty() {
            return None;
        }
        if proxy.lacks_proxy_protocol {
            return Some(Self { ports, state: State::NeedsNewerProxy });
        }
        let coverage = proxy.coverage.as_ref();
        let open = coverage.map(Coverage::open_ports).unwrap_or_default();
        if ports.iter().any(|port| open.contains(port)) {
            ports.retain(|port| open.contains(port));
            let remedy = coverage.and_then(Coverage::remedy).unwrap_or_default();
            return Some(Self { ports, state: State::Open { remedy } });
        }
        proxy.connected.then_some(Self { ports, state: State::InForce })
    }

    fn finding(&self, pods: &[&str], namespace: &Namespace) -> Finding {
        let place = format!("{} of {}", ports_in_words(&self.ports), some_of(pods));
        let (state, finding) = match &self.state {
            State::InForce => {
                let detail =
                    format!("each call to {place} begins with the PROXY protocol's header");
                ("inForce", Finding::ok(CHECK, detail))
            }
            State::NeedsNewerProxy => {
                let detail =
                    format!("the proxy is too old to send a header at {place}, {FORGEABLE}");
                let remedy = format!(
                    "Update the proxies with: borough update -n {namespace} | kubectl apply -f -"
                );
                ("needsNewerProxy", Finding::failed(CHECK, detail, remedy))
            }
            State::Open { remedy } => {
                let detail = format!("{place} can be reached around the proxy, {FORGEABLE}");
                ("open", Finding::failed(CHECK, detail, remedy))
            }
        };
        Finding {
            extra: Some(json!({"pods": pods, "ports": self.ports, "state": state})),
            ..finding
        }
    }
}

#[cfg(test)]
mod tests {
    use borough_api::v1::{PortCoverage, port_coverage};

    use super::*;

    /// For two pods that ask at ports 80 and 81, and have this port open.
    fn finding(open: u32) -> Finding {
        let open =
            PortCoverage { port: open, state: port_coverage::State::Open.into(), is_meshed: true };
        let coverage = Coverage { mode: "off".into(), ports: vec![open], ..Coverage::default() };
        let proxies = ["db-0", "db-1"].map(|pod| ProxyHealth {
            pod: pod.into(),
            connected: true,
            proxy_protocol_ports: vec![80, 81],
            coverage: Some(coverage.clone()),
            ..ProxyHealth::default()
        });
        let health = HealthResponse { proxies: proxies.into(), ..HealthResponse::default() };
        let [finding] = examine(&health, &"shop".parse().unwrap()).try_into().unwrap();
        finding
    }

    #[test]
    fn a_listed_port_that_is_open_around_the_proxy_fails() {
        let finding = finding(81);
        assert!(finding.has_failed());
        assert!(finding.detail.starts_with("port 81 of db-0, db-1 can be reached"), "{finding}");
        assert!(finding.remedy.unwrap().starts_with("Takeover is off."));
    }

    #[test]
    fn another_open_port_does_not_matter() {
        let expected = json!({"pods": ["db-0", "db-1"], "ports": [80, 81], "state": "inForce"});
        assert_eq!(finding(9000).extra, Some(expected));
    }
}
