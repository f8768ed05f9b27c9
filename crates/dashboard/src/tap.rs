//! Passes a tap on to a browser, as server-sent events.

use crate::view::names::full_name;
use borough_api::units;
use std::{collections::HashMap, pin::pin, sync::Arc, time::Duration};

use borough_api::{
    ClientError,
    v1::{Direction, Party, Protocol, TapEvent, TapRequest, tap_response::Message},
};
use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use http::{HeaderValue, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::{
    graph::Security,
    problem::{Problem, split_command},
    query::Query,
    reply::{self, Reply},
    visitor::Visitor,
};

/// The address of the stream.
pub const STREAM: &str = "events";
const CONTENT_TYPE: &str = "text/event-stream";

/// Each is a connection to the plane, which holds 128 from all its callers.
const MAX_TAPS: usize = 32;
/// A browser opens six connections to a host, and needs some for pages.
const MAX_TAPS_PER_VISITOR: usize = 4;
/// Events that wait for a slow browser.
const BACKLOG: usize = 256;
const DROP_REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// Keeps a quiet stream open through proxies.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(15);

/// How many taps each visitor has open.
#[derive(Default, Clone)]
pub struct Slots(Arc<Mutex<HashMap<Vec<u8>, usize>>>);

struct Slot {
    slots: Slots,
    visitor: Vec<u8>,
}

pub async fn open(visitor: Visitor, query: Query, slots: &Slots) -> Result<Reply, Problem> {
    let target = query.target.ok_or_else(|| Problem::bad_address("Name a target to tap"))?;
    let slot = slots.take(visitor.key)?;
    let request = TapRequest {
        target: target.resource,
        filter: Some(query.filter),
        max_per_second: query.limit.unwrap_or_default(),
        ..Default::default()
    };
    let tap = visitor.client.in_namespace(target.namespace).tap(request).await?;
    // As a stream, a renewal that is under way survives the other branches of `select!`.
    let messages = stream::unfold(tap, |mut tap| async { Some((tap.next().await, tap)) });

    let (out, frames) = mpsc::channel(BACKLOG);
    tokio::spawn(async move {
        pump(messages, out).await;
        drop(slot);
    });
    let body = StreamBody::new(ReceiverStream::new(frames).map(|data| Ok(Frame::data(data))));
    let mut reply = reply::with_body(StatusCode::OK, CONTENT_TYPE, body.boxed_unsync());
    reply.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
    Ok(reply)
}

/// A stream that ends at once.
pub fn refusal(problem: &Problem) -> Reply {
    reply::whole(problem.status, CONTENT_TYPE, ended(problem))
}

/// Never waits for the browser, so that tickets are renewed and a revocation is seen in time.
async fn pump(
    messages: impl Stream<Item = Result<Message, ClientError>>,
    out: mpsc::Sender<Bytes>,
) {
    let Ok(last_word) = out.reserve().await else { return };
    let mut messages = pin!(messages);
    let mut dropped = 0_u64;
    let [mut reports, mut heartbeats] =
        [DROP_REPORT_INTERVAL, HEARTBEAT_INTERVAL].map(tokio::time::interval);
    let send = |event: Value| out.try_send(frame(&event)).is_ok();
    loop {
        tokio::select! {
            () = out.closed() => return,
            _ = heartbeats.tick() => drop(out.try_send(Bytes::from_static(b":\n\n"))),
            _ = reports.tick() => {
                if dropped > 0 && send(json!({"type": "dropped", "count": dropped})) {
                    dropped = 0;
                }
            }
            Some(message) = messages.next() => match message {
                Ok(Message::Started(it)) => drop(send(json!({"type": "started", "pods": it.proxies}))),
                Ok(Message::Event(event)) => dropped = dropped.saturating_add((!send(row(event))).into()),
                Ok(Message::Dropped(count)) => dropped = dropped.saturating_add(count),
                Ok(Message::UnheardProxies(count)) => drop(send(json!({"type": "unheard", "pods": count}))),
                Err(error) => return last_word.send(ended(&error.into())),
            },
        }
    }
}

fn frame(event: &Value) -> Bytes {
    format!("data: {event}\n\n").into()
}

fn ended(problem: &Problem) -> Bytes {
    let (advice, command) = split_command(&problem.advice);
    frame(&json!({"type": "ended", "title": problem.title, "advice": advice, "command": command}))
}

fn row(event: TapEvent) -> Value {
    let is_inbound = event.direction() == Direction::Inbound;
    let [client, server] = [event.client, event.server].map(Option::unwrap_or_default);
    let exchange = event.exchange.unwrap_or_default();
    let started = exchange.started.unwrap_or_default();
    let latency = exchange.latency.map(|latency| units::seconds(Some(latency)) * 1000.0);
    let is_federated = [&client, &server]
        .iter()
        .any(|party| party.workload.as_ref().is_some_and(|workload| !workload.peer.is_empty()));
    json!({
        "type": "request",
        "time": started.seconds as f64 * 1e3 + f64::from(started.nanos) / 1e6,
        "direction": if is_inbound { "in" } else { "out" },
        "client": party(&client),
        "server": party(&server),
        "security": Security::of(&client.spiffe_id, &server.spiffe_id, is_federated).word(),
        "method": if exchange.protocol() == Protocol::Grpc { "gRPC" } else { &exchange.method },
        "authority": exchange.authority,
        "path": exchange.path,
        "status": match (exchange.grpc_status, exchange.status) {
            (Some(code), _) => format!("gRPC {code}"),
            (None, 0) => "none".to_owned(),
            (None, status) => status.to_string(),
        },
        "success": exchange.success,
        "refusal": (!exchange.refusal.is_empty())
            .then(|| format!("{}: {}", if exchange.refusal_is_audit { "would refuse" } else { "refused" }, exchange.refusal)),
        "latency": units::latency(latency),
        "traceId": exchange.trace_id,
    })
}

fn party(party: &Party) -> String {
    match (&party.workload, party.pod.as_str()) {
        (Some(workload), "") => full_name(workload),
        (None, "") => "a deleted pod".to_owned(),
        (_, pod) => pod.to_owned(),
    }
}

impl Slots {
    fn take(&self, visitor: Vec<u8>) -> Result<Slot, Problem> {
        let mut open = self.0.lock();
        let advice = if open.get(&visitor).is_some_and(|own| *own >= MAX_TAPS_PER_VISITOR) {
            format!("You can have {MAX_TAPS_PER_VISITOR} open at once. Close one in another tab")
        } else if open.values().sum::<usize>() >= MAX_TAPS {
            format!("This dashboard carries {MAX_TAPS} at once. Try later, or run: borough tap")
        } else {
            *open.entry(visitor.clone()).or_default() += 1;
            return Ok(Slot { slots: self.clone(), visitor });
        };
        Err(Problem::new(StatusCode::TOO_MANY_REQUESTS, "Too many taps are open", advice))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.slots.0.lock().retain(|visitor, open| {
            *open -= usize::from(*visitor == self.visitor);
            *open > 0
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flood() -> impl Stream<Item = Result<Message, ClientError>> {
        stream::repeat_with(|| Ok(Message::Event(TapEvent::default()))).take(1000)
    }

    fn parse(frame: &[u8]) -> Value {
        serde_json::from_slice(frame.strip_prefix(b"data: ").unwrap_or(b"null")).unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_browser_loses_events_and_is_told_how_many() {
        let (out, mut frames) = mpsc::channel(BACKLOG);
        let pump = tokio::spawn(pump(flood().chain(stream::iter([Ok(Message::Dropped(7))])), out));
        tokio::time::sleep(5 * DROP_REPORT_INTERVAL).await;
        let mut shown = 0;
        let mut dropped = 0;
        while shown + dropped < 1007 {
            let event = parse(&frames.recv().await.unwrap());
            shown += u64::from(event["type"] == "request");
            dropped += event["count"].as_u64().unwrap_or(0);
        }
        assert!(shown <= BACKLOG as u64 && shown + dropped == 1007, "{shown} and {dropped}");
        drop(frames);
        pump.await.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn a_refusal_ends_the_tap_and_is_told_even_when_the_backlog_is_full() {
        let (out, frames) = mpsc::channel(BACKLOG);
        let refusal = ClientError::Refused("you may not. Ask with: borough grant".into());
        pump(flood().chain(stream::iter([Err(refusal)])), out).await;
        let frames: Vec<_> = ReceiverStream::new(frames).collect().await;
        let last = parse(frames.last().unwrap());
        assert_eq!((frames.len(), &last["command"]), (BACKLOG, &json!("borough grant")));
    }

    #[test]
    fn taps_are_limited_for_each_visitor_and_in_all_and_a_closed_one_makes_room() {
        let slots = Slots::default();
        let take = |visitor: usize| slots.take(vec![visitor as u8]).ok();
        let mut open: Vec<_> = (0..99).filter_map(|_| take(0)).collect();
        assert_eq!(open.len(), MAX_TAPS_PER_VISITOR);
        open.extend((1..99).filter_map(take));
        assert_eq!(open.len(), MAX_TAPS);
        open.swap_remove(0);
        assert!(take(0).is_some());
        drop(open);
        assert!(slots.0.lock().is_empty());
    }
}
