//! What a version of HTTP has to do for the pipeline.

use std::sync::Arc;

use borough_api::{
    routes,
    v1::{Header, HeaderChanges, Protocol},
};
use borough_config::policy::Traffic;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

use super::{
    mirror::Mirror,
    reply::{GRPC_UNAVAILABLE, LocalReply},
};
use crate::{
    balance::{Attempts, Outcome},
    metrics::RequestSummary,
    upstream::{Dialer, Meters},
};

/// The head of a request. One that is not edited goes out as it came.
pub(crate) trait RequestHead: routes::Request {
    fn protocol(&self) -> Protocol;

    /// The request as a Policy sees it.
    fn traffic(&self) -> Traffic<'_>;

    /// The request as a tap sees it.
    fn summary(&self) -> RequestSummary<'_>;

    /// Whether it asks to change the connection's protocol to anything but WebSocket.
    fn asks_for_opaque_upgrade(&self) -> bool;

    /// Whether what follows its response's head may be another protocol.
    fn may_upgrade(&self) -> bool;

    fn change_headers(&mut self, changes: &HeaderChanges);

    fn set_target(&mut self, target: &[u8]);

    fn set_host(&mut self, host: &str);

    fn remove_all_headers(&mut self);

    /// Removes every header of this name, which is in lower case.
    fn remove_header(&mut self, name: &str);
}

/// Moves the bytes of one request and its response. The pipeline calls the methods in this order, and
/// may drop any of their futures, after which it calls `reply` or `abort`.
pub(crate) trait Exchange {
    type Head: RequestHead;

    /// The backend of an upstream that the client's connection should not leave.
    fn pinned_to(&self) -> Option<&Dialer> {
        None
    }

    /// Starts a mirror of the request, with the head as it is now. An upgrade is not mirrored.
    fn mirror(&mut self, head: &Self::Head, mirror: Mirror);

    /// Polled while the request is held back. It returns if the client gives the request up, where the
    /// version of HTTP can show that.
    async fn cancelled(&mut self);

    /// Gets a connection for the next attempt. Dropping the exchange gives it back to its client connection.
    /// With no `dialer` it is the one that the client's connection has.
    async fn check_out(
        &mut self,
        head: &Self::Head,
        dialer: Option<&Arc<Dialer>>,
        attempts: &Attempts,
    ) -> Result<Meters, Failure>;

    /// Queues the head on that connection.
    fn send(&mut self, head: &mut Self::Head, attempts: &Attempts);

    /// Uploads the body, and passes interim responses on, until the head of the final response comes.
    async fn response_head(&mut self) -> Result<ResponseSummary, Failure>;

    /// Whether all that has been sent is still at hand, and there is a connection to be had for it.
    fn can_resend(&self) -> bool;

    /// Gives the attempt up, so that the request can be checked out and sent anew.
    fn rewind(&mut self);

    /// Relays the response to its end. Returns the gRPC status in its trailers, if there is one.
    async fn relay_response(&mut self, changes: &[&HeaderChanges]) -> Result<Option<u32>, Failure>;

    /// Uploads what is left of the body after the response has ended.
    async fn finish_request(&mut self) -> Result<(), Failure>;

    /// Answers in the server's place. `cause` tells whether the connection can go on.
    fn reply(&mut self, cause: LocalReply, response: Response<String>);

    /// Ends the exchange as the client would have seen it end with no proxy.
    fn abort(&mut self, failure: Failure);
}

/// What the pipeline needs to know of a final response's head.
pub(crate) struct ResponseSummary {
    pub(crate) status: u16,
    pub(crate) grpc_status: Option<u32>,
    /// Where a redirect leads.
    pub(crate) location: Option<String>,
    /// Whether the server's proxy has answered that the request is over one of its limits.
    pub(crate) is_over_limit: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Failure {
    /// The proxy ends the exchange itself, with this reply if no response has begun.
    Local(LocalReply),
    /// The server has not acted on the request, and never will.
    Unprocessed,
    /// The server or the network broke off.
    Broken,
    /// The client stopped listening.
    Cancelled,
    /// The server does not speak the request's protocol. That is no failure of the server.
    WrongProtocol,
}

impl ResponseSummary {
    pub(super) fn outcome(&self) -> Outcome {
        if self.grpc_status == Some(GRPC_UNAVAILABLE) {
            return Outcome::Status(StatusCode::SERVICE_UNAVAILABLE.as_u16());
        }
        Outcome::Status(self.status)
    }
}

impl Failure {
    /// `None` for a failure that another attempt would not mend.
    pub(super) fn outcome(self) -> Option<Outcome> {
        match self {
            Self::Unprocessed => Some(Outcome::Unprocessed),
            Self::Broken
            | Self::Local(LocalReply::ConnectionLost | LocalReply::ResponseTimeout) => {
                Some(Outcome::NoResponse)
            }
            Self::Local(_) | Self::Cancelled | Self::WrongProtocol => None,
        }
    }
}

/// The route table has checked the names and values.
pub(super) fn change_headers(headers: &mut HeaderMap, changes: &HeaderChanges) {
    let parse = |header: &Header| {
        HeaderName::try_from(&header.name).ok().zip(HeaderValue::try_from(&header.value).ok())
    };
    for name in &changes.remove {
        headers.remove(name);
    }
    for (name, value) in changes.set.iter().filter_map(parse) {
        headers.insert(name, value);
    }
    for (name, value) in changes.add.iter().filter_map(parse) {
        headers.append(name, value);
    }
}

/// Appends a target as text. A byte that is not UTF-8 becomes a control character, so no route of a
/// Policy matches a path that has one.
pub(crate) fn append_target(text: &mut String, target: &[u8]) {
    const SUBSTITUTE: char = '\u{1a}';
    for chunk in target.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|_| SUBSTITUTE));
    }
}
