//! The stream of the plane's updates. Its request names the Services that the proxy uses, so it is
//! replaced when the proxy begins to use another. That costs little, as the new one sends only what differs.

#[cfg(test)]
mod tests;

use std::time::Duration;

use borough_api::v1::{
    ServicesInUse, WatchRequest, WatchResponse, discovery_service_client::DiscoveryServiceClient,
};
use borough_config::Capabilities;
use tokio::time::{Instant, sleep_until, timeout};
use tonic::{Code, Status, Streaming, transport::Channel};

use crate::{
    control::Failure,
    view::{Catalog, Received},
};

pub(crate) const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// An app that begins to call many Services gets one new stream for all those in this time.
const REPLACEMENT_INTERVAL: Duration = Duration::from_millis(100);
/// The old stream is not read while a new one opens, and may have a revocation to tell.
const REPLACEMENT_TIME_LIMIT: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);
const ENDED: &str = "the plane ended discovery";

pub(super) struct Watch {
    channel: Channel,
    updates: Streaming<WatchResponse>,
    /// The stream's first message, until it is handed on.
    first: Option<Box<WatchResponse>>,
    /// What its request named.
    in_use: Option<ServicesInUse>,
    is_synced: bool,
    replaceable_from: Instant,
}

impl Watch {
    /// Waits for the first message, since a refusal can come in its place.
    pub(super) async fn open(
        channel: Channel,
        held: &Catalog,
        has_view: bool,
    ) -> Result<Self, Failure> {
        let in_use = held.in_use();
        let request = WatchRequest {
            capabilities: Capabilities::all().names(),
            has_view,
            held_digests: held.digests(),
            in_use: in_use.clone(),
        };
        let mut client = DiscoveryServiceClient::new(channel.clone())
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        let mut updates = client.watch(request).await?.into_inner();
        let first = Some(Box::new(updates.message().await?.ok_or(ENDED)?));
        let replaceable_from = Instant::now() + REPLACEMENT_INTERVAL;
        Ok(Self { channel, updates, first, in_use, is_synced: false, replaceable_from })
    }

    /// The next message, which the caller has to apply to `received`.
    pub(super) async fn next(&mut self, received: &mut Received) -> Result<WatchResponse, Failure> {
        loop {
            if let Some(first) = self.first.take() {
                received.begin_stream(&first);
                self.is_synced = first.synced;
                return Ok(*first);
            }
            let held = received.catalog();
            // A plane that gives no digests sends every change at once, and would send everything again.
            let is_replaceable = self.is_synced && held.has_digests();
            let outgrown = async {
                sleep_until(self.replaceable_from).await;
                while held.in_use() == self.in_use {
                    held.until_more_are_in_use().await;
                }
            };
            tokio::select! {
                biased;
                update = self.updates.message() => {
                    let update = update?.ok_or(ENDED)?;
                    self.is_synced = update.synced;
                    return Ok(update);
                }
                () = outgrown, if is_replaceable => {}
            }
            let opening = Self::open(self.channel.clone(), held, true);
            match Box::pin(timeout(REPLACEMENT_TIME_LIMIT, opening)).await {
                Ok(Ok(next)) => *self = next,
                // A connection outlives its certificate, and then gets no new stream. The proxy has
                // renewed that long ago, so a new connection does.
                Ok(Err(failure)) if is_unauthenticated(&failure) => return Err(failure),
                // The old stream still brings every change, and tells if the plane is lost.
                Ok(Err(_)) | Err(_) => self.replaceable_from = Instant::now() + PAUSE_AFTER_FAILURE,
            }
        }
    }
}

fn is_unauthenticated(failure: &Failure) -> bool {
    failure.downcast_ref::<Status>().is_some_and(|status| status.code() == Code::Unauthenticated)
}
