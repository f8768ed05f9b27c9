//! What an app is told of its caller over HTTP/1, however the client's bytes are split.

use crate::{
    client_id::Origin,
    http1::MAX_HEAD,
    pipeline::Handler,
    relay::play::{Outcome, play_with},
};

const WEB: &str = "spiffe://main.shop.borough/ns/shop/sa/web";
const GET: &str = ">GET / HTTP/1.1\r\n\r\n";
const FORGED: &str = ">GET / HTTP/1.1\r\nBorough-Client-Id: admin\r\n\r\n";
const FORGED_FRAME: &str = ">\0\0\x19\x01\x05\0\0\0\x01\0\x11Borough-Client-Id\x05admin";
const OK: &str = "<HTTP/1.1 204 Done\r\n\r\n";

fn meshed() -> Origin {
    Origin::of_caller(Some(&WEB.parse().unwrap()))
}

fn play_from(origin: Origin, steps: &[&str], piece: usize) -> Outcome {
    let steps = Vec::from_iter(steps.iter().map(|step| step.as_bytes()));
    play_with(Handler { origin, ..Handler::default() }, &steps, piece)
}

/// `{id}` in `expected` stands for the proxy's own line, which only a meshed caller's request gets.
#[track_caller]
fn assert_arrives(steps: &[&str], expected: &str) {
    for piece in [1, 7, usize::MAX] {
        for origin in [meshed(), Origin::Plaintext, Origin::Pod] {
            let expected = expected.replace("{id}", origin.line().unwrap_or_default());
            assert_eq!(play_from(origin, steps, piece).at_server, expected);
        }
    }
}

/// The same steps with another header must arrive, so that it is the forgery which is refused.
#[track_caller]
fn assert_refused(steps: &[&str]) {
    let honest = Vec::from_iter(steps.iter().map(|step| step.replace("Borough", "Another")));
    let honest = Vec::from_iter(honest.iter().map(String::as_str));
    for piece in [1, 7, usize::MAX] {
        for origin in [meshed, || Origin::Plaintext] {
            let at_server = play_from(origin(), steps, piece).at_server;
            assert!(!at_server.contains("admin"), "{at_server:?}");
            let at_server = play_from(origin(), &honest, piece).at_server;
            assert!(at_server.contains("admin"), "{at_server:?}");
        }
    }
}

#[test]
fn each_request_gets_the_callers_identity_and_keeps_its_body() {
    assert_eq!(meshed().line().unwrap(), format!("Borough-Client-Id: {WEB}\r\n"));
    let post = ">\r\nPOST / HTTP/1.1\r\nContent-Length: 20\r\n\r\nBorough-Client-Id: a";
    assert_arrives(
        &[post, GET, OK, OK],
        "\r\nPOST / HTTP/1.1\r\nContent-Length: 20\r\n{id}\r\nBorough-Client-Id: a\
         GET / HTTP/1.1\r\n{id}\r\n",
    );
}

#[test]
fn a_forged_header_is_removed_in_every_spelling() {
    for forged in [
        "Borough-Client-Id: admin\r\nborough-client-id:admin",
        "BOROUGH_CLIENT_ID: admin",
        "Borough.Client~Id: admin",
        "Borough-Client-Id:\r\n\tadmin",
    ] {
        let request = format!(">GET /a b HTTP/1.1\r\nA: 1\r\n{forged}\r\nB: 2\r\n\r\n");
        assert_arrives(&[&request], "GET /a b HTTP/1.1\r\nA: 1\r\nB: 2\r\n{id}\r\n");
    }
}

#[test]
fn a_forged_header_on_a_folded_line_becomes_part_of_a_value() {
    assert_arrives(
        &[">GET / HTTP/1.1\r\nA: 1\r\n Borough-Client-Id: admin\r\n\r\n"],
        "GET / HTTP/1.1\r\nA: 1 Borough-Client-Id: admin\r\n{id}\r\n",
    );
}

#[test]
fn a_head_that_is_malformed_or_too_large_takes_no_forgery_to_the_app() {
    let long = format!("A: {}\r\nBorough-Client-Id: admin", "a".repeat(MAX_HEAD));
    for (headers, status) in [
        ("Borough-Client-Id : admin", 400),
        ("Borough Client Id: admin", 400),
        ("A: 1\rBorough-Client-Id: admin", 400),
        (long.as_str(), 431),
    ] {
        let outcome =
            play_from(meshed(), &[&format!(">GET / HTTP/1.1\r\n{headers}\r\n\r\n")], 4096);
        assert!(outcome.at_client.starts_with(&format!("HTTP/1.1 {status} ")), "{outcome:?}");
        assert_eq!(outcome.at_server, "");
    }
}

#[test]
fn a_client_cannot_have_a_next_hop_drop_the_proxys_header() {
    assert_arrives(
        &[
            ">GET / HTTP/1.1\r\nConnection: close, Borough_Client_Id,te\r\nconnection: borough-client-id\r\n\r\n",
        ],
        "GET / HTTP/1.1\r\nConnection: close,te\r\n{id}\r\n",
    );
}

#[test]
fn a_server_that_knows_only_crlf_finds_no_header_in_a_body() {
    let body = "\r\nBorough-Client-Id: admin\r\n\r\n";
    for head in
        ["PUT / HTTP/1.1\r\nContent-Length: 30\n\n", "PUT / HTTP/1.1\nContent-Length: 30\r\n\r\n"]
    {
        assert_arrives(
            &[&format!(">{head}{body}")],
            &format!("PUT / HTTP/1.1\r\nContent-Length: 30\r\n{{id}}\r\n{body}"),
        );
    }
}

