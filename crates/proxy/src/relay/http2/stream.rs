//! Relays one HTTP/2 stream: heads, bodies and resets.

use std::{future::poll_fn, sync::Arc, task::Poll};

use borough_api::v1::Protocol;
use bytes::Bytes;
use h2::{
    Reason, RecvStream,
    client::{ResponseFuture, SendRequest},
    server::SendResponse,
};
use http::{HeaderMap, Request, Response, Version, header};

use super::{
    Shared,
    body::{self, Cut},
};
use crate::observe::{Ending, Exchange, Summary};

/// Sends the head on at once, which keeps requests in their order, and spawns the rest.
pub(super) fn start(
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    mut requests: SendRequest<Bytes>,
    shared: &Arc<Shared>,
) {
    let (mut head, body) = request.into_parts();
    let mut exchange = shared.link.begin(protocol(&head.headers), || Summary {
        method: head.method.as_str(),
        authority: head.uri.authority().map_or("", |authority| authority.as_str()),
        target: head.uri.path(),
    });
    if head.uri.authority().is_none() {
        // Only then does h2 send a request with no `:authority`, as the client did.
        head.version = Version::HTTP_11;
    }
    let bodiless = body.is_end_stream();
    let Ok((response, mut to_server)) =
        requests.send_request(Request::from_parts(head, ()), bodiless)
    else {
        // The server saw none of it, so the client may try again.
        respond.send_reset(Reason::REFUSED_STREAM);
        return shared.link.end(exchange, Ending::Broken);
    };

    let shared = shared.clone();
    tokio::spawn(async move {
        let upload = async {
            // How the stream ended shows on the response's side.
            if !bodiless {
                let _ = body::copy(body, &mut to_server, |_| ()).await;
            }
            Ok(())
        };
        let download = async {
            let outcome = relay_response(response, &mut respond, &mut exchange).await;
            let ending = match &outcome {
                Ok(()) => Ending::Complete,
                Err(Cut::Destination) => Ending::Cancelled,
                Err(Cut::Source(_)) => Ending::Broken,
            };
            shared.link.end(exchange, ending);
            outcome
        };
        match tokio::try_join!(upload, download) {
            Ok(_) => {}
            Err(Cut::Destination) => to_server.send_reset(Reason::CANCEL),
            Err(Cut::Source(error)) if error.is_io() => shared.server_lost.notify_one(),
            Err(Cut::Source(error)) => respond.send_reset(reset_reason(&error)),
        }
    });
}

async fn relay_response(
    mut response: ResponseFuture,
    respond: &mut SendResponse<Bytes>,
    exchange: &mut Exchange,
) -> Result<(), Cut> {
    loop {
        let interim = poll_fn(|cx| match respond.poll_reset(cx) {
            Poll::Ready(_) => Poll::Ready(Err(Cut::Destination)),
            Poll::Pending => response
                .poll_informational(cx)
                .map(|interim| interim.transpose().map_err(Cut::Source)),
        });
        let Some(interim) = interim.await? else { break };
        respond.send_informational(interim).or(Err(Cut::Destination))?;
    }
    let (head, body) = response.await.map_err(Cut::Source)?.into_parts();
    exchange.responded(head.status.as_u16());
    note_grpc_status(&head.headers, exchange);

    let bodiless = body.is_end_stream();
    let mut to_client = respond
        .send_response(Response::from_parts(head, ()), bodiless)
        .or(Err(Cut::Destination))?;
    if bodiless {
        return Ok(());
    }
    body::copy(body, &mut to_client, |trailers| note_grpc_status(trailers, exchange)).await
}

fn reset_reason(error: &h2::Error) -> Reason {
    match error.reason() {
        // A graceful GOAWAY fails only the streams that the server never began.
        Some(Reason::NO_ERROR) if error.is_go_away() && error.is_remote() => Reason::REFUSED_STREAM,
        Some(reason) if error.is_reset() && error.is_remote() => reason,
        _ => Reason::INTERNAL_ERROR,
    }
}

/// gRPC-Web has its status in the body, and counts as plain HTTP.
fn protocol(headers: &HeaderMap) -> Protocol {
    let content_type = headers.get(header::CONTENT_TYPE).map(|value| value.as_bytes());
    match content_type.and_then(|value| value.strip_prefix(b"application/grpc")) {
        Some([] | [b'+' | b';', ..]) => Protocol::Grpc,
        _ => Protocol::Http2,
    }
}

fn note_grpc_status(headers: &HeaderMap, exchange: &mut Exchange) {
    if let Some(status) =
        headers.get("grpc-status").and_then(|value| value.to_str().ok()?.parse().ok())
    {
        exchange.set_grpc_status(status);
    }
}
