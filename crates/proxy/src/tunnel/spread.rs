//! Spreads one caller over the workers of the far end.
//!
//! A tunnel stays on one worker at each end. So an end with several says how many it uses, and the other
//! end then keeps as many tunnels to it, if it has sessions for them.

use std::future::pending;

use borough_config::MAX_WORKERS;

use super::{
    Tunnel,
    wire::{Notice, Version},
};
use crate::{
    io::when_woken,
    workers::{Dispatcher, WorkerId},
};

/// A caller with this many tunnels to one pod dials no more for the sake of workers. Far ends allow 128.
const MAX_TUNNELS: usize = 2 * MAX_WORKERS;

/// What the open tunnels to one pod, or to one replica of the gateway, are like together.
pub(super) struct Spread {
    tunnels: usize,
    far_workers: usize,
    /// No further tunnel can be expected to come about.
    is_settled: bool,
}

impl Spread {
    pub(super) fn new(is_settled: bool) -> Self {
        Self { tunnels: 0, far_workers: 1, is_settled }
    }

    pub(super) fn add(&mut self, far_workers: usize, is_draining: bool) {
        self.tunnels += 1;
        self.far_workers = self.far_workers.max(far_workers);
        self.is_settled |= is_draining || self.tunnels >= MAX_TUNNELS;
    }

    /// Another worker's tunnel works too, but each message then has to wake that worker.
    pub(super) fn may_use(&self, owner: WorkerId) -> bool {
        self.is_settled || owner == WorkerId::current()
    }

    pub(super) fn has_several_workers(&self) -> bool {
        self.far_workers > 1
    }

    /// `fewest_sessions` is of the tunnels that the current worker may use.
    pub(super) fn wants_another(&self, fewest_sessions: usize) -> bool {
        !self.is_settled && self.tunnels < self.far_workers && fewest_sessions > 0
    }
}

impl Tunnel {
    /// Keeps the far end told of how many workers this one uses.
    pub(crate) async fn keep_announcing(&self, dispatcher: &Dispatcher) -> ! {
        if let Some(mut in_use) = dispatcher.subscribe().filter(|_| self.version != Version::V2) {
            let announcing = async move {
                let mut announced = 1;
                while let Ok(count) = in_use.wait_for(|now| *now != announced).await.map(|now| *now)
                {
                    self.mux.lock().send_notice(count as u8, Notice::Workers);
                    announced = count;
                }
            };
            // Boxed, so that a proxy with one worker does not carry its size.
            Box::pin(when_woken(announcing)).await;
        }
        pending().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tunnel::{
        mux::{Mux, Resources},
        wire::{Frame, Received},
    };

    fn spread(tunnels: usize, far_workers: usize) -> Spread {
        let mut spread = Spread::new(false);
        for _ in 0..tunnels {
            spread.add(far_workers, false);
        }
        spread
    }

    #[test]
    fn a_caller_dials_a_tunnel_for_each_far_worker_while_none_of_its_own_is_empty() {
        assert!(spread(2, 3).wants_another(1));
        assert!(!spread(2, 3).wants_another(0));
        assert!(!spread(3, 3).wants_another(100));
        assert!(!spread(1, 1).wants_another(100));
    }

    #[test]
    fn a_caller_with_many_tunnels_or_a_draining_one_makes_do_with_those_that_it_has() {
        assert!(spread(MAX_TUNNELS, 1).is_settled);
        let mut draining = spread(1, 4);
        draining.add(4, true);
        assert!(!draining.wants_another(1));
    }

    #[test]
    fn a_far_end_cannot_ask_for_more_tunnels_than_a_proxy_can_have_workers() {
        let mut mux = Mux::new(Resources::default(), Version::V3, None);
        for (claimed, believed) in [(255, 16), (3, 3), (0, 1)] {
            mux.receive(claimed, Received::Frame(Frame::Notice(Notice::Workers))).unwrap();
            assert_eq!(mux.far_workers(), believed);
        }
    }
}
