//! Any conversation through the relay, and any requests beside a second reader of HTTP/1.

use std::{
    io::Cursor,
    pin::pin,
    sync::Arc,
    task::{Context, Waker},
};

use http_body_util::BodyExt;
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

use super::{
    Body,
    head::{self, Parsed},
    play::play,
};

/// A method, and the size of the body.
type Seen = (String, usize);

/// The client and the server speak by turns, with a byte 255 between. Returns whether all that the
/// client said first was whole requests.
pub fn http(input: &[u8]) -> bool {
    let turns = Vec::from_iter(input.split(|byte| *byte == 0xff).take(16));
    let steps =
        turns.iter().zip(b"><".iter().cycle()).map(|(turn, side)| [&[*side], *turn].concat());
    let steps = Vec::from_iter(steps);
    let outcome = play(&Vec::from_iter(steps.iter().map(Vec::as_slice)), 1 + input.len() % 200);
    if input.starts_with(b"PRI ") {
        return !outcome.at_server.is_empty();
    }
    let sent = Vec::from_iter(turns.iter().step_by(2).flat_map(|turn| turn.iter().copied()));
    let arrived = outcome.at_server.trim_end_matches('\u{fffd}');
    assert!(sent.starts_with(b"PRI ") || String::from_utf8_lossy(&sent).starts_with(arrived));

    let (ours, length) = as_the_gate_reads(turns[0]);
    let theirs = as_hyper_reads(&turns[0][..length]);
    assert!(ours.starts_with(&theirs), "the gate sees {ours:?}, and hyper {theirs:?}");
    length == turns[0].len()
}

/// The whole requests, and how many bytes they take.
fn as_the_gate_reads(bytes: &[u8]) -> (Vec<Seen>, usize) {
    let (mut seen, mut end) = (Vec::new(), 0);
    while let Parsed::Whole((method, mut at, mut body)) =
        head::request(&bytes[end..], |it| (it.method.to_owned(), end + it.length, it.body))
    {
        let mut size = 0;
        while body != Body::Ended {
            let is_data = matches!(body, Body::Sized(_) | Body::Chunk(_));
            let Ok(Some(count @ 1..)) = body.advance(&bytes[at..]) else { return (seen, end) };
            (at, size) = (at + count, size + count * usize::from(is_data));
        }
        seen.push((method, size));
        end = at;
    }
    (seen, end)
}

/// Up to the first request that it refuses.
fn as_hyper_reads(bytes: &[u8]) -> Vec<Seen> {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let note = service_fn(|request: Request<Incoming>| {
        let (seen, method) = (seen.clone(), request.method().to_string());
        async move {
            let size = request.into_body().collect().await?.to_bytes().len();
            seen.lock().push((method, size));
            hyper::Result::Ok(Response::new(String::new()))
        }
    });
    let stream = TokioIo::new(tokio::io::join(Cursor::new(bytes.to_vec()), tokio::io::sink()));
    let mut serving = pin!(http1::Builder::new().half_close(true).serve_connection(stream, note));
    let mut cx = Context::from_waker(Waker::noop());
    (0..=bytes.len()).find(|_| serving.as_mut().poll(&mut cx).is_ready());
    seen.lock().clone()
}
