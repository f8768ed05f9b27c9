//! Whether this replica holds a member's metrics.

use std::time::Duration;

use borough_api::v1::{CounterReport, DialsId};
use borough_config::PodUid;
use prost::Message;

use crate::metrics::key::Key;

const MAX_BACKLOG_BYTES: usize = 8 << 20;
/// These have room of their own, since other members' proxies add to them.
const MAX_BACKLOG_DIALS: usize = 10_000;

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
    dials: Vec<FailedDials>,
}

/// A caller's failed dials that count for this member.
pub(super) struct FailedDials {
    pub(super) id: DialsId,
    pub(super) dialled: Dialled,
    pub(super) key: Key,
    pub(super) count: u64,
    pub(super) at: Duration,
}

pub(super) enum Dialled {
    Pod(PodUid),
    /// One that had no ready endpoint.
    Service(String),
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
        if self.bytes <= MAX_BACKLOG_BYTES {
            self.reports.push(Waiting {
                pod: pod.clone(),
                instance,
                at: now.saturating_sub(Duration::from_millis(report.age_millis)),
                sequence: report.sequence,
                encoded: report.encode_to_vec(),
            });
        }
    }

    pub(super) fn push_dials(&mut self, dials: FailedDials) {
        if self.dials.len() < MAX_BACKLOG_DIALS {
            self.dials.push(dials);
        }
    }

    pub(super) fn has_overflowed(&self) -> bool {
        self.bytes > MAX_BACKLOG_BYTES || self.dials.len() == MAX_BACKLOG_DIALS
    }

    /// Each proxy's reports and dials come in the order in which it made them.
    pub(super) fn in_order(mut self) -> (Vec<Waiting>, Vec<FailedDials>) {
        self.reports.sort_by_key(|waiting| waiting.sequence);
        self.dials.sort_by_key(|FailedDials { id, .. }| (id.instance, id.sequence, id.place));
        (self.reports, self.dials)
    }
}

impl Waiting {
    pub(super) fn report(&self) -> Option<CounterReport> {
        CounterReport::decode(&*self.encoded).ok()
    }
}
