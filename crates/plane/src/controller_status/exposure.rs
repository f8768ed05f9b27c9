//! Pods with a port that can be reached without passing their proxy.

use borough_api::{coverage::ports_in_words, v1::Coverage};
use borough_config::PodUid;

use super::ControllerStatus;

/// The open ports that a pod's proxy last reported. This is kept while the proxy is disconnected,
/// because the ports stay open.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Exposure {
    /// Never empty.
    pub(crate) ports: Vec<u32>,
    pub(crate) remedy: String,
    pub(crate) holds_readiness: bool,
}

impl Exposure {
    pub(crate) fn of(coverage: &Coverage) -> Option<Self> {
        let ports = coverage.open_ports();
        let remedy = coverage.remedy().filter(|_| !ports.is_empty())?;
        Some(Self { ports, remedy, holds_readiness: coverage.holds_readiness })
    }

    pub(crate) fn ports_in_words(&self) -> String {
        ports_in_words(&self.ports)
    }
}

impl ControllerStatus {
    /// Returns whether the pod's exposure has changed.
    pub(crate) fn set_exposure(&mut self, pod: &PodUid, exposure: Option<Exposure>) -> bool {
        let before = match &exposure {
            Some(exposure) => self.exposures.insert(pod.clone(), exposure.clone()),
            None => self.exposures.remove(pod),
        };
        before != exposure
    }
}
