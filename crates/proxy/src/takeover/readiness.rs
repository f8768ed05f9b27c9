//! Keeps a new pod from becoming Ready while its enforcing Policy would not hold, so that its rollout
//! stops. A pod that has once passed is never held again: a new Policy must not take a Service down.

use std::{fs, path::PathBuf, time::Duration};

use borough_api::v1::{Coverage, port_coverage::State};
use borough_config::Mode;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::coverage;
use crate::{Config, Mesh};

const FILE: &str = "was-ready";
/// A container with no launcher may open any port at any time. It gets this long to show them.
const SETTLING_TIME: Duration = Duration::from_secs(10);

pub(crate) struct Readiness {
    file: PathBuf,
    stage: Mutex<Stage>,
}

#[derive(Clone, Copy)]
enum Stage {
    Unasked,
    Held { running_since: Option<Instant> },
    Passed,
}

impl Readiness {
    pub(crate) fn new(config: &Config) -> Self {
        let file = config.state_dir.join(FILE);
        let stage = if file.exists() { Stage::Passed } else { Stage::Unasked };
        Self { file, stage: Mutex::new(stage) }
    }

    pub(super) fn is_holding(&self) -> bool {
        matches!(*self.stage.lock(), Stage::Held { .. })
    }

    /// For a proxy that is ready itself.
    pub(crate) fn passes(&self, mesh: &Mesh) -> bool {
        let running_since = match *self.stage.lock() {
            Stage::Passed => return true,
            Stage::Held { running_since } => running_since,
            Stage::Unasked => None,
        };
        let Some(view) = mesh.view.load_full() else { return false };
        let running_since = view.pod.is_running.then(|| running_since.unwrap_or_else(Instant::now));
        let are_all_launched = mesh.ports.state().launchers.unlaunched().next().is_none();
        let has_settled = running_since.is_some_and(|since| since.elapsed() >= SETTLING_TIME);
        let passes = !mesh.authorizer.is_enforcing()
            || mesh.config.mode == Mode::Nftables
            || coverage::report(mesh, &view.pod)
                .is_none_or(|coverage| is_covered(&coverage, are_all_launched, has_settled));
        if passes && let Err(error) = fs::write(&self.file, "") {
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
