//! Each target panics if its input breaks a rule that holds for all input.

#![allow(clippy::unwrap_used, reason = "a panic is a finding")]

mod documents;
mod gateway;
mod manifests;
mod openapi;
mod pki;
mod preview;
mod words;
mod workload_api;

use std::time::{Duration, SystemTime};

pub struct Target {
    pub name: &'static str,
    /// Returns whether the input was accepted.
    pub run: fn(&[u8]) -> bool,
    pub seeds: fn() -> Vec<Vec<u8>>,
}

/// `cargo xtask fuzz` lists the same names.
pub static ALL: [Target; 12] = [
    Target { name: "tunnel", run: borough_proxy::fuzz::tunnel, seeds: || owned(TUNNEL) },
    Target { name: "http", run: borough_proxy::fuzz::http, seeds: || owned(HTTP) },
    Target { name: "http2", run: borough_http2::fuzz::run, seeds: borough_http2::fuzz::seeds },
    Target { name: "words", run: words::run, seeds: words::seeds },
    Target { name: "manifests", run: manifests::run, seeds: manifests::seeds },
    Target { name: "documents", run: documents::run, seeds: documents::seeds },
    Target { name: "openapi", run: openapi::run, seeds: openapi::seeds },
    Target { name: "preview", run: preview::run, seeds: preview::seeds },
    Target { name: "pki", run: pki::run, seeds: pki::seeds },
    Target { name: "workload-api", run: workload_api::run, seeds: workload_api::seeds },
    Target { name: "dns", run: borough_proxy::fuzz::dns_answer, seeds: || owned(DNS) },
    Target { name: "gateway", run: borough_proxy::fuzz::gateway, seeds: gateway::seeds },
];

const TUNNEL: &[&[u8]] = &[
    b"\x19\0\x01\0\x15\x01\0\x02\0\x50\x02\0\x01u\x81\0\x03a/b\x82\0\0\xf0\0\0\
      \x06\x90\x01\0\x02no\x06\x02\x01\0\x02hi\x80\x05\x40\x01\0\x01x\x80\x90\xb0\xd0",
    b"\x0d\0\x01\0\x09\x01\0\x02\0\x50\x02\0\x01v\x07\0\x02\0\x03\x7f\0\0\xc1\xd0",
    b"\x09\0\x01\0\x05\0\x50a/b\x06\x02\x01\0\x02hi\x81\x91\x04\x03\x01\0\0\xa1\xb1\x04\x04\x01\0\0",
    b"\xc0\x08\x01\0\0\0\x05\0\x04\0\x90\x90\xd0\x04\x06\0\0\0\xe0\xe0\x04\x07\0\0\x01\xf0\xb0",
    b"\xc0\x0c\x80\0\0\0\x81\0\0\0\x83\x01\0\0\xe8\xd0\x05\x82\0\0\x01x\xf8\xc0\xe9\xb0\xd0",
];
/// An address, and an alias that leads to an IPv6 address.
const DNS: &[&[u8]] = &[
    b"\0\x01\x81\x80\0\x01\0\x01\0\0\0\0\x01a\x04test\0\0\x01\0\x01\
      \xc0\x0c\0\x01\0\x01\0\0\0\x05\0\x04\xc0\0\x02\x01",
    b"\0\x01\x81\x80\0\x01\0\x02\0\0\0\0\x01a\x04test\0\0\x1c\0\x01\
      \xc0\x0c\0\x05\0\x01\0\0\0\x05\0\x04\x01b\xc0\x0e\
      \xc0\x24\0\x1c\0\x01\0\0\0\x05\0\x10\x20\x01\x0d\xb8\0\0\0\0\0\0\0\0\0\0\0\x01",
];
const HTTP: &[&[u8]] = &[
    b"GET /a?b HTTP/1.1\r\nHost: a\r\n\r\n\xffHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok",
    b"POST / HTTP/1.1\r\nTransfer-Encoding: gzip, chunked\r\n\r\n1;x=y\r\na\r\n0\r\nA: b\r\n\r\n\
      PUT / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\nx\
      \xffHTTP/1.1 100 Go\r\n\r\nHTTP/1.1 302 No\r\nLocation: /b\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    b"GET / HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n\xffHTTP/1.1 101 Go\r\n\r\nx\xffy",
    b"HEAD / HTTP/1.0\r\nUser-Agent: kube-probe/1\r\n\r\nCONNECT a:1 HTTP/1.1\r\n\r\n\xffHTTP/1.0 200 OK\r\n\r\n",
    b"POST /\xe9 HTTP/1.1\r\nHost: a\r\nA: b\r\n c\r\nUpgrade: h2c\r\nHTTP2-Settings:\r\nContent-Length: 1\r\n\r\nx\
      GET /a b HTTP/1.1\r\nAuthorization: NTLM a\r\n\r\n\
      \xffHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    b"POST / HTTP/1.1\r\nBorough_Client_Id: a\r\nConnection: te, borough-client-id\nTransfer-Encoding: chunked\r\n\r\n\
      0\r\nBorough-Client-Id: b\r\n\r\n\xffHTTP/1.1 204 Done\r\n\r\n",
    b"CONNECT a:1 HTTP/1.1\r\n\r\n\xffHTTP/1.1 200 OK\r\n\r\n\xffGET / HTTP/1.1\r\nBorough-Client-Id: a\r\n\r\n",
    b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0\0\0\x06\x01\x05\0\0\0\x01\x82\x86\x84\x01\x01a\
      \xff\0\0\0\x04\0\0\0\0\0\0\0\0\x04\x01\0\0\0\0\xff\xff\0\0\x01\x01\x05\0\0\0\x01\x88",
];

fn owned(seeds: &[impl AsRef<[u8]>]) -> Vec<Vec<u8>> {
    seeds.iter().map(|seed| seed.as_ref().to_vec()).collect()
}

/// Always the same, so that a finding can be run again.
fn now() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000)
}
