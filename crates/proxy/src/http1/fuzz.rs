//! Holds the reading and editing of any HTTP/1 message against a second reader.

use std::{
    io::Cursor,
    pin::pin,
    sync::Arc,
    task::{Context, Waker},
};

use borough_api::{
    routes::Request as _,
    v1::{Header, HeaderChanges},
};
use borough_config::client_id::is_header;
use http::{HeaderMap, HeaderValue};
use http_body_util::BodyExt;
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

use super::{
    body::Body,
    edit,
    head::{CONTENT_LENGTH, Parsed, TRANSFER_ENCODING},
    request::{self, Method},
    response,
};
use crate::pipeline::RequestHead;

/// A method, and the size of the body.
type Seen = (String, usize);

/// What hyper finds in a stream.
#[derive(Default)]
struct Reading {
    requests: Vec<Seen>,
    /// The values of all headers and trailers that a server could take for the caller's identity.
    client_ids: Vec<HeaderValue>,
}

type Edit = fn(&mut request::Head);

/// A server must find the same requests in what goes on as the proxy found in what came, whether or not
/// their heads are edited. Returns whether `bytes` are all whole requests.
pub(crate) fn requests(bytes: &[u8]) -> bool {
    let edits: [Edit; 4] =
        [|_| (), |head| remove(head, "upgrade"), |head| remove(head, "host"), reroute];
    edits.into_iter().all(|edit| {
        let (ours, forwarded, taken) = as_the_proxy_reads(bytes, edit);
        let theirs = as_hyper_reads(&forwarded).requests;
        assert!(ours.starts_with(&theirs), "the proxy sees {ours:?}, and hyper {theirs:?}");

        // The next proxy reads the same, and finds nothing more to change.
        let (again, forwarded_again, _) = as_the_proxy_reads(&forwarded, edit);
        assert_eq!((again, forwarded_again), (ours, forwarded));
        taken == bytes.len()
    })
}

/// The identities that a server finds in `bytes`.
pub(crate) fn client_ids(bytes: &[u8]) -> Vec<HeaderValue> {
    as_hyper_reads(bytes).client_ids
}

/// A response whose framing the proxy has restated must say it in one way, and mean the same.
pub(crate) fn response(bytes: &[u8]) {
    let Parsed::Whole(response::Head { edited: Some(edited), body, .. }) =
        response::parse(bytes, Method::Other)
    else {
        return;
    };
    let has = |name| edit::find(&edited, name).is_some();
    assert!(has(CONTENT_LENGTH) != has(TRANSFER_ENCODING));
    match response::parse(&edited, Method::Other) {
        Parsed::Whole(again) => {
            assert_eq!((again.received_length, again.body), (edited.len(), body));
            assert!(again.edited.is_none());
        }
        _ => panic!("the restated head cannot be read"),
    }
}

fn remove(head: &mut request::Head, name: &str) {
    head.remove_header(name);
    assert_eq!(edit::find(head.bytes(), name), None);
}

/// Makes each kind of edit that a route can.
fn reroute(head: &mut request::Head) {
    let set = vec![Header { name: "X-Set".into(), value: "a".into() }];
    head.set_target(b"/rewritten?a");
    head.set_host("rewritten");
    head.change_headers(&HeaderChanges { set, add: Vec::new(), remove: vec!["accept".into()] });
    assert_eq!(head.target(), b"/rewritten?a");
    assert_eq!(head.header("x-set").as_deref(), Some(&b"a"[..]));
}

/// The whole requests, the bytes that would go on for them, and how many of `bytes` they take.
fn as_the_proxy_reads(bytes: &[u8], edit: Edit) -> (Vec<Seen>, Vec<u8>, usize) {
    let mut seen = Vec::new();
    let mut forwarded = Vec::new();
    let mut taken = 0;
    'requests: while let Parsed::Whole(mut head) = request::parse(&bytes[taken..]) {
        let body_start = taken + head.received_length;
        let mut end = body_start;
        let mut body = head.body;
        let mut size = 0;
        while body != Body::Ended {
            let is_data = matches!(body, Body::Sized(_) | Body::Chunk(_));
            let Ok(Some(count @ 1..)) = body.advance(&bytes[end..]) else { break 'requests };
            end += count;
            size += count * usize::from(is_data);
        }
        assert!(head.is_edited() || head.bytes() == &bytes[taken..body_start]);
        edit(&mut head);
        seen.push((head.method().to_owned(), size));
        forwarded.extend([head.bytes(), &bytes[body_start..end]].concat());
        taken = end;
    }
    (seen, forwarded, taken)
}

/// Up to the first request that it refuses.
fn as_hyper_reads(bytes: &[u8]) -> Reading {
    let seen = Arc::new(Mutex::new(Reading::default()));
    let note = service_fn(|request: Request<Incoming>| {
        let seen = seen.clone();
        let method = request.method().to_string();
        seen.lock().note_client_ids(request.headers());
        async move {
            let body = request.into_body().collect().await?;
            let mut seen = seen.lock();
            if let Some(trailers) = body.trailers() {
                seen.note_client_ids(trailers);
            }
            seen.requests.push((method, body.to_bytes().len()));
            hyper::Result::Ok(Response::new(String::new()))
        }
    });
    let stream = TokioIo::new(tokio::io::join(Cursor::new(bytes.to_vec()), tokio::io::sink()));
    let mut serving = pin!(http1::Builder::new().half_close(true).serve_connection(stream, note));
    let mut cx = Context::from_waker(Waker::noop());
    (0..=bytes.len()).find(|_| serving.as_mut().poll(&mut cx).is_ready());
    std::mem::take(&mut *seen.lock())
}

impl Reading {
    fn note_client_ids(&mut self, fields: &HeaderMap) {
        let named = fields.iter().filter(|(name, _)| is_header(name.as_str().as_bytes()));
        self.client_ids.extend(named.map(|(_, value)| value.clone()));
    }
}
