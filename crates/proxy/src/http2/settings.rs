//! The windows, limits and budgets of the proxy's HTTP/2 connections.

use borough_http2::{Budget, Limits, Meter};

use crate::memory::Account;

const STREAM_WINDOW: u32 = 64 * 1024;

pub(super) const LIMITS: Limits = Limits {
    max_streams: 1024,
    max_head_bytes: 256 * 1024,
    stream_window: STREAM_WINDOW,
    // This bounds a connection's memory, and lets 64 streams stall before the others do.
    connection_window: 64 * STREAM_WINDOW,
};

/// What the heads of a throttled caller's connection may take. The largest head still fits.
const THROTTLED_HEAD_BYTES: usize = 2 * LIMITS.max_head_bytes as usize;

/// Puts what HTTP/2 connections hold on their client's account.
struct AccountMeter {
    account: Account,
    /// A request can be refused before anyone has acted on it. A response would be lost.
    is_for_requests: bool,
}

/// For the client's connection, and the heads and trailers of its requests.
pub(super) fn request_budget(account: &Account) -> Budget {
    budget(account, true)
}

/// For all upstream connections of one client, and the heads and trailers of their responses.
pub(super) fn response_budget(account: &Account) -> Budget {
    budget(account, false)
}

fn budget(account: &Account, is_for_requests: bool) -> Budget {
    let meter = AccountMeter { account: account.clone(), is_for_requests };
    Budget::metered(account.budget().http2_allowance(), meter)
}

impl Meter for AccountMeter {
    fn add(&self, bytes: usize) {
        self.account.add(bytes);
    }

    fn remove(&self, bytes: usize) {
        self.account.remove(bytes);
    }

    fn lowered_limit(&self) -> Option<usize> {
        (self.is_for_requests && self.account.is_throttled()).then_some(THROTTLED_HEAD_BYTES)
    }
}
