//! Limits the pages that are made at once, so that no visitor and no address can take them all.

use std::{net::IpAddr, time::Duration};

use borough_api::keyed_semaphore::KeyedSemaphore;
use http::StatusCode;
use tokio::{sync::Semaphore, time::timeout};

use crate::problem::Problem;

const MAX_PAGES_PER_VISITOR: usize = 4;
/// Whoever can mint tokens can pose as many visitors.
const MAX_PAGES_PER_ADDRESS: usize = 12;
const MAX_PAGES: usize = 16;
const QUEUE_TIME_LIMIT: Duration = Duration::from_secs(5);
const PAGE_TIME_LIMIT: Duration = Duration::from_secs(45);

pub struct PageQueue {
    visitors: KeyedSemaphore<Vec<u8>>,
    addresses: KeyedSemaphore<IpAddr>,
    all: Semaphore,
}

/// Whose turn a page takes.
pub struct Requester {
    pub visitor: Vec<u8>,
    pub address: IpAddr,
}

impl Default for PageQueue {
    fn default() -> Self {
        Self {
            visitors: KeyedSemaphore::new(MAX_PAGES_PER_VISITOR),
            addresses: KeyedSemaphore::new(MAX_PAGES_PER_ADDRESS),
            all: Semaphore::new(MAX_PAGES),
        }
    }
}

impl PageQueue {
    pub async fn run<T>(
        &self,
        requester: Requester,
        render: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        let queueing = async {
            let of_visitor = self.visitors.acquire(requester.visitor).await;
            let of_address = self.addresses.acquire(requester.address).await;
            (of_visitor, of_address, self.all.acquire().await)
        };
        let Ok(_permits) = timeout(QUEUE_TIME_LIMIT, queueing).await else {
            let advice = "Too many pages are being made at once. This one tries again by itself.";
            return Err(Problem::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "The dashboard is busy",
                advice,
            ));
        };
        timeout(PAGE_TIME_LIMIT, render).await.unwrap_or_else(|_| {
            let advice = "This page tries again by itself. To see why, run: borough check";
            Err(Problem::new(
                StatusCode::GATEWAY_TIMEOUT,
                "The plane did not answer in time",
                advice,
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::{future::pending, sync::Arc};

    use super::*;

    fn requester(visitor: u8, host: u8) -> Requester {
        Requester { visitor: vec![visitor], address: [10, 0, 0, host].into() }
    }

    /// A queue in which 100 pages are stuck.
    async fn flooded(flooder: fn(u8) -> Requester) -> Arc<PageQueue> {
        let queue = Arc::<PageQueue>::default();
        for number in 0..100 {
            let queue = queue.clone();
            tokio::spawn(async move { queue.run::<()>(flooder(number), pending()).await.is_ok() });
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
        queue
    }

    #[tokio::test(start_paused = true)]
    async fn a_visitor_that_floods_is_refused_and_another_at_its_address_is_not() {
        let queue = flooded(|_| requester(1, 1)).await;
        assert!(queue.run(requester(2, 1), async { Ok(()) }).await.is_ok());
        let refusal = queue.run(requester(1, 1), async { Ok(()) }).await.unwrap_err();
        assert_eq!(refusal.status, StatusCode::SERVICE_UNAVAILABLE);
    }

    #[tokio::test(start_paused = true)]
    async fn many_tokens_from_one_address_leave_room_for_another_address() {
        let queue = flooded(|number| requester(number, 1)).await;
        assert!(queue.run(requester(200, 2), async { Ok(()) }).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn a_page_that_is_stuck_gives_its_place_up() {
        let queue = PageQueue::default();
        for _ in 0..=MAX_PAGES_PER_VISITOR {
            let stuck = queue.run::<()>(requester(1, 1), pending()).await.unwrap_err();
            assert_eq!(stuck.status, StatusCode::GATEWAY_TIMEOUT);
        }
    }
}
