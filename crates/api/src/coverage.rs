//! What goes round a proxy, and how to mend that. `check`, `policy explain` and the plane's Events
//! all take their words from here.

use borough_config::{Mode, keys};

use crate::v1::{Coverage, PortCoverage, port_coverage::State};

/// The remedy for a pod that has no proxy.
pub const INJECT_REMEDY: &str =
    "Inject its workload with `borough inject`, and apply only injected manifests from then on.";
/// The most ports or containers that one message names.
const MAX_NAMED: usize = 5;

impl PortCoverage {
    /// A call can reach the app round the proxy, or the proxy cannot tell that none can.
    pub fn is_open(&self) -> bool {
        matches!(self.state(), State::Open | State::OpenAtAddress | State::Unspecified)
    }

    /// The app listens, and some caller outside the pod reaches it.
    pub fn is_served(&self) -> bool {
        !matches!(self.state(), State::Private | State::NotListening | State::Unspecified)
    }
}

impl Coverage {
    pub fn open_ports(&self) -> Vec<u32> {
        self.ports.iter().filter(|port| port.is_open()).map(|port| port.port).collect()
    }

    /// Some of the app's programs run outside the launcher, so only their calls by name are meshed.
    pub fn has_unlaunched_programs(&self) -> bool {
        self.mode == Mode::Off.as_str() || !self.unlaunched.is_empty() || !self.trouble.is_empty()
    }

    /// `None` if nothing goes round the proxy.
    pub fn remedy(&self) -> Option<String> {
        if self.mode == Mode::Off.as_str() {
            return Some(format!(
                "Takeover is off. Inject the workload again without `{}: off` or `--takeover off`.",
                keys::TAKEOVER
            ));
        }
        if !self.trouble.is_empty() {
            return Some(format!(
                "The pod cannot be covered: {}.",
                self.trouble.trim_end_matches('.')
            ));
        }
        if !self.unlaunched.is_empty() {
            return Some(format!(
                "Inject the workload with `borough inject` and access to its registry, or give {} a `command`.",
                containers_in_words(&self.unlaunched)
            ));
        }
        let open = self.open_ports();
        (!open.is_empty()).then(|| {
            format!(
                "A program outside the launcher, such as one run by `kubectl exec`, has bound {}. Stop it, or start it from the container's command.",
                ports_in_words(&open)
            )
        })
    }
}

/// Such as `ports 80, 443`.
pub fn ports_in_words(ports: &[u32]) -> String {
    in_words("port", ports)
}

pub fn containers_in_words(containers: &[String]) -> String {
    in_words("container", containers)
}

fn in_words(noun: &str, all: &[impl ToString]) -> String {
    let named = Vec::from_iter(all.iter().take(MAX_NAMED).map(ToString::to_string)).join(", ");
    match all.len() {
        1 => format!("{noun} {named}"),
        count if count <= MAX_NAMED => format!("{noun}s {named}"),
        count => format!("{noun}s {named} and {} more", count - MAX_NAMED),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn launched(state: State) -> Coverage {
        let port = PortCoverage { port: 80, state: state.into(), is_meshed: true };
        Coverage { mode: "launcher".into(), ports: vec![port], ..Coverage::default() }
    }

    #[test]
    fn the_remedy_is_for_the_cause() {
        let open = || launched(State::Open);
        for (coverage, words) in [
            (Coverage { mode: "off".into(), ..open() }, "Takeover is off"),
            (Coverage { trouble: "no filter".into(), ..open() }, "no filter"),
            (Coverage { unlaunched: vec!["db".into()], ..open() }, "give container db a `command`"),
            (open(), "has bound port 80"),
        ] {
            assert!(coverage.remedy().unwrap().contains(words), "{coverage:?}");
        }
        assert_eq!(launched(State::TakenOver).remedy(), None);
    }

    #[test]
    fn a_port_of_which_nothing_is_known_counts_as_open() {
        assert_eq!(launched(State::Unspecified).open_ports(), [80]);
        assert!(launched(State::Private).open_ports().is_empty());
    }

    #[test]
    fn a_long_list_is_cut() {
        assert_eq!(ports_in_words(&[1, 2]), "ports 1, 2");
        assert_eq!(ports_in_words(&[1, 2, 3, 4, 5, 6, 7]), "ports 1, 2, 3, 4, 5 and 2 more");
    }
}
