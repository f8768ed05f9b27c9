//! Answers the kubelet's probes of the proxy.
//!
//! One of them keeps a new pod from becoming Ready while its enforcing Policy would not hold, so that
//! its rollout stops. A pod that has once passed is never held again: a new Policy must not take a
//! Service down.

use std::{
    fs,
    net::IpAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_api::{
    probes,
    v1::{Coverage, port_coverage::State},
};
use borough_config::{Mode, pod};
use borough_pki::tls::Keyring;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    authz::Authorizer,
    config::Config,
    ports::{Ports, coverage},
    view::SharedView,
};

const FILE: &str = "was-ready";
/// A container with no launcher may open any port at any time. It gets this long to show them.
const SETTLING_TIME: Duration = Duration::from_secs(10);

pub(crate) struct Readiness {
    config: Arc<Config>,
    keyring: Arc<Keyring>,
    view: SharedView,
    authorizer: Arc<Authorizer>,
    ports: Arc<Ports>,
    stage: Mutex<Stage>,
}

#[derive(Clone, Copy)]
enum Stage {
    Unasked,
    Held { running_since: Option<Instant> },
    Passed,
}

impl Readiness {
    pub(crate) fn new(
        config: &Arc<Config>,
        keyring: &Arc<Keyring>,
        view: &SharedView,
        authorizer: &Arc<Authorizer>,
        ports: &Arc<Ports>,
    ) -> Self {
        let was_ready = config.state_dir.join(FILE).exists();
        Self {
            config: config.clone(),
            keyring: keyring.clone(),
            view: view.clone(),
            authorizer: authorizer.clone(),
            ports: ports.clone(),
            stage: Mutex::new(if was_ready { Stage::Passed } else { Stage::Unasked }),
        }
    }

    /// `None` for a path that is not a probe's.
    pub(crate) fn passes_probe(&self, path: &str, prober: IpAddr) -> Option<bool> {
        if ![probes::READY_PATH, pod::ENFORCED_PATH].contains(&path) {
            return None;
        }
        self.authorizer.note_prober(prober);
        Some(self.is_proxy_ready() && (path == probes::READY_PATH || self.lets_pod_start()))
    }

    pub(crate) fn is_holding(&self) -> bool {
        matches!(*self.stage.lock(), Stage::Held { .. })
    }

    fn is_proxy_ready(&self) -> bool {
        let credential = self.keyring.credential.load();
        let is_certified = credential.as_ref().map(|own| own.holder()).is_some_and(|own| {
            let revocation = self.keyring.trust.load().revocation_of(&own.id, own.pod_uid.as_ref());
            SystemTime::now() < own.not_after && revocation.is_none()
        });
        is_certified && self.view.load().is_some() && self.authorizer.has_policies()
    }

    fn lets_pod_start(&self) -> bool {
        let running_since = match *self.stage.lock() {
            Stage::Passed => return true,
            Stage::Held { running_since } => running_since,
            Stage::Unasked => None,
        };
        let Some(view) = self.view.load_full() else { return false };
        let running_since = view.pod.is_running.then(|| running_since.unwrap_or_else(Instant::now));
        let are_all_launched = self.ports.state().launchers.unlaunched().next().is_none();
        let has_settled = running_since.is_some_and(|since| since.elapsed() >= SETTLING_TIME);
        let passes = !self.authorizer.is_enforcing()
            || self.config.mode == Mode::Nftables
            || coverage::report(&self.config, &self.ports, &view.pod)
                .is_none_or(|coverage| is_covered(&coverage, are_all_launched, has_settled));
        if passes && let Err(error) = fs::write(self.config.state_dir.join(FILE), "") {
            tracing::error!(%error, "cannot record that the pod was ready");
        }
        *self.stage.lock() = if passes { Stage::Passed } else { Stage::Held { running_since } };
        passes
    }
}

fn is_covered(coverage: &Coverage, are_all_launched: bool, has_settled: bool) -> bool {
    let is_port_to_come = coverage.ports.iter().any(|port| port.state() == State::NotListening);
    coverage.open_ports().is_empty() && (are_all_launched || (has_settled && !is_port_to_come))
}

#[cfg(test)]
mod tests {
    use borough_api::v1::PortCoverage;

    use super::*;

    fn with(state: State) -> Coverage {
        let ports = vec![PortCoverage { port: 80, state: state.into(), is_meshed: true }];
        Coverage { ports, ..Coverage::default() }
    }

    #[test]
    fn a_port_that_is_or_may_be_open_holds_the_pod() {
        for state in [State::Open, State::OpenAtAddress, State::Unspecified] {
            assert!(!is_covered(&with(state), true, true), "{state:?}");
        }
    }

    #[test]
    fn a_launched_pod_passes_before_it_listens() {
        assert!(is_covered(&with(State::NotListening), true, false));
    }

    #[test]
    fn an_unlaunched_container_must_first_show_all_its_ports() {
        assert!(!is_covered(&with(State::NotListening), false, true));
        assert!(!is_covered(&with(State::MeshOnly), false, false));
        assert!(is_covered(&with(State::MeshOnly), false, true));
    }
}
