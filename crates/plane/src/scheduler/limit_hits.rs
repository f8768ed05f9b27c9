//! Counts the times that each party was refused or made to wait, for `check` and the metrics.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::party::Party;

/// How long a hit is shown as recent.
const RECENT: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Limit {
    Cpu,
    Connections,
    Certificates,
    Discovery,
    Reports,
    Reviews,
}

#[derive(Default)]
pub(crate) struct LimitHits(Mutex<BTreeMap<(Party, Limit), Hits>>);

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Hits {
    pub(crate) count: u64,
    last: Option<Instant>,
}

impl Limit {
    pub(crate) const ALL: [Self; 6] = [
        Self::Cpu,
        Self::Connections,
        Self::Certificates,
        Self::Discovery,
        Self::Reports,
        Self::Reviews,
    ];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Connections => "connections",
            Self::Certificates => "certificates",
            Self::Discovery => "discovery",
            Self::Reports => "reports",
            Self::Reviews => "reviews",
        }
    }
}

impl LimitHits {
    pub(crate) fn record(&self, party: &Party, limit: Limit) {
        let mut all = self.0.lock();
        let hits = all.entry((party.clone(), limit)).or_default();
        hits.count += 1;
        hits.last = Some(Instant::now());
    }

    pub(crate) fn of(&self, party: &Party, limit: Limit) -> Hits {
        self.0.lock().get(&(party.clone(), limit)).copied().unwrap_or_default()
    }

    pub(super) fn retain(&self, stays: impl Fn(&Party) -> bool) {
        self.0.lock().retain(|(party, _), _| stays(party));
    }
}

impl Hits {
    pub(crate) fn is_recent(&self) -> bool {
        self.last.is_some_and(|last| last.elapsed() < RECENT)
    }
}
