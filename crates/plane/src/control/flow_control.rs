//! Bounds the memory of the messages that are on their way to and from each member's proxies. A
//! proxy that stops in the middle of one holds up only its own member.

use std::{pin::pin, time::Duration};

use borough_api::keyed_semaphore::KeyedSemaphore;
use borough_config::Namespace;
use tonic::Status;

use crate::scheduler::{self, Limit};

const TRANSFERS_PER_MEMBER: usize = 4;
/// A transfer that should be quick needs no permit for this long.
const PATIENCE: Duration = Duration::from_secs(5);
const TIME_LIMIT: Duration = Duration::from_secs(10);

pub(super) struct Transfers {
    permits: KeyedSemaphore<Namespace>,
    limit: Limit,
}

impl Transfers {
    pub(super) fn new(limit: Limit) -> Self {
        Self { permits: KeyedSemaphore::new(TRANSFERS_PER_MEMBER), limit }
    }

    /// Starts `transfer` only when the member has room for it.
    pub(super) async fn large<T>(
        &self,
        member: &Namespace,
        transfer: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let _permit = self.permits.acquire(member.clone()).await;
        self.in_time(transfer).await
    }

    /// Starts `transfer` at once, and ends it if it stalls while the member has no room.
    pub(super) async fn small<T>(
        &self,
        member: &Namespace,
        transfer: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let mut transfer = pin!(transfer);
        if let Ok(done) = tokio::time::timeout(PATIENCE, &mut transfer).await {
            return done;
        }
        let _permit = self.permits.try_acquire(member.clone()).ok_or_else(|| self.too_slow())?;
        self.in_time(transfer).await
    }

    async fn in_time<T>(
        &self,
        transfer: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        tokio::time::timeout(TIME_LIMIT, transfer).await.map_err(|_| self.too_slow())?
    }

    fn too_slow(&self) -> Status {
        scheduler::record_hit(self.limit);
        Status::resource_exhausted("the stream has stalled in the middle of a message")
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, future::pending};

    use futures::{FutureExt, StreamExt, stream::FuturesUnordered};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_member_begins_only_a_few_large_transfers_and_another_has_its_own() {
        let transfers = Transfers::new(Limit::Reports);
        let [shop, bank] = ["shop", "bank"].map(|name| name.parse().unwrap());
        let begun = Cell::new(0);
        let stall = || async {
            begun.set(begun.get() + 1);
            pending::<Result<(), Status>>().await
        };
        let mut stalled =
            FuturesUnordered::from_iter((0..50).map(|_| transfers.large(&shop, stall())));
        assert!(tokio::time::timeout(TIME_LIMIT / 2, stalled.next()).await.is_err());
        assert_eq!(begun.get(), TRANSFERS_PER_MEMBER);
        assert!(transfers.large(&bank, async { Ok(()) }).now_or_never().is_some());
        assert!(stalled.next().await.unwrap().is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_few_of_a_members_small_transfers_may_stall() {
        let transfers = Transfers::new(Limit::Discovery);
        let shop = "shop".parse().unwrap();
        let slow = || tokio::time::sleep(2 * PATIENCE).map(Ok);
        let all = futures::future::join_all((0..20).map(|_| transfers.small(&shop, slow()))).await;
        assert_eq!(all.iter().flatten().count(), TRANSFERS_PER_MEMBER);
    }
}
