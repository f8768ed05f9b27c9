//! Retries the requests that a plane cannot start without.

use std::{fmt::Display, time::Duration};

use backon::{ConstantBuilder, Retryable};

pub(crate) const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Repeats `attempt` until it succeeds. The plane's pod can start before the Roles that were
/// applied with it take effect, so even a refusal is worth retrying.
pub(crate) async fn retrying<T, E: Display, F>(attempt: impl Fn() -> F) -> T
where
    F: Future<Output = Result<T, E>>,
{
    attempt
        .retry(ConstantBuilder::new().with_delay(RETRY_INTERVAL).without_max_times())
        .notify(|error, _| tracing::warn!("{error}; trying again"))
        .await
        .unwrap_or_else(|_| unreachable!("the retries have no end"))
}
