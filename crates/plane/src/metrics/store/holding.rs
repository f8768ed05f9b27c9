//! Whether this replica holds a member's metrics.

use std::time::Duration;

use borough_api::v1::CounterReport;
use borough_config::PodUid;
use prost::Message;

const MAX_BACKLOG_BYTES: usize = 8 << 20;

/// Every replica begins by holding a new member, which has no history to take.
#[derive(Default)]
pub(super) enum Holding {
    #[default]
    Here,
    /// Other replicas hold them. This one knows only whose proxies are connected, and for its own proxies
    /// the last report's number and the open connections. It tells those to a holder that reconnects.
    Elsewhere,
    /// Another replica is handing them over.
    Arriving(Backlog),
}

/// The reports that wait for a member's history.
#[derive(Default)]
pub(super) struct Backlog {
    reports: Vec<Waiting>,
    /// Of all that were pushed, kept or not.
    bytes: usize,
}

pub(super) struct Waiting {
    pub(super) pod: PodUid,
    pub(super) instance: u64,
    /// When the proxy counted it.
    pub(super) at: Duration,
    sequence: u64,
    /// A report is far smaller when it is encoded.
    encoded: Vec<u8>,
}

impl Backlog {
    pub(super) fn push(
        &mut self,
        pod: &PodUid,
        instance: u64,
        report: &CounterReport,
        now: Duration,
    ) {
        self.bytes = self.bytes.saturating_add(size_of::<Waiting>() + report.encoded_len());
        if !self.has_overflowed() {
            self.reports.push(Waiting {
                pod: pod.clone(),
                instance,
                at: now.saturating_sub(Duration::from_millis(report.age_millis)),
                sequence: report.sequence,
                encoded: report.encode_to_vec(),
            });
        }
    }

    pub(super) fn has_overflowed(&self) -> bool {
        self.bytes > MAX_BACKLOG_BYTES
    }

    /// Each proxy's reports come in the order in which it made them.
    pub(super) fn in_order(mut self) -> Vec<Waiting> {
        self.reports.sort_by_key(|waiting| waiting.sequence);
        self.reports
    }
}

impl Waiting {
    pub(super) fn report(&self) -> Option<CounterReport> {
        CounterReport::decode(&*self.encoded).ok()
    }
}