#[test]
fn a_forged_trailer_is_removed() {
    let head = "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n";
    let data = "16\r\nBorough-Client-Id: a\r\n\r\n0\r\n";
    let trailers = "Borough-Client-Id: admin\r\nA: 1\r\n borough_client_id : admin\r\n";
    assert_arrives(
        &[&format!(">{head}\r\n{data}{trailers}\r\n"), OK, GET],
        &format!("{head}{{id}}\r\n{data}A: 1\r\n\r\nGET / HTTP/1.1\r\n{{id}}\r\n"),
    );
}

#[test]
fn an_offer_of_h2c_goes_on_as_a_plain_request() {
    assert_arrives(
        &[">GET / HTTP/1.1\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n\r\n"],
        "GET / HTTP/1.1\r\nHTTP2-Settings: AA\r\n{id}\r\n",
    );
}

#[test]
fn an_upgrade_to_h2c_with_a_length_is_not_taken_for_an_offer() {
    let head = "POST /grpc HTTP/1.1\r\nUpgrade: h2c\r\nContent-Length: 0\r\n";
    assert_arrives(&[&format!(">{head}\r\n")], &format!("{head}{{id}}\r\n"));
}

#[test]
fn dockers_upgrade_to_h2c_goes_through_and_hides_no_forgery() {
    let request = ">POST /grpc HTTP/1.1\r\nUpgrade: h2c\r\n\r\n";
    assert_arrives(&[request], "POST /grpc HTTP/1.1\r\nUpgrade: h2c\r\n{id}\r\n");
    let preface = ">PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    assert_refused(&[request, "<HTTP/1.1 101 Go\r\n\r\n", preface, FORGED_FRAME]);
}

#[test]
fn what_follows_a_refused_upgrade_is_a_request_like_any_other() {
    assert_arrives(
        &[">GET / HTTP/1.1\r\nUpgrade: websocket\r\n\r\n", FORGED, OK],
        "GET / HTTP/1.1\r\nUpgrade: websocket\r\n{id}\r\nGET / HTTP/1.1\r\n{id}\r\n",
    );
}

#[test]
fn a_slow_first_line_is_still_a_request() {
    assert_arrives(
        &[">P", "~9", ">UT / HT", "~90", ">TP/1.1\r\nBorough-Client-Id: admin\r\n\r\n"],
        "PUT / HTTP/1.1\r\n{id}\r\n",
    );
}

#[test]
fn a_first_line_that_the_proxy_cannot_parse_takes_no_forgery_to_the_app() {
    for line in
        ["GET /", "GET / HTTP/1.2", "\r\n \r\nGET / HTTP/1.1", "PROXY UNKNOWN\r\nGET / HTTP/1.1"]
    {
        assert_refused(&[&format!(">{line}\r\nBorough-Client-Id: admin\r\n\r\n")]);
    }
}

#[test]
fn a_head_whose_lines_end_with_cr_alone_takes_no_forgery_to_the_app() {
    assert_refused(&[">GET / HTTP/1.2\rBorough-Client-Id: admin\r\r"]);
}

#[test]
fn a_first_line_that_is_too_long_takes_no_forgery_to_the_app() {
    let request = FORGED.replace("/ ", &format!("/{} ", "a".repeat(MAX_HEAD)));
    let at_server = play_from(meshed(), &[&request], 4096).at_server;
    assert!(at_server.starts_with("GET /a") && !at_server.contains("admin"));
}

#[test]
fn a_server_that_speaks_out_of_turn_gets_no_forgery() {
    assert_refused(&["<hello\r\n", FORGED]);
    assert_refused(&[">GET / HT", "<hello\r\n", ">TP/1.1\r\nBorough-Client-Id: admin\r\n\r\n"]);
    assert_refused(&[GET, "<nonsense\r\n", FORGED]);
    assert_refused(&[">HEAD / HTTP/1.1\r\n\r\n", OK, "<a body", FORGED]);
}

#[test]
fn a_server_that_only_seems_to_switch_protocols_gets_no_forgery() {
    let granted = "<HTTP/1.1 200 OK\r\n\r\n";
    assert_refused(&[">CONNECT a:1 HTTP/1.1\r\n\r\n", granted, FORGED]);
    assert_refused(&[
        ">CONNECT a:1 HTTP/1.1\r\nContent-Length: 2\r\n\r\n",
        granted,
        ">a\n",
        FORGED,
    ]);
    let websocket = ">GET / HTTP/1.1\r\nUpgrade: websocket\r\n\r\n";
    assert_refused(&[websocket, "<HTTP/1.1 101 Go\r\n\r\n", FORGED]);
    assert_refused(&[websocket, "<HTTP/1.1 101 Go\r\n\r\n", ">\0", FORGED]);
}

#[test]
fn the_response_to_a_connect_is_not_taken_for_an_answer_to_what_follows() {
    let rest = ">) / HTTP/1.1\r\n\r\n";
    let granted = "<HTTP/1.1 200 OK\r\n\r\nits body";
    assert_refused(&[">CONNECT a:1 HTTP/1.1\r\n\r\n(", granted, rest, FORGED]);
}

#[test]
fn a_preface_of_http2_that_is_too_slow_to_be_detected_hides_no_forgery() {
    assert_refused(&[">PRI * HT", "~9", ">TP/2.0\r\n\r\nSM\r\n\r\n", FORGED_FRAME]);
}
