//! Taps that stay open: one that renews its ticket, and one that also outlasts the plane.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::{Instant, Interval, MissedTickBehavior};
use tonic::{Status, Streaming};

use super::{Client, ClientError};
use crate::v1::{self, tap_response::Message};

/// A third of a ticket's life, so that one renewal can fail without ending the tap.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(20);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(4);

/// An open tap. It renews its ticket for as long as it is read.
pub struct Tap {
    client: Client,
    stream: Streaming<v1::TapResponse>,
    id: Option<u64>,
    renewals: Interval,
}

impl Tap {
    pub(super) fn new(client: Client, stream: Streaming<v1::TapResponse>) -> Self {
        let mut renewals =
            tokio::time::interval_at(Instant::now() + RENEWAL_INTERVAL, RENEWAL_INTERVAL);
        renewals.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { client, stream, id: None, renewals }
    }

    /// The next message. A tap has no end of its own: it fails, or its reader drops it.
    pub async fn next(&mut self) -> Result<Message, ClientError> {
        loop {
            tokio::select! {
                biased;
                _ = self.renewals.tick() => self.renew().await?,
                response = self.stream.message() => {
                    let ended = || Status::unavailable("it ended the tap");
                    let response = response.and_then(|response| response.ok_or_else(ended));
                    // A later plane may send a kind of message that this client does not know.
                    let Some(message) = response.map_err(|status| self.client.failure(status))?.message else {
                        continue;
                    };
                    if let Message::Started(started) = &message {
                        self.id = Some(started.tap_id);
                    }
                    return Ok(message);
                }
            }
        }
    }

    async fn renew(&self) -> Result<(), ClientError> {
        let Some(id) = self.id else { return Ok(()) };
        match self.client.renew(id).await {
            Err(refused @ ClientError::Refused(_)) => Err(refused),
            // Any other failure may pass. If it does not, the plane ends the stream and says why.
            _ => Ok(()),
        }
    }
}

/// A tap that opens again when the plane, or the way to it, was lost. A refusal still ends it.
///
/// ```no_run
/// use borough_api::{Client, ClientError, Heard, v1::{TapRequest, tap_response::Message}};
///
/// async fn print_paths(client: &Client) -> Result<(), ClientError> {
///     let mut tap = client.lasting_tap(TapRequest::default()).await?;
///     loop {
///         match tap.next().await? {
///             Heard::Message(Message::Event(event)) => println!("{}", event.exchange.unwrap_or_default().path),
///             Heard::Gap(cause) => eprintln!("requests are being missed: {cause}"),
///             Heard::Message(_) => {}
///         }
///     }
/// }
/// ```
pub struct LastingTap {
    pub(super) client: Client,
    pub(super) request: v1::TapRequest,
    pub(super) open: Option<Tap>,
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant)]
pub enum Heard {
    Message(Message),
    /// Requests are missed from now until the next `Started`.
    Gap(ClientError),
}

impl LastingTap {
    /// Dropping the call loses no message, but starts a renewal or a reconnection anew.
    pub async fn next(&mut self) -> Result<Heard, ClientError> {
        let backoff =
            ExponentialBuilder::new().with_min_delay(FIRST_RETRY).with_max_delay(LAST_RETRY);
        let mut pauses = backoff.without_max_times().build();
        let tap = loop {
            if let Some(tap) = &mut self.open {
                break tap;
            }
            tokio::time::sleep(pauses.next().unwrap_or(LAST_RETRY)).await;
            match self.client.tap(self.request.clone()).await {
                Err(error) if error.may_pass() => {}
                opened => self.open = Some(opened?),
            }
        };
        match tap.next().await {
            // A ticket grows too old while Kubernetes cannot be asked for another.
            Err(error) if error.may_pass() || error.has_code(tonic::Code::Unauthenticated) => {
                self.open = None;
                Ok(Heard::Gap(error))
            }
            heard => heard.map(Heard::Message),
        }
    }
}
