//! How each proxy's export of spans is going.

use borough_api::v1::TracingReport;
use borough_config::PodUid;

use super::ControllerStatus;

impl ControllerStatus {
    /// Returns whether a document's status may have a new reason. The counts change every second, and
    /// wake nobody.
    pub(crate) fn set_tracing(&mut self, pod: &PodUid, report: TracingReport) -> bool {
        let is_failing = !report.error.is_empty();
        let before = self.span_exports.insert(pod.clone(), report);
        is_failing != before.is_some_and(|before| !before.error.is_empty())
    }
}
