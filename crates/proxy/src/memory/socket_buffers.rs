//! Puts the kernel's socket buffers on the accounts of their connections, as a cgroup is charged for them.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{account::Ledger, system};
use crate::kernel::sockets;

/// Listing the sockets goes through all those of the node. Unless their buffers have grown, it takes no
/// more than one part in this many of the proxy's time.
const REST_FACTOR: u32 = 50;
/// Below this part of the budget, the buffers are not worth a list.
const NEGLIGIBLE_PART: usize = 16;

#[derive(Default)]
pub(super) struct SocketBuffers {
    /// `None` while the accounts have nothing for their sockets' buffers.
    last: Option<Listing>,
}

struct Listing {
    ended: Instant,
    took: Duration,
    /// The total that the system gave for it, which is cheap to ask for.
    upper_bound: Option<usize>,
}

impl SocketBuffers {
    pub(super) fn measure(&mut self, ledgers: &[Arc<Ledger>], budget: usize, owns_cgroup: bool) {
        let negligible = budget / NEGLIGIBLE_PART;
        let of_cgroup = owns_cgroup.then(system::cgroup_socket_bytes).flatten();
        let upper_bound = of_cgroup.or_else(system::node_socket_bytes);
        if upper_bound.is_some_and(|bytes| bytes < negligible) {
            if self.last.take().is_some() {
                assign(ledgers, &HashMap::new());
            }
            return;
        }
        if self.last.as_ref().is_some_and(|last| last.is_current(upper_bound, negligible)) {
            return;
        }
        let began = Instant::now();
        let mut buffers = HashMap::new();
        let listed = sockets::buffers(|cookie, bytes| {
            buffers.insert(cookie, bytes);
        });
        if let Err(error) = listed {
            tracing::debug!(%error, "cannot measure the sockets' buffers");
        }
        assign(ledgers, &buffers);
        self.last = Some(Listing { ended: Instant::now(), took: began.elapsed(), upper_bound });
    }
}

impl Listing {
    fn is_current(&self, upper_bound: Option<usize>, negligible: usize) -> bool {
        let has_grown =
            upper_bound.zip(self.upper_bound).is_some_and(|(now, then)| now > then + negligible);
        let rest = if has_grown { 2 } else { REST_FACTOR };
        self.ended.elapsed() < self.took * rest
    }
}

fn assign(ledgers: &[Arc<Ledger>], buffers: &HashMap<u64, usize>) {
    for ledger in ledgers {
        ledger.measure_sockets(|cookie| buffers.get(&cookie).copied().unwrap_or(0));
    }
}
